"""Where things are: the sequences in the tensors, and the order of the work."""

from typing import Any, NamedTuple

import tile_dsl.language as T


class Span(NamedTuple):
    """The rows of one sequence. A packed one has neighbours, so the tensor's edge does not end it."""

    batch: Any
    start: Any
    length: Any
    is_packed: bool

    def load_past_end(self, tensor, head, row, tile):
        """For rows that may run on into the next sequence, since what comes of those is masked."""
        T.copy(tensor[self.batch, head, self.start + row, 0], tile)

    def load(self, tensor, head, row, tile):
        T.copy(self._rows(tensor, head, row, tile), tile)

    def store(self, tile, tensor, head, row):
        T.copy(tile, self._rows(tensor, head, row, tile))

    def _rows(self, tensor, head, row, tile):
        if not self.is_packed:
            return tensor[self.batch, head, row, 0]
        return tensor[self.batch, head, self.start + row : self.start + self.length, 0 : tile.shape[1]]


@T.macro
def span_of(Starts, sequence, length):
    """`Starts` is None unless sequences are packed along an axis of `length` rows."""
    if Starts is None:
        return Span(sequence, 0, length, False)
    start = T.clamp(Starts[sequence], 0, length)
    count = T.clamp(Starts[sequence + 1], start, length) - start
    return Span(0, start, count, True)


def tile_count(Starts, length, size):
    """Tiles along the length axis. Each packed sequence starts a new tile, so it may need one more than its share."""
    return T.ceildiv(length, size) if Starts is None else length // size + Starts.shape[0] - 1


def first_tile(span, sequence, size):
    """The number, among `tile_count`, of a sequence's first tile."""
    return span.start // size + sequence if span.is_packed else 0


@T.macro
def locate(Starts, batch, tile, length, size, group=1):
    """The sequence that holds a tile, its span, and the tile's first row in it. That row may be past its end.

    Tiles have `group` rows for each of the span's.
    """
    if Starts is None:
        row = tile * size
        return batch, span_of(None, batch, length), row
    low = T.alloc_var(T.int32, init=0)
    high = T.alloc_var(T.int32, init=Starts.shape[0] - 1)
    while high - low > 1:
        middle = (low + high) // 2
        if Starts[middle] * group // size + middle <= tile:
            low = middle
        else:
            high = middle
    sequence = low
    span = span_of(Starts, sequence, length)
    number = tile - (span.start * group // size + sequence)
    # Rows before the first sequence have tiles too, which must do nothing.
    row = T.if_then_else(number < 0, T.ceildiv(span.length * group, size), T.max(number, 0)) * size
    return sequence, span, row


@T.macro
def work_item(item, batch, heads, tiles, together, backwards=False):
    """A batch entry, a head and a tile. `together` heads, which share the cache, take their tiles in step."""
    # These bounds always hold. Stating them makes the divisions unsigned, and spares every access its own check.
    together = T.max(together, 1)
    first = item // (together * tiles) * together
    count = T.max(T.min(batch * heads - first, together), 1)
    place = item % (together * tiles)
    rank = place // count
    layer = first + place % count
    entry = layer // heads
    head = layer % heads
    tile = T.max(tiles - 1 - rank if backwards else rank, 0)
    return entry, head, tile


def item_count(worker, workers, items, paired):
    """How many items a block gets, when they are dealt out singly or in pairs."""
    if not paired:
        return T.ceildiv(items - worker, workers)
    return T.ceildiv(items - 2 * worker, 2 * workers) + T.ceildiv(items - 2 * worker - 1, 2 * workers)


@T.macro
def paired_item(worker, workers, iteration, heads, tiles):
    """A head's tiles are taken from alternate ends, so under a causal mask all pairs take the same time."""
    item = (iteration // 2 * workers + worker) * 2 + iteration % 2
    layer = item // tiles
    place = item % tiles
    tile = T.max(T.if_then_else(place % 2 == 0, tiles - 1 - place // 2, place // 2), 0)
    return layer // heads, layer % heads, tile
