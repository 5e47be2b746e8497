"""Times Lloyd's algorithm in plain PyTorch: kmeans.py DEVICE RUNS

Reads rows.npy and start.npy, which stay on the device. Finds the centres after one iteration, and
the time of an iteration.
"""

import sys

import numpy as np
import torch
from timing import DEVICE, finish, median_s

torch.backends.cuda.matmul.allow_tf32 = False
rows, start = (torch.from_numpy(np.load(f"{name}.npy")).to(DEVICE) for name in ("rows", "start"))
centres = [start]


def iterate() -> None:
    last = centres[-1]
    labels = torch.addmm((last**2).sum(1), rows, last.T, alpha=-2).argmin(1)
    sizes = torch.bincount(labels, minlength=len(last)).clamp(min=1)
    centres.append(torch.zeros_like(last).index_add_(0, labels, rows) / sizes[:, None])


seconds = median_s(iterate, int(sys.argv[2]))
finish(seconds=seconds, centres=centres[1].flatten().tolist())
