"""Tuning a formula, whose candidates are its own schedules."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tile_dsl.autotuner.choices import Choice
from tile_dsl.formulas.graph.sizes import Values
from tile_dsl.jit.formulas.plans import Plan, Tensors, device_of, on_one_device
from tile_dsl.library.fingerprints import digest


def fastest_plan(plans: Sequence[Plan], tensors: Tensors, values: Values) -> Plan:
    """By a record, or by a search. Sizes within a factor of two share their record."""
    if len(plans) == 1:
        return plans[0]
    formula, source = plans[0].formula, digest("".join(plan.source.text for plan in plans))
    problem = [value.bit_length() for node, value in values.items() if node.op == "size"]
    choice = Choice(
        formula.name, problem, source, [{"schedule": at} for at in range(len(plans))], device_of(tensors, None)
    )
    written = [at for at, tensor in enumerate(formula.inputs) if tensor.name in {each.name for each in formula.written}]

    def call(position: int) -> list[torch.Tensor | None]:
        own = [x.clone() if x is not None and at in written else x for at, x in enumerate(on_one_device(tensors))]
        return [*plans[position].run(own, values), *(own[at] for at in written)]

    position = choice.recorded()
    return plans[(choice.search(call) or 0) if position is None else position]
