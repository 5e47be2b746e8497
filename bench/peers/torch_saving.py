"""Saves 1 GB of weights in turns with `torch.save` and with `Checkpoint`, and prints the times."""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import hetrun
import torch

IDLE_CALLS = 1000

model = torch.nn.Sequential(*(torch.nn.Linear(1000, 1000, bias=False) for _ in range(250)))
checkpoint = hetrun.torch.Checkpoint(model=model)
checkpoint.restore()


def timed(work: Callable[[], None]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def save_plainly() -> None:
    with open("plain.pt", "wb") as file:
        torch.save(model.state_dict(), file)
        file.flush()
        os.fsync(file.fileno())


plain_s, copies_s, idle_s, step = [], [], [], 0
for repeat in range(1, int(sys.argv[1]) + 1):
    plain_s.append(timed(save_plainly))
    os.remove("plain.pt")
    copies_s.append(timed(partial(checkpoint.save, step := step + 1, force=True)))
    calls_s = [timed(partial(checkpoint.save, step := step + 1)) for _ in range(IDLE_CALLS)]
    idle_s.append(sum(calls_s) / IDLE_CALLS)
    # The agent's write must not slow down the next torch.save.
    while Path("events.jsonl").read_text().count("state_written") < repeat:
        time.sleep(0.05)
found = {"torch.save and fsync": plain_s, "Checkpoint": copies_s, "a call with no copy": idle_s}
print(json.dumps(found))
