"""Each option of an op by itself, on kernels of both styles and on custom ops."""

import io
import math
import pickle
import weakref

import pytest
import torch
from sample_kernels import accumulate
from torch import Tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import tile_dsl
import tile_dsl.language as T
from tile_dsl import TileError, custom_op


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape or 4, dtype=dtype, requires_grad=True)


def sines(X: T.Tensor(4, T.float64), rate: T.float64 = 1.0):
    Sin = T.empty(4, T.float64)
    Cos = T.empty(4, T.float64)
    with T.Kernel(1):
        for i in T.Parallel(4):
            Sin[i], Cos[i] = T.sin(X[i] * rate), T.cos(X[i] * rate)
    return Sin, Cos


def sines_program():
    @T.prim_func
    def program(X: T.Tensor(4, T.float64), rate: T.float64, Sin: T.Tensor(4, T.float64), Cos: T.Tensor(4, T.float64)):
        with T.Kernel(1):
            for i in T.Parallel(4):
                Sin[i], Cos[i] = T.sin(X[i] * rate), T.cos(X[i] * rate)

    return program


plain_sines = tile_dsl.jit(sines, name="plain_sines")


def sines_function(X: Tensor, rate: float = 1.0) -> tuple[Tensor, Tensor]:
    return plain_sines(X, rate)


def tuned_sines(X: T.Tensor(4, T.float64), rate: T.float64, threads: int = 32):
    Sin = T.empty(4, T.float64)
    Cos = T.empty(4, T.float64)
    with T.Kernel(1, threads=threads):
        for i in T.Parallel(4):
            Sin[i], Cos[i] = T.sin(X[i] * rate), T.cos(X[i] * rate)
    return Sin, Cos


STYLES = {
    "eager": lambda **options: tile_dsl.jit(sines, **options),
    "lazy": lambda **options: tile_dsl.compile(sines_program(), [2, 3], **options),
    "tuned": lambda **options: tile_dsl.autotune(configs=[{"threads": 32}], warmup=1, rep=1)(
        tile_dsl.jit(tuned_sines, **options)
    ),
    "function": lambda **options: custom_op(sines_function, **options),
}
each_style = pytest.mark.parametrize("make", STYLES.values(), ids=STYLES)


@each_style
def test_a_saved_output_reaches_only_the_rule(make):
    sine, x = make(saved="Cos"), leaf()
    sine.backward(lambda grad, Cos, rate: grad * Cos * rate)
    compiled = torch.compile(lambda x: sine(x, 2.0), backend="aot_eager", fullgraph=True)
    assert_close(sine(x.detach(), 2.0), (2 * x).sin())
    for y in (sine(x, 2.0), compiled(x)):
        assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * (2 * x).cos())
    (first,) = torch.autograd.grad(sine(x, 2.0).sum(), x, create_graph=True)
    with pytest.raises(TileError, match="no second derivative"):
        torch.autograd.grad(first.sum() + x.sum(), x)


@each_style
def test_a_reference_gives_the_second_derivative_that_a_rule_cannot(make):
    sine = make(saved="Cos", reference=lambda X, rate: (X * rate).sin())
    sine.backward(lambda grad, Cos, rate: grad * Cos * rate)
    assert gradgradcheck(lambda x: sine(x, 2.0), leaf())
    both = make(reference=lambda X, rate: ((X * rate).sin(), (X * rate).cos()))
    both.backward(lambda of_sin, of_cos, X, rate: rate * (of_sin * plain_sines(X, rate)[1] - of_cos * (X * rate).sin()))
    assert gradgradcheck(lambda x: tuple(both(x, 2.0)), leaf())


@each_style
def test_an_output_without_a_gradient_takes_none(make):
    op = make(nondifferentiable=-1)
    op.backward(lambda grad, output, rate: grad * output[1] * rate)
    assert [output.requires_grad for output in op(leaf(), 2.0)] == [True, False]
    assert gradcheck(lambda x: op(x, 2.0)[0], leaf())


def test_fp8_codes_have_no_gradient_and_may_serve_the_rule():
    @tile_dsl.jit(nondifferentiable="Codes")
    def rounded_square(X: T.Tensor(4)):
        Codes = T.empty(4, T.float8_e4m3fn)
        Y = T.empty(4)
        with T.Kernel(1):
            for i in T.Parallel(4):
                Codes[i], Y[i] = X[i], X[i] * X[i]
        return Codes, Y

    rounded_square.backward(lambda grad, output: 2 * grad * output[0].float())
    x = leaf(dtype=torch.float32)
    for function in (rounded_square, torch.compile(rounded_square, backend="aot_eager", fullgraph=True)):
        codes, y = function(x)
        assert not codes.requires_grad
        assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x.detach().to(codes.dtype).float())


def test_the_graph_holds_only_what_the_rule_names():
    op = STYLES["eager"](saved="Cos")
    op.backward(lambda grad, Cos: grad * Cos)
    argument = leaf() * 2
    y, held = op(argument), weakref.ref(argument.untyped_storage())
    total, returned = y.sum(), weakref.ref(y.untyped_storage())
    del argument, y
    assert (held(), returned()) == (None, None) and total.requires_grad


@pytest.mark.parametrize(("materialize", "unused"), [(True, [0, 0, 0, 0]), (False, None)])
def test_the_gradient_of_an_unused_output(materialize, unused):
    op, seen = STYLES["eager"](), []
    op.backward(materialize_grads=materialize)(lambda of_sin, of_cos: seen.append(of_cos) or of_sin)
    op(leaf())[0].sum().backward()
    assert [grad if grad is None else grad.tolist() for grad in seen] == [unused]


@each_style
def test_a_float_may_be_a_tensor_and_have_a_gradient(make):
    op, x = make(reference=lambda X, rate: ((X * rate).sin(), (X * rate).cos())), leaf()
    for rate in (torch.tensor(3), torch.tensor(0.5, dtype=torch.float16)):
        assert_close(op(x.detach(), rate)[0], (x * rate).sin())
    assert gradcheck(lambda *given: tuple(op(*given)), (x, torch.tensor(0.3, dtype=torch.float64, requires_grad=True)))
    with pytest.raises(TileError, match=r"`rate` .* must be a number, not a tensor of shape \(4,\)"):
        op(x, x)


def test_a_rule_that_needs_a_true_float_specialises_the_graph():
    op = STYLES["eager"](nondifferentiable="Cos")
    op.backward(lambda grad, rate: grad * math.gamma(rate))
    compiled, x = torch.compile(lambda x, rate: op(x, rate)[0], backend="aot_eager", dynamic=True), leaf()
    for rate in (2.0, 3.0, 4.0):
        assert torch.autograd.grad(compiled(x, rate).sum(), x)[0][0] == math.gamma(rate)


def test_a_shape_that_depends_on_a_float_specialises_the_graph():
    @custom_op
    def share(x: Tensor, fraction: float) -> Tensor:
        return x.new_ones(math.ceil(x.shape[0] * fraction))

    def counted(x, fraction):
        return share(x, fraction).sum() + share(x, fraction).shape[0]

    compiled = torch.compile(counted, backend="aot_eager", dynamic=True, fullgraph=True)
    assert [compiled(torch.ones(8), fraction).item() for fraction in (0.5, 0.75, 0.25)] == [8, 12, 4]


def test_a_changing_float_reaches_a_per_thread_kernel_in_inference_mode():
    @tile_dsl.kernel
    def fill(out, value):
        out[tile_dsl.thread_id()] = value

    counter, out = CompileCounterWithBackend("aot_eager"), torch.zeros(2)
    compiled = torch.compile(lambda value: fill[1, 2](out, value), backend=counter, fullgraph=True)
    with torch.inference_mode():
        for value in (0.5, 1.5, 2.5, 3.5):
            compiled(value)
            assert out.tolist() == [value] * 2
    assert counter.frame_count == 2


def test_a_float_on_the_host_is_kept_out_of_cuda_graphs():
    packet = accumulate.op.overloadpacket
    assert [torch.Tag.cudagraph_unsafe in overload.tags for overload in (packet.dynamic, packet.host)] == [False, True]


def test_an_exported_program_takes_a_float_as_a_tensor():
    class Model(torch.nn.Module):
        def forward(self, x, rate):
            return plain_sines(x, rate)[0]

    x, file = leaf().detach(), io.BytesIO()
    torch.export.save(torch.export.export(Model(), (x, torch.tensor(1.0))), file)
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(x, torch.tensor(3.0)), (3 * x).sin())


def scale_(X: T.Tensor(4, T.float64), Gain: T.Tensor(4, T.float64)):
    Total = T.empty(1, T.float64)
    with T.Kernel(1, threads=1):
        Total[0] = 0
        for i in range(4):
            Total[0] += X[i]
            X[i] = X[i] * X[i] * Gain[i]
    return Total


def scale_rule(of_total, of_x, old_X, Gain):
    return of_total + 2 * of_x * old_X * Gain, of_x * old_X**2


def scale_in_place(X, Gain):
    total = X.sum(0, keepdim=True)
    X.copy_(X.clone().square() * Gain)
    return total


WAYS = {
    "rule": None,
    "reference that writes": scale_in_place,
    "reference that returns": lambda X, Gain: (X.sum(0, keepdim=True), X.clone().square() * Gain),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("start", [None, 2], ids=["whole", "view"])
def test_gradients_pass_through_a_written_argument(way, start):
    kernel = tile_dsl.jit(scale_, reference=WAYS[way])
    if way == "rule":
        kernel.backward(scale_rule)

    def function(x, gain):
        x = x * 1
        return kernel(x if start is None else x[start:], gain), x

    inputs = leaf(4 + (start or 0)), leaf()
    assert gradcheck(function, inputs, check_forward_ad=way != "rule")
    assert gradgradcheck(function, inputs)
    assert gradcheck(torch.compile(function, backend="aot_eager", fullgraph=True), inputs, check_undefined_grad=False)
    assert gradcheck(lambda gain: function(inputs[0].detach(), gain)[1], inputs[1])


def test_a_forward_function_runs_only_when_a_gradient_is_needed():
    @custom_op
    def cube(x: Tensor) -> Tensor:
        return x**3

    @cube.forward
    def _(x, needs_grad):
        calls.append(needs_grad)
        return cube(x), {"slope": 3 * x**2}

    cube.backward(lambda grad, slope: grad * slope)
    calls, x = [], leaf()
    assert_close(cube(x.detach()), x**3)
    assert_close(cube(x), x**3)
    assert calls == [{"x"}]
    assert gradcheck(cube, x)
    cube.forward(lambda x: x**3)
    with pytest.raises(TileError, match="must return the op's result and a dict"):
        cube(x)


def test_a_forward_function_follows_an_edit_under_torch_compile():
    op = STYLES["function"]()
    op.backward(lambda of_sin, of_cos, slope: of_sin * slope)
    compiled, x = torch.compile(lambda x: op(x)[0], backend="aot_eager", fullgraph=True), leaf()
    for slope in (2, 3):
        op.forward(lambda X, slope=slope: (plain_sines(X), {"slope": torch.full_like(X, slope)}))
        assert torch.autograd.grad(compiled(x).sum(), x)[0].tolist() == [slope] * 4


def test_a_custom_op_has_a_schema_and_counts_its_writes():
    @custom_op(writes="totals")
    def add_all(
        totals: list[Tensor],
        x: Tensor | None = None,
        *,
        times: int = 1,
        dtype: torch.dtype | None = None,
        how: str = "a",
    ) -> None:
        for total in totals:
            accumulate.compile().launch(x, total, float(times))

    assert str(add_all.op._schema) == (
        'tile::add_all(Tensor(a0!)[] totals, Tensor? x=None, SymInt times=1, ScalarType? dtype=None, str how="a") -> ()'
    )
    totals = [torch.zeros(3), torch.ones(3)]
    add_all(totals, x=torch.ones(3), times=2)
    assert [(total[0].item(), total._version) for total in totals] == [(2, 1), (3, 1)]
    with pytest.raises(TileError, match="too many arguments"):
        add_all(totals, None, 2)


def test_a_custom_op_runs_without_autocast_as_its_graph_would():
    @custom_op
    def square(x: Tensor) -> Tensor:
        return x @ x

    square.backward(lambda grad, x: grad @ x.T + x.T @ grad)
    x = leaf(3, 3, dtype=torch.float32)
    with torch.autocast("cpu"):
        results = [square(x), torch.compile(square, backend="aot_eager", fullgraph=True)(x), square(x.detach())]
        results[0].sum().backward()
    assert_close(results, [x @ x] * 3)
    assert_close(x.grad, torch.autograd.grad((x @ x).sum(), x)[0])


def test_tracing_refuses_an_output_that_is_an_argument():
    @custom_op
    def flat(x: Tensor) -> Tensor:
        return x.view(-1)

    with pytest.raises(TileError, match="Output 0 of `flat` shares memory"):
        flat(torch.empty(2, 2, device="meta"))


def test_a_pickled_kernel_keeps_its_options():
    kernel = STYLES["lazy"](saved="Cos")
    kernel.backward(lambda grad, Cos, rate: grad * Cos * rate, materialize_grads=False)
    assert gradcheck(lambda x: pickle.loads(pickle.dumps(kernel))(x, 2.0), leaf())


def unannotated(x, n: int) -> Tensor: ...


def untyped_result(x: Tensor): ...


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: STYLES["eager"](saved="Sin"), "does not name the last outputs"),
        (lambda: STYLES["lazy"](saved=["a", "b", "c"]), "does not name the last outputs"),
        (lambda: STYLES["eager"](nondifferentiable="X"), "neither returns nor writes"),
        (lambda: STYLES["function"](nondifferentiable=2), r"Choose from \[0, 1\]"),
        (lambda: STYLES["eager"](autocast={"Y": True}), "`autocast` names `Y`"),
        (lambda: STYLES["eager"](autocast="half"), "cannot be 'half'"),
        (lambda: STYLES["function"](writes="rate"), "`writes` names `rate`"),
        (lambda: STYLES["function"](mutates_args=()), "no option `mutates_args`"),
        (lambda: STYLES["eager"](saved="Cos").forward(print), "both `saved=` and a forward function"),
        (lambda: custom_op(unannotated), "cannot take the parameter `x`"),
        (lambda: custom_op(untyped_result), "cannot return a result with no annotation"),
    ],
)
def test_a_wrong_option_is_named(define, message):
    with pytest.raises(TileError, match=message):
        define()
