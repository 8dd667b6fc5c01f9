"""TileLang's other modules, under `tile_dsl`. Each offers names of ours, and refuses any other where it is used."""

from __future__ import annotations

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tile_dsl.frontend.missing import Unavailable

# A module, and all that lie below it, have the public names of these.
_PROVIDERS: dict[str, tuple[str, ...]] = {
    "backend": ("ported.devices",),
    "cache": ("backends.cache", "tools.disk_cache"),
    "carver": ("ported.devices", "ported.templates"),
    "cuda": ("ported.devices", "ported.mma", "language.tiles.sparse", "language"),
    "dtypes": ("ported.dtypes", "language"),
    "engine": ("ported.engine",),
    "intrinsics": ("ported.mma",),
    "layout.swizzle": ("layout",),
    "tileop": ("language",),
    "transform": ("ported.engine", "compat.pass_configs"),
    "tvm": ("ported.tvm", "testing", "language"),
    "utils.device": ("ported.devices",),
    "utils.language": ("ported.buffers",),
    "utils.target": ("ported.devices",),
    **dict.fromkeys(("cpu", "rocm", "metal", "webgpu"), ("ported.devices", "language")),
    **dict.fromkeys(("_ffi_api", "errors", "contrib.cutedsl", "jit.adapter", "tools.cuda"), ()),
}
_LANGUAGE_FILES = """allocate annotations atomic builtin common copy_op customize dtypes eager experimental fill_op
    frame gemm_op kernel logical loop math_intrinsics meta proxy reduce_op scan_op symbolics tile_schedule tir utils
    warp_specialize"""
_PROVIDERS |= {f"language.{name}": ("ported.dtypes", "language") for name in _LANGUAGE_FILES.split()}
# What is a module wherever it appears below those, and so can be imported by `from ... import`.
_SUBMODULES = ("driver", "intrinsics", "ir", "language", "op", "target", "testing", "tir", "tirx")

TOP_LEVEL = tuple(name for name in _PROVIDERS if "." not in name)


class _Ported(ModuleType):
    def __getattr__(self, name: str) -> Any:
        providers = [importlib.import_module(f"tile_dsl.{each}") for each in _providers(self.__name__) or ()]
        if name == "__all__":
            return [public for module in providers for public in vars(module).get("__all__", ())]
        if name.endswith("__") or name.startswith("_pytest"):
            raise AttributeError(name)
        for module in providers:
            if name in vars(module):
                return vars(module)[name]
        if name in _SUBMODULES:
            return importlib.import_module(f"{self.__name__}.{name}")
        return Unavailable(f"{self.__name__}.{name}")


def _providers(fullname: str) -> tuple[str, ...] | None:
    package, *parts = fullname.split(".")
    above = (".".join(parts[:count]) for count in (1, 2)) if package == "tile_dsl" else ()
    return next((_PROVIDERS[name] for name in above if name in _PROVIDERS), None)


class PortedModuleFinder:
    """Comes after Python's own finders, and so is asked only for what has no file."""

    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = cls
        return None if _providers(fullname) is None else ModuleSpec(fullname, loader, is_package=True)

    @staticmethod
    def create_module(spec: ModuleSpec) -> ModuleType:
        return _Ported(spec.name)

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        """Its names are looked up as they are asked for."""
