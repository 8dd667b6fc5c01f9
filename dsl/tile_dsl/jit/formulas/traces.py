"""The traces of one formula, and finding the one that fits a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from tile_dsl.compat import dynamo
from tile_dsl.compat.environment import target_override
from tile_dsl.formulas.graph.arithmetic import working_type
from tile_dsl.formulas.graph.formula import Formula, spelled
from tile_dsl.formulas.graph.nodes import scalar, size
from tile_dsl.formulas.graph.sizes import Values
from tile_dsl.formulas.tracing.tracer import Kind, Trace, trace
from tile_dsl.frontend.scalar_types import find_dtype, to_dtype, torch_dtype
from tile_dsl.frontend.signature import Parameter
from tile_dsl.ir.errors import TileError
from tile_dsl.jit.constants import serialise
from tile_dsl.jit.formulas.plans import Chooser, Derivation, Tensors, device_of, on_one_device, shape_of
from tile_dsl.jit.variants import Variant, Variants
from tile_dsl.library.fingerprints import guard_graph
from tile_dsl.runtime.stack import call_with_room

Kinds = tuple[Kind | None, ...]
_REMEMBERED_TRACES = 256


class Traced(NamedTuple):
    trace: Trace
    root: Derivation
    is_current: Callable[[], bool]
    token: int  # of its content


class Call(NamedTuple):
    """`numbers` are the sizes of the tensors and the values of the scalars, in the order of the parameters."""

    kinds: Kinds
    numbers: list[Any]
    tensors: list[torch.Tensor]


class Traces(Variants):
    chooser: Chooser | None = None
    latest: tuple[Traced, Values, torch.device] | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._traces: dict[Any, list[Traced]] = {}

    def circumstances(self, *run_time: Any) -> Any:
        device = next((value.device for value in run_time if isinstance(value, torch.Tensor)), None)
        integers = tuple(value for value in run_time if isinstance(value, int | np.integer))
        return device, target_override(), torch.are_deterministic_algorithms_enabled(), integers

    def call_of(self, run_time: Sequence[Any]) -> Call:
        kinds, numbers, tensors = list[Kind | None](), list[Any](), list[torch.Tensor]()
        for parameter, value in zip(self.run_time, run_time, strict=True):
            if isinstance(value, torch.Tensor):
                kinds.append(
                    Kind(_element_type(parameter, value), tuple(type(n) is int and not n for n in value.shape))
                )
                numbers += value.shape
                tensors.append(value)
            elif parameter.kind == "scalar":
                kinds.append(Kind(to_dtype(parameter.annotation), None))
                numbers.append(value)
            else:
                kinds.append(None)
        return Call(tuple(kinds), numbers, tensors)

    def values_of(self, kinds: Kinds, numbers: Sequence[Any]) -> Values:
        nodes = []
        for parameter, kind in zip(self.run_time, kinds, strict=True):
            if kind and kind.empty_axes is None:
                nodes.append(scalar(spelled(parameter.name), working_type(kind.dtype)))
            elif kind and kind.empty_axes:
                nodes += [size(parameter.name, axis) for axis in range(len(kind.empty_axes))]
        return dict(zip(nodes, numbers, strict=True))

    def traced(self, kinds: Kinds, values: Values, given: Mapping[str, Any], token: int | None = None) -> Traced:
        """Only the constants of `given` count. A `token` asks for that trace, even if what it read has changed."""
        names = [item.name for item in self.definition.parameters if item.kind == "constant"]
        known = self._traces.setdefault((kinds, *(serialise(given[name]) for name in names)), [])
        pinned = (each for each in known if each.token == token)
        usable = chain(pinned, (each for each in reversed(known) if each.is_current()))
        found = next((each for each in usable if each.trace.sizes.agree_with(values)), None)
        if found is None:
            constants, recording = self._prepared({name: given[name] for name in names})
            named = {item.name: kind for item, kind in zip(self.run_time, kinds, strict=True)}
            with recording.running():
                made = call_with_room(trace, self.definition, named, constants, values)
            made.sizes.values = {}
            self._check(made)
            root = Derivation(made.formula, self.settings, self.chooser)
            known.append(found := Traced(made, root, recording.checks().compiled(), _token(made.formula)))
            del known[:-_REMEMBERED_TRACES]
        return found

    def _check(self, made: Trace) -> None:
        formula, declared = made.formula, self.definition.results
        if undeclared := {tensor.name for tensor in formula.written} - self.written:
            remedy = f"Name the written parameters: `@tile_dsl.jit(writes={sorted(undeclared | self.written)})`."
            raise TileError(
                f"This writes `{min(undeclared)}`, but its op does not declare that.", formula.location, remedy
            )
        if declared is not None and len(declared) != len(formula.outputs):
            message = f"`{self.name}` seems to return {len(declared)} tensors, but returned {len(formula.outputs)}."
            raise TileError(
                message, self.definition.return_location, "Return them by name, at the end of the function."
            )

    def resolve(self, given: Mapping[str, Any]) -> tuple[Call, Values, Traced]:
        for item in (item for item in self.run_time if item.name not in given):
            raise TileError(f"A formula needs to see `{item.name}`.", item.location, "Pass it; a meta tensor will do.")
        call = self.call_of([given[item.name] for item in self.run_time])
        values = self.values_of(call.kinds, call.numbers)
        traced = self.traced(call.kinds, values, given)
        traced.trace.check(values)
        if all(type(number) in (int, float, bool) for number in call.numbers):
            self.latest = traced, values, device_of(call.tensors, self.settings.target)
        return call, values, traced

    def find(self, given: Mapping[str, Any], sizes: Mapping[str, Any] | None = None) -> Variant:
        for name in sizes or ():
            raise TileError(
                f"`{self.name}` has no parameter `{name}`.", remedy="A formula's sizes come from its tensors."
            )
        call, values, traced = self.resolve(given)
        plan = traced.root.plan_for(call.tensors, values)
        pairs = enumerate(zip(self.run_time, call.kinds, strict=True))
        floats = {
            at: scalar(spelled(item.name), working_type(kind.dtype))
            for at, (item, kind) in pairs
            if kind and kind.empty_axes is None
        }

        def run(*arguments: Any) -> list[torch.Tensor]:
            tensors = on_one_device([value for value in arguments if isinstance(value, torch.Tensor)])
            return plan.run(
                tensors, {**values, **{node: arguments[at] for at, node in floats.items()}} if floats else values
            )

        plan.kernel._is_current = traced.is_current
        return Variant(plan.kernel, run, run, True, traced.is_current)

    def fake(self, given: Mapping[str, Any]) -> list[torch.Tensor]:
        call, values, traced = self.resolve(given)
        self.guard(given)
        return self.fake_outputs(traced.root, call.tensors, values)

    def guard(self, given: Mapping[str, Any]) -> None:
        if dynamo.is_making_graph():
            guard_graph(
                self.name,
                partial(
                    self.reads,
                    {item.name: given[item.name] for item in self.definition.parameters if item.kind == "constant"},
                ),
            )

    def fake_outputs(self, derivation: Derivation, tensors: Tensors, values: Values) -> list[torch.Tensor]:
        device = device_of(tensors, self.settings.target)
        outputs = derivation.formula.outputs
        return [torch.empty(shape_of(each, values), dtype=torch_dtype(each.dtype), device=device) for each in outputs]


def _token(formula: Formula) -> int:
    stores = [store.canonical() for store in formula.stores]
    nodes = *formula.outputs, *(node for store in stores for node in (store.target, *store.roots))
    return hash((*(node.order for node in nodes), *(store.kind == "set" for store in stores), formula.is_wide))


def _element_type(parameter: Parameter, tensor: torch.Tensor) -> Any:
    if (dtype := find_dtype(tensor.dtype)) is None:
        raise TileError(
            f"Argument `{parameter.name}` is {tensor.dtype}, which is not supported.", parameter.location, "Convert it."
        )
    return dtype
