"""A model that is altered, before `accelerate`, after it, or between a forward and a backward pass."""

import copy
import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from tiny_models import WIDTH, assert_near, assert_same_gradients, batch, pair, tiny
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.parametrize import register_parametrization
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tile_ops
from tile_dsl import TileError
from tile_ops.models import quantizing
from tile_ops.models.swapping import Swapped
from tile_ops.models.transformers.steps import sample_of

ONE_LAYER = {"num_hidden_layers": 1}


class Masked(nn.Linear):
    @property
    def weight(self):
        return self.__getattr__("weight").tril()


class Intercepting(nn.Linear):
    def __getattr__(self, name):
        return super().__getattr__(name).tril() if name == "weight" else super().__getattr__(name)


class CalledTwice(nn.Linear):
    def __call__(self, x):
        return super().__call__(super().__call__(x))


def shadowed(*sizes):
    layer = nn.Linear(*sizes)
    vars(layer).update(weight=layer.weight.detach() * 2)
    return layer


class Gated(nn.Module):
    def __init__(self, kind=nn.Linear, *options):
        super().__init__()
        self.gate, self.up, self.down = (kind(WIDTH, WIDTH, *options) for _ in range(3))
        self.act = nn.SiLU(inplace=True)

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class SelfGated(Gated):
    def forward(self, x):
        hidden = self.gate(x)
        return self.down(self.act(hidden) * hidden)


class Block(nn.Module):
    def __init__(self, kind=nn.Linear):
        super().__init__()
        self.gated, self.fallback = Gated(kind), nn.LayerNorm(WIDTH)
        self.chain = nn.Sequential(kind(WIDTH, WIDTH), nn.GELU(), kind(WIDTH, WIDTH))

    def forward(self, x):
        x = x + self.gated(x)
        x = x + self.chain(x)
        return self.fallback(x)


def with_copy(reference):
    return reference, tile_ops.accelerate(copy.deepcopy(reference))


def assert_same_result(model, reference):
    x = torch.randn(2, 12, WIDTH)
    with torch.no_grad():
        assert_near(model(x), reference(x))


def double(monkeypatch, holder, name):
    function = getattr(holder, name)
    monkeypatch.setattr(holder, name, lambda *args, **named: 2 * function(*args, **named))


@pytest.mark.parametrize("kind", [Masked, Intercepting, CalledTwice, shadowed])
def test_a_projection_that_does_more_than_it_shows_is_called(kind):
    reference = Block(kind)
    for parameter in reference.parameters():  # torch initialised the masked copies
        nn.init.normal_(parameter, std=0.1)
    assert_same_result(*with_copy(reference))


def test_an_activation_in_place_changes_the_other_factor():
    assert_same_result(*with_copy(SelfGated()))


def test_no_attribute_of_a_module_is_hidden():
    mixins, names = [Swapped], set()
    pair("llama", **ONE_LAYER)  # which imports the mixins for transformers
    for mixin in mixins:
        mixins += [each for each in mixin.__subclasses__() if each.__module__.startswith("tile_ops.models")]
        names |= {name for name in vars(mixin) if not name.startswith("_")}
    overrides = {"forward", "weight", "half", "float", "resize_token_embeddings", "save_pretrained"}
    assert names <= overrides | {"activation_relu_or_gelu"}

    model = tile_ops.accelerate(nn.Sequential(nn.Linear(128, 8), nn.Linear(8, 8)), quantize="int8")
    gained = {name for name in set(dir(model[0])) - set(dir(nn.Linear(8, 8))) if not name.startswith(("_", "from_"))}
    assert gained == set(quantizing.ATTRIBUTES)


PATCHES = [(nn.Linear, "forward"), (nn.GELU, "forward"), (nn.LayerNorm, "forward"), (nn.Sequential, "forward")]
PATCHES += [(F, "linear"), (F, "silu"), (F, "layer_norm")]


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize(("holder", "name"), PATCHES)
def test_a_patch_of_torch_is_called(holder, name, is_later, monkeypatch):
    earlier = with_copy(Block())
    double(monkeypatch, holder, name)
    assert_same_result(*(earlier if is_later else with_copy(Block())))


def test_a_compiled_model_sees_a_patch(monkeypatch):
    reference, model = with_copy(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()))
    compiled = torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
    assert_same_result(compiled, reference)
    double(monkeypatch, nn.GELU, "forward")
    assert_same_result(compiled, reference)


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("llama", "rotate_half"),
        ("gemma", "GemmaRMSNorm._norm"),
        ("mixtral", "MixtralExperts.forward"),
        ("mixtral", "MixtralExperts._apply_gate"),
    ],
)
def test_a_patch_of_a_helper_in_transformers_is_called(kind, path, monkeypatch):
    (reference, model), inputs = pair(kind, **ONE_LAYER), batch()
    module, (owner, _, name) = sys.modules[type(reference).__module__], path.rpartition(".")
    with torch.no_grad():
        model(**inputs)
        double(monkeypatch, getattr(module, owner, module), name)
        assert_near(model(**inputs).logits, reference(**inputs).logits)


@contextmanager
def hooked(model):
    with model.gate.register_forward_hook(lambda *_: None):
        yield


@contextmanager
def wrapped(model):
    forward = nn.SiLU.forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.SiLU, "forward", lambda self, x: forward(self, x))
        yield


@pytest.mark.parametrize("in_forward", [False, True])
@pytest.mark.parametrize("change", [hooked, wrapped])
def test_a_recomputation_is_fused_as_its_forward_pass_was(change, in_forward):
    """All that is saved has one shape, so torch's own check would not tell one tensor from another."""
    (reference, model), x = with_copy(Gated(nn.Linear, False)), torch.randn(WIDTH, WIDTH, requires_grad=True)
    for each in (reference, model):
        with change(each) if in_forward else nullcontext():
            result = checkpoint(each, x, use_reentrant=False)
        with nullcontext() if in_forward else change(each):
            result.square().sum().backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("change", ["counter", "mode", "eval"])
def test_a_language_model_may_change_before_its_recomputation(change):
    (reference, model), tokens = pair("llama", **ONE_LAYER), batch()["input_ids"]
    for each in (reference, model):
        with BaseTorchFunctionMode() if change == "mode" else nullcontext():
            loss = checkpoint(each.train(), tokens, labels=tokens, use_cache=False, use_reentrant=False).loss
        each.train(change != "eval")
        with FlopCounterMode(display=False) if change == "counter" else nullcontext():
            loss.backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("edit", [lambda model: model.lm_head.weight.data[3, 5].zero_(), nn.Module.double])
def test_logits_are_refused_after_an_edit_that_has_no_version(edit):
    model, tokens = tile_ops.accelerate(tiny(**ONE_LAYER)).train(), batch()["input_ids"]
    output = model(tokens, labels=tokens)
    edit(model)
    with pytest.raises(TileError, match="has changed"):
        output.logits.sum()


@pytest.mark.parametrize("shape", [(5000, 300), (100, 2520), (70000, 4)])
def test_the_sample_of_a_large_head_meets_every_row_and_column(shape):
    sample = sample_of(torch.arange(shape[0] * shape[1]).view(shape))
    assert (len((sample // shape[1]).unique()), len((sample % shape[1]).unique())) == shape


class Counting(nn.Module):
    reads = 0

    def forward(self, weight):
        self.reads += 1
        return weight


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.norm = Block(), nn.RMSNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)

    def forward(self, x):
        x = self.norm(self.block(x))
        return self.attention(x, x, x, need_weights=False)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["torch", "llama", "gpt2", "mixtral"])
def test_a_computed_parameter_is_read_as_often_as_torch_reads_it(kind, dtype):
    options = {"experts_implementation": "eager" if dtype == torch.float64 else None} if kind == "mixtral" else {}
    reference, tokens, reads = Attending() if kind == "torch" else tiny(kind, **options), batch()["input_ids"], []
    for each in with_copy(reference.to(dtype).train()):
        counters = {name: Counting() for name, _ in each.named_parameters(remove_duplicate=False)}
        for name, counter in counters.items():
            holder, _, key = name.rpartition(".")
            register_parametrization(each.get_submodule(holder), key, counter)
        torch.manual_seed(0)
        each(torch.randn(2, 12, WIDTH, dtype=dtype)) if kind == "torch" else each(tokens, labels=tokens)
        reads.append({name: counter.reads for name, counter in counters.items()})
    # How often transformers reads the experts' weights depends on its implementation. We read them once.
    once = {name: 2 for name in reads[0] if "experts" in name and dtype == torch.float32}  # and to register them
    assert reads[1] == reads[0] | once


@pytest.mark.parametrize("kind", ["torch", "llama", "gemma2"])
def test_attention_is_torchs_under_its_math_back_end(kind):
    layer = nn.TransformerEncoderLayer(WIDTH, 4, WIDTH, 0.0, batch_first=True)
    (reference, model), found = with_copy(layer) if kind == "torch" else pair(kind, **ONE_LAYER), []
    x, scale = torch.randn(2, 12, WIDTH, requires_grad=True), torch.randn(WIDTH)
    for each in (reference, model):
        with sdpa_kernel(SDPBackend.MATH):
            result = each(x) if kind == "torch" else each.model(inputs_embeds=x).last_hidden_state
        (gradient,) = torch.autograd.grad((result * scale).sum(), x, create_graph=True)
        found += torch.autograd.grad(gradient.square().sum(), x)
    assert_near(*found, 1e-3)


def test_scripting_says_to_restore_first():
    with pytest.raises(TileError, match="restore"):
        torch.jit.script(tile_ops.accelerate(Block()))
