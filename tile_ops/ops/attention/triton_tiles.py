"""Attention's tiles under the Triton back end, where sides are powers of two and the compiler places the operands."""

from __future__ import annotations

from tile_dsl import next_power_of_2
from tile_dsl.targets import Architecture
from tile_ops.kernels.attention.constants import Tile, Variant

_SMALLEST_SIDE = 16
_LANES = 128  # the rows of tensor memory; tcgen05 takes half as many at half its rate


def padded(variant: Variant) -> Variant:
    """A load then pads the head by itself, and goes straight to the matmul."""
    return variant._replace(width=next_power_of_2(variant.width), value_width=next_power_of_2(variant.value_width))


def forward(gpu: Architecture, widest: int, element_bytes: int, is_heavy: bool, is_plain: bool) -> Tile:
    """`is_plain` says that no cap, slopes or packing take registers either."""
    if gpu.has_tcgen05 and element_bytes == 2 and widest <= 128 and is_plain and not is_heavy:
        # A thread holds a whole row, and two blocks share an SM: one's softmax runs under the other's matmuls.
        return Tile(_LANES, 64, stages=3 if widest <= 64 else 2, threads=128)
    if gpu.has_tma and element_bytes == 2 and widest <= 64 and not is_heavy:
        return Tile(64, 128, stages=2, threads=128)  # several blocks share an SM, and overlap each other
    if gpu.has_tma and element_bytes == 2 and widest <= 128:
        return Tile(128, 64 if is_heavy else 128, stages=3, threads=256)
    return Tile(*_held_and_streamed(gpu, widest, element_bytes, is_heavy, accumulators=1))


def backward(gpu: Architecture, widest: int, element_bytes: int, is_heavy: bool) -> Tile:
    """Blocks hold keys and values, with a gradient for each, and stream the queries."""
    held, streamed, stages, threads = _held_and_streamed(gpu, widest, element_bytes, is_heavy, accumulators=2)
    return Tile(streamed, held, stages, threads)


def query_gradient(gpu: Architecture, widest: int, element_bytes: int, is_heavy: bool) -> Tile:
    return Tile(*_held_and_streamed(gpu, widest, element_bytes, is_heavy, accumulators=2))


def decode(gpu: Architecture, widest: int, element_bytes: int, rows: int) -> Tile:
    if gpu.has_tcgen05 and element_bytes == 2 and rows > _LANES // 2:
        return Tile(*_held_and_streamed(gpu, widest, element_bytes, is_heavy=False, accumulators=1))
    _, streamed, stages, _ = _held_and_streamed(gpu, widest, element_bytes, is_heavy=False, accumulators=1)
    return Tile(_SMALLEST_SIDE, streamed, stages, threads=4 * gpu.wave)


def _held_and_streamed(
    gpu: Architecture, widest: int, element_bytes: int, is_heavy: bool, accumulators: int
) -> tuple[int, int, int, int]:
    """The rows that a block holds and those that it streams past them, its stages and its threads.

    Each wave holds the rows of one or two matrix instructions, in each of its `accumulators` and as many operands.
    """
    row_bytes = widest * element_bytes
    if gpu.operand_copies > 1:  # RDNA: even the smallest tiles nearly fill its registers, so none is pipelined
        if (
            is_heavy and accumulators > 1 and element_bytes == 2 and widest == 64
        ):  # the widest whose operands are not reloaded
            return _SMALLEST_SIDE, _SMALLEST_SIDE, 1, 128
        burden = row_bytes * accumulators * (1 + is_heavy) * element_bytes // 2
        held = 64 if burden <= 256 and accumulators == 1 else 32
        threads = 128 if burden <= 256 else 512 if element_bytes > 2 and burden > 512 else 256
        return held, 32 if burden <= 128 else _SMALLEST_SIDE, 1, threads
    if gpu.has_tcgen05 and element_bytes == 2:  # the scores need room in tensor memory beside the accumulators
        held = _LANES if widest * accumulators <= gpu.tensor_columns // 2 else _LANES // 2
        return held, 64 if widest <= 128 and not is_heavy else 32, 2, 256
    if gpu.has_warpgroups and element_bytes == 2 and widest <= 128:  # two warpgroups of 64 rows
        return 128, 64 if widest * accumulators <= 128 and not is_heavy else 32, 3, 256
    registers = 16 * accumulators * (4 * widest + row_bytes) // (4 * gpu.wave)  # a thread's share of 16 rows
    doubles = not gpu.has_warpgroups and element_bytes == 2 and not is_heavy and 2 * registers <= gpu.registers // 4
    waves = 4
    held = 16 * waves * (1 + doubles)
    streamed = 64 if registers * accumulators <= gpu.registers // 4 and not is_heavy else 32
    if registers > gpu.registers // 2 or element_bytes > 2:
        held, streamed = held // 2, _SMALLEST_SIDE
    while held * row_bytes * accumulators > gpu.shared_bytes // 2 and held > _SMALLEST_SIDE:
        held //= 2
    return held, streamed, 2, waves * gpu.wave
