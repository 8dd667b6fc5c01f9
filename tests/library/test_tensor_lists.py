"""Parameters that are lists of tensors."""

import pytest
import torch
from torch.testing import assert_close

import tile_dsl
import tile_dsl.language as T
from tile_dsl import TileError


@tile_dsl.jit
def add_(Totals, Terms, chunk: int = 32):
    Totals: T.TensorList(Totals.dtype)
    Terms: T.TensorList(Totals.dtype, like=Totals)
    with T.Kernel(Totals.chunks(chunk), threads=32) as block:
        index, start = Totals.locate(block, chunk)
        for i in T.Parallel(chunk):
            Totals[index][start + i] += Terms[index][start + i]


@tile_dsl.jit(reference=lambda Tensors: torch.stack([tensor.square().sum() for tensor in Tensors]))
def squared_norms(Tensors: T.TensorList(T.float32)):
    Norms = T.empty(Tensors.count, T.float32)
    with T.Kernel(Tensors.count, threads=1) as index:
        Tensor, total = Tensors[index], T.alloc_var(T.float32, init=0)
        for i in range(Tensor.shape[0]):
            total += Tensor[i] * Tensor[i]
        Norms[index] = total
    return Norms


@tile_dsl.jit
def gathered(Matrices: T.TensorList(T.float16, shape=(16, 32)), index: T.int32):
    Y = T.empty((16, 32), T.float16)
    with T.Kernel(1):
        tile = T.alloc_shared((16, 32), T.float16)
        T.copy(Matrices[index], tile)
        T.copy(tile, Y)
    return Y


def test_each_element_of_each_tensor_is_reached_once(device):
    for sizes in ([], [0], [32, 32], [31, 1, 0, 0, 33, 64, 95, 1], torch.randint(100, (50,)).tolist()):
        memory = torch.randn(2 * sum(sizes) + 1, device=device)
        totals, expected = [part[: len(part) // 2] for part in memory[1:].split([2 * n for n in sizes])], memory.clone()
        terms = [torch.randn(size, device=device) for size in sizes]
        for part, term in zip(expected[1:].split([2 * n for n in sizes]), terms, strict=True):
            part[: len(term)] += term
        add_(totals, terms)
        assert torch.equal(memory, expected)


def test_nothing_is_read_past_a_tensor_at_an_address(device):
    @tile_dsl.jit
    def padded(Tensors: T.TensorList(T.float32)):
        Y = T.empty((Tensors.count, 1024), T.float32)
        with T.Kernel(Tensors.count, threads=128) as index:
            Tensor = Tensors[index]
            for i in T.Parallel(1024):
                Y[index, i] = Tensor[i]
        return Y

    assert padded([torch.ones(0, device=device), torch.ones(3, device=device)]).sum(1).tolist() == [0, 3]


def test_tensors_of_any_layout_are_updated_and_their_versions_advance(device):
    totals = [torch.randn(3, 5, device=device).T, torch.randn(8, device=device)[::2], torch.randn(2, device=device)]
    terms = [torch.randn(5, 3, device=device), torch.ones(1, device=device).expand(4), torch.randn(2, device=device)]
    expected = [total + term for total, term in zip(totals, terms, strict=True)]
    add_(tuple(totals), terms)
    assert_close(totals, expected)
    assert all(total._version for total in totals) and not any(term._version for term in terms)


def test_one_variant_serves_every_length(monkeypatch):
    add_([torch.ones(3)], [torch.ones(3)])
    monkeypatch.setattr(tile_dsl.jit.__globals__["JITKernel"], "_of", None)
    add_(totals := [torch.ones(9, 2), torch.ones(1)], [torch.ones(9, 2), torch.ones(1)])
    assert totals[0].sum() == 36


def test_a_list_has_gradients_and_may_size_an_output():
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((3, 2), (), (40,))]
    for function in (squared_norms, torch.compile(squared_norms, backend="aot_eager", fullgraph=True)):
        norms = function(tensors)
        assert_close(norms, torch.stack([tensor.square().sum() for tensor in tensors]))
        assert_close(torch.autograd.grad(norms.sum(), tensors), [2 * tensor for tensor in tensors])


def test_gradients_pass_through_a_written_list():
    def function(a, b, c):
        totals = [a * 2, (b * 3)[1:]]
        add_(totals, [c, c[:2]])
        return totals

    add_.backward(lambda of_totals: (of_totals, of_totals))
    assert torch.autograd.gradcheck(function, [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in "abc"])


def test_tensors_of_a_declared_shape_are_copied_as_tiles(device):
    unaligned = torch.randn(16 * 32 + 1, device=device).half()[1:].view(16, 32)
    matrices = [torch.randn(16, 32, device=device).half(), unaligned]
    assert_close([gathered(matrices, index) for index in range(2)], matrices)


def test_an_index_past_a_list_of_shaped_tensors_is_refused():
    with pytest.raises(TileError, match="an index is outside `Matrices`"):
        gathered([torch.ones(16, 32).half()], 1)


X, Y = torch.ones(4), torch.ones(4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: add_(X, [Y]), "`Totals` of `add_` must be a list of tensors"),
        (lambda: add_([X], [None]), r"`Terms\[0\]` of `add_` must be a tensor, not None"),
        (lambda: add_([X], [Y, Y]), "`Terms` has 2 tensors, but `Totals` has 1"),
        (lambda: add_([X], [Y[:3]]), r"`Terms\[0\]` has shape \(3,\), not \(4,\)"),
        (lambda: add_([X, Y.half()], [Y, Y]), r"`Totals\[1\]` is torch.float16"),
        (lambda: add_([X], [Y.to("meta")]), "on one device"),
        (lambda: add_([X, X[1:]], [Y, Y[1:]]), r"`Totals\[0\]` and `Totals\[1\]` share memory"),
        (lambda: add_([X[:2]], [X[1:3]]), "share memory"),
        (lambda: add_([X[:1].expand(4)], [Y]), "share memory"),
        (lambda: gathered([X.half()], 0), r"`Matrices\[0\]` has shape \(4,\), not \(16, 32\)"),
        (lambda: tile_dsl.autotune(configs=[{"chunk": 32}])(add_), "cannot be tuned"),
    ],
)
def test_a_wrong_list_is_named(call, message):
    with pytest.raises(TileError, match=message):
        call()
    assert X.tolist() == [1] * 4


@tile_dsl.jit
def increment(Values):
    Values: T.TensorList(T.float32)
    with T.Kernel(Values.chunks(64), threads=64) as block:
        index, start = Values.locate(block, 64)
        Value = Values[index]
        for i in T.Parallel(64):
            Value[start + i] += 1


def test_written_views_may_interleave_but_not_overlap():
    x = torch.zeros(4, 6)
    increment([x[:, :3], x[:, 3:]])
    assert torch.equal(x, torch.ones(4, 6))
    for views in ([x[:, :4], x[:, 3:]], [x[2], x[:, 1:3]]):
        with pytest.raises(tile_dsl.TileError, match="share memory"):
            increment(views)
    assert torch.equal(x, torch.ones(4, 6))
