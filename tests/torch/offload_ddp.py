"""One of two ranks. Trains under DistributedDataParallel, with and without offload."""

import contextlib
import sys

import hetrun
import offload_stand_in
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)


def build():
    torch.manual_seed(rank)  # DDP must give both ranks the first's weights
    layers = [nn.TransformerEncoderLayer(64, 2, 96, batch_first=True) for _ in range(4)]
    layers[3].linear1.weight = layers[0].linear1.weight
    return nn.Sequential(*layers, nn.Linear(64, 1)), layers


def train(offload, is_first=True, trains_head=True, **options):
    model, layers = build()
    model[-1].requires_grad_(trains_head)
    if offload and is_first:
        offload(layers)
    parallel = DistributedDataParallel(model, **options)
    if offload and not is_first:
        offload(layers)
    # With so large an epsilon, the order in which gradients are added does not show.
    optimiser = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    for _ in range(5):
        for context in (parallel.no_sync, contextlib.nullcontext):
            with context():
                parallel(torch.randn(4, 20, 64)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimiser.step()
        optimiser.zero_grad()
    return model.state_dict()


expected = train(None)
for options in [
    {},
    {"is_first": False},
    {"gradient_as_bucket_view": True},
    {"find_unused_parameters": True},
]:
    torch.testing.assert_close(train(hetrun.torch.offload, **options), expected)
torch.testing.assert_close(train(offload_stand_in.offload), expected)
frozen = [train(offload, trains_head=False) for offload in (offload_stand_in.offload, None)]
torch.testing.assert_close(*frozen)
with pytest.raises(ValueError, match="call offload first"):
    train(offload_stand_in.offload, is_first=False)
with pytest.raises(ValueError, match="find_unused_parameters"):
    train(offload_stand_in.offload, find_unused_parameters=True)

for is_first in (True, False):
    model, layers = build()
    with pytest.raises(ValueError, match="does not support FSDP"):
        if is_first:
            hetrun.torch.offload(layers)
        fully_shard(model)
        model(torch.randn(4, 20, 64)) if is_first else hetrun.torch.offload(layers)
torch.distributed.destroy_process_group()
