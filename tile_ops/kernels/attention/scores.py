"""From the score of a query and a key to its weight: scale, cap, biases, masks, dropout and the online softmax."""

from dataclasses import dataclass, replace
from typing import Any

import tile_dsl.language as T
from tile_ops.kernels.attention.constants import Variant
from tile_ops.kernels.exponentials import LOG2_E, exact_tanh
from tile_ops.kernels.tensors import strided

_DROPOUT_LEVELS = 2**16


def mask_type(dtype, name="mask"):
    """Each of the first three axes has the scores' size, or size 1."""
    return strided(name, T.dynamic(f"{name}_batch, {name}_heads, {name}_queries, {name}_keys"), dtype, None)


def place_in_mask(Mask, sequence, head, query, key):
    outer = zip((sequence, head, query), Mask.shape, strict=False)
    return *(T.min(index, size - 1) for index, size in outer), key


def slopes_type(heads):
    return strided("Slopes", (T.dynamic("slopes_batch"), heads), T.float32)


def is_additive(Mask):
    return Mask is not None and Mask.dtype != T.bool


@dataclass(frozen=True, eq=False)
class Scores:
    """The rules for a call's scores, which are dot products. `of` adds what depends on the sequence.

    A logit is what the softmax takes. Where only the scale lies between a score and its logit, the score stands for it,
    and the scale is folded into the exponent.
    """

    variant: Variant
    dtype: Any
    Mask: Any
    Slopes: Any
    Seed: Any
    scale: Any
    cap: Any
    dropout: Any
    left: Any
    right: Any
    from_end: Any  # with 1 the last query stands at the last key; with 0, the first at the first
    sequence: Any = None
    queries: Any = None
    keys: Any = None
    shift: Any = None  # query i stands at key i + shift

    @T.macro
    def of(self, sequence, queries, keys):
        """For one sequence, which has `queries` by `keys` scores."""
        shift = (keys - queries) * self.from_end
        return replace(self, sequence=sequence, queries=queries, keys=keys, shift=shift)

    @property
    def folds_scale(self):
        variant = self.variant
        return variant.positive_scale and not (variant.capped or is_additive(self.Mask) or self.Slopes is not None)

    @property
    def unit(self):
        """A logit times this is in the softmax's own units."""
        return self.scale if self.folds_scale else 1.0

    def offset(self, logit):
        """A logit in the form that `exponent` subtracts."""
        return logit * (self.scale * LOG2_E) if self.folds_scale else logit

    def offset_of_log_sum(self, lse):
        return lse * LOG2_E if self.folds_scale else lse

    def exponent(self, logit, offset):
        """To base 2. A mask may hold the least finite number, so it is subtracted before anything multiplies it."""
        return logit * (self.scale * LOG2_E) - offset if self.folds_scale else (logit - offset) * LOG2_E

    def key_tiles(self, first_query, last_query, size):
        """The range of tiles of keys that some of these queries see."""
        start = T.max(first_query + self.shift - self.left, 0) // size if self.variant.looks_back else 0
        end = T.clamp(last_query + self.shift + self.right + 1, 0, self.keys) if self.variant.looks_ahead else self.keys
        return start, T.ceildiv(end, size)

    def query_tiles(self, first_key, last_key, size):
        """The range of tiles of queries that see some of these keys."""
        start = T.max(first_key - self.shift - self.right, 0) // size if self.variant.looks_ahead else 0
        looks_back = self.variant.looks_back
        end = T.clamp(last_key - self.shift + self.left + 1, 0, self.queries) if looks_back else self.queries
        return start, T.ceildiv(end, size)

    def squashed(self, score):
        """The capped logit over the cap. The GPU's fast tanh has only the digits of a 16-bit float."""
        x = score * (self.scale / self.cap)
        return exact_tanh(x) if self.dtype == T.float32 else T.tanh(x)

    def logit(self, score, head, query, key):
        """Minus infinity for a key that the query does not see."""
        variant, logit, hidden = self.variant, score, -T.infinity(T.float32)
        if not self.folds_scale:
            logit = self.squashed(score) * self.cap if variant.capped else score * self.scale
        if self.Slopes is not None:
            slope = self.Slopes[T.min(self.sequence, self.Slopes.shape[0] - 1), head]
            logit = logit - slope * T.cast(T.abs(query + self.shift - key), T.float32)
        if self.Mask is not None:
            entry = self.Mask[place_in_mask(self.Mask, self.sequence, head, query, key)]
            logit = logit + T.cast(entry, T.float32) if is_additive(self.Mask) else T.if_then_else(entry, logit, hidden)
        bounds = [key < self.keys]
        if variant.looks_ahead:
            bounds.append(key <= query + self.shift + self.right)
        if variant.looks_back:
            bounds.append(key >= query + self.shift - self.left)
        return T.if_then_else(T.all(*bounds), logit, hidden)

    @property
    def boost(self):
        """What dropout multiplies the weights that it keeps by."""
        return 1.0 if self.Seed is None else T.if_then_else(self.dropout < 1, 1 / (1 - self.dropout), 0.0)

    @T.macro
    def is_kept(self, seed, head, query, key):
        """One draw serves two queries 8 apart, and two pairs of keys 8 apart: tensor cores give those to one thread."""
        words = T.philox(seed, key // 16 * 4 + key % 8 // 2, query // 16 * 8 + query % 8, head, self.sequence)
        pair = [T.if_then_else(key % 16 < 8, words[row], words[row + 1]) for row in (0, 2)]
        word = T.if_then_else(query % 16 < 8, pair[0], pair[1])
        level = T.if_then_else(key % 2 == 0, word & 0xFFFF, word >> 16)
        return level >= T.cast(self.dropout * _DROPOUT_LEVELS + 0.5, T.uint32)


class OnlineSoftmax:
    """A softmax over tiles of keys: for each row, the greatest logit so far, and the sum of the weights below it."""

    @T.macro
    def __init__(self, rows):
        maximum = T.alloc_fragment((rows,), T.float32)
        offset = T.alloc_fragment((rows,), T.float32)
        rescale_factor = T.alloc_fragment((rows,), T.float32)
        tile_sum = T.alloc_fragment((rows,), T.float32)
        total = T.alloc_fragment((rows,), T.float32)
        self.maximum, self.offset, self.factor = maximum, offset, rescale_factor
        self.tile_sum, self.total = tile_sum, total

    @T.macro
    def start(self, out):
        T.clear(out)
        T.clear(self.total)
        T.fill(self.maximum, -T.infinity(T.float32))

    @T.macro
    def exponentiate(self, rules, scores):
        """Replaces logits by weights, and sets the factor by which the new maximum lowers all earlier weights."""
        (rows, columns), maximum = scores.shape, self.maximum
        T.copy(maximum, self.factor)
        T.reduce_max(scores, maximum, dim=1, clear=False)
        for i in T.Parallel(rows):
            # A row that has seen no key yet must not subtract infinities.
            self.offset[i] = T.if_then_else(maximum[i] == -T.infinity(T.float32), 0.0, rules.offset(maximum[i]))
            self.factor[i] = T.exp2(rules.exponent(self.factor[i], self.offset[i]))
        for i, j in T.Parallel(rows, columns):
            scores[i, j] = T.exp2(rules.exponent(scores[i, j], self.offset[i]))
        T.reduce_sum(scores, self.tile_sum, dim=1)
        for i in T.Parallel(rows):
            self.total[i] = self.total[i] * self.factor[i] + self.tile_sum[i]

    @T.macro
    def rescale(self, out):
        for i, j in T.Parallel(*out.shape):
            out[i, j] *= self.factor[i]

    @T.macro
    def finish(self, rules, out, sink=None):
        """Divides by the sum. A row that saw no key stays zero. `sink(row)` is one more logit, whose value is zero."""
        self.unit = rules.unit if sink is None else 1.0
        for i in T.Parallel(out.shape[0]):
            boost = rules.boost
            if sink is not None:
                seen, extra = self.maximum[i] * rules.unit, T.cast(sink(i), T.float32)
                self.maximum[i] = T.max(seen, extra)
                offset = T.if_then_else(self.maximum[i] == -T.infinity(T.float32), 0.0, self.maximum[i])
                lowered = T.exp(seen - offset)
                self.total[i] = self.total[i] * lowered + T.exp(extra - offset)
                boost = boost * lowered
            self.factor[i] = T.if_then_else(self.total[i] == 0, 0.0, boost / self.total[i])
        self.rescale(out)

    def log_sum(self, row):
        """After `finish`, a row's log-sum-exp as two terms: the greatest logit, and the rest."""
        return self.maximum[row] * self.unit, T.log(self.total[row])


def log_sum_residual(peak, rest):
    """What rounding takes from `peak + rest`: all of `rest`, where a mask has put a whole row far below zero."""
    return T.if_then_else(T.isfinite(peak), rest - (peak + rest - peak), 0.0)
