"""What transformers asks of the method that quantised a model."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from transformers.quantizers import HfQuantizer

from tile_dsl import TileError
from tile_ops.checkpoints.marking import METHOD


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
