"""A pipeline gives the serial loop's result."""

import torch

from .kernels import EVERY_BACKEND, run

pytestmark = EVERY_BACKEND


def test_a_load_whose_place_comes_from_another_staged_tile_does_not_run_ahead(device):
    body = """
        places, rows = T.alloc_shared((64, 64), T.float16), T.alloc_shared((64, 64), T.float16)
        for k in T.Pipelined(4, num_stages=3):
            T.copy(P[k * 64, 0], places)
            first = T.cast(places[0, 0], T.int32) * 64
            for i, j in T.Parallel(64, 64):
                rows[i, j] = X[first + i, j]
            T.copy(rows, Y[k * 64, 0])
    """
    order, x = torch.tensor([2, 0, 3, 1]), torch.randn(256, 64).half()
    places = order.repeat_interleave(64 * 64).view(256, 64).half()
    y = run(body, device, threads=128, P=places, X=x, Y=torch.zeros_like(x))
    assert torch.equal(y, x.view(4, 64, 64)[order].view(256, 64))
