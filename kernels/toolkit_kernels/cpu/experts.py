"""The kernels of a mixture of experts. An assignment is one of a token's selected experts.

Assignments are sorted by expert, so that each selected expert's weights are read once. A GEMM row does not
depend on the other rows, and a token's results are summed in its own order, so logits stay batch-invariant.
"""

from typing import NamedTuple

import numpy as np

from toolkit_kernels.cpu.compiler import Float32Ptr, Int32Ptr, Int64Ptr
from toolkit_kernels.cpu.formats import MatrixView, get_row_address
from toolkit_kernels.cpu.intrinsics import as_float32_ptr, as_uint32_ptr
from toolkit_kernels.cpu.matrix import LinearArgs, multiply_panel
from toolkit_kernels.cpu.vectors import LANES, fma, load, splat, store

ROW_BLOCK_FIELDS = 3  # an expert, and the start and end of a range of its sorted rows


class Assignments(NamedTuple):
    """Each table is [tokens, per_token]."""

    per_token: int
    experts: Int32Ptr
    weights: Float32Ptr
    sorted_rows: Int32Ptr  # the assignment's row in the order of experts


class RouteArgs(NamedTuple):
    logits: MatrixView
    top_k: int
    renormalize: int
    expert_scales: int  # the address of an fp32 factor for each expert, or 0
    assignments: Assignments


def route_tokens(
    args_ptr: list[RouteArgs], row_start: int, row_end: int, partition: int, scratch: int
) -> None:
    """As `Routing` describes. The selected experts are valid even if logits are NaN."""
    args = args_ptr[0]
    per_token, experts, weights, _ = args.assignments
    num_routed = args.logits.width - (per_token - args.top_k)
    for token in range(row_start, row_end):
        logits, start = as_float32_ptr(get_row_address(args.logits, token)), token * per_token
        end = start + args.top_k
        for expert in range(num_routed):  # an insertion sort that keeps the first top_k
            index = min(start + expert, end)
            while index > start and logits[expert] > logits[experts[index - 1]]:
                if index < end:
                    experts[index] = experts[index - 1]
                index -= 1
            if index < end:
                experts[index] = expert
        max_logit, sum_exp = logits[experts[start]], 0.0
        for i in range(args.top_k if args.renormalize else num_routed):
            sum_exp += np.exp(logits[experts[start + i] if args.renormalize else i] - max_logit)
        for index in range(start, start + per_token):
            if index < end:
                weights[index] = np.exp(logits[experts[index]] - max_logit) / sum_exp
            else:
                experts[index] = num_routed + index - end
                weights[index] = 1 / (1 + np.exp(-logits[experts[index]]))
            if args.expert_scales:
                weights[index] *= as_float32_ptr(args.expert_scales)[experts[index]]


class SortArgs(NamedTuple):
    num_tokens: Int64Ptr
    num_experts: int
    max_block_rows: int
    assignments: Assignments
    # The results. The counts are the row counts of later operations.
    token_indices: Int32Ptr  # for each sorted row
    row_blocks: Int32Ptr  # [num_row_blocks, ROW_BLOCK_FIELDS]
    num_rows: Int64Ptr
    num_row_blocks: Int64Ptr


def sort_assignments(
    args_ptr: list[SortArgs], row_start: int, row_end: int, partition: int, scratch: int
) -> None:
    """A counting sort, as a single task. `scratch` holds 32 bits for each expert."""
    args = args_ptr[0]
    per_token, experts, _, sorted_rows = args.assignments
    offsets, num_rows = as_uint32_ptr(scratch), args.num_tokens[0] * per_token
    for expert in range(args.num_experts):
        offsets[expert] = 0
    for index in range(num_rows):
        offsets[experts[index]] += 1
    start = num_row_blocks = 0
    for expert in range(args.num_experts):
        count = offsets[expert]
        num_blocks = (count + args.max_block_rows - 1) // args.max_block_rows
        for block in range(num_blocks):
            index = ROW_BLOCK_FIELDS * (num_row_blocks + block)
            args.row_blocks[index] = expert
            args.row_blocks[index + 1] = start + count * block // num_blocks
            args.row_blocks[index + 2] = start + count * (block + 1) // num_blocks
        offsets[expert] = start
        start, num_row_blocks = start + count, num_row_blocks + num_blocks
    for index in range(num_rows):
        row = offsets[experts[index]]
        offsets[experts[index]] = row + 1
        sorted_rows[index], args.token_indices[row] = row, index // per_token
    args.num_rows[0], args.num_row_blocks[0] = num_rows, num_row_blocks


class GroupedLinearArgs(NamedTuple):
    linear: LinearArgs  # for the first expert
    addresses: Int64Ptr  # [experts, 2], of the weight and the bias
    row_blocks: Int32Ptr


def grouped_linear(
    args_ptr: list[GroupedLinearArgs], block_start: int, block_end: int, panel_index: int, scratch: int
) -> None:
    args = args_ptr[0]
    for index in range(ROW_BLOCK_FIELDS * block_start, ROW_BLOCK_FIELDS * block_end, ROW_BLOCK_FIELDS):
        expert, row_start, row_end = (
            args.row_blocks[index],
            args.row_blocks[index + 1],
            args.row_blocks[index + 2],
        )
        weight, bias = args.addresses[2 * expert], args.addresses[2 * expert + 1]
        multiply_panel(args.linear, weight, bias, row_start, row_end, panel_index)


class CombineArgs(NamedTuple):
    results: MatrixView  # by sorted row
    assignments: Assignments
    out: MatrixView


def combine_experts(
    args_ptr: list[CombineArgs], row_start: int, row_end: int, partition: int, scratch: int
) -> None:
    args = args_ptr[0]
    per_token, _, weights, sorted_rows = args.assignments
    for token in range(row_start, row_end):
        for i in range(0, args.out.width, LANES):
            total = splat(0)
            for index in range(token * per_token, (token + 1) * per_token):
                result = load(get_row_address(args.results, sorted_rows[index]), i)
                total = fma(result, splat(weights[index]), total)
            store(get_row_address(args.out, token), i, total)
