"""Says what each layer of a model runs now."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from tile_ops.models.accelerating import SKIPPED, check_model
from tile_ops.models.quantizing import quantized_elements
from tile_ops.models.recognition import Place, drop_in_operator, places, recognise
from tile_ops.models.swapping import Status, Swapped, own_class
from tile_ops.models.torch_nn.fusing import Chain, GatedMLP
from tile_ops.nn import QuantLinear, QuantStack

_UNUSED = "no tile operator does the work of its own parameters"


@dataclass(frozen=True)
class Entry:
    """One module. `detail` says what it runs if it was `replaced`, and otherwise why it was left.

    `parameters` counts the elements of its own parameters and quantised weight. A tied one counts where it comes first.
    """

    name: str
    kind: str
    replaced: bool
    detail: str
    parameters: int = 0


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table, in which repeated layers share a line."""

    entries: tuple[Entry, ...]

    @property
    def replaced(self) -> dict[str, str]:
        return {entry.name: entry.detail for entry in self.entries if entry.replaced}

    @property
    def left(self) -> dict[str, str]:
        return {entry.name: entry.detail for entry in self.entries if not entry.replaced}

    def __repr__(self) -> str:
        lines, total = [], sum(entry.parameters for entry in self.entries)
        for title, replaced in (("Replaced", True), ("Left", False)):
            groups: dict[tuple[str, str, str], list[Entry]] = {}
            for entry in self.entries:
                if entry.replaced == replaced:
                    pattern = ".".join("*" if part.isdecimal() else part for part in entry.name.split("."))
                    groups.setdefault((pattern, entry.kind, entry.detail), []).append(entry)
            rows = [_row(*key, group) for key, group in groups.items()]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            held = sum(entry.parameters for group in groups.values() for entry in group)
            share = f"{held:,} of {total:,} parameters ({held / max(total, 1):.0%})"
            lines.append(f"{title}: {sum(map(len, groups.values()))} modules, with {share}")
            lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(lines)


def report(model: nn.Module) -> Report:
    """What was replaced, what was left, and why, as things stand: later hooks and adapters count, as do past calls."""
    check_model(model)
    found = {place.module: place for place in reversed(list(places(model)))}
    fused = {step for module in found if isinstance(module, (Chain, GatedMLP)) for _, step in module._tile_pairs()}
    entries: dict[str, Entry] = {}
    counted: set[int] = set()
    for name, module in model.named_modules():
        own = list(module.parameters(recurse=False))
        if module in found:
            status = _status(found[module], module in fused)
        else:  # its parent reads its parameters, and never calls it
            is_read = (parent := entries.get(name.rpartition(".")[0])) is not None and parent.replaced
            runs = "tile.dequant_experts" if isinstance(module, QuantStack) else "tile.linear"
            status = Status(True, f"{runs}, in its parent") if is_read else None
        if status or own:
            size = sum(each.numel() for each in own if id(each) not in counted and not nn.parameter.is_lazy(each))
            size += quantized_elements(module)
            counted.update(map(id, own))
            replaced, detail = status or (False, SKIPPED if "_tile_skipped" in vars(module) else _UNUSED)
            entries[name] = Entry(name, own_class(module).__name__, replaced, detail, size)
    return Report(tuple(entries.values()))


def _row(pattern: str, kind: str, detail: str, group: list[Entry]) -> tuple[str, ...]:
    return pattern if len(group) > 1 else group[0].name or "(the model)", str(len(group)), kind, detail


def _status(place: Place, is_fused: bool) -> Status | None:
    """None for a container."""
    module = place.module
    if isinstance(module, Swapped):
        if module._tile_is_patched():
            return Status(False, "its class has been given another forward, or a function that it calls was patched")
        return _with_history(module, module._tile_status()) if module._tile_runs else None
    if runs := drop_in_operator(module):
        return _with_history(module, Status(True, runs))
    if is_fused:
        return Status(True, "fused with the projection before it")
    choice = recognise(place)
    if isinstance(choice, type):
        if isinstance(module, QuantLinear):
            return Status(True, f"{choice._tile_runs}, {module.format}")
        choice = "`accelerate` has not been called since it joined the model" if choice._tile_runs else None
    return Status(False, SKIPPED if "_tile_skipped" in vars(module) else choice) if choice else None


def _with_history(module: Any, status: Status) -> Status:
    dense = f"; dense, as {module._tile_dense}" if "_tile_dense" in vars(module) else ""
    reason = module._tile_fallback if isinstance(module, Swapped) else getattr(module, "fallback", None)
    fallback = f"; a call went to torch, as {reason}" if reason else ""
    return Status(status.replaced, status.detail + dense + fallback)
