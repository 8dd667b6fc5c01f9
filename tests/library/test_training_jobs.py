"""Whole training kernels, written as a user would, with nothing but the public options of an op."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import tile_dsl
import tile_dsl.language as T
from examples.adamw import adamw, check_adamw


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def leaves(*shapes, dtype=torch.float64):
    return [(torch.randn(shape, dtype=dtype) / 2).requires_grad_() for shape in shapes]


def assert_same_training(ours, theirs, inputs):
    found = []
    for function in (ours, theirs):
        result = function(*inputs)
        found.append((result, torch.autograd.grad(result.sin().sum(), [x for x in inputs if x.requires_grad])))
    assert_close(*found)


# A gated delta rule: a recurrence that saves its states, and whose final state is often left unused.


def delta_reference(Q, K, V, Gate, Beta, scale):
    state, outputs = Q.new_zeros(Q.shape[0], K.shape[2], V.shape[2]), []
    for q, k, v, gate, beta in zip(*(x.unbind(1) for x in (Q, K, V, Gate, Beta)), strict=True):
        state = state * gate[:, None, None]
        update = beta[:, None] * (v - (k[:, :, None] * state).sum(1))
        state = state + k[:, :, None] * update[:, None]
        outputs.append(scale * (q[:, :, None] * state).sum(1))
    return torch.stack(outputs, 1), state


@tile_dsl.jit(saved=["States"], reference=delta_reference, autocast={"Q": True, "K": True, "V": True})
def delta_rule(Q, K, V, Gate, Beta, scale: T.float64):
    H, L, D, E = T.dynamic("H"), T.dynamic("L"), T.const("D"), T.const("E")
    Q: T.Tensor((H, L, D), Q.dtype)
    K: T.Tensor((H, L, D), Q.dtype)
    V: T.Tensor((H, L, E), Q.dtype)
    Gate: T.Tensor((H, L), Gate.dtype)
    Beta: T.Tensor((H, L), Gate.dtype)
    Out = T.empty((H, L, E), Q.dtype)
    Final = T.empty((H, D, E), Gate.dtype)
    States = T.empty((H, L, D, E), Gate.dtype)
    with T.Kernel(H, E, threads=1) as (h, e):
        state = T.alloc_local(D, Gate.dtype)
        T.clear(state)
        for t in range(L):
            held, out = T.alloc_var(Gate.dtype, init=0), T.alloc_var(Gate.dtype, init=0)
            for d in range(D):
                States[h, t, d, e] = state[d]
                held += K[h, t, d] * state[d] * Gate[h, t]
            for d in range(D):
                state[d] = state[d] * Gate[h, t] + K[h, t, d] * Beta[h, t] * (V[h, t, e] - held)
                out += Q[h, t, d] * state[d]
            Out[h, t, e] = out * scale
        for d in range(D):
            Final[h, d, e] = state[d]
    return Out, Final, States


@tile_dsl.jit
def state_gradients(dOut, dFinal, Q, K, Gate, Beta, scale: T.float64):
    """The gradient of the state after each step."""
    H, L, D, E = T.dynamic("H"), T.dynamic("L"), T.const("D"), T.const("E")
    dOut: T.Tensor((H, L, E), Q.dtype)
    Q: T.Tensor((H, L, D), Q.dtype)
    K: T.Tensor((H, L, D), Q.dtype)
    Gate: T.Tensor((H, L), Gate.dtype)
    Beta: T.Tensor((H, L), Gate.dtype)
    dFinal: T.Tensor((H, D, E), Gate.dtype)
    dStates = T.empty((H, L, D, E), Gate.dtype)
    with T.Kernel(H, E, threads=1) as (h, e):
        grad = T.alloc_local(D, Gate.dtype)
        for d in range(D):
            grad[d] = 0 if dFinal is None else dFinal[h, d, e]
        for back in range(L):
            t, pulled = L - 1 - back, T.alloc_var(Gate.dtype, init=0)
            for d in range(D):
                grad[d] += scale * Q[h, t, d] * dOut[h, t, e]
                dStates[h, t, d, e] = grad[d]
                pulled += K[h, t, d] * grad[d]
            for d in range(D):
                grad[d] = Gate[h, t] * (grad[d] - K[h, t, d] * Beta[h, t] * pulled)
    return dStates


@delta_rule.backward(materialize_grads=False)
def _(dOut, dFinal, Q, K, V, Gate, Beta, scale, States):
    dOut = torch.zeros_like(V) if dOut is None else dOut
    dStates = state_gradients(dOut, dFinal, Q, K, Gate, Beta, scale)
    k, beta, decayed = K[..., None], Beta[..., None], States * Gate[..., None, None]
    error, dUpdate = V - (k * decayed).sum(2), (k * dStates).sum(2)
    dQ = scale * ((decayed + k * (beta * error)[:, :, None]) * dOut[:, :, None]).sum(3)
    dK = (dStates * (beta * error)[:, :, None] - decayed * (beta * dUpdate)[:, :, None]).sum(3)
    dGate = ((dStates - k * (beta * dUpdate)[:, :, None]) * States).sum((2, 3))
    return dQ, dK, beta * dUpdate, dGate, (dUpdate * error).sum(2)


def delta_inputs(dtype=torch.float64):
    return leaves((2, 3, 2), (2, 3, 2), (2, 3, 4), (2, 3), (2, 3), dtype=dtype)


def test_delta_rule_has_every_derivative():
    inputs = delta_inputs()
    assert_close(delta_rule(*inputs, 0.5), delta_reference(*inputs, 0.5))
    with torch.no_grad():
        assert_close(delta_rule(*inputs, 0.5), delta_reference(*inputs, 0.5))
    assert gradcheck(lambda *xs: delta_rule(*xs, 0.5), inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(lambda *xs: delta_rule(*xs, 0.5), inputs, fast_mode=True)
    assert_close(*(torch.func.jacrev(f)(*inputs, 0.5) for f in (delta_rule, delta_reference)))
    torch.library.opcheck(delta_rule.op, (*inputs, 0.5))


def test_delta_rule_compiles_once_for_a_changing_scale():
    counter, inputs = CompileCounterWithBackend("aot_eager"), delta_inputs()
    compiled = torch.compile(lambda scale, *xs: delta_rule(*xs, scale)[0], backend=counter, fullgraph=True)
    for scale in (0.1, 0.2, 0.3, 0.4):
        expected = lambda *xs, scale=scale: delta_reference(*xs, scale)[0]  # noqa: E731
        assert_same_training(lambda *xs, scale=scale: compiled(scale, *xs), expected, inputs)
    assert counter.frame_count == 2  # Dynamo takes a float for a constant until it has changed


def test_delta_rule_under_autocast_keeps_its_gates_in_float32():
    inputs = delta_inputs(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        with torch.no_grad():
            assert delta_rule(*inputs, 0.5)[0].dtype == torch.bfloat16
        out, final = delta_rule(*inputs, 0.5)
    assert (out.dtype, final.dtype) == (torch.bfloat16, torch.float32)
    found = [torch.autograd.grad(y.sum(), inputs) for y in (out, delta_reference(*inputs, 0.5)[0])]
    assert_close(*found, rtol=0.05, atol=0.02)


# Experts: several kernels with torch between them, a list of weights, and results that have no gradient.


@tile_dsl.jit
def expert_matmul(X, Weights, Chosen, rows: int, columns: int, transpose: bool = False):
    M = T.dynamic("M")
    X: T.Tensor((M, columns if transpose else rows), X.dtype)
    Weights: T.TensorList(X.dtype, shape=(rows, columns))
    Chosen: T.Tensor((M,), T.int64)
    Y = T.empty((M, rows if transpose else columns), X.dtype)
    with T.Kernel(M, threads=32) as token:
        Weight = Weights[Chosen[token]]
        for j in T.Parallel(Y.shape[1]):
            total = T.alloc_var(X.dtype, init=0)
            for k in range(X.shape[1]):
                total += X[token, k] * (Weight[j, k] if transpose else Weight[k, j])
            Y[token, j] = total
    return Y


def experts_reference(x, router, weights, *, temperature):
    gate, chosen = (x @ router / temperature).softmax(1).max(1)
    load = F.one_hot(chosen, len(weights)).to(x.dtype).mean(0)
    return gate[:, None] * torch.einsum("mk,mkn->mn", x, torch.stack(weights)[chosen]), load


@tile_dsl.custom_op(reference=experts_reference, nondifferentiable=1, saved=["chosen", "ungated"], autocast=True)
def experts(
    x: Tensor, router: Tensor, weights: list[Tensor], *, temperature: float = 1.0
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    gate, chosen = (x @ router / temperature).softmax(1).max(1)
    ungated = expert_matmul(x, weights, chosen, *weights[0].shape)
    load = x.new_zeros(len(weights)).index_add_(0, chosen, torch.ones_like(gate)) / x.shape[0]
    return gate[:, None] * ungated, load, chosen, ungated


@experts.backward
def _(grad, x, router, weights, temperature, chosen, ungated):
    shares, is_chosen = (x @ router / temperature).softmax(1), F.one_hot(chosen, len(weights)).to(x.dtype)
    gate = (shares * is_chosen).sum(1, keepdim=True)
    grad_logits = (grad * ungated).sum(1, keepdim=True) * gate * (is_chosen - shares) / temperature
    grad_x = expert_matmul(gate * grad, weights, chosen, *weights[0].shape, transpose=True) + grad_logits @ router.T
    return grad_x, x.T @ grad_logits, [x.T @ (gate * grad * mask[:, None]) for mask in is_chosen.unbind(1)]


def routed(function, temperature=0.7):
    return lambda x, router, *weights: function(x, router, list(weights), temperature=temperature)[0]


def expert_inputs(dtype=torch.float64):
    return leaves((9, 4), (4, 3), *[(4, 6)] * 3, dtype=dtype)


def test_experts_train_a_list_of_weights():
    x, router, *weights = inputs = expert_inputs()
    y, load = experts(x, router, weights)
    assert_close((y, load), experts_reference(x, router, weights, temperature=1.0))
    assert y.requires_grad and not load.requires_grad
    assert gradcheck(routed(experts), inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(routed(experts), inputs, fast_mode=True)
    assert_same_training(routed(experts), routed(experts_reference), [x, router, weights[0].detach(), *weights[1:]])
    torch.library.opcheck(experts.op, (x, router, weights, 0.7))
    with torch.autocast("cpu", torch.bfloat16):
        assert routed(experts)(*expert_inputs(torch.float32)).dtype == torch.bfloat16


def test_experts_are_one_node_of_one_graph_for_every_size_and_temperature():
    counter = CompileCounterWithBackend("aot_eager")

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def compiled(temperature, x, router, *weights):
        return experts(x, router, list(weights), temperature=temperature)[0]

    for tokens, temperature in ((9, 0.5), (17, 0.75), (11, 1.5)):
        inputs = [*leaves((tokens, 4)), *expert_inputs()[1:]]
        assert_same_training(
            lambda *xs, t=temperature: compiled(t, *xs), routed(experts_reference, temperature), inputs
        )
    assert counter.frame_count == 1
    assert [node.target for node in counter.graphs[0].graph.nodes].count(torch.ops.tile.experts.dynamic) == 1


# A fused loss, which overwrites the logits with their gradient.


@tile_dsl.jit(nondifferentiable=["Logits"])
def cross_entropy_(Logits, Target):
    M, N = T.dynamic("M"), T.const("N")
    Logits: T.Tensor((M, N), Logits.dtype)
    Target: T.Tensor((M,), T.int64)
    Loss = T.empty((M,), Logits.dtype)
    with T.Kernel(M, threads=32) as row:
        x, weights = T.alloc_fragment((1, N), Logits.dtype), T.alloc_fragment((1, N), Logits.dtype)
        top, total = T.alloc_fragment(1, Logits.dtype), T.alloc_fragment(1, Logits.dtype)
        T.copy(Logits[row : row + 1, :], x)
        T.reduce_max(x, top, dim=1)
        for i, j in T.Parallel(1, N):
            weights[i, j] = T.exp(x[i, j] - top[i])
        T.reduce_sum(weights, total, dim=1)
        for i, j in T.Parallel(1, N):
            if j == Target[row]:
                Loss[row] = T.log(total[i]) + top[i] - x[i, j]
            Logits[row, j] = weights[i, j] / total[i] - T.if_then_else(j == Target[row], 1, 0)
    return Loss


@cross_entropy_.backward
def _(grad, Logits):
    return grad[:, None] * Logits, None


@pytest.mark.parametrize("backend_name", [None, "aot_eager", "inductor"])
def test_a_loss_trains_through_the_logits_that_it_overwrites(backend_name):
    def loss(x, weight):
        return cross_entropy_(x @ weight, target)

    inputs, target = leaves((5, 4), (4, 8)), torch.randint(8, (5,))
    ours = torch.compile(loss, backend=backend_name, fullgraph=True) if backend_name else loss
    assert_same_training(ours, lambda x, weight: F.cross_entropy(x @ weight, target, reduction="none"), inputs)


def test_the_loss_passes_torchs_checks_and_refuses_a_second_derivative():
    (logits,), target = leaves((5, 8)), torch.randint(8, (5,))
    assert gradcheck(lambda logits: cross_entropy_(logits.clone(), target), logits)
    assert gradcheck(lambda logits: cross_entropy_(logits.clone()[1:], target[1:]), logits)
    torch.library.opcheck(cross_entropy_.op, (logits.detach().clone(), target))
    (first,) = torch.autograd.grad(cross_entropy_(logits.clone(), target).sum(), logits, create_graph=True)
    with pytest.raises(tile_dsl.TileError, match="no second derivative"):
        (first.square().sum() + logits.sum()).backward()


# AdamW.


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_compiled_adamw_follows_a_schedule(compiler):
    counter = CompileCounterWithBackend(compiler)
    check_adamw("cpu", torch.compile(lambda *given: adamw(*given), backend=counter, fullgraph=True), steps=12)
    assert counter.frame_count == 2


def test_adamw_takes_its_rate_and_step_as_tensors(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *given: adamw(*given), backend=counter, fullgraph=True)

    def update(*given):
        with torch.inference_mode():
            compiled(*given[:4], torch.tensor(given[4], device=device), torch.tensor(int(given[5]), device=device))

    check_adamw(device, update)
    assert counter.frame_count == 1


def test_adamw_passes_opcheck():
    lists = [[torch.rand(shape) for shape in ((3, 5), (7,))] for _ in range(4)]
    torch.library.opcheck(adamw.op, (*lists, 0.1, 1.0))
    torch.library.opcheck(torch.ops.tile.adamw.dynamic, ([torch.tensor(0.1), None], *lists, None, 1.0, ""))
