"""Resumable jobs over files in OpenAI's batch format, run in one process or on Ray."""
