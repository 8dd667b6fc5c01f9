"""Calls that between them reach every shipped kernel. The tensors are never read, so they are left uninitialised."""

from functools import partial

import torch

import tile_ops
from tile_ops.nn import QuantLinear, QuantStack
from tile_ops.ops.layers.blocks_quantized import dequant_linear_add, dequant_qkv_linear
from tile_ops.ops.layers.gated_mlp import gated_mlp_op
from tile_ops.ops.layers.residual_norm import dequant_linear_add_norm, linear_add_norm


def empty(*shape, dtype=torch.float16, trained=False):
    return torch.empty(shape, dtype=dtype, requires_grad=trained)


def both_passes(function, *inputs):
    result = function(*inputs)
    results = result if isinstance(result, tuple) else (result,)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    torch.autograd.grad(results, leaves, [torch.empty_like(result) for result in results])


def layer(function, *shapes):
    both_passes(function, *(empty(*shape, dtype=torch.bfloat16, trained=True) for shape in shapes))


def linear(rows, dtype, trained):
    tensors = (empty(*shape, dtype=dtype, trained=trained) for shape in [(rows, 4096), (4096, 4096), (4096,)])
    function = partial(tile_ops.linear, activation="gelu")
    return both_passes(function, *tensors) if trained else function(*tensors)


def attention(dim, dtype=torch.float16, **options):
    tensors = (empty(1, 8, 2048, dim, dtype=dtype, trained=True) for _ in range(3))
    both_passes(partial(tile_ops.scaled_dot_product_attention, **options), *tensors)


def flash_attention(dim, **options):
    tensors = (empty(1, 2048, heads, dim, dtype=torch.bfloat16, trained=True) for heads in (8, 2, 2))
    both_passes(partial(tile_ops.flash_attn_func, causal=True, **options), *tensors)


def packed_attention():
    starts = torch.tensor([0, 1000, 2048], dtype=torch.int32)
    tensors = (empty(2048, 8, 128, dtype=torch.bfloat16, trained=True) for _ in range(3))
    both_passes(lambda *qkv: tile_ops.flash_attn_varlen_func(*qkv, starts, starts, 1048, 1048, causal=True), *tensors)


def decode(paged, queries=1):
    caches = [empty(*((64, 256) if paged else (2, 8192)), 8, 128) for _ in range(2)]
    table = torch.arange(64, dtype=torch.int32).view(2, 32) if paged else None
    new, lengths = [empty(2, queries, 8, 128) for _ in range(2)], torch.tensor([100, 8000], dtype=torch.int32)
    query = empty(2, queries, 32, 128)
    tile_ops.flash_attn_with_kvcache(query, *caches, *new, cache_seqlens=lengths, block_table=table)


def packed_with_cache(queries):
    starts = torch.arange(9, dtype=torch.int32)
    pages, table = [empty(64, 256, 8, 128) for _ in range(2)], torch.arange(64, dtype=torch.int32).view(8, 8)
    query = empty(8 * queries, 32, 128)
    tile_ops.flash_attn_varlen_func(
        query, *pages, starts, starts, 1, 1, causal=True, block_table=table, sinks=empty(32)
    )


def attention_with_sinks(dim):
    shapes = (1, 2048, 8, dim), (1, 2048, 2, dim), (1, 2048, 2, dim), (8,)
    layer(lambda *x: tile_ops.flash_attn_func(*x[:3], causal=True, window_size=(127, 0), sinks=x[3]), *shapes)


def quantised(format, rows, dtype=torch.bfloat16):
    QuantLinear(4096, 4096, format=format, group_size=32 if format == "mxfp4" else 128, dtype=dtype)(
        empty(rows, 4096, dtype=dtype)
    )


def quantised_gate(format, rows, hidden=4096, width=14336):
    weight = QuantLinear(hidden, width, False, format, 32 if format == "mxfp4" else 128, dtype=torch.bfloat16)
    x = empty(rows, hidden, dtype=torch.bfloat16)
    torch.ops.tile.dequant_gated_linear(x, "silu", True, False, *weight._operands() * 2)


def with_adapters(x, gate, up, *adapters):
    return tile_ops.gated_linear(x, gate, up, None, None, "silu", *adapters)


def gate_with_adapters(gate, up, *adapters):
    return torch.ops.tile.apply_gate(gate, up, "silu", True, *adapters)


def reordered():
    """A GPTQ checkpoint whose groups are not runs of columns."""
    words = (torch.zeros(shape, dtype=torch.int32) for shape in [(128, 1024), (8, 128)])
    QuantLinear.from_gptq(*words, torch.ones(8, 1024).half(), torch.arange(1024).int() % 8)(empty(1, 1024))


def conversions():
    tile_ops.dequantize(*tile_ops.quantize(empty(4096, 4096)))
    QuantLinear(4096, 4096, dtype=torch.float16).dequantize()


def scaled(dtype, granularity, right=None, **options):
    a, scale_a = tile_ops.quantize_activations(empty(4096, 4096), granularity, dtype)
    shape = {"tensor": (1, 1), "row": (1, 4096), "1x128": (32, 32)}[granularity]
    tile_ops.scaled_mm(a, torch.empty_like(a, dtype=right).T, scale_a, empty(*shape, dtype=torch.float32), **options)


def rotary(x):
    return tile_ops.rotary(x, *(empty(2048, 128, dtype=x.dtype) for _ in range(2)))


def projections(tokens):
    tables = [empty(tokens, 128, dtype=torch.bfloat16)] * 2
    shapes = (1, tokens, 4096), (4096, 4096), (1024, 4096), (1024, 4096)
    if tokens > 16:
        return layer(lambda *given: tile_ops.qkv_linear(*given, None, None, None, *tables), *shapes)
    return tile_ops.qkv_linear(*(empty(*shape, dtype=torch.bfloat16) for shape in shapes), None, None, None, *tables)


@torch.no_grad()
def quantised_block(tokens):
    x, *tables = (empty(1, tokens, width, dtype=torch.bfloat16) for width in (4096, 128, 128))
    weights = [QuantLinear(4096, width, dtype=x.dtype)._operands() for width in (4096, 1024, 1024)]
    dequant_qkv_linear(x, *tables, *(part for weight in weights for part in weight))
    dequant_linear_add(x, x, *weights[0])
    dequant_linear_add_norm(x, x, empty(4096), None, 1e-6, False, *weights[0])


def projection_and_norm():
    x = empty(1, 4096)
    linear_add_norm(x, x, empty(4096), empty(4096), 1e-6, True, empty(4096, 4096), None)


def cross_entropy(x, weight):
    return tile_ops.linear_cross_entropy(x, weight, torch.zeros(len(x), dtype=torch.int64))


def experts(tokens):
    shapes = (tokens, 1024), (tokens, 2), (8, 1024, 1024), (8, 1024, 512), (8, 1024), (8, 1024)
    layer(lambda x, *rest: tile_ops.mix_experts(x, torch.zeros(tokens, 2, dtype=torch.int64), *rest), *shapes)


def quantised_experts(tokens):
    stacks = (QuantStack(8, inputs, 1024, dtype=torch.float16).stack() for inputs in (1024, 512))
    choices = empty(tokens, 1024), torch.zeros(tokens, 2, dtype=torch.int64), empty(tokens, 2)
    torch.ops.tile.dequant_experts(*choices, *(part for stack in stacks for part in stack))


ROWS, FEATURES, ADAPTERS = (2048, 4096), (4096,), [(2048, 16), (4096, 16)] * 2
CASES = {
    "matmul": lambda: tile_ops.matmul_relu(empty(4096, 4096), empty(4096, 4096)),
    "matmul small": lambda: tile_ops.matmul(empty(4, 256, 512), empty(4, 512, 256)),
    "matmul fp32": lambda: tile_ops.matmul(*(empty(2048, 2048, dtype=torch.float32) for _ in range(2))),
    "matmul unaligned": lambda: tile_ops.matmul(empty(2048, 2051), empty(2051, 2048)),
    "matmul fp32 unaligned": lambda: tile_ops.matmul(
        empty(4096, 4099, dtype=torch.float32), empty(4099, 4096, dtype=torch.float32)
    ),
    "linear skinny": partial(linear, 16, torch.float16, trained=False),
    "linear trained": partial(linear, 2048, torch.bfloat16, trained=True),
    "attention 64": partial(attention, 64),
    "attention 96": partial(attention, 96, is_causal=True),
    "attention 64 causal": partial(attention, 64, torch.bfloat16, is_causal=True),
    "attention 96 full": partial(attention, 96),
    "attention 128": partial(attention, 128, torch.bfloat16, is_causal=True),
    "attention 128 full": partial(attention, 128),
    "attention 128 dropout": partial(attention, 128, dropout_p=0.1),
    "attention 128 masked": lambda: attention(128, attn_mask=empty(2048, 2048)),
    "attention 32": partial(flash_attention, 32),
    "attention 64 dropout": partial(attention, 64, dropout_p=0.1),
    "attention 64 capped": partial(flash_attention, 64, softcap=30.0, window_size=(512, 0)),
    "attention 128 capped": partial(flash_attention, 128, softcap=30.0, window_size=(512, 0)),
    "attention 128 alibi": lambda: flash_attention(128, alibi_slopes=empty(8, dtype=torch.float32)),
    "attention 128 deterministic": partial(flash_attention, 128, deterministic=True),
    "attention 64 alibi": lambda: flash_attention(64, alibi_slopes=empty(8, dtype=torch.float32)),
    "attention 64 boolean mask": lambda: attention(64, attn_mask=empty(2048, 2048, dtype=torch.bool)),
    "attention 64 trained mask": lambda: attention(64, attn_mask=empty(2048, 2048, trained=True)),
    "attention 128 boolean mask": lambda: attention(128, attn_mask=empty(2048, 2048, dtype=torch.bool)),
    "attention 256 wide": partial(attention, 256),
    "attention fp32": partial(attention, 64, torch.float32),
    "attention fp32 128": partial(attention, 128, torch.float32),
    "attention packed": packed_attention,
    "attention 64 sinks": partial(attention_with_sinks, 64),
    "attention 128 sinks": partial(attention_with_sinks, 128),
    "decode packed skinny": partial(packed_with_cache, 1),
    "decode packed": partial(packed_with_cache, 300),
    "decode": partial(decode, paged=False),
    "decode paged": partial(decode, paged=True),
    "decode chunk": partial(decode, paged=False, queries=64),
    "decode paged chunk": partial(decode, paged=True, queries=64),
    "quant int4 skinny": partial(quantised, "int4", 1, torch.float16),
    **{f"quant {format}": partial(quantised, format, 64) for format in ("int4", "int8", "nf4", "mxfp4", "fp8")},
    **{f"quant {name} large": partial(quantised, name, 2048) for name in ("int4", "int8", "nf4", "mxfp4", "fp8")},
    **{f"quant gate {name} skinny": partial(quantised_gate, name, 16) for name in ("int4", "int8", "nf4")},
    "quant int4 reordered": reordered,
    "quant conversions": conversions,
    "scaled_mm e4m3": partial(scaled, torch.float8_e4m3fn, "row"),
    "scaled_mm e4m3 blocks": partial(scaled, torch.float8_e4m3fn, "1x128"),
    "scaled_mm e5m2": partial(scaled, torch.float8_e5m2, "tensor", use_fast_accum=True),
    "scaled_mm mixed": partial(scaled, torch.float8_e5m2, "row", torch.float8_e4m3fn),
    "scaled_mm int8": partial(scaled, torch.int8, "row"),
    "grouped_linear": lambda: layer(
        lambda x, weight: tile_ops.grouped_linear(x, weight, torch.tensor([100, 2000])), (2048, 1024), (2, 512, 1024)
    ),
    "experts skinny": partial(experts, 8),
    "experts": partial(experts, 2048),
    "experts int4 skinny": partial(quantised_experts, 1),
    "experts int4": partial(quantised_experts, 2048),
    "layers rms_norm": partial(layer, tile_ops.add_rms_norm, ROWS, ROWS, FEATURES),
    "layers layer_norm": partial(layer, tile_ops.layer_norm, ROWS, FEATURES, FEATURES),
    "layers softmax": partial(layer, tile_ops.softmax, ROWS),
    "layers softmax long": partial(layer, tile_ops.softmax, (64, 131072)),
    "layers rotary": partial(layer, rotary, (1, 2048, 32, 128)),
    "layers gated_linear": partial(layer, tile_ops.gated_linear, ROWS, (4096, 4096), (4096, 4096)),
    "layers gated MLP": partial(
        layer, lambda x, w: gated_mlp_op(x, w, w, None, None, "silu", w, None, x), ROWS, (4096, 4096)
    ),
    "layers gated_linear with adapters": partial(layer, with_adapters, ROWS, (4096, 4096), (4096, 4096), *ADAPTERS),
    "layers gate": partial(layer, torch.ops.tile.apply_gate, ROWS),
    "layers gate with adapters": partial(layer, gate_with_adapters, ROWS, ROWS, *ADAPTERS),
    "layers linear_add": partial(layer, tile_ops.linear_add, ROWS, (4096, 4096), FEATURES, ROWS),
    "layers linear_add with a norm": projection_and_norm,
    "layers qkv_linear": partial(projections, 2048),
    "layers qkv_linear skinny": partial(projections, 1),
    "layers block int4 skinny": partial(quantised_block, 1),
    "layers block int4 large": partial(quantised_block, 2048),
    "layers cross_entropy": partial(layer, cross_entropy, (1024, 1024), (32768, 1024)),
}
