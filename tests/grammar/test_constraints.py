"""Choices, regexes and grammars, and what every kind of constraint has in common."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.grammar.matcher_helpers import accept_tokens, for_each_backend, get_allowed_ids
from tests.support import SMOLLM2
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import GrammarError
from toolkit.grammar import compile_grammar
from toolkit.grammar.cache import Cache

SQL = """
    root ::= select_statement
    # a comment
    select_statement ::= "SELECT " column (", " column)* " FROM t"
    column ::= "a" | "b" [0-9]{1,2}
"""
SUMS = """
?start: sum
sum: atom ("+" atom)*
atom: INT | "(" sum ")"
%import common.INT
"""
CHOICES = ["yes", "yes sir", "a🦊b齉c", 'q"\\\n']
LANGUAGES = [
    ({"choices": CHOICES}, CHOICES, ["", "yes ", "no"]),
    ({"choices": ["", "a"]}, ["", "a"], ["aa"]),
    ({"choices": [""]}, [""], ["a"]),
    ({"choices": ["<|im_end|>", "a.c"]}, ["<|im_end|>"], ["abc"]),
    ({"regex": r"\d{2}/[a-c]+"}, ["12/abc"], ["12/", "x12/a", "12/a\n", "1/2a"]),
    ({"regex": r"^(é|ü)\u{1F98A}$"}, ["é🦊"], ["e🦊"]),
    ({"grammar": SQL}, ["SELECT a, b12 FROM t"], ["SELECT FROM t", "SELECT b FROM t"]),
    ({"grammar": "\ufeff" + SQL.replace("\n", "\r\n")}, ["SELECT a FROM t"], ["SELECT"]),
    ({"grammar": 'root ::= word "s"\nword ::= [a-z]+'}, ["cats", "ss"], ["cat", "s"]),
    ({"grammar": 'root ::= "(" root ")" | "x"'}, ["((x))"], ["((x)"]),
    ({"grammar": r'root ::= "d\u00e9cembre"'}, ["décembre"], ["decembre", "d\ue9cembre"]),
    ({"grammar": SUMS}, ["1+(20+3)"], ["1+", "(1"]),
]  # fmt: skip


@pytest.fixture
def tokenizer():
    return load_real_tokenizer("smollm2")


@for_each_backend
@pytest.mark.parametrize(("constraint", "valid_texts", "invalid_texts"), LANGUAGES)
def test_constraint_accepts_exactly_its_language(tokenizer, backend, constraint, valid_texts, invalid_texts):
    grammar = compile_grammar(tokenizer, backend=backend, **constraint)
    for text in valid_texts:
        assert grammar.allows(text) and grammar.parse(text) == text
    for text in invalid_texts:
        assert not grammar.allows(text)
        with pytest.raises(GrammarError, match="The reply"):
            grammar.parse(text)


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({}, "exactly one .* not none"),
        ({"regex": "a", "choices": ["a"]}, "not choices and regex"),
        ({"choices": []}, "one or more strings"),
        ({"choices": "yes"}, "one or more strings"),
        ({"choices": [1]}, "one or more strings"),
        ({"choices": ["\ud800"]}, "surrogate"),
        ({"choices": ["a\x04"]}, "cannot encode"),
        ({"choices": ["a" * 1000] * 1001}, "over the limit"),
        ({"regex": "(a"}, "not a regular expression"),
        ({"regex": "(?=a)a"}, "look-around"),
        ({"regex": "((a{1000}){1000}){1000}"}, "repeats more than"),
        ({"regex": "a?" * 20_000}, "over the limit"),
        ({"regex": "\x04"}, "No text that this vocabulary can encode"),
        ({"regex": 5}, "must be a string"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: missing", "backend": "xgrammar"}, "missing"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "root ::= missing", "backend": "xgrammar"}, "missing"),
        ({"grammar": "root ::= " + "(" * 5000 + '"a"' + ")" * 5000}, "GBNF"),
        ({"grammar": "start: " + '"a"? ' * 20_000}, "over the limit"),
        ({"regex": "a", "backend": "outlines"}, "no grammar backend named 'outlines'"),
        ({"regex": "a", "stop_ids": [10**6]}, "stop id 1000000"),
    ],
)
def test_invalid_constraint_raises_a_one_line_error(tokenizer, constraint, cause):
    with pytest.raises(GrammarError, match=cause) as error:
        compile_grammar(tokenizer, **constraint)
    assert "\n" not in str(error.value) and len(str(error.value)) < 400


def test_tokenizer_may_be_a_hub_id():
    grammar = compile_grammar("openai-community/gpt2", regex="a+")
    assert grammar.accepts("aa") and not grammar.accepts("ab")


def test_lossy_tokenizer_is_rejected():
    with pytest.raises(GrammarError, match="does not keep the bytes"):
        compile_grammar(load_real_tokenizer("bert"), regex="a")


def test_longest_rule_chain_does_not_overflow_the_stack(tokenizer):
    rules = "".join(f'r{i}:"a" r{i + 1}?\n' for i in range(2900))
    assert compile_grammar(tokenizer, grammar=f'start: r0\n{rules}r2900: "b"').allows("aaa")


def test_thousands_of_choices_compile(tokenizer):
    words = [f"item {i * 7919}" for i in range(20_000)]
    assert compile_grammar(tokenizer, choices=words).accepts(words[-1])
    assert compile_grammar(tokenizer, json_schema={"enum": words}).accepts(f'"{words[-1]}"')


@for_each_backend
def test_infinitely_recursive_rule_forces_finitely_many_tokens(tokenizer, backend):
    forced = (
        compile_grammar(tokenizer, grammar='root ::= "ab" root', backend=backend).matcher().forced_tokens()
    )
    assert tokenizer.decode(forced).startswith("abab")


@for_each_backend
def test_matcher_copy_advances_independently(tokenizer, backend):
    a, b = tokenizer.encode("a") + tokenizer.encode("b")
    matcher = accept_tokens(compile_grammar(tokenizer, regex="[ab]b?", backend=backend).matcher(), [a])
    assert accept_tokens(matcher.copy(), [b]).is_finished()
    assert matcher.is_token_allowed(b) and not matcher.is_finished()


@for_each_backend
def test_disallowed_token_is_rejected_without_changing_the_state(tokenizer, backend):
    matcher = compile_grammar(tokenizer, regex="[ab]c", backend=backend).matcher()
    initial_ids = get_allowed_ids(matcher, len(tokenizer)).tolist()
    for token in (*tokenizer.encode("x"), *tokenizer.eos_ids, 1, -1, 10**6):
        assert not matcher.is_token_allowed(token)
        with pytest.raises(GrammarError, match="does not allow"):
            matcher.accept_token(token)
    assert get_allowed_ids(matcher, len(tokenizer)).tolist() == initial_ids
    assert [matcher.count_allowed_bytes(data) for data in (b"bc", b"bcc", b"bx", b"")] == [2, 2, 1, 0]


def test_cache_key_includes_property_order(tokenizer):
    def compile_with_keys(*keys):
        return compile_grammar(
            tokenizer, json_schema={"properties": dict.fromkeys(keys, True), "required": ["a", "b"]}
        )

    assert compile_with_keys("a", "b") is compile_with_keys("a", "b")
    assert compile_with_keys("b", "a").allows('{"b": 1, "a": 1}') and not compile_with_keys("a", "b").allows(
        '{"b": 1, "a": 1}'
    )


def test_cache_is_bounded_and_stores_no_failure():
    cache, built_keys = Cache(2), []

    def get_value(key):
        return cache.get(key, lambda: built_keys.append(key) or 1 / key)

    for key in (1, 2, 1, 3):
        get_value(key)
    with pytest.raises(ZeroDivisionError):
        get_value(0)
    for key in (1, 3, 2):
        get_value(key)
    assert built_keys == [1, 2, 3, 0, 2]


def test_slow_cache_build_is_shared_and_blocks_no_other_key():
    cache, release, built_keys = Cache(4), threading.Event(), []
    with ThreadPoolExecutor(4) as pool:
        futures = [
            pool.submit(cache.get, "slow", lambda: built_keys.append(1) or release.wait()) for _ in range(4)
        ]
        assert cache.get("quick", lambda: "done") == "done"
        release.set()
    assert [future.result() for future in futures] == [True] * 4 and built_keys == [1]


@for_each_backend
def test_threads_share_a_grammar(tokenizer, backend):
    def is_allowed(number):
        return compile_grammar(tokenizer, regex=r"n=\d*[02468]", backend=backend).allows(f"n={number}")

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(is_allowed, range(200))) == [True, False] * 100


def test_default_backend_does_not_import_torch():
    code = f"""
import sys, toolkit as tk
assert tk.compile_grammar(tk.load_tokenizer({SMOLLM2!r}), json_schema={{"type": "null"}}).accepts("null")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
def test_choice_may_contain_any_character(backend):
    choices = [f"a{chr(code)}" for code in [*range(1, 256), 0x2028, 0xFEFF]]
    grammar = compile_grammar(load_real_tokenizer("gpt2"), choices=choices, backend=backend)
    assert all(map(grammar.accepts, choices))


@pytest.mark.parametrize(
    "wrapper",
    [
        {"name": "car", "strict": True, "schema": {"type": "object"}},
        {"type": "json_schema", "json_schema": {"name": "car", "schema": {"type": "object"}}},
        {"name": "weather", "description": "The sky.", "parameters": {"type": "object"}},
    ],
)
def test_api_wrapper_is_rejected_as_a_schema(wrapper):
    with pytest.raises(GrammarError, match="wrapper around a schema"):
        compile_grammar(load_real_tokenizer("smollm2"), json_schema=wrapper)


def test_regex_error_ends_with_its_cause():
    with pytest.raises(GrammarError, match=r"\(in regex\): look-around, .* is not supported\.$"):
        compile_grammar(load_real_tokenizer("smollm2"), regex="(?=a)a")
