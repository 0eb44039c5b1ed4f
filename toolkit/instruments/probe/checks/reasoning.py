"""Reasoning tags are not split, and reasoning is separated from content."""

from toolkit.client.request_fields import build_object_schema, build_response_format
from toolkit.instruments.probe.check import check
from toolkit.instruments.probe.checks.stops import UNMATCHED_STOP
from toolkit.instruments.probe.checks.structured import chat_with_schema, require_valid_json
from toolkit.instruments.probe.errors import Inconclusive, Unsupported
from toolkit.instruments.probe.response import ProbeResponse
from toolkit.instruments.probe.session import Session

CONSTANT_SCHEMA = build_object_schema(n={"enum": [7]})
EXPECTED_CONTENT = 'the content {"n": 7}'
OPEN_TAG, CLOSE_TAG = "<think>", "</think>"


def _require_reasoning(session: Session, *, must_be_parsed: bool) -> ProbeResponse:
    response = session.chat(think=True, stream=True).served()
    if not response.reasoning and (must_be_parsed or OPEN_TAG not in response.text):
        raise Unsupported("the server returns no reasoning")
    return response


@check(
    name="think-tags",
    cause="With a stop list, the server holds back a fixed number of characters, which splits the tags.",
    workaround="Use stop_token_ids instead of stop, or set include_stop_str_in_output.",
)
def check_think_tags(session: Session) -> str:
    """A stop list neither splits the reasoning tags nor leaks them into the content."""
    baseline = _require_reasoning(session, must_be_parsed=False)
    with_stop = session.chat(think=True, stream=True, stop=[UNMATCHED_STOP]).served()
    deltas = [delta for chunk in with_stop.chunks for delta in (chunk.delta.reasoning, chunk.text) if delta]
    output = "".join(deltas)
    if "think>" in output and "think>" not in baseline.reasoning + baseline.text:
        raise with_stop.failure("no part of a tag in the output, as without a stop list", repr(deltas))
    for tag in (OPEN_TAG, CLOSE_TAG):
        is_split = tag in output and not any(tag in delta for delta in deltas)
        if is_split and any(tag in text for text in baseline.chunk_texts):
            raise with_stop.failure(f"{tag} in one chunk, as without a stop list", repr(deltas))
    return "no tag is split"


@check(
    name="stop-in-reasoning",
    cause="The streaming and non-streaming parsers apply stop strings to different fields.",
    workaround="Omit stop for reasoning models, and truncate the content on the client.",
)
def check_stop_in_reasoning(session: Session) -> str:
    """A stop string in the reasoning has the same effect streamed and unstreamed. Either effect is valid."""
    words = _require_reasoning(session, must_be_parsed=True).reasoning.split()
    if len(words) < 3:
        raise Inconclusive("the reasoning is too short to contain a stop string")
    first_word, stop = words[:2]
    unstreamed, streamed = (
        session.chat(think=True, stop=[stop], stream=stream).served() for stream in (False, True)
    )
    if (
        not (unstreamed.reasoning + unstreamed.text).lstrip().startswith(first_word)
        and stop not in first_word
    ):
        raise Inconclusive("the same request produced two different outputs")
    continues_past_stop = stop in unstreamed.reasoning
    if continues_past_stop != (stop in streamed.reasoning):
        raise streamed.failure(
            f"the reasoning {unstreamed.reasoning!r}, as when unstreamed", repr(streamed.reasoning)
        )
    return "stop strings " + (
        "apply only to the content" if continues_past_stop else "also end the reasoning"
    )


@check(
    name="json-in-reasoning",
    cause="The reasoning parser waits for a closing tag, which is never generated with thinking disabled.",
    workaround="Read the reasoning field when content is empty, or serve without a reasoning parser.",
)
def check_json_in_reasoning(session: Session) -> str:
    """With thinking disabled, constrained JSON is returned as content, not as reasoning."""
    for stream in (False, True):
        response = session.chat(**build_response_format(CONSTANT_SCHEMA), stream=stream).finished()
        if response.reasoning.lstrip().startswith("{") and not response.text.strip():
            raise response.failure(EXPECTED_CONTENT, f"no content, and the reasoning {response.reasoning!r}")
        response = chat_with_schema(session, CONSTANT_SCHEMA, stream=stream)
        require_valid_json(response, CONSTANT_SCHEMA, EXPECTED_CONTENT)
    return "the JSON is returned as content"


@check(
    name="json-after-reasoning",
    cause="Tokens accepted in the same step as the end of the reasoning do not advance the grammar.",
    workaround="Disable speculative decoding or thinking.",
)
def check_json_after_reasoning(session: Session) -> str:
    """The grammar applies from the first token after the reasoning."""
    _require_reasoning(session, must_be_parsed=True)
    response = chat_with_schema(session, CONSTANT_SCHEMA, think=True, max_tokens=256)
    require_valid_json(response, CONSTANT_SCHEMA, EXPECTED_CONTENT)
    return "the content is valid"
