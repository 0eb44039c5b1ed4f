"""The Triton backend's gated DeltaNet: three launches, and two more in a batch that can hold a prefill."""

from typing import Any

import torch
import triton
from torch import Tensor

from toolkit_kernels.gpu.delta_net_inputs import causal_conv_kernel, gated_norm_and_store_inputs_kernel
from toolkit_kernels.gpu.delta_rule import delta_rule_kernel
from toolkit_kernels.gpu.delta_rule_chunks import prepare_chunks_kernel, scan_chunks_kernel
from toolkit_kernels.gpu.device import Device
from toolkit_kernels.gpu.device_batch import DeviceBatch
from toolkit_kernels.gpu.fp8 import Fp8Weight
from toolkit_kernels.gpu.pdl import get_pdl_options
from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.interface import Weight
from toolkit_kernels.recurrent import MAX_STATE_LAG, DeltaNetShape, DeltaNetWeights, RecurrentCache
from toolkit_kernels.reference.fallback import ReferenceFallback

MIN_CHUNKED_TOKENS = 64  # a task that commits fewer runs one token at a time
NO_CHUNKS = 2**30
MAX_CONCURRENT_SCANS = 4  # tasks, whose programs together occupy every SM
ELEMENTS_PER_PROGRAM = 1024  # four warps, at 16 bytes for each thread


class RecurrentOperations(ReferenceFallback[Tensor, Weight | Fp8Weight, Tensor, DeviceBatch]):
    runtime: Device
    settings: KernelSettings

    @property
    def recurrent_input_dtype(self) -> torch.dtype:
        return self.dtype

    def gated_delta_net(
        self,
        batch: DeviceBatch,
        qkvz: Tensor,
        beta_decay: Tensor,
        shape: DeltaNetShape,
        weights: DeltaNetWeights,
        cache: RecurrentCache,
    ) -> Tensor:
        options = {"enable_fp_fusion": True, **get_pdl_options(self.runtime, self.settings)}
        qkv, gates = _convolve(batch, qkvz, beta_decay, shape, weights, cache, options)
        # Chunks round differently wherever they begin, and their dots need 16-bit operands.
        use_chunks = len(qkvz) >= MIN_CHUNKED_TOKENS and self.dtype != torch.float32
        use_chunks &= not (self.settings.batch_invariant or self.settings.plain_kernels)
        x = _apply_delta_rule(batch, qkv, gates, shape, cache.states, use_chunks, options)
        return _normalize_and_store_inputs(batch, x, qkvz, beta_decay, shape, weights, cache, options)


def _get_shape_constants(shape: DeltaNetShape) -> dict[str, int]:
    return {
        "NUM_KEY_HEADS": shape.num_key_heads,
        "NUM_VALUE_HEADS": shape.num_value_heads,
        "KEY_DIM": shape.key_dim,
        "VALUE_DIM": shape.value_dim,
    }


def _get_head_tile(num_heads: int, head_dim: int) -> tuple[int, int]:
    """BLOCK_HEADS and BLOCK_D."""
    block_d = triton.next_power_of_2(head_dim)
    return min(triton.next_power_of_2(num_heads), max(1, ELEMENTS_PER_PROGRAM // block_d)), block_d


def _convolve(
    batch: DeviceBatch,
    qkvz: Tensor,
    beta_decay: Tensor,
    shape: DeltaNetShape,
    weights: DeltaNetWeights,
    cache: RecurrentCache,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    num_tokens, tasks = len(qkvz), batch.get_recurrent_tasks()
    qkv = qkvz.new_empty(num_tokens + len(tasks) * MAX_STATE_LAG, shape.num_conv_channels)
    gates = qkv.new_empty(len(qkv), 2 * shape.num_value_heads, dtype=torch.float32)
    num_heads = 2 * shape.num_key_heads + shape.num_value_heads
    block_heads, block_d = _get_head_tile(num_heads, max(shape.key_dim, shape.value_dim))
    tokens_per_program = triton.cdiv(num_tokens, 512)  # they share one read of the weights
    causal_conv_kernel[triton.cdiv(num_tokens, tokens_per_program), triton.cdiv(num_heads, block_heads)](
        qkvz,
        beta_decay,
        cache.inputs,
        tasks,
        batch.shifted_sequence_indices,
        weights.conv,
        weights.decay_rate,
        weights.dt_bias,
        qkv,
        gates,
        num_tokens,
        tokens_per_program,
        CONV_SIZE=shape.conv_kernel_size,
        RING_LENGTH=shape.ring_length,
        BLOCK_HEADS=block_heads,
        BLOCK_D=block_d,
        BLOCK_GATES=triton.next_power_of_2(shape.num_value_heads),
        maxnreg=128,  # without a limit, ptxas rounds the register count down and spills
        **_get_shape_constants(shape),
        **options,
    )
    return qkv, gates


def _apply_delta_rule(
    batch: DeviceBatch,
    qkv: Tensor,
    gates: Tensor,
    shape: DeltaNetShape,
    states: Tensor,
    use_chunks: bool,
    options: dict[str, Any],
) -> Tensor:
    num_tokens, tasks, num_heads = batch.num_padded_tokens, batch.get_recurrent_tasks(), shape.num_value_heads
    # fp32, since values that the norm will scale up can be below fp16's range.
    out = gates.new_empty(num_tokens, num_heads * shape.value_dim)
    options = (
        options | _get_shape_constants(shape) | {"BLOCK_K": max(16, triton.next_power_of_2(shape.key_dim))}
    )
    block_v = 32  # 128 bytes of each row of the state
    grid = triton.cdiv(shape.value_dim, block_v), num_heads, len(tasks)
    if use_chunks:
        chunk_size = 64 if batch.device.capability == 90 else 32  # other GPUs hold operands in registers
        matrices = qkv.new_empty(len(qkv), num_heads, 2 * chunk_size)
        decays = gates.new_empty(len(qkv), num_heads)
        # Each chunked task adds its replayed tokens and an incomplete chunk.
        max_num_tasks = min(len(tasks), num_tokens // MIN_CHUNKED_TOKENS)
        max_num_chunks = (num_tokens + max_num_tasks * (MAX_STATE_LAG + chunk_size - 1)) // chunk_size
        chunk_options = options | {
            "num_tasks": len(tasks),
            "min_chunked_tokens": MIN_CHUNKED_TOKENS,
            "CHUNK_SIZE": chunk_size,
            "BLOCK_TASKS": max(256, triton.next_power_of_2(len(tasks))),  # one variant for most batch sizes
            "maxnreg": 255,  # without a limit, ptxas rounds the register count down and spills
        }
        prepare_chunks_kernel[num_heads, max_num_chunks](qkv, gates, tasks, matrices, decays, **chunk_options)
        scan_chunks_kernel[(*grid[:2], min(len(tasks), MAX_CONCURRENT_SCANS))](
            qkv,
            matrices,
            decays,
            states,
            tasks,
            out,
            BLOCK_V=block_v,
            num_warps=4 if chunk_size == 64 else 8,
            num_stages=2,
            **chunk_options,
        )
    min_chunked_tokens = MIN_CHUNKED_TOKENS if use_chunks else NO_CHUNKS
    delta_rule_kernel[grid](qkv, gates, states, tasks, out, min_chunked_tokens, BLOCK_V=block_v, **options)
    return out


def _normalize_and_store_inputs(
    batch: DeviceBatch,
    x: Tensor,
    qkvz: Tensor,
    beta_decay: Tensor,
    shape: DeltaNetShape,
    weights: DeltaNetWeights,
    cache: RecurrentCache,
    options: dict[str, Any],
) -> Tensor:
    out = torch.empty_like(x, dtype=qkvz.dtype)
    block_heads, block_d = _get_head_tile(shape.num_value_heads, shape.value_dim)
    programs_per_token = triton.cdiv(shape.num_value_heads, block_heads)
    gated_norm_and_store_inputs_kernel[len(x), programs_per_token](
        x,
        qkvz,
        beta_decay,
        cache.inputs,
        batch.get_recurrent_tasks(),
        batch.shifted_sequence_indices,
        weights.norm,
        out,
        float(weights.eps),
        NUM_CHANNELS=shape.num_conv_channels,
        NUM_VALUE_HEADS=shape.num_value_heads,
        VALUE_DIM=shape.value_dim,
        RING_LENGTH=shape.ring_length,
        BLOCK_HEADS=block_heads,
        BLOCK_D=block_d,
        BLOCK_CHANNELS=triton.next_power_of_2(triton.cdiv(shape.num_conv_channels, programs_per_token)),
        BLOCK_GATES=triton.next_power_of_2(shape.num_value_heads),
        **options,
    )
    return out
