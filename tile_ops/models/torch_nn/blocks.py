"""Residual blocks. A branch's last GEMM adds the residual and may apply the next norm. A norm adds both gradients."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tile_ops.compat.checkpointing import as_in_forward
from tile_ops.compat.functions import named_as, with_code
from tile_ops.compat.torch_internals import (
    is_called_plainly,
    is_differentiating_forward,
    is_under_func_transform,
    stored_parameter,
)
from tile_ops.models.rewriting import child_called, mentions, rewritten, statements
from tile_ops.models.swapping import Swapped
from tile_ops.models.torch_nn import layers
from tile_ops.models.torch_nn.epilogues import BeforeNorm
from tile_ops.nn.fallback import is_plain, is_plain_weight
from tile_ops.ops.layers.norm import forked_norm

# With fewer elements, the pass over memory that is saved is shorter than the host's time for an autograd function.
_LEAST_FORKED = 2**22


class Block(Swapped):
    """It runs its own `forward`, but for the statements that `_fuse_residuals` knows."""

    @classmethod
    def _tile_namespace(cls, original: Any) -> dict[str, Any]:
        ours = read_block(original.forward).forward

        def forward(self: Any, *args: Any, **named: Any) -> Any:
            return (original.forward if ours is None or self._tile_is_patched() else ours)(self, *args, **named)

        return {"forward": named_as(original.forward, forward)}

    def _tile_branches(self: Any) -> list[Any]:
        """The children that are given the residual now."""
        named = (getattr(self, name, None) for name in read_block(type(self)._tile_read).branches)
        return [child for child in named if _adds(child)]

    def _tile_can_add(self, branch: Any, residual: Any, is_unpacked: bool) -> bool:
        """Whether `branch._tile_adding(residual, ...)` may stand for a call and an addition."""
        return _adds(branch) and is_unpacked == branch._tile_returns_tuple and is_plain(residual)

    def _tile_before(self, norm: Any, residual: Tensor) -> Any:
        """What to give a branch whose sum with `residual` goes straight to `norm`."""
        is_inferring = not (torch.is_grad_enabled() or torch.is_autocast_enabled(residual.device.type))
        operands = _norm_operands(norm, residual) if is_inferring else None
        return residual if operands is None else BeforeNorm(residual, operands)

    def _tile_forked(self, norm: Any, x: Any, given: Any = None) -> tuple[Any, Any]:
        """`norm(x)`, and `x` for the residual. `given` is from `_tile_before`."""
        if isinstance(given, BeforeNorm) and given.normed is not None:
            return given.normed, x
        pays = torch.is_grad_enabled() and is_plain(x) and x.requires_grad
        if pays and not torch.compiler.is_compiling():
            is_large = x.numel() >= _LEAST_FORKED
            pays = is_large and not as_in_forward("fork", is_under_func_transform() or is_differentiating_forward())
        operands = _norm_operands(norm, x) if pays else None
        return (norm(x), x) if operands is None else forked_norm(x, *operands)


class BlockForm(NamedTuple):
    forward: Callable[..., Any] | None
    branches: tuple[str, ...]  # the children whose results are added to something


@cache
def read_block(forward: Any) -> BlockForm:
    code, branches = rewritten(forward, _fuse_residuals) or (None, ())
    return BlockForm(code and with_code(forward, code), branches)


def _adds(branch: Any) -> bool:
    return isinstance(branch, Swapped) and branch._tile_adds and is_called_plainly(branch)


def _norm_operands(norm: Any, x: Tensor) -> tuple[Any, ...] | None:
    """The weight, the bias, the epsilon and whether it centres; None unless the module gives the dtype of `x`."""
    if not isinstance(norm, (layers.WrittenRMSNorm, layers.LayerNorm)) or not is_called_plainly(norm):
        return None
    if norm._tile_is_patched() or norm._tile_is_wrapped():
        return None
    weight = stored_parameter(norm, "weight")
    if weight is None or not is_plain_weight(weight) or weight.shape != x.shape[-1:] or weight.dtype != x.dtype:
        return None
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float32:
        return None
    if isinstance(norm, layers.LayerNorm):
        return weight, norm.bias, norm.eps, True
    form = norm._tile_form
    scale = 1.0 + weight.float() if form.adds_one else weight
    return scale, None, getattr(norm, form.eps), False


def _fuse_residuals(tree: ast.FunctionDef) -> tuple[str, ...]:
    body, branches, at = tree.body, [], 0
    last: tuple[ast.stmt, str] | None = None  # the latest addition, and the name of its sum
    while at < len(body):
        if (found := _addition(body[at : at + 2])) and not any(type(n) is ast.NamedExpr for n in ast.walk(found[2])):
            count, target, call, residual = found
            fork = _fork(body, at, residual)
            if fork and last and at >= 3 and last == (body[at - 3], fork.args[1].id):
                _hand_over(body[at - 3], fork)
            branch = ast.copy_location(ast.Name("_tile_branch", ast.Load()), call)  # a child is slow to look up
            method = ast.copy_location(ast.Attribute(branch, "_tile_adding", ast.Load()), call)
            given = ast.copy_location(ast.Name(residual, ast.Load()), call)
            holes = {"CALL": ast.copy_location(ast.Call(method, [given, *call.args], call.keywords), call)}
            is_unpacked = isinstance(getattr(body[at], "targets", [None])[0], ast.Tuple)
            test = f"self._tile_can_add(_tile_branch := BRANCH, {residual}, {is_unpacked})"
            text = f"if {test}: {target} CALL\nelse: OLD"
            body[at : at + count] = statements(text, body[at], BRANCH=call.func, OLD=body[at : at + count], **holes)
            branches.append(str(child_called(call)))
            last = body[at], target.lstrip("(").replace(",", " ").split()[0]
        at += 1
    return tuple(branches)


def _addition(body: list[ast.stmt]) -> tuple[int, str, Any, str] | None:
    """Statements that add a child's result to a name: their number, the text before the value, the call, that name."""
    match body:
        case [
            ast.Assign([ast.Name()], ast.BinOp(left, ast.Add(), right)) | ast.Return(ast.BinOp(left, ast.Add(), right)),
            *_,
        ]:
            name, call = (left, right) if isinstance(left, ast.Name) else (right, left)
            target = f"{ast.unparse(body[0].targets[0])} =" if isinstance(body[0], ast.Assign) else "return"
            return (1, target, call, name.id) if isinstance(name, ast.Name) and child_called(call) else None
        case [
            ast.Assign([(ast.Name(name) | ast.Tuple([ast.Name(name), *_])) as results], call),
            ast.Assign([ast.Name(total)], ast.BinOp(ast.Name(first), ast.Add(), ast.Name(second))),
        ] if child_called(call) and name == total and name in (first, second):
            residual = second if first == name else first
            is_plain_target = not mentions([results], residual) and len(mentions([results], name)) == 1
            return (2, f"{ast.unparse(results)} =", call, residual) if is_plain_target else None
    return None


def _fork(body: list[ast.stmt], at: int, residual: str) -> Any:
    """For `residual = x`, then `x = self.norm(x)`, just before the addition at `at`, which must be its only use.

    It gives the new call, if there is one.
    """
    match body[max(at - 2, 0) : at]:
        case [
            ast.Assign([ast.Name(kept)], ast.Name(x)),
            ast.Assign([ast.Name(normal)], ast.Call(norm, [ast.Name(given)], []) as call) as last,
        ] if kept == residual and given == x and kept not in (x, normal) and child_called(call):
            later = [(stmt, each) for stmt in body[at:] for each in mentions([stmt], residual)]
            if all(isinstance(stmt, ast.Assign) and stmt.targets == [each] for stmt, each in later[1:2]):
                body[at - 1 : at] = statements(f"{normal}, {kept} = self._tile_forked(NORM, {x})", last, NORM=norm)
                return cast(ast.Assign, body[at - 1]).value
    return None


def _hand_over(addition: Any, fork: ast.Call) -> None:
    """Lets the branch of a fused addition work out the norm that follows it."""
    call = addition.body[0].value
    asking = statements(f"_tile_given = self._tile_before(NORM, {call.args[0].id})", addition, NORM=fork.args[0])
    addition.body[:0] = asking
    addition.orelse[:0] = statements("_tile_given = None", addition)
    call.args[0] = ast.copy_location(ast.Name("_tile_given", ast.Load()), call)
    fork.args.append(ast.copy_location(ast.Name("_tile_given", ast.Load()), fork))
