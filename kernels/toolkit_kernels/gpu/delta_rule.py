"""The gated delta rule, one token at a time. Its result does not depend on how a sequence is divided."""

import triton
import triton.language as tl

from toolkit_kernels.gpu.delta_net_inputs import load_task
from toolkit_kernels.gpu.pdl import wait_for_previous_kernel


@triton.jit
def get_head_columns(
    head: tl.tensor,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first channels of a value head's query, key and value."""
    query_column = head // (NUM_VALUE_HEADS // NUM_KEY_HEADS) * KEY_DIM
    key_column = NUM_KEY_HEADS * KEY_DIM + query_column
    return query_column, key_column, 2 * NUM_KEY_HEADS * KEY_DIM + head * VALUE_DIM


@triton.jit
def _load_step(
    ptrs: tl.tuple, masks: tl.tuple, row: tl.tensor, WIDTH: tl.constexpr, NUM_VALUE_HEADS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A token's query, key, value, beta and log decay."""
    gate_ptr = ptrs[3] + row * (2 * NUM_VALUE_HEADS)
    return (
        tl.load(ptrs[0] + row * WIDTH, mask=masks[0], other=0.0),
        tl.load(ptrs[1] + row * WIDTH, mask=masks[0], other=0.0),
        tl.load(ptrs[2] + row * WIDTH, mask=masks[1], other=0.0),
        tl.load(gate_ptr),
        tl.load(gate_ptr + NUM_VALUE_HEADS),
    )


@triton.jit(do_not_specialize=["min_chunked_tokens"])
def delta_rule_kernel(
    qkv_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    states_ptr: tl.tensor,
    tasks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    min_chunked_tokens: tl.tensor,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program keeps BLOCK_V columns of one head's state in registers. The columns are independent."""
    WIDTH: tl.constexpr = 2 * NUM_KEY_HEADS * KEY_DIM + NUM_VALUE_HEADS * VALUE_DIM
    wait_for_previous_kernel(USE_PDL)
    head = tl.program_id(1)
    token_offset, row_offset, slot, start, batch_start, commit_position, end = load_task(
        tasks_ptr, tl.program_id(2)
    )
    if commit_position - batch_start >= min_chunked_tokens:  # delta_rule_chunks.py has stored this state
        start = commit_position
    if (batch_start == end) | (start == end):
        return

    offs_k, offs_v = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    masks = offs_k < KEY_DIM, offs_v < VALUE_DIM
    state_ptrs = (
        states_ptr
        + ((slot * NUM_VALUE_HEADS + head) * KEY_DIM + offs_k[:, None]) * VALUE_DIM
        + offs_v[None, :]
    )
    state_mask = masks[0][:, None] & masks[1][None, :]
    state = tl.load(state_ptrs, mask=state_mask & (start + tl.zeros_like(offs_k) > 0)[:, None], other=0.0)
    q_column, k_column, v_column = get_head_columns(head, NUM_KEY_HEADS, NUM_VALUE_HEADS, KEY_DIM, VALUE_DIM)
    ptrs = (
        qkv_ptr + q_column + offs_k,
        qkv_ptr + k_column + offs_k,
        qkv_ptr + v_column + offs_v,
        gates_ptr + head,
    )
    step = _load_step(ptrs, masks, row_offset + start, WIDTH, NUM_VALUE_HEADS)
    for position in range(start, end):
        q, k, v, beta, log_decay = step
        # The next token's loads overlap this token's arithmetic.
        step = _load_step(ptrs, masks, row_offset + tl.minimum(position + 1, end - 1), WIDTH, NUM_VALUE_HEADS)
        k = k.to(tl.float32)[:, None]
        state *= tl.exp(log_decay)
        state += k * (beta * (v.to(tl.float32) - tl.sum(state * k, 0)))[None, :]
        if position >= batch_start:
            out_ptrs = out_ptr + ((token_offset + position) * NUM_VALUE_HEADS + head) * VALUE_DIM + offs_v
            tl.store(out_ptrs, tl.sum(state * q.to(tl.float32)[:, None], 0), mask=masks[1])
        if position + 1 == commit_position:
            tl.store(state_ptrs, state, mask=state_mask)
