"""What `tile_ops.compat` assumes of torch and transformers. A failure here names what a new release has changed."""

import ast
import functools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_models import WIDTH, batch, tiny
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import tile_ops
from tile_dsl import TileError
from tile_ops.compat import functions, torch_internals, traced_overrides, transformers_internals
from tile_ops.compat.checkpointing import as_in_forward
from tile_ops.compat.lazy_tensor import LazyTensor
from tile_ops.models.torch_nn import fusing
from tile_ops.ops.gemm.arguments import TORCH_ACTIVATIONS


def dotted_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_private_names_of_torch_and_transformers_stay_in_compat():
    folders = [Path(tile_ops.__file__).with_name(name) for name in ("models", "compiler", "nn", "checkpoints")]
    names = {name for folder in folders for path in folder.rglob("*.py") for name in dotted_names(path)}
    theirs = [name.split(".") for name in names if name.startswith(("torch.", "transformers."))]
    assert theirs and [name for name in theirs if any(part[0] == "_" and part[-1] != "_" for part in name)] == []


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("is_global", [False, True])
def test_every_kind_of_hook_is_seen(kind, is_global):
    layer = nn.ReLU()
    holder, name = (nn.modules.module, f"module_{kind}") if is_global else (layer, kind)
    with getattr(holder, f"register_{name}_hook")(lambda *_: None):
        assert torch_internals.is_hooked(layer)
    assert not torch_internals.is_hooked(layer)


def test_a_parametrisation_hides_the_parameter_and_wraps_the_class():
    layer = nn.Linear(4, 4)
    assert torch_internals.stored_parameter(layer, "weight") is layer.weight
    nn.utils.parametrizations.weight_norm(layer)
    assert torch_internals.stored_parameter(layer, "weight") is None
    assert torch_internals.is_wrapper_class(type(layer)) and type(layer).__bases__[-1] is nn.Linear
    assert not torch_internals.is_wrapper_class(type(layer.parametrizations.weight))


def test_fsdp_wraps_the_class_and_makes_dtensors():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        layer = fully_shard(nn.Linear(4, 4), mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (1,)))
    finally:
        torch.distributed.destroy_process_group()
    assert torch_internals.is_wrapper_class(type(layer)) and type(layer).__bases__ == (FSDPModule, nn.Linear)
    assert torch_internals.is_dtensor(layer.weight)


def test_the_ordinary_tensor_classes_have_these_names():
    traced = torch_internals.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor
    classes = torch.Tensor, nn.Parameter, DTensor, AsyncCollectiveTensor, *traced
    assert {kind.__name__ for kind in classes} == set(torch_internals.ORDINARY_TENSORS)


def test_replicas_and_edits_are_told():
    layer, tensor = nn.ReLU(), torch.zeros(2)
    assert torch_internals.is_replica(layer._replicate_for_data_parallel()) and not torch_internals.is_replica(layer)
    assert torch_internals.version_of(tensor) != torch_internals.version_of(tensor.add_(1))
    with pytest.raises(RuntimeError, match="our message"):
        torch_internals.assert_async(torch.tensor(False), "our message")


def test_each_recomputation_gets_the_answers_of_its_own_checkpoint():
    counter, seen = iter(range(100)), {"outer": [], "inner": []}

    def inner(x):
        seen["inner"].append(as_in_forward("question", next(counter)))
        return x.sin()

    def outer(x):
        seen["outer"].append([as_in_forward("question", next(counter)) for _ in range(2)])
        return checkpoint(inner, x.sin(), use_reentrant=False)

    result = checkpoint(outer, torch.ones((), requires_grad=True), use_reentrant=False)
    for _ in range(2):
        result.backward(retain_graph=True)
    assert seen == {"outer": [[0, 1]] * 3, "inner": [2] * 3} and as_in_forward("question", -1) == -1


def test_what_takes_over_sdpa_is_seen():
    reasons = []
    with torch.device("cpu"):
        assert torch_internals.reason_to_call_sdpa() is None
    with BaseTorchFunctionMode():
        assert "BaseTorchFunctionMode" in torch_internals.reason_to_call_sdpa()
    torch.vmap(lambda x: (reasons.append(torch_internals.reason_to_call_sdpa()), x)[1])(torch.zeros(2))
    assert "torch.func" in reasons[0]


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_is_told_from_a_compile(strict):
    class Tells(nn.Module):
        def forward(self, x):
            return x + 1 if torch_internals.is_exporting() else x - 1

    x = torch.zeros(())
    assert torch.export.export(Tells(), (x,), strict=strict).module()(x) == 1
    assert torch.compile(Tells(), backend="eager", fullgraph=True)(x) == -1


def test_backward_says_which_nodes_it_will_run():
    early, seen = torch.ones((), requires_grad=True) * 2, []
    late = early.exp().exp()
    loss = late.sin()
    loss.register_hook(lambda _: seen.append(torch_internals.will_backward_run(early.grad_fn)))
    torch.autograd.grad(loss, late, retain_graph=True)
    loss.backward()
    assert seen == [False, True]


def test_symbolic_strides_are_ordered_without_a_guard():
    found = []

    def backend(graph, _):
        value = graph.graph.find_nodes(op="call_method", target="permute")[0].meta["example_value"]
        found.append((type(value), torch_internals.axes_by_stride(value)))
        return graph

    compiled = torch.compile(lambda x: x.permute(1, 2, 0), backend=backend, dynamic=True)
    for shape in ((2, 3, 4), (7, 6, 5)):
        compiled(torch.zeros(shape))
    assert found == [(torch_internals.FakeTensor, [2, 0, 1])]


def test_inductor_is_given_the_mode_and_the_options(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda *_, config_patches: config_patches)
    settings = torch_internals.compile_with_inductor(None, [], "reduce-overhead", {"debug": True})
    assert settings == {"triton.cudagraphs": True, "debug": True}


def test_a_lazy_tensor_is_computed_once_and_only_when_read():
    class Passes(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    made = []
    lazy = LazyTensor(lambda: (made.append(1), torch.ones(2, 3))[1], (2, 3), dtype=torch.float32, device="cpu")
    assert lazy.double().shape == (2, 3) and isinstance(Passes.apply(lazy), LazyTensor) and not made
    assert lazy.sum() == 6 and lazy.unsqueeze_(0).shape == (1, 2, 3) and made == [1]
    refusing = LazyTensor(lambda: torch.ones(2, 3), (2, 3), ("read-only", "do not"), dtype=torch.float32, device="cpu")
    with pytest.raises(TileError, match="read-only"):
        torch.add(torch.ones(3), 1, out=refusing[0])


def test_the_calls_that_dynamo_keeps_from_a_subclass_are_shown_to_it(monkeypatch):
    class Answers(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return kwargs["label_smoothing"] if function is F.cross_entropy else "asked"

    def calls(x, y):
        loss, ours = nn.CrossEntropyLoss(label_smoothing=0.5), x.as_subclass(Answers)
        return loss(ours, y), F.tanh(ours), torch.rand_like(ours), torch.is_tensor(ours), loss(x, y), F.tanh(x).sum()

    patched = {"UserDefinedClassVariable": "_call_cross_entropy_loss"}
    for holder, name in (patched | {"TorchInGraphFunctionVariable": "torch_function_override_enabled"}).items():
        monkeypatch.setattr(kind := getattr(traced_overrides, holder), name, getattr(kind, name))  # to be undone
    traced_overrides.show_every_call_to(Answers)
    x, y = torch.randn(2, 3), torch.tensor([1, 2])
    assert torch.compile(calls, backend="eager", fullgraph=True)(x, y) == calls(x, y)


@pytest.mark.parametrize(("sizes", "projections"), [({}, 3), ({"kdim": 4, "vdim": 4}, 4)])
def test_torchs_attention_layer_calls_its_operators_by_these_names(sizes, projections, monkeypatch):
    calls = []
    spies = {
        name: lambda *given, name=name: (calls.append(name), getattr(F, name)(*given))[1]
        for name in ("linear", "scaled_dot_product_attention")
    }
    layer, query, memory = nn.MultiheadAttention(8, 2, **sizes), torch.randn(3, 1, 8), torch.randn(5, 1, 8)
    arguments = query, *[memory[..., : layer.kdim]] * 2, None, False
    wanted = layer(*arguments)[0]
    monkeypatch.setattr(F, "multi_head_attention_forward", functions.multi_head_attention_with(**spies))
    assert torch.equal(layer(*arguments)[0], wanted)
    assert (calls.count("linear"), calls.count("scaled_dot_product_attention")) == (projections, 1)


def test_a_copy_has_our_globals_inside_its_decorators_until_one_is_patched(monkeypatch):
    def decorated(function):
        return functools.wraps(function)(lambda: ("decorated", function()))

    original = decorated(lambda: WIDTH)
    copy = functions.with_globals(original, {"WIDTH": "ours"})
    assert (copy(), original()) == (("decorated", "ours"), ("decorated", WIDTH))
    monkeypatch.setitem(globals(), "WIDTH", "patched")
    assert copy() == ("decorated", "patched")


def test_transformers_finds_attention_and_masks_in_global_tables():
    model, seen = tiny(), []
    assert transformers_internals.chosen_attention(module := model.model.layers[0].self_attn) == "sdpa"

    def attend(*given, **named):
        seen.append("attention")
        return sdpa_attention_forward(*given, **named)

    table = functions.Redirected(ALL_ATTENTION_FUNCTIONS, sdpa_attention_forward, attend)
    forward = functions.with_globals(type(module).forward, {"ALL_ATTENTION_FUNCTIONS": table})
    module.forward = functools.partial(forward, module)
    model(**batch())
    table = functions.Redirected(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, masking_utils.sdpa_mask, dict)
    create = functions.with_globals(masking_utils.create_causal_mask, {"ALL_MASK_ATTENTION_FUNCTIONS": table})
    given = create(model.config, torch.zeros(1, 3, WIDTH), None, None)
    assert seen == ["attention"] and given["mask_function"] is masking_utils.causal_mask_function
    assert {"attention_mask", "q_offset", "kv_offset", "config", "use_vmap"} <= set(given)


@pytest.mark.parametrize("change", [{}, {"loss_type": "ForMaskedLM"}, {"loss_type": None}, {"loss_function": print}])
def test_the_loss_is_the_one_that_the_model_would_use(change):
    model = tiny()
    for name, value in change.items():
        setattr(model, name, value)
    assert transformers_internals.loss_of(model) is model.loss_function


def test_an_untied_weight_is_not_tied_again():
    model = tiny()
    model.lm_head.weight = own = nn.Parameter(model.lm_head.weight.clone())
    assert not transformers_internals.untie(model, {"model.norm.weight"})
    assert transformers_internals.untie(model, {"lm_head.weight"})
    model.tie_weights()
    assert model.lm_head.weight is own


@pytest.mark.parametrize("converts", [False, True])
def test_keys_are_converted_as_transformers_does_it(converts, tmp_path):
    """NomicBERT's files hold the three projections of attention as one."""
    from safetensors.torch import load_file

    config = transformers.NomicBertConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=1, vocab_size=8)
    model = transformers.NomicBertModel(config)
    transformers_internals.save_unconverted(model, set() if converts else set(model.state_dict()))
    model.save_pretrained(tmp_path)
    saved = [*load_file(tmp_path / "model.safetensors")]
    *found, unknown = transformers_internals.loaded_keys(model, [*saved, "unknown"])
    assert (set(saved) != set(model.state_dict())) == any(is_converted for _, is_converted in found) == converts
    assert {key for key, _ in found} <= set(model.state_dict()) and unknown == (None, False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("attribute", ["_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"])
def test_the_dtypes_of_a_loaded_model_are_foreseen(attribute, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, attribute, ["up_proj"])
    tiny().save_pretrained(tmp_path)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    for key, weight in model.named_parameters():
        assert transformers_internals.loaded_dtype(model, key, dtype) == weight.dtype, key


@pytest.mark.parametrize("name", ["gelu", "gelu_accurate", "gelu_new", "gelu_pytorch_tanh", "relu", "silu"])
def test_the_activations_of_transformers_compute_what_their_names_are_taken_for(name):
    activation, x = transformers.activations.ACT2FN[name], torch.linspace(-4, 4, 99)
    torch.testing.assert_close(TORCH_ACTIVATIONS[fusing.kind_of(activation)](x), activation(x))
