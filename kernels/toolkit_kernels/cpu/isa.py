"""The GEMM microkernel's configuration for each instruction set (ISA)."""

from dataclasses import dataclass, replace

from toolkit_kernels.cpu.formats import (
    BF16,
    FP32,
    INT12,
    INT16,
    INTEGER_DTYPES,
    MXFP4_DTYPES,
    MXFP4_INTEGER,
    PANEL_WIDTH,
)


@dataclass(frozen=True)
class MicrokernelConfig:
    num_lanes: int  # fp32 elements in a vector register
    num_registers: int
    max_rows: int  # in one register tile (MR)
    use_bf16_dot: bool = False  # uses VDPBF16PS, so activations are bf16 too
    use_int16_weights: bool = False  # quantizes bf16 weights to int16

    @property
    def strip_width(self) -> int:
        """Contiguous columns of a panel. Each strip is a memory stream; more than four are no faster."""
        return max(self.num_lanes, PANEL_WIDTH // 4)


MICROKERNEL_CONFIGS = {
    "avx512bf16": MicrokernelConfig(num_lanes=16, num_registers=32, max_rows=8, use_bf16_dot=True),
    # emulates VDPBF16PS
    "emulated": MicrokernelConfig(num_lanes=16, num_registers=32, max_rows=8, use_bf16_dot=True),
    "avx512int16": MicrokernelConfig(num_lanes=16, num_registers=32, max_rows=6, use_int16_weights=True),
    # With a higher max_rows, LLVM hoists loads until the accumulators spill.
    "avx512": MicrokernelConfig(num_lanes=16, num_registers=32, max_rows=6),
    "avx2int16": MicrokernelConfig(num_lanes=8, num_registers=16, max_rows=6, use_int16_weights=True),
    "avx2": MicrokernelConfig(num_lanes=8, num_registers=16, max_rows=6),
    "neon": MicrokernelConfig(num_lanes=4, num_registers=32, max_rows=6),
}


def get_microkernel_config(isa: str, dtype_code: int) -> MicrokernelConfig:
    """VDPBF16PS takes only bf16, so its ISAs use plain AVX-512 for other dtypes."""
    if dtype_code in MXFP4_DTYPES:
        return replace(get_microkernel_config(isa, FP32), max_rows=4)  # decoding needs extra registers
    if isa == "neon" and dtype_code in INTEGER_DTYPES:
        return replace(MICROKERNEL_CONFIGS[isa], max_rows=4)  # deinterleaving needs extra registers
    use_fallback = MICROKERNEL_CONFIGS[isa].use_bf16_dot and dtype_code != BF16
    return MICROKERNEL_CONFIGS["avx512" if use_fallback else isa]


def get_activation_dtype_code(isa: str, dtype_code: int) -> int:
    """The dtype code of the activations that multiply a panel of `dtype_code`."""
    if dtype_code in (*INTEGER_DTYPES, INT12, MXFP4_INTEGER):
        return INT16
    return BF16 if get_microkernel_config(isa, dtype_code).use_bf16_dot else FP32
