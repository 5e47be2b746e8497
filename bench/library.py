"""Repeated calls of the C library on two ranks: with a callback, and from source."""

import json
import os
import statistics
import subprocess
from pathlib import Path
from typing import Any

from common import ROOT, WORK, Bench, mpirun, timed


def link(name: str, checkout: Path = ROOT) -> str:
    """Builds one of the peers against an installed copy of that checkout's library."""
    prefix = WORK / f"installed-{checkout.name}"
    install = [str(checkout / "scripts" / "install.sh"), f"--prefix={prefix}"]
    subprocess.run([*install, "--built", checkout / "target" / "release"], check=True)
    compiler = [os.environ.get("MPICC", "mpicc"), "-O3", "-march=native", "-fno-math-errno"]
    linking = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lhetrun"]
    source, program = str(ROOT / "bench" / "peers" / f"{name}.c"), str(prefix / name)
    subprocess.run([*compiler, source, *linking, "-lm", "-o", program], check=True)
    return program


def figures(program: str, ranks: int = 2, *arguments: str) -> list[Any]:
    timed([*mpirun(ranks), program, *arguments])
    return [json.loads(line) for line in (WORK / "log.txt").read_text().splitlines()]


def run(bench: Bench) -> None:
    sizes = figures(link("calls"))
    bench.show("the first call with a callback", f"{sizes[0]['first']:.0f} µs")
    for size in sizes:
        times = f"{size['hetrun']:.1f} µs; by hand {size['by hand']:.1f} µs"
        bench.show(f"a repeated call on {size['items']:,} items", times)
    bench.check("microseconds for a repeated tiny callback", sizes[0]["hetrun"], most=10)

    program = link("source_calls")
    runs = [figures(program)[0] for _ in range(bench.repeats)]
    us = {name: statistics.median(one[name] for one in runs) for name in runs[0]}
    size = f"{us['bytes'] / 1e6:.0f} MB"
    bench.show("the first call from source, its code cached", f"{us['first'] / 1e3:.1f} ms")
    bench.check("microseconds for a repeated tiny sum from source", us["tiny"], most=100)
    bench.check(f"the same beside a registered array of {size}", us["beside"], most=100)
    bench.check("the second over the first", us["beside"] / us["tiny"], most=1.2)
    times = f"{us['registered'] / 1e3:.0f} ms; not registered {us['sent'] / 1e3:.0f} ms"
    bench.show(f"a sum over those {size}, which are spread", times)
