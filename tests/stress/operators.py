"""The shipped matmuls, layers and quantised matmuls."""

from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F

import tile_ops
from tile_ops.nn import Experts, QuantLinear
from tile_ops.ops import tiling
from tile_ops.ops.layers.blocks_quantized import dequant_linear_add, dequant_qkv_linear
from tile_ops.ops.layers.gated_mlp import gated_mlp_op
from tile_ops.ops.layers.residual_norm import dequant_linear_add_norm, linear_add_norm
from tile_ops.ops.quant import tiling as quant_tiling

from .trials import Trial, with_gradients

# Levels that a format holds exactly, and those which, put in every group, make its scale 1. No integers do so for nf4.
_LEVELS = {"int4": (7, (-8, 7)), "int8": (7, (127,)), "fp8": (7, (448,)), "mxfp4": (4, (4,)), "nf4": (7, ())}


def matmul(bench, shape=(4096, 4096, 2048), dtype=torch.float16, batch=(), forced=None):
    m, n, k = bench.size(shape, (136, 136, 328))
    a, b = bench.integers(*batch, m, k, dtype=dtype), bench.integers(*batch, k, n, dtype=dtype)
    if forced:
        bench.settings.enter_context(tiling.forced(forced))
    return Trial(lambda: tile_ops.matmul(a, b), lambda: a.double() @ b.double())


def single(bench, layout):
    """The tile is forced, so that the kernel itself transposes what TF32 needs."""
    m, n, k = bench.size((2048, 2048, 512), (136, 136, 72))
    a, b = bench.integers(m, k, dtype=torch.float32), bench.integers(k, n, dtype=torch.float32)
    a, b = (x.T.contiguous().T if letter == "T" else x for x, letter in zip((a, b), layout, strict=True))
    bench.settings.enter_context(tiling.forced(tiling.Tiling(128, 128, 32, 3, 256)))
    bench.settings.enter_context(mock.patch.object(tiling, "repacked", return_value=(None, None)))
    bench.settings.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("high")
    return Trial(lambda: tile_ops.matmul(a, b), lambda: a.double() @ b.double())


def skinny_linear(bench, rows, outputs):
    n, k = bench.size((outputs, 4096), (136, 1024))
    x, weight, bias = bench.integers(rows, k), bench.integers(n, k), bench.integers(n)
    return Trial(lambda: tile_ops.linear(x, weight, bias), lambda: F.linear(x.double(), weight.double(), bias.double()))


def trained_matmul(bench, function, exact, dtype=torch.bfloat16):
    m, n, k = bench.size((4096, 2048, 2048), (136, 136, 136))
    inputs = (bench.integers(*shape, dtype=dtype) for shape in [(m, k), (n, k), (n,)])
    run = with_gradients(bench, function, *inputs)
    return Trial(run, exact and partial(run, exact, torch.float64))


def layer(bench, function, full, small, dtype=torch.bfloat16):
    inputs = (bench.integers(*shape, dtype=dtype) for shape in bench.size(full, small))
    return Trial(with_gradients(bench, function, *inputs))


def experts(bench, tokens, format=None, hidden=1024):
    """Experts are chosen unevenly, and some choices are no expert's."""
    tokens, hidden, width, count = bench.size((tokens, hidden, 384, 16), (min(tokens, 200), 72, 40, 3))
    index = (torch.rand(tokens, 4, device=bench.device).square() * (count + 1)).long()
    x, shares = bench.integers(tokens, hidden, dtype=torch.bfloat16), bench.scales(tokens, 4)
    layer = Experts(count, hidden, width, bias=True, device=bench.device, dtype=torch.bfloat16).requires_grad_(False)
    if format:
        return Trial(partial(tile_ops.accelerate(layer, quantize=format), x, index, shares))
    parameters = layer.gate_up_proj, layer.down_proj, layer.gate_up_proj_bias, layer.down_proj_bias
    return Trial(with_gradients(bench, lambda x, *rest: tile_ops.mix_experts(x, index, *rest), x, shares, *parameters))


def rotary(bench):
    length, heads = bench.size((4096, 32), (24, 2))
    cos, sin = bench.integers(length, 128), bench.integers(length, 128)

    def exact(x):
        return x * cos[:, None] + torch.cat((-x[..., 64:], x[..., :64]), -1) * sin[:, None]

    run = with_gradients(bench, lambda x: tile_ops.rotary(x, cos, sin), bench.integers(1, length, heads, 128))
    return Trial(run, partial(run, exact, torch.float64))


def cross_entropy(bench, dtype):
    """Two chunks, so that the second adds to the weight's gradient: atomically, but once to each element."""
    rows, classes, k = bench.size((4096, 8192, 512), (2056, 16, 16))
    target = torch.randint(classes, (rows,), device=bench.device)
    inputs = bench.integers(rows, k, dtype=dtype, most=1), bench.integers(classes, k, dtype=dtype, most=1)
    run = with_gradients(bench, lambda *given: tile_ops.linear_cross_entropy(*given, target), *inputs)
    return Trial(run)


def quantised(bench, format, rows, outputs=8192, dtype=torch.bfloat16, forced=None):
    m, n, k = bench.size((rows, outputs, 4096), (min(rows, 72), 136, 1024))
    group, (most, ends) = 32 if format == "mxfp4" else 128, _LEVELS[format]
    x, weight = bench.integers(m, k, dtype=dtype), bench.integers(n, k, dtype=dtype, most=most)
    for column, level in enumerate(ends):
        weight[:, column::group] = level
    packed = QuantLinear.from_weight(weight, format=format, group_size=group)
    if forced:
        bench.settings.enter_context(quant_tiling.forced(forced))
    return Trial(lambda: packed(x), (lambda: x.double() @ weight.double().T) if ends else None)


def quantised_gate(bench, format, rows, outputs):
    n, k = bench.size((outputs, 4096), (136, 1024))
    group = 32 if format == "mxfp4" else 128
    layers = (QuantLinear.from_weight(bench.integers(n, k), format=format, group_size=group) for _ in range(2))
    x, weights = bench.integers(rows, k) / 64, [operand for layer in layers for operand in layer._operands()]
    return Trial(lambda: torch.ops.tile.dequant_gated_linear(x, "silu", True, False, *weights))


def with_adapter(bench, function, projects):
    """A merged gate, whose rank takes several steps. Unless it `projects`, its input is the projection."""
    m, n, k, rank = bench.size((4096, 4096, 1024, 40), (136, 144, 72, 40))
    shapes = [*([(m, k), (n, k)] if projects else [(m, n)]), (m, rank), (n, rank)]
    return layer(bench, lambda *given: function(*given[:-2], None, "silu", False, *given[-2:]), shapes, shapes)


def reordered(bench):
    """A GPTQ layer whose groups are not runs of columns, and have scales and zeros of their own."""
    n, k = bench.size((8192, 4096), (136, 512))
    words = (
        torch.randint(-(2**31), 2**31, (k // 8, n)).int(),
        torch.randint(-(2**31), 2**31, (k // 128, n // 8)).int(),
    )
    scales, groups = (2.0 ** torch.randint(-2, 1, (k // 128, n))).half(), torch.randperm(k).int() // 128
    packed, x = QuantLinear.from_gptq(*words, scales, groups, version=2).to(bench.device), bench.integers(16, k)
    return Trial(
        lambda: (packed(x), packed.dequantize()), lambda: (x.double() @ (w := packed.dequantize()).double().T, w)
    )


def conversions(bench):
    weight = bench.integers(*bench.size((4096, 4096), (40, 256)), most=7)
    weight[:, ::128], weight[:, 1::128] = -8, 7
    return Trial(lambda: tile_ops.dequantize(*tile_ops.quantize(weight)), lambda: weight)


def activations(bench, granularity):
    x = bench.integers(*bench.size((4096, 4096), (136, 256)), most=100)
    return Trial(lambda: tile_ops.quantize_activations(x, granularity))


def block(bench, rows, format=None):
    """Attention's projections with their rotation, and the last one with its residual and with a norm."""
    rows, width, shared = bench.size((rows, 4096, 1024), (min(rows, 136), 256, 128))
    x, *tables = (bench.integers(1, rows, size) for size in (width, 128, 128))
    weights = [bench.integers(outputs, width, most=1) for outputs in (width, shared, shared)]
    norm = bench.integers(width), None, 1e-6, False
    if format is None:
        return Trial(
            lambda: (
                *linear_add_norm(x, x, *norm, weights[0], None),
                *tile_ops.qkv_linear(x, *weights, None, None, None, *tables),
                tile_ops.linear_add(x, weights[0], None, x),
            )
        )
    parts = [part for weight in weights for part in QuantLinear.from_weight(weight, None, format)._operands()]
    return Trial(
        lambda: (
            *dequant_qkv_linear(x, *tables, *parts),
            dequant_linear_add(x, x, *parts[:7]),
            *dequant_linear_add_norm(x, x, *norm, *parts[:7]),
        )
    )


def scaled(bench, dtype, span, rows=4096, right=None, **options):
    """Each scale covers `span` elements along K; 0 is all of them."""
    m, n, k = bench.size((rows, 4096, 2048), (min(rows, 136), 136, 512))
    a, b = (bench.integers(count, k, dtype=torch.float32) for count in (m, n))
    scales = [bench.scales(count, k // (span or k), dtype=torch.float32) for count in (m, n)]
    given = a.to(dtype), b.to(right or dtype).T, scales[0], scales[1].T

    def reference():
        left, right = (x.double() * s.repeat_interleave(span or k, 1) for x, s in zip((a, b), scales, strict=True))
        return left @ right.T

    return Trial(lambda: tile_ops.scaled_mm(*given, **options), reference)


_TILINGS = {
    "128x128": tiling.Tiling(128, 128, 64, 5, 256),
    "128x64": tiling.Tiling(128, 64, 64, 2, 256),
    "64x128": tiling.Tiling(64, 128, 64, 1, 128),
    "64x64 split": tiling.Tiling(64, 64, 64, 3, 128, splits=2),
    "16x64": tiling.Tiling(16, 64, 64, 2, 128),
    "two consumers": tiling.Tiling(128, 128, 64, 4, 128),
    "two consumers swapped": tiling.Tiling(160, 128, 64, 3, 128, swap=True),
    "stream-k": tiling.Tiling(128, 192, 64, 4, 128, splits=4),
}
_ROWS = [(8192, 4096), (8192, 4096), (4096,), (4096,)], [(24, 256), (24, 256), (256,), (256,)]

CASES = {
    "matmul": matmul,
    "matmul ragged": partial(matmul, shape=(4001, 3001, 1001)),
    "matmul batched": partial(matmul, shape=(256, 256, 512), dtype=torch.bfloat16, batch=(3, 24)),
    "matmul fp32": partial(matmul, shape=(2048, 2048, 512), dtype=torch.float32),
    **{f"matmul {name}": partial(matmul, shape=(2048, 2048, 1024), forced=each) for name, each in _TILINGS.items()},
    # Rows that straddle cache lines bring clusters, and these sizes let their blocks fall out of step.
    **{
        f"matmul clusters {name}": partial(matmul, shape=(2200, 3000, 1000), forced=_TILINGS[name])
        for name in ("128x128", "two consumers", "stream-k")
    },
    "matmul clusters in a row": partial(matmul, shape=(128, 16000, 1000), forced=_TILINGS["128x128"]),
    **{f"matmul unaligned {m}": partial(matmul, shape=(m, 8191, 2049)) for m in (1, 12, 29, 90)},
    **{f"matmul tf32 {layout}": partial(single, layout=layout) for layout in ("NT", "NN", "TN")},
    **{f"linear {m}x{n}": partial(skinny_linear, rows=m, outputs=n) for m, n in [(1, 14336), (16, 2048), (48, 8192)]},
    "linear relu": partial(
        trained_matmul,
        function=partial(tile_ops.linear, activation="relu"),
        exact=lambda *given: F.linear(*given).relu(),
    ),
    "linear gelu": partial(trained_matmul, function=partial(tile_ops.linear, activation="gelu"), exact=None),
    "add_rms_norm": partial(layer, function=tile_ops.add_rms_norm, full=_ROWS[0][:3], small=_ROWS[1][:3]),
    "layer_norm": partial(layer, function=tile_ops.layer_norm, full=_ROWS[0][1:], small=_ROWS[1][1:]),
    "softmax": partial(layer, function=tile_ops.softmax, full=_ROWS[0][:1], small=_ROWS[1][:1]),
    "softmax long": partial(layer, function=tile_ops.softmax, full=[(264, 131072)], small=[(2, 131072)]),
    "gated_linear": partial(
        layer, function=tile_ops.gated_linear, full=[(4096, 1024), *[(2048, 1024)] * 2], small=[(136, 72)] * 3
    ),
    "merged gate": partial(layer, function=torch.ops.tile.apply_gate, full=_ROWS[0][:1], small=_ROWS[1][:1]),
    "merged gate lora": partial(with_adapter, function=torch.ops.tile.apply_gate, projects=False),
    "gated MLP": partial(
        layer,
        function=lambda x, gate, up, down: gated_mlp_op(x, gate, up, None, None, "silu", down, None, x),
        full=[(4000, 1024), *[(4040, 1024)] * 2, (1024, 4040)],
        small=[*[(136, 72)] * 3, (72, 136)],
    ),
    "merged_gated_linear lora": partial(with_adapter, function=torch.ops.tile.merged_gated_linear, projects=True),
    "rotary": rotary,
    **{f"block {m}": partial(block, rows=m) for m in (1, 16, 300, 4096)},
    **{f"block int4 {m}": partial(block, rows=m, format="int4") for m in (1, 16)},
    **{f"experts {m}": partial(experts, tokens=m) for m in (16, 256, 8192)},
    "experts in clusters": partial(experts, tokens=4096, hidden=4096),
    **{f"experts int4 {m}": partial(experts, tokens=m, format="int4") for m in (1, 16, 256, 8192)},
    "cross_entropy bf16": partial(cross_entropy, dtype=torch.bfloat16),
    **{f"quant {format} {m}": partial(quantised, format=format, rows=m) for format in _LEVELS for m in (1, 64)},
    **{f"quant int4 fp16 {m}": partial(quantised, format="int4", rows=m, dtype=torch.float16) for m in (8, 32, 128)},
    **{f"quant int4 16x{n}": partial(quantised, format="int4", rows=16, outputs=n) for n in (1024, 16384, 28672)},
    "quant int4 2048": partial(quantised, format="int4", rows=2048, outputs=4096),
    "quant int4 one stage": partial(
        quantised, format="int4", rows=16, forced=quant_tiling.Tiling(16, 64, 256, 1, 128, slice_k=128)
    ),
    **{f"quant gate {name}": partial(quantised_gate, format=name, rows=1, outputs=14336) for name in _LEVELS},
    **{f"quant gate 16x{n}": partial(quantised_gate, format="int4", rows=16, outputs=n) for n in (1024, 8192, 28672)},
    "quant reordered": reordered,
    "quant conversions": conversions,
    **{f"quant activations {each}": partial(activations, granularity=each) for each in ("tensor", "row", "1x128")},
    "scaled_mm e4m3": partial(scaled, dtype=torch.float8_e4m3fn, span=0),
    "scaled_mm e4m3 blocks": partial(scaled, dtype=torch.float8_e4m3fn, span=128),
    "scaled_mm e4m3 blocks 16": partial(scaled, dtype=torch.float8_e4m3fn, span=128, rows=16),
    "scaled_mm e5m2 fast": partial(scaled, dtype=torch.float8_e5m2, span=0, use_fast_accum=True),
    "scaled_mm mixed": partial(scaled, dtype=torch.float8_e5m2, span=0, right=torch.float8_e4m3fn),
    "scaled_mm int8": partial(scaled, dtype=torch.int8, span=0),
}
