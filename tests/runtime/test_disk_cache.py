"""The disk cache misses when it must, hits when it can, and survives whatever happens to its folder."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tile_dsl import TileError
from tile_dsl.backends import cache, cpu
from tile_dsl.backends.interface import Options
from tile_dsl.runtime.executable import Executable

N = T.dynamic("N")


def mapper(amount=1, function=lambda a, b: a + b, options=None, target=None):
    """A new executable, which knows only what is on disk."""

    @T.prim_func
    def program(X: T.Tensor((N,), T.float32), Y: T.Tensor((N,), T.float32)):
        with T.Kernel(T.ceildiv(N, 32), threads=32) as block:
            T.device_assert(X[0] >= 0, "X starts below zero")
            for i in T.Parallel(32):
                Y[block * 32 + i] = function(X[block * 32 + i], amount)

    return Executable(tile_dsl.compile(program, out_idx=[1]).program, options or Options(), target)


def run(executable):
    return executable(torch.tensor([2.0, 3.0]))[0].tolist()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def steps(folder, monkeypatch):
    """The names of the CPU back end's steps, in the order in which they run."""
    taken = []

    def recorded(name, step):
        return lambda *arguments: (taken.append(name), step(*arguments))[1]

    for name in ("generate", "build"):
        monkeypatch.setattr(cpu, name, recorded(name, getattr(cpu, name)))
    return taken


def test_whatever_changes_the_code_misses(steps, monkeypatch):
    assert run(mapper()) == [3, 4]
    assert run(mapper(amount=2)) == [4, 5]
    assert run(mapper(amount=2, function=lambda a, b: a * b)) == [4, 6]
    assert run(mapper(options=Options(compile_flags=("-O1",)))) == [3, 4]
    monkeypatch.setattr(cpu, "toolchain", lambda target: "another compiler")
    assert run(mapper()) == [3, 4]
    assert steps == ["generate", "build"] * 5


def test_a_hit_does_no_work_and_keeps_the_fault_sites(steps, folder):
    assert [run(mapper(amount)) for amount in (1, 2)] == [[3, 4], [4, 5]]
    steps.clear()
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    assert [run(mapper(amount)) for amount in (2, 1)] == [[4, 5], [3, 4]]
    with pytest.raises(TileError, match=r"(?s)X starts below zero.*T\.device_assert"):
        mapper()(torch.tensor([-1.0]))
    assert steps == []


def test_sizes_do_not_cause_compiles(steps):
    executable, x = mapper(), torch.ones(513)
    for length in range(1, 513):
        for view in (x[:length], x[1 : length + 1]):
            assert torch.equal(executable(view)[0], view + 1)
    assert steps.count("generate") == 2  # aligned and not


def test_damaged_entries_are_built_again(folder):
    run(mapper())
    entries = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    assert len(entries) == 2

    def flipped(content, position):
        return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]

    for path, content in entries.items():
        other = next(stored for stored in entries.values() if stored != content)
        flips = [flipped(content, position) for position in (0, 15, 30, len(content) // 2, len(content) - 1)]
        for damaged in (b"", content[:40], content[:-1], content + b"\0", other, *flips):
            path.write_bytes(damaged)
            assert cache.read(path.name) is None
        assert run(mapper()) == [3, 4]
        assert cache.read(path.name) is not None


def test_a_folder_that_cannot_be_written_costs_only_time(folder, steps):
    folder.write_text("a file in the folder's place stops even the superuser")
    assert run(mapper()) == run(mapper()) == [3, 4]
    assert steps == ["generate", "build"] * 2


def test_a_read_only_folder_still_hits(folder, steps):
    run(mapper())
    shutil.rmtree(folder / "locks")
    folder.chmod(0o555)
    try:
        assert run(mapper()) == [3, 4] and steps == ["generate", "build"]
        assert run(mapper(amount=2)) == [4, 5]
    finally:
        folder.chmod(0o755)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_eight_processes_build_once_though_the_first_builder_is_killed(folder, monkeypatch):
    context = multiprocessing.get_context("fork")
    builds, build = context.Value("i", 0), cpu.build

    def die_the_first_time(*arguments):
        builds.value += 1
        if builds.value == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return build(*arguments)

    def work():
        torch.set_num_threads(1)  # the parent's pool of threads is not forked with it
        os._exit(0 if run(mapper()) == [3, 4] else 1)

    monkeypatch.setattr(cpu, "build", die_the_first_time)
    processes = [context.Process(target=work, daemon=True) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert sorted(process.exitcode for process in processes) == [-signal.SIGKILL] + [0] * 7
    assert builds.value == 2


def test_the_key_follows_the_compilers_content_and_not_its_place_or_times(tmp_path, monkeypatch):
    original = cache._compiler_on_disk()
    package = shutil.copytree(Path(tile_dsl.__file__).parent, tmp_path / "tile_dsl", copy_function=shutil.copy)
    headers = shutil.copytree(cache.include_directory(), tmp_path / "csrc", copy_function=shutil.copy)
    monkeypatch.setattr(cache, "__file__", str(package / "backends" / "cache.py"))
    monkeypatch.setattr(cache, "include_directory", lambda: headers)
    hashes = [cache._compiler_on_disk()]
    for path in (package / "ir" / "simplify.py", headers / "common" / "scalar.h"):
        path.write_text(path.read_text() + "\n")
        hashes.append(cache._compiler_on_disk())
    assert hashes[0] == original and len(set(hashes)) == 3


def test_each_target_has_its_entry_and_a_hit_loads_no_nvrtc(folder):
    pytest.importorskip("nvidia")
    for target in ("cuda:sm_80", "cuda:sm_90a"):
        mapper(target=target).remarks()
    entries = sorted(folder.glob("*.*"))
    assert len(entries) == 4
    script = f"""
import runpy, sys
runpy.run_path({__file__!r})["mapper"](target="cuda:sm_90a").remarks()
print(sys.modules["tile_dsl.backends.cuda.codegen.nvrtc"]._library.cache_info().currsize > 0)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "False\n", result.stderr
    assert sorted(folder.glob("*.*")) == entries
