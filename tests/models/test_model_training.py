"""The loss fused with the head, and the kernels of the first step."""

import pytest
import torch
import transformers
from tiny_models import assert_near, assert_same_gradients, batch, counting_operators, pair, tiny

import tile_ops
from tile_dsl import TileError
from tile_dsl.runtime.compilation import Compiler
from tile_ops.models.transformers import pretrained

pytestmark = pytest.mark.backends("cpu", "cuda")


def labelled(device="cpu"):
    tokens = batch(device)["input_ids"]
    return {"input_ids": tokens, "labels": tokens}


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_fine_tune_follows_the_same_curve_with_an_optimiser_made_before(kind, device):
    reference, inputs, curves = tiny(kind, device).train(), labelled(device), []
    model = tiny(kind, device).train()
    model.load_state_dict(reference.state_dict())
    for trained in (reference, model):
        optimiser, losses = torch.optim.SGD(trained.parameters(), 0.05), []
        if trained is model:
            tile_ops.accelerate(model)
        for _ in range(4):
            losses.append(trained(**inputs).loss)
            optimiser.zero_grad()
            losses[-1].backward()
            optimiser.step()
        curves.append(torch.stack(losses))
    assert curves[0][-1] < 0.9 * curves[0][0]
    assert_near(curves[1], curves[0])


def test_logits_are_not_computed_unless_they_are_read(device):
    (reference, model), inputs = pair("llama", device), labelled(device)
    model.train()(**inputs)
    with counting_operators() as counts:
        output = model(**inputs)
        assert output.logits.shape == (2, 12, 97) and output[1].double().dtype == torch.float64
    assert (counts["tile::linear_cross_entropy"], counts["tile::linear"]) == (1, 0)
    wanted = reference.train()(**inputs)
    assert_near(output.logits, wanted.logits)
    assert output.logits.tolist() == output.logits.detach().cpu().numpy().tolist()
    for result in (output, wanted):
        result.logits.div_(2)
        (result.loss + result.logits[:, 1:].square().mean()).backward()
    assert_same_gradients(model, reference)


def test_logits_that_are_first_read_after_a_step_are_refused():
    model = tile_ops.accelerate(tiny()).train()
    output, kept = model(**labelled()), model(**labelled()).logits.detach()
    output.loss.backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()
    assert kept.isfinite().all()
    with pytest.raises(TileError, match="fuse_loss=False"):
        output.logits.argmax(-1)
    assert type(tile_ops.accelerate(model, fuse_loss=False)(**labelled()).logits) is torch.Tensor
    assert "fuse_loss is False" in tile_ops.report(model).left[""]


def test_the_options_of_the_loss_keep_their_meaning():
    (reference, model), inputs = pair(), labelled()
    options = {"num_items_in_batch": torch.tensor(50), "shift_labels": inputs["labels"].flip(1), "ignore_index": 5}
    options["shift_labels"][:, :3] = 5
    assert_near(model.train()(**inputs, **options).loss, reference.train()(**inputs, **options).loss)


@pytest.mark.parametrize("change", ["hook", "loss function"])
def test_the_loss_is_not_fused_where_that_would_change_it(change):
    models = pair()
    for model in models:
        if change == "hook":
            model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 3)
        else:
            model.loss_function = lambda logits, **_: logits.square().mean()
    inputs = labelled()
    wanted, found = (model.train()(**inputs) for model in models)
    assert type(found.logits) is torch.Tensor and "not fused" in tile_ops.report(models[1]).left[""]
    assert_near(found.loss, wanted.loss)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_gives_the_same_gradients(reentrant, device):
    (reference, model), inputs = pair("llama", device), {**batch(device, "right"), "use_cache": False}
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for trained in (reference, model):
        trained.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert_same_gradients(model, reference)


def test_autocast_matches(device):
    (reference, model), inputs = pair("llama", device), labelled(device)
    with torch.autocast(device, torch.bfloat16):
        wanted, found = (trained.train()(**inputs) for trained in (reference, model))
    (wanted.loss + found.loss).backward()
    assert_near(found.logits, wanted.logits, 0.05)
    assert_same_gradients(model, reference, 0.1)


def test_trainer_reaches_the_same_weights(tmp_path):
    models, data = pair(), [{name: row[0] for name, row in labelled().items()} for _ in range(4)]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 1, "optim": "sgd"}
    settings = transformers.TrainingArguments(tmp_path, use_cpu=True, learning_rate=1.0, **options)
    for model in models:
        transformers.Trainer(model, settings, train_dataset=data).train()
    for wanted, found in zip(*(model.parameters() for model in models), strict=True):
        assert_near(found, wanted)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_first_step_foresees_every_kernel_and_runs_nothing_twice(kind, monkeypatch):
    """Each value of TILE_TARGET has its own builds, so with one that no other test uses, all are asked for."""
    monkeypatch.setenv("TILE_TARGET", "auto")
    started, used, hooked = set(), set(), []
    for name, seen in (("start", started), ("compile", used)):
        method = getattr(Compiler, name)
        spy = lambda self, *given, method=method, seen=seen: (seen.add((self, given[1])), method(self, *given))[1]  # noqa: E731
        monkeypatch.setattr(Compiler, name, spy)
    model, inputs = tile_ops.accelerate(tiny(kind)).train(), labelled()
    model.get_input_embeddings().register_forward_hook(lambda *given: hooked.append(1))
    state = torch.get_rng_state()
    model(**inputs).loss.backward()
    assert len(used) >= 4 and started == used
    assert hooked == [1] and torch.equal(state, torch.get_rng_state())
    monkeypatch.setattr(pretrained, "precompile_training", None)
    model(**inputs)
