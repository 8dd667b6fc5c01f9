"""Reads the tensors of GPTQ and AWQ checkpoints."""

from __future__ import annotations

import torch

from tile_dsl import TileError
from tile_ops.quant.formats import (
    FLOAT_DTYPES,
    GROUP_UNIT,
    QuantizedWeight,
    check_groups,
    check_tensor,
    checked_group_size,
    group_count,
    pack_codes,
    unpack_codes,
)

Tensor = torch.Tensor

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word holds each of its eight columns


def read_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None,
    bits: int,
    version: int,
    group_size: int | None,
    borrows: bool | None = None,
) -> QuantizedWeight:
    """`borrows` says whether the writer is known to store a zero of 0 as GPTQModel does. If None, the words tell."""
    if bits not in (4, 8):
        raise TileError(f"`bits` is {bits!r}", remedy="only checkpoints of 4 and 8 bits can be read")
    if version not in (1, 2):
        raise TileError(f"`version` is {version!r}", remedy='use 2 if `checkpoint_format` is "gptq_v2", and else 1')
    per_word = 32 // bits
    _check_filled("qweight", qweight)
    in_features, out_features, device = qweight.shape[0] * per_word, qweight.shape[1], qweight.device
    groups = _check_scales_and_zeros(scales, qzeros, out_features, per_word, device)
    if g_idx is not None and isinstance(g_idx, Tensor) and g_idx.shape == (0,):  # as some writers say "none"
        g_idx = None
    if g_idx is None:
        group_size = _group_size(in_features, groups, group_size)
    else:
        check_tensor("g_idx", g_idx, (in_features,), [torch.int32, torch.int64], device)
        check_groups("g_idx", g_idx, groups)
        group_size, g_idx = _without_plain_order(g_idx, groups, group_size)

    if version == 1:
        if bool((word_fields(qzeros, bits)[:, :out_features] == 2 ** (bits - 1)).all()):
            message = f"all of `qzeros` is stored as {2 ** (bits - 1)}, as a symmetric checkpoint of version 2 has it"
            remedy = 'pass version=2, or in a folder\'s config set `checkpoint_format` to "gptq_v2"'
            raise TileError(message, remedy=remedy)
        if not borrows:
            _check_zeros_of_0(word_fields(qzeros, bits)[:, :out_features], bits, trusts_words=borrows is None)
        # GPTQModel takes 1 from each field of the whole word, so a zero of 0 has borrowed from its neighbour.
        ones = sum(1 << shift for shift in range(0, 32, bits))
        qzeros = ((qzeros.long() + ones + 2**31) % 2**32 - 2**31).int()
    codes = qweight.T.contiguous().flatten().view(torch.uint8).view(out_features, -1)
    zeros = word_fields(qzeros, bits)[:, :out_features]
    return _weight(bits, in_features, group_size, codes, scales, zeros, g_idx)


def read_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor, group_size: int | None) -> QuantizedWeight:
    def columns(words: Tensor) -> Tensor:
        return word_fields(words, 4).view(len(words), -1, 8)[..., _AWQ_NIBBLES].flatten(1)

    _check_filled("qweight", qweight)
    in_features, out_features = qweight.shape[0], qweight.shape[1] * 8
    groups = _check_scales_and_zeros(scales, qzeros, out_features, 8, qweight.device)
    group_size = _group_size(in_features, groups, group_size)
    return _weight(4, in_features, group_size, pack_codes(columns(qweight).T, 4), scales, columns(qzeros), None)


def _check_zeros_of_0(stored: Tensor, bits: int, trusts_words: bool) -> None:
    """AutoGPTQ ORs the -1 for a zero of 0 into its word, which fills every later field and loses those zeros.

    In a word's last field it harms nothing. A full field before one that is not full shows a writer that borrows.
    """
    is_full, per_word = stored == 2**bits - 1, 32 // bits
    has_next = torch.arange(1, stored.shape[1], device=stored.device) % per_word != 0
    doubtful = is_full[:, :-1] & has_next
    if doubtful.any() and not (trusts_words and (doubtful & ~is_full[:, 1:]).any()):
        group, output = doubtful.nonzero()[0].tolist()
        message = (
            f"`qzeros` holds a zero point of 0 in version 1 (group {group}, output {output}), "
            "and AutoGPTQ overwrote the zero points that follow one in its word"
        )
        ones = "0x11111111" if bits == 4 else "0x01010101"
        remedy = (
            "quantise the model again, symmetrically or as gptq_v2. If GPTQModel 0.9 or later wrote it, nothing is "
            f"lost: restore `meta.quantizer` in the config, or add {ones} to `qzeros` and pass version=2"
        )
        raise TileError(message, remedy=remedy)


def _check_filled(name: str, words: Tensor) -> None:
    check_tensor(name, words, (None, None), [torch.int32])
    if words.numel() == 0 or words.is_meta:
        raise TileError(f"`{name}` holds no values", remedy="pass the checkpoint's tensor")


def _check_scales_and_zeros(
    scales: Tensor, qzeros: Tensor, out_features: int, per_word: int, device: torch.device
) -> int:
    """Returns the number of groups."""
    try:
        check_tensor("scales", scales, (None, out_features), FLOAT_DTYPES, device)
        check_tensor("qzeros", qzeros, (len(scales), -(-out_features // per_word)), [torch.int32], device)
    except TileError as error:
        note = f"going by `qweight` and `scales`, with {out_features} outputs and {per_word} codes to a word"
        raise TileError(error.message, remedy=f"{error.remedy}, {note}") from None
    return len(scales)


def word_fields(words: Tensor, bits: int) -> Tensor:
    """The codes in each row of words, least significant first."""
    return unpack_codes(words.contiguous().flatten().view(torch.uint8).view(len(words), -1), bits)


def _group_size(in_features: int, groups: int, given: int | None) -> int:
    """Of a checkpoint whose groups follow each other. The last may be short, so shapes alone can leave it open."""
    if given is not None:
        candidates = [checked_group_size("int4", given)]
    elif groups == 1:
        return -1
    else:
        candidates = list(range(GROUP_UNIT, in_features, GROUP_UNIT))
    fitting = [size for size in candidates if group_count(in_features, size) == groups]
    if not fitting:
        size = "any size" if given is None else f"`group_size` {given}"
        message = f"`scales` has {groups} groups, which does not fit {size} and the {in_features} inputs of `qweight`"
        raise TileError(message, remedy=f"groups must be a multiple of {GROUP_UNIT} long; check the config")
    # At most one power of two fits, and other sizes are all but unknown in checkpoints.
    powers = [size for size in fitting if size & (size - 1) == 0]
    even = [size for size in fitting if size * groups == in_features]
    likely, found = powers or even or fitting, f"`scales` has {groups} groups for {in_features} inputs"
    if len(likely) > 1:
        message = f"{found}, which fits sizes {fitting[0]} to {fitting[-1]}"
        raise TileError(message, remedy="pass the config's `group_size`")
    if even and even != likely:
        raise TileError(f"{found}, which fits sizes {even[0]} and {likely[0]}", remedy="pass the config's `group_size`")
    return likely[0]


def _without_plain_order(g_idx: Tensor, groups: int, given: int | None) -> tuple[int, Tensor | None]:
    """The group size, and `g_idx` unless it only counts off groups of that size."""
    largest = int(torch.bincount(g_idx).max())
    found = -1 if groups == 1 else -(-largest // GROUP_UNIT) * GROUP_UNIT
    given = found if given is None else checked_group_size("int4", given)
    positions = torch.arange(len(g_idx), device=g_idx.device)
    for size in (given, found):
        plain = positions // (len(g_idx) if size == -1 else size)
        if group_count(len(g_idx), size) == groups and bool((g_idx == plain).all()):
            return size, None
    return given, g_idx.to(torch.int32, copy=True)


def _weight(
    bits: int, in_features: int, group_size: int, codes: Tensor, scales: Tensor, zeros: Tensor, g_idx: Tensor | None
) -> QuantizedWeight:
    kept = None if bool((zeros == 2 ** (bits - 1)).all()) else zeros.T
    weight = QuantizedWeight(f"int{bits}", in_features, group_size, codes, scales.detach().T, kept, g_idx)
    weight.check_values()
    return weight
