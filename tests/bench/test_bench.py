"""The benchmark's metrics and validation. No test asserts a speed."""

import json
import math
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import toolkit as tk
from tests.client.support import serve_raw
from tests.engine.scripted import create_scripted_engine, create_tiny_checkpoint
from tests.instruments.probe.proxy import ProxyResponse, build_error, proxy
from tests.support import SMOLLM2
from tests.tokens.real import load_real_tokenizer
from toolkit.bench import baseline, memory, timing, workloads
from toolkit.bench.contenders import PythonApi, RequestResult
from toolkit.bench.machine import PeakRates, describe_environment
from toolkit.bench.models import ModelSize, create_engine
from toolkit.bench.remote import HttpTarget
from toolkit.bench.results import Benchmark
from toolkit.bench.timing import Plan, benchmark, validate_result
from toolkit.client.endpoint import Endpoint
from toolkit.commands import main
from toolkit.errors import RequestError, TokenglassError
from toolkit.models.synthetic import write_checkpoint
from toolkit_data import DATA


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_workload_prompts_are_unique(name):
    assert len({workloads.WORKLOADS[name](index).user for index in range(400)}) == 400


@pytest.mark.parametrize(("name", "token_count"), [("prefill", 512), ("long-prompt", 4000)])
def test_long_prompts_have_their_stated_length(name, token_count):
    ids = load_real_tokenizer("smollm2").encode_chat(workloads.WORKLOADS[name](0).messages)
    assert len(ids) == pytest.approx(token_count, rel=0.08)


@pytest.mark.parametrize(
    ("benchmark_request", "result", "expected_error"),
    [
        (workloads.extract(0), RequestResult('{"name": 1}', output_token_count=5), "required"),
        (workloads.extract(0), RequestResult("Sure!", output_token_count=5), "Expecting value"),
        (workloads.classify(0), RequestResult('"legal"', output_token_count=2), "is not one of"),
        (workloads.build_chat_request(0), RequestResult("Hi", output_token_count=2), "2 of 96 tokens"),
        (workloads.build_chat_request(0), RequestResult(error="HTTP 500"), "HTTP 500"),
    ],
)
def test_invalid_result_fails_validation(benchmark_request, result, expected_error):
    assert expected_error in validate_result(benchmark_request, result)


@pytest.mark.parametrize("stream", [True, False])
def test_python_api_and_http_targets_return_the_same_output(stream):
    requests = [
        workloads.classify(0),
        workloads.build_tool_call_request(0),
        workloads.build_sampling_request(0),
    ]
    person = {"name": "A", "age": 3, "city": "B", "department": "sales"}
    call = "<tool_call>\n" + json.dumps({"name": "add_person", "arguments": person})
    with create_scripted_engine(load_real_tokenizer("smollm2"), call) as engine, tk.serve(engine) as server:
        direct, served = (
            target.run_requests(requests, 2, stream)
            for target in (PythonApi(engine), HttpTarget("http", server.url))
        )
    assert [
        validate_result(request, result)
        for request, result in zip(requests * 2, direct + served, strict=True)
    ] == [None] * 6
    assert [(result.text, result.output_token_count) for result in direct] == [
        (result.text, result.output_token_count) for result in served
    ]


@pytest.fixture(scope="module")
def reasoning_engine():
    with create_scripted_engine(load_real_tokenizer("qwen3"), "<think>So.</think>Hi") as engine:
        yield engine


@pytest.fixture(scope="module")
def url(reasoning_engine):
    with tk.serve(reasoning_engine) as server:
        yield server.url


@pytest.fixture
def fixed_machine_rates(monkeypatch):
    monkeypatch.setattr(timing, "measure_peak_rates", lambda kernels: PeakRates(1e9, 1e9))


class FakeTarget:
    """Returns the given results in order, and raises KeyboardInterrupt when they are exhausted."""

    def __init__(self, name, results):
        self.name, self.pid, self.results, self.requests = name, os.getpid(), list(results), []

    def run_requests(self, requests, concurrency, stream):
        if len(self.results) < len(requests):
            raise KeyboardInterrupt
        self.requests += requests
        return [self.results.pop(0) for _ in requests]


VALID_RESULT = RequestResult(
    '"sales"', prompt_token_count=10, output_token_count=4, start_time=0, chunk_times=[1, 2]
)


def test_throughput_utilization_and_latency_percentiles():
    results = [
        VALID_RESULT,
        RequestResult(prompt_token_count=20, output_token_count=6, start_time=1, chunk_times=[4, 6, 9]),
    ]
    assert timing.compute_throughput(results, 2, 2, ModelSize(100, 10, 5), PeakRates(1000, 500)) == {
        "requests/s": 1,
        "tokens/s": 5,
        "prompt tokens/s": 15,
        "% bandwidth": 25,  # five steps of 100 bytes, where 2,000 could be read
        "% matmul": 43,  # 13 + 25 tokens through the layers and 10 through the LM head: 430 of 1,000
    }
    assert timing.compute_latencies(results) == pytest.approx(
        {"first token ms": 2000, "ms/token": (1000 / 3 + 1000) / 2, "gap p50 ms": 2000, "gap p99 ms": 2980}
    )


@pytest.mark.parametrize(
    ("quantization", "hidden_size", "bytes_per_weight"), [(None, 128, 2), ("int8", 128, 1), (None, 256, 1)]
)
def test_weight_bytes_depend_on_quantization(quantization, hidden_size, bytes_per_weight, monkeypatch):
    """Nearly all the weights are the LM head's, which has an int8 sketch from a hidden size of 256."""
    monkeypatch.setenv("TOKENGLASS_TILE", "portable")  # the int16 ISAs store a large matrix in 12 bits
    tokenizer = load_real_tokenizer("smollm2")
    checkpoint = create_tiny_checkpoint(len(tokenizer), hidden_size=hidden_size, tie_word_embeddings=False)
    with tk.Engine(checkpoint, tokenizer=tokenizer, quantization=quantization, kv_cache_tokens=64) as engine:
        weights = hidden_size * (len(tokenizer) + 2 * (64 + 32 + 32 + 64 + 3 * 48))
        assert ModelSize.from_engine(engine).weight_bytes == pytest.approx(
            bytes_per_weight * weights, rel=0.05
        )


@pytest.mark.usefixtures("fixed_machine_rates")
def test_only_valid_results_count_and_request_count_reaches_concurrency(reasoning_engine):
    results = [
        VALID_RESULT,
        VALID_RESULT,
        replace(VALID_RESULT, text="no"),
        replace(VALID_RESULT, error="connection reset"),
        replace(VALID_RESULT, is_truncated=True),
    ]
    target = FakeTarget("peer", results)
    plan = Plan({"classify": workloads.classify}, [4, 4], rounds=1, requests=2, stream=False)
    report = benchmark(reasoning_engine, [target], plan)
    (row,) = report.rows
    assert (row["requests"], row["bad"], row["cut"]) == (4, 2, 1)
    assert row["tokens/s"] / row["requests/s"] == pytest.approx(4)
    assert row["% bandwidth"] * 1e7 == pytest.approx(
        row["requests/s"] * ModelSize.from_engine(reasoning_engine).weight_bytes
    )
    assert math.isnan(row["first token ms"])
    assert (
        report.finding
        == "2 of 4 replies failed their check, and 1 reached max_tokens and were not validated."
    )
    assert all(
        request.options["chat_template_kwargs"] == {"enable_thinking": False} for request in target.requests
    )


@pytest.mark.usefixtures("fixed_machine_rates")
def test_interrupted_run_keeps_completed_rounds(reasoning_engine, tmp_path):
    plan = Plan({"classify": workloads.classify}, [1], rounds=3, requests=1)
    targets = [FakeTarget("tokenglass", [VALID_RESULT] * 4), FakeTarget("peer", [VALID_RESULT] * 3)]
    benchmark(reasoning_engine, targets, plan).save(tmp_path / "b.json")
    report = Benchmark.load(tmp_path / "b.json")
    assert [row["round"] for row in report.rows] == [0, 0, 1, 1]
    assert report.finding.endswith("the run was interrupted.")
    with pytest.raises(KeyboardInterrupt):
        benchmark(reasoning_engine, [FakeTarget("peer", [VALID_RESULT])], plan)


def test_reasoning_chunks_are_timed(reasoning_engine, url):
    request = replace(workloads.build_chat_request(0), max_tokens=3)
    for target in (PythonApi(reasoning_engine), HttpTarget("http", url)):
        (result,) = target.run_requests([request], 1, stream=True)
        assert result.chunk_times
        assert not result.text


@pytest.mark.parametrize(
    ("response", "expected_error"),
    [
        (build_error(401, "Wrong key: hunter/2"), "Wrong key: $API_KEY"),
        (ProxyResponse(200, [{"error": {"message": "hunter/2"}}], True), '"$API_KEY"'),
        (ProxyResponse(200, [[1]], True), "not in OpenAI's format"),
        (ProxyResponse(200, [{"usage": {"prompt_tokens": 1}}], True), "not in OpenAI's format"),
        (ProxyResponse(200, [{"choices": [{"delta": {"content": "a"}}], "error": None}], True), "no usage"),
        (ProxyResponse(None, []), "closed connection"),
    ],
)
def test_server_failure_is_an_error_result_with_the_api_key_redacted(url, response, expected_error):
    with proxy(url, lambda body, forward: response) as faulty:
        (result,) = HttpTarget("peer", faulty, "hunter/2").run_requests(
            [workloads.build_chat_request(0)], 1, stream=True
        )
    assert expected_error in result.error


@pytest.mark.parametrize("is_local", [True, False])  # selects the transport
@pytest.mark.parametrize(
    ("content", "expected_error"), [(b"a", None), (rb"\ud83e", None), (b"\xff", "UnicodeDecodeError")]
)
def test_unterminated_stream_is_read_and_must_be_utf8(monkeypatch, is_local, content, expected_error):
    stream = b'data: {"choices": [{"delta": {"content": "%s"}}]}\n\n' % content
    stream += b'data: {"usage": {"prompt_tokens": 1, "completion_tokens": 2}}'
    body_by_method = {"GET": b'{"data": [{"id": "model"}]}', "POST": stream}
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(Endpoint, "is_local", is_local)
    with serve_raw(lambda request: [b"HTTP/1.0 200 OK\r\n\r\n", body_by_method[request.command]]) as url:
        (result,) = HttpTarget("peer", url).run_requests([workloads.build_chat_request(0)], 1, stream=True)
    if expected_error:
        assert expected_error in result.error
    else:
        assert (result.error, result.output_token_count, len(result.chunk_times)) == (None, 2, 1)


def test_local_server_bypasses_the_environment_proxy(url, monkeypatch):
    with proxy(url, lambda body, forward: build_error(502)) as other:
        monkeypatch.setenv("http_proxy", other)
        monkeypatch.setenv("no_proxy", "")
        (result,) = HttpTarget("peer", url).run_requests([workloads.classify(0)], 1, stream=False)
    assert result.error is None


def test_secret_in_the_wrong_argument_is_rejected_and_not_printed(url, capsys):
    for address, key in [(url.replace("//", "//me:secret@"), None), (url, "secret\n")]:
        with pytest.raises(RequestError) as raised:
            HttpTarget("peer", address, key)
        assert "secret" not in str(raised.value)
    assert main(["bench", "--url", url, "--api-key-variable", "secret"]) == 2
    assert capsys.readouterr().err.endswith("names is empty or not set.\n")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps a high-water mark")
def test_peak_memory_resets_and_is_nan_after_process_exit():
    script = "b'x' * 2**27; print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        assert memory.read_peak_memory(process.pid) > 2**27
        memory.reset_peak_memory(process.pid)
        assert memory.read_peak_memory(process.pid) < 2**26
        process.communicate(b"\n")
    memory.reset_peak_memory(process.pid)
    assert math.isnan(memory.read_peak_memory(process.pid))


def test_transformers_uses_engine_tokenizer_and_isolates_an_invalid_schema(tmp_path):
    model = write_checkpoint(tmp_path, "llama", tokenizer=False, vocab_size=49152)
    setup = baseline.TransformersConfig(
        str(model), "float32", "cpu", torch.get_num_threads(), {"tokenizer": SMOLLM2}
    )
    valid_request = workloads.classify(0)
    requests = [valid_request, replace(valid_request, schema={"type": "strnig"}), valid_request]
    results = baseline._Generator(setup).run_batch(requests)
    assert [bool(validate_result(*pair)) for pair in zip(requests, results, strict=True)] == [
        False,
        True,
        False,
    ]


def test_model_name_identifies_random_weights(monkeypatch):
    monkeypatch.setattr(
        "toolkit.bench.models.random_checkpoint", lambda *_, **__: create_tiny_checkpoint(49152)
    )
    with create_engine("random:SmolLM2-135M", tokenizer=SMOLLM2, kv_cache_tokens=64) as engine:
        assert describe_environment(engine)["model"] == "random:SmolLM2-135M"


def test_saved_benchmarks_load_and_invalid_files_raise_with_their_path(tmp_path):
    for path in (DATA / "benchmarks").glob("*.json"):
        assert "requests/s" in str(Benchmark.load(path))
    for text in ("[]", "<html>", "{}"):
        (tmp_path / "b.json").write_text(text)
        with pytest.raises(TokenglassError, match=r"b\.json"):
            Benchmark.load(tmp_path / "b.json")


def test_bench_command_measures_transformers_and_saves_the_report(tmp_path, capsys):
    sizes = ["--concurrency", "2", "--rounds", "1", "--requests", "2", "--dtype", "float32"]
    assert (
        main(
            [
                "bench",
                SMOLLM2,
                "--workload",
                "classify",
                "--transformers",
                *sizes,
                "--save",
                str(tmp_path / "b.json"),
            ]
        )
        == 0
    )
    saved = Benchmark.load(tmp_path / "b.json")
    ours, theirs = saved.summary().to_dict("records")
    assert ours["× best peer"] == ours["requests/s"] / theirs["requests/s"]
    assert (ours["requests"], ours["bad"], theirs["requests"], theirs["bad"]) == (2, 0, 2, 0)
    assert "0 of 4 replies failed" in capsys.readouterr().out


def test_invalid_schema_file_reports_the_line_number(tmp_path, capsys):
    (tmp_path / "s.jsonl").write_bytes(b'\xef\xbb\xbf{"schema": {}}\r\n\r\n{"type": "object"}')
    assert main(["bench", "--schemas", str(tmp_path / "s.jsonl")]) == 2
    assert "Line 3 " in capsys.readouterr().err


def test_profile_covers_every_step(engine, tmp_path):
    before = engine.stats().steps
    with tk.profile(engine) as profile:
        engine.chat("Hello", max_tokens=5, ignore_eos=True)
    assert profile.steps == engine.stats().steps - before > 0
    assert set(profile.seconds()) == {"schedule", "forward", "sample", "deliver"}
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "forward" and event["ph"] == "X" for event in events) == profile.steps


def test_demo_command_runs(capsys, monkeypatch):
    monkeypatch.setattr("toolkit.commands.demo.BATCH_SIZE", 2)
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert all(part in output for part in ("CarDescription(brand=", "2 of 2 valid", "KeyError: 2"))
