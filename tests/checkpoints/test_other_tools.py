"""`load_quantized` on the folders of compressed-tensors, block FP8 and bitsandbytes."""

import json

import pytest
import torch
import transformers
from folders import DOWN, dense_model
from safetensors.torch import save_file
from torch.testing import assert_close
from written_folders import TOKENS, WRITTEN, edited, tensors_of, their_logits

from tests.quant.quant_reference import assert_same_state, decoded, packed
from tile_ops import load_quantized
from tile_ops.nn import QuantLinear

UP = "model.layers.0.mlp.up_proj"
FORMATS = {
    "mixed": ["int8", "fp8", "mxfp4", "int8", "int4", "fp8"],
    "ordered": ["int4"] * 7,
    "nf4": ["nf4"] * 3,
    "fp8": ["fp8"] * 7,
}


def weight_of(path, name=DOWN):
    return decoded(load_quantized(path).get_submodule(name).state_dict())


@pytest.mark.parametrize("name", FORMATS)
def test_the_weights_give_the_writers_logits_and_are_saved_again(tmp_path, name):
    """Through a dense model, since a kernel for each of these layers would take long to compile."""
    model = load_quantized(WRITTEN / name, dtype=torch.float32)
    layers = {key: layer for key, layer in model.named_modules() if isinstance(layer, QuantLinear)}
    assert [layer.format for layer in layers.values()] == FORMATS[name]
    dense = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(WRITTEN / name))
    state = model.state_dict() | {f"{key}.weight": decoded(layer.state_dict()) for key, layer in layers.items()}
    dense.load_state_dict({key: state[key] for key in dense.state_dict()})
    assert_close(dense(TOKENS).logits, their_logits(name), rtol=0, atol=1e-5)
    model.save_pretrained(tmp_path)
    assert_same_state(load_quantized(tmp_path).state_dict(), model.state_dict())


@pytest.mark.backends("cpu", "cuda")
@torch.no_grad()
def test_a_loaded_model_runs(device):
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.float16, 0.02)
    logits = load_quantized(WRITTEN / "fp8", dtype=dtype, device=device)(TOKENS.to(device)).logits
    assert_close(logits.cpu().float(), their_logits("fp8"), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("settings", "name", "scales", "block"),
    [
        ({"weight_block_size": [24, 48]}, "weight_scale_inv", torch.tensor([[1.0, 2], [3, 5]]), (24, 48)),
        ({"weight_block_size": [128, 128], "fmt": "e4m3"}, "weight_scale_inv", torch.tensor([[3.0]]), (128, 128)),
        ({"weight_block_size": None, "activation_scheme": "static"}, "weight_scale", torch.tensor(3.0), (32, 64)),
        ({"scale_fmt": "ue8m0"}, "weight_scale_inv", torch.tensor([[0, 120], [127, 130]]).byte(), (16, 32)),
    ],
    ids=["cut short", "larger than the weight", "whole weight", "exponents"],
)
def test_blocks_of_fp8(tmp_path, settings, name, scales, block):
    good = tensors_of("fp8")
    dense = {key: None if "scale" in key else value.bfloat16() for key, value in good.items()}
    codes = good[f"{DOWN}.weight"]
    layer = {f"{DOWN}.weight": codes, f"{DOWN}.{name}": scales, f"{DOWN}.input_scale": torch.tensor(9.0)}
    values = 2 ** (scales.double() - 127) if scales.dtype == torch.uint8 else torch.atleast_2d(scales.double())
    expected = codes.double() * torch.kron(values, torch.ones(block))[:32, :64]
    assert torch.equal(weight_of(edited("fp8", tmp_path, settings, dense | layer)), expected)


@pytest.mark.parametrize("is_packed", [True, False])
@pytest.mark.parametrize(
    ("weights", "grid"),
    [
        ({"strategy": "tensor"}, (1,)),
        ({"group_size": -1}, (32, 1)),
        ({"strategy": "block", "block_structure": "8x32"}, (4, 2)),
    ],
    ids=["tensor", "channel", "block"],
)
def test_four_bit_integers_with_zero_points_that_are_not_packed(tmp_path, is_packed, weights, grid):
    codes, zeros = torch.randint(-8, 8, (32, 64)).char(), torch.randint(-8, 8, grid).char()
    scales = torch.rand(grid).half()
    group = {"targets": [DOWN], "weights": {"num_bits": 4, "symmetric": False, **weights}}
    parts = {"weight_scale": scales, "weight_zero_point": zeros, "weight_g_idx": torch.full((64,), -1).int()}
    parts |= {"weight_packed": packed(codes + 8)} if is_packed else {"weight_packed": None, "weight": codes}
    settings = {"config_groups.own": group, "format": "pack-quantized" if is_packed else "int-quantized"}
    path = edited("ordered", tmp_path, settings, {f"{DOWN}.{name}": value for name, value in parts.items()})
    zeros, scales = (torch.atleast_2d(each).double() for each in (zeros, scales))
    block = torch.ones(32 // zeros.shape[0], 64 // zeros.shape[1])
    assert torch.equal(weight_of(path), (codes - torch.kron(zeros, block)) * torch.kron(scales, block))


def test_nf4_without_double_quantisation_and_stored_as_floats(tmp_path):
    good, key = tensors_of("nf4"), f"{UP}.weight"
    expected = weight_of(WRITTEN / "nf4", UP)
    state = json.dumps({"quant_type": "nf4", "blocksize": 64, "dtype": "float16", "shape": [64, 32]})
    plain = {
        key: good[key].flatten().view(torch.bfloat16)[:, None],
        f"{key}.absmax": expected.view(-1, 64).abs().amax(1).float(),
        f"{key}.quant_state.bitsandbytes__nf4": torch.tensor(list(state.encode()), dtype=torch.uint8),
        f"{key}.nested_absmax": None,
        f"{key}.nested_quant_map": None,
    }
    assert torch.equal(weight_of(edited("nf4", tmp_path, tensors=plain), UP), expected)


def test_quantised_layers_that_transformers_skips(tmp_path, monkeypatch):
    """DeepSeek ships a layer for predicting a second token."""
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.61.*"])
    extra = {key.replace(".0.", ".61."): value for key, value in tensors_of("fp8").items()}
    assert torch.equal(weight_of(edited("fp8", tmp_path, tensors=extra)), weight_of(WRITTEN / "fp8"))


@pytest.mark.parametrize("method", ["fp8", "compressed-tensors"])
def test_no_dense_weight_is_built(tmp_path, monkeypatch, method):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the profiler sees only this thread
    model = dense_model(hidden_size=256, intermediate_size=1024)
    tensors, settings = {key: value.detach() for key, value in model.named_parameters()}, {"quant_method": method}
    dtype = torch.float8_e4m3fn if method == "fp8" else torch.int8
    for key in [key for key in tensors if "proj" in key]:
        tensors |= {key: tensors[key].to(dtype), f"{key}_scale": torch.ones(1)}
    if method != "fp8":
        group = {"targets": ["Linear"], "weights": {"num_bits": 8}}
        settings |= {"format": "int-quantized", "config_groups": {"all": group}}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_diff_dict() | {"quantization_config": settings}))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        load_quantized(tmp_path, dtype=torch.float32)
    largest = max(event.self_cpu_memory_usage for event in profile.events() if event.name.startswith("aten::"))
    assert 256 * 1024 <= largest < 256 * 1024 * 2


def test_settings_under_their_early_name(tmp_path):
    config = json.loads((edited("ordered", tmp_path) / "config.json").read_text())
    config["compression_config"] = config.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_state(load_quantized(tmp_path).state_dict(), load_quantized(WRITTEN / "ordered").state_dict())
