"""The loss of a causal language model, from the factors of logits that were not computed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from transformers.loss.loss_utils import ForCausalLMLoss

from tile_ops.models.logits import Factors, factors_of
from tile_ops.ops.layers import linear_cross_entropy

Tensor = torch.Tensor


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

    factors = factors_of(logits)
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
    return _Routed.apply(loss, logits, factors, theirs)  # type: ignore[no-untyped-call]


class _Routed(torch.autograd.Function):
    """The fused loss. Its gradient goes by way of the logits only if someone waits for it there."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Any, factors: Factors, unfused: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(*factors)
        ctx.unfused, ctx.watchers = unfused, logits.watchers
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # `autograd.grad(loss, logits)` never reaches the fused loss.
        if not ctx.watchers and torch._C._will_engine_execute_node(ctx.next_functions[0][0]):
            return gradient, None, None, None
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            logits = Factors(*ctx.saved_tensors).product()
            (found,) = torch.autograd.grad(ctx.unfused(logits), logits, gradient, create_graph=keeps_graph)
        return None, found, None, None
