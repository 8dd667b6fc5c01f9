"""Gated MLPs whose projections are merged, quantised or under LoRA, against the modules that they stand for."""

import copy
import functools

import peft
import pytest
import torch
import torch.nn.functional as F
from tiny_models import WIDTH, assert_near, assert_same_gradients, counting_operators
from torch import nn

import tile_ops
from tile_ops.nn import QuantLinear

HALF = 96
FUSED = {"gated_linear", "merged_gated_linear", "dequant_gated_linear", "apply_gate"}


class Separate(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.two = (nn.Linear(WIDTH, HALF, bias=False) for _ in range(2))
        self.out = nn.Linear(HALF, WIDTH, bias=False)

    def forward(self, x):
        return self.out(F.silu(self.one(x)) * self.two(x))


class Merged(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.out = nn.Linear(WIDTH, 2 * HALF, bias=False), nn.Linear(HALF, WIDTH, bias=False)
        self.half_width, self.act, self.after = HALF, nn.SiLU(), nn.Tanh()

    def forward(self, x):
        first, second = self.one(x).chunk(2, dim=-1)
        return self.out(self.after(first * self.act(second)))


class Split(Merged):
    def forward(self, x):
        parts = torch.split(self.one(x), [self.half_width, self.half_width], -1)
        return self.out(F.silu(parts[0]) * parts[1])


class Sliced(Merged):
    def forward(self, x):
        both = self.one(x)
        half = both.shape[-1] // 2
        return self.act(both[..., half:]) * both[..., :half]


class OneHalfTwice(Merged):
    def forward(self, x):
        parts = self.one(x).chunk(2, dim=-1)
        return self.act(parts[0]) * parts[0]


class AlongRows(Merged):
    def forward(self, x):
        first, second = self.one(x).chunk(2)
        return self.act(first) * second


class Interleaved(Merged):
    def forward(self, x):
        both = self.one(x)
        return self.act(both[..., ::2]) * both[..., 1::2]


class Uneven(Merged):
    def forward(self, x):
        both = self.one(x)
        return self.act(both[..., :1]) * both[..., 1:]


def compare(model, reference, dtype=torch.float32, tolerance=1e-4, **named):
    """Results and gradients. It gives the gated operators that ran, and checks that the report agrees."""
    x, results = torch.randn(2, 6, WIDTH, dtype=dtype), []
    for each in (reference, model):
        torch.manual_seed(1)
        each.zero_grad()
        with counting_operators() as counts:
            y = each(leaf := x.clone().requires_grad_(), **named)
        y.float().sin().sum().backward()
        results.append((y, leaf.grad))
    for wanted, found in zip(*results, strict=True):
        assert_near(found, wanted, tolerance)
    assert_same_gradients(model, reference, tolerance)
    return {name for name in FUSED if counts[f"tile::{name}"]}


def reported(model):
    return [detail for detail in tile_ops.report(model).replaced.values() if "gate" in detail]


def with_lora(model, targets=("one", "two"), **options):
    torch.manual_seed(2)
    config = peft.LoraConfig(target_modules=list(targets), lora_alpha=24, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def quantized_pair(kind):
    reference = kind()
    reference.spare = nn.Parameter(torch.ones(1))  # PEFT asks a parameter for the device
    model = tile_ops.accelerate(copy.deepcopy(reference), quantize="int4", group_size=32, quantize_head=True)
    for name, layer in model.named_children():
        if isinstance(layer, QuantLinear):
            getattr(reference, name).weight.requires_grad_(False).copy_(layer.dequantize())
    return model, reference


@pytest.mark.parametrize("kind", [Merged, Split, Sliced])
def test_a_merged_projection_is_fused_however_it_is_cut(kind):
    reference = kind()
    model = tile_ops.accelerate(copy.deepcopy(reference))
    assert compare(model, reference) == {"merged_gated_linear"} and reported(model) == ["tile.merged_gated_linear"]


@pytest.mark.parametrize("kind", [OneHalfTwice, AlongRows, Interleaved, Uneven])
def test_other_cuts_are_not_taken_for_halves(kind):
    reference = kind()
    model = tile_ops.accelerate(copy.deepcopy(reference))
    assert not compare(model, reference) and not reported(model)


@pytest.mark.parametrize("kind", [Separate, Merged])
def test_quantised_projections_are_one_operator_and_pass_gradients(kind):
    (model, reference), x = quantized_pair(kind), torch.randn(2, 6, WIDTH)
    with torch.no_grad(), counting_operators() as counts:
        assert_near(model(x), reference(x))
    assert (counts["tile::dequant_gated_linear"], counts["tile::dequant_matmul"]) == (1, 1)
    assert compare(model, reference) == {"apply_gate"} and reported(model) == ["tile.dequant_gated_linear"]
    model, reference = with_lora(model), with_lora(reference)
    assert compare(model, reference) == {"apply_gate"} and reported(model) == ["tile.apply_gate, with LoRA"]


@pytest.mark.parametrize(
    ("kind", "first", "options"),
    [
        (Separate, "lora", {"lora_dropout": 0.5}),
        (Separate, "accelerate", {"targets": ["two"], "use_rslora": True}),
        (Merged, "accelerate", {}),
    ],
)
def test_lora_joins_the_kernel(kind, first, options):
    model, adapt = kind(), functools.partial(with_lora, **options)
    reference = adapt(copy.deepcopy(model))
    model = tile_ops.accelerate(adapt(model)) if first == "lora" else adapt(tile_ops.accelerate(model))
    (operator,) = compare(model, reference)
    assert reported(model) == [f"tile.{operator}, with LoRA"]


@pytest.mark.parametrize(("dtype", "is_fused"), [(torch.bfloat16, True), (torch.float16, False)])
def test_float32_adapters_are_narrowed_only_if_they_keep_their_range(dtype, is_fused):
    reference = with_lora(Separate().to(dtype))
    model = tile_ops.accelerate(copy.deepcopy(reference))
    assert model.one.lora_A.default.weight.dtype == torch.float32
    assert bool(compare(model, reference, dtype, 2e-2)) == bool(reported(model)) == is_fused


def second_adapter(model):
    torch.manual_seed(3)
    model.add_adapter("other", peft.LoraConfig(target_modules=["one"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])


def doubling(module, inputs, output):
    return 2 * output


CHANGES = {
    "two adapters": second_adapter,
    "disabled": lambda model: model.base_model.disable_adapter_layers(),
    "merged": lambda model: model.merge_adapter(),
    "own forward": lambda model: setattr(model.one, "forward", model.two.forward),
    "other dropout": lambda model: model.one.lora_dropout.update({"default": nn.Tanh()}),
    **{
        f"hook on {name}": lambda model, name=name: model.base_model.model.get_submodule(name).register_forward_hook(
            doubling
        )
        for name in ("two", "two.base_layer", "two.lora_A.default", "two.lora_B.default", "two.lora_dropout.default")
    },
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_peft_runs_whatever_else_its_layer_would_do(change):
    reference = with_lora(Separate())
    model = tile_ops.accelerate(copy.deepcopy(reference))
    for each in (model, reference):
        change(each)
    assert not compare(model, reference) and not reported(model)


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("option", ["use_dora", "lora_bias"])
def test_peft_runs_other_kinds_of_adapter(option):
    reference = with_lora(Separate(), **{option: True})
    assert not compare(tile_ops.accelerate(copy.deepcopy(reference)), reference)


def test_peft_runs_a_mixed_batch_and_a_patched_layer(monkeypatch):
    reference = with_lora(Separate()).eval()
    model, forward = tile_ops.accelerate(copy.deepcopy(reference)), peft.tuners.lora.Linear.forward
    assert not compare(model, reference, adapter_names=["default", "__base__"]) and compare(model, reference)
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", functools.wraps(forward)(lambda *given: -forward(*given)))
    assert not compare(model, reference)


def test_our_own_mlp_fuses_them_too():
    model = tile_ops.nn.GatedMLP(WIDTH, HALF)
    model.gate_proj = QuantLinear.from_linear(model.gate_proj, group_size=32)
    reference = with_lora(model, ["up_proj"])
    model = copy.deepcopy(reference)
    reference.up_proj.register_forward_hook(lambda *_: None)
    assert compare(model, reference) == {"apply_gate"}


def test_they_compile_as_one_graph():
    parts = with_lora(tile_ops.accelerate(Merged())), with_lora(quantized_pair(Separate)[0]), quantized_pair(Merged)[0]
    model = nn.Sequential(*parts[::-1])
    torch.compiler.reset()
    compiled, x = torch.compile(model, backend="aot_eager", fullgraph=True), torch.randn(2, 6, WIDTH)
    trained = [each for name, each in model.named_parameters() if "lora" in name]
    with counting_operators() as counts:
        results = [compiled(x), model(x)]
    assert min(counts[f"tile::{name}"] for name in FUSED - {"gated_linear"}) >= 2
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), trained)) for y in results))
    parts[0].base_model.disable_adapter_layers()
    assert_near(compiled(x), model(x))
