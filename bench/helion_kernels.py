"""The forward passes of `examples/formulas.py` in Helion, under the same names. `helion_rival` makes kernels of them.

Shapes are static, and Helion's tuner chooses every block size that the algorithm leaves free.
"""

import math

import helion.language as hl
import torch
from torch import Tensor

_LOG2_E = math.log2(math.e)

# Customary tiles, from which a search starts as well as from Helion's guesses. Where a loop's bounds are not
# static, those are as small as 16 by 16, and a short search would be spent on leaving them.
# Each is the block sizes in the order of the source, the warps and the stages.
_ATTENTION = [([128, 64], 8, 3), ([128, 128], 8, 2), ([64, 64], 4, 3)]
SEEDS = {
    "swiglu": [([128, 128, 64], 8, 4)],
    "causal_attention": _ATTENTION,
    "packed_sink_attention": _ATTENTION,
    "routed_linear": [([128, 128, 64], 8, 4), ([256, 128, 64], 8, 3)],
    "causal_conv": [([32, 128], 4, 1), ([16, 256], 4, 1)],
}


def matmul(a: Tensor, b: Tensor) -> Tensor:
    (m, k), n = a.shape, b.size(1)
    c = torch.empty([m, n], dtype=a.dtype, device=a.device)
    for i, j in hl.tile([m, n]):
        total = hl.zeros([i, j], dtype=torch.float32)
        for depth in hl.tile(k):
            total = hl.dot(a[i, depth], b[depth, j], acc=total)
        c[i, j] = total.to(c.dtype)
    return c


def swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    (m, k), n = x.shape, gate.size(0)
    y = torch.empty([m, n], dtype=x.dtype, device=x.device)
    for i, j in hl.tile([m, n]):
        gated = hl.zeros([i, j], dtype=torch.float32)
        raised = hl.zeros([i, j], dtype=torch.float32)
        for depth in hl.tile(k):
            rows = x[i, depth]
            gated = hl.dot(rows, gate[j, depth].T, acc=gated)
            raised = hl.dot(rows, up[j, depth].T, acc=raised)
        y[i, j] = (gated * torch.sigmoid(gated) * raised).to(y.dtype)
    return y


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    m, n = x.shape
    y, total = torch.empty_like(x), torch.empty_like(x)
    for i in hl.tile(m):
        rows = x[i, :].float() + residual[i, :].float()
        total[i, :] = rows.to(total.dtype)
        centred = rows - rows.sum(-1, keepdim=True) / n
        scale = torch.rsqrt((centred * centred).sum(-1, keepdim=True) / n + 1e-5)
        y[i, :] = (centred * scale * weight[None, :].float() + bias[None, :].float()).to(y.dtype)
    return y, total


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """An online softmax in base 2, which stops at the diagonal. Every head has keys of its own."""
    length, dim = q.size(2), hl.specialize(q.size(3))
    queries, keys, values = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    out = torch.empty_like(queries)
    for i, head in hl.tile([length, queries.size(0)], block_size=[None, 1]):
        scale = _LOG2_E * dim**-0.5
        rows = queries[head.begin, i, :]
        top = hl.full([i], -math.inf, dtype=torch.float32)
        total = hl.zeros([i], dtype=torch.float32)
        mixed = hl.zeros([i, dim], dtype=torch.float32)
        for j in hl.tile(0, i.end):
            scores = hl.dot(rows, keys[head.begin, j, :].T, out_dtype=torch.float32)
            scores = torch.where(i.index[:, None] >= j.index[None, :], scores, -math.inf)
            higher = torch.maximum(top, scores.amax(-1) * scale)
            weights, decay = torch.exp2(scores * scale - higher[:, None]), torch.exp2(top - higher)
            total = total * decay + weights.sum(-1)
            mixed = hl.dot(weights.to(values.dtype), values[head.begin, j, :], acc=mixed * decay[:, None])
            top = higher
        out[head.begin, i, :] = (mixed / total[:, None]).to(out.dtype)
    return out.view(q.shape)


def packed_sink_attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, starts: Tensor, window: hl.constexpr, cap: hl.constexpr
) -> Tensor:
    """A tile of queries may span documents, so that their lengths do not unbalance the grid."""
    tokens, heads, dim = q.size(0), q.size(1), hl.specialize(q.size(2))
    out = torch.empty_like(q)
    for i, head in hl.tile([tokens, heads], block_size=[None, 1]):
        first = i.index - window + 1
        for document in hl.grid(starts.size(0) - 1):
            start = starts[document]
            first = torch.where(start <= i.index, torch.maximum(first, start), first)
        rows = q[i, head.begin, :]
        top = hl.zeros([i], dtype=torch.float32) + sinks[head.begin].float() * _LOG2_E
        total = hl.full([i], 1.0, dtype=torch.float32)
        mixed = hl.zeros([i, dim], dtype=torch.float32)
        for j in hl.tile(first.amin(0), i.end):
            scores = hl.dot(rows, k[j, head.begin, :].T, out_dtype=torch.float32)
            # tanh by way of the sigmoid, which has a fast approximation in Helion
            scores = (2 * torch.sigmoid(scores * (2 * dim**-0.5 / cap)) - 1) * (cap * _LOG2_E)
            visible = (j.index[None, :] >= first[:, None]) & (j.index[None, :] <= i.index[:, None])
            scores = torch.where(visible, scores, -math.inf)
            higher = torch.maximum(top, scores.amax(-1))
            weights, decay = torch.exp2(scores - higher[:, None]), torch.exp2(top - higher)
            total = total * decay + weights.sum(-1)
            mixed = hl.dot(weights.to(v.dtype), v[j, head.begin, :], acc=mixed * decay[:, None])
            top = higher
        out[i, head.begin, :] = (mixed / total[:, None]).to(out.dtype)
    return out


def token_log_probs(x: Tensor, head: Tensor, target: Tensor) -> Tensor:
    """The rows alone would not fill a GPU, so each tile of logits leaves its logsumexp, and torch joins them."""
    (m, k), vocabulary = x.shape, head.size(0)
    width = hl.register_block_size(vocabulary)
    # Flat, because Helion 1.5.0 takes an axis that counts tiles to be of size 1, and drops its index.
    parts = torch.empty([(vocabulary + width - 1) // width * m], dtype=torch.float32, device=x.device)
    chosen = torch.empty([m], dtype=torch.float32, device=x.device)
    for i, j in hl.tile([m, vocabulary], block_size=[None, width]):
        logits = hl.zeros([i, j], dtype=torch.float32)
        for depth in hl.tile(k):
            logits = hl.dot(x[i, depth], head[j, depth].T, acc=logits)
        top = logits.amax(-1)
        parts[j.id * m + i.index] = top + torch.log(torch.exp(logits - top[:, None]).sum(-1))
        wanted = target[i].to(torch.int32)
        found = torch.where(wanted[:, None] == j.index[None, :], logits, 0.0).sum(-1)
        hl.store(chosen, [i], found, extra_mask=(wanted >= j.begin) & (wanted < j.end))
    return chosen - parts.view(-1, m).logsumexp(0)


def routed_linear(x: Tensor, w: Tensor, token: Tensor, share: Tensor, starts: Tensor) -> Tensor:
    experts, n, k = w.shape
    y = torch.zeros([x.size(0), n], dtype=torch.float32, device=x.device)
    for j, expert in hl.tile([n, experts], block_size=[None, 1]):
        for slots in hl.tile(starts[expert.begin], starts[expert.begin + 1]):
            rows = token[slots]
            total = hl.zeros([slots, j], dtype=torch.float32)
            for depth in hl.tile(k):
                total = hl.dot(x[rows, depth], w[expert.begin, j, depth].T, acc=total)
            hl.atomic_add(y, [rows, j.index], total * share[slots].float()[:, None])
    return y


def causal_conv(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    (batch, length, channels), taps = x.shape, hl.specialize(w.size(1))
    y = torch.empty_like(x)
    for b, t, c in hl.tile([batch, length, channels], block_size=[1, None, None]):
        total = x[b.begin, t, c].float() * w[c, 0].float()[None, :] + bias[c].float()[None, :]
        for lag in hl.static_range(1, taps):
            earlier = hl.load(x, [b.begin, t.index - lag, c], extra_mask=(t.index >= lag)[:, None])
            total = total + earlier.float() * w[c, lag].float()[None, :]
        y[b.begin, t, c] = (total * torch.sigmoid(total)).to(y.dtype)
    return y


def conv_relu(x: Tensor, w: Tensor) -> Tensor:
    """An implicit matrix product, at stride 1. A row of the window is contiguous in both operands."""
    (batch, height, width, channels), (filters, tall, wide, _) = x.shape, w.shape
    down, across, span = height - tall + 1, width - wide + 1, wide * channels
    pixels, weights = x.view(-1), w.view(filters, tall * span)
    y = torch.empty([batch * down * across, filters], dtype=x.dtype, device=x.device)
    for p, f in hl.tile(y.shape):
        line = p.index // across
        corner = ((line // down * height + line % down) * width + p.index % across) * channels
        total = hl.zeros([p, f], dtype=torch.float32)
        for depth in hl.tile(tall * span):
            offset = depth.index // span * (width * channels) + depth.index % span
            total = hl.dot(pixels[corner[:, None] + offset[None, :]], weights[f, depth].T, acc=total)
        y[p, f] = torch.relu(total).to(y.dtype)
    return y.view(batch, down, across, filters)


def int4_linear(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """A group at a time, so that its scale multiplies the product and not each weight."""
    m, (n, groups) = x.size(0), scales.shape
    inputs, packed = x.view(m, groups, -1), codes.view(n, groups, -1)
    group = hl.specialize(inputs.size(2))
    y = torch.empty([m, n], dtype=x.dtype, device=x.device)
    for j, i in hl.tile([n, m]):
        total = hl.zeros([j, i], dtype=torch.float32)
        for g in hl.grid(groups):
            pairs = packed[j, g, :]
            weights = torch.stack([pairs & 15, pairs >> 4], -1).reshape(j, group).to(x.dtype) - 8
            product = hl.dot(weights, inputs[i, g, :].T, out_dtype=torch.float32)
            total = total + product * scales[j, g].float()[:, None]
        y[i, j] = total.T.to(y.dtype)
    return y
