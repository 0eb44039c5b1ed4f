import gc
import os

import pytest
import torch

import toolkit as tk
from tests.support import SMOLLM2

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are imported

SLOW_TEST_TIMEOUT_SECONDS = 7200


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.timeout(SLOW_TEST_TIMEOUT_SECONDS))


@pytest.fixture(autouse=True)
def unfreeze_objects():
    """A command freezes its process's objects, which here would leak other tests' reference cycles."""
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def engine():
    """The real model with default settings, shared by the tests that do not modify it."""
    with tk.Engine(SMOLLM2, kv_cache_tokens=16384) as engine:
        yield engine
