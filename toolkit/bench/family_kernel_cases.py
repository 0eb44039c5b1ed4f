"""Random inputs for the GPU kernels of mixtures of experts and of gated DeltaNet."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from toolkit.bench.kernel_cases import (
    EPS,
    Backend,
    KernelCall,
    KernelCase,
    make_batch,
    make_fp8_weight,
    make_norm_weight,
    randn,
)
from toolkit_kernels.activation import SWIGLU, GatedActivation
from toolkit_kernels.experts import MXFP4_BLOCK, MXFP4_EXPONENT_BIAS, ExpertMatrices, ExpertWeights, Routing
from toolkit_kernels.interface import ForwardBatch
from toolkit_kernels.recurrent import DeltaNetShape, DeltaNetWeights, RecurrentCache, RecurrentTask

RecurrentSpan = tuple[int, int, int, int]  # state_position, position, num_tokens and commit_position
BYTES_PER_WEIGHT = {"float": 2, "fp8": 1, "fp8_rows": 1, "mxfp4": 0.5 + 1 / MXFP4_BLOCK}


def make_expert_matrices(
    num_experts: int, out_features: int, in_features: int, weight_format: str, bias: bool = False
) -> ExpertMatrices:
    """`weight_format` is a key of BYTES_PER_WEIGHT. "fp8" has block scales, and "fp8_rows" row scales."""
    generator, shape = torch.Generator().manual_seed(in_features), (num_experts, out_features)
    biases = torch.randn(shape, generator=generator) if bias else None
    if weight_format == "float":
        return ExpertMatrices(
            torch.randn(*shape, in_features, generator=generator) / in_features**0.5, biases
        )
    if weight_format == "mxfp4":
        values = torch.randint(256, (*shape, in_features // 2), generator=generator, dtype=torch.uint8)
        exponents = torch.randint(3, (*shape, in_features // MXFP4_BLOCK), generator=generator)
        scales = MXFP4_EXPONENT_BIAS - 1 - in_features.bit_length() // 2 - exponents
        return ExpertMatrices(values, biases, scales.to(torch.uint8))
    weight = make_fp8_weight(
        num_experts * out_features, in_features, "block" if weight_format == "fp8" else "row"
    )
    assert weight.scales is not None
    return ExpertMatrices(weight.values.unflatten(0, shape), biases, weight.scales.unflatten(0, shape))


def make_experts_case(
    num_tokens: int,
    num_experts: int,
    hidden_size: int,
    intermediate_size: int,
    weight_format: str,
    routing: Routing,
    activation: GatedActivation = SWIGLU,
    bias: bool = False,
) -> KernelCase:
    """`num_bytes` counts the expected number of selected experts."""

    def prepare(kernels: Any) -> KernelCall:
        experts = kernels.pack_experts(
            ExpertWeights(
                make_expert_matrices(num_experts, 2 * intermediate_size, hidden_size, weight_format, bias),
                make_expert_matrices(num_experts, hidden_size, intermediate_size, weight_format, bias),
            )
        )
        batch = kernels.prepare_batch(make_batch([(0, num_tokens)]))
        x, logits = randn(kernels, num_tokens, hidden_size), randn(kernels, num_tokens, num_experts, seed=1)
        return lambda: kernels.mixture_of_experts(batch, x, logits, experts, routing, activation)

    num_selected, expert_size = (
        routing.top_k + routing.num_shared_experts,
        3 * hidden_size * intermediate_size,
    )
    num_read = num_experts * (1 - (1 - num_selected / num_experts) ** num_tokens)
    return KernelCase(
        f"mixture_of_experts {weight_format} {num_tokens}x{hidden_size}, {num_selected} of {num_experts}",
        prepare,
        int(num_read * expert_size * BYTES_PER_WEIGHT[weight_format]) + 4 * num_tokens * hidden_size,
        2 * num_tokens * num_selected * expert_size,
        tolerance_factor=3,
    )


def make_recurrent_batch(spans: Sequence[RecurrentSpan]) -> ForwardBatch:
    """The sequences have the slots from len(spans) down to 1."""
    batch = make_batch([(position, num_tokens) for _, position, num_tokens, _ in spans])
    tasks = [
        RecurrentTask(num_tokens, batch.query_start_loc[index], position, len(spans) - index, start, commit)
        for index, (start, position, num_tokens, commit) in enumerate(spans)
    ]
    return replace(batch, recurrent_tasks=np.array(tasks, np.int32))


def make_delta_net_operands(
    kernels: Backend, shape: DeltaNetShape, num_slots: int
) -> tuple[DeltaNetWeights, RecurrentCache]:
    """The heads' states last from about one token to about a hundred."""
    weights = DeltaNetWeights(
        randn(kernels, shape.conv_kernel_size, shape.num_conv_channels, seed=2).float() / 2,
        -torch.logspace(-2, 0, shape.num_value_heads, device=kernels.device),
        randn(kernels, shape.num_value_heads, seed=3).float(),
        make_norm_weight(kernels, shape.value_dim, 4),
        EPS,
    )
    states = randn(kernels, num_slots, shape.num_value_heads, shape.key_dim, shape.value_dim, seed=5)
    inputs = randn(kernels, num_slots, shape.ring_length, shape.ring_width, seed=6)
    return weights, RecurrentCache(states.float() / 4, inputs.to(kernels.recurrent_input_dtype))


def make_delta_net_case(name: str, spans: Sequence[RecurrentSpan], shape: DeltaNetShape) -> KernelCase:
    num_tokens, width = sum(span[2] for span in spans), shape.num_value_heads * shape.value_dim

    def prepare(kernels: Any) -> KernelCall:
        batch = kernels.prepare_batch(make_recurrent_batch(spans))
        weights, cache = make_delta_net_operands(kernels, shape, len(spans) + 1)
        qkvz = randn(kernels, num_tokens, shape.num_conv_channels + width)
        beta_decay = randn(kernels, num_tokens, 2 * shape.num_value_heads, seed=1)
        return lambda: kernels.gated_delta_net(batch, qkvz, beta_decay, shape, weights, cache)

    state_size = width * shape.key_dim
    num_bytes = 8 * len(spans) * state_size + 2 * num_tokens * (shape.num_conv_channels + 2 * width)
    return KernelCase(
        f"gated_delta_net {name}", prepare, num_bytes, 6 * num_tokens * state_size, tolerance_factor=2
    )
