"""The layers are in pyproject.toml. This looks at single modules, with imports inside functions too."""

import graphlib
import importlib
import re

import grimp
import pytest
from support.program import ROOT

import profiler_kit


def test_there_is_no_import_circle():
    graph = grimp.build_graph("profiler_kit", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 150


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("api", "analyze compare history list_runs load_run resume run sync tune ui watch"),
        ("profiler", "Profiler keras_callback"),
    ],
)
def test_each_public_name_is_in_the_package_and_in_its_module(module, names):
    home = importlib.import_module(f"profiler_kit.{module}")
    for name in names.split():
        assert name in profiler_kit.__all__ and getattr(profiler_kit, name) is getattr(home, name)


def test_only_the_two_tables_ask_whether_it_is_a_script():
    asks = re.compile(r"(if|and|or|not) \(?[\w.\[\]]+\.(script|call)\b(?!\()")
    found = {file.name for file in (ROOT / "profiler_kit/measure").rglob("*.py") if asks.search(file.read_text())}
    assert found - {"scripts.py"} == {"subject.py", "traits.py"}
