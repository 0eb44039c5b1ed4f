"""Converts a server's response to a `Generation`, with token ids wherever it identifies the tokens."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import AliasChoices, Field

from toolkit.client.responses import Delta, FunctionCall, LogprobEntry, ResponseModel, Usage
from toolkit.instruments.compare.target import Generation, TopLogprobs
from toolkit.tokens import Tokenizer

TokenIds = list[Annotated[int, Field(ge=0)]]
_TOKEN_ID_NOTATION = re.compile(r"token_id:(\d{1,9})")
_MIN_LOGPROB = -9000  # servers write -9999 for a masked token


class TokenEntry(LogprobEntry):
    id: int | None = Field(default=None, ge=0)  # llama.cpp's extension
    top_entries: list["TokenEntry"] = Field(default=[], alias="top_logprobs")


class ChoiceLogprobs(ResponseModel):
    content: list[TokenEntry] = Field(default=[])
    # The completions format
    tokens: list[str] = Field(default=[])
    token_logprobs: list[float | None] = Field(default=[])
    top_logprobs: list[dict[str, float | None] | None] = Field(default=[])

    def iter_entries(self) -> Iterator[TokenEntry]:
        yield from self.content
        top_rows = self.top_logprobs or [None] * len(self.tokens)
        for token, logprob, row in zip(self.tokens, self.token_logprobs, top_rows, strict=False):
            top = [{"token": name, "logprob": value} for name, value in (row or {}).items()]
            yield TokenEntry.model_validate({"token": token, "logprob": logprob, "top_logprobs": top})


class CallDelta(ResponseModel):
    index: int | None = None
    function: FunctionCall = FunctionCall()


class Message(Delta):
    call_deltas: list[CallDelta] = Field(default=[], alias="tool_calls")


class ResponseChoice(ResponseModel):
    message: Message = Field(Message(), validation_alias=AliasChoices("delta", "message"))
    text: str = ""
    logprobs: ChoiceLogprobs = ChoiceLogprobs()
    finish_reason: str | None = None
    token_ids: TokenIds = Field(default=[])
    prompt_token_ids: TokenIds = Field(default=[])
    prompt_logprobs: list[dict[int, LogprobEntry] | None] = Field(default=[])


class ResponseEvent(ResponseModel):
    """An unstreamed response, or one event of a stream."""

    choices: list[ResponseChoice]
    usage: Usage | None = None
    prompt_token_ids: TokenIds = Field(default=[])


def is_valid_logprob(logprob: float | None) -> bool:
    return logprob is not None and math.isfinite(logprob) and logprob > _MIN_LOGPROB


@dataclass
class ResponseReader:
    tokenizer: Tokenizer
    _id_by_bytes: dict[bytes, int] = field(init=False)

    def __post_init__(self) -> None:
        # A byte-fallback token precedes the ordinary token with the same bytes, which therefore wins.
        table = self.tokenizer.table
        self._id_by_bytes = {name.encode(): token_id for token_id, name in table.control_names.items()}
        self._id_by_bytes |= {row: token_id for token_id, row in enumerate(table.rows) if row}

    def read_generation(self, events: list[ResponseEvent], max_tokens: int, is_streamed: bool) -> Generation:
        choices = [choice for event in events for choice in event.choices[:1]]
        usage = next((event.usage for event in reversed(events) if event.usage), Usage())
        reported_prompts = [event.prompt_token_ids for event in events] + [
            choice.prompt_token_ids for choice in choices
        ]
        is_truncated = any(choice.finish_reason == "length" for choice in choices)
        text = "".join(choice.message.content or choice.text for choice in choices)
        reasoning = "".join(choice.message.reasoning for choice in choices)
        calls = _join_calls(choices)
        if is_truncated:
            token_count = usage.completion_tokens or max_tokens
        else:
            token_count = max(usage.completion_tokens - 1, 0)

        entries = [entry for choice in choices for entry in choice.logprobs.iter_entries()]
        entry_ids = self._identify_sampled_tokens(entries)
        ids = [token_id for choice in choices for token_id in choice.token_ids] or entry_ids
        if ids is not entry_ids and len(entries) == len(ids):
            entry_ids = ids
        is_complete = len(ids) >= token_count and (ids is not entry_ids or len(ids) == len(entries))
        if not is_complete and (reasoning or calls):  # a parser may have withheld any of the entries
            ids = []
        has_aligned_entries = ids[: len(entry_ids)] == entry_ids
        return Generation(
            text,
            reasoning,
            calls,
            is_truncated=is_truncated,
            is_streamed=is_streamed,
            prompt_ids=next(filter(None, reported_prompts), None),
            prompt_token_count=usage.prompt_tokens or None,
            token_ids=ids or None,
            has_all_token_ids=is_complete,
            token_count=token_count or None,
            top_logprobs=[*map(self._read_top_logprobs, entries, entry_ids)] if has_aligned_entries else (),
        )

    def read_first_logprobs(self, event: ResponseEvent) -> TopLogprobs:
        """The top logprobs of the first generated token; empty if there are none."""
        entries = (entry for choice in event.choices[:1] for entry in choice.logprobs.iter_entries())
        return self._read_top_logprobs(next(entries, TokenEntry.model_validate({})), None)

    def _identify_sampled_tokens(self, entries: list[TokenEntry]) -> list[int]:
        """The ids up to the first entry that is not exactly one known token."""
        ids, rows = [], self.tokenizer.table.rows
        for entry in entries:
            token_id = self._identify_token(entry)
            if token_id is None:
                break
            # llama.cpp reports a character's tokens as one entry, with all their bytes and the last id.
            if (
                entry.id is not None
                and entry.id < len(rows)
                and rows[entry.id] not in (b"", entry.token_bytes)
            ):
                break
            ids.append(token_id)
        return ids

    def _identify_token(self, entry: TokenEntry) -> int | None:
        if entry.id is not None:
            return entry.id
        if match := _TOKEN_ID_NOTATION.fullmatch(entry.token):
            return int(match[1])
        data = entry.token_bytes or entry.token.encode(errors="replace")
        return None if "\ufffd".encode() in data else self._id_by_bytes.get(data)

    def _read_top_logprobs(self, entry: TokenEntry, token_id: int | None) -> TopLogprobs:
        pairs = [(self._identify_token(top), top.logprob) for top in entry.top_entries]
        logprobs: TopLogprobs = {}
        for entry_id, logprob in [(token_id, entry.logprob), *pairs]:
            if entry_id is not None and logprob is not None and is_valid_logprob(logprob):
                logprobs.setdefault(entry_id, logprob)
        # Logprobs that were computed after greedy selection say nothing of the model.
        return {} if list(logprobs.values()) == [0] else logprobs


def _join_calls(choices: list[ResponseChoice]) -> list[tuple[str, str]]:
    calls: dict[int, tuple[str, str]] = {}
    for choice in choices:
        for position, delta in enumerate(choice.message.call_deltas):
            index = position if delta.index is None else delta.index
            name, arguments = calls.get(index, ("", ""))
            calls[index] = (name + delta.function.name, arguments + delta.function.arguments)
    return list(calls.values())
