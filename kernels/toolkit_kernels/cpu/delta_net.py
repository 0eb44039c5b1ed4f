"""Gated DeltaNet as one kernel: the causal convolution, the delta rule and the gated RMSNorm.

A task is one key head of one sequence. It owns those columns of the ring buffer, so it needs no barrier.
Prefill uses the same token-by-token recurrence as decoding, so chunking cannot change the state.
"""

from typing import NamedTuple

import numpy as np
import torch

from toolkit_kernels.cpu.compiler import Float32Ptr, Int32Ptr, inline
from toolkit_kernels.cpu.formats import FP32, MatrixView, get_row_address, round_up
from toolkit_kernels.cpu.intrinsics import as_float32_ptr
from toolkit_kernels.cpu.rowwise import convert_row, rms_norm
from toolkit_kernels.cpu.trace import TracedActivations
from toolkit_kernels.cpu.vectors import (
    LANES,
    exp,
    extract_lane,
    fma,
    horizontal_sum,
    load,
    load_partial,
    sigmoid,
    splat,
    store,
    store_partial,
)
from toolkit_kernels.recurrent import (
    L2_NORM_EPS,
    DeltaNetShape,
    DeltaNetWeights,
    RecurrentCache,
    RecurrentTask,
)

assert RecurrentTask._fields == (
    "num_tokens", "first_token", "position", "slot", "state_position", "commit_position",
)  # fmt: skip

# The state's columns are independent. In scratch it is stored as contiguous strips of this many, so that a
# strip stays in the L1 cache between the two passes of an update.
_STRIP_WIDTH = 2 * LANES


class DeltaNetArgs(NamedTuple):
    qkvz: MatrixView
    beta_decay: MatrixView
    tasks: Int32Ptr
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv: MatrixView  # [kernel_size, channels]
    kernel_size: int
    decay_rate: Float32Ptr
    dt_bias: Float32Ptr
    norm: int
    eps: float
    l2_norm_eps: float
    states: int
    ring: MatrixView  # [slots * ring_length, ring_width]
    ring_length: int
    vector_bytes: int  # in scratch, for a head of any kind padded to a strip
    out: MatrixView


class _Sequence(NamedTuple):
    position: int  # of its first token in the batch
    first_token: int
    slot: int


@inline
def _get_ring_row(args: DeltaNetArgs, sequence: _Sequence, position: int) -> int:
    return get_row_address(args.ring, sequence.slot * args.ring_length + position % args.ring_length)


@inline
def _get_inputs(args: DeltaNetArgs, sequence: _Sequence, position: int) -> tuple[int, int]:
    """The addresses of a token's channels and of its row of `beta_decay`."""
    if position < sequence.position:
        row = _get_ring_row(args, sequence, position)
        return row, row + 4 * args.conv.width
    token = sequence.first_token + position - sequence.position
    return get_row_address(args.qkvz, token), get_row_address(args.beta_decay, token)


@inline
def _get_channels(args: DeltaNetArgs, key_head: int, part: int) -> tuple[int, int]:
    """The first channel and the width of the query (part 0), the key (1) or one of the values (2 on)."""
    if part < 2:
        return (part * args.num_key_heads + key_head) * args.key_dim, args.key_dim
    value_head = key_head * (args.num_value_heads // args.num_key_heads) + part - 2
    return 2 * args.num_key_heads * args.key_dim + value_head * args.value_dim, args.value_dim


@inline
def _convolve(
    args: DeltaNetArgs, sequence: _Sequence, position: int, channel: int, width: int, out: int
) -> None:
    """silu(causal_conv), with zeros in the padding of `out`."""
    for i in range(0, args.vector_bytes // 4, LANES):
        store(out, i, splat(0))
    for tap in range(max(0, args.kernel_size - 1 - position), args.kernel_size):
        row = _get_inputs(args, sequence, position + 1 - args.kernel_size + tap)[0] + 4 * channel
        weights = get_row_address(args.conv, tap) + 4 * channel
        for i in range(0, width, LANES):
            store(out, i, fma(load_partial(row, i, width), load_partial(weights, i, width), load(out, i)))
    for i in range(0, width, LANES):
        store(out, i, load(out, i) * sigmoid(load(out, i)))


@inline
def _compute_dot(x: int, y: int, width: int) -> float:
    total = splat(0)
    for i in range(0, width, LANES):
        total = fma(load(x, i), load(y, i), total)
    return horizontal_sum(total)


@inline
def _update_state(
    args: DeltaNetArgs, state: int, query: int, key: int, value: int, decay: float, beta: float
) -> None:
    """Apply one token to a head's state, and replace `value` with query @ state."""
    query_dot_key = _compute_dot(query, key, args.key_dim)
    for column in range(0, args.value_dim, _STRIP_WIDTH):
        strip = state + 4 * column * args.key_dim
        key_low = key_high = query_low = query_high = splat(0)
        for i in range(args.key_dim):
            low, high = load(strip, i * _STRIP_WIDTH), load(strip, i * _STRIP_WIDTH + LANES)
            k, q = splat(as_float32_ptr(key)[i]), splat(as_float32_ptr(query)[i])
            key_low, key_high = fma(k, low, key_low), fma(k, high, key_high)
            query_low, query_high = fma(q, low, query_low), fma(q, high, query_high)
        delta_low = (load(value, column) - key_low * decay) * beta
        delta_high = (load(value, column + LANES) - key_high * decay) * beta
        store(value, column, query_low * decay + delta_low * query_dot_key)
        store(value, column + LANES, query_high * decay + delta_high * query_dot_key)
        for i in range(args.key_dim):
            k, index = splat(as_float32_ptr(key)[i]), i * _STRIP_WIDTH
            store(strip, index, fma(k, delta_low, load(strip, index) * decay))
            store(strip, index + LANES, fma(k, delta_high, load(strip, index + LANES) * decay))


@inline
def _get_strip_index(args: DeltaNetArgs, row: int, column: int) -> int:
    return (column & -_STRIP_WIDTH) * args.key_dim + row * _STRIP_WIDTH + (column & _STRIP_WIDTH - 1)


@inline
def _load_state(args: DeltaNetArgs, stored: int, is_zero: bool, state: int) -> None:
    for row in range(args.key_dim):
        source = stored + 4 * row * args.value_dim
        for column in range(0, (args.value_dim + _STRIP_WIDTH - 1) & -_STRIP_WIDTH, LANES):
            is_read = column < args.value_dim and not is_zero
            x = load_partial(source, column, args.value_dim) if is_read else splat(0)
            store(state, _get_strip_index(args, row, column), x)


@inline
def _store_state(args: DeltaNetArgs, state: int, stored: int) -> None:
    for row in range(args.key_dim):
        for column in range(0, args.value_dim, LANES):
            x = load(state, _get_strip_index(args, row, column))
            store_partial(FP32, stored + 4 * row * args.value_dim, column, args.value_dim, x)


@inline
def _compute_gates(args: DeltaNetArgs, beta_decay: int, head: int) -> tuple[float, float]:
    """The state's decay factor, and the update's strength."""
    time_step = as_float32_ptr(beta_decay)[args.num_value_heads + head] + args.dt_bias[head]
    softplus = time_step if time_step > 20 else np.log1p(np.exp(time_step))
    decay = extract_lane(exp(splat(args.decay_rate[head] * softplus)), 0)
    return decay, extract_lane(sigmoid(splat(as_float32_ptr(beta_decay)[head])), 0)


@inline
def _store_output(args: DeltaNetArgs, result: int, token: int, head: int) -> None:
    width = args.value_dim
    rms_norm(result, width, args.norm, args.eps, result)
    gates = get_row_address(args.qkvz, token) + 4 * (args.conv.width + head * width)
    out = get_row_address(args.out, token) + 4 * head * width
    for i in range(0, width, LANES):
        gate = load_partial(gates, i, width)
        store_partial(FP32, out, i, width, load(result, i) * gate * sigmoid(gate))


def gated_delta_net(
    args_ptr: list[DeltaNetArgs], task_index: int, task_end: int, key_head: int, scratch: int
) -> None:
    """`scratch` holds the query, the key and the value heads that share them, then those heads' states."""
    args = args_ptr[0]
    tasks, offset = args.tasks, 6 * task_index
    if not tasks[offset]:
        return
    sequence = _Sequence(tasks[offset + 2], tasks[offset + 1], tasks[offset + 3])
    end_position, state_position, commit_position = (
        sequence.position + tasks[offset],
        tasks[offset + 4],
        tasks[offset + 5],
    )
    group_size = args.num_value_heads // args.num_key_heads
    first_head, state_bytes = key_head * group_size, args.key_dim * args.vector_bytes
    stored_bytes = 4 * args.key_dim * args.value_dim
    stored = args.states + (sequence.slot * args.num_value_heads + first_head) * stored_bytes
    query, key = scratch, scratch + args.vector_bytes
    states = scratch + (2 + group_size) * args.vector_bytes
    for i in range(group_size):
        _load_state(args, stored + i * stored_bytes, state_position == 0, states + i * state_bytes)

    for position in range(state_position, end_position):
        for part in range(2 + group_size):
            channel, width = _get_channels(args, key_head, part)
            vector = scratch + part * args.vector_bytes
            _convolve(args, sequence, position, channel, width, vector)
            if part < 2:
                sum_squares = _compute_dot(vector, vector, width) + args.l2_norm_eps
                scale = 1 / np.sqrt(sum_squares * (width if part == 0 else 1))
                for i in range(0, width, LANES):
                    store(vector, i, load(vector, i) * scale)
                continue
            head, state = first_head + part - 2, states + (part - 2) * state_bytes
            decay, beta = _compute_gates(args, _get_inputs(args, sequence, position)[1], head)
            _update_state(args, state, query, key, vector, decay, beta)
            if position >= sequence.position:  # an earlier token is replayed only for its state
                _store_output(args, vector, sequence.first_token + position - sequence.position, head)
            if position + 1 == commit_position:
                _store_state(args, state, stored + (part - 2) * stored_bytes)

    for position in range(max(sequence.position, end_position - args.ring_length), end_position):
        channels, beta_decay = _get_inputs(args, sequence, position)
        row = _get_ring_row(args, sequence, position)
        for part in range(2 + group_size):
            channel, width = _get_channels(args, key_head, part)
            convert_row(channels + 4 * channel, width, FP32, row + 4 * channel)
        for column in range(first_head, 2 * args.num_value_heads, args.num_value_heads):
            convert_row(beta_decay + 4 * column, group_size, FP32, row + 4 * (args.conv.width + column))


def add_gated_delta_net(
    qkvz: TracedActivations,
    beta_decay: TracedActivations,
    shape: DeltaNetShape,
    weights: DeltaNetWeights,
    cache: RecurrentCache,
) -> TracedActivations:
    trace, num_slots, num_heads = qkvz.trace, len(cache.states), shape.num_value_heads
    num_channels, group_size = shape.num_conv_channels, num_heads // shape.num_key_heads

    def get_address(name: str, tensor: torch.Tensor, *expected_shape: int) -> int:
        if tensor.shape != expected_shape or tensor.dtype != torch.float32 or not tensor.is_contiguous():
            raise ValueError(f"{name} must be a contiguous fp32 tensor of shape {expected_shape}.")
        return trace.program.keep_alive(tensor.detach().numpy())

    conv = get_address("conv", weights.conv, shape.conv_kernel_size, num_channels)
    ring = get_address("inputs", cache.inputs, num_slots, shape.ring_length, shape.ring_width)
    vector_bytes = 4 * round_up(max(shape.key_dim, shape.value_dim), _STRIP_WIDTH)
    out = trace.allocate_activations(trace.num_tokens, num_heads * shape.value_dim, FP32)
    arguments = DeltaNetArgs(
        qkvz=qkvz.require_fp32(num_channels + out.view.width),
        beta_decay=beta_decay.require_fp32(2 * num_heads),
        tasks=trace.get_recurrent_tasks_address(num_slots),
        num_key_heads=shape.num_key_heads,
        num_value_heads=num_heads,
        key_dim=shape.key_dim,
        value_dim=shape.value_dim,
        conv=MatrixView(conv, 4 * num_channels, num_channels, FP32),
        kernel_size=shape.conv_kernel_size,
        decay_rate=get_address("decay_rate", weights.decay_rate, num_heads),
        dt_bias=get_address("dt_bias", weights.dt_bias, num_heads),
        norm=get_address("norm", weights.norm, shape.value_dim),
        eps=float(weights.eps),
        l2_norm_eps=L2_NORM_EPS,
        states=get_address("states", cache.states, num_slots, num_heads, shape.key_dim, shape.value_dim),
        ring=MatrixView(ring, 4 * shape.ring_width, shape.ring_width, FP32),
        ring_length=shape.ring_length,
        vector_bytes=vector_bytes,
        out=out.view,
    )
    scratch_bytes = (2 + group_size * (1 + shape.key_dim)) * vector_bytes
    trace.program.add_operation(
        gated_delta_net, arguments, trace.num_seqs.current, 1, shape.num_key_heads, scratch_bytes
    )
    return out
