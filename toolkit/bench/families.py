"""Prefill and decode speed of each native family on the CPU at batch 1, against transformers' `generate`.

Weights are random. Each model has a published model's layers, with fewer layers, experts and tokens.
"""

import argparse
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from toolkit.bench.baseline import TimestampStreamer
from toolkit.bench.models import ModelSize
from toolkit.engine.engine import Engine
from toolkit.models.presets import MODEL_PRESETS, apply_overrides
from toolkit.models.random_tensors import REPEAT_PERIOD
from toolkit.models.synthetic import random_checkpoint
from toolkit.tokens.packaged import packaged_tokenizer
from toolkit_kernels.cpu.host import resolve_num_threads

VOCAB_SIZE = 32768
BASELINE_DTYPES = ("bfloat16", "float32")
# A baseline that decodes this much slower skips prefill, which would take minutes (gpt-oss in bf16 on AVX2).
MAX_SPEEDUP = 20
# Each preset's overrides. The result takes about 1 GB or less in bf16.
REDUCED_SETTINGS: dict[str, dict[str, Any]] = {
    "Qwen3-30B-A3B": {"num_hidden_layers": 3, "num_experts": 16},
    # One layer of the published size takes 2.9 GB, so this one is a quarter as wide.
    "Mixtral-8x7B": {
        "num_hidden_layers": 4,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
    },
    "Qwen3.5-0.8B": {"num_hidden_layers": 12},
    "Qwen3.5-35B-A3B": {"num_hidden_layers": 4, "num_experts": 16},
    "Gemma-3-1B": {"num_hidden_layers": 12},
    "Gemma-4-E2B": {"num_hidden_layers": 6, "vocab_size_per_layer_input": VOCAB_SIZE},
    "Gemma-4-26B-A4B": {"num_hidden_layers": 2, "num_experts": 16},
    "gpt-oss-20b": {"num_hidden_layers": 2, "num_local_experts": 6},
}


@dataclass(frozen=True)
class Workload:
    prompt_length: int = 128
    num_decode_steps: int = 16
    num_rounds: int = 3


type Generate = Callable[[list[int], int], Sequence[float]]  # returns the arrival time of each token


def compare_family(preset_name: str, settings: dict[str, Any], workload: Workload) -> dict[str, float]:
    """Tokens per second, and our speedup over transformers in each dtype.

    The two run in turn, and a speedup is the median over the rounds, because memory bandwidth drifts.
    """
    settings = {"vocab_size": VOCAB_SIZE, "eos_token_id": 2} | settings
    rng, engine_rates, speedups = np.random.default_rng(0), [], {}
    with _start_engine(preset_name, settings, workload) as engine:
        generate = partial(_generate, engine)
        min_baseline_rate = _warm_up(generate) / MAX_SPEEDUP
        for dtype in BASELINE_DTYPES:
            baseline, ratios = _load_baseline(preset_name, settings, dtype), []
            warm_up_rate = _warm_up(baseline)
            for _ in range(workload.num_rounds):
                prompt_ids = rng.integers(10, VOCAB_SIZE // 2, workload.prompt_length).tolist()
                engine_rates.append(_measure_rates(generate, prompt_ids, workload))
                is_too_slow = warm_up_rate < min_baseline_rate
                rates = (
                    (math.nan, warm_up_rate)
                    if is_too_slow
                    else _measure_rates(baseline, prompt_ids, workload)
                )
                ratios.append(np.divide(engine_rates[-1], rates))
            speedups[f"prefill × {dtype}"], speedups[f"decode × {dtype}"] = np.median(ratios, axis=0).tolist()
            del baseline
        prefill_rate, decode_rate = np.median(engine_rates, axis=0).tolist()
        read_rate = decode_rate * ModelSize.from_engine(engine).weight_bytes / 1e9
    return {
        "prefill tokens/s": prefill_rate,
        "decode tokens/s": decode_rate,
        "decode GB/s": read_rate,
    } | speedups


def _warm_up(generate: Generate) -> float:
    """Returns a rough decode rate."""
    return float(1 / np.diff(generate([3], 3)).min())


def _measure_rates(generate: Generate, prompt_ids: list[int], workload: Workload) -> tuple[float, float]:
    """Tokens per second in prefill and in decode."""
    start_time = time.perf_counter()
    times = generate(prompt_ids, 1 + workload.num_decode_steps)
    return len(prompt_ids) / (times[0] - start_time), float(1 / np.median(np.diff(times)))


def _start_engine(preset_name: str, settings: dict[str, Any], workload: Workload) -> Engine:
    max_model_len = workload.prompt_length + workload.num_decode_steps + 8
    return Engine(
        random_checkpoint(preset_name, **settings),
        backend="cpu",
        tokenizer=packaged_tokenizer("sentencepiece"),
        drafts=False,
        max_running=1,
        max_model_len=max_model_len,
        kv_cache_tokens=2 * max_model_len,
        progress=False,
    )


def _generate(engine: Engine, prompt_ids: list[int], num_tokens: int) -> list[float]:
    request = engine.prepare(prompt_ids, max_tokens=num_tokens, min_tokens=num_tokens, temperature=0)
    times: list[float] = []
    # A forward hook would make the LM head compute every logit.
    engine.core.on_phase = lambda phase: times.append(time.perf_counter()) if phase == "deliver" else None
    engine.run([request])
    return times[-num_tokens:]  # a long prompt takes several forward passes


def _load_baseline(preset_name: str, settings: dict[str, Any], dtype: str) -> Generate:
    import transformers
    from transformers.initialization import no_init_weights

    raw_config = apply_overrides(MODEL_PRESETS[preset_name], settings)
    raw_config.pop("quantization_config", None)  # on a CPU, transformers dequantizes MXFP4 as it loads
    transformers.logging.set_verbosity_error()
    with no_init_weights():
        config = transformers.AutoConfig.for_model(**raw_config)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    model.tie_weights()
    values = 0.02 * torch.randn(REPEAT_PERIOD, generator=torch.Generator().manual_seed(0))
    for parameter in model.parameters():
        for chunk in parameter.data.view(-1).split(REPEAT_PERIOD):
            chunk.copy_(values[: len(chunk)] + 1 if parameter.ndim == 1 else values[: len(chunk)])

    def generate(prompt_ids: list[int], num_tokens: int) -> list[float]:
        streamer, input_ids = TimestampStreamer(), torch.tensor([prompt_ids])
        model.generate(
            input_ids,
            max_new_tokens=num_tokens,
            min_new_tokens=num_tokens,
            do_sample=False,
            streamer=streamer,
        )
        return streamer.times[1:]

    return generate


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m toolkit.bench.families", description=__doc__)
    parser.add_argument("presets", nargs="*", metavar="PRESET", help=f"default: {' '.join(REDUCED_SETTINGS)}")
    names = parser.parse_args(arguments).presets or list(REDUCED_SETTINGS)
    if unknown_names := [name for name in names if name not in REDUCED_SETTINGS]:
        parser.error(f"unknown preset {unknown_names[0]!r}; expected one of: {', '.join(REDUCED_SETTINGS)}")
    torch.set_num_threads(resolve_num_threads(None))
    rows = {
        name: compare_family(name, REDUCED_SETTINGS[name], Workload()) for name in tqdm(names, leave=False)
    }
    print(pd.DataFrame(rows).T.to_string(float_format="{:.1f}".format))


if __name__ == "__main__":
    main()
