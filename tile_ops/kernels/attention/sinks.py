"""The gradient of attention's sinks. The other gradients need only the log-sum-exp, which counts the sink."""

import tile_dsl
import tile_dsl.language as T


@tile_dsl.jit(name="_attention_sink_gradient")
def sink_gradient(Sinks, Out, Lse, dOut, dLse):
    """Each query's term of it. One that belongs to no sequence has an Lse of minus infinity."""
    batch, heads, length, dim = Out.shape
    Terms = T.empty(Lse.shape, T.float32)
    for b, h, i in T.tile_grid(batch, heads, length):
        mean = sum(Out[b, h, i, d] * dOut[b, h, i, d] for d in T.tile_range(dim))
        term = T.exp(Sinks[h] - Lse[b, h, i]) * (dLse[b, h, i] - mean)
        Terms[b, h, i] = 0.0 if Lse[b, h, i] == -T.infinity(T.float32) else term
    return Terms
