"""Keeps the garbage collector from traversing the objects that a command's start-up creates."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

GC_THRESHOLD = 1_000_000  # net allocations between collections


@contextmanager
def freeze_new_objects() -> Iterator[None]:
    """Defer collections inside the block, then exclude every object that exists from later ones.

    Collections over the libraries' objects would take a tenth of start-up, and run again when the process
    exits. Frozen reference cycles are never freed, so only a command may call this, and no library code.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*thresholds)
