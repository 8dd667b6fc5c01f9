"""FP8 with a scale for each block, as DeepSeek and Qwen ship it, or with one for the whole weight."""

from __future__ import annotations

import torch

from tile_ops.checkpoints.layers import Method, Parts, Place, check_names, check_untransposed, rename_stacked
from tile_ops.checkpoints.methods.gptq import HARMLESS
from tile_ops.checkpoints.settings import Settings
from tile_ops.quant.blocks import Block, as_grid, float_scales, fp8_codes, read_blocks
from tile_ops.quant.formats import QuantizedWeight, check_tensor, code_bytes

_SCALES = ("weight_scale_inv", "weight_scale")  # both multiply the codes; the second is AutoFP8's name
_OF_ACTIVATIONS = ("activation_scale", "input_scale")
_DEFAULT_BLOCK = (128, 128)
_FP4_BLOCK = (1, 32)
_FP4_PAIRS = (torch.int8, torch.float4_e2m1fn_x2)

_READ = ("quant_method", "activation_scheme", "scale_fmt", "weight_block_size")
# What the tensors show by themselves, and a choice of transformers' loader
_HARMLESS = (
    "modules_to_convert",
    "modules_to_not_convert",
    "ignored_layers",
    "weight_per_tensor",
    "act_per_tensor",
    "dequantize",
)
_ORDINARY: dict[str, tuple[str | int, ...]] = {
    "fmt": ("e4m3", "float8_e4m3fn"),
    "expert_dtype": ("fp8", "fp4"),
    "data_type": ("fp", "fp8"),
    "act_bits": (8, 16, 32),
}


class Fp8(Method):
    marks, names = _SCALES, ("weight", *_SCALES, *_OF_ACTIVATIONS)

    @staticmethod
    def rename(tensors: dict[str, torch.Tensor]) -> None:
        """DeepSeek-V4 says `scale`, which is also the name of some dense parameters."""
        rename_stacked(tensors, {"_scale_inv": _SCALES[0], "": "weight", "_activation_scale": "activation_scale"})
        for layer in [key.removesuffix(".scale") for key in tensors if key.endswith(".scale")]:
            if f"{layer}.weight" in tensors and tensors[f"{layer}.weight"].itemsize == 1:
                tensors[f"{layer}.{_SCALES[0]}"] = tensors.pop(f"{layer}.scale")

    def __init__(self, settings: Settings) -> None:
        settings.check_keys([*_READ, *_HARMLESS, *HARMLESS], _ORDINARY)  # auto-round leaves its notes here too
        settings.choice("activation_scheme", ["dynamic", "static"], "dynamic")
        self.has_exponents = settings.choice("scale_fmt", ["float", "ue8m0"], "float") == "ue8m0"
        self.block = settings.block("weight_block_size") if settings.values.get("weight_block_size") else None

    def read(self, parts: Parts, place: Place) -> QuantizedWeight:
        check_untransposed(place)
        name = next(name for name in _SCALES if name in parts)
        check_names(parts, ["weight"], ["weight", name, *_OF_ACTIVATIONS])
        if parts["weight"].dtype in _FP4_PAIRS:
            return _read_fp4(parts["weight"], name, parts[name], place.shape)
        codes = fp8_codes("weight", parts["weight"], place.shape)
        scales = float_scales(name, parts[name], self.has_exponents)
        block: Block = self.block or ((None, None) if scales.numel() == 1 else _DEFAULT_BLOCK)
        return read_blocks("fp8", codes, place.shape[1], block, as_grid(name, scales, place.shape, block))


def _read_fp4(codes: torch.Tensor, name: str, scales: torch.Tensor, shape: tuple[int, int]) -> QuantizedWeight:
    """DeepSeek-V4's experts are MXFP4."""
    check_tensor("weight", codes, (shape[0], code_bytes(shape[1], "mxfp4")), _FP4_PAIRS)
    check_tensor(name, scales, scales.shape, [torch.float8_e8m0fnu, torch.uint8])
    exponents = as_grid(name, scales.view(torch.uint8), shape, _FP4_BLOCK)
    return read_blocks("mxfp4", codes.view(torch.uint8), shape[1], _FP4_BLOCK, exponents)
