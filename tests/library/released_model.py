"""What `released_model.pt2` was exported from, by the first release: shipped ops and kernels of both styles."""

import torch
from sample_kernels import accumulate, powered, scaler

import tile_ops


class Model(torch.nn.Module):
    def forward(self, x, weight, gain):
        y = tile_ops.rms_norm(tile_ops.linear(x, weight, gain, "relu"), gain, 1e-3)
        y = tile_ops.scaled_dot_product_attention(y, y, y, is_causal=True)
        total = torch.ones(16)
        accumulate(gain.detach(), total, 0.5)
        return scaler(16, -0.5)(powered(y, gain, power=3)) * total


def example():
    return torch.randn(3, 16), torch.randn(16, 16), torch.randn(16)
