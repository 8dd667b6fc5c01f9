"""Passes lists of tensors to one launch, as tables of their addresses and sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from tile_dsl.compat.dispatcher import increment_versions
from tile_dsl.ir.errors import Location, TileError
from tile_dsl.library.schema import tensors_in
from tile_dsl.targets.selection import Target, device_type, requested_target

_VECTOR_BYTES = 16  # a kernel may read a tensor of several axes in such pieces


class ListSpec(NamedTuple):
    """A T.TensorList parameter. `like` is the position of the one whose shapes it must have."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...] | None
    like: int | None
    is_written: bool
    location: Location | None


def run_with_tables(
    run: Callable[[Sequence[Any]], list[torch.Tensor]], specs: Mapping[int, ListSpec], arguments: Sequence[Any]
) -> list[torch.Tensor]:
    """`run` takes a table in the place of each list, and after all arguments the lists' numbers of elements."""
    listed = [tensor for position in specs for tensor in arguments[position]]
    devices = [tensor.device for tensor in listed or tensors_in(arguments)]
    device = devices[0] if devices else torch.device(device_type(requested_target(None) or Target("cpu")))
    rows: list[int] = []
    totals, dense = [], {}
    for position, spec in specs.items():
        _check(spec, specs, arguments, position, device)
        dense[position] = [_dense(tensor, spec) for tensor in arguments[position]]
        sizes = [tensor.numel() for tensor in dense[position]]
        *starts, total = itertools.accumulate(sizes, initial=0)
        rows += itertools.chain(*zip([tensor.data_ptr() for tensor in dense[position]], sizes, starts, strict=True))
        totals.append(total)
    _check_apart(specs, arguments)
    # From pinned memory the copy does not wait for the GPU, and a CUDA graph can capture it.
    table = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    parts = (
        table.to(device, non_blocking=True).view(-1, 3).split_with_sizes([len(tensors) for tensors in dense.values()])
    )
    tables = dict(zip(specs, parts, strict=True))
    outputs = run([*(tables.get(position, value) for position, value in enumerate(arguments)), *totals])
    for position, spec in specs.items():
        if spec.is_written:
            for tensor, used in zip(arguments[position], dense[position], strict=True):
                if used is not tensor:
                    tensor.detach().copy_(used)
            increment_versions(arguments[position])
    return outputs


def _dense(tensor: torch.Tensor, spec: ListSpec) -> torch.Tensor:
    is_aligned = spec.shape is None or tensor.data_ptr() % _VECTOR_BYTES == 0
    if is_aligned and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _check(
    spec: ListSpec, specs: Mapping[int, ListSpec], arguments: Sequence[Any], position: int, device: torch.device
) -> None:
    """The kernel checks no address, so nothing else stands between a wrong argument and stray memory."""
    tensors, name = arguments[position], spec.name
    others, other = (tensors, name) if spec.like is None else (arguments[spec.like], specs[spec.like].name)
    if len(tensors) != len(others):
        message = f"`{name}` has {len(tensors)} tensors, but `{other}` has {len(others)}."
        raise TileError(message, spec.location, f"Pass one for each tensor of `{other}`.")
    for at, (tensor, model) in enumerate(zip(tensors, others, strict=True)):
        shape = model.shape if spec.shape is None else spec.shape
        if tensor.dtype != spec.dtype:
            problem, remedy = (
                f"is {tensor.dtype}, not {spec.dtype}",
                "Group the tensors by dtype, with a call for each.",
            )
        elif tensor.device != device:
            problem, remedy = (
                f"is on {tensor.device}, not {device}",
                "Group the tensors by device, with a call for each.",
            )
        elif tensor.layout != torch.strided:
            problem, remedy = f"has layout {tensor.layout}", "Pass `.to_dense()` of it."
        elif tensor.shape != shape:
            problem, remedy = f"has shape {tuple(tensor.shape)}, not {tuple(shape)}", "Check the order of the tensors."
        elif spec.is_written and not tensor.is_contiguous() and 0 in tensor.stride():
            problem, remedy = "is written, but its elements share memory", "Pass a `.clone()` of it."
        else:
            continue
        raise TileError(f"`{name}[{at}]` {problem}.", spec.location, remedy)


def _check_apart(specs: Mapping[int, ListSpec], arguments: Sequence[Any]) -> None:
    """Blocks run in any order, so a written tensor must not meet another. Tied weights are the usual case."""
    spans = sorted(
        (tensor.data_ptr(), _extent(tensor), position, at)
        for position in specs
        for at, tensor in enumerate(arguments[position])
        if tensor.numel()
    )
    for number, (start, size, position, at) in enumerate(spans):
        for later in range(number + 1, len(spans)):
            other_start, other_size, other, index = spans[later]
            if other_start >= start + size:
                break
            if not (specs[position].is_written or specs[other].is_written):
                continue
            pair = arguments[position][at], arguments[other][index]
            offset, layouts = other_start - start, ((item.shape, item.stride(), item.itemsize) for item in pair)
            if all(item.is_contiguous() for item in pair) or _meet(offset, max(size, offset + other_size), *layouts):
                names = f"`{specs[position].name}[{at}]` and `{specs[other].name}[{index}]`"
                raise TileError(
                    f"{names} share memory, and one is written.", specs[other].location, "Pass each tensor once."
                )


def _extent(tensor: torch.Tensor) -> int:
    """In bytes, from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (
        1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    ) * tensor.itemsize


@lru_cache(maxsize=1024)
def _meet(offset: int, extent: int, *layouts: tuple[Sequence[int], Sequence[int], int]) -> bool:
    """Whether two views share a byte, the second starting `offset` bytes on. Those that interleave do not."""
    marks = torch.zeros(extent, dtype=torch.bool, device="cpu")
    first, second = (
        marks.as_strided((*shape, width), (*(step * width for step in strides), 1), start)
        for (shape, strides, width), start in zip(layouts, (0, offset), strict=True)
    )
    first.fill_(True)
    return bool(second.any())
