"""The first kernel of a step: it replaces placeholders with the tokens that the previous step sampled."""

import triton
import triton.language as tl
from torch import Tensor

from toolkit_kernels.gpu.sampling_inputs import (
    LOGIT_BIASES,
    NEXT_LOGIT_BIASES,
    NUM_PLACEHOLDER_IDS,
    PENALTY_OFFSETS,
    PENALTY_TOKEN_IDS,
    PLACEHOLDER_IDS,
    REPETITION_PENALTIES,
    get_floats,
    get_ints,
)
from toolkit_kernels.gpu.sampling_reduce import BLOCK_PENALTIES, INVALID_ID


@triton.jit
def _load_sampled_token(samples_ptr: tl.tensor, placeholder_id: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Ids are stored plus one. A row without a token fails on the host, and computes token 0 meanwhile."""
    return tl.maximum(tl.load(samples_ptr + (-1 - placeholder_id) * STRIDE) - 1, 0)


@triton.jit
def resolve_placeholders_kernel(
    input_ids_ptr: tl.tensor, samples_ptr: tl.tensor, header_ptr: tl.tensor, STRIDE: tl.constexpr
) -> None:
    """Program i handles input token i and sampling row i."""
    index = tl.program_id(0)
    input_id = tl.load(input_ids_ptr + index)
    tl.debug_barrier()  # every warp reads the placeholder before one of them replaces it
    if input_id < 0:
        tl.store(input_ids_ptr + index, _load_sampled_token(samples_ptr, input_id, STRIDE))
    if index >= tl.load(header_ptr + NUM_PLACEHOLDER_IDS):
        return
    placeholder_id = tl.load(get_ints(header_ptr, PLACEHOLDER_IDS) + index)
    if placeholder_id < 0:
        token_id = _load_sampled_token(samples_ptr, placeholder_id, STRIDE)
        offsets_ptr, ids_ptr = get_ints(header_ptr, PENALTY_OFFSETS), get_ints(header_ptr, PENALTY_TOKEN_IDS)
        placeholder_entry = tl.load(offsets_ptr + index + 1) - 1
        token_entry = tl.full([], -1, tl.int32)
        for start in range(tl.load(offsets_ptr + index), placeholder_entry, BLOCK_PENALTIES):
            entries = start + tl.arange(0, BLOCK_PENALTIES)
            token_ids = tl.load(ids_ptr + entries, mask=entries < placeholder_entry, other=INVALID_ID)
            token_entry = tl.maximum(token_entry, tl.max(tl.where(token_ids == token_id, entries, -1)))
        tl.store(ids_ptr + placeholder_entry, tl.where(token_entry < 0, token_id, INVALID_ID))
        if token_entry >= 0:
            penalties_ptr = get_floats(header_ptr, REPETITION_PENALTIES)
            tl.store(penalties_ptr + token_entry, tl.load(penalties_ptr + placeholder_entry))
            next_bias = tl.load(get_floats(header_ptr, NEXT_LOGIT_BIASES) + token_entry)
            tl.store(get_floats(header_ptr, LOGIT_BIASES) + token_entry, next_bias)


def resolve_placeholders(input_ids: Tensor, samples: Tensor, header: Tensor) -> None:
    """In place. `samples` is the sampler's output, and `header` that of this step's sampling metadata."""
    resolve_placeholders_kernel[(len(input_ids),)](
        input_ids, samples, header, samples.stride(0), enable_fp_fusion=True
    )
