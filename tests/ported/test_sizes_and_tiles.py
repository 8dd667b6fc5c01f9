"""Sizes that are nowhere bare, addresses, and ways with tiles that other people's kernels have."""

import pytest
import torch

import tile_dsl
import tile_dsl.language as T


@tile_dsl.jit
def lengths(Offsets, Pairs):
    n, m = T.dynamic("n"), T.const("m")
    Offsets: T.Tensor((n + 1,), T.int32)
    Pairs: T.Tensor((2 * m,), T.int32)
    Y = T.empty((n,), T.int32)
    assert n != 3, "not three"
    with T.Kernel(n, threads=32) as i:
        Y[i] = Offsets[i + 1] - Offsets[i] + Pairs[0:m].shape[0]
    return Y


@pytest.mark.backends("cpu", "cuda")
def test_sizes_inside_expressions(device):
    offsets, pairs = (
        torch.tensor([0, 2, 7, 8, 10], dtype=torch.int32, device=device),
        torch.zeros(7, device=device).int(),
    )
    compiled = torch.compile(lambda *given: lengths(*given) + 0, backend="aot_eager", fullgraph=True, dynamic=True)
    for call in (lengths, compiled):
        assert call(offsets, pairs[:6]).tolist() == [5, 8, 4, 5] and call(offsets[:3], pairs[:4]).tolist() == [4, 7]
    for given in ((offsets, pairs), (offsets[:0], pairs[:6])):
        with pytest.raises(tile_dsl.TileError, match="has shape"):
            lengths(*given)
    with pytest.raises(tile_dsl.TileError, match="with n = 3: not three"):
        lengths(offsets[:4], pairs[:6])


@pytest.mark.backends("cpu", "cuda")
def test_addresses_as_integers(device, backend, monkeypatch):
    def doubled(X: T.ptr, Y: T.ptr, n: T.int32):
        x, y = T.make_tensor(X, (n,), T.float32), T.make_tensor(Y, (n,), T.float32)
        with T.Kernel(n, threads=32) as i:
            y[i] = x[i] * 2

    x = torch.arange(9.0, device=device)
    for kernel in (tile_dsl.jit(writes="Y")(doubled), tile_dsl.compile(T.prim_func(doubled))):
        kernel(x.data_ptr(), (y := torch.zeros_like(x)).data_ptr(), 8)
        assert y.tolist() == [*range(0, 16, 2), 0]
        with pytest.raises(tile_dsl.TileError, match="no address"):
            kernel(0, y, 8)


@tile_dsl.jit
def with_temporaries(X: T.Tensor((8, 32), T.float32), reads_after: bool):
    Y, Scales = T.empty((8, 32), T.float32), T.empty((8,), T.float32)
    with T.Kernel(1, threads=64):
        x, scale, spare = (T.alloc_fragment(shape, T.float32) for shape in ((8, 32), (8,), (2,)))
        T.annotate_safe_value({X: 7})
        T.copy(X[-8, 1], x)
        for i, j in T.Parallel(8, 32):
            scale[i] = X[i, 0] + 1
            spare[0], spare[1] = x[i, j] * scale[i], j
            if spare[0] < 0:
                spare[0] = 0
            Y[i, j] = spare[0] + spare[1]
        T.copy(scale, Scales)
        if reads_after:
            Scales[0] = spare[1]
    return Y, Scales


def test_a_fragments_element_as_a_temporary(device):
    x = torch.randint(-9, 9, (8, 32), device=device).float()
    y, scales = with_temporaries(x, False)
    shifted = torch.nn.functional.pad(x[:, 1:], (0, 1), value=7)
    assert torch.equal(y, (shifted * (x[:, :1] + 1)).relu() + torch.arange(32, device=device))
    assert torch.equal(scales, x[:, 0] + 1)
    with pytest.raises(tile_dsl.ProgramError, match="iterations? of this T.Parallel loop"):
        with_temporaries(x, True)


@tile_dsl.jit
def in_windows(A, B):
    K = T.dynamic("K")
    A: T.Tensor((64, K), T.half)
    B: T.Tensor((K, 64), T.half)
    C, Rows = T.empty((4, 16, 64), T.float32), T.empty((64, 64), T.float32)
    with T.Kernel(1, threads=128):
        a, b, c = T.alloc_shared((64, 32), T.half), T.alloc_shared((32, 64), T.half), T.alloc_fragment((64, 64))
        T.clear(c)
        for k in T.Pipelined(0, K, num_stages=2, step=32):
            T.copy(A[0, k], a)
            T.copy(B[k, 0], b)
            T.gemm(a, b, c)
        for part in range(4):
            for i, j in T.Parallel(16, 64):
                C[part, i, j] = c[part * 16 + i, j]
        for row in range(64):
            for j in T.Parallel(64):
                Rows[63 - row, j] = c[row, j]
    return C, Rows


def test_windows_of_an_accumulator_stay_in_registers(device, backend):
    a, b = torch.randint(-3, 3, (64, 104), device=device).half(), torch.randint(-3, 3, (104, 64), device=device).half()
    c, rows = in_windows(a, b)
    assert torch.equal(c.view(64, 64), a.float() @ b.float()) and torch.equal(rows.flip(0), c.view(64, 64))
    assert backend == "triton" or in_windows.compile(a, b).remarks() == ()


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("dim", [0, 1])
def test_a_shared_tile_too_large_for_the_registers_is_reduced(device, dim):
    @tile_dsl.jit
    def kernel(X: T.Tensor((264, 200), T.int16)):
        Y = T.empty((X.shape[1 - dim],), T.int32)
        with T.Kernel(1, threads=96):
            x, y = T.alloc_shared(X.shape, T.int16), T.alloc_fragment(Y.shape, T.int32)
            T.copy(X, x)
            T.reduce_abssum(x, y, dim=dim)
            T.copy(y, Y)
        return Y

    x = torch.randint(-9, 9, (264, 200), dtype=torch.int16, device=device)
    assert torch.equal(kernel(x), x.abs().sum(dim).int())


@pytest.mark.backends("cpu", "cuda")
def test_a_scheduler_visits_each_tile_once(device):
    @tile_dsl.jit
    def kernel(Y: T.Tensor((3, 5), T.int32)):
        with T.Kernel(4, threads=32) as block:
            tiles = T.PersistentTileScheduler(3, 5, num_workers=4, swizzle_size=2)
            tiles.init(block)
            while tiles.valid():
                Y[tiles.m_idx, tiles.n_idx] = tiles.current_iter * 4 + block
                tiles.next_tile()

    kernel(y := torch.zeros(3, 5, dtype=torch.int32, device=device))
    assert y.tolist() == [[0, 1, 6, 7, 12], [2, 3, 8, 9, 13], [4, 5, 10, 11, 14]]


def test_one_stage_of_a_tile_is_transposed(device):
    @T.prim_func
    def program(X: T.Tensor((2, 12, 16)), Y: T.Tensor((2, 16, 12))):
        with T.Kernel(1):
            stages, turned = T.alloc_shared((2, 12, 16)), T.alloc_shared((16, 12))
            T.copy(X, stages)
            T.transpose(stages[1, :, :], turned)
            T.copy(turned, Y[0, :, :])
            T.transpose(turned, stages[0, :, :])
            T.transpose(stages[0, :, :], Y[1, :, :])

    x, y = torch.randn(2, 12, 16, device=device), torch.zeros(2, 16, 12, device=device)
    tile_dsl.compile(program)(x, y)
    assert torch.equal(y, x[[1, 1]].mT)


def test_a_layout_is_repeated_and_expanded(device):
    layout = T.Layout((2, 4), lambda i, j: [j, i]).repeat(-1, 3).expand(2)

    @T.prim_func
    def program(X: T.Tensor((2, 2, 12)), Y: T.Tensor((2, 2, 12))):
        with T.Kernel(1):
            T.annotate_layout({Y: layout})
            T.copy(X, Y)

    x, y = torch.randn(2, 2, 12, device=device), torch.zeros(2, 2, 12, device=device)
    tile_dsl.compile(program)(x, y)
    assert torch.equal(y.flatten(), x.view(2, 2, 3, 4).permute(0, 2, 3, 1).flatten())
