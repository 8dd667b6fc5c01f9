"""An accelerated model under torch.compile, and in a CUDA graph."""

import functools

import pytest
import torch
import transformers
from tiny_models import LENGTH, assert_near, assert_same_gradients, batch, pair, tiny

import tile_ops

pytestmark = pytest.mark.backends("cpu", "cuda")


def compiled(model):
    """The model as one graph, and the list that gets the names of its tile operators."""
    names = []

    def backend(graph, inputs):
        names.extend(str(node.target) for node in graph.graph.nodes if str(node.target).startswith("tile."))
        return graph

    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True), names


@pytest.mark.parametrize(("kind", "case"), [("llama", "packed"), ("gpt2", "padded")])
def test_a_training_step_is_one_graph(kind, case, device):
    reference, model = pair(kind, device, num_hidden_layers=1)
    inputs = batch(device, "left" if case == "padded" else None)
    inputs |= {"labels": inputs["input_ids"], "use_cache": False}
    if case == "packed":
        inputs["position_ids"] = torch.arange(LENGTH, device=device)[None] % 7
    function, names = compiled(model.train())
    wanted, found = reference.train()(**inputs), function(**inputs)
    assert_near(found.logits[:, :-1], wanted.logits[:, :-1])
    assert torch.allclose(found.logits, wanted.logits, atol=1e-3) and found.logits.shape == wanted.logits.shape
    (wanted.loss + found.loss).backward()
    assert_same_gradients(model, reference)
    fused = (
        {"tile.qkv_linear.default", "tile.linear_add.default", "tile._gated_mlp.default"} if kind == "llama" else set()
    )
    assert {"tile.attention.default", "tile.linear_cross_entropy", *fused} <= set(names)


def test_quantised_generation_with_a_static_cache_is_one_graph_for_every_step(device):
    model = tiny("llama", device, torch.float16 if device == "cuda" else torch.float32, num_hidden_layers=1)
    model, inputs = tile_ops.accelerate(model, quantize="int4", group_size=32), batch(device, "left")
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    wanted = model.generate(**inputs, **options)
    step, names = compiled(model.forward)
    whole = model.forward
    model.forward = functools.wraps(whole)(
        lambda **given: (step if given["input_ids"].shape[1] == 1 else whole)(**given)
    )
    found = model.generate(**inputs, **options, cache_implementation="static", disable_compile=True)
    assert_near(torch.stack(found.logits), torch.stack(wanted.logits), 1e-2 if device == "cuda" else 2e-5)
    assert names.count("tile.attention_with_cache.default") == 1


@pytest.mark.backends("cuda")
def test_a_cuda_graph_follows_the_cache_and_the_padding(device):
    (reference, model), inputs = pair("llama", device), batch(device, "left")
    tokens, mask = inputs["input_ids"], torch.nn.functional.pad(inputs["attention_mask"], (0, 32 - LENGTH))
    cache, graph, token = transformers.StaticCache(model.config, 32), torch.cuda.CUDAGraph(), tokens[:, 8:9].clone()
    with torch.no_grad():
        wanted = reference(**inputs).logits
        model(tokens[:, :8], mask[:, :8], None, cache)
        model(token, mask, None, cache)
        mask[:, 9:] = 0
        with torch.cuda.graph(graph):
            logits = model(token, mask, None, cache).logits
    for position in range(9, LENGTH):
        token.copy_(tokens[:, position, None])
        mask[:, position] = 1
        graph.replay()
        assert_near(logits[:, 0], wanted[:, position])
