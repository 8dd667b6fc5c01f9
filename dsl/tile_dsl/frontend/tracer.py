"""Runs a rewritten function and assembles the program that it describes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tile_dsl.checks.pipeline import check_symbols, checked
from tile_dsl.checks.unwritten import check_unwritten
from tile_dsl.compat import dialect
from tile_dsl.frontend import pickling
from tile_dsl.frontend.arguments import Argument, ListArgument, Probe, Retrace, TensorListType, TensorType
from tile_dsl.frontend.builder import Builder, Mode, NoKernel, building
from tile_dsl.frontend.elements.formats import CodedParameter, passed_type
from tile_dsl.frontend.missing import Unavailable
from tile_dsl.frontend.scalar_types import find_dtype, find_format, type_of_argument
from tile_dsl.frontend.signature import Definition, Parameter
from tile_dsl.frontend.source import plain_function, refuse, run_traced
from tile_dsl.frontend.tensors import Tensor
from tile_dsl.frontend.values import Value, describe
from tile_dsl.frontend.variables import VariableType
from tile_dsl.frontend.views.aliases import resolve_aliases
from tile_dsl.ir.errors import Location, ProgramError
from tile_dsl.ir.expr import Buffer, Var
from tile_dsl.ir.printer import format_program
from tile_dsl.ir.sizes import bare_sizes, given_sizes
from tile_dsl.ir.stmt import Launch, Program
from tile_dsl.utils.parameters import KernelParam


@dataclass
class Trace:
    """A finished run of a kernel's function. `probes` are the sizes and strides of arguments that it depended on."""

    definition: Definition
    builder: Builder
    inputs: dict[str, Buffer | Var]
    outputs: list[Tensor]
    probes: set[Probe]
    lists: dict[str, ListArgument]

    def program(self) -> Program:
        builder, definition = self.builder, self.definition
        launches = tuple(stmt for stmt in builder.frame.statements if isinstance(stmt, Launch))
        if not launches:
            remedy = "Put its work in `with T.Kernel(blocks, threads=...):`."
            raise NoKernel(f"`{definition.node.name}` launches nothing.", definition.location, remedy)
        for expand in builder.expansions:
            launches = tuple(map(expand, launches))
        inputs = (*self.inputs.values(), *(item.total for item in self.lists.values()))
        parameters = (*inputs, *(output.buffer for output in self.outputs))
        unbound = {*parameters, *builder.unknown_sizes}
        named = (*bare_sizes(parameters), *given_sizes(inputs))
        symbols = tuple(dict.fromkeys(size for size in named if size not in unbound))
        outputs = tuple(range(len(inputs), len(parameters)))
        name = definition.function.__name__
        program = Program(name, parameters, symbols, launches, outputs, tuple(builder.scratch), definition.location)
        program = replace(
            program, fast_math=builder.fast_math, flags=builder.flags, requirements=tuple(builder.requirements)
        )
        return checked(resolve_aliases(builder, program))


def trace(
    definition: Definition,
    parameters: Sequence[Parameter],
    given: Mapping[str, Any],
    sizes: dict[str, Any] | None,
    mode: Mode = "program",
) -> Trace:
    """`given` holds every constant, and those tensors that are at hand: None for one that is left out."""
    probes: set[Probe] = set()
    carried: dict[tuple[str, int], set[VariableType]] | None = {} if definition.carries_values else None
    bound_threads: dict[Location | None, list[int]] = {}
    while True:
        with building(Builder(sizes, mode)) as builder:
            builder.bound_threads = bound_threads
            builder.carried, builder.is_tilelang = carried, dialect.is_tilelang(definition.function.__globals__)
            try:
                stand_ins = [_stand_in(builder, parameter, given, probes) for parameter in parameters]
                result = run_traced(definition.traced, tuple(map(_as_seen, stand_ins)))
            except Retrace:
                continue
            except RecursionError:
                remedy = "Give each recursive macro or helper a constant base case, and shorten long chains."
                raise ProgramError("Tracing went deeper than Python's stack.", definition.location, remedy) from None
            inputs: dict[str, Buffer | Var] = {}
            for parameter, item in zip(parameters, stand_ins, strict=True):
                if isinstance(item, Argument) and item.tensor is not None:
                    inputs[parameter.name] = item.tensor.buffer
                elif parameter.kind == "scalar":
                    inputs[parameter.name] = item.var if isinstance(item, CodedParameter) else item.use()
            outputs = list(result) if isinstance(result, tuple | list) else [] if result is None else [result]
            _check_outputs(definition, builder, outputs)
            lists = {item.name: item for item in stand_ins if isinstance(item, ListArgument) and item.name in inputs}
            return Trace(definition, builder, inputs, outputs, probes, lists)


def _as_seen(item: Any) -> Any:
    """An argument that the signature has declared is already a tensor, or a list of them."""
    if not isinstance(item, Argument) or item.tensor is None:
        return item
    return item.declared if isinstance(item, ListArgument) else item.tensor


def _stand_in(builder: Builder, parameter: Parameter, given: Mapping[str, Any], probes: set[Probe]) -> Any:
    name = parameter.name
    if parameter.kind == "scalar":
        dtype = parameter.annotation or type_of_argument(given.get(name))
        var, format = Var(name, passed_type(dtype)), find_format(dtype)
        builder.symbolic_sizes[var] = given.get(name)
        return CodedParameter(var, format) if format else Value(var)
    if parameter.kind == "constant":
        return given[name]
    if name in given and given[name] is None:
        builder.has_absent_tensors = True
        return None
    argument = ListArgument(name, given.get(name, ())) if parameter.is_list else Argument(name, given.get(name), probes)
    if isinstance(parameter.annotation, TensorType | TensorListType):
        argument.declare(parameter.annotation, parameter.location)
    elif not parameter.in_body:
        argument.declare_as_given(parameter.location)
    return argument


def _check_outputs(definition: Definition, builder: Builder, outputs: list[Any]) -> None:
    made = {id(tensor): tensor for tensor in builder.outputs}
    for output in outputs:
        if made.pop(id(output), None) is None:
            raise ProgramError(
                f"A kernel returns each T.empty tensor once and nothing else, but this returns {describe(output)}.",
                definition.return_location,
                "Arguments are written in place, and need not be returned.",
            )
    for tensor in made.values():
        remedy = "Return it, or use T.alloc_global for scratch space."
        raise ProgramError(f"The output `{tensor.name}` is not returned.", tensor.buffer.location, remedy)


def with_outputs(program: Program, out_idx: int | Sequence[int] | None) -> Program:
    """Marks the parameters that are allocated and returned, and checks that the rest determine every size."""
    positions: Sequence[Any] = out_idx if isinstance(out_idx, list | tuple) else [] if out_idx is None else [out_idx]
    if positions and program.outputs:
        raise ProgramError("`out_idx` conflicts with T.empty.", program.location, "Use one or the other.")
    count, outputs = len(program.parameters), list(program.outputs)
    for position in positions:
        is_valid = type(position) is int and -count <= position < count and position % count not in outputs
        if not is_valid or not isinstance(program.parameters[position], Buffer):
            raise ProgramError(
                f"`out_idx={out_idx!r}` must name distinct tensors among the {count} parameters of `{program.name}`.",
                program.location,
                "Give their positions; negative ones count from the end.",
            )
        outputs.append(position % count)
    program = replace(program, outputs=tuple(outputs))
    check_symbols(program)
    if positions:
        check_unwritten(program)
    return program


class PrimFunc:
    """A traced program: what @T.prim_func gives, and what `tile_dsl.compile` takes."""

    body = Unavailable("the TVM statements of a T.prim_func")

    def __init__(self, function: Callable[..., Any]) -> None:
        definition = Definition(plain_function(function, "@T.prim_func"))
        self.__name__, self.__qualname__ = function.__name__, function.__qualname__
        self.__module__ = function.__module__
        self.attrs: dict[str, Any] = {"global_symbol": function.__name__}
        self._traced: Program | NoKernel
        try:
            self._trace(definition)
        except NoKernel as error:
            if "Kernel" in definition.function.__code__.co_names:
                raise
            self._traced = error  # TileLang takes a function for the host, so its module must still import

    @property
    def program(self) -> Program:
        if isinstance(self._traced, NoKernel):
            raise self._traced
        return self._traced

    @property
    def params(self) -> list[KernelParam]:
        return [KernelParam.of(parameter) for parameter in self.program.parameters]

    @property
    def buffer_map(self) -> dict[KernelParam, KernelParam]:
        """Those of the `params` that are tensors, as they were declared: a packed one counts elements, not bytes."""
        tensors = (each for each in self.program.parameters if isinstance(each, Buffer))
        return {KernelParam.of(tensor): KernelParam.declared(tensor) for tensor in tensors}

    def _trace(self, definition: Definition) -> None:
        parameters = [_run_time(parameter) for parameter in definition.parameters]
        traced = trace(definition, parameters, {}, None)
        for parameter in parameters:
            if parameter.name not in traced.inputs:
                remedy = "Give it a shape with T.make_tensor, or remove it."
                raise ProgramError(f"The parameter `{parameter.name}` is never declared.", parameter.location, remedy)
        self._traced = traced.program()
        self.attrs |= traced.builder.attributes
        if outputs := self.program.outputs:
            self.attrs["tilelang_out_idx"] = [position - len(self.program.parameters) for position in outputs]

    @classmethod
    def _of(cls, program: Program) -> PrimFunc:
        traced = cls.__new__(cls)
        traced._traced, traced.__name__, traced.__qualname__ = program, program.name, program.name
        traced.attrs = {"global_symbol": program.name}
        return traced

    def with_attr(self, key: str, value: Any) -> PrimFunc:
        """A copy with one more of the `attrs`, which are labels. "global_symbol" names the kernel."""
        name = value if key == "global_symbol" else self.program.name
        labelled = PrimFunc._of(replace(self.program, name=name))
        labelled.attrs = {**self.attrs, key: value}
        return labelled

    def script(self) -> str:
        """The program as text."""
        return format_program(self.program)

    __str__ = script

    def __reduce__(self) -> tuple[Any, ...]:
        return PrimFunc._of, (pickling.stored(self.program),)

    def __tile_sources__(self) -> tuple[str]:
        return (self.script(),)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise refuse(f"`{self.__name__}` is a program, not a kernel.", "Call what `tile_dsl.compile(program)` returns.")


def _run_time(parameter: Parameter) -> Parameter:
    if parameter.is_list:
        remedy = "Write the kernel in the eager style, as a function of its tensors."
        raise ProgramError("A T.prim_func cannot take a list of tensors.", parameter.location, remedy)
    if parameter.kind != "constant":
        return parameter
    if find_dtype(parameter.annotation) is None and not find_format(parameter.annotation):
        remedy = "Annotate it with T.Tensor(shape, dtype) or a type such as T.int32; take constants from outside."
        raise ProgramError(
            f"The parameter `{parameter.name}` of a T.prim_func has no type.", parameter.location, remedy
        )
    return replace(parameter, kind="scalar")
