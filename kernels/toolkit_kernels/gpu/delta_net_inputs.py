"""The stages of a gated DeltaNet layer that are parallel over tokens: before and after the delta rule.

Their buffers have MAX_STATE_LAG rows for each task's replayed tokens, followed by its tokens in the batch.
"""

import triton
import triton.language as tl

from toolkit_kernels.gpu.activation import sigmoid
from toolkit_kernels.gpu.pdl import wait_for_previous_kernel
from toolkit_kernels.recurrent import L2_NORM_EPS, MAX_STATE_LAG, NUM_RECURRENT_TASK_FIELDS

TASK_STRIDE, REPLAY_ROWS = tl.constexpr(NUM_RECURRENT_TASK_FIELDS), tl.constexpr(MAX_STATE_LAG)
NORM_EPS = tl.constexpr(L2_NORM_EPS)


@triton.jit
def load_task(tasks_ptr: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """A RecurrentTask as (token_offset, row_offset, slot, state_position, position, commit_position, end).

    Adding an offset to a position gives its index in the batch, or its row in the buffers.
    """
    task_ptr = tasks_ptr + index * TASK_STRIDE
    position, slot = tl.load(task_ptr + 2), tl.load(task_ptr + 3).to(tl.int64)
    token_offset = (tl.load(task_ptr + 1) - position).to(tl.int64)
    row_offset = token_offset + (index + 1) * REPLAY_ROWS
    end = position + tl.load(task_ptr)
    return token_offset, row_offset, slot, tl.load(task_ptr + 4), position, tl.load(task_ptr + 5), end


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + y) would lose the digits of a small y, which a large decay rate then multiplies."""
    y = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(y < 0.01, y * (1 - y * (0.5 - y / 3)), tl.log(1 + y))


@triton.jit(do_not_specialize=["num_tokens", "tokens_per_program"])
def causal_conv_kernel(
    qkvz_ptr: tl.tensor,
    beta_decay_ptr: tl.tensor,
    ring_ptr: tl.tensor,
    tasks_ptr: tl.tensor,
    shifted_task_indices_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    decay_rate_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    num_tokens: tl.tensor,
    tokens_per_program: tl.tensor,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    RING_LENGTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_GATES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Stores normalized queries and keys, values, and each value head's beta and log decay.

    The program that has a task's first token also computes its replayed tokens.
    """
    NUM_QK_HEADS: tl.constexpr = 2 * NUM_KEY_HEADS
    NUM_CHANNELS: tl.constexpr = NUM_QK_HEADS * KEY_DIM + NUM_VALUE_HEADS * VALUE_DIM
    QKVZ_WIDTH: tl.constexpr = NUM_CHANNELS + NUM_VALUE_HEADS * VALUE_DIM
    RING_WIDTH: tl.constexpr = NUM_CHANNELS + 2 * NUM_VALUE_HEADS
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    offs_d, gate_heads = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_GATES)
    num_value_heads_before = tl.maximum(heads - NUM_QK_HEADS, 0)
    channels = (heads - num_value_heads_before) * KEY_DIM + num_value_heads_before * VALUE_DIM + offs_d
    mask = (heads < NUM_QK_HEADS) & (offs_d < KEY_DIM)
    mask |= (heads >= NUM_QK_HEADS) & (heads < NUM_QK_HEADS + NUM_VALUE_HEADS) & (offs_d < VALUE_DIM)
    taps = ()  # type: tuple
    for tap in tl.static_range(CONV_SIZE):
        taps += (tl.load(conv_ptr + tap * NUM_CHANNELS + channels, mask=mask, other=0.0),)
    wait_for_previous_kernel(USE_PDL)

    first_token = tl.program_id(0) * tokens_per_program
    for token in range(first_token, tl.minimum(first_token + tokens_per_program, num_tokens)):
        task_index = tl.load(shifted_task_indices_ptr + token) - 1
        token_offset, row_offset, slot, state_position, batch_start, _, _ = load_task(
            tasks_ptr, tl.maximum(task_index, 0)
        )
        last = (token - token_offset).to(tl.int32)
        slot_ptr = ring_ptr + slot * (RING_LENGTH * RING_WIDTH)
        first = tl.where(last == batch_start, state_position, last)
        for position in range(first, tl.where(task_index < 0, first, last + 1)):
            x = tl.zeros([BLOCK_HEADS, BLOCK_D], tl.float32)
            for tap in tl.static_range(CONV_SIZE):
                source = tl.cast(position + tap - (CONV_SIZE - 1), tl.int32)
                row_ptr = tl.where(
                    source >= batch_start,
                    qkvz_ptr + (token_offset + source) * QKVZ_WIDTH,
                    slot_ptr + source % RING_LENGTH * RING_WIDTH,
                )
                is_valid = mask & (source + tl.zeros_like(heads) >= 0)
                x += tl.load(row_ptr + channels, mask=is_valid, other=0.0).to(tl.float32) * taps[tap]
            x *= sigmoid(x)
            scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + NORM_EPS)
            x *= tl.where(heads < NUM_QK_HEADS, scale, 1.0) * tl.where(
                heads < NUM_KEY_HEADS, KEY_DIM**-0.5, 1.0
            )
            tl.store(qkv_ptr + (row_offset + position) * NUM_CHANNELS + channels, x, mask=mask)
            if tl.program_id(1) == 0:
                gate_mask = gate_heads < NUM_VALUE_HEADS
                gate_ptrs = gate_heads + tl.where(
                    position >= batch_start,
                    beta_decay_ptr + (token_offset + position) * (2 * NUM_VALUE_HEADS),
                    slot_ptr + position % RING_LENGTH * RING_WIDTH + NUM_CHANNELS,
                )
                beta = sigmoid(tl.load(gate_ptrs, mask=gate_mask).to(tl.float32))
                time_step = tl.load(gate_ptrs + NUM_VALUE_HEADS, mask=gate_mask).to(tl.float32)
                time_step = _softplus(time_step + tl.load(dt_bias_ptr + gate_heads, mask=gate_mask))
                log_decay = tl.load(decay_rate_ptr + gate_heads, mask=gate_mask) * time_step
                out_ptrs = gates_ptr + (row_offset + position) * (2 * NUM_VALUE_HEADS) + gate_heads
                tl.store(out_ptrs, beta, mask=gate_mask)
                tl.store(out_ptrs + NUM_VALUE_HEADS, log_decay, mask=gate_mask)


@triton.jit
def gated_norm_and_store_inputs_kernel(
    x_ptr: tl.tensor,
    qkvz_ptr: tl.tensor,
    beta_decay_ptr: tl.tensor,
    ring_ptr: tl.tensor,
    tasks_ptr: tl.tensor,
    shifted_task_indices_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    NUM_CHANNELS: tl.constexpr,
    NUM_VALUE_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    RING_LENGTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_GATES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Computes rms_norm(x) * silu(z). A token's programs also share the copy of its inputs to the ring."""
    WIDTH: tl.constexpr = NUM_VALUE_HEADS * VALUE_DIM
    wait_for_previous_kernel(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    task_index = tl.load(shifted_task_indices_ptr + token) - 1
    if task_index < 0:
        return
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    columns, mask = heads * VALUE_DIM + offs_d, (heads < NUM_VALUE_HEADS) & (offs_d < VALUE_DIM)
    row_ptr = qkvz_ptr + token * (NUM_CHANNELS + WIDTH)
    x = tl.load(x_ptr + token * WIDTH + columns, mask=mask, other=0.0)
    z = tl.load(row_ptr + NUM_CHANNELS + columns, mask=mask, other=0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / VALUE_DIM + eps)
    x *= tl.load(norm_ptr + offs_d, mask=offs_d < VALUE_DIM)
    tl.store(out_ptr + token * WIDTH + columns, x * z * sigmoid(z), mask=mask)

    token_offset, _, slot, _, _, _, end = load_task(tasks_ptr, task_index)
    position = token - token_offset
    if position >= end - RING_LENGTH:
        ring_row_ptr = ring_ptr + (slot * RING_LENGTH + position % RING_LENGTH) * (
            NUM_CHANNELS + 2 * NUM_VALUE_HEADS
        )
        channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
        inputs = tl.load(row_ptr + channels, mask=channels < NUM_CHANNELS)
        tl.store(ring_row_ptr + channels, inputs, mask=channels < NUM_CHANNELS)
        if tl.program_id(1) == 0:
            gates = tl.arange(0, 2 * BLOCK_GATES)
            gate_inputs = tl.load(
                beta_decay_ptr + token * 2 * NUM_VALUE_HEADS + gates, mask=gates < 2 * NUM_VALUE_HEADS
            )
            tl.store(ring_row_ptr + NUM_CHANNELS + gates, gate_inputs, mask=gates < 2 * NUM_VALUE_HEADS)
