"""Raising KeyboardInterrupt at each point where a signal handler could."""

import gc
import sys
import threading
from itertools import count
from queue import SimpleQueue


def interrupt_at_each_point(action):
    """Run `action(index)` with an interrupt at point `index`, and yield after each, until a run completes.

    Python handles signals when a function starts and when a built-in returns.
    """
    for index in count():
        events = count()

        def raise_interrupt(frame, event, callee, index=index, events=events):
            if event in ("call", "c_return") and next(events) == index:
                raise KeyboardInterrupt

        gc.disable()  # a finalizer would swallow the interrupt
        try:
            sys.setprofile(raise_interrupt)
            action(index)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
            gc.enable()
        if next(events) <= index:
            assert index > 0
            return
        yield index


def call_in_thread(function):
    """The result of `function` in another thread, for which a leaked reentrant lock blocks too."""
    results = SimpleQueue()
    threading.Thread(target=lambda: results.put(function()), daemon=True).start()
    return results.get(timeout=30)
