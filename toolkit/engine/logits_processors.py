"""Samples a batch in which some sequences have the caller's `logits_processors`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from toolkit.engine.outputs import NO_BITMASK, NO_TARGET
from toolkit.engine.sequence import NO_LOGPROBS, SequenceState
from toolkit.errors import RequestError
from toolkit_kernels.interface import KernelBackend
from toolkit_kernels.sampling import SamplerOutput, SamplingMetadata


def sample_with_processors(
    kernels: KernelBackend, logits: Tensor, metadata: SamplingMetadata, sequences: Sequence[SequenceState]
) -> tuple[SamplerOutput, dict[int, RequestError]]:
    """`sequences` has one for each row. Also returns the errors by row, which fail only their sequence."""
    processed_logits: dict[int, Tensor] = {}
    errors: dict[int, RequestError] = {}
    for row, sequence in enumerate(sequences):
        if sequence.has_logits_processors and metadata.target_token_ids[row] == NO_TARGET:
            try:
                processed_logits[row] = _apply_processors(sequence, logits[metadata.logits_indices[row]])
            except RequestError as error:
                errors[row] = error
    rows, logits_indices = list(processed_logits), metadata.logits_indices.copy()
    logits_indices[rows] = len(logits) + np.arange(len(rows))
    extended_logits = torch.cat([logits.float(), *[x[None] for x in processed_logits.values()]])
    output = kernels.sample(extended_logits, replace(metadata, logits_indices=logits_indices)).result()

    # Raw logprobs are the model's own, so they come from the logits as they were.
    needs_raw = (metadata.num_logprobs != NO_LOGPROBS) & (metadata.use_processed_logprobs == 0)
    if rows := [row for row in rows if needs_raw[row]]:
        scoring_metadata = replace(
            metadata,
            target_token_ids=output.token_ids.clip(0),
            temperature=np.zeros_like(metadata.temperature),
            bitmask_indices=np.full_like(metadata.bitmask_indices, NO_BITMASK),
        )
        raw = kernels.sample(logits, scoring_metadata).result()
        output.logprobs[rows], output.top_logprobs[rows] = raw.logprobs[rows], raw.top_logprobs[rows]
        output.top_token_ids[rows] = raw.top_token_ids[rows]
    return output, errors


def _apply_processors(sequence: SequenceState, row_logits: Tensor) -> Tensor:
    logits = row_logits.to(torch.float32, copy=True)
    for index, processor in enumerate(sequence.request.options.logits_processors):
        name = f"logits_processors[{index}]"
        try:
            with torch.no_grad():
                result = processor(sequence.token_ids[sequence.prompt_length :], logits)
        except BaseException as error:  # SystemExit too, which would end the engine's thread
            raise RequestError(f"{name} raised {type(error).__name__}: {error}") from error
        if not isinstance(result, Tensor) or result.shape != logits.shape:
            actual = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise RequestError(f"{name} must return a tensor of shape {list(logits.shape)}, not {actual}.")
        # A processor may return a buffer that its next call overwrites, or that the next one must not modify.
        logits = result.detach().to(logits, copy=True)
    if row_logits.max().isfinite() and not logits.max().isfinite():
        raise RequestError("logits_processors returned NaN, +inf, or -inf for every token.")
    return logits
