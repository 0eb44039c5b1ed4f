"""Which requests share prefix cache blocks, as any client can observe in `/metrics`."""

import re

import httpx
import pytest

from tests.engine.scripted import EXTRACT, create_scripted_engine
from tests.server.support import CHAT_URL, COMPLETIONS_URL, ApiClient, join_deltas, serve_engine
from tests.tokens.real import load_real_tokenizer
from toolkit.protocol.endpoints import parse_request
from toolkit.server.cache_scopes import CacheScopes

SYSTEM, SECRET, FOLLOW_UP = (" ".join(EXTRACT["paragraphs"][i : i + 2]) for i in (0, 2, 4))
PARAGRAPH_TOKENS = 128  # each of the three has more, so it fills several blocks
SCOPE_FIELDS = ["cache_salt", "prompt_cache_key", "safety_identifier", "user"]


@pytest.fixture(scope="module")
def shared_engine():
    with create_scripted_engine(load_real_tokenizer("smollm2"), "Noted.") as engine:
        yield engine


@pytest.fixture
def api(shared_engine):
    shared_engine.core.scheduler.kv_cache_manager.reset_prefix_cache()
    with serve_engine(shared_engine, api_key=["first", "second"]) as api:
        api.http.headers["authorization"] = "Bearer first"
        yield api


def build_messages(*texts, system=None):
    turns = [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def count_cached_tokens(api, path=CHAT_URL, **body):
    def read_counter():
        return float(
            re.search(r"(?m)^tokenglass_cached_tokens_total (\S+)", api.http.get("/metrics").text)[1]
        )

    before = read_counter()
    api.post_ok(path, **body, temperature=0)
    return read_counter() - before


def count_system_tokens(api, system):
    """In ChatML: up to the `<|im_start|>` before the first role name that the client chose."""
    token_ids = api.post_ok("/tokenize", messages=build_messages("Hi", system=system))["tokens"]
    return token_ids.index(token_ids[0], 1) + 1


@pytest.mark.parametrize(
    ("path", "body"),
    [(CHAT_URL, {"messages": build_messages(SECRET)}), (COMPLETIONS_URL, {"prompt": SECRET})],
)
def test_unscoped_requests_share_no_user_text(api, path, body):
    expected = count_system_tokens(api, None) if path == CHAT_URL else 0  # the template's default
    assert [count_cached_tokens(api, path, **body) for _ in range(2)] == [0, expected]
    assert count_cached_tokens(api, path, **body, n=2) >= PARAGRAPH_TOKENS


@pytest.mark.parametrize("field", SCOPE_FIELDS)
def test_named_scope_shares_only_with_itself(api, field):
    body = {"messages": build_messages(SECRET, system=SYSTEM)}
    other_field = SCOPE_FIELDS[SCOPE_FIELDS.index(field) - 1]
    for names in ({field: "a"}, {field: "b"}, {other_field: "a"}, {field: "a", other_field: "a"}, {}):
        assert count_cached_tokens(api, **body, **names) == 0
    assert count_cached_tokens(api, **body, **{field: "a"}) >= 2 * PARAGRAPH_TOKENS


@pytest.mark.parametrize("names", [{}, {"cache_salt": "a"}])
def test_api_keys_and_addresses_share_nothing(api, names):
    body = {"messages": build_messages("Hi", system=SYSTEM), **names}
    count_cached_tokens(api, **body)
    assert count_cached_tokens(api, **body) >= PARAGRAPH_TOKENS

    other_client = ApiClient(api.url)
    other_client.http.close()
    transport = httpx.HTTPTransport(local_address="127.0.0.2")
    with httpx.Client(base_url=api.url, headers=api.http.headers, transport=transport) as other_client.http:
        assert count_cached_tokens(other_client, **body) == 0
    api.http.headers["authorization"] = "Bearer second"
    assert count_cached_tokens(api, **body) == 0


def test_system_prompt_and_tools_are_shared_only_as_a_whole(api):
    messages = build_messages(SECRET, system=SYSTEM)
    count_cached_tokens(api, messages=messages)
    assert count_cached_tokens(api, messages=messages) == count_system_tokens(api, SYSTEM)
    assert count_cached_tokens(api, messages=build_messages(SECRET, system=SYSTEM + "!")) == 0

    tools = [{"type": "function", "function": {"name": "note", "description": FOLLOW_UP}}]
    assert count_cached_tokens(api, messages=messages, tools=tools) == 0
    assert count_cached_tokens(api, messages=messages, tools=tools) >= 2 * PARAGRAPH_TOKENS


@pytest.mark.parametrize(
    "turns",
    [build_messages(SECRET), build_messages("\n\n " + SECRET), build_messages("", "Hello.", SECRET)[1:]],
)
def test_partial_hit_reveals_nothing_after_a_short_system_prompt(api, turns):
    system = "Name the department."
    count_cached_tokens(api, messages=[{"role": "system", "content": system}, *turns])
    for guess in "x", SECRET[:5], SECRET[:40], SECRET, "\n\n " + SECRET:
        count = count_cached_tokens(api, messages=build_messages(guess, system=system))
        assert count == count_system_tokens(api, system)
    assert count_cached_tokens(api, messages=build_messages(SECRET, system=system[:-1])) == 0


def test_system_prompt_that_was_truncated_is_not_retained():
    tokenizer, messages = load_real_tokenizer("smollm2"), build_messages("Hi", system=" one" * 1000)
    scopes, prompt_ids = CacheScopes(tokenizer), tokenizer.encode_chat(messages)

    request = parse_request(CHAT_URL, {"messages": messages, "truncate_prompt_tokens": 8})
    scope = scopes.grant_scope([], request, prompt_ids[-8:]).scope
    entry = scopes._get_system_prompt_entry(scope.prefix_salt)
    assert scope.prefix_length == 0 and entry.token_ids is None

    scope = scopes.grant_scope([], parse_request(CHAT_URL, {"messages": messages}), prompt_ids).scope
    assert scope.prefix_length == len(entry.token_ids) > 1000


@pytest.mark.parametrize("stream", [False, True])
def test_conversation_continues_only_from_server_response(api, stream):
    first = build_messages(SECRET)
    text = (
        join_deltas(api.stream_chat(messages=first))
        if stream
        else api.chat(messages=first)["message"]["content"]
    )
    assert text == "Noted."
    for texts in (SECRET, "Other.", FOLLOW_UP), (SECRET + "!", text, FOLLOW_UP):
        assert count_cached_tokens(api, messages=build_messages(*texts)) == count_system_tokens(api, None)

    second = build_messages(SECRET, [{"type": "text", "text": text}], FOLLOW_UP)
    first_turn_count = count_cached_tokens(api, messages=second)
    assert first_turn_count >= PARAGRAPH_TOKENS
    # A client that knows the first turn learns nothing about the second.
    assert count_cached_tokens(api, messages=second) == first_turn_count
    third = [*second, {"role": "assistant", "content": text}, {"role": "user", "content": "Thanks."}]
    assert count_cached_tokens(api, messages=third) >= first_turn_count + PARAGRAPH_TOKENS
