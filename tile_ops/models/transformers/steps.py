"""What can be done to logits without computing them, and the arguments of the fused loss that stand for it.

Logits are known by their head's factors and the steps taken since. Dynamo traces all of this.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tile_ops.compat.torch_internals import ORDINARY_TENSORS, is_dtensor
from tile_ops.ops.gemm.operators import linear
from tile_ops.ops.layers import linear_cross_entropy

Step = tuple[str, tuple[Any, ...]]  # a method of tensors, and its arguments

ALIAS: Step = "__getitem__", ((...,),)
CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
RESHAPES = "view", "reshape", "flatten", "contiguous"
METHODS: dict[Any, str] = {getattr(Tensor, name): name for name in (*CASTS, *RESHAPES, "to", "__getitem__")}
METHODS |= {getattr(holder, name): name for holder in (torch, Tensor) for name in ("mul", "div", "add", "tanh")}
METHODS |= {torch.reshape: "reshape", torch.flatten: "flatten", F.tanh: "tanh", Tensor.__truediv__: "div"}
METHODS |= {Tensor.__mul__: "mul", Tensor.__rmul__: "mul", Tensor.__add__: "add", Tensor.__radd__: "add"}
_WIDEST_STEP, _LEAST_SAMPLE = 251, 2**16


class Factors(NamedTuple):
    """The head's input and parameters."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    sample: Tensor  # of the weight. It shows edits that bump no version, such as those through `.data`

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.weight.shape[0]))

    def logits(self) -> Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):
            result: Tensor = linear(self.hidden, *_cast_like(self.hidden, self.weight, self.bias))
        return result


def sample_of(weight: Tensor) -> Tensor:
    """All of a small weight. Of any other, an element of every `step` neighbours in each row and in each column."""
    rows, width = weight.shape
    step = max(min(_WIDEST_STEP, rows, width, rows * width // _LEAST_SAMPLE), 1)
    while math.gcd(step, width) > 1:
        step -= 1
    return weight.detach().flatten()[::step]


def as_step(function: Any, args: Any, named: Any, kind: type[Tensor]) -> tuple[Any, Step] | None:
    """The logits, which are a `kind`, and the step that this call takes from them. None if it has to read them."""
    name = METHODS.get(function)
    if name is None or not args or not torch.is_grad_enabled():
        return None
    logits, *rest = args if isinstance(args[0], kind) or name not in ("mul", "add") else args[::-1]
    if name == "to" and list(named) == ["dtype"]:
        rest, named = [*rest, named["dtype"]], {}
    if named or not isinstance(logits, kind):
        return None
    if name in CASTS:
        name, rest = "to", [*rest, CASTS[name]]
    if name in RESHAPES and len(rest) == 1 and isinstance(rest[0], (tuple, list)):
        rest = list(rest[0]) or [()]
    if name in RESHAPES or name == "tanh":
        return (logits, (name, tuple(rest))) if all(_is_integer(size) for size in rest) else None
    if len(rest) != 1:
        return None
    (other,) = rest
    if name == "__getitem__":
        other = other if isinstance(other, tuple) else (other,)
        is_step = all(_is_basic_index(item) for item in other)
    elif name == "to":
        is_step = isinstance(other, torch.dtype) and other in CASTS.values()
    elif name == "add":
        is_float = _is_plain(other, logits) and other.dtype in CASTS.values()
        is_step = is_float and other.dim() > 0 and other.numel() == other.shape[-1]
        other = other.clone() if is_step else other  # an optimiser may step before the logits are read
    else:
        is_step = isinstance(other, (int, float)) and 0 < other < math.inf
    return (logits, (name, (other,))) if is_step else None


def replay(logits: Tensor, steps: tuple[Step, ...]) -> Tensor:
    for name, args in steps:
        logits = logits[args[0]] if name == "__getitem__" else getattr(logits, name)(*args)
    return logits


def outline(factors: Factors, steps: tuple[Step, ...]) -> Tensor:
    """The logits' shape, strides and dtype, on the meta device."""
    model = torch.empty(factors.shape, dtype=factors.hidden.dtype, device="meta")
    for name, args in steps:
        model = replay(model, ((name, (torch.empty_like(args[0], device="meta"),) if name == "add" else args),))
    return model


def loss_arguments(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: Any = -100,
    reduce: Any = None,
    reduction: Any = "mean",
    label_smoothing: Any = 0.0,
) -> tuple[Any, Tensor, dict[str, Any]] | None:
    """Takes those of `F.cross_entropy`. None if the fused loss does not stand for the call, or torch refuses it."""
    if weight is not None or size_average is not None or reduce is not None or reduction not in ("mean", "sum", "none"):
        return None
    if not (isinstance(label_smoothing, (int, float)) and 0 <= label_smoothing <= 1 and _is_integer(ignore_index)):
        return None
    if not _is_plain(target, input) or target.dtype != torch.int64:
        return None
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": float(label_smoothing)}
    return (input, target, options) if len(input.shape) == 2 and target.shape == input.shape[:1] else None


def fused_loss(factors: Factors, steps: tuple[Step, ...], dtype: torch.dtype, target: Tensor, options: Any) -> Any:
    """`F.cross_entropy` of logits in `dtype`. None if the steps do not come to `cap * tanh(scale * linear(...))`."""
    hidden, weight, bias, _ = factors
    scale, cap = 1.0, 0.0
    for name, args in steps:
        if name in RESHAPES:
            shape = replay(torch.empty((*hidden.shape[:-1], len(weight)), device="meta"), ((name, args),)).shape
            if shape[-1] != len(weight):
                return None
            hidden = hidden.reshape(*shape[:-1], hidden.shape[-1])
        elif name == "__getitem__":
            (index,) = args
            has_ellipsis = any(item is ... for item in index)
            if index and index[-1] is not ... and (has_ellipsis or len(index) == hidden.dim()):
                index, classes = (*index[:-1], slice(None)), index[-1]
                if not isinstance(classes, slice):
                    return None
                if classes.start is not None or classes.stop is not None or classes.step is not None:
                    weight, bias = weight[classes], None if bias is None else bias[classes]
            hidden = hidden[index]
        elif name == "add":
            if cap or args[0].dim() > hidden.dim() or args[0].numel() != len(weight):
                return None
            added = args[0].flatten().float() / scale
            bias = added if bias is None else bias + added
        elif name == "tanh":
            if cap:
                return None
            cap = 1.0
        elif name == "to":
            if args[0] not in (hidden.dtype, torch.float32):  # the rounding would be lost
                return None
        else:  # the operator divides by the cap before tanh, so a factor after that goes into both
            scale, cap = (each * args[0] if name == "mul" else each / args[0] for each in (scale, cap))
    if len(weight) == 0:
        return None
    device = hidden.device.type
    dtype = torch.float32 if torch.is_autocast_enabled(device) else dtype
    weight, bias = _cast_like(hidden, weight, bias)
    with torch.autocast(device, enabled=False):
        loss = linear_cross_entropy(hidden, weight, target, bias=bias, softcap=cap, logit_scale=scale, **options)
    return loss.to(dtype)


def _cast_like(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_basic_index(item: Any) -> bool:
    if isinstance(item, slice):
        return all(bound is None or _is_integer(bound) for bound in (item.start, item.stop, item.step))
    return item is ... or _is_integer(item)


def _is_plain(other: Any, logits: Tensor) -> bool:
    if type(other).__name__ not in (*ORDINARY_TENSORS, "Buffer") or is_dtensor(other):  # Dynamo's class for a buffer
        return False
    return bool(other.device == logits.device and other.layout == torch.strided)
