"""Models with sinks or a soft cap default to eager attention. Ours gives its results, and yields it the weights."""

import pytest
import torch
import transformers
from test_model_attention import calls, train  # noqa: F401
from tiny_models import assert_near, assert_same_gradients, batch, counting_operators, pair

import tile_ops
from tile_dsl import TileError

pytestmark = pytest.mark.backends("cpu", "cuda")

SETTINGS = {
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.3, "query_pre_attn_scalar": 4},
    "llama": {},
}


def models(kind, device="cpu"):
    """Gemma 2 defaults to "sdpa" in some versions."""
    return pair(kind, device, **SETTINGS[kind], **({"attn_implementation": "eager"} if kind == "gemma2" else {}))


def test_a_model_keeps_its_results_whether_or_not_its_default_attention_has_the_cap():
    (reference, model), inputs = pair("gemma2", **SETTINGS["gemma2"]), batch()
    with counting_operators() as counts:
        assert_near(model(**inputs).logits, reference(**inputs).logits)
    assert counts["tile::attention"] == 2
    model.set_attn_implementation("tile")
    reference.set_attn_implementation("eager")
    assert_near(model(**inputs).logits, reference(**inputs).logits)


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma2"])
@pytest.mark.parametrize("padding", [None, "left", "right"])
def test_logits_and_gradients_match(kind, padding, device, calls):  # noqa: F811
    (reference, model), inputs = models(kind, device), batch(device, padding)
    with torch.no_grad():
        assert_near(model(**inputs).logits, reference(**inputs).logits)
    assert_near(train(model, inputs), train(reference, inputs))
    assert_same_gradients(model, reference)
    assert len(calls) == 4 and model.config._attn_implementation == "eager"
    if padding is None:  # no mask is read, and the first layer skips what is outside its window
        assert [(call[3], *call[11:13]) for call in calls[:2]] == [(None, 3, 0), (None, -1, 0)]


@pytest.mark.parametrize(("kind", "cache"), [("gpt_oss", "dynamic"), ("gpt_oss", "static"), ("gemma2", "static")])
def test_greedy_generation_gives_the_same_tokens(kind, cache, device):
    options = {"max_new_tokens": 3, "cache_implementation": cache, "disable_compile": True, "output_logits": True}
    inputs = {**batch(device, "left"), **options, "return_dict_in_generate": True}
    wanted, found = (model.generate(**inputs) for model in models(kind, device))
    assert torch.equal(found.sequences, wanted.sequences)
    assert_near(torch.stack(found.logits), torch.stack(wanted.logits))


def test_it_compiles_whole():
    (reference, model), inputs = models("gpt_oss"), batch(padding="left")
    with counting_operators() as counts:
        assert_near(train(torch.compile(model, backend="aot_eager", fullgraph=True), inputs), train(reference, inputs))
    assert_same_gradients(model, reference)
    assert counts["tile::attention"] >= 2


def test_whoever_asks_for_the_weights_gets_them():
    (reference, model), inputs, hooked = models("gemma2"), batch(), []
    with torch.no_grad():
        wanted = reference(**inputs, output_attentions=True).attentions
        assert_near(torch.stack(model(**inputs, output_attentions=True).attentions), torch.stack(wanted))
        model.config.output_attentions = True
        assert len(model(**inputs).attentions) == 2
        model.config.output_attentions = False
        model.model.layers[0].self_attn.register_forward_hook(lambda module, given, result: hooked.append(result[1]))
        with counting_operators() as counts:
            model(**inputs, output_hidden_states=True)
    assert_near(hooked[0], wanted[0])
    assert counts["tile::attention"] == 1 and "hook" in tile_ops.report(model).left["model.layers.0.self_attn"]


def test_sinks_are_never_dropped():
    (reference, model), inputs = models("gpt_oss"), batch()
    model.set_attn_implementation("tile")
    assert_near(model(**inputs).logits, reference(**inputs).logits)
    with pytest.raises(TileError, match="has sinks"):
        tile_ops.restore(model).set_attn_implementation("tile") or model(**inputs)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_continuous_batching_reads_pages_in_place(kind, device, calls):  # noqa: F811
    """Prompts are cut into chunks, which share steps with the tokens of those that are further on."""
    reference, model = models(kind, device)
    if not hasattr(transformers.ContinuousBatchingConfig(), "page_size"):
        pytest.skip("this transformers has an earlier paged cache")
    prompts = [torch.randint(2, 97, (length,)).tolist() for length in (3, 37, 18, 1)]
    generation = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(page_size=16, num_blocks=32, max_batch_tokens=24)
    results = model.generate_batch(prompts, generation, batching, progress_bar=False)
    for result in results.values():
        prompt = torch.tensor([result.prompt_ids], device=device)
        assert result.generated_tokens == reference.generate(prompt, max_new_tokens=5)[0, -5:].tolist()
    assert len(results) == 4 and any(len(call) == 17 and call[5] is not None for call in calls)
