"""The command lines and requests of the bug reports, unmodified except for the model, port and host."""

import argparse
import json
import shlex
import signal
import subprocess

import pytest
from pydantic import BaseModel

from tests.server.support import CHAT_URL, HI_MESSAGES, read_events, start_server_process
from tests.support import SMOLLM2
from tests.tokens.real import load_real_tokenizer
from toolkit.commands import main
from toolkit.commands import serve as command
from toolkit.errors import RequestError
from toolkit.instruments.probe.forcing import build_object_schema
from toolkit.models.synthetic import write_checkpoint

MINISTRAL = (
    "{} --tokenizer_mode mistral --config_format mistral --load_format mistral --max-model-len 4096 "
    "--gpu-memory-utilization 0.95"
)
MISTRAL_SMALL = (
    "--host 127.0.0.1 --port 0 --model {} --tokenizer-mode mistral --config-format mistral "
    "--config-format mistral --load-format mistral --limit-mm-per-prompt image=10,video=0 "
    "--max-model-len 64000 --tool-call-parser mistral --enable-auto-tool-choice"
)
LOGPROBS = "{} --tokenizer-mode mistral  --config-format mistral --load-format mistral"
QWEN = "{} --enable-reasoning-parser --reasoning-parser deepseek_r1"

CHOICE_CURL = """curl "{url}/v1/chat/completions" \\
    -H "Content-Type: application/json" \\
    -H "Authorization: Bearer XXX" \\
    -d '{
        "model": "{model}",
        "messages": [{"role": "user", "content": "Classify this sentiment: vLLM is wonderful!"}],
        "guided_choice": ["positive", "negative"]
    }'"""
LOGPROBS_CURL = """curl -s -X POST \\
  -H "Content-Type: application/json" \\
  "{url}/v1/chat/completions" \\
  --data-binary @- << _EOF
  {
   "model": "{model}",
   "logprobs": true,
   "top_logprobs": 2,
   "messages": [{"role": "user", "content":  " "}],
   "guided_json": {"properties": {}}
  }
_EOF"""


class CarDescription(BaseModel):
    brand: str
    model: str
    car_type: str


CAR_MESSAGES = [
    {
        "role": "user",
        "content": "Generate a JSON with the brand, model and car_type of the most iconic car from the 90's",
    }
]


def run_curl(line, api, model):
    line = line.replace("{url}", api.url).replace("{model}", str(model))
    return json.loads(subprocess.run(line, shell=True, capture_output=True, check=True).stdout)["choices"][0]


def send_reported_requests(api, model):
    completion = api.openai.chat.completions.create(
        model=str(model),
        messages=CAR_MESSAGES,
        extra_body={"guided_json": CarDescription.model_json_schema()},
        seed=42,
    )
    assert list(json.loads(completion.choices[0].message.content))[:3] == ["brand", "model", "car_type"]
    assert run_curl(CHOICE_CURL, api, model)["message"]["content"] in ("positive", "negative")
    choice = run_curl(LOGPROBS_CURL, api, model)
    *tokens, eos = choice["logprobs"]["content"]
    json.loads(choice["message"]["content"])
    assert bytes(byte for token in tokens for byte in token["bytes"]).decode() == choice["message"]["content"]
    assert (eos["token"] in ("</s>", "<|im_end|>"), eos["bytes"], len(eos["top_logprobs"])) == (True, [], 2)


def parse_serve_flags(line):
    parser = argparse.ArgumentParser()
    command.configure(parser)
    return command.build_serve_kwargs(parser.parse_args(shlex.split(line)))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("M", {"host": "127.0.0.1", "port": 8000, "reasoning_parser": "auto", "checkpoint_format": "auto"}),
        (
            MINISTRAL,
            {"tokenizer_mode": "mistral", "checkpoint_format": "mistral", "gpu_memory_utilization": 0.95},
        ),
        (MISTRAL_SMALL, {"checkpoint_format": "mistral", "max_model_len": 64000, "port": 0}),
        (LOGPROBS, {"tokenizer_mode": "mistral", "checkpoint_format": "mistral"}),
        (QWEN, {"reasoning_parser": "think"}),
        ("M --enable-reasoning --reasoning-parser deepseek_r1", {"reasoning_parser": "think"}),
        (
            "M --enable_reasoning --max_model_len=9 --api_key k",
            {"reasoning_parser": "think", "max_model_len": 9, "api_key": ["k"]},
        ),
        ("M --served-model-name a b --served_model_name c", {"names": ["a", "b", "c"]}),
    ],
)
def test_flags_map_to_serve_keywords(line, expected):
    assert parse_serve_flags(line.format("M")).items() >= (expected | {"model": "M"}).items()


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("", "one model"),
        ("a --model b", "one model"),
        ("a --config-format mistral --load-format safetensors", "one format"),
        ("a --enable-reasoning --reasoning-parser none", "conflicts"),
    ],
)
def test_conflicting_flags_are_rejected(line, expected_message, capsys):
    assert main(["serve", *line.split()]) == 2
    assert expected_message in capsys.readouterr().err


def test_api_key_is_read_from_environment(monkeypatch):
    monkeypatch.setenv("TOKENGLASS_API_KEY", "k")
    assert parse_serve_flags("M")["api_key"] == ["k"]


def test_tool_call_parser_must_match_model():
    command.check_tool_call_parser("hermes", load_real_tokenizer("smollm2"))
    with pytest.raises(RequestError, match="is not mistral"):
        command.check_tool_call_parser("mistral", load_real_tokenizer("smollm2"))


@pytest.mark.parametrize(
    ("line", "family"),
    [
        (MISTRAL_SMALL, "mistral"),
        (MINISTRAL + " --port 0", "ministral"),
        pytest.param(LOGPROBS + " --port 0", "mistral", marks=pytest.mark.slow),
    ],
    ids=["mistral-small", "ministral", "logprobs"],
)
def test_mistral_bug_reports(tmp_path, line, family):
    model = write_checkpoint(tmp_path, family, format="mistral", vision=family == "mistral")
    bias_weights_to_close_strings(model)
    with start_server_process(*shlex.split(line.format(model))) as api:
        assert ("text only" in api.output) == ("--limit-mm-per-prompt" in line)
        send_reported_requests(api, model)


def bias_weights_to_close_strings(model_directory):
    """Random weights would never close a JSON string, so closing tokens get high logits."""
    from safetensors.torch import load_file, save_file

    path = model_directory / "consolidated.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tokenizer = load_real_tokenizer("tekken")
    weights["tok_embeddings.weight"][:, 0], weights["norm.weight"][0] = 50, 1
    for text, weight in {"}": 8, '"': 10, '",': 12, '"}': 14}.items():
        weights["output.weight"][tokenizer.encode(text), 0] = weight
    weights["output.weight"][tokenizer.eos_ids[0], 0] = 16
    save_file(weights, path)


@pytest.mark.parametrize("line", [QWEN, pytest.param("{}", marks=pytest.mark.slow)])
def test_qwen_bug_report(tmp_path, line):
    model = write_checkpoint(tmp_path, "qwen3", fp8="block")
    tokenizer = load_real_tokenizer("qwen3")
    think_start_id, think_end_id = tokenizer.marker_id("<think>"), tokenizer.marker_id("</think>")
    # Random weights generate no reasoning, so logit_bias and thinking_budget force it.
    reasoning_fields = {"logit_bias": {think_start_id: 100, think_end_id: -100}, "thinking_budget": 3}
    with start_server_process(*shlex.split(line.format(model)), "--port", 0) as api:
        request = {
            "model": str(model),
            "messages": HI_MESSAGES,
            "stream": True,
            "stop": ["<|im_end|>"],
            "max_tokens": 12,
        }
        extra_fields = reasoning_fields | {"guided_choice": ["Okay"], "return_token_ids": True}
        chunks = [
            chunk.choices[0]
            for chunk in api.openai.chat.completions.create(**request, extra_body=extra_fields)
        ]
        unparsed_fields = {"logit_bias": {think_start_id: 100}, "reasoning_parser": "none"}
        tags = [
            chunk.choices[0].delta.content
            for chunk in api.openai.chat.completions.create(**request, extra_body=unparsed_fields)
        ]
    ids = [token for chunk in chunks for token in chunk.token_ids]
    assert (ids[0], ids.count(think_end_id)) == (think_start_id, 1)
    assert "".join(chunk.delta.content or "" for chunk in chunks) == "Okay"
    assert "".join(getattr(chunk.delta, "reasoning_content", "") for chunk in chunks)
    assert "".join(tags) == "<think>" * 12
    assert not any(text.replace("<think>", "") for text in tags)


def test_openai_client_with_real_model_and_sigterm_drain():
    tool = {
        "type": "function",
        "function": {
            "name": "weather",
            "strict": True,
            "parameters": build_object_schema(city={"enum": ["Oslo"]}),
        },
    }
    with start_server_process(SMOLLM2, "--port", 0, "--kv-cache-tokens", 2048, "--api-key", "-") as api:
        client = api.openai.chat.completions
        parsed = client.parse(
            model=SMOLLM2, messages=CAR_MESSAGES, response_format=CarDescription, temperature=0
        )
        assert isinstance(parsed.choices[0].message.parsed, CarDescription)

        with client.stream(
            model=SMOLLM2,
            messages=HI_MESSAGES,
            tools=[tool],
            tool_choice="required",
            parallel_tool_calls=False,
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        (call,) = message.tool_calls
        assert (call.function.name, call.function.parsed_arguments) == ("weather", {"city": "Oslo"})
        turns = [*HI_MESSAGES, message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
        assert (
            client.create(model=SMOLLM2, messages=turns, tools=[tool], max_tokens=1).usage.completion_tokens
            == 1
        )

        request = {"messages": HI_MESSAGES, "stream": True, "ignore_eos": True, "max_tokens": 60}
        with api.http.stream(
            "POST", CHAT_URL, json=request, headers={"authorization": "Bearer -"}
        ) as response:
            api.process.send_signal(signal.SIGTERM)
            response.read()
        *_, last, done = read_events(response)
        assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert api.process.wait(60) == 0
        assert "iconic" not in api.process.stdout.read()
