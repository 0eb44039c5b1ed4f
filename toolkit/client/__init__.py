"""The HTTP client and SSE parser for OpenAI-compatible servers, shared by the instruments and benchmarks."""
