"""The ways to run a matmul, among which the tuner chooses."""

from typing import Literal, NamedTuple

import torch
import triton

from toolkit_kernels.gpu.device import Device

# Token counts up to each of these share a config. The last also serves all larger counts.
TOKEN_BUCKETS = (4, 16, 32, 64, 128, 256, 512, 4096)
MAX_FUSED_BLOCK_M = 32  # every program repeats the input's norm and quantization, which costs more above this
MAX_SPLIT_BLOCK_M = 64  # a larger tile has no registers left for split-K
MAX_PROGRAMS_PER_SM = 4  # with split-K
MIN_SPLIT_SIZE = 512

Operation = Literal["linear", "rms_norm_linear", "rms_norm_linear_silu_and_mul", "linear_add_residual"]
# "w8a16" dequantizes FP8 weights. "w8a8" quantizes the activations, and multiplies in FP8.
Precision = Literal["dense", "w8a16", "w8a8"]


class MatmulProblem(NamedTuple):
    """All that determines which config is fastest on a GPU, except for the token count."""

    operation: Operation
    out_features: int
    in_features: int
    precision: Precision
    scaling: str  # of the FP8 weight and of its input
    has_bias: bool


class MatmulConfig(NamedTuple):
    """For x [M, K] and a weight [N, K]. With FP8 weights `block_k` divides 128, and in "w8a8" it is 128."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    num_splits: int = 1

    @property
    def fuses_input(self) -> bool:
        return self.block_m <= MAX_FUSED_BLOCK_M


CUBLAS = None  # in place of a MatmulConfig


def get_token_bucket(num_tokens: int) -> int:
    return next((bucket for bucket in TOKEN_BUCKETS if num_tokens <= bucket), TOKEN_BUCKETS[-1])


def _list_tiles(precision: Precision, bucket: int, dtype: torch.dtype, device: Device) -> list[MatmulConfig]:
    """The expected winner first. A small batch needs deep prefetching, and a large one needs reuse."""
    if dtype == torch.float32:  # multiplied without tensor cores, which takes many registers
        return [MatmulConfig(16, 64, 32, 4, 2)]
    is_dense, is_hopper = precision == "dense", device.capability == 90
    if bucket <= 16 and is_dense:  # narrow tiles occupy every SM without split-K
        return [MatmulConfig(16, 32, 256, 4, 4), MatmulConfig(16, 64, 128, 4, 4)]
    if bucket == 32 and is_dense:
        return [MatmulConfig(32, 64, 128, 4, 4), MatmulConfig(32, 32, 128, 4, 5)]
    if bucket <= 32:
        block_m = max(16, bucket)
        return [MatmulConfig(block_m, 64, 128, 4, 4), MatmulConfig(block_m, 128, 128, 8, 4)]
    medium = MatmulConfig(64, 64, 64, 4, 5) if is_dense else MatmulConfig(64, 64, 128, 4, 4)
    large = MatmulConfig(128, 128, 128 if precision == "w8a8" else 64, 8, 4 if is_hopper else 3)
    if bucket <= 256:
        return [medium] if bucket == 64 else [medium, large]
    # The largest tile needs Hopper's shared memory, and has no registers for a second accumulator.
    return [large, MatmulConfig(256, 128, 64, 8, 4)] if is_hopper and precision != "w8a8" else [large]


def _list_splits(
    tile: MatmulConfig, problem: MatmulProblem, bucket: int, max_num_programs: int
) -> list[MatmulConfig]:
    num_tiles = triton.cdiv(bucket, tile.block_m) * triton.cdiv(problem.out_features, tile.block_n)
    max_num_splits = min(max_num_programs // num_tiles, problem.in_features // MIN_SPLIT_SIZE)
    counts = (2, 4, 8) if tile.block_m <= MAX_SPLIT_BLOCK_M else ()
    return [tile, *(tile._replace(num_splits=count) for count in counts if count <= max_num_splits)]


def get_default_config(
    problem: MatmulProblem, bucket: int, dtype: torch.dtype, device: Device, batch_invariant: bool
) -> MatmulConfig | None:
    """The choice without timings."""
    if batch_invariant:  # one kernel for every token count has one summation order
        return _list_tiles(problem.precision, 64, dtype, device)[0]
    is_dense = problem.precision == "dense"
    if is_dense and (bucket > MAX_FUSED_BLOCK_M or problem.operation == "linear"):
        return CUBLAS
    if problem.precision == "w8a16" and bucket == TOKEN_BUCKETS[-1]:
        return CUBLAS  # dequantize once, and not once for each tile of tokens
    tile = _list_tiles(problem.precision, bucket, dtype, device)[0]
    return _list_splits(tile, problem, bucket, device.num_sms * (1 if is_dense else MAX_PROGRAMS_PER_SM))[-1]


def list_candidates(
    problem: MatmulProblem, bucket: int, dtype: torch.dtype, device: Device, batch_invariant: bool
) -> list[MatmulConfig | None]:
    """The default first. Split-K and cuBLAS change the summation order, so neither is batch-invariant."""
    candidates = [get_default_config(problem, bucket, dtype, device, batch_invariant)]
    tiles = _list_tiles(problem.precision, bucket, dtype, device)
    if batch_invariant:
        return list(dict.fromkeys([*candidates, *tiles]))
    # cuBLAS takes FP8 scales for blocks of both operands, or one for each row of both.
    if problem.precision != "w8a8" or problem.scaling in ("block dynamic", "block static", "row static"):
        candidates.append(CUBLAS)
    for tile in tiles:
        candidates += _list_splits(tile, problem, bucket, MAX_PROGRAMS_PER_SM * device.num_sms)
    return list(dict.fromkeys(candidates))
