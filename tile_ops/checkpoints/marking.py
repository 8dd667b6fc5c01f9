"""Tells `save_pretrained`, `Trainer` and PEFT that a transformers model is quantised."""

from __future__ import annotations

from typing import Any

from torch import nn

from tile_ops.nn.quant_linear import QuantLinear

METHOD, VERSION = "tile_ops", 1


def mark_model(model: nn.Module) -> None:
    """Makes a transformers model and its config say whether it holds quantised layers.

    Loading does not depend on the mark. It tells other loaders that they cannot read the folder, and people what can.
    """
    config = getattr(model, "config", None)
    if config is None or not hasattr(config, "save_pretrained"):
        return
    names = [name for name, module in model.named_modules() if isinstance(module, QuantLinear)]
    mark = getattr(config, "quantization_config", None)
    if names:
        _untie_quantized_weights(model)
        _keep_layers_whole(model, names)
        if mark is None:
            config.quantization_config = dict(quant_method=METHOD, version=VERSION, loader="tile_ops.load_quantized")
        if getattr(model, "hf_quantizer", None) is None:
            vars(model).update(_flags())
    elif isinstance(mark, dict) and mark.get("quant_method") == METHOD:
        del config.quantization_config
    if not names and vars(model).get("quantization_method") == METHOD:
        for name in _flags():
            vars(model).pop(name, None)


def _flags() -> dict[str, Any]:
    """PEFT prepares a model for training only under the names of methods that it knows.

    Of those, `hqq_quantized` is the one that nothing else reads. It keeps the dtypes, and turns checkpointing on.
    """
    from tile_ops.checkpoints.quantizer import Quantizer

    return {"is_quantized": True, "quantization_method": METHOD, "hf_quantizer": Quantizer(), "hqq_quantized": True}


def _untie_quantized_weights(model: Any) -> None:
    """Otherwise the next `tie_weights` would put the embeddings in a quantised head's place.

    The config has one switch for all ties, and some models scale their logits by it. So it goes only with the last tie.
    """
    for owner in model.modules():
        if ties := vars(owner).get("all_tied_weights_keys"):
            gone = {f"{name}.weight" for name, module in owner.named_modules() if isinstance(module, QuantLinear)}
            kept = {target: source for target, source in ties.items() if not {target, source} & gone}
            if kept != ties:
                owner._tied_weights_keys, owner.all_tied_weights_keys = kept, dict(kept)
                if not vars(model).get("all_tied_weights_keys"):
                    owner.config.tie_word_embeddings = False


def _keep_layers_whole(model: Any, names: list[str]) -> None:
    """Saving joins or splits some layers' tensors, to the form that a model was published in. Ours cannot be."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    rules = getattr(model, "_weight_conversions", None)
    for rule in get_model_conversion_mapping(model) if rules is None else rules:
        if isinstance(rule, WeightConverter):
            saving = rule.reverse_transform()
            if any(saving.rename_source_key(f"{name}.weight")[1] for name in names):
                model._weight_conversions = []
