"""Layouts, held against tables of who holds what."""

import itertools
import math
from collections import defaultdict

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tile_dsl.backends.cuda.layout.access import Access, fragment_layout, is_served, loop_layout
from tile_dsl.backends.cuda.layout.algebra import Layout, Mode, coalesced, prime_modes, register_tiled, replicated
from tile_dsl.backends.cuda.layout.shared import SharedLayout
from tile_dsl.ir.dtypes import float16, float32, float64, int8
from tile_dsl.ir.evaluate import evaluate
from tile_dsl.ir.expr import Var, as_expr, tile_buffer
from tile_dsl.ir.stmt import Parallel

from .integer_programs import seeded

quick = settings(seeded, max_examples=120)
randoms = st.randoms(use_true_random=True)
i, j = Var("i"), Var("j")
PATTERNS = [(i, j), (i, j), (j, i), (i,), (j,), (i, j + 2), (i, j * 2), (i, j // 2), (i % 2, j), (i, as_expr(0))]


def any_layout(rng, rank=2):
    """Digits dealt to threads and registers in any order, with copies and padding at times."""
    modes, shape = [Mode(rng.choice([1, 1, 2, 3]))], []
    for axis in range(rank):
        stride = 1
        for size in rng.choices([2, 2, 3, 4], k=rng.randint(1, 4 - rank // 2 - rank // 3)):
            modes.append(Mode(size, axis, stride))
            stride *= size
        shape.append(stride - (rng.random() < 0.25))
    rng.shuffle(modes)
    cut = rng.randint(0, len(modes))
    return Layout.of(shape, modes[:cut], modes[cut:])


def counted(modes, rank):
    """The offset of each thread or register, by counting through the digits."""
    for digits in itertools.product(*(range(mode.size) for mode in reversed(modes))):
        pairs = list(zip(reversed(modes), digits, strict=True))
        yield [sum(digit * mode.stride for mode, digit in pairs if mode.axis == axis) for axis in range(rank)]


def table(layout):
    """The element at each (thread, register) that is not padding."""
    threads, registers = (list(counted(modes, len(layout.shape))) for modes in (layout.threads, layout.registers))
    elements = {
        (thread, register): tuple(map(sum, zip(first, second, strict=True)))
        for thread, first in enumerate(threads)
        for register, second in enumerate(registers)
    }
    return {place: at for place, at in elements.items() if all(map(int.__lt__, at, layout.shape))}


def holders(layout):
    result = defaultdict(set)
    for (thread, _), element in table(layout).items():
        result[element].add(thread)
    return result


def assert_holds_everything(layout):
    threads = holders(layout)
    assert layout.is_valid and len(threads) == math.prod(layout.shape)
    assert {len(own) for own in threads.values()} == {layout.replicas}
    assert len(table(layout)) == len(threads) * layout.replicas


@quick
@given(randoms)
def test_element_and_register_are_inverses_and_one_replica_leads(rng):
    layout = any_layout(rng, rng.randint(1, 3))
    assert_holds_everything(layout)
    for (thread, register), element in table(layout).items():
        assert layout.element(thread, register) == element and layout.register(element) == register
    assert all(sum(layout.replica(thread) == 0 for thread in own) == 1 for own in holders(layout).values())


@quick
@given(randoms)
def test_splitting_digits_gives_an_equal_layout(rng):
    layout = any_layout(rng)
    split = Layout(layout.shape, tuple(prime_modes(layout.threads)), tuple(prime_modes(layout.registers)))
    assert table(split) == table(layout)
    assert Layout.of(split.shape, split.threads, split.registers) == layout


@quick
@given(randoms)
def test_a_reduced_element_is_held_by_every_thread_that_held_a_term(rng):
    layout = any_layout(rng, rng.randint(2, 3))
    axis = rng.randrange(len(layout.shape))
    reduced = layout.without_axis(axis)
    assert_holds_everything(reduced)
    after = holders(reduced)
    assert all(own <= after[at[:axis] + at[axis + 1 :]] for at, own in holders(layout).items())


@quick
@given(st.integers(1, 40), st.integers(1, 70), st.sampled_from([32, 33, 96, 100, 128]), st.sampled_from([1, 2, 8]))
def test_chosen_layouts_cover_any_shape_with_any_threads(rows, columns, threads, vector):
    shape = rows, columns
    for layout in (
        coalesced(shape, threads, rows % 2, vector),
        register_tiled(shape, threads, (vector > 1, rows % 2 == 0)),
    ):
        assert layout.thread_count == threads
        assert_holds_everything(layout)
    assert_holds_everything(replicated((rows % 3 + 1, columns % 4 + 1), threads))


def truly_serves(layout, access, held):
    """Each iteration's thread has the element, in a register that does not depend on the thread."""
    registers = {(thread, element): register for (thread, register), element in table(held).items()}
    used, writers = defaultdict(set), defaultdict(set)
    for (thread, iteration), point in table(layout).items():
        element = tuple(evaluate(index, {i: point[0], j: point[1]}) for index in access.indices)
        used[iteration].add(registers.get((thread, element)))
        writers[element].add(thread)
    owners = holders(held)
    reaches_copies = all(threads == owners[element] for element, threads in writers.items())
    return all(len(own) == 1 and None not in own for own in used.values()) and (reaches_copies or not access.writes)


@seeded
@given(randoms)
def test_an_access_counts_as_served_only_if_it_is(rng):
    layout, indices = any_layout(rng), rng.choice(PATTERNS)
    loop = Parallel((i, j), tuple(map(as_expr, layout.shape)), ())
    points = np.indices(layout.shape)
    shape = [int(np.max(evaluate(index, {i: points[0], j: points[1]}))) + 1 for index in indices]
    writes = indices in ((i, j), (j, i), (i, j + 2), (i, j * 2)) and rng.random() < 0.5
    access = Access(tile_buffer("f", shape, float32, "fragment"), indices, writes, {})
    other = coalesced(tuple(shape), layout.thread_count, rng.randrange(len(shape)), 1)
    pairs = [
        (layout, fragment_layout(loop, layout, access)),
        (layout, other),
        (loop_layout(loop, access, other), other),
    ]
    for own, held in pairs:
        if own and held and is_served(loop, own, access, held):
            assert_holds_everything(own)
            assert_holds_everything(held)
            assert truly_serves(own, access, held)


@quick
@given(randoms)
def test_straight_transposed_and_broadcast_reads_stay_in_registers(rng):
    layout, axes = any_layout(rng), rng.choice([(0, 1), (1, 0), (0,), (1,)])
    loop = Parallel((i, j), tuple(map(as_expr, layout.shape)), ())
    fragment = tile_buffer("f", [layout.shape[axis] for axis in axes], float32, "fragment")
    access = Access(fragment, tuple(loop.vars[axis] for axis in axes), False, {})
    held = fragment_layout(loop, layout, access)
    assert is_served(loop, layout, access, held) and truly_serves(layout, access, held)
    assert len(axes) == 1 or loop_layout(loop, access, held) == layout


@quick
@given(
    st.sampled_from([1, 3, 8, 12, 16, 64]),
    st.sampled_from([1, 7, 8, 16, 24, 32, 48, 64, 96, 128]),
    st.sampled_from([int8, float16, float32, float64]),
)
def test_a_shared_tile_is_its_panels_under_the_hardware_swizzle(rows, columns, dtype):
    layout = SharedLayout.of(tile_buffer("s", [rows, columns], dtype, "shared"))
    point = dict(zip((i, j), np.indices((rows, columns)), strict=True))
    plain, actual = (evaluate(offset, point) * dtype.bytes for offset in (layout.place(i, j), layout.offset((i, j))))
    assert sorted(actual.ravel()) == list(range(0, rows * columns * dtype.bytes, dtype.bytes))
    assert layout.bytes > actual.max() and layout.bytes % layout.alignment == 0
    # TMA and wgmma flip address bits 4 and up by bits 7 and up, as many as a panel has 16-byte chunks.
    chunks = max(layout.swizzle // 16, 1)
    assert (actual == plain ^ (plain >> 7) % chunks << 4).all()
