"""Adds calls of an op to the autograd graph, and differentiates them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tile_dsl.compat import dispatcher
from tile_dsl.ir.errors import TileError
from tile_dsl.library.gradients import Gradient, Hook, call_reference
from tile_dsl.library.namespace import NAMESPACE, new_library
from tile_dsl.library.schema import CONSTANTS, Schema, as_list, location_of, map_tensors, tensors_in

Run = Callable[[tuple[Any, ...]], Any]
Values = dict[str, Any]


class _Place(NamedTuple):
    """A tensor argument: its parameter, and its position if that is a list."""

    name: str
    position: int | None
    shape: torch.Size
    dtype: torch.dtype

    def of(self, values: Mapping[str, Any]) -> Any:
        value = values.get(self.name)
        if self.position is None:
            return value
        return value[self.position] if isinstance(value, list | tuple) and self.position < len(value) else None


class _Refusals(threading.local):
    count = 0  # of the calls that were recorded although they have no gradient


_refusals = _Refusals()


def has_tangents(values: Sequence[Any]) -> bool:
    unpack: Any = forward_ad.unpack_dual
    return dispatcher.is_forward_mode() and any(unpack(tensor).tangent is not None for tensor in tensors_in(values))


class Derivatives:
    """Those of one op. `named` gives its arguments and constants by name; `remedy` is for a gradient that it lacks.

    To autograd, the outputs of a call are the tensors that it returns and then the float tensors that it writes.
    """

    def __init__(
        self, name: str, schema: Schema, gradient: Gradient, named: Callable[[tuple[Any, ...]], Values], remedy: str
    ) -> None:
        self.name, self.schema, self.gradient, self.named, self.remedy = name, schema, gradient, named, remedy
        operands = [operand for operand in schema.operands if operand is not CONSTANTS]
        order = gradient.order or [(operand.name, operand.is_tensor) for operand in operands]
        self.parameters = [name for name, _ in order]
        self.tensor_parameters = [name for name, is_tensor in order if is_tensor]
        self.candidates = [operand.name for operand in operands if operand.is_tensor or operand.is_float]
        self.written = [operand.name for operand in operands if operand.is_written]
        self.takes_one_list = [operand.is_list for operand in operands if operand.is_tensor] == [True]
        self.constant_outputs = self._constant_outputs()

    def _constant_outputs(self) -> set[int | str]:
        """The positions of results, and the names of written parameters, that have no gradient."""
        results, saved = self.schema.results or (), self.gradient.saved
        visible = len(results) - len(saved)
        if saved and (
            visible < 0 or any(name in results and results[at] != name for at, name in enumerate(saved, visible))
        ):
            remedy = "Return a fixed number of tensors, with those last and in that order."
            raise TileError(f"`saved={list(saved)}` does not name the last outputs of `{self.name}`.", remedy=remedy)
        found: set[int | str] = set(range(visible, len(results)))
        for item in self.gradient.nondifferentiable:
            if item in results or (isinstance(item, int) and -visible <= item < visible):
                found.add(item % visible if isinstance(item, int) else results.index(item))
            elif item in self.written:
                found.add(item)
            elif not self.gradient.order:  # a variant lacks the parameters that it does not use
                choices = [*(name or at for at, name in enumerate(results[:visible])), *self.written]
                message = f"`nondifferentiable` has {item!r}, which `{self.name}` neither returns nor writes."
                raise TileError(message, remedy=f"Choose from {choices}.")
        return found

    def record(self, run: Run, arguments: tuple[Any, ...]) -> Any:
        """`run(arguments)`, as a node of the graph."""
        if self.written:
            return self._record_writes(run, arguments)
        return _Call(self).apply(run, arguments, self.named(arguments))

    def _record_writes(self, run: Run, arguments: tuple[Any, ...]) -> Any:
        call, given, copies = _Call(self), self.named(arguments), {}
        for place, tensor in _places(self.written, given):
            if tensor.requires_grad and dispatcher.base_of(tensor).is_leaf:
                message = f"`{self.name}` writes `{place.name}`, a leaf tensor that requires a gradient."
                raise TileError(message, remedy="Call it under torch.no_grad(), or pass a clone.")
            if tensor.requires_grad or (tensor.is_floating_point() and place.name not in self.constant_outputs):
                call.dirty.append(place)
                if (
                    dispatcher.base_of(tensor) is not tensor
                ):  # autograd lets a node change a view only if it does no more
                    copies[id(tensor)] = tensor.clone()
        if not call.dirty and self.schema.results == ():
            return run(arguments)
        arguments = tuple(
            map_tensors(lambda tensor: copies.get(id(tensor), tensor), value) if operand.is_written else value
            for operand, value in zip(self.schema.operands, arguments, strict=True)
        )
        values = self.named(arguments)
        for name in self.written:
            if f"old_{name}" in call.rule.names if call.rule else self.gradient.reference is not None:
                values[f"old_{name}"] = map_tensors(torch.clone, values[name])
        result = call.apply(run, arguments, values)
        for place in call.dirty:
            if place.of(values) is not place.of(given):
                place.of(given).copy_(place.of(values))
        return result

    def by_reference(self, values: Values) -> list[Any]:
        """What the reference returns, without any saved outputs. It changes the written tensors as the op would."""
        assert self.gradient.reference is not None
        outputs = as_list(call_reference(self.gradient.reference, self.parameters, values))
        if self.schema.results is None:
            return outputs
        count, written = len(self.schema.results), tensors_in(values[name] for name in self.written)
        visible = count - len(self.gradient.saved)
        if written and len(outputs) - len(written) in (visible, count):  # it returns their new values
            for tensor, value in zip(written, outputs[-len(written) :], strict=True):
                tensor.copy_(value)
        elif len(outputs) not in (visible, count):
            message = f"The reference of `{self.name}` returns {len(outputs)} tensors, not {visible}."
            raise TileError(message, location_of(self.gradient.reference), "Return what the op returns.")
        return outputs[:visible]


def _places(names: list[str], values: Values, only_trained: bool = False) -> list[tuple[_Place, Tensor]]:
    found = []
    for name in names:
        value = values[name]
        for position, item in enumerate(value) if type(value) is list else ((None, value),):
            if isinstance(item, Tensor) and (item.requires_grad or not only_trained):
                found.append((_Place(name, position, item.shape, item.dtype), item))
    return found


class _Call:
    """What the backward pass of one call needs, but for the tensors, which autograd holds.

    A saved tensor that is neither an argument nor a differentiable output is *opaque*: autograd does not know what it
    depends on, so the rule cannot be differentiated in turn.
    """

    is_opaque = has_arguments = False

    def __init__(self, op: Derivatives) -> None:
        self.op = op
        self.hook, self.rule = op.gradient.hooks()
        self.dirty: list[_Place] = []  # the written tensors that autograd must know of

    def apply(self, run: Run, arguments: tuple[Any, ...], values: Values) -> Any:
        trained = _places(self.op.candidates, values, only_trained=True)
        self.inputs, tensors = [place for place, _ in trained], [tensor for _, tensor in trained]
        if self.dirty:
            tensors += [place.of(values) for place in self.dirty if place not in self.inputs]
        outputs = TileOp.apply(self, (run, arguments, values), *tensors)  # type: ignore[no-untyped-call]
        return self.op.schema.pack(list(outputs[: self.count]))

    def forward(self, ctx: Any, run: Run, arguments: tuple[Any, ...], values: Values) -> tuple[Any, ...]:
        op, rule = self.op, self.rule
        available = {"needs_grad": frozenset([place.name for place in self.inputs]), **values}
        if self.hook is not None:
            results, extra = self._run_hook(self.hook, available)
            visible = results
        else:
            results, saved = as_list(run(arguments)), op.gradient.saved
            visible = results[: len(results) - len(saved)]
            extra = dict(zip(saved, results[len(visible) :], strict=True)) if saved else {}
        self.count, outputs = len(results), self._marked(ctx, results, values)
        if rule is not None:
            available.setdefault("output", visible[0] if len(visible) == 1 else tuple(visible))
            kept = rule.chosen(len(self.slots), available | extra if extra else available)
            self.wanted = tuple(kept)
            if extra or op.constant_outputs:
                self.is_opaque = self._reads_opaque(kept, extra, visible, values)
            if op.gradient.reference is not None and not op.written:
                kept = self._with_arguments(kept, values)
        elif op.gradient.reference is not None:
            kept = values | {name: values[f"old_{name}"] for name in op.written}
        else:
            kept = {}
            _refusals.count += 1
        tensors = self._set_aside(kept)
        if self.is_opaque and not self.has_arguments:  # a second derivative will be sent through this, and refused
            outputs.append(torch.empty(0, device="cpu"))
            tensors.append(outputs[-1])
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    def _run_hook(self, hook: Hook, available: Values) -> tuple[list[Any], Values]:
        returned, results = hook.function(**hook.chosen(0, available)), self.op.schema.results
        if type(returned) is tuple and len(returned) == 2 and isinstance(returned[1], dict):
            outputs = as_list(returned[0])
            if results is None or len(outputs) == len(results):
                return outputs, returned[1]
        message = f"The forward function of `{self.op.name}` must return the op's result and a dict."
        raise TileError(message, location_of(hook.function), 'End it with `return result, {"name": tensor}`.')

    def _marked(self, ctx: Any, results: list[Any], values: Values) -> list[Any]:
        """The node's outputs. `slots` says which of them each gradient of the rule is for: one, or a list."""
        constant = self.op.constant_outputs
        self.slots: list[Any] = [at for at in range(len(results)) if at not in constant]
        outputs = [*results]
        if self.dirty or constant:
            outputs += [place.of(values) for place in self.dirty]
            keys = [*range(len(results)), *(place.name for place in self.dirty)]
            ctx.mark_dirty(*outputs[len(results) :])
            ctx.mark_non_differentiable(*tensors_in(outputs[at] for at, key in enumerate(keys) if key in constant))
            for name in self.op.written:
                if name not in constant and (found := [at for at, key in enumerate(keys) if key == name]):
                    self.slots.append(found if type(values[name]) is list else found[0])
        if len(outputs) > 1 and self.rule is not None and self.rule.materialize_grads:
            self.likes = [None if output is None else (output.shape, output.dtype) for output in outputs]
        return outputs

    def _reads_opaque(self, kept: Values, extra: Values, visible: list[Any], values: Values) -> bool:
        known, constant = {*map(id, visible), *map(id, values.values())}, self.op.constant_outputs
        suspects = [
            value for name, value in extra.items() if value is not None and id(value) not in known and name in kept
        ]
        for key in constant:
            if isinstance(key, str):
                suspects.append(kept.get(key))
            elif "output" in kept:
                suspects += visible[key : key + 1]
        return bool(suspects) and any(tensor.is_floating_point() for tensor in tensors_in(suspects))

    def _with_arguments(self, kept: Values, values: Values) -> Values:
        """The reference can stand in for the rule if every tensor is saved. Beside opaque ones they always are."""
        unnamed = values if self.is_opaque else {}
        for name in self.op.candidates:
            value = values[name]
            if kept.get(name, unnamed.get(name)) is not value and (name in kept or isinstance(value, Tensor | list)):
                return kept
        self.has_arguments = True
        return values | kept

    def _set_aside(self, kept: Values) -> list[Any]:
        """Keeps what is not a tensor, and gives the tensors for `_restored`."""
        self.names: list[str] = []
        self.groups: list[tuple[str, Any, int]] = []
        self.others, tensors, grouped = {}, [], list[Any]()
        for name, value in kept.items():
            if isinstance(value, Tensor):
                self.names.append(name)
                tensors.append(value)
            elif type(value) in (list, tuple) and tensors_in(value):
                self.groups.append((name, type(value), len(value)))
                grouped += value
            else:
                self.others[name] = value
        return tensors + grouped

    def _restored(self, saved: tuple[Any, ...]) -> Values:
        values, start = self.others.copy(), len(self.names)
        values.update(zip(self.names, saved, strict=False))
        for name, kind, length in self.groups:
            values[name], start = kind(saved[start : start + length]), start + length
        return values

    def backward(self, saved: tuple[Any, ...], grads: tuple[Any, ...]) -> list[Any]:
        op, has_anchor = self.op, self.is_opaque and not self.has_arguments
        if has_anchor and grads[-1] is not None:
            message = f"`{op.name}` has no second derivative, since its gradient rule reads saved intermediate tensors."
            raise TileError(message, remedy="Give it a `reference=` function, and write no argument.")
        given = [grad for grad in grads if grad is not None]
        if not given:
            return []
        if self.rule is None and op.gradient.reference is None:
            return [
                _no_gradient(given, *place[2:], f"`{op.name}` has no gradient.", op.remedy) for place in self.inputs
            ]
        values = self._restored(saved)
        if self.rule is None:
            return self._from_reference(grads, values)
        is_higher_order = torch.is_grad_enabled()
        if self.has_arguments and (
            (is_higher_order and self.is_opaque) or dispatcher.is_transforming() or has_tangents(given)
        ):
            return self._from_reference(grads, values)
        refusals = _refusals.count
        found = self._from_rule(self.rule, grads, given, values)
        if self.has_arguments and _refusals.count != refusals:  # the rule calls a kernel that has no gradient
            return self._from_reference(grads, values)
        if has_anchor and is_higher_order:
            return [grad if grad is None else grad + saved[-1].sum() for grad in found]
        return found

    def _from_rule(self, rule: Hook, grads: Sequence[Any], given: list[Tensor], values: Values) -> list[Any]:
        op, has_unused = self.op, len(given) < len(grads)
        if has_unused and rule.materialize_grads and len(self.slots) + len(self.dirty) > 1:
            taken = {at for slot in self.slots for at in as_list(slot) if grads[at] is None}
            grads = [
                given[0].new_zeros(like[0], dtype=like[1]) if like and at in taken else grads[at]
                for at, like in enumerate(self.likes)
            ]
        leading = [grads[slot] if type(slot) is int else [grads[at] for at in slot] for slot in self.slots]
        result = rule.function(*leading, **{name: values[name] for name in self.wanted})
        if not isinstance(result, dict | Mapping):
            names = op.tensor_parameters
            is_sequence = isinstance(result, tuple | list) and not (op.takes_one_list and type(result) is list)
            items = result if is_sequence else (result,)
            if len(items) != len(names):
                raise self._fault(rule, f"returned {len(items)} values for {len(names)} tensors")
            result = dict(zip(names, items, strict=True))
        found = [place.of(result) for place in self.inputs]
        for (name, _, shape, _), grad in zip(self.inputs, found, strict=True):
            if isinstance(grad, Tensor):
                if grad.shape != shape:
                    raise self._fault(rule, f"gave shape {tuple(grad.shape)} for `{name}`, not {tuple(shape)}")
            elif grad is not None or all(item is not None for item in leading):  # it may reach only an unused output
                remedy = f"Return one (zeros, if that is meant), or detach `{name}`."
                raise self._fault(rule, f"gave no gradient for `{name}`, which requires one", remedy)
        return found

    def _fault(self, rule: Hook, problem: str, remedy: str | None = None) -> TileError:
        names = ", ".join(self.op.tensor_parameters)
        remedy = remedy or f"Return a gradient or None for each of {names}, in that order, or a dict by name."
        return TileError(f"The gradient rule of `{self.op.name}` {problem}.", location_of(rule.function), remedy)

    def _from_reference(self, grads: Sequence[Any], values: Values) -> list[Any]:
        """Runs the reference again on the saved arguments, and differentiates that."""
        op, is_higher_order = self.op, torch.is_grad_enabled()
        assert op.gradient.reference is not None
        location, needed = location_of(op.gradient.reference), {place.name for place in self.inputs}
        with torch.enable_grad():
            # Each use gets a tensor of its own, since one tensor may have been passed twice.
            values = values | {
                name: map_tensors(lambda tensor: tensor.view_as(tensor), values[name]) for name in needed
            }
            inputs = [place.of(values) for place in self.inputs]
            values |= {name: map_tensors(torch.clone, values[name]) for name in op.written}
            outputs = dict(enumerate(op.by_reference(values)))
            outputs |= {at: place.of(values) for at, place in enumerate(self.dirty, self.count)}
            pairs = [(outputs.get(at), grad) for at, grad in enumerate(grads) if grad is not None]
            if any(getattr(output, "shape", None) != grad.shape for output, grad in pairs):
                message = f"The reference of `{op.name}` does not return tensors of the op's shapes."
                raise TileError(message, location, f"Return {', '.join(str(tuple(grad.shape)) for _, grad in pairs)}.")
            if not any(output.requires_grad for output in tensors_in(outputs.values())):
                message = f"The reference of `{op.name}` is not differentiable in {', '.join(sorted(needed))}."
                raise TileError(message, location, "Write it with differentiable torch functions.")
            used = [
                (output, grad.to(output.dtype)) for output, grad in pairs if output is not None and output.requires_grad
            ]
            ends, seeds = [output for output, _ in used], [grad for _, grad in used]
            return (
                list(torch.autograd.grad(ends, inputs, seeds, create_graph=is_higher_order, allow_unused=True))
                if used
                else []
            )


class TileOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, details: tuple[Run, tuple[Any, ...], Values], *tensors: Tensor) -> Any:
        ctx.call, ctx.size = call, len(tensors)
        return call.forward(ctx, *details)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if dispatcher.is_autocasting():
            with dispatcher.without_autocast():
                found = ctx.call.backward(ctx.saved_tensors, grads)
        else:
            found = ctx.call.backward(ctx.saved_tensors, grads)
        return None, None, *found, *[None] * (ctx.size - len(found))


def _refuse(grads: list[Tensor], size: list[int], dtype: torch.dtype, message: str, remedy: str) -> Tensor:
    raise TileError(message, None, remedy)


# The error is an op, so that a compiled forward pass works, and only running its backward fails.
_library = new_library()
_library.define("_no_gradient(Tensor[] grads, SymInt[] size, ScalarType dtype, str message, str remedy) -> Tensor")
_library.impl("_no_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake(
    f"{NAMESPACE}::_no_gradient", lambda grads, size, dtype, *_: grads[0].new_empty(size, dtype=dtype), lib=_library
)
_no_gradient = torch.ops.tile._no_gradient.default
