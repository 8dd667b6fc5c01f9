"""Traces a formula's function for the ranks and dtypes of one call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tile_dsl.formulas.graph.arithmetic import working_type
from tile_dsl.formulas.graph.formula import Formula, Requirement, Store, live, spelled
from tile_dsl.formulas.graph.nodes import ZERO, Index, Node, Reduce, loads_in, scalar, size, walk
from tile_dsl.formulas.graph.sizes import Sizes, Values, evaluate
from tile_dsl.formulas.tracing import declarations
from tile_dsl.formulas.tracing.interpreter import Interpreter
from tile_dsl.formulas.tracing.recorder import Recorder, Variable
from tile_dsl.formulas.tracing.scopes import Scope
from tile_dsl.formulas.tracing.spellings import with_temporaries_inlined
from tile_dsl.formulas.tracing.values import Term, View, recording
from tile_dsl.frontend import source
from tile_dsl.frontend.signature import Definition
from tile_dsl.ir.dtypes import DType, float64
from tile_dsl.ir.errors import ProgramError, TileError


class Kind(NamedTuple):
    """Of a run-time argument. A tensor has, for each axis, whether that is empty; a scalar has None."""

    dtype: DType
    empty_axes: tuple[bool, ...] | None


class Trace(NamedTuple):
    """`sizes` has the questions that the trace asked."""

    formula: Formula
    sizes: Sizes
    requirements: tuple[Requirement, ...]

    def check(self, values: Values) -> None:
        for tensor, axis, last, other, location in self.requirements:
            actual, needed = evaluate(tensor.shape[axis], values), evaluate(last, values) + 1
            if type(actual) is type(needed) is int and actual < needed:
                shape = tuple(evaluate(each, values) for each in tensor.shape)
                message = (
                    f"{'Argument ' * (tensor.origin == 'input')}`{tensor.name}` has shape {shape}, but this needs "
                    f"{needed} elements along its axis {axis}, since axis {other.label[1]} of `{other.label[0]}` "
                    f"has {values[other]}."
                )
                raise TileError(message, location, "Check the shapes, and the order of the arguments.")


def trace(
    definition: Definition, kinds: Mapping[str, Kind | None], constants: Mapping[str, Any], values: Values
) -> Trace:
    interpreter, sizes = Interpreter(), Sizes(values)
    is_wide = any(kind and kind.dtype is float64 and kind.empty_axes is not None for kind in kinds.values())
    recorder = Recorder(sizes, lambda: interpreter.locate() or definition.location, is_wide)
    scope = Scope(definition.file, source.visible_names(definition.function), dict(constants))
    parameters: list[Node] = []
    inputs: list[Variable] = []
    token = recording.set(recorder)
    try:
        for item in (item for item in definition.parameters if item.kind != "constant"):
            if (kind := kinds[item.name]) is None:
                scope.names[item.name] = None
            elif kind.empty_axes is None:
                parameters.append(scalar(spelled(item.name), working_type(kind.dtype)))
                scope.names[item.name] = Term(parameters[-1], kind.dtype)
            else:
                shape = tuple(
                    ZERO if is_empty else size(item.name, axis) for axis, is_empty in enumerate(kind.empty_axes)
                )
                inputs.append(Variable(shape, kind.dtype, "input", item.location, item.name))
                parameters.append(recorder.state_of(inputs[-1]))
                view = View(inputs[-1])
                declarations.declare(view, item.annotation, scope)
                scope.names[item.name] = view if item.kind == "tensor" else view[()]
        recorder.taken |= kinds.keys()
        outputs = tuple(map(recorder.state_of, _returned(definition, interpreter.run(definition.node, scope))))
        written = tuple(state for each in inputs if (state := recorder.state_of(each)).origin == "store")
        results = *outputs, *written
        stores = live(with_temporaries_inlined(recorder.finished(), results, recorder.cast), results)
    finally:
        recording.reset(token)
    for output in outputs:
        if output.origin == "empty" and ZERO not in output.shape:
            raise ProgramError(f"Nothing is stored to `{output.name}`.", definition.return_location, "Store to it.")
    if not outputs and not written and recorder.stores:
        raise ProgramError(
            "This formula returns nothing, and writes no argument.", definition.location, "Add `return`."
        )
    formula = Formula(definition.node.name, tuple(parameters), stores, outputs, written, recorder.is_wide)
    formula = replace(formula, given=frozenset(recorder.taken), windows=_windows(stores), names=recorder.names)
    return Trace(replace(formula, location=definition.location), sizes, tuple(recorder.requirements.values()))


def _returned(definition: Definition, result: Any) -> list[Variable]:
    items = list(result) if isinstance(result, tuple | list) else [] if result is None else [result]
    made = [item.variable for item in items if isinstance(item, View) and not item.subscripts]
    if len({id(variable) for variable in made if variable.origin != "input"}) != len(items):
        message = "A formula returns tensors that it made with T.empty or T.zeros, each once, and nothing else."
        remedy = "Arguments are written in place. Store a number to a tensor: `Y = T.empty((), ...)`, `Y[()] = value`."
        raise ProgramError(message, definition.return_location, remedy)
    return made


def _windows(stores: tuple[Store, ...]) -> frozenset[Node]:
    """The sizes over which a reduction shifts another index, unless a store's loop runs over them too."""
    nodes = list(walk(root for store in stores for root in store.roots))
    summed = {index for node in nodes if isinstance(node, Reduce) for index in node.opened.indices}
    shifting = (s.uses for load in loads_in(nodes) for s in load.subscripts if s.op == "+" and len(s.uses) > 1)
    found: set[Index] = {index for indices in shifting for index in indices & summed}
    looped = {index.stop for store in stores for index in store.indices}
    return frozenset(index.stop for index in found if index.stop.op == "size" and index.stop not in looped)
