"""What `tile_dsl.compat` assumes of the private parts of torch and Python. An upgrade that breaks one fails here.

The guards of `compat/dynamo.py` are tested through whole graphs in test_compiled_state.py, and `compat/dtensor.py` in
tests/layers/test_distributed.py.
"""

import ast
import os
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import tile_dsl
import tile_ops
from tile_dsl.compat import dispatcher, dynamo
from tile_dsl.compat.environment import ENVIRONMENT, target_override


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


@pytest.fixture
def library():
    library = torch.library.Library("contract", "FRAGMENT")
    library.define("f(Tensor x) -> Tensor")
    library.impl("f", lambda x: x + 1, "CompositeExplicitAutograd")
    torch.library.register_fake("contract::f", torch.empty_like, lib=library)
    yield library
    if "f" in vars(torch.ops.contract):
        dispatcher.undefine(library, "contract", "f")


def dotted(node):
    return [*dotted(node.value), node.attr] if isinstance(node, ast.Attribute) else [getattr(node, "id", "")]


def test_private_names_of_torch_are_used_only_in_compat():
    found = []
    for path in [*Path(tile_dsl.__file__).parent.rglob("*.py"), *Path(tile_ops.ops.__file__).parent.rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())) if path.parent.name != "compat" else ():
            names = node.module.split(".") if isinstance(node, ast.ImportFrom) else dotted(node)
            is_private = any(name.startswith("_") and not name.endswith("__") for name in names)
            if is_private and ((names[0] == "torch" and names[1] != "ops") or names[:2] == ["os", "environ"]):
                found.append(f"{path.name}: {'.'.join(names)}")
    assert found == []


def test_the_environment_is_live(monkeypatch):
    assert target_override() is None
    monkeypatch.setenv("TILE_TARGET", "cpu")
    assert target_override() == b"cpu" and len(ENVIRONMENT) == len(os.environ)


def test_every_observer_is_seen():
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    for observer in (Passing(), torch.device("cpu"), forward_ad.dual_level(), profile):
        assert not dispatcher.is_observed()
        with observer:
            assert dispatcher.is_observed()
    seen = []
    torch.vmap(lambda x: seen.append((dispatcher.is_transforming(), dispatcher.has_storage(x))) or x)(torch.ones(2))
    torch.jit.trace(lambda x: seen.append(dispatcher.is_observed()) or x + 1, torch.ones(2), check_trace=False)
    assert seen == [(True, False), True]
    with forward_ad.dual_level():
        assert dispatcher.dual_level() == 0
    assert dispatcher.dual_level() == -1


def test_autocast_and_function_modes_can_be_switched():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"):
        assert dispatcher.is_autocasting()
        with dispatcher.without_autocast():
            assert not dispatcher.is_autocasting() and (x @ x).dtype == torch.float32
    with torch.device("meta"), torch._C.DisableTorchFunction(), dispatcher.with_function_modes():
        assert torch.ones(1).is_meta


def test_questions_about_tensors():
    x, trained = torch.ones(2), torch.ones(2, requires_grad=True)
    assert dispatcher.any_requires_grad(None, [x, trained]) and not dispatcher.any_requires_grad(x, [x], 1.0, "")
    assert dispatcher.base_of(x[1:]) is x and dispatcher.base_of(x) is x
    dispatcher.increment_versions([x[1:]])
    assert dispatcher.version_of(x) == 1
    assert dispatcher.direct_allocator("cpu")((2, 3), (1, 2), torch.int8).stride() == (1, 2)


def test_a_node_is_made_without_the_python_of_apply():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 5 * grad)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(dispatcher.node_maker(Twice)(x), x)[0] == 5


def test_keys_show_what_stands_below_autograd(library):
    def autograd(keys, x):
        seen.append(dispatcher.reaches_device(keys.raw_repr()))
        return dispatcher.below_autograd(torch.ops.contract.f.default, keys, [x])

    library.impl("f", autograd, "Autograd", with_keyset=True)
    seen, x = [], torch.ones(2, requires_grad=True)
    assert not torch.ops.contract.f(x).requires_grad
    torch.ops.contract.f(x.to("meta"))
    with Passing():
        torch.ops.contract.f(x)
    assert seen == [True, False, False]


def test_an_op_is_removed_and_its_handles_follow_its_name(library):
    library.define("f.other(Tensor x, int n) -> Tensor")
    old = torch.ops.contract.f.default
    dispatcher.undefine(library, "contract", "f")
    assert not dispatcher.is_defined("contract::f")
    successor = torch.library.Library("contract", "FRAGMENT")
    successor.define("f(Tensor x) -> Tensor")
    successor.impl("f", lambda x: x + 2, "CompositeExplicitAutograd")
    assert dispatcher.is_defined("contract::f") and old(torch.zeros(1)) == 2
    dispatcher.undefine(successor, "contract", "f")


def test_a_namespace_asks_for_an_op_that_it_lacks():
    dispatcher.on_missing_op("contract_asking", lambda name: name.upper())
    assert torch.ops.contract_asking.anything == "ANYTHING"


def test_a_call_is_replaced_as_it_is_compiled(library):
    dispatcher.when_functionalised(
        library, torch.ops.contract.f.default, lambda x: (torch.ops.aten.neg.default, [2 * x])
    )
    compiled = torch.compile(lambda x: torch.ops.contract.f(x), backend="aot_eager", fullgraph=True)
    with torch.inference_mode():
        assert compiled(torch.ones(1)) == -2


def test_dynamo_shows_its_graph_and_its_symbolic_floats():
    @dynamo.constant_under_compile
    def is_inside():
        return dynamo.is_making_graph() and dynamo.tracing_context() is not None

    def function(x, rate):
        return x * rate, is_inside(), dynamo.is_symbolic_float(rate), dynamo.is_symbolic_float(0.5)

    assert function(1, 2.0)[1:] == (False, False, False)
    assert torch.compile(function, backend="eager", dynamic=True, fullgraph=True)(torch.ones(1), 2.0)[1:] == (
        True,
        True,
        False,
    )
    for breaking in (dynamo.untraced(abs), lambda x: dynamo.graph_break("why")):
        with pytest.raises(torch._dynamo.exc.Unsupported):
            torch.compile(lambda x, breaking=breaking: breaking(x), backend="eager", fullgraph=True)(torch.ones(1))


@pytest.mark.backends("cuda")
def test_the_current_stream_has_its_handle(device):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert dispatcher.stream_getter()(torch.cuda.current_device()) == stream.cuda_stream
