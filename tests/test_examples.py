"""The examples give the right answer on every back end. Some are tested with their topic."""

import pytest

from examples import (
    adamw,
    attention,
    block_sparse_attention,
    convolution,
    gemm,
    gemm_ladder,
    grouped_gemm,
    linear_attention,
    mla_decode,
    rows,
    stream_k,
    top_k,
)


def checks_in(*modules):
    return {
        name.removeprefix("check_"): check
        for module in modules
        for name, check in vars(module).items()
        if name.startswith("check_")
    }


CHECKS = checks_in(gemm, attention, rows, adamw)
HOPPER_CHECKS = checks_in(
    gemm_ladder, convolution, grouped_gemm, mla_decode, block_sparse_attention, linear_attention, top_k, stream_k
)


@pytest.mark.parametrize("name", CHECKS)
def test_example_matches_torch(name, device):
    CHECKS[name](device)


@pytest.mark.backends("cpu", "emulator", "cuda:sm_90a", "triton:gfx942")
@pytest.mark.parametrize("name", HOPPER_CHECKS)
def test_example_with_hopper_tiles_matches_torch(name, device):
    HOPPER_CHECKS[name](device)
