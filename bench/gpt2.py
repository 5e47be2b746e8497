"""`gpt2` beside PyTorch and Accelerate, and what offload costs and saves."""

import contextlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from common import HETRUN, ROOT, WORK, Bench, Command, events, finish, report, start
from huggingface_hub import snapshot_download
from overhead import family
from tokenizers import Tokenizer

OFFLOAD = "--enable-tensor-offload"
# Room for the model, its sums and its optimiser, but not to keep activations too.
TIGHT = "--memory-limit=5gb"
# The peers' fastest number of windows at once, of 2, 4, 8 and 16.
AT_ONCE = 4
REPEATS_MAX = 3


@dataclass
class Run:
    loss: float
    seconds: float
    peak_bytes: float
    wall_s: float


@cache
def model(name: str = "openai-community/gpt2") -> Path:
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(snapshot_download(name, allow_patterns=files))


def text(tokens: int) -> str:
    """A file of just so many tokens, made of the manual."""
    tokenizer = Tokenizer.from_file(str(model() / "tokenizer.json"))
    words = " ".join(path.read_text() for path in sorted((ROOT / "docs").glob("*.md"))).split()
    content = " ".join(word for word in words if word.isascii())
    (WORK / "text.txt").write_text(content[: tokenizer.encode(content).offsets[tokens - 1][1]])
    return "text.txt"


def note_peaks(pid: int, peaks: dict[int, int]) -> None:
    """Notes the peak RSS of a process and of all below it."""
    with contextlib.suppress(OSError, IndexError):
        for member in family(pid):
            status = Path(f"/proc/{member}/status").read_text()
            peaks[member] = 1024 * int(status.split("VmHWM:")[1].split()[0])


def watch(command: Command, is_cold: bool = False) -> tuple[int, float]:
    """The sum of its processes' peaks, and its time. A cold model is evicted ten times a second."""
    peaks: dict[int, int] = {}
    with (model() / "model.safetensors").open("rb") as weights:
        evict = partial(os.posix_fadvise, weights.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while not is_cold and weights.read(1 << 24):
            pass
        if is_cold:
            evict()
        started, job = time.perf_counter(), start(command)
        while job.poll() is None:
            note_peaks(job.pid, peaks)
            if is_cold:
                evict()
            time.sleep(0.1)
    finish(job)
    return sum(peaks.values()), time.perf_counter() - started


def ours(task: str, path: str, *options: str, is_cold: bool = False) -> Run:
    files = [
        "--model",
        str(model()),
        "--text",
        path,
        "--report=report.json",
        "--events=events.jsonl",
    ]
    steps = ["--steps=4", "-o", "trained", "--overwrite"] if task == "train" else []
    watched = watch([HETRUN, "gpt2", task, *files, *steps, "--devices=cpu", *options], is_cold)
    result = report()["result"]
    if task == "score":
        return Run(result["loss"], report()["compute_s"], *watched)
    # The last step also writes the model.
    ends = [event["time"] for event in events("round_finished")]
    return Run(result["losses"][-1], (ends[2] - ends[0]) / 2, *watched)


def theirs(task: str, path: str) -> Run:
    script = str(ROOT / "bench" / "peers" / "gpt2_torch.py")
    watched = watch([sys.executable, script, task, str(model()), path, str(AT_ONCE)])
    result = json.loads((WORK / "log.txt").read_text().splitlines()[-1])
    return Run(result["loss"], result["seconds"], *watched)


def compare(bench: Bench, trials: Mapping[str, Callable[[], Run]]) -> list[Run]:
    """Each trial's medians. They take turns, and must agree on the loss."""
    rounds = [
        [trial() for trial in trials.values()] for _ in range(min(bench.repeats, REPEATS_MAX))
    ]
    medians = []
    for name, runs in zip(trials, zip(*rounds, strict=True), strict=True):
        columns = zip(*(vars(run).values() for run in runs), strict=True)
        run, times_s = Run(*map(statistics.median, columns)), sorted(run.seconds for run in runs)
        spread = f"{times_s[0]:.2f} to {times_s[-1]:.2f}"
        whole = f"{run.peak_bytes / 1e6:.0f} MB; {run.wall_s:.1f} s in all"
        bench.show(name, f"{run.seconds:.2f} s ({spread}), {whole}")
        medians.append(run)
        if abs(run.loss / medians[0].loss - 1) > 1e-3:
            raise SystemExit(f"the losses differ: {medians}")
    return medians


def run_score(bench: Bench) -> None:
    path = text(4096)
    trials = {
        "hetrun": partial(ours, "score", path),
        "hetrun with offload": partial(ours, "score", path, OFFLOAD),
        "PyTorch": partial(theirs, "score", path),
        "Accelerate's disk offload": partial(theirs, "accelerate", path),
    }
    plain, offload, pytorch, accelerate = compare(bench, trials)
    file_bytes = (model() / "model.safetensors").stat().st_size
    bench.check("speed over PyTorch's", pytorch.seconds / plain.seconds, 1)
    bench.check("with offload: speed over Accelerate's", accelerate.seconds / offload.seconds, 1.2)
    bench.check("memory over Accelerate's", offload.peak_bytes / accelerate.peak_bytes, most=1)
    bench.check("memory over the model file's size", offload.peak_bytes / file_bytes, most=0.4)


def run_train(bench: Bench) -> None:
    path = text(4096)
    trials = {
        "a step of hetrun": partial(ours, "train", path),
        "a step of hetrun with no room for activations": partial(ours, "train", path, TIGHT),
        "a step of hetrun with offload": partial(ours, "train", path, OFFLOAD),
        "a step of PyTorch": partial(theirs, "train", path),
    }
    plain, tight, offload, pytorch = compare(bench, trials)
    bench.check("speed over PyTorch's", pytorch.seconds / plain.seconds, 1)
    bench.check("time with offload over that without", offload.seconds / plain.seconds, most=1.03)
    # Both of these compute the activations again, so they differ only in the copies.
    bench.show("the same, with no room for activations", f"{offload.seconds / tight.seconds:.3f}")


def run_cold(bench: Bench) -> None:
    job = partial(ours, "score", text(8192), is_cold=True)
    plain, offload = compare(bench, {"resident": job, "with offload": partial(job, OFFLOAD)})
    figures = report()["devices"][0]["offload"]
    bench.show("copies; waiting for them", f"{figures['copy_s']:.2f} s; {figures['stall_s']:.2f} s")
    bench.check("time with offload over that without", offload.seconds / plain.seconds, most=1.03)
