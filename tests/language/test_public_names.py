"""An editor can complete and explain every name, and a missing one points to the nearest."""

import ast
import importlib
from pathlib import Path

import pytest

import tile_dsl
import tile_dsl.language as T


def documented(module, name):
    """Whether reading the source, as an editor does, leads from `name` to a typed definition with a docstring."""
    tree = ast.parse(Path(module.__file__).read_text())
    for node in reversed(tree.body):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return bool(ast.get_docstring(node)) and getattr(node, "returns", True) is not None
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    origin = importlib.import_module(node.module)
                    is_module = isinstance(found := getattr(origin, alias.name), type(ast))
                    return bool(found.__doc__) if is_module else documented(origin, alias.name)
        for target in getattr(node, "targets", ()):
            names, value = getattr(target, "elts", [target]), getattr(node.value, "elt", node.value)
            for left, right in zip(names, getattr(value, "elts", [value] * len(names)), strict=False):
                if getattr(left, "id", None) == name:
                    source = getattr(right, "func", right)
                    if isinstance(source, ast.Attribute):
                        owner = source.value.id
                        return owner == "operator" or documented(getattr(module, owner), source.attr)
                    return documented(module, source.id)
    return False


@pytest.mark.parametrize("module", [T, T.fp8, tile_dsl.layout], ids=lambda module: module.__name__)
def test_every_name_is_visible_in_the_source_and_has_a_docstring(module):
    assert not documented(module, "nothing")
    assert [name for name in module.__all__ if not documented(module, name)] == []


def test_a_missing_name_or_module_points_to_the_nearest():
    with pytest.raises(AttributeError, match=r"(?s)no T\.alloc_smem .*T\.alloc_"):
        T.alloc_smem  # noqa: B018
    with pytest.raises(AttributeError, match=r"(?s)no T\.__expf .*exp"):
        T.__expf  # noqa: B018
    with pytest.raises(AttributeError, match=r"(?s)nearest.*make_swizzled_layout"):
        tile_dsl.layout.make_swizzle_layout  # noqa: B018
    with pytest.raises(ImportError, match=r"(?s)no tile_dsl\.layouts .*test_public_names.*tile_dsl\.layout"):
        import tile_dsl.layouts as _  # noqa: F401
    with pytest.raises(ImportError, match=r"(?s)nearest.*tile_dsl\.language\.reshape"):
        from tile_dsl.language import reshaped  # noqa: F401
