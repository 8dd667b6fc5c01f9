"""The launcher's own arithmetic and checks, against plain Python. Nothing here compiles a kernel."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tile_dsl.ir.dtypes import float32, int8, int64, uint8, uint16
from tile_dsl.ir.errors import TileError
from tile_dsl.ir.expr import INTEGER_OPERATIONS, Buffer, Var, as_expr, binary, cast, select
from tile_dsl.ir.stmt import Launch, Program, Store
from tile_dsl.runtime import _launcher
from tile_dsl.runtime.plan import PlanEncoder

ZERO, ONE = as_expr(0), as_expr(1)


class Assumed(Exception):
    """Carries out the assumptions for which the launcher asked for a build."""


def report_assumptions(*assumptions):
    raise Assumed(*assumptions)


def launcher(parameters, symbols=(), outputs=(), written=(), blocks=ZERO):
    body = tuple(Store(buffer, (ZERO,) * len(buffer.shape), cast(ONE, buffer.dtype)) for buffer in written)
    launch = Launch((Var("block"),), (blocks,), Var("thread"), 32, body)
    placement = SimpleNamespace(
        allocate=lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype),
        load=report_assumptions,
        allows_tf32=None,
        counts_bytes=False,
        needs_long_indices=lambda *_: False,
        ordinal=-1,
    )
    program = Program("probe", tuple(parameters), tuple(symbols), (launch,), outputs)
    return _launcher.Launcher(PlanEncoder(program).signature(), lambda *_: placement)


def any_matrix(name, dtype=float32):
    symbols = tuple(Var(f"{name}{index}", int64) for index in range(4))
    return Buffer(name, symbols[:2], dtype, "global", symbols[2:]), symbols


def test_sizes_are_computed_as_python_would():
    a, b = Var("a", int64), Var("b", int64)
    operations = {op: function for op, function in INTEGER_OPERATIONS.items() if op not in ("and", "or", "<<", ">>")}
    cases = [(binary(op, a, b), function) for op, function in operations.items()] + [
        (binary("<<", a, binary("&", b, 3)), lambda x, y: x << (y & 3)),
        (binary(">>", a, binary("&", b, 3)), lambda x, y: x >> (y & 3)),
        (cast(a * 37, int8), lambda x, y: int8.wrap(x * 37)),
        (cast(a, uint8) * cast(b, uint8), lambda x, y: x * y % 256),
        (cast(a, uint16), lambda x, y: x % 65536),
        (select(binary("or", binary("<", a, 0), binary("==", b, 5)), a, b), lambda x, y: x if x < 0 or y == 5 else y),
    ]
    # Each result comes back as the size of an empty output.
    shapes = [(cast(expr, int64) + 10_000, ZERO) for expr, _ in cases]
    outputs = [Buffer("y", shape, float32, "global", (ONE, ONE)) for shape in shapes]
    launch = launcher([a, b, *outputs], outputs=tuple(range(2, 2 + len(outputs))))
    for x, y in itertools.product([-36, -7, -1, 0, 1, 2, 5, 36], repeat=2):
        assert [len(output) - 10_000 for output in launch(x, y)] == [int(function(x, y)) for _, function in cases]


def test_sizes_that_overflow_or_are_negative_are_refused():
    a = Var("a", int64)
    launch = launcher([a, Buffer("y", (a * a * a,), float32, "global", (ONE,))], outputs=(1,))
    for value, message in [(2**22, "does not fit 64 bits"), (-2, r"`y` would have shape \(-8,\)")]:
        with pytest.raises(TileError, match=message):
            launch(value)
    for value, message in [(2**63, "does not fit int64"), (1.0, "got float"), (torch.tensor(1), "got Tensor")]:
        with pytest.raises(TileError, match=f"`a` .*{message}"):
            launch(value)


def test_written_tensors_that_share_an_element_are_always_refused():
    (x, x_symbols), (y, y_symbols) = any_matrix("x"), any_matrix("y")
    launch = launcher([x, y], x_symbols + y_symbols, written=[x, y])
    generator, positions = random.Random(0), torch.arange(200.0)
    accepted = 0
    for _ in range(3000):
        views = [
            positions.as_strided(
                generator.choices(range(1, 5), k=2), generator.choices([0, 1, 2, 3, 8, 16], k=2), generator.randrange(9)
            )
            for _ in range(2)
        ]
        elements = [element for view in views for element in view.flatten().tolist()]
        try:
            launch(*views)
        except TileError:
            continue
        accepted += 1
        assert len(set(elements)) == len(elements), [(v.shape, v.stride(), v.storage_offset()) for v in views]
    assert accepted > 300


def test_assumptions_describe_the_tensor():
    x, symbols = any_matrix("x", int8)
    launch = launcher([x], symbols, blocks=ONE)

    def assumed(sizes, strides, offset=0):
        with pytest.raises(Assumed) as caught:
            launch(memory.as_strided(sizes, strides, offset))
        (aligned,), wide, *_ = caught.value.args
        return " ".join(["aligned"] * aligned + ["wide"] * wide)

    memory = torch.empty(2**31 + 64, dtype=torch.int8)
    assert assumed((4, 20), (32, 1)) == assumed((4, 20), (32, 1), 16) == "aligned"
    assert assumed((1, 20), (7, 1)) == assumed((4, 1), (32, 5)) == "aligned"
    assert assumed((4, 20), (32, 1), 8) == assumed((4, 20), (24, 1)) == assumed((4, 8), (32, 2)) == ""
    assert assumed((4, 20), (0, 1)) == assumed((0, 20), (32, 1)) == ""
    assert assumed((2, 15), (2**31 - 16, 1)) == "aligned"
    assert assumed((2, 16), (2**31 - 16, 1)) == "aligned wide"


def test_tensors_without_plain_memory_are_refused():
    x, symbols = any_matrix("x")
    launch = launcher([x], symbols)
    with FakeTensorMode():
        fake = torch.ones(2, 2)
    for tensor in (torch.ones(2, 2, device="meta"), torch.eye(2).to_sparse(), fake, torch._efficientzerotensor(2, 2)):
        with pytest.raises(TileError, match="`x` has no plain memory"):
            launch(tensor)
    with pytest.raises(TileError, match="takes 1 argument, but got 2"):
        launch(torch.ones(2, 2), 1)
