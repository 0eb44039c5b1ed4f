import doctest

import pytest

import toolkit as tk


@pytest.mark.parametrize(
    "name",
    [
        "audit_tokenizer",
        "compile_grammar",
        "diff_tokenizers",
        "inspect_response",
        "trace_grammar",
        "trace_stream",
    ],
)
def test_docstring_example_runs(name):
    (example,) = doctest.DocTestFinder().find(getattr(tk, name))
    results = doctest.DocTestRunner().run(example)
    assert results.attempted > 0 and results.failed == 0
