"""The interface of a forward pass that runs its LM head only as far as the sampler needs."""

from abc import ABC, abstractmethod

from torch import Tensor

from toolkit_kernels.interface import ForwardBatch
from toolkit_kernels.sampling import PendingSamples, SamplingMetadata


class LazyLogits(ABC):
    """Valid until the next forward pass."""

    @abstractmethod
    def compute_all(self) -> Tensor:
        """The logits [L, vocabulary]. Later calls return the same memory."""

    @abstractmethod
    def sample(self, metadata: SamplingMetadata) -> PendingSamples:
        """The result of `KernelBackend.sample(compute_all(), metadata)`, if no logit is NaN."""


class LazyForward(ABC):
    def __call__(self, batch: ForwardBatch) -> Tensor:
        return self.run_layers(batch).compute_all()

    @abstractmethod
    def run_layers(self, batch: ForwardBatch) -> LazyLogits: ...
