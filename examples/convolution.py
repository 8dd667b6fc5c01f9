"""A convolution with its bias and SiLU in one kernel. It is a GEMM whose left tiles `T.im2col` gathers."""

import torch
import torch.nn.functional as F

import tile_dsl
import tile_dsl.language as T


@tile_dsl.jit(pass_configs={tile_dsl.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def conv_silu(Images, Weights, Bias, stride: int = 1, pad: int = 1):
    batch, height, width, channels, window, filters = T.const("batch, height, width, channels, window, filters")
    Images: T.Tensor((batch, height, width, channels), T.float16)
    Weights: T.Tensor((window, window, channels, filters), T.float16)
    Bias: T.Tensor((filters,), T.float16)
    out_height, out_width = (height + 2 * pad - window) // stride + 1, (width + 2 * pad - window) // stride + 1
    Y = T.empty((batch, out_height, out_width, filters), T.float16)
    pixels, depth = batch * out_height * out_width, window * window * channels
    with T.Kernel(T.ceildiv(filters, 256), T.ceildiv(pixels, 128), threads=256) as (col, row):
        WeightRows = T.reshape(Weights, (depth, filters))
        PixelRows = T.reshape(Y, (pixels, filters))
        patches = T.alloc_shared((128, 64), T.float16)
        w = T.alloc_shared((64, 256), T.float16)
        y = T.alloc_fragment((128, 256), T.float32)
        T.clear(y)
        for step in T.Pipelined(T.ceildiv(depth, 64), num_stages=4):
            T.im2col(Images, patches, row, step, window, stride, 1, pad)
            T.copy(WeightRows[step * 64, col * 256], w)
            T.gemm(patches, w, y)
        for i, j in T.Parallel(128, 256):
            z = y[i, j] + Bias[col * 256 + j]
            y[i, j] = z * T.sigmoid(z)
        T.copy(y, PixelRows[row * 128, col * 256])
    return Y


def make_inputs(batch, height, width, channels, filters, device):
    images = torch.randn(batch, height, width, channels, device=device)
    weights = torch.randn(3, 3, channels, filters, device=device) / (9 * channels) ** 0.5
    return images.half(), weights.half(), torch.randn(filters, device=device).half()


def reference(images, weights, bias, stride=1, pad=1):
    y = F.conv2d(images.float().permute(0, 3, 1, 2), weights.float().permute(3, 2, 0, 1), bias.float(), stride, pad)
    return F.silu(y).permute(0, 2, 3, 1)


def check_conv_silu(device):
    inputs = make_inputs(2, 19, 15, 64, 264, device)
    torch.testing.assert_close(conv_silu(*inputs, stride=2).float(), reference(*inputs, stride=2), rtol=2e-3, atol=2e-3)
