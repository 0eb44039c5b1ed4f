"""Reports in a real JupyterLab, which sanitizes the outputs of an untrusted notebook."""

import json
import os
import secrets
import subprocess
import sys
import time

import pytest

from tests.instruments.views.support import assert_selection_shows_step, assert_view_is_safe_and_readable

nbformat = pytest.importorskip("nbformat")
pytest.importorskip("jupyterlab")

SETTINGS = {
    "apputils-extension/themes": {"adaptive-theme": True},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
OFFLINE_FLAGS = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
LIVE_CELL = 'import toolkit as tk\ntk.trace_stream("openai-community/gpt2", chunks=["<scr", "ipt> a"])'


def write_notebooks(directory, reports):
    from nbformat import v4
    from nbformat.sign import NotebookNotary

    outputs = [v4.new_output("display_data", {"text/html": r._repr_html_()}) for r in reports.values()]
    cells = [v4.new_code_cell(LIVE_CELL), *(v4.new_code_cell(outputs=[output]) for output in outputs)]
    kernel = {"name": "python3", "display_name": "Python"}
    for name in ("untrusted", "trusted"):
        notebook = v4.new_notebook(cells=cells, metadata={"kernelspec": kernel, "title": name})
        nbformat.write(notebook, directory / f"{name}.ipynb")
    NotebookNotary(data_dir=str(directory / "data")).sign(notebook)


@pytest.fixture(scope="module")
def get_notebook_url(browser, reports, tmp_path_factory):
    """Start JupyterLab on loopback with isolated settings. Yield a function from notebook name to URL."""
    directory, token = tmp_path_factory.mktemp("lab"), secrets.token_hex(16)
    (directory / "data").mkdir()
    write_notebooks(directory, reports)
    for plugin, values in SETTINGS.items():
        path = directory / f"settings/@jupyterlab/{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    (directory / "config/labconfig").mkdir(parents=True)
    disabled = {"disabledExtensions": {"@jupyterlab/extensionmanager-extension": True}}
    (directory / "config/labconfig/page_config.json").write_text(json.dumps(disabled))
    directory_variables = [
        "JUPYTER_CONFIG",
        "JUPYTER_DATA",
        "JUPYTER_RUNTIME",
        "JUPYTERLAB_SETTINGS",
        "JUPYTERLAB_WORKSPACES",
    ]
    environment = {
        f"{variable}_DIR": str(directory / variable.split("_")[1].lower()) for variable in directory_variables
    }
    environment |= {"JUPYTER_TOKEN": token, "IPYTHONDIR": str(directory / "ipython")}
    command = [
        sys.executable,
        "-m",
        "jupyterlab",
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
    ]
    with subprocess.Popen([*command, *OFFLINE_FLAGS], cwd=directory, env=os.environ | environment) as server:
        try:
            deadline = time.monotonic() + 180
            while not list(directory.glob("runtime/jpserver-*-open.html")):
                assert server.poll() is None and time.monotonic() < deadline, "JupyterLab did not start"
                time.sleep(0.1)
            url = json.loads(next(directory.glob("runtime/jpserver-*.json")).read_text())["url"]
            yield lambda name: f"{url}lab/workspaces/{name}/tree/{name}.ipynb?token={token}"
        finally:
            server.terminate()


@pytest.mark.parametrize("trust", ["trusted", "untrusted"])
def test_reports_render_in_light_and_dark_themes(browser, get_notebook_url, reports, trust, tmp_path):
    with browser.new_page(viewport={"width": 1300, "height": 1000}) as page:
        page.set_default_timeout(60_000)
        page.goto(get_notebook_url(trust))
        views = page.locator(".tg-report")
        views.nth(len(reports) - 1).wait_for()
        assert (views.locator("style").count() > 0) == (trust == "trusted")
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            page.wait_for_selector(
                f"body[data-jp-theme-name='JupyterLab {scheme.title()}']", state="attached"
            )
            page.wait_for_selector("#jupyterlab-splash", state="detached")
            for view, report in zip(views.all(), reports.values(), strict=True):
                assert_view_is_safe_and_readable(view, report, scheme)
            page.screenshot(path=tmp_path / f"{scheme}.png")
        assert_selection_shows_step(views.first)

        if trust == "trusted":
            cell = page.locator(".jp-CodeCell").first
            page.wait_for_selector(".jp-Notebook-ExecutionIndicator[data-status='idle']")
            cell.locator(".cm-content").press("Shift+Enter")
            assert "chunks split" in cell.locator(".tg-finding").inner_text()
