"""`jit` and `compile`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

from tile_dsl.frontend import source
from tile_dsl.frontend.signature import Definition
from tile_dsl.frontend.tracer import PrimFunc
from tile_dsl.jit.eager import EagerKernel
from tile_dsl.jit.factory import KernelFactory
from tile_dsl.jit.formulas.definition import FormulaDefinition, is_formula
from tile_dsl.jit.formulas.kernel import FormulaKernel
from tile_dsl.jit.kernel import JITKernel
from tile_dsl.jit.options import read_settings
from tile_dsl.library.casts import AutocastRule


def jit(
    func: Callable[..., Any] | None = None,
    *,
    out_idx: int | Sequence[int] | None = None,
    target: str | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
    compile_flags: str | Sequence[str] | None = None,
    reference: Callable[..., Any] | None = None,
    writes: str | Sequence[str] | None = None,
    name: str | None = None,
    saved: str | Sequence[str] = (),
    nondifferentiable: int | str | Sequence[int | str] = (),
    autocast: AutocastRule = False,
    **ignored: Any,
) -> Any:
    """Makes a kernel of a formula or a function of tensors, or a factory of a function that returns a @T.prim_func.

    Args:
        out_idx: The parameters of a factory's program that are allocated and returned.
        target: Such as "cpu" or "cuda:sm_90a". By default the tensors' device decides.
        pass_configs: Switches by `PassConfigKey`. Only fast math and the compile flags have an effect.
        compile_flags: Further flags for the device compiler.
        reference: A PyTorch function with the kernel's result, from which its gradient is derived.
        writes: The tensor parameters that an eager-style kernel writes, if its source does not show them.
        name: The name in `torch.ops.tile`, by default the function's.
        saved: Names for the last outputs, which only the gradient rule gets.
        nondifferentiable: The outputs and written parameters that have no gradient, by name or by position.
        autocast: What torch.autocast casts float tensors to: True for its own dtype, a dtype, or a dict by parameter.
        ignored: `execution_backend`, `target_host`, `verbose` and `debug_root_path` are accepted, and have no effect.
    """
    keywords: dict[str, Any] = dict(
        out_idx=out_idx, target=target, pass_configs=pass_configs, compile_flags=compile_flags
    )
    keywords |= dict(reference=reference, writes=writes, name=name, **ignored)
    keywords |= dict(saved=saved, nondifferentiable=nondifferentiable, autocast=autocast)
    settings = read_settings(**keywords)
    if func is None:
        return functools.partial(jit, **keywords)
    if isinstance(func, PrimFunc):
        return JITKernel(func, **keywords)
    if not callable(func):
        raise source.refuse(f"jit takes a function, not {func!r}.", "Give options by name: `jit(out_idx=[2])`.")
    if isinstance(func, FunctionType):
        if source.find_definition(func) is not None:
            if is_formula(func):
                return FormulaKernel(FormulaDefinition(func), settings)
            definition = Definition(func)
            if definition.is_eager:
                return EagerKernel(definition, settings)
        elif {"Kernel", "prim_func", "tile_range", "tile_grid"} & set(func.__code__.co_names):
            raise source.no_source(func)
    return KernelFactory(func, settings)


def compile(func: PrimFunc, out_idx: int | Sequence[int] | None = None, **settings: Any) -> JITKernel:
    """The kernel of a @T.prim_func. It takes the keywords of `jit`."""
    return JITKernel(func, out_idx, **settings)
