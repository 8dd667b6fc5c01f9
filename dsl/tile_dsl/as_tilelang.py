"""Importing this makes `import tilelang`, its submodules and `import tvm` mean ours, in this process.

Kernels that are traced afterwards get TileLang's meaning where it differs: a float32 `T.gemm` is TF32.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import tile_dsl
from tile_dsl.compat import dialect
from tile_dsl.ir.errors import TileError

LANGUAGE_VERSION = "0.1.15"  # of TileLang, whose language ours follows

_NAMES = {"tilelang": "tile_dsl", "tvm": "tile_dsl.tvm"}


class _Aliases:
    """Gives the very module that has our name, so that nothing is loaded twice."""

    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, dot, rest = fullname.partition(".")
        if package not in _NAMES:
            return None
        loader: Any = cls
        return ModuleSpec(fullname, loader, loader_state=importlib.import_module(_NAMES[package] + dot + rest))

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = module.__spec__.loader_state


def _install() -> None:
    if sys.modules.get("tilelang", tile_dsl) is not tile_dsl:
        raise TileError(
            "The real `tilelang` is already imported, so that name cannot mean tile_dsl.",
            remedy="Put `import tile_dsl.as_tilelang` before every other import, or use `tile-ops run SCRIPT`.",
        )
    if "tvm" in sys.modules:  # someone uses the real one for another purpose
        del _NAMES["tvm"]
    # An import would make each submodule an attribute of its package, and the module `jit` would hide the function.
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "tile_dsl":
            sys.modules["tilelang" + name.removeprefix("tile_dsl")] = module
    sys.meta_path.insert(0, _Aliases)
    tile_dsl.__version__ = f"{LANGUAGE_VERSION}+tile.{tile_dsl.__version__}"
    dialect.is_requested = True


_install()
