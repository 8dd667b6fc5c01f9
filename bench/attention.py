"""Attention against SDPA's cuDNN and FlashAttention-2 back ends, FlexAttention and TileLang, with the goal for each."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench import measuring
from bench.cases import OURS, Candidate, Case, Goal, Row, Section, label, least_speed, mean_speed, over, random_inputs
from bench.rivals import example_programs

Tensor = torch.Tensor
Functions = dict[str, Callable[..., Any]]
Shape = tuple[int, int, int, int]

DTYPES = {"fp16": torch.float16}
RIVALS = ("cudnn", "flash2", "triton", "tilelang", "copy")

_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash2": SDPBackend.FLASH_ATTENTION}
_BACKWARD_OVER_FORWARD = 2.5
_CAP, _WINDOW = 30.0, 1024
_QUERY_HEADS, _KEY_HEADS, _DECODE_DIM = 32, 8, 128
_LARGE_CACHE_BYTES = 256 * 2**20
_MEMORY_LENGTHS = (4096, 65536)


def sections(dtypes: Sequence[str] = ()) -> list[Section]:
    def cases(make: Callable[[Shape, bool], Case], *lengths: int) -> list[Case]:
        shapes = [(4, heads, length, dim) for length in lengths for heads, dim in ((48, 64), (16, 128))]
        return [make(shape, causal) for shape in shapes for causal in (False, True)]

    variants = [
        make((4, heads, 4096, dim)) for make in (capped_case, alibi_case) for heads, dim in ((48, 64), (16, 128))
    ]
    decodes = [(batch, keys) for batch in (1, 8, 64) for keys in (8192, 32768)]
    large = {_decode_label(*sizes) for sizes in decodes if _cache_bytes(*sizes) >= _LARGE_CACHE_BYTES}
    timed = measuring.device_time
    return [
        Section("forward", cases(forward_case, 4096, 1024, 16384), timed, _forward_goals),
        Section("plain", cases(plain_case, 4096), timed, lambda rows: [mean_speed(rows, "tilelang", 1.12)]),
        Section("variants", variants, timed, lambda rows: [least_speed(rows, "tilelang", 1.0)]),
        Section("backward", cases(backward_case, 4096), timed, _backward_goals),
        Section("decode", [decode_case(*sizes) for sizes in decodes], timed, partial(_decode_goals, large)),
        Section("memory", [memory_case(length) for length in _MEMORY_LENGTHS], measuring.peak_memory, _memory_goals),
    ]


def _random(shape: Shape, count: int, trained: int = 0) -> Callable[[str], list[Tensor]]:
    return random_inputs(torch.float16, *[shape] * count, trained=trained)


def _label(shape: Shape, causal: bool) -> str:
    return label(shape, "causal" if causal else "full")


def _flops(shape: Shape, causal: bool) -> float:
    batch, heads, length, dim = shape
    return 4 * batch * heads * length * length * dim / (2 if causal else 1)


def _once(function: Callable[..., Any]) -> Callable[..., Any]:
    """All candidates of a case have the same inputs, so one slow reference serves them."""
    results: list[Any] = []

    def remembered(*inputs: Tensor) -> Any:
        if not results:
            results.append(function(*inputs))
        return results[0]

    return remembered


def _ours(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    return importlib.import_module("tile_ops").scaled_dot_product_attention(q, k, v, **options)


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, **options)


@cache
def _compiled_flex(length: int, is_causal: bool, device: torch.device) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    importlib.import_module("torch._dynamo").config.recompile_limit = 64
    importlib.import_module("torch._inductor.config").compile_threads = 1  # type: ignore[attr-defined]
    # A donated buffer would not let a backward pass run twice.
    importlib.import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, device) if is_causal else None
    return partial(torch.compile(flex_attention, dynamic=False), block_mask=mask)


def _flex(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Any:
    return _compiled_flex(q.shape[2], is_causal, q.device)(q, k, v)


def _attentions(causal: bool) -> Functions:
    functions: Functions = {name: partial(_sdpa, backend) for name, backend in _BACKENDS.items()}
    functions = {OURS: _ours, **functions, "triton": _flex}
    return {name: partial(function, is_causal=causal) for name, function in functions.items()}


def _candidates(functions: Functions, reference: Callable[..., Any]) -> dict[str, Candidate]:
    reference = _once(reference)
    return {name: Candidate(f, reference, compiles=name not in _BACKENDS) for name, f in functions.items()}


def forward_case(shape: Shape, causal: bool) -> Case:
    candidates = _candidates(_attentions(causal), partial(F.scaled_dot_product_attention, is_causal=causal))
    return Case(_label(shape, causal), _random(shape, 3), candidates, _flops(shape, causal))


def _on_both_compilers(example: str, kernel: str, *constants: Any) -> Functions:
    @cache
    def compiled(compiler: str) -> Any:
        return getattr(example_programs(compiler, example), kernel)(*constants)

    return {
        OURS: lambda *inputs: compiled("tile_dsl")(*inputs),
        "tilelang": lambda *inputs: compiled("tilelang")(*inputs),
    }


def plain_case(shape: Shape, causal: bool) -> Case:
    """`plain_attention` as it is written, with its default tile."""
    functions = _on_both_compilers("attention", "plain_attention", *shape, causal)
    candidates = _candidates(functions, partial(F.scaled_dot_product_attention, is_causal=causal))
    return Case(_label(shape, causal), _random(shape, 3), candidates, _flops(shape, causal))


def _variant_reference(*inputs: Tensor, **options: Any) -> Any:
    return example_programs("tile_dsl", "attention_variants").reference(*inputs, **options)


def capped_case(shape: Shape) -> Case:
    functions = _on_both_compilers("attention_variants", "capped_window_attention", *shape, _CAP, _WINDOW)
    candidates = _candidates(functions, partial(_variant_reference, cap=_CAP, window=_WINDOW))
    seen = sum(min(row, _WINDOW) + 1 for row in range(shape[2])) / shape[2] ** 2
    return Case(f"{_label(shape, True)}, cap and window", _random(shape, 3), candidates, _flops(shape, False) * seen)


def alibi_case(shape: Shape) -> Case:
    functions = _on_both_compilers("attention_variants", "alibi_attention", *shape)
    candidates = _candidates(functions, partial(_variant_reference, alibi=True))
    return Case(f"{_label(shape, True)}, ALiBi", _random(shape, 3), candidates, _flops(shape, True))


def gradients(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The last input is the result's gradient. The forward pass runs in the first call alone, which is never timed."""
    forward = _once(forward)
    return lambda *inputs: torch.autograd.grad(forward(*inputs[:-1]), inputs[:-1], inputs[-1], retain_graph=True)


def backward_case(shape: Shape, causal: bool) -> Case:
    functions = {name: gradients(function) for name, function in _attentions(causal).items()}
    candidates = _candidates(functions, gradients(partial(F.scaled_dot_product_attention, is_causal=causal)))
    flops = _flops(shape, causal) * _BACKWARD_OVER_FORWARD
    return Case(_label(shape, causal), _random(shape, 4, trained=3), candidates, flops)


def _decode_label(batch: int, keys: int) -> str:
    return f"batch {batch}, {keys} keys"


def _cache_bytes(batch: int, keys: int) -> int:
    return 2 * batch * _KEY_HEADS * keys * _DECODE_DIM * torch.float16.itemsize


def decode_case(batch: int, keys: int) -> Case:
    """The copy reads the keys and writes as many, so it moves as many bytes as the cache holds."""

    def inputs(device: str) -> list[Tensor]:
        query = _random((batch, _QUERY_HEADS, 1, _DECODE_DIM), 1)(device)
        caches = _random((batch, _KEY_HEADS, keys, _DECODE_DIM), 2)(device)
        return [*query, *caches, torch.full((batch,), keys, dtype=torch.int32, device=device)]

    def ours(*tensors: Tensor) -> Any:
        attend = importlib.import_module("tile_ops").flash_attn_with_kvcache
        return attend(*(tensor.transpose(1, 2) for tensor in tensors[:3]), cache_seqlens=tensors[3]).transpose(1, 2)

    def theirs(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> Tensor:
        return _sdpa(backend, q, k, v, enable_gqa=True)

    def reference(q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> Any:
        logits = q.view(batch, _KEY_HEADS, -1, _DECODE_DIM) @ k.mT * _DECODE_DIM**-0.5
        return (logits.softmax(-1) @ v).view(q.shape)

    functions: Functions = {OURS: ours, **{name: partial(theirs, backend) for name, backend in _BACKENDS.items()}}
    copy = Candidate(lambda q, k, *_: k.clone(), lambda q, k, *_: k)
    return Case(_decode_label(batch, keys), inputs, {**_candidates(functions, reference), "copy": copy})


def memory_case(length: int) -> Case:
    """A forward and a backward pass."""

    def step(attention: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, gradient: Tensor) -> Tensor:
        return torch.autograd.grad(attention(q, k, v), (q, k, v), gradient)[0]

    shape = (1, 2, length, 128)
    functions: Functions = {
        name: partial(step, function) for name, function in _attentions(True).items() if name != "triton"
    }
    candidates = _candidates(functions, partial(step, partial(F.scaled_dot_product_attention, is_causal=True)))
    return Case(_label(shape, True), _random(shape, 4, trained=3), candidates)


def _forward_goals(rows: list[Row]) -> list[Goal]:
    return [mean_speed(rows, "cudnn", 1.0), least_speed(rows, "cudnn", 0.92)]


def _backward_goals(rows: list[Row]) -> list[Goal]:
    return [mean_speed(rows, "cudnn", 0.9), least_speed(rows, "flash2", 1.4)]


def _decode_goals(large: set[str], rows: list[Row]) -> list[Goal]:
    bandwidth = over([row for row in rows if row.case in large], min, "copy", OURS)
    speeds = [least_speed(rows, rival, 1.0) for rival in _BACKENDS]
    return [*speeds, Goal("least share of a copy's bandwidth, from 256 MiB on", bandwidth, ">=", 0.8)]


def _memory_goals(rows: list[Row]) -> list[Goal]:
    shares = [share for row in rows if (share := row.ratio(OURS, "output")) is not None]
    growth = shares[-1] / shares[0] if len(shares) == len(_MEMORY_LENGTHS) else None
    return [Goal("memory per token, long over short", growth, "<=", 1.05)]
