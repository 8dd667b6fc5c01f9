"""The first half of a gated MLP: two GEMMs that share their input, and the activation that joins them."""

import tile_dsl
import tile_dsl.language as T
from tile_ops.kernels.activations import ACTIVATIONS, GRADIENTS
from tile_ops.kernels.exponentials import FAST_MATH
from tile_ops.kernels.rows import single
from tile_ops.kernels.tensors import strided
from tile_ops.kernels.tiles import add_bias, rasterize, unswapped

_GROUP_ROWS = 16
_RANK_STEP = 16


@T.macro
def _add_adapter(total, LoraX, LoraB, top, left, tile):
    """Further steps of the mainloop, for a low-rank term."""
    if LoraX is not None:
        lora_x = T.alloc_shared((tile.m, _RANK_STEP), LoraX.dtype)
        lora_b = T.alloc_shared((tile.n, _RANK_STEP), LoraX.dtype)
        for step in T.Pipelined(T.ceildiv(LoraX.shape[1], _RANK_STEP), num_stages=min(tile.stages, 2)):
            T.copy(LoraX[top, step * _RANK_STEP], lora_x)
            T.copy(LoraB[left, step * _RANK_STEP], lora_b)
            T.gemm(lora_x, lora_b, total, transpose_B=True)


# An exact division in the activation would branch for each element.
@tile_dsl.jit(name="_gated_gemm", pass_configs=FAST_MATH)
def gated_gemm(
    X,
    GateWeight,
    UpWeight,
    GateBias,
    UpBias,
    GateLoraX,
    GateLoraB,
    UpLoraX,
    UpLoraB,
    workers: T.int32,
    tile,
    activation,
    keep: bool,
):
    """Returns activation(gate) * up; then, with `keep`, gate and up themselves. Each may add `LoraX @ LoraB.T`."""
    M, N, K, gate_rank, up_rank = T.dynamic("M, N, K, gate_rank, up_rank")
    dtype = X.dtype
    X: T.Tensor((M, K), dtype)
    GateWeight: T.Tensor((N, K), dtype)
    UpWeight: T.Tensor((N, K), dtype)
    GateBias: T.Tensor((N,), dtype)
    UpBias: T.Tensor((N,), dtype)
    GateLoraX: T.Tensor((M, gate_rank), dtype)
    GateLoraB: T.Tensor((N, gate_rank), dtype)
    UpLoraX: T.Tensor((M, up_rank), dtype)
    UpLoraB: T.Tensor((N, up_rank), dtype)
    Y = T.empty((M, N), dtype)
    if keep:
        Gate = T.empty((M, N), dtype)
        Up = T.empty((M, N), dtype)

    with T.Kernel(workers, threads=tile.threads) as worker:
        x = T.alloc_shared((tile.m, tile.k), dtype)
        gate_weight = T.alloc_shared((tile.n, tile.k), dtype)
        up_weight = T.alloc_shared((tile.n, tile.k), dtype)
        sums = [T.alloc_fragment((tile.n, tile.m) if tile.swap else (tile.m, tile.n), T.float32) for _ in range(2)]
        rows, columns = T.ceildiv(M, tile.m), T.ceildiv(N, tile.n)
        for number in T.serial(worker, rows * columns, workers):
            row, column = rasterize(number, rows, _GROUP_ROWS, _GROUP_ROWS * columns)
            top = row * tile.m
            left = column * tile.n
            for total in sums:
                T.clear(total)
            for iteration in T.Pipelined(T.ceildiv(K, tile.k), num_stages=tile.stages):
                T.copy(X[top, iteration * tile.k], x)
                T.copy(GateWeight[left, iteration * tile.k], gate_weight)
                T.copy(UpWeight[left, iteration * tile.k], up_weight)
                for weight, total in zip((gate_weight, up_weight), sums, strict=True):
                    T.gemm(*(weight, x) if tile.swap else (x, weight), total, transpose_B=True)
            gate, up = [unswapped(total, tile) for total in sums]
            _add_adapter(gate, GateLoraX, GateLoraB, top, left, tile)
            _add_adapter(up, UpLoraX, UpLoraB, top, left, tile)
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


@tile_dsl.jit(name="_gate_gradient_gemm", pass_configs=FAST_MATH)
def gate_gradient_gemm(Gradient, DownWeight, Gate, Up, workers: T.int32, tile, activation):
    """The same, from the gradient of the down projection.

    Gate and Up follow that through its stages, a slice at a time, and so arrive while the last matmuls run.
    """
    M, N, K = T.dynamic("M, N, K")
    dtype = Gradient.dtype
    Gradient: T.Tensor((M, K), dtype)
    DownWeight: T.Tensor((K, N), dtype)
    Gate: T.Tensor((M, N), dtype)
    Up: T.Tensor((M, N), dtype)
    GradGate, GradUp = T.empty((M, N), dtype), T.empty((M, N), dtype)
    with T.Kernel(workers, threads=tile.threads) as worker:
        staged, weight = T.alloc_shared((tile.m, tile.k), dtype), T.alloc_shared((tile.k, tile.n), dtype)
        total = T.alloc_fragment((tile.m, tile.n), T.float32)
        of_gate, of_up = T.alloc_fragment(staged.shape, dtype), T.alloc_fragment(staged.shape, dtype)
        rows, columns = T.ceildiv(M, tile.m), T.ceildiv(N, tile.n)
        for number in T.serial(worker, rows * columns, workers):
            row, column = rasterize(number, rows, _GROUP_ROWS, _GROUP_ROWS * columns)
            top = row * tile.m
            T.clear(total)
            for iteration in T.Pipelined(T.ceildiv(K, tile.k), num_stages=tile.stages):
                T.copy(Gradient[top, iteration * tile.k], staged)
                T.copy(DownWeight[iteration * tile.k, column * tile.n], weight)
                T.gemm(staged, weight, total)
            for part in T.unroll(tile.n // tile.k):
                left = column * tile.n + part * tile.k
                T.copy(Gate[top, left], staged)
                T.copy(staged, of_gate)
                T.copy(Up[top, left], staged)
                for i, j in T.Parallel(*staged.shape):
                    gate, gradient = single(of_gate[i, j]), total[i, part * tile.k + j]
                    of_gate[i, j] = GRADIENTS[activation](gradient * single(staged[i, j]), gate)
                    of_up[i, j] = gradient * activation(gate)
                T.copy(of_gate, GradGate[top, left])
                T.copy(of_up, GradUp[top, left])
    return GradGate, GradUp


@T.macro
def _move(source, destination, tile, dtype, is_accumulator):
    """An accumulator's threads hold only pairs, so it passes through shared memory, which moves whole lines."""
    if is_accumulator:
        staged = T.alloc_shared((tile.m, tile.n), dtype)
        T.copy(source, staged)
        T.copy(staged, destination)
    else:
        T.copy(source, destination)


@tile_dsl.jit(name="_gate_projections", pass_configs=FAST_MATH)
def gate_projections(Gate, Up, GateLoraX, GateLoraB, UpLoraX, UpLoraB, Gradient, tile, activation, gate_half: int):
    """The end of `gated_gemm`, for projections that are already made.

    Given the `Gradient` of that, it returns those of Gate and Up instead, side by side as in a merged projection.
    """
    M, N, gate_rank, up_rank = T.dynamic("M, N, gate_rank, up_rank")
    dtype, is_adapted = Gate.dtype, GateLoraX is not None or UpLoraX is not None
    Gate: strided("Gate", (M, N), dtype)
    Up: strided("Up", (M, N), dtype)
    GateLoraX: T.Tensor((M, gate_rank), dtype)
    GateLoraB: T.Tensor((N, gate_rank), dtype)
    UpLoraX: T.Tensor((M, up_rank), dtype)
    UpLoraB: T.Tensor((N, up_rank), dtype)
    Gradient: T.Tensor((M, N), dtype)
    Y = T.empty((M, N) if Gradient is None else (M, 2, N), dtype)

    with T.Kernel(T.ceildiv(M, tile.m) * T.ceildiv(N, tile.n), threads=tile.threads) as number:
        top = number // T.ceildiv(N, tile.n) * tile.m
        left = number % T.ceildiv(N, tile.n) * tile.n
        rows, columns = slice(top, top + tile.m), slice(left, left + tile.n)
        gate = T.alloc_fragment((tile.m, tile.n), T.float32)
        up = T.alloc_fragment((tile.m, tile.n), T.float32)
        _move(Gate[rows, columns], gate, tile, dtype, is_adapted)
        _move(Up[rows, columns], up, tile, dtype, is_adapted)
        _add_adapter(gate, GateLoraX, GateLoraB, top, left, tile)
        _add_adapter(up, UpLoraX, UpLoraB, top, left, tile)
        if Gradient is None:
            for i, j in T.Parallel(tile.m, tile.n):
                up[i, j] *= activation(gate[i, j])
            T.copy(up, Y[top, left])
        else:
            gradient = T.alloc_fragment((tile.m, tile.n), T.float32)
            _move(Gradient[rows, columns], gradient, tile, dtype, is_adapted)
            for i, j in T.Parallel(tile.m, tile.n):
                up[i, j] = GRADIENTS[activation](gradient[i, j] * up[i, j], gate[i, j])
                gradient[i, j] *= activation(gate[i, j])
            for half, values in ((gate_half, up), (1 - gate_half, gradient)):
                _move(values, Y[rows, half, columns], tile, dtype, is_adapted)
    return Y
