"""Before a model's first training step, asks for the kernels of all its kinds of layer, so that they compile at once.

Only our operators are called, on empty tensors: no hook fires, no state changes, and no random number is drawn. A
kernel that is not foreseen here compiles when it is first needed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from tqdm.auto import tqdm

import tile_dsl
from tile_dsl.library import autocast_argument
from tile_ops.models import fusing, layers
from tile_ops.models.attention import NAME, Attention
from tile_ops.models.head import Head
from tile_ops.nn import QuantLinear
from tile_ops.ops import layers as ops
from tile_ops.ops.attention.operators import attention
from tile_ops.ops.gemm.operators import linear

Tensor = torch.Tensor


class _Empty(NamedTuple):
    """Describes an argument."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = True
    is_transposed: bool = False


class _Step(NamedTuple):
    batch: int
    length: int
    dtype: torch.dtype  # between the layers
    product_dtype: torch.dtype
    is_padded: bool
    fuses_loss: bool

    def rows(self, *shape: int, of_product: bool = False) -> _Empty:
        return _Empty((self.batch, self.length, *shape), self.product_dtype if of_product else self.dtype)


def rehearse_training(model: Any, given: dict[str, Any], fuses_loss: bool, progress: bool | None) -> None:
    tokens = next((given[name] for name in ("input_ids", "inputs_embeds") if given.get(name) is not None), None)
    if type(tokens) is not Tensor or tokens.dim() < 2 or not (tokens.is_cpu or tokens.is_cuda):
        return
    if tokens.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    mask, device = given.get("attention_mask"), tokens.device
    is_padded = isinstance(mask, Tensor) and not mask.all()
    product_dtype = autocast_argument(torch.empty(0, dtype=model.dtype, device=device)).dtype
    step = _Step(tokens.shape[0], tokens.shape[1], model.dtype, product_dtype, is_padded, fuses_loss)
    calls = dict.fromkeys(_calls(model, step))
    # Whoever counts or offloads the model's saved tensors must not see these.
    unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with unseen, _progress_bar(progress) as report, tile_dsl.compile_ahead(report):
        for function, *arguments in sorted(calls, key=lambda call: call[0] is not _attention):  # the slowest first
            with suppress(tile_dsl.TileError):  # the real call raises it, if it is a real fault
                _run(function, [_make(argument, device) for argument in arguments])


@contextmanager
def _progress_bar(progress: bool | None) -> Iterator[Callable[[int, int], None]]:
    """The bar appears with the first build."""
    bars: list[Any] = []

    def report(done: int, started: int) -> None:
        if not bars:
            bars.append(tqdm(desc="Compiling", unit="kernel", disable=None if progress is None else not progress))
        bars[0].total, bars[0].n = started, done
        bars[0].refresh()

    try:
        yield report
    finally:
        for bar in bars:
            bar.close()


def _make(argument: Any, device: torch.device) -> Any:
    if not isinstance(argument, _Empty):
        return argument
    shape = argument.shape[::-1] if argument.is_transposed else argument.shape
    tensor = torch.empty(shape, dtype=argument.dtype, device=device)
    return (tensor.T if argument.is_transposed else tensor).requires_grad_(argument.requires_grad)


def _run(function: Callable[..., Tensor], arguments: list[Any]) -> None:
    result = function(*arguments)
    trained = [argument for argument in arguments if isinstance(argument, Tensor) and argument.requires_grad]
    with torch.autocast(result.device.type, enabled=False):
        torch.autograd.grad(result, trained, torch.empty_like(result))


def _like(tensor: Tensor | None) -> _Empty | None:
    if tensor is None:
        return None
    return _Empty(tuple(tensor.shape), tensor.dtype, tensor.requires_grad, tensor.dim() == 2 and tensor.stride(1) != 1)


def _calls(model: nn.Module, step: _Step) -> Iterator[tuple[Any, ...]]:
    """Each is a function and its arguments."""
    activations: dict[nn.Module, str | None] = {}  # that parents fuse into projections; None within a gated product
    quantized: dict[str, QuantLinear] = {}
    module: Any
    for module in model.modules():
        if isinstance(module, Attention) and module._tile_chosen() in ("sdpa", NAME):
            yield from _attention_calls(module, step)
        elif isinstance(module, fusing.GatedMLP) and (operands := module._tile_operands(None)):
            activations |= {getattr(module, name): None for name in module._tile_form[2:4]}
            yield ops.gated_linear, step.rows(operands[0].shape[1]), *map(_like, operands[:4]), operands[4]
        elif isinstance(module, fusing.Chain):
            activations |= {layer: fusing.kind_of(activation) for layer, activation in module._tile_pairs()}
        elif isinstance(module, QuantLinear):
            yield _quantized, step.rows(module.in_features), quantized.setdefault(module.extra_repr(), module)
        elif (weight := layers.dense_weight(module)) is not None:
            x = step.rows(weight.shape[1])
            if isinstance(module, Head) and step.fuses_loss:
                yield ops.linear_cross_entropy, x, _like(weight), _Empty(x.shape[:2], torch.int64, False)
            elif activation := activations.get(module, "none"):
                yield linear, x, _like(weight), _like(module.bias), activation
        elif isinstance(module, (layers.RMSNorm, layers.WrittenRMSNorm, layers.LayerNorm)):
            parameters = [module._parameters.get(name) for name in ("weight", "bias")]
            if parameters[0] is not None:
                x, is_centred = step.rows(parameters[0].shape[-1]), isinstance(module, layers.LayerNorm)
                yield ops.layer_norm if is_centred else ops.rms_norm, x, *map(_like, parameters[: 1 + is_centred])


def _attention_calls(module: Any, step: _Step) -> Iterator[tuple[Any, ...]]:
    config, size = module.config, getattr(module, "head_dim", None)
    heads = getattr(config, "num_attention_heads", None)
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    if not (isinstance(size, int) and isinstance(heads, int) and isinstance(key_heads, int)):
        return
    query, key = (step.rows(count, size, of_product=True) for count in (heads, key_heads))
    dropout = getattr(config, "attention_dropout", None) or getattr(config, "attn_pdrop", 0.0)
    mask = _Empty((step.batch, 1, 1, step.length), torch.bool, False) if step.is_padded else None
    yield _attention, query, key, key, mask, _Empty((1,), torch.int64, False) if dropout else None, dropout
    if module._tile_rotates:
        table = _Empty((1, step.length, size), step.dtype, False)
        yield ops.rotary, query, table, table


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Any, seed: Any, dropout: float) -> Any:
    operands = map(partial(torch.transpose, dim0=1, dim1=2), (query, key, value))
    return attention(*operands, mask, None, None, None, seed, None, 0.0, dropout, -1, 0, False, False)[0]


def _quantized(x: Tensor, layer: QuantLinear) -> Tensor:
    return QuantLinear.forward(layer, x)
