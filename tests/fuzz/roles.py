"""Warp roles: ranges of threads that each do work of their own, in turn or handing tiles over at barriers."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import accumulate, pairwise

from . import elements, kernels, operands, statements
from .draft import Index, Part
from .reference import require

WARP, GROUP = 32, 128


def enlarge_block(d):
    """The launch's sizes suit one role. The block gets one or two of those, and a helper before or after them."""
    require(d.threads % WARP == 0 and d.threads <= 256, "not a role's size")
    helper, workers = d.choice([WARP, GROUP]), [d.threads] * (2 if d.threads <= GROUP and d.chance(0.35) else 1)
    is_first = d.chance(0.4 if helper == GROUP else 0.15)
    ranges = [
        range(*ends) for ends in pairwise(accumulate([helper, *workers] if is_first else [*workers, helper], initial=0))
    ]
    d.helper, d.workers, d.threads = ranges[0 if is_first else -1], ranges[is_first:][: len(workers)], ranges[-1].stop


def headers(d, roles, may_be_apart):
    """For ranges in order, each of which starts where the last stopped, unless that was a single thread."""
    if all(members.start % GROUP == len(members) % GROUP == 0 for members in roles) and d.chance(0.6):
        return [f"with T.ws({', '.join(map(str, range(r.start // GROUP, r.stop // GROUP)))}):" for r in roles]
    thread, is_apart, lines = d.choice(["T.get_thread_binding()", d.thread()]), may_be_apart and d.chance(0.4), []
    for members, before in zip(roles, [range(0), *roles], strict=False):
        follows = before.stop == members.start and not is_apart
        if len(members) == 1:
            test = f"{thread} == {members.start}"
        elif members.start % len(members) == 0 and d.chance(0.3):
            test = f"{thread} // {len(members)} == {members.start // len(members)}"
        else:
            test = f"{thread} >= {members.start} and " * (not follows) + f"{thread} < {members.stop}"
        is_rest = follows and members.stop == d.threads and all(len(each) > 1 for each in roles) and d.chance(0.5)
        lines.append("else:" if lines and is_rest else f"{'elif' if lines and not is_apart else 'if'} {test}:")
    return lines


@contextmanager
def role(d, header, members, is_alongside=False):
    """It sees the block's shared tiles. Roles that run alongside one another only read those."""
    with d.block(header, threads=len(members), first_thread=members.start, can_leave=False):
        shared = [tile for tile in d.tiles if tile.scope == "shared"]
        d.tiles = [replace(tile, is_frozen=True) for tile in shared] if is_alongside else shared
        d.variables, outer = [], list(d.tiles)
        yield
        statements.flush(d, outer)


def roles_in_turn(d):
    """With no barrier of the program's own, each role sees what those before it wrote."""
    roles = sorted([d.helper, *d.workers], key=lambda members: members.start)
    passed = operands.loaded(d, operands.any_shape(d), d.choice(["float32", d.operand_dtype]), "shared")
    axes = elements.axes_of(passed.shape)
    with kernels.turns(d, 0.3, least=1) if d.chance(0.2) else nullcontext():
        for header, members in zip(headers(d, roles, may_be_apart=True), roles, strict=True):
            with role(d, header, members):
                if members in d.workers and d.chance(0.35):
                    kernels.matmul(d)
                else:
                    kernels.sequence(d, d.randint(members in d.workers, 2))
                if d.chance(0.6):
                    with elements.parallel(d, axes):
                        d.emit(f"{passed.at(*axes)} = {elements.wrapped(f'{passed.at(*axes)} * 2 + {axes[-1]}')}")
    operands.wrote(d, passed)


class Ring:
    """Stages of tiles that the helper fills and the workers read, with the barriers that hand each over."""

    def __init__(self, d, shapes):
        self.d, self.is_named = d, d.chance(0.2)
        self.stages = 1 if self.is_named else d.choice([1, 1, 2, 3])
        self.producer = d.helper[:1] if not self.is_named and d.chance(0.3) else d.helper
        self.turn = Index(d.name("k"), d.randint(2, 5))
        self.trips = d.scalar(self.turn.bound) if d.chance(0.3) else self.turn.bound
        self.stage = f"{self.turn} % {self.stages}"
        self.parts = [self.allocate(shape) for shape in shapes]
        self.full, self.free = d.name("full"), d.name("free")
        for name, count in ((self.full, len(self.producer)), (self.free, sum(map(len, d.workers)))):
            if not self.is_named:
                d.emit(f"{name} = T.alloc_barrier({[count] * self.stages})")

    def allocate(self, shape):
        if self.stages == 1:
            return Part.whole(self.d.allocate(shape, self.d.operand_dtype, "shared"))
        return Part(
            self.d.allocate((self.stages, *shape), self.d.operand_dtype, "shared"),
            (self.stage, "0", "0"),
            (None, *shape),
        )

    @contextmanager
    def turns(self, is_producer):
        d, phase = self.d, f"{self.turn} // {self.stages}"
        full, free = f"{self.full}[{self.stage}]", f"{self.free}[{self.stage}]"
        if self.is_named:
            before = (
                [f"T.sync_threads(1, {self.everyone})"]
                if is_producer
                else [f"T.named_barrier_arrive(1, {self.everyone})", f"T.sync_threads(2, {self.everyone})"]
            )
            after = [f"T.named_barrier_arrive(2, {self.everyone})"] * is_producer
        else:
            before = [
                f"T.barrier_wait({free}, ({phase} + 1) % 2)" if is_producer else f"T.barrier_wait({full}, {phase} % 2)"
            ]
            after = [f"T.barrier_arrive({full if is_producer else free})"]
        with kernels.scope(d, f"for {self.turn} in range({self.trips}):"):
            d.indices.append(self.turn)
            d.counters.append(self.turn)
            for line in before:
                d.emit(line)
            yield
            for line in after:
                d.emit(line)

    @property
    def everyone(self):
        return len(self.producer) + sum(map(len, self.d.workers))

    def fill(self, part):
        d = self.d
        box = operands.input_box(d, part.shape, part.tile.dtype, plain=True)
        if not self.is_named and (len(self.producer) == 1 or d.chance(0.7)):
            d.emit(f"T.tma_copy({box}, {part}, barrier={self.full}[{self.stage}])")
            return
        d.emit(f"T.copy({box}, {part})")
        if d.chance(0.4):
            with elements.parallel(d, axes := elements.axes_of(part.shape)):
                d.emit(f"{part.at(*axes)} += 1")


def roles_with_barriers(d):
    rows, columns, depth = d.rows, d.choice(d.sizes), d.choice(d.sizes[1:])
    multiplies, is_transposed = d.chance(0.6), statements.transposes(d)[1]
    shapes = (
        [(rows, depth), (columns, depth) if is_transposed else (depth, columns)] if multiplies else [(rows, columns)]
    )
    ring = Ring(d, shapes)
    roles = sorted([ring.producer, *d.workers], key=lambda members: members.start)
    for header, members in zip(headers(d, roles, may_be_apart=False), roles, strict=True):
        with role(d, header, members, is_alongside=True):
            if members is ring.producer:
                with ring.turns(is_producer=True):
                    for part in ring.parts:
                        ring.fill(part)
                continue
            total = kernels.accumulator(d, (rows, columns))
            d.tiles.append(total.tile)
            with ring.turns(is_producer=False):
                if multiplies:
                    statements.multiply(d, *ring.parts, total, transpose_b=is_transposed)
                else:
                    with elements.parallel(d, elements.axes_of(total.shape)):
                        d.emit(
                            f"{total.at('i', 'j')} += {ring.parts[0].at('i', d.choice(['j', f'{columns - 1} - j']))}"
                        )
                if d.chance(0.2):
                    statements.store(d, ring.parts[0], d.choice(["copy", "atomic"]))
                kernels.extras(d, 0.2)
            operands.wrote(d, total)
            kernels.extras(d, 0.3)
