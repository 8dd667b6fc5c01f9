"""Mixtures of experts, and projections with a forward of their own, against the untouched model."""

import copy

import peft
import pytest
import torch
import transformers
from tiny_models import VOCABULARY, WIDTH, assert_near, assert_same_gradients, batch, counting_operators, tiny
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tile_ops
from tile_dsl import TileError

_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
_LATENT = dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "v_head_dim"), 16) | {
    "qk_nope_head_dim": 16
}
SETTINGS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, **_ROUTED},
    "deepseek_v3": {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size_mlp": 96},
    "gemma2": {},
}
SETTINGS["deepseek_v3"] |= {"num_key_value_heads": 4, **_ROUTED, **_LATENT}


def built(kind):
    if kind != "falcon":
        return tiny(kind, **SETTINGS[kind])
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4, "ffn_hidden_size": 96}
    return transformers.FalconForCausalLM(transformers.FalconConfig(vocab_size=VOCABULARY, **sizes)).eval()


def assert_same_step(model, reference):
    tokens = batch()["input_ids"]
    ours, theirs = (each(tokens, labels=tokens) for each in (model, reference))
    assert_near(ours.logits, theirs.logits)
    (ours.loss + theirs.loss).backward()
    assert_same_gradients(model, reference)


def quantized_with(reference):
    """A quantised copy. `reference` gets the rounded weights, which must be near its own."""
    model = tile_ops.accelerate(copy.deepcopy(reference), quantize="int4")
    rounded = tile_ops.restore(copy.deepcopy(model)).state_dict()
    for name, weight in reference.state_dict().items():
        assert_near(rounded[name], weight, 0.15)
    reference.load_state_dict(rounded)
    return model


@pytest.mark.parametrize("kind", [*SETTINGS, "falcon"])
def test_nearly_all_parameters_run_on_our_kernels(kind):
    reference = built(kind)
    model = tile_ops.accelerate(copy.deepcopy(reference))
    assert_same_step(model, reference)
    prompt = batch(padding="left") | {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(**prompt), reference.generate(**prompt))
    entries = [entry for entry in tile_ops.report(model).entries if "embed" not in entry.name]
    assert sum(each.parameters for each in entries if each.replaced) > 0.95 * sum(each.parameters for each in entries)
    assert all(each.detail == "tile.mix_experts" for each in entries if each.kind.endswith("Experts"))


def test_the_interface_has_our_name_and_compiles_whole():
    reference = built("gpt_oss")
    model, tokens = copy.deepcopy(reference), batch()["input_ids"]
    model.set_experts_implementation("tile")
    with counting_operators() as counts, torch.no_grad():
        assert_near(model(tokens).logits, reference(tokens).logits)
    assert counts["tile::mix_experts"] == 2
    x, (ours, theirs) = torch.randn(2, 12, WIDTH), (each.model.layers[0].mlp for each in (model, reference))
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for limit in (7.0, 0.5):  # an attribute that the gate reads
        ours.experts.limit = theirs.experts.limit = limit
        assert_near(compiled(x)[0], theirs(x)[0])


@pytest.mark.parametrize("kind", ["mixtral", "llama4_text"])
def test_a_gate_that_only_torch_has_runs_between_our_matmuls(kind):
    reference = built(kind)
    for module in reference.modules():
        if type(module).__name__.endswith("Experts"):
            module.act_fn = nn.Softsign()
    model = tile_ops.accelerate(copy.deepcopy(reference))
    assert_same_step(model, reference)
    assert "tile.grouped_linear; torch applies the gate" in tile_ops.report(model).replaced.values()


@pytest.mark.parametrize("kind", ["mixtral", "llama4_text"])
def test_quantised_experts_pass_gradients_on_and_are_restored(kind):
    model = tile_ops.accelerate(built(kind), quantize="int4")
    assert not [name for name, _ in model.named_parameters() if "experts" in name]
    dense = tile_ops.restore(copy.deepcopy(model))
    assert {name: value.shape for name, value in dense.state_dict().items()} == {
        name: value.shape for name, value in built(kind).state_dict().items()
    }
    assert_same_step(model, dense)


@pytest.mark.parametrize("kind", ["mixtral", "llama4_text"])
def test_quantised_experts_whose_gate_only_torch_has_keep_no_dense_weight(kind):
    reference = built(kind)
    for module in reference.modules():
        if type(module).__name__.endswith("Experts"):
            module.act_fn = nn.Softsign()
    model, saved = quantized_with(reference), []
    assert_same_step(model, reference)
    assert any("int4 made dense in each call" in each for each in tile_ops.report(model).replaced.values())
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        model(**batch())
    assert saved and (4, WIDTH, 96) not in saved


def test_a_gate_that_was_hooked_while_its_experts_were_quantised():
    reference = built("mixtral")
    experts = reference.model.layers[0].mlp.experts
    experts.is_concatenated = False  # which its `_apply_gate` does not go by
    experts.act_fn.register_forward_hook(lambda *_: None)
    model = quantized_with(reference)
    model.model.layers[0].mlp.experts.act_fn._forward_hooks.clear()
    assert_same_step(model, reference)


def test_quantised_experts_that_a_norm_follows():
    if "ergo" not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers has no such model")
    reference = tiny("ergo", num_experts=4, num_dense_blocks=0, **_ROUTED)
    model = quantized_with(reference)
    assert_same_step(model, reference)
    assert "tile.dequant_experts, int4" in tile_ops.report(model).replaced.values()


@pytest.mark.parametrize("targets", ["all-linear", ["gate_proj", "up_proj", "down_proj"]])
def test_lora_reaches_the_shared_experts_beside_quantised_ones(targets):
    pytest.importorskip("peft", minversion="0.22", reason="before that, these names mean only the routed experts")
    model = tile_ops.accelerate(built("deepseek_v3"), quantize="int4")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets))
    trained = {
        name.split(".")[-4]
        for name, each in adapted.named_parameters()
        if ".shared_experts." in name and each.requires_grad
    }
    assert trained == {"gate_proj", "up_proj", "down_proj"}


def test_quantised_experts_that_saving_would_rename_load_again(tmp_path):
    model, inputs = tile_ops.accelerate(tiny("granitemoe", num_local_experts=4), quantize="int4"), batch()
    model.save_pretrained(tmp_path)
    assert_near(tile_ops.load_quantized(tmp_path)(**inputs).logits, model(**inputs).logits)


def test_torch_func_differentiates_experts():
    reference, x = built("gpt_oss").model.layers[0].mlp, torch.randn(3, 1, 4, WIDTH)
    layer = tile_ops.accelerate(copy.deepcopy(reference))
    found = torch.func.vmap(torch.func.grad(lambda x: layer(x)[0].square().sum()))(x)
    assert_near(found[:, 0], torch.autograd.grad(reference(x.requires_grad_()[:, 0])[0].square().sum(), x)[0][:, 0])


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_torch_counts_the_same_flops(kind):
    def counted(model):
        with FlopCounterMode(display=False) as counter:
            model(tokens, labels=tokens).loss.backward()
        return counter.get_total_flops()

    reference, tokens = tiny(kind, **SETTINGS.get(kind, {})).train(), batch()["input_ids"]
    model = tile_ops.accelerate(copy.deepcopy(reference))
    counted(model)  # the first step also compiles ahead
    reference.set_attn_implementation("eager")
    reference.set_experts_implementation("eager")
    scores = 2 * 2 * tokens.numel() * tokens.shape[1] * WIDTH  # which our backward pass works out again
    assert counted(model) == counted(reference) + scores


def test_quantize_refuses_to_leave_most_weights_dense():
    model = nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 3), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2))
    with pytest.raises(TileError, match=r"would leave 75% of the weights dense, such as `\*.weight`"):
        tile_ops.accelerate(model, quantize="int4")
    assert type(model[1]) is nn.Linear
    assert isinstance(tile_ops.accelerate(model, quantize="int4", skip="0")[1], tile_ops.nn.QuantLinear)


def test_a_projection_that_drops_its_bias_is_left():
    class Unbiased(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    assert "forward of its own" in tile_ops.report(tile_ops.accelerate(Unbiased(4, 4))).left[""]
