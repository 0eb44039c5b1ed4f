"""The options `add_special_tokens` and `skip_special_tokens`, with vLLM's meanings."""

from functools import lru_cache

from toolkit.tokens import Tokenizer
from toolkit.tokens.table import TokenTable


def encode_raw_prompt(tokenizer: Tokenizer, text: str, add_special_tokens: bool | None) -> list[int]:
    """False omits the BOS that the tokenizer adds, but not one that `text` contains."""
    token_ids = tokenizer.encode_prompt(text)
    if add_special_tokens is False and token_ids[:1] == [tokenizer.bos_id]:
        has_literal_bos = text.startswith(tokenizer.table.name(token_ids[0]))
        return token_ids if has_literal_bos else token_ids[1:]
    return token_ids


def prepend_chat_bos(tokenizer: Tokenizer, chat_ids: list[int], add_special_tokens: bool | None) -> list[int]:
    """True adds the BOS of a raw prompt, if the tokenizer has one, on top of what the template wrote."""
    return [*tokenizer.encode_prompt(""), *chat_ids] if add_special_tokens else chat_ids


@lru_cache(maxsize=8)
def show_control_tokens(table: TokenTable, marker_ids: frozenset[int]) -> TokenTable:
    """A table for detokenizing, in which a control token's bytes are its name. Markers stay markup."""
    rows = list(table.rows)
    for token_id in table.control_names.keys() - marker_ids:
        rows[token_id] = table.control_names[token_id].encode()
    return TokenTable(rows, table.kinds, table.control_names)
