"""Fits a line with DistributedDataParallel. It is written for torchrun, and knows no more.

mpirun -np 3 hetrun exec --devices cpu:1,cpu:1 -- python3 examples/pytorch/train.py
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEPS = 200
SNAPSHOT = Path("snapshot.pt")


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, first = torch.nn.Linear(1, 1), 0
    if SNAPSHOT.exists():
        state, first = torch.load(SNAPSHOT)
        model.load_state_dict(state)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.05)
    for step in range(first, STEPS):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        x = torch.randn(32, 1)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(parallel(x), 3 * x + 2).backward()
        optimizer.step()
        if dist.get_rank() == 0 and step % 10 == 9:
            torch.save((model.state_dict(), step + 1), "snapshot.tmp")
            os.replace("snapshot.tmp", SNAPSHOT)
        # A real step would take a while.
        time.sleep(0.01)
    if dist.get_rank() == 0:
        sys.stdout.write(
            f"from step {first}: y = {model.weight.item():.3f} x + {model.bias.item():.3f}\n"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
