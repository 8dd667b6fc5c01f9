"""The error for a name that a public module lacks."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from tile_dsl.frontend.source import here
from tile_dsl.ir.errors import Location, UnsupportedError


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
