"""Sums from Python: a regression beside KeOps, a repeated small call, and a first call."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from common import ROOT, WORK, Bench, interleave

SCRIPT = ROOT / "bench" / "peers" / "python_calls.py"


def package_environment() -> dict[str, str]:
    """The variables with which a script imports the checkout's package and its release build."""
    folder = WORK / "package" / "hetrun"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "runtime" / "python" / "hetrun", folder)
    (folder / "_native.abi3.so").symlink_to(ROOT / "target" / "release" / "libhetrun_python.so")
    return {**os.environ, "PYTHONPATH": str(folder.parent)}


def run(bench: Bench) -> None:
    # By default KeOps compiles for the oldest CPUs.
    keops = {"CXXFLAGS": "-march=native", "KEOPS_CACHE_FOLDER": str(WORK / "keops")}
    env = {**keops, "KEOPS_VERBOSE": "0", "PYKEOPS_VERBOSE": "0", **package_environment()}

    def measure(*words: str, **variables: str) -> Any:
        printed = subprocess.check_output(
            [sys.executable, SCRIPT, *words], env=env | variables, cwd=WORK
        )
        return json.loads(printed.splitlines()[-1])

    for real in ["float64", "float32"]:
        products: dict[str, int] = {}

        def solve(name: str, real: str = real, products: dict[str, int] = products) -> float:
            seconds, products[name] = measure("ridge", name, real)
            return float(seconds)

        times = interleave({it: partial(solve, it) for it in ["hetrun", "KeOps"]}, bench.repeats)
        shown = [f"{name} {times[name]:.1f} s, {products[name]} products" for name in times]
        bench.show(f"regression on 20,000 points, {real}", "; ".join(shown))
        bench.check("  times as fast as KeOps", times["KeOps"] / times["hetrun"], least=3)
        own, peers = (np.load(WORK / f"fitted-{name}.npy") for name in times)
        bench.check("  greatest difference of the two fits", abs(own - peers).max(), most=0.01)

    def first_call() -> float:
        with tempfile.TemporaryDirectory() as empty_cache:
            return float(measure("first", HETRUN_CACHE=empty_cache))

    trials: dict[str, Callable[[], float]] = {
        "new": first_call,
        "cached": partial(measure, "first"),
        "call": partial(measure, "repeat"),
    }
    times = interleave(trials, bench.repeats)
    bench.check("microseconds for a repeated call on 100 x 100", times["call"] * 1e6, most=200)
    bench.check("seconds from import to a new kernel's first result", times["new"], most=1.5)
    bench.show("the same with the kernel in the cache", f"{times['cached']:.3f}")
