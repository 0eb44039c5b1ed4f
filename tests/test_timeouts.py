"""No test can hang the run."""

import subprocess
import sys

import pytest

from tests.support import ROOT

PRELUDE = """
import threading
import pytest

def block_forever():
    threading.Event().wait()
"""
HANG_IN_BODY = """
def test_hang():
    block_forever()

def test_next():
    pass
"""
HANG_IN_FINALLY = """
def test_hang():
    try:
        block_forever()
    finally:
        block_forever()
"""
HANG_IN_TEARDOWN = """
@pytest.fixture
def resource():
    yield
    block_forever()

def test_failure(resource):
    assert False
"""


def run_pytest(directory, source):
    path = directory / "test_example.py"
    path.write_text(PRELUDE + source)
    command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", "--timeout=4", path]
    options = ["--disable-plugin-autoload", "-p", "timeout", "-p", "no:cacheprovider"]
    return subprocess.run([*command, *options], capture_output=True, text=True, timeout=120)


def test_default_timeout_is_configured(pytestconfig):
    assert float(pytestconfig.getini("timeout")) > 0


def test_hanging_test_fails_and_the_run_continues(tmp_path):
    assert "1 failed, 1 passed" in run_pytest(tmp_path, HANG_IN_BODY).stdout


@pytest.mark.parametrize("source", [HANG_IN_FINALLY, HANG_IN_TEARDOWN], ids=["finally", "teardown"])
def test_hang_during_cleanup_terminates_the_process_with_a_traceback(tmp_path, source):
    process = run_pytest(tmp_path, source)
    assert process.returncode == 1
    assert "in block_forever" in process.stderr
