"""The parts of a grammar trace that need a model: generating a reply, and each step's probabilities."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from toolkit.errors import RequestError
from toolkit.instruments.grammar.records import Step
from toolkit.instruments.grammar.states import MAX_EXAMPLES, TracedGrammar, iter_states, unpack_bitmask
from toolkit.output.records import Reply, Token
from toolkit.tokens.layout import ReasoningFormat

if TYPE_CHECKING:
    from toolkit.engine.engine import Engine
    from toolkit.engine.request import Request

MAX_BLOCKED = 5
LOGITS_CHUNK_SIZE = 256  # positions; the logits of a whole long trace would take gigabytes


def generate_tokens(engine: "Engine", request: "Request") -> tuple[list[int], list[Token]]:
    """Run `request`. Return the ids before the constraint applies, and the tokens generated under it."""
    (reply,) = engine.run([request])
    return split_reply(request, reply)


def split_reply(request: "Request", reply: Reply) -> tuple[list[int], list[Token]]:
    start = _find_content_start(reply, request.layout.thinking)
    return [*request.prompt_ids, *reply.token_ids[:start]], reply.tokens[start:]


def _find_content_start(reply: Reply, thinking: ReasoningFormat | None) -> int:
    """The index of the first constrained token, after any reasoning and the whitespace that follows it."""
    token_bytes = [token.bytes or token.name.encode() for token in reply.tokens]
    output = b"".join(token_bytes)
    if thinking is None or not (thinking.opened or output.lstrip().startswith(thinking.open.text.encode())):
        return 0
    _, close_marker, content = output.partition(thinking.close.text.encode())
    if not close_marker:
        raise RequestError("The reply ended inside its reasoning; raise max_tokens or set thinking_budget.")
    start, remaining_bytes = len(token_bytes), len(content.lstrip())
    while remaining_bytes > 0:
        start -= 1
        remaining_bytes -= len(token_bytes[start])
    return start


def fill_probabilities(
    engine: "Engine", context_ids: Sequence[int], traced: TracedGrammar, steps: Sequence[Step]
) -> None:
    """Set each step's `probability`, `removed`, `blocked` and `examples` from the model's logits."""
    token_ids = [step.id for step in steps]
    states, logits_rows = iter_states(traced, token_ids), _iter_logits(engine, context_ids, token_ids)
    for step, state, logits in zip(steps, states, logits_rows, strict=False):
        probs = np.exp(logits - logits.max())
        probs /= probs.sum()
        allowed = unpack_bitmask(state.mask, len(probs))
        step.probability = float(probs[step.id])
        step.removed = min(1.0, float(probs[~allowed].sum()))
        step.blocked = [(id, float(probs[id])) for id in _select_top_k(probs, ~allowed, MAX_BLOCKED)]
        step.examples = _select_top_k(probs, allowed, MAX_EXAMPLES)


def _iter_logits(
    engine: "Engine", context_ids: Sequence[int], token_ids: list[int]
) -> Iterator[NDArray[np.float32]]:
    input_ids = [*context_ids, *token_ids[:-1]]
    for start in range(len(context_ids) - 1, len(input_ids), LOGITS_CHUNK_SIZE):
        yield from engine.logits(input_ids[: start + LOGITS_CHUNK_SIZE], start)


def _select_top_k(probs: NDArray[np.float32], is_candidate: NDArray[np.bool_], k: int) -> list[int]:
    token_ids = np.flatnonzero(is_candidate)
    if len(token_ids) > k:
        token_ids = token_ids[np.argpartition(-probs[token_ids], k)[:k]]
    return sorted(token_ids.tolist(), key=lambda token_id: (-probs[token_id], token_id))
