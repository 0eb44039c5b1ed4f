"""Limits on an HTTP body or a batch line. The grammar and the engine have their own limits."""

MAX_BODY_BYTES = 8 * 2**20
MAX_CHOICE_COUNT = 1024  # the number of prompts times `n`
MAX_QUOTED_LENGTH = 200  # characters of a request that an error message repeats
