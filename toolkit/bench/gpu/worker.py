"""One stage of the GPU report. Each has its own process, because a CUDA error breaks its whole process.

A stage appends each result to a file as one JSON line, so a crash or a timeout loses no finished result.
"""

import argparse
import faulthandler
import json
import platform
import warnings
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import triton

from toolkit.bench.gpu.measurements import Measurements
from toolkit.bench.gpu.scenarios import FAMILY_MODELS, SCENARIOS, EngineSpec, Scenario
from toolkit.bench.kernels import FULL, TINY, Roofline, compare_kernel, iter_cases, measure_roofline
from toolkit.engine.engine import Engine
from toolkit.hub import read_json
from toolkit.models.synthetic import get_small_settings, random_checkpoint
from toolkit.tokens import Tokenizer, load_tokenizer
from toolkit.tokens.packaged import get_packaged_file
from toolkit_kernels.gpu import TritonKernels
from toolkit_kernels.gpu.device import INTERPRETED, create_device
from toolkit_kernels.gpu.tuning_cache import TuningCache

SCALE = TINY if INTERPRETED else FULL
SCENARIO_TIMEOUT_SECONDS = 180  # it may include an engine's start and tuning
Result = dict[str, Any]


@cache
def load_offline_tokenizer() -> Tokenizer:
    """Tekken, which installs with mistral-common. The interpreter gets only its first tokens."""
    path = get_packaged_file("mistral_common/data/tekken_240911.json")
    if not INTERPRETED:
        return load_tokenizer(path)
    tekken, vocab_size = read_json(path), SCALE.config_overrides["vocab_size"]
    tekken["config"]["default_vocab_size"], tekken["vocab"] = vocab_size, tekken["vocab"][:vocab_size]
    with TemporaryDirectory() as directory:
        Path(directory, path.name).write_text(json.dumps(tekken), encoding="utf-8")
        return load_tokenizer(Path(directory, path.name))


def start_engine(spec: EngineSpec) -> Engine:
    tokenizer, engine_kwargs = load_offline_tokenizer(), spec.kwargs
    settings: dict[str, Any] = {"eos_token_id": tokenizer.eos_ids[0]}
    if INTERPRETED:
        settings |= get_small_settings(spec.model) | {"vocab_size": SCALE.config_overrides["vocab_size"]}
        engine_kwargs = engine_kwargs | {"kv_cache_tokens": 4096}
    if spec.num_layers or INTERPRETED:
        settings["num_hidden_layers"] = (
            (2 if spec.model in FAMILY_MODELS else 1) if INTERPRETED else spec.num_layers
        )
    checkpoint = random_checkpoint(spec.model, device=create_device().torch_device, **settings)
    with warnings.catch_warnings():
        # A failed start-up check must fail the stage: the fallback's speed is not that of the kernels.
        warnings.filterwarnings("error", "(?s).*plain kernels")
        return Engine(checkpoint, backend="triton", tokenizer=tokenizer, progress=False, **engine_kwargs)


def describe_device() -> Iterator[Result]:
    kernels = TritonKernels(torch.bfloat16)
    roofline = measure_roofline(kernels, SCALE)
    yield {
        "gpu": kernels.runtime.name,
        "bytes_per_second": roofline.bandwidth,
        "flops_per_second": roofline.flops,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
    }


def compile_kernels(scenarios: Sequence[Scenario]) -> Iterator[Result]:
    """Fills Triton's cache. Two layers have all of a model's kernels, and leave the memory to the tests."""
    for spec, _ in groupby(scenario.engine for scenario in scenarios):
        with patch.object(TuningCache, "save"):  # timings taken beside the tests must not be kept
            start_engine(EngineSpec(spec.model, 2, {"kv_cache_tokens": 65536} | spec.kwargs)).close()
    yield from ()


def measure_scenarios(scenarios: Sequence[Scenario], roofline: Roofline) -> Iterator[Result]:
    """An empty result once the first engine has started, then one for each scenario."""
    sizes = (1, 1, 6) if INTERPRETED else (48, 8, 160)
    measurements = Measurements(start_engine, roofline, *sizes)
    measurements.use_engine(scenarios[0].engine)
    yield {}
    for scenario in scenarios:
        faulthandler.dump_traceback_later(SCENARIO_TIMEOUT_SECONDS, exit=True)
        yield measurements.measure(scenario.shrink() if INTERPRETED else scenario)


def measure_kernels(roofline: Roofline) -> Iterator[Result]:
    kernels = TritonKernels(torch.bfloat16)
    for case in iter_cases(SCALE):
        yield {"name": case.name, **compare_kernel(case, kernels, roofline)}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("results_path", type=Path)
    parser.add_argument("stage", choices=["device", "compile", "scenarios", "kernels"])
    parser.add_argument("keys", nargs="*", help="of the scenarios")
    parser.add_argument("--roofline", type=float, nargs=2, default=[0, 0], metavar=("BYTES", "FLOPS"))
    arguments = parser.parse_args()
    roofline = Roofline(*arguments.roofline)
    scenarios = [scenario for scenario in SCENARIOS if scenario.key in arguments.keys]
    match arguments.stage:
        case "device":
            results = describe_device()
        case "compile":
            results = compile_kernels(scenarios)
        case "scenarios":
            results = measure_scenarios(scenarios, roofline)
        case _:
            results = measure_kernels(roofline)
    with arguments.results_path.open("a", encoding="utf-8") as file:
        for result in results:
            print(json.dumps(result), file=file, flush=True)


if __name__ == "__main__":
    main()
