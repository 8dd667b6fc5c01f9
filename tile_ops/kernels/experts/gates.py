"""What stands between an expert's two projections, and its gradient."""

from typing import NamedTuple

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.activations import ACTIVATIONS, GRADIENTS, relu, relu_gradient
from tile_ops.kernels.exponentials import FAST_MATH
from tile_ops.kernels.rows import single

LAYOUTS = ("concatenated", "interleaved", "none")
NAMES = (*ACTIVATIONS, "relu2")[1:]


class Gate(NamedTuple):
    """`activation(min(gate, limit)) * (clamp(up, -limit, limit) + offset)`. With the layout "none" there is no `up`.

    "silu" is `gate * sigmoid(alpha * gate)`.
    """

    activation: str
    layout: str
    alpha: float = 1.0
    limit: float | None = None
    offset: float = 0.0

    @property
    def parts(self):
        return 1 if self.layout == "none" else 2

    def shape(self, rows: int, width: int) -> tuple[int, int, int]:
        """Of the first projection's result, with an axis that parts gate from up."""
        return (rows, width, 2) if self.layout == "interleaved" else (rows, self.parts, width)

    def place(self, row, column, part):
        return (row, column, part) if self.layout == "interleaved" else (row, part, column)


def _limited(gate, x):
    return x if gate.limit is None else T.min(x, gate.limit, nan_propagate=True)


def _factor(gate, up):
    up = up if gate.limit is None else T.max(_limited(gate, up), -gate.limit, nan_propagate=True)
    return up + gate.offset if gate.offset else up


def _activated(gate, x):
    if gate.activation == "relu2":
        return relu(x) * relu(x)
    return ACTIVATIONS[gate.activation](x) if gate.alpha == 1 else x * T.sigmoid(gate.alpha * x)


def _activation_gradient(gate, gradient, x):
    if gate.activation == "relu2":
        return relu_gradient(gradient * 2.0 * x, x)
    return GRADIENTS[ACTIVATIONS[gate.activation]](gradient, x if gate.alpha == 1 else gate.alpha * x)


def gated(gate, x, up=None):
    activated = _activated(gate, _limited(gate, x))
    return activated if up is None else activated * _factor(gate, up)


def _unless_limited(gate, gradient, x):
    return gradient if gate.limit is None else T.if_then_else(x <= gate.limit, gradient, 0.0)


@tile_dsl.jit(name="_gate_gradient", pass_configs=FAST_MATH)
def gate_gradient(Gradient, Projected, Shares, Pairs, Ends, gate, rows: int, width: int):
    """`Gradient` is the gate's result's, but for each slot's share.

    Returns the gradient of `Projected`, the gate's result times the share, and the gradient of the flat `Shares`.
    """
    S, N, E = T.dynamic("S, N, E")
    dtype = Gradient.dtype
    Gradient: T.Tensor((S, N), dtype)
    Projected: T.Tensor(gate.shape(S, N), dtype)
    Shares: T.Tensor((S,), Shares.dtype)
    Pairs: T.Tensor((S,), T.int32)
    Ends: T.Tensor((E,), T.int32)
    GradProjected, Weighted = T.empty(gate.shape(S, N), dtype), T.empty((S, N), dtype)
    GradShares = T.empty((S,), T.float32)
    with T.Kernel(T.ceildiv(S, rows), threads=128) as block:
        products = T.alloc_fragment((rows, width), T.float32)
        shares, totals = T.alloc_fragment((rows,), T.float32), T.alloc_fragment((rows,), T.float32)
        top, end = block * rows, Ends[E - 1]
        T.clear(products)
        for i in T.Parallel(rows):
            shares[i] = Shares[Pairs[top + i]]
        for column in T.serial(T.if_then_else(top < end, T.ceildiv(N, width), 0)):
            for i, j in T.Parallel(rows, width):
                slot, n = top + i, column * width + j
                x, given = single(Projected[gate.place(slot, n, 0)]), single(Gradient[slot, n])
                limited = _limited(gate, x)
                result, gradient = _activated(gate, limited), given * shares[i]
                if gate.parts == 2:
                    up = single(Projected[gate.place(slot, n, 1)])
                    GradProjected[gate.place(slot, n, 1)] = _unless_limited(gate, gradient * result, T.abs(up))
                    result, gradient = result * _factor(gate, up), gradient * _factor(gate, up)
                gradient = _activation_gradient(gate, gradient, limited)
                GradProjected[gate.place(slot, n, 0)] = _unless_limited(gate, gradient, x)
                Weighted[slot, n] = result * shares[i]
                products[i, j] += given * result
        T.reduce_sum(products, totals, dim=1)
        for i in T.Parallel(rows):
            if top + i < S:
                GradShares[Pairs[top + i]] = T.if_then_else(top + i < end, totals[i], 0.0)
    return GradProjected, Weighted, GradShares
