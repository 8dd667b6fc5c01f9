"""Before a model's first training step, asks for the kernels of all its layers, so that they compile at once.

Only our operators are called, on empty tensors: no hook fires, no state changes, and no random number is drawn. A
kernel that is not foreseen here compiles when it is first needed.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

import tile_dsl
from tile_dsl.library import autocast_argument
from tile_ops.compat.torch_internals import stored_parameter
from tile_ops.models.torch_nn import blocks, fusing, layers
from tile_ops.models.transformers.attention import Attention
from tile_ops.models.transformers.logits import Head
from tile_ops.nn import QuantLinear, QuantStack
from tile_ops.ops import layers as ops
from tile_ops.ops.attention.operators import attention
from tile_ops.ops.gemm.operators import linear
from tile_ops.ops.layers.gated_mlp import gated_mlp_op

_NORMS = layers.LayerNorm, layers.RMSNorm, layers.WrittenRMSNorm


@torch.compiler.disable  # type: ignore[untyped-decorator]
def precompile_training(model: Any, given: dict[str, Any], fuses_loss: bool, progress: bool | None) -> None:
    tokens = next((given[name] for name in ("input_ids", "inputs_embeds") if given.get(name) is not None), None)
    if type(tokens) is not Tensor or tokens.dim() < 2 or not (tokens.is_cpu or tokens.is_cuda):
        return
    if tokens.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    mask = given.get("attention_mask")
    is_padded = isinstance(mask, Tensor) and not mask.all()
    rows = tokens.new_empty(tokens.shape[:2], dtype=model.dtype)
    is_hidden = None if progress is None else not progress
    # With a delay, the bar appears only once there is a build to count.
    bar = tqdm(desc="Compiling", unit="kernel", disable=is_hidden, delay=1e-6, mininterval=0, miniters=0)

    def show(done: int, started: int) -> None:
        bar.total = started
        bar.update(done - bar.n)

    # Whoever counts or offloads the model's saved tensors must not see these.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach), bar, tile_dsl.compile_ahead(show):
        for module in model.modules():  # first, since these take longest
            if isinstance(module, Attention) and module._tile_is_chosen():
                _call_attention(module, rows, is_padded)
        _call_layers(model, rows, fuses_loss)


def _call_attention(module: Any, rows: Tensor, is_padded: bool) -> None:
    config, size = module.config, getattr(module, "head_dim", None)
    heads = getattr(config, "num_attention_heads", None)
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    if not (isinstance(size, int) and isinstance(heads, int) and isinstance(key_heads, int)):
        return
    q, k, v = (_input(autocast_argument(rows), count, size).transpose(1, 2) for count in (heads, key_heads, key_heads))
    dropout = getattr(config, "attention_dropout", None) or getattr(config, "attn_pdrop", 0.0)
    mask = torch.empty_like(rows, dtype=torch.bool)[:, None, None] if is_padded else None
    seed = rows.new_empty(1, dtype=torch.int64) if dropout else None
    rules = None, 0.0, dropout, -1, 0, False, False
    _call(lambda *operands: attention(*operands, mask, None, None, None, seed, *rules)[0], q, k, v)
    if module._tile_rotates and not (module._tile_fusions.rotates and module._tile_joined()):
        table = rows.new_empty(1, rows.shape[1], size)
        _call(ops.rotary, q.transpose(1, 2), table, table)


def _call_joined(module: Any, joined: list[Any], rows: Tensor) -> None:
    tensors: Any = (*map(layers.dense_weight, joined), *(stored_parameter(layer, "bias") for layer in joined))
    size = getattr(module, "head_dim", None) if module._tile_fusions.rotates else None
    table = rows.new_empty(1, rows.shape[1], size) if isinstance(size, int) else None
    x, *others = _input(rows, tensors[0].shape[1]), *(_like(rows.device, tensor) for tensor in tensors)
    _call(lambda *given: ops.qkv_linear(*given, table, table)[0], x, *others)


def _call_layers(model: nn.Module, rows: Tensor, fuses_loss: bool) -> None:
    epilogues: dict[nn.Module, str | None] = {}  # of the projections that their parents fuse; None in a gated MLP
    adding: set[nn.Module] = set()  # the projections that add a residual
    like = partial(_like, rows.device)
    module: Any
    for module in model.modules():
        if isinstance(module, blocks.Block):
            adding |= {branch._tile_last() for branch in module._tile_branches()}
        elif isinstance(module, Attention) and module._tile_is_chosen() and (joined := module._tile_joined()):
            epilogues |= dict.fromkeys(joined)
            _call_joined(module, joined, rows)
        elif isinstance(module, fusing.GatedMLP) and (operands := module._tile_operands()):
            epilogues |= {layer: None for layer, _ in module._tile_pairs()}
            gating = _input(rows, operands[0].shape[1]), *map(like, operands[:4]), operands[4]
            if operands[5:]:
                epilogues[down := module._tile_last()] = None
                residual = _input(rows, len(operands[5])) if down in adding else None
                adding.discard(down)
                _call(gated_mlp_op, *gating, *map(like, operands[5:7]), residual)
            else:
                _call(ops.gated_linear, *gating)
        elif isinstance(module, fusing.Chain):
            epilogues |= {layer: fusing.kind_of(step) for layer, step in module._tile_pairs()}
        elif isinstance(module, QuantLinear) and not isinstance(module, QuantStack):
            _call(QuantLinear.forward, module, _input(rows, module.in_features))
        elif (weight := layers.dense_weight(module)) is not None:
            x, bias = _input(rows, weight.shape[1]), like(stored_parameter(module, "bias"))
            if isinstance(module, Head) and (fuses_loss or module._tile_events is not None):  # for an outer model
                # A cap or a scale shows only in the call. It changes one small kernel, and none of the matmuls.
                target = torch.empty_like(rows, dtype=torch.int64)
                _call(ops.linear_cross_entropy, x, like(weight), target, -100, "mean", bias)
            elif module in adding:
                _call(ops.linear_add, x, like(weight), bias, _input(rows, len(weight)))
            elif activation := epilogues.get(module, "none"):
                _call(linear, x, like(weight), bias, activation)
        elif isinstance(module, _NORMS) and (weight := stored_parameter(module, "weight")) is not None:
            x = _input(rows, weight.shape[-1])
            if isinstance(module, layers.LayerNorm):
                _call(ops.layer_norm, x, like(weight), like(stored_parameter(module, "bias")))
            else:
                _call(ops.rms_norm, x, like(weight))


def _call(function: Callable[..., Tensor], *arguments: Any) -> None:
    """Forward and backward."""
    trained = [argument for argument in arguments if isinstance(argument, Tensor) and argument.requires_grad]
    with suppress(tile_dsl.TileError):  # the real call raises it, if it is a real fault
        result = function(*arguments)
        with torch.autocast(result.device.type, enabled=False):
            torch.autograd.grad(result, trained, torch.empty_like(result))


def _input(rows: Tensor, *shape: int) -> Tensor:
    return rows.new_empty((*rows.shape, *shape), requires_grad=True)


def _like(device: torch.device, tensor: Tensor | None) -> Tensor | None:
    """A plain tensor, also for a sharded parameter, and with none of its hooks."""
    if tensor is None:
        return None
    empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return empty.requires_grad_(tensor.requires_grad)
