"""The logits that a fused loss does not store behave as the tensor would: eagerly, out of a graph, and inside one."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from tiny_models import VOCABULARY, assert_near, assert_same_gradients, batch, counting_matmuls, pair

from tile_dsl import TileError

pytestmark = pytest.mark.backends("cpu", "cuda")


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def masked(logits):
    logits.masked_fill_(torch.arange(VOCABULARY, device=logits.device) < 50, -1e4)
    return F.softmax(logits / 2, -1)


def assigned(logits):
    logits[..., :9] = 0
    logits[:, 1:].mul_(3)
    logits += 1
    return logits


def copied_then_edited(logits):
    wide, kept = logits.double(), logits.clone()
    logits.neg_()
    return wide + 3 * kept + 7 * logits


def reshaped(logits):
    logits.transpose_(0, 1).unsqueeze_(0)
    return logits.reshape(logits.shape[1], -1)


def read_without_gradients(logits):
    with torch.no_grad():
        top = logits.amax()
    return logits - top


def described(logits):
    assert isinstance(logits, torch.Tensor) and torch.is_tensor(logits) and logits.requires_grad
    return logits.float() * (logits.size(1) + logits.ndim + len(logits) + logits.numel() + logits.shape[-1])


USES = [masked, assigned, copied_then_edited, reshaped, read_without_gradients, described, Squared.apply]
USES += [lambda x: torch.cat([1 - x, -x, x**2, 2 * x * (x > 0), F.sigmoid(x / 2)]), lambda x: x.unbind()[1]]


def compiled(function, whole=True):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=whole)


@pytest.fixture
def models(device):
    reference, model = pair("llama", device, num_hidden_layers=1, use_cache=False)
    return reference.train(), model.train(), batch(device)["input_ids"]


def check(use, run, reference, model, tokens):
    """`run` gives the accelerated model's loss, and what `use` makes of its logits."""
    output = reference(tokens, labels=tokens)
    wanted, found = (output.loss, use(output.logits)), run()
    for each, (loss, used) in ((reference, wanted), (model, found)):
        each.zero_grad()
        (loss + used.square().mean()).backward()
    assert_near(found[1], wanted[1])
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("compiles", [False, True])
def test_every_use_of_the_models_logits(models, compiles):
    _, model, tokens = models
    forward = compiled(model) if compiles else model
    for use in (*USES, lambda x: torch.stack([row.sum(0) for row in x])):
        output = forward(tokens, labels=tokens)
        check(use, lambda use=use, output=output: (output.loss, use(output.logits)), *models)


@pytest.mark.parametrize("use", USES)
def test_a_use_in_the_same_graph(models, use):
    _, model, tokens = models

    def run():
        output = model(tokens, labels=tokens)
        return output.loss, use(output.logits)

    check(use, compiled(run, whole=use != Squared.apply), *models)


def test_logits_that_were_edited_in_a_graph_leave_it_edited(models):
    _, model, tokens = models

    def run():
        output = model(tokens, labels=tokens)
        output.logits.mul_(2)
        return output.loss, output.logits

    check(lambda logits: logits * 2, compiled(run), *models)


@pytest.mark.parametrize("way", ["hook", "retain", "grad"])
def test_the_gradient_of_the_loss_passes_through_logits_that_are_observed(models, way):
    (reference, model, tokens), found = models, []
    for each in (reference, model):
        output = each(tokens, labels=tokens)
        if way == "hook":
            output.logits.register_hook(lambda gradient: found.append(gradient) or gradient.clamp(min=0))
        elif way == "retain":
            output.logits.retain_grad()
        else:
            found.extend(torch.autograd.grad(3 * output.loss, output.logits, retain_graph=True))
        (3 * output.loss).backward()
        if way == "retain":
            found.append(output.logits.grad)
    assert_near(found[1], found[0])
    assert_same_gradients(model, reference)


def test_torch_func_differentiates_the_loss(models):
    def gradients(model):
        loss = lambda state: torch.func.functional_call(model, state, tokens, {"labels": tokens}).loss  # noqa: E731
        return torch.func.grad(loss)(dict(model.named_parameters()))["model.norm.weight"]

    reference, model, tokens = models
    assert_near(gradients(model), gradients(reference), 1e-4)


def test_logits_go_into_another_graph(models):
    _, model, tokens = models
    output = model(tokens, labels=tokens)
    check(masked, lambda: (output.loss, compiled(masked, whole=False)(output.logits)), *models)


def test_a_compiled_step_stores_no_logits_and_refuses_stale_ones(models, device):
    _, model, tokens = models
    step = compiled(torch.autocast(device, torch.bfloat16)(lambda: model(tokens, labels=tokens)))
    step().loss.backward()
    with counting_matmuls() as widths:
        output = step()
        wide = output.logits.float()
        output.loss.backward()
    assert VOCABULARY not in widths and (wide.shape, wide.dtype) == ((*tokens.shape, VOCABULARY), torch.float32)
    with counting_matmuls() as widths:
        assert output.logits.isfinite().all() and output.logits.dtype == torch.bfloat16
    assert widths == [VOCABULARY]
    with torch.no_grad():
        model.lm_head.weight[3, 5] = 1
    with pytest.raises(TileError, match="fuse_loss=False"):
        wide.sum()


def test_logits_are_copied_saved_and_exported_as_a_tensor(models):
    reference, model, tokens = models
    wanted, logits, file = reference(tokens).logits, model(tokens, labels=tokens).logits, io.BytesIO()
    torch.save(logits, file)
    file.seek(0)
    exported = torch.export.export(model, (tokens,), {"labels": tokens}).module()(tokens, labels=tokens).logits
    for twin in (torch.load(file), copy.deepcopy(logits), torch.from_dlpack(logits.detach()), exported):
        assert type(twin) is torch.Tensor
        assert_near(twin, wanted)
