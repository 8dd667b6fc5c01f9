"""Ten formulas, written from the equations of their papers, each beside a plain torch version.

`PAPERS` lists them. `make_inputs(scale, dtype, device)` gives a model's sizes at a scale of 1, and small odd ones at 0.
"""

# A function that is defined in a loop is inlined there, so it cannot outlive the indices that it reads.
# ruff: noqa: B023

import math
from collections import namedtuple

import torch
import torch.nn.functional as F

import tile_dsl
import tile_dsl.language as T
from tile_dsl import tile_grid, tile_range


def sizes(scale, *full):
    """Each of `full` is a size at a scale of 1, and the least that it shrinks to."""
    return [max(round(size * scale), least) for size, least in full]


def normal(dtype, device, *shapes, std=1.0):
    return [(torch.randn(shape, device=device) * std).to(dtype) for shape in shapes]


def causal_softmax(scores):
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    return scores.masked_fill(hidden, -math.inf).softmax(-1)


def softmax(scores):
    top = max(scores)
    weights = [T.exp(score - top) for score in scores]
    total = sum(weights)
    return [weight / total for weight in weights]


def logsumexp(term, indices):
    top = max(map(term, indices))
    return top + T.log(sum(T.exp(term(j) - top) for j in indices))


@tile_dsl.jit
def differential_attention(Q, K, V, Lambda):
    """Differential Transformer: the difference of two causal attention maps. Q and K are (B, H, 2, L, D)."""
    B, H, _, L, D = Q.shape
    Out = T.empty(V.shape, V.dtype)
    for b, h, i in tile_grid(B, H, L):
        past = tile_range(i + 1)

        def attend(half):
            dots = [sum(Q[b, h, half, i, d] * K[b, h, half, j, d] for d in tile_range(D)) for j in past]
            return softmax([dot / math.sqrt(D) for dot in dots])

        first, second = attend(0), attend(1)
        for e in tile_range(V.shape[-1]):
            Out[b, h, i, e] = sum((first[j] - Lambda[h] * second[j]) * V[b, h, j, e] for j in past)
    return Out


def differential_attention_reference(q, k, v, lam):
    first, second = causal_softmax(q @ k.mT / math.sqrt(q.shape[-1])).unbind(2)
    return (first - lam[:, None, None] * second) @ v


def differential_attention_inputs(scale, dtype, device):
    H, L, D = sizes(scale, (12, 2), (2048, 37), (64, 12))
    return normal(dtype, device, (2, H, 2, L, D), (2, H, 2, L, D), (2, H, L, 2 * D), (H,))


@tile_dsl.jit
def forgetting_attention(Q, K, V, Gate):
    """Forgetting Transformer. Gate is the running sum of the logarithms of the forget gates."""
    B, L, H, D = Q.shape
    Out = T.empty(Q.shape, Q.dtype)
    for b, h, i in tile_grid(B, H, L):

        def logit(j):
            dot = sum(Q[b, i, h, d] * K[b, j, h, d] for d in tile_range(D))
            return dot * D**-0.5 + Gate[b, i, h] - Gate[b, j, h] if j <= i else -math.inf

        norm = logsumexp(logit, tile_range(L))
        for d in tile_range(D):
            Out[b, i, h, d] = sum(T.exp(logit(j) - norm) * V[b, j, h, d] for j in tile_range(L))
    return Out


def forgetting_attention_reference(q, k, v, gate):
    q, k, v, gate = (x.transpose(1, 2) for x in (q, k, v, gate))
    weights = causal_softmax(q @ k.mT * q.shape[-1] ** -0.5 + gate[..., None] - gate[..., None, :])
    return (weights.to(v.dtype) @ v).transpose(1, 2)


def forgetting_attention_inputs(scale, dtype, device):
    H, L, D = sizes(scale, (16, 3), (2048, 41), (64, 10))
    wide = torch.promote_types(dtype, torch.float32)  # a long running sum needs the digits
    gate = F.logsigmoid(torch.randn(2, L, H, device=device, dtype=wide) + 3).cumsum(1)
    return [*normal(dtype, device, *[(2, L, H, D)] * 3), gate]


@tile_dsl.jit
def max_sim(Queries, Documents, Lengths):
    """ColBERT: each token of a query takes its best match among a document's tokens."""
    Scores = T.empty((len(Queries), len(Documents)), Queries.dtype)
    _, tokens, width = Queries.shape
    for q, d in tile_grid(*Scores.shape):
        Scores[q, d] = sum(
            max(sum(Queries[q, i, c] * Documents[d, j, c] for c in tile_range(width)) for j in tile_range(Lengths[d]))
            for i in tile_range(tokens)
        )
    return Scores


def max_sim_reference(queries, documents, lengths):
    padding = torch.arange(documents.shape[1], device=lengths.device) >= lengths[:, None]
    similarity = torch.einsum("qic,djc->qdij", queries, documents)
    return similarity.masked_fill(padding[:, None], -math.inf).amax(-1).sum(-1)


def max_sim_inputs(scale, dtype, device):
    N, tokens, longest, width = sizes(scale, (128, 3), (32, 5), (256, 19), (128, 11))
    lengths = torch.randint(1, longest + 1, (N + 2,), dtype=torch.int32, device=device)
    return [*normal(dtype, device, (N, tokens, width), (N + 2, longest, width), std=width**-0.5), lengths]


@tile_dsl.jit
def siglip_loss(Images, Texts, log_temperature: T.float32, bias: T.float32):
    """SigLIP: each pair of an image and a text is a binary classification."""
    N, D = Images.shape
    Loss = T.zeros((), T.float64 if Images.dtype == T.float64 else T.float32)
    for i, j in tile_grid(N, N):
        logit = T.exp(log_temperature) * sum(Images[i, d] * Texts[j, d] for d in tile_range(D)) + bias
        margin = logit if i == j else -logit
        Loss[()] += (max(-margin, 0) + T.log1p(T.exp(-abs(margin)))) / N
    return Loss


def siglip_loss_reference(images, texts, log_temperature, bias):
    logits = (images @ texts.T).to(bias.dtype) * log_temperature.exp() + bias
    labels = 2 * torch.eye(len(images), device=images.device) - 1
    return -F.logsigmoid(labels * logits).sum() / len(images)


def siglip_loss_inputs(scale, dtype, device):
    N, D = sizes(scale, (8192, 45), (768, 21))
    wide = torch.promote_types(dtype, torch.float32)
    scalars = [torch.tensor(value, dtype=wide, device=device) for value in (2.25, -10.0)]
    return [*normal(dtype, device, (N, D), (N, D), std=D**-0.5), *scalars]


@tile_dsl.jit
def distillation_loss(Student, StudentHead, Teacher, TeacherHead, temperature=2.0):
    """Each token's KL divergence of the student from the teacher, from their hidden states."""
    Loss = T.empty(Student.shape[:1], Student.dtype)
    vocabulary = tile_range(StudentHead.shape[0])

    def log_probabilities(Hidden, Head, t):
        def logit(v):
            return sum(h * w for h, w in zip(Hidden[t], Head[v], strict=True)) / temperature

        norm = logsumexp(logit, vocabulary)
        return [logit(v) - norm for v in vocabulary]

    for t in tile_range(Student.shape[0]):
        log_p, log_q = log_probabilities(Teacher, TeacherHead, t), log_probabilities(Student, StudentHead, t)
        Loss[t] = temperature**2 * sum(T.exp(p) * (p - q) for p, q in zip(log_p, log_q, strict=True))
    return Loss


def distillation_loss_reference(student, student_head, teacher, teacher_head, temperature=2.0):
    log_p = (teacher @ teacher_head.T / temperature).log_softmax(-1)
    log_q = (student @ student_head.T / temperature).log_softmax(-1)
    return temperature**2 * (log_p.exp() * (log_p - log_q)).sum(-1)


def distillation_loss_inputs(scale, dtype, device):
    N, V, S, D = sizes(scale, (4096, 13), (32000, 75), (1024, 9), (2048, 14))
    student, teacher = normal(dtype, device, (N, S), (N, D))
    student_head, teacher_head = normal(dtype, device, (V, S), (V, D), std=S**-0.5)
    return [student, student_head, teacher, teacher_head]


@tile_dsl.jit
def grpo_loss(Logits, Tokens, Old, Reference, Advantage, Mask, clip=0.2, beta=0.04):
    """DeepSeekMath's clipped objective and KL estimate, by token. Old and Reference are log-probabilities."""
    B, L, V = Logits.shape
    Loss = T.zeros((B, L), Old.dtype)
    for b, t in tile_grid(B, L):
        if not Mask[b, t]:
            continue
        log_p = Logits[b, t, Tokens[b, t]] - logsumexp(lambda v: Logits[b, t, v], tile_range(V))
        ratio = T.exp(log_p - Old[b, t])
        gain = min(ratio * Advantage[b], min(max(ratio, 1 - clip), 1 + clip) * Advantage[b])
        gap = Reference[b, t] - log_p
        Loss[b, t] = beta * (T.exp(gap) - gap - 1) - gain
    return Loss


def grpo_loss_reference(logits, tokens, old, reference, advantage, mask, clip=0.2, beta=0.04):
    log_p = logits.to(old.dtype).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    ratio, gap = (log_p - old).exp(), reference - log_p
    gain = torch.minimum(ratio * advantage[:, None], ratio.clamp(1 - clip, 1 + clip) * advantage[:, None])
    return (beta * (gap.exp() - gap - 1) - gain) * mask


def grpo_loss_inputs(scale, dtype, device):
    B, L, V = sizes(scale, (8, 3), (1024, 7), (32000, 131))
    wide = torch.promote_types(dtype, torch.float32)
    (logits,) = normal(dtype, device, (B, L, V))
    tokens = torch.randint(V, (B, L), device=device)
    log_p = logits.to(wide).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    old, reference, advantage = normal(wide, device, (B, L), (B, L), (B,), std=0.3)
    return [logits, tokens, log_p + old, log_p + reference, advantage, torch.rand(B, L, device=device) < 0.8]


@tile_dsl.jit
def normed_rotary(X, Gain, Cos, Sin, eps=1e-6):
    """QK-norm and then a rotary embedding, which pairs each channel with the one half a head away."""
    B, L, H, D = X.shape
    Y = T.empty(X.shape, X.dtype)
    for b, t, h in tile_grid(B, L, H):
        scale = T.rsqrt(sum(x**2 for x in X[b, t, h]) / D + eps)
        for d in tile_range(D // 2):
            real, imaginary = (X[b, t, h, c] * scale * Gain[c] for c in (d, d + D // 2))
            Y[b, t, h, d] = real * Cos[t, d] - imaginary * Sin[t, d]
            Y[b, t, h, d + D // 2] = imaginary * Cos[t, d] + real * Sin[t, d]
    return Y


def normed_rotary_reference(x, gain, cos, sin, eps=1e-6):
    real, imaginary = F.rms_norm(x, gain.shape, gain, eps).chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin], -1)


def normed_rotary_inputs(scale, dtype, device):
    L, H, half = sizes(scale, (4096, 11), (32, 3), (64, 7))
    angles = torch.arange(L, device=device)[:, None] * 1e4 ** (-torch.arange(half, device=device) / half)
    return [*normal(dtype, device, (2, L, H, 2 * half), (2 * half,)), angles.cos().to(dtype), angles.sin().to(dtype)]


@tile_dsl.jit
def triangle_multiplication(A, GateA, B, GateB, Mask):
    """AlphaFold 2's update from outgoing edges, between its projections. The channels come last."""
    N, _, C = A.shape
    Z = T.empty(A.shape, A.dtype)

    def edge(X, Gate, i, k, c):
        return Mask[i, k] * T.sigmoid(Gate[i, k, c]) * X[i, k, c]

    for i in tile_range(N):
        for j in tile_range(N):
            for c in tile_range(C):
                Z[i, j, c] = sum(edge(A, GateA, i, k, c) * edge(B, GateB, j, k, c) for k in tile_range(N))
    return Z


def triangle_multiplication_reference(a, gate_a, b, gate_b, mask):
    return torch.einsum("ikc,jkc->ijc", mask[..., None] * gate_a.sigmoid() * a, mask[..., None] * gate_b.sigmoid() * b)


def triangle_multiplication_inputs(scale, dtype, device):
    N, C = sizes(scale, (384, 19), (128, 5))
    return [*normal(dtype, device, *[(N, N, C)] * 4), torch.rand(N, N, device=device) < 0.9]


@tile_dsl.jit
def chebyshev_kan(X, Coefficients):
    """A Kolmogorov-Arnold layer whose edges are Chebyshev series. Coefficients is (terms, inputs, outputs)."""
    terms, inputs, outputs = Coefficients.shape
    Y = T.empty((X.shape[0], outputs), X.dtype)
    for n, o in tile_grid(*Y.shape):
        Y[n, o] = sum(T.cos(k * T.acos(T.tanh(X[n, i]))) * Coefficients[k, i, o] for k, i in tile_grid(terms, inputs))
    return Y


def chebyshev_kan_reference(x, coefficients):
    degrees = torch.arange(len(coefficients), device=x.device)
    angles = x.to(torch.promote_types(x.dtype, torch.float32)).tanh().acos()
    return (degrees[:, None] * angles[:, None]).cos().to(x.dtype).flatten(1) @ coefficients.flatten(0, 1)


def chebyshev_kan_inputs(scale, dtype, device):
    N, inputs, outputs = sizes(scale, (8192, 23), (1024, 13), (1024, 17))
    return [*normal(dtype, device, (N, inputs), std=0.5), *normal(dtype, device, (5, inputs, outputs), std=1 / inputs)]


@tile_dsl.jit
def graph_attention(X, Source, Target, Starts, Neighbours, slope=0.2):
    """GAT over a graph in CSR form. Source and Target are each node's two halves of the attention logit."""
    N, H, D = X.shape
    Y = T.empty(X.shape, X.dtype)
    for i, h in tile_grid(N, H):
        edges = tile_range(Starts[i], Starts[i + 1])
        logits = [Target[i, h] + Source[Neighbours[e], h] for e in edges]
        weights = softmax([z if z > 0 else slope * z for z in logits])
        for d in tile_range(D):
            Y[i, h, d] = sum(w * X[Neighbours[e], h, d] for w, e in zip(weights, edges, strict=True))
    return Y


def graph_attention_reference(x, source, target, starts, neighbours, slope=0.2):
    nodes = torch.repeat_interleave(starts.diff(), output_size=len(neighbours))
    logits = F.leaky_relu(target[nodes] + source[neighbours], slope)
    top = torch.full_like(target, -math.inf).scatter_reduce(
        0, nodes[:, None].expand_as(logits), logits.detach(), "amax"
    )
    weights = (logits - top[nodes]).exp()
    weights = weights / torch.zeros_like(target).index_add(0, nodes, weights)[nodes]
    return torch.zeros_like(x).index_add(0, nodes, weights[..., None] * x[neighbours])


def graph_attention_inputs(scale, dtype, device):
    N, H, D, most = sizes(scale, (100000, 29), (8, 2), (32, 6), (32, 5))
    degrees = torch.randint(most + 1, (N,))  # some nodes have no neighbour
    starts = F.pad(degrees.cumsum(0), (1, 0))
    neighbours = torch.randint(N, (int(starts[-1]),))
    return [*normal(dtype, device, (N, H, D), (N, H), (N, H)), starts.to(device), neighbours.to(device)]


Paper = namedtuple("Paper", "formula reference make_inputs")
PAPERS = {
    "differential_attention": Paper(
        differential_attention, differential_attention_reference, differential_attention_inputs
    ),
    "forgetting_attention": Paper(forgetting_attention, forgetting_attention_reference, forgetting_attention_inputs),
    "max_sim": Paper(max_sim, max_sim_reference, max_sim_inputs),
    "siglip_loss": Paper(siglip_loss, siglip_loss_reference, siglip_loss_inputs),
    "distillation_loss": Paper(distillation_loss, distillation_loss_reference, distillation_loss_inputs),
    "grpo_loss": Paper(grpo_loss, grpo_loss_reference, grpo_loss_inputs),
    "normed_rotary": Paper(normed_rotary, normed_rotary_reference, normed_rotary_inputs),
    "triangle_multiplication": Paper(
        triangle_multiplication, triangle_multiplication_reference, triangle_multiplication_inputs
    ),
    "chebyshev_kan": Paper(chebyshev_kan, chebyshev_kan_reference, chebyshev_kan_inputs),
    "graph_attention": Paper(graph_attention, graph_attention_reference, graph_attention_inputs),
}
