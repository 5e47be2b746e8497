"""A DDP script with all that a resume can get wrong. It prints each worker's losses at the end."""

import argparse
import json
import os
import random
import signal
import time

import hetrun
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=160)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--step-s", type=float, default=0)
parser.add_argument("--kill-at", type=int)
parser.add_argument("--copy-at", type=int, help="a step that is copied even if no copy is due")
parser.add_argument("--slow-starts", type=int, help="how many starts keep to --step-s")
options = parser.parse_args()


class Noisy(Dataset):
    def __len__(self):
        return 128

    def __getitem__(self, index):
        return torch.arange(8.0).mul(index).sin() + np.random.normal() + random.random()


dist.init_process_group("gloo")
rank = dist.get_rank()
for seed in (torch.manual_seed, np.random.seed, random.seed):
    seed(rank)
if options.slow_starts:
    with open(f"starts{rank}", "a") as file:
        file.write(".")
        options.step_s *= file.tell() <= options.slow_starts
width = options.width
layers = [nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, width)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Linear(width, 8)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
loader = DataLoader(Noisy(), batch_size=4, sampler=DistributedSampler(Noisy()))
losses = []

checkpoint = hetrun.torch.Checkpoint(
    model=model, optimizer=optimizer, scheduler=scheduler, losses=losses
)
is_first = True
for step, batch in checkpoint.batches(loader, options.epochs):
    if is_first and rank == 0:
        print("first step", step)
    is_first = False
    loss = (model(batch) - batch).square().mean()
    loss.backward()
    if step % 2:
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    losses.append(loss.item())
    time.sleep(options.step_s)
    if step + 1 == options.copy_at:
        checkpoint.save(step + 1, force=True)
    if (step, rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (options.kill_at, 1, "0"):
        os.kill(os.getpid(), signal.SIGKILL)

with open(f"losses{rank}.json", "w") as file:
    json.dump(losses, file)
dist.destroy_process_group()
