"""The examples in the manual and the docstrings run, and the manual's links resolve."""

import ast
import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

import pytest

import toolkit as tk
from docs.generate_api import extract_example
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
DOCSTRING_SOURCES = [
    *sorted((ROOT / "toolkit/engine").glob("*.py")),
    ROOT / "toolkit/batch/job.py",
    ROOT / "toolkit/bench/profiler.py",
    ROOT / "toolkit/bench/report_loading.py",
    ROOT / "toolkit/instruments/distortion/__init__.py",
    ROOT / "toolkit/instruments/probe/__init__.py",
    ROOT / "toolkit/server/launcher.py",
]
FENCED_CODE = re.compile(r"```.*?```", re.DOTALL)


def extract_python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_python_blocks(page)], ids=lambda page: page.name
)
def test_manual_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for example in extract_python_blocks(page):
        exec(compile(example, str(page), "exec"), namespace)


def extract_docstring_examples():
    """Map `module.name` to the indented block under "Example:" in its docstring."""
    example_by_name = {}
    for path in DOCSTRING_SOURCES:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_definition = isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
            if is_definition and (example := extract_example(ast.get_docstring(node) or "")):
                example_by_name[f"{path.stem}.{node.name}"] = example
    return example_by_name


DOCSTRING_EXAMPLES = extract_docstring_examples()


def test_every_docstring_example_is_extracted():
    num_examples = sum(path.read_text(encoding="utf-8").count("Example:") for path in DOCSTRING_SOURCES)
    assert len(DOCSTRING_EXAMPLES) == num_examples
    assert {"Engine", "chat", "EngineConfig", "Options", "Seams"} <= {
        name.partition(".")[2] for name in DOCSTRING_EXAMPLES
    }


@pytest.mark.parametrize("name", DOCSTRING_EXAMPLES)
def test_docstring_example_runs(engine, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"tk": tk, "engine": engine}
    try:
        exec(compile(DOCSTRING_EXAMPLES[name], name, "exec"), namespace)
    finally:
        if namespace["engine"] is not engine:
            namespace["engine"].close()


def test_stub_imports_equal_the_lazy_import_table():
    stub = ast.parse(Path(tk.__file__).with_suffix(".pyi").read_text(encoding="utf-8"))
    nodes = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
    # Type checkers treat only `import name as name` as a re-export.
    imports = [(node.module, alias.name, alias.asname) for node in nodes for alias in node.names]
    assert sorted(imports) == sorted((source, name, name) for name, source in tk._MODULE_BY_NAME.items())


def list_anchors(page):
    """GitHub's heading anchors: lowercase, no punctuation, hyphens for spaces, and a suffix on repeats."""
    prose, counts, anchors = FENCED_CODE.sub("", page.read_text(encoding="utf-8")), Counter(), []
    for heading in re.findall(r"^#{1,6} +(.*\S)", prose, re.MULTILINE):
        text = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", heading)
        slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
        anchors.append(f"{slug}-{counts[slug]}" if counts[slug] else slug)
        counts[slug] += 1
    return anchors


def find_broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED_CODE.sub("", page.read_text(encoding="utf-8")))
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = map(unquote, link.partition("#"))
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert find_broken_links(page) == []


def test_missing_files_and_anchors_are_detected(tmp_path):
    (tmp_path / "other.md").write_text("# The `top_k` option's range\n## Usage\n## Usage\n```\n# code\n```\n")
    valid_links = ["#title", "other.md", "other.md#the-top_k-options-range", "other.md#usage-1"]
    broken_links = ["#usage", "missing.md", "other.md#title", "other.md#usage-2", "other.md#code"]
    page = tmp_path / "page.md"
    page.write_text("# Title\n" + " ".join(f"[`text`]({link})" for link in valid_links + broken_links))
    assert find_broken_links(page) == broken_links


def test_readme_links_to_every_page_and_notebook():
    readme = PAGES[0].read_text(encoding="utf-8")
    files = [*PAGES[1:], *(ROOT / "notebooks").glob("*.ipynb")]
    assert [file.name for file in files if f"({file.relative_to(ROOT).as_posix()})" not in readme] == []
