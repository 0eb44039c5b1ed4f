"""Int16 and int8 quantization of weights and activations. x86 multiplies int16 faster than fp32.

For int16, the scale comes from each quantization group's L2 norm, and not from its absolute maximum. A dot
product is at most the product of the two norms, so no int32 accumulator can overflow and no headroom bits are
needed. An activation outlier reduces the precision of its own group only.
"""

import numpy as np
import torch

from toolkit_kernels.cpu.compiler import inline
from toolkit_kernels.cpu.formats import INT8, PANEL_WIDTH, QUANT_GROUP_SIZE
from toolkit_kernels.cpu.int12 import MAX_MAGNITUDE
from toolkit_kernels.cpu.intrinsics import as_float32_ptr
from toolkit_kernels.cpu.vectors import LANES, fma, horizontal_sum, load_partial, splat, store_int16

# Their product is below 2**31, even after rounding adds up to sqrt(QUANT_GROUP_SIZE) / 2 to each norm.
MAX_ACTIVATION_NORM, MAX_WEIGHT_NORM = 32_700, 65_400
EPSILON = 1e-30  # avoids division by zero


def quantize_weights(values: torch.Tensor, dtype_code: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize [out_features, in_features] values. Returns the integers and per-channel scales."""
    values = (values if dtype_code == INT8 else values.bfloat16()).float()  # int16 replaces bf16
    abs_max = values.abs().amax(dim=1, keepdim=True).clamp(min=EPSILON)
    if dtype_code == INT8:
        scales = abs_max / 127
    else:
        group_norms = [
            torch.linalg.vector_norm(group, dim=1) for group in values.split(QUANT_GROUP_SIZE, dim=1)
        ]
        max_norm = torch.stack(group_norms, dim=1).amax(dim=1, keepdim=True)
        # A power-of-two scale preserves the mantissa, so all but the smallest bf16 weights stay exact.
        scales = torch.maximum(max_norm / MAX_WEIGHT_NORM, abs_max / MAX_MAGNITUDE).log2().ceil().exp2()
    return (values / scales).round_(), scales


@inline
def quantize_row(source: int, width: int, target: int) -> None:
    """Quantize fp32 to int16. The groups' scales follow the row, after its padding to PANEL_WIDTH."""
    scales = as_float32_ptr(target + 2 * ((width + PANEL_WIDTH - 1) & -PANEL_WIDTH))
    for group_start in range(0, width, QUANT_GROUP_SIZE):
        group_end, sum_squares = min(width, group_start + QUANT_GROUP_SIZE), splat(0)
        for i in range(group_start, group_end, LANES):
            x = load_partial(source, i, group_end)
            sum_squares = fma(x, x, sum_squares)
        scale = np.float32(np.sqrt(horizontal_sum(sum_squares) + EPSILON) / MAX_ACTIVATION_NORM)
        scales[group_start // QUANT_GROUP_SIZE], inverse_scale = scale, 1 / scale
        for i in range(group_start, group_end, LANES):
            store_int16(target, i, load_partial(source, i, group_end) * inverse_scale)
