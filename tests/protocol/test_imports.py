"""Only the server needs the `serve` extra."""

import subprocess
import sys

import pytest

SERVER_MODULES = {"fastapi", "starlette", "uvicorn", "prometheus_client", "toolkit.server"}


def list_imported_modules(module_names):
    code = f"import sys, {', '.join(module_names)}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_protocol_batch_and_probe_import_no_server_module_or_torch():
    imported = list_imported_modules(
        [
            "toolkit.protocol.endpoints",
            "toolkit.protocol.serving",
            "toolkit.protocol.tokenization",
            "toolkit.commands.batch",
            "toolkit.instruments.probe",
        ]
    )
    assert "toolkit.batch.processing" in imported
    assert not imported & {*SERVER_MODULES, "torch"}


def test_ray_job_imports_no_server_module():
    pytest.importorskip("ray")
    imported = list_imported_modules(["toolkit.batch.distributed"])
    assert not imported & SERVER_MODULES - {"prometheus_client"}  # which Ray itself may import
