"""`accelerate(quantize=)`, against a dense model with the rounded weights."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from tiny_models import WIDTH, assert_near, assert_same_gradients, batch, counting_operators, tiny
from torch import nn

import tile_ops
from tile_dsl import TileError
from tile_ops.nn import QuantLinear

pytestmark = pytest.mark.backends("cpu", "cuda")

INT4 = {"quantize": "int4", "group_size": 32}


def quantized_pair(kind, device="cpu"):
    """A GPU takes only 16-bit inputs to a quantised layer."""
    model = tiny(kind, device, torch.float16 if device == "cuda" else torch.float32)
    reference = copy.deepcopy(model)
    for name, layer in reference.named_modules():
        if isinstance(layer, (nn.Linear, transformers.Conv1D)) and name != "lm_head":
            weight = layer.weight.detach() if isinstance(layer, nn.Linear) else layer.weight.detach().T
            weight.copy_(QuantLinear.from_weight(weight, None, "int4", 32).dequantize())
    return reference, tile_ops.accelerate(model, **INT4)


def quantized_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, QuantLinear)]


@pytest.mark.parametrize(("kind", "wanted"), [("llama", [0, 2, 2, 2, 1, 2]), ("gpt2", [8, 0, 0, 0, 1, 0])])
def test_every_projection_but_the_head_is_quantised(kind, wanted, device):
    (reference, model), inputs = quantized_pair(kind, device), batch(device, "left")
    with torch.no_grad(), counting_operators() as counts:
        found = model(**inputs).logits
    real = inputs["attention_mask"].bool()  # torch's own back ends disagree about a row that sees no key
    assert_near(found[real], reference(**inputs).logits[real], 1e-2 if device == "cuda" else 2e-5)
    names = "dequant_matmul", "_dequant_qkv_linear", "_dequant_linear_add", "dequant_gated_linear", "linear"
    names += ("_dequant_linear_add_norm",)
    assert [counts[f"tile::{name}"] for name in names] == wanted
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert "output head" in tile_ops.report(model).replaced["lm_head"]


def test_a_short_last_group_a_skip_list_and_hooks_are_kept():
    model, seen = tiny(attention_bias=True), []
    layer = model.model.layers[1].self_attn.q_proj
    bias = layer.bias
    layer.register_forward_hook(lambda module, *_: seen.append(module))
    tile_ops.accelerate(model, quantize="int4", group_size=64, skip=["layers.0", "self_attn.[kvo]_proj", "gate_proj"])
    names = ["self_attn.q_proj", "mlp.up_proj", "mlp.down_proj"]
    assert quantized_names(model) == [f"model.layers.1.{name}" for name in names]
    assert model.model.layers[1].mlp.down_proj.in_features % 64 and layer.bias is bias
    with torch.no_grad():
        assert model(**batch()).logits.isfinite().all() and seen == [layer]


def test_a_quantised_head_is_untied_for_good():
    model = tiny()
    embeddings = model.get_input_embeddings().weight
    values = embeddings.detach().clone()
    tile_ops.accelerate(model, **INT4, quantize_head=True).tie_weights()
    assert "lm_head" in quantized_names(model) and torch.equal(embeddings, values)
    tokens = batch()["input_ids"]
    assert model.train()(tokens, labels=tokens).loss.isfinite()


def test_in_a_plain_model_the_last_layer_and_tied_ones_stay_dense():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
    model[1].weight = model[0].weight
    assert quantized_names(tile_ops.accelerate(model, **INT4)) == ["2"]
    assert "tied" in tile_ops.report(model).replaced["0"]
    assert quantized_names(tile_ops.accelerate(nn.Linear(WIDTH, WIDTH), **INT4)) == [""]
    with pytest.raises(TileError, match="`2` is already quantised, as int4"):
        tile_ops.accelerate(model, quantize="nf4")


def test_a_layer_that_its_holder_writes_to_stays_dense():
    class Clamping(nn.Module):
        def __init__(self):
            super().__init__()
            self.clamped, self.plain = nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)
            self.plain.weight.data.mul_(2)

        def forward(self, x):
            self.clamped.weight.data.clamp_(-0.1, 0.1)
            return self.plain(self.clamped(x))

    model = tile_ops.accelerate(nn.Sequential(Clamping(), nn.Linear(WIDTH, 2)), **INT4)
    assert quantized_names(model) == ["0.plain"] and "writes to" in tile_ops.report(model).replaced["0.clamped"]


def test_a_float32_layer_in_a_16_bit_model_stays_dense():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4))).bfloat16()
    model[1].float()
    assert quantized_names(tile_ops.accelerate(model, **INT4)) == ["0", "2"]
    assert "float32" in tile_ops.report(model).replaced["1"]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_restore_gives_dense_layers_with_the_rounded_weights(kind):
    reference, model = quantized_pair(kind)
    assert model.config.quantization_config
    tile_ops.restore(model)
    assert [(type(layer), set(vars(layer))) for layer in model.modules()] == [
        (type(layer), set(vars(layer))) for layer in reference.modules()
    ]
    assert list(model.state_dict()) == list(reference.state_dict()) and not hasattr(model.config, "quantization_config")
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_it_copies_saves_and_reloads_but_never_as_random_weights(tmp_path):
    (_, model), inputs = quantized_pair("llama"), batch()
    other = tile_ops.accelerate(tiny(), **INT4)
    other.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path)
    loaded = tile_ops.load_quantized(tmp_path, dtype=torch.float32, device="cpu")
    with torch.no_grad():
        for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
            assert torch.equal(twin(**inputs).logits, model(**inputs).logits)
    with pytest.raises((RuntimeError, ValueError)):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_lora_attaches_to_every_quantised_layer_and_trains(kind, device):
    def with_lora(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))

    (reference, model), tokens = map(with_lora, quantized_pair(kind, device)), batch(device)["input_ids"]
    assert all(name.endswith(".base_layer") for name in quantized_names(model))
    for trained in (reference, model):
        trained.train()(tokens, labels=tokens).loss.backward()
    assert_same_gradients(model, reference, 3e-2 if device == "cuda" else 1e-4)


@pytest.mark.parametrize("safe", [False, True])
def test_merging_an_adapter_is_refused_until_the_layers_are_dense(safe):
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    model, inputs = peft.get_peft_model(quantized_pair("llama")[1], config), batch()
    with torch.no_grad():
        wanted = model(**inputs).logits
        with pytest.raises(TileError, match="tile_ops.restore"):
            model.merge_adapter(safe_merge=safe)
        assert_near(tile_ops.restore(model).merge_and_unload(safe_merge=safe)(**inputs).logits, wanted)


def test_code_that_reads_a_quantised_weight_gets_its_values():
    layer = tile_ops.accelerate(QuantLinear.from_linear(nn.Linear(WIDTH, 96), "int4", 32))
    assert torch.equal(layer.weight.T, layer.dequantize().T) and layer.weight.dtype == torch.float32
    with pytest.raises(TileError, match="cannot be written"):
        nn.init.zeros_(layer.weight)
    with pytest.raises(TileError, match="cannot be written"):
        layer.weight.detach().T[3] = 0
    assert type(tile_ops.restore(layer)) is QuantLinear
