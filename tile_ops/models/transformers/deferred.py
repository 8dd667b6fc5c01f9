"""Logits that are not stored, as programs see them. Autograd records each step as it would on any tensor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tile_dsl import TileError
from tile_ops.compat.lazy_tensor import LazyTensor
from tile_ops.compat.torch_internals import version_of, will_backward_run
from tile_ops.models.transformers.steps import Factors, Step, as_step, fused_loss, loss_arguments, replay, sample_of
from tile_ops.ops.gemm.operators import matmul

# What may befall the logits of one call of a model. Its head keeps a list of these.
FUSED, COMPUTED, RETURNED = "fused", "computed", "returned"


class _Origin(NamedTuple):
    factors: Factors
    versions: tuple[int, int]
    events: list[str]

    def check(self) -> None:
        hidden, weight, _, sample = self.factors
        is_freed = weight.untyped_storage().size() == 0  # as FSDP does after backward
        is_edited = is_freed or self.versions != (version_of(hidden), version_of(weight))
        # No optimiser steps within the call, and a CUDA graph could not wait for the comparison.
        if is_edited or (RETURNED in self.events and not _is_same(sample_of(weight), sample)):
            message = "`logits` were not stored, and the head's weight or input has changed since the forward pass"
            remedy = "read them before it is edited, cast or moved, or pass fuse_loss=False to `accelerate`"
            raise TileError(message, remedy=remedy)

    def logits(self) -> Tensor:
        self.check()
        self.events.append(COMPUTED)
        return self.factors.logits()


def _is_same(now: Tensor, before: Tensor) -> bool:
    is_alike = (now.dtype, now.device, now.shape) == (before.dtype, before.device, before.shape)
    return is_alike and torch.allclose(now, before, 0, 0, equal_nan=True)


class _Deferred(LazyTensor):
    origin: _Origin | None = None  # None for a copy that a wrapper of the model has made
    steps: tuple[Step, ...] = ()

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = kwargs or {}
        if function is F.cross_entropy and _is_pending(args[0]):
            given = loss_arguments(*args, **named)
            if given and (loss := _loss(*given)) is not None:
                return loss
        elif (taken := as_step(function, args, named, cls)) and _is_pending(taken[0]):
            logits, step = taken
            if may_wait(step, logits.origin.events):
                return after_steps(logits, (step,))
        return super().__torch_function__(function, types, args, named)


def may_wait(step: Step, events: list[str]) -> bool:
    """What a program takes from a model's output, it may keep past an optimiser's step. Wrappers cast every output."""
    return RETURNED not in events or step[0] == "to"


def after_steps(logits: Any, steps: tuple[Step, ...]) -> Any:
    """Deferred logits stay so."""
    if not _is_pending(logits):
        return replay(logits, steps)
    for step in steps:
        result = logits.lazily(partial(replay, steps=(step,)))
        if result is not logits:
            result.origin, result.steps = logits.origin, (*logits.steps, step)
        logits = result
    return logits


def defer(factors: Factors, events: list[str]) -> Tensor:
    origin = _Origin(factors, (version_of(factors.hidden), version_of(factors.weight)), events)
    logits: Any = _Logits.apply(*factors[:3], origin)  # type: ignore[no-untyped-call]
    logits.origin = origin
    return logits  # type: ignore[no-any-return]


def _is_pending(logits: Any) -> bool:
    """Whoever has read logits may have changed them."""
    return isinstance(logits, _Deferred) and logits.origin is not None and not logits.is_read


def _loss(logits: Any, target: Tensor, options: dict[str, Any]) -> Any:
    origin, steps = logits.origin, logits.steps
    origin.check()
    loss = fused_loss(origin.factors, steps, logits.dtype, target, options)
    if loss is None:
        return None
    origin.events.append(FUSED)
    dtype = loss.dtype

    def unfused(factors: Factors, target: Tensor) -> tuple[Tensor, Tensor]:
        computed = replay(factors.logits(), steps)
        return F.cross_entropy(computed.to(dtype), target, **options), computed

    return _FusedLoss.apply(loss, logits, target, unfused)  # type: ignore[no-untyped-call]


class _FusedLoss(torch.autograd.Function):
    """Its gradient goes by way of the logits only if someone waits for it there."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Any, target: Tensor, unfused: Callable[..., Any]) -> Tensor:
        ctx.save_for_backward(*logits.origin.factors, target)
        ctx.set_materialize_grads(False)
        ctx.unfused, ctx.observers = unfused, logits.observers
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        # `autograd.grad(loss, logits)` never reaches the fused loss.
        if gradient is None or (not ctx.observers and will_backward_run(ctx.next_functions[0][0])):
            return gradient, None, None, None
        keeps_graph, (*factors, target) = torch.is_grad_enabled(), ctx.saved_tensors
        with torch.enable_grad():
            loss, logits = ctx.unfused(Factors(*factors), target)
            (found,) = torch.autograd.grad(loss, logits, gradient, create_graph=keeps_graph)
        return None, found, None, None


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, origin: _Origin) -> Any:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        return _Deferred(origin.logits, origin.factors.shape, dtype=hidden.dtype, device=hidden.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        (hidden, weight), (needs_hidden, needs_weight, needs_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        grad_hidden = matmul(gradient, weight.to(hidden.dtype)) if needs_hidden else None
        grad_weight = matmul(rows.T, hidden.reshape(len(rows), weight.shape[1])) if needs_weight else None
        return grad_hidden, grad_weight, rows.sum(0) if needs_bias else None, None
