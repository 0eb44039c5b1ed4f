"""Runs independent PyTorch work on several threads.

Packing a matrix takes many short operations and page faults, which intra-op parallelism does not speed up.
On all cores it is many times slower if another process is busy, since each operation waits for every thread.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from threading import Thread

import torch

from toolkit_kernels.openmp import limit_openmp_threads


def divide_openmp_threads(num_threads: int) -> AbstractContextManager[None]:
    """Limit this thread's PyTorch operations to its fraction of the cores, as one of `num_threads`."""
    if num_threads == 1:
        return nullcontext()
    return limit_openmp_threads(max(1, torch.get_num_threads() // num_threads))


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T], num_threads: int) -> list[R]:
    """The results in order. The calling thread is one of the `num_threads`.

    After an exception no further item starts. ThreadPoolExecutor is not used, since Ctrl-C can leave a
    Future's lock held.
    """
    indices = iter(range(len(items)))  # shared: `next` is atomic under the GIL
    results: dict[int, R] = {}
    errors: list[BaseException] = []

    def process_items() -> None:
        try:
            with divide_openmp_threads(num_threads):
                for index in indices:
                    if errors:
                        return
                    results[index] = function(items[index])
        except BaseException as error:  # including Ctrl-C, on the calling thread
            errors.append(error)

    threads = [Thread(target=process_items, name="tokenglass-loader") for _ in range(num_threads - 1)]
    for thread in threads:
        thread.start()
    process_items()
    for thread in threads:
        thread.join()
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # or the traceback would form a reference cycle, which holds the results
    return [results[index] for index in range(len(items))]
