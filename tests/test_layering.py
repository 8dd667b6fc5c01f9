"""Imports point one way, and the shipped ops use only public names."""

import ast
import graphlib
from pathlib import Path

import tile_dsl

PACKAGE = Path(tile_dsl.__file__).parent
OPS = Path(__file__).parents[1] / "tile_ops"
LAYERS = ["compat", "ir", "targets", "analysis", "transforms", "checks", "backends", "runtime", "utils", "profiler"]
LAYERS += ["library", "frontend", "language", "formulas", "jit", "autotuner", "tools"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_layer_imports_one_above_it():
    for height, layer in enumerate(LAYERS):
        allowed = tuple(f"tile_dsl.{name}." for name in LAYERS[: height + 1])
        files = list((PACKAGE / layer).rglob("*.py"))
        names = [(path.name, name) for path in files for name in imports(path) if name.startswith("tile_")]
        assert files and [(file, name) for file, name in names if not f"{name}.".startswith(allowed)] == []


def test_no_folder_is_a_heap():
    folders = [folder for root in (PACKAGE, OPS) for folder in (root, *root.rglob("*/"))]
    assert [folder.name for folder in folders if len(list(folder.glob("[!_]*.py"))) > 20] == []


def test_no_files_import_each_other():
    files = {
        path: path.relative_to(root.parent).with_suffix("") for root in (PACKAGE, OPS) for path in root.rglob("*.py")
    }
    modules = {".".join(name.parts).removesuffix(".__init__"): path for path, name in files.items()}
    owners = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(path)}
        for module, path in modules.items()
    }
    order = list(graphlib.TopologicalSorter(owners).static_order())  # it raises on a cycle, and names the files
    assert set(modules) <= set(order)


def test_shipped_ops_import_only_public_names():
    files = list(OPS.rglob("*.py"))
    names = {name for path in files for name in imports(path) if name.startswith("tile_dsl.")}
    assert names
    for name in names:
        owner = tile_dsl
        for part in name.split(".")[1:]:
            assert part in owner.__all__, name
            owner = getattr(owner, part)
