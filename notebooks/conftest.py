"""Makes nbval's result independent of the caches. All other text on stderr still fails the comparison."""

import re

import pytest
from nbformat import NotebookNode
from nbval.plugin import IPyNbCell

# What a run prints only while it downloads or compiles. A progress bar starts with a carriage return.
COLD_CACHE_NOTICES = re.compile(
    r"Compiling the CPU kernels; later runs load them from a cache\.\n"
    r"|Matplotlib is building the font cache; this may take a moment\.\n"
    r"|Warning: You are sending unauthenticated requests to the HF Hub\..*\n"
    r"|.*TqdmWarning: IProgress not found\..*\n.*\n"
    r"|\r[^\r\n]*|\x1b\[A"
)


def remove_notices(outputs: list[NotebookNode]) -> list[NotebookNode]:
    stderr = "".join(output.text for output in outputs if output.get("name") == "stderr")
    other_outputs = [output for output in outputs if output.get("name") != "stderr"]
    if remainder := COLD_CACHE_NOTICES.sub("", stderr).strip():
        other_outputs.append(NotebookNode(output_type="stream", name="stderr", text=remainder))
    return other_outputs


def pytest_itemcollected(item: pytest.Item) -> None:
    # nbval's sanitizer cannot do this: it would leave an empty stderr output, which counts as a difference.
    if isinstance(item, IPyNbCell):
        compare = item.compare_outputs
        item.compare_outputs = lambda actual, expected: compare(
            remove_notices(actual), remove_notices(expected)
        )
