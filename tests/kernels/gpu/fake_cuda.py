"""A fake CUDA runtime on Triton's interpreter, so that the real `CudaDevice` runs without a GPU.

As on a GPU, a capture runs no kernel, and a replay runs none of the model's Python code: it repeats the
launches with their captured grids, scalars and addresses. A host value captured in a graph becomes stale.
"""

from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from toolkit_kernels.gpu.device import CudaDevice

ORIGINAL_LAUNCH, ORIGINAL_EMPTY, ORIGINAL_COPY, ORIGINAL_CPU = (
    InterpretedFunction.run,
    torch.empty,
    torch.Tensor.copy_,
    torch.Tensor.cpu,
)


def install_fake_gpu(monkeypatch, name="Fake GPU", major=9, minor=0, is_available=True, driver_error=None):
    """Make PyTorch and Triton report a GPU with these properties."""
    properties = SimpleNamespace(name=name, major=major, minor=minor, multi_processor_count=4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    driver = SimpleNamespace(get_current_target=Mock(side_effect=driver_error))
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))


def fill_with_invalid_values(tensor):
    tensor.fill_(torch.nan if tensor.is_floating_point() else -(2**30))


def shares_storage(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


class OperationRecorder(TorchDispatchMode):
    """Records the device operations within the block, as (name, a function that repeats it)."""

    def __init__(self):
        super().__init__()
        self.operations, self.results = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        rerun, name = partial(op, *args, **kwargs or {}), op.overloadpacket.__name__
        assert name not in ("nonzero", "lift_fresh"), f"{name} waits for the device during a capture"
        if op._schema.is_mutable:
            self.operations.append((name, rerun))
            return args[0]
        out = rerun()
        outputs = out if isinstance(out, list | tuple) else [out]
        assert all(map(torch.is_tensor, outputs)), f"{name} waits for the device during a capture"
        if "empty" in name:
            self.operations.append((None, partial(fill_with_invalid_values, out)))
        elif not (op.is_view and shares_storage(outputs[0], args[0])):
            self.operations.append((name, lambda: out.copy_(rerun())))
            self.results.append(out)
        return out


class FakeCudaRuntime:
    """`events` lists the host's calls to the device outside graphs. `uploads` keeps their sources."""

    def __init__(self, monkeypatch):
        self.events, self.uploads, self.graphs = [], [], []
        self._recorder, self._queued_downloads = None, []
        stream = create_autospec(torch.cuda.Stream, instance=True)
        with monkeypatch.context() as patch:
            install_fake_gpu(patch)
            self.device = CudaDevice()
        self.device.torch_device = torch.device("cpu")
        fakes = {
            "device": lambda device: nullcontext(),
            "Stream": lambda: stream,
            "graph_pool_handle": lambda: (0, 1),
            "CUDAGraph": SimpleNamespace,
            "graph": self._capture,
            "Event": self._create_event,
        }
        for name, fake in fakes.items():  # with the real signatures
            monkeypatch.setattr(
                torch.cuda, name, create_autospec(getattr(torch.cuda, name), side_effect=fake)
            )
        monkeypatch.setattr(InterpretedFunction, "run", lambda *args, **kwargs: self._launch(*args, **kwargs))
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, raising=False)
        monkeypatch.setattr(torch, "empty", self._empty)
        monkeypatch.setattr(torch.Tensor, "copy_", lambda *args, **kwargs: self._copy(*args, **kwargs))
        monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: self._download(tensor))

    @contextmanager
    def _capture(self, graph, **options):
        with OperationRecorder() as self._recorder:
            yield
        for result in self._recorder.results:  # only now, since later operations index with some of them
            fill_with_invalid_values(result)
        operations, self._recorder = self._recorder.operations, None
        self.graphs.append([name for name, _ in operations if name])

        def replay():
            self.events.append("replay")
            for _, rerun in operations:
                rerun()

        graph.replay = replay

    def _launch(self, kernel, *args, **kwargs):
        rerun = partial(ORIGINAL_LAUNCH, kernel, *args, **kwargs)
        if self._recorder:
            self._recorder.operations.append((kernel.fn.__name__, rerun))
        else:
            self.events.append(kernel.fn.__name__)
            rerun()

    def _empty(self, *args, pin_memory=False, **kwargs):
        tensor = ORIGINAL_EMPTY(*args, **kwargs)
        tensor.is_fake_pinned = pin_memory
        return tensor

    def _copy(self, target, source, non_blocking=False):
        if getattr(source, "is_fake_pinned", False):
            self.events.append("upload" if non_blocking else "wait")
            self.uploads.append((source, source.clone()))
        elif getattr(target, "is_fake_pinned", False):
            self.events.append("download" if non_blocking else "wait")
            if non_blocking:  # the data arrives only when a later event is waited for
                fill_with_invalid_values(target)
                self._queued_downloads.append(partial(ORIGINAL_COPY, target, source.clone()))
                return target
        return ORIGINAL_COPY(target, source)

    def _create_event(self):
        preceding_downloads = []

        def record():
            self.events.append("record")
            preceding_downloads[:] = self._queued_downloads

        def synchronize():
            self.events.append("wait")
            with torch.inference_mode():
                for download in preceding_downloads:
                    download()

        return SimpleNamespace(record=record, synchronize=synchronize)

    def _download(self, tensor):
        self.events.append("wait")
        return ORIGINAL_CPU(tensor)
