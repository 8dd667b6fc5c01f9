"""TileLang's other modules, under `tile_dsl`. Each offers names of ours, and refuses any other where it is used."""

from __future__ import annotations

import importlib
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from tile_dsl.frontend.missing import Unavailable, missing_name

# A module, and all that lie below it, have the public names of these.
_PROVIDERS: dict[str, tuple[str, ...]] = {
    "autotuner.capture": ("autotuner",),
    "autotuner.param": ("autotuner",),
    "backend": ("ported.devices",),
    "cache": ("backends.cache", "tools.disk_cache"),
    "carver": ("ported.devices", "ported.templates"),
    "cuda": ("ported.devices", "ported.mma", "language.tiles.sparse", "language"),
    "dtypes": ("ported.dtypes", "language"),
    "engine": ("ported.engine",),
    "intrinsics": ("ported.mma",),
    "jit.adapter": ("ported.jit",),
    "tileop": ("language",),
    "transform": ("ported.engine", "compat.pass_configs"),
    "tvm": ("ported.tvm", "testing", "language"),
    "utils.device": ("ported.devices",),
    "utils.deprecated": ("ported.versions",),
    "utils.version": ("ported.versions",),
    "utils.language": ("ported.buffers",),
    "utils.target": ("ported.devices",),
    **dict.fromkeys(("cpu", "rocm", "metal", "webgpu"), ("ported.devices", "language")),
    **dict.fromkeys(("layout.fragment", "layout.layout", "layout.swizzle"), ("layout",)),
}
_INTERNAL = """_ffi_api autodd autotuner.grouped_compile contrib.cc contrib.cutedsl contrib.hip_resource_info
    contrib.hipcc contrib.msvc contrib.nvrtc contrib.rocm errors instrumentation jit.abi jit.diagnostics jit.env
    jit.exceptions jit.param layout.cute layout.gemm_sp layout.swizzle_mode libinfo testing.perf_regression tools.cuda
    tools.lower_trace tools.pass_timing tools.pass_visualizer utils.pass_diff utils.pass_diff_hook"""
_PROVIDERS |= dict.fromkeys(_INTERNAL.split(), ())
_LANGUAGE_FILES = """allocate annotations ast atomic builtin common copy_op customize dtypes eager experimental fastmath
    fill_op frame gemm_op kernel logical loop math_intrinsics meta overrides parser proxy reduce_op scan_op symbolics
    tile_schedule tir utils warp_specialize ws_schedule"""
_PROVIDERS |= {f"language.{name}": ("ported.dtypes", "language") for name in _LANGUAGE_FILES.split()}
# What is a module wherever it appears below those, and so can be imported by `from ... import`.
_SUBMODULES = ("driver", "intrinsics", "ir", "language", "op", "target", "testing", "tir", "tirx")

# Modules that we have too: where TileLang's further names in them come from, and those that we cannot honour.
_SHARED: dict[str, tuple[tuple[str, ...], str]] = {
    "analysis": ((), "ASTPrinter FragmentLoopChecker LayoutVisual NestedLoopChecker ParallelLocalIndexChecker"),
    "autotuner": ((), ""),
    "autotuner.tuner": (("autotuner",), "AutoTuneImpl"),
    "contrib": ((), "compile_cuda compile_hip"),
    "contrib.nvcc": ((), "compile_cuda find_cuda_path get_cuda_version get_ptx_from_source get_sass_from_source"),
    "ir": (
        ("language",),
        "get_buffer_span get_stmt_span make_span set_buffer_span set_stmt_span span_coverage span_to_location",
    ),
    "jit": (("ported.jit", "ported.engine", "jit.decorator"), "cached"),
    "language": (("ported.names",), ""),
    "language.annotations": (("language",), "annotate_ws_schedule ws_op"),
    "layout": ((), "PartialFragment SwizzleMode make_cutlass_metadata_layout"),
    "profiler": (("utils.tensor",), ""),
    "testing": (("ported.devices",), "process_func regression"),
    "utils": (("ported.buffers", "ported.versions"), "retrieve_stride"),
    "utils.tensor": ((), ""),
}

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

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Importing a module hides its package's function of the same name."""
        return getattr(self, self.__name__.rpartition(".")[2])(*arguments, **keywords)


def offer_ported_names() -> None:
    """In the modules that we have too. Any other name gets an error that suggests the nearest."""
    for name, (providers, absent) in _SHARED.items():
        module = importlib.import_module(f"tile_dsl.{name}")
        vars(module).setdefault("__path__", [])  # it may be a package there
        otherwise = vars(module).get("__getattr__", partial(_refuse, module))
        vars(module)["__getattr__"] = partial(_further_name, module.__name__, providers, absent.split(), otherwise)


def _further_name(owner: str, providers: tuple[str, ...], absent: list[str], otherwise: Any, name: str) -> Any:
    if name in absent:
        return Unavailable(f"{owner}.{name}")
    if _providers(f"{owner}.{name}") is not None:
        return importlib.import_module(f"{owner}.{name}")
    for provider in () if name.startswith("_") else providers:
        found = vars(importlib.import_module(f"tile_dsl.{provider}")).get(name)
        if getattr(found, "__module__", "").startswith("tile_dsl."):
            return found
    return otherwise(name)


def _refuse(module: ModuleType, name: str) -> NoReturn:
    raise missing_name(module.__name__, name, vars(module).get("__all__", ()))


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
