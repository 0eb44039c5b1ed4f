"""The options that edit logits or the prompt, as users call them."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.scripted import EXTRACT
from tests.engine.transformers_models import create_model, create_prompts, load_saved_model
from toolkit.engine.context_length import ContextLengthError
from toolkit.errors import RequestError

MODEL_TYPE = "llama"
PADDING_IDS = list(range(600, 608))


@pytest.fixture(scope="module", params=["cpu", "torch", "transformers"])
def small_engine(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    with load_saved_model(create_model(MODEL_TYPE), directory, backend=request.param) as engine:
        yield engine


def generate_with_transformers(prompt, **kwargs):
    output = create_model(MODEL_TYPE).generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=12, suppress_tokens=PADDING_IDS, **kwargs
    )
    return output[0, len(prompt) :].tolist()


def test_processors_match_transformers_and_see_each_token_once(small_engine):
    (prompt,), calls = create_prompts(9), []
    processors = [transformers.RepetitionPenaltyLogitsProcessor(3.0), lambda ids, logits: logits.roll(7, -1)]

    def wrap_processor(processor):
        return lambda ids, logits: processor(torch.tensor([prompt + ids]), logits[None])[0]

    def record_call(output_ids, logits):
        calls.append(output_ids)
        return logits

    def suppress_padding(ids, logits):
        return logits.index_fill(1, torch.tensor(PADDING_IDS), -torch.inf)

    reply = small_engine.generate(
        prompt,
        temperature=0,
        max_tokens=12,
        logits_processors=[*map(wrap_processor, processors), record_call],
    )
    expected = prompt.copy()
    for _ in reply.tokens:
        ids = torch.tensor([expected])
        logits = create_model(MODEL_TYPE)(ids).logits[:, -1]
        for processor in (*processors, suppress_padding):
            logits = processor(ids, logits)
        expected.append(logits.argmax().item())
    assert reply.token_ids == expected[len(prompt) :]
    assert calls == [reply.token_ids[:length] for length in range(len(reply.tokens))]


def test_processor_sees_the_tokens_that_a_grammar_forces(small_engine):
    lengths = []
    reply = small_engine.generate(
        "Hello", regex="lives in a town", logits_processors=[lambda ids, x: lengths.append(len(ids)) or x]
    )
    assert reply.text == "lives in a town" and lengths[: len(reply.tokens) - 1] == [
        *range(len(reply.tokens) - 1)
    ]


def test_raw_logprobs_ignore_processors(small_engine):
    def force_token(output_ids, logits):
        return logits.index_fill(0, torch.tensor([17]), 1000)

    options = {"max_tokens": 1, "logprobs": 0, "logits_processors": [force_token]}
    (raw,) = small_engine.generate([5, 6], **options).tokens
    (processed,) = small_engine.generate([5, 6], logprobs_mode="processed", **options).tokens
    expected = torch.from_numpy(small_engine.logits([5, 6])[-1]).log_softmax(0)[17].item()
    assert (raw.id, raw.logprob, processed.logprob) == pytest.approx((17, expected, 0), abs=1e-4)


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda ids, logits: 1 / 0, "raised ZeroDivisionError"),
        (lambda ids, logits: None, "must return a tensor of shape"),
        (lambda ids, logits: logits * torch.nan, "returned NaN"),
        ("not callable", "Invalid value for logits_processors"),
    ],
)
def test_faulty_processor_fails_only_its_request(small_engine, processor, message):
    with pytest.raises(RequestError, match=message):
        small_engine.generate("Hello", max_tokens=2, logits_processors=[processor])
    assert small_engine.generate("Hello", max_tokens=1).finish_reason


def test_bad_words_and_allowed_ids_match_transformers(small_engine):
    (prompt,), tokenizer = create_prompts(9), small_engine.tokenizer
    allowed_ids = sorted({*tokenizer.encode("a b"), *tokenizer.encode(" a"), *tokenizer.encode("b")})
    options = {"temperature": 0, "max_tokens": 12, "allowed_token_ids": allowed_ids}
    restriction = {"prefix_allowed_tokens_fn": lambda row, ids: allowed_ids}
    reply = small_engine.generate(prompt, **options)
    assert reply.token_ids == generate_with_transformers(prompt, **restriction)

    word = reply.tokens[0].bytes.decode().strip()
    bad_words_ids = [tokenizer.encode(word), tokenizer.encode(f" {word}")]
    reply = small_engine.generate(prompt, bad_words=[word], **options)
    assert word not in reply.text
    assert reply.token_ids == generate_with_transformers(prompt, bad_words_ids=bad_words_ids, **restriction)


@pytest.mark.parametrize("seed", range(5))
def test_no_tokenization_spells_a_bad_word(engine, seed):
    pieces = ["a", "b", "ab", "ba", " ", " a", " b", " ab"]
    allowed_ids = [token_id for piece in pieces for token_id in engine.tokenizer.encode(piece)]
    options = {"allowed_token_ids": allowed_ids, "temperature": 2, "seed": seed, "max_tokens": 24, "n": 4}

    def list_token_runs(bad_words):
        replies = engine.generate("ab a b aba ba bab abab", bad_words=bad_words, **options)
        rows = [[token.bytes for token in reply.tokens] for reply in replies]
        return {b"".join(row[start:end]) for row in rows for end in range(25) for start in range(end)}

    spellings = {b"aba", b" aba", b"b a", b" b a"}
    assert list_token_runs([]) & spellings
    assert not list_token_runs(["aba", "b a"]) & spellings


def test_bad_word_of_several_tokens_bans_only_its_last(engine):
    options = {"temperature": 0, "max_tokens": 3}
    assert engine.generate("The capital of France is", **options).text.startswith(" Paris.")
    reply = engine.generate("The capital of France is", bad_words=["Paris."], **options)
    assert reply.text.startswith(" Paris") and not reply.text.startswith(" Paris.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed_token_ids": []}, "Invalid value for allowed_token_ids"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids has the id 1000000"),
        ({"bad_words": [" "]}, "Invalid value for bad_words"),
        ({"bad_words": "word"}, "Invalid value for bad_words"),
        ({"truncate_prompt_tokens": 0}, "must be positive, or -1"),
        ({"token_healing": True, "regex": "a"}, "token_healing cannot be combined"),
    ],
)
def test_invalid_options_are_rejected(engine, options, message):
    with pytest.raises(RequestError, match=message):
        engine.prepare("Hello", **options)


def test_truncation_keeps_the_end_of_the_prompt(engine):
    text = "one two three " * 50_000
    token_ids, limit = engine.tokenizer.encode(text), engine.max_model_len
    assert engine.prepare(text, truncate_prompt_tokens=5).prompt_ids == token_ids[-5:]
    assert (
        engine.prepare(token_ids, truncate_prompt_tokens=-1, max_tokens=9).prompt_ids
        == token_ids[9 - limit :]
    )
    assert engine.prepare([4, 5], truncate_prompt_tokens=5).prompt_ids == [4, 5]


def test_context_overflow_has_its_token_counts_also_in_a_batch(engine):
    limit = engine.max_model_len
    with pytest.raises(ContextLengthError, match="Item 1 of the batch") as raised:
        engine.generate_batch([[5], [5] * limit], max_tokens=3)
    error = raised.value
    assert (error.num_prompt_tokens, error.max_tokens, error.max_model_len) == (limit, 3, limit)


@pytest.mark.parametrize(
    ("prompt", "continuation"),
    [
        ("Water freezes at zero degrees ", "Celsius"),
        ("The capital of France is Par", "is"),
        ("See https:", "//"),
    ],
)
def test_healed_text_starts_after_the_prompt(engine, prompt, continuation):
    request = engine.prepare(prompt, token_healing=True, temperature=0, max_tokens=3)
    (reply,) = engine.run([request])
    assert reply.text.startswith(continuation) and reply.tokens[0].bytes != continuation.encode()
    assert "".join(chunk.text for chunk in engine.chunks(request)) == reply.text


@given(st.sampled_from([*EXTRACT["paragraphs"][:4], "naïve 🦊 café"]), st.integers(1, 60), st.integers(0, 4))
@settings(max_examples=12, deadline=None, derandomize=True)
def test_healing_never_changes_the_prompts_text(small_engine, text, length, max_tokens):
    prompt = text[:length]
    reply = small_engine.generate(prompt, token_healing=True, max_tokens=max_tokens, seed=length)
    assert small_engine.tokenizer.decode(reply.prompt_ids + reply.token_ids) == prompt + reply.text


def test_stop_string_ignores_the_healed_bytes(engine):
    options = {"token_healing": True, "temperature": 0, "max_tokens": 4, "stop": [" ", "."]}
    assert engine.generate("The capital of France is ", **options).text == "Paris"
