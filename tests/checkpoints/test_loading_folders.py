"""`load_quantized` on the folders of GPTQ and AWQ."""

import json

import pytest
import torch
import transformers
from folders import AWQ, DOWN, GPTQ, Folder, dense_model
from torch.testing import assert_close

from tile_ops import load_quantized


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize(
    ("settings", "options"),
    [({**GPTQ, "desc_act": True}, {"shuffled": True}), (AWQ, {"kind": "awq"})],
    ids=["gptq", "awq"],
)
def test_a_sharded_folder_computes_what_its_dense_model_does(device, tmp_path, settings, options):
    folder, dtype = Folder(tmp_path, settings, **options), torch.float32 if device == "cpu" else torch.float16
    path = folder.write(shards=3, files={"generation_config.json": {"eos_token_id": [2, 7]}})
    model, tokens = load_quantized(path, dtype=dtype, device=device), torch.randint(48, (2, 5))
    folder.assert_loaded(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (model.training, model.dtype, model.generation_config.eos_token_id) == (False, dtype, [2, 7])
    with torch.no_grad():
        logits, tolerance = model(tokens.to(device)).logits.cpu().float(), 1e-4 if device == "cpu" else 0.02
        assert_close(logits, folder.dense(tokens).logits, rtol=0, atol=tolerance)


AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "data_type": "int"}
TUNED = {"autoround_version": "0.16.1", "iters": 200, "act_bits": 16, "act_dynamic": True, "rotation_config": None}
TUNED |= {"extra_config": {"lm_head": {"bits": 16, "data_type": "float", "act_bits": 16}}}
PLACES = {
    "every key of transformers' GPTQ": (transformers.GPTQConfig(4, dataset="c4", sym=False).to_dict(), {}, {}),
    "every key of transformers' AWQ": (transformers.AwqConfig().to_dict(), {}, {"kind": "awq"}),
    "auto-round's notes": ({**AUTO_ROUND, **TUNED}, {}, {}),
    "quantization_config.json": (None, {"quantization_config.json": GPTQ}, {}),
    "AutoGPTQ's own file": (None, {"quantize_config.json": {"bits": 4, "group_size": -1}}, {"group_size": -1}),
    "AutoAWQ's own file": (
        None,
        {"quant_config.json": {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}},
        {"kind": "awq", "group_size": 32},
    ),
    "version 2, said once": (GPTQ, {"quantize_config.json": {**GPTQ, "checkpoint_format": "gptq_v2"}}, {"version": 2}),
    "eight bits": ({**GPTQ, "bits": 8}, {}, {"bits": 8}),
    "auto-round's GPTQ": ({**AUTO_ROUND, "packing_format": "auto_round:auto_gptq"}, {}, {}),
    "auto-round's AWQ": ({**AUTO_ROUND, "packing_format": "auto_round:auto_awq"}, {}, {"kind": "awq"}),
    "auto-round's own": ({**AUTO_ROUND, "packing_format": "auto_round"}, {}, {"version": 2}),
}


@pytest.mark.parametrize("place", PLACES)
def test_each_place_and_alias_of_the_settings(tmp_path, place):
    settings, files, options = PLACES[place]
    folder = Folder(tmp_path, settings, **options)
    folder.assert_loaded(load_quantized(str(folder.write(files=files))))


def test_skipped_layers_mixed_widths_and_a_quantised_tied_head(tmp_path):
    dynamic = {r"+:.*down_proj.*": {"bits": 8, "group_size": 32}, r"-:.*q_proj.*": {}}
    layers = {DOWN: {"bits": 8, "group_size": 32}, "model.layers.0.self_attn.q_proj": None, "lm_head": {}}
    folder = Folder(tmp_path, {**GPTQ, "dynamic": dynamic, "lm_head": True}, layers=layers)
    model = load_quantized(folder.write())
    model.tie_weights()
    folder.assert_loaded(model)


def test_gpt2_whose_weights_are_transposed_and_named_without_a_prefix(tmp_path):
    folder = Folder(tmp_path, model=dense_model("gpt2"))
    folder.tensors = {name.removeprefix("transformer."): tensor for name, tensor in folder.tensors.items()}
    folder.assert_loaded(load_quantized(folder.write()))


def test_names_that_transformers_translates(tmp_path):
    folder = Folder(tmp_path, model=dense_model("gpt_neox"), layers={"lm_head": {}, "embed_out": {}})
    folder.tensors = {name.replace("lm_head", "embed_out"): tensor for name, tensor in folder.tensors.items()}
    folder.assert_loaded(load_quantized(folder.write()))


def test_what_old_tools_left_in_their_folders(tmp_path):
    folder = Folder(tmp_path)
    folder.config |= {"architectures": ["LLaMAForCausalLM"], "_attn_implementation": "flash_attention_2"}
    folder.config["torch_dtype"] = folder.config.pop("dtype")
    bias = folder.dense.get_submodule(DOWN).bias = torch.nn.Parameter(torch.ones(64))
    folder.tensors |= {
        f"{DOWN}.bias": bias.detach().half(),
        "model.layers.0.mlp.up_proj.bias": torch.zeros(288).half(),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32),
        "lm_head.weight": folder.tensors["model.embed_tokens.weight"].clone(),
    }
    path = folder.write(name="gptq_model-4bit-128g")
    (path / "._gptq_model-4bit-128g.safetensors").write_bytes(b"macOS")
    (path / "config.json").write_text(json.dumps(folder.config, indent=2).replace("\n", "\r\n"), encoding="utf-8-sig")
    model = load_quantized(path)
    folder.assert_loaded(model)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}


def test_a_cast_to_bfloat16_keeps_the_scales_digits(tmp_path):
    folder = Folder(tmp_path)
    scales = folder.tensors[f"{DOWN}.scales"].add_(2**-16)
    model = load_quantized(folder.write(), dtype=torch.bfloat16)
    assert model.dtype == torch.bfloat16 and torch.equal(model.get_submodule(DOWN).state_dict()["scales"], scales.T)


def test_no_dense_weight_is_built(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the profiler sees only this thread
    path = Folder(tmp_path, model=dense_model(hidden_size=256, intermediate_size=1024)).write()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        load_quantized(path, dtype=torch.float32)
    largest = max(event.self_cpu_memory_usage for event in profile.events() if event.name.startswith("aten::"))
    assert 256 * 1024 / 2 <= largest < 256 * 1024 * 2
