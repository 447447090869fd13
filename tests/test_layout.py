"""Rules for names in the source. `lint-imports` checks the direction of imports between folders."""

import ast
import os
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import midstride

PACKAGE = Path(midstride.__file__).parent


def source_files():
    """The layers are symlinks, which `rglob` does not follow."""
    for folder, _, names in os.walk(PACKAGE, followlinks=True):
        yield from (Path(folder, name) for name in names if name.endswith(".py"))


def test_no_class_name_is_defined_twice():
    places = defaultdict(list)
    for path in source_files():
        for statement in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(statement, ast.ClassDef):
                places[statement.name].append(str(path.relative_to(PACKAGE)))
    assert places["Worker"] == ["runtime/worker.py"]  # so the walk did reach the layers
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_no_module_shadows_a_public_name():
    """Importing `midstride.run` as a module would replace the function `midstride.run`."""
    modules = {path.stem for path in PACKAGE.iterdir()}
    assert "run" in dir(midstride)
    assert modules & set(dir(midstride)) == set()


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("midstride", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    TopologicalSorter(imports).prepare()  # raises CycleError, which names the circle
