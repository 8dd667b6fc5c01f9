"""Gives torch a formula's derivatives. Each is a formula that is recorded in the same way, and so to any order."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from tile_dsl.compat import dispatcher
from tile_dsl.ir.errors import TileError
from tile_dsl.jit.formulas.plans import Derivation, Positions, Tensors

Runner = Callable[[Derivation, Tensors], list[torch.Tensor]]


@dataclass(frozen=True)
class _Call:
    """It has saved what the gradients of the inputs at `saved_for` need, if there are any."""

    derivation: Derivation
    run: Runner
    constant: Collection[int]  # the outputs that have no gradient
    saved_for: Positions = ()

    @property
    def count(self) -> int:
        return len(self.derivation.formula.outputs)


def differentiable(derivation: Derivation, run: Runner, tensors: Tensors, constant: Collection[int] = ()) -> list[Any]:
    wanted = tuple(at for at, tensor in enumerate(tensors) if tensor is not None and tensor.requires_grad)
    is_plain = dispatcher.dual_level() < 0 and not dispatcher.is_transforming()
    if is_plain and not (wanted and torch.is_grad_enabled()):
        return run(derivation, tensors)
    call = _Call(derivation, run, constant, wanted if is_plain else ())
    return list(_Recorded.apply(call, *tensors)[: call.count])  # type: ignore[no-untyped-call]


def _derivatives(derivation: Derivation, run: Runner, tensors: Tensors) -> list[Any]:
    """torch.autograd may ask for a batch of them."""
    return dispatcher.for_each_member(lambda given: differentiable(derivation, run, given), tensors)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Any) -> tuple[torch.Tensor, ...]:
        derivation = call.derivation
        if call.saved_for and len(derivation.saving(call.saved_for).formula.outputs) > call.count:
            derivation = derivation.derived("saving", call.saved_for)
        return tuple(call.run(derivation, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        call, *tensors = inputs
        derivation, wanted = call.derivation, call.saved_for
        ctx.call, ctx.shapes = call, [None if tensor is None else tensor.shape for tensor in tensors]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(each for at, each in enumerate(output) if at not in derivation.floats or at in call.constant)
        )
        if not wanted:
            ctx.save_for_backward(*tensors)
            ctx.save_for_forward(*tensors)
            return
        # A second derivative works everything out anew, so what that reads is kept too.
        reads = derivation.derived("backward", wanted, derivation.floats, ()).formula.reads
        kept = [
            tensor if item in reads else None for item, tensor in zip(derivation.formula.inputs, tensors, strict=True)
        ]
        ctx.save_for_backward(*kept, *(output[at] for at in derivation.saving(wanted).positions))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call, saved, needs = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[1:]
        wanted = tuple(at for at, is_needed in enumerate(needs) if is_needed)
        seeded = tuple(at for at in call.derivation.floats if grads[at] is not None and at not in call.constant)
        if not seeded:
            return (None,) * (1 + len(needs))
        is_final = not torch.is_grad_enabled() and dispatcher.dual_level() < 0
        saved_for = call.saved_for if is_final else ()
        twins = call.derivation.derived("backward", wanted, seeded, saved_for).formula.twins
        pairs = zip(wanted, (wanted[twin] for twin in twins), strict=True)
        sources = {at: twin if at == twin or ctx.shapes[at] == ctx.shapes[twin] else at for at, twin in pairs}
        made = tuple(at for at in wanted if sources[at] == at)
        derived = call.derivation.derived("backward", made, seeded, saved_for)
        tensors = [*(saved if is_final else saved[: len(needs)]), *(grads[at] for at in seeded)]
        found = dict(zip(made, _derivatives(derived, call.run, tensors), strict=True))
        return None, *(found[sources[at]] if at in sources else None for at in range(len(needs)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call, moving = ctx.call, tuple(at for at, each in enumerate(tangents) if each is not None)
        tensors = [*ctx.saved_tensors, *(tangents[at] for at in moving)]
        results = _derivatives(call.derivation.derived("tangent", moving), call.run, tensors)
        found = dict(zip(call.derivation.floats, results, strict=True))
        return tuple(None if at in call.constant else found.get(at) for at in range(call.count))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], call: _Call, *tensors: Any) -> tuple[Any, Any]:
        def one(at: int) -> list[torch.Tensor]:
            chosen = [
                tensor if dim is None else tensor.select(dim, at)
                for tensor, dim in zip(tensors, in_dims[1:], strict=True)
            ]
            return differentiable(call.derivation, call.run, chosen, call.constant)

        if not info.batch_size:
            raise TileError(
                "`vmap` loops over a formula's batch, which is empty.", remedy="Give the formula that axis."
            )
        return tuple(map(torch.stack, zip(*map(one, range(info.batch_size)), strict=True))), (0,) * call.count
