"""GBNF token references have llama.cpp's meaning on both backends."""

import random
from functools import cache

import pytest

from tests.engine.scripted import chat_streamed_and_unstreamed, create_scripted_engine
from tests.grammar.gbnf_recognizer import Recognizer
from tests.grammar.matcher_helpers import accept_tokens, for_each_backend, get_allowed_ids
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import GrammarError
from toolkit.grammar import compile_grammar
from toolkit.tokens.table import TokenKind, TokenTable

TOKEN_TEXTS = ["a", "b", "c", "ab", "bc", "cc", "abc", "<x>", "", "", "<", "x", ">", "<b>"]
ADDED_ID, CONTROL_ID, STOP_ID = 7, 8, 9
ATOMS = [
    '"a"', '"b"', '"ab"', '"abc"', '"<x>"', "[a-c]", "[^a]", ".", "<[7]>", "<[8]>", "<[3]>", "<[3-5]>",
    "<[4,7-8]>", "!<[7]>", "!<[8]>", "!<[3-6,8]>",
]  # fmt: skip
THINKING = 'root ::= <think> !</think>* </think> "\\n\\n" ("yes" | "no")'


@cache
def get_small_table():
    """With a token for each other ASCII character, since the placeholder ids are those of single bytes."""
    texts = TOKEN_TEXTS + [chr(code) for code in range(1, 128) if chr(code) not in TOKEN_TEXTS]
    special_kinds = {ADDED_ID: TokenKind.ADDED, CONTROL_ID: TokenKind.CONTROL, STOP_ID: TokenKind.CONTROL}
    kinds = [special_kinds.get(token_id, TokenKind.TEXT) for token_id in range(len(texts))]
    return TokenTable([text.encode() for text in texts], kinds, {CONTROL_ID: "<|c|>", STOP_ID: "<|end|>"})


def compile_small(text, backend):
    return compile_grammar(
        load_real_tokenizer("gpt2"),
        grammar=text,
        backend=backend,
        table=get_small_table(),
        stop_ids=[STOP_ID],
    )


def generate_grammar(rng):
    """No alternative starts with a rule name or a repetition that may be empty, so none is left-recursive."""

    def generate_item():
        atom = rng.choice([*ATOMS, "inner", f"({rng.choice(ATOMS)} | {rng.choice(ATOMS)})"])
        return atom + rng.choice(["", "", "*", "+", "?", "{2}", "{0,2}"])

    def generate_sequence():
        return " ".join([rng.choice(ATOMS), *(generate_item() for _ in range(rng.randint(0, 3)))])

    return (
        f"root ::= {generate_sequence()} | {generate_sequence()} inner\n"
        f"inner ::= {generate_sequence()} | {rng.choice(ATOMS)}\nunused ::= <[7]>"
    )


@for_each_backend
def test_random_grammars_agree_with_the_recognizer_at_every_token(backend):
    rng, table = random.Random(0), get_small_table()
    token_ids = [token_id for token_id in range(len(TOKEN_TEXTS)) if token_id != STOP_ID]
    for _ in range(150):
        text = generate_grammar(rng)
        grammar, recognizer = compile_small(text, backend), Recognizer(text)
        for _ in range(4):
            matcher, state, history = grammar.matcher(), recognizer.start, []
            for _ in range(6):
                successors = {t: recognizer.accept_token(state, t, TOKEN_TEXTS[t]) for t in token_ids}
                expected = {t for t in token_ids if successors[t]} | ({STOP_ID} if () in state else set())
                allowed = {int(t) for t in get_allowed_ids(matcher, len(table)) if t < len(TOKEN_TEXTS)}
                assert allowed <= expected, (text, history)
                for token_id in expected - allowed:  # of forced text, llguidance offers the canonical token
                    assert backend == "llguidance" and not recognizer.accept_token(state, token_id, "")
                    assert TOKEN_TEXTS[token_id][0] in {TOKEN_TEXTS[t][:1] for t in allowed}, (text, history)
                assert {t for t in range(len(TOKEN_TEXTS)) if matcher.is_token_allowed(t)} == allowed
                forced = matcher.forced_tokens()
                assert not forced or allowed == {forced[0]}
                accept_tokens(matcher.copy(), forced)
                if expected == {STOP_ID}:
                    assert matcher.is_finished()
                    break
                history.append(rng.choice(sorted(expected - {STOP_ID})))
                matcher.accept_token(history[-1])
                state = successors[history[-1]]


@for_each_backend
@pytest.mark.parametrize(
    ("text", "accepted", "rejected"),
    [
        ('root ::= <x> "a" <|c|>', ["<x>a<|c|>"], ["<x>a", "a<|c|>"]),
        ("root ::= <b>+", ["<b>"], ["b"]),
        ("root ::= <|c|> .*", ["<|c|>abc<x>"], ["<|c|>a<|c|>"]),
        ("root ::= !<x>{2}", ["abca"], ["abc", "a<x>"]),
        ('root ::= "<x>" [<] # <missing>', ["<x><"], ["<x>"]),
    ],
)
def test_text_is_matched_as_its_canonical_tokens(backend, text, accepted, rejected):
    grammar = compile_small(text, backend)
    assert [sample for sample in accepted + rejected if grammar.accepts(sample)] == accepted


@for_each_backend
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("root ::= <think>", "<think>, which is not a single token"),
        ("root ::= !<[5000]>", "token id 5000, but the vocabulary has only"),
        (
            "root ::= " + " ".join(f"<[{token_id}]>" for token_id in range(130)),
            "more than 12. sets of tokens",
        ),
        ("root ::= !<[0-9999]>", "No t.* satisfies the"),
    ],
    ids=["name", "id", "classes", "empty"],
)
def test_unresolvable_reference_is_rejected(backend, text, message):
    with pytest.raises(GrammarError, match=message):
        compile_small(text, backend)


@for_each_backend
def test_exponentially_ambiguous_negation_raises_an_error_that_names_it(backend):
    matcher = accept_tokens(compile_small('root ::= (!<x> | "a")*', backend).matcher(), [0] * 6)
    with pytest.raises(GrammarError, match="more than 64 parses, because a negated token reference"):
        matcher.accept_token(0)


def chat_scripted(tokenizer_name, script, messages="Hello", **options):
    with create_scripted_engine(load_real_tokenizer(tokenizer_name), script) as engine:
        return chat_streamed_and_unstreamed(engine, messages, temperature=0, max_tokens=40, **options)[0]


@for_each_backend
def test_grammar_that_references_reasoning_tags_covers_the_reasoning(backend):
    reply = chat_scripted(
        "qwen3", "<think>\nIt is.\n</think>\n\nyes, sure", grammar=THINKING, grammar_backend=backend
    )
    assert (reply.reasoning.strip(), reply.text, reply.finish_reason) == ("It is.", "yes", "stop")


def test_reasoning_tag_in_the_prompt_counts_as_matched():
    with create_scripted_engine(load_real_tokenizer("qwen3"), "It is.\n</think>\n\nno") as engine:
        prompt = "<|im_start|>assistant\n<think>\n"
        reply = engine.generate(
            prompt, grammar=THINKING, reasoning_parser="auto", temperature=0, max_tokens=20
        )
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("It is.\n", "no", "stop")


@for_each_backend
def test_engine_generates_a_referenced_control_token(backend):
    grammar = 'root ::= "Hi" <|im_start|> [a-z]+'
    reply = chat_scripted("smollm2", "Hi<|im_start|>there!", grammar=grammar, grammar_backend=backend)
    assert (reply.text, reply.finish_reason) == ("Hithere", "stop")
    assert load_real_tokenizer("smollm2").marker_id("<|im_start|>") in [token.id for token in reply.tokens]


def test_options_that_conflict_with_a_reasoning_tag_reference_are_rejected():
    with pytest.raises(GrammarError, match="thinking_budget cannot be applied"):
        chat_scripted("qwen3", "", grammar=THINKING, thinking_budget=4)
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "ye"}]
    with pytest.raises(GrammarError, match="continue_final_message cannot be combined"):
        chat_scripted(
            "qwen3", "", messages, grammar=THINKING, chat_template_kwargs={"continue_final_message": True}
        )
