"""Compiling without `jit`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tile_dsl.frontend.tracer import PrimFunc
from tile_dsl.jit.batches import build_all
from tile_dsl.jit.kernel import JITKernel
from tile_dsl.utils.parameters import KernelParam

F = TypeVar("F")


@dataclass(frozen=True)
class CompiledArtifact:
    kernel_source: str
    params: list[KernelParam]


def lower(
    func_or_mod: PrimFunc,
    target: Any = "auto",
    target_host: Any = None,
    runtime_only: bool = False,
    enable_host_codegen: bool = False,
    enable_device_compile: bool = False,
) -> CompiledArtifact:
    """The generated source of a program. With `enable_device_compile`, it is also built."""
    kernel = JITKernel(func_or_mod, target=target)
    if enable_device_compile:
        kernel.remarks()
    return CompiledArtifact(kernel.get_kernel_source(), kernel.params)


def par_compile(
    funcs: Iterable[PrimFunc],
    out_idx: Any = None,
    num_workers: int | None = None,
    ignore_error: bool = False,
    **settings: Any,
) -> list[JITKernel | None]:
    """`tile_dsl.compile` of each program, built side by side. With `ignore_error`, a refused one gives None."""
    return build_all([partial(JITKernel, func, out_idx, **settings) for func in funcs], num_workers, ignore_error)


def simplify_prim_func(func: F) -> F:
    """`func` itself: every program is simplified when it is compiled."""
    return func


apply_simplify = simplify_prim_func
