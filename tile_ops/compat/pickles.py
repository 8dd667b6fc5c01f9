"""A pickle of an accelerated model names each mixin by its module. This finds those that have moved since 0.1.0."""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_MOVED = {
    "attention": ("transformers.attention", "Attention"),
    "fusing": ("torch_nn.fusing", "Chain", "GatedMLP"),
    "head": ("transformers.logits", "Head"),
    "language_model": ("transformers.pretrained", "LanguageModel"),
    "layers": ("torch_nn.layers", "Conv1D", "LayerNorm", "Linear", "RMSNorm", "WrittenRMSNorm"),
    "multihead": ("torch_nn.multihead", "EncoderLayer", "MultiheadAttention"),
}


def register_moved_mixins() -> None:
    """`pickle` looks in `sys.modules`, and has no other hook for those who do not own the unpickler."""
    for old, (new, *names) in _MOVED.items():
        module = sys.modules[f"tile_ops.models.{old}"] = ModuleType(f"tile_ops.models.{old}")
        vars(module)["__getattr__"] = partial(_find, new, names)


def _find(new: str, names: list[str], name: str) -> Any:
    if name not in names:  # tools that search all modules must not import transformers
        raise AttributeError(name)
    return getattr(import_module(f"tile_ops.models.{new}"), name)
