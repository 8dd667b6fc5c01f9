"""Runs a formula's source as plain Python, in float64. Each number carries its slopes along a few directions."""

import builtins
import itertools
import math
from types import SimpleNamespace

import numpy as np
import torch


class Dual:
    __slots__ = ("slopes", "value")

    def __init__(self, value, slopes=0.0):
        self.value, self.slopes = value, slopes

    def __add__(self, other):
        other = dual(other)
        return Dual(self.value + other.value, self.slopes + other.slopes)

    def __mul__(self, other):
        other = dual(other)
        if math.isinf(self.value):  # a mask has no slope
            return Dual(self.value * other.value)
        return Dual(self.value * other.value, self.slopes * other.value + other.slopes * self.value)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other):
        return self + other * -1

    def __rsub__(self, other):
        return self * -1 + other

    def __neg__(self):
        return self * -1

    def __truediv__(self, other):
        return self * dual(other) ** -1

    def __rtruediv__(self, other):
        return self**-1 * other

    def __pow__(self, power):
        return Dual(self.value**power, self.slopes * power * self.value ** (power - 1))

    def __abs__(self):
        return self * ((self.value > 0) - (self.value < 0))

    def __lt__(self, other):
        return self.value < dual(other).value

    def __gt__(self, other):
        return self.value > dual(other).value


def dual(number):
    return number if isinstance(number, Dual) else Dual(float(number))


def _function(value, slope):
    return lambda x: Dual(value(dual(x).value), dual(x).slopes * slope(dual(x).value))


def _extreme(choose, empty):
    """Ties in a range share the gradient."""

    def extreme(*values, default=empty, key=None):
        if key:
            return choose(*values, key=key, default=default)
        if len(values) > 1:
            return choose(values)
        items = list(values[0])
        if not items or not any(isinstance(item, Dual) for item in items):
            return choose(items, default=default)
        best = choose(dual(item).value for item in items)
        ties = [dual(item).slopes for item in items if dual(item).value == best]
        return Dual(best, sum(ties) / len(ties))

    return extreme


class Array:
    """Outside it a load gives 0, and a store is dropped."""

    def __init__(self, shape, dtype, elements):
        self.shape, self.dtype, self.elements = tuple(shape), dtype, dict(elements)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if len(key) < len(self.shape):
            return [self[(*key, at)] for at in range(self.shape[len(key)])]
        return self.elements.get(key, 0)

    def __len__(self):
        return self.shape[0]

    def __iter__(self):
        return (self[at] for at in range(len(self)))

    def __setitem__(self, key, value):
        if (key := key if isinstance(key, tuple) else (key,)) in self.elements:
            self.elements[key] = value


def _places(shape):
    return list(itertools.product(*map(range, shape)))


def _sigmoid(x):
    return (1 + math.tanh(x / 2)) / 2


T = SimpleNamespace(
    Tensor=None,
    float32=float,
    int32=int,
    empty=lambda shape, dtype: Array(shape, dtype, dict.fromkeys(_places(shape), math.nan)),
    zeros=lambda shape, dtype: Array(shape, dtype, dict.fromkeys(_places(shape), 0.0)),
    exp=_function(math.exp, math.exp),
    log=_function(math.log, lambda x: 1 / x),
    tanh=_function(math.tanh, lambda x: 1 - math.tanh(x) ** 2),
    sigmoid=_function(_sigmoid, lambda x: _sigmoid(x) * _sigmoid(-x)),
    sin=_function(math.sin, math.cos),
    erf=_function(math.erf, lambda x: 2 / math.sqrt(math.pi) * math.exp(-x * x)),
    rsqrt=lambda x: dual(x) ** -0.5,
)
NAMES = {
    "T": T,
    "tile_range": lambda *bounds, block_size=None: range(*bounds),
    "tile_grid": lambda *extents, block_size=None: _places(extents),
    "max": _extreme(builtins.max, -math.inf),
    "min": _extreme(builtins.min, math.inf),
}


def run(source, arguments, directions):
    """For the function `formula`: each result, then each tensor argument as it ends, and the slopes of each.

    `directions` has a tensor for some positions. The slopes have a first axis with an entry for each of those.
    """
    given, units = [], dict(zip(directions, np.eye(len(directions)), strict=True))
    for at, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            values = argument.flatten().tolist()
            if at in directions:
                steps = directions[at].flatten().tolist()
                values = [Dual(value, units[at] * step) for value, step in zip(values, steps, strict=True)]
            argument = Array(argument.shape, argument.dtype, zip(_places(argument.shape), values, strict=True))
        given.append(argument)
    exec(source, scope := dict(NAMES))
    results = scope["formula"](*given)
    results = [*(results if isinstance(results, tuple) else [results]), *given]
    return [_as_tensors(array, len(directions)) for array in results if isinstance(array, Array)]


def _as_tensors(array, count):
    numbers = [dual(number) for number in array.elements.values()]
    slopes = np.array([number.slopes + np.zeros(count) for number in numbers]).reshape(*array.shape, count)
    values = torch.tensor([number.value for number in numbers], dtype=torch.float64)
    return values.view(array.shape), torch.from_numpy(slopes).movedim(-1, 0)
