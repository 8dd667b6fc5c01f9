"""Hand-scheduled Hopper kernels give the right answer with no report, and each mistake planted in one is reported."""

import pytest
import torch
import torch.nn.functional as F
from handwritten import KERNELS, Map, Module, Shape

from tile_dsl.ir.errors import TileError

PANEL = (KERNELS / "panel.cuh").read_text()
SEEDS = ["", "1", "2", "3"]


def run_gemm(device, m, n, k, warpgroups=2, columns=128, stages=3, blocks=2, fault=0):
    constants = f"constexpr int WG = {warpgroups}, BN = {columns}, STAGES = {stages};\n"
    module = Module("gemm.cu", [Shape(columns, "half", major_n=True)], before=constants + PANEL)
    a, b = (torch.randint(-2, 3, shape, device=device).half() for shape in [(m, k), (k, n)])
    c = torch.full((m, n), torch.nan, dtype=torch.float16, device=device)
    maps = Map(a, (64 * warpgroups, 64), 128), Map(b, (64, 64), 128), Map(c, (64, 64), 128)
    shared = stages * (64 * warpgroups + columns) * 128 + warpgroups * 16384 + 256
    module.run("gemm", *maps, m, n, k, blocks, fault, threads=128 * (warpgroups + 1), grid=(blocks,), shared=shared)
    return c.float(), torch.relu(a.float() @ b.float())


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("warpgroups, columns, stages", [(2, 128, 3), (2, 256, 4), (1, 64, 2)])
def test_gemm_is_exact_in_any_order(hopper, monkeypatch, warpgroups, columns, stages):
    for seed in SEEDS:
        monkeypatch.setenv("TILE_EMULATOR_SEED", seed)
        assert torch.equal(*run_gemm(hopper, 300, 264, 328, warpgroups, columns, stages))


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("dim, warpgroups", [(128, 2), (64, 3)])
def test_attention_matches_torch_in_any_order(hopper, monkeypatch, dim, warpgroups):
    heads, length, rows, columns = 2, 424, 64 * warpgroups, 128
    constants = f"constexpr int WG = {warpgroups}, BN = {columns}, D = {dim};\n"
    shapes = [Shape(columns, "half"), Shape(dim, "half", major_n=True)]
    module = Module("attention.cu", shapes, before=constants + PANEL)
    for causal, seed in zip([0, 1, 0, 1], SEEDS, strict=True):
        monkeypatch.setenv("TILE_EMULATOR_SEED", seed)
        q, k, v = (torch.randn(heads, length, dim, device=hopper).half() for _ in range(3))
        o = torch.full_like(q, torch.nan)
        maps = [Map(x, (1, height, 64), 128) for x, height in [(q, rows), (k, columns), (v, columns), (o, 64)]]
        module.run(
            "attention",
            *maps,
            length,
            1.44269504 / dim**0.5,
            causal,
            threads=128 * (warpgroups + 1),
            grid=(-(-length // rows), heads),
            shared=(rows + 4 * columns) * dim * 2 + 256,
        )
        expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=bool(causal))
        torch.testing.assert_close(o.float(), expected, rtol=2e-3, atol=2e-3)


# In the order of the enumeration in gemm.cu: the report, and the marks of the lines that it shows.
MISTAKES = {
    "early release": ("race on shared memory: a TMA load .* after a wgmma", {"load", "matmul"}),
    "wrong parity": ("race on shared memory|deadlock", None),
    "too few bytes": ("race on shared memory: a wgmma .* after a TMA load", {"matmul", "load"}),
    "too many bytes": ("deadlock: threads 0 to 255 .* lacks 0 of 1 arrivals and 16 bytes", {"wait full", "wait empty"}),
    "no last wait": ("registers in flight: thread .* reads the accumulator", {"epilogue", "matmul"}),
    "no proxy fence": ("missing proxy fence: a TMA store .* a write by thread", {"store", "stage"}),
    "no store wait": ("race on shared memory: a write .* after a TMA store", {"stage", "store"}),
    "no barrier": ("uninitialised shared memory: a TMA store|race on shared memory: a TMA store", None),
    "no wait at exit": ("ends while its TMA store may still be reading", {"store"}),
    "no barrier after init": ("before it is known to be initialised", None),
    "no fence after init": ("missing proxy fence: .* initialised its mbarrier", {"load", "init"}),
    "one release missing": ("deadlock: .* lacks 2 of 8 arrivals|race on shared memory", None),
}


@pytest.mark.backends("emulator")
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_the_pipeline_is_reported_in_any_order(device, monkeypatch, mistake):
    report, marks = MISTAKES[mistake]
    for seed in SEEDS:
        monkeypatch.setenv("TILE_EMULATOR_SEED", seed)
        with pytest.raises(TileError, match=None if seed else report) as caught:
            run_gemm(device, 256, 128, 448, blocks=1, fault=1 + list(MISTAKES).index(mistake))
        assert "(block 0, 0, 0)" in caught.value.message
        if marks and not seed:
            assert Module("gemm.cu").marked_lines(caught.value) == marks
