"""The start of a job, simulated: the stand-in for CUDA's driver is as slow as a real one to start
and to end, and computes nothing. So it is a GPU of endless speed, and only the waits are timed."""

import os
from functools import partial
from pathlib import Path

from common import HETRUN, WORK, Bench, interleave, timed

DELAYS = "init:1.0,context:0.4,module:0.05,exit:0.2"
SLOW_INPUT_S = 1.5


def stand_in() -> list[str]:
    """The words that give a command the stand-in. NVRTC must be where hetrun looks for it."""
    folder = WORK / "stand-in"
    folder.mkdir(exist_ok=True)
    for name in ["libcuda.so", "libcuda.so.1"]:
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(Path(HETRUN).with_name("libcuda_stand_in.so"))
    path = ":".join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return ["env", f"LD_LIBRARY_PATH={path}", f"STAND_IN_HOLD={DELAYS}", "STAND_IN_DRY=1"]


def run(bench: Bench) -> None:
    prefix = stand_in()
    timed(prefix + bench.coulomb("--devices=gpu", points=32))
    for name, points in [("a short job", 48), ("a long job", 224)]:
        jobs = {it: bench.coulomb("--devices", it, points=points) for it in ["cpu", "gpu", "auto"]}
        trials = {devices: partial(timed, prefix + job) for devices, job in jobs.items()}
        times = interleave(trials, bench.repeats)
        bench.show(name, ", ".join(f"{devices} {took:.2f} s" for devices, took in times.items()))
        loss_s = times["auto"] - min(times["cpu"], times["gpu"])
        bench.check(f"{name}: auto less the faster alone, s", loss_s, -1e9, 0.1)
    feed = f'(sleep {SLOW_INPUT_S}; cat "$0") | "$@"'
    piped = bench.coulomb("--devices=gpu", points=48, molecule=Path("/dev/stdin"))
    command = [*prefix, "sh", "-c", feed, str(bench.molecule), *piped]
    took_s = interleave({"piped": partial(timed, command)}, bench.repeats)["piped"]
    bench.show(f"gpu, with an input that takes {SLOW_INPUT_S} s", f"{took_s:.2f} s")
