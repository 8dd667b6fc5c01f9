"""Activations and their gradients, on float32 values. NaN passes through each as it does in torch."""

import tile_dsl.language as T

# A minimax fit of log2 of the normal distribution's tail on [0, 10], highest power first. The tail that it gives is
# off by at most 2.3e-7, in half the instructions of erf.
_TAIL = (2.4131157e-05, -6.928133e-04, 7.837617e-03, -5.3051107e-02, -0.45902592, -1.151125, -1.0)
_TAIL_END = 10.0
_NORMAL_PEAK = 0.3989422804014327  # 1 / sqrt(2 pi)
# (1 + tanh(u)) / 2 is sigmoid(2 u), and for the tanh form of GELU 2 u is x (_LINEAR + _CUBIC x^2).
_LINEAR = 1.5957691216057308
_CUBIC = _LINEAR * 0.044715


def _normal_tail(distance):
    exponent = _TAIL[0]
    for coefficient in _TAIL[1:]:
        exponent = exponent * distance + coefficient
    return T.exp2(exponent)


def relu(x):
    return T.max(x, 0.0, nan_propagate=True)


def relu_gradient(gradient, x):
    """`x` may as well be the activation's result."""
    return T.if_then_else(x <= 0.0, 0.0, gradient)


@T.macro
def gelu(x):
    distance = T.min(T.abs(x), _TAIL_END)
    return relu(x) - distance * _normal_tail(distance)


@T.macro
def gelu_gradient(gradient, x):
    tail = _normal_tail(T.min(T.abs(x), _TAIL_END))
    return gradient * (T.if_then_else(x < 0.0, tail, 1.0 - tail) + x * _NORMAL_PEAK * T.exp(-0.5 * x * x))


def gelu_tanh(x):
    return x * T.sigmoid(x * (_LINEAR + _CUBIC * x * x))


@T.macro
def gelu_tanh_gradient(gradient, x):
    gate = T.sigmoid(x * (_LINEAR + _CUBIC * x * x))
    return gradient * (gate + x * gate * (1.0 - gate) * (_LINEAR + 3 * _CUBIC * x * x))


def silu(x):
    return x * T.sigmoid(x)


@T.macro
def silu_gradient(gradient, x):
    gate = T.sigmoid(x)
    return gradient * gate * (1.0 + x * (1.0 - gate))


ACTIVATIONS = {"none": None, "relu": relu, "gelu": gelu, "gelu_tanh": gelu_tanh, "silu": silu}
GRADIENTS = {None: None, relu: relu_gradient, gelu: gelu_gradient, gelu_tanh: gelu_tanh_gradient, silu: silu_gradient}
