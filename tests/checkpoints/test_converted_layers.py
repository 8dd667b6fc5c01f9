"""Layers that a file names, stacks or joins otherwise than the model, against what transformers loads."""

import json
import re

import pytest
import torch
import transformers
from folders import GPTQ, Folder, dense_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from tests.quant.quant_reference import assert_same_state, checkpoint, decoded
from tile_dsl import TileError
from tile_ops import load_quantized
from tile_ops.nn import QuantLinear, QuantStack

EXPERTS = "model.layers.0.mlp.experts"
SIZES = {"intermediate_size": 96, "num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 64}
FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}


def model_of(kind, **changes):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {kind}")
    return dense_model(kind, **{**SIZES, **changes})


def published(model, path):
    """Its tensors, under the names of the published files."""
    model.save_pretrained(path)
    return {key: tensor.clone() for key, tensor in load_file(path / "model.safetensors").items()}


def write(path, tensors, settings=None):
    config = json.loads((path / "config.json").read_text())
    config.pop("quantization_config", None)
    (path / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    (path / "model.safetensors").unlink()
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path / "model.safetensors")
    return path


def fp8_folder(model, path, pattern):
    """Returns what transformers loads from a dense file of the same weights, and the quantised file's tensors."""
    dense = published(model, path)
    tensors = dict(dense)
    for key in filter(re.compile(pattern).search, list(dense)):
        *experts, rows, columns = dense[key].shape
        codes = torch.randn(dense[key].shape).to(torch.float8_e4m3fn)
        scales = torch.randint(1, 99, (*experts, -(-rows // 32), columns // 32)).float()
        dense[key] = codes.float() * torch.kron(scales, torch.ones(32, 32))[..., :rows, :]
        tensors |= {key: codes, f"{key}_scale_inv": scales}
    reference = type(model).from_pretrained(write(path, dense))
    write(path, tensors, FP8)
    return reference, tensors


def assert_same_weights(model, reference):
    """Decoded here, to spare the kernels' compiling. Returns the names of those that are quantised."""
    found = {}
    for name, layer in model.named_modules():
        if isinstance(layer, QuantStack):
            owner = reference.get_submodule(prefix := name.rpartition(".")[0])
            weight = decoded(layer.state_dict()).unflatten(0, (layer.experts, -1))[:, : layer.rows]
            if layer.replaces == "gate_up_proj" and getattr(owner, "is_concatenated", True):
                weight = torch.cat([weight[:, 0::2], weight[:, 1::2]], 1)
            found[f"{prefix}.{layer.replaces}"] = weight.mT if getattr(owner, "is_transposed", True) else weight
        elif isinstance(layer, QuantLinear):
            found[f"{name}.weight"] = decoded(layer.state_dict())
    weights = dict(model.named_parameters()) | {name: weight.float() for name, weight in found.items()}
    assert_close(weights, dict(reference.named_parameters()), rtol=0, atol=0)
    return {re.sub(r".*layers\.\d+\.", "", name) for name in found}


@pytest.mark.parametrize(
    ("kind", "changes", "pattern"),
    [
        ("granitemoe", {}, "put_linear"),
        ("llama4_text", {"intermediate_size_mlp": 32}, r"\.experts\."),
        ("gpt_oss", {"intermediate_size": 64}, r"experts\..*proj$"),
    ],
    ids=["under other names", "inputs first", "inputs first and square"],
)
def test_stacked_experts(tmp_path, kind, changes, pattern):
    reference, _ = fp8_folder(model_of(kind, **changes), tmp_path, pattern)
    assert len(assert_same_weights(load_quantized(tmp_path), reference)) == 2


def test_stacks_of_the_gate_and_of_the_up_projection(tmp_path):
    text = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    text |= {"vocab_size": 48, "head_dim": 16, "n_routed_experts": 2, "num_experts_per_tok": 1, "sliding_window": 8}
    text |= {"moe_intermediate_size": 64, "share_expert_dim": 32, "mlp_layer_types": ["sparse"]}
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 56}
    if "step3p7" not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers has no step3p7")
    config = transformers.AutoConfig.for_model("step3p7", text_config=text, vision_config=vision)
    reference, _ = fp8_folder(transformers.Step3p7ForConditionalGeneration(config), tmp_path, r"moe\.\w+_proj")
    assert len(assert_same_weights(load_quantized(tmp_path), reference)) == 2


def test_stacks_that_cannot_be_read(tmp_path):
    _, tensors = fp8_folder(model_of("granitemoe", intermediate_size=64), tmp_path, "put_linear")
    first = "model.layers.0.block_sparse_moe.input_linear.weight"
    for change, message in [
        (lambda tensor: tensor[0], r"`weight\w*` has shape \(\d+, \d+\), but there are 2 experts"),
        (lambda tensor: tensor.mT, "output_linear` of .* does not show which axis is their inputs"),
    ]:
        write(tmp_path, tensors | {key: change(tensors[key]) for key in (first, f"{first}_scale_inv")}, FP8)
        with pytest.raises(TileError, match=message):
            load_quantized(tmp_path)


@pytest.fixture
def converting(monkeypatch):
    """Gives Llama the conversions that other models have."""
    from transformers import conversion_mapping, core_model_loading

    def convert(kind, sources, targets, *names):
        steps = [getattr(core_model_loading, name)(dim=0) for name in names]
        original = conversion_mapping.get_checkpoint_conversion_mapping

        def rules(name):
            return [core_model_loading.WeightConverter(sources, targets, steps)] if name == kind else original(name)

        monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", rules)

    return convert


def regrouped_folder(path, kind, removed, added, **options):
    """Returns a GPTQ folder with layers of 64 inputs and `added` outputs, and transformers' model of those weights."""
    model = dense_model(kind, intermediate_size=96, pad_token_id=0, tie_word_embeddings=False)
    folder = Folder(path, GPTQ, model, {name: None for name, _ in model.named_modules()})
    folder.tensors = {key: tensor for key, tensor in folder.tensors.items() if not re.search(removed, key)}
    dense = dict(folder.tensors)
    for name, rows in added.items():
        parts, dense[f"model.layers.0.mlp.{name}.weight"] = checkpoint(64, rows, unit=2**-9, **options)
        folder.tensors |= {f"model.layers.0.mlp.{name}.{part}": tensor for part, tensor in parts.items()}
    return folder, type(model).from_pretrained(None, config=model.config, state_dict=dense, dtype=torch.float32)


def test_a_layer_that_is_cut_in_activation_order(tmp_path, converting):
    converting("llama", "mlp.both.weight", ["mlp.up_proj.weight", "mlp.gate_proj.weight"], "Chunk")
    folder, reference = regrouped_folder(
        tmp_path / "a", "llama", "gate_|up_", {"both": 192}, group_size=32, shuffled=True
    )
    folder.config["quantization_config"] = GPTQ | {"group_size": 32, "desc_act": True}
    model = load_quantized(folder.write(), dtype=torch.float32)
    assert assert_same_weights(model, reference) == {"mlp.gate_proj.weight", "mlp.up_proj.weight"}
    model.save_pretrained(tmp_path)
    assert_same_state(load_quantized(tmp_path).state_dict(), model.state_dict())


def test_layers_that_are_joined(tmp_path, converting):
    converting("phi3", ["mlp.w3.weight", "mlp.w1.weight"], "mlp.gate_up_proj.weight", "Concatenate")
    folder, reference = regrouped_folder(tmp_path, "phi3", "gate_up", {"w1": 96, "w3": 96})
    model = load_quantized(folder.write(), dtype=torch.float32)
    assert assert_same_weights(model, reference) == {"mlp.gate_up_proj.weight"}
    folder.config["quantization_config"] = GPTQ | {"dynamic": {"+:.*": {"bits": 8}}}
    folder.tensors |= {f"model.layers.0.mlp.w1.{part}": each for part, each in checkpoint(64, 96, bits=8)[0].items()}
    with pytest.raises(TileError, match="differs in format or activation order from a layer that the model joins"):
        load_quantized(folder.write())


def test_a_layer_whose_rows_are_also_reordered_is_refused(tmp_path, converting):
    converting("llama", "mlp.both.weight", ["mlp.up_proj.weight", "mlp.gate_proj.weight"], "Interleave", "Chunk")
    folder, _ = regrouped_folder(tmp_path, "llama", "gate_|up_", {"both": 192})
    with pytest.raises(TileError, match="mlp.both` of .* not a plain linear layer"):
        load_quantized(folder.write())


def test_deepseek_v4_with_fp4_experts_and_a_grouped_projection(tmp_path):
    sizes = {"n_routed_experts": 4, "moe_intermediate_size": 96, "q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2}
    model = model_of("deepseek_v4", num_attention_heads=2, index_n_heads=1, index_head_dim=64, **sizes)
    tensors = published(model, tmp_path)
    for key in filter(re.compile(r"(\.w[123]|\.wo_[ab])\.weight").search, list(tensors)):
        rows, columns = tensors[key].shape
        if ".experts." in key:
            tensors[key], height = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8), 1
        else:
            tensors[key], height = torch.randn(rows, columns).to(torch.float8_e4m3fn), 32
        exponents = torch.randint(120, 128, (rows // height, columns // 32), dtype=torch.uint8)
        tensors[key.removesuffix("weight") + "scale"] = exponents.view(torch.float8_e8m0fnu)
    settings = FP8 | {"scale_fmt": "ue8m0", "expert_dtype": "fp4", "fmt": "float8_e4m3fn", "dequantize": True}
    reference = type(model).from_pretrained(write(tmp_path, tensors, settings), dtype=torch.float32)
    loaded = load_quantized(tmp_path)
    quantized = assert_same_weights(loaded, reference)
    assert loaded.get_submodule(EXPERTS).first_stack.format == "mxfp4"
    assert "self_attn.o_b_proj.weight" in quantized and "self_attn.o_a_proj.weight" not in quantized
