"""transformers' Llama with random weights, accelerated and not: training at 1B parameters, and decoding at 8B."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from bench import measuring, model_uses
from bench.cases import OURS, Case, Goal, Row, Section
from bench.model_uses import check, give_sdpa_no_mask
from bench.processes import Child

Tensor = torch.Tensor

DTYPES = {"bf16": torch.bfloat16}
RIVALS = ("torch", "liger")
LIMIT = 300  # seconds: torch.compile starts from empty caches

_BOTH = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
LLAMA_1B = {**_BOTH, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B |= {"tie_word_embeddings": True}
LLAMA_8B = {**_BOTH, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
TRAINING_TOKENS = 4, 2048
BATCHES, CONTEXT, CAPACITY = (1, 16), 512, 1024

_ROUNDS, _TRAINING_STEPS, _DECODING_STEPS = 3, 2, 8
_MIXED = "as named"


def sections(dtypes: Sequence[str]) -> list[Section]:
    cases = [Case(name, lambda _: [], {}) for name in ("training", "decoding")]
    return [
        Section("llama", cases, _measure, lambda rows: _training_goals(rows) + _decoding_goals(rows)),
        Section("uses", [Case(name, lambda _: [], {}) for name in model_uses.USES], _measure, model_uses.goals),
    ]


def _measure(case: Case, device: str) -> Iterator[Row]:
    """The imports can take longer than a measurement, so they are made once, here, without starting CUDA."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for name in ("tile_ops", "transformers.models.llama.modeling_llama", "transformers.models.auto.modeling_auto"):
        importlib.import_module(name)
    if use := model_uses.USES.get(case.name):
        yield from Child(lambda: use(llama(LLAMA_1B, device), device), LIMIT)
        return
    yield from measure_training(device) if case.name == "training" else Child(partial(measure_decoding, device), LIMIT)


def llama(sizes: dict[str, int], device: str) -> Any:
    """The same weights in every process."""
    import transformers

    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**sizes), dtype=torch.bfloat16)


class Training:
    """A step is forward, backward and fused AdamW. A compiled model must be one graph."""

    def __init__(self, sizes: dict[str, int], name: str, compiles: bool, device: str) -> None:
        self.model = llama(sizes, device).train()
        self.tokens = torch.randint(sizes["vocab_size"], TRAINING_TOKENS, device=device)
        self.optimiser = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        if name == OURS:
            import tile_ops

            tile_ops.accelerate(self.model, progress=False)
        else:
            give_sdpa_no_mask(self.model)
        self.forward = torch.compile(self.model, fullgraph=True) if compiles else self.model

    def step(self) -> list[Tensor]:
        """Gives the loss, and a part of two gradients that have passed through every layer."""
        loss = self.forward(self.tokens, labels=self.tokens).loss
        loss.backward()
        first = self.model.model.layers[0]
        parts = [layer.weight.grad[:16].float() for layer in (first.self_attn.k_proj, first.mlp.gate_proj)]
        self.optimiser.step()
        self.optimiser.zero_grad()
        return [loss.detach(), *parts]

    def sample(self) -> tuple[float, float]:
        """Milliseconds for a step, and peak GiB. It leaves the memory to the other processes."""
        self.step()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        for _ in range(_TRAINING_STEPS):
            self.step()
        torch.cuda.synchronize()
        elapsed = time.perf_counter() - start
        torch.cuda.empty_cache()
        return elapsed * 1e3 / _TRAINING_STEPS, torch.cuda.max_memory_allocated() / 2**30


def measure_training(device: str) -> Iterator[Row]:
    """Four processes take their first steps at once, with empty caches. Then they alternate on the GPU."""
    context = multiprocessing.get_context("fork")
    all_ready, gpu = context.Event(), context.Lock()

    def run(name: str, compiles: bool, folder: str) -> Iterator[Any]:
        os.environ.update(dict.fromkeys(("TILE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), folder))
        os.environ["CUDA_CACHE_DISABLE"] = "1"
        training = Training(LLAMA_1B, name, compiles, device)
        with ExitStack() as stack:
            if not compiles:  # the two would finish together, and not fit
                stack.enter_context(gpu)
            torch.cuda.synchronize()
            start = time.perf_counter()
            results = [result.tolist() for result in training.step()]
            seconds = time.perf_counter() - start
            torch.cuda.empty_cache()
        yield seconds, results
        all_ready.wait()
        samples = []
        for _ in range(_ROUNDS):
            with gpu:
                samples.append(training.sample())
            time.sleep(0.05)  # lets another have the lock
        yield [statistics.median(column) for column in zip(*samples, strict=True)]

    modes, measures = {"eager": False, "compiled": True}, ("step, ms", "peak, GiB", "first step, s")
    rows = {mode: [Row(f"{mode} {measure}", _MIXED) for measure in measures] for mode in modes}
    with ExitStack() as stack:
        children = {}
        for mode, name in ((mode, name) for mode in modes for name in ("torch", OURS)):
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            child = Child(partial(run, name, modes[mode], folder), LIMIT)
            stack.callback(child.stop)
            children[mode, name] = iter(child)
        results = {}
        for (mode, name), messages in children.items():
            with measuring.noting_failure(rows[mode][0], name):
                seconds, results[mode, name] = next(messages)
                for found, wanted in zip(results[mode, name], results["eager", "torch"], strict=True):
                    check(found, wanted)
                rows[mode][2].values[name] = seconds
        all_ready.set()
        for (mode, name), messages in children.items():
            with measuring.noting_failure(rows[mode][0], name):
                medians = next(messages, None)
                if medians and name not in rows[mode][0].failures:
                    rows[mode][0].values[name], rows[mode][1].values[name] = medians
    yield from (row for mode in modes for row in rows[mode])


class Decoding:
    """Greedy steps from a static cache that holds `CONTEXT` random keys and values."""

    def __init__(self, model: Any, batch: int) -> None:
        import transformers

        config, device = model.config, model.device
        self.model, self.cache = model, transformers.StaticCache(config, CAPACITY)
        self.first_token = torch.randint(config.vocab_size, (batch, 1), device=device)
        self.token = self.first_token.clone()
        shape = 2, batch, config.num_key_value_heads, CONTEXT, config.head_dim
        for index in range(config.num_hidden_layers):
            self.cache.update(*torch.randn(shape, dtype=model.dtype, device=device), index)

    def rewind(self) -> None:
        self.token.copy_(self.first_token)
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(CONTEXT)

    @torch.no_grad()
    def step(self) -> Tensor:
        logits: Tensor = self.model(self.token, None, None, self.cache).logits
        self.token.copy_(logits.argmax(-1))
        return logits

    def first_logits(self) -> Tensor:
        self.rewind()
        return self.step()

    def capture(self) -> tuple[Callable[[], float], Tensor]:
        """What times a step in milliseconds, and the logits of a replayed first step."""
        self.first_logits()
        replay = measuring.Replay(self.step, 1)

        def sample() -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
            self.rewind()
            replay.graph.replay()
            start.record()
            for _ in range(_DECODING_STEPS):
                replay.graph.replay()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / _DECODING_STEPS

        self.rewind()
        replay.graph.replay()
        return sample, replay.result.clone()


def measure_decoding(device: str) -> Iterator[Row]:
    """One model is captured as it comes ("torch"), accelerated ("bf16"), and then with int4 weights (ours)."""
    import tile_dsl
    import tile_ops

    measuring.use_side_stream()
    model = llama(LLAMA_8B, device).eval()
    dense = list(model.parameters())  # the first two graphs go on reading them
    runs = [(Decoding(model, batch), Row(_decoding_name(batch), _MIXED)) for batch in BATCHES]
    captured: dict[str, list[tuple[Callable[[], float], Tensor]]] = {}
    for name, format in (("torch", None), ("bf16", None), (OURS, "int4")):
        if name != "torch":
            tile_ops.accelerate(model, quantize=format, progress=False)
            with tile_dsl.compile_ahead():
                for decoding, _ in runs:
                    decoding.first_logits()
        captured[name] = [decoding.capture() for decoding, _ in runs]
    times = [
        measuring.interleave({name: graphs[index][0] for name, graphs in captured.items()}, 2 * _ROUNDS - 1)
        for index in range(len(runs))
    ]
    del dense
    tile_ops.restore(model)  # torch, on the rounded weights
    for index, (decoding, row) in enumerate(runs):
        plain = captured["torch"][index][1]
        for name, wanted in {OURS: decoding.first_logits(), "bf16": plain, "torch": plain}.items():
            with measuring.noting_failure(row, name):
                check(captured[name][index][1], wanted)
                row.values[name] = times[index][name]
        yield row


def _training_goals(rows: list[Row]) -> list[Goal]:
    values = {(row.case, name): value for row in rows for name, value in row.values.items()}

    def ratio(above: tuple[str, str], below: tuple[str, str]) -> float | None:
        return values[above] / values[below] if above in values and below in values else None

    speeds = [ratio((f"{mode} step, ms", "torch"), (f"{mode} step, ms", OURS)) for mode in ("eager", "compiled")]
    memory = ratio(("eager peak, GiB", OURS), ("eager peak, GiB", "torch"))
    first = ratio(("eager first step, s", OURS), ("compiled first step, s", "torch"))
    return [
        Goal("eager speed over torch", speeds[0], ">=", 1.15),
        Goal("eager peak memory over torch", memory, "<=", 0.8),
        Goal("compiled speed over torch, as one graph", speeds[1], ">=", 1.1),
        Goal("first step's time over torch.compile's", first, "<=", 1.0),
    ]


def _decoding_name(batch: int) -> str:
    return f"decoding step, batch {batch}, ms"


def _decoding_goals(rows: list[Row]) -> list[Goal]:
    found = {row.case: row for row in rows}
    goals = []
    for name, title in (("torch", "transformers' bf16"), ("bf16", "accelerated bf16")):
        for batch in BATCHES:
            row = found.get(_decoding_name(batch))
            goals.append(
                Goal(f"batch {batch}: int4 speed over {title}", row.ratio(name, OURS) if row else None, ">=", 1.8)
            )
    times = found[name].values if (name := _decoding_name(1)) in found else {}
    limits = ("bf16", "bf16", 5.8), ("int4", OURS, 2.3)
    return goals + [Goal(f"batch 1: {title} on an H100, ms", times.get(key), "<=", most) for title, key, most in limits]
