"""The methods of other tools, by their `quant_method`."""

from tile_ops.checkpoints.layers import Method
from tile_ops.checkpoints.methods.bitsandbytes import BitsAndBytes
from tile_ops.checkpoints.methods.compressed_tensors import CompressedTensors
from tile_ops.checkpoints.methods.fp8 import Fp8
from tile_ops.checkpoints.methods.gptq import PACKINGS, Gptq
from tile_ops.checkpoints.methods.mxfp4 import Mxfp4
from tile_ops.checkpoints.settings import Settings, unknown
from tile_ops.models.quantizing import METHOD

_METHODS: dict[str, type[Method]] = {
    **dict.fromkeys(PACKINGS, Gptq),
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
    "bitsandbytes": BitsAndBytes,
}


def named_method(settings: Settings) -> Method | None:
    """None if the config names ours, or none: the oldest folders of GPTQ and AWQ are known only by their tensors."""
    name = settings.values.get("quant_method")
    if name in (None, METHOD):
        return None
    if str(name).lower() not in _METHODS:
        raise unknown(settings.file, "quant_method", name, _METHODS)
    return _METHODS[name.lower()](settings)
