"""Only the arm that is taken has its side effects."""

import pytest
import torch

import tile_dsl
import tile_dsl.language as T

from .kernels import EVERY_BACKEND, run

pytestmark = EVERY_BACKEND


@T.macro
def ticket(Count):
    return T.atomic_add(Count[0], 1, return_prev=True)


@pytest.mark.parametrize(
    "value",
    [
        "T.if_then_else(i < 5, T.atomic_add(Y[0], 1, return_prev=True) * 0 + 1, 0)",
        "T.Select(i >= 5, 0, T.min(ticket(Y) + 1, 1))",
        "s[i - 5] if i >= 5 else T.min(ticket(Y) + 1, 1)",
        "i < 5 and ticket(Y) >= 0",
        "not (i >= 5 or ticket(Y) < 0)",
        "T.all(i < 9, i < 5, ticket(Y) >= 0)",
    ],
)
def test_an_arm_that_is_not_taken_does_nothing(value, device):
    body = f"s = T.alloc_shared((27,), T.int32)\nT.clear(s)\nfor i in T.Parallel(32):\n    Y[1 + i] = {value}"
    result = run(body, device, names={"ticket": ticket}, Y=torch.zeros(33).int())
    assert result.tolist() == [5] + [1] * 5 + [0] * 27


@pytest.mark.backends("cpu", "emulator", "cuda")
def test_every_lane_reaches_a_shuffle_in_an_arm(device):
    body = "lane = T.get_lane_idx()\nY[lane] = T.shfl_down(lane, 16) if lane < 16 else -1"
    assert run(body, device, threads=32, Y=torch.zeros(32).int()).tolist() == [*range(16, 32)] + [-1] * 16


@pytest.mark.backends("cpu", "emulator", "triton")
@pytest.mark.parametrize("access", ["Y[i] = s[K[i]]", "s[K[i]] = 1", "Y[i] = s[K[i]] if K[i] < 9 else 0"])
def test_an_index_from_memory_that_leaves_a_tile_is_reported(access, backend):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("a failed assertion leaves a GPU unusable")
    body = f"s = T.alloc_shared((8,))\nT.clear(s)\nfor i in T.Parallel(4):\n    {access}\nT.copy(s, Y[4])"
    run(body, "cpu", K=torch.tensor([0, 1, 2, 9 if "if" in access else 7]), Y=torch.zeros(12))
    with pytest.raises(tile_dsl.TileError, match="`s`") as caught:
        run(body, "cpu", K=torch.tensor([0, 1, 2, 8]), Y=torch.zeros(12))
    assert caught.value.location.line == 7
