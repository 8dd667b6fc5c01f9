"""Tells `save_pretrained`, `Trainer` and PEFT that a transformers model is quantised."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer

from tile_dsl import TileError
from tile_ops.compat.transformers_internals import save_unconverted, untie
from tile_ops.models.quantizing import METHOD, VERSION
from tile_ops.nn import QuantLinear, QuantStack

# PEFT prepares a model for training only under the names of methods that it knows. Of those, `hqq_quantized` is the one
# that nothing else reads. It keeps the dtypes, and turns checkpointing on.
_FLAGS = {"is_quantized": True, "quantization_method": METHOD, "hqq_quantized": True}


class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True  # under adapters
    is_compileable = True

    def __init__(self) -> None:
        super().__init__(SimpleNamespace(quant_method=METHOD))

    def is_serializable(self) -> bool:
        return True

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        remedy = "call tile_ops.restore, or for a loaded folder each layer's `dequantize`"
        raise TileError("transformers cannot make the layers of tile-ops dense", remedy=remedy)


def mark_model(model: Any) -> None:
    """Makes the model and its config say whether it holds quantised layers.

    Loading does not depend on the mark. It tells other loaders that they cannot read the folder, and people what can.
    """
    config = model.config
    mark = getattr(config, "quantization_config", None)
    if keys := _quantized_keys(model):
        # The next `tie_weights` would put the embeddings in a quantised head's place. The config has one switch for all
        # ties, and some models scale their logits by it, so that goes only with the last tie.
        for owner in filter(lambda module: isinstance(module, PreTrainedModel), model.modules()):
            if untie(owner, _quantized_keys(owner)) and not vars(model).get("all_tied_weights_keys"):
                owner.config.tie_word_embeddings = False
        save_unconverted(model, keys)
        if mark is None:
            config.quantization_config = dict(quant_method=METHOD, version=VERSION, loader="tile_ops.load_quantized")
        if getattr(model, "hf_quantizer", None) is None:
            vars(model).update(_FLAGS, hf_quantizer=Quantizer())
        return
    if isinstance(mark, dict) and mark.get("quant_method") == METHOD:
        del config.quantization_config
    if vars(model).get("quantization_method") == METHOD:
        for name in (*_FLAGS, "hf_quantizer"):
            vars(model).pop(name, None)


def _quantized_keys(model: Any) -> set[str]:
    """Of the dense weights that are gone."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, QuantLinear)}
    return {
        f"{name.rpartition('.')[0]}.{module.replaces}" if isinstance(module, QuantStack) else f"{name}.weight"
        for name, module in layers.items()
    }
