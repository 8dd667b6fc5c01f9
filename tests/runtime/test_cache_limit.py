"""The disk cache stays within its limit, and a full disk is a clear error."""

import hashlib
import multiprocessing
import os
import resource
import signal
import tempfile
from contextlib import contextmanager

import pytest

from tile_dsl import TileError
from tile_dsl.backends import cache, eviction, host_compiler
from tile_dsl.tools.disk_cache import cache_size

KIB = 1024


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TILE_CACHE_SIZE", "100K")
    monkeypatch.setattr(cache, "_compiler_on_disk", cache._running_compiler)  # hashing it for each write is slow
    return tmp_path


def name(number):
    return hashlib.sha256(str(number).encode()).hexdigest() + ".binary"


def age(path):
    os.utime(path, (0, 0))


def test_the_least_recently_used_builds_go_and_nothing_else(folder):
    kept = [folder / "tuning" / "card" / "kernel.json", folder / "notes.txt", folder / name("someone else's")]
    for path in kept:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(200 * KIB))
        age(path)
    for number in range(80):
        with cache.locked(name(number)):
            cache.write(name(number), bytes(3 * KIB))
        os.utime(folder / name(number), (number, number))
        assert cache.read(name(0)) is not None and cache_size().bytes <= 100 * KIB
    left = [number for number in range(80) if cache.read(name(number))]
    assert left == [0, *range(81 - len(left), 80)] and len(left) > 25
    assert all(path.exists() for path in kept) and len(list((folder / "locks").iterdir())) <= len(left) + 1


def test_a_lower_limit_holds_from_the_next_write(monkeypatch):
    for number in range(20):
        cache.write(name(number), bytes(3 * KIB))
    monkeypatch.setenv("TILE_CACHE_SIZE", "10 KiB")
    cache.write(name("small"), b"")
    assert 0 < cache_size().bytes <= 10 * KIB


def test_tritons_builds_go_whole_and_not_while_it_runs(folder):
    build = folder / "triton" / ("A" * 52)
    build.mkdir(parents=True)
    for file in ("__grp__kernel.json", "kernel.cubin"):
        (build / file).write_bytes(bytes(60 * KIB))
        age(build / file)
    with eviction.using_triton(folder / "triton"):
        cache.write(name(0), bytes(20 * KIB))
    assert len(list(build.iterdir())) == 2
    cache.write(name(1), bytes(20 * KIB))
    assert not build.exists() and cache.read(name(1))


def churn(seed):
    for number in range(seed, 300, 3):
        cache.write(name(number % 70), bytes([number % 70]) * 4 * KIB)
        assert all(cache.read(name(other)) in (None, bytes([other]) * 4 * KIB) for other in range(0, 70, 9))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_may_evict_under_each_other():
    processes = [multiprocessing.get_context("fork").Process(target=churn, args=(seed,)) for seed in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 3 and 0 < cache_size().bytes <= 110 * KIB


def test_a_limit_that_is_no_size_is_refused(monkeypatch):
    monkeypatch.setenv("TILE_CACHE_SIZE", "plenty")
    with pytest.raises(TileError, match="TILE_CACHE_SIZE is 'plenty'"):
        cache.write(name(0), b"")


@contextmanager
def files_of_at_most(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_no_room_for_the_source_is_a_clear_error():
    with pytest.raises(TileError, match="(?s)temporary folder .*File too large.*TMPDIR"), files_of_at_most(0):
        host_compiler.build_library("int x;")


def test_no_room_for_the_compiler_is_a_clear_error(folder, monkeypatch):
    compiler = folder / "compiler"
    compiler.write_text("#!/bin/sh\necho 'ld: final link failed: No space left on device'; exit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(TileError, match="(?s)temporary folder .*No space left on device.*TMPDIR"):
        host_compiler.build_library("int x;")


def test_a_missing_temporary_folder_is_a_clear_error(folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "gone"))
    with pytest.raises(TileError, match="(?s)cannot make a temporary folder.*TMPDIR"):
        host_compiler.build_library("int x;")
