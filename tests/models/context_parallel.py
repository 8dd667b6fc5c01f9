"""One rank of a training step under torch's `context_parallel`, against the whole sequence on the untouched model."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from tiny_models import LENGTH, assert_near, assert_same_gradients, batch, pair
from torch.distributed.nn.functional import all_reduce
from torch.distributed.tensor.experimental import _attention, context_parallel


def attend_across_ranks(sdpa):
    """torch's ring attention has only GPU kernels, so this is put where it puts that."""

    def attend(query, key, value, attn_mask, is_causal, **options):
        before = dist.get_rank() * LENGTH // 2
        key, value = all_reduce(F.pad(torch.stack((key, value)), (0, 0, before, LENGTH // 2 - before)))
        seen = torch.arange(LENGTH) <= torch.arange(LENGTH).chunk(2)[dist.get_rank()][:, None]
        return sdpa(query, key, value, seen, **options)

    return attend


def run(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    (reference, model), tokens = pair(use_cache=False), batch()["input_ids"]
    wanted = reference.train()(tokens, labels=tokens)
    wanted.loss.backward()
    count, targets = tokens[:, 1:].numel(), F.pad(tokens[:, 1:], (0, 1), value=-100)
    buffers, sdpa = [tokens, targets, torch.arange(LENGTH).repeat(2, 1)], F.scaled_dot_product_attention
    _attention._cp_options.enable_load_balance = False
    with context_parallel(dist.device_mesh.init_device_mesh("cpu", (2,)), buffers=buffers, buffer_seq_dims=[1] * 3):
        theirs = F.scaled_dot_product_attention
        assert theirs is not sdpa and model.config._attn_implementation == "sdpa"  # as `Trainer` requires
        F.scaled_dot_product_attention = attend_across_ranks(sdpa)
        found = model.train()(tokens, None, buffers[2], labels=tokens, shift_labels=targets, num_items_in_batch=count)
        found.loss.backward()
        F.scaled_dot_product_attention = theirs
    assert_near(found.logits, wanted.logits.chunk(2, 1)[rank])
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    assert_same_gradients(model, reference)
    dist.destroy_process_group()
