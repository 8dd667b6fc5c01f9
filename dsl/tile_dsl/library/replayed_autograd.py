"""The node of the autograd graph for a call that is replayed. Its backward pass is replayed in turn."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tile_dsl.compat import dispatcher
from tile_dsl.library.autograd import Call, Derivatives, Run, Values
from tile_dsl.library.replay import Function, Recorder, Replays, call_key


class RecordedReplays(Replays):
    """For calls that need a gradient, of an op that writes no argument and takes no list."""

    def __init__(self, op: Derivatives, run: Run) -> None:
        super().__init__(run)
        self._op = op

    def call(self, *arguments: Any) -> Any:
        key = call_key(*arguments)
        if replay := self.get(key):
            return replay(*arguments)
        if not self.is_due(key):
            return self._op.record(self._function, arguments)
        call = _SharedCall(self._op, ())
        result = call.apply(self._function, arguments, self._op.named(arguments))
        if call.tape:
            self[key] = partial(_new_node, call)
        return result


class _SharedCall(Call):
    """All but the tensors is the same for calls of one kind, so one of these serves them all."""

    tape: Function | None = None  # gives the op's result and the tensors to save

    def forward(self, ctx: Any, run: Run, arguments: tuple[Any, ...], values: Values) -> tuple[Any, ...]:
        names = [operand.name for operand in self.op.schema.operands]
        with Recorder(arguments) as recorder:
            outputs = super().forward(ctx, run, arguments, values)
        if self.rule and len(outputs) == self.count and self.op.schema.results and not self.op.constant_outputs:
            saved = dispatcher.tensors_to_save(ctx)
            self.tape = recorder.tape((self.op.schema.pack(outputs), saved))
            self._saved_count, self._size = len(saved), 1 + len(names)
            self._positions = [1 + names.index(name) for name, _ in self.inputs]
            self.gradients = Replays(self._gradients).call
        return outputs

    def _gradients(self, *tensors: Any) -> tuple[Any, ...]:
        found: list[Any] = [None] * self._size
        with dispatcher.without_autocast():
            given: Sequence[Any] = self.backward(tensors[: self._saved_count], tensors[self._saved_count :])
        for position, gradient in zip(self._positions, given, strict=False):
            found[position] = gradient
        return tuple(found)


class TileOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *arguments: Any) -> Any:
        result, saved = call.tape(*arguments)
        ctx.gradients = call.gradients
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return ctx.gradients(*ctx.saved_tensors, *grads)


_new_node = dispatcher.node_maker(TileOp)
