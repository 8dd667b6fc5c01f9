"""Dynamo puts the call of an `nn.CrossEntropyLoss` that traced code builds straight into its graph.

That goes round `__torch_function__`, which it heeds for `F.cross_entropy`. `tests/models/test_contracts.py` checks it.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch._dynamo.variables import LambdaVariable, TorchInGraphFunctionVariable, UserDefinedClassVariable


def show_cross_entropy_to(kind: type) -> None:
    """Makes such a call on a tensor of this class a call of `F.cross_entropy`. Other tensors are traced as before."""
    theirs: Any = getattr(UserDefinedClassVariable, "_call_cross_entropy_loss", None)
    if theirs is None:  # the module is then traced as any other
        return

    def build(self: Any, tx: Any, args: Any, named: Any) -> Any:
        loss = theirs(self, tx, args, named)

        def call(input: Any, target: Any) -> Any:
            if kind not in (getattr(each, "class_type", None) for each in (input, target)):
                return loss.call_function(tx, [input, target], {})
            # The module takes the function's other arguments, in the same order.
            return TorchInGraphFunctionVariable(F.cross_entropy).call_function(tx, [input, target, *args], named)

        return LambdaVariable(call)

    UserDefinedClassVariable._call_cross_entropy_loss = build  # type: ignore[method-assign, assignment]
