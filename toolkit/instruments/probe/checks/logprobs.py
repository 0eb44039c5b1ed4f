"""Logprobs are complete, finite, and attached to the correct bytes."""

import math

from toolkit.client.responses import LogprobEntry
from toolkit.instruments.probe.check import check
from toolkit.instruments.probe.errors import Inconclusive, Unsupported
from toolkit.instruments.probe.response import ProbeResponse, join_token_bytes
from toolkit.instruments.probe.session import SENTINEL_TEXT, Session

LOGPROB_TOLERANCE = 1e-3


def matches_top_logprobs(entry: LogprobEntry) -> bool:
    """A token more probable than one of its top logprobs must be listed among them, with the same logprob."""
    candidates = [(top.token_bytes, top.logprob) for top in entry.top_logprobs if top.logprob is not None]
    if entry.logprob is None or all(
        entry.logprob <= logprob + LOGPROB_TOLERANCE for _, logprob in candidates
    ):
        return True
    return any(
        token_bytes == entry.token_bytes and abs(logprob - entry.logprob) <= LOGPROB_TOLERANCE
        for token_bytes, logprob in candidates
    )


def _require_top_logprobs(response: ProbeResponse) -> None:
    if not any(entry.top_logprobs for entry in response.require_logprobs()):
        raise Unsupported("the server returns no top_logprobs")
    for entry in response.logprob_entries:
        if not entry.top_logprobs:
            raise response.failure(
                "top_logprobs at every step", f"none for {entry.token!r}, whose logprob is {entry.logprob}"
            )
        if not matches_top_logprobs(entry):
            top_logprobs = {top.token: top.logprob for top in entry.top_logprobs}
            raise response.failure(
                "the same logprob for a token and its top_logprobs entry",
                f"{entry.token!r} at {entry.logprob}, with top_logprobs {top_logprobs}",
            )


@check(
    name="control-logprobs",
    cause="Detokenization skips control tokens, so token strings and logprobs become misaligned.",
    workaround="Request no top_logprobs, or request tokens by id (return_tokens_as_token_ids).",
)
def check_control_logprobs(session: Session) -> str:
    """The step at which only EOS is allowed has logprobs, with the correct token strings."""
    response = session.force_and_verify(SENTINEL_TEXT, logprobs=True, top_logprobs=2)
    _require_top_logprobs(response)
    # Reasoning may precede the text, and markup such as a code fence may surround JSON.
    token_bytes = join_token_bytes(response.logprob_entries).rstrip()
    text_bytes = response.text.encode(errors="replace").strip()
    if not (token_bytes.endswith(text_bytes) if session.way.is_plain_text else text_bytes in token_bytes):
        tokens = [entry.token for entry in response.logprob_entries]
        raise response.failure(f"tokens that decode to {response.text!r}, and optionally EOS", repr(tokens))
    return "every step has logprobs, with the correct token string"


@check(
    name="logprob-bytes",
    cause="A token's bytes are encoded from its decoded string, in which a partial character is U+FFFD.",
    workaround="Request token ids, and look up their bytes in the tokenizer.",
)
def check_logprob_bytes(session: Session) -> str:
    """Tokens that contain a partial character report their own bytes."""
    for stream in (False, True):
        response = session.force_and_verify("🦊", logprobs=True, top_logprobs=2, stream=stream)
        entries = response.require_logprobs()
        if all(entry.byte_values is None for entry in entries):
            raise Unsupported("the server's logprobs have no bytes field")
        expected = response.text.encode(errors="replace")
        if expected not in join_token_bytes(entries):
            raise response.failure(str(list(expected)), str([list(entry.token_bytes) for entry in entries]))
    return "the bytes concatenate to 🦊"


@check(
    name="finite-logprobs",
    cause="Masked tokens have a logprob of negative infinity, which JSON cannot represent.",
    workaround="Request fewer top_logprobs.",
)
def check_finite_logprobs(session: Session) -> str:
    """With a restrictive mask and a low temperature, every logprob is finite and at most 0."""
    response = session.force_and_verify(
        "k", logprobs=True, top_logprobs=20, temperature=0.02, top_p=0.2, seed=3
    )
    for sampled in response.require_logprobs():
        for entry in (sampled, *sampled.top_logprobs):
            if entry.logprob is None or not -math.inf < entry.logprob <= LOGPROB_TOLERANCE:
                raise response.failure("a finite logprob, at most 0", f"{entry.logprob} for {entry.token!r}")
    return "all logprobs are finite"


@check(
    name="echo-logprobs",
    cause="echo is accepted, but logprobs are computed only for generated tokens.",
    workaround="Do not run likelihood evaluations against this server.",
)
def check_echo_logprobs(session: Session) -> str:
    """With echo, every prompt token except the first has a logprob."""
    response = session.complete("Rain falls on the roof", max_tokens=1, echo=True, logprobs=1).served()
    if response.usage is None:
        raise Inconclusive("the server does not report prompt_tokens")
    logprobs = [logprob for chunk in response.chunks for logprob in chunk.logprobs.token_logprobs]
    logprobs = logprobs or [entry.logprob for entry in response.logprob_entries]
    finite_count = sum(logprob is not None and math.isfinite(logprob) for logprob in logprobs)
    if finite_count < response.usage.prompt_tokens - 1:
        raise response.failure(
            f"logprobs for {response.usage.prompt_tokens - 1} prompt tokens, or HTTP 400",
            f"logprobs for {finite_count} tokens in total",
        )
    return "the prompt tokens have logprobs"
