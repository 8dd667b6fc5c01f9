"""Dynamo puts some calls straight into its graph, round `__torch_function__`. This makes it ask one class first.

Calls on any other tensor are traced as before. `tests/models/test_contracts.py` holds Dynamo to these private names.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch._dynamo.variables import LambdaVariable, TorchInGraphFunctionVariable, UserDefinedClassVariable


def show_every_call_to(kind: type) -> None:
    _show_functions(kind)
    _show_cross_entropy(kind)


def _show_functions(kind: type) -> None:
    """Such as `F.tanh` and `torch.rand_like`, which torch does not list as overridable."""
    theirs = TorchInGraphFunctionVariable.torch_function_override_enabled

    def is_overridden(self: Any, tx: Any, args: Any, kwargs: Any) -> bool:
        name = getattr(self.value, "__name__", "_")
        if _holds(kind, (*args, *kwargs.values())) and not name.startswith(("_", "is_")):
            return any(getattr(home, name, None) is self.value for home in (torch, F)) or theirs(self, tx, args, kwargs)
        return theirs(self, tx, args, kwargs)

    TorchInGraphFunctionVariable.torch_function_override_enabled = is_overridden  # type: ignore[method-assign]


def _show_cross_entropy(kind: type) -> None:
    """The call of an `nn.CrossEntropyLoss` that traced code builds."""
    theirs: Any = getattr(UserDefinedClassVariable, "_call_cross_entropy_loss", None)
    if theirs is None:  # the module is then traced as any other
        return

    def build(self: Any, tx: Any, args: Any, named: Any) -> Any:
        loss = theirs(self, tx, args, named)

        def call(input: Any, target: Any) -> Any:
            if not _holds(kind, (input, target)):
                return loss.call_function(tx, [input, target], {})
            # The module takes the function's other arguments, in the same order.
            return TorchInGraphFunctionVariable(F.cross_entropy).call_function(tx, [input, target, *args], named)

        return LambdaVariable(call)

    UserDefinedClassVariable._call_cross_entropy_loss = build  # type: ignore[method-assign, assignment]


def _holds(kind: type, variables: Iterable[Any]) -> bool:
    """Asking a lazy variable for an attribute would add a guard. What traced code has made is never lazy."""
    return any(getattr(variable, "__dict__", {}).get("class_type") is kind for variable in variables)
