"""SmolLM2 in float32 on the CPU. Prints its losses, its times and its peak memory as JSON.

smollm2.py score|train plain|offload|accelerate MODEL TEXT

A plain training run leaves its weights in weights.pt, and a later one compares its own with them.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, LlamaForCausalLM

CONTEXT = 256
SCORED_WINDOWS = 8
SCORED_AT_ONCE = [1, 4]
BATCH = 4
STEPS = 5


def status_bytes(name: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])


def load(how: str, folder: str, scratch: str) -> Any:
    if how == "offload":
        import hetrun

        return hetrun.torch.from_pretrained(folder, dtype=torch.float32)
    on_disk = {"device_map": {"model": "disk", "lm_head": "disk"}, "offload_folder": scratch}
    options = on_disk if how == "accelerate" else {}
    return LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def loss_of(model: Any, windows: Any) -> Any:
    return model(windows, labels=windows, use_cache=False).loss


def finding(losses: list[float], seconds: float) -> dict[str, Any]:
    return {"losses": losses, "seconds": seconds, "peak_bytes": status_bytes("VmHWM")}


def score(model: Any, windows: Any, at_once: int) -> dict[str, Any]:
    started = time.perf_counter()
    with torch.no_grad():
        losses = [loss_of(model, part).item() for part in windows[:SCORED_WINDOWS].split(at_once)]
    return finding(losses, time.perf_counter() - started)


def train(model: Any, windows: Any) -> dict[str, Any]:
    """Its time is the median of the steps after the first."""
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4)
    losses, times_s = [], []
    for batch in windows.split(BATCH)[:STEPS]:
        started = time.perf_counter()
        loss = loss_of(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times_s.append(time.perf_counter() - started)
    return finding(losses, statistics.median(times_s[1:]))


def main() -> None:
    task, how, folder, path = sys.argv[1:]
    text = Path(path).read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(folder)(text).input_ids[: STEPS * BATCH * CONTEXT]
    windows = torch.tensor(tokens).view(-1, CONTEXT)
    result: dict[str, Any] = {
        "import_bytes": status_bytes("VmRSS"),
        "import_private_bytes": status_bytes("RssAnon"),
    }
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        model = load(how, folder, scratch)
        if task == "score":
            # The peak only rises, so the smaller batches come first.
            runs = {count * CONTEXT: score(model, windows, count) for count in SCORED_AT_ONCE}
        else:
            runs = {BATCH * CONTEXT: train(model, windows)}
    if task == "train" and how == "plain":
        torch.save(model.state_dict(), "weights.pt")
    elif task == "train":
        expected = torch.load("weights.pt", mmap=True)
        errors = [(own - expected[name]).abs().max() for name, own in model.state_dict().items()]
        result["weight_error"] = torch.stack(errors).max().item()
    print(json.dumps(result | {"runs": runs}))


if __name__ == "__main__":
    main()
