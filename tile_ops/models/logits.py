"""The logits of a training step whose loss was fused with the head. They are computed only if someone reads them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from tile_dsl import TileError
from tile_dsl.library import autocast_argument
from tile_ops.models.stand_ins import StandIn
from tile_ops.ops.gemm.operators import linear, matmul

Tensor = torch.Tensor


class Factors(NamedTuple):
    """The head's input and weight."""

    hidden: Tensor
    weight: Tensor
    column: Tensor  # of the weight. Every row gets a gradient, so it shows a step of an optimiser that bumps no version

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.weight.shape[0]))

    def product(self) -> Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):
            result: Tensor = linear(self.hidden, self.weight.to(self.hidden.dtype))
        return result


def deferred_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    factors = Factors(autocast_argument(hidden), weight, weight.detach()[:, 0].clone())
    if torch.compiler.is_compiling():
        # A graph has no versions to show a later edit. Without one, the compiler drops the copy.
        return _traced(Factors(factors.hidden.clone(), weight, factors.column), factors.hidden.dtype)
    return _stand_in(factors)


def factors_of(logits: Any) -> Factors | None:
    """None for logits that exist, or that someone has read and so may have changed."""
    if isinstance(logits, _Traced):
        factors, _, made = logits.state
        return Factors(*factors) if made is None else None
    return getattr(logits, "factors", None) if isinstance(logits, StandIn) and logits.made is None else None


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, column: Tensor) -> Any:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        factors, versions = Factors(hidden, weight, column), (hidden._version, weight._version)

        def make() -> Tensor:
            is_freed = weight.untyped_storage().size() == 0  # as FSDP does after backward
            is_edited = is_freed or versions != (hidden._version, weight._version)
            if is_edited or not torch.allclose(weight[:, 0], column, 0, 0, equal_nan=True):
                message = "`logits` were not stored, and the head's weight or input has changed since the forward pass"
                raise TileError(message, remedy="read them before that, or pass fuse_loss=False to `accelerate`")
            return factors.product()

        return StandIn(make, factors.shape, dtype=hidden.dtype, device=hidden.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None
        (hidden, weight), (needs_hidden, needs_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        grad_hidden = matmul(gradient, weight.to(hidden.dtype)) if needs_hidden else None
        return grad_hidden, matmul(rows.T, hidden.reshape(len(rows), -1)) if needs_weight else None, None


def _stand_in(factors: Factors) -> Tensor:
    logits: Any = _Logits.apply(*factors)  # type: ignore[no-untyped-call]
    logits.factors = factors
    return logits  # type: ignore[no-any-return]


class _Traced(Tensor):
    """The logits while Dynamo traces. A graph cannot return a `StandIn`, and its gradient would be as large as they.

    So the graph returns the factors. Dynamo then repeats the attribute stores that it traced, and at the store to
    `state` the object turns into what eager mode gives. No program ever holds one.
    """

    state: tuple[tuple[Tensor, ...], torch.dtype, Tensor | None]  # the factors, the dtype, and the logits once read

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def __setattr__(self, name: str, value: Any) -> None:
        if name != "state":
            return super().__setattr__(name, value)
        factors, dtype, made = value
        with torch.enable_grad():
            logits = _stand_in(Factors(*factors)) if made is None else made.view_as(made)
            if logits.dtype != dtype:  # a profiler holds on to what an operator was given, which could not be swapped
                logits = logits.to(dtype)
        with torch._C.DisableTorchFunctionSubclass():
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
            made = Factors(*factors).product().to(dtype)
        logits.state = factors, dtype, made
    return made
