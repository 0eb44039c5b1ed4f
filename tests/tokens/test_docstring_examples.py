import doctest
from importlib import import_module

import pytest

from tests.support import ROOT

MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for package in ("tokens", "output", "faults")
    for path in sorted((ROOT / "toolkit" / package).glob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples_pass(name):
    results = doctest.testmod(import_module(name))
    assert results.attempted and not results.failed
