"""The results of generation: token records, stream chunks and complete replies."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from toolkit.errors import RequestError

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

FinishReason = Literal["stop", "length", "tool_calls", "invalid"]


@dataclass(slots=True)
class Token:
    r"""One token of a prompt or a reply.

    Attributes:
        id: The token id.
        bytes: The token's exact bytes, which may be part of a character. A control token has none.
        name: A name for display. A control token shows its literal text, and part of a character is escaped,
            as in `\xe4`.
        logprob: A finite value of at least -9999. It is None unless requested, and for a prompt's first
            token.
        top: The top logprobs at this position, in descending order.
        forced: Whether a constraint appended the token without sampling it.
    """

    id: int
    bytes: bytes
    name: str
    logprob: float | None = None
    top: tuple["Token", ...] = ()
    forced: bool = False


@dataclass(slots=True)
class ToolCall:
    """A tool call, or in a `Chunk` a delta of one.

    Attributes:
        index: The call's index in its reply.
        id: A random id of nine letters and digits. In a stream, only the first delta has it.
        name: The function's name. In a stream, only the first delta has it.
        arguments: The arguments as JSON text. In a stream, concatenate the deltas.
    """

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass(slots=True)
class Chunk:
    """One delta of a stream. It starts and ends at a token boundary that is also a character boundary.

    Only a reply's last chunk has `finish_reason`, `stop_reason`, `error`, `parsed` and `hidden_states`.

    Attributes:
        text: The answer, without reasoning or tool-call markup. It ends before any stop string.
        reasoning: Everything between the reasoning markers, including whitespace.
        tool_calls: The `ToolCall` records.
        tokens: A `Token` for every generated token, including markers and the final stop token.
        index: Which of the request's `n` replies this belongs to.
        prompt_tokens: The prompt's tokens, if `prompt_logprobs` is set. In a stream, the first chunk has
            them.
        finish_reason: "stop", "length", "tool_calls" or "invalid".
        stop_reason: The request's stop string or stop id that ended the reply, if any.
        error: Why the reply is "invalid".
        parsed: The validated value of a constrained reply, such as an instance of its Pydantic model.
        hidden_states: For each requested index, an fp32 tensor on the CPU. It has a row for each token of the
            prompt and the reply, except the reply's last.
    """

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    index: int = 0
    prompt_tokens: list[Token] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    error: str | None = None
    parsed: Any = None
    hidden_states: "dict[int, Tensor] | None" = field(default=None, repr=False, compare=False)

    @property
    def token_ids(self) -> list[int]:
        """The id of each record in `tokens`.

        >>> Reply("Hi", tokens=[Token(17250, b"Hi", "Hi")]).token_ids
        [17250]
        """
        return [token.id for token in self.tokens]


@dataclass(slots=True)
class Reply(Chunk):
    """The complete output of one sequence: the concatenation of its chunks, with the same fields.

    Attributes:
        prompt_ids: The prompt's token ids.

    Example:
        >>> reply = join_chunks([Chunk(reasoning="Hm."), Chunk("Yes.", finish_reason="stop")])
        >>> reply.reasoning, reply.text, reply.finish_reason
        ('Hm.', 'Yes.', 'stop')
    """

    prompt_ids: list[int] = field(default_factory=list)

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each output token: id, token, bytes, logprob, probability, forced and top.

        Example:
            >>> Reply("Hi", tokens=[Token(17250, b"Hi", "Hi", logprob=0.0)]).to_frame().probability.tolist()
            [1.0]
        """
        from toolkit.output.reply_view import build_token_frame

        return build_token_frame(self.tokens)

    def _repr_html_(self) -> str:
        from toolkit.output.reply_view import render_reply_html

        calls = [f"{call.name}({call.arguments})" for call in self.tool_calls]
        text = "\n\n".join(filter(None, [self.reasoning, self.text, *calls]))
        return render_reply_html(self.tokens, text, self.finish_reason, self.error)


def merge_call_deltas(deltas: Iterable[ToolCall]) -> list[ToolCall]:
    """One ToolCall for each call index in `deltas`."""
    deltas_by_index: dict[int, list[ToolCall]] = {}
    for delta in deltas:
        deltas_by_index.setdefault(delta.index, []).append(delta)
    return [
        ToolCall(index, group[0].id, group[0].name, "".join(delta.arguments for delta in group))
        for index, group in deltas_by_index.items()
    ]


def join_chunks(chunks: Iterable[Chunk]) -> Reply:
    """Concatenate the chunks of one reply, which must be in order.

    >>> join_chunks([Chunk("Hello"), Chunk(", world")]).text
    'Hello, world'
    """
    chunks = list(chunks) or [Chunk()]
    first, last = chunks[0], chunks[-1]
    if any(chunk.index != first.index for chunk in chunks):
        raise RequestError("These chunks belong to several replies; group them by their index first.")
    return Reply(
        text="".join(chunk.text for chunk in chunks),
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tool_calls=merge_call_deltas(delta for chunk in chunks for delta in chunk.tool_calls),
        tokens=[token for chunk in chunks for token in chunk.tokens],
        index=first.index,
        prompt_tokens=first.prompt_tokens,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
        error=last.error,
        parsed=last.parsed,
        hidden_states=last.hidden_states,
    )
