"""Attention in plain PyTorch, and the standard that ours is held to."""

import torch


def reference(
    q, k, v, sinks=None, *, scale=None, window=(-1, -1), from_end=True, cap=0.0, slopes=None, mask=None, boosts=None
):
    """The output and the log-sum-exp, in the operands' dtype. The axes are (batch, heads, length, head size)."""
    group, (queries, dim), keys = q.shape[1] // k.shape[1], q.shape[2:], k.shape[2]
    k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    logits = q @ k.mT * (dim**-0.5 if scale is None else scale)
    logits = torch.tanh(logits / cap) * cap if cap else logits
    ahead = torch.arange(keys, device=q.device) - torch.arange(queries, device=q.device)[:, None]
    ahead = ahead - (keys - queries) * from_end
    if slopes is not None:
        logits = logits - (slopes[..., None, None] * ahead.abs()).to(q.dtype)
    if mask is not None:
        logits = logits.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else logits + mask.to(q.dtype)
    for limit, distance in zip(window, (-ahead, ahead), strict=True):
        logits = logits.masked_fill(distance > limit, -torch.inf) if limit >= 0 else logits
    if sinks is not None:
        logits = torch.cat((logits, sinks.to(q.dtype)[:, None, None].expand(*q.shape[:3], 1)), -1)
    blind = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(blind, 0)
    weights = logits.softmax(-1).masked_fill(blind, 0)[..., :keys]
    weights = weights if boosts is None else weights * boosts.to(q.dtype)
    return weights @ v, logits.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)


def operands(device, dtype, batch, heads, key_heads, queries, keys, dim, value_dim=None):
    shapes = (heads, queries, dim), (key_heads, keys, dim), (key_heads, keys, value_dim or dim)
    return [torch.randn(batch, *shape).to(device, dtype) for shape in shapes]


def assert_accurate(ours, plain, tensors, gradients=True):
    """Against float64, outputs and gradients err by at most twice what `plain` does in the tensors' own dtype.

    Both functions give an output, or an output and a log-sum-exp.
    """
    dtype, pulls = tensors[0].dtype, []

    def run(function, dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_(gradients) for tensor in tensors]
        results = function(*leaves)
        results = [results] if isinstance(results, torch.Tensor) else list(results[: len(pulls) or 2])
        if not pulls:
            pulls.extend(torch.randn(result.shape).to(result.device, dtype) for result in results)
        named = dict(zip(("output", "log-sum-exp"), results, strict=False))
        if gradients:
            given = [pull.to(result.dtype) for pull, result in zip(pulls, results, strict=True)]
            named |= dict(
                zip(("dQ", "dK", "dV", "dMask or dSinks"), torch.autograd.grad(results, leaves, given), strict=False)
            )
        return {name: value.detach().double() for name, value in named.items()}

    actual, exact, rounded = run(ours, dtype), run(plain, torch.float64), run(plain, dtype)
    # Where torch happens to be exact, leave room for the last rounding; in float32, for the order of the sums.
    floor = 2e-6 if dtype == torch.float32 else torch.finfo(dtype).eps / 4
    for name, wanted in exact.items():
        assert actual[name].shape == wanted.shape, name
        finite = wanted.isfinite()
        assert torch.equal(actual[name][~finite], wanted[~finite]), name
        if finite.any():
            error, torchs = ((values[name] - wanted)[finite].abs().max().item() for values in (actual, rounded))
            assert error <= max(2 * torchs, floor * max(1, wanted[finite].abs().max().item())), name


def length_first(function, **options):
    """A FlashAttention function, with heads before length, giving the output and the log-sum-exp."""

    def run(*tensors):
        out, lse, *_ = function(*(tensor.transpose(1, 2) for tensor in tensors), **options)
        return out.transpose(1, 2), lse

    return run
