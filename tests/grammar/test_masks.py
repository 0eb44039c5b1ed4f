"""Which ids are allowed, and which are forced, on real vocabularies."""

import json

import jsonschema
import numpy as np
import pytest
from llguidance import LLParserLimits

from tests.grammar.matcher_helpers import accept_tokens, for_each_backend, get_allowed_ids, random_walk
from tests.support import FIELD_CASES
from tests.tokens.real import LOSSLESS_TOKENIZERS, load_real_tokenizer
from toolkit.errors import GrammarError
from toolkit.grammar import compile_grammar, limits, llguidance_backend
from toolkit.grammar.backend import Source, get_backend
from toolkit.grammar.budget import GrammarBudget
from toolkit.grammar.grammar_state import StopMatcher, StopTokens
from toolkit.grammar.whitespace import UNBOUNDED_WHITESPACE, Whitespace
from toolkit.tokens.table import TokenKind, TokenTable

STRING = {"type": "string"}
PET = {
    "type": "object",
    "properties": {
        "animal": {"enum": ["cat", "caterpillar", "🦜 žluť"]},
        "number_of_legs": {"type": "integer", "minimum": 0, "maximum": 99},
        "name": STRING,
        "tame": {"type": "boolean"},
    },
    "required": ["animal", "number_of_legs", "name", "tame"],
    "additionalProperties": False,
}
for_each_tokenizer = pytest.mark.parametrize("name", LOSSLESS_TOKENIZERS)


@pytest.fixture
def tokenizer():
    return load_real_tokenizer("smollm2")


@for_each_backend
@for_each_tokenizer
def test_random_walk_under_the_bitmask_ends_with_valid_json(name, backend):
    tokenizer, rng = load_real_tokenizer(name), np.random.default_rng(0)
    grammar = compile_grammar(tokenizer, json_schema=PET, backend=backend)
    for _ in range(4):
        tokens, ended = random_walk(
            grammar.matcher(), grammar.table, grammar.stop_ids, rng, tokenizer.encode_continuation('",')
        )
        assert ended
        jsonschema.validate(json.loads(b"".join(map(tokenizer.token_bytes, tokens)).decode()), PET)


@for_each_backend
@for_each_tokenizer
def test_forced_tokens_are_a_prefix_of_every_canonical_tokenization(name, backend):
    tokenizer = load_real_tokenizer(name)
    grammar = compile_grammar(tokenizer, json_schema=PET, backend=backend)
    for pet in [("cat", 4, "Tom", True), ("caterpillar", 16, "", False), ("🦜 žluť", 2, ":-)", True)]:
        text = json.dumps(dict(zip(PET["properties"], pet, strict=True)), ensure_ascii=False)
        canonical, matcher, num_forced = tokenizer.encode_continuation(text), grammar.matcher(), 0
        for index, token in enumerate(canonical):
            forced = matcher.forced_tokens()
            assert forced == canonical[index : index + len(forced)]
            assert matcher.is_token_allowed(token)
            num_forced += bool(forced)
            matcher.accept_token(token)
        assert matcher.is_finished() and num_forced >= len(canonical) / 2


@for_each_backend
@for_each_tokenizer
def test_only_text_tokens_are_allowed_inside_a_string(name, backend):
    tokenizer = load_real_tokenizer(name)
    grammar = compile_grammar(tokenizer, json_schema=PET, backend=backend)
    prefix_ids = tokenizer.encode_continuation('{"animal": "cat", "number_of_legs": 4, "name": "a')
    allowed_ids = set(get_allowed_ids(accept_tokens(grammar.matcher(), prefix_ids), len(tokenizer)).tolist())
    assert {tokenizer.kind(token) for token in allowed_ids} <= {TokenKind.TEXT, TokenKind.ADDED}
    assert len(allowed_ids) > 0.9 * len(tokenizer) and not allowed_ids & set(tokenizer.eos_ids)


@for_each_backend
def test_literal_text_of_a_control_token_stays_text(tokenizer, backend):
    forced = compile_grammar(tokenizer, choices=["a<|im_end|>b"], backend=backend).matcher().forced_tokens()
    assert b"".join(map(tokenizer.token_bytes, forced)) == b"a<|im_end|>b"


@for_each_backend
def test_grammar_cannot_allow_a_control_token(tokenizer, backend):
    matcher = compile_grammar(tokenizer, grammar='start: "a" | <[1]>', backend=backend).matcher()
    assert get_allowed_ids(matcher, len(tokenizer)).tolist() == tokenizer.encode("a")


@for_each_backend
def test_added_token_is_allowed_by_its_bytes(backend):
    qwen = load_real_tokenizer("qwen3")
    assert (
        compile_grammar(qwen, regex="<think>a|b", backend=backend)
        .matcher()
        .is_token_allowed(qwen.marker_id("<think>"))
    )


@for_each_backend
def test_every_eos_is_allowed_only_in_an_accepting_state(tokenizer, backend):
    case = FIELD_CASES["second-eos-in-string"]["input"]
    grammar = compile_grammar(
        tokenizer, json_schema=case["schema"], stop_ids=case["eos_ids"], backend=backend
    )
    matcher = accept_tokens(grammar.matcher(), tokenizer.encode(case["prefix"]))
    assert not {0, 2} & set(get_allowed_ids(matcher, len(tokenizer)))
    for token in (*tokenizer.encode('"'), 0, 2):  # a bitmask may be requested even after a stop
        matcher.accept_token(token)
        assert get_allowed_ids(matcher, len(tokenizer)).tolist() == [0, 2] and matcher.is_finished()


@for_each_backend
@pytest.mark.parametrize("table_is_padded", [True, False])
def test_padding_is_never_allowed(tokenizer, backend, table_is_padded):
    width = FIELD_CASES["padded-vocab"]["input"]["logits_width"]
    table = tokenizer.table.pad_to_width(width) if table_is_padded else None
    matcher = compile_grammar(tokenizer, regex="[ab]", table=table, backend=backend).matcher()
    assert [tokenizer.decode([token]) for token in get_allowed_ids(matcher, width)] == ["a", "b"]
    assert not matcher.is_token_allowed(49200)


@for_each_backend
def test_text_stop_id_is_avoided_by_another_tokenization(tokenizer, backend):
    (stop,) = tokenizer.encode(" world")
    grammar = compile_grammar(tokenizer, choices=["hello world!"], stop_ids=[2, stop], backend=backend)
    for seed in range(5):
        tokens, ended = random_walk(grammar.matcher(), grammar.table, [2, stop], np.random.default_rng(seed))
        assert ended and tokenizer.decode(tokens) == "hello world!"


@for_each_backend
def test_unavoidable_stop_id_is_named_in_the_error(tokenizer, backend):
    (stop,) = tokenizer.encode("7")
    matcher = compile_grammar(tokenizer, choices=["7"], stop_ids=[stop], backend=backend).matcher()
    assert matcher.forced_tokens() == []
    with pytest.raises(GrammarError, match=f"needs the token '7' here, but its id {stop} is a stop id"):
        get_allowed_ids(matcher, len(tokenizer))


@for_each_backend
def test_byte_without_a_token_raises_instead_of_stopping(tokenizer, backend):
    grammar = compile_grammar(tokenizer, regex="a\x04b(c|d)", backend=backend)
    matcher = accept_tokens(grammar.matcher(), tokenizer.encode("a"))
    assert matcher.forced_tokens() == []
    with pytest.raises(GrammarError, match="dead end"):
        get_allowed_ids(matcher, len(tokenizer))
    assert not matcher.is_finished() and not matcher.is_token_allowed(2) and not grammar.allows("abc")


def test_llguidance_failure_raises_instead_of_stopping(tokenizer, monkeypatch):
    monkeypatch.setattr(llguidance_backend, "_LIMITS", LLParserLimits(step_max_items=100))
    backend = get_backend("llguidance", tokenizer, None).inline_backend  # a worker would not see the patch
    state, _ = backend.compile(Source("lark", 'start: "!" s\ns: s s | /[a-z]/'))
    stop_tokens = StopTokens(backend.vocabulary, frozenset(tokenizer.eos_ids))
    matcher = accept_tokens(StopMatcher(state, stop_tokens, GrammarBudget()), tokenizer.encode("!"))
    for query in (
        lambda: get_allowed_ids(matcher, len(tokenizer)),
        matcher.is_finished,
        lambda: matcher.is_token_allowed(100),
    ):
        with pytest.raises(GrammarError, match="llguidance cannot follow"):
            query()


@for_each_backend
def test_ambiguous_grammar_exceeds_the_matching_limit(tokenizer, backend, monkeypatch):
    monkeypatch.setattr(limits, "MATCH_SECONDS", 0.05)
    matcher = compile_grammar(
        tokenizer, grammar="start: s\ns: s s | s s s | /[a-z ]/", backend=backend
    ).matcher()
    with pytest.raises(GrammarError, match=r"exceeded the request's limit|Too many items"):
        for token in tokenizer.encode(" international" * 200):
            get_allowed_ids(accept_tokens(matcher, [token]), len(tokenizer))


def test_digit_class_is_ascii(tokenizer):
    assert not compile_grammar(tokenizer, regex=r"\d").allows("٣")


@for_each_backend
def test_whitespace_option_bounds_whitespace_runs(tokenizer, backend):
    texts = ['{"a": [1, 2]}', '{"a":[1,2]}', '{"a":\n  [1]}', '{"a":    [1]}', "{" + " " * 300 + '"a": []}']
    schema = {
        "type": "object",
        "properties": {"a": {"type": "array"}},
        "x-guidance": {"whitespace_flexible": True},
    }

    def check_texts(**options):
        return [
            compile_grammar(tokenizer, json_schema=schema, backend=backend, **options).allows(t)
            for t in texts
        ]

    assert check_texts() == [True, False, False, False, False]
    assert check_texts(whitespace=Whitespace(3)) == [True, True, True, False, False]
    assert check_texts(whitespace=UNBOUNDED_WHITESPACE) == [True] * 5


@for_each_backend
def test_bitmask_uses_an_incorrect_table_and_the_validator_rejects_the_result(tokenizer, backend):
    rows = tokenizer.table.rows
    shifted = TokenTable([*rows[:300], *rows[301:], b""], tokenizer.table.kinds)
    grammar = compile_grammar(tokenizer, choices=["positive"], table=shifted, backend=backend)
    tokens = grammar.matcher().forced_tokens()
    assert b"".join(shifted.rows[token] for token in tokens) == b"positive"
    with pytest.raises(GrammarError, match="not one of the choices"):
        grammar.parse(tokenizer.decode(tokens))


@for_each_backend
def test_control_tokens_with_bytes_in_the_table_are_allowed_except_stop_ids(tokenizer, backend):
    true_table = tokenizer.table
    named_table = TokenTable(
        [row or true_table.name(i).encode() for i, row in enumerate(true_table.rows)],
        [TokenKind.TEXT] * len(true_table),
    )
    matcher = compile_grammar(tokenizer, json_schema=STRING, table=named_table, backend=backend).matcher()
    allowed_ids = get_allowed_ids(accept_tokens(matcher, tokenizer.encode('"')), len(true_table))
    assert 1 in allowed_ids and 2 not in allowed_ids
