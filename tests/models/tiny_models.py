"""Small models with random weights. They have the same sizes, so that the tests share kernels."""

import copy
from collections import Counter
from contextlib import contextmanager

import torch
import transformers

import tile_ops

WIDTH, HEADS, VOCABULARY, LENGTH = 64, 4, 97, 12
_LLAMA_SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 2,
    "head_dim": WIDTH // HEADS,
    "num_hidden_layers": 2,
}
_GPT2_SIZES = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": 2, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}


def tiny(kind="llama", device="cpu", dtype=torch.float32, **changes):
    """Its weights are large enough for attention to matter, and no bias or norm is left at its default."""
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    settings = {**(_GPT2_SIZES if kind == "gpt2" else _LLAMA_SIZES), **tokens, "tie_word_embeddings": True, **changes}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
    return model.to(device, dtype).eval()


def pair(*args, **changes):
    """A model, and an accelerated copy."""
    model = tiny(*args, **changes)
    return model, tile_ops.accelerate(copy.deepcopy(model))


def batch(device="cpu", padding=None):
    tokens = torch.randint(2, VOCABULARY, (2, LENGTH), device=device)
    if padding is None:
        return {"input_ids": tokens}
    mask = torch.ones_like(tokens)
    mask[0, {"left": slice(0, 5), "right": slice(-5, None)}[padding]] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def assert_near(actual, expected, tolerance=2e-5):
    """The tolerance is a share of the largest value."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def assert_same_gradients(model, reference, tolerance=1e-4):
    wanted = dict(reference.named_parameters())
    for name, parameter in model.named_parameters():
        assert (parameter.grad is None) == (wanted[name].grad is None), name
        if parameter.grad is not None:
            assert_near(parameter.grad, wanted[name].grad, tolerance)


@contextmanager
def counting_operators():
    """Counts the outermost calls of each operator, by the profiler."""
    counts = Counter()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield counts
    for event in profile.events():
        parent = event.cpu_parent
        while parent is not None and not parent.name.startswith("tile::"):
            parent = parent.cpu_parent
        counts[event.name] += parent is None


@contextmanager
def counting_matmuls():
    """The output width of each projection that is not part of another operator, such as the fused loss."""
    widths = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        yield widths
    for event in profile.events():
        parent = event.cpu_parent
        while parent is not None and not parent.name.startswith("tile::"):
            parent = parent.cpu_parent
        if event.name in ("tile::linear", "tile::linear_add") and parent is None:
            widths.append(event.input_shapes[1][0])
