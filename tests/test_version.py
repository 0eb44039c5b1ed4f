"""`tk.__version__` is the only statement of the version."""

import shutil
import subprocess
import sys

import toolkit as tk
from tests.support import ROOT


def test_build_takes_version_from_package():
    output = subprocess.check_output([sys.executable, "-m", "hatchling", "version"], cwd=ROOT, text=True)
    assert output.strip() == tk.__version__


def test_version_needs_no_installation_and_imports_no_submodule(tmp_path):
    shutil.copytree(ROOT / "toolkit", tmp_path / "source/toolkit")
    program = "import sys, toolkit; print(toolkit.__version__, [m for m in sys.modules if 'toolkit.' in m])"
    # -S leaves site-packages, and with it the distribution's metadata, off the path.
    output = subprocess.check_output(
        [sys.executable, "-S", "-c", program],
        cwd=tmp_path,
        env={"PYTHONPATH": str(tmp_path / "source")},
        text=True,
    )
    assert output == f"{tk.__version__} []\n"
