"""The example formulas are right, and are scheduled as one would by hand."""

import pytest
import torch
import torch.nn.functional as F

import tile_dsl
from examples import formulas
from tile_dsl.formulas.schedule import chunks
from tile_dsl.tools.command import main


def packed_sink_attention(q, k, v, sinks, starts, window, cap):
    place = torch.arange(len(q), device=q.device)
    document, lag = torch.bucketize(place, starts.long(), right=True), place[:, None] - place
    scores = cap * torch.tanh(torch.einsum("ihd,jhd->hij", q, k) * q.shape[2] ** -0.5 / cap)
    scores = scores.masked_fill((lag < 0) | (lag >= window) | (document[:, None] != document), -torch.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1).softmax(-1)[..., :-1]
    return torch.einsum("hij,jhd->ihd", weights, v)


def routed_linear(x, w, token, share, starts):
    products = torch.einsum("sk,snk->sn", x[token], w[torch.repeat_interleave(starts.diff().long())])
    return x.new_zeros(len(x), w.shape[1]).index_add(0, token, share[:, None] * products)


def int4_linear(x, codes, scales, group):
    values = torch.stack([codes & 15, codes >> 4], -1).flatten(1).int() - 8
    return x @ (values * scales.repeat_interleave(group, 1)).T


STARTS, IDS = torch.tensor([0, 1, 1, 70, 150], dtype=torch.int32), torch.arange(150) * 7 % 40
CASES = {  # torch's version, and the arguments, where a tuple is the shape of a float tensor
    "swiglu": (lambda x, g, u: F.silu(x @ g.T) * (x @ u.T), [(70, 72), (136, 72), (136, 72)]),
    "add_layer_norm": (
        lambda x, r, w, b, eps: (F.layer_norm(x + r, w.shape, w, b, eps), x + r),
        [(9, 200), (9, 200), (200,), (200,), 1e-5],
    ),
    "causal_attention": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
        [(1, 2, 150, 32), (1, 1, 150, 32), (1, 1, 150, 32)],
    ),
    "packed_sink_attention": (packed_sink_attention, [*[(150, 1, 32)] * 3, (1,), STARTS, 50, 2.0]),
    "token_log_probs": (lambda x, w, t: -F.cross_entropy(x @ w.T, t, reduction="none"), [(150, 40), (301, 40), IDS]),
    "routed_linear": (routed_linear, [(40, 72), (4, 24, 72), IDS, (150,), STARTS]),
    "causal_conv": (
        lambda x, w, b: F.silu(F.conv1d(F.pad(x.mT, (3, 0)), w.flip(1)[:, None], b, groups=len(w))).mT,
        [(2, 21, 40), (40, 4), (40,)],
    ),
    "conv_relu": (
        lambda x, w, stride: F.conv2d(x.movedim(3, 1), w.movedim(3, 1), stride=stride).relu().movedim(1, 3),
        [(1, 5, 90, 16), (24, 3, 3, 16), 2],
    ),
    "int4_linear": (int4_linear, [(5, 128), (torch.arange(24 * 64) * 37).byte().view(24, 64), (24, 2), 64]),
}


def results(function, arguments, dtype, device):
    given = [x.to(device, dtype if x.is_floating_point() else None) if torch.is_tensor(x) else x for x in arguments]
    leaves = [x.requires_grad_() for x in given if torch.is_tensor(x) and x.is_floating_point()]
    outputs = function(*given)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    loss = sum((y.double().flatten() * torch.arange(y.numel(), device=device).cos()).sum() for y in outputs)
    return [each.double().cpu() for each in (*outputs, *torch.autograd.grad(loss, leaves))]


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, device):
    reference, arguments = CASES[name]
    arguments = [torch.randn(x).bfloat16().float() / 2 if isinstance(x, tuple) else x for x in arguments]
    ours = results(getattr(formulas, name), arguments, torch.float16, device)
    for actual, expected in zip(ours, results(reference, arguments, torch.float64, "cpu"), strict=True):
        assert (actual - expected).norm() <= 1e-2 * expected.norm()


@pytest.mark.backends("cpu", "cuda")
def test_chunks_of_scratch(device, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK", 2**16)
    kernel, (reference, _) = tile_dsl.jit(formulas.token_log_probs.__wrapped__), CASES["token_log_probs"]
    arguments = torch.randn(150, 300) / 8, torch.randn(1100, 300), IDS * 27
    ours, theirs = (results(function, arguments, torch.float32, device) for function in (kernel, reference))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert "(M, vocabulary)" not in kernel.get_tile_source()


@pytest.fixture
def sources(monkeypatch):
    """The forward and the backward program, for Hopper."""
    monkeypatch.setenv("TILE_TARGET", "cuda:sm_90a")

    def of(name, *arguments):
        given = [torch.empty(x, dtype=torch.bfloat16, device="meta") if isinstance(x, tuple) else x for x in arguments]
        programs = getattr(formulas, name).get_tile_source(*given).split("@tile_dsl.jit")
        return programs[1], programs[-1]

    return of


def test_attention_becomes_flash_attention(sources):
    forward, backward = sources("causal_attention", *[(4, 16, 4096, 64)] * 3)
    assert (forward.count("T.Kernel("), forward.count("T.gemm("), backward.count("T.gemm(")) == (1, 2, 7)
    assert "online, skipping hidden tiles" in forward
    assert "atomic" not in backward
    assert "L, L" not in forward + backward


def test_batch_and_length_do_not_change_the_programs(sources):
    assert sources("causal_attention", *[(4, 16, 4096, 64)] * 3) == sources("causal_attention", *[(9, 16, 17, 64)] * 3)


def test_matmuls_share_a_loop_and_their_stored_operands(sources):
    forward, backward = sources("swiglu", (8192, 4096), (14336, 4096), (14336, 4096))
    assert (forward.count("T.Pipelined("), forward.count("T.gemm("), backward.count("T.gemm(")) == (1, 2, 4)
    assert backward.count("T.sigmoid(") == 1


def test_a_norm_loads_its_row_once(sources):
    forward, _ = sources("add_layer_norm", (16384, 8192), (16384, 8192), (8192,), (8192,), 1e-5)
    assert forward.count(" Residual[") + forward.count("(Residual[") == 1


def test_the_command_explains_a_formula(capsys):
    assert (
        main(["explain", formulas.__file__, "causal_conv", "X=float16[2,99,64]", "W=float16[64,4]", "Bias=float16[64]"])
        == 0
    )
    assert "causal_conv_backward" in capsys.readouterr().out


def test_no_pass_stores_all_logits(sources):
    targets = torch.empty(8192, dtype=torch.int64, device="meta")
    forward, backward = sources("token_log_probs", (8192, 2048), (128256, 2048), targets)
    assert "T.gemm(" in forward
    assert "(M, vocabulary)" not in forward + backward
