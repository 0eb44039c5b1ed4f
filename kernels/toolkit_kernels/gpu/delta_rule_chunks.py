"""The gated delta rule on tensor cores, for prefill (Yang et al., Gated Delta Networks, section 3.3).

A chunk has the rows Q, K and V, the cumulative log decays g, and D[i, j] = exp(g[i] - g[j]). From state S:

    U = (I + strictly_lower(beta * K @ K.T * D)) ** -1 @ (beta * (V - exp(g) * K @ S))
    output = exp(g) * Q @ S + lower(Q @ K.T * D) @ U
    S = exp(g[-1]) * S + K.T @ (exp(g[-1] - g) * U)

The two square matrices do not depend on S, so one kernel computes them for all chunks in parallel. Chunks
cover a task from its state_position to its commit_position, if that is far enough.
"""

import triton
import triton.language as tl

from toolkit_kernels.gpu.delta_net_inputs import load_task
from toolkit_kernels.gpu.delta_rule import get_head_columns
from toolkit_kernels.gpu.dot import dot
from toolkit_kernels.gpu.pdl import wait_for_previous_kernel
from toolkit_kernels.gpu.work_items import find_work_item


@triton.jit
def _invert_unit_lower(lower: tl.tensor, CHUNK_SIZE: tl.constexpr) -> tl.tensor:
    """(I + lower) ** -1, by doubling the inverted diagonal blocks. A power series would cancel badly."""
    tl.static_assert(CHUNK_SIZE == 32 or CHUNK_SIZE == 64)
    rows, columns = tl.arange(0, CHUNK_SIZE)[:, None], tl.arange(0, CHUNK_SIZE)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where(rows ^ columns == 1, -lower, 0.0))
    for level in tl.static_range(1, 6 if CHUNK_SIZE == 64 else 5):
        off_diagonal = tl.where((rows ^ columns) >> level == 1, lower, 0.0)
        inverse -= tl.dot(
            tl.dot(inverse, off_diagonal, input_precision="tf32"), inverse, input_precision="tf32"
        )
    return inverse


@triton.jit
def _count_chunks(
    tasks_ptr: tl.tensor,
    num_tasks: tl.tensor,
    min_chunked_tokens: tl.tensor,
    CHUNK_SIZE: tl.constexpr,
    BLOCK_TASKS: tl.constexpr,
) -> tl.tensor:
    task_indices = tl.arange(0, BLOCK_TASKS)
    _, _, _, starts, batch_starts, ends, _ = load_task(tasks_ptr, tl.minimum(task_indices, num_tasks - 1))
    is_chunked = (task_indices < num_tasks) & (ends - batch_starts >= min_chunked_tokens)
    return tl.where(is_chunked, tl.cdiv(ends - starts, CHUNK_SIZE), 0)


@triton.jit(do_not_specialize=["num_tasks", "min_chunked_tokens"])
def prepare_chunks_kernel(
    qkv_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    tasks_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    cumulative_decays_ptr: tl.tensor,
    num_tasks: tl.tensor,
    min_chunked_tokens: tl.tensor,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_TASKS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """For each row of a chunk and one head, stores g and the row of both matrices."""
    WIDTH: tl.constexpr = 2 * NUM_KEY_HEADS * KEY_DIM + NUM_VALUE_HEADS * VALUE_DIM
    wait_for_previous_kernel(USE_PDL)
    head, chunk_counts = (
        tl.program_id(0),
        _count_chunks(tasks_ptr, num_tasks, min_chunked_tokens, CHUNK_SIZE, BLOCK_TASKS),
    )
    task_index, chunk = find_work_item(chunk_counts, tl.program_id(1))
    if task_index >= num_tasks:
        return

    _, row_offset, _, start, _, end, _ = load_task(tasks_ptr, task_index)
    offs_c, offs_k = tl.arange(0, CHUNK_SIZE), tl.arange(0, BLOCK_K)[None, :]
    positions = start + chunk * CHUNK_SIZE + offs_c
    rows, row_mask = row_offset + positions, positions < end
    q_column, k_column, _ = get_head_columns(head, NUM_KEY_HEADS, NUM_VALUE_HEADS, KEY_DIM, VALUE_DIM)
    qkv_ptrs, mask = qkv_ptr + rows[:, None] * WIDTH + offs_k, row_mask[:, None] & (offs_k < KEY_DIM)
    q, k = (
        tl.load(qkv_ptrs + q_column, mask=mask, other=0.0),
        tl.load(qkv_ptrs + k_column, mask=mask, other=0.0),
    )
    gate_ptrs = gates_ptr + rows * (2 * NUM_VALUE_HEADS) + head
    beta = tl.load(gate_ptrs, mask=row_mask, other=0.0)
    g = tl.cumsum(tl.load(gate_ptrs + NUM_VALUE_HEADS, mask=row_mask, other=0.0), 0)
    tl.store(cumulative_decays_ptr + rows * NUM_VALUE_HEADS + head, g, mask=row_mask)

    decays = tl.exp(tl.where(offs_c[:, None] >= offs_c[None, :], g[:, None] - g[None, :], -float("inf")))
    zeros = tl.zeros([CHUNK_SIZE, CHUNK_SIZE], tl.float32)
    matrix_ptrs = matrices_ptr + (rows[:, None] * NUM_VALUE_HEADS + head) * (2 * CHUNK_SIZE) + offs_c[None, :]
    tl.store(matrix_ptrs + CHUNK_SIZE, dot(q, tl.trans(k), zeros) * decays, mask=row_mask[:, None])
    lower = tl.where(
        offs_c[:, None] > offs_c[None, :], dot(k, tl.trans(k), zeros) * decays * beta[:, None], 0.0
    )
    tl.store(matrix_ptrs, _invert_unit_lower(lower, CHUNK_SIZE) * beta[None, :], mask=row_mask[:, None])


@triton.jit
def _scan_task(
    qkv_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    cumulative_decays_ptr: tl.tensor,
    states_ptr: tl.tensor,
    tasks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    task_index: tl.tensor,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Takes BLOCK_V columns of one head's state through a task's chunks. The state stays fp32."""
    WIDTH: tl.constexpr = 2 * NUM_KEY_HEADS * KEY_DIM + NUM_VALUE_HEADS * VALUE_DIM
    head = tl.program_id(1)
    token_offset, row_offset, slot, start, batch_start, end, _ = load_task(tasks_ptr, task_index)
    offs_c, offs_k = tl.arange(0, CHUNK_SIZE), tl.arange(0, BLOCK_K)
    offs_v = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    state_ptr = states_ptr + (slot * NUM_VALUE_HEADS + head) * KEY_DIM * VALUE_DIM
    state_offsets, state_mask = (
        offs_k[:, None] * VALUE_DIM + offs_v,
        (offs_k < KEY_DIM)[:, None] & (offs_v < VALUE_DIM),
    )
    state = tl.load(
        state_ptr + state_offsets, mask=state_mask & (start + tl.zeros_like(offs_v) > 0), other=0.0
    )
    q_column, k_column, v_column = get_head_columns(head, NUM_KEY_HEADS, NUM_VALUE_HEADS, KEY_DIM, VALUE_DIM)
    for first in range(start, end, CHUNK_SIZE):
        first_row, row_mask = row_offset + first, (offs_c < end - first)[:, None]
        qkv_ptrs = qkv_ptr + first_row * WIDTH + offs_c[:, None] * WIDTH
        key_mask, value_mask = row_mask & (offs_k < KEY_DIM)[None, :], row_mask & (offs_v < VALUE_DIM)
        q = tl.load(qkv_ptrs + q_column + offs_k[None, :], mask=key_mask, other=0.0)
        k = tl.load(qkv_ptrs + k_column + offs_k[None, :], mask=key_mask, other=0.0)
        v = tl.load(qkv_ptrs + v_column + offs_v, mask=value_mask, other=0.0)
        head_row = first_row * NUM_VALUE_HEADS + head
        matrix_ptrs = (
            matrices_ptr
            + head_row * (2 * CHUNK_SIZE)
            + (offs_c[:, None] * (2 * CHUNK_SIZE * NUM_VALUE_HEADS) + offs_c[None, :])
        )
        inverse = tl.load(matrix_ptrs, mask=row_mask, other=0.0)
        scores = tl.load(matrix_ptrs + CHUNK_SIZE, mask=row_mask, other=0.0)
        last = tl.minimum(end - first, CHUNK_SIZE) - 1
        g = tl.load(cumulative_decays_ptr + head_row + tl.minimum(offs_c, last) * NUM_VALUE_HEADS)[:, None]
        last_g = tl.load(cumulative_decays_ptr + head_row + last * NUM_VALUE_HEADS)

        zeros, rounded_state = tl.zeros([CHUNK_SIZE, BLOCK_V], tl.float32), state.to(k.dtype)
        errors = v.to(tl.float32) - tl.exp(g) * dot(k, rounded_state, zeros)
        u = dot(inverse, errors.to(k.dtype), zeros)
        out = dot(scores, u.to(k.dtype), tl.exp(g) * dot(q, rounded_state, zeros))
        out_offsets = offs_c[:, None] * (NUM_VALUE_HEADS * VALUE_DIM) + offs_v
        tl.store(
            out_ptr + ((token_offset + first) * NUM_VALUE_HEADS + head) * VALUE_DIM + out_offsets,
            out,
            mask=value_mask & (first + offs_c >= batch_start)[:, None],
        )
        state = dot(tl.trans(k), (u * tl.exp(last_g - g)).to(k.dtype), state * tl.exp(last_g))
    tl.store(state_ptr + state_offsets, state, mask=state_mask)


@triton.jit(do_not_specialize=["num_tasks", "min_chunked_tokens"])
def scan_chunks_kernel(
    qkv_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    cumulative_decays_ptr: tl.tensor,
    states_ptr: tl.tensor,
    tasks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tasks: tl.tensor,
    min_chunked_tokens: tl.tensor,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_TASKS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Few tasks have chunks, so a program loops over them: a program for each task would mostly be idle."""
    wait_for_previous_kernel(USE_PDL)
    has_chunks = (_count_chunks(tasks_ptr, num_tasks, min_chunked_tokens, CHUNK_SIZE, BLOCK_TASKS) > 0).to(
        tl.int32
    )
    for rank in range(tl.program_id(2), tl.sum(has_chunks), tl.num_programs(2)):
        _scan_task(
            qkv_ptr, matrices_ptr, cumulative_decays_ptr, states_ptr, tasks_ptr, out_ptr,
            find_work_item(has_chunks, rank)[0],
            NUM_KEY_HEADS, NUM_VALUE_HEADS, KEY_DIM, VALUE_DIM, CHUNK_SIZE, BLOCK_K, BLOCK_V,
        )  # fmt: skip
