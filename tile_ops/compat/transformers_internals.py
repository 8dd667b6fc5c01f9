"""The private names of transformers that we use. `tests/models/test_contracts.py` holds transformers to each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

_BY_ROWS = [{(name, 0)} for name in ("Chunk", "Split", "Concatenate")]


def chosen_attention(module: Any) -> Any:
    return getattr(getattr(module, "config", None), "_attn_implementation", None)


def loss_of(model: Any) -> Any:
    """What `loss_function` gives, without the warning that would break a graph."""
    if hasattr(model, "_loss_function"):
        return model._loss_function
    return LOSS_MAPPING.get(getattr(model, "loss_type", None), ForCausalLMLoss)


def untie(model: Any, keys: set[str]) -> bool:
    """Makes `tie_weights` leave these weights alone. Says whether any was tied."""
    ties = vars(model).get("all_tied_weights_keys") or {}
    kept = {target: source for target, source in ties.items() if not {target, source} & keys}
    if kept != ties:
        model._tied_weights_keys, model.all_tied_weights_keys = kept, dict(kept)
    return kept != ties


def save_unconverted(model: Any, keys: set[str]) -> None:
    """Saving joins or splits some weights, to the form that a model was published in. It must not do that to these.

    Nor may it rename a weight of experts, whose stack would be left behind.
    """
    rules = getattr(model, "_weight_conversions", None)
    rules = get_model_conversion_mapping(model) if rules is None else rules
    stacks = {key for key in keys if not key.endswith(".weight")}
    guarded = [(rule, keys if isinstance(rule, WeightConverter) else stacks) for rule in rules]
    savings = [(rule.reverse_transform(), kept) for rule, kept in guarded if kept]
    if any(saving.rename_source_key(key)[1] for saving, kept in savings for key in kept):
        model._weight_conversions = []


class Loading(NamedTuple):
    """Where loading puts a key of a file, if anywhere. A tensor that it converts has a pattern and rules."""

    key: str | None
    pattern: str | None = None
    rules: tuple[Any, ...] = ()

    @property
    def steps(self) -> set[tuple[str, int | None]]:
        """Each conversion's name, and the axis that it joins or cuts along."""
        return {(type(step).__name__, getattr(step, "dim", None)) for rule in self.rules for step in rule.operations}

    def regrouped_rows(self) -> tuple[tuple[str, ...], list[str]] | None:
        """If the tensor is only cut by rows, or joined to others by rows: the keys made, and the patterns joined."""
        patterns = {(tuple(rule.source_patterns), tuple(rule.target_patterns)) for rule in self.rules}
        if self.key is None or len(patterns) != 1 or self.steps not in _BY_ROWS:
            return None
        ((sources, targets),) = patterns
        before, found, after = self.key.partition(targets[0])
        if not found or any("*" in pattern for pattern in sources + targets):
            return None
        return tuple(before + target + after for target in targets), list(sources)


def loadings(model: Any, saved_keys: Iterable[str]) -> Iterator[Loading]:
    rules, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    for key in saved_keys:
        renamed, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if renamed in state:
            yield Loading(renamed, pattern, tuple(rule for rule in converters if pattern in rule.source_patterns))
        else:
            yield Loading(key if key in state else None)


def loaded_keys(model: Any, saved_keys: Iterable[str]) -> Iterator[tuple[str | None, bool]]:
    """Where loading puts each key of a file, if anywhere, and whether it joins or splits the tensor on the way."""
    return ((each.key, each.pattern is not None) for each in loadings(model, saved_keys))


def loaded_dtype(model: Any, key: str, dtype: torch.dtype) -> torch.dtype:
    """What a weight is cast to when the model is loaded in `dtype`."""
    kept = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        kept += getattr(model, "_keep_in_fp32_modules", None) or ()
    return torch.float32 if any(part in key for part in kept) else dtype
