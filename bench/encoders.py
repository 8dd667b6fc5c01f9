"""BERT-base, ViT-base and GPT-2 with random weights, accelerated and not, by wall time in eager mode."""

from __future__ import annotations

import copy
import importlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from bench import measuring
from bench.cases import OURS, Case, Goal, Row, Section, least_speed

Tensor = torch.Tensor

DTYPES = {"bf16": torch.bfloat16, "tf32": torch.float32, "fp32": torch.float32}
RIVALS = ("torch",)
LIMIT = 300

# The class, its configuration, and the shape of a batch.
MODELS: dict[str, tuple[str, str, tuple[int, ...]]] = {
    "BERT": ("BertForMaskedLM", "BertConfig", (32, 512)),
    "ViT": ("ViTForImageClassification", "ViTConfig", (64, 3, 224, 224)),
    "GPT-2": ("GPT2LMHeadModel", "GPT2Config", (4, 1024)),
}
_TOLERANCE = 0.05  # of the largest value, after rounding in every layer


def sections(dtypes: Sequence[str]) -> list[Section]:
    cases = [model_case(name, dtype) for name in MODELS for dtype in dtypes]
    if cases:  # once, and not in each process
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        transformers = importlib.import_module("transformers")
        for kind, *_ in MODELS.values():
            getattr(transformers, kind)
        importlib.import_module("tile_ops")
    return [Section("models", cases, _measure, _goals, prepare=_prepare)]


class Run:
    """A model and a batch. Training is a forward and a backward pass, with the model's own dropout."""

    def __init__(self, model: Any, batch: Tensor, labels: Tensor, precision: str) -> None:
        self.model, self.batch, self.labels, self.precision = model, batch, labels, precision

    def train(self) -> Tensor:
        torch.set_float32_matmul_precision(self.precision)
        self.model.zero_grad()
        loss: Tensor = self.model(self.batch, labels=self.labels).loss
        loss.backward()  # type: ignore[no-untyped-call]
        return loss.detach()

    @torch.no_grad()
    def infer(self) -> Tensor:
        torch.set_float32_matmul_precision(self.precision)
        logits: Tensor = self.model(self.batch).logits
        return logits[:1].float()

    def first_results(self) -> list[Tensor]:
        """Of both modes, and a gradient that has passed through every layer. Dropout is left out of that."""
        self.model.train()
        self.train()
        self.model.eval()
        loss = self.train()
        first = next(weight for weight in self.model.parameters() if weight.dim() > 1)
        return [loss.float(), first.grad.float(), self.infer()]


def model_case(name: str, dtype: str, **sizes: int) -> Case:
    def runs(device: str) -> Any:
        import transformers

        import tile_ops

        kind, configuration, shape = MODELS[name]
        with torch.device(device):
            model = getattr(transformers, kind)(getattr(transformers, configuration)(**sizes)).to(DTYPES[dtype])
            is_text = len(shape) == 2
            batch = torch.randint(model.config.vocab_size, shape) if is_text else torch.randn(shape, dtype=model.dtype)
            labels = batch if is_text else torch.randint(2, shape[:1])
        models = {"torch": model, OURS: tile_ops.accelerate(copy.deepcopy(model), progress=False)}
        return [
            {name: Run(each, batch, labels, "high" if dtype == "tf32" else "highest") for name, each in models.items()}
        ]

    return Case(f"{name} {dtype}", runs, {})


def _prepare(case: Case, device: str) -> None:
    """One layer needs the same kernels as twelve, and leaves memory for the other processes."""
    name, dtype = case.name.split()
    runs: Any = model_case(name, dtype, num_hidden_layers=1).inputs(device)[0]
    for rival in list(runs):
        runs.pop(rival).first_results()
        torch.cuda.empty_cache()


def _measure(case: Case, device: str) -> Iterator[Row]:
    runs: Any = case.inputs(device)[0]

    def sample(step: Callable[[], Any]) -> float:
        """The first step gets the queue of launches going."""
        step()
        measuring.synchronize(device)
        start = time.perf_counter()
        step()
        measuring.synchronize(device)
        return (time.perf_counter() - start) * 1e3

    for found, wanted in zip(runs[OURS].first_results(), runs["torch"].first_results(), strict=True):
        if not (error := ((found - wanted).abs().max() / wanted.abs().max()).item()) <= _TOLERANCE:
            yield Row(case.name, "ms", failures={OURS: f"wrong result: off by {error:.3g} of the largest value"})
            return
    for mode, step in (("training", Run.train), ("inference", Run.infer)):
        for run in runs.values():
            run.model.train(mode == "training")
        samplers: dict[str, Callable[[], float]] = {
            name: partial(sample, partial(step, run)) for name, run in runs.items()
        }
        yield Row(f"{case.name} {mode}", "ms", values=measuring.interleave(samplers, rounds=3))


def _goals(rows: list[Row]) -> list[Goal]:
    halves = [row for row in rows if "bf16" in row.case]
    return [least_speed(halves, "torch", 1.15), least_speed([row for row in rows if row not in halves], "torch", 1.0)]
