"""Structured outputs: an output that finishes normally satisfies the request's constraint."""

import re
from typing import Any

from toolkit.client.request_fields import build_object_schema, build_response_format
from toolkit.client.responses import parse_json
from toolkit.grammar.jsonschema_import import Draft202012Validator
from toolkit.instruments.probe.check import check
from toolkit.instruments.probe.errors import Inconclusive, Unsupported
from toolkit.instruments.probe.forcing import (
    FORCING_METHODS,
    GUIDED_CHOICE,
    RESPONSE_FORMAT,
    STRUCTURED_OUTPUTS,
)
from toolkit.instruments.probe.response import TRANSIENT_STATUSES, ProbeResponse, join_token_bytes
from toolkit.instruments.probe.session import SENTINEL_TEXT, ForcingStatus, Session

HIGH_ID_TEXT = "positive brand model"  # whole words have high token ids, which expose a shifted table
MAX_WHITESPACE_RUN = 64  # consecutive whitespace characters


def chat_with_schema(
    session: Session, schema: dict[str, Any], message: str = "Reply.", **fields: Any
) -> ProbeResponse:
    """Send a chat constrained to `schema`, after verifying that the server applies a trivial schema."""
    status, response = session.try_forcing(RESPONSE_FORMAT)
    if status == "rejected":
        response.served()
    if status != "applied":
        raise Inconclusive("the server did not apply a trivial schema")
    return session.chat(message, **build_response_format(schema), **fields)


def require_valid_json(response: ProbeResponse, schema: dict[str, Any], expected: str) -> None:
    if not Draft202012Validator(schema).is_valid(parse_json(response.finished().text)):
        raise response.failure(expected, repr(response.text))


def _list_methods(session: Session, status: ForcingStatus) -> str:
    return ", ".join(
        method.name for method in FORCING_METHODS if session.get_forcing_status(method) == status
    )


@check(
    name="forced-text",
    cause="The grammar's id-to-bytes table differs from the tokenizer's, so the mask allows wrong tokens.",
    workaround="Choose another grammar backend or tokenizer mode, or upgrade; validate every output.",
)
def check_forced_text(session: Session) -> str:
    """An output that is constrained to a known text equals that text."""
    for method in FORCING_METHODS:
        status, response = session.try_forcing(method)
        if status == "corrupted":
            raise response.failure(f"{SENTINEL_TEXT!r}, forced by {method.name}", repr(response.text))
        if status == "unknown" and method is RESPONSE_FORMAT:
            response.served()  # a standard OpenAI field must not cause a server error
    response = session.force(HIGH_ID_TEXT)
    if session.way.read(response.text) != HIGH_ID_TEXT:
        if response.finish_reason == "length" and (response.reasoning or not session.way.is_plain_text):
            raise Inconclusive("the output reached max_tokens")
        raise response.failure(repr(HIGH_ID_TEXT), repr(response.text))
    return "forced by " + _list_methods(session, "applied")


@check(
    name="constraint-ignored",
    cause="The field is accepted and ignored, so the client receives unconstrained text with HTTP 200.",
    workaround="Use a constraint field that the server supports, and validate every output.",
)
def check_constraint_ignored(session: Session) -> str:
    """A constraint is applied or rejected, never ignored."""
    # A server may ignore another server's extension, but not OpenAI's field or its own deprecated one.
    required_methods = [RESPONSE_FORMAT]
    if session.get_forcing_status(STRUCTURED_OUTPUTS) == "applied":
        required_methods.append(GUIDED_CHOICE)
    for method in required_methods:
        status, response = session.try_forcing(method)
        if status == "ignored":
            raise response.failure(f"{SENTINEL_TEXT!r} from {method.name}, or HTTP 400", repr(response.text))
        if status == "unknown":
            raise Inconclusive(f"the output with {method.name} is neither the forced nor the baseline text")
    ignored = _list_methods(session, "ignored")
    return f"only other servers' fields are ignored: {ignored}" if ignored else "no field is ignored"


@check(
    name="keyword-ignored",
    cause="The grammar compiler skips keywords that it cannot enforce, and the output is not validated.",
    workaround="Validate every output against the whole schema.",
)
def check_keyword_ignored(session: Session) -> str:
    """An unsatisfiable schema returns an error, not a normal finish."""
    schema = {"type": "array", "items": {"enum": [1]}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    response = chat_with_schema(session, schema)
    if not response.is_rejected:
        require_valid_json(response, schema, "an error, since uniqueItems forbids [1, 1]")
    return f"rejected with HTTP {response.status}"


@check(
    name="required-key",
    cause="The grammar compiler reads only `properties`, and omits a required key that is not listed there.",
    workaround="Declare every required key under `properties`.",
)
def check_required_key(session: Session) -> str:
    """A required key is generated, even if `properties` does not declare it."""
    schema = {"type": "object", "required": ["k"]}
    response = chat_with_schema(session, schema)
    if response.is_rejected:
        return f"rejected with HTTP {response.status}"
    if not re.match(r'\s*\{\s*"k"', response.served().text) or response.finish_reason != "length":
        require_valid_json(response, schema, 'an object with the key "k"')
    return "the key is generated"


@check(
    name="non-ascii-enum",
    cause="The grammar decodes the schema's text or the tokens' bytes with the wrong encoding.",
    workaround="Use ASCII codes as enum values, and map them afterwards.",
)
def check_non_ascii_enum(session: Session) -> str:
    """Non-ASCII enum values are generated unchanged."""
    schema = build_object_schema(w={"enum": ["žluť", "雪", "🦊"]})
    require_valid_json(chat_with_schema(session, schema), schema, "one of žluť, 雪 and 🦊")
    return "the value is in the enum"


@check(
    name="endless-whitespace",
    cause="The grammar allows unbounded whitespace between JSON tokens, and a model can loop on it.",
    workaround="Bound whitespace in the server's grammar settings, and always set max_tokens.",
)
def check_endless_whitespace(session: Session) -> str:
    """JSON terminates even when logit_bias favors the space token."""
    schema = build_object_schema(ok={"type": "boolean"})
    logit_bias = session.build_logit_bias(" ")
    response = chat_with_schema(session, schema, max_tokens=2 * MAX_WHITESPACE_RUN, **logit_bias).served()
    longest_run = max(map(len, re.findall(r"\s+", response.text)), default=0)
    if response.finish_reason == "length" and longest_run > MAX_WHITESPACE_RUN:
        raise response.failure(
            "a complete object", f"{response.text.strip()!r} and {longest_run} spaces, up to max_tokens"
        )
    require_valid_json(response, schema, "a complete object")
    return f"the longest whitespace run has length {longest_run}"


@check(
    name="bounded-string",
    cause="A length bound replaces the grammar's string rule with one that accepts any character.",
    workaround="Omit maxLength, and check lengths afterwards.",
)
def check_bounded_string(session: Session) -> str:
    """A string with maxLength is still a valid JSON string."""
    schema = {"type": "string", "maxLength": 4}
    response = chat_with_schema(session, schema, **session.build_logit_bias("\t"))
    require_valid_json(response, schema, "a JSON string with no unescaped tab")
    return "the string has no unescaped tab"


@check(
    name="control-in-string",
    cause="The grammar treats a control token as its literal text, so the mask allows it inside a string.",
    workaround="Ban control tokens with logit_bias, or choose another grammar backend.",
)
def check_control_in_string(session: Session) -> str:
    """No control token is allowed inside a JSON string."""
    if not (control_tokens := session.find_control_tokens()):
        raise Unsupported("/tokenize identifies none of the model's control tokens")
    schema = {"type": "string"}
    logit_bias = {str(token_id): 100 for token_id in control_tokens.values()}
    response = chat_with_schema(session, schema, max_tokens=8, logprobs=True, logit_bias=logit_bias).served()
    entries = response.logprob_entries
    if response.finish_reason != "length":
        require_valid_json(response, schema, "a terminated string")
        entries = entries[:-1]
    has_control_token = any(entry.token in control_tokens or not entry.token_bytes for entry in entries)
    if has_control_token and parse_json(response.text) is None:
        raise response.failure(
            "only text inside the string", f"the tokens {[entry.token for entry in entries]}"
        )
    response.require_logprobs()
    return f"{', '.join(control_tokens)} are masked inside the string"


@check(
    name="jump-forward",
    cause="Tokens that the grammar forces bypass the output processing of sampled tokens.",
    workaround="Disable jump-forward decoding.",
)
def check_jump_forward(session: Session) -> str:
    """Where forced and sampled tokens alternate, the output is valid and its tokens decode to it."""
    schema = build_object_schema(animal={"enum": ["cat"]}, legs={"enum": [2, 4, 6]})
    response = chat_with_schema(session, schema, "How many legs has a cat?", logprobs=True)
    require_valid_json(response, schema, "an object with the keys animal and legs")
    token_bytes = join_token_bytes(response.require_logprobs())
    # A server may strip markup, such as a code fence.
    if response.text.encode(errors="replace").strip() not in token_bytes:
        raise response.failure(
            f"tokens that decode to {response.text!r}", f"tokens that decode to {token_bytes!r}"
        )
    return "the output is valid, and its tokens decode to it"


@check(
    name="bad-schema",
    cause="The schema is compiled in the engine loop, where an exception fails every request.",
    workaround="Validate schemas against the metaschema before sending them.",
    opt_in=True,
)
def check_bad_schema(session: Session) -> str:
    """An invalid schema is rejected, and the next request succeeds."""
    response = chat_with_schema(session, build_object_schema(a={"type": "strnig"}))
    if response.status in TRANSIENT_STATUSES:
        response.served()
    if not response.is_rejected:
        raise response.failure("HTTP 400", f"HTTP {response.status}: {response.error or repr(response.text)}")
    try:
        session.chat(max_tokens=1, use_cache=False).served()
    except Inconclusive as reason:
        raise response.failure("a successful next request", f"afterwards, {reason}") from None
    return f"rejected with HTTP {response.status}, and the next request succeeds"
