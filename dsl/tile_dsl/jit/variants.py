"""The programs of one eager-style kernel: tracing for new arguments, and finding the trace that fits old ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from tile_dsl.analysis.effects import own_effects, written_operands
from tile_dsl.compat import dynamo
from tile_dsl.frontend.arguments import Probe
from tile_dsl.frontend.scalar_types import torch_dtype, type_of_argument
from tile_dsl.frontend.signature import Definition
from tile_dsl.frontend.source import here
from tile_dsl.frontend.tracer import Trace, trace
from tile_dsl.frontend.values import constant
from tile_dsl.ir.errors import TileError, UnknownKeywordError
from tile_dsl.ir.printer import format_program
from tile_dsl.ir.stmt import Program
from tile_dsl.ir.visit import walk
from tile_dsl.jit.constants import plain, serialise
from tile_dsl.jit.kernel import JITKernel, Origin
from tile_dsl.jit.options import Settings
from tile_dsl.jit.reads import Checks, Recording
from tile_dsl.jit.shapes import fake_outputs
from tile_dsl.jit.tables import ListSpec, run_with_tables
from tile_dsl.library.fingerprints import guard_graph
from tile_dsl.library.gradients import Gradient
from tile_dsl.library.schema import tensors_in


@dataclass(frozen=True)
class Variant:
    """`run` takes all of the function's run-time arguments, whether or not this trace uses them. `run_any` also
    takes lists of tensors, and 0-d tensors for floats.

    `is_current` says whether the Python state that the trace read is unchanged.
    """

    kernel: JITKernel
    run: Callable[..., list[torch.Tensor]]
    run_any: Callable[..., list[torch.Tensor]]
    depends_on_strides: bool
    is_current: Callable[[], bool]


class Variants:
    circumstances: Callable[..., Any] | None = None  # what else, of the run-time arguments, decides the variant

    def __init__(
        self, definition: Definition, settings: Settings, name: str, written: set[str], gradient: Gradient
    ) -> None:
        self.definition, self.settings, self.name = definition, settings, name
        self.written, self.gradient = written, gradient
        self.run_time = [parameter for parameter in definition.parameters if parameter.kind != "constant"]
        # By constants, dtypes and ranks; then by the sizes that the trace looked at; then by their values.
        self._found: dict[Any, dict[tuple[Probe, ...], dict[tuple[int, ...], Variant]]] = {}

    def find(self, given: Mapping[str, Any], sizes: Mapping[str, Any] | None = None) -> Variant:
        sizes = {name: constant(size, f"The size `{name}`", least=0) for name, size in (sizes or {}).items()}
        family = self._found.setdefault((self._family(given), *sorted(sizes.items())), {})
        for probes, variants in list(family.items()):
            if (variant := variants.get(_measure(probes, given))) is not None and variant.is_current():
                return variant
        given, recording = self._prepared(given)
        with recording.running():
            traced = trace(self.definition, self.definition.parameters, given, dict(sizes))
        for name in sizes.keys() - traced.builder.size_names:
            error = UnknownKeywordError(
                f"`{self.name}` has no parameter or T.const named `{name}`.", here(), "Check its spelling."
            )
            error.keyword = name
            raise error
        probes, program = tuple(sorted(traced.probes)), traced.program()
        variants, measured = family.setdefault(probes, {}), _measure(probes, given)
        is_current, stale = recording.checks().compiled(), variants.get(measured)
        if stale is not None and stale.kernel._text == format_program(program):  # the change did not reach it
            variant = replace(stale, is_current=is_current)
        else:
            variant = self._variant(traced, program, given, is_current)
        variants[measured], variant.kernel._is_current = variant, is_current
        return variant

    def _prepared(self, given: Mapping[str, Any]) -> tuple[Mapping[str, Any], Recording]:
        parameters = [item for item in self.definition.parameters if item.kind == "constant" and item.name in given]
        constants = {item.name: plain(given[item.name]) for item in parameters}
        return {**given, **constants}, Recording(self.definition, constants)

    def reads(self, constants: Mapping[str, Any]) -> Checks:
        """What a trace on these constants would read."""
        return self._prepared(constants)[1].checks()

    def _family(self, given: Mapping[str, Any]) -> tuple[Any, ...]:
        parts: list[Any] = []
        for parameter in self.definition.parameters:
            value = given.get(parameter.name)
            if parameter.kind == "constant":
                parts.append(serialise(value))
            elif parameter.is_list:
                parts.append(value[0].dtype if value else None)
            elif parameter.kind == "tensor":
                if value is not None and not isinstance(value, torch.Tensor):
                    message = f"Argument `{parameter.name}` must be a tensor, not a {type(value).__name__}."
                    raise TileError(message, parameter.location, "Check the order of the arguments.")
                parts.append(parameter.name in given if value is None else (value.dtype, value.ndim))
            elif parameter.annotation is None:
                parts.append(type_of_argument(value))
        return tuple(parts)

    def _variant(
        self, traced: Trace, program: Program, given: Mapping[str, Any], is_current: Callable[[], bool]
    ) -> Variant:
        self._check_writes(program, traced)
        self._check_results(traced)
        constants = {item.name: given[item.name] for item in self.definition.parameters if item.kind == "constant"}
        unused = {item.name: None for item in self.run_time if item.name not in traced.inputs}
        gradient = self.gradient.child(tuple((item.name, item.kind == "tensor") for item in self.run_time))
        kernel = JITKernel._of(program, self.settings, Origin(self.name, gradient, constants | unused))
        positions = [position for position, item in enumerate(self.run_time) if item.name in traced.inputs]

        written, lists = written_operands(program), {}
        for at, (name, buffer) in enumerate(traced.inputs.items()):
            if (item := traced.lists.get(name)) is not None:
                like = None if item.kind.like is None else list(traced.inputs).index(item.kind.like)
                lists[at] = ListSpec(
                    name, torch_dtype(item.kind.dtype), item.kind.shape, like, buffer in written, item.location
                )

        def run(*arguments: Any) -> list[torch.Tensor]:
            return kernel._launch_op([arguments[position] for position in positions] if unused else arguments)

        def run_any(*arguments: Any) -> list[torch.Tensor]:
            used = [arguments[position] for position in positions]
            return run_with_tables(kernel._run, lists, used) if lists else kernel._run(used)

        depends_on_strides = any(field == "stride" for _, field, _ in traced.probes)
        return Variant(
            kernel, run if unused or kernel._written else kernel.launch, run_any, depends_on_strides, is_current
        )

    def _check_writes(self, program: Program, traced: Trace) -> None:
        undeclared = {item: name for name, item in traced.inputs.items() if name not in self.written}
        for stmt in walk(program.launches):
            for buffer in {program.owner(changed) for changed in own_effects(stmt).changed} & undeclared.keys():
                names = sorted(self.written & traced.inputs.keys() | {undeclared[buffer]})
                raise TileError(
                    f"This writes `{undeclared[buffer]}`, but the op of `{self.name}` does not declare that.",
                    stmt.location,
                    f"Name the written parameters: `@tile_dsl.jit(writes={names})`.",
                )

    def _check_results(self, traced: Trace) -> None:
        declared = self.definition.results
        if declared is not None and len(declared) != len(traced.outputs):
            raise TileError(
                f"`{self.name}` seems to return {len(declared)} tensors, but returned {len(traced.outputs)}.",
                self.definition.return_location,
                "Return the T.empty tensors by name, at the end of the function.",
            )

    def fake(self, given: Mapping[str, Any]) -> list[torch.Tensor]:
        """Runs the code outside T.Kernel. Sizes stay symbolic unless that code needs true Python integers."""
        given, recording = self._prepared(given)
        with recording.running():
            try:
                traced = trace(self.definition, self.definition.parameters, given, {}, "symbolic")
            except (TileError, TypeError, AttributeError):
                traced = trace(self.definition, self.definition.parameters, given, {}, "specialised")
        self._check_results(traced)
        tensors = tensors_in(given[item.name] for item in self.run_time if item.kind == "tensor")
        if dynamo.is_making_graph():
            # The op checks the rest whenever it runs. But on a GPU it may be replayed, as part of a CUDA graph.
            may_replay = any(tensor.is_cuda for tensor in tensors) if tensors else torch.cuda.is_available()
            guard_graph(self.name, partial(recording.checks, shapes_only=not may_replay))
        return fake_outputs(
            [output.buffer for output in traced.outputs],
            traced.builder.solved_sizes | traced.builder.symbolic_sizes,
            tensors,
            self.settings.target,
        )


def _measure(probes: tuple[Probe, ...], given: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(
        given[name].shape[axis] if field == "shape" else given[name].stride(axis) for name, field, axis in probes
    )
