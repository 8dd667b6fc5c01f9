"""Sorting, selection, and reductions and scans with the user's own combiner."""

import functools
import math

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tests.faults.kernels import run

pytestmark = pytest.mark.backends("cpu", "emulator", "cuda")


@tile_dsl.jit
def ranked(X, width: int, k: int, largest: bool):
    M, N = T.const("M, N")
    X: T.Tensor((M, N), X.dtype)
    Sorted, From = T.empty((M, width), X.dtype), T.empty((M, width), T.int32)
    Top, Where, Best = T.empty((M, k), X.dtype), T.empty((M, k), T.int64), T.empty((M,), T.int32)
    with T.Kernel(T.ceildiv(M, 4), threads=64) as block:
        x, best = T.alloc_fragment((4, width), X.dtype), T.alloc_fragment((4,), T.int32)
        T.copy(X[block * 4, 0], x)
        T.sort(x, Sorted[block * 4, 0], descending=largest, indices=From[block * 4, 0])
        T.topk(x, Top[block * 4 : block * 4 + 4, :], Where[block * 4 : block * 4 + 4, :], largest=largest)
        (T.argmax if largest else T.argmin)(x, best)
        T.copy(best, Best[block * 4])
    return Sorted, From, Top, Where, Best


@pytest.mark.parametrize(
    ("dtype", "length", "width", "k", "largest"), [(torch.bfloat16, 45, 48, 3, True), (torch.int64, 70, 70, 40, False)]
)
def test_ties_keep_their_order_and_padding_comes_last(device, dtype, length, width, k, largest):
    x = torch.randint(-9, 1, (6, length), device=device).to(dtype)
    x[0] -= 1  # a row in which the padding's 0 would win
    x[1, 3] = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).max
    values, indices, top, where, best = ranked(x, width, k, largest)
    expected, order = x.sort(dim=1, descending=largest, stable=True)
    assert torch.equal(values[:, :length], expected) and torch.equal(indices[:, :length], order.int())
    assert (
        torch.equal(top, expected[:, :k]) and torch.equal(where, order[:, :k]) and torch.equal(best, order[:, 0].int())
    )


def test_nan_comes_after_every_number(device):
    x = torch.tensor([[math.nan, -math.inf, 2, math.nan, 1]] * 2, device=device)
    assert ranked(x, 6, 2, True)[1][1].tolist() == [2, 4, 1, 0, 3, 5]


@tile_dsl.jit
def recurrences(A, B, dim: int, reverse: bool):
    M, N = T.const("M, N")
    A: T.Tensor((M, N), T.float32)
    B: T.Tensor((M, N), T.float32)
    H, Last = T.empty((M, N), T.float32), T.empty(((N, M)[dim],), T.float32)
    with T.Kernel(1, threads=64):
        a, b = T.alloc_fragment((M, N), T.float32), T.alloc_shared((M, N), T.float32)
        gain, last = T.alloc_fragment(Last.shape, T.float32), T.alloc_fragment(Last.shape, T.float32)
        T.copy(A, a)
        T.copy(B, b)

        def then(a1, b1, a2, b2):
            return a1 * a2, b1 * a2 + b2

        T.reduce((a, b), (gain, last), then, dim=dim)
        T.scan((a, b), (a, b), then, dim=dim, reverse=reverse)
        T.copy(b, H)
        T.copy(last, Last)
    return H, Last


@pytest.mark.parametrize(("shape", "dim", "reverse"), [((3, 75), 1, False), ((37, 5), 0, True)])
def test_a_combiner_that_does_not_commute(device, shape, dim, reverse):
    a, b = torch.randint(0, 2, shape, device=device) * 2.0 - 1, torch.randint(-9, 9, shape, device=device).float()

    def states(a, b):
        found = [torch.zeros_like(a.select(dim, 0))]
        for gain, term in zip(a.unbind(dim), b.unbind(dim), strict=True):
            found.append(found[-1] * gain + term)
        return torch.stack(found[1:], dim)

    h, last = recurrences(a, b, dim, reverse)
    assert torch.equal(h, states(a.flip(dim), b.flip(dim)).flip(dim) if reverse else states(a, b))
    assert torch.equal(last, states(a, b).select(dim, -1))


@tile_dsl.jit
def bits_and_locals(X: T.Tensor((8, 20), T.int32)):
    Y = T.empty((4, 8), T.int32)
    with T.Kernel(1, threads=32):
        x, odd = T.alloc_fragment((8, 20), T.int32), T.alloc_fragment((8,), T.int32)
        some = T.alloc_reducer((8,), T.int32, op="bitor")
        T.copy(X, x)
        T.fill(odd, 5)
        T.reduce_bitxor(x, odd, clear=False)
        T.copy(odd, Y[0, :])
        T.reducer_init(some)
        for i, j in T.Parallel(8, 20):
            T.reducer_update(some[i], x[i, j])
        T.finalize_reducer(some, Y[1, :])
        thread, own, result = T.get_thread_binding(), T.alloc_local((20,), T.int32), T.alloc_local((2,), T.int32)
        T.copy(X[thread, :], own)
        T.reduce_bitand(own, result[0:1])
        T.reduce_absmax(own, result[1:2])
        Y[2, thread], Y[3, thread] = result[0], result[1]
    return Y


def test_bitwise_reductions_and_those_of_local_buffers(device):
    x = (1 << torch.randint(0, 30, (8, 20), device=device, dtype=torch.int32)) | 6
    odd, some, every = torch.full_like(x[:, 0], 5), x[:, 0] * 0, x[:, 0]
    for column in x.T:
        odd, some, every = odd ^ column, some | column, every & column
    assert torch.equal(bits_and_locals(x), torch.stack([odd, some, every, x.amax(1)]))


_LOADED = "x = T.alloc_shared((3, 4, 8), T.int32)\nT.copy(X, x)\n"


def test_dim_means_the_line_that_a_slice_has(device):
    x = torch.randperm(96, dtype=torch.int32).view(3, 4, 8)
    body = "T.sort(x[0, :, 1])\nT.cumsum(x[1, 2, :])\nT.scan(x[:, 3, 5], x[:, 3, 5], max)\nT.copy(x, X)"
    found = run(_LOADED + body, device, X=x)
    x[0, :, 1], x[1, 2] = x[0, :, 1].sort()[0], x[1, 2].cumsum(0)
    x[:, 3, 5] = x[:, 3, 5].cummax(0)[0]
    assert torch.equal(found, x)
    with pytest.raises(tile_dsl.TileError, match="may or may not count"):
        run(_LOADED + "T.sort(x[1, :, :], dim=1)", device, X=x)


def test_a_reduction_lays_its_result_out_from_an_origin(device):
    x = torch.randperm(96, dtype=torch.int32).view(3, 4, 8)
    body = "T.argmax(x, Y[0, 0])\nT.reduce(x, Y[3, 0], min)\nT.reduce_bitor(x[1, :, :], Y[6, 0], dim=2)"
    found = run(_LOADED + body, device, X=x, Y=torch.zeros(7, 4, dtype=torch.int32))
    bits = functools.reduce(torch.bitwise_or, x[1].unbind(1))
    assert torch.equal(found, torch.cat([x.argmax(2), x.amin(2), bits[None]]).int())


def test_padding_stays_last_in_a_top_k_of_chunks(device):
    body = """
        x, best = T.alloc_fragment((2, 32), T.float32), T.alloc_shared((2, 16), T.float32)
        for chunk in range(4):
            T.copy(X[0, chunk * 32], x)
            T.topk(x, best[:, chunk * 4 : chunk * 4 + 4])
        T.topk(best, Y)
    """
    x = -1 - torch.rand(2, 66)
    assert torch.equal(run(body, device, X=x, Y=torch.zeros(2, 4)), x.topk(4)[0])


def test_a_conditional_chooses_between_tuples(device):
    body = """
        x, at = T.alloc_shared((32,), T.float32), T.alloc_shared((32,), T.int32)
        for i in T.Parallel(32):
            x[i], at[i] = (X[i], i) if i < 30 else (T.atomic_add(Y[2], 1, return_prev=True) * 0, 0)
        T.reduce((x, at), (Y[0], Y[1]), lambda a, i, b, j: (b, j) if b > a else (a, i))
    """
    x = torch.rand(30)
    assert run(body, device, X=x, Y=torch.zeros(3)).tolist() == [x.max(), x.argmax(), 2]


def test_a_reduction_by_name_passes_nan_on(device):
    body = "x, y = T.alloc_fragment((2, 8), T.float32), T.alloc_fragment((2,), T.float32)\nT.copy(X, x)\n"
    x = torch.ones(2, 8).index_put_((torch.tensor(0), torch.tensor(3)), torch.tensor(math.nan))
    found = run(body + 'T.reduce(x, y, "max", 1, True, 1, True)\nT.copy(y, Y)', device, X=x, Y=torch.zeros(2))
    assert found.isnan().tolist() == [True, False]
