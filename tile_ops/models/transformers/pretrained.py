"""Whole models of transformers, with or without a head."""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

from tile_ops.compat.checkpointing import as_in_forward
from tile_ops.compat.functions import named_as
from tile_ops.compat.torch_internals import is_exporting, is_hooked, is_replica, is_under_func_transform
from tile_ops.compat.transformers_internals import loss_of
from tile_ops.models.swapping import Status, Swapped, swap
from tile_ops.models.torch_nn.fusing import fusable_weight
from tile_ops.models.transformers.deferred import COMPUTED, FUSED, RETURNED
from tile_ops.models.transformers.logits import Head
from tile_ops.models.transformers.marking import Quantizer, mark_model
from tile_ops.models.transformers.masks import with_our_masks
from tile_ops.models.transformers.precompilation import precompile_training
from tile_ops.models.transformers.routes import read_route

_OVERRIDES = ("resize_token_embeddings", "save_pretrained")


class Pretrained(Swapped):
    """Its masks are annotated, and what transformers does to it later leaves it accelerated."""

    @classmethod
    def _tile_namespace(cls, original: Any) -> dict[str, Any]:
        bases = original.__mro__[: original.__mro__.index(PreTrainedModel)]
        names = {name for base in bases for name in vars(base)}
        overrides = {name: named_as(getattr(original, name), getattr(Pretrained, name)) for name in _OVERRIDES}
        return overrides | {name: method for name in names if (method := _annotating_masks(original, name))}

    def resize_token_embeddings(self: Any, *args: Any, **named: Any) -> Any:
        """transformers makes a new head."""
        was_ours = isinstance(self.get_output_embeddings(), Swapped)
        embeddings = super().resize_token_embeddings(*args, **named)  # type: ignore[misc]
        head = self.get_output_embeddings()
        if was_ours and type(head) is nn.Linear and "forward" not in vars(head):
            swap(head, Head)
            mark_model(self)
        return embeddings

    # transformers refuses to cast a quantised model, and drops the state dict that it is given to save. Ours take both.

    def half(self: Any, *args: Any) -> Any:
        return self.to(torch.float16) if self._tile_is_quantized() else super().half(*args)  # type: ignore[misc]

    def float(self: Any, *args: Any) -> Any:
        return self.to(torch.float32) if self._tile_is_quantized() else super().float(*args)  # type: ignore[misc]

    def save_pretrained(self: Any, *args: Any, **named: Any) -> Any:
        hidden = {"hf_quantizer": vars(self).pop("hf_quantizer")} if self._tile_is_quantized() else {}
        try:
            return super().save_pretrained(*args, **named)  # type: ignore[misc]
        finally:
            vars(self).update(hidden)

    def _tile_is_quantized(self) -> bool:
        return isinstance(vars(self).get("hf_quantizer"), Quantizer)


def _annotating_masks(original: type, name: str) -> Any:
    theirs = inspect.getattr_static(original, name)
    ours = with_our_masks(theirs) if inspect.isfunction(theirs) else None
    if ours is None:
        return None

    def method(*args: Any, **named: Any) -> Any:
        current = getattr(original, name)  # which someone may have patched
        return (ours if current is theirs else current)(*args, **named)

    return named_as(theirs, method)


class LanguageModel(Pretrained):
    """One with a head over its vocabulary, which is fused with its loss. A causal one's kernels compile together."""

    _tile_runs = "tile.linear_cross_entropy, in training with labels"
    _tile_fuse_loss = True
    _tile_progress: bool | None = None
    _tile_precompiled = False
    _tile_route: tuple[tuple[str, ...], str | None, bool]  # a `Route`, in the form that pickles keep
    _tile_was_fused: bool | None = None  # in the last call that deferred the logits

    @classmethod
    def _tile_namespace(cls, original: Any) -> dict[str, Any]:
        names = list(inspect.signature(original.forward).parameters)[1:]

        def forward(self: Any, *args: Any, **named: Any) -> Any:
            is_transformed = not torch.compiler.is_compiling() and is_under_func_transform()
            if is_transformed or not (torch.is_grad_enabled() and as_in_forward("training", self.training)):
                return original.forward(self, *args, **named)
            given = {**dict(zip(names, args, strict=False)), **named}
            # An exported program returns plain tensors.
            fuses = given.get("labels") is not None and not is_exporting() and not self._tile_reason_not_to_fuse()
            fuses = as_in_forward("loss", fuses)
            if not torch.compiler.is_compiling() and not self._tile_precompiled:
                self._tile_precompiled = True
                if self.can_generate() and not self.config.is_encoder_decoder:
                    precompile_training(self, given, fuses, self._tile_progress)
            head = self._tile_way_to_head()[-1] if fuses else None
            if head is None or head._tile_events is not None:  # or a model that holds this one has seen to it
                return original.forward(self, *args, **named)
            events: list[str] = []
            head._tile_events = events
            try:
                output = original.forward(self, *args, **named)
            finally:
                head._tile_events = None
            self._tile_was_fused = FUSED in events and COMPUTED not in events
            events.append(RETURNED)
            return output

        namespace = {"forward": named_as(original.forward, forward)}
        if original.loss_function is PreTrainedModel.loss_function:
            namespace["loss_function"] = original.loss_function.getter(loss_of)
        return super()._tile_namespace(original) | namespace

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        if "_tile_route" not in state:  # pickled by 0.1.0
            self._tile_configure(self._tile_fuse_loss, self._tile_progress)

    def _tile_configure(self: Any, fuse_loss: bool, progress: bool | None) -> None:
        route = tuple(read_route(self, head_of(self)))
        vars(self).update(_tile_fuse_loss=fuse_loss, _tile_progress=progress, _tile_route=route, _tile_was_fused=None)

    def _tile_way_to_head(self: Any) -> list[Any]:
        """The model first. It ends in None if a module on the way has been wrapped since the route was read."""
        way = [self]
        for name in self._tile_route[0]:
            way.append(None if way[-1] is None else way[-1]._modules.get(name))
        return way

    def _tile_reason_not_to_fuse(self: Any) -> str | None:
        *holders, head = self._tile_way_to_head()
        if not self._tile_fuse_loss:
            return "fuse_loss is False"
        if not isinstance(head, Head) or fusable_weight(head) is None:
            return "the head is no plain projection: it is quantised, skipped or wrapped, or has a hook or an adapter"
        if any(is_hooked(holder) for holder in holders[1:]):  # such as those that shard or checkpoint it
            return "a module that holds the head has a hook"
        if self._tile_is_patched():
            return "its class has been given another forward"
        if self._tile_route[1]:
            return str(self._tile_route[1])
        is_inherited = type(self).loss_function is not self._tile_original.loss_function
        if not is_inherited or loss_of(self) not in (ForCausalLMLoss, ForMaskedLMLoss):
            return "the model has a loss function of its own"
        return "DataParallel gathers the logits" if is_replica(self) else None

    def _tile_status(self) -> Status:
        reason = self._tile_reason_not_to_fuse()
        if reason is None and self._tile_was_fused is False:
            reason = "in the last call, the model did more to its logits than the fused loss can"
        if reason:
            return Status(False, f"the loss is not fused: {reason}")
        is_in_doubt = self._tile_route[2] and self._tile_was_fused is None
        return Status(True, self._tile_runs + ", unless its settings make it read the logits" * is_in_doubt)


def head_of(model: Any) -> Any:
    with suppress(AttributeError, NotImplementedError):  # a composite model asks a part that it may lack
        return model.get_output_embeddings()


def is_language_model(model: Any) -> bool:
    return isinstance(head_of(model), nn.Module) and "labels" in inspect.signature(model.forward).parameters
