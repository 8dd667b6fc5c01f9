"""Schedules a formula for one call's sizes, and writes it as an eager-style kernel."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tile_dsl.formulas.emit.block import INDENT
from tile_dsl.formulas.emit.launches import Launch, write_launch
from tile_dsl.formulas.emit.printer import Printer
from tile_dsl.formulas.graph.formula import RESERVED, Formula, Store, spelled, unique
from tile_dsl.formulas.graph.nodes import REAL, Load, Node, Reduce, Tensor, canonical, is_static, walk
from tile_dsl.formulas.graph.overlap import relied_on
from tile_dsl.formulas.graph.rewriting import replacing
from tile_dsl.formulas.graph.sizes import Sizes
from tile_dsl.formulas.schedule import preparing
from tile_dsl.formulas.schedule.chunks import in_chunks
from tile_dsl.formulas.schedule.column_sums import with_column_sums
from tile_dsl.formulas.schedule.flattening import with_axes_flattened
from tile_dsl.formulas.schedule.grouping import grouped, overwritten
from tile_dsl.formulas.schedule.layouts import Setting
from tile_dsl.formulas.schedule.ownership import with_owners
from tile_dsl.formulas.schedule.reach import with_reach_bounded
from tile_dsl.formulas.schedule.repacking import with_operands_repacked
from tile_dsl.formulas.schedule.scratch import NeedsRewrite, Scratch
from tile_dsl.formulas.schedule.sharing import with_gathers_joined, with_shared_marked
from tile_dsl.formulas.schedule.splitting import with_groups_split
from tile_dsl.ir.dtypes import float32, float64
from tile_dsl.ir.errors import Remark
from tile_dsl.targets.machines import Machine

# Under fast math these are too far off: in themselves, or in which side of a step they fall on.
_NEED_ALL_DIGITS = ("sin", "cos", "tan", "pow", "floor", "ceil", "trunc", "round", "fmod", "exp10", "sinh", "cosh")


class Source(NamedTuple):
    """A function with no decorator. Its parameters are the formula's at `positions`, and then `sizes`."""

    name: str
    text: str
    positions: tuple[int, ...]
    sizes: tuple[Node, ...]
    is_approximate: bool
    notes: tuple[str, ...]
    remarks: tuple[Remark, ...]


def write_source(
    formula: Formula,
    sizes: Sizes,
    machine: Machine,
    strides: Mapping[str, tuple[int, ...]],
    is_deterministic: bool = False,
    keeps_parameters: bool = False,
    variant: int = 0,
) -> Source:
    """`strides` has the inputs that are not contiguous, each with an order of its axes in which the last one is."""
    formula = preparing.with_tensors_renamed(preparing.with_sizes_joined(formula, sizes))
    strides = {spelled(name): order for name, order in strides.items()}
    formula = preparing.with_axes_permuted(
        formula, {name: order for name, order in strides.items() if order != tuple(sorted(order))}
    )
    formula = preparing.with_offsets_aligned(formula, sizes) if machine.gpu else formula
    names = _size_names(formula)
    taken = {*RESERVED, *formula.tensor_names, *names.values(), *(str(item.label) for item in formula.parameters)}
    scratch = Scratch(float64 if formula.is_wide else float32, taken)
    formula, views = with_axes_flattened(formula, scratch, strides) if machine.gpu else (formula, {})
    views = {name: each for name, each in views.items() if each in formula.inputs or name in _names(formula.outputs)}
    formula = replace(formula, stores=tuple(scratch.with_marked_stored(with_shared_marked(formula))))
    formula = with_gathers_joined(with_owners(formula, sizes, is_deterministic))
    taken |= formula.tensor_names
    approximate = machine.gpu is not None and _tolerates_fast_math(formula)
    formula = with_groups_split(Setting(preparing.with_zeros_filled(formula), sizes, machine))
    formula = preparing.with_reductions_settled(formula, approximate)
    formula = with_reach_bounded(preparing.with_outside_as_data(formula), scratch)
    if machine.has_producer:
        formula = with_operands_repacked(Setting(formula, sizes, machine), scratch, strides)
    stores, launches, reasons = _launches(Setting(formula, sizes, machine, variant), scratch, names)
    formula = replace(formula, stores=tuple(stores))
    text = Printer(float64 if formula.is_wide else float32, names)
    limits = dict.fromkeys(test for store in stores for test in relied_on(store, sizes))
    nodes = set(walk(root for store in stores for root in store.roots))
    touched = _names(views.get(tensor.name, tensor) for tensor in (*formula.reads, *formula.written))
    positions = [
        at
        for at, item in enumerate(formula.parameters)
        if keeps_parameters or not isinstance(item, Tensor) or item.name in touched or item is formula.inputs[-1]
    ]
    parameters = [formula.parameters[at] for at in positions]
    inputs = [item for item in parameters if isinstance(item, Tensor)]
    seen = {each.name: each for each in (*formula.reads, *(s.target for s in stores)) if each.name in views}
    outputs = [views.get(tensor.name, tensor) for tensor in formula.outputs]
    made = {tensor.name: tensor for tensor in (*(store.target for store in stores), *outputs)}
    made = {name: tensor for name, tensor in made.items() if name not in {*_names(inputs), *views}}
    needed = [node for node in walk([*nodes, *inputs, *made.values()]) if node.op == "size"]
    bare = list(dict.fromkeys(size for tensor in inputs for size in tensor.shape if size.op == "size"))
    passed = sorted(set(needed) - set(bare), key=lambda size: size.label)

    def shape(tensor: Tensor) -> str:
        return f"({', '.join(map(text, tensor.shape))}{',' * (len(tensor.shape) == 1)})"

    body = [
        f'{", ".join(names[size] for size in bare)} = T.dynamic("{", ".join(names[size] for size in bare)}")'
    ] * bool(bare)
    for tensor in inputs:
        steps = [f'T.dynamic("{tensor.name}_stride_{axis}", "int64")' for axis in range(len(tensor.shape) - 1)]
        kind = (
            f"StridedTensor({shape(tensor)}, ({', '.join([*steps, '1'])},)"
            if tensor.name in strides
            else f"Tensor({shape(tensor)}"
        )
        body.append(f"{tensor.name}: T.{kind}, T.{tensor.dtype})")
    body += [f"assert {text(test)}" for test in limits]
    results = [tensor.name for tensor in outputs]
    for name in (*results, *(name for name in made if name not in results)):
        body.append(
            f"{name} = T.{'empty' if name in results else 'alloc_global'}({shape(made[name])}, T.{made[name].dtype})"
        )
    body += [f"{name} = T.reshape({views[name].name}, {shape(seen[name])})" for name in sorted(seen)]
    notes = [*reasons]
    for launch in launches:
        notes.append(f"{launch.notes[0]}: {'; '.join(launch.notes[1:])}" if launch.notes[1:] else launch.notes[0])
        body += ["", *textwrap.wrap(notes[-1], 110, initial_indent="# ", subsequent_indent="# "), *launch.lines]
    body += [] if launches else ["with T.Kernel(0):", INDENT + "pass"]
    body += ["", f"return {', '.join(results)}"] * bool(results)
    signature = [
        item.name if isinstance(item, Tensor) else f"{item.label}: T.{text.type_of(item)}" for item in parameters
    ]
    signature += [f"{names[size]}: T.int32" for size in passed]
    lines = [f"def {formula.name}({', '.join(signature)}):", *(line and INDENT + line for line in body)]
    remarks = [Remark(f"In `{formula.name}`, {why}.", formula.location) for launch in launches for why in launch.slow]
    return Source(
        formula.name,
        "\n".join(lines) + "\n",
        tuple(positions),
        tuple(passed),
        approximate,
        tuple(notes),
        tuple(remarks),
    )


def _names(tensors: Iterable[Tensor]) -> set[str]:
    return {tensor.name for tensor in tensors}


def _launches(
    setting: Setting, scratch: Scratch, names: Mapping[Node, str]
) -> tuple[list[Store], list[Launch], dict[str, None]]:
    """Starts again whenever a launch finds that it needs another before it."""
    stores, reasons = [store.canonical() for store in setting.formula.stores], dict[str, None]()
    while True:
        stores = scratch.with_marked_stored(stores)
        setting.stored |= scratch.made.keys()
        setting.copies |= {made.store.target.name for value, made in scratch.made.items() if isinstance(value, Load)}
        groups = grouped(stores, setting)
        if tensor := overwritten(groups):
            stores = scratch.with_snapshot(stores, tensor)
            reasons[f"{tensor.name} is copied first, since its old values are read while it is written"] = None
            continue
        try:
            groups = with_column_sums(groups, setting, scratch)
            launches = [write_launch(group, setting, scratch.taken, names) for group in groups]
            if (chunked := in_chunks(stores, scratch, setting.sizes)) is None:
                return [store for group in groups for store in group], launches, reasons
            stores, reasons["large scratch is made and used up a chunk at a time"] = chunked, None
        except NeedsRewrite as need:
            setting.stored |= {canonical(node)[0] for node in need.changes if not isinstance(node, Reduce)}
            stores = [store.rewritten(replacing(need.changes.get)) for store in stores]
            reasons[need.reason] = None


def _size_names(formula: Formula) -> dict[Node, str]:
    taken = {*RESERVED, *formula.tensor_names, *(str(item.label) for item in formula.parameters)}
    nodes: Sequence[Node] = [
        *formula.parameters,
        *formula.outputs,
        *(n for s in formula.stores for n in (s.target, *s.roots)),
    ]
    names = {}
    for size in sorted({node for node in walk(nodes) if node.op == "size"}, key=lambda node: node.label):
        names[size] = unique(formula.names.get(size) or f"{size.label[0]}_{size.label[1]}", taken)
        taken.add(names[size])
    return names


def _tolerates_fast_math(formula: Formula) -> bool:
    """Whether its data has 16 bits or fewer anyway, and it takes nothing that needs more."""
    nodes = list(walk(root for store in formula.stores for root in store.roots))
    is_narrow = {tensor.dtype.is_narrow_float for tensor in formula.data} == {True}
    truncates = any(node.op == "cast" and node.dtype is not REAL and node.args[0].dtype is REAL for node in nodes)
    is_steep = any(node.op in _NEED_ALL_DIGITS and not is_static(node) for node in nodes)
    return is_narrow and not (formula.is_wide or truncates or is_steep)
