"""The error for a name that a public module lacks."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Iterable
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from tile_dsl.frontend.source import here
from tile_dsl.ir.errors import Location, UnsupportedError

_ALLREDUCE = ("attr", "comm_reducer", "tvm_thread_allreduce")  # how TVM spells a reduction across threads


class MissingName(UnsupportedError, AttributeError):
    """Also an AttributeError, so that `hasattr` and imports behave."""


def missing_name(owner: str, name: str, known: Iterable[str]) -> AttributeError:
    is_private = name.endswith("__") or (name.startswith("_") and not name.startswith("__"))  # T.__exp is public
    return AttributeError(name) if is_private else MissingName(*_wording(owner, name, known))


def _wording(owner: str, name: str, known: Iterable[str]) -> tuple[str, Location | None, str]:
    nearest = [f"{owner}.{match}" for match in difflib.get_close_matches(name, list(known))]
    remedy = f"The nearest names are {', '.join(nearest)}." if nearest else "docs/language.md lists what there is."
    if name in _ALLREDUCE:
        remedy = "To combine the threads' values, use T.warp_reduce_sum and its kin, T.alloc_reducer or an atomic."
    return f"There is no {owner}.{name} in this version of tile_dsl.", here(), remedy


class MissingModule(UnsupportedError, ModuleNotFoundError):
    """Also an ImportError, so that a program can fall back."""


class MissingModuleFinder:
    """Comes after Python's own finders, and so is asked only for what the package lacks."""

    @staticmethod
    def find_spec(fullname: str, path: Any = None, target: Any = None) -> None:
        owner, _, name = fullname.rpartition(".")
        if owner.partition(".")[0] == "tile_dsl" and not name.startswith("_"):
            known = getattr(sys.modules.get(owner), "__all__", ())
            raise MissingModule(*_wording(owner, name, known))


def explain_missing_names(*modules: ModuleType) -> None:
    """For public modules that lie below this one, and so cannot import it."""

    def refuse(module: ModuleType, name: str) -> NoReturn:
        raise missing_name(module.__name__, name, module.__all__)

    for module in modules:
        vars(module)["__getattr__"] = partial(refuse, module)
