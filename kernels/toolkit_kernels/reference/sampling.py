"""Sort-based sampling and logprobs, one row at a time."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from toolkit_kernels.sampling import SamplerOutput, SamplingMetadata


def mix_bits(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finalizer: each input bit flips about half the output bits."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return (x ^ (x >> 16)).astype(np.uint32, copy=False)


def compute_gumbel_noise(key: NDArray[np.uint32], vocab_size: int) -> Tensor:
    """Gumbel noise that depends only on `key` and the token id, and not on the batch or the bitmask."""
    bits = mix_bits(mix_bits(np.arange(vocab_size, dtype=np.uint32) ^ key[0]) + key[1])
    # The largest noise comes from the smallest uniforms, where fp32 is most precise. All are below 1.
    uniforms = (torch.from_numpy((bits >> 1).astype(np.float32)) + 0.5) * (2.0**-31 * (1 - 2.0**-24))
    return -torch.log(-torch.log1p(-uniforms))


def process_logits(logits: Tensor, metadata: SamplingMetadata, i: int) -> Tensor:
    """Row i's logits after penalties, the bitmask, temperature, top-k, top-p and min-p."""
    x = logits.clone()
    penalty_range = slice(metadata.penalty_offsets[i], metadata.penalty_offsets[i + 1])
    token_ids = torch.tensor(metadata.penalty_token_ids[penalty_range])
    penalties = torch.tensor(metadata.repetition_penalties[penalty_range])
    penalized = torch.where(x[token_ids] > 0, x[token_ids] / penalties, x[token_ids] * penalties)
    x[token_ids] = penalized + torch.tensor(metadata.logit_biases[penalty_range])
    if metadata.bitmask_indices[i] >= 0:
        bitmask = metadata.grammar_bitmask[metadata.bitmask_indices[i]].view(np.uint8)
        x[np.unpackbits(bitmask, count=len(x), bitorder="little") == 0] = -torch.inf
    if metadata.temperature[i] == 0:
        return x
    x /= float(metadata.temperature[i])
    if 0 < metadata.top_k[i] < len(x):
        x[x < x.topk(int(metadata.top_k[i])).values[-1]] = -torch.inf
    if metadata.top_p[i] < 1:
        sorted_logits = x.sort(descending=True).values
        threshold_index = int(
            (sorted_logits.double().softmax(0).cumsum(0)[:-1] < float(metadata.top_p[i])).sum()
        )
        x[x < sorted_logits[threshold_index]] = -torch.inf
    x[(x - x.max()).exp() < float(metadata.min_p[i])] = -torch.inf
    return x


def sample(logits: Tensor, metadata: SamplingMetadata) -> SamplerOutput:
    num_rows, max_num_logprobs = len(metadata.logits_indices), int(metadata.num_logprobs.max(initial=0))
    output = SamplerOutput(
        token_ids=np.full(num_rows, -1, np.int32),
        logprobs=np.zeros(num_rows, np.float32),
        top_token_ids=np.full((num_rows, max_num_logprobs), -1, np.int32),
        top_logprobs=np.zeros((num_rows, max_num_logprobs), np.float32),
    )
    for i, row in enumerate(metadata.logits_indices):
        raw_logits = logits[row].float().cpu()
        x = process_logits(raw_logits, metadata, i)
        if raw_logits.isnan().any() or not x.max().isfinite():
            continue
        perturbed_logits = (
            x + compute_gumbel_noise(metadata.rng_keys[i], len(x)) if metadata.temperature[i] > 0 else x
        )
        token_id = output.token_ids[i] = (
            metadata.target_token_ids[i]
            if metadata.target_token_ids[i] >= 0
            else int(perturbed_logits.argmax())
        )
        if metadata.num_logprobs[i] >= 0:
            source_logits = x if metadata.use_processed_logprobs[i] else raw_logits
            logprobs = source_logits.log_softmax(0)
            top_token_ids = source_logits.argsort(descending=True, stable=True)[: metadata.num_logprobs[i]]
            top_token_ids = top_token_ids[logprobs[top_token_ids].isfinite()]
            output.logprobs[i] = logprobs[token_id]
            output.top_token_ids[i, : len(top_token_ids)] = top_token_ids.numpy()
            output.top_logprobs[i, : len(top_token_ids)] = logprobs[top_token_ids].numpy()
    return output
