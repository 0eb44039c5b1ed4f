"""Conversions to and from the bits of FP8 (e4m3) values, held as int8. They run on every GPU."""

import torch
import triton
import triton.language as tl

MIN_NATIVE_FP8_CAPABILITY = 89
FP8_DTYPE = torch.float8_e4m3fn
FP8_MAX = tl.constexpr(torch.finfo(FP8_DTYPE).max)


@triton.jit
def encode_fp8(x: tl.tensor) -> tl.tensor:
    """The bits of the e4m3 value nearest to an fp32 value, with ties to even. It saturates."""
    magnitude = tl.minimum(tl.abs(x), FP8_MAX)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # Near 2**14, fp32 values are 2**-9 apart, like e4m3's subnormals. So the addition does the rounding.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(magnitude < 0.015625, subnormal, normal) | sign).to(tl.int8)


@triton.jit
def decode_fp8(bits: tl.tensor, HAS_NATIVE_FP8: tl.constexpr) -> tl.tensor:
    """The exact fp16 values of e4m3 bits."""
    if HAS_NATIVE_FP8:
        values = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Shifted into fp16's bit fields, an e4m3 value is divided by 256, subnormals included.
        values = ((bits.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True) * 256
    return values
