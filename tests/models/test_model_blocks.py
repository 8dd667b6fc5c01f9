"""Work moves between the modules of a block only while nothing could tell."""

import copy
import pickle

import pytest
import torch
from test_model_attention import train
from tiny_models import assert_near, assert_same_gradients, batch, counting_operators, pair
from torch import nn
from transformers.models.llama import modeling_llama

import tile_ops
from tile_ops.models.torch_nn import blocks


def ours(counts):
    return {name[6:]: count for name, count in counts.items() if name.startswith("tile::") and count}


@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_gemms_add_the_residuals_and_norms_their_gradients(kind, monkeypatch):
    monkeypatch.setattr(blocks, "_LEAST_FORKED", 0)
    (reference, model), inputs = pair(kind), batch()
    train(model, inputs)  # the first step also calls each operator to compile it ahead
    model.zero_grad()
    with counting_operators() as counts:
        loss = train(model, inputs)
    assert_near(loss, train(reference, inputs))
    assert_same_gradients(model, reference)
    assert (counts["tile::linear_add"], counts["tile::_gated_mlp"], counts["_Forked"]) == (2, 2, 4)


@pytest.mark.parametrize("format", [None, "int4"])
def test_a_decoding_step_calls_six_operators_for_each_layer(format):
    (_, model), inputs = pair("llama"), batch()
    tile_ops.accelerate(model, quantize=format)
    with torch.no_grad(), counting_operators() as counts:
        found = model(**inputs).logits
    assert sum(ours(counts).values()) == 2 * 6 + 2
    assert_near(found, tile_ops.restore(model)(**inputs).logits)


@pytest.mark.parametrize(
    "name",
    [
        "self_attn",
        "self_attn.q_proj",
        "self_attn.v_proj",
        "self_attn.o_proj",
        "mlp",
        "mlp.down_proj",
        "input_layernorm",
    ],
)
def test_a_hook_sees_and_changes_what_it_would_have(name, monkeypatch):
    monkeypatch.setattr(blocks, "_LEAST_FORKED", 0)
    (reference, model), inputs = pair("llama"), batch()

    def doubled(module, given, result):
        return (2 * result[0], None) if isinstance(result, tuple) else 2 * result

    for each in (reference, model):
        each.model.layers[0].get_submodule(name).register_forward_hook(doubled)
    assert_near(train(model, inputs), train(reference, inputs))
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("patched", ["apply_rotary_pos_emb", "attention", "our attention", "our MLP"])
def test_a_later_patch_runs_and_the_residual_is_still_added(patched, monkeypatch):
    (reference, model), inputs = pair("llama"), batch()
    if patched == "apply_rotary_pos_emb":
        monkeypatch.setattr(modeling_llama, patched, lambda q, k, cos, sin: (2 * q, k))
    else:
        name, layers = "mlp" if "MLP" in patched else "self_attn", [each.model.layers[0] for each in (reference, model)]
        for layer in layers if "our" in patched else layers[:1]:
            stub = (lambda self, x: x) if name == "mlp" else (lambda self, hidden_states, **_: (hidden_states, None))
            monkeypatch.setattr(type(getattr(layer, name)), "forward", stub)
    with torch.no_grad():
        assert_near(model(**inputs).logits, reference(**inputs).logits)


class Feed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Written(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.second, self.third = nn.LayerNorm(64), Feed(), Feed(), Feed()
        self.token = nn.Parameter(torch.randn(64))

    def forward(self, x, scale=2):
        kept = x
        x = self.norm(x)
        x = self.first(x)
        x = kept + x
        kept = kept.clone()
        kept *= scale
        token = self.token
        x = token + self.second(x)  # it broadcasts
        return self.third(self.norm(x)) + kept


class Unpacking(Written):
    def forward(self, x):
        first, second = self.first(x)
        first = first + x
        return first * second


class Assigning(Written):
    def forward(self, x):
        return self.first(x := self.norm(x)) + x


class Transposing(Written):
    def forward(self, x):
        turned = x.transpose(0, 1)
        x = turned + self.first(turned.contiguous())
        return x.transpose(0, 1).view(-1)


@pytest.mark.parametrize("kind", [Unpacking, Assigning, Transposing])
def test_what_only_looks_like_a_residual_keeps_its_meaning(kind):
    reference, x = kind(), torch.randn(2, 12, 64)
    assert_near(tile_ops.accelerate(copy.deepcopy(reference))(x), reference(x))


def test_a_block_of_ones_own(monkeypatch):
    monkeypatch.setattr(blocks, "_LEAST_FORKED", 0)
    reference, x = Written(), torch.randn(2, 12, 64, requires_grad=True)
    model = pickle.loads(pickle.dumps(tile_ops.accelerate(copy.deepcopy(reference))))
    with counting_operators() as counts:
        results = [each(x) for each in (model, reference)]
    assert_near(*results)
    sum(results).square().sum().backward()
    assert_same_gradients(model, reference)
    assert counts["tile::linear_add"] == 2
    assert type(tile_ops.restore(model)) is Written


class Twice(Written):
    def forward(self, x):
        x = x + self.first(x)
        kept = x
        x = self.norm(x)
        x = self.second(x)
        x = kept + x
        other = x + self.third(x)  # the next norm is not of this sum
        kept = x
        x = self.norm(x)
        x = self.first(x)
        x = kept + x
        return x * other


@pytest.mark.parametrize("watched", [None, "norm", "first", "first.down"])
def test_without_gradients_a_branch_applies_the_norm_of_its_sum(watched):
    reference, x = Twice(), torch.randn(2, 3, 64)
    nn.init.normal_(reference.norm.weight), nn.init.normal_(reference.norm.bias)
    model = tile_ops.accelerate(copy.deepcopy(reference))
    for each in (reference, model) if watched else ():
        each.get_submodule(watched).register_forward_hook(lambda module, given, result: result + 1)
    with torch.no_grad(), counting_operators() as counts:
        assert_near(model(x), reference(x))
    assert counts["tile::_linear_add_norm"] == (watched is None)
    torch.compiler.reset()  # graphs have no guard on hooks
    with torch.no_grad():
        assert_near(torch.compile(model, fullgraph=True, backend="aot_eager")(x), reference(x))
