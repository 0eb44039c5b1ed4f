"""LiteLLM raises its own exception for a context overflow, through each API."""

import sys

import litellm

URL, MODEL = sys.argv[1:]
litellm.telemetry = False


def send_chat(provider, text):
    api_base = URL if provider == "anthropic" else f"{URL}/v1"
    messages = [{"role": "user", "content": text}]
    response = litellm.completion(
        f"{provider}/{MODEL}", messages, api_base=api_base, max_tokens=2, temperature=0
    )
    return response.choices[0].message.content


for provider in ("openai", "hosted_vllm", "openai/responses", "anthropic"):
    assert send_chat(provider, "Hi")
    try:
        send_chat(provider, "word " * 9000)
    except litellm.ContextWindowExceededError:
        continue
    raise AssertionError(f"{provider} accepted a prompt that exceeds the context")
