"""A compiled graph follows the Python state that its kernels and their gradients read."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tile_dsl
import tile_dsl.language as T


class State:
    pass


state = State()
SHIFT = 0


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    vars(state).update(size=2, slope=2.0, table={"slope": 1.0})
    globals()["SHIFT"] = 0


@tile_dsl.jit
def spread(X: T.Tensor(1)):
    Y = T.empty(state.size)
    with T.Kernel(1):
        T.fill(Y, X[0] * state.slope * state.table["slope"] + SHIFT)
    return Y


@spread.backward
def _(grad):
    return grad.sum(0, keepdim=True) * state.slope * float(os.environ.get("A_FACTOR", "1"))


@tile_dsl.jit(out_idx=1)
def spreader():
    @T.prim_func
    def program(X: T.Tensor(1), Y: T.Tensor(state.size)):
        with T.Kernel(1):
            T.fill(Y, X[0] * state.slope * state.table["slope"] + SHIFT)

    return program


@tile_dsl.jit
def scaled(X: T.Tensor(1), by):
    Y = T.empty(1)
    with T.Kernel(1):
        Y[0] = X[0] * (by if isinstance(by, float) else by.factor)
    return Y


CALLS = {"eager": spread, "op": lambda x: spread.op(x), "lazy": lambda x: spreader()(x)}


@pytest.mark.parametrize("style", CALLS)
def test_values_and_shapes_follow(style):
    call, counter = CALLS[style], CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x: call(x) + call(x).shape[0], backend=counter, fullgraph=True)
    for state.size, state.slope in ((2, 2.0), (2, 3.0), (3, 3.0), (2, 2.0), (3, 3.0)):
        assert compiled(torch.ones(1)).tolist() == [state.slope + state.size] * state.size
    assert counter.frame_count == (3 if style == "lazy" else 2)


def test_gradients_follow_past_the_disk_cache(monkeypatch):
    compiled = torch.compile(lambda x: spread(x), fullgraph=True)
    for state.slope, factor in ((2.0, 1), (3.0, 1), (3.0, 5)):
        monkeypatch.setenv("A_FACTOR", str(factor))
        x = torch.ones(1, requires_grad=True)
        compiled(x).sum().backward()
        assert x.grad.item() == 2 * state.slope * factor


def set_attribute():
    state.slope = 6.0


def set_item():
    state.table["slope"] = 3.0


def set_global():
    global SHIFT
    SHIFT = 4


@pytest.mark.parametrize("style", ["eager", "lazy"])
@pytest.mark.parametrize("change", [set_attribute, set_item, set_global])
def test_a_change_inside_the_compiled_function_comes_first(style, change):
    call = CALLS[style]

    def step(x):
        before = call(x)
        change()
        return before, call(x)

    assert [y.tolist() for y in torch.compile(step, backend="aot_eager")(torch.ones(1))] == [[2, 2], [6, 6]]


def test_a_tensor_that_is_changed_in_the_graph_is_read_afterwards():
    factor, other = torch.tensor(1.0).add_(1), torch.zeros(3)

    def by_values():
        return factor.item()

    def by_shape():
        return other.shape[0]

    @tile_dsl.jit
    def filled(X: T.Tensor(1), function):
        Y = T.empty(1)
        with T.Kernel(1):
            Y[0] = function()
        return Y

    def compiled(changed, function, **options):
        return torch.compile(
            lambda: filled((changed.add_(1) * factor).sum()[None], function), backend="aot_eager", **options
        )

    assert [compiled(factor, by_values)().item() for _ in range(2)] == [3, 4]
    torch.compiler.reset()
    assert [compiled(other, function, fullgraph=True)().item() for function in (by_shape, by_values)] == [3, 4]


def test_a_change_that_no_kernel_reads_breaks_no_graph():
    def step(x):
        state.other = 1
        return spread(x) + spreader()(x)

    assert torch.compile(step, backend="eager", fullgraph=True)(torch.ones(1)).tolist() == [4, 4]


@pytest.mark.parametrize("base", [object, torch.nn.Module])
def test_objects_that_are_passed_are_told_apart(base):
    class Layer(base):
        def forward(self, x):
            return scaled(x, self)

    first, second = Layer(), Layer()
    compiled = torch.compile(lambda layer, x: layer.forward(x), backend="aot_eager")
    for first.factor, second.factor in ((2, 3), (3, 2)):
        assert [compiled(layer, torch.ones(1)).item() for layer in (first, second)] == [first.factor, second.factor]


@dataclasses.dataclass(frozen=True)
class Frozen:
    factor: int = 7


class Plain:
    factor = 7

    def __init__(self, factor):
        self.factor = factor


@pytest.mark.parametrize("kind", [Frozen, Plain])
def test_an_object_made_in_the_compiled_function_has_its_fields(kind):
    compiled = torch.compile(lambda x, factor: scaled(x, kind(factor)), backend="eager")
    assert [compiled(torch.ones(1), factor).item() for factor in (2, 3, 2)] == [2, 3, 2]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_constant_keeps_its_sign(dynamic):
    compiled = torch.compile(lambda x, by: scaled(x, by), backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert [str(compiled(torch.ones(1), by).item()) for by in (0.0, -0.0, 0.0)] == ["0.0", "-0.0", "0.0"]


@pytest.mark.backends("cuda")
def test_a_replayed_graph_follows(device):
    compiled = torch.compile(lambda x: spread(x), mode="reduce-overhead", fullgraph=True)
    for state.slope in (2.0, 2.0, 2.0, 2.0, 3.0, 3.0, 3.0, 2.0):
        assert compiled(torch.ones(1, device=device)).tolist() == [state.slope] * 2


def test_a_packages_fingerprint_holds_in_every_thread_and_beside_the_users_tag():
    @torch.library.custom_op("tile::copied", mutates_args=())
    def copied(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    copied.register_fake(torch.empty_like)
    copied.register_autograd(lambda context, grad: scaled(grad, state.slope))

    def gradient():
        x = torch.ones(1, requires_grad=True)
        with torch.compiler.config.patch(cache_key_tag="mine"):
            torch.compile(lambda x: torch.ops.tile.copied(x))(x).backward()
            return x.grad.item(), torch.compiler.config.cache_key_tag.partition("+")[0]

    for state.slope in (2.0, 2.0, 3.0):
        torch.compiler.reset()
        tile_dsl.library.reserve(["another_op"], str(state.slope))
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(gradient).result() == (state.slope, "mine")
