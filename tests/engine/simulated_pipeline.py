"""A PipelinedForward on the CPU backend, so that overlapped steps run at speed and give bitwise results."""

from contextlib import contextmanager
from dataclasses import fields, replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from toolkit_kernels.cpu import NumbaKernels
from toolkit_kernels.pipelining import PipelinedForward, PipelinedSamplingMetadata
from toolkit_kernels.sampling import SamplingMetadata


def resolve_penalties(metadata, sampled_token_ids):
    """The plain metadata that a PipelinedSamplingMetadata stands for."""
    offsets, resolved_entries = [0], []
    columns = (metadata.penalty_token_ids, metadata.repetition_penalties, metadata.logit_biases)
    for row, placeholder_id in enumerate(metadata.placeholder_ids):
        indices = range(*metadata.penalty_offsets[row : row + 2])
        entries = {columns[0][i]: (columns[1][i], columns[2][i]) for i in indices}
        next_biases = {columns[0][i]: metadata.next_logit_biases[i] for i in indices}
        if placeholder_id:
            penalty, bias = entries.pop(placeholder_id)
            token_id = max(sampled_token_ids[-1 - placeholder_id], 0)
            entries[token_id] = penalty, next_biases.get(token_id, bias)
        resolved_entries += [(token_id, *values) for token_id, values in entries.items()]
        offsets.append(len(resolved_entries))
    token_ids, penalties, biases = np.array(resolved_entries).T
    return replace(
        SamplingMetadata(*[getattr(metadata, field.name) for field in fields(SamplingMetadata)]),
        penalty_offsets=np.array(offsets, np.int32),
        penalty_token_ids=token_ids.astype(np.int32),
        repetition_penalties=penalties.astype(np.float32),
        logit_biases=biases.astype(np.float32),
    )


class SimulatedPipeline(PipelinedForward):
    """`events` has ("forward", step, placeholder count) and ("wait", step)."""

    def __init__(self, kernels, forward):
        self._kernels, self._forward = kernels, forward
        self._sampled_token_ids, self._logits = np.zeros(0, np.int32), torch.zeros(0)
        self.events, self._step = [], 0

    def __call__(self, batch, metadata=None):
        input_ids, is_placeholder = batch.input_ids.copy(), batch.input_ids < 0
        input_ids[is_placeholder] = self._sampled_token_ids[-1 - input_ids[is_placeholder]].clip(0)
        self._step += 1
        self.events.append(("forward", self._step, int(is_placeholder.sum())))
        self._logits.fill_(torch.nan)  # as on a GPU, the previous step's logits are gone
        self._logits = self._forward(replace(batch, input_ids=input_ids)).clone()
        return self._logits

    def sample(self, logits, metadata):
        if isinstance(metadata, PipelinedSamplingMetadata):
            metadata = resolve_penalties(metadata, self._sampled_token_ids)
        output, step = self._kernels.sample(logits, metadata).result(), self._step
        self._sampled_token_ids = output.token_ids.copy()
        return SimpleNamespace(result=lambda: self.events.append(("wait", step)) or output)


@contextmanager
def simulate_pipeline():
    """CPU engines that are created within the block overlap their steps. Yields their pipelines."""
    capture_forward, pipelines = NumbaKernels.capture_forward, []

    def capture_pipelined_forward(kernels, forward, limits):
        pipelines.append(SimulatedPipeline(kernels, capture_forward(kernels, forward, limits)))
        return pipelines[-1]

    with patch.object(NumbaKernels, "capture_forward", capture_pipelined_forward):
        yield pipelines
