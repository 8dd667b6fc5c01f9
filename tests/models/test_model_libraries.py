"""What other libraries look at in a model is as it was."""

import copy
import inspect
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
from tiny_models import WIDTH, assert_near, assert_same_gradients, batch, counting_operators, pair, tiny
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import tile_ops


def appearance(module):
    kind = type(module)
    return (
        module._get_name(),
        kind.__name__,
        str(kind),
        isinstance(module, nn.Linear),
        [*inspect.signature(module.forward).parameters],
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_names_signatures_and_the_config(kind):
    reference, model = pair(kind)
    assert list(map(appearance, model.modules())) == list(map(appearance, reference.modules()))
    assert repr(model) == repr(reference) and vars(model.config) == vars(reference.config)
    assert model.loss_function is reference.loss_function and model._no_split_modules == reference._no_split_modules
    for name in ("save_pretrained", "resize_token_embeddings"):
        assert inspect.signature(getattr(model, name)) == inspect.signature(getattr(reference, name))


def test_a_loss_type_that_is_set_later_counts():
    models, tokens = pair(), batch()["input_ids"]
    for model in models:
        model.loss_type = "ForMaskedLM"
    wanted, found = (model.train()(tokens, labels=tokens).loss for model in models)
    assert_near(found, wanted)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_resized_vocabulary_keeps_the_fused_loss(is_tied):
    (reference, model), tokens = pair(tie_word_embeddings=is_tied), batch()["input_ids"] + 7
    for each in (reference, model):
        torch.manual_seed(1)
        each.train().resize_token_embeddings(100, pad_to_multiple_of=8)
    with counting_operators() as counts:
        found = model(tokens, labels=tokens)
    wanted = reference(tokens, labels=tokens)
    (found.loss + wanted.loss).backward()
    assert counts["tile::linear_cross_entropy"] and "lm_head" in tile_ops.report(model).replaced
    assert_near(found.logits, wanted.logits)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("with_head", [False, True])
def test_a_quantised_model_is_resized_saved_and_loaded(with_head, tmp_path):
    model, inputs = tile_ops.accelerate(tiny(), quantize="int4", group_size=32, quantize_head=with_head), batch()
    with torch.no_grad():
        wanted = model(**inputs).logits
        model.resize_token_embeddings(104, mean_resizing=False)
        model.save_pretrained(tmp_path)
        for each in (model, tile_ops.load_quantized(tmp_path)):
            assert_near(each(**inputs).logits[..., : wanted.shape[-1]], wanted)


def test_a_quantised_model_says_so_and_still_casts_and_saves_a_given_state(tmp_path):
    model = tile_ops.accelerate(tiny(), quantize="int4", group_size=32)
    assert pickle.loads(pickle.dumps(model)).is_quantized
    assert peft.prepare_model_for_kbit_training(model.half()).dtype == torch.float16
    model.float().save_pretrained(tmp_path, state_dict=model.state_dict() | {"model.norm.weight": torch.zeros(WIDTH)})
    loaded = tile_ops.load_quantized(tmp_path)
    assert loaded.is_quantized and model.hf_quantizer.is_trainable and not loaded.model.norm.weight.any()
    assert set(vars(tile_ops.restore(model))) >= set(vars(tiny())) and not hasattr(model, "is_quantized")


def doubled(function):
    return lambda *args, **named: torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: 2 * x, function(*args, **named)
    )


@pytest.mark.parametrize(
    "place",
    [
        (F, "scaled_dot_product_attention"),
        (modeling_llama, "apply_rotary_pos_emb"),
        (modeling_llama.LlamaAttention, "forward"),
        (modeling_llama.LlamaMLP, "forward"),
        (modeling_llama.LlamaRMSNorm, "forward"),
        (modeling_llama.LlamaModel, "forward"),
        (ALL_ATTENTION_FUNCTIONS, "sdpa"),
    ],
    ids=lambda place: f"{getattr(place[0], '__name__', 'table')}.{place[1]}",
)
def test_what_a_library_patches_later_is_called(place, monkeypatch):
    (reference, model), inputs, (holder, name) = pair(use_cache=False), batch(), place
    before = reference(**inputs).logits
    if holder is ALL_ATTENTION_FUNCTIONS:
        monkeypatch.setitem(holder._global_mapping, name, doubled(holder[name]))
    else:
        monkeypatch.setattr(holder, name, doubled(getattr(holder, name)))
    wanted = reference(**inputs).logits
    assert not torch.allclose(wanted, before, atol=1e-3)
    assert_near(model(**inputs).logits, wanted, 1e-4)


def test_a_mode_that_takes_over_attention_is_called():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (doubled(function) if function is F.scaled_dot_product_attention else function)(
                *args, **kwargs or {}
            )

    (reference, model), inputs = pair(), batch()
    with Doubling():
        assert_near(model(**inputs).logits, reference(**inputs).logits)


@pytest.mark.parametrize("route", ["accelerate", "compile"])
def test_torchs_own_attention_layer_calls_a_replaced_sdpa(route, monkeypatch):
    from tile_ops.compiler import rewrite

    reference, x = nn.MultiheadAttention(WIDTH, 4), torch.randn(5, 2, WIDTH)
    model = copy.deepcopy(reference)
    torch.compiler.reset()
    if route == "compile":
        model = torch.compile(model, backend=lambda graph, _: (rewrite(graph), graph.recompile(), graph)[2])
    else:
        tile_ops.accelerate(model)
    monkeypatch.setattr(F, "scaled_dot_product_attention", doubled(F.scaled_dot_product_attention))
    assert_near(model(x, x, x, need_weights=False)[0], reference(x, x, x, need_weights=False)[0])
