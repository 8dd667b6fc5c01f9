import pytest
import torch

from tile_dsl import TileError
from tile_dsl.backends import cache
from tile_dsl.backends.cuda.codegen import nvrtc
from tile_dsl.tools import cache_size, clear_cache, diagnosis, doctor
from tile_dsl.tools.command import main


def findings():
    return {finding.name: finding for finding in doctor().findings}


@pytest.mark.backends("cpu", "cuda")
def test_a_working_machine_is_healthy(backend, capsys):
    assert main(["doctor"]) == 0
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert ["ok", "CPU"] in rows and ["ok" if torch.cuda.is_available() else "absent", "GPU"] in rows


def test_each_problem_comes_with_its_fix(monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TILE_TARGET", "gpu")
    monkeypatch.setenv("TILE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    found = findings()
    for name, cause, fix in [
        ("CPU", "no-such-compiler", "unset CXX"),
        ("target", "'gpu'", '"cuda"'),
        ("cache", "cannot write", "TILE_CACHE_DIR"),
    ]:
        assert found[name].status == "problem" and cause in found[name].detail and fix in found[name].fix
    assert main(["doctor"]) == 1 and "Fix: unset CXX" in capsys.readouterr().out


def test_a_card_that_torch_cannot_use_is_a_problem_and_nvrtc_is_then_optional(monkeypatch):
    def missing():
        raise TileError("no NVRTC", remedy="install it")

    monkeypatch.setattr(nvrtc, "_library", missing)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    which = diagnosis.shutil.which
    monkeypatch.setattr(
        diagnosis.shutil, "which", lambda name, **rest: name * (name == "nvidia-smi") or which(name, **rest)
    )
    found = findings()
    assert (found["GPU"].status, found["GPU"].fix) == ("problem", "install a CUDA or ROCm build of torch")
    assert (found["NVRTC"].status, found["NVRTC"].fix) == ("absent", "install it")


def test_clearing_deletes_builds_and_nothing_else(monkeypatch, tmp_path):
    folder = tmp_path / "cache"
    monkeypatch.setenv("TILE_CACHE_DIR", str(folder))
    entry, triton = "a" * 64 + ".binary", "triton/" + "A" * 52
    with cache.locked(entry):
        cache.write(entry, b"x" * 1000)
    ours = [f"{entry}.{'b' * 32}.part", f"{triton}/kernel.cubin"]
    others = [f"tuning/{'c' * 64}.json", "c" * 64 + ".json", "d" * 64 + ".plan", "notes.txt", "locks/mine"]
    others += ["triton/setup.json", "triton/python/library.so", f"{triton}/notes.txt", f"../elsewhere/{entry}"]
    for name in ours + others:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("12345")
    (tmp_path / "elsewhere" / "kernel.cubin").touch()
    (folder / "triton" / ("B" * 52)).symlink_to(tmp_path / "elsewhere")
    expected = (folder, 3, (folder / entry).stat().st_size + 10)
    assert tuple(vars(cache_size()).values()) == tuple(vars(clear_cache()).values()) == expected
    assert cache.read(entry) is None and cache_size().files == 0
    left = {path.resolve() for path in tmp_path.rglob("*") if path.is_file()}
    assert left == {(folder / name).resolve() for name in [*others, "../elsewhere/kernel.cubin"]}


def test_a_cache_that_does_not_exist_is_empty_and_is_not_made(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TILE_CACHE_DIR", str(tmp_path / "none"))
    assert main(["cache"]) == main(["cache", "clear"]) == 0
    usage = f"0 B in 0 files, in {tmp_path / 'none'}"
    assert capsys.readouterr().out == f"{usage}\nDeleted {usage}. Tuning records are kept.\n"
    assert not (tmp_path / "none").exists()
