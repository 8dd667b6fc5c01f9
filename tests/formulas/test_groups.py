"""Formulas whose keys or weights come in groups, pages or masked blocks are matmuls, and skip what is hidden."""

import numpy
import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from examples import formulas_with_tables as tables
from tests.formulas.test_schedules import check_rule
from tile_dsl import tile_grid, tile_range

pytestmark = pytest.mark.backends("emulator", "cuda")


def attention(q, k, v, seen=True):
    scores = torch.where(torch.as_tensor(seen, device=q.device), q @ k.mT * q.shape[-1] ** -0.5, -torch.inf)
    return scores.softmax(-1) @ v


def decoding(q, k, v, seen=True):
    return attention(q.unflatten(1, (k.shape[1], -1)), k, v, seen).flatten(1, 2)


def paged(q, k, v, pages, lengths):
    k, v = (cache[pages].flatten(1, 2).transpose(1, 2) for cache in (k, v))
    return decoding(q, k, v, torch.arange(k.shape[2], device=q.device) < lengths[:, None, None, None])


def block_sparse(q, k, v, mask, block):
    seen = mask.repeat_interleave(int(block), 1).repeat_interleave(int(block), 2)
    return attention(q, k, v, seen[:, : q.shape[2], : q.shape[2]])


def documents(q, k, v, document):
    return attention(q, k, v, (document[:, None] == document).tril())


def block_routed(x, w, expert, block):
    return torch.einsum("ik,ijk->ij", x, w[expert.repeat_interleave(int(block))[: len(x)]])


CASES = {
    "heads that share keys": (
        tables.decoding_attention,
        decoding,
        [(2, 6, 16), *[(2, 2, 2100, 16)] * 2],
        "# Sums, Maxima, Sums_2, in tiles of 64 by 16: a matmul",
        "atomic",
    ),
    "pages": (
        tables.paged_attention,
        paged,
        [(2, 4, 16), *[(7, 16, 2, 16)] * 2, torch.tensor([[6, 0, 3], [2, 5, 1]]), torch.tensor([41, 16])],
        "T.copy(V[pages_",
        "a sum in a loop of 1 at",
    ),
    "a block mask": (
        tables.block_sparse_attention,
        block_sparse,
        [*[(1, 1, 150, 16)] * 3, torch.tensor([[[1, 0, 1], [1, 0, 0], [0, 0, 1]]]).bool(), numpy.int64(64)],
        "if Mask[",
        "and Mask[",
    ),
    "documents' numbers": (
        tables.document_attention,
        documents,
        [*[(1, 2, 420, 16)] * 3, torch.tensor([0] * 120 + [1] * 150 + [2] * 140 + [1] * 10)],
        "Reach[",
        "a sum in a loop",
    ),
    "blocks of rows": (
        tables.block_routed_linear,
        block_routed,
        [(210, 24), (4, 40, 24), torch.tensor([3, 0, 3, 1]), numpy.int64(64)],
        "T.copy(W[expert_",
        "atomic",
    ),
}


def score(Q, K, h, i, j):
    return sum(Q[h, i, d] * K[h, j, d] for d in tile_range(Q.shape[2])) / 4


@tile_dsl.jit
def first_keys_and_window(Q, K, V, Valid):
    H, L, D = Q.shape
    Out = T.empty(Q.shape, Q.dtype)
    for h, i, e in tile_grid(H, L, D):
        keys = [j for j in tile_range(i + 1) if Valid[i] and (j < 4 or i - j < 100)]
        top = max(score(Q, K, h, i, j) for j in keys)
        total = sum(T.exp(score(Q, K, h, i, j) - top) for j in keys)
        Out[h, i, e] = sum(T.exp(score(Q, K, h, i, j) - top) * V[h, j, e] for j in keys) / total if total > 0 else 0.0
    return Out


def test_a_mask_with_a_gap_and_a_guarded_total_need_no_scores_in_memory(device):
    def reference(q, k, v, valid):
        i, j = (place := torch.arange(len(valid), device=device))[:, None], place
        return attention(q, k, v, (j <= i) & ((j < 4) | (i - j < 100))) * valid[:, None]

    kinds = [*[(2, 400, 16)] * 3, torch.arange(400) % 7 > 0]
    check_rule(first_keys_and_window, reference, kinds, "if 0 < Seen[", "(H, L, L)", device)


@tile_dsl.jit
def chunked(Q, K, V, State):
    H, L, D = Q.shape
    Out = T.empty(Q.shape, Q.dtype)
    for h, i, e in tile_grid(H, L, D):
        before = sum(Q[h, i, d] * State[h, i // 32, d, e] for d in tile_range(D))
        Out[h, i, e] = before + sum(score(Q, K, h, i, j) * V[h, j, e] for j in tile_range(i // 32 * 32, i + 1))
    return Out


def test_a_chunk_s_state_and_its_gradient_are_matmuls(device):
    def reference(q, k, v, state):
        chunk = torch.arange(q.shape[1], device=device) // 32
        weights = (q @ k.mT / 4).tril() * (chunk[:, None] == chunk)
        return torch.einsum("hid,hide->hie", q, state[:, chunk]) + weights @ v

    kinds = [*[(2, 90, 16)] * 3, (2, 3, 16, 16)]
    check_rule(chunked, reference, kinds, "T.copy(State[", "a sum in a loop of 1 at", device)
    launches = [line for line in chunked.get_tile_source().splitlines() if line.lstrip().startswith("# grad_State")]
    assert launches and all("a matmul" in line for line in launches)


@pytest.mark.parametrize("name", CASES)
def test_a_table_keeps_values_and_gradients(name, device):
    check_rule(*CASES[name], device)
