"""A program being written: its lines, its arguments, and what is in scope at the cursor."""

import math
import random
from contextlib import contextmanager
from dataclasses import dataclass

from .reference import require

BYTES = {"int8": 1, "uint8": 1, "int16": 2, "float16": 2, "bfloat16": 2, "float32": 4, "int32": 4}
BYTES |= {"int64": 8, "float64": 8, "float8_e4m3fn": 1, "uint16": 2, "uint32": 4}
SHARED_BYTES = 150 << 10  # leaves room for what the compiler adds
FRAGMENT_ELEMENTS = 128  # in each thread, for one fragment: more only costs compile time
ALL_FRAGMENT_ELEMENTS = 400


@dataclass(frozen=True)
class Index:
    """An integer from 0 to below `bound`."""

    text: str
    bound: int

    def __str__(self):
        return self.text

    def then(self, other):
        """Numbers the pairs of values."""
        return Index(f"({self} * {other.bound} + {other})", self.bound * other.bound)


@dataclass(eq=False)
class Tile:
    name: str
    shape: tuple[int, ...]
    dtype: str
    scope: str
    is_seen: bool = False  # whether anything has read its latest value
    is_frozen: bool = False


@dataclass(frozen=True)
class Part:
    """A box of a tile. An extent of None is an axis indexed by a scalar."""

    tile: Tile
    starts: tuple[str, ...]
    extents: tuple[int | None, ...]

    @staticmethod
    def whole(tile):
        return Part(tile, ("0",) * len(tile.shape), tile.shape)

    @property
    def shape(self):
        return tuple(extent for extent in self.extents if extent)

    def __str__(self):
        if self.extents == self.tile.shape:
            return self.tile.name
        spans = (span(start, extent) for start, extent in zip(self.starts, self.extents, strict=True))
        return f"{self.tile.name}[{', '.join(spans)}]"

    def at(self, *indices):
        remaining = iter(indices)
        pairs = zip(self.starts, self.extents, strict=True)
        return f"{self.tile.name}[{', '.join(plus(s, next(remaining)) if extent else s for s, extent in pairs)}]"


def plus(start, offset):
    return str(offset) if start == "0" else f"{start} + {offset}"


def span(start, extent):
    return f"{start}:{plus(start, extent)}" if extent else start


class Draft(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.statements, self.kinds = {}, set()  # the writers to choose from, with weights; the names of those chosen
        self.must_not_name_threads = False  # or an atomic could be meant for each of them
        self.theme, self.is_thin, self.fault = None, False, None
        self.lines, self.depth, self.count = [], 1, 0
        self.parameters, self.symbols, self.tensors, self.scalars = [], [], {}, {}
        self.finished = []  # tensors that earlier launches wrote
        self.written = []
        self.tf32 = self.chance(0.6)
        self.friendly = self.chance(0.55)  # sizes and strides that suit TMA and wgmma
        self.roughness = self.choice([0, 0, 0.15]) if self.friendly else self.choice([0.05, 0.2, 0.6])
        self.overlaps = not self.roughness and self.chance(0.4)  # several products a turn, all on tensor cores

    def start_launch(self):
        if self.friendly:
            self.threads = self.choice([128] * 5 + [256] * 5 + [384, 384, 512])
            self.rows = self.choice(
                {128: [64, 64, 64, 128], 384: [192, 192, 192, 64], 512: [64, 128, 256]}.get(
                    self.threads, [128, 128, 64]
                )
            )
            columns = [48, 96] if (self.threads, self.rows) == (384, 64) else [16, 32, 32, 64, 64, 64, 48, 80, 128]
            self.sizes = [self.rows, self.choice(columns), self.choice(columns + [24, 40] * self.chance(0.3))]
        elif self.chance(0.35):  # for the products that single warps do
            self.threads = self.choice([32, 64, 96, 128, 128, 160, 192, 256])
            self.sizes = self.choices([16, 16, 32, 32, 48, 64, 80, 96, 8, 24], k=3)
            self.rows = self.sizes[0]
        else:
            self.threads = self.choice([32, 64, 96, 128, 128, 128, 160, 256, 384, 512, 33, 48, 100, 200])
            pool = [1, 2, 3, 4, 5, 7, 8, 8, 12, 16, 16, 17, 24, 31, 32, 32, 33, 40, 48, 64, 64, 65, 100]
            self.sizes = self.choices(pool, k=3)
            self.sizes[2] = self.choice([192, 229, 264, 512]) if self.chance(0.08) else self.sizes[2]
            self.rows = self.sizes[0]
        self.operand_dtype = self.choice(["float16"] * 5 + ["bfloat16"] * 3 + ["float32", "float32", "int8"])
        if self.overlaps:
            self.threads, self.operand_dtype = self.choice([128, 256, 256, 384]), self.choice(["float16", "bfloat16"])
            self.rows = self.threads // 2
            self.sizes = [self.choice([32, 64]), *self.choices([16, 32, 32, 64], k=2)]
        if self.is_thin:
            self.threads, self.rows = self.choice([32, 64, 64, 128]), self.choice([16, 16, 16, 32])
            self.sizes = [self.rows, self.choice([32, 64, 128]), self.choice([16, 32, 64])]
        self.first_thread = 0  # of the role at the cursor
        self.helper, self.workers = None, []  # the threads of each role
        self.tiles, self.indices, self.counters, self.variables = [], [], [], []
        self.owner = None  # numbers the pieces of work, so that no two write the same element
        self.stages, self.shared_bytes, self.elements, self.can_leave = 0, 0, 0, False
        self.finished += self.written
        self.written = []

    def make_thin(self):
        """Tiles that TMA can fill and that are too small for wgmma, so that threads read them with ordinary loads."""
        self.is_thin, self.friendly, self.roughness, self.overlaps = True, True, 0, False

    def write(self, writer):
        self.kinds.add(writer.__name__)
        writer(self)

    def thread(self):
        """Names the thread's place in its block or role."""
        name = self.name("t")
        self.emit(f"{name} = T.get_thread_binding(){f' - {self.first_thread}' * bool(self.first_thread)}")
        return Index(name, self.threads)

    def chance(self, probability):
        return self.random() < probability

    def weighted(self, weights):
        return self.choices(list(weights), list(weights.values()))[0]

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def emit(self, line):
        self.lines.append("    " * self.depth + line)

    @contextmanager
    def block(self, header, **state):
        """What is defined inside is forgotten after, and the attributes in `state` hold only inside."""
        lists = {name: list(getattr(self, name)) for name in ("tiles", "indices", "counters", "variables")}
        saved = lists | {name: getattr(self, name) for name in state}
        vars(self).update(state)
        self.emit(header)
        self.depth += 1
        start = len(self.lines)
        yield
        if len(self.lines) == start:
            self.emit("pass")
        self.depth -= 1
        vars(self).update(saved)

    def allocate(self, shape, dtype, scope, prefix=None):
        """The caller adds the tile to `tiles` once all of it is written."""
        tile, size = Tile(self.name(prefix or scope[0]), tuple(shape), dtype, scope), math.prod(shape)
        if scope == "shared":
            self.shared_bytes += size * BYTES[dtype] * max(self.stages, 1)
        else:
            self.elements += size // self.threads
            require(size <= FRAGMENT_ELEMENTS * self.threads, "too large")
        require(self.shared_bytes <= SHARED_BYTES and self.elements <= ALL_FRAGMENT_ELEMENTS, "too large")
        line = f"{tile.name} = T.alloc_{scope}({tile.shape}, T.{dtype})"
        if self.chance(0.75):
            self.lines[self.top] += f"\n        {line}"
        else:
            self.emit(line)
        return tile

    def scalar(self, value):
        """A parameter, whose value the compiler cannot know."""
        name = self.name("n")
        self.scalars[name] = value
        self.parameters.append(f"{name}: T.int32")
        return name

    def _symbol(self, value, dtype):
        name = self.name("d")
        self.scalars[name] = value
        self.symbols.append(f'{name} = T.dynamic("{name}", "{dtype}")')
        return name

    def tensor(self, prefix, shape, dtype, values, is_static=False):
        """Declares a tensor, perhaps of run-time size, padded, transposed or misaligned."""
        name, order, padding = self.name(prefix), list(range(len(shape))), 0
        strided = self.chance(0.1 + self.roughness / 2)
        if strided:
            padding = self.choice([1, 2, 3, 4]) if self.chance(self.roughness) else 16
            if self.chance(self.roughness / 2):
                self.shuffle(order)
        strides, step = [0] * len(shape), 2 if strided and self.chance(self.roughness / 5) else 1
        for axis in reversed(order):
            strides[axis], step = step, step * max(shape[axis], 1) + padding
        odds = [0] * len(shape) if is_static else [0.25] * (len(shape) - 1) + [0.05 + self.roughness / 2]
        sizes = [self._symbol(n, "int32") if self.chance(p) else str(n) for n, p in zip(shape, odds, strict=True)]
        declared = f"({', '.join(sizes)},)"
        if strided:
            steps = [self._symbol(stride, "int64") if self.chance(0.4) else str(stride) for stride in strides]
            self.parameters.append(f"{name}: T.StridedTensor({declared}, ({', '.join(steps)},), T.{dtype})")
        else:
            self.parameters.append(f"{name}: T.Tensor({declared}, T.{dtype})")
        offset = self.choice([1, 2, 3, 4]) if self.chance(self.roughness / 3) else 0
        self.tensors[name] = dtype, tuple(shape), tuple(strides), offset, values
        return name

    def source(self):
        call = {"tf32": self.tf32, "scalars": self.scalars, "tensors": self.tensors, "kinds": sorted(self.kinds)}
        call |= {"fault": self.fault} if self.fault else {}
        head = ["import tile_dsl.language as T", *self.symbols, "@T.prim_func"]
        return "\n".join([*head, f"def program({', '.join(self.parameters)}):", *self.lines, f"CALL = {call!r}", ""])
