"""From the words of a command line to a kernel and its arguments."""

from __future__ import annotations

import argparse
import ast
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable
from functools import reduce
from importlib.machinery import SourceFileLoader
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tile_dsl.autotuner.tuned import Tuned
from tile_dsl.frontend.tracer import PrimFunc
from tile_dsl.ir.errors import TileError
from tile_dsl.jit.eager import EagerKernel
from tile_dsl.jit.factory import KernelFactory
from tile_dsl.jit.kernel import JITKernel

_WORDS = {"true": True, "false": False, "none": None}


def load_kernel(source: str, function: str) -> Any:
    """`function` may be empty, if the file or module has just one kernel."""
    module = _load(source)
    kinds = EagerKernel | KernelFactory | JITKernel | PrimFunc | Tuned
    names = [name for name, value in vars(module).items() if isinstance(value, kinds)]
    remedy = f"Name one of {', '.join(names)}." if names else "Name a function that returns a @T.prim_func."
    if not function and len(names) != 1:
        raise TileError(f"{source} has {len(names) or 'no'} kernels at its top level.", remedy=remedy)
    try:
        return reduce(getattr, (function or names[0]).split("."), module)
    except AttributeError:
        raise TileError(f"{source} has no `{function}`.", remedy=remedy) from None


def _load(source: str) -> ModuleType:
    """As `python file` and `python -m module` find it, but not as `__main__`, and with no arguments."""
    path, arguments, sys.argv = Path(source), sys.argv, [source]
    sys.path.insert(0, os.getcwd())
    try:
        is_path = path.is_file() or source.endswith(".py") or not re.fullmatch(r"\w+(\.\w+)*", source)
        return _load_file(path) if is_path else importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise
        raise TileError(f"There is no module or file {source}.", remedy="Check its name, and this folder.") from None
    except SystemExit:
        remedy = 'Put what it runs under `if __name__ == "__main__":`.'
        raise TileError(f"{source} exits when it is imported.", remedy=remedy) from None
    finally:
        sys.argv = arguments


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise TileError(f"There is no file {path}.", remedy="Name a Python file, or a module, and then the kernel.")
    if path.suffix == ".ipynb":
        raise TileError(f"{path} is a notebook.", remedy="Call the functions of `tile_dsl.tools` in one of its cells.")
    path = path.resolve()
    root, name = import_place(path)
    sys.path.insert(0, str(root))
    name = f"{name}_file" if name in sys.modules else name
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def import_place(path: Path) -> tuple[Path, str]:
    """The folder from which a file is imported, and its name as a module."""
    packages = [folder.name for folder in takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents)]
    return path.parents[len(packages)], ".".join([*reversed(packages), path.stem])


def read_sizes(text: str) -> tuple[int, ...]:
    """A grid or a block."""
    if not re.fullmatch(r"\d+([,x]\d+){0,2}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not one to three sizes, such as 256 or 16,16")
    return tuple(map(int, re.split("[,x]", text)))


def read_assignments(words: Iterable[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for word in words:
        name, _, text = word.partition("=")
        if not name.isidentifier() or not text:
            raise TileError(f"{word!r} is not NAME=VALUE.", remedy="Write such as M=4096, with no spaces.")
        if name in values:
            raise TileError(f"`{name}` is given twice.", remedy="Leave one out.")
        values[name] = read_value(name, text)
    return values


def read_value(name: str, text: str) -> Any:
    """A Python literal, a tensor as `float16[8,64]`, one of torch's dtypes, or else the text itself."""
    if parts := re.fullmatch(r"(?:torch\.|T\.)?(\w+)\[(.*)\]", text):
        dtype, sizes = getattr(torch, parts[1], None), [size for size in re.split(r"[,x\s]+", parts[2]) if size]
        if not isinstance(dtype, torch.dtype) or not all(size.isdecimal() for size in sizes):
            raise TileError(f"{text!r} does not describe a tensor.", remedy=f"Write such as {name}=float16[8,64].")
        return torch.empty([int(size) for size in sizes], dtype=dtype, device="meta")
    if text.startswith("torch.") and isinstance(
        dtype := getattr(torch, text.removeprefix("torch."), None), torch.dtype
    ):
        return dtype
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        if text[0].isdecimal():
            raise TileError(f"`{name}` is {text!r}, which is not a number.", remedy="Write it out in digits.") from None
        return _WORDS.get(text.lower(), text.removeprefix("T."))
