"""A model of transformers, with or without a head."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from tile_ops.checkpoints import mark_model
from tile_ops.checkpoints.quantizer import Quantizer
from tile_ops.models.head import Head
from tile_ops.models.layers import Linear
from tile_ops.models.masks import with_our_masks
from tile_ops.models.renaming import named_as
from tile_ops.models.swapping import Swapped, swap

_OVERRIDES = ("resize_token_embeddings", "save_pretrained")


class Pretrained(Swapped):
    """Its masks get notes, and what transformers does to it later leaves it accelerated."""

    _tile_is_container = True  # `report` has nothing to say of it

    @classmethod
    def _tile_namespace(cls, original: Any) -> dict[str, Any]:
        bases = original.__mro__[: original.__mro__.index(PreTrainedModel)]
        names = {name for base in bases for name in vars(base)}
        overrides = {name: named_as(getattr(original, name), getattr(Pretrained, name)) for name in _OVERRIDES}
        return overrides | {name: method for name in names if (method := _noting_masks(original, name))}

    def resize_token_embeddings(self: Any, *args: Any, **named: Any) -> Any:
        """transformers makes a new head."""
        was_ours = isinstance(self.get_output_embeddings(), Swapped)
        embeddings = super().resize_token_embeddings(*args, **named)  # type: ignore[misc]
        head = self.get_output_embeddings()
        if was_ours and type(head) is nn.Linear and "forward" not in vars(head):
            swap(head, Head if head is getattr(self, "lm_head", None) else Linear)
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

    def _tile_summary(self) -> str:
        return ""


def _noting_masks(original: type, name: str) -> Any:
    theirs = inspect.getattr_static(original, name)
    ours = with_our_masks(theirs) if inspect.isfunction(theirs) else None
    if ours is None:
        return None

    def method(*args: Any, **named: Any) -> Any:
        current = getattr(original, name)  # which someone may have patched
        return (ours if current is theirs else current)(*args, **named)

    return named_as(theirs, method)
