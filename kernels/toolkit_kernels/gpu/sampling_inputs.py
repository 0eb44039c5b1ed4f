"""SamplingMetadata on the device: its arrays back to back, then a header of their offsets.

Kernels take only the header's address, so a CUDA graph can be replayed with arrays of any length.
"""

from dataclasses import fields

import numpy as np
import triton
import triton.language as tl

from toolkit_kernels.arrays import Ints
from toolkit_kernels.pipelining import PipelinedSamplingMetadata
from toolkit_kernels.sampling import SamplingMetadata

_FIELD_NAMES = [field.name for field in fields(PipelinedSamplingMetadata)]
_NUM_COMMON_FIELDS = len(fields(SamplingMetadata))


def _get_header_index(name: str) -> tl.constexpr:
    return tl.constexpr(_FIELD_NAMES.index(name))


LOGITS_INDICES = _get_header_index("logits_indices")
TARGET_TOKEN_IDS = _get_header_index("target_token_ids")
TEMPERATURE = _get_header_index("temperature")
TOP_K = _get_header_index("top_k")
TOP_P = _get_header_index("top_p")
MIN_P = _get_header_index("min_p")
RNG_KEYS = _get_header_index("rng_keys")
NUM_LOGPROBS = _get_header_index("num_logprobs")
USE_PROCESSED_LOGPROBS = _get_header_index("use_processed_logprobs")
BITMASK_INDICES = _get_header_index("bitmask_indices")
GRAMMAR_BITMASK = _get_header_index("grammar_bitmask")
PENALTY_OFFSETS = _get_header_index("penalty_offsets")
PENALTY_TOKEN_IDS = _get_header_index("penalty_token_ids")
REPETITION_PENALTIES = _get_header_index("repetition_penalties")
LOGIT_BIASES = _get_header_index("logit_biases")
PLACEHOLDER_IDS = _get_header_index("placeholder_ids")
NEXT_LOGIT_BIASES = _get_header_index("next_logit_biases")
# The header ends with two counts. An all-zero header is a batch without rows.
NUM_ROWS = tl.constexpr(len(_FIELD_NAMES))
NUM_PLACEHOLDER_IDS = tl.constexpr(len(_FIELD_NAMES) + 1)
HEADER_WORDS = 20  # a multiple of 16 bytes, so that what follows it stays aligned
assert NUM_PLACEHOLDER_IDS.value < HEADER_WORDS


def pack_metadata(metadata: SamplingMetadata | None) -> list[Ints]:
    """The arrays to concatenate. The last is the header."""
    header = np.zeros(HEADER_WORDS, np.int32)
    if metadata is None:
        return [header]
    has_placeholders = isinstance(metadata, PipelinedSamplingMetadata)
    names = _FIELD_NAMES if has_placeholders else _FIELD_NAMES[:_NUM_COMMON_FIELDS]
    arrays = [getattr(metadata, name).ravel().view(np.int32) for name in names]
    header[: len(arrays)] = -np.cumsum([len(array) for array in reversed(arrays)])[::-1]
    header[NUM_ROWS.value] = len(metadata.logits_indices)
    header[NUM_PLACEHOLDER_IDS.value] = len(metadata.logits_indices) * has_placeholders
    return [*arrays, header]


@triton.jit
def get_ints(header_ptr: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return header_ptr + tl.load(header_ptr + FIELD)


@triton.jit
def get_floats(header_ptr: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return get_ints(header_ptr, FIELD).to(tl.pointer_type(tl.float32))
