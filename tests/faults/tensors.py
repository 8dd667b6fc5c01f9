"""Inputs on which sums are exact, and outputs that show a stray or missing write."""

import torch

MARGIN = 512


def integers(*shape, dtype=torch.float16, device):
    return torch.randint(-3, 4, shape).to(device, dtype)


def guarded(*shape, dtype=torch.float32, device):
    """A tensor of NaN in the middle of more NaN."""
    count = torch.Size(shape).numel()
    return torch.full((count + 2 * MARGIN,), torch.nan, dtype=dtype, device=device)[MARGIN:-MARGIN].view(shape)


def surrounded(values):
    return guarded(*values.shape, dtype=values.dtype, device=values.device).copy_(values)


def matmul(a, b):
    return a.cpu().double() @ b.cpu().double()


def assert_exact(actual, expected):
    """`actual` comes from `guarded`."""
    torch.testing.assert_close(actual.cpu(), expected.cpu().to(actual.dtype), rtol=0, atol=0)
    storage = actual.as_strided((actual.numel() + 2 * MARGIN,), (1,), 0)
    assert storage[:MARGIN].isnan().all() and storage[-MARGIN:].isnan().all()
