"""Every statement declares its effects, and every pass can be verified and written out."""

from dataclasses import dataclass

import pytest

import tile_dsl
import tile_dsl.language as T
from tests.mutations import FAULTS, ROOT
from tile_dsl.backends.cuda import pipeline
from tile_dsl.ir.printer import format_program
from tile_dsl.ir.stmt import Let, Stmt
from tile_dsl.ir.visit import transform


def source(target):
    @T.prim_func
    def program(X: T.Tensor((64,))):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                value = T.exp(X[i])
                X[i] = value * value

    return tile_dsl.compile(program, target=target).get_kernel_source()


def test_a_statement_must_declare_its_effects():
    with pytest.raises(TypeError, match="Prefetch must define `effects`"):

        @dataclass(frozen=True, eq=False)
        class Prefetch(Stmt):
            pass


def test_a_pass_that_leaves_invalid_ir_is_named(monkeypatch):
    def drop_bindings(context, body):
        return transform(body, lambda stmt: () if isinstance(stmt, Let) else stmt)

    monkeypatch.setattr(pipeline, "_PASSES", (drop_bindings, *pipeline._PASSES))
    with pytest.raises(tile_dsl.InternalError, match="drop_bindings left invalid IR: value is not in scope"):
        source("cuda:sm_90a")


@pytest.mark.parametrize("target, last", [("cuda:sm_90a", "avoid_ptxas_faults"), ("cpu", "shield_masked_groups")])
def test_one_switch_writes_out_every_step(target, last, monkeypatch, tmp_path):
    monkeypatch.setenv("TILE_DUMP_IR", str(tmp_path / "steps"))
    source(target)
    files = sorted((tmp_path / "steps").iterdir())
    assert files[0].stem.endswith("program-traced-localise_fragments") and files[-1].stem.endswith(last)
    assert all("exp(" in file.read_text() for file in files)


def test_errors_tell_a_wrong_program_from_an_unsupported_one():
    def define(size, index):
        @T.prim_func
        def program(X: T.Tensor((1,))):
            with T.Kernel(1):
                tile = T.alloc_shared((size,))
                T.clear(tile)
                X[0] = tile[index]

        return tile_dsl.compile(program, target="cuda:sm_80").get_kernel_source()

    with pytest.raises(tile_dsl.ProgramError):
        define(8, 8)
    with pytest.raises(tile_dsl.UnsupportedError, match="shared memory"):
        define(2**16, 0)


def test_every_fault_that_can_be_planted_still_has_its_place():
    counts = {name: (ROOT / "dsl/tile_dsl" / f.file).read_text().count(f.right) for name, f in FAULTS.items()}
    assert [name for name, count in counts.items() if count != 1] == []
    tests = [fault.test.partition("[")[0].split("::") for fault in FAULTS.values() if isinstance(fault.test, str)]
    assert [name for file, name in tests if f"def {name}(" not in (ROOT / file).read_text()] == []


def test_a_program_prints_as_in_the_first_release():
    """Tuning records and the names of exported ops hold digests of this text."""

    @T.prim_func
    def program(X: T.Tensor((128,))):
        with T.Kernel(1, threads=256):
            T.use_swizzle(4)
            with T.ws(1):
                T.clear(X)
                T.wait_wgmma(0)
                T.sync_threads(1, 128)

    assert format_program(tile_dsl.compile(program).program).splitlines()[2:] == [
        "  launch block_x in grid(1), thread in threads(256) panel 4 row:",
        "    team(thread=member, members=range(128, 256)):",
        "      fill(X, value=0.0)",
        "      awaitproducts(pending=0)",
        "      meet(number=1, count=128, waits=True)",
    ]
