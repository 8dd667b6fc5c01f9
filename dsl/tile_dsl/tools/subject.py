"""The one program that a tool is asked about, from a kernel of any style and the arguments that choose its variant."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch

from tile_dsl.autotuner.settings import constants_of
from tile_dsl.autotuner.tuned import Tuned
from tile_dsl.backends.cuda.context import VECTOR_BYTES
from tile_dsl.backends.interface import Assumptions, Options
from tile_dsl.frontend.scalar_types import torch_dtype
from tile_dsl.frontend.tracer import PrimFunc
from tile_dsl.ir.errors import TileError, UnknownKeywordError
from tile_dsl.ir.evaluate import NotEvaluable, evaluate
from tile_dsl.ir.expr import Buffer, Var, known_int
from tile_dsl.ir.stmt import Program
from tile_dsl.ir.visit import variables
from tile_dsl.jit.eager import EagerKernel
from tile_dsl.jit.factory import KernelFactory
from tile_dsl.jit.formulas.kernel import FormulaKernel
from tile_dsl.jit.kernel import JITKernel
from tile_dsl.jit.per_thread import ConfiguredKernel, ThreadKernel
from tile_dsl.jit.shapes import bind_sizes
from tile_dsl.runtime.executable import Executable
from tile_dsl.targets.architectures import architecture_named
from tile_dsl.targets.selection import Target, gpu_target, parse_target, requested_target, resolve_target

_WITHOUT_A_GPU = "sm_90a"
_WHAT_IS_TAKEN = (
    "Pass a function under @tile_dsl.jit, a compiled kernel, a @T.prim_func, or a function that returns one."
)


@dataclass(frozen=True)
class Subject:
    """`given` holds the run-time arguments that are at hand, and `sizes` the run-time integers that are known."""

    kernel: JITKernel
    given: Mapping[str, Any]
    sizes: Mapping[Var, int]

    @property
    def program(self) -> Program:
        return self.kernel.program

    @property
    def name(self) -> str:
        return self.kernel._operator.stem

    @property
    def options(self) -> Options:
        return self.kernel._executable.options

    @property
    def unknown_sizes(self) -> list[Var]:
        """The run-time integers that are not among `sizes`."""
        integers = (item for item in (*self.program.parameters, *self.program.symbols) if isinstance(item, Var))
        return [var for var in integers if var.dtype.is_integer and var not in self.sizes]

    def cuda_target(self, asked: str | None) -> Target:
        return cuda_target(asked, self.kernel._target)

    def open_target(self, asked: str | None) -> Target | None:
        """The target "auto", if a call would leave the choice of back end to the build."""
        if str(asked).startswith("sm_"):
            return None
        requested = requested_target(asked or self.kernel._target)
        target = resolve_target(requested) if requested is None or requested.kind == "auto" else requested
        return target if target.kind == "auto" else None

    def assumptions(self, target: Target) -> Assumptions:
        """Those of the usual build, but for tensors whose known strides rule it out."""
        _, usual = Executable(self.program, self.options, target)._usual_build()

        def is_aligned(tensor: Buffer) -> bool:
            strides = [s for s in tensor.strides[:-1] if known_int(s) is None and variables(s) <= self.sizes.keys()]
            return all(evaluate(stride, self.sizes) * tensor.dtype.bytes % VECTOR_BYTES == 0 for stride in strides)

        pairs = zip(usual.aligned, self.program.tensors, strict=True)
        return replace(usual, aligned=tuple(usually and is_aligned(tensor) for usually, tensor in pairs))

    def arguments(self, device: str) -> list[Any]:
        """All run-time arguments. Tensors that were not given are made up: random floats, and integers of zero."""
        return [self._argument(parameter, device) for parameter in self.kernel._inputs]

    def _argument(self, parameter: Buffer | Var, device: str) -> Any:
        given = self.given.get(parameter.name)
        if given is not None and not getattr(given, "is_meta", False):
            return given
        if isinstance(parameter, Var):
            raise TileError(f"`{self.name}` cannot run without `{parameter.name}`.", remedy=_give([parameter]))
        try:
            shape, strides = ([evaluate(e, self.sizes) for e in part] for part in (parameter.shape, parameter.strides))
        except NotEvaluable:
            unknown = sorted(variables(*parameter.shape, *parameter.strides) - self.sizes.keys(), key=lambda v: v.name)
            message = f"`{parameter.name}` was not given, and has sizes that are not known."
            raise TileError(message, parameter.location, _give(unknown)) from None
        span = all(shape) * (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))
        memory = (torch.randn if parameter.dtype.is_float else torch.zeros)(span, device=device)
        return memory.to(torch_dtype(parameter.dtype)).as_strided(shape, strides)


def cuda_target(asked: str | None, own: str | None) -> Target:
    """What is asked for; else the kernel's or TILE_TARGET's architecture, this machine's, or Hopper's."""
    target = parse_target(f"cuda:{asked}" if str(asked).startswith("sm_") else asked)
    if target is not None and target.kind not in ("auto", "cuda", "emulator"):
        remedy = 'Name an NVIDIA architecture, as in "cuda:sm_80". No GPU is needed.'
        raise TileError(f"This shows what the CUDA back end does, and cannot for {target}.", remedy=remedy)
    choices = [target, requested_target(own)]
    if torch.cuda.is_available() and not any(choice and choice.architecture for choice in choices):
        choices.append(gpu_target(torch.cuda.current_device()))
    names = (choice.architecture for choice in choices if choice and choice.architecture.startswith("sm_"))
    return Target("cuda", architecture_named(next(names, _WITHOUT_A_GPU)).name)


def _give(missing: Sequence[Var]) -> str:
    return f"Add {', '.join(f'{var.name}=...' for var in missing)}."


def find_subject(kernel: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Subject:
    """Keywords that the kernel's function does not take are run-time arguments, or T.dynamic sizes."""
    if isinstance(kernel, Subject):
        return kernel
    if isinstance(kernel, Tuned):
        return find_subject(kernel.jit_impl, arguments, _untuned(kernel, tuple(arguments), dict(keywords)))
    if isinstance(kernel, PrimFunc):
        kernel = JITKernel(kernel)
    if isinstance(kernel, JITKernel):
        return _of_compiled(kernel, arguments, keywords)
    if isinstance(kernel, ConfiguredKernel):
        return _of_eager(kernel._kernel, (*kernel._launch, *arguments), dict(keywords))
    if isinstance(kernel, ThreadKernel):
        name = kernel._operator.stem
        remedy = f"Pass `{name}[grid, block]`; on the command line, add --grid and --block."
        raise TileError(f"`{name}` needs a grid and a block.", remedy=remedy)
    if isinstance(kernel, FormulaKernel):  # its forward program
        _, (plan, *_), values = kernel.plans(
            arguments, dict(keywords), cuda_target(None, kernel._variants.settings.target)
        )
        return find_subject(plan.kernel, plan.meta_arguments(values), {})
    if isinstance(kernel, EagerKernel):
        return _of_eager(kernel, arguments, dict(keywords))
    if not isinstance(kernel, KernelFactory | FunctionType | MethodType | partial):
        raise TileError(f"A {type(kernel).__name__} is not a tile kernel.", remedy=_WHAT_IS_TAKEN)
    return _of_factory(kernel, arguments, keywords)


def _untuned(kernel: Tuned, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """Looking starts no search: the first configuration fills in what is neither given nor has a default."""
    given = kernel._given(arguments, keywords)
    missing = [name for name in kernel._tunable if name not in given and not kernel._has_default(name)]
    first = constants_of(kernel._configs_for(arguments, keywords)[0]) if missing else {}
    return keywords | {name: first[name] for name in missing if name in first}


def _of_factory(factory: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Subject:
    signature, name = inspect.signature(factory), getattr(factory, "__name__", "the function")
    takes_all = any(item.kind == item.VAR_KEYWORD for item in signature.parameters.values())
    constants = {key: value for key, value in keywords.items() if takes_all or key in signature.parameters}
    try:
        signature.bind(*arguments, **constants)
    except TypeError as error:
        raise TileError(f"Cannot call `{name}`: {error}.", remedy=f"Its parameters are {signature}.") from None
    made = factory(*arguments, **constants)
    if not isinstance(made, PrimFunc | JITKernel | EagerKernel):
        raise TileError(f"`{name}` returned a {type(made).__name__}, not a tile kernel.", remedy=_WHAT_IS_TAKEN)
    return find_subject(made, (), {key: value for key, value in keywords.items() if key not in constants})


def _of_eager(kernel: EagerKernel, arguments: Sequence[Any], keywords: dict[str, Any]) -> Subject:
    sizes: dict[str, Any] = {}
    while True:
        try:
            compiled = kernel.compile(*arguments, **keywords)
            break
        except UnknownKeywordError as error:  # only a trace tells a T.const from a T.dynamic
            sizes[error.keyword] = keywords.pop(error.keyword)
    values = kernel._defaults | dict(zip(kernel._positional, arguments, strict=False)) | keywords
    return _of_compiled(compiled, (), {name: values[name] for name in compiled._names if name in values} | sizes)


def _of_compiled(kernel: JITKernel, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Subject:
    name, symbols = kernel._operator.stem, {symbol.name: symbol for symbol in kernel.program.symbols}
    remedy = f"Its run-time arguments and sizes are {', '.join([*kernel._names, *symbols]) or 'none'}."
    if len(arguments) > len(kernel._names):
        raise TileError(f"`{name}` takes {len(kernel._names)} arguments, not {len(arguments)}.", remedy=remedy)
    for key in sorted(keywords.keys() - {*kernel._names, *symbols}):
        raise TileError(f"`{name}` has no parameter or size named `{key}`.", remedy=remedy)
    given = dict(zip(kernel._names, arguments, strict=False)) | dict(keywords)
    at_hand = [item for item in kernel._inputs if given.get(item.name) is not None]
    for item in at_hand:
        value = given[item.name]
        if isinstance(item, Buffer) and not isinstance(value, torch.Tensor):
            remedy = f"Pass one, or leave it out. On the command line, write {item.name}={item.dtype}[...]."
            raise TileError(f"`{item.name}` must be a tensor, not {value!r}.", item.location, remedy)
    sizes = bind_sizes(at_hand, [given[item.name] for item in at_hand])
    for key in sorted(keywords.keys() & symbols.keys() - set(kernel._names)):
        value = keywords[key]
        if type(value) is not int or value < 0:
            raise TileError(f"The size `{key}` is {value!r}.", remedy="Give an integer that is not negative.")
        if sizes.setdefault(symbols[key], value) != value:
            remedy = "Leave one of them out."
            raise TileError(f"`{key}` is given as {value}, but a tensor has {sizes[symbols[key]]}.", remedy=remedy)
    return Subject(kernel, given, {var: int(value) for var, value in sizes.items() if isinstance(value, int)})
