"""A kernel past one of the GPU's limits is refused before any outside compiler sees it."""

from pathlib import Path

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tile_dsl.backends.cuda.layout.infer import MOST_ELEMENTS_PER_THREAD
from tile_dsl.targets.architectures import _ARCHITECTURES, architecture_named


def source_of(program, architecture="sm_90a"):
    return tile_dsl.compile(program, target=f"cuda:{architecture}").get_kernel_source()


def through(allocate, rows):
    @T.prim_func
    def program(X: T.Tensor((rows, 256)), Y: T.Tensor((rows, 256))):
        with T.Kernel(1, threads=128):
            tile = allocate((rows, 256))
            T.copy(X, tile)
            T.copy(tile, Y)

    return program


@pytest.mark.parametrize(("architecture", "kibibytes"), [("sm_90a", 227), ("sm_80", 163), ("sm_89", 99)])
def test_shared_memory_may_be_filled_but_not_exceeded(architecture, kibibytes):
    assert "shared_memory()" in source_of(through(T.alloc_shared, kibibytes), architecture)
    for rows in (kibibytes + 1, 4096):
        with pytest.raises(
            tile_dsl.TileError, match=rf"(?s)needs {rows * 1024} bytes of shared.*{kibibytes} KiB"
        ) as caught:
            source_of(through(T.alloc_shared, rows), architecture)
        assert "allocate((rows, 256))" in str(caught.value) and "smaller tiles" in caught.value.remedy


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("is_carried", [False, True])
def test_tiles_that_each_iteration_fills_afresh_take_turns_in_shared_memory(is_carried, device):
    tall = T.Tensor((3, 120, 256))

    @T.prim_func
    def program(X: tall, Y: tall, Z: tall):
        with T.Kernel(1, threads=256):
            first, second = T.alloc_shared((120, 256)), T.alloc_shared((120, 256))
            for step in T.serial(3):
                if not is_carried or step == 0:
                    T.copy(X[step, :, :], first)
                for i, j in T.Parallel(120, 256):
                    Y[step, i, j] = first[119 - i, j]
                T.copy(X[2 - step, :, :], second)
                for i, j in T.Parallel(120, 256):
                    Z[step, i, j] = second[i, 255 - j]

    x, y, z = torch.randn(3, 3, 120, 256, device=device)
    if is_carried:
        with pytest.raises(tile_dsl.TileError, match="bytes of shared memory"):
            tile_dsl.compile(program)(x, y, z)
    else:
        tile_dsl.compile(program)(x, y, z)
        assert torch.equal(y, x.flip(1)) and torch.equal(z, x.flip(0, 2))


@pytest.mark.backends(*(f"emulator:{name}" for name in _ARCHITECTURES if name.startswith("sm_")))
def test_the_emulator_has_all_the_shared_memory_of_its_architecture(backend):
    x = torch.randn(architecture_named(backend.removeprefix("emulator:")).shared_bytes // 1024, 256)
    assert torch.equal(tile_dsl.compile(through(T.alloc_shared, len(x)), out_idx=1)(x), x)


@pytest.mark.parametrize("stages", [8, 64])
def test_the_refusal_counts_the_stages(stages):
    @T.prim_func
    def program(X: T.Tensor((2048, 256)), Y: T.Tensor((2048, 256))):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((32, 256))
            for step in T.Pipelined(64, num_stages=stages):
                T.copy(X[step * 32, 0], tile)
                T.copy(tile, Y[step * 32, 0])

    with pytest.raises(tile_dsl.TileError, match=rf"(?s)tile {stages * 32768} in {stages} stages.*num_stages"):
        source_of(program)


def test_a_fragment_may_give_each_thread_only_so_many_elements():
    assert f"[{MOST_ELEMENTS_PER_THREAD}];" in source_of(through(T.alloc_fragment, MOST_ELEMENTS_PER_THREAD // 2))
    with pytest.raises(tile_dsl.TileError, match="tile puts 8192 elements in each thread") as caught:
        source_of(through(T.alloc_fragment, 4096))
    assert "allocate((rows, 256))" in str(caught.value) and "more threads" in caught.value.remedy


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("grid", [(2**31, 1), (2**16, 2**16)])
def test_a_grid_of_too_many_blocks_is_refused(device, grid):
    @T.prim_func
    def program(Y: T.Tensor((1,))):
        with T.Kernel(*grid, threads=32):
            Y[0] = 1

    y = torch.zeros(1, device=device)
    with pytest.raises(tile_dsl.TileError, match=rf"grid of \({grid[0] * grid[1]}, 1, 1\) blocks; the limit is"):
        tile_dsl.compile(program)(y)
    assert y.item() == 0


def test_the_manual_states_these_limits():
    text = (Path(__file__).parents[2] / "docs/language.md").read_text().partition("## Limits")[2]
    for name in ("sm_80", "sm_89", "sm_90a"):
        assert f"{architecture_named(name).shared_bytes // 1024} KiB" in text
    assert f"a fragment in one thread | {MOST_ELEMENTS_PER_THREAD:,}" in text and f"{2**31 - 1:,}" in text
