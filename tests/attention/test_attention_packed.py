"""Sequences packed along one axis."""

from itertools import accumulate, pairwise

import pytest
import torch
from attention_reference import assert_accurate, operands, reference

from tile_ops import flash_attn_varlen_func


def starts_of(lengths, device, first=0):
    return torch.tensor(list(accumulate(lengths, initial=first)), dtype=torch.int32, device=device)


def packed(query_starts, key_starts, **options):
    """The greatest lengths are understated, which must not matter."""

    def run(*tensors):
        rows = [tensor[0].transpose(0, 1) for tensor in tensors]
        out = flash_attn_varlen_func(*rows, query_starts, key_starts, 1, 1, causal=True, **options)
        return out.transpose(0, 1)[None]

    return run


def one_by_one(query_starts, key_starts):
    def run(q, k, v):
        out = torch.zeros_like(q)
        for rows, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
            rows, keys = slice(*rows), slice(*keys)
            out[:, :, rows] = reference(q[:, :, rows], k[:, :, keys], v[:, :, keys], window=(-1, 0))[0]
        return out

    return run


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "first"),
    [([0, 1, 0, 3], [0, 1, 0, 3], 0), ([130, 0, 64, 5, 257, 9], [200, 7, 64, 0, 100, 300], 0), ([70], [70], 140)],
)
def test_each_sequence_attends_to_itself_and_spare_rows_give_zeros(device, queries, keys, first, deterministic):
    starts = starts_of(queries, device, first), starts_of(keys, device, first)
    tensors = operands(device, torch.float16, 1, 2, 1, first + sum(queries) + 2, first + sum(keys) + 2, 128)
    for tensor in tensors:
        tensor[:, :, :first] = tensor[:, :, -2:] = torch.nan
    assert_accurate(packed(*starts, deterministic=deterministic), one_by_one(*starts), tensors)


def test_nan_in_one_sequence_stays_there(device):
    starts = starts_of([5, 6, 7], device)
    tensors = operands(device, torch.float16, 1, 2, 1, 18, 18, 128)
    for tensor in tensors:
        tensor[:, :, 5:11] = torch.nan
    out = packed(starts, starts)(*(tensor.requires_grad_() for tensor in tensors))
    for result in (out, *torch.autograd.grad(out, tensors, out.detach())):
        assert result[0].isnan().any(-1).any(0).nonzero().flatten().tolist() == list(range(5, 11))


def test_log_sum_exp_has_a_row_for_each_head(device):
    starts = starts_of([1, 3], device)
    q, k = torch.zeros(5, 2, 128, device=device).half(), torch.ones(5, 1, 128, device=device).half()
    _, lse, _ = flash_attn_varlen_func(q, k, k, starts, starts, 3, 3, causal=True, return_attn_probs=True)
    torch.testing.assert_close(lse.cpu(), torch.tensor([[1.0, 1, 2, 3, 0]] * 2).log())


def in_pages(tensor, key_starts, table, page):
    """What no sequence owns is NaN."""
    pages = tensor.new_full((table.numel(), page, tensor.shape[1], tensor.shape[3]), torch.nan)
    for (start, end), row in zip(pairwise(key_starts.tolist()), table.long(), strict=True):
        places = torch.arange(end - start, device=tensor.device)
        pages[row[places // page], places % page] = tensor[0, :, start:end].transpose(0, 1)
    return pages


@pytest.mark.parametrize(
    ("queries", "page", "splits"), [([1, 0, 3, 1, 2], 24, 1), ([70, 0, 1, 4, 45], 64, 2), ([1, 1, 1, 1, 1], 0, 3)]
)
def test_packed_queries_read_a_cache(device, queries, page, splits):
    """With no page size the keys are packed too. Three heads share each key, so tiles end within a query."""
    starts = starts_of(queries, device, 2), starts_of([190, 7, 64, 0, 100], device, 3)
    tensors = operands(device, torch.float16, 1, 6, 2, sum(queries) + 4, 366, 64)
    for tensor in tensors:
        tensor[:, :, :2] = tensor[:, :, -2:] = torch.nan
    table = torch.randperm(40, device=device).int().view(5, 8) if page else None

    def ours(q, *held):
        held = [in_pages(x, starts[1], table, page).transpose(1, 2) if page else x for x in held]
        rules = None, 0.0, -1, 0, 0, splits
        return torch.ops.tile.attention_with_cache(q, *held, None, None, table, None, *rules, None, None, *starts)[0]

    assert_accurate(ours, one_by_one(*starts), tensors, gradients=False)


@pytest.mark.backends("cpu", "cuda")
def test_a_block_table_means_what_it_does_in_flash_attention(device):
    starts = starts_of([20, 1], device), starts_of([33, 17], device)
    q, k, v = operands(device, torch.float32, 1, 2, 1, 21, 50, 16)
    table, slopes = torch.randperm(6, device=device).int().view(2, 3), torch.rand(2, 2, device=device)
    options = {"window_size": (9, 0), "softcap": 2.0, "alibi_slopes": slopes, "sinks": slopes[0]}
    pages = (in_pages(x, starts[1], table, 16) for x in (k, v))
    found = flash_attn_varlen_func(q[0].transpose(0, 1), *pages, *starts, 20, 33, block_table=table, **options)
    torch.testing.assert_close(found, packed(*starts, **options)(q, k, v)[0].transpose(0, 1))
