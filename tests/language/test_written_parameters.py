"""An eager-style kernel's schema says which tensors it writes, whichever function of the language writes them."""

import pytest

from tests.language.snippets import run_cell

KERNEL = """
@tile_dsl.jit
def kernel(A):
    A: T.Tensor((64, 64), "float32")
    with T.Kernel(1):
        tile = T.alloc_shared((64, 64))
        T.clear(tile)
        {}
"""


@pytest.mark.parametrize(
    ("line", "writes"),
    [
        ("T.tma_copy(tile, A)", True),
        ("T.async_copy(tile, dst=A[0, 0])", True),
        ("T.async_copy(A, tile)", False),
        ("T.transpose(tile, A)", True),
        ('T.call_extern("handle", "f", T.address_of(A[0, 0]))', True),
        ('T.call_extern("handle", "f", A.data)', True),
        ('T.call_extern("handle", "f", T.access_ptr(A, "w"))', True),
        ('T.call_extern("handle", "f", T.access_ptr(A, access_type="rw"))', True),
        ('T.call_extern("handle", "f", T.access_ptr(A), A[0, 0])', False),
        ("T.ptx_cp_async(T.address_of(tile[0, 0]), T.address_of(A[0, 0]), 4)", False),
    ],
)
def test_copies_by_hand_and_addresses_are_seen(line, writes):
    kernel = run_cell(KERNEL.format(line))["kernel"]
    kernel.get_tir()
    assert kernel.op._schema.is_mutable == writes


ALIASED = """
@T.macro
def move(pair):
    T.copy(pair[0], pair[1])

@T.macro
def bump(number: T.Ref):
    number += 1

@tile_dsl.jit
def kernel(A: T.Tensor(8), B: T.Tensor(8)):
    with T.Kernel(1):
        a, b = T.alloc_shared(8), T.alloc_shared(8)
        T.clear(a), T.clear(b)
        {}
"""


@pytest.mark.parametrize(
    "lines",
    [
        "for x, y in ((A, a), (b, B)): T.copy(x, y)",
        "for x, y in zip((A, b), [a, B]): T.copy(x, y)",
        "for k, (x, y) in enumerate(zip((A, b), (a, B))): T.copy(x, y)",
        "pairs = [(A, a), (b, B)]|for pair in reversed(pairs): T.copy(*pair)",
        "for pair in [(x, y) for x, y in ((A, a), (b, B))]: move(pair)",
        "for name, (x, y) in {'in': (A, a), 'out': (b, B)}.items(): T.copy(x, y)",
        "both = A, B|T.copy(both[0], both[-1])",
        "both = {'in': A, 'out': B}|T.copy(both['in'], both['out'])",
        "both = A, B|x, y = both|y[0] = x[0]",
        "for x in (A, B): T.copy(x, a)|for x in (B, b): T.clear(x)",
        "for x in (a, B): pass|T.clear(x)",
        "first, *others = a, B|T.copy(A, others[0])",
        "v = T.alloc_var(T.float32)|v = A[0]|bump(v)|B[0] = v",
    ],
)
def test_only_the_written_one_of_two_aliased_tensors_is_marked(lines):
    kernel = run_cell(ALIASED.format(lines.replace("|", "\n        ")))["kernel"]
    kernel.get_tir()
    assert [argument.name for argument in kernel.op._schema.arguments if argument.alias_info] == ["B"]
