"""Packs a layer's experts, and appends the kernels of `experts.py` to a trace."""

from typing import NamedTuple

import numpy as np

from toolkit_kernels.activation import GatedActivation
from toolkit_kernels.cpu import experts, matrix, packing
from toolkit_kernels.cpu.formats import FP32
from toolkit_kernels.cpu.isa import get_activation_dtype_code
from toolkit_kernels.cpu.matrix import PackedMatrix
from toolkit_kernels.cpu.memory import ArenaAllocator, get_address
from toolkit_kernels.cpu.rowwise_tracing import ROWS_PER_TASK, add_gated_activation, add_gather
from toolkit_kernels.cpu.trace import DynamicRowCount, TracedActivations
from toolkit_kernels.experts import ExpertMatrices, ExpertWeights, Routing
from toolkit_kernels.interface import Weight


class PackedExpertWeights(NamedTuple):
    gate_up: list[PackedMatrix]
    down: list[PackedMatrix]


def pack_experts(
    weights: ExpertWeights, dtype_code: int, strip_width: int, allocator: ArenaAllocator
) -> PackedExpertWeights:
    def pack_layer(matrices: ExpertMatrices) -> list[PackedMatrix]:
        return [
            packing.pack_weight(_select_expert(matrices, expert), dtype_code, strip_width, allocator)
            for expert in range(len(matrices.values))
        ]

    return PackedExpertWeights(pack_layer(weights.gate_up), pack_layer(weights.down))


def get_packed_bytes(weights: ExpertWeights, dtype_code: int, strip_width: int) -> int:
    return sum(
        len(matrices.values) * packing.get_packed_bytes(_select_expert(matrices, 0), dtype_code, strip_width)
        for matrices in (weights.gate_up, weights.down)
    )


def _select_expert(matrices: ExpertMatrices, expert: int) -> Weight:
    bias, scales = (None if tensor is None else tensor[expert] for tensor in (matrices.bias, matrices.scales))
    return Weight(matrices.values[expert], bias, scales)


def add_mixture_of_experts(
    isa: str,
    x: TracedActivations,
    router_logits: TracedActivations,
    weights: PackedExpertWeights,
    routing: Routing,
    activation: GatedActivation,
) -> TracedActivations:
    trace, program, num_experts = x.trace, x.trace.program, len(weights.gate_up)
    assignments = _add_routing(router_logits, routing, num_experts)
    layout = weights.gate_up[0].layout
    dtype_code = get_activation_dtype_code(isa, layout.dtype_code)

    # The sort sets these counts during the step, so later operations have tasks only for selected experts.
    num_rows = DynamicRowCount(np.zeros(1, np.int64), x.count.max_count * assignments.per_token)
    num_row_blocks = np.zeros(1, np.int64)
    max_block_rows = matrix.get_rows_per_task(isa, layout, x.view)
    token_indices = trace.allocate_table(num_rows.max_count)
    row_blocks = trace.allocate_table(
        num_experts + num_rows.max_count // max_block_rows, experts.ROW_BLOCK_FIELDS
    )
    sort_args = experts.SortArgs(
        num_tokens=program.keep_alive(x.count.current),
        num_experts=num_experts,
        max_block_rows=max_block_rows,
        assignments=assignments,
        token_indices=token_indices,
        row_blocks=row_blocks,
        num_rows=program.keep_alive(num_rows.current),
        num_row_blocks=program.keep_alive(num_row_blocks),
    )
    program.add_operation(experts.sort_assignments, sort_args, np.ones(1, np.int64), 1, 1, 4 * num_experts)

    def add_grouped_linear(rows: TracedActivations, matrices: list[PackedMatrix]) -> TracedActivations:
        first = matrices[0]
        out = trace.allocate_activations(num_rows, first.out_features, FP32)
        for packed in matrices:
            program.keep_alive(packed.streams)
            program.keep_alive(packed.bias)
        addresses = np.array(
            [(packed.layout.address, get_address(packed.bias)) for packed in matrices], np.int64
        )
        arguments = experts.GroupedLinearArgs(
            matrix.build_linear_args(isa, rows.view, first, out.view),
            program.keep_alive(addresses),
            row_blocks,
        )
        name = f"experts {first.layout.in_features}x{first.out_features}"
        program.add_operation(
            experts.grouped_linear, arguments, num_row_blocks, 1, len(first.bias), name=name
        )
        return out

    rows = add_grouped_linear(add_gather(x, token_indices, num_rows, dtype_code), weights.gate_up)
    width = rows.view.width // 2
    rows = add_gated_activation(rows, rows, activation, width, width, dtype_code)
    rows = add_grouped_linear(rows, weights.down)
    out = trace.allocate_activations(x.count, rows.view.width, FP32)
    combine_args = experts.CombineArgs(rows.view, assignments, out.view)
    program.add_operation(experts.combine_experts, combine_args, x.count.current, ROWS_PER_TASK)
    return out


def _add_routing(logits: TracedActivations, routing: Routing, num_experts: int) -> experts.Assignments:
    trace, per_token, scales = logits.trace, routing.top_k + routing.num_shared_experts, routing.expert_scales
    if not 0 < routing.top_k <= per_token <= num_experts:
        raise ValueError(
            f"top_k={routing.top_k} and num_shared_experts={routing.num_shared_experts} are invalid "
            f"for {num_experts} experts."
        )
    assignments = experts.Assignments(
        per_token, *(trace.allocate_table(logits.count.max_count, per_token) for _ in range(3))
    )
    arguments = experts.RouteArgs(
        logits=logits.require_fp32(num_experts),
        top_k=routing.top_k,
        renormalize=routing.renormalize,
        expert_scales=0 if scales is None else trace.get_fp32_address(scales, num_experts),
        assignments=assignments,
    )
    trace.program.add_operation(experts.route_tokens, arguments, logits.count.current, ROWS_PER_TASK)
    return assignments
