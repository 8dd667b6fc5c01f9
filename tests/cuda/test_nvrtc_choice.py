"""Which NVRTC is used, and what it compiles for."""

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tile_dsl import TileError
from tile_dsl.backends.cuda.codegen import nvrtc, nvrtc_library


@pytest.fixture
def chosen(tmp_path, monkeypatch):
    def choose(installed, torch_version, driver):
        for major in installed:
            (tmp_path / f"libnvrtc.so.{major}").touch()
        monkeypatch.setattr(nvrtc_library, "_folders", lambda: [tmp_path])
        monkeypatch.setattr(nvrtc_library, "_driver_major", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", torch_version)
        return int(nvrtc_library.path.__wrapped__().suffix[1:])

    return choose


@pytest.mark.parametrize(
    ("installed", "torch_version", "driver", "expected"),
    [
        ((12, 13), "12.8", 12, 12),
        ((12, 13), "12.8", 13, 12),
        ((12, 13), "13.0", 13, 13),
        ((12, 13), None, None, 13),
        ((13,), "12.8", 13, 13),
        ((12,), "13.0", 13, 12),
    ],
)
def test_the_version_follows_torch_and_then_the_driver(chosen, installed, torch_version, driver, expected):
    assert chosen(installed, torch_version, driver) == expected


def test_none_that_the_driver_accepts_is_refused(chosen):
    with pytest.raises(TileError, match="(?s)none is installed.*`cuda` extra"):
        chosen((), None, None)
    with pytest.raises(TileError, match="(?s)driver is for CUDA 12.*pip install nvidia-cuda-nvrtc-cu12"):
        chosen((13,), "12.8", 12)


def test_a_card_that_nvrtc_does_not_know_gets_its_familys_code(monkeypatch):
    @T.prim_func
    def program(Y: T.Tensor(1)):
        with T.Kernel(1):
            Y[0] = 1

    pytest.importorskip("nvidia")
    monkeypatch.setattr(nvrtc._library(), "capabilities", [80, 86, 87, 89, 90, 100, 101, 120])  # those of 12.8
    for card, built in (("sm_103", "sm_100"), ("sm_121", "sm_120"), ("sm_90a", "sm_90a")):
        assert f".target {built}\n" in tile_dsl.compile(program, target=f"cuda:{card}").get_assembly()
    with pytest.raises(TileError, match="(?s)cannot compile for sm_110.*CUDA 13"):
        tile_dsl.compile(program, target="cuda:sm_110").get_assembly()
