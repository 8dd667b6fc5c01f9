"""Barriers, shuffles, atomics and stmatrix behave alike on the emulator, in any order of threads, and on the GPU."""

import re

import pytest
import torch
from handwritten import Map, Module

from tile_dsl.backends.sources import include_directory

MODULE, HOPPER_MODULE = Module("threads.cu"), Module("hopper_threads.cu")
twins = pytest.mark.backends("emulator", "cuda")


@pytest.fixture(params=["", "7"], ids=["in-order", "seeded"])
def any_order(request, monkeypatch, default_schedule):
    monkeypatch.setenv("TILE_EMULATOR_SEED", request.param)


def integers(*shape, device):
    return torch.zeros(shape, dtype=torch.int32, device=device)


def declarations(folder, pattern):
    """Each wrapper's template head, result, name and parameters, and each macro's name and parameters."""
    paths = [path for path in (include_directory() / folder).glob(pattern) if path.stem not in ("math", "machine")]
    text = re.sub(r"\s+", " ", re.sub(r"//.*", "", "\n".join(path.read_text() for path in paths)))
    wrappers = re.findall(r"(?:template <[^>]*> )?(?<!static )TILE_INLINE [^{]*\)(?= \{)", text)
    return {*wrappers, *re.findall(r"#define TILE_(?:KERNEL\([^)]*\)|TENSOR_MAP)", text)}


def test_every_wrapper_has_a_twin_with_its_signature():
    wrappers = declarations("cuda", "*.cuh")
    assert "template <int N> TILE_INLINE void wgmma_wait()" in wrappers
    assert declarations("emulator", "*.h") == wrappers


@twins
def test_each_thread_of_each_block_runs_once(device):
    out = integers(4, 3, 2, 40, device=device)
    MODULE.run("indices", out, 2, 3, threads=40, grid=(2, 3, 4))
    z, y, x, thread = torch.meshgrid(*map(torch.arange, out.shape), indexing="ij")
    assert torch.equal(out.cpu().long(), x + 10 * y + 100 * z + 1000 * thread)


@twins
def test_shuffles_move_values_of_every_width(device, any_order):
    values = torch.randperm(64, device=device).double() - 20
    for mask in (1, 6, 16, 31):
        outs = [torch.zeros(64, dtype=dtype, device=device) for dtype in (torch.float64, torch.float16, torch.int8)]
        firsts = integers(64, device=device)
        MODULE.run("shuffles", values, mask, *outs, firsts, threads=64)
        assert [out.tolist() for out in outs] == [values[torch.arange(64) ^ mask].tolist()] * 3
        assert firsts.tolist() == values[::32].repeat_interleave(32).tolist()


@twins
def test_pairs_round_as_torch_does(device):
    special = torch.tensor([torch.nan, torch.inf, -torch.inf, 65520, 65519, 2049, 2051, 257, 259, 3e-8, 1e-40, -0.0])
    values = torch.cat([special, torch.randn(128 - len(special))]).to(device)
    outs = [torch.zeros(128, dtype=dtype, device=device) for dtype in (torch.float16, torch.bfloat16)]
    MODULE.run("pairs", values, *outs, threads=32)
    for out in outs:
        torch.testing.assert_close(out, values.to(out.dtype), rtol=0, atol=0, equal_nan=True)


@twins
@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"])
def test_atomics_on_shared_and_global_memory(device, dtype):
    values = torch.randint(-1, 2, (256,))
    values[70], values[200] = 9, -7
    out = torch.tensor([5, 0, 0, 42], dtype=getattr(torch, dtype), device=device)
    MODULE.run(f"atomics_{dtype}", values.to(out), out, threads=64, grid=(4,), shared=32)
    assert out.tolist() == [5 + values.sum().item(), 9, -7, 42]


@twins
def test_an_atomic_returns_the_old_value_once(device):
    counter, out = integers(1, device=device), integers(6400, device=device)
    MODULE.run("tickets", counter, out, threads=64, grid=(100,))
    assert counter.item() == out.sum().item() == 6400


@twins
def test_a_partial_warp_counts_as_a_whole_one(device, any_order):
    out = integers(48, device=device)
    MODULE.run("reverse_among_48", out, threads=48, shared=192)
    assert out.tolist() == list(range(47, -1, -1))


@twins
def test_named_barriers_go_on_after_a_warp_has_left(device, any_order):
    out = integers(5, 32, device=device)
    MODULE.run("hand_over", out, threads=96, shared=128)
    assert out.tolist() == [[100 * round + 31 - lane for lane in range(32)] for round in range(5)]


@twins
def test_equal_stores_and_neighbouring_bytes_do_not_race(device, any_order):
    for value in (-1, 0, 500):
        out = integers(64, device=device)
        MODULE.run("same_value", value, out, threads=64, shared=80)
        assert out.tolist() == [value + (thread ^ 1) for thread in range(64)]


@twins
def test_a_spinning_block_lets_the_others_run(device, any_order):
    counter, out = integers(1, device=device), integers(20, 64, device=device)
    MODULE.run("grid_barrier", counter, 20, out, threads=64, grid=(20,))
    assert out.unique().tolist() == [20]


@twins
def test_a_spinning_warp_lets_the_others_run(device, any_order):
    out = integers(64, device=device)
    MODULE.run("wait_for_warp", out, threads=64, shared=4)
    assert out.tolist() == [7] * 32 + [0] * 32


@pytest.mark.backends("emulator")
def test_print_reaches_standard_output(device, capfd):
    MODULE.run("say", 2.5, threads=64)
    assert capfd.readouterr().out == "thread 5 has 2.50\n"


@twins
@pytest.mark.parametrize("transposed", [0, 1])
def test_stmatrix_stores_four_matrices_by_rows(hopper, transposed):
    matrices, rows = torch.arange(256, dtype=torch.int16).view(4, 8, 8), torch.randperm(32)
    registers = matrices.view(4, 32, 2).transpose(0, 1).contiguous()
    out = torch.zeros(32, 8, dtype=torch.int16, device=hopper)
    HOPPER_MODULE.run("matrices", registers.to(hopper), rows.int().to(hopper), transposed, out, threads=32, shared=512)
    assert torch.equal(out.cpu()[rows].view(4, 8, 8), matrices.mT if transposed else matrices)


@twins
def test_a_proxy_fence_lets_a_tma_load_follow_ordinary_reads(hopper, any_order):
    x, out = torch.randint(-9, 10, (9, 64), device=hopper).float(), torch.zeros(64, device=hopper)
    HOPPER_MODULE.run("ordinary_consumers", Map(x, (1, 64)), 9, out, threads=96, shared=272)
    assert torch.equal(out, x.sum(0))


@twins
def test_a_completed_tma_store_may_be_read_back(hopper, any_order):
    x = torch.arange(64, dtype=torch.int32, device=hopper)
    HOPPER_MODULE.run("round_trips", Map(x, (64,)), x, 3, threads=64, shared=264)
    assert x.tolist() == [t + (t ^ 32) + 6 for t in range(64)]


@twins
def test_the_proxy_fence_may_follow_the_barrier(hopper, any_order):
    out = integers(64, device=hopper)
    HOPPER_MODULE.run("issuer_fences", Map(out, (64,)), threads=64, shared=256)
    assert out.tolist() == list(range(64))
