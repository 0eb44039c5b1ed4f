"""Incremental detokenization and output parsing: UTF-8, reasoning, tool calls, stop strings and logprobs."""
