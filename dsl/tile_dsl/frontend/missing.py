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

_ABSENT = {  # what TileLang has in modules that we have too
    "tile_dsl.ir": "get_buffer_span get_stmt_span make_span set_buffer_span set_stmt_span span_coverage "
    "span_to_location",
    "tile_dsl.layout": "PartialFragment SwizzleMode",
    "tile_dsl.testing": "process_func regression",
}


class MissingName(UnsupportedError, AttributeError):
    """Also an AttributeError, so that `hasattr` and imports behave."""


class Unavailable:
    """Something of TileLang's that we cannot honour. It can be imported and named, and is refused where it is used."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedError(f"tile_dsl cannot honour {self.__name__}.", here(), "docs/porting.md says what to use.")

    __bool__ = __iter__ = __contains__ = __enter__ = __exit__ = __instancecheck__ = __getitem__ = __index__ = __call__

    def __getattr__(self, name: str) -> Unavailable:
        if name.startswith("_") or name == "pytestmark":
            raise AttributeError(name)
        return Unavailable(f"{self.__name__}.{name}")

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (type(self.__name__, (), {"__new__": self}),)

    def __or__(self, other: Any) -> Any:
        """In an annotation."""
        return self

    __ror__ = __or__

    def __repr__(self) -> str:
        return f"<unavailable {self.__name__}>"


def missing_name(owner: str, name: str, known: Iterable[str]) -> AttributeError:
    is_private = name.endswith("__") or (name.startswith("_") and not name.startswith("__"))  # T.__exp is public
    return AttributeError(name) if is_private else MissingName(*_wording(owner, name, known))


def _wording(owner: str, name: str, known: Iterable[str]) -> tuple[str, Location | None, str]:
    nearest = [f"{owner}.{match}" for match in difflib.get_close_matches(name, list(known))]
    remedy = f"The nearest names are {', '.join(nearest)}." if nearest else "docs/language.md lists what there is."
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

    def refuse(module: ModuleType, name: str) -> Unavailable:
        if name in _ABSENT.get(module.__name__, "").split():
            return Unavailable(f"{module.__name__}.{name}")
        raise missing_name(module.__name__, name, vars(module).get("__all__", ()))

    for module in modules:
        vars(module)["__getattr__"] = partial(refuse, module)
