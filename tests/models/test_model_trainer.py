"""transformers' `Trainer`, option by option, gives an accelerated model what it gives the untouched one."""

import copy
import json
import os
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_models import LENGTH, VOCABULARY, WIDTH, assert_near, counting_matmuls, counting_operators, pair, tiny

import tile_ops

pytestmark = [pytest.mark.backends("cpu", "cuda"), pytest.mark.filterwarnings("ignore:.*(pin_memory|deprecated)")]

COMPILED = {"torch_compile": True, "torch_compile_backend": "aot_eager"}


@pytest.fixture(autouse=True)
def fresh_state():
    """Arguments leave their precision and compiler in the environment, and compiling turns TF32 on."""
    precision = torch.backends.cuda.matmul.fp32_precision
    with mock.patch.dict(os.environ), torch.backends.flags(fp32_precision="none"):
        yield
    torch.backends.cuda.matmul.fp32_precision = precision
    torch.compiler.reset()


def rows():
    generator, found = torch.Generator().manual_seed(0), []
    for length in (LENGTH, 7, 9, LENGTH) * 2:
        tokens, mask = torch.randint(2, VOCABULARY, (LENGTH,), generator=generator), torch.arange(LENGTH) < length
        found.append({"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)})
    return found


def trainer(model, folder, device, kind=transformers.Trainer, hooks=None, **options):
    is_seq2seq = kind is transformers.Seq2SeqTrainer
    settings = {"per_device_train_batch_size": 2, "max_steps": 2, "optim": "sgd", "learning_rate": 0.5}
    settings |= {"use_cpu": device == "cpu", "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    settings |= {"tf32": False, **options}
    arguments = transformers.Seq2SeqTrainingArguments if is_seq2seq else transformers.TrainingArguments
    result = kind(model, arguments(folder, **settings), train_dataset=rows(), eval_dataset=rows(), **hooks or {})
    torch.backends.cuda.matmul.allow_tf32 = False  # compiling turns it on, whatever `tf32` says
    return result


def assert_same_training(models, folder, device, tolerance=1e-3, **options):
    """Compares the loss, and the change to the weights."""
    results = []
    for model in models:
        start = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
        loss = trainer(model, folder, device, **options).train().training_loss
        results.append((loss, torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu() - start))
    (wanted_loss, wanted), (loss, found) = results
    assert loss == pytest.approx(wanted_loss, rel=tolerance / 10) and wanted.any()
    assert_near(found.float(), wanted.float(), tolerance)


def summed_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    return F.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


OPTIONS = {
    "label smoothing": {"label_smoothing_factor": 0.1},
    "accumulation": {"gradient_accumulation_steps": 2},
    "checkpointing": {"gradient_checkpointing": True},
    "neftune": {"neftune_noise_alpha": 5.0},
    "weight decay": {"optim": "adamw_torch", "weight_decay": 0.5, "adam_epsilon": 0.01, "learning_rate": 0.1},
    "loss function": {"hooks": {"compute_loss_func": summed_loss}},
    "bf16": {"bf16": True, "tolerance": 0.1},
    "compiled": {**COMPILED, "gradient_accumulation_steps": 2},
    "compiled with smoothing": {**COMPILED, "label_smoothing_factor": 0.1},
    "compiled with checkpointing": {**COMPILED, "gradient_checkpointing": True},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_trains_to_the_same_weights(option, device, tmp_path):
    assert_same_training(pair(num_hidden_layers=1), tmp_path, device, **OPTIONS[option])


@pytest.mark.parametrize("options", [{}, COMPILED], ids=["eager", "compiled"])
def test_mixed_precision_stores_no_logits(options, device, tmp_path):
    models = pair(num_hidden_layers=1)
    assert_same_training(models, tmp_path, device, 0.1, bf16=True, **options)
    again = trainer(tile_ops.accelerate(tiny(num_hidden_layers=1)), tmp_path, device, bf16=True, **options)
    model, inputs = again.accelerator.prepare(again.model).train(), next(iter(again.get_train_dataloader()))
    again.compute_loss(model, inputs).backward()
    with counting_matmuls() as widths:
        loss, output = again.compute_loss(model, inputs, return_outputs=True)
        loss.backward()
    assert WIDTH in widths and VOCABULARY not in widths
    assert isinstance(output.logits, torch.Tensor) and output.logits.dtype == torch.float32


@pytest.mark.parametrize("options", ["label smoothing", "checkpointing"])
@pytest.mark.parametrize("method", ["lora", "prompt"])
def test_peft(method, options, device, tmp_path):
    def adapted(model):
        torch.manual_seed(1)
        if method == "prompt":
            return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))

    options = OPTIONS[options] if method == "lora" else {}
    assert_same_training(map(adapted, pair()), tmp_path, device, **options)


def test_evaluation_with_metrics_and_prediction(device, tmp_path):
    hooks = {"compute_metrics": lambda found: {"top": float(found.predictions.max())}}
    wanted, found = (trainer(model, tmp_path, device, hooks=hooks).predict(rows()) for model in pair())
    assert_near(torch.tensor(found.predictions), torch.tensor(wanted.predictions))
    for name in ("test_loss", "test_top"):
        assert found.metrics[name] == pytest.approx(wanted.metrics[name], rel=1e-5)


def test_a_run_is_saved_resumed_and_opened_without_us(device, tmp_path):
    reference, model = pair()
    fresh, saving = copy.deepcopy(model), {"save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch"}
    saving |= {"adam_epsilon": 0.01, "learning_rate": 0.01}
    trainer(reference, tmp_path / "stock", device, **saving).train()
    trainer(model, tmp_path / "ours", device, **saving).train()
    trainer(fresh, tmp_path / "resumed", device, **saving).train(str(tmp_path / "ours/checkpoint-1"))
    configs = [json.loads((tmp_path / name / "checkpoint-2/config.json").read_text()) for name in ("stock", "resumed")]
    assert configs[0] == configs[1]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "resumed/checkpoint-2")
    for found, wanted in zip(loaded.parameters(), reference.parameters(), strict=True):
        assert_near(found, wanted.cpu())


def test_seq2seq_trains_and_generates(device, tmp_path):
    sizes = {"d_model": WIDTH, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    reference = transformers.T5ForConditionalGeneration(config)
    models, kind = (reference, tile_ops.accelerate(copy.deepcopy(reference))), transformers.Seq2SeqTrainer
    assert_same_training(models, tmp_path, device, kind=kind)
    options = {"kind": kind, "predict_with_generate": True, "generation_max_length": 4}
    wanted, found = (trainer(model, tmp_path, device, **options).predict(rows()) for model in models)
    assert (found.predictions == wanted.predictions).all()


def test_a_quantised_model_trains_only_under_adapters(device, tmp_path):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = tile_ops.accelerate(tiny("llama", device, dtype), quantize="int4", group_size=32)
    with pytest.raises(ValueError, match="purely quantized"):
        trainer(model, tmp_path, device)
    model = peft.prepare_model_for_kbit_training(model)
    assert model.is_gradient_checkpointing and model.dtype == dtype
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    with counting_operators() as counts:
        trainer(model, tmp_path, device, max_steps=1, save_strategy="steps", save_steps=1).train()
    assert counts["tile::dequant_matmul"] > 14 and (tmp_path / "checkpoint-1/adapter_model.safetensors").exists()
    assert all(parameter.any() for name, parameter in model.named_parameters() if "lora_B" in name)
