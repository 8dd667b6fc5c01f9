"""What `jit` makes of a formula: one op, and a second that runs its derivatives inside compiled graphs."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from tile_dsl.compat import dispatcher
from tile_dsl.formulas.graph.formula import spelled
from tile_dsl.formulas.graph.sizes import Values
from tile_dsl.formulas.tracing.tracer import Kind
from tile_dsl.frontend.signature import Definition
from tile_dsl.ir.dtypes import BY_NAME
from tile_dsl.ir.errors import TileError
from tile_dsl.jit.eager import EagerKernel
from tile_dsl.jit.formulas.autograd import differentiable
from tile_dsl.jit.formulas.listing import listing, plans_of
from tile_dsl.jit.formulas.plans import Chooser, Derivation, Plan, Tensors
from tile_dsl.jit.formulas.traces import Kinds, Traces
from tile_dsl.jit.options import Settings
from tile_dsl.library.aliases import before_writes, check_apart
from tile_dsl.library.gradients import Gradient
from tile_dsl.library.operator import Operator, is_plain_call
from tile_dsl.library.schema import CONSTANTS, Operand, Schema
from tile_dsl.targets.machines import describe_machine
from tile_dsl.targets.selection import Target, resolve_target

_FORMAT = 1  # of the text that names a derivative, which exported programs may hold


class FormulaKernel(EagerKernel):
    _variants_type = Traces
    _variants: Traces

    def __init__(self, definition: Definition, settings: Settings, chooser: Chooser | None = None) -> None:
        super().__init__(definition, settings)
        self._variants.chooser, self._derivatives = chooser, _Derivatives(self)

    def _adopt(self, operator: Operator) -> None:
        operator.gradient.derive = self._differentiable
        super()._adopt(operator)

    def tuned(self, chooser: Chooser) -> FormulaKernel:
        """Another kernel, for which `chooser` picks among each call's schedules."""
        settings = replace(self._variants.settings, name=f"{self._stem}_tuned")
        return FormulaKernel(self._definition, settings, chooser)

    def _differentiable(self, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        given, traces = self._named(arguments), self._variants
        call, values, traced = traces.resolve(given)
        traces.guard(given)
        formula = traced.root.formula

        def run(derivation: Derivation, tensors: Tensors) -> list[torch.Tensor]:
            if is_plain_call(*(each for each in tensors if each is not None)):
                return self._derivatives.run(derivation, tensors, values)
            return list(
                self._derivatives.dispatch(derivation, tensors, (call.kinds, traced.token), values, arguments[-1])
            )

        written = [given[tensor.name] for tensor in formula.written]
        for tensor, state in zip(written, formula.written, strict=True):
            if tensor.requires_grad and torch.is_grad_enabled() and dispatcher.base_of(tensor).is_leaf:
                message = f"`{self._stem}` writes `{state.name}`, a leaf tensor that requires a gradient."
                raise TileError(message, remedy="Call it under torch.no_grad(), or pass a clone.")
        check_apart(self._stem, [(state.name, given[state.name]) for state in formula.written])
        tensors = [before_writes(each, written) for each in call.tensors]
        places = [*range(len(formula.outputs)), *(state.name for state in formula.written)]
        constant = {at for at, place in enumerate(places) if place in self._operator.derivatives.constant_outputs}
        outputs = differentiable(traced.root.derived("functional") if written else traced.root, run, tensors, constant)
        for tensor, new in zip(written, outputs[len(formula.outputs) :], strict=True):
            tensor.copy_(new)
        return outputs[: len(formula.outputs)]

    def plans(
        self, arguments: Sequence[Any], keywords: dict[str, Any], target: Target | None = None
    ) -> tuple[Derivation, list[Plan], Values]:
        """The plans of a call on contiguous tensors: with no gradient, any that saves, and the backward pass."""
        traces = self._variants
        if arguments or keywords:
            traces.resolve(self._defaults | self._bind(tuple(arguments), keywords))
        if traces.latest is None:
            raise TileError(f"`{self._stem}` has not been called yet.", remedy="Pass the arguments of a call.")
        traced, values, device = traces.latest
        target = target or resolve_target(traces.settings.target, None if device.type == "meta" else device)
        return traced.root, plans_of(traced.root, describe_machine(target, device), values), values

    def get_tile_source(self, /, *arguments: Any, **keywords: Any) -> str:
        """The tile programs of a call, by default the latest, and of its backward pass, as a module that runs."""
        root, plans, _ = self.plans(arguments, keywords)
        return self.listing(root, plans)

    def listing(self, root: Derivation, plans: Sequence[Plan]) -> str:
        return listing(root, plans, self._defaults)

    def __repr__(self) -> str:
        return f"<tile formula {self._stem}{self._definition.signature}>"


class _Derivatives:
    """The `Implementation` of the second op. It takes sizes apart from tensors, since not all of those are saved."""

    _has_fake = _loops_under_vmap = True

    def __init__(self, kernel: FormulaKernel) -> None:
        self._kernel, public = kernel, kernel._operator
        floats = [replace(item, default=...) for item in public.schema.operands if item.is_float]
        self._floats = [item.name for item in floats]
        leading = Operand("tensors", "Tensor?[]"), Operand("integers", "SymInt[]"), Operand("derivative", "str")
        operands = *leading, *(replace(item, name=f"float_{at}") for at, item in enumerate(floats)), CONSTANTS
        names, identity = (
            [f"_{name}_derived" for name in public.names()],
            public.identity and (public.identity, "derived"),
        )
        self._operator = Operator(self, Schema(operands, None), Gradient(), False, names[0], lambda: names, identity)
        self._operator.define()

    def run(self, derivation: Derivation, tensors: Tensors, values: Values) -> list[torch.Tensor]:
        integers = (value for node, value in values.items() if not node.dtype.is_float)
        return derivation.run(tensors, values, self._kernel._variants.circumstances(*tensors, *integers))

    def dispatch(
        self, derivation: Derivation, tensors: Tensors, trace: tuple[Kinds, int], values: Values, constants: str
    ) -> Any:
        floats = {node.label: value for node, value in values.items() if node.dtype.is_float}
        integers = [
            (value if node.dtype.is_integer else int(value))
            for node, value in values.items()
            if not node.dtype.is_float
        ]
        text = json.dumps([_FORMAT, derivation.path, *trace])
        return self._operator.call(
            (list(tensors), integers, text, *(floats.get(spelled(name), 0.0) for name in self._floats), constants)
        )

    def _read(self, arguments: tuple[Any, ...]) -> tuple[Derivation, Values]:
        _, integers, text, *floats, constants = arguments
        (path, kinds, token), kernel = _parsed(text), self._kernel
        named, rest, numbers = dict(zip(self._floats, floats, strict=True)), iter(integers), []
        for item, kind in zip(kernel._variants.run_time, kinds, strict=True):
            if kind and kind.empty_axes is None:
                numbers.append(
                    named[item.name]
                    if kind.dtype.is_float
                    else next(rest)
                    if kind.dtype.is_integer
                    else bool(next(rest))
                )
            elif kind and kind.empty_axes:
                numbers += [next(rest) for _ in kind.empty_axes]
        values = kernel._variants.values_of(kinds, numbers)
        given = dict(zip(kernel._constants, kernel._decoded(constants), strict=True))
        traced = kernel._variants.traced(kinds, values, given, token)
        traced.trace.check(values)
        return traced.root.follow(path), values

    def _execute(self, *arguments: Any) -> list[torch.Tensor]:
        derivation, values = self._read(arguments)
        return self.run(derivation, arguments[0], values)

    def _fake(self, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        derivation, values = self._read(arguments)
        return self._kernel._variants.fake_outputs(derivation, arguments[0], values)

    def _named(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        return {item.name: value for item, value in zip(self._operator.schema.operands, arguments, strict=True)}

    def _guard_gradient(self, arguments: tuple[Any, ...]) -> None:
        """The public op has guarded all that the formula reads."""

    def __tile_sources__(self) -> Iterable[Any]:
        return self._kernel.__tile_sources__()


@lru_cache(maxsize=1024)
def _parsed(text: str) -> tuple[str, Kinds, int]:
    version, path, kinds, token = json.loads(text)
    if version != _FORMAT:
        raise TileError(
            f"This graph names a derivative in format {version}.", remedy="Use the version that exported it."
        )
    found = (kind and Kind(BY_NAME[kind[0]], None if kind[1] is None else tuple(kind[1])) for kind in kinds)
    return path, tuple(found), token
