"""Compare two tokenizers' encodings of the same chat."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any

from toolkit.errors import RequestError
from toolkit.instruments.diff.text import get_common_prefix_length
from toolkit.tokens import Tokenizer
from toolkit.tokens.table import TokenKind

SAMPLE_CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "When does the ferry leave?"},
    {"role": "assistant", "content": "At seven."},
    {"role": "user", "content": "Thanks!"},
]
MAX_ALIGNED_TOKENS = 600  # counted from the first difference; alignment is quadratic in the worst case


@dataclass(frozen=True)
class EncodedChat:
    """One tokenizer's ids for the chat, or the error with which it rejected the chat."""

    tokenizer: Tokenizer
    ids: Sequence[int]
    error: str | None = None

    @classmethod
    def from_messages(
        cls, tokenizer: Tokenizer, messages: Any, template_kwargs: dict[str, Any]
    ) -> "EncodedChat":
        try:
            return cls(tokenizer, tokenizer.encode_chat(messages, **template_kwargs))
        except RequestError as error:
            return cls(tokenizer, [], str(error))

    @cached_property
    def tokens(self) -> list[tuple[bytes, bool]]:
        """Each token's bytes or name, and whether it is text. Unlike ids, these are table-independent."""
        table = self.tokenizer.table
        return [
            (table.rows[id] or table.name(id).encode(), table.kinds[id] == TokenKind.TEXT) for id in self.ids
        ]

    @property
    def text(self) -> bytes:
        return b"".join(data for data, _ in self.tokens)

    @property
    def markers(self) -> list[bytes]:
        return [data for data, is_text in self.tokens if not is_text]

    @property
    def leading_bos_count(self) -> int:
        return get_common_prefix_length(list(self.ids), [self.tokenizer.bos_id] * len(self.ids))


@dataclass(frozen=True)
class ChatDiff:
    a: EncodedChat
    b: EncodedChat

    @cached_property
    def first_difference_index(self) -> int:
        return get_common_prefix_length(self.a.tokens, self.b.tokens)

    @cached_property
    def causes(self) -> list[str]:
        """The differences and duplicate BOS tokens found; empty if there are none."""
        a, b = self.a, self.b
        chats = {"A": a, "B": b}
        if a.error or b.error:
            return [f"{name} rejects the chat" for name, chat in chats.items() if chat.error]
        causes = [f"{name} has a doubled BOS" for name, chat in chats.items() if chat.leading_bos_count > 1]
        rest_a, rest_b = (EncodedChat(chat.tokenizer, chat.ids[chat.leading_bos_count :]) for chat in (a, b))
        location = f"from token {self.first_difference_index} on"
        if rest_a.text != rest_b.text:
            causes.append(f"the templates render different text {location}")
        elif rest_a.markers != rest_b.markers:
            causes.append(f"a control token or marker on one side is text on the other, {location}")
        elif rest_a.tokens != rest_b.tokens:
            causes.append(f"the chat's text is the same but is tokenized differently {location}")
        elif bool(a.leading_bos_count) != bool(b.leading_bos_count):
            causes.append(f"{'B' if a.leading_bos_count else 'A'} has no BOS")
        return causes

    def align_spans(self) -> list[tuple[bool, Sequence[int], Sequence[int]]]:
        """Aligned spans around the first difference, as (is_equal, ids of A, ids of B)."""
        window = slice(
            max(0, self.first_difference_index - 20), self.first_difference_index + MAX_ALIGNED_TOKENS
        )
        matcher = SequenceMatcher(None, self.a.tokens[window], self.b.tokens[window], autojunk=False)
        a, b = self.a.ids[window], self.b.ids[window]
        return [(tag == "equal", a[i:i_end], b[j:j_end]) for tag, i, i_end, j, j_end in matcher.get_opcodes()]
