"""What we do not implement of compressed-tensors, block FP8 and bitsandbytes is refused by name."""

import json

import pytest
import torch
from folders import DOWN
from written_folders import edited, tensors_of

from tile_dsl import TileError
from tile_ops import load_quantized

GROUP = "config_groups.group_0"
WEIGHTS = f"{GROUP}.weights"
STATE = "weight.quant_state.bitsandbytes__nf4"


def state(**changes):
    values = json.loads(bytes(tensors_of("nf4")[f"{DOWN}.{STATE}"].tolist())) | changes
    return torch.tensor(list(json.dumps(values).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("ordered", "kv_cache_scheme", {"num_bits": 8, "type": "float"}),
        ("ordered", "transform_config", {"config_groups": {"u": {"type": "hadamard"}}}),
        ("ordered", "sparsity_config.format", "sparse-24-bitmask"),
        ("ordered", "moe_sparsity_config", {"method": "prune"}),
        ("ordered", "quantization_status", "calibration"),
        ("ordered", "config_groups", {}),
        ("ordered", "config_groups.W4A16", ["Linear"]),
        ("ordered", "ignore", ["re:(lm_head"]),
        ("ordered", f"{GROUP}.targets", "Linear"),
        ("ordered", f"{GROUP}.format", "nvfp4-pack-quantized"),
        ("ordered", f"{GROUP}.format", "marlin-24"),
        ("ordered", f"{GROUP}.output_activations", {"num_bits": 8}),
        ("ordered", f"{WEIGHTS}.num_bits", 3),
        ("ordered", f"{WEIGHTS}.type", "float"),
        ("ordered", f"{WEIGHTS}.strategy", "tensor_group"),
        ("ordered", f"{WEIGHTS}.group_size", 8),
        ("ordered", f"{WEIGHTS}.dynamic", True),
        ("ordered", f"{WEIGHTS}.symmetric", "false"),
        ("ordered", f"{WEIGHTS}.not_invented_yet", 1),
        ("mixed", "config_groups.group_1.input_activations.num_bits", 4),
        ("mixed", "config_groups.group_1.weights.symmetric", False),
        ("fp8", "fmt", "e5m2"),
        ("fp8", "scale_fmt", "e4m3"),
        ("fp8", "expert_dtype", "nvfp4"),
        ("fp8", "weight_block_size", [128]),
        ("fp8", "kv_cache_scheme", "static"),
        ("nf4", "bnb_4bit_quant_type", "fp4"),
        ("nf4", "bnb_4bit_quant_type", None),
        ("nf4", "load_in_8bit", True),
    ],
)
def test_settings_are_refused_before_any_tensor_is_read(tmp_path, name, key, value):
    (edited(name, tmp_path, {key: value}) / "model.safetensors").unlink()
    with pytest.raises(TileError, match=f"`{key}`"):
        load_quantized(tmp_path)


@pytest.mark.parametrize(
    ("name", "settings", "parts", "message"),
    [
        ("ordered", {"ignore": ["re:.*mlp"]}, {}, "it is quantised, but it is in the config's `ignore`"),
        ("ordered", {f"{GROUP}.targets": ["down_proj"]}, {}, "in the `targets` of no config group"),
        ("ordered", {f"{WEIGHTS}.group_size": 32}, {}, r"`weight_scale` has shape \(32, 4\), but .* 1 by 32"),
        ("ordered", {f"{WEIGHTS}.num_bits": 8}, {}, r"`weight_packed` has shape \(32, 8\)"),
        ("ordered", {f"{WEIGHTS}.symmetric": True}, {}, "`weight_zero_point` is not 0"),
        ("ordered", {}, {"weight_zero_point": None}, "`weight_zero_point` is missing"),
        ("ordered", {}, {"weight_zero_point": torch.full((32, 4), 8).char()}, "holds 8, but the config says 4 bits"),
        ("ordered", {}, {"weight_g_idx": None}, "`weight_g_idx` is missing, but the config sets `actorder`"),
        ("ordered", {}, {"weight_g_idx": torch.full((64,), 4)}, "`weight_g_idx` holds 4"),
        ("ordered", {}, {"weight_shape": torch.tensor([32, 60])}, "its weight is 32 by 60, not 32 by 64"),
        ("ordered", {}, {"weight_global_scale": torch.ones(1)}, f"holds `{DOWN}.weight_global_scale`"),
        ("fp8", {}, {"weight_scale_inv": None}, f"`{DOWN}.weight` of .* is torch.float8_e4m3fn, but has no scales"),
        ("fp8", {}, {"weight_scale_inv": torch.full((2, 2), torch.inf)}, "holds NaN or infinity"),
        ("fp8", {}, {"weight_scale_inv": torch.ones(2, 2).byte()}, "`weight_scale_inv` is torch.uint8"),
        ("fp8", {}, {"weight": torch.ones(32, 64).to(torch.float8_e5m2)}, "`weight` is torch.float8_e5m2"),
        ("fp8", {}, {"weight": torch.full((32, 64), torch.nan).to(torch.float8_e4m3fn)}, "`weight` holds NaN"),
        ("fp8", {"weight_block_size": [16, 40]}, {}, "its groups have 40 inputs"),
        ("nf4", {}, {"weight.quant_map": torch.linspace(-1, 1, 16)}, "does not hold the levels of NF4"),
        ("nf4", {}, {"weight.nested_absmax": None}, "`weight.nested_absmax` is missing"),
        ("nf4", {}, {STATE: torch.ones(3).byte()}, "is no JSON object"),
        ("nf4", {}, {STATE: state(shape=[64, 32])}, "its weight is 64 by 32, not 32 by 64"),
        ("nf4", {}, {STATE: state(blocksize=72)}, "its blocks of 72 begin anywhere in its rows of 64"),
        ("nf4", {}, {STATE: state(not_invented_yet=1)}, "sets `not_invented_yet`"),
    ],
)
def test_tensors_that_do_not_fit_their_settings(tmp_path, name, settings, parts, message):
    path = edited(name, tmp_path, settings, {f"{DOWN}.{part}": tensor for part, tensor in parts.items()})
    with pytest.raises(TileError, match=message):
        load_quantized(path)
