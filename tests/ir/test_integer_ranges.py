"""Whatever the range analysis claims holds at every point of the loops that it describes."""

from hypothesis import given

from tile_dsl.ir.expr import Var, binary
from tile_dsl.ir.ranges import Ranges

from .integer_programs import nests, seeded


@seeded
@given(nests)
def test_bounds_contain_every_value(nest):
    for term in nest.variables + [nest.term(3) for _ in range(6)]:
        low, high = nest.ranges.bounds(term.expr)
        assert all(low <= term.value(point) <= high for point in nest.points), term.expr


@seeded
@given(nests)
def test_divisor_divides_every_value(nest):
    for term in nest.variables + [nest.term(3) for _ in range(6)]:
        divisor = nest.ranges.divisor(term.expr)
        assert all(term.value(point) % divisor == 0 for point in nest.points), term.expr


@seeded
@given(nests)
def test_a_decided_condition_has_that_value_everywhere(nest):
    for condition in [nest.condition(depth) for depth in (0, 0, 1, 1, 1, 2, 2, 2)]:
        if (decided := nest.ranges.decide(condition.expr)) is not None:
            assert {bool(condition.value(point)) for point in nest.points} == {decided}, condition.expr


@seeded
@given(nests)
def test_an_assumption_serves_only_where_it_holds(nest):
    assumption, conditions = nest.condition(1), [nest.condition(1) for _ in range(6)]
    with nest.ranges.assuming(assumption.expr):
        inside = [nest.ranges.decide(condition.expr) for condition in conditions]
    for condition, decided in zip(conditions, inside, strict=True):
        after = nest.ranges.decide(condition.expr)
        for point in nest.points:
            assert after in (None, condition.value(point))
            assert decided in (None, condition.value(point)) or not assumption.value(point)


def test_a_tile_of_a_run_time_size_starts_inside_it_but_may_end_outside():
    ranges, size = Ranges(), Var("size")
    ranges.bind_size(size)
    block, row = ranges.bind(Var("block"), 0, (size + 63) // 64 - 1), ranges.bind(Var("row"), 0, 63)
    assert ranges.decide(binary("<", block * 64, size)) is True
    assert ranges.decide(binary("<", block * 64 + row, size)) is None
    assert ranges.divisor(block * 64 + row * 8) == 8


def test_what_is_below_a_minimum_is_below_both():
    ranges, (index, size, limit, other) = Ranges(), map(Var, "isno")
    with ranges.assuming(binary("<", index, binary("min", size, limit))):
        assert [ranges.decide(binary("<", index, end)) for end in (size, limit, other)] == [True, True, None]
