"""The short way from a call of an eager-style kernel to its launch, written out for each signature.

Python's own argument binding and one dictionary look-up cost a fraction of any general loop, and of the dispatcher.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from tile_dsl.compat.dispatcher import is_autocasting, is_observed
from tile_dsl.frontend.scalar_types import type_of_argument
from tile_dsl.frontend.signature import Definition
from tile_dsl.jit.constants import serialise
from tile_dsl.library.operator import PLAIN_TENSORS

# The user's parameters may have any name, so the template's own start with `_t_`.
_TEMPLATE = """
def direct{signature}:
    if {unusual} or _t_is_observed() or ({requires_grad}) and _t_is_grad_enabled():
        return _t_dispatch(({run_time}), ({constants}))
    _t_key = ({key})
    _t_is_current, _t_run = _t_find(_t_key, _t_unknown)
    _t_outputs = _t_run({run_time}) if _t_is_current() else _t_miss(_t_key, ({run_time}), ({constants}))
    return {result}

def keyed({run_time} {constants}):
    _t_key = ({key})
    _t_is_current, _t_run = _t_find(_t_key, _t_unknown)
    return _t_run({run_time}) if _t_is_current() else _t_miss(_t_key, ({run_time}), ({constants}))
"""


def direct_call(
    definition: Definition,
    sees_strides: bool,
    circumstances: Callable[..., Any] | None,
    casts: bool,
    calls: dict[Any, Any],
    miss: Callable[..., Any],
    dispatch: Callable[..., Any],
    visible: Callable[..., Any] | None,
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Two functions that look a call up in `calls`, or else ask `miss`. The first hands unusual calls to `dispatch`.

    `calls` holds pairs of a test that the trace is still current, and what runs it. `visible` makes the result
    of a list of outputs, unless the kernel returns them all. With `casts`, a call under autocast is unusual.
    """
    names = {
        kind: [item.name for item in definition.parameters if item.kind == kind] for kind in ("tensor", "constant")
    }
    run_time = [item.name for item in definition.parameters if item.kind != "constant"]
    bare = [
        item.replace(annotation=item.empty, default=item.empty) for item in definition.signature.parameters.values()
    ]
    layout = "{0}.dtype, {0}.shape" + (", {0}.stride()" if sees_strides else "")
    key = [f"None if {name} is None else ({layout.format(name)})" for name in names["tensor"]]
    key += [f"{name} if _t_type({name}) is _t_int else _t_serialise({name})" for name in names["constant"]]
    untyped = [item.name for item in definition.parameters if item.kind == "scalar" and item.annotation is None]
    key += [f"_t_type({name}), _t_type_of_argument({name})" for name in untyped]
    key += [f"_t_circumstances({', '.join(run_time)})"] if circumstances else []
    unusual = [
        f"{name} is not None and (_t_type({name}) not in _t_plain or {name}.is_meta)" for name in names["tensor"]
    ]
    scalars = [item.name for item in definition.parameters if item.kind == "scalar"]
    unusual += [f"_t_type({name}) in _t_plain" for name in scalars] + (["_t_is_autocasting()"] if casts else [])
    general = "_t_outputs[0] if _t_len(_t_outputs) == 1 else (*_t_outputs,) or None"
    text = _TEMPLATE.format(
        signature=inspect.Signature(bare),
        unusual=" or ".join(unusual) or "False",
        requires_grad=" or ".join(f"{name} is not None and {name}.requires_grad" for name in names["tensor"])
        or "False",
        run_time="".join(f"{name}, " for name in run_time),
        constants="".join(f"{name}, " for name in names["constant"]),
        key="".join(f"{part}, " for part in key),
        result="_t_visible(_t_outputs)"
        if visible
        else "_t_outputs[0]"
        if len(definition.results or ()) == 1
        else general,
    )
    helpers: dict[str, Any] = {
        "type": type,
        "int": int,
        "len": len,
        "serialise": serialise,
        "type_of_argument": type_of_argument,
        "plain": PLAIN_TENSORS,
        "find": calls.get,
        "unknown": (bool, None),
        "is_observed": is_observed,
        "is_grad_enabled": torch.is_grad_enabled,
        "is_autocasting": is_autocasting,
        "visible": visible,
        "circumstances": circumstances,
        "miss": miss,
        "dispatch": dispatch,
    }
    scope: dict[str, Any] = {f"_t_{name}": helper for name, helper in helpers.items()}
    exec(compile(text, __file__ + ".generated", "exec"), scope)
    direct, function = scope["direct"], definition.function
    direct.__defaults__, direct.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    direct.__name__ = direct.__qualname__ = function.__name__
    return direct, scope["keyed"]
