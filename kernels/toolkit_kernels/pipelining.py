"""The interface of a forward pass that can be launched before the previous step's tokens reach the host."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Self

from torch import Tensor

from toolkit_kernels.arrays import Floats, Ints
from toolkit_kernels.interface import ForwardBatch
from toolkit_kernels.sampling import PendingSamples, SamplingMetadata

MAX_NUM_LOGPROBS = 20  # the sampler's output has a fixed address, and therefore a fixed size


def get_placeholder_id(row: int) -> int:
    """The input id that stands for the token of this row of the previous `PipelinedForward.sample`."""
    return -1 - row


@dataclass(slots=True)
class PipelinedSamplingMetadata(SamplingMetadata):
    """Penalties that must count one more token, which is still on the device.

    Such a row's last entry has the placeholder as its token id, and the values for a token that has no entry.
    If the token has one, that entry takes the placeholder's repetition penalty and its own next bias instead.
    """

    placeholder_ids: Ints  # [N], or 0 for a row without such an entry
    next_logit_biases: Floats  # for each entry, its bias if its token occurs once more

    @classmethod
    def from_metadata(cls, metadata: SamplingMetadata, placeholder_ids: Ints, next_biases: Floats) -> Self:
        arrays = {field.name: getattr(metadata, field.name) for field in fields(SamplingMetadata)}
        return cls(**arrays, placeholder_ids=placeholder_ids, next_logit_biases=next_biases)


class PipelinedForward(ABC):
    @abstractmethod
    def __call__(self, batch: ForwardBatch, metadata: SamplingMetadata | None = None) -> Tensor:
        """Launch the forward pass. `batch.input_ids` may contain placeholders.

        If `metadata` is given, it is uploaded together with the batch, for the next call of `sample`.
        """

    @abstractmethod
    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> PendingSamples:
        """As `KernelBackend.sample`, but the tokens also stay on the device until the next call."""
