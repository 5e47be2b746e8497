"""What the PyTorch peers share: their device, their clock and their findings."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch

DEVICE = torch.device(sys.argv[1])
IS_CUDA = DEVICE.type == "cuda"
if IS_CUDA and not torch.cuda.is_available():
    sys.exit(f"PyTorch {torch.__version__} finds no GPU; install a build for CUDA")


def now() -> float:
    if IS_CUDA:
        torch.cuda.synchronize(DEVICE)
    return time.perf_counter()


def median_s(work: Callable[[], object], runs: int) -> float:
    """The median time of so many runs, after one that warms up."""
    times = []
    for _ in range(1 + runs):
        started = now()
        work()
        times.append(now() - started)
    return statistics.median(times[1:])


def finish(**findings: object) -> NoReturn:
    Path("peer.json").write_text(json.dumps(findings))
    sys.exit()
