"""Adds calls of an op to the autograd graph, and differentiates them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tile_dsl.compat import dispatcher
from tile_dsl.ir.errors import TileError
from tile_dsl.library.aliases import before_writes, check_apart
from tile_dsl.library.gradients import Gradient, Hook, call_reference
from tile_dsl.library.namespace import NAMESPACE, new_library
from tile_dsl.library.schema import CONSTANTS, Schema, as_list, location_of, map_tensors, tensors_in

Run = Callable[..., Any]
Values = dict[str, Any]
Place = tuple[str, int | None]  # of a tensor argument: its parameter, and its position if that is a list


class Redispatch(functools.partial[Any]):
    """A `Run` that goes back to the dispatcher, since a mode or a subclass stands before the device."""


class _Refusals(threading.local):
    count = 0  # of the calls that were recorded although they have no gradient


_refusals = _Refusals()


def has_tangents(values: Sequence[Any]) -> bool:
    unpack: Any = forward_ad.unpack_dual
    return dispatcher.dual_level() >= 0 and any(unpack(tensor).tangent is not None for tensor in tensors_in(values))


class Derivatives:
    """Those of one op. `named` gives its arguments and constants in a new dict, by name.

    To autograd, the outputs of a call are the tensors that it returns and then the float tensors that it writes.
    """

    def __init__(
        self,
        name: str,
        schema: Schema,
        gradient: Gradient,
        named: Callable[[tuple[Any, ...]], Values],
        is_reserved: bool,
    ) -> None:
        self.name, self.schema, self.gradient, self.named = name, schema, gradient, named
        self.is_reserved = is_reserved
        operands = [operand for operand in schema.operands if operand is not CONSTANTS]
        order = gradient.order or [(operand.name, operand.is_tensor) for operand in operands]
        self.parameters = [name for name, _ in order]
        self.tensor_parameters = [name for name, is_tensor in order if is_tensor]
        self.candidates = [operand.name for operand in operands if operand.is_tensor or operand.is_float]
        self.written = [operand.name for operand in operands if operand.is_written]
        self.takes_one_list = [operand.is_list for operand in operands if operand.is_tensor] == [True]
        self.takes_output = "output" not in self.parameters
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
        """`run(*arguments)`, as a node of the graph."""
        if self.written:
            return self._record_writes(run, arguments)
        return Call(self, ()).apply(run, arguments, self.named(arguments))

    def _record_writes(self, run: Run, arguments: tuple[Any, ...]) -> Any:
        given, dirty, copies = self.named(arguments), [], {}
        for name in self.written:
            for position, tensor in enumerate(given[name]) if type(given[name]) is list else [(None, given[name])]:
                if tensor is None or not tensor.is_floating_point():
                    continue
                if tensor.requires_grad and dispatcher.base_of(tensor).is_leaf:
                    message = f"`{self.name}` writes `{name}`, a leaf tensor that requires a gradient."
                    raise TileError(message, remedy="Call it under torch.no_grad(), or pass a clone.")
                if tensor.requires_grad or name not in self.constant_outputs:
                    dirty.append((name, position))
                    if dispatcher.base_of(tensor) is not tensor:  # a node that changes a view may do nothing else
                        copies[id(tensor)] = tensor.clone()
        if not dirty and self.schema.results == ():
            return run(*arguments)
        named = [(name, tensor) for name in self.written for tensor in tensors_in([given[name]])]
        check_apart(self.name, named)
        kept = functools.partial(before_writes, written=[tensor for _, tensor in named])
        arguments = tuple(
            map_tensors((lambda tensor: copies.get(id(tensor), tensor)) if operand.is_written else kept, value)
            for operand, value in zip(self.schema.operands, arguments, strict=True)
        )
        call, values = Call(self, dirty), self.named(arguments)
        for name in self.written:
            is_read = self.gradient.reference is not None if call.rule is None else f"old_{name}" in call.rule.names
            if is_read:
                values[f"old_{name}"] = map_tensors(torch.clone, values[name])
        result = call.apply(run, arguments, values)
        for place in dirty:
            if id(view := _at(given, place)) in copies:
                view.copy_(copies[id(view)])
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


def _at(values: Mapping[str, Any], place: Place) -> Any:
    value, position = values.get(place[0]), place[1]
    if position is None:
        return value
    return value[position] if isinstance(value, list | tuple) and position < len(value) else None


class Call:
    """What the backward pass of one call needs, but for the tensors, which autograd holds.

    A saved tensor that is neither an argument nor a differentiable output is *opaque*: autograd does not know what it
    depends on, so the rule cannot be differentiated in turn.
    """

    is_opaque = False  # whether the rule reads such a tensor
    has_arguments: bool  # whether there is a reference, and all that it takes is saved
    slots: Sequence[Any]  # for each gradient that the rule takes, the output of the node that it is for, or a list
    groups: Sequence[tuple[str, Any, int]] = ()  # the saved lists and tuples: name, type and length

    def __init__(self, op: Derivatives, dirty: Sequence[Place]) -> None:
        """`dirty` are the written tensors that autograd must know of."""
        self.op, self.dirty = op, dirty
        self.hook, self.rule = op.gradient.hooks()

    def apply(self, run: Run, arguments: tuple[Any, ...], values: Values) -> Any:
        inputs: list[Place] = []
        tensors, needs = [], set()
        for name in self.op.candidates:
            value = values[name]
            if value is None or type(value) is float:
                continue
            if type(value) is list:
                for position, item in enumerate(value):
                    if item is not None and item.requires_grad:
                        inputs.append((name, position))
                        tensors.append(item)
                        needs.add(name)
            elif isinstance(value, Tensor) and value.requires_grad:
                inputs.append((name, None))
                tensors.append(value)
                needs.add(name)
        self.inputs = inputs
        # The rules of a reserved op are a package's, and are not checked on every call.
        self.input_likes = None if self.rule and self.op.is_reserved else [(item.shape, item.dtype) for item in tensors]
        if self.dirty:
            tensors += [_at(values, place) for place in self.dirty if place not in inputs]
        values.setdefault("needs_grad", needs)
        # Only a call that was sent on by the dispatcher can have tensors that a finished transform left wrapped.
        new_node: Any = TileOp.apply if type(run) is Redispatch else _new_node
        outputs = new_node(self, (run, arguments, values), *tensors)
        return self.op.schema.pack(outputs[: self.count])

    def forward(self, ctx: Any, run: Run, arguments: tuple[Any, ...], values: Values) -> tuple[Any, ...]:
        op, rule = self.op, self.rule
        returned = None if self.hook is None else self.hook((), values, self.hook.wanted(0, values))
        if returned is not None:
            results, extra = self._unpacked(returned)
            visible = results
        else:
            visible = results = as_list(run(*arguments))
            extra = {}
            if saved := op.gradient.saved:
                visible, extra = results[: -len(saved)], dict(zip(saved, results[-len(saved) :], strict=True))
        self.count, self.slots = len(results), range(len(results))
        outputs = self._marked(ctx, results, values) if self.dirty or op.constant_outputs else results
        self.has_arguments = op.gradient.reference is not None and (rule is None or not op.written)
        if rule is not None:
            tensors = self._saved_for_rule(rule, values, extra, visible)
            if rule.materialize_grads and len(outputs) > 1:
                self.output_likes = [None if output is None else (output.shape, output.dtype) for output in outputs]
        elif self.has_arguments:
            values |= {name: values.pop(f"old_{name}") for name in op.written}
            tensors = self._set_aside(values, op.candidates, values)
        else:
            tensors = []
            _refusals.count += 1
        if self.is_opaque and not self.has_arguments:  # a second derivative will be sent through this, and refused
            outputs = [*outputs, torch.empty(0, device="cpu")]
            tensors.append(outputs[-1])
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    def _unpacked(self, returned: Any) -> tuple[list[Any], Values]:
        """What the forward function returned."""
        assert self.hook is not None
        results = self.op.schema.results
        if type(returned) is tuple and len(returned) == 2 and isinstance(returned[1], dict):
            outputs = as_list(returned[0])
            if results is None or len(outputs) == len(results):
                return outputs, returned[1]
        message = f"The forward function of `{self.op.name}` must return the op's result and a dict."
        raise TileError(message, location_of(self.hook.function), 'End it with `return result, {"name": tensor}`.')

    def _marked(self, ctx: Any, results: list[Any], values: Values) -> list[Any]:
        """The node's outputs, of which autograd is told which are written and which have no gradient."""
        constant, outputs = self.op.constant_outputs, [*results, *(_at(values, place) for place in self.dirty)]
        keys = [*range(len(results)), *(name for name, _ in self.dirty)]
        ctx.mark_dirty(*outputs[len(results) :])
        ctx.mark_non_differentiable(*tensors_in(outputs[at] for at, key in enumerate(keys) if key in constant))
        slots: list[Any] = [at for at in range(len(results)) if at not in constant]
        for name in self.op.written:
            if name not in constant and (found := [at for at, key in enumerate(keys) if key == name]):
                slots.append(found if type(values[name]) is list else found[0])
        self.slots = slots
        return outputs

    def _saved_for_rule(self, rule: Hook, values: Values, extra: Values, visible: list[Any]) -> list[Any]:
        """The reference can stand in for the rule if every argument is saved. Beside opaque tensors all are."""
        op, holders, suspects = self.op, [*self.op.candidates], []
        for name, value in extra.items():
            if name not in values:
                holders.append(name)
            elif value is values[name]:
                continue
            else:
                self.has_arguments = False
            values[name] = value
            if value is not None and id(value) not in map(id, visible):
                suspects.append(value)
        if op.takes_output:
            values["output"] = visible[0] if len(visible) == 1 else tuple(visible)
        self.wanted = wanted = rule.wanted(len(self.slots), values)
        if op.takes_output and "output" in wanted:
            holders.append("output")
        elif op.takes_output:
            del values["output"]
        if op.written:
            holders += [f"old_{name}" for name in op.written if f"old_{name}" in values]
        for key in op.constant_outputs:
            if isinstance(key, str) and key in wanted:
                suspects.append(values[key])
            elif isinstance(key, int) and "output" in wanted:
                suspects += visible[key : key + 1]
        if suspects:
            self.is_opaque = any(tensor.is_floating_point() for tensor in tensors_in(suspects))
        return self._set_aside(values, holders, values if self.is_opaque and self.has_arguments else wanted)

    def _set_aside(self, values: Values, holders: list[str], kept: Container[str]) -> list[Any]:
        """Takes the tensors out of `values`, where `holders` may have some, and gives the kept ones for `_restored`."""
        self.names: list[str] = []
        self.others, tensors, grouped = values, [], []
        for name in holders:
            value = values[name]
            if value is None or type(value) is float:
                continue
            is_group = type(value) is list or type(value) is tuple
            if tensors_in(value) if is_group else isinstance(value, Tensor):
                if name not in kept:
                    self.has_arguments = False
                elif is_group:
                    self.groups = *self.groups, (name, type(value), len(value))
                    grouped += value
                else:
                    self.names.append(name)
                    tensors.append(value)
                del values[name]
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
        if self.rule is None and not self.has_arguments:
            remedy = f"Register a rule with `@{op.name}.backward`, or give it a `reference=` function."
            remedy = "Detach its inputs, or call it under torch.no_grad()." if op.is_reserved else remedy
            return [
                _no_gradient(given, *like, f"`{op.name}` has no gradient.", remedy) for like in self.input_likes or ()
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
        op = self.op
        if len(given) < len(grads) and rule.materialize_grads:
            taken = {at for slot in self.slots for at in as_list(slot) if grads[at] is None}
            likes = {at: like for at in taken if (like := self.output_likes[at])}
            grads = [
                given[0].new_zeros(likes[at][0], dtype=likes[at][1]) if at in likes else grad
                for at, grad in enumerate(grads)
            ]
        leading = [grads[slot] if type(slot) is int else [grads[at] for at in slot] for slot in self.slots]
        result = rule(leading, values, self.wanted)
        if type(result) is not dict and (type(result) is tuple or not isinstance(result, Mapping)):
            names = op.tensor_parameters
            is_sequence = isinstance(result, tuple) or (isinstance(result, list) and not op.takes_one_list)
            items = result if is_sequence else (result,)
            if len(items) != len(names):
                raise self._fault(rule, f"returned {len(items)} values for {len(names)} tensors")
            result = dict(zip(names, items, strict=True))
        found = [_at(result, place) for place in self.inputs]
        for (shape, _), (name, _), grad in zip(self.input_likes or (), self.inputs, found, strict=False):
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
        location, needed = location_of(op.gradient.reference), {name for name, _ in self.inputs}
        with torch.enable_grad():
            # Each use gets a tensor of its own, since one tensor may have been passed twice.
            values = values | {
                name: map_tensors(lambda tensor: tensor.view_as(tensor), values[name]) for name in needed
            }
            inputs = [_at(values, place) for place in self.inputs]
            values |= {name: map_tensors(torch.clone, values[name]) for name in op.written}
            outputs = dict(enumerate(op.by_reference(values)))
            outputs |= {at: _at(values, place) for at, place in enumerate(self.dirty, self.count)}
            ends, seeds = [], []
            for at, grad in enumerate(grads):
                if grad is not None and outputs[at].shape != grad.shape:
                    message = f"The reference of `{op.name}` gives output {at} the shape {tuple(outputs[at].shape)}."
                    raise TileError(message, location, f"Return the op's shape, {tuple(grad.shape)}.")
                if grad is not None and outputs[at].requires_grad:
                    ends.append(outputs[at])
                    seeds.append(grad.to(outputs[at].dtype))
            if ends:
                return list(torch.autograd.grad(ends, inputs, seeds, create_graph=is_higher_order, allow_unused=True))
        if not any(output.requires_grad for output in tensors_in(outputs.values())):
            message = f"The reference of `{op.name}` is not differentiable in {', '.join(sorted(needed))}."
            raise TileError(message, location, "Write it with differentiable torch functions.")
        return []


class TileOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, details: tuple[Run, tuple[Any, ...], Values], *tensors: Tensor) -> Any:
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


_new_node = dispatcher.node_maker(TileOp)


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
