"""Stop strings truncate the output where they match, and have no effect otherwise."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate

from toolkit.client.request_fields import RequestFields
from toolkit.instruments.hold_back import infer_hold_back
from toolkit.instruments.probe.check import check
from toolkit.instruments.probe.checks.text import SENTENCE
from toolkit.instruments.probe.errors import Inconclusive, Unsupported
from toolkit.instruments.probe.response import ProbeResponse
from toolkit.instruments.probe.session import Session

UNMATCHED_STOP = "@@@@@@@"  # no forced text contains even its first character


def _get_end_offsets(texts: list[str]) -> set[int]:
    return set(accumulate(map(len, texts)))


def _require_truncation(session: Session, stop: str) -> None:
    session.force_and_verify(SENTENCE, logprobs=True)
    expected = SENTENCE[: SENTENCE.index(stop)]
    for stream in (False, True):
        response = session.force(SENTENCE, stop=[stop], stream=stream).finished()
        # A server may trim the whitespace before a stop string.
        if not response.text.rstrip().endswith(expected.rstrip()):
            raise response.failure(f"{expected!r}, truncated at {stop!r}", repr(response.text))


@check(
    name="whole-tokens",
    cause="With a stop list, the server holds back a fixed number of characters instead of whole tokens.",
    workaround="Use stop_token_ids instead of stop, or set include_stop_str_in_output.",
)
def check_whole_tokens(session: Session) -> str:
    """A stop string that never matches does not split tokens across chunks."""
    compared_count = 0
    for baseline, with_stop in _stream_with_and_without_stop(session):
        tokens = [
            entry.token_bytes.decode(errors="ignore")
            for entry in baseline.logprob_entries
            if not entry.is_control_like
        ]
        has_exact_tokens = "".join(tokens) == baseline.text
        # Without logprobs the baseline's chunks approximate its tokens; a loaded server may merge some.
        tokens = tokens if has_exact_tokens else baseline.chunk_texts
        token_ends = _get_end_offsets(tokens)
        if with_stop.text != baseline.text or not baseline.text:
            continue
        if not _get_end_offsets(baseline.chunk_texts) <= token_ends:
            continue
        chunk_ends = _get_end_offsets(with_stop.chunk_texts[:-1])
        is_aligned = chunk_ends <= token_ends
        hold_back = infer_hold_back(chunk_ends, token_ends, expected=len(UNMATCHED_STOP) - 1)
        if hold_back or (
            has_exact_tokens and not is_aligned and _get_tokens(with_stop) == _get_tokens(baseline)
        ):
            note = f", always {hold_back} characters behind" if hold_back else ""
            raise with_stop.failure(f"chunks of whole tokens: {tokens}", f"{with_stop.chunk_texts}{note}")
        compared_count += is_aligned
    if not compared_count:
        raise Inconclusive("the outputs differ, or chunks and tokens are unaligned even without a stop list")
    return "every chunk ends at a token boundary"


@check(
    name="chunk-logprobs",
    cause="Text is held back for the stop list, but its tokens' logprobs are sent immediately, or dropped.",
    workaround="Concatenate the whole stream before pairing text with logprobs.",
)
def check_chunk_logprobs(session: Session) -> str:
    """A stop list does not separate a chunk's text from its logprobs."""
    compared_count = 0
    for baseline, with_stop in _stream_with_and_without_stop(session):
        if baseline.logprob_entries and not _find_logprob_mismatch(baseline):
            compared_count += 1
            if mismatch := _find_logprob_mismatch(with_stop):
                raise with_stop.failure("each chunk with its own tokens, as without a stop list", mismatch)
    if not compared_count:
        baseline.require_logprobs()
        raise Inconclusive("chunks and logprobs are unpaired even without a stop list")
    return "each chunk has the logprobs of its text"


def _stream_with_and_without_stop(session: Session) -> Iterator[tuple[ProbeResponse, ProbeResponse]]:
    """Stream a forced and an unconstrained output, since a server may send forced tokens in one chunk."""
    requests: list[RequestFields] = [{"max_tokens": 16}]
    with suppress(Unsupported, Inconclusive):
        requests.insert(0, session.way.build_fields(SENTENCE))
    for request in requests:
        # Other checks report the errors that occur without a stop list.
        for fields in (request | {"logprobs": True}, request):
            if (baseline := session.chat(**fields, stream=True)).status == 200:
                yield baseline, session.chat(**fields, stream=True, stop=[UNMATCHED_STOP]).served()
                break
    baseline.served()


def _get_tokens(response: ProbeResponse) -> list[str]:
    return [entry.token for entry in response.logprob_entries]


def _find_logprob_mismatch(response: ProbeResponse) -> str | None:
    for chunk in response.chunks:
        # Other checks cover tags and partial characters.
        tokens = [
            entry.token_bytes.decode(errors="replace")
            for entry in chunk.logprobs.content
            if not entry.is_control_like
        ]
        token_text = "".join(tokens)
        if token_text != chunk.text and (token_text + chunk.text).isascii() and not chunk.delta.reasoning:
            return f"the text {chunk.text!r} with the tokens {tokens}"
    return None


@check(
    name="stop-across-tokens",
    cause="Text is sent while it can still begin a stop string, or held-back text is never flushed.",
    workaround="Truncate the stream on the client, or use stop_token_ids.",
)
def check_stop_across_tokens(session: Session) -> str:
    """No part of a stop string is sent, and text held back for a partial match is flushed."""
    _require_truncation(session, "south east")
    partial_match = "harbour wall" if session.way.is_plain_text else "} and"
    response = session.force(SENTENCE, stop=[partial_match], stream=True).finished()
    if session.way.read(response.text) != SENTENCE:
        raise response.failure(repr(SENTENCE), repr(response.text))
    return "truncated before the stop string, and held-back text is flushed"


@check(
    name="stop-inside-token",
    cause="After each token, only the suffix of the text is compared with the stop strings.",
    workaround="Truncate the output on the client.",
)
def check_stop_inside_token(session: Session) -> str:
    """A stop string in the middle of a token is detected."""
    _require_truncation(session, "cros")
    return "truncated inside the word"
