"""Each app and the library beside an earlier commit of hetrun, on the same inputs."""

import statistics
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import gpt2
import kirchhoff
import kmeans
import library
import numpy as np
from common import HETRUN, ROOT, WORK, Bench, timed

SLOWDOWN_MAX = 1.03


def build(commit: str) -> Path:
    checkout = WORK / f"release-{commit}"
    if not checkout.exists():
        tree = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
        checkout.mkdir()
        subprocess.run(["tar", "-x", "-C", checkout], input=tree, check=True)
    packages = ["-p", "hetrun-cli", "-p", "hetrun-capi"]
    if not (checkout / "target" / "release" / "libhetrun_c.a").exists():
        subprocess.run(
            ["cargo", "build", "--release", "--locked", *packages], cwd=checkout, check=True
        )
    return checkout


def jobs(bench: Bench) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each job's name, its arguments, and those that only the present command gets."""
    yield "coulomb", bench.coulomb(points=128)[1:], []
    yield "ep", ["ep", "--class=B"], []

    kmeans.make_rows("float32", kmeans.CLUSTERS)
    yield "kmeans", kmeans.command(30)[1:], []

    kirchhoff.write_noise(kirchhoff.marine_line())
    image = ["--velocity=velocity.csv", f"--aperture={kirchhoff.APERTURE}", "-o", "hetrun.npy"]
    yield "kirchhoff", ["kirchhoff", "noise.sgy", *image], []

    random = np.random.default_rng(0)
    np.save(WORK / "charges.npy", random.normal(size=(20_000, 4)))
    np.save(WORK / "points.npy", random.normal(size=(100_000, 3)))
    term = ["kernel", str(ROOT / "examples" / "kernels" / "potential.c"), "-o", "hetrun.npy"]
    term += ["--input=charges.npy", "--targets=points.npy"]
    yield "kernel, f64", term, []
    # The first release had fast math by default.
    yield "kernel, f32, fast math", [*term, "--precision=f32"], ["--fast-math"]

    model = f"--model={gpt2.model()}"
    yield "gpt2 score", ["gpt2", "score", model, f"--text={gpt2.text(1024)}"], []


def compare(bench: Bench, then: Callable[[], float], now: Callable[[], float]) -> list[float]:
    """The median of each, and of their ratio. Each goes first in turn, after a run to warm up."""
    pairs = []
    for turn in range(bench.repeats + 1):
        pairs.append([then(), now()] if turn % 2 else [now(), then()][::-1])
    return [
        statistics.median(one) for one in zip(*([a, b, b / a] for a, b in pairs[1:]), strict=True)
    ]


def run(bench: Bench) -> None:
    checkout = build(bench.release)
    earlier = str(checkout / "target" / "release" / "hetrun")
    for name, words, own in jobs(bench):
        then = partial(timed, [earlier, *words, "--devices=cpu"])
        then_s, now_s, ratio = compare(
            bench, then, partial(timed, [HETRUN, *words, *own, "--devices=cpu"])
        )
        bench.check(f"{name}: {now_s:.2f} s over {then_s:.2f} s", ratio, most=SLOWDOWN_MAX)

    def tiny_call_us(program: str) -> float:
        return float(library.figures(program)[0]["hetrun"])

    calls = [partial(tiny_call_us, library.link("calls", place)) for place in [checkout, ROOT]]
    then_us, now_us, _ = compare(bench, *calls)
    bench.check(f"microseconds for a repeated tiny callback; {then_us:.1f} then", now_us, most=10)
