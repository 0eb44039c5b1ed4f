"""The faulty hooks inside the real engine and server."""

import json

import openai
import pytest

from tests.engine.scripted import create_scripted_engine
from tests.tokens.real import load_real_tokenizer
from toolkit.engine.overrides import Seams
from toolkit.errors import EngineError, GrammarError
from toolkit.faults.recordings import (
    LOGPROBS_REQUEST,
    REPORTED_CHUNKS,
    SENTIMENT_REQUEST,
    CarDescription,
    recording,
)
from toolkit.faults.summary import three_bugs
from toolkit.faults.tables import hugging_face_only
from toolkit.faults.versions import GRAMMAR, LOGPROBS, OURS, STREAMING
from toolkit.server.launcher import serve

STREAM = recording("stream_vllm_0.8.5")["cases"][1]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def mistral():
    with create_scripted_engine(load_real_tokenizer("tekken"), "{}") as engine:
        yield engine


@pytest.fixture(scope="module")
def qwen():
    with create_scripted_engine(load_real_tokenizer("qwen3"), STREAM["ids"], drafts=False) as engine:
        yield engine


@pytest.mark.parametrize("backend", ["xgrammar", "llguidance"])
def test_collapsed_table_allows_token_outside_choices(mistral, backend):
    request = SENTIMENT_REQUEST | {"logit_bias": {23006: 100}, "grammar_backend": backend, "temperature": 0}
    faulty = mistral.with_seams(GRAMMAR["0.8.2"]).chat(**request)
    assert (faulty.text, faulty.finish_reason) == ("Video", "invalid")
    for version in ("0.8.3", OURS):
        assert mistral.with_seams(GRAMMAR[version]).chat(**request).text in ("positive", "negative")


def test_hugging_face_only_rejects_only_mistral_tokenizer(mistral, qwen):
    with pytest.raises(GrammarError, match="Unsupported tokenizer type"):
        mistral.with_seams(Seams(grammar_table=hugging_face_only))
    assert qwen.with_seams(Seams(grammar_table=hugging_face_only)).chat("Hi", regex="ok").text == "ok"


def test_reported_logprobs_request_raises_key_error_and_engine_survives(mistral):
    with pytest.raises(EngineError, match="KeyError: 2"):
        mistral.with_seams(LOGPROBS["0.8.5"]).chat(**LOGPROBS_REQUEST)
    last_tokens = [
        mistral.with_seams(LOGPROBS[v]).chat(**LOGPROBS_REQUEST).tokens[-1] for v in ("0.9.0", "0.10.0", OURS)
    ]
    assert [(token.name, token.logprob) for token in last_tokens] == [("", -9999), ("", 0), ("</s>", 0)]


def test_engine_stream_equals_recorded_chunks(qwen):
    faulty, run = qwen.with_seams(STREAMING["0.8.5"]), STREAM["runs"][1]
    chunks = faulty.stream("Hello", reasoning_parser="none", **run["params"])
    assert [chunk.text for chunk in chunks] == run["chunks_per_token"]
    reasoning = "".join(chunk.reasoning for chunk in faulty.stream("Hello", **run["params"]))
    assert reasoning == run["deepseek_r1_parser"]["reasoning"]
    assert faulty.chat("Hello", **run["params"]).reasoning == "\nOkay, the new user said hello.\n"


def test_server_stream_contains_reported_chunks(qwen):
    with (
        serve(qwen.with_seams(STREAMING["0.8.5"]), reasoning_parser="none") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client,
    ):
        events = client.chat.completions.create(
            model=qwen.name, messages=HELLO, stop=["<|im_end|>"], stream=True
        )
        texts = [text for event in events if (text := event.choices[0].delta.content)]
    for run in REPORTED_CHUNKS:
        assert json.dumps(run)[1:-1] in json.dumps(texts)


def test_server_returns_500_for_logprobs_request_and_survives(mistral):
    request = {"model": mistral.name, "messages": HELLO, "max_tokens": 8}
    with (
        serve(mistral.with_seams(LOGPROBS["0.8.5"])) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0) as client,
    ):
        with pytest.raises(openai.InternalServerError):
            client.chat.completions.create(**request, logprobs=True, top_logprobs=0)
        assert client.chat.completions.create(**request).choices[0].message.content == "{}"


def test_three_bugs_with_the_real_model(engine):
    structured_output, logprobs, chunks = (row for _, row in three_bugs(engine).iterrows())
    assert CarDescription.model_validate_json(structured_output.fixed).brand
    with pytest.raises(json.JSONDecodeError):
        json.loads(structured_output.faulty)
    assert (logprobs.faulty, logprobs.fixed) == ("KeyError: 2", "<|im_end|> has logprob 0")
    assert "| said|" in chunks.fixed and "| said|" not in chunks.faulty
    assert chunks.faulty.replace("|", "") == chunks.fixed.replace("|", "")


def test_three_bugs_with_long_reasoning():
    with create_scripted_engine(
        load_real_tokenizer("qwen3"), "<think>" + "Hmm. " * 100, max_model_len=256
    ) as engine:
        structured_output, logprobs, _ = (row for _, row in three_bugs(engine).iterrows())
    assert structured_output.fixed.startswith('{"brand"') and logprobs.fixed == "<|im_end|> has logprob 0"
