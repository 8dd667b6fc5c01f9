"""Fits a formula to one call's sizes and strides, and brings its reductions into the forms that launches want."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from tile_dsl.formulas.graph import integers
from tile_dsl.formulas.graph.arithmetic import (
    add,
    bounds_of,
    compare,
    factors,
    function,
    is_positive,
    load,
    masked,
    multiply,
    product,
    reciprocal,
    stored,
    subtract,
    where,
    zero,
)
from tile_dsl.formulas.graph.formula import SHORT_WINDOW, Formula, Store, filling, spelled, storing, without
from tile_dsl.formulas.graph.nodes import (
    FALSE,
    ONE,
    REAL,
    TRUE,
    ZERO,
    Index,
    Load,
    Node,
    Reduce,
    Tensor,
    conjuncts,
    const,
    fresh_names,
    is_static,
    loads_in,
    make,
    walk,
)
from tile_dsl.formulas.graph.reductions import combine, guarded, identity, is_matmul, reduction
from tile_dsl.formulas.graph.rewriting import Rewrite, rebuilt, replacing, started, substituting
from tile_dsl.formulas.graph.sizes import Sizes
from tile_dsl.formulas.schedule.layouts import linear_tests, outer_reductions, untiled_in
from tile_dsl.formulas.schedule.matmuls import inner_matmuls, sides_of
from tile_dsl.ir.dtypes import boolean

_VECTOR = 8  # elements
_MOST_UNROLLED, _MOST_UNROLLED_OF_WINDOWS, _LEAST_MATMUL = 8, 64, 32  # terms of a reduction


def _rewritten(formula: Formula, visit: Rewrite) -> Formula:
    def each(nodes: tuple[Any, ...]) -> Any:
        return tuple(map(visit, nodes))

    stores = []
    for store in formula.stores:
        previous, target = each((store.previous, store.target))
        stores.append(replace(store.fresh().rewritten(visit), previous=previous, target=target))
    changed = {name: each(getattr(formula, name)) for name in ("parameters", "outputs", "written")}
    return replace(formula, stores=tuple(stores), **changed)


@cache
def _up_to(most: int) -> Callable[[int], int | None]:
    return lambda length: length if length <= most else None


def _digits(formula: Formula) -> Iterator[tuple[Node, int]]:
    """The size that ends `j`, and 64, of a store at `64 * i + j`: only that size keeps the iterations apart."""
    for subscript in (subscript for store in formula.stores for subscript in store.subscripts):
        steps = {atoms[0]: abs(c) for atoms, c in integers.terms(subscript).items() if len(atoms) == 1}
        for index, step in steps.items():
            greater = [other // step for other in steps.values() if other > step]
            if isinstance(index, Index) and index.stop.op == "size" and len(subscript.uses) > 1:
                yield index.stop, min(greater, default=1)


def with_sizes_joined(formula: Formula, sizes: Sizes) -> Formula:
    """Equal axes that one subscript runs along get one size. Those of short windows and digits become constants."""
    alike: dict[Node, list[Node]] = defaultdict(list)
    for store in map(Store.canonical, formula.stores):
        accesses = [(each.tensor, each.subscripts) for each in loads_in(store.roots)]
        for tensor, subscripts in (*accesses, (store.target, store.subscripts)):
            for subscript, size in zip(subscripts, tensor.shape, strict=True):
                ends = [*integers.arms("least", subscript.stop), size] if isinstance(subscript, Index) else [size]
                alike[subscript] += [end for end in ends if end.op == "size" and subscript.uses]
    leaders: dict[Node, Node] = {}

    def leader(size: Node) -> Node:
        return leader(leaders[size]) if size in leaders else size

    for group in alike.values():
        for pair in itertools.combinations(dict.fromkeys(group), 2):
            first, second = sorted(map(leader, pair), key=lambda size: (size not in formula.names, size.label))
            if first is not second and sizes.holds(compare("==", first, second)):
                leaders[second] = first
    lengths = {leader(size): sizes.ask(_up_to(SHORT_WINDOW), size) for size in formula.windows}
    lengths |= {leader(size): found for size, step in _digits(formula) if (found := sizes.ask(_up_to(step), size))}
    values = {size: leader(size) for size in (*leaders, *lengths)}
    values = {size: const(length) if (length := lengths.get(first)) else first for size, first in values.items()}
    return _rewritten(formula, substituting(values))


def with_offsets_aligned(formula: Formula, sizes: Sizes) -> Formula:
    """Where `X[i, half + j]` starts at a whole vector, `half` is spelled so that the compiler sees that."""
    places = [store.subscripts for store in formula.stores] + [x.subscripts for s in formula.stores for x in s.loads]
    aligned: dict[Node, Node] = {}
    for last in (subscripts[-1] for subscripts in places if subscripts and len(subscripts[-1].uses) == 1):
        step, offset = integers.coefficient(last, *last.uses) or (ZERO, ZERO)
        if step is not ONE or offset.op != "//" or not is_static(offset):
            continue
        if sizes.holds(compare("==", integers.mod(offset, _VECTOR), 0)):
            aligned[offset] = integers.times(integers.floordiv(offset, _VECTOR), _VECTOR)
    return _rewritten(formula, replacing(aligned.get)) if aligned else formula


def with_tensors_renamed(formula: Formula) -> Formula:
    def renamed(node: Node) -> Node:
        if not isinstance(node, Tensor):
            return node
        return make(Tensor, "tensor", node.shape, node.dtype, node.label._replace(name=spelled(node.name)))

    if all(spelled(name) == name for name in formula.tensor_names):
        return formula
    return replace(
        _rewritten(formula, replacing(lambda _: None, renamed)), given=frozenset(map(spelled, formula.given))
    )


def with_axes_permuted(formula: Formula, orders: Mapping[str, tuple[int, ...]]) -> Formula:
    """For inputs that the launch is given as views with their axes in these orders."""

    def permuted(node: Node) -> Node:
        tensor = node.tensor if isinstance(node, Load) else node
        if not isinstance(tensor, Tensor) or tensor.name not in orders:
            return node
        order = orders[tensor.name]
        if isinstance(node, Load):  # its tensor has been visited already
            return load(tensor, [node.subscripts[axis] for axis in order])
        return tensor.with_args(tensor.shape[axis] for axis in order)

    return _rewritten(formula, replacing(lambda _: None, permuted)) if orders else formula


def with_reductions_settled(formula: Formula, is_approximate: bool) -> Formula:
    stores = [store.canonical() for store in formula.stores]
    for rule in (
        _unrolled,
        _assuming,
        started,
        *[_factored, _regrouped, _unmasked] * is_approximate,
        _unscaled,
        _by_reciprocal,
        *[_in_base_two] * is_approximate,
    ):
        stores = [store.rewritten(replacing(lambda _: None, rule)) for store in stores]
    return replace(formula, stores=tuple(_with_loops_apart(_with_rows_freed(store)) for store in stores))


def _with_loops_apart(store: Store) -> Store:
    """Sums around matmuls that run through different tiles are stored. Each then joins the launch that has its loop."""
    sums = [node for node in outer_reductions([store]) if node.op == "sum"]
    sums = [node for node in sums if any(inner_matmuls(node, [index]) for index in node.uses)]
    if len(set(map(linear_tests, sums))) < 2 or not all(storing(node, "", REAL) for node in sums):
        return store
    return store.rewritten(replacing({node: stored(node) for node in sums}.get))


def _with_rows_freed(store: Store) -> Store:
    """A matmul whose rows are summed over needs a launch in which they are not. Its results for each row are stored."""
    changes: dict[Node, Node] = {}
    for node in outer_reductions([store]):
        indices, condition, body = node.opened
        free = node.uses - untiled_in([store])
        pairs = itertools.permutations(free, 2)
        if any(sides_of(node, [a], [b]) for a, b in pairs) or any(inner_matmuls(node, [index]) for index in free):
            continue
        sums = [inner for inner in walk([body]) if isinstance(inner, Reduce)]
        rows = [
            at
            for at, row in enumerate(indices)
            if any(
                sides_of(inner, [row], [column])
                for inner in sums
                for column in inner.uses - {*indices[: at + 1]} - node.uses
            )
        ]
        if rows:
            outer, inner = indices[: rows[0] + 1], indices[rows[0] + 1 :]
            each = reduction(node.op, inner, condition, body)
            if storing(each, "", REAL):
                changes[node] = combine(node.op, node.initial, reduction(node.op, outer, TRUE, stored(each)))
    return store.rewritten(replacing(changes.get)) if changes else store


def _unrolled(node: Node) -> Node:
    """A few terms are written out, and so need no loop."""
    if not isinstance(node, Reduce) or any(
        index.start.op != "const" or index.stop.op != "const" for index in node.bound
    ):
        return node
    indices, condition, body = node.opened_with(fresh_names(node.bound))
    ranges = [range(index.start.label, index.stop.label) for index in indices]
    shifting = {i for each in loads_in([body]) for s in each.subscripts if len(s.uses) > 1 for i in s.uses}
    most = _MOST_UNROLLED_OF_WINDOWS if shifting.issuperset(indices) else _MOST_UNROLLED
    most = min(most, _LEAST_MATMUL - 1) if is_matmul(node) else most
    if math.prod(map(len, ranges)) > most or any(isinstance(n, Reduce) and n.uses & {*indices} for n in walk([body])):
        return node
    result = node.initial
    for point in itertools.product(*ranges):
        visit = substituting(dict(zip(indices, map(const, point), strict=True)))
        result = combine(node.op, result, where(visit(condition), visit(body), identity(node.op, node.dtype)))
    return result


def _assuming(node: Node) -> Node:
    """A test that has left a sum holds inside it. The maximum there is then bare, and the sum can follow it online."""
    if node.op != "where" or not node.args[1].height:
        return node
    known = set(conjuncts(node.args[0]))

    def taken(each: Node) -> Node:
        is_extreme = each.op == "where" and each.args[2].op == "const" and math.isinf(each.args[2].label)
        return each.args[1] if is_extreme and known.issuperset(conjuncts(each.args[0])) else each

    def kept(each: Node) -> Node | None:
        is_shadowed = isinstance(each, Reduce) and not node.args[0].free.isdisjoint(each.opened.indices)
        return each if is_shadowed or each.op == "stored" or not each.height else None

    return rebuilt(node, (node.args[0], replacing(kept, taken)(node.args[1]), node.args[2]))


def _unscaled(node: Node) -> Node:
    """A positive scale leaves a maximum, and is applied once to the difference from it."""
    if isinstance(node, Reduce) and node.op != "sum" and node.initial is identity(node.op, REAL):
        indices, condition, body = node.opened
        scale, rest = _scale_of(body, indices)
        return multiply(reduction(node.op, indices, condition, rest), scale) if rest is not body else node
    if node.op == "sub":
        (first, left), (second, right) = map(_scale_of, node.args)
        if first is second and isinstance(right, Reduce) and right.op != "sum":
            return multiply(subtract(left, right), first)
    return node


def _by_reciprocal(node: Node) -> Node:
    """One division serves a whole row of a matmul's results, or of a softmax."""
    if node.op not in ("div", "div0") or not node.args[1].uses or not node.args[1].uses < node.args[0].uses:
        return node
    if node.op == "div0":
        return guarded("mul0", node.args[0], reciprocal(node.args[1])) if is_matmul(node.args[0]) else node
    is_weight = node.args[0].op == "exp" and isinstance(node.args[1], Reduce)
    return multiply(node.args[0], reciprocal(node.args[1])) if is_weight or is_matmul(node.args[0]) else node


def _factored(node: Node) -> Node:
    """`a * c + b * c` takes `c` once, where that varies less than the sum."""
    if node.op not in ("add", "sub"):
        return node
    left, right = (list(factors(arg)) for arg in node.args)
    common = next((part for part in left if part in right and part.op == "div" and part.uses < node.uses), None)
    if common is None:
        return node
    left.remove(common)
    right.remove(common)
    return multiply(common, rebuilt(node, (product(left), product(right))))


def _unmasked(node: Node) -> Node:
    """A window's tap needs no mask where its load gives 0. As in a matmul, it then adds 0 times its weight."""
    condition, value = masked(node, const(0.0))
    parts = list(factors(value))
    if condition is TRUE or not all(isinstance(part, Load) for part in parts):
        return node
    implied = {
        test for each in loads_in(parts) if each in parts for test in conjuncts(bounds_of(each.tensor, each.subscripts))
    }
    return value if implied.issuperset(conjuncts(condition)) else node


def _regrouped(node: Node) -> Node:
    """Scalars are multiplied together first, and what divides a whole tile is inverted once."""
    if node.op not in ("mul", "div") or not node.uses:
        return node
    parts = list(factors(node, node.uses))
    is_divided = node.op == "div" and node.args[1].uses < node.uses
    return product(parts) if is_divided or sum(not part.uses for part in parts) > 1 else node


def _in_base_two(node: Node) -> Node:
    """The hardware raises 2 to a power. A matmul's result then takes a single multiply-add on the way there."""
    if node.op != "exp":
        return node
    scale, rest = _scale_of(node.args[0])
    scale = multiply(scale, math.log2(math.e))
    if rest.op == "sub" and is_matmul((first := _scale_of(rest.args[0]))[1]):
        return function("exp2", subtract(multiply(first[1], multiply(first[0], scale)), multiply(rest.args[1], scale)))
    return function("exp2", multiply(rest, scale))


def with_totals_in_exponents(node: Node) -> Node:
    """`2**(x - m) / total` is `2**(x - (m + log2(total)))`, which spares each element of a tile a product.

    The new shift is rounded no worse than `m` was in `_in_base_two`.
    """

    def rule(each: Node) -> Node:
        parts = list(factors(each)) if each.op in ("mul", "div") else []
        for weight, ratio in itertools.permutations(parts, 2):
            if weight.op != "exp2" or weight.args[0].op != "sub" or ratio.op != "div" or ratio.args[1].op != "abs":
                continue
            (score, shift), total = weight.args[0].args, ratio.args[1]
            if is_matmul(_scale_of(score)[1]) and total.uses <= shift.uses < score.uses:
                parts.remove(weight)
                parts.remove(ratio)
                return product([function("exp2", subtract(score, add(shift, function("log2", total)))), *parts])
        return each

    return replacing(lambda _: None, rule)(node)


def _scale_of(node: Node, along: Collection[Index] = ()) -> tuple[Node, Node]:
    """Its positive factors that are the same `along` these indices, and the rest."""
    parts = list(factors(node, node.uses)) if node.uses else [node]
    scales = [part for part in parts if is_positive(part) and part.free.isdisjoint(along)]
    return product(scales), product(part for part in parts if part not in scales) if scales else node


def with_outside_as_data(formula: Formula) -> Formula:
    """A tile program's maximum skips the zeros outside a tensor. A formula's counts them, so they are spelled out."""
    stores = [store.canonical() for store in formula.stores]
    contests = ("max", "min", "fmax", "fmin", *("<", "<=") * bool(formula.written))  # an update may keep the best

    def is_contest(node: Node) -> bool:
        return node.op in contests or (node.op in ("least", "greatest") and all(a.reads_memory for a in node.args))

    found = filter(is_contest, walk(root for store in stores for root in store.roots))
    rivals = set(walk(found, lambda node: is_contest(node) or node.op in ("cast", "real", "where")))
    counted = {node.args[0] for node in rivals if node.op in ("cast", "real")}
    rivals = {node for node in rivals if node.dtype is not boolean or node in counted}  # a test is no rival

    def spelled_out(node: Node) -> Node:
        if not isinstance(node, Load) or node not in rivals:
            return node
        return where(bounds_of(node.tensor, node.subscripts), node, zero(node.dtype))

    return replace(formula, stores=tuple(store.rewritten(replacing(lambda _: None, spelled_out)) for store in stores))


def with_zeros_filled(formula: Formula) -> Formula:
    """A launch clears each tensor that must start as zeros, unless its first store reaches all of it."""
    stores: list[Store] = []

    def cleared(tensor: Tensor, location: Any) -> Tensor:
        stores.append(replace(filling(tensor, zero(tensor.dtype), location), target=tensor.following(-1)))
        return stores[-1].target

    for store in formula.stores:
        if store.previous.origin == "zeros":
            whole = replace(
                store, condition=const(True), value=where(store.condition, store.value, zero(store.value.dtype))
            )
            if store.kind == "set" and whole.covers:
                store = whole
            else:
                store = replace(store, previous=cleared(store.previous, store.location), is_apart=False)
        stores.append(store)
    outputs = tuple(cleared(each, formula.location) if each.origin == "zeros" else each for each in formula.outputs)
    idle = [s for s in stores if s.condition is FALSE or ZERO in (*s.target.shape, *map(integers.extent, s.indices))]
    return replace(formula, stores=without(stores, idle), outputs=outputs)
