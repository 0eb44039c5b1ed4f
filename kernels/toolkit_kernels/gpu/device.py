"""The device runtime. Only `CudaDevice` calls CUDA, so the other modules also run in the interpreter."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from subprocess import CalledProcessError

import numpy as np
import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret  # Triton also decides this when a kernel is defined


class CudaDevice:
    """The current CUDA device."""

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError(
                "The Triton kernels need an NVIDIA GPU, or TRITON_INTERPRET=1 to run on the CPU."
            )
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.torch_device)
        self.name: str = properties.name
        self.capability: int = 10 * properties.major + properties.minor
        self.num_sms: int = properties.multi_processor_count
        if self.capability < 80:
            raise RuntimeError(
                "The Triton kernels need compute capability 8.0 (Ampere) or higher, "
                f"but {self.name} has {properties.major}.{properties.minor}."
            )
        try:  # now, and not at the first launch, which comes after all the weights are loaded
            triton.runtime.driver.active.get_current_target()
        except Exception as error:
            cause = "the compiler failed" if isinstance(error, CalledProcessError) else error
            raise RuntimeError(
                f"Triton needs a C compiler, Python's headers and libcuda to build its launcher: {cause}"
            ) from error

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Both settings are thread-local, and steps need not run on the thread that loaded the model."""
        with torch.cuda.device(self.torch_device), torch.inference_mode():
            yield

    def allocate_pinned_buffer(self, num_words: int) -> torch.Tensor:
        """Host memory for one upload. PyTorch reuses a pinned block only once copies from it are done."""
        return torch.empty(num_words, dtype=torch.int32, pin_memory=True)

    def start_download(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Queue a copy to the host. Returns a function that waits for it, and for no later work."""
        # The copy is asynchronous only if its target is pinned, and is complete only after the event.
        host_tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        host_tensor.copy_(tensor, non_blocking=True)
        event = torch.cuda.Event()
        event.record()

        def wait_for_download() -> torch.Tensor:
            event.synchronize()
            return host_tensor

        return wait_for_download

    def warm_up(self, function: Callable[[], object]) -> None:
        """Call `function` now, so that no request waits for JIT compilation."""
        function()

    def capture_graphs[T](self, functions: Sequence[Callable[[], T]]) -> list[Callable[[], T]]:
        """Pass the largest first. Graphs share a memory pool, so a result is valid until the next replay."""
        gc.collect()  # freeing an older engine's graphs in the middle of a capture would abort it
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        replays: list[Callable[[], T]] = []
        # cuBLAS keeps a workspace for each stream, and streams are reused. The graphs' workspace must come
        # from their own pool: memory of another could be freed and reallocated while they still write to it.
        torch._C._cuda_clearCublasWorkspaces()
        try:
            for function in functions:
                # Warm up Triton and cuBLAS before the capture, and not on its stream.
                function()
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                    result = function()
                replays.append(partial(_replay_graph, graph, result))
        finally:
            torch._C._cuda_clearCublasWorkspaces()
        return replays


def _replay_graph[T](graph: torch.cuda.CUDAGraph, result: T) -> T:
    graph.replay()
    return result


class InterpreterDevice:
    """Triton's interpreter, which emulates a Hopper GPU with few SMs."""

    _lock = threading.RLock()  # it patches `triton.language` while a kernel runs

    def __init__(self, capability: int = 90, num_sms: int = 4) -> None:
        self.torch_device = torch.device("cpu")
        self.name = "Triton's interpreter (no GPU)"
        self.capability = capability
        self.num_sms = num_sms

    @contextmanager
    def activate(self) -> Iterator[None]:
        """NumPy would warn about the values in padding and masked lanes, which nothing reads."""
        with self._lock, np.errstate(all="ignore"), torch.inference_mode():
            yield

    def allocate_pinned_buffer(self, num_words: int) -> torch.Tensor:
        return torch.empty(num_words, dtype=torch.int32)

    def start_download(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        return tensor.clone().cpu  # the next step overwrites `tensor`

    def warm_up(self, function: Callable[[], object]) -> None:
        """There is nothing to compile."""

    def capture_graphs[T](self, functions: Sequence[Callable[[], T]]) -> list[Callable[[], T]]:
        return list(functions)


Device = CudaDevice | InterpreterDevice


def create_device() -> Device:
    return InterpreterDevice() if INTERPRETED else CudaDevice()
