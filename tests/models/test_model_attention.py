"""Attention in transformers gives what its SDPA gives, under each kind of mask and cache."""

import copy

import pytest
import torch
import transformers
from tiny_models import LENGTH, assert_near, assert_same_gradients, batch, counting_operators, pair, tiny
from transformers import masking_utils

import tile_ops
from tile_ops.models.transformers import attending

pytestmark = pytest.mark.backends("cpu", "cuda")


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of the two attention operators."""
    seen = []
    for name in ("attention", "attention_with_cache"):
        operator = getattr(attending, name)
        monkeypatch.setattr(attending, name, lambda *given, op=operator: (seen.append(given), op(*given))[1])
    return seen


def train(model, inputs):
    labels = inputs["input_ids"].masked_fill(
        inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])) == 0, -100
    )
    loss = model.train()(**inputs, labels=labels, use_cache=False).loss
    loss.backward()
    return loss


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("padding", [None, "left", "right"])
def test_logits_and_gradients_match(kind, padding, device):
    (reference, model), inputs = pair(kind, device), batch(device, padding)
    with torch.no_grad():
        assert_near(model(**inputs).logits, reference(**inputs).logits)
    assert_near(train(model, inputs), train(reference, inputs))
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_every_projection_norm_and_attention_runs_a_tile_operator(kind, device):
    model = tile_ops.accelerate(tiny(kind, device))
    with torch.no_grad(), counting_operators() as counts:
        model(**batch(device, "left"))
    wanted = {
        "llama": {"linear": 1, "qkv_linear": 2, "linear_add": 2, "gated_linear": 2, "rms_norm": 3, "attention": 2}
        | {"_linear_add_norm": 2},
        "gpt2": {"linear": 9, "layer_norm": 5, "attention": 2},
    }
    assert {name[6:]: count for name, count in counts.items() if name.startswith("tile::") and count} == wanted[kind]
    theirs = ("linear", "addmm", "mm", "layer_norm", "rsqrt", "silu", "tanh", "scaled_dot_product_attention")
    assert [name for name in theirs if counts[f"aten::{name}"]] == []


@pytest.mark.parametrize(("kind", "cache"), [("llama", "dynamic"), ("llama", "static"), ("gpt2", "dynamic")])
def test_greedy_generation_of_a_padded_batch_gives_the_same_tokens(kind, cache, device):
    options = {"max_new_tokens": 4, "cache_implementation": cache, "disable_compile": True, "output_logits": True}
    inputs = batch(device, "left")
    wanted, found = (model.generate(**inputs, **options, return_dict_in_generate=True) for model in pair(kind, device))
    assert torch.equal(found.sequences, wanted.sequences)
    assert_near(torch.stack(found.logits), torch.stack(wanted.logits))


@pytest.mark.parametrize("is_static", [False, True])
def test_a_prompt_in_pieces_is_causal_from_the_right_corner(is_static, device):
    (reference, model), tokens = pair("llama", device), batch(device)["input_ids"]
    cache = transformers.StaticCache(model.config, 32) if is_static else transformers.DynamicCache()
    with torch.no_grad():
        pieces = [model(piece, None, None, cache).logits for piece in tokens.split([6, 5, 1], 1)]
        assert_near(torch.cat(pieces, 1), reference(tokens).logits)


@pytest.mark.parametrize("has_own_mask", [False, True])
def test_a_step_reads_a_static_cache_in_place_and_only_as_far_as_it_is_used(has_own_mask, device, calls):
    (reference, model), tokens = pair("llama", device), batch(device)["input_ids"]
    cache = transformers.StaticCache(model.config, 128)
    mask = (torch.arange(128, device=device) < LENGTH).expand(2, 1, 1, -1) if has_own_mask else None
    with torch.no_grad():
        model(tokens[:, :-1], None, None, cache)
        for layer in cache.layers:
            layer.values[:, :, LENGTH:] = torch.nan
        with counting_operators() as counts:
            found = model(tokens[:, -1:], mask, None, cache).logits
        assert_near(found, reference(tokens).logits[:, -1:])
    assert (counts["tile::append_to_cache"], counts["aten::index_copy_"], cache.get_seq_length()) == (2, 0, LENGTH)
    _, keys, values, lengths, *_ = calls[-1]
    assert keys is cache.layers[-1].keys and values is cache.layers[-1].values and lengths.tolist() == [LENGTH] * 2


def test_packed_sequences_do_not_see_each_other(device, calls):
    (reference, model), inputs = pair("llama", device), batch(device)
    inputs["position_ids"] = torch.tensor([[*range(5), *range(7)], [0, *range(11)]], device=device)
    assert_near(train(model, inputs), train(reference, inputs))
    assert_same_gradients(model, reference)
    assert calls[-1][5].tolist() == [0, 5, 12, 13, 24]


@pytest.mark.parametrize("padding", [None, "left"])
def test_a_sliding_window_is_kept(padding, device):
    (reference, model), inputs = pair("mistral", device, sliding_window=4), batch(device, padding)
    with torch.no_grad():
        assert_near(model(**inputs).logits, reference(**inputs).logits)


@pytest.mark.parametrize("kind", ["qwen3", "gemma", "cohere"])
def test_other_families_match(kind, device):
    """Qwen 3 norms its heads, Gemma adds one to its norms' weights, and Cohere's rotation pairs neighbours."""
    (reference, model), inputs = pair(kind, device, hidden_act="silu"), batch(device)
    with torch.no_grad(), counting_operators() as counts:
        found = model(**inputs).logits
    assert_near(found, reference(**inputs).logits)
    assert (counts["tile::attention"], counts["tile::rotary"]) == (2, 4 if kind == "qwen3" else 0)
    assert (counts["tile::rms_norm"] > 0) == (kind != "cohere")


def test_a_mask_that_was_changed_after_it_was_made_is_applied_as_it_stands(device):
    (reference, model), inputs = pair("llama", device), batch(device, "left")
    with torch.inference_mode():
        embeddings = model.get_input_embeddings()(inputs["input_ids"])
        mask = masking_utils.create_causal_mask(model.config, embeddings, inputs["attention_mask"], None)
        mask[1, :, :4, :4] = True
        assert_near(model(inputs["input_ids"], mask).logits, reference(inputs["input_ids"], mask).logits)


def test_an_encoder_looks_both_ways(device):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 1}
    reference = transformers.BertModel(transformers.BertConfig(**sizes, initializer_range=0.2), False).to(device).eval()
    model = tile_ops.accelerate(copy.deepcopy(reference))
    for inputs in (batch(device), batch(device, "right")):
        with torch.no_grad(), counting_operators() as counts:
            assert_near(model(**inputs).last_hidden_state, reference(**inputs).last_hidden_state)
        assert counts["tile::attention"] == 1


def test_under_a_position_bias_a_row_of_padding_sees_what_it_does_in_sdpa(device):
    (reference, model), inputs = pair("llama", device), batch(device, "left")
    bias = torch.randn(1, 4, LENGTH, LENGTH, device=device)
    with torch.no_grad(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        found = [each(**inputs, position_bias=bias).logits for each in (reference, model)]
    assert_near(found[1], found[0])


def test_attention_dropout_applies_in_training_alone(device, calls):
    model, inputs = tile_ops.accelerate(tiny("gpt2", device, attn_pdrop=0.5)), batch(device)
    with torch.no_grad():
        assert torch.equal(model(**inputs).logits, model(**inputs).logits)
        assert not torch.allclose(model.train()(**inputs).logits, model(**inputs).logits, atol=0.01)
    assert calls[-1][10] == 0.5


def test_a_model_that_shares_the_config_stays_on_torch():
    model = tiny()
    other, inputs = type(model)(model.config), batch(padding="left")
    wanted = other(**inputs).logits
    tile_ops.accelerate(model)
    with counting_operators() as counts:
        assert torch.equal(other(**inputs).logits, wanted)
    assert not any(name.startswith("tile::") for name in counts)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("chosen", ["before", "after"])
def test_eager_attention_gives_its_maps(kind, chosen):
    reference, inputs, hooked = tiny(kind), batch(padding="left"), []
    model = tile_ops.accelerate(copy.deepcopy(reference)) if chosen == "after" else copy.deepcopy(reference)
    for each in (reference, model):
        each.set_attn_implementation("eager")
    name = next(name for name, _ in tile_ops.accelerate(model).named_modules() if name.endswith("attn"))
    model.get_submodule(name).register_forward_hook(lambda module, given, result: hooked.append(result[1]))
    with torch.no_grad():
        model(**inputs)
        wanted, found = (each(**inputs, output_attentions=True).attentions for each in (reference, model))
        assert_near(torch.stack(found), torch.stack(wanted))
        assert_near(hooked[0], wanted[0])
        assert "attention weights" in tile_ops.report(model).left[name]
        for implementation in ("sdpa", "tile"):
            model.set_attn_implementation(implementation)
            with counting_operators() as counts:
                model(**inputs)
            assert counts["tile::attention"] == 2
