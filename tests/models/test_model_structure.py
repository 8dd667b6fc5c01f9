"""What stays the same about an accelerated model, and what is left alone."""

import copy
import inspect
import pickle
import subprocess
import sys

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_models import WIDTH, assert_near, assert_same_gradients, batch, counting_operators, pair, tiny
from torch import nn

import tile_ops
from tile_dsl import TileError


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.eps, self.weight = 0.1, nn.Parameter(torch.randn(WIDTH))

    def _norm(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        output = self._norm(x.float()).type_as(x)
        return output * self.weight


class SumNorm(Norm):
    def _norm(self, x):
        return x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + self.eps)


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(WIDTH, 96, False), nn.Linear(96, WIDTH), nn.Linear(WIDTH, 96, False)

    def forward(self, hidden):
        gate = F.silu(self.w1(hidden))
        return self.w2(self.w3(hidden) * gate)


class Clamped(FeedForward):
    def forward(self, hidden):
        gate = F.silu(self.w1(hidden))
        gate.clamp_(max=0.1)
        return self.w2(self.w3(hidden) * gate)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Initialised(nn.Linear):
    def reset_parameters(self):
        nn.init.normal_(self.weight, std=0.1)
        nn.init.ones_(self.bias)


def accelerated_copy(reference, *inputs, **options):
    """Checks the result of a copy, and gives the copy with its counts of operators."""
    model = tile_ops.accelerate(copy.deepcopy(reference))
    with torch.no_grad():
        with counting_operators() as counts:
            found = model(*inputs, **options)
        wanted = reference(*inputs, **options)
    assert_near(*(result[0] if isinstance(result, tuple) else result for result in (found, wanted)))
    return model, {name[6:]: count for name, count in counts.items() if name.startswith("tile::")}


def test_plain_layers_are_known_by_what_they_compute():
    layers = Norm(), FeedForward(), nn.LayerNorm(WIDTH), Initialised(WIDTH, WIDTH), nn.GELU("tanh"), nn.RMSNorm(WIDTH)
    model, counts = accelerated_copy(nn.Sequential(*layers), torch.randn(2, 12, WIDTH))
    assert counts == {"rms_norm": 2, "gated_linear": 1, "linear": 2, "layer_norm": 1}
    assert isinstance(model[3], Initialised) and tile_ops.report(model).left == {}


def test_a_forward_that_is_not_known_is_left_alone():
    patched = nn.Linear(WIDTH, WIDTH)
    patched.forward = torch.neg
    reference = nn.Sequential(SumNorm(), Clamped(), Doubled(WIDTH, WIDTH), nn.ReLU(), patched)
    model, counts = accelerated_copy(reference, torch.randn(2, 12, WIDTH))
    assert counts == {"linear": 3} and [type(layer) for layer in model] == [type(layer) for layer in reference]
    left = tile_ops.report(model).left
    assert "unknown" in left["0"] and "forward of its own" in left["2"] and "another forward" in left["4"]


def test_a_norm_whose_epsilon_is_trained_keeps_its_gradient():
    norm = Norm()
    norm.eps = nn.Parameter(torch.tensor(0.1))
    tile_ops.accelerate(norm)(torch.randn(2, 12, WIDTH)).sum().backward()
    assert norm.eps.grad and "epsilon" in tile_ops.report(norm).left[""]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_layer_of_torch_runs_our_operators_in_inference_too():
    reference = nn.TransformerEncoderLayer(WIDTH, 4, 96, 0.0, batch_first=True).eval()
    padding = torch.arange(12) >= torch.tensor([[12], [7]])
    _, counts = accelerated_copy(reference, torch.randn(2, 12, WIDTH), src_key_padding_mask=padding)
    assert counts == {"linear": 4, "attention": 1, "layer_norm": 2}
    model, _ = accelerated_copy(nn.TransformerEncoder(reference, 1).eval(), torch.randn(2, 12, WIDTH), None, padding)
    assert "enable_nested_tensor=False" in tile_ops.report(model).replaced["layers.0"]


def test_a_lazy_layer_is_taken_once_it_has_been_called():
    model, x = tile_ops.accelerate(nn.Sequential(nn.LazyLinear(WIDTH))), torch.randn(2, 12, WIDTH)
    assert "lazy" in tile_ops.report(model).left["0"]
    wanted = model(x)
    assert_near(tile_ops.accelerate(model)(x), wanted)
    assert tile_ops.report(model).replaced == {"0": "tile.linear"}


def test_multihead_attention_takes_masks_and_says_when_it_fell_back():
    reference, query, memory = nn.MultiheadAttention(WIDTH, 4), torch.randn(5, 2, WIDTH), torch.randn(12, 2, WIDTH)
    masks = {"attn_mask": torch.randn(8, 5, 12), "key_padding_mask": torch.randn(2, 12)}
    model, counts = accelerated_copy(reference, query, memory, memory, need_weights=False, **masks)
    assert counts == {"linear": 4, "attention": 1} and "torch" not in tile_ops.report(model).replaced[""]
    assert model(query, memory, memory)[1].shape == (2, 5, 12)
    assert "need_weights=False" in tile_ops.report(model).replaced[""]


def test_float64_goes_to_torch_and_the_report_says_so():
    (reference, model), inputs = pair("gpt2", dtype=torch.float64), batch(padding="left")
    assert torch.equal(model(**inputs).logits, reference(**inputs).logits)
    replaced = tile_ops.report(model).replaced
    assert all("float64" in replaced[f"transformer.h.0.{name}"] for name in ("ln_1", "attn", "attn.c_attn"))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_modules_parameters_ties_and_state_dicts_stay_the_same(kind, tmp_path):
    model, other = tiny(kind), tiny(kind)
    before = [*model.modules(), *model.parameters()], inspect.signature(model.forward), list(model.state_dict())
    assert tile_ops.accelerate(model) is model is tile_ops.accelerate(model)
    assert all(old is new for old, new in zip(before[0], [*model.modules(), *model.parameters()], strict=True))
    assert before[1:] == (inspect.signature(model.forward), list(model.state_dict()))
    assert model.lm_head.weight is model.get_input_embeddings().weight

    inputs = batch()
    model.load_state_dict(other.state_dict())
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == [type(other).__name__] and loaded.config._attn_implementation == "sdpa"
    assert torch.equal(loaded(**inputs).logits, other(**inputs).logits)
    with torch.no_grad():
        found, wanted = (each(**inputs, output_hidden_states=True).hidden_states for each in (model, other))
    assert_near(torch.stack(found), torch.stack(wanted))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_accelerated_and_independent(duplicate):
    model, inputs = tile_ops.accelerate(tiny()), batch()
    twin, wanted = duplicate(model), model(**inputs).logits
    assert tile_ops.report(twin) == tile_ops.report(model)
    tile_ops.restore(model).model.norm.weight.detach().zero_()
    assert torch.equal(twin(**inputs).logits, wanted) and "tile.attention" in str(tile_ops.report(twin))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_restore_leaves_no_trace(kind):
    model, inputs = tiny(kind), batch(padding="left")
    model.set_attn_implementation("eager")
    before, wanted = [(type(module), set(vars(module))) for module in model.modules()], model(**inputs).logits
    tile_ops.accelerate(model, skip="lm_head")
    assert tile_ops.restore(model) is model and model.config._attn_implementation == "eager"
    assert [(type(module), set(vars(module))) for module in model.modules()] == before
    assert torch.equal(model(**inputs).logits, wanted) and tile_ops.report(model).replaced == {}


def test_a_parametrisation_can_be_added_and_removed_around_accelerate():
    reference = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
    assert tile_ops.accelerate(reference) is reference
    x = torch.randn(2, 12, WIDTH)
    with counting_operators() as counts:
        assert_near(reference(x), F.linear(x, reference.weight, reference.bias))
    nn.utils.parametrize.remove_parametrizations(reference, "weight")
    assert counts["tile::linear"] == 1 and type(tile_ops.restore(reference)) is nn.Linear


@pytest.mark.parametrize(
    ("kind", "child"),
    [("llama", "gate_proj"), ("llama", "up_proj"), ("llama", "act_fn"), ("gpt2", "c_fc"), ("gpt2", "act")],
)
def test_an_mlp_unfuses_while_a_child_has_a_hook(kind, child):
    models, inputs = pair(kind), batch()
    name = next(name for name, _ in models[1].named_modules() if name.endswith("0.mlp"))
    fused = tile_ops.report(models[1]).replaced[name]
    hooks = [
        model.get_submodule(f"{name}.{child}").register_forward_hook(lambda *given: given[2] * 3) for model in models
    ]
    with torch.no_grad():
        assert_near(models[1](**inputs).logits, models[0](**inputs).logits)
    assert "hook" in tile_ops.report(models[1]).left[name]
    hooks[1].remove()
    assert tile_ops.report(models[1]).replaced[name] == fused


def test_a_global_hook_sees_every_module():
    names = [[], []]
    for model, seen in zip(pair("gpt2"), names, strict=True):
        with nn.modules.module.register_module_forward_hook(
            lambda module, *_, to=seen: to.append(type(module).__name__)
        ):
            model(**batch())
    assert names[0] == names[1]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("kind", "first"), [("llama", "accelerate"), ("llama", "lora"), ("gpt2", "accelerate")])
def test_lora_counts_whether_it_comes_before_or_after(kind, first):
    def with_lora(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))

    model, inputs = tiny(kind).train(), batch()
    reference = with_lora(copy.deepcopy(model))
    model = tile_ops.accelerate(with_lora(model)) if first == "lora" else with_lora(tile_ops.accelerate(model))
    wanted, found = (each(**inputs, labels=inputs["input_ids"]).loss for each in (reference, model))
    (wanted + found).backward()
    assert_near(found, wanted)
    assert_same_gradients(model, reference)
    with torch.no_grad():
        assert_near(model.merge_and_unload()(**inputs).logits, reference(**inputs).logits)


def test_skipped_modules_stay_as_they_are_and_the_report_groups_layers():
    model = tile_ops.accelerate(tiny(), skip=["layers.0", "up_*"])
    with torch.no_grad(), counting_operators() as counts:
        model(**batch())
    assert (counts["tile::attention"], counts["tile::linear"], counts["tile::gated_linear"]) == (1, 3, 0)
    report = tile_ops.report(model)
    assert report.left["model.layers.0.self_attn"] == report.left["model.layers.1.mlp.up_proj"] == "it is in `skip`"
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert "model.layers.*.mlp.up_proj 2 Linear it is in `skip`" in lines
    assert "model.layers.1.self_attn 1 LlamaAttention tile.attention and tile.qkv_linear" in lines
    assert "model.embed_tokens 1 Embedding no tile operator does its work" in lines


@pytest.mark.parametrize("kind", ["experts", "quantised", "torch"])
def test_the_report_accounts_for_every_parameter(kind):
    if kind == "torch":
        model = nn.Sequential(nn.TransformerEncoderLayer(WIDTH, 4, 96), nn.Linear(WIDTH, 8))
        model.scale = nn.Parameter(torch.ones(3))
        nn.utils.parametrizations.weight_norm(model[1])
    else:
        model = tiny("mixtral", num_local_experts=16) if kind == "experts" else tiny()
    total = sum(parameter.numel() for parameter in model.parameters())
    owners = {name.rpartition(".")[0] for name, _ in model.named_parameters()}
    report = tile_ops.report(tile_ops.accelerate(model, quantize="int4" if kind == "quantised" else None))
    assert owners <= {entry.name for entry in report.entries}
    assert sum(entry.parameters for entry in report.entries) == total and f"of {total:,} parameters" in str(report)
    if kind == "experts":
        assert "model.layers.0.mlp.experts" in report.replaced and "(99%)" in str(report).partition("Left")[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["q_prog"]}, "'q_prog', which matches no module"),
        ({"skip": [nn.Linear]}, "give the modules' names"),
        ({"skip": None}, "`skip` holds a NoneType"),
        ({"quantize": "int3"}, "int3"),
        ({"quantize": "int4", "group_size": 0}, "group_size"),
        ({"quantize_head": True}, "`quantize` is not"),
        ({"quantize": "int4"}, "`model.layers.1.mlp.up_proj.weight` holds NaN"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_changes(options, message):
    model = tiny()
    model.model.layers[1].mlp.up_proj.weight.detach()[3, 4] = torch.nan
    with pytest.raises(TileError, match=message):
        tile_ops.accelerate(model, **options)
    assert tile_ops.report(model).replaced == {}
    with pytest.raises(TileError, match="`model` is a OrderedDict"):
        tile_ops.accelerate(model.state_dict())


def test_a_plain_model_needs_nothing_from_transformers():
    code = "import sys, torch, tile_ops; model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())"
    code += "; tile_ops.report(tile_ops.accelerate(model)); assert not {'transformers', 'peft'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
