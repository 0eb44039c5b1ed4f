"""Three reported vLLM bugs and their upstream fixes, as implementations of the engine's hooks (`Seams`).

Each reimplements the behaviour of a released version, and is tested against fixtures recorded from it.
"""
