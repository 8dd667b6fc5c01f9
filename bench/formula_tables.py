"""The formulas of `examples/formulas_with_tables.py`, each with its inputs and its rivals."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from bench.cases import OURS
from bench.formula_cases import Function, Problem, Tensor, Workload, flex_with, normal, torch_rivals
from bench.rivals import example_programs


def table_workloads(tiny: bool = False) -> list[Workload]:
    cases = [
        ("decoding_attention", (32, 32, 8, 4096, 128), (2, 4, 2, 40, 16), _decoding),
        ("decoding_attention", (1, 32, 8, 32768, 128), None, _decoding),
        ("paged_attention", (32, 32, 8, 4096, 128, 16), (2, 4, 2, 48, 16, 16), _paged),
        ("paged_attention", (32, 32, 8, 4096, 128, 256), None, _paged),
        ("block_sparse_attention", (2, 16, 8192, 128, 128), (1, 2, 48, 16, 16), _block_sparse),
        ("document_attention", (2, 16, 8192, 128, 8), (1, 2, 48, 16, 3), _documents),
        ("document_attention", (2, 16, 8192, 128, 1), None, _documents),
        ("block_routed_linear", (16384, 16, 2048, 2048, 128), (64, 2, 16, 32, 16), _block_routed),
    ]
    return [Workload(name, own, build) for name, full, small, build in cases if (own := small if tiny else full)]


def _examples() -> Any:
    return example_programs("tile_dsl", "formulas_with_tables")


def _decode(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    return F.scaled_dot_product_attention(q[:, :, None], k, v, mask, enable_gqa=True)[:, :, 0]


def _decoding(sizes: tuple[int, ...], device: str) -> Problem:
    batch, heads, groups, length, dim = sizes
    inputs = [normal(device, batch, heads, dim), *(normal(device, batch, groups, length, dim) for _ in range(2))]
    candidates: dict[str, Function] = {OURS: _examples().decoding_attention, "torch": _decode}
    return Problem(inputs, _decode, candidates, list(candidates))


def _paged(sizes: tuple[int, ...], device: str) -> Problem:
    """Lengths are spread evenly up to the longest. torch has no pages, so SDPA gets as many keys, all in order."""
    batch, heads, groups, length, dim, page = sizes
    pages = torch.randperm(batch * length // page, device=device).int().view(batch, -1)
    lengths = torch.linspace(0, length, batch + 2, device=device)[1:-1].int()
    seen = (torch.arange(length, device=device) < lengths[:, None])[:, None, None]
    inputs = [normal(device, batch, heads, dim), *(normal(device, pages.numel(), page, groups, dim) for _ in range(2))]
    dense = [normal(device, batch, groups, length // 2, dim) for _ in range(2)]

    def reference(q: Tensor, *caches: Tensor) -> Tensor:
        k, v = (cache[pages].flatten(1, 2).transpose(1, 2) for cache in caches)
        return _decode(q, k, v, seen)

    def unpaged(q: Tensor, *_: Tensor) -> Tensor:
        return _decode(q, dense[0], dense[1])

    formula = _examples().paged_attention
    candidates: dict[str, Function] = {OURS: lambda *x: formula(*x, pages, lengths), "torch/no pages": unpaged}
    return Problem(inputs, reference, candidates, list(candidates), {"torch/no pages": unpaged})


def _masked(ours: Function, visible: Function, sizes: tuple[int, ...], device: str) -> Problem:
    """FlexAttention's block mask is made beforehand, and is not timed."""
    _, heads, length, _ = sizes
    place = torch.arange(length, device=device)

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        masks = (visible(0, h, place[:, None], place) for h in range(heads))
        parts = zip(*(torch.split(x, 1, 1) for x in (q, k, v)), masks, strict=True)
        return torch.cat([F.scaled_dot_product_attention(*each) for each in parts], 1)

    candidates = {OURS: ours, "flex": flex_with(visible, length, device, heads)}
    inputs = [normal(device, *sizes) for _ in range(3)]
    return Problem(inputs, reference, candidates, forward_only=["flex"] if device == "cpu" else [])


def _block_sparse(sizes: tuple[int, ...], device: str) -> Problem:
    """A block of queries sees its own keys, and an eighth of the others."""
    (_, heads, length, _, block), formula = sizes, _examples().block_sparse_attention
    count = length // block
    mask = (torch.rand(heads, count, count, device=device) < 1 / 8) | torch.eye(count, dtype=torch.bool, device=device)
    return _masked(
        lambda *x: formula(*x, mask, block), lambda b, h, i, j: mask[h, i // block, j // block], sizes[:4], device
    )


def _documents(sizes: tuple[int, ...], device: str) -> Problem:
    (_, _, length, _, count), formula = sizes, _examples().document_attention
    document = torch.multinomial(torch.rand(count, device=device), length, replacement=True).sort().values.int()
    return _masked(
        lambda *x: formula(*x, document), lambda b, h, i, j: (i >= j) & (document[i] == document[j]), sizes[:4], device
    )


def _block_routed(sizes: tuple[int, ...], device: str) -> Problem:
    (rows, experts, n, k, block), formula = sizes, _examples().block_routed_linear
    expert = torch.randint(experts, (rows // block,), device=device).sort().values
    ends = (torch.bincount(expert, minlength=experts).cumsum(0) * block).int()
    order = expert.tolist()

    def reference(x: Tensor, w: Tensor) -> Tensor:
        parts, weights = torch.split(x.float(), block), w.float().unbind()
        return torch.cat([F.linear(part, weights[at]) for part, at in zip(parts, order, strict=True)])

    candidates = {
        OURS: lambda x, w: formula(x, w, expert, block),
        **torch_rivals(lambda x, w: torch._grouped_mm(x, w.mT, offs=ends)),
    }
    return Problem([normal(device, rows, k), normal(device, experts, n, k, std=k**-0.5)], reference, candidates)
