"""The operands of a mixture of experts. E counts all its experts, including the shared ones."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

MXFP4_BLOCK = 32  # consecutive values of a row that share a scale
MXFP4_EXPONENT_BIAS = 127


@dataclass
class ExpertMatrices:
    """One linear layer of every expert.

    | format | values                     | scales                                                    |
    | float  | [E, out, in]               | None                                                      |
    | fp8    | [E, out, in] float8_e4m3fn | fp32 [E, out, ceil(in / 128)] or [E, out, 1]              |
    | mxfp4  | [E, out, in / 2] uint8     | uint8 [E, out, in / 32]; the factor is 2 ** (scale - 127) |

    An MXFP4 byte holds an even column in its low 4 bits and the next column in its high 4 bits. Each is E2M1:
    bit 3 is the sign, and the others select 0, 0.5, 1, 1.5, 2, 3, 4 or 6.
    """

    values: Tensor
    bias: Tensor | None = None  # [E, out]
    scales: Tensor | None = None

    @property
    def format(self) -> Literal["float", "fp8", "mxfp4"]:
        return "float" if self.scales is None else "mxfp4" if self.values.dtype == torch.uint8 else "fp8"

    @property
    def in_features(self) -> int:
        return self.values.shape[2] * (2 if self.format == "mxfp4" else 1)


@dataclass
class ExpertWeights:
    """Expert e computes down[e](activation(gate_up[e](x))). Both layers have the same format."""

    gate_up: ExpertMatrices  # each expert's gate rows, and then its up rows
    down: ExpertMatrices


@dataclass
class Routing:
    """Maps a token's E router logits to the weights of `top_k + num_shared_experts` experts.

    The last `num_shared_experts` experts are always selected, each with the sigmoid of its logit. Of the
    others, the `top_k` highest logits are selected, and a tie goes to the lower index. Their weights are the
    fp32 softmax over the selected logits if `renormalize` is set, and else over all the unshared logits.
    """

    top_k: int
    renormalize: bool = True
    num_shared_experts: int = 0
    expert_scales: Tensor | None = None  # fp32 [E], on the device; multiplies the weights
