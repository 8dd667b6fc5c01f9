"""The formulas of `examples/`, each with its inputs, its rivals and its goals."""

from __future__ import annotations

import importlib
import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.cases import OURS, label
from bench.rivals import example_programs, shipped_operators

Tensor = torch.Tensor
Function = Callable[..., Any]

PAPERS = (
    "differential_attention",
    "forgetting_attention",
    "max_sim",
    "siglip_loss",
    "distillation_loss",
    "grpo_loss",
    "normed_rotary",
    "triangle_multiplication",
    "chebyshev_kan",
    "graph_attention",
)

_DTYPE = torch.bfloat16
_ROTATED_BYTES = 200 * 2**20  # several times any L2 cache


@dataclass(frozen=True)
class Problem:
    """Every function takes `inputs`, and a call does the work `repeats` times. Tolerances are shares of a norm."""

    inputs: Sequence[Tensor]
    reference: Function
    candidates: dict[str, Function]
    forward_only: Sequence[str] = ("copy",)
    own_references: dict[str, Function] = field(default_factory=dict)  # of rivals that compute something else
    repeats: int = 1
    tolerance: float = 1.5e-2
    gradient_tolerance: float = 3e-2
    rival_tolerance: float = 0  # if theirs is looser
    with_helion: Callable[[Function], Function] = lambda kernel: kernel  # makes a candidate of Helion's kernel


@dataclass(frozen=True)
class Workload:
    """`build` takes `sizes` and a device. The goals are our least speed over each kind of rival."""

    formula: str
    sizes: tuple[int, ...]
    build: Callable[[tuple[int, ...], str], Problem]
    forward_goals: dict[str, float] = field(default_factory=dict)
    training_goals: dict[str, float] = field(default_factory=dict)
    memory_goals: dict[str, float] = field(default_factory=dict)  # the most, as a share of the rival's

    @property
    def name(self) -> str:
        return f"{self.formula} {label(self.sizes)}".strip()


def workloads(tiny: bool = False, seed: int = 0) -> list[Workload]:
    def sizes(full: tuple[int, ...], small: tuple[int, ...]) -> tuple[int, ...]:
        return small if tiny else full

    draw = random.Random(seed)
    drawn = [tuple(8 * draw.randint(128, 1024) for _ in range(3)) for _ in range(2)]
    matmuls = [(24, 40, 32)] if tiny else [(4096, 4096, 4096), *drawn]
    attentions = [(2, 2, 40, 16)] if tiny else [(4, 48, 4096, 64), (4, 16, 4096, 128)]
    gemm_goals = {"shipped": 0.97}, {"shipped": 0.95}
    row_goals = {"copy": 0.9}, {"compiled": 1.1}
    return [
        *(Workload("matmul", each, _matmul, *gemm_goals) for each in matmuls),
        Workload("swiglu", sizes((8192, 14336, 4096), (24, 40, 32)), _swiglu, *gemm_goals),
        Workload("add_layer_norm", sizes((16384, 8192), (24, 64)), _add_layer_norm, *row_goals),
        *(
            Workload("causal_attention", each, _causal_attention, {"torch": 1.0}, {"torch": 0.9, "flex": 1.2})
            for each in attentions
        ),
        Workload(
            "packed_sink_attention",
            sizes((16384, 16, 128, 1024), (96, 2, 16, 8)),
            _packed_sink_attention,
            {"flex": 1.25},
            {"flex": 1.15},
        ),
        Workload(
            "token_log_probs",
            sizes((8192, 128256, 2048), (24, 200, 32)),
            _token_log_probs,
            {"compiled": 1.0},
            {"shipped": 0.95},
            {"shipped": 1.0},
        ),
        Workload(
            "routed_linear",
            sizes((131072, 128, 768, 2048), (96, 12, 16, 32)),
            _routed_linear,
            {"compiled": 1.2},
            {"compiled": 1.1},
        ),
        Workload("causal_conv", sizes((8, 4096, 4096), (2, 20, 24)), _causal_conv, *row_goals),
        Workload("conv_relu", sizes((128, 56, 56, 128), (2, 7, 7, 16)), _conv_relu, {"torch": 0.9}, {"torch": 0.7}),
        Workload("int4_linear", sizes((16, 8192, 8192), (3, 64, 256)), _int4_linear, {"torch": 1.8}),
    ]


def paper_workloads(tiny: bool = False) -> list[Workload]:
    return [Workload(name, (), partial(_paper, name, 0 if tiny else 1)) for name in PAPERS]


def _examples() -> Any:
    return example_programs("tile_dsl", "formulas")


def _ops() -> Any:
    return importlib.import_module("tile_ops")


def normal(device: str, *shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=_DTYPE, device=device).normal_(std=std)


def _compiled(function: Function) -> Function:
    """Does nothing until it is called, since even importing the compiler takes seconds."""

    @cache
    def compiled() -> Function:
        importlib.import_module("torch._inductor.config").compile_threads = 1  # type: ignore[attr-defined]
        return torch.compile(function, dynamic=False)

    return lambda *inputs, **options: compiled()(*inputs, **options)


def torch_rivals(function: Function) -> dict[str, Function]:
    return {"torch": function, "compiled": _compiled(function)}


def _matmul(sizes: tuple[int, ...], device: str) -> Problem:
    jit, T = importlib.import_module("tile_dsl").jit, importlib.import_module("tile_dsl.language")

    def matmul(A: T.Tensor, B: T.Tensor) -> Any:  # type: ignore[name-defined]
        (M, K), N = A.shape, B.shape[1]
        C = T.empty((M, N), A.dtype)
        for i in T.tile_range(M):
            for j in T.tile_range(N):
                C[i, j] = sum(A[i, k] * B[k, j] for k in T.tile_range(K))
        return C

    def theirs(a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    rows, columns, depth = sizes
    inputs = normal(device, rows, depth), normal(device, depth, columns, std=depth**-0.5)
    candidates = {OURS: jit(matmul), "shipped": shipped_operators().matmul, **torch_rivals(theirs)}
    return Problem(inputs, theirs, candidates)


def _swiglu(sizes: tuple[int, ...], device: str) -> Problem:
    def theirs(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    m, n, k = sizes
    inputs = normal(device, m, k), *(normal(device, n, k, std=k**-0.5) for _ in range(2))
    candidates = {OURS: _examples().swiglu, "shipped": shipped_operators().gated_linear, **torch_rivals(theirs)}
    return Problem(inputs, theirs, candidates)


def _add_layer_norm(sizes: tuple[int, ...], device: str) -> Problem:
    def theirs(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return F.layer_norm(total, weight.shape, weight, bias, 1e-5), total

    formula = _examples().add_layer_norm
    inputs = [normal(device, *shape) for shape in (sizes, sizes, sizes[1:], sizes[1:])]
    candidates: dict[str, Function] = {
        OURS: lambda *inputs: formula(*inputs, 1e-5),
        "shipped": shipped_operators().add_layer_norm,
        **torch_rivals(theirs),
        "copy": lambda x, residual, *_: (x.clone(), residual.clone()),
    }
    return Problem(inputs, theirs, candidates, own_references={"copy": lambda *inputs: inputs[:2]})


def flex_with(visible: Function, length: int, device: str, heads: int | None = None) -> Function:
    """FlexAttention with a mask that is made once. On the CPU it runs uncompiled, and has no backward pass."""

    @cache
    def made() -> Function:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        mask = create_block_mask(visible, None, heads, length, length, device)
        attend: Function = flex_attention
        return partial(_compiled(attend) if device == "cuda" else attend, block_mask=mask)

    return lambda *inputs, **options: made()(*inputs, **options)


def _causal_attention(sizes: tuple[int, ...], device: str) -> Problem:
    def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    reference = partial(sdpa, SDPBackend.FLASH_ATTENTION)
    candidates = {
        OURS: _examples().causal_attention,
        "shipped": partial(_ops().scaled_dot_product_attention, is_causal=True),
        **({"torch/cudnn": partial(sdpa, SDPBackend.CUDNN_ATTENTION)} if device == "cuda" else {"torch": reference}),
        "flex": flex_with(lambda b, h, i, j: i >= j, sizes[2], device),
    }
    inputs = [normal(device, *sizes) for _ in range(3)]
    return Problem(inputs, reference, candidates, forward_only=["flex"] if device == "cpu" else [])


def _packed_sink_attention(sizes: tuple[int, ...], device: str) -> Problem:
    """Our shipped attention has no sinks, and runs without them."""
    (tokens, heads, dim, window), cap = sizes, 30.0
    bounds = [0, *sorted(random.Random(0).sample(range(1, tokens), 7)), tokens]
    longest = max(stop - start for start, stop in itertools.pairwise(bounds))
    starts = torch.tensor(bounds, dtype=torch.int32, device=device)
    place = torch.arange(tokens, device=device)
    document = torch.bucketize(place, starts.long(), right=True)

    def theirs(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        """A window's length of one document's queries at a time."""
        parts = []
        for start, stop in itertools.pairwise(bounds):
            for first in range(start, stop, window):
                last = min(first + window, stop)
                rows, keys = slice(first, last), slice(max(start, first - window + 1), last)
                lag = place[rows, None] - place[keys]
                scores = cap * torch.tanh(torch.einsum("ihd,jhd->hij", q[rows], k[keys]).float() * (dim**-0.5 / cap))
                scores = scores.masked_fill((lag < 0) | (lag >= window), -torch.inf)
                weights = torch.cat([scores, sinks.float()[:, None, None].expand(-1, last - first, 1)], -1).softmax(-1)
                parts.append(torch.einsum("hij,jhd->ihd", weights[..., :-1].to(v.dtype), v[keys]))
        return torch.cat(parts)

    def shipped(q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> Any:
        options = {"causal": True, "window_size": (window - 1, 0), "softcap": cap}
        return _ops().flash_attn_varlen_func(q, k, v, starts, starts, longest, longest, **options)

    def capped(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
        return (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(out.dtype)[0].transpose(0, 1)

    attend = flex_with(lambda b, h, i, j: (i >= j) & (i - j < window) & (document[i] == document[j]), tokens, device)
    finish = _compiled(add_sinks)

    def flex(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Any:
        from torch.nn.attention.flex_attention import AuxRequest

        out, extra = attend(*(x.transpose(0, 1)[None] for x in (q, k, v)), capped, return_aux=AuxRequest(lse=True))
        return finish(out, extra.lse, sinks)

    formula = _examples().packed_sink_attention
    return Problem(
        [*(normal(device, tokens, heads, dim) for _ in range(3)), normal(device, heads) + 3],
        theirs,
        {
            OURS: lambda *inputs: formula(*inputs, starts, window, cap),
            "shipped/no sinks": shipped,
            "torch": theirs,
            "flex": flex,
        },
        forward_only=["flex"] if device == "cpu" else [],
        own_references={"shipped/no sinks": lambda q, k, v, sinks: theirs(q, k, v, torch.full_like(sinks, -torch.inf))},
        with_helion=lambda kernel: lambda *inputs: kernel(*inputs, starts, window, cap),
    )


def _token_log_probs(sizes: tuple[int, ...], device: str) -> Problem:
    def theirs(x: Tensor, head: Tensor, target: Tensor) -> Tensor:
        return -F.cross_entropy(F.linear(x, head).float(), target, reduction="none")

    m, vocabulary, k = sizes
    target = torch.randint(vocabulary, (m,), device=device)
    candidates: dict[str, Function] = {
        OURS: _examples().token_log_probs,
        "shipped": lambda *inputs: -shipped_operators().linear_cross_entropy(*inputs, reduction="none"),
        **torch_rivals(theirs),
    }
    inputs = normal(device, m, k), normal(device, vocabulary, k, std=k**-0.5), target
    return Problem(inputs, theirs, candidates, tolerance=2e-3)  # most of the norm is the same in every row


def _routed_linear(sizes: tuple[int, ...], device: str) -> Problem:
    """Each token goes to eight experts, some of which are more popular than others."""
    (slots, experts, n, k), chosen = sizes, 8
    scores = torch.randn(slots // chosen, experts, device=device) + 0.2 * torch.randn(experts, device=device)
    expert, order = scores.topk(chosen).indices.flatten().sort(stable=True)
    counts = torch.bincount(expert, minlength=experts)
    lengths, ends = counts.tolist(), counts.cumsum(0).int()
    token, starts = (order // chosen).int(), F.pad(ends, (1, 0))

    def scattered(products: Tensor, share: Tensor) -> Tensor:
        result = torch.zeros(slots // chosen, n, device=device)
        return result.index_add_(0, token, share[:, None].float() * products)

    def reference(x: Tensor, w: Tensor, share: Tensor) -> Tensor:
        groups = torch.split(x.index_select(0, token), lengths)
        return scattered(torch.cat([F.linear(*pair) for pair in zip(groups, w.unbind(), strict=True)]), share)

    def theirs(x: Tensor, w: Tensor, share: Tensor) -> Tensor:
        return scattered(torch._grouped_mm(x.index_select(0, token), w.mT, offs=ends), share)

    formula = _examples().routed_linear
    inputs = normal(device, slots // chosen, k), normal(device, experts, n, k, std=k**-0.5), normal(device, slots)

    def routed(kernel: Function) -> Function:
        return lambda x, w, share: kernel(x, w, token, share, starts)

    return Problem(inputs, reference, {OURS: routed(formula), **torch_rivals(theirs)}, with_helion=routed)


def _causal_conv(sizes: tuple[int, ...], device: str) -> Problem:
    channels, taps = sizes[-1], 4

    def theirs(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        return F.silu(F.conv1d(F.pad(x.mT, (taps - 1, 0)), w.flip(1)[:, None], bias, groups=channels)).mT

    inputs = normal(device, *sizes), normal(device, channels, taps, std=0.5), normal(device, channels)
    candidates = {OURS: _examples().causal_conv, **torch_rivals(theirs), "copy": lambda x, *_: x.clone()}
    return Problem(inputs, theirs, candidates, own_references={"copy": lambda x, *_: x})


def _conv_relu(sizes: tuple[int, ...], device: str) -> Problem:
    def theirs(x: Tensor, w: Tensor) -> Tensor:
        return F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2)).relu_().permute(0, 2, 3, 1)

    def fused(x: Tensor, w: Tensor) -> Tensor:
        operands = x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2)
        return torch.cudnn_convolution_relu(*operands, None, (1, 1), (0, 0), (1, 1), 1).permute(0, 2, 3, 1)

    formula, channels = _examples().conv_relu, sizes[-1]
    inputs = normal(device, *sizes), normal(device, channels, 3, 3, channels, std=(9 * channels) ** -0.5)
    candidates = {OURS: lambda x, w: formula(x, w, 1), **torch_rivals(theirs)}
    if device == "cuda":
        candidates["torch/fused"] = fused
    return Problem(inputs, theirs, candidates, forward_only=["torch/fused"])


def _int4_linear(sizes: tuple[int, ...], device: str) -> Problem:
    """A call passes through enough copies of the weight to empty the L2 cache."""
    (m, n, k), group = sizes, 128
    copies = min(-(-_ROTATED_BYTES // (n * k // 2)), 8)
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device)
    scales = normal(device, n, k // group, std=k**-0.5).abs()
    dense = (torch.stack([codes & 15, codes >> 4], -1).flatten(1).to(_DTYPE) - 8) * scales.repeat_interleave(group, 1)
    packed, weights = [(codes.clone(), scales.clone()) for _ in range(copies)], [dense.clone() for _ in range(copies)]

    def theirs(x: Tensor) -> list[Tensor]:
        return [F.linear(x, weight) for weight in weights]

    @cache
    def layers() -> list[Any]:
        """It quantises the weight anew, into its own format."""
        layer = importlib.import_module("tile_ops.nn.quant_linear").QuantLinear
        return [layer.from_weight(weight, None, "int4", group) for weight in weights]

    formula = _examples().int4_linear
    candidates: dict[str, Function] = {
        OURS: lambda x: [formula(x, *pair, group) for pair in packed],
        "shipped": lambda x: [layer(x) for layer in layers()],
        "torch/bf16": theirs,
    }
    requantised: dict[str, Function] = {"shipped": lambda x: [F.linear(x, layers()[0].dequantize())] * copies}
    return Problem(
        [normal(device, m, k)],
        theirs,
        candidates,
        list(candidates),
        requantised,
        repeats=copies,
        with_helion=lambda kernel: lambda x: [kernel(x, *pair) for pair in packed],
    )


def _paper(name: str, scale: float, sizes: tuple[int, ...], device: str) -> Problem:
    """The reference is in float32: in bfloat16, torch's maxima tie and its scattered sums lose digits."""
    paper = example_programs("tile_dsl", "formulas_from_papers").PAPERS[name]

    def reference(*inputs: Tensor) -> Any:
        return paper.reference(*(x.float() if x.is_floating_point() else x for x in inputs))

    candidates = {OURS: paper.formula, **torch_rivals(paper.reference)}
    return Problem(paper.make_inputs(scale, _DTYPE, device), reference, candidates, rival_tolerance=0.3)
