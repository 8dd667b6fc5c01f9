"""For kernels that take exponentials by the hardware's approximate power of two."""

import math

import tile_dsl
import tile_dsl.language as T

FAST_MATH = {tile_dsl.PassConfigKey.TL_ENABLE_FAST_MATH: True}
LOG2_E = math.log2(math.e)
_TANH_IS_ONE = 15.0


def exact_tanh(x):
    """With all the digits of a float32, even under fast math."""
    grown = T.expm1(2 * T.min(x, _TANH_IS_ONE, nan_propagate=True))
    return grown / (grown + 2)
