"""Runs tests on each back end that this machine has, with a cache of their own."""

import gc
import importlib.util
import os
import shutil
import tempfile
from functools import partial

import pytest
import torch

from tile_dsl.backends import host_compiler
from tile_dsl.backends.cpu import backend as cpu_backend
from tile_dsl.runtime.stack import call_with_room

BACKENDS = ("cpu", "emulator", "cuda")
NOT_FOR_TRITON = {
    "emulator",
    "thread groups",
    "test_fuzzed_roles",
}  # folders and files, of CUDA C++ and of warp specialisation
ABOVE_THE_BACK_ENDS = {"checkpoints", "formulas", "layers", "library", "models", "tuning"}  # folders
AS_RELEASED = {"test_layer_op_values", "test_real_weights"}  # files among them
HAS_GOLD = shutil.which("ld.gold") is not None


def pytest_addoption(parser):
    parser.addoption(
        "--backend", action="append", choices=(*BACKENDS, "triton"), help="run only these back ends' tests"
    )


def pytest_configure(config):
    os.environ.setdefault("TILE_VERIFY_IR", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # or one worker's idle threads spin on another's core
    gc.set_threshold(50_000)  # tracing makes many objects and few cycles
    config.add_cleanup(gc.unfreeze)  # or Triton's bindings report leaks at exit
    # Set before xdist starts its workers, so that they all inherit the same folders.
    for variable in ("TILE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        if variable not in os.environ:
            folder = os.environ[variable] = tempfile.mkdtemp(prefix="tile-tests-")
            config.add_cleanup(lambda folder=folder: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """Or each full collection walks all of torch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Tracing, ours and torch's, recurses as deeply as lowering does."""
    item.runtest = partial(call_with_room, item.runtest)
    return (yield)


def is_available(name):
    """On a ROCm build of torch, "cuda" stands for the AMD GPU. An NVIDIA GPU also runs older architectures."""
    kind, _, capability = name.partition(":sm_")
    if kind == "cuda" and capability and torch.cuda.is_available():
        wanted, card = divmod(int(capability.rstrip("a")), 10), torch.cuda.get_device_capability()
        return not torch.version.hip and (wanted == card if capability.endswith("a") else wanted <= card)
    if kind.startswith(("triton", "hip")):
        return getattr(importlib.util.find_spec("triton"), "origin", None) is not None  # not our folder of that name
    return kind != "cuda" or torch.cuda.is_available()


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("backends")
        names = marker.args if marker else BACKENDS
        is_asked = "triton" in (metafunc.config.getoption("backend") or ())
        path = metafunc.definition.path
        if {path.parent.name, path.stem} & NOT_FOR_TRITON or "triton" in names:
            names = [name for name in names if name != "cuda" or not torch.version.hip]
        elif is_asked and "cuda" in names and (torch.cuda.is_available() or len(names) > 1):
            # What runs on a GPU goes through Triton. With no GPU, what can take CPU tensors is interpreted.
            names = dict.fromkeys((*names, "triton"))
        metafunc.parametrize("backend", [name for name in names if is_available(name)], indirect=True)


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("backend"):
        kinds = [str(item.callspec.params.get("backend")) if hasattr(item, "callspec") else "" for item in items]
        wanted = [kind.split(":")[0] in chosen for kind in kinds]
        config.hook.pytest_deselected(items=[item for item, keep in zip(items, wanted, strict=True) if not keep])
        items[:] = [item for item, keep in zip(items, wanted, strict=True) if keep]


@pytest.fixture(autouse=True)
def quick_builds(request, monkeypatch):
    """Building takes half of the suite's time, so tests of what lies above the back ends optimise CPU kernels less."""
    if HAS_GOLD:
        monkeypatch.setattr(host_compiler, "_FLAGS", (*host_compiler._FLAGS, "-fuse-ld=gold"))
    if request.path.parent.name in ABOVE_THE_BACK_ENDS and request.path.stem not in AS_RELEASED:
        flags = cpu_backend._flags
        monkeypatch.setattr(cpu_backend, "_flags", lambda *arguments: [*flags(*arguments), "-Og"])


@pytest.fixture(autouse=True)
def same_start(monkeypatch):
    """Every test starts with one seed, and with no target left over from the shell."""
    monkeypatch.delenv("TILE_TARGET", raising=False)
    torch.manual_seed(0)


@pytest.fixture
def backend(request, monkeypatch, same_start):
    """The name of each back end in turn, set as the target. `@pytest.mark.backends(...)` narrows the choice."""
    monkeypatch.setenv("TILE_TARGET", request.param)
    return request.param


@pytest.fixture
def device(backend):
    """The torch device on which each back end in turn takes its tensors."""
    return "cuda" if backend.startswith("cuda") or (backend == "triton" and torch.cuda.is_available()) else "cpu"
