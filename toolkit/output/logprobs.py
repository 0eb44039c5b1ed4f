"""Token records. Each entry is looked up by id, so names and logprobs cannot be misaligned."""

import math
from collections.abc import Callable, Sequence

from toolkit.errors import EngineError
from toolkit.output.records import Token
from toolkit.tokens.table import TokenTable

# JSON has no infinity. OpenAI's API reports this value for a token of negligible probability.
MIN_LOGPROB = -9999.0

TopLogprobs = Sequence[tuple[int, float]]  # top logprobs as (token id, logprob), in descending order
DescribeToken = Callable[[TokenTable, int, float | None, TopLogprobs], Token]


def describe_token(table: TokenTable, id: int, logprob: float | None = None, top: TopLogprobs = ()) -> Token:
    """Build the record of token `id`. Entries of `top` with logprob -inf, such as masked tokens, are omitted.

    >>> import toolkit as tk
    >>> table = tk.load_tokenizer("openai-community/gpt2").table
    >>> token = describe_token(table, 15496, -0.5, [(15496, -0.5), (17250, -1.5)])
    >>> token.name, [(entry.name, entry.logprob) for entry in token.top]
    ('Hello', [('Hello', -0.5), ('Hi', -1.5)])
    """
    if logprob is not None and not MIN_LOGPROB <= logprob <= 0:
        if math.isnan(logprob):
            raise EngineError(f"The logprob of token {id} is not a number.")
        logprob = 0.0 if logprob > 0 else MIN_LOGPROB  # rounding can make log(1) positive
    token = Token(id, table.rows[id], table.name(id), logprob)
    if top:
        token.top = tuple([describe_token(table, other, value) for other, value in top if value != -math.inf])
    return token
