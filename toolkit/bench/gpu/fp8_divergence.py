"""The KL divergence that FP8 activations add to FP8 weights, on a trained 16-bit model. It needs no GPU.

`python -m toolkit.bench.gpu.fp8_divergence HuggingFaceTB/SmolLM2-135M-Instruct` quantizes the layers' weights
in blocks of 128 x 128, and runs the PyTorch reference of each FP8 mode in fp32.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.bench import workloads
from toolkit.bench.kernel_cases import make_batch
from toolkit.models import Checkpoint, load_model, open_checkpoint
from toolkit.tokens import load_tokenizer
from toolkit_kernels.gpu.e4m3 import FP8_DTYPE, FP8_MAX
from toolkit_kernels.gpu.fp8 import quantize_reference
from toolkit_kernels.interface import Weight
from toolkit_kernels.reference import TorchKernels
from toolkit_kernels.reference.operations import FP8_BLOCK

NUM_TOKENS = 1024


def compute_divergence(logits: Tensor, other_logits: Tensor) -> tuple[float, float]:
    """The mean over rows of KL(logits || other_logits) in nats, and the fraction with the same top token."""
    logprobs, other_logprobs = logits.log_softmax(1), other_logits.log_softmax(1)
    divergence = F.kl_div(other_logprobs, logprobs, reduction="batchmean", log_target=True)
    return float(divergence), float((logits.argmax(1) == other_logits.argmax(1)).float().mean())


def round_blocks_to_fp8(values: Tensor) -> Tensor:
    rounded = values.to(torch.float32, copy=True)
    for rows in rounded.split(FP8_BLOCK):
        for block in rows.split(FP8_BLOCK, dim=1):
            scale = block.abs().max().clamp(min=1e-10) / FP8_MAX.value
            block.copy_((block / scale).to(FP8_DTYPE).float() * scale)
    return rounded


class EmulatedFp8Kernels(TorchKernels):
    """The embedding and the LM head stay unquantized, as in FP8 checkpoints."""

    def __init__(self, vocab_size: int, fp8_weights: bool, fp8_activations: bool) -> None:
        super().__init__(torch.float32)
        self._vocab_size, self._fp8_weights, self._fp8_activations = vocab_size, fp8_weights, fp8_activations

    def pack_weight(self, weight: Weight) -> Weight:
        if self._fp8_weights and len(weight.values) != self._vocab_size:
            weight = replace(weight, values=round_blocks_to_fp8(weight.values))
        return super().pack_weight(weight)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        return super().linear(quantize_reference(x, None) if self._fp8_activations else x, weight)


def compute_logits(
    checkpoint: Checkpoint, token_ids: Sequence[int], fp8_weights: bool, fp8_activations: bool
) -> Tensor:
    kernels = EmulatedFp8Kernels(checkpoint.config.vocab_size, fp8_weights, fp8_activations)
    model, batch = (
        load_model(checkpoint, kernels, len(token_ids), progress=False),
        make_batch([(0, len(token_ids))]),
    )
    batch.input_ids, batch.logits_indices = np.array(token_ids, np.int32), batch.positions
    caches = model.allocate_kv_caches([int(batch.block_tables.max()) + 1])
    with torch.inference_mode():
        return model.forward(kernels.prepare_batch(batch), caches)(len(token_ids))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m toolkit.bench.gpu.fp8_divergence", description=__doc__)
    parser.add_argument("model", help="a dense model with full attention, whose weights are not quantized")
    model = parser.parse_args(argv).model
    text = "\n\n".join(workloads.EXTRACT["paragraphs"])
    checkpoint, token_ids = open_checkpoint(model), load_tokenizer(model).encode(text)[:NUM_TOKENS]
    original, weight_only, both = (
        compute_logits(checkpoint, token_ids, *mode) for mode in ((False, False), (True, False), (True, True))
    )
    for name, pair in {
        "unquantized to FP8 weights": (original, weight_only),
        "unquantized to FP8 weights and activations": (original, both),
        "FP8 weights to FP8 weights and activations": (weight_only, both),
    }.items():
        divergence, agreement = compute_divergence(*pair)
        print(f"{name}: KL {divergence:.4f} nats, same top token {agreement:.1%}")


if __name__ == "__main__":
    main()
