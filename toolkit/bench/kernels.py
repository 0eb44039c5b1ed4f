"""Each Triton kernel at Qwen3-8B's shapes, compared with its PyTorch baseline and its roofline."""

import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd
import torch
import triton
import triton.testing

from toolkit.bench import kernel_cases as cases
from toolkit.bench.family_kernel_cases import make_delta_net_case, make_experts_case
from toolkit.models import Checkpoint
from toolkit.models.config import ModelConfig
from toolkit.models.layers import Linear
from toolkit.models.registry import build_architecture
from toolkit.models.synthetic import SMALL, random_checkpoint
from toolkit_kernels.experts import MXFP4_BLOCK, Routing
from toolkit_kernels.gpu import TritonKernels
from toolkit_kernels.recurrent import DeltaNetShape
from toolkit_kernels.reference import TorchKernels

MODEL = "Qwen3-8B"


@dataclass(frozen=True)
class BenchmarkScale:
    prompt_length: int  # tokens in a prefill, and in the context of a decode step
    batch_size: int
    matrix_size: int  # of the square matrices that measure the GPU's roofline
    config_overrides: dict[str, Any] = field(default_factory=dict)  # applied to each model's config

    def make_checkpoint(self, name: str) -> Checkpoint:
        return random_checkpoint(name, **self.config_overrides)


FULL = BenchmarkScale(prompt_length=2048, batch_size=64, matrix_size=8192)
TINY = BenchmarkScale(
    prompt_length=12, batch_size=2, matrix_size=64, config_overrides=SMALL | {"vocab_size": 3000}
)


@dataclass(frozen=True)
class Roofline:
    bandwidth: float  # bytes per second, read and written
    flops: float

    def get_min_seconds(self, num_bytes: int, flops: int) -> float:
        return max(num_bytes / self.bandwidth, flops / self.flops)


def measure_seconds(run: Callable[[], object], kernels: TritonKernels) -> float:
    """On a GPU, the median of CUDA event timings, with the L2 cache flushed before each run."""
    if kernels.device.type == "cuda":
        return float(triton.testing.do_bench(run, return_mode="median")) / 1000
    with kernels.runtime.activate():
        return timeit.timeit(run, number=1)


def measure_roofline(kernels: TritonKernels, scale: BenchmarkScale) -> Roofline:
    matrix = cases.randn(kernels, scale.matrix_size, scale.matrix_size)
    source = cases.randn(kernels, 4, scale.matrix_size**2)
    copy = partial(torch.empty_like(source).copy_, source)
    return Roofline(
        2 * source.nbytes / measure_seconds(copy, kernels),
        2 * scale.matrix_size**3 / measure_seconds(lambda: matrix @ matrix.T, kernels),
    )


def _get_linear_shapes(config: ModelConfig) -> list[tuple[int, int]]:
    first_layer = build_architecture(config).layers[0]
    return [(linear.out_features, linear.in_features) for linear in first_layer.find_modules(Linear)]


def iter_cases(scale: BenchmarkScale) -> Iterator[cases.KernelCase]:
    config = scale.make_checkpoint(MODEL).config
    prompt_length, batch_size, heads = scale.prompt_length, scale.batch_size, config.heads
    for num_tokens in (1, prompt_length):
        yield cases.make_rms_norm_case(num_tokens, config.hidden_size)
        yield cases.make_rope_case([(0, num_tokens)], heads)
        yield cases.make_silu_and_mul_case(num_tokens, config.intermediate_size)
    yield cases.make_attention_case("decode 1", [(prompt_length, 1)], heads)
    yield cases.make_attention_case("decode 1, long", [(8 * prompt_length, 1)], heads)
    yield cases.make_attention_case("8 forced tokens", [(prompt_length, 8)], heads)
    yield cases.make_attention_case(f"decode {batch_size}", [(prompt_length // 2, 1)] * batch_size, heads)
    yield cases.make_attention_case("prefill", [(0, prompt_length)], heads)
    yield cases.make_attention_case(
        "prefill, window", [(0, prompt_length)], heads, sliding_window=prompt_length // 4
    )
    for shape in _get_linear_shapes(config):
        yield from (
            cases.make_fp8_linear_case(num_tokens, *shape) for num_tokens in (1, batch_size, prompt_length)
        )
    hidden_size, head_dim = config.hidden_size // 2, heads.head_dim  # as in Qwen3.5-35B-A3B
    delta_net_shape = DeltaNetShape(heads.num_heads // 2, heads.num_heads, head_dim, head_dim, 4)
    expert_shape = heads.num_heads, hidden_size, max(MXFP4_BLOCK, hidden_size // 4)
    for num_tokens, weight_format in [
        (1, "float"),
        (1, "mxfp4"),
        (batch_size, "fp8"),
        (prompt_length, "float"),
    ]:
        yield make_experts_case(num_tokens, *expert_shape, weight_format, Routing(heads.num_kv_heads))
    yield make_delta_net_case(f"decode {batch_size}", [(9, 10, 1, 10)] * batch_size, delta_net_shape)
    yield make_delta_net_case("prefill", [(0, 0, prompt_length, prompt_length)], delta_net_shape)
    for num_rows in (1, batch_size):
        make_case = partial(cases.make_sampling_case, num_rows=num_rows, vocab_size=config.vocab_size)
        yield make_case("greedy")
        yield make_case("top-k, top-p, logprobs", temperature=0.6, top_k=20, top_p=0.95, num_logprobs=5)
        yield make_case("top-p, flat", logit_std=0.5, temperature=1, top_p=0.9)


def compare_kernel(
    case: cases.KernelCase, kernels: TritonKernels, roofline: Roofline | None
) -> dict[str, float]:
    """A case's error against the reference and, given a roofline, its times."""
    row = {"error": case.compute_error(kernels)}
    if roofline:
        triton_seconds = measure_seconds(case.prepare(kernels), kernels)
        prepare_baseline = case.prepare_baseline or case.prepare
        baseline_seconds = measure_seconds(
            prepare_baseline(TorchKernels(kernels.dtype, kernels.device)), kernels
        )
        min_seconds = roofline.get_min_seconds(case.num_bytes, case.flops)
        row |= {
            "Triton us": 1e6 * triton_seconds,
            "baseline us": 1e6 * baseline_seconds,
            "% of roofline": 100 * min_seconds / triton_seconds,
        }
    return row


def compare_kernels(
    kernels: TritonKernels, scale: BenchmarkScale, roofline: Roofline | None = None
) -> pd.DataFrame:
    rows = {case.name: compare_kernel(case, kernels, roofline) for case in iter_cases(scale)}
    return pd.DataFrame.from_dict(rows, orient="index")
