"""Other uses of the Llama with 1B parameters: against Liger's kernels, under LoRA, and in plain `generate`."""

from __future__ import annotations

import copy
import importlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from bench import measuring
from bench.cases import OURS, Goal, Row

Tensor = torch.Tensor
Step = Callable[[], Tensor]

TOKENS, PROMPT, NEW_TOKENS = (4, 2048), 128, 64
_ROUNDS = 5
_TOLERANCE = 0.1  # of a result's norm, after rounding to bfloat16 in every layer


def check(found: Any, wanted: Any) -> None:
    found, wanted = torch.as_tensor(found).float(), torch.as_tensor(wanted).float()
    error = ((found - wanted).norm() / wanted.norm()).item()
    if not error <= _TOLERANCE:
        raise AssertionError(f"wrong result: off by {error:.3g} of its norm")


def give_sdpa_no_mask(model: Any) -> None:
    """Under torch.compile some versions of transformers materialise the causal mask, which halves SDPA's speed."""
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    AttentionInterface.register("unmasked", sdpa_attention_forward)
    model.set_attn_implementation("unmasked")


def _accelerated(model: Any, format: str | None = None) -> Any:
    import tile_ops

    return tile_ops.accelerate(copy.deepcopy(model), quantize=format, progress=False)


def _race(name: str, makers: dict[str, Callable[[], tuple[Step, Tensor | None]]], device: str) -> Row:
    """A maker gives a step, and what it must return: with None, what the first one does."""
    row, first = Row(name, "ms"), None
    samplers: dict[str, Callable[[], float]] = {}

    def sample(step: Step) -> float:
        measuring.synchronize(device)
        start = time.perf_counter()
        step()
        measuring.synchronize(device)
        return (time.perf_counter() - start) * 1e3

    for rival, make in makers.items():
        with measuring.noting_failure(row, rival):
            step, wanted = make()
            found = step()
            first = found if first is None else first
            check(found, first if wanted is None else wanted)
            samplers[rival] = partial(sample, step)
    row.values = measuring.interleave(samplers, _ROUNDS)
    return row


def _passes(model: Any, tokens: Tensor, compiles: bool = False, steps: bool = False) -> tuple[Step, None]:
    """Forward and backward, and perhaps AdamW. It gives a gradient that has passed through every layer."""
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    watched = next(weight for name, weight in model.named_parameters() if weight.requires_grad and "k_proj" in name)
    forward = torch.compile(model) if compiles else model
    optimiser = torch.optim.AdamW(trained, 1e-5, fused=True)

    def step() -> Tensor:
        forward(input_ids=tokens, labels=tokens).loss.backward()
        gradient: Tensor = watched.grad[:16].clone()
        if steps:
            optimiser.step()
        optimiser.zero_grad()
        return gradient

    return step, None


def against_liger(model: Any, device: str) -> Iterator[Row]:
    tokens, ours = torch.randint(model.config.vocab_size, TOKENS, device=device), _accelerated(model)
    # Liger patches transformers' own functions, which an accelerated model would then call: each has its turn.
    row = _race("forward and backward", {OURS: partial(_passes, ours, tokens)}, device)
    wanted = _passes(ours, tokens)[0]()

    def with_liger() -> tuple[Step, Tensor]:
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model)
        return _passes(model, tokens)[0], wanted

    theirs = _race(row.case, {"liger": with_liger}, device)
    yield Row(row.case, row.unit, values=row.values | theirs.values, failures=row.failures | theirs.failures)


def under_lora(model: Any, device: str) -> Iterator[Row]:
    """Rank 16 on every projection. Both factors start random, so that both get gradients."""
    peft = importlib.import_module("peft")
    tokens = torch.randint(model.config.vocab_size, TOKENS, device=device)
    theirs = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    ours = _accelerated(theirs)
    give_sdpa_no_mask(model)
    makers = {name: partial(_passes, each, tokens, True, True) for name, each in (("torch", theirs), (OURS, ours))}
    yield _race("compiled step with LoRA", dict(makers), device)


def generating(model: Any, device: str) -> Iterator[Row]:
    """What is checked is the logits of the first new token: after that, rounding may choose other tokens."""
    import tile_ops

    prompt = torch.randint(model.eval().config.vocab_size, (1, PROMPT), device=device)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}

    def generate(each: Any, count: int = NEW_TOKENS) -> Any:
        return each.generate(prompt, min_new_tokens=count, max_new_tokens=count, **options).logits[0]

    def quantised() -> tuple[Step, Tensor]:
        ours = _accelerated(model, "int4")
        return partial(generate, ours), generate(tile_ops.restore(copy.deepcopy(ours)), 1)

    dense = {
        "torch": lambda: (partial(generate, model), None),
        OURS: lambda: (partial(generate, _accelerated(model)), None),
    }
    yield _race(f"generate {NEW_TOKENS} tokens", {**dense, f"{OURS} int4": quantised}, device)


def goals(rows: list[Row]) -> list[Goal]:
    def ratio(start: str, above: str, below: str = OURS) -> float | None:
        return next((row.ratio(above, below) for row in rows if row.case.startswith(start)), None)

    return [
        Goal("forward and backward: speed over Liger", ratio("forward", "liger"), ">=", 1.18),
        Goal("LoRA: speed over torch.compile", ratio("compiled step with", "torch"), ">=", 1.1),
        Goal("generate: speed over torch", ratio("generate", "torch"), ">=", 1.8),
        Goal("generate in int4: speed over torch", ratio("generate", "torch", f"{OURS} int4"), ">=", 1.8),
    ]


USES = {"liger": against_liger, "lora": under_lora, "generate": generating}
