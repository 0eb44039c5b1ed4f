"""Times the host's side of the GPU engine without a GPU: `python -m toolkit.bench.host_time`.

A stand-in for the device replays a real model's outputs in Qwen3's vocabulary.
"""

import argparse
import gc
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from toolkit.bench.gpu.scripted_answers import encode_answer
from toolkit.bench.stand_in_device import Script, StandInDevice, StandInKernels
from toolkit.bench.workloads import WORKLOADS, BenchmarkRequest
from toolkit.engine import hardware
from toolkit.engine.engine import Engine
from toolkit.engine.request import Request
from toolkit.engine.step_cost import get_max_gpu_draft_batch_size
from toolkit.models.synthetic import random_checkpoint
from toolkit.models.weight_shapes import estimate_step_weight_bytes
from toolkit.tokens.packaged import packaged_tokenizer
from toolkit_kernels.pipelining import MAX_NUM_LOGPROBS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_MODEL_LEN = 512
FULL_BATCH_FRACTION = 0.9  # steps with fewer sequences belong to the start or the end of a run
# Qwen3-8B's heads and vocabulary, which decide the host's work, with as little memory as possible.
STAND_IN_SHAPE: dict[str, Any] = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}


class Recording(NamedTuple):
    request: BenchmarkRequest
    text: str
    rank_by_offset: dict[int, int]  # by byte offset: how many disallowed tokens the model preferred


class Scenario(NamedTuple):
    workload: str
    batch_size: int
    step_milliseconds: float  # of the device; with 0, a step's wall time is the host's
    options: dict[str, Any] | None = None


class Measurement(NamedTuple):
    step_milliseconds: float
    busy_percent: float
    bitmasks_per_step: float
    tokens_per_step: float  # for each sequence


SCENARIOS = (
    Scenario("extract", 256, 0),
    Scenario("extract", 256, 10),
    Scenario("extract", 256, 0, {"temperature": 0.7, "top_k": 20, "top_p": 0.8}),
    Scenario("extract", 48, 6),
    Scenario("extract", 16, 5),
    Scenario("extract", 1, 5),
    Scenario("chat", 256, 0),
    Scenario("chat", 256, 5),
    Scenario("chat", 1, 5),
)


def prepare_request(engine: Engine, request: BenchmarkRequest, **options: Any) -> Request:
    options = {"max_tokens": request.max_tokens, "ignore_eos": request.is_unconstrained} | options
    return engine.prepare_chat(
        request.messages,
        json_schema=request.schema,
        chat_template_kwargs={"enable_thinking": False},
        **request.sampling_params | options,
    )


def record_outputs(engine: Engine, workload: str, count: int) -> Iterator[Recording]:
    requests = [WORKLOADS[workload](index) for index in range(count)]
    replies = engine.run(
        [prepare_request(engine, request, logprobs=MAX_NUM_LOGPROBS) for request in requests]
    )
    for request, reply in zip(requests, replies, strict=True):
        offsets = accumulate((len(token.bytes) for token in reply.tokens), initial=0)
        rank_by_offset = {
            offset: [*(top.id for top in token.top), token.id].index(token.id)
            for offset, token in zip(offsets, reply.tokens, strict=False)
            if not token.forced
        }
        yield Recording(request, reply.text, rank_by_offset)


def create_stand_in_engine(device: StandInDevice, max_batch_size: int) -> Engine:
    tokenizer, defaults = packaged_tokenizer("qwen3"), hardware.GPU_DEFAULTS
    with patch.object(hardware, "create_kernels", return_value=StandInKernels(torch.bfloat16, device)):
        engine = Engine(
            random_checkpoint("Qwen3-8B", **STAND_IN_SHAPE),
            backend="triton",
            tokenizer=tokenizer,
            max_model_len=MAX_MODEL_LEN,
            kv_cache_tokens=max_batch_size * MAX_MODEL_LEN,
            max_running=max_batch_size,
            max_step_tokens=defaults.max_num_batched_tokens,
            progress=False,
        )
    engine.core.proposer.weight_read_cost_tokens = defaults.weight_read_cost_tokens
    step_bytes = estimate_step_weight_bytes(random_checkpoint("Qwen3-8B").config, engine.kernels)
    engine.core.proposer.max_batch_size = get_max_gpu_draft_batch_size(step_bytes)
    return engine


def build_script(engine: Engine, recording: Recording) -> Script:
    request = prepare_request(engine, recording.request)
    if recording.request.is_unconstrained:
        token_ids = request.prompt_ids + engine.tokenizer.encode_continuation(recording.text)
        return Script(token_ids, [0] * len(token_ids))
    token_ids = encode_answer(engine, request, recording.text)
    ranks, start = [0] * len(token_ids), 0
    for position in range(len(request.prompt_ids), len(token_ids) - 1):
        end = start + len(engine.table.rows[token_ids[position]])
        ranks[position] = max(recording.rank_by_offset.get(offset, 0) for offset in range(start, end))
        start = end
    return Script(token_ids, ranks)


def measure_scenario(scenario: Scenario, recordings: Sequence[Recording], num_requests: int) -> Measurement:
    """Requests are tokenized in advance, and each output is checked against its script."""
    device = StandInDevice()
    with create_stand_in_engine(device, scenario.batch_size) as engine:
        recorded_scripts, scripts = [build_script(engine, recording) for recording in recordings], {}
        for seed in range(num_requests):
            request, script = (
                recordings[seed % len(recordings)].request,
                recorded_scripts[seed % len(recordings)],
            )
            prompt_length = len(prepare_request(engine, request).prompt_ids)
            options = {"seed": seed, "max_tokens": len(script.token_ids) - prompt_length}
            scripts[prepare_request(engine, request, **options | (scenario.options or {}))] = script
        device.set_scripts(scripts)
        device.step_seconds = scenario.step_milliseconds / 1000
        gc.freeze()  # as `tokenglass serve` does, so that collections skip the libraries' objects
        try:
            replies = engine.run(list(scripts))
        finally:
            gc.unfreeze()
    for (prepared, script), reply in zip(scripts.items(), replies, strict=True):
        if prepared.prompt_ids + reply.token_ids != script.token_ids:
            raise RuntimeError(f"The output of request {prepared.options.seed} differs from its recording.")
    passes = device.forward_passes
    seconds = [
        after.start_time - before.start_time
        for before, after in pairwise(passes)
        if before.num_seqs >= FULL_BATCH_FRACTION * scenario.batch_size
    ]
    step_milliseconds = 1000 * sum(seconds) / len(seconds)
    num_sequence_steps = sum(forward_pass.num_seqs for forward_pass in passes)
    return Measurement(
        step_milliseconds,
        100 * scenario.step_milliseconds / step_milliseconds,
        device.num_bitmasks / num_sequence_steps * scenario.batch_size,
        sum(len(reply.token_ids) for reply in replies) / num_sequence_steps,
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m toolkit.bench.host_time", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="whose outputs are replayed")
    parser.add_argument("--recordings", type=int, default=32, help="distinct requests of each workload")
    arguments = parser.parse_args(argv)
    with Engine(arguments.model, progress=False) as engine:
        recordings = {
            workload: list(record_outputs(engine, workload, arguments.recordings))
            for workload in {scenario.workload for scenario in SCENARIOS}
        }
    print(
        f"{'workload':24}{'batch':>6}{'device ms':>11}{'step ms':>9}{'busy':>8}{'bitmasks':>10}{'tokens':>8}"
    )
    for scenario in SCENARIOS:
        name = scenario.workload + (", top-k and top-p" if scenario.options else "")
        result = measure_scenario(scenario, recordings[scenario.workload], max(16, 6 * scenario.batch_size))
        print(
            f"{name:24}{scenario.batch_size:6}{scenario.step_milliseconds:11.0f}{result.step_milliseconds:9.2f}"
            f"{result.busy_percent:7.1f}%{result.bitmasks_per_step:10.1f}{result.tokens_per_step:8.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
