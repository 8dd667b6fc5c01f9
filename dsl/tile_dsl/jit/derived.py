"""Programs for calls that differ from the signature: with None for a tensor, or with a 0-d tensor for a float."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from tile_dsl.analysis.effects import effects
from tile_dsl.ir.dtypes import DType
from tile_dsl.ir.errors import TileError
from tile_dsl.ir.expr import Buffer, Load, Var, as_expr, cast
from tile_dsl.ir.sizes import given_sizes
from tile_dsl.ir.stmt import Let, Program
from tile_dsl.ir.visit import used_variables, variables


def without_tensors(program: Program, absent: Collection[Buffer]) -> Program:
    """The program must use neither their elements, nor a size that only they give."""
    kept = [parameter for parameter in program.parameters if parameter not in absent]
    outputs = tuple(kept.index(program.parameters[position]) for position in program.outputs)
    rest = replace(program, parameters=tuple(kept), outputs=outputs)
    lost = set(program.symbols) - set(given_sizes(rest.inputs))
    sizes = (size for tensor in rest.tensors for size in tensor.shape + tensor.strides)
    needed = lost & (used_variables((*program.requirements, *program.launches)) | variables(*sizes))
    used = effects(program.launches).touched | {view.base for view in program.views}
    for tensor in absent:
        if tensor in used or needed & variables(*tensor.shape, *tensor.strides):
            raise TileError(
                f"Argument `{tensor.name}` of `{program.name}` must be a tensor, not None.",
                tensor.location,
                "Only a tensor of which the kernel uses no element and needs no size may be None.",
            )
    return replace(rest, symbols=tuple(symbol for symbol in program.symbols if symbol not in lost))


def loading_scalars(program: Program, dtypes: Mapping[Var, DType]) -> Program:
    """Each of these parameters becomes a tensor of one element, which every block reads as it starts."""
    buffers = {
        var: Buffer(var.name, (as_expr(1),), dtype, "global", (as_expr(1),), program.location)
        for var, dtype in dtypes.items()
    }
    loads = [
        Let(var, cast(Load(buffer, (as_expr(0),)), var.dtype), location=program.location)
        for var, buffer in buffers.items()
    ]
    parameters = tuple(buffers.get(item, item) if isinstance(item, Var) else item for item in program.parameters)
    launches = tuple(replace(launch, body=(*loads, *launch.body)) for launch in program.launches)
    return replace(program, parameters=parameters, launches=launches)
