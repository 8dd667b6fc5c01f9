"""A call gives what a new trace would, whatever Python state has changed since the last one."""

import collections
import dataclasses
import decimal
import enum
import os
import sys
import types

import numpy as np
import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tests.language.snippets import run_cell

PRELUDE = """
import argparse, collections, contextlib, contextvars, dataclasses, functools, operator, os, random, sys, threading
import types, weakref
import numpy as np, torch
class Plain:
    pass
def made(**fields):
    item = Plain()
    vars(item).update(fields)
    return item
"""

# How the state is set up, an expression that gives 2, and what makes it give 3.
CASES = {
    "module": ("m = types.ModuleType('m'); m.v = 2", "m.v", "m.v = 3"),
    "class": ("class C: v = 2", "C.v", "C.v = 3"),
    "base class": ("class B: v = 2\nclass C(B): pass\nc = C()", "c.v", "B.v = 3"),
    "instance shadows class": ("class C: v = 2\nc = C()", "c.v", "c.v = 3"),
    "nested": ("c = made(d={'a': [made(v=2)]})", "c.d['a'][-1].v", "c.d['a'].append(made(v=3))"),
    "either object": ("a, b = made(v=2), made(v=0)", "(a or b).v", "a.v = 3"),
    "self rebound": (
        "class C:\n  def f(s):\n    s = s.o\n    return s.v\nc = C(); c.o = made(v=2)",
        "c.f()",
        "c.o.v = 3",
    ),
    "repr": ("class C:\n  def __repr__(self): return self.v\nc = C(); c.v = '2'", "int(f'{c}')", "c.v = '3'"),
    "slots": ("class C: __slots__ = ('v',)\nc = C(); c.v = 2\ndef f(o): return o.v", "f(c)", "c.v = 3"),
    "property": ("class C:\n  @property\n  def v(self): return self._v + G\nc = C(); c._v = G = 1", "c.v", "c._v = 2"),
    "property's global": ("class C: v = property(lambda self: G)\nc = C(); G = 2", "c.v", "G = 3"),
    "cached property": ("class C: v = functools.cached_property(lambda s: G)\nc = C(); G = 2", "c.v", "del c.v; G = 3"),
    "descriptor": ("class D:\n  def __get__(self, *_): return G\nclass C: v = D()\nc = C(); G = 2", "c.v", "G = 3"),
    "hook": ("class C:\n  def __getattr__(s, n): return D[n]\nc = C(); D = {'v': 2}", "c.v", "D['v'] = 3"),
    "method": ("class C:\n  def f(self): return self.v\nc = C(); c.v = 2", "c.f()", "c.v = 3"),
    "patched method": ("class C:\n  def f(self): return 2\nc = C()", "c.f()", "C.f = lambda self: 3"),
    "super": (
        "class B:\n  def f(s): return s.v\nclass C(B):\n  def f(s): return super().f()\nc = C(); c.v = 2",
        "c.f()",
        "c.v = 3",
    ),
    "class method": ("class C:\n  v = 2\n  f = classmethod(lambda cls: cls.v)", "C.f()", "C.v = 3"),
    "callable object": ("class C:\n  def __call__(self): return self.v\nc = C(); c.v = 2", "c()", "c.v = 3"),
    "operator": ("class C:\n  def __getitem__(self, k): return G\nc = C(); G = 2", "c[0]", "G = 3"),
    "constructor": ("class C:\n  def __init__(self): self.v = G\nG = 2", "C().v", "G = 3"),
    "macro as a method": ("class C:\n  @T.macro\n  def f(self): return self.v\nc = C(); c.v = 2", "c.f()", "c.v = 3"),
    "macro": ("@T.macro\ndef f(): return D['v']\nD = {'v': 2}", "f()", "D['v'] = 3"),
    "macro's default": ("L = [2]\n@T.macro\ndef f(v=L): return v[0]", "f()", "L[0] = 3"),
    "getattr": ("c = made()", "getattr(c, 'v', 2)", "c.v = 3"),
    "getattr in a helper": ("c = made()\ndef f(o): return getattr(o, 'v', 2)", "f(c)", "c.v = 3"),
    "hasattr": ("c = made()", "2 + hasattr(c, 'v')", "c.v = 0"),
    "computed name": ("c = made(v1=2); n = 1", "getattr(c, f'v{n}')", "c.v1 = 3"),
    "computed name appears": ("c = made(); n = 1", "getattr(c, f'v{n}', 2)", "c.v1 = 3"),
    "computed name of a module": ("m = types.ModuleType('m'); m.v = 2; n = 'v'", "getattr(m, n)", "m.v = 3"),
    "computed name and object": ("L = [made(v=2)]; n = 'v'; k = 0", "getattr(L[k], n)", "L[0].v = 3"),
    "computed name of a result": ("c = made(v=2); n = 'v'; f = lambda k: c", "getattr(f(n), n)", "c.v = 3"),
    "computed name in a helper": ("c = made(v=2); f = lambda o, n: getattr(o, n)", "f(c, 'v')", "c.v = 3"),
    "vars": ("c = made(v=2)", "sum(vars(c).values())", "c.w = 1"),
    "attrgetter": ("c = made(v=2); f = operator.attrgetter('v')", "f(c)", "c.v = 3"),
    "format": ("c = made(v=2)", "int('{0.v}'.format(c))", "c.v = 3"),
    "globals": ("G = 2", "globals()['G']", "G = 3"),
    "shadowed builtin": ("", "abs(2)", "abs = lambda x: 3"),
    "dataclass": ("C = dataclasses.make_dataclass('C', ['v']); c = C(2)", "dataclasses.astuple(c)[0]", "c.v = 3"),
    "equality": ("C = dataclasses.make_dataclass('C', ['v']); a, b = C(1), C(2)", "2 + (a == b)", "a.v = 2"),
    "namespace": ("c = argparse.Namespace(v=2)\nf = lambda o: o.v", "f(c)", "c.v = 3"),
    "absent key": ("D = {}", "D.get('v', 2)", "D['v'] = 3"),
    "computed key": ("D = {1: 2}; k = 1", "D[k]", "D[1] = 3"),
    "membership": ("S = {1}", "2 + (5 in S)", "S.add(5)"),
    "length": ("L = [0, 0]", "len(L)", "L.append(0)"),
    "order": ("D = {2: 0, 3: 0}", "list(D)[0]", "D[2] = D.pop(2)"),
    "list in a tuple": ("P = ([1, 1],)", "sum(P[0])", "P[0][0] = 2"),
    "objects in a list": ("L = [made(v=1), made(v=1)]", "sum(item.v for item in L)", "L[1].v = 2"),
    "functions in a dict": ("D = {0: lambda: G}; G = 2; k = 0", "D[k]()", "G = 3"),
    "defaultdict": ("D = collections.defaultdict(lambda: 2)", "D['v']", "D['v'] = 3"),
    "deque": ("Q = collections.deque([2])", "Q[0]", "Q.appendleft(3)"),
    "chain map": ("D = {'v': 2}; M = collections.ChainMap({}, D)", "M['v']", "D['v'] = 3"),
    "mapping proxy": ("D = {'v': 2}; M = types.MappingProxyType(D)", "M['v']", "D['v'] = 3"),
    "bound builtin": ("D = {'v': 2}; f = D.get", "f('v')", "D['v'] = 3"),
    "bytearray": ("B = bytearray([2])", "B[0]", "B[0] = 3"),
    "weak reference": ("c = made(v=2); r = weakref.ref(c)", "r().v", "c.v = 3"),
    "weak proxy": ("c = made(v=2); r = weakref.proxy(c); f = lambda o: o.v", "f(r)", "c.v = 3"),
    "thread local": ("c = threading.local(); c.v = 2; f = lambda o: o.v", "f(c)", "c.v = 3"),
    "context variable": ("V = contextvars.ContextVar('V', default=2)", "V.get()", "V.set(3)"),
    "closure": (
        "def pair(v=2):\n  def put(new):\n    nonlocal v\n    v = new\n  return lambda: v, put\nf, put = pair()",
        "f()",
        "put(3)",
    ),
    "default": ("def f(v=2): return v", "f()", "f.__defaults__ = (3,)"),
    "keyword default": ("def f(*, v=2): return v", "f()", "f.__kwdefaults__['v'] = 3"),
    "function's attribute": ("def f(): return f.v\nf.v = 2", "f()", "f.v = 3"),
    "reloaded code": ("def f(): return 2", "f()", "f.__code__ = (lambda: 3).__code__"),
    "partial": ("f = functools.partial(lambda v: v, v=2)", "f()", "f.keywords['v'] = 3"),
    "partial's function": ("f = functools.partial(lambda v: v + G, 1); G = 1", "f()", "G = 2"),
    "decorated": ("@torch.no_grad()\ndef f(): return G\nG = 2", "f()", "G = 3"),
    "single dispatch": ("f = functools.singledispatch(print); f.register(int, lambda v: G); G = 2", "f(0)", "G = 3"),
    "import inside": (
        "m = sys.modules['a_setting'] = types.ModuleType('a_setting'); m.v = 2\n"
        "def f():\n  from a_setting import v\n  return v",
        "f()",
        "m.v = 3",
    ),
    "array": ("A = np.array([1.0, 2.0])", "A[1]", "A += 1"),
    "array's length": ("c = made(a=np.zeros(2))", "len(c.a)", "c.a = np.zeros(3)"),
    "tensor": ("A = torch.tensor([1.0, 2.0])", "A[1].item()", "A.add_(1)"),
    "tensor's data": ("A = torch.nn.Parameter(torch.tensor(2.0))", "A.tolist()", "A.data.fill_(3)"),
    "tensor's shape": ("A = torch.zeros(2)", "A.shape[0]", "A.resize_(3)"),
    "buffer": ("m = torch.nn.Module(); m.register_buffer('v', torch.tensor(2))", "int(m.v)", "m.v = torch.tensor(3)"),
    "submodule": ("m = torch.nn.Sequential(torch.nn.LeakyReLU(2))", "m[0].negative_slope", "m[0].negative_slope = 3"),
    "environment": ("", "int(os.environ.get('A_SETTING', '2'))", "os.environ['A_SETTING'] = '3'"),
    "getenv": ("n = 'A_SETTING'", "int(os.getenv(n, 2))", "os.environ['A_SETTING'] = '3'"),
    "torch's default": ("", "2 + (torch.get_default_dtype() == torch.double)", "torch.set_default_dtype(torch.double)"),
    "torch's flag": ("", "2 + torch.backends.cudnn.benchmark", "torch.backends.cudnn.benchmark = True"),
    "sign of zero": ("c = made(v=0.0)", "2 + str(c.v).startswith('-')", "c.v = -0.0"),
    "True and 1": ("L = [1]", "2 + any(item is True for item in L)", "L[0] = True"),
}

STYLES = {
    "eager": """
@tile_dsl.jit
def kernel(Y: T.Tensor(1, T.int32)):
    with T.Kernel(1):
        Y[0] = {}
traced = lambda: kernel.get_tir()
""",
    "argument": """
@tile_dsl.jit
def kernel(Y: T.Tensor(1, T.int32), function):
    with T.Kernel(1):
        Y[0] = function()
passed = lambda: {}
traced = lambda: kernel.get_tir(function=passed)
""",
    "lazy": """
@tile_dsl.jit
def factory():
    @T.prim_func
    def program(Y: T.Tensor(1, T.int32)):
        with T.Kernel(1):
            Y[0] = {}
    return program
traced = lambda: factory().prim_func
""",
    "per thread": """
@tile_dsl.kernel
def kernel(Y):
    Y[0] = {}
traced = lambda: kernel[1, 1].compile(torch.zeros(1, dtype=torch.int32)).prim_func
""",
}


@pytest.fixture(autouse=True)
def restored():
    yield
    os.environ.pop("A_SETTING", None)
    sys.modules.pop("a_setting", None)
    torch.set_default_dtype(torch.float32)
    torch.backends.cudnn.benchmark = False


@pytest.mark.parametrize("case", CASES)
def test_a_change_is_seen_and_nothing_is_traced_without_one(case, monkeypatch):
    setup, expression, change = CASES[case]
    for style in STYLES.values():
        notebook = run_cell(PRELUDE + setup + style.format(expression))
        first = notebook["traced"]()
        with monkeypatch.context() as patch:
            patch.setattr("tile_dsl.frontend.tracer.building", None)
            assert notebook["traced"]().program is first.program
        exec(change, notebook)
        assert [str(program).split()[-1] for program in (first, notebook["traced"]())] == ["2", "3"]
        if case.startswith(("torch's", "environment", "getenv")):  # the state is the process's
            break


# What changes around the state that is read.
BYSTANDERS = [
    ("D = {'v': 2, 'step': 0}", "D['v'] + D.get('w', 0)", "D['step'] += 1"),
    ("c = made(v=2, step=0)\ndef f(o): return o.v", "f(c)", "c.step += 1"),
    ("c = made(v=2, step=0); n = 'abs'; f = lambda o: o.v", "getattr(T, n)(f(c))", "c.step += 1"),
    ("c = made(v=2.5)", "c.v", "c.v = float('2.5')"),
    ("m = torch.nn.Linear(2, 2)\ndef f(o): return o.weight.shape[0]", "f(m)", "m.weight.data.add_(1); m.eval()"),
    ("L = []\ndef f():\n  L.append(0)\n  return 2", "f()", "L.clear()"),
    ("N = [0]; c = made(n=0)\ndef f():\n  N[0] += 1\n  c.n += 1\n  return 2", "f()", "f()"),
    ("M = {}\ndef f(): return M.setdefault(1, 2)", "f()", ""),
    ("", "int(os.getenv('A_SETTING', '2'))", "os.environ['A_SETTING_'] = ''; del os.environ['A_SETTING_']"),
    ("", "random.Random(0).randint(2, 2)", "random.random()"),
]


@pytest.mark.parametrize(("setup", "expression", "change"), BYSTANDERS)
def test_other_changes_cause_no_trace(setup, expression, change, monkeypatch):
    notebook = run_cell(PRELUDE + setup + STYLES["eager"].format(expression))
    first = notebook["traced"]()
    exec(change, notebook)
    monkeypatch.setattr("tile_dsl.frontend.tracer.building", None)
    assert notebook["traced"]().program is first.program


@pytest.mark.parametrize("draw", ["random.random()", "np.random.rand()", "torch.rand(1).item()", "own.random()"])
def test_a_random_number_drawn_while_tracing_is_refused(draw):
    notebook = run_cell(PRELUDE + "own = np.random.default_rng()" + STYLES["eager"].format(draw))
    with pytest.raises(tile_dsl.TileError, match=rf"(?s)draws a random number.*Y\[0\] = {draw[:6]}"):
        notebook["traced"]()


def test_state_that_only_an_annotation_names():
    sizes = types.SimpleNamespace(width=2)

    @tile_dsl.jit
    def ones(Y):
        Y: T.Tensor(sizes.width)
        with T.Kernel(1):
            T.fill(Y, 1)

    for sizes.width in (2, 3):
        ones(y := torch.zeros(sizes.width))
        assert y.tolist() == [1] * sizes.width


@tile_dsl.jit
def scaled(X: T.Tensor(1, T.int32), by):
    Y = T.empty(1, T.int32)
    with T.Kernel(1):
        Y[0] = X[0] * by.factor
    return Y


def test_each_object_that_is_passed_keeps_its_own_state():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return scaled(x, self)

    first, second, x = Layer(), Layer(), torch.ones(1, dtype=torch.int32)
    for first.factor, second.factor in ((2, 3), (3, 3), (3, 2)):
        assert [first(x).item(), second(x).item()] == [first.factor, second.factor]
        with torch.profiler.profile():  # through the op
            assert [first(x).item(), second(x).item()] == [first.factor, second.factor]


def test_a_tuned_kernel_follows_the_state():
    state = {"value": 2}

    @tile_dsl.autotune(configs=[{"threads": 32}])
    @tile_dsl.jit(out_idx=0)
    def filler(threads):
        @T.prim_func
        def program(Y: T.Tensor(1)):
            with T.Kernel(1, threads=threads):
                Y[0] = state["value"]

        return program

    for state["value"] in (2, 3, 2):
        assert f"Y[0] = {state['value']}.0" in str(filler(threads=32).prim_func)


Pair = collections.namedtuple("Pair", "factor")


@dataclasses.dataclass(frozen=True)
class Frozen:
    factor: object
    hidden: object = dataclasses.field(default=0, compare=False)


class Level(enum.IntEnum):
    ONE = 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Pair(1), Pair(1.0)),
        (Pair(1), Pair(True)),
        (Pair(0.0), Pair(-0.0)),
        (Pair(1), Pair(Level.ONE)),
        (Pair(np.float32(1)), Pair(np.int8(1))),
        (Pair(T.float16), Pair("float16")),
        (Frozen((1, Pair(2))), Frozen((1, (2,)))),
        (Frozen(1, hidden=[1]), Frozen(1, hidden=[2])),
        (frozenset([1]), frozenset([1.0])),
        (decimal.Decimal("1.0"), decimal.Decimal("1.00")),
        (0j, complex(0, -0.0)),
    ],
)
def test_equal_constants_that_a_trace_can_tell_apart_are_different(first, second):
    from tile_dsl.jit.constants import decode, encode

    assert first == second
    decoded = decode(encode([first, second], {}))[0]
    assert list(map(repr, decoded)) == [repr(first), repr(second)]


def test_equal_constants_of_other_types_give_their_own_results():
    x = torch.tensor([2**30], dtype=torch.int32)
    assert [scaled(x, Pair(factor)).item() for factor in (2.0, 2)] == [2**31 - 1, -(2**31)]  # saturates; wraps
    assert scaled.compile(x, Frozen(1)) is scaled.compile(x, Frozen(1))
