"""Says what each layer of a model runs now."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from tile_ops.models.accelerating import SKIPPED, check_model
from tile_ops.models.fusing import Chain, GatedMLP
from tile_ops.models.recognition import Place, drop_in_summary, places, recognise
from tile_ops.models.swapping import Swapped, own_class
from tile_ops.nn import QuantLinear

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
                    groups.setdefault(_line_of(entry), []).append(entry)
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
    absorbed = {child for module in found for child in _absorbed(module)}
    entries: dict[str, Entry] = {}
    counted: set[int] = set()
    for name, module in model.named_modules():
        own = list(module.parameters(recurse=False))
        if module in found:
            verdict = _verdict(found[module], module in absorbed)
        else:  # its parent reads its parameters, and never calls it
            is_read = (parent := entries.get(name.rpartition(".")[0])) is not None and parent.replaced
            verdict = (True, "tile.linear, in its parent") if is_read else None
        if verdict or own:
            size = sum(_size(parameter) for parameter in own if id(parameter) not in counted)
            size += module.in_features * module.out_features if isinstance(module, QuantLinear) else 0
            counted.update(map(id, own))
            replaced, detail = verdict or (False, SKIPPED if "_tile_skipped" in vars(module) else _UNUSED)
            entries[name] = Entry(name, own_class(module).__name__, replaced, detail, size)
    return Report(tuple(entries.values()))


def _size(parameter: nn.Parameter) -> int:
    return 0 if nn.parameter.is_lazy(parameter) else parameter.numel()


def _row(pattern: str, kind: str, detail: str, group: list[Entry]) -> tuple[str, ...]:
    return pattern if len(group) > 1 else group[0].name or "(the model)", str(len(group)), kind, detail


def _line_of(entry: Entry) -> tuple[str, str, str]:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", entry.name), entry.kind, entry.detail


def _absorbed(module: Any) -> list[Any]:
    """The activations that run inside their parent's kernel."""
    return module._tile_activations() if isinstance(module, (Chain, GatedMLP)) else []


def _verdict(place: Place, is_absorbed: bool) -> tuple[bool, str] | None:
    module = place.module
    if isinstance(module, Swapped) and module._tile_is_patched():
        return False, "its class has been given another forward"
    summary = module._tile_summary() if isinstance(module, Swapped) else drop_in_summary(module)
    if summary:
        notes = [f"dense, as {module._tile_dense}"] if "_tile_dense" in vars(module) else []
        notes += [f"a call went to torch, as {module.fallback}"] if module.fallback else []
        return "tile." in summary, "; ".join([summary, *notes])
    if isinstance(module, Swapped):
        return None
    if is_absorbed:
        return True, "fused with the projection before it"
    choice = recognise(place)
    if isinstance(module, QuantLinear) and isinstance(choice, type):
        return True, f"tile.dequant_matmul, {module.format}"
    if isinstance(choice, type) and getattr(choice, "_tile_is_container", False):
        return None
    if choice is not None and "_tile_skipped" in vars(module):
        return False, SKIPPED
    if isinstance(choice, type):
        return False, "`accelerate` has not been called since it joined the model"
    return (False, choice) if choice else None
