"""`hetrun.torch`'s offload on SmolLM2: its memory, its time, and its results."""

import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import ROOT, WORK, Bench, Command
from huggingface_hub import snapshot_download
from python_sums import package_environment

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = {"plain": "PyTorch", "offload": "with offload", "accelerate": "Accelerate's disk offload"}
MEMORY_MAX = 0.35


@functools.cache
def model() -> str:
    return snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])


def trial(task: str, how: str, prefix: Command = ()) -> Any:
    pages = [(ROOT / "docs" / name).read_text() for name in ["gpus.md", "kmeans.md"]]
    (WORK / "pages.txt").write_text("".join(pages))
    python = os.environ.get("HETRUN_TEST_TORCH", sys.executable)
    command = [*prefix, python, ROOT / "bench/peers/smollm2.py", task, how, model(), "pages.txt"]
    # /tmp may be memory, where offloaded layers would not show in the process's own figure.
    env = package_environment() | {"TMPDIR": str(WORK), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    env["TRANSFORMERS_VERBOSITY"] = "error"
    return json.loads(subprocess.check_output(list(map(str, command)), env=env, cwd=WORK))


def medians(bench: Bench, name: str, trials: list[Any], tokens: str) -> tuple[float, float]:
    """Shows and returns the time, and the peak memory above the imports."""
    times_s = sorted(it["runs"][tokens]["seconds"] for it in trials)
    peak = statistics.median(it["runs"][tokens]["peak_bytes"] - it["import_bytes"] for it in trials)
    seconds, spread = statistics.median(times_s), f"{times_s[0]:.2f} to {times_s[-1]:.2f}"
    bench.show(
        f"{name}, {tokens} tokens at once", f"{seconds:.2f} s ({spread}), {peak / 1e6:.0f} MB"
    )
    return seconds, peak


def compare(
    bench: Bench, rounds: list[dict[str, Any]], tokens: str
) -> tuple[dict[str, float], dict[str, float]]:
    """Checks the losses and the memory, and returns each contender's time and memory."""
    seconds, peaks = {}, {}
    for how in rounds[0]:
        seconds[how], peaks[how] = medians(bench, NAMES[how], [it[how] for it in rounds], tokens)
    expected = rounds[0]["plain"]["runs"][tokens]["losses"]
    errors = [
        abs(loss / other - 1)
        for found in (it for one in rounds for it in one.values())
        for loss, other in zip(found["runs"][tokens]["losses"], expected, strict=True)
    ]
    bench.check("  difference of the losses, in millionths", max(errors) * 1e6, most=10)
    bench.check("  memory over PyTorch's", peaks["offload"] / peaks["plain"], most=MEMORY_MAX)
    return seconds, peaks


@contextlib.contextmanager
def cgroup(limit_bytes: int) -> Iterator[Command | None]:
    """The words that run a command in a new memory cgroup, if one can be made."""
    for parent, limit in [("memory", "memory.limit_in_bytes"), ("", "memory.max")]:
        folder = Path("/sys/fs/cgroup", parent, f"hetrun-bench-{os.getpid()}")
        if os.access(folder.parent / "cgroup.procs", os.W_OK):
            folder.mkdir()
            try:
                if (folder / limit).exists():
                    (folder / limit).write_text(str(limit_bytes))
                    yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(folder / "cgroup.procs")]
                    return
            finally:
                folder.rmdir()
    yield None


def run_limited(bench: Bench, task: str, plain: Any, tokens: str, peak_bytes: float) -> None:
    """A cgroup also counts the page cache, so the offloaded data must really go to the disk."""
    limit_bytes = int(plain["import_private_bytes"] + MEMORY_MAX * peak_bytes)
    name = f"with offload in a cgroup of {limit_bytes / 1e6:.0f} MB"
    with cgroup(limit_bytes) as prefix:
        if prefix is None:
            bench.show(name, "skipped: no cgroup can be made")
            return
        try:
            medians(bench, name, [trial(task, "offload", prefix)], tokens)
        except subprocess.CalledProcessError as failure:
            bench.show(name, f"MISSED: it ended with status {failure.returncode}")
            bench.missed.append(name)


def run_score(bench: Bench) -> None:
    rounds = [{how: trial("score", how) for how in NAMES} for _ in range(min(bench.repeats, 3))]
    plain = rounds[0]["plain"]
    bench.show("memory after the imports", f"{plain['import_bytes'] / 1e6:.0f} MB")
    for tokens in plain["runs"]:
        seconds, _ = compare(bench, rounds, tokens)
        bench.check("  speed over Accelerate's", seconds["accelerate"] / seconds["offload"], 1)


def run_train(bench: Bench) -> None:
    try:
        hows, repeats = ["plain", "offload"], min(bench.repeats, 2)
        rounds = [{how: trial("train", how) for how in hows} for _ in range(repeats)]
        [tokens] = rounds[0]["plain"]["runs"]
        seconds, peaks = compare(bench, rounds, tokens)
        bench.check("  time over PyTorch's", seconds["offload"] / seconds["plain"], most=1.25)
        error = max(it["offload"]["weight_error"] for it in rounds)
        bench.check("  difference of the weights, in millionths", error * 1e6, most=1)
        run_limited(bench, "train", rounds[0]["plain"], tokens, peaks["plain"])
    finally:
        (WORK / "weights.pt").unlink(missing_ok=True)
