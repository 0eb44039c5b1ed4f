"""OpenAI's chat completions and completions APIs, with vLLM's extensions."""
