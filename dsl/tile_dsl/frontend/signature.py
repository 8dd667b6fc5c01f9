"""What a function's source says before it is run: its style, which parameters are run-time, and what it returns."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType
from typing import Any, Literal

from tile_dsl.frontend import source
from tile_dsl.frontend.arguments import TensorListType, TensorType
from tile_dsl.frontend.names import parameters
from tile_dsl.frontend.rewriting import rewriter
from tile_dsl.frontend.scalar_types import find_dtype
from tile_dsl.frontend.values import ScalarType
from tile_dsl.ir.errors import Location, ProgramError

_TENSOR_NAMES = ("Tensor", "StridedTensor", "TensorList", "Buffer", "ptr", "handle")


@dataclass(frozen=True, eq=False)
class Parameter:
    """`annotation` is the signature's, or for a scalar the dtype; `in_body` says that a line of the body has one.

    A scalar whose annotation is None has the type of its argument.
    """

    name: str
    kind: Literal["tensor", "scalar", "constant"]
    default: Any
    annotation: Any
    in_body: bool
    location: Location
    is_list: bool = False  # of tensors

    @property
    def has_default(self) -> bool:
        return self.default is not inspect.Parameter.empty


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes under `node`, without going into nested functions."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.Lambda | ast.ClassDef):
            yield from own_nodes(child)


def last_name(node: ast.AST | None) -> str | None:
    """`Tensor` for `T.Tensor`, `T.Tensor(...)` and `T.Tensor[...]`."""
    while isinstance(node, ast.Call | ast.Subscript):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else None


class Definition:
    """A kernel's or macro's function with its source. Make it while the function is being decorated."""

    carries_values = False  # whether a name that outlives its branch or iteration becomes a variable

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.node = source.definition(function)
        self.file = function.__code__.co_filename
        self.location = Location(self.file, self.node.lineno)
        self.signature = inspect.signature(function, follow_wrapped=False)
        self.nodes = [node for statement in self.node.body for node in (statement, *_inside(statement))]
        self.arguments = {argument.arg: argument for argument in parameters(self.node.args)}
        self.body_annotations = {
            node.target.id: node.annotation
            for node in self.nodes
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.value is None
        }
        annotations = [*self.body_annotations.values(), *(argument.annotation for argument in self.arguments.values())]
        names = {node.id for item in annotations if item for node in ast.walk(item) if isinstance(node, ast.Name)}
        self.annotation_names = sorted(names)
        self.outer = {name: value for name, value in source.enclosing_locals(function).items() if name in names}

    @cached_property
    def traced(self) -> Callable[..., Any]:
        """The rewritten function. It takes every parameter by position."""
        return rewriter.rewrite(self.function, self.outer)

    @property
    def is_eager(self) -> bool:
        functions = [node for node in self.nodes if isinstance(node, ast.FunctionDef)]
        if any(last_name(item) == "prim_func" for node in functions for item in node.decorator_list):
            return False
        launches = any(
            isinstance(node, ast.withitem) and last_name(node.context_expr) in rewriter.LAUNCHES for node in self.nodes
        )
        return launches or any(parameter.kind == "tensor" for parameter in self.parameters)

    def is_pointer(self, name: str) -> bool:
        declared = self.body_annotations.get(name) or getattr(self.arguments.get(name), "annotation", None)
        return last_name(declared) in ("ptr", "handle")

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(self._parameter(parameter) for parameter in self.signature.parameters.values())

    @property
    def results(self) -> tuple[str, ...] | None:
        """The names of the tensors that are returned, or None if only running the function can tell how many."""
        found = [self._names(node.value) for node in self.nodes if isinstance(node, ast.Return)]
        if not found or not isinstance(self.node.body[-1], ast.Return | ast.With):
            found.append(())
        return found[0] if len({None if names is None else len(names) for names in found}) == 1 else None

    @property
    def return_location(self) -> Location:
        returns = [node for node in self.nodes if isinstance(node, ast.Return)]
        return source.node_location(self.file, returns[0]) if len(returns) == 1 else self.location

    def _names(self, value: ast.expr | None) -> tuple[str, ...] | None:
        if value is None or isinstance(value, ast.Constant):
            return ()
        if isinstance(value, ast.Tuple | ast.List):
            names = [item.id for item in value.elts if isinstance(item, ast.Name) and self._names(item)]
            return tuple(names) if 1 < len(names) == len(value.elts) else None
        if not isinstance(value, ast.Name):
            return None
        assigned = [
            node.value
            for node in self.nodes
            if isinstance(node, ast.Assign) and any(getattr(target, "id", None) == value.id for target in node.targets)
        ]
        return (value.id,) if assigned and all(last_name(node) == "empty" for node in assigned) else None

    def _evaluate(self, annotation: str | ast.expr) -> Any:
        text = annotation if isinstance(annotation, str) else ast.unparse(annotation)
        return eval(text, {**self.function.__globals__, **self.outer, **source.closure_values(self.function)})

    def _parameter(self, parameter: inspect.Parameter) -> Parameter:
        name, annotation = parameter.name, parameter.annotation
        written, line = self.arguments[name].annotation, self.body_annotations.get(name)
        location = source.node_location(self.file, self.arguments[name])
        if isinstance(annotation, str) and not isinstance(annotation, ScalarType):
            try:
                annotation = self._evaluate(annotation)
            except NameError as error:
                if last_name(written) in _TENSOR_NAMES:
                    remedy = "Use that name in the enclosing function too, or annotate in the body of the kernel."
                    raise ProgramError(
                        f"Cannot evaluate the annotation of `{name}`: {error}.", location, remedy
                    ) from None
        is_list = isinstance(annotation, TensorListType) or last_name(line or written) == "TensorList"
        is_tensor = isinstance(annotation, TensorType | TensorListType) or (
            last_name(written) in _TENSOR_NAMES and not line
        )
        if line is not None and not is_tensor:
            is_tensor, annotation = self._classify(line)
        is_declared_later = line is not None or last_name(written) in ("ptr", "handle")
        kind: Any = "tensor" if is_tensor else "scalar" if isinstance(annotation, ScalarType) else "constant"
        return Parameter(name, kind, parameter.default, annotation, is_declared_later, location, is_list)

    def _classify(self, line: ast.expr) -> tuple[bool, Any]:
        if isinstance(line, ast.Call | ast.Subscript) and last_name(line) != "dtype":
            return True, None
        try:
            annotation = self._evaluate(line)
        except NameError:
            raise ProgramError(
                "The type of a run-time scalar must be known when the kernel is defined.",
                source.node_location(self.file, line),
                "Annotate it with a fixed type such as T.float32, and cast it in the body.",
            ) from None
        if isinstance(annotation, str) and find_dtype(annotation):
            return False, ScalarType(annotation)
        return isinstance(annotation, TensorType) or last_name(line) in _TENSOR_NAMES, None


def _inside(statement: ast.stmt) -> Iterator[ast.AST]:
    return iter(()) if isinstance(statement, ast.FunctionDef | ast.ClassDef) else own_nodes(statement)
