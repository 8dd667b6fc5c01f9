"""The per-thread style: the function is what one thread runs, and the caller gives the grid and the block.

It is an eager-style kernel whose T.Kernel block and annotations are implied.
"""

from __future__ import annotations

import ast
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from types import FunctionType
from typing import Any, NoReturn, overload

import torch

from tile_dsl.frontend import source
from tile_dsl.frontend.arguments import Argument, TensorType
from tile_dsl.frontend.builder import current
from tile_dsl.frontend.rewriting import rewriter
from tile_dsl.frontend.scalar_types import to_dtype
from tile_dsl.frontend.signature import Definition, Parameter, last_name
from tile_dsl.frontend.tensors import Tensor
from tile_dsl.frontend.values import ScalarType, Value
from tile_dsl.ir.errors import TileError
from tile_dsl.ir.expr import Var
from tile_dsl.jit.eager import EagerKernel
from tile_dsl.jit.options import read_settings
from tile_dsl.jit.writes import indexed_parameters
from tile_dsl.language.launch import Kernel, get_block_binding, get_block_extent, get_thread_binding, get_thread_extent
from tile_dsl.language.tiles.views import view

_GRID = ("launch_grid_x", "launch_grid_y", "launch_grid_z")
_SHAPE = "launch_shape"  # the grid's rank, then the block's sizes


def program_id(axis: int = 0) -> Value:
    """This block's index along one axis of the grid."""
    return get_block_binding(axis)


def num_programs(axis: int = 0) -> Any:
    """The number of blocks along one axis of the grid."""
    return get_block_extent(axis)


def thread_id(axis: int = 0) -> Value:
    """This thread's index along one axis of its block."""
    return get_thread_binding(axis)


def num_threads(axis: int = 0) -> int:
    """The number of threads along one axis of the block. It is a constant, so it can size a shared tile."""
    return get_thread_extent(axis)


class _Array(Tensor):
    """A tensor of several axes, which a single index counts through as it would through a C array."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.buffer, tensor.shape, tensor._frame)
        self._flat = view(tensor, math.prod(size.astype("int64") for size in tensor.shape))

    def __getitem__(self, key: Any) -> Any:
        return self._flat[key] if isinstance(key, Value | int) else super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        Tensor.__setitem__(self._flat if isinstance(key, Value | int) else self, key, value)


class _ThreadDefinition(Definition):
    """The launch's parameters come before the function's own."""

    carries_values = True

    def __init__(self, function: FunctionType) -> None:
        super().__init__(function)
        for node in self.nodes:
            if isinstance(node, ast.Return) and getattr(node.value, "value", node.value) is not None:
                remedy = "Pass the output as an argument, and write to it."
                raise TileError("A per-thread kernel returns nothing.", source.node_location(self.file, node), remedy)
        self._own = tuple(self.signature.parameters.values())
        launch = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in (*_GRID, _SHAPE)]
        self.signature = inspect.Signature([*launch, *self._own])

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        empty, indexed = inspect.Parameter.empty, indexed_parameters(self.function)
        grid = [Parameter(name, "scalar", empty, ScalarType("int32"), False, self.location) for name in _GRID]
        shape = Parameter(_SHAPE, "constant", empty, None, False, self.location)
        return (*grid, shape, *(self._implied(self._parameter(item), item.name in indexed) for item in self._own))

    def _implied(self, parameter: Parameter, is_indexed: bool) -> Parameter:
        written = self.arguments[parameter.name].annotation
        if parameter.kind == "constant" and written is None and not parameter.in_body:
            parameter = replace(parameter, kind="tensor" if is_indexed else "scalar", annotation=None)
        elif last_name(written) == "Tensor" and not isinstance(parameter.annotation, TensorType):
            parameter = replace(parameter, kind="tensor", annotation=None)
        return replace(parameter, in_body=True) if parameter.kind == "tensor" else parameter

    @cached_property
    def traced(self) -> Callable[..., Any]:
        body = rewriter.rewrite(self.function, self.outer, carries_values=True)

        def launch(x: Value, y: Value, z: Value, shape: tuple[int, ...], *arguments: Any) -> None:
            declared = [self._declared(argument) for argument in arguments]
            with Kernel(*(x, y, z)[: shape[0]], threads=shape[1:]):
                if not current().shapes_only:
                    source.run_traced(body, tuple(declared))

        return launch

    def _declared(self, argument: Any) -> Any:
        """Every size is a run-time one, so that one compile serves all tensors of a dtype and a rank."""
        if not isinstance(argument, Argument) or argument.name in self.body_annotations:
            return argument
        shape = tuple(Value(Var(f"{argument.name}_size_{axis}")) for axis in range(argument.ndim))
        location = source.node_location(self.file, self.arguments[argument.name])
        tensor = argument.declare(TensorType(shape, to_dtype(argument.dtype)), location)
        return _Array(tensor) if tensor.ndim > 1 else tensor


def _sizes(given: Any, what: str, least: int) -> tuple[Any, ...]:
    sizes = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, int | torch.SymInt) and size >= least for size in sizes):
        raise source.refuse(
            f"The {what} must be one to three integers of at least {least}, not {given!r}.",
            "Launch it as `kernel[tile_dsl.cdiv(size, 256), 256](...)`, with tuples for more axes.",
        )
    return sizes


class ThreadKernel(EagerKernel):
    """What `tile_dsl.kernel` gives. Each block shape, and each set of dtypes and ranks, compiles once."""

    def __getitem__(self, configuration: Any) -> ConfiguredKernel:
        """`kernel[grid, block]`, which is then called with the arguments."""
        if not isinstance(configuration, tuple) or len(configuration) != 2:
            raise source.refuse("A launch needs a grid and a block.", "Write `kernel[grid, block](...)`.")
        grid, block = _sizes(configuration[0], "grid", 0), _sizes(configuration[1], "block", 1)
        return ConfiguredKernel(self, (*(*grid, 1, 1)[:3], (len(grid), *block)))

    def __call__(self, /, *arguments: Any, **keywords: Any) -> NoReturn:
        name = self._operator.stem
        raise source.refuse(f"`{name}` needs a grid and a block.", f"Launch it as `{name}[grid, block](...)`.")


class ConfiguredKernel:
    """A per-thread kernel with its grid and block."""

    def __init__(self, kernel: ThreadKernel, launch: tuple[Any, ...]) -> None:
        self._kernel, self._launch = kernel, launch

    def __call__(self, /, *arguments: Any, **keywords: Any) -> None:
        """Launches it."""
        EagerKernel.__call__(self._kernel, *self._launch, *arguments, **keywords)

    def compile(self, /, *arguments: Any, **keywords: Any) -> Any:
        """The `JITKernel` for these arguments. It takes the grid's three sizes, and then the run-time arguments."""
        return self._kernel.compile(*self._launch, *arguments, **keywords)

    def get_kernel_source(self, /, *arguments: Any, **keywords: Any) -> str:
        """The generated source for these arguments."""
        return self._kernel.get_kernel_source(*self._launch, *arguments, **keywords)


@overload
def kernel(func: Callable[..., None], **options: Any) -> ThreadKernel: ...
@overload
def kernel(func: None = None, **options: Any) -> Callable[[Callable[..., None]], ThreadKernel]: ...
def kernel(func: Callable[..., None] | None = None, **options: Any) -> Any:
    """Makes a kernel of what one thread does. Launch it as `kernel[grid, block](...)`. It takes the options of `jit`.

    A parameter that is indexed is a tensor, and any other is a run-time scalar, unless an annotation says otherwise.
    """
    settings = read_settings(**options)
    if func is None:
        return lambda func: kernel(func, **options)
    return ThreadKernel(_ThreadDefinition(source.plain_function(func, "@tile_dsl.kernel")), settings)
