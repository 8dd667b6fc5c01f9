"""`grouped_linear`, `mix_experts` and `dequant_experts` against a loop over the experts, in float64."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import tile_ops
from tile_dsl import TileError
from tile_ops.nn import Experts, QuantStack

EXPERTS, HIDDEN, WIDTH = 4, 64, 96
SWIGLU = {}
CLAMPED = {"gate": "interleaved", "alpha": 1.7, "limit": 0.6, "offset": 1.0}
UNGATED = {"gate": "none", "activation": "relu2"}


def between(projected, settings):
    if settings is UNGATED:
        return projected.relu() ** 2
    if settings is SWIGLU:
        return F.silu(projected[:, :WIDTH]) * projected[:, WIDTH:]
    gate, up = projected[:, 0::2].clamp(max=0.6), projected[:, 1::2].clamp(-0.6, 0.6)
    return gate * torch.sigmoid(1.7 * gate) * (up + 1)


def looped(x, index, shares, up, down, up_bias=None, down_bias=None, settings=SWIGLU):
    total = 0
    for e in range(len(up)):
        hidden = between(F.linear(x, up[e], None if up_bias is None else up_bias[e]), settings)
        result = F.linear(hidden, down[e], None if down_bias is None else down_bias[e])
        total = total + result * (shares * (index == e)).sum(1, keepdim=True)
    return total


def layer_inputs(device, tokens, settings=SWIGLU, dtype=torch.float32):
    """Expert 1 gets nothing, and some choices are no expert's. GPT-OSS's gate comes with its biases and its layout."""
    index = torch.tensor([0, 0, 2, 3, 3, EXPERTS, -1])[torch.randint(7, (tokens, 2))]
    index[:1, 0] = 2
    rows = WIDTH * (1 if settings is UNGATED else 2)
    floats = [
        torch.randn(tokens, HIDDEN),
        torch.randn(EXPERTS, rows, HIDDEN) / 8,
        torch.randn(EXPERTS, HIDDEN, WIDTH) / 8,
    ]
    if settings is CLAMPED:
        floats[1:] = *(each.mT.contiguous().mT for each in floats[1:]), *(each[..., 0] for each in floats[1:])
    x, *parameters = (each.to(device, dtype) for each in floats)
    return x, index.to(device), torch.rand(tokens, 2, device=device), *parameters


def with_gradients(function, arguments, dtype=None):
    leaves = [each.detach().to(dtype).requires_grad_() if each.is_floating_point() else each for each in arguments]
    result = function(*leaves)
    given = torch.arange(result.numel(), device=result.device).cos().half().view(result.shape).to(result.dtype)
    return result, *torch.autograd.grad(result, [each for each in leaves if each.requires_grad], given)


def assert_near(found, wanted, tolerance=1e-5):
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.shape == theirs.shape and (ours.double() - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("settings", [SWIGLU, CLAMPED, UNGATED], ids=["swiglu", "clamped", "ungated"])
def test_a_layer_and_its_gradients(device, settings):
    arguments = layer_inputs(device, 24, settings)
    found = with_gradients(lambda *given: tile_ops.mix_experts(*given, **settings), arguments)
    assert_near(found, with_gradients(lambda *given: looped(*given, settings=settings), arguments, torch.float64))
    assert found[3].stride() == arguments[3].stride() and not found[3][1].any()


@pytest.mark.backends("emulator", "cuda")
def test_wide_tiles_repeat_bit_for_bit(device):
    arguments = layer_inputs(device, 20_000 if device == "cuda" else 200, dtype=torch.float16)
    found = with_gradients(tile_ops.mix_experts, arguments)
    assert_near(found, with_gradients(looped, arguments, torch.float64), 3e-3)
    for _ in range(200 if device == "cuda" else 0):
        assert all(map(torch.equal, found, with_gradients(tile_ops.mix_experts, arguments)))


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("tokens, chosen", [(0, 0), (1, 3), (1, EXPERTS), (24, 2), (24, EXPERTS)])
def test_few_tokens_and_one_expert_for_all(device, tokens, chosen):
    x, index, *rest = layer_inputs(device, tokens)
    arguments = x, torch.full_like(index, chosen), *rest
    wanted = with_gradients(looped, arguments, torch.float64)
    assert_near([tile_ops.mix_experts(*arguments)], wanted[:1])
    assert_near(with_gradients(tile_ops.mix_experts, arguments), wanted)


@pytest.mark.backends("cpu", "cuda")
def test_one_graph_serves_any_routing_and_has_second_derivatives(device):
    compiled = torch.compile(
        lambda *given: tile_ops.mix_experts(*given), backend="aot_eager", fullgraph=True, dynamic=True
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (24, 17):
            arguments = layer_inputs(device, tokens)
            assert_near(with_gradients(compiled, arguments), with_gradients(looped, arguments, torch.float64))

    def slope(function):
        return lambda x, *rest: torch.autograd.grad(function(x, *rest).square().sum(), x, create_graph=True)[0]

    assert_near(
        with_gradients(slope(tile_ops.mix_experts), arguments), with_gradients(slope(looped), arguments, torch.float64)
    )


@pytest.mark.backends("cuda")
def test_a_graph_replays_with_another_routing(device):
    x, index, *rest = layer_inputs(device, 24)
    tile_ops.mix_experts(x, index, *rest)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = tile_ops.mix_experts(x, index, *rest)
    index.fill_(1)
    graph.replay()
    assert_near([result], [looped(x, index, *rest).double()])


@pytest.mark.backends("cpu", "cuda")
def test_grouped_linear_gives_zeros_after_the_last_group(device):
    def by_group(x, weight, offsets, bias):
        parts = x.tensor_split(offsets.tolist())
        return F.pad(torch.cat(list(map(F.linear, parts, weight, bias))), (0, 0, 0, len(parts[-1])))

    x, _, _, weight, _ = layer_inputs(device, 48)
    arguments = x, weight, torch.tensor([20, 20, 21, 45], device=device), weight[..., 0].clone()
    assert_near(with_gradients(tile_ops.grouped_linear, arguments), with_gradients(by_group, arguments, torch.float64))
    torch.library.opcheck(tile_ops.grouped_linear.default, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("offsets", [[20, 19, 21, 45], [0, 0, 0, 49]])
def test_offsets_out_of_order_are_refused(device, offsets):
    x, _, _, weight, _ = layer_inputs(device, 48)
    with pytest.raises(TileError, match="`offsets` must not decrease"):
        tile_ops.grouped_linear(x, weight, torch.tensor(offsets))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"down_weight": torch.zeros(EXPERTS, HIDDEN, 7)}, r"pass `down_weight` with shape \(4, 64, 96\)"),
        ({"index": torch.zeros(5, 2)}, "`index` is torch.float32"),
        ({"shares": torch.zeros(5, 3)}, r"pass `shares` with shape \(5, 2\)"),
        ({"x": torch.zeros(1, 5, HIDDEN)}, "pass a matrix"),
        ({"activation": "gelu", "alpha": 2.0}, "only 'silu' has one"),
    ],
)
def test_arguments_that_do_not_fit_are_named(change, message):
    given = dict(zip(("x", "index", "shares", "up_weight", "down_weight"), layer_inputs("cpu", 5), strict=True))
    with pytest.raises(TileError, match=message):
        tile_ops.mix_experts(**given | change)


@pytest.mark.parametrize(
    "format, tokens",
    [("int4", 1), ("mxfp4", 24), *((name, 300) for name in ("int8", "nf4", "fp8") if torch.cuda.is_available())],
)
def test_quantised_experts(device, format, tokens):
    dtype = torch.float16 if device == "cuda" or tokens == 1 else torch.bfloat16
    layer = Experts(EXPERTS, 72, WIDTH, bias=True, device=device, dtype=dtype)
    dense = tile_ops.restore(copy.deepcopy(tile_ops.accelerate(layer, quantize=format, group_size=32))).double()
    assert isinstance(layer.second_stack, QuantStack) and layer.second_stack.shape == dense.down_proj.shape
    _, index, shares, *_ = layer_inputs(device, tokens)
    x, biases = torch.randn(tokens, 72, device=device, dtype=dtype), (dense.gate_up_proj_bias, dense.down_proj_bias)
    with torch.no_grad():
        wanted = looped(x.double(), index, shares, dense.gate_up_proj, dense.down_proj, *biases)
        assert_near([layer(x, index, shares)], [wanted], 1e-2)


@pytest.mark.parametrize(
    ("card", "format", "dtype"), [("sm_90a", "nf4", torch.float16), ("sm_86", "int8", torch.float32)]
)
def test_tall_tiles_of_quantised_experts_fit_shared_memory(card, format, dtype, monkeypatch):
    layer = tile_ops.accelerate(Experts(2, 64, 32, dtype=dtype), quantize=format, group_size=32)
    given = torch.randn(130, 64, dtype=dtype), torch.tensor([[0, 1]]).repeat(130, 1), torch.rand(130, 2)
    with torch.no_grad():
        wanted = layer(*given).double()
        monkeypatch.setenv("TILE_TARGET", f"emulator:{card}")
        assert_near([layer(*given)], [wanted], 1e-2)


def test_a_stack_is_saved_with_a_version():
    layer = tile_ops.accelerate(Experts(EXPERTS, HIDDEN, 40), quantize="int4")
    state, other = layer.state_dict(), tile_ops.accelerate(Experts(EXPERTS, HIDDEN, 40), quantize="int4")
    assert state["first_stack.sizes"].tolist() == [1, EXPERTS, 80] and state["gate_up_proj"].shape == (1, 1, 1)
    other.load_state_dict(state)
    assert torch.equal(other.first_stack.dequantize(), layer.first_stack.dequantize())
    with pytest.raises(TileError, match="is of version 2"):
        other.load_state_dict(state | {"second_stack.sizes": torch.tensor([2, EXPERTS, HIDDEN])})


def on_one_rank(rank, file, arguments, wanted):
    dist.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=2)
    layer = Experts(EXPERTS, HIDDEN, WIDTH, group=dist.group.WORLD)
    x, index, shares, up, down = (each.chunk(2)[rank].clone() for each in arguments)
    layer.load_state_dict({"gate_up_proj": up, "down_proj": down})
    result = layer(x.requires_grad_(), index, shares.requires_grad_())
    gradients = torch.autograd.grad(result.square().sum(), [x, shares, *layer.parameters()])
    assert_near([result, *gradients], [each.chunk(2)[rank] for each in wanted])
    dist.destroy_process_group()


def test_two_processes_share_the_experts(tmp_path):
    arguments = layer_inputs("cpu", 24)
    leaves = [each.double().requires_grad_() if each.is_floating_point() else each for each in arguments]
    result = looped(*leaves)
    wanted = result.detach(), *torch.autograd.grad(result.square().sum(), [leaves[0], *leaves[2:]])
    torch.multiprocessing.spawn(on_one_rank, (tmp_path / "store", arguments, wanted), nprocs=2)
