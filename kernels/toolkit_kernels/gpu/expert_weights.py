"""The layout of a mixture of experts on the device. Quantized values keep their size."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit_kernels.experts import MXFP4_BLOCK, ExpertMatrices, ExpertWeights
from toolkit_kernels.gpu.e4m3 import FP8_DTYPE
from toolkit_kernels.reference.operations import FP8_BLOCK

MXFP4_TILE = 4 * MXFP4_BLOCK  # columns, whose four scales fill an int32: the smallest asynchronous copy


@dataclass
class PackedExpertMatrices:
    """E matrices of N rows and K columns. For MXFP4, K is padded with zeros to G tiles.

    | format | values              | scales                                               |
    | float  | [E, N, K]           | None                                                 |
    | fp8    | int8 [E, N, K]      | fp32 [E, ceil(K / 128) or 1, ceil(N / scale_block_n)] |
    | mxfp4  | int8 [E, G, N, 64]  | int32 [E, G, N]                                      |

    Byte j of an MXFP4 tile has column j in its low 4 bits and column j + 64 in its high 4 bits. So each half
    is an operand of a dot, with no interleaving.
    """

    format: Literal["float", "fp8", "mxfp4"]
    out_features: int
    in_features: int
    values: Tensor
    bias: Tensor | None
    scales: Tensor | None = None
    scale_block_n: int = 1

    @classmethod
    def pack(cls, matrices: ExpertMatrices, dtype: torch.dtype, device: torch.device) -> Self:
        values, scales, scale_block_n = matrices.values, matrices.scales, 1
        if scales is None:
            values = values.to(device, dtype)
        elif matrices.format == "fp8":
            # Per-row block scales would add 3% to the bytes read, so a block of equal rows stores one.
            if scales[:, ::FP8_BLOCK].repeat_interleave(FP8_BLOCK, 1)[:, : scales.shape[1]].equal(scales):
                scale_block_n = FP8_BLOCK
            values = values.view(torch.int8).to(device)
            scales = scales[:, ::scale_block_n].transpose(1, 2).contiguous().to(device)
        else:
            values, scales = _tile_mxfp4(values.to(device), scales.to(device))
        bias = None if matrices.bias is None else matrices.bias.to(device, dtype).contiguous()
        shape = matrices.values.shape[1], matrices.in_features
        return cls(matrices.format, *shape, values.contiguous(), bias, scales, scale_block_n)

    @staticmethod
    def get_num_bytes(matrices: ExpertMatrices, dtype: torch.dtype) -> int:
        """For FP8 an upper bound, since rows may share scales."""
        num_rows = matrices.values.shape[0] * matrices.values.shape[1]
        bias_bytes = 0 if matrices.bias is None else num_rows * dtype.itemsize
        if matrices.scales is None:
            return matrices.values.numel() * dtype.itemsize + bias_bytes
        if matrices.format == "fp8":
            return matrices.values.numel() + matrices.scales.nbytes + bias_bytes
        return num_rows * -(-matrices.in_features // MXFP4_TILE) * (MXFP4_TILE // 2 + 4) + bias_bytes

    def unpack(self) -> ExpertMatrices:
        if self.scales is None:
            return ExpertMatrices(self.values, self.bias)
        if self.format == "fp8":
            scales = self.scales.transpose(1, 2).repeat_interleave(self.scale_block_n, 1)
            return ExpertMatrices(self.values.view(FP8_DTYPE), self.bias, scales[:, : self.out_features])
        tiles = self.values.view(torch.uint8).transpose(1, 2)
        codes = torch.cat([tiles & 15, tiles >> 4], 3).flatten(2)[..., : self.in_features]
        scales = self.scales.transpose(1, 2).flatten().view(torch.uint8).view(*codes.shape[:2], -1)
        return ExpertMatrices(
            codes[..., ::2] | codes[..., 1::2] << 4, self.bias, scales[..., : self.in_features // MXFP4_BLOCK]
        )


def _tile_mxfp4(values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    (num_experts, num_rows, num_blocks), tile_bytes = scales.shape, MXFP4_TILE // 2
    num_padding_blocks = -num_blocks % (MXFP4_TILE // MXFP4_BLOCK)
    scale_words = F.pad(scales, (0, num_padding_blocks)).contiguous().view(torch.int32)
    tiles = values.new_empty(num_experts, scale_words.shape[2], num_rows, tile_bytes)
    for expert_values, expert_tiles in zip(values, tiles, strict=True):  # to keep the temporaries small
        padded = F.pad(expert_values, (0, num_padding_blocks * MXFP4_BLOCK // 2))
        codes = torch.stack([padded & 15, padded >> 4], 2).view(num_rows, -1, 2, tile_bytes)
        expert_tiles.copy_((codes[:, :, 0] | codes[:, :, 1] << 4).transpose(0, 1))
    return tiles.view(torch.int8), scale_words.transpose(1, 2).contiguous()


@dataclass
class PackedExperts:
    gate_up: PackedExpertMatrices
    down: PackedExpertMatrices
    token_counts: Tensor  # [E], the tokens routed to each expert; zero between calls

    def unpack(self) -> ExpertWeights:
        """The reference's layout, on the device."""
        return ExpertWeights(self.gate_up.unpack(), self.down.unpack())
