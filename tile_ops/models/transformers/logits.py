"""A language model's head, which leaves its matmul to the loss. The logits are computed only if someone reads them."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tile_dsl.library import autocast_argument
from tile_ops.compat.torch_internals import is_dtensor, tree_map_only, without_subclass_overrides
from tile_ops.compat.traced_overrides import show_every_call_to
from tile_ops.models.torch_nn.layers import Linear, dense_weight
from tile_ops.models.transformers.deferred import COMPUTED, FUSED, after_steps, defer, may_wait
from tile_ops.models.transformers.steps import (
    ALIAS,
    RESHAPES,
    Factors,
    Step,
    as_step,
    fused_loss,
    loss_arguments,
    outline,
    replay,
    sample_of,
)
from tile_ops.nn.fallback import reason_to_fall_back


class Head(Linear):
    """It defers its logits while its model computes a loss."""

    _tile_events: list[str] | None = None  # a list during such a call

    def forward(self: Any, input: Tensor) -> Any:
        events = self._tile_events
        weight = None if events is None or not torch.is_grad_enabled() else dense_weight(self)
        if events is None or weight is None or reason_to_fall_back(input, weight) or is_dtensor(weight):
            return super().forward(input)
        hidden, bias, sample = autocast_argument(input), self.bias, sample_of(weight).clone()
        bias = None if bias is None else bias.clone()
        if torch.compiler.is_compiling():
            # A graph has no versions to show a later edit. Without one, the compiler drops the copy.
            return _traced((hidden.clone(), weight, bias, sample), events, (), [], ())
        return defer(Factors(hidden, weight, bias, sample), events)


class _Traced(Tensor):
    """The logits while Dynamo traces. A graph cannot return a `LazyTensor`, and its gradient would be as large as they.

    So the graph returns the factors. Dynamo then repeats the attribute stores that it traced, and at the store to
    `state` the object turns into what eager mode gives. No program ever holds one.
    """

    # The factors and the call's events; the steps to the tensor that owns the memory; a list, which all its views
    # share, of that tensor once it exists; the steps from there to this view; and this view once it exists.
    state: tuple[tuple[Any, ...], list[str], tuple[Step, ...], list[Tensor], tuple[Step, ...], Tensor | None]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __setattr__(self, name: str, value: Any) -> None:
        if name != "state":
            return super().__setattr__(name, value)
        factors, events, steps, base, views, made = value
        with torch.enable_grad():
            if not base:
                base.append(after_steps(defer(Factors(*factors), events), steps))
            # Only a tensor that nothing else holds can be swapped.
            logits = after_steps(after_steps(base[0], views) if made is None else made, (ALIAS,))
        with without_subclass_overrides():
            torch.utils.swap_tensors(self, logits)  # type: ignore[no-untyped-call]

    # Mixed-precision training asks every output of a model for its dtype, and casts it.
    dtype = property(lambda self: _outline(self).dtype)
    shape = property(lambda self: _outline(self).shape)
    ndim = property(lambda self: _outline(self).ndim)
    device = property(lambda self: self.state[0][0].device)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = kwargs or {}
        if function in (Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_contiguous):
            return function(_outline(args[0]), *args[1:], **named)
        if function is F.cross_entropy and _is_pending(args[0]):
            given = loss_arguments(*args, **named)
            if given and (loss := _loss(*given)) is not None:
                return loss
        elif (taken := as_step(function, args, named, _Traced)) and _is_pending(taken[0]):
            logits, step = taken
            if may_wait(step, logits.state[1]):
                return _after(logits, step)
        args, named = tree_map_only(_Traced, _computed, (args, named))
        return function(*args, **named)


show_every_call_to(_Traced)


def _traced(factors: Any, events: list[str], steps: Any, base: list[Tensor], views: Any) -> Tensor:
    # With no axes and no number, it cannot pass for the logits in anything that goes round `__torch_function__`.
    logits: _Traced = factors[-1].new_full((), torch.nan).as_subclass(_Traced)
    logits.state = factors, events, steps, base, views, None
    return logits


def _is_pending(logits: Any) -> bool:
    return isinstance(logits, _Traced) and not logits.state[3]


def _outline(logits: _Traced) -> Tensor:
    factors, _, steps, _, views, made = logits.state
    return outline(Factors(*factors), steps + views) if made is None else made


def _after(logits: _Traced, step: Step) -> Tensor:
    factors, events, steps, base, views, _ = logits.state
    (name, args), before = step, _outline(logits)
    if (name == "to" and args[0] == before.dtype) or (name == "contiguous" and before.is_contiguous()):
        return logits
    # A reshape that has to copy is one that makes its input contiguous.
    if name == "__getitem__" or (
        name in RESHAPES and replay(before, (step,)).is_contiguous() == before.is_contiguous()
    ):
        return _traced(factors, events, steps, base, (*views, step))
    return _traced(factors, events, (*steps, *views, step), [], ())


def _loss(logits: _Traced, target: Tensor, options: dict[str, Any]) -> Any:
    """No gradient within a graph passes through that graph's outputs, so nobody can wait for one at the logits."""
    factors, events, steps, _, views, _ = logits.state
    loss = fused_loss(Factors(*factors), steps + views, logits.dtype, target, options)
    if loss is not None:
        events.append(FUSED)
    return loss


def _computed(logits: _Traced) -> Tensor:
    factors, events, steps, base, views, made = logits.state
    if made is None:
        with torch.enable_grad():  # as it was when the steps were taken
            if not base:
                events.append(COMPUTED)
                base.append(replay(Factors(*factors).logits(), steps))
            made = replay(base[0], (*views, ALIAS))
        logits.state = factors, events, steps, base, views, made
    return made
