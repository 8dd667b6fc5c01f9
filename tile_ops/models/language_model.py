"""A causal language model of transformers: its loss is fused with its head, and its kernels compile together."""

from __future__ import annotations

import ast
import inspect
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from tile_ops.models.formulas import syntax_of
from tile_ops.models.fusing import fusable_weight
from tile_ops.models.head import Head
from tile_ops.models.loss import causal_loss
from tile_ops.models.pretrained import Pretrained
from tile_ops.models.rehearsal import rehearse_training
from tile_ops.models.renaming import named_as


class LanguageModel(Pretrained):
    _tile_is_container = False
    _tile_fuse_loss = True
    _tile_progress: bool | None = None
    _tile_rehearsed = False

    @classmethod
    def _tile_namespace(cls, original: Any) -> dict[str, Any]:
        names = list(inspect.signature(original.forward).parameters)[1:]

        def forward(self: Any, *args: Any, **named: Any) -> Any:
            is_transformed = not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()
            if is_transformed or not (self.training and torch.is_grad_enabled()):
                return original.forward(self, *args, **named)
            given = {**dict(zip(names, args, strict=False)), **named}
            # An exported program returns plain tensors. In torch 2.11, `is_exporting()` is true in any compile.
            fuses = given.get("labels") is not None and not torch.compiler._is_exporting_flag
            fuses = fuses and self._tile_reason_not_to_fuse() is None
            if not torch.compiler.is_compiling() and not self._tile_rehearsed:
                self._tile_rehearsed = True
                rehearse_training(self, given, fuses, self._tile_progress)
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
        if type(self).loss_function is self._tile_original.loss_function or _their_loss(self) is not ForCausalLMLoss:
            return "the model has a loss function of its own"
        if not isinstance(head, Head) or fusable_weight(head) is None or head.bias is not None:
            return "the head is quantised or skipped, or has a bias, a hook or an adapter"
        return "DataParallel gathers the logits" if getattr(self, "_is_replica", False) else None

    def _tile_summary(self) -> str:
        reason = self._tile_reason_not_to_fuse()
        return f"the loss is not fused: {reason}" if reason else "tile.linear_cross_entropy, in training with labels"


def _their_loss(model: Any) -> Any:
    if hasattr(model, "_loss_function"):
        return model._loss_function
    return LOSS_MAPPING.get(getattr(model, "loss_type", None), ForCausalLMLoss)


def _loss_function(model: Any) -> Any:
    """Ours only within a call whose head defers its product."""
    return causal_loss if getattr(model.get_output_embeddings(), "_tile_defers", False) else _their_loss(model)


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
    tree = syntax_of(original.forward)
    nodes = list(ast.walk(tree)) if tree else []
    uses = sum(isinstance(node, ast.Name) and node.id == "logits" for node in nodes)
    kinds = []
    for node in nodes:
        match node:
            case ast.Assign([ast.Name("logits")], ast.Call(ast.Attribute(ast.Name("self"), "lm_head"))):
                kinds.append("head")
            case ast.Call(function, args, keywords):
                passed = [*args, *(keyword.value for keyword in keywords)]
                if any(isinstance(item, ast.Name) and item.id == "logits" for item in passed):
                    name = ast.unparse(function)
                    kinds.append("output" if "Output" in name else name)
    return uses == 3 and sorted(kinds) == ["head", "output", "self.loss_function"]
