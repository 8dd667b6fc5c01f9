"""An accelerated model inside DDP and FSDP2, in a group of one process, and under context parallelism in two."""

import context_parallel
import pytest
import torch
import torch.distributed as dist
from tiny_models import (
    VOCABULARY,
    assert_near,
    assert_same_gradients,
    batch,
    counting_matmuls,
    counting_operators,
    tiny,
)
from torch.distributed.fsdp import FSDPModule, fully_shard

import tile_ops
from tile_dsl import TileError


@pytest.fixture(scope="module", autouse=True)
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def trained_reference():
    reference, model, tokens = tiny().train(), tiny().train(), batch()["input_ids"]
    model.load_state_dict(reference.state_dict())
    wanted = reference(tokens, labels=tokens)
    wanted.loss.backward()
    return reference, wanted, model, tokens


@pytest.mark.parametrize("searches", [False, True])
def test_ddp_gets_every_gradient(searches):
    reference, wanted, model, tokens = trained_reference()
    wrapped = torch.nn.parallel.DistributedDataParallel(tile_ops.accelerate(model), find_unused_parameters=searches)
    with counting_matmuls() as widths:
        output = wrapped(tokens, labels=tokens)
        output.loss.backward()
    assert VOCABULARY not in widths
    assert_near(output.logits, wanted.logits)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("first", ["accelerate", "shard"])
def test_fsdp_keeps_its_class_and_the_fusions(first):
    reference, _, model, tokens = trained_reference()
    if first == "accelerate":
        tile_ops.accelerate(model)
    mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    tile_ops.accelerate(model)(tokens, labels=tokens).loss.backward()
    model.zero_grad()
    with counting_operators() as counts:
        output = model(tokens, labels=tokens)
    with counting_matmuls() as widths:
        output.loss.backward()
    assert VOCABULARY not in widths
    assert (counts["tile::_gated_mlp"], counts["tile::linear_cross_entropy"], counts["tile::linear_add"]) == (2, 1, 2)
    for found, wanted in zip(model.parameters(), reference.parameters(), strict=True):
        assert_near(found.grad.full_tensor(), wanted.grad, 1e-4)
    with pytest.raises(TileError, match="were not stored"):
        output.logits.sum()
    assert isinstance(tile_ops.restore(model), FSDPModule) and tile_ops.report(model).replaced == {}
    assert type(model(tokens, labels=tokens).logits) is torch.Tensor


def test_context_parallel_ranks_attend_to_each_others_shards(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(context_parallel.run, (tmp_path,), nprocs=2)
