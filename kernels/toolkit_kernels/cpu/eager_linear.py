"""The packed matmul as a function of tensors, for models that PyTorch runs one operation at a time."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from toolkit_kernels.cpu.backend import NumbaKernels
from toolkit_kernels.cpu.formats import FP32
from toolkit_kernels.cpu.program import Program
from toolkit_kernels.cpu.trace import ForwardTrace, TracedActivations
from toolkit_kernels.interface import BatchLimits, Weight

MAX_ROWS = 256  # of one native call; it bounds the buffers


class EagerLinearFactory:
    """All its functions share their buffers, so only one thread may call them."""

    def __init__(self, kernels: NumbaKernels) -> None:
        self._kernels = kernels
        self._trace = ForwardTrace(kernels.pool, kernels.allocator, BatchLimits(MAX_ROWS, 1, 1, 1))
        self._views: dict[tuple[int, int], Callable[[torch.Size], Tensor]] = {}  # by address and width

    def create_linear(self, weight: Weight) -> Callable[[Tensor], Tensor]:
        """From [..., in] to [..., out], in the input's dtype."""
        kernels, trace = self._kernels, self._trace
        out_features, in_features = weight.values.shape
        program = trace.program = Program(kernels.pool, kernels.allocator)
        inputs = trace.allocate_activations(trace.num_tokens, in_features, FP32)
        outputs = kernels.linear(inputs, kernels.pack_weight(weight))
        # Views only: once `inputs` and `outputs` are dropped, the next layer reuses their buffers.
        view_input, view_output = self._share_views(inputs), self._share_views(outputs)
        row_count = trace.num_tokens.current

        def linear(x: Tensor) -> Tensor:
            batch_shape = x.shape[:-1]
            if (num_rows := batch_shape.numel()) > MAX_ROWS:
                chunks = x.reshape(num_rows, in_features).split(MAX_ROWS)
                return torch.cat([linear(chunk) for chunk in chunks]).view(*batch_shape, out_features)
            row_count[0] = num_rows
            view_input(batch_shape).copy_(x)
            program.run()
            return view_output(batch_shape).to(x.dtype, copy=True, memory_format=torch.contiguous_format)

        return linear

    def _share_views(self, activations: TracedActivations) -> Callable[[torch.Size], Tensor]:
        """From a batch shape to a view of the buffer's first rows. A step's layers create each view once."""
        rows = activations.view_rows(MAX_ROWS)

        @lru_cache(maxsize=4)
        def view_batch(shape: torch.Size) -> Tensor:
            with torch.inference_mode(False):  # a later call may write to the view outside that mode
                return rows[: shape.numel()].view(*shape, rows.shape[1])

        return self._views.setdefault((rows.data_ptr(), rows.shape[1]), view_batch)
