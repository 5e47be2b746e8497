"""GPT-2 in PyTorch and transformers, in float32. Prints its loss and its time without start-up.

gpt2_torch.py score|accelerate|train MODEL TEXT WINDOWS_AT_ONCE
"""

import json
import statistics
import sys
import tempfile
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT = 128
BATCH = 8
STEPS = 4


def total_loss(model: Any, windows: Any) -> Any:
    logits = model(windows[:, :-1], use_cache=False).logits
    targets = windows[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets, reduction="sum")


def score(model: Any, tokens: Any, at_once: int) -> tuple[float, float]:
    windows = tokens.view(-1, CONTEXT)
    started = time.perf_counter()
    with torch.inference_mode():
        loss = sum(total_loss(model, part).item() for part in windows.split(at_once))
    return loss / windows[:, 1:].numel(), time.perf_counter() - started


def train(model: Any, tokens: Any, at_once: int) -> tuple[float, float]:
    """The last loss, and the median time of the steps after the first."""
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0, fused=True)
    times_s = []
    for batch in tokens.view(-1, CONTEXT).split(BATCH)[:STEPS]:
        started, loss = time.perf_counter(), 0.0
        optimiser.zero_grad()
        for part in batch.split(at_once):
            own = total_loss(model, part) / batch[:, 1:].numel()
            own.backward()
            loss += own.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        times_s.append(time.perf_counter() - started)
    return loss, statistics.median(times_s[1:])


def main() -> None:
    task, folder, path, at_once = sys.argv[1:]
    with open(path, encoding="utf-8") as file:
        tokens = torch.tensor(AutoTokenizer.from_pretrained(folder)(file.read()).input_ids)
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        on_disk = {
            "device_map": {"transformer": "disk", "lm_head": "disk"},
            "offload_folder": scratch,
        }
        model = AutoModelForCausalLM.from_pretrained(
            folder, **(on_disk if task == "accelerate" else {})
        )
        loss, seconds = (train if task == "train" else score)(model.eval(), tokens, int(at_once))
    print(json.dumps({"loss": loss, "seconds": seconds}))


if __name__ == "__main__":
    main()
