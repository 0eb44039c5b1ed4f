"""A request's output does not depend on the other requests in its batch."""

from concurrent.futures import ThreadPoolExecutor

from toolkit.client.request_fields import RequestFields
from toolkit.instruments.probe.check import check
from toolkit.instruments.probe.errors import Inconclusive, Unsupported
from toolkit.instruments.probe.response import ProbeResponse
from toolkit.instruments.probe.session import Session

SAMPLING_PARAMS: list[RequestFields] = [
    {},
    *({"temperature": 0.9, "top_p": 0.9, "seed": seed} for seed in (11, 12, 13)),
]
BACKGROUND_PROMPTS = ("Name a fruit.", "Count to five.", "What is rain?", "Greet me in French.")
# Rounding error varies with the batch size. It can reorder near ties and occasionally change a sampled
# token, but it cannot reorder logprobs this far apart, nor change every seed's output this early.
MAX_ROUNDING_MARGIN = 1.0
EARLY_TOKEN_COUNT = 6


def _find_divergence(isolated: ProbeResponse, batched: ProbeResponse) -> tuple[int, float] | None:
    """Return the position of the first differing token, and the margin between the two tokens' logprobs."""
    pairs = zip(isolated.require_logprobs(), batched.require_logprobs(), strict=False)
    for position, (expected, actual) in enumerate(pairs):
        if expected.token_bytes != actual.token_bytes:
            candidate = next(
                (top for top in expected.top_logprobs if top.token_bytes == actual.token_bytes), actual
            )
            return position, abs((expected.logprob or 0) - (candidate.logprob or 0))
    return None


@check(
    name="batch-dependence",
    cause="Requests share a random number generator or other state, so an output depends on its batch.",
    workaround="Serve one request at a time where outputs must be reproducible.",
)
def check_batch_dependence(session: Session) -> str:
    """A greedy or seeded output is the same in isolation and with seven concurrent requests."""

    def send_chat(fields: RequestFields, message: str = "Describe a harbour.") -> ProbeResponse:
        return session.chat(
            message, max_tokens=16, logprobs=True, top_logprobs=5, use_cache=False, **fields
        ).served()

    isolated = [send_chat(fields) for fields in SAMPLING_PARAMS]
    with ThreadPoolExecutor(len(SAMPLING_PARAMS) + len(BACKGROUND_PROMPTS)) as pool:
        futures = [pool.submit(send_chat, {"temperature": 0.9}, message) for message in BACKGROUND_PROMPTS]
        batched = list(pool.map(send_chat, SAMPLING_PARAMS))
        for future in futures:
            future.result()
    greedy, *seeded = divergences = list(map(_find_divergence, isolated, batched))
    if not any(divergences):
        return "the same tokens, greedy and with three seeds"
    position, margin = greedy or min(filter(None, seeded))
    detail = f"a different token at position {position}, with a logprob margin of {margin:.3g}"
    if greedy and margin > MAX_ROUNDING_MARGIN:
        raise batched[0].failure(f"{isolated[0].text!r}, as in isolation", f"{detail}: {batched[0].text!r}")
    if all(divergence and divergence[0] < EARLY_TOKEN_COUNT for divergence in seeded):
        if _find_divergence(isolated[1], send_chat(SAMPLING_PARAMS[1])):
            raise Unsupported("a seed does not reproduce an output, even in isolation")
        raise batched[1].failure(f"{isolated[1].text!r}, as in isolation", f"{detail}: {batched[1].text!r}")
    raise Inconclusive(f"{detail}, which rounding error can explain")
