"""Whole models of transformers, with or without a head."""

from __future__ import annotations

import ast
import inspect
from collections import Counter
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.utils import ModelOutput

from tile_ops.compat.functions import globals_of, named_as
from tile_ops.compat.torch_internals import is_exporting, is_replica, is_under_func_transform
from tile_ops.compat.transformers_internals import loss_of
from tile_ops.models.forwards import syntax_of
from tile_ops.models.swapping import Status, Swapped, swap
from tile_ops.models.torch_nn.fusing import fusable_weight
from tile_ops.models.torch_nn.layers import Linear
from tile_ops.models.transformers.logits import Head, causal_loss
from tile_ops.models.transformers.marking import Quantizer, mark_model
from tile_ops.models.transformers.masks import with_our_masks
from tile_ops.models.transformers.precompilation import precompile_training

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
    """A causal one. Its loss is fused with its head, and its kernels compile together."""

    _tile_runs = "tile.linear_cross_entropy, in training with labels"
    _tile_fuse_loss = True
    _tile_progress: bool | None = None
    _tile_precompiled = False

    @classmethod
    def _tile_namespace(cls, original: Any) -> dict[str, Any]:
        names = list(inspect.signature(original.forward).parameters)[1:]

        def forward(self: Any, *args: Any, **named: Any) -> Any:
            is_transformed = not torch.compiler.is_compiling() and is_under_func_transform()
            if is_transformed or not (self.training and torch.is_grad_enabled()):
                return original.forward(self, *args, **named)
            given = {**dict(zip(names, args, strict=False)), **named}
            # An exported program returns plain tensors.
            fuses = given.get("labels") is not None and not is_exporting() and not self._tile_reason_not_to_fuse()
            if not torch.compiler.is_compiling() and not self._tile_precompiled:
                self._tile_precompiled = True
                precompile_training(self, given, fuses, self._tile_progress)
            if not fuses:
                return original.forward(self, *args, **named)
            head = self.get_output_embeddings()
            head._tile_defers = True
            try:
                return original.forward(self, *args, **named)
            finally:
                head._tile_defers = False

        namespace = {"forward": named_as(original.forward, forward), "_tile_plain_logits": _has_plain_logits(original)}
        if original.loss_function is PreTrainedModel.loss_function:
            namespace["loss_function"] = original.loss_function.getter(_loss_function)
        return super()._tile_namespace(original) | namespace

    def _tile_reason_not_to_fuse(self: Any) -> str | None:
        head = self.get_output_embeddings()
        if not self._tile_fuse_loss:
            return "fuse_loss is False"
        if not self._tile_plain_logits:
            return "the model does more to its logits"
        if type(self).loss_function is self._tile_original.loss_function or loss_of(self) is not ForCausalLMLoss:
            return "the model has a loss function of its own"
        if not isinstance(head, Head) or fusable_weight(head) is None or head.bias is not None:
            return "the head is quantised or skipped, or has a bias, a hook or an adapter"
        return "DataParallel gathers the logits" if is_replica(self) else None

    def _tile_status(self) -> Status:
        reason = self._tile_reason_not_to_fuse()
        return Status(False, f"the loss is not fused: {reason}") if reason else Status(True, self._tile_runs)


def _loss_function(model: Any) -> Any:
    """Ours only within a call whose head defers its matmul."""
    return causal_loss if getattr(model.get_output_embeddings(), "_tile_defers", False) else loss_of(model)


def is_language_model(model: Any) -> bool:
    """The loss of a model with no `loss_type` is the causal one, so its kind is told by `generate`."""
    return (
        model.can_generate()
        and not model.config.is_encoder_decoder
        and LOSS_MAPPING.get(getattr(model, "loss_type", None) or "ForCausalLM") is ForCausalLMLoss
        and model.get_output_embeddings() is not None
        and "labels" in inspect.signature(model.forward).parameters
    )


def _has_plain_logits(original: Any) -> bool:
    """Whether `forward` gives the head's result to the loss function and to its output, and does nothing else to it."""
    tree, scope, uses = syntax_of(original.forward), globals_of(original.forward), []
    outputs = {name for name, value in scope.items() if isinstance(value, type) and issubclass(value, ModelOutput)}
    for node in ast.walk(tree) if tree else ():
        match node:
            case ast.Name("logits"):
                uses.append("any")
            case ast.Assign([ast.Name("logits")], ast.Call(ast.Attribute(ast.Name("self"), "lm_head"))):
                uses.append("head")
            case ast.Call(ast.Attribute(ast.Name("self"), "loss_function")) if _takes_logits(node):
                uses.append("loss")
            case ast.Call(ast.Name(name)) if name in outputs and _takes_logits(node):
                uses.append("output")
    return Counter(uses) == {"any": 3, "head": 1, "loss": 1, "output": 1}


def _takes_logits(call: ast.Call) -> bool:
    passed = [*call.args, *(keyword.value for keyword in call.keywords)]
    return any(isinstance(item, ast.Name) and item.id == "logits" for item in passed)
