"""No file imports itself, directly or transitively. Function-level and TYPE_CHECKING imports count."""

from graphlib import CycleError, TopologicalSorter

import grimp


def find_import_cycle(*packages):
    graph = grimp.build_graph(*packages, exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in sorted(graph.modules)}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1][::-1]  # each module imports the next
    return None


def test_source_has_no_import_cycle():
    cycle = find_import_cycle("toolkit", "toolkit_kernels")
    assert cycle is None, " -> ".join(cycle)


def test_cycle_through_type_checking_and_function_imports_is_found(tmp_path, monkeypatch):
    package = tmp_path / "cyclic"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "a.py").write_text(
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import cyclic.b\n"
    )
    (package / "b.py").write_text("def load():\n    import cyclic.a\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(find_import_cycle("cyclic")) == {"cyclic.a", "cyclic.b"}
