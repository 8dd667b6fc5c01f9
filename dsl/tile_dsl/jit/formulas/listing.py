"""A formula's tile programs as a module, from which a user can go on by hand."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tile_dsl.formulas.graph.formula import spelled
from tile_dsl.formulas.graph.nodes import Tensor
from tile_dsl.formulas.graph.sizes import Values
from tile_dsl.jit.formulas.plans import Circumstances, Derivation, Plan, Positions
from tile_dsl.targets.machines import Machine

_HEADER = "import tile_dsl\nimport tile_dsl.language as T\n"
_FAST_MATH = "pass_configs={tile_dsl.PassConfigKey.TL_ENABLE_FAST_MATH: True}"


def float_inputs(root: Derivation) -> Positions:
    return tuple(at for at, tensor in enumerate(root.formula.inputs) if tensor.dtype.is_float)


def plans_of(root: Derivation, machine: Machine, values: Values) -> list[Plan]:
    """The backward pass is for all the float inputs. A formula that writes an argument is shown without one."""
    derivations, wanted = [root], float_inputs(root)
    if wanted and root.floats and not root.formula.written:
        saves = len(root.saving(wanted).formula.outputs) > len(root.formula.outputs)
        derivations += [root.derived("saving", wanted)] if saves else []
        derivations.append(root.derived("backward", wanted, root.floats, wanted))
    circumstances = Circumstances(machine, (), torch.are_deterministic_algorithms_enabled())
    return [derivation.plan(circumstances, values) for derivation in derivations]


def listing(root: Derivation, plans: Sequence[Plan], defaults: Mapping[str, Any]) -> str:
    parts = [_HEADER]
    for plan in plans:
        constant = [at for at in range(len(root.formula.outputs)) if at not in root.floats and plan is plans[0]]
        options = [_FAST_MATH] * plan.source.is_approximate + [f"nondifferentiable={constant}"] * bool(constant)
        text = _with_defaults(plan.source.text, defaults) if plan is plans[0] else plan.source.text
        parts.append(f"@tile_dsl.jit{'(' + ', '.join(options) + ')' if options else ''}\n{text}")
    return "\n\n".join([*parts, *(_rules(root, plans) if plans[1:] else ())])


def _with_defaults(text: str, defaults: Mapping[str, Any]) -> str:
    """Those of the last scalars, so that the formula's callers can call this."""
    name, _, rest = text.partition("(")
    signature, _, body = rest.partition("):\n")
    parameters = signature.split(", ")
    for at, parameter in reversed(list(enumerate(parameters))):
        if not isinstance(default := defaults.get(parameter.partition(":")[0]), (int, float)):
            break
        parameters[at] += f" = {default}" if math.isfinite(default) else f' = float("{default}")'
    return f"{name}({', '.join(parameters)}):\n{body}"


def _rules(root: Derivation, plans: Sequence[Plan]) -> list[str]:
    """What ties the kernels together for autograd."""
    name, wanted, backward = root.formula.name, float_inputs(root), plans[-1]
    saving, own = root.saving(wanted), ", ".join(_arguments(plans[0]))
    outputs = [tensor.name for tensor in saving.formula.outputs]
    saved = {load.tensor.name: outputs[at] for load, at in zip(saving.loads.values(), saving.positions, strict=True)}
    seeds = [tensor.name for tensor in backward.formula.inputs[-len(root.floats) :]]
    asked = dict.fromkeys(argument.partition(".")[0] for argument in _arguments(backward) if argument not in seeds)
    gradients = [f"grad_{root.formula.inputs[at].name}" for at in wanted]
    pairs = ", ".join(
        f'"{spelled(root.formula.inputs[at].name)}": {gradient}' for at, gradient in zip(wanted, gradients, strict=True)
    )
    visible, entries = outputs[: len(root.formula.outputs)], ", ".join(f"{key}={at}" for key, at in saved.items())
    result = f"({', '.join(visible)})" if visible[1:] else visible[0]
    forward = (
        f"@{name}.forward\ndef _({own}):\n    {', '.join(outputs)} = {plans[-2].source.name}({own})\n"
        f"    return {result}, dict({entries})\n"
    )
    rule = (
        f"@{name}.backward\ndef _({', '.join([*seeds, *asked])}):\n"
        f"    {', '.join(gradients)} = {backward.source.name}({', '.join(_arguments(backward))})\n"
        f"    return {{{pairs}}}\n"
    )
    return [forward, rule] if saved else [rule]


def _arguments(plan: Plan) -> list[str]:
    parameters = (plan.formula.parameters[at] for at in plan.source.positions)
    sizes = (f"{spelled(size.label[0])}.shape[{size.label[1]}]" for size in plan.source.sizes)
    return [*(spelled(item.name if isinstance(item, Tensor) else item.label) for item in parameters), *sizes]
