"""`load_quantized` on mixtures of experts."""

import json

import pytest
import torch
import transformers
from folders import AWQ, GPTQ, Folder, dense_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from written_folders import TOKENS, WRITTEN, edited, tensors_of, their_logits

from tests.quant.quant_reference import assert_same_state, checkpoint, decoded
from tile_dsl import TileError
from tile_ops import load_quantized
from tile_ops.nn import QuantLinear, QuantStack

EXPERTS = "model.layers.0.mlp.experts"
NAMES = "gate_proj", "up_proj", "down_proj"


def stacked(stack):
    """(experts, out, in), with the rows of gate and up alternating."""
    experts, rows, _ = stack.shape
    return decoded(stack.state_dict()).unflatten(0, (experts, -1))[:, :rows]


def mixture(path, settings=GPTQ, model="mixtral", owner=EXPERTS, names=NAMES, **options):
    """A folder whose two experts are quantised layer by layer."""
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 160, "moe_intermediate_size": 160}
    dense = dense_model(model, **sizes)
    others = {name: None for name, _ in dense.named_modules()}
    folder, experts = Folder(path, settings, dense, others), dense.get_submodule(EXPERTS)
    folder.tensors = {key: tensor for key, tensor in folder.tensors.items() if not key.startswith(EXPERTS)}
    for number in range(2):
        places = *experts.gate_up_proj.data[number].chunk(2), experts.down_proj.data[number]
        for name, place in zip(names, places, strict=True):
            parts, weight = checkpoint(*place.T.shape, unit=2**-9, **options)
            place.copy_(weight)
            folder.tensors |= {f"{owner}.{number}.{name}.{part}": tensor for part, tensor in parts.items()}
    return folder


def assert_experts_loaded(folder, model):
    found, dense = model.get_submodule(EXPERTS), folder.dense.get_submodule(EXPERTS)
    gate_up = stacked(found.first_stack)
    assert torch.equal(torch.cat([gate_up[:, 0::2], gate_up[:, 1::2]], 1), dense.gate_up_proj)
    assert torch.equal(stacked(found.second_stack), dense.down_proj)


@pytest.mark.parametrize("name", ["experts", "mxfp4"])
def test_gpt_oss_gives_the_writers_logits_and_is_saved_again(tmp_path, name):
    """Through a dense model, to spare the kernels' compiling."""
    model = load_quantized(WRITTEN / name, dtype=torch.float32)
    assert isinstance(model.get_submodule(EXPERTS).second_stack, QuantStack)
    state = model.state_dict()
    for key, layer in model.named_modules():
        if isinstance(layer, QuantStack):
            state[f"{key.rpartition('.')[0]}.{layer.replaces}"] = stacked(layer).mT
        elif isinstance(layer, QuantLinear):
            state[f"{key}.weight"] = decoded(layer.state_dict())
    dense = transformers.GptOssForCausalLM(transformers.AutoConfig.from_pretrained(WRITTEN / name))
    dense.load_state_dict({key: state[key] for key in dense.state_dict()})
    assert_close(dense(TOKENS).logits, their_logits(name), rtol=0, atol=1e-5)
    model.save_pretrained(tmp_path)
    assert_same_state(load_quantized(tmp_path).state_dict(), model.state_dict())


@pytest.mark.backends("cpu", "cuda")
@torch.no_grad()
def test_mixtral_as_autogptq_wrote_it_with_a_quantised_router_and_biases_of_zero(device, tmp_path):
    block, dtype = "model.layers.0.block_sparse_moe", torch.float32 if device == "cpu" else torch.float16
    folder = mixture(tmp_path, owner=f"{block}.experts", names=("w1", "w3", "w2"))
    parts, router = checkpoint(64, 8)
    parts |= {"qweight": parts["qweight"][:, :2].clone(), "scales": parts["scales"][:, :2].clone()}
    del folder.tensors["model.layers.0.mlp.gate.weight"]
    folder.tensors |= {f"{block}.gate.{part}": tensor for part, tensor in parts.items()}
    folder.tensors |= {f"{block}.gate.bias": torch.zeros(2), f"{block}.experts.1.w2.bias": torch.zeros(64)}
    model = load_quantized(folder.write(shards=2), dtype=dtype, device=device)
    assert torch.equal(model.model.layers[0].mlp.gate.weight.cpu(), router[:2])
    x, index, shares = torch.randn(3, 64), torch.tensor([[0], [1], [0]]), torch.rand(3, 1)
    found = model.get_submodule(EXPERTS)(x.to(device, dtype), index.to(device), shares.to(device, dtype))
    expected = folder.dense.get_submodule(EXPERTS)(x, index, shares)
    assert_close(found.cpu().float(), expected, rtol=0, atol=1e-5 if device == "cpu" else 0.01)


@pytest.mark.parametrize(
    ("settings", "model", "options"),
    [(AWQ, "qwen3_moe", {"kind": "awq"}), ({**GPTQ, "bits": 8}, "mixtral", {"bits": 8})],
    ids=["awq", "names that transformers does not merge"],
)
def test_experts_that_are_stored_apart(tmp_path, settings, model, options):
    folder = mixture(tmp_path / "theirs", settings, model, **options)
    load_quantized(folder.write()).save_pretrained(tmp_path)
    assert_experts_loaded(folder, load_quantized(tmp_path))


def test_one_layer_whose_zero_points_are_all_centred(tmp_path):
    folder = mixture(tmp_path)
    folder.tensors[f"{EXPERTS}.1.up_proj.qzeros"].fill_(0x77777777)
    zeros = load_quantized(folder.write()).get_submodule(EXPERTS).first_stack.state_dict()["zeros"].view(2, -1)
    assert (zeros[1, 1:320:2] == 8).all() and (zeros[1, :320:2] != 8).any()


def test_fp8_experts_that_are_stored_stacked(tmp_path):
    folder = mixture(tmp_path, {"quant_method": "fp8", "weight_block_size": [32, 32]})
    folder.tensors = {key: tensor for key, tensor in folder.tensors.items() if not key.startswith(EXPERTS)}
    for name, weight in folder.dense.get_submodule(EXPERTS).named_parameters():
        codes = torch.randn(weight.shape).to(torch.float8_e4m3fn)
        scales = torch.randint(1, 9, (2, weight.shape[1] // 32, weight.shape[2] // 32)).float()
        weight.data = codes.float() * torch.kron(scales, torch.ones(1, 32, 32))
        folder.tensors |= {f"{EXPERTS}.{name}": codes, f"{EXPERTS}.{name}_scale_inv": scales}
    assert_experts_loaded(folder, load_quantized(folder.write()))


def test_no_dense_experts_are_built(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the profiler sees only this thread
    config = json.loads((WRITTEN / "mxfp4" / "config.json").read_text()) | {"intermediate_size": 128, "head_dim": 8}
    config |= {"hidden_size": 128, "num_local_experts": 16}
    model = transformers.GptOssForCausalLM(transformers.GptOssConfig(**config))
    tensors = {key: value.detach() for key, value in model.named_parameters()}
    for key in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        rows = tensors.pop(key).shape[2]
        tensors |= {
            f"{key}_blocks": torch.ones(16, rows, 4, 16).byte(),
            f"{key}_scales": torch.ones(16, rows, 4).byte(),
        }
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        load_quantized(tmp_path, dtype=torch.float32)
    largest = max(event.self_cpu_memory_usage for event in profile.events() if event.name.startswith("aten::"))
    assert 16 * 256 * 128 / 2 <= largest < 16 * 128 * 128 * 4


def test_experts_that_cannot_be_stacked(tmp_path, monkeypatch):
    def refused(path, message):
        with pytest.raises(TileError, match=message):
            load_quantized(path)

    refused(mixture(tmp_path, shuffled=True).write(), f"`{EXPERTS}.down_proj` of .* cannot be in activation order")
    folder, layer = mixture(tmp_path, {**GPTQ, "dynamic": {"+:.*": {"bits": 8}}}), f"{EXPERTS}.1.down_proj"
    good = folder.tensors
    for change, message in [
        ({key: None for key in good if layer in key}, f"holds no quantised `{layer}`"),
        ({f"{layer}.scales": None}, f"layer `{layer}` of .*`scales` is missing"),
        ({f"{layer}.{part}": each for part, each in checkpoint(160, 64, bits=8)[0].items()}, "differ in format"),
        ({f"{layer}.bias": torch.ones(64)}, "for which MixtralForCausalLM has no place"),
        ({key.replace(".1.", ".2."): each.clone() for key, each in good.items() if layer in key}, "experts.2.down"),
    ]:
        folder.tensors = {key: tensor for key, tensor in (good | change).items() if tensor is not None}
        refused(folder.write(), message)
    refused(edited("experts", tmp_path, tensors={f"{layer}.bias": None}), f"`{layer}.bias` is missing")
    scales = {f"{EXPERTS}.down_proj_scales": tensors_of("mxfp4")[f"{EXPERTS}.down_proj_scales"] | 255}
    refused(edited("mxfp4", tmp_path, tensors=scales), "`scales` holds NaN")
    folder.tensors = good
    monkeypatch.setattr(type(folder.dense.get_submodule(EXPERTS)), "forward", lambda self, x, *routing: x)
    refused(folder.write(), "our kernels do not compute what MixtralExperts does")


@torch.no_grad()
def test_experts_whose_gate_only_torch_has(tmp_path):
    folder = mixture(tmp_path)
    folder.config["hidden_act"], dense = "tanh", folder.dense.get_submodule(EXPERTS)
    dense.act_fn, inputs = torch.nn.Tanh(), (torch.randn(3, 64), torch.tensor([[0], [1], [0]]), torch.rand(3, 1))
    experts = load_quantized(folder.write(), dtype=torch.float32).get_submodule(EXPERTS)
    assert_close(experts(*inputs), dense(*inputs), rtol=0, atol=1e-5)


def test_a_later_version_of_our_stacks_is_refused(tmp_path):
    load_quantized(WRITTEN / "mxfp4").save_pretrained(tmp_path)
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors[f"{EXPERTS}.second_stack.sizes"][0] = 2
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(TileError, match=f"layer `{EXPERTS}.second_stack` of .*`sizes` is of version 2"):
        load_quantized(tmp_path)
