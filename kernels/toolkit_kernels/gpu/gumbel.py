"""The reference's counter-based Gumbel noise: a function of an RNG key and a token id."""

import triton
import triton.language as tl


@triton.jit
def _mix_bits(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def compute_gumbel_noise(rng_key_ptr: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    """An RNG key is two 32-bit words."""
    key_0, key_1 = tl.load(rng_key_ptr).to(tl.uint32), tl.load(rng_key_ptr + 1).to(tl.uint32)
    bits = _mix_bits(_mix_bits(token_ids.to(tl.uint32) ^ key_0) + key_1)
    uniform = ((bits >> 1).to(tl.float32) + 0.5) * (2.0**-31 * (1 - 2.0**-24))
    # -log1p(-uniform), as the interpreter has no log1p. The quotient corrects the rounding of `complement`.
    complement = 1 - uniform
    return -tl.log(tl.where(complement == 1, uniform, tl.log(complement) * (uniform / (complement - 1))))
