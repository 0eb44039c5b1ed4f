"""The Python examples in the manual of the released version still run unchanged."""

import re
import subprocess

import pytest

from tests.support import ROOT

RELEASE_COMMIT = "af79f5c"


def run_git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8", check=False)


@pytest.mark.slow
def test_examples_of_the_released_manual_run(tmp_path, monkeypatch):
    listing = run_git("ls-tree", "-r", "--name-only", RELEASE_COMMIT, "README.md", "docs")
    if listing.returncode:
        pytest.skip("This clone does not have the release commit.")
    example_count = 0
    for index, page in enumerate(name for name in listing.stdout.split() if name.endswith(".md")):
        (tmp_path / str(index)).mkdir()
        monkeypatch.chdir(tmp_path / str(index))
        namespace, text = {"__name__": "example"}, run_git("show", f"{RELEASE_COMMIT}:{page}").stdout
        for example in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            exec(compile(example, page, "exec"), namespace)
            example_count += 1
    assert example_count > 10
