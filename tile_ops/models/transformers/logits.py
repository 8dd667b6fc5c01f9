"""A language model's head, fused with its loss. The logits are computed only if someone reads them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from tile_dsl import TileError
from tile_dsl.library import autocast_argument
from tile_ops.compat.lazy_tensor import LazyTensor
from tile_ops.compat.torch_internals import (
    is_dtensor,
    tree_map_only,
    version_of,
    will_backward_run,
    without_subclass_overrides,
)
from tile_ops.models.torch_nn.layers import Linear
from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.ops.gemm.operators import linear, matmul
from tile_ops.ops.layers import linear_cross_entropy


class Factors(NamedTuple):
    """The head's input and weight."""

    hidden: Tensor
    weight: Tensor
    column: Tensor  # of the weight. Every row gets a gradient, so it shows a step of an optimiser that bumps no version

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.weight.shape[0]))

    def logits(self) -> Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):
            result: Tensor = linear(self.hidden, self.weight.to(self.hidden.dtype))
        return result


class Head(Linear):
    """While its model computes a loss, it leaves the matmul to that."""

    _tile_defers = False

    def forward(self, input: Tensor) -> Any:
        if not self._tile_defers or reason_to_fall_back(input, self.weight) or is_dtensor(self.weight):
            return super().forward(input)
        factors = Factors(autocast_argument(input), self.weight, self.weight.detach()[:, 0].clone())
        if torch.compiler.is_compiling():
            # A graph has no versions to show a later edit. Without one, the compiler drops the copy.
            return _traced(Factors(factors.hidden.clone(), self.weight, factors.column), factors.hidden.dtype)
        return _lazy(factors)


def causal_loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **others: Any,
) -> Any:
    """Has the arguments and the result of transformers' own."""

    def theirs(logits: Tensor) -> Any:
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **others)

    factors = _factors_of(logits)
    if factors is None or factors.weight.shape[0] != vocab_size:
        return theirs(logits)
    hidden = factors.hidden
    targets = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
    targets = targets.reshape(hidden.shape[:-1]).to(hidden.device)
    reduction = "mean" if num_items_in_batch is None else "sum"
    loss = linear_cross_entropy(hidden, factors.weight, targets, ignore_index, reduction)
    if num_items_in_batch is not None:
        is_tensor = isinstance(num_items_in_batch, Tensor)
        loss = loss / (num_items_in_batch.to(loss.device) if is_tensor else num_items_in_batch)
    if torch.compiler.is_compiling():  # no gradient within a graph passes through that graph's outputs
        return loss
    return _FusedLoss.apply(loss, logits, factors, theirs)  # type: ignore[no-untyped-call]


class _FusedLoss(torch.autograd.Function):
    """Its gradient goes by way of the logits only if someone waits for it there."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Any, factors: Factors, unfused: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(*factors)
        ctx.unfused, ctx.observers = unfused, logits.observers
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # `autograd.grad(loss, logits)` never reaches the fused loss.
        if not ctx.observers and will_backward_run(ctx.next_functions[0][0]):
            return gradient, None, None, None
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            logits = Factors(*ctx.saved_tensors).logits()
            (found,) = torch.autograd.grad(ctx.unfused(logits), logits, gradient, create_graph=keeps_graph)
        return None, found, None, None


def _factors_of(logits: Any) -> Factors | None:
    """None for logits that exist, or that someone has read and so may have changed."""
    if isinstance(logits, _Traced):
        factors, _, made = logits.state
        return Factors(*factors) if made is None else None
    return getattr(logits, "factors", None) if isinstance(logits, LazyTensor) and logits.made is None else None


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, column: Tensor) -> Any:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        factors, versions = Factors(hidden, weight, column), (version_of(hidden), version_of(weight))

        def make() -> Tensor:
            is_freed = weight.untyped_storage().size() == 0  # as FSDP does after backward
            is_edited = is_freed or versions != (version_of(hidden), version_of(weight))
            if is_edited or not torch.allclose(weight[:, 0], column, 0, 0, equal_nan=True):
                message = "`logits` were not stored, and the head's weight or input has changed since the forward pass"
                raise TileError(message, remedy="read them before that, or pass fuse_loss=False to `accelerate`")
            return factors.logits()

        return LazyTensor(make, factors.shape, dtype=hidden.dtype, device=hidden.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None
        (hidden, weight), (needs_hidden, needs_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        grad_hidden = matmul(gradient, weight.to(hidden.dtype)) if needs_hidden else None
        return grad_hidden, matmul(rows.T, hidden.reshape(len(rows), -1)) if needs_weight else None, None


def _lazy(factors: Factors) -> Tensor:
    logits: Any = _Logits.apply(*factors)  # type: ignore[no-untyped-call]
    logits.factors = factors
    return logits  # type: ignore[no-any-return]


class _Traced(Tensor):
    """The logits while Dynamo traces. A graph cannot return a `LazyTensor`, and its gradient would be as large as they.

    So the graph returns the factors. Dynamo then repeats the attribute stores that it traced, and at the store to
    `state` the object turns into what eager mode gives. No program ever holds one.
    """

    state: tuple[tuple[Tensor, ...], torch.dtype, Tensor | None]  # the factors, the dtype, and the logits once read

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __setattr__(self, name: str, value: Any) -> None:
        if name != "state":
            return super().__setattr__(name, value)
        factors, dtype, made = value
        with torch.enable_grad():
            logits = _lazy(Factors(*factors)) if made is None else made.view_as(made)
            if logits.dtype != dtype:  # a profiler holds on to what an operator was given, which could not be swapped
                logits = logits.to(dtype)
        with without_subclass_overrides():
            torch.utils.swap_tensors(self, logits)  # type: ignore[no-untyped-call]

    # Mixed-precision training asks every output of a model for its dtype, and casts it.
    dtype = property(lambda self: self.state[1])
    device = property(lambda self: self.state[0][0].device)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        factors, _, made = self.state
        return Factors(*factors).shape if made is None else made.shape

    def float(self, *args: Any, **named: Any) -> Tensor:
        factors, dtype, made = self.state
        if made is not None or args or named:
            return _computed(self).float(*args, **named)
        return self if dtype == torch.float32 else _traced(Factors(*factors), torch.float32)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(_Traced, _computed, (args, kwargs or {}))
        return function(*args, **kwargs)


def _traced(factors: Factors, dtype: torch.dtype) -> Tensor:
    # With no axes and no number, it cannot pass for the logits in anything that goes round `__torch_function__`.
    logits = factors.column.new_full((), torch.nan).as_subclass(_Traced)
    logits.state = tuple(factors), dtype, None
    return logits


def _computed(logits: _Traced) -> Tensor:
    factors, dtype, made = logits.state
    if made is None:
        with torch.enable_grad():  # as it was when the head ran
            made = Factors(*factors).logits().to(dtype)
        logits.state = factors, dtype, made
    return made
