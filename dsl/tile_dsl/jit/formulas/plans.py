"""A formula's derivatives, and the programs that each is scheduled into for the calls that it has met."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch

import tile_dsl.language as T
from tile_dsl.backends.interface import Options
from tile_dsl.compat.dialect import OWN_MEANING
from tile_dsl.formulas.derivatives.forward import tangent
from tile_dsl.formulas.derivatives.reverse import backward
from tile_dsl.formulas.derivatives.saving import Saving, functional, saving
from tile_dsl.formulas.emit.source import Source, write_source
from tile_dsl.formulas.graph.formula import Formula
from tile_dsl.formulas.graph.nodes import Tensor
from tile_dsl.formulas.graph.sizes import Sizes, Values, evaluate
from tile_dsl.frontend.scalar_types import torch_dtype
from tile_dsl.frontend.signature import Definition
from tile_dsl.frontend.tracer import trace
from tile_dsl.ir.errors import Remark, TileError
from tile_dsl.jit.kernel import JITKernel, Origin
from tile_dsl.jit.options import Settings
from tile_dsl.library.fingerprints import digest
from tile_dsl.library.gradients import Gradient
from tile_dsl.runtime.stack import call_with_room
from tile_dsl.targets.machines import Machine, describe_machine
from tile_dsl.targets.selection import device_type, resolve_target

Positions = tuple[int, ...]
Orders = tuple[tuple[str, Positions], ...]
Tensors = Sequence[torch.Tensor | None]
Chooser = Callable[[Sequence["Plan"], Tensors, Values], "Plan"]

_MOST_VARIANTS = 6
_REMEMBERED_CALLS = 1024


class Circumstances(NamedTuple):
    """All that a schedule depends on, but for sizes."""

    machine: Machine
    orders: Orders
    is_deterministic: bool


class Plan:
    """One program. It is traced when it is first needed."""

    def __init__(self, formula: Formula, source: Source, orders: Orders, settings: Settings) -> None:
        self.formula, self.source, self._settings = formula, source, settings
        permuted = {name: order for name, order in orders if order != tuple(sorted(order))}
        inputs: dict[Any, int] = {item: at for at, item in enumerate(formula.inputs)}
        parameters = [formula.parameters[at] for at in source.positions]
        self._parameters = [(item, inputs.get(item), permuted.get(getattr(item, "name", ""))) for item in parameters]

    @cached_property
    def kernel(self) -> JITKernel:
        options = self._settings.options
        options = replace(options, fast_math=options.fast_math or self.source.is_approximate)
        return _kernel_of(self.source.name, self.source.text, options, self._settings.target, self.source.remarks)

    def arguments(self, tensors: Tensors, values: Values) -> list[Any]:
        """The kernel's, from a tensor for each of the formula's inputs."""
        found = []
        for item, at, order in self._parameters:
            tensor = None if at is None else tensors[at]
            found.append(values[item] if tensor is None else tensor.permute(order) if order else tensor)
        return found + [values[size] for size in self.source.sizes]

    def meta_arguments(self, values: Values) -> list[Any]:
        inputs = self.formula.inputs
        return self.arguments(
            [torch.empty(shape_of(x, values), dtype=torch_dtype(x.dtype), device="meta") for x in inputs], values
        )

    def run(self, tensors: Tensors, values: Values) -> list[torch.Tensor]:
        return self.kernel._launch_op(self.arguments(tensors, values))


@lru_cache(maxsize=4096)
def _kernel_of(name: str, text: str, options: Options, target: str | None, remarks: tuple[Remark, ...]) -> JITKernel:
    file, scope = f"<tile source of {name}, {digest(text, 8)}>", dict[str, Any]({"T": T, OWN_MEANING: True})
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec", dont_inherit=True), scope)
    definition = Definition(scope[name])
    program = call_with_room(lambda: trace(definition, definition.parameters, {}, {}).program())
    return JITKernel._of(program, Settings(target=target, options=options), Origin(name, Gradient(), remarks=remarks))


class Derivation:
    """A formula, which `path` leads to from the traced one. A path's steps are parted by "/"."""

    def __init__(self, formula: Formula, settings: Settings, chooser: Chooser | None, path: str = "") -> None:
        self.formula, self.settings, self.chooser, self.path = formula, settings, chooser, path
        self._derived: dict[str, Derivation] = {}
        self._savings: dict[Positions, Saving] = {}
        self._plans: dict[tuple[Circumstances, int], list[tuple[Sizes, Plan]]] = {}
        self._calls: dict[Any, Plan] = {}

    def derived(self, kind: str, *positions: Positions) -> Derivation:
        return self.follow(":".join([kind, *(".".join(map(str, each)) for each in positions)]))

    def follow(self, path: str) -> Derivation:
        step, _, rest = path.strip("/").partition("/")
        if step and step not in self._derived:
            kind, *fields = step.split(":")
            positions = [tuple(int(at) for at in field.split(".") if at) for field in fields]
            formula = call_with_room(self._derive, kind, *positions)
            self._derived[step] = Derivation(formula, self.settings, self.chooser, f"{self.path}/{step}")
        return self._derived[step].follow(rest) if step else self

    def _derive(self, kind: str, wanted: Positions = (), seeded: Positions = (), saved_for: Positions = ()) -> Formula:
        """Positions count the formula's tensor inputs, and for `seeded` its outputs."""
        formula, names = self.formula, [self.formula.inputs[at].name for at in wanted]
        if kind == "backward":
            return backward(formula, names, seeded, self.saving(saved_for).loads if saved_for else {})
        if kind == "saving":
            return replace(self.saving(wanted).formula, name=f"{formula.name}_saving")
        return tangent(formula, names) if kind == "tangent" else functional(formula)

    @cached_property
    def floats(self) -> Positions:
        """The outputs that can have a gradient."""
        return tuple(at for at, output in enumerate(self.formula.outputs) if output.dtype.is_float)

    def saving(self, wanted: Positions) -> Saving:
        if wanted not in self._savings:
            names = [self.formula.inputs[at].name for at in wanted]
            self._savings[wanted] = call_with_room(saving, self.formula, names, self.floats)
        return self._savings[wanted]

    def plan(self, circumstances: Circumstances, values: Values, variant: int = 0) -> Plan:
        known = self._plans.setdefault((circumstances, variant), [])
        found = next((plan for sizes, plan in known if sizes.agree_with(values)), None)
        if found is None:
            (machine, orders, is_deterministic), sizes = circumstances, Sizes(values)
            arguments = (
                self.formula,
                sizes,
                machine,
                dict(orders),
                is_deterministic,
                "backward" not in self.path,
                variant,
            )
            found = Plan(self.formula, call_with_room(write_source, *arguments), orders, self.settings)
            known.append((sizes, found))
        return found

    def plan_for(self, tensors: Tensors, values: Values) -> Plan:
        device = device_of(tensors, self.settings.target)
        machine = describe_machine(resolve_target(self.settings.target, device), device)
        written = {tensor.name for tensor in self.formula.written}
        pairs = zip(self.formula.inputs, tensors, strict=True)
        orders = [(item.name, _order_of(tensor, item.name in written)) for item, tensor in pairs if tensor is not None]
        strided = tuple((name, order) for name, order in orders if order)
        circumstances = Circumstances(machine, strided, torch.are_deterministic_algorithms_enabled())
        for output in self.formula.outputs:
            if min((evaluate(size, values) for size in output.shape), default=0) < 0:
                shape = tuple(evaluate(size, values) for size in output.shape)
                raise TileError(
                    f"`{output.name}` would have the shape {shape}.", self.formula.location, "Check the sizes."
                )
        if self.chooser is None:
            return self.plan(circumstances, values)
        plans = (self.plan(circumstances, values, variant) for variant in range(_MOST_VARIANTS))
        return self.chooser(list({plan.source.text: plan for plan in plans}.values()), tensors, values)

    def run(self, tensors: Tensors, values: Values, key: Any) -> list[torch.Tensor]:
        """`key` tells apart the calls whose sizes, device or target differ."""
        key = key, *(tensor is not None and tensor.stride() for tensor in tensors)
        if key not in self._calls:
            if len(self._calls) >= _REMEMBERED_CALLS:
                self._calls.clear()
            self._calls[key] = self.plan_for(tensors, values)
        return self._calls[key].run(on_one_device(tensors), values)


def device_of(tensors: Tensors, target: str | None) -> torch.device:
    """A 0-d tensor on the host may go with tensors anywhere, as in torch."""
    present = [tensor for tensor in tensors if tensor is not None]
    devices = {tensor.device for tensor in present if tensor.dim() or not tensor.is_cpu}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise TileError(f"The tensors of one call must be on one device, but are on {found}.", remedy="Move them.")
    return devices.pop() if devices else torch.device("cpu" if present else device_type(resolve_target(target)))


def on_one_device(tensors: Tensors) -> Tensors:
    if all(tensor is None or tensor.dim() for tensor in tensors):
        return tensors
    device = device_of(tensors, None)
    return [tensor if tensor is None or tensor.dim() else tensor.to(device) for tensor in tensors]


def _order_of(tensor: torch.Tensor, is_written: bool) -> Positions | None:
    """None if it is contiguous, or must be copied since no axis has adjacent elements."""
    axes = range(tensor.dim())
    last = next((axis for axis in reversed(axes) if tensor.stride(axis) == 1 and tensor.size(axis) > 1), None)
    if tensor.is_contiguous() or last is None or (is_written and last != axes[-1]):
        return None
    return *(axis for axis in axes if axis != last), last


def shape_of(tensor: Tensor, values: Values) -> list[Any]:
    return [evaluate(size, values) for size in tensor.shape]
