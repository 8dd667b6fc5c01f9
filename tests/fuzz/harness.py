"""Runs one program's source on the current target, and compares every tensor and its surroundings with the reference.

A source defines `program`, and a literal `CALL`: `tf32`, the `scalars` and run-time sizes, and for each tensor its
dtype, shape, strides, offset in its storage, and the range of its initial values. It may name the `kinds` of
statement in the program, and the `fault` for which it must be refused.
"""

import ast
import importlib.util
import os
import re
import tempfile
import traceback
import zlib
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import tile_dsl
from tile_dsl.backends.cuda.schedule import multicast
from tile_dsl.runtime.compilation import Compiler

from .reference import Fault, Illegal, interpret

MARGIN = 256  # elements on each side of a tensor
SENTINEL = 113  # what surrounds integers; NaN surrounds floats

# What a call in the generated CUDA source shows to be in use.
FEATURES = {
    "wgmma": "wgmma_commit",
    "wgmma from registers": "::registers(",
    "TMA loads": "tma_load",
    "TMA stores": "tma_store",
    "TMA additions": "tma_reduce",
    "turns": "tile::arrive(",
    "stmatrix": "store_matrices",
    "mma": "tile::mma",
    "ldmatrix": "load_matrices",
    "cp.async": "copy_async<",
    "pairs": "tile::pair_",
    "prefetches": "_ahead[",
    "shuffles": "shuffle_xor",
    "vectors": "load_vector",
    "multicast": "tma_multicast",
    "two consumers": "int consumer =",
    "realigning": "tile::realign",
    "neighbours": "_near[",
    "vector atomics": "atomic_add_vector",
}


@dataclass(frozen=True)
class Outcome:
    verdict: str  # right, compiled, wrong, crashed, hung, refused, accepted, or oversized for the target
    detail: str = ""
    features: tuple[str, ...] = ()


def parse(source):
    """The module, its program and its call."""
    module = ast.parse(source)
    function = next(node for node in module.body if isinstance(node, ast.FunctionDef))
    return module, function, ast.literal_eval(module.body[-1].value)


def initial_values(name, description):
    dtype, shape, _, _, (low, high) = description
    values = np.random.default_rng(zlib.crc32(name.encode())).integers(low, high + 1, shape)
    return torch.from_numpy(values).to(getattr(torch, dtype)).double().numpy()  # 8-bit floats round even these


def expected_values(source):
    """Every tensor after the call. Raises `Illegal` if the program has no single meaning."""
    _, function, call = parse(source)
    tensors = {name: (initial_values(name, about), about[0]) for name, about in call["tensors"].items()}
    interpret(function, tensors, call["scalars"])
    return {name: data for name, (data, _) in tensors.items()}


def has_its_fault(source):
    """Whether the first thing that the reference finds amiss is the fault that the call names."""
    try:
        expected_values(source)
    except Illegal as error:
        return isinstance(error, Fault) and str(error) == parse(source)[2]["fault"]
    return False


def storage_for(description, values):
    dtype, shape, strides, offset, _ = description
    dtype = getattr(torch, dtype)
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch.full((offset + span + 2 * MARGIN,), torch.nan if dtype.is_floating_point else SENTINEL, dtype=dtype)
    view_of(storage, description).copy_(torch.from_numpy(values))
    return storage


def view_of(storage, description):
    _, shape, strides, offset, _ = description
    return storage.as_strided(shape, strides, MARGIN + offset)


def difference(name, description, storage, values):
    actual = view_of(storage, description).double().numpy()
    if len(places := np.argwhere(actual != values)):
        first = tuple(map(int, places[0]))
        return f"{name}{list(first)} is {actual[first]}, not {values[first]}; {len(places)} of {values.size} differ"
    if not np.array_equal(storage.double(), storage_for(description, values).double(), equal_nan=True):
        return f"memory around {name} was written"
    return None


@contextmanager
def compiled(source):
    """The kernel, while its file exists and torch's precision is the call's."""
    precision = torch.get_float32_matmul_precision()
    with tempfile.TemporaryDirectory(prefix="tile-fuzz-") as folder:
        path = Path(folder, "fuzzed.py")
        path.write_text(source)
        specification = importlib.util.spec_from_file_location("fuzzed", path)
        module = importlib.util.module_from_spec(specification)
        torch.set_float32_matmul_precision("high" if parse(source)[2]["tf32"] else "highest")
        try:
            specification.loader.exec_module(module)
            # So that a few small blocks form clusters too.
            with mock.patch.multiple(
                multicast, LEAST_MULTICAST_BLOCKS=2, LEAST_MULTICAST_ITERATIONS=0, LEAST_MULTICAST_BYTES=0
            ):
                yield tile_dsl.compile(module.program)
        except tile_dsl.TileError as error:
            error.rendered = str(error)
            raise
        finally:
            torch.set_float32_matmul_precision(precision)


@contextmanager
def recorded_builds(wide):
    """The source of each build that runs. `wide` asks for 64-bit addresses, which only huge tensors would get."""
    sources, original = [], Compiler.compile

    def recording(compiler, target, assumptions, machine):
        artifact = original(compiler, target, replace(assumptions, wide=wide), machine)
        sources.append(artifact.source)
        return artifact

    with mock.patch.object(Compiler, "compile", recording):
        yield sources


def launched(kernel, source, device):
    """Each tensor's storage after a call."""
    _, function, call = parse(source)
    tensors = call["tensors"]
    storages = {name: storage_for(about, initial_values(name, about)).to(device) for name, about in tensors.items()}
    arguments = call["scalars"] | {name: view_of(storages[name], about) for name, about in tensors.items()}
    kernel.launch(*(arguments[parameter.arg] for parameter in function.args.args))
    return storages


def first_difference(kernel, source, device, expected):
    tensors, storages = parse(source)[2]["tensors"], launched(kernel, source, device)
    details = (difference(name, about, storages[name].cpu(), expected[name]) for name, about in tensors.items())
    return next(filter(None, details), None)


def check(source, device, seed, expected=None):
    """Runs twice. On the emulator, asynchronous work lands first as late as it may, and then as `seed` decides."""
    if "fault" in parse(source)[2]:
        return check_refused(source, device)
    expected = expected or expected_values(source)
    try:
        with compiled(source) as kernel, recorded_builds(wide=seed % 8 == 7) as sources, mock.patch.dict(os.environ):
            os.environ.pop("TILE_EMULATOR_SEED", None)
            detail = first_difference(kernel, source, device, expected)
            os.environ["TILE_EMULATOR_SEED"] = str(seed + 1)
            detail = detail or first_difference(kernel, source, device, expected)
    except tile_dsl.TileError as error:
        return Outcome(verdict_on(error), error.rendered)
    except Exception as error:
        return Outcome("crashed", f"{error!r}\n{traceback.format_exc(limit=-8)}")
    features = tuple(feature for feature, text in FEATURES.items() if any(text in code for code in sources))
    return Outcome("wrong" if detail else "right", detail or "", features)


def check_refused(source, device):
    """Right only if it is refused before it runs, at one of the fault's lines: a GPU has no sanitizer."""
    fault = parse(source)[2]["fault"]
    try:
        with compiled(source) as kernel:
            launched(kernel, source, device)
    except tile_dsl.TileError as error:
        if re.search(r"\(block \d+, \d+, \d+\)", error.message):
            return Outcome("accepted", f"it ran, with {fault}\n{error.rendered}")
        is_at_fault = error.location and re.search(r"(?i)\bbad", source.splitlines()[error.location.line - 1])
        return Outcome("right") if is_at_fault else Outcome(verdict_on(error), error.rendered)
    except Exception as error:
        return Outcome("crashed", f"{error!r}\n{traceback.format_exc(limit=-8)}")
    return Outcome("accepted", f"it ran, with {fault}")


def check_compiles(source):
    try:
        with compiled(source) as kernel:
            kernel.get_assembly()
    except tile_dsl.TileError as error:
        return Outcome("crashed" if "could not compile" in error.message else verdict_on(error), error.rendered)
    except Exception as error:
        return Outcome("crashed", f"{error!r}\n{traceback.format_exc(limit=-8)}")
    return Outcome("compiled", "")


def verdict_on(error):
    """The program is legal, so a report from the sanitizer shows a fault in the compiler."""
    if "bytes of shared memory" in error.message:
        return "oversized"
    frames = traceback.extract_tb(error.__traceback__)
    if any(frame.name in ("exec_module", "lower", "compile") for frame in frames):
        return "crashed" if any(frame.name == "build" for frame in frames) else "refused"
    return "hung" if "deadlock" in error.message.lower() else "wrong"
