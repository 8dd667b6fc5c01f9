"""Runs passes over a launch, so that each step can be verified (TILE_VERIFY_IR) or written out (TILE_DUMP_IR)."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from tile_dsl.ir.errors import InternalError
from tile_dsl.ir.expr import Var
from tile_dsl.ir.printer import format_program
from tile_dsl.ir.stmt import Launch, Program
from tile_dsl.ir.verifier import InvalidIR, verify

P = ParamSpec("P")
R = TypeVar("R")

_dump_numbers = itertools.count()


class PassRunner:
    """`stage` is "traced", which may still hold the user's faults, "checked", or the name of a back end."""

    def __init__(self, stage: str, program: Program, launch: Launch, parameters: Iterable[Var] = ()) -> None:
        self._parameters = parameters
        self._stage, self._program, self._launch = stage, program, launch
        self._verifies, self._folder = os.environ.get("TILE_VERIFY_IR") == "1", os.environ.get("TILE_DUMP_IR")

    def __call__(self, function: Callable[P, R], *arguments: P.args, **keywords: P.kwargs) -> R:
        """The pass returns the launch or its body, alone or followed by what it has decided."""
        result = function(*arguments, **keywords)
        if self._verifies or self._folder:
            self._inspect(function.__name__.lstrip("_"), result)
        return result

    def _inspect(self, name: str, result: Any) -> None:
        code = result[0] if isinstance(result, tuple) and result and isinstance(result[0], tuple | Launch) else result
        self._launch = code if isinstance(code, Launch) else replace(self._launch, body=code)
        program = replace(self._program, launches=(self._launch,))
        if self._folder:
            Path(self._folder).mkdir(parents=True, exist_ok=True)
            file = Path(self._folder, f"{next(_dump_numbers):04}-{program.name}-{self._stage}-{name}.txt")
            file.write_text(format_program(program), encoding="utf-8")
        if self._verifies and self._stage != "traced":
            try:
                verify(program, is_lowered=self._stage != "checked", parameters=self._parameters)
            except InvalidIR as error:
                raise InternalError(f"The pass {name} left invalid IR: {error}", self._launch.location) from error
