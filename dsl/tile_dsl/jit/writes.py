"""Which tensor parameters a function may write or leave unused, from its source: an op's schema precedes any trace."""

from __future__ import annotations

import ast
from types import FunctionType
from typing import Any

from tile_dsl.frontend import source
from tile_dsl.frontend.macros import REFERENCES
from tile_dsl.frontend.names import parameters
from tile_dsl.frontend.signature import Definition, last_name
from tile_dsl.jit.places import Aliases, Keys, Place
from tile_dsl.language.threads.extern import ACCESS_WRITES

_COPIES = ("copy", "tma_copy", "async_copy", "transpose")
# The position and keyword of what each function of the language may write in global memory.
_DESTINATIONS = dict.fromkeys(_COPIES, (1, "dst")) | {"fill": (0, "buffer"), "clear": (0, "buffer")}
_ATOMICS = ("add", "addx2", "addx4", "max", "min", "and", "or", "xor", "store", "exchange", "cas")
_DESTINATIONS |= {f"atomic_{name}": (0, "dst") for name in _ATOMICS} | {
    f"stg{2**bits}": (0, "dst") for bits in range(5, 9)
}
_DESTINATIONS |= {"stmatrix": (1, "C_buf")}
# These write several operands.
_RESULTS = {"argmax": (1, "out", 3, "values"), "argmin": (1, "out", 3, "values"), "topk": (1, "values", 2, "indices")}
_RESULTS |= {"sort": (1, "dst", 4, "indices"), "scan": (1, "dst", 1, "dst"), "reduce": (1, "out", 1, "out")}
_DESTINATIONS |= {"atomic_load": (0, "src"), "dp4a": (2, "C"), "finalize_reducer": (1, "dst")}
_TENSOR_ATTRIBUTES = ("shape", "strides", "ndim", "data", "numel")


def written_parameters(function: FunctionType) -> set[str]:
    """It follows aliases, macros and helpers. Each trace checks the answer."""
    return {name for name, _ in _Scan().written(source.definition(function), function)}


def indexed_parameters(function: FunctionType) -> set[str]:
    """Those that are used as tensors in any way, here or in macros and helpers."""
    return {name for name, _ in _Scan(counts_reads=True).written(source.definition(function), function)}


def required_tensors(definition: Definition) -> set[str]:
    """The names that are indexed or copied whatever the constants are."""
    found: set[str] = set()
    pending: list[ast.AST] = list(definition.node.body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name):
            found.add(node.value.id)
        elif isinstance(node, ast.Call) and last_name(node) in _DESTINATIONS:
            found.update(argument.id for argument in node.args if isinstance(argument, ast.Name))
        if not isinstance(node, ast.If | ast.IfExp | ast.BoolOp | ast.FunctionDef | ast.Lambda):
            pending += ast.iter_child_nodes(node)
    compared = [
        node.left
        for node in definition.nodes
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot)
    ]
    return found - {node.id for node in compared if isinstance(node, ast.Name)}


class _Scan:
    """With `counts_reads`, every use as a tensor counts as a write."""

    def __init__(self, counts_reads: bool = False) -> None:
        self.counts_reads = counts_reads
        self.done: dict[ast.FunctionDef, set[Place]] = {}

    def written(self, node: ast.FunctionDef, function: FunctionType) -> set[Place]:
        """`function` is that of `node` or of a function around it, and resolves its outer names."""
        if node not in self.done:
            self.done[node] = set()  # for a recursive call
            own = {argument.arg for argument in parameters(node.args)}
            self.done[node] = {place for place in self._written_places(node, function) if place.name in own}
        return self.done[node]

    def _written_places(self, definition: ast.FunctionDef, function: FunctionType) -> set[Place]:
        nodes = [node for statement in definition.body for node in ast.walk(statement)]
        nested = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
        references = {item.arg for item in parameters(definition.args) if last_name(item.annotation) in REFERENCES}
        aliases, written = Aliases(nodes), set[Place]()
        for node in nodes:
            if isinstance(node, ast.Subscript) and (self.counts_reads or isinstance(node.ctx, ast.Store)):
                written |= aliases.places(node)
            elif isinstance(node, ast.Attribute) and self.counts_reads and node.attr in _TENSOR_ATTRIBUTES:
                written |= aliases.places(node.value)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in references:
                written.add(Place(node.id, ()))
            elif isinstance(node, ast.Call):
                for argument, keys in self._written_arguments(node, nested, function):
                    written |= aliases.places(argument, keys)
        return aliases.origins(written)

    def _written_arguments(
        self, call: ast.Call, nested: dict[str, ast.FunctionDef], function: FunctionType
    ) -> list[tuple[ast.expr, Keys]]:
        node = nested.get(call.func.id) if isinstance(call.func, ast.Name) else None
        callee = function if node else _resolve(call.func, function)
        callee = getattr(callee, "__wrapped__", callee)
        is_language = callee is None or str(getattr(callee, "__module__", "")).startswith("tile_dsl.")
        if node is None and is_language:
            return [(argument, ()) for argument in self._operands(call, getattr(callee, "__name__", last_name(call)))]
        if not isinstance(callee, FunctionType) or (node := node or source.find_definition(callee)) is None:
            return []
        names = [argument.arg for argument in (*node.args.posonlyargs, *node.args.args)]
        passed = dict(zip(names, call.args, strict=False)) | {str(item.arg): item.value for item in call.keywords}
        if node.args.vararg:
            passed[node.args.vararg.arg] = ast.Tuple(call.args[len(names) :], ast.Load())
        return [(passed[name], keys) for name, keys in self.written(node, callee) if name in passed]

    def _operands(self, call: ast.Call, name: Any) -> list[ast.expr]:
        if self.counts_reads and name in (*_COPIES, "im2col", "len", "address_of", "access_ptr"):
            return call.args
        if name == "call_extern":
            return [argument for argument in call.args if _is_writable_address(argument)]
        places = _DESTINATIONS.get(name) or _RESULTS.get(name) or ()
        everything = ast.Tuple(call.args, ast.Load())
        positional = [
            ast.Subscript(everything, ast.Constant(place), ast.Load()) for place in places if isinstance(place, int)
        ]
        return [*positional, *(item.value for item in call.keywords if item.arg in places)]


def _is_writable_address(node: ast.expr) -> bool:
    if isinstance(node, ast.Call) and last_name(node) == "access_ptr":
        kinds = [*node.args[1:2], *(item.value for item in node.keywords if item.arg == "access_type")]
        return any(isinstance(kind, ast.Constant) and ACCESS_WRITES.get(kind.value) for kind in kinds)
    return last_name(node) in ("address_of", "data", "tvm_access_ptr")


def _resolve(node: ast.expr, function: FunctionType) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(_resolve(node.value, function), "__dict__", {}).get(node.attr)
    return source.visible_names(function).get(node.id) if isinstance(node, ast.Name) else None
