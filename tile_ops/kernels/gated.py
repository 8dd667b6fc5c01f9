"""The first half of a gated MLP: two GEMMs that share their input, and the activation that joins them."""

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.activations import ACTIVATIONS, GRADIENTS
from tile_ops.kernels.exponentials import FAST_MATH
from tile_ops.kernels.tiles import add_bias, rasterize

_GROUP_ROWS = 16


# An exact division in the activation would branch for each element.
@tile_dsl.jit(name="_gated_gemm", pass_configs=FAST_MATH)
def gated_gemm(X, GateWeight, UpWeight, GateBias, UpBias, workers: T.int32, tile, activation, keep: bool):
    """Returns activation(gate) * up; then, with `keep`, gate and up themselves."""
    M, N, K = T.dynamic("M, N, K")
    dtype = X.dtype
    X: T.Tensor((M, K), dtype)
    GateWeight: T.Tensor((N, K), dtype)
    UpWeight: T.Tensor((N, K), dtype)
    GateBias: T.Tensor((N,), dtype)
    UpBias: T.Tensor((N,), dtype)
    Y = T.empty((M, N), dtype)
    if keep:
        Gate = T.empty((M, N), dtype)
        Up = T.empty((M, N), dtype)

    with T.Kernel(workers, threads=tile.threads) as worker:
        x = T.alloc_shared((tile.m, tile.k), dtype)
        gate_weight = T.alloc_shared((tile.n, tile.k), dtype)
        up_weight = T.alloc_shared((tile.n, tile.k), dtype)
        gate = T.alloc_fragment((tile.m, tile.n), T.float32)
        up = T.alloc_fragment((tile.m, tile.n), T.float32)
        rows, columns = T.ceildiv(M, tile.m), T.ceildiv(N, tile.n)
        for number in T.serial(worker, rows * columns, workers):
            row, column = rasterize(number, rows, _GROUP_ROWS, _GROUP_ROWS * columns)
            top = row * tile.m
            left = column * tile.n
            T.clear(gate)
            T.clear(up)
            for iteration in T.Pipelined(T.ceildiv(K, tile.k), num_stages=tile.stages):
                T.copy(X[top, iteration * tile.k], x)
                T.copy(GateWeight[left, iteration * tile.k], gate_weight)
                T.copy(UpWeight[left, iteration * tile.k], up_weight)
                T.gemm(x, gate_weight, gate, transpose_B=True)
                T.gemm(x, up_weight, up, transpose_B=True)
            add_bias(gate, GateBias, left)
            add_bias(up, UpBias, left)
            if keep:
                T.copy(gate, Gate[top, left])
                T.copy(up, Up[top, left])
            for i, j in T.Parallel(tile.m, tile.n):
                up[i, j] *= activation(gate[i, j])
            T.copy(up, Y[top, left])
    return (Y, Gate, Up) if keep else (Y,)


@tile_dsl.jit(name="_gated_gemm_gradient", pass_configs=FAST_MATH)
def gated_gemm_gradient(Gradient, Gate, Up, activation: str):
    """Returns the gradients of Gate and Up."""
    function = ACTIVATIONS[activation]
    GradGate, GradUp = T.empty(Gate.shape, Gate.dtype), T.empty(Gate.shape, Gate.dtype)
    for i, j in T.tile_grid(*Gate.shape):
        GradGate[i, j] = GRADIENTS[function](Gradient[i, j] * Up[i, j], Gate[i, j])
        GradUp[i, j] = Gradient[i, j] * function(Gate[i, j])
    return GradGate, GradUp
