"""The loss stays fused through what models and their users do to logits, and is right where it cannot."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_models import VOCABULARY, WIDTH, assert_near, batch, counting_matmuls, tiny
from torch import nn
from transformers.modeling_outputs import MaskedLMOutput

import tile_ops
from tile_dsl import TileError

pytestmark = pytest.mark.backends("cpu", "cuda")


def capped(logits):
    return F.tanh(logits / 2) * 2


class Bare(transformers.PreTrainedModel):
    """Only a nested head, so that it compiles quickly."""

    def __init__(self, finish=None):
        super().__init__(transformers.PreTrainedConfig())
        self.embed, self.top = nn.Embedding(VOCABULARY, WIDTH), nn.Sequential(nn.Linear(WIDTH, VOCABULARY))
        self.register_buffer("shift", torch.randn(1, VOCABULARY))
        self.finish, self.scale, self.clips = finish or nn.Identity(), 1, False

    def get_output_embeddings(self):
        return self.top[0]

    def forward(self, tokens, labels=None):
        logits = self.finish(self.top(self.embed(tokens)) * self.scale + self.shift)
        if self.clips:
            logits = logits.clamp(max=1)
        return MaskedLMOutput(nn.CrossEntropyLoss()(logits.view(-1, VOCABULARY), labels.view(-1)), logits)


def trained_pair(reference, device):
    return reference.to(device).train(), tile_ops.accelerate(copy.deepcopy(reference))


def is_fused_alike(run, reference, model):
    """Compares what `run` gives for each model, and its gradients. Says whether ours made no logits."""
    results, gradients = [], []
    for each in (reference, model):
        each.zero_grad()
        with counting_matmuls() as widths:
            results.append(run(each))
            results[-1].square().mean().backward()
        # As one vector, since that of a key's bias is only rounding.
        gradients.append(torch.cat([weight.grad.flatten() for weight in each.parameters() if weight.grad is not None]))
    assert_near(results[1], results[0])
    assert_near(gradients[1], gradients[0])
    return VOCABULARY not in widths


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def real_model(kind):
    if kind == "bert":
        sizes = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
        return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=VOCABULARY, **sizes))
    if kind == "bart":
        sizes = {"d_model": WIDTH, "encoder_layers": 0, "decoder_layers": 1, "decoder_ffn_dim": 96}
        model = transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=VOCABULARY, **sizes))
        model.final_logits_bias.normal_()
        return model
    settings = {"gemma2": {"final_logit_softcapping": 2.0}, "granite": {"logits_scaling": 4.0}, "phi": {}}[kind]
    return tiny(kind, num_hidden_layers=1, **settings)


@pytest.mark.parametrize("kind", ["gemma2", "granite", "phi", "bert", "bart"])
def test_caps_scales_biases_and_other_heads_store_no_logits(kind, device):
    reference, tokens = real_model(kind).to(device).train(), batch(device)["input_ids"]
    model = copy.deepcopy(reference)
    head = model.get_output_embeddings()
    # The other layers have their own tests, and would compile kernels.
    tile_ops.accelerate(model, skip=[name for name, layer in model.named_modules() if head not in layer.modules()])
    assert tile_ops.report(model).replaced[""] == "tile.linear_cross_entropy, in training with labels"

    def run(each):
        torch.manual_seed(0)
        return each(tokens, labels=tokens.masked_fill(tokens < 20, -100), num_items_in_batch=7)

    assert is_fused_alike(lambda each: run(each).loss, reference, model)
    assert not is_fused_alike(lambda each: run(each).logits, reference, model)


def fused_uses(logits, labels):
    shifted = logits[..., :-1, :].contiguous().view(-1, logits.size(-1))
    smoothed = nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.1)(shifted, labels[:, 1:].flatten())
    return smoothed + F.cross_entropy(logits[:, -1, :90].float(), labels[:, 0] % 90, reduction="none")


def edited_through_a_view(logits, labels):
    rows, copied = logits.flatten(0, 1), logits[:, 1:].reshape(-1, VOCABULARY)
    logits[:, 1:].mul_(3)
    return F.cross_entropy(rows, labels.flatten()) + 2 * F.cross_entropy(copied, labels[:, 1:].flatten())


def added_to_what_then_changes(logits, labels):
    vector = torch.linspace(0, 3, VOCABULARY, device=labels.device)
    shifted = logits[0] + vector
    vector.zero_()
    return F.cross_entropy(shifted, labels[0])


UNFUSED_USES = [
    edited_through_a_view,
    added_to_what_then_changes,
    lambda x, y: F.cross_entropy(x[0].tanh(), y[0]),
    lambda x, y: F.cross_entropy(x[..., 3], y[:, 0] % 12),
    lambda x, y: F.cross_entropy(x.view(VOCABULARY, -1), y[0, :1].expand(VOCABULARY) % 24),
    lambda x, y: F.cross_entropy(x[0], y[0], torch.arange(VOCABULARY).to(y.device, torch.float32)),
]


@pytest.fixture
def within_the_call(monkeypatch):
    """Lets a test do to logits what a model's own source might."""
    monkeypatch.setattr("tile_ops.models.transformers.pretrained.RETURNED", "")


@pytest.mark.parametrize("place", ["eager", "after a graph", "in a graph"])
def test_other_ways_to_a_loss(place, device, within_the_call):
    (reference, model), tokens = trained_pair(Bare(capped), device), batch(device)["input_ids"]
    forward = compiled(model) if place == "after a graph" else model

    def is_fused(uses):
        def run(each):
            return sum(use(each(tokens, labels=tokens).logits, tokens) for use in uses)

        ours = compiled(run) if place == "in a graph" else run
        ours(forward).sum().backward()  # tracing calls operators too
        return is_fused_alike(lambda each: ours(forward) if each is model else run(each), reference, model)

    assert is_fused([fused_uses]) and not is_fused(UNFUSED_USES)


def test_views_that_leave_a_graph_share_their_memory(device, within_the_call):
    (reference, model), tokens = trained_pair(Bare(), device), batch(device)["input_ids"]

    def parts(each):
        logits = each(tokens, labels=tokens).logits
        return logits, logits[:, 1:], logits * 2

    def run(each):
        whole, view, doubled = (compiled(parts) if each is model else parts)(each)
        view.mul_(3)
        return whole + doubled

    assert not is_fused_alike(run, reference, model)


def test_a_hook_sees_the_gradient_after_the_cap_and_offloading_computes_nothing(device):
    (reference, model), tokens, seen = trained_pair(Bare(capped), device), batch(device)["input_ids"], []

    def hooked(each):
        output = each(tokens, labels=tokens)
        output.logits.register_hook(lambda gradient: seen.append(gradient) or gradient.clamp(min=0))
        return output.loss

    def offloaded(each):
        with torch.autograd.graph.save_on_cpu():
            return each(tokens, labels=tokens).loss

    assert not is_fused_alike(hooked, reference, model) and is_fused_alike(offloaded, reference, model)
    assert_near(seen[1], seen[0])


@pytest.mark.parametrize("place", ["eager", "after a graph", "in a graph"])
def test_what_is_taken_from_the_logits_outlasts_a_step(place):
    (reference, model), tokens = trained_pair(Bare(capped), "cpu"), batch()["input_ids"]

    def run(each):
        output = each(tokens, labels=tokens)
        return output.loss, output.logits[:, -1]

    loss, last = (compiled(run) if place == "in a graph" else run)(
        compiled(model) if place == "after a graph" else model
    )
    loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    assert_near(last, run(reference)[1])


def test_a_loss_of_logits_from_before_a_step_is_refused():
    model, tokens = trained_pair(Bare(), "cpu")[1], batch()["input_ids"]
    output = model(tokens, labels=tokens)
    output.loss.backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()
    with pytest.raises(TileError, match="fuse_loss=False"):
        F.cross_entropy(output.logits[0], tokens[0])


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: x * 2)


@pytest.mark.parametrize(("finish", "reason"), [(Doubled.apply, "self.finish"), (nn.Softplus(), "F.softplus")])
def test_a_model_that_does_more_gets_plain_logits(finish, reason):
    model, tokens = trained_pair(Bare(finish), "cpu")[1], batch()["input_ids"]
    assert reason in tile_ops.report(model).left[""] and type(model(tokens, labels=tokens).logits) is torch.Tensor


@pytest.mark.parametrize("change", ["setting", "tensor", "hook"])
def test_the_report_follows_a_later_change(change):
    (reference, model), tokens = trained_pair(Bare(), "cpu"), batch()["input_ids"]
    assert "unless its settings" in tile_ops.report(model).replaced[""]
    model(tokens, labels=tokens)
    assert tile_ops.report(model).replaced[""].endswith("with labels")
    for each in (reference, model):
        each.clips, each.scale = change == "setting", torch.tensor(2.0) if change == "tensor" else 1
        if change == "hook":
            each.top.register_forward_hook(lambda *_: None)
    assert not is_fused_alike(lambda each: each(tokens, labels=tokens).loss, reference, model)
    assert "not fused" in tile_ops.report(model).left[""]


def test_a_model_that_was_pickled_without_its_route_is_fused():
    (reference, model), tokens = trained_pair(Bare(), "cpu"), batch()["input_ids"]
    del model._tile_route
    assert is_fused_alike(lambda each: each(tokens, labels=tokens).loss, reference, pickle.loads(pickle.dumps(model)))
