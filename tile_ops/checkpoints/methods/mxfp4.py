"""MXFP4 as GPT-OSS ships its experts: (experts, out, groups, 16) bytes of codes, and an exponent for each group."""

from __future__ import annotations

import torch

from tile_dsl import cdiv
from tile_ops.checkpoints.layers import Method, Parts, Place, check_names, rename_stacked
from tile_ops.checkpoints.settings import Settings
from tile_ops.quant.blocks import read_blocks
from tile_ops.quant.formats import QuantizedWeight, check_tensor, code_bytes

_GROUP = 32


class Mxfp4(Method):
    marks = names = ("blocks", "scales")

    @staticmethod
    def rename(tensors: dict[str, torch.Tensor]) -> None:
        rename_stacked(tensors, {"_blocks": "blocks", "_scales": "scales"})

    def __init__(self, settings: Settings) -> None:
        settings.check_keys(["quant_method", "modules_to_not_convert", "dequantize"])

    def read(self, parts: Parts, place: Place) -> QuantizedWeight:
        check_names(parts, self.names, self.names)
        rows, columns = place.shape
        check_tensor("blocks", parts["blocks"], (rows, cdiv(columns, _GROUP), _GROUP // 2), [torch.uint8])
        check_tensor("scales", parts["scales"], (rows, cdiv(columns, _GROUP)), [torch.uint8])
        codes = parts["blocks"].flatten(1)[:, : code_bytes(columns, "mxfp4")]
        return read_blocks("mxfp4", codes, columns, (1, _GROUP), parts["scales"])
