"""A pytest plugin that ends the process when a test hangs where pytest-timeout cannot fail it.

pytest-timeout raises once, from a signal handler, and cancels its timer after any failure. That misses a hang
in native code, in a `finally` block, or in the teardown of a failed test.
"""

import faulthandler
import os

import pytest

TIMEOUT_FACTOR = 1.5  # pytest-timeout fires first, so that the other tests still run
STDERR_KEY = pytest.StashKey[int]()
TIMEOUT_KEY = pytest.StashKey[float]()


def pytest_configure(config):
    config.stash[STDERR_KEY] = os.dup(2)  # pytest redirects descriptor 2 during a test


def pytest_unconfigure(config):
    os.close(config.stash[STDERR_KEY])


def start_watchdog(item):
    stderr = item.config.stash[STDERR_KEY]
    faulthandler.dump_traceback_later(item.stash[TIMEOUT_KEY], exit=True, file=stderr)


def pytest_timeout_set_timer(item, settings):
    item.stash[TIMEOUT_KEY] = TIMEOUT_FACTOR * settings.timeout
    start_watchdog(item)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    # pytest cancels faulthandler's timer when a test fails or enters the debugger.
    if TIMEOUT_KEY in item.stash:
        start_watchdog(item)


def pytest_runtest_logfinish():
    faulthandler.cancel_dump_traceback_later()
