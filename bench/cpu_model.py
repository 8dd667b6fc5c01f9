"""A Llama of SmolLM2-135M's sizes, and one layer in each format, on the CPU's threads that torch uses."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from bench import measuring
from bench.cases import OURS, Case, Goal, Row, Section, least_speed

DTYPES = {"fp32": torch.float32}
RIVALS = ("torch",)
LIMIT = 300  # seconds

SIZES = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
PROMPT, STEPS = 256, 8
_GOALS = {"prefill": 0.95, "decode": 1.0, "int4 decode": 1.5}
_FORMATS = ("dense", "int4", "int8", "nf4", "mxfp4", "fp8")
_FEATURES, _LAYERS = 2048, 12  # together more dense weights than a cache holds


def sections(dtypes: Sequence[str]) -> list[Section]:
    def goals(rows: list[Row]) -> list[Goal]:
        return [replace(least_speed([row], "torch", _GOALS[row.case]), description=row.case) for row in rows]

    def cases(names: Iterable[str]) -> list[Case]:
        return [Case(name, lambda _: [], {}) for name in names]

    layers = cases(f"{format} {dtype}" for dtype in ("float32", "bfloat16") for format in _FORMATS)
    return [
        Section("smollm2", cases(_GOALS), _measure, goals, "cpu"),
        Section("one row", layers, _measure_layer, lambda _: [], "cpu"),
    ]


@torch.no_grad()
def _run(model: Any, tokens: torch.Tensor, decodes: bool) -> tuple[float, torch.Tensor]:
    """Milliseconds for the prompt, or for a step after it; and the last logits."""
    import transformers

    cache = transformers.DynamicCache()
    start = time.perf_counter()
    output = model(tokens[:, :PROMPT], None, None, cache, logits_to_keep=1)
    if not decodes:
        return (time.perf_counter() - start) * 1e3, output.logits
    start = time.perf_counter()
    for step in range(STEPS):
        output = model(tokens[:, PROMPT + step, None], None, None, cache)
    return (time.perf_counter() - start) * 1e3 / STEPS, output.logits


def _measure(case: Case, device: str) -> Iterator[Row]:
    import transformers

    import tile_ops

    ours = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SIZES), dtype=torch.float32).eval()
    tile_ops.accelerate(ours, quantize="int4" if "int4" in case.name else None, progress=False)
    plain = copy.deepcopy(ours)
    tile_ops.restore(plain)  # torch, on the rounded weights
    run = partial(_run, tokens=torch.randint(SIZES["vocab_size"], (1, PROMPT + STEPS)), decodes="decode" in case.name)
    row = Row(case.name, "ms")
    with measuring.noting_failure(row, OURS):
        torch.testing.assert_close(run(ours)[1], run(plain)[1], atol=2e-3, rtol=2e-3)
        row.values = measuring.interleave({OURS: lambda: run(ours)[0], "torch": lambda: run(plain)[0]}, rounds=5)
    yield row


@torch.no_grad()
def _microseconds(layers: Sequence[Any], x: torch.Tensor) -> float:
    start = time.perf_counter()
    for layer in layers:
        layer(x)
    return (time.perf_counter() - start) * 1e6 / len(layers)


def _measure_layer(case: Case, device: str) -> Iterator[Row]:
    from tile_ops import nn

    format, name = case.name.split()
    dtype = getattr(torch, name)
    plain = torch.nn.Linear(_FEATURES, _FEATURES, bias=False, dtype=dtype)
    ours: Any
    if format == "dense":
        ours = nn.Linear(_FEATURES, _FEATURES, bias=False, dtype=dtype)
        plain.weight.data = ours.weight.data
    else:
        ours = nn.QuantLinear.from_linear(plain, format)
        plain.weight.data = ours.dequantize()
    x, row = torch.randn(1, _FEATURES, dtype=dtype), Row(case.name, "us")
    with measuring.noting_failure(row, OURS):
        torch.testing.assert_close(ours(x), plain(x), atol=2e-2, rtol=2e-2)
        copies = {who: [copy.deepcopy(one) for _ in range(_LAYERS)] for who, one in ((OURS, ours), ("torch", plain))}
        row.values = measuring.interleave({who: partial(_microseconds, each, x) for who, each in copies.items()}, 15)
    yield row
