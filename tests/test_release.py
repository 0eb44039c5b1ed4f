"""The installed package works outside this checkout."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import tomllib
import zipfile
from contextlib import suppress
from pathlib import Path

import openai
import pytest
from packaging.specifiers import SpecifierSet

from tests.support import ROOT, SMOLLM2
from toolkit.tokens.packaged import get_packaged_file


def run_command(*command, **subprocess_kwargs):
    process = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, **subprocess_kwargs
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def create_virtual_environment(directory):
    run_command(sys.executable, "-m", "venv", directory)
    return directory / "bin", Path(sysconfig.get_path("purelib", vars={"base": directory}))


def get_modification_times(site_packages):
    return {path: path.stat().st_mtime_ns for path in site_packages.glob("toolkit*/**/*")}


def assert_commands_work(bin_directory, site_packages, directory):
    """Run generate, diff and serve on a read-only installation. Root must drop CAP_DAC_OVERRIDE for that."""
    drop_capabilities_prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (
        os.geteuid() == 0
    )
    tokenglass = [*drop_capabilities_prefix, bin_directory / "tokenglass"]
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | {
        "PYTHONDONTWRITEBYTECODE": "1"
    }
    process_kwargs = {"cwd": directory, "env": environment}
    run_command("chmod", "-R", "a-w", *site_packages.glob("toolkit*"))
    modification_times = get_modification_times(site_packages)
    try:
        module_reprs = run_command(
            bin_directory / "python",
            "-c",
            "import toolkit as a, toolkit_kernels as b, toolkit_data as c; print(a, b, c)",
            **process_kwargs,
        )
        assert module_reprs.count(str(site_packages)) == 3
        assert run_command(
            *tokenglass, "generate", SMOLLM2, "Is it?", "--regex", "yes|no", **process_kwargs
        ) in (
            "yes\n",
            "no\n",
        )
        assert json.loads(run_command(*tokenglass, "diff", SMOLLM2, SMOLLM2, "--json", **process_kwargs))[
            "ok"
        ]
        assert query_server(tokenglass, process_kwargs) in ("yes", "no")
        assert get_modification_times(site_packages) == modification_times
    finally:
        run_command("chmod", "-R", "u+w", *site_packages.glob("toolkit*"))


def query_server(command, process_kwargs):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0)
    messages = [{"role": "user", "content": "Is it?"}]
    with subprocess.Popen([*command, "serve", SMOLLM2, "--port", str(port)], **process_kwargs) as server:
        try:
            deadline = time.monotonic() + 300
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(openai.APIConnectionError, openai.InternalServerError):
                    reply = client.chat.completions.create(
                        model=SMOLLM2, messages=messages, extra_body={"guided_choice": ["yes", "no"]}
                    )
                    return reply.choices[0].message.content
                time.sleep(0.3)
        finally:
            server.terminate()
    return None


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_command(
        sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", directory, cwd=ROOT
    )
    return next(directory.glob("*.whl"))


def test_wheel_contains_exactly_the_three_packages(wheel):
    top_level_names = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in top_level_names if not name.endswith(".dist-info")} == {
        "toolkit",
        "toolkit_kernels",
        "toolkit_data",
    }


def test_wheel_works_from_a_read_only_directory(wheel, tmp_path):
    """Reuses this environment's dependencies for speed. The slow test installs them from scratch."""
    bin_directory, site_packages = create_virtual_environment(tmp_path / "environment")
    run_command(bin_directory / "pip", "install", "--no-deps", "--no-index", wheel)
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    assert_commands_work(bin_directory, site_packages, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_fresh_installation_works(wheel, tmp_path, source):
    bin_directory, site_packages = create_virtual_environment(tmp_path / "environment")
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{ROOT.as_posix()}"
    options = ["--only-binary=:all:", "--constraint", ROOT / "constraints.txt"]
    run_command(bin_directory / "pip", "install", *options, f"tokenglass[serve] @ {url}")
    assert_commands_work(bin_directory, site_packages, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="micromamba is not installed")
def test_environment_yml_gives_a_working_installation(tmp_path):
    prefix = tmp_path / "environment"
    run_command("micromamba", "create", "--yes", "--prefix", prefix, "--file", "environment.yml", cwd=ROOT)
    output = run_command(
        prefix / "bin/tokenglass", "generate", SMOLLM2, "Is it?", "--regex", "yes|no", cwd=tmp_path
    )
    assert output in ("yes\n", "no\n")
    run_command(prefix / "bin/jupyter-lab", "--version")


def test_project_files_require_the_same_python_version():
    version = (ROOT / ".python-version").read_text().strip()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert SpecifierSet(project["requires-python"]) == f"=={version}.*"
    assert f"- python={version}\n" in (ROOT / "environment.yml").read_text()


def test_packaged_file_downloads_into_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = get_packaged_file("trl/chat_templates/qwen2_5.jinja")
    assert path.is_relative_to(tmp_path) and "<|im_start|>" in path.read_text(encoding="utf-8")
