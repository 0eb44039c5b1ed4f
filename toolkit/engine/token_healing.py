"""Token healing: the prompt's last tokens are removed, and the output must start with their bytes.

A prompt that ends inside a word, or with a space, otherwise ends with tokens that the model has rarely seen
there, since the tokenizer would have merged them with what follows.
"""

from collections.abc import Sequence, Set

import torch
from torch import Tensor

from toolkit.engine.options import Options
from toolkit.tokens.table import TokenKind, TokenTable
from toolkit.tokens.token_index import get_token_index

MAX_HEALED_TOKENS = 8


class TokenHealer:
    """A logits processor. Each token covers all the remaining bytes, or is the prompt's own next one."""

    def __init__(self, table: TokenTable, removed_ids: Sequence[int]) -> None:
        self._removed_ids = list(removed_ids)
        self._allowed_ids = [
            torch.tensor(
                [token_id, *_find_tokens_starting_with(table, _join_bytes(table, removed_ids[index:]))]
            )
            for index, token_id in enumerate(removed_ids)
        ]

    def __call__(self, output_ids: list[int], logits: Tensor) -> Tensor:
        index = len(output_ids)
        if index >= len(self._removed_ids) or output_ids != self._removed_ids[:index]:
            return logits
        allowed_ids = self._allowed_ids[index].to(logits.device)
        return torch.full_like(logits, -torch.inf).index_copy_(0, allowed_ids, logits[allowed_ids])


def heal_prompt(
    table: TokenTable, prompt_ids: list[int], options: Options, stop_ids: Set[int], max_tokens: int
) -> tuple[list[int], list[int], Options]:
    """The shortened prompt, the ids that were removed, and options that make the output repeat them."""
    count = _count_healable_tokens(table, prompt_ids, stop_ids, max_tokens)
    if not count:
        return prompt_ids, [], options
    processors = (*options.logits_processors, TokenHealer(table, prompt_ids[-count:]))
    return (
        prompt_ids[:-count],
        prompt_ids[-count:],
        options.model_copy(update={"logits_processors": processors}),
    )


def _count_healable_tokens(
    table: TokenTable, prompt_ids: Sequence[int], stop_ids: Set[int], max_tokens: int
) -> int:
    """The longest suffix of the prompt that a single longer token starts with. One token always remains."""
    num_healable = 0
    for count in range(1, min(MAX_HEALED_TOKENS, max_tokens, len(prompt_ids) - 1) + 1):
        if table.kinds[prompt_ids[-count]] != TokenKind.TEXT or prompt_ids[-count] in stop_ids:
            break
        data = _join_bytes(table, prompt_ids[-count:])
        if any(len(table.rows[token_id]) > len(data) for token_id in _find_tokens_starting_with(table, data)):
            num_healable = count
    return num_healable


def _join_bytes(table: TokenTable, token_ids: Sequence[int]) -> bytes:
    return b"".join(table.rows[token_id] for token_id in token_ids)


def _find_tokens_starting_with(table: TokenTable, prefix: bytes) -> list[int]:
    token_ids = get_token_index(table).find_tokens_starting_with(prefix)
    return [token_id for token_id in token_ids if table.kinds[token_id] == TokenKind.TEXT]
