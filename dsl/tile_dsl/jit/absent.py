"""A program without the tensors that a call passes as None."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tile_dsl.analysis.effects import effects
from tile_dsl.ir.errors import TileError
from tile_dsl.ir.expr import Buffer
from tile_dsl.ir.stmt import Program
from tile_dsl.ir.visit import used_variables, variables


def without_tensors(program: Program, absent: Collection[Buffer]) -> Program:
    """The program must use neither their elements, nor a size that only they give."""
    kept = [parameter for parameter in program.parameters if parameter not in absent]
    outputs = tuple(kept.index(program.parameters[position]) for position in program.outputs)
    rest = replace(program, parameters=tuple(kept), outputs=outputs)
    inputs = [item for position, item in enumerate(kept) if isinstance(item, Buffer) and position not in outputs]
    given = {size for tensor in inputs for size in tensor.shape + tensor.strides}
    lost = set(program.symbols) - given
    sizes = (size for tensor in rest.tensors for size in tensor.shape + tensor.strides)
    needed = lost & (used_variables(program.launches) | variables(*sizes))
    used = effects(program.launches).touched | {view.base for view in program.views}
    for tensor in absent:
        if tensor in used or needed & {*tensor.shape, *tensor.strides}:
            raise TileError(
                f"Argument `{tensor.name}` of `{program.name}` must be a tensor, not None.",
                tensor.location,
                "Only a tensor of which the kernel uses no element and needs no size may be None.",
            )
    return replace(rest, symbols=tuple(symbol for symbol in program.symbols if symbol not in lost))
