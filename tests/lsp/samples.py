"""Texts for the editor."""

MATMUL = """
@tile_dsl.jit
def matmul(X, W, tile: int = 64):
    M, N, K = T.const("M, N, K")
    X: T.Tensor((M, K), T.float16)
    W: T.Tensor((K, N), T.float16)
    Y = T.empty((M, N), T.float16)
    with T.Kernel(T.ceildiv(N, tile), T.ceildiv(M, tile), threads=128) as (col, row):
        x = T.alloc_shared((tile, 64), T.float16)
        w = T.alloc_shared((64, tile), T.float16)
        y = T.alloc_fragment((tile, tile), T.float32)
        T.clear(y)
        for step in T.Pipelined(T.ceildiv(K, 64), num_stages=2):
            T.copy(X[row * tile, step * 64], x)
            T.copy(W[step * 64, col * tile], w)
            T.gemm(x, w, y)
        T.copy(y, Y[row * tile, col * tile])
    return Y
"""


def filling(name="fill", size="SIZE", before="pass", decorator='@tile_dsl.jit(target="cpu")'):
    """A kernel whose hint shows `size`. For the CPU, nothing is built."""
    return f"""
{decorator}
def {name}():
    {before}
    {name.upper()} = T.empty(({size},), T.float32)
    with T.Kernel(1, threads=32):
        T.clear({name.upper()})
    return {name.upper()}
"""
