"""The shipped ops measure their tiles when asked, and only then."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import tile_dsl
import tile_ops
from tile_ops.ops import tiling, tuning
from tile_ops.ops.gemm import launch

pytestmark = pytest.mark.backends("cpu", "cuda")


@pytest.fixture(autouse=True)
def few_candidates(monkeypatch):
    monkeypatch.delenv("TILE_TUNING", raising=False)
    monkeypatch.setattr(tuning, "_MOST_CANDIDATES", 4 if torch.cuda.is_available() else 2)
    yield
    tuning._switch(None)  # forgets what was planned under TILE_TUNING


def records(folder):
    return sorted(json.loads(path.read_text())["name"] for path in folder.rglob("*.json"))


def randn(*shape, device="cpu"):
    return torch.randn(shape, device=device, dtype=torch.float32 if device == "cpu" else torch.float16)


def assert_close(actual, expected):
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0.02, atol=0.02 * expected.abs().max().item())


def test_matmuls_search_only_when_asked_and_follow_records(device, folder, monkeypatch):
    a, b, used = randn(100, 64, device=device), randn(64, 128, device=device), []
    make = launch.compiled
    monkeypatch.setattr(launch, "compiled", lambda *kind, **k: used.append(k["tile"]) or make(*kind, **k))
    for mode in ("off", "records"):
        with tile_ops.set_tuning(mode):
            tile_ops.matmul(a, b)
    modelled = used[0]
    assert used == [modelled] * 2 and not folder.exists()
    with tile_ops.set_tuning("search"):
        with tile_dsl.compile_ahead():
            tile_ops.matmul(a, b)
        assert not folder.exists()
        assert_close(tile_ops.matmul(a, b), a @ b)
        assert_close(tile_ops.matmul(a[:99], b), a[:99] @ b)
    assert records(folder) == ["matmul"]

    (path,) = folder.rglob("*.json")
    other, record = next(tile for tile in used if tile != modelled), json.loads(path.read_text())
    record["config"] |= dict(zip(("tile_m", "tile_n", "tile_k", "stages"), other, strict=False))
    path.write_text(json.dumps(record))
    monkeypatch.setenv("TILE_TUNING", "records")
    for mode, expected in (("records", other), ("off", modelled)):
        with tile_ops.set_tuning(mode):
            assert_close(tile_ops.matmul(a, b), a @ b)
        assert used[-1] == expected
    tile_ops.matmul(a, b)
    assert used[-1] == other


def test_a_forced_tiling_and_bad_arguments_cause_no_search(folder):
    with tile_ops.set_tuning("search"):
        with tiling.forced(tiling.Tiling(128, 128, 128, stages=0, threads=128)):
            tile_ops.matmul(randn(8, 8), randn(8, 8))
        with pytest.raises(tile_dsl.TileError, match="float64"):
            tile_ops.matmul(randn(100, 64), randn(64, 128).double())
    assert not folder.exists()
    with pytest.raises(tile_dsl.TileError, match="off, records, search"):
        tile_ops.set_tuning("on")


def test_quantised_matmuls_search_unless_they_must_be_batch_invariant(device, folder):
    dense, x = torch.nn.Linear(256, 128, bias=False), randn(4, 256, device=device)
    layer = tile_ops.nn.QuantLinear.from_linear(dense.to(x), "int4")
    expected = layer(x)
    with tile_ops.set_tuning("search"):
        layer.batch_invariant = True
        layer(x)
        assert not folder.exists()
        layer.batch_invariant = False
        assert_close(layer(x), expected)
    assert records(folder) == ["dequant_matmul"]


def test_decoding_searches(device, folder):
    query, key, value = (randn(1, 2, length, 32, device=device) for length in (1, 200, 200))
    with tile_ops.set_tuning("search"):
        out = tile_ops.scaled_dot_product_attention(query, key, value)
    assert_close(out, F.scaled_dot_product_attention(query, key, value))
    assert records(folder) == ["attention_decode"]


@pytest.mark.backends("cuda")
def test_attention_searches_in_both_directions(device, folder):
    inputs = [randn(2, 4, 500, 64, device=device).requires_grad_() for _ in range(3)]
    expected = F.scaled_dot_product_attention(*inputs, is_causal=True)
    with tile_ops.set_tuning("search"):
        out = tile_ops.scaled_dot_product_attention(*inputs, is_causal=True)
        gradients = torch.autograd.grad(out, inputs, expected)
    for actual, wanted in zip(
        (out, *gradients), (expected, *torch.autograd.grad(expected, inputs, expected)), strict=True
    ):
        assert_close(actual, wanted)
    assert records(folder) == ["attention_backward", "attention_forward"]


@pytest.mark.backends("cuda")
def test_scaled_matmuls_search(device, folder):
    a, b = torch.randint(-5, 5, (2, 256, 256), device=device, dtype=torch.int8)
    one = torch.ones(1, device=device)
    with tile_ops.set_tuning("search"):
        assert_close(tile_ops.scaled_mm(a, b.T, one, one), a.float() @ b.float().T)
    assert records(folder) == ["scaled_mm"]


@pytest.mark.backends("cpu")
def test_a_record_of_an_earlier_release_still_chooses_the_tile(monkeypatch):
    monkeypatch.setenv("TILE_TARGET", "emulator:sm_90a")
    monkeypatch.setenv("TILE_TUNING_DIR", str(Path(__file__).parent / "version_1"))
    used = []
    monkeypatch.setattr(
        launch, "compiled", lambda *kind, tile, **rest: used.append(tile.k) or (lambda x, *_: [x.clone()])
    )
    for mode in ("off", "records"):
        with tile_ops.set_tuning(mode):
            tile_ops.linear(randn(100, 256).half(), randn(512, 256).half(), activation="gelu")
    assert used == [128, 256]
