"""The result of `diff_tokenizers`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from toolkit.instruments.blocks import Block, Line
from toolkit.instruments.diff import views
from toolkit.instruments.diff.chats import ChatDiff
from toolkit.instruments.diff.operands import DiffOperand
from toolkit.instruments.diff.text import TextDiff
from toolkit.instruments.diff.vocabulary import CauseGroup, VocabularyDiff
from toolkit.instruments.report import Report
from toolkit.instruments.token_view import format_count

MAX_SAVED_ITEMS = 1000  # divergences and round-trip failures in the DataFrame and the JSON
MAX_CAUSES_IN_FINDING = 3


@dataclass(frozen=True, repr=False)
class TokenizerDiff(Report):
    """The result of `diff_tokenizers`.

    Attributes:
        a: The reference operand.
        b: The operand that was compared with it.
        vocabulary: The ids that differ. `groups` lists them by cause, and `ids(cause)` returns those of one
            cause.
        text: The `divergences`, `failed_trips` and `tokens_per_byte` of the texts, if they were compared.
        chat: The `causes` of differences in the encoded chat, if it was compared.
    """

    kind = "tokenizer-diff"

    a: DiffOperand
    b: DiffOperand
    vocabulary: VocabularyDiff
    text: TextDiff | None
    chat: ChatDiff | None

    @property
    def ok(self) -> bool:
        return not self._describe_differences()

    @property
    def finding(self) -> str:
        if differences := self._describe_differences():
            sentence = "; ".join(differences)
            return f"{sentence[0].upper()}{sentence[1:]}."
        compared = [format_count(len(self.vocabulary.a), "id")]
        compared += [format_count(self.text.text_count, "text")] if self.text else []
        compared += ["the chat"] if self.chat else []
        return f"No difference in {' or '.join(compared)}."

    def _describe_differences(self) -> list[str]:
        vocabulary, differences = self.vocabulary, []
        if vocabulary.is_unrelated:
            shared = format_count(vocabulary.shared_token_count, "token")
            differences.append(f"these are different vocabularies, with {shared} in common")
        elif groups := vocabulary.groups:
            phrases = [str(group) for group in groups[:MAX_CAUSES_IN_FINDING]]
            rest = (
                [format_count(len(groups) - len(phrases), "smaller cause")]
                if len(groups) > len(phrases)
                else []
            )
            differences.append(
                f"{'B' if self.b.tokenizer else 'the table'} has {', and '.join(phrases + rest)}"
            )
        if self.text and self.a.tokenizer and self.b.tokenizer:  # for a table, texts add no new information
            if self.a.tokenizer.prefix_space != self.b.tokenizer.prefix_space:
                differences.append(
                    f"only {'A' if self.a.tokenizer.prefix_space else 'B'} adds a prefix space"
                )
            if divergences := self.text.divergences:
                first, texts = divergences[0], format_count(self.text.text_count, "text")
                differences.append(
                    f"they tokenize {len(divergences):,} of {texts} differently, "
                    f"first at byte {first.offset} of text {first.text_index}"
                )
        return differences + (self.chat.causes if self.chat else [])

    def build_blocks(self) -> Iterator[Block]:
        yield Line(
            f"A is {self.a.name} ({len(self.a.table):,} ids). B is {self.b.name} ({len(self.b.table):,})."
        )
        if self.vocabulary.groups:
            yield from views.build_vocabulary_blocks(self.vocabulary)
        if self.text and self.b.tokenizer:
            yield from views.build_text_blocks(self.text)
        elif self.text:
            yield from views.build_table_mismatch_blocks(self.text)
        if self.chat and self.chat.causes:
            yield from views.build_chat_blocks(self.chat)

    def to_records(self) -> list[dict[str, Any]]:
        divergences = self._build_divergence_records() if self.b.tokenizer else []
        rows = build_records(self.vocabulary.groups, divergences, self.chat.causes if self.chat else [])
        a, b = self.vocabulary.a.rows, self.vocabulary.b.rows
        return [row | {"a": a[row["id"]], "b": b[row["id"]]} if "id" in row else row for row in rows]

    def to_details(self) -> dict[str, Any]:
        details: dict[str, Any] = {"a": self.a.name, "b": self.b.name, "vocabulary": self.vocabulary.groups}
        if self.text:
            details["text"] = {
                "count": self.text.text_count,
                "divergence_count": len(self.text.divergences),
                "divergences": self._build_divergence_records(),
                "failed_trip_count": len(self.text.failed_trips),
                "failed_trips": self.text.failed_trips[:MAX_SAVED_ITEMS],
                "tokens_per_byte": self.text.tokens_per_byte,
            }
        if self.chat:
            prompts = {"a": self.chat.a, "b": self.chat.b}
            details["chat"] = {
                side: {"ids": prompt.ids, "refusal": prompt.error} for side, prompt in prompts.items()
            }
            details["chat"]["causes"] = self.chat.causes
        return details

    def _build_divergence_records(self) -> list[dict[str, Any]]:
        return [
            {
                "number": divergence.text_index,
                "text": divergence.text,
                "offset": divergence.offset,
                "minimal": divergence.minimal,
            }
            | dict(zip("ab", divergence.tokenize(divergence.minimal), strict=True))
            for divergence in (self.text.divergences[:MAX_SAVED_ITEMS] if self.text else [])
        ]


def build_records(
    groups: Iterable[CauseGroup], divergences: Iterable[Mapping[str, Any]], chat_causes: Iterable[str]
) -> list[dict[str, Any]]:
    """A row for each id that differs, each text that diverges and each difference in the chat."""
    return [
        *(
            {"part": "vocabulary", "cause": str(group.cause), "id": id}
            for group in groups
            for id in group.ids
        ),
        *({"part": "text", "cause": "divergence", **divergence} for divergence in divergences),
        *({"part": "chat", "cause": cause} for cause in chat_causes),
    ]
