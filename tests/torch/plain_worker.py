"""A worker that saves through the agent without PyTorch. It checks every byte that it resumes from.

The first argument is Python code. `train` is its loop, and `holder` its line to the agent.
"""

import os
import random
import signal
import sys
import time
import types
from pathlib import Path

import hetrun

# The package's __init__ would import PyTorch.
sys.modules["hetrun.torch"] = types.ModuleType("hetrun.torch")
sys.modules["hetrun.torch"].__path__ = [str(Path(hetrun.__file__).parent / "torch")]
from hetrun.torch import _exec, _saved_state  # noqa: E402

RANK, WORKERS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
holder = _saved_state.Holder(_exec.find_agent())


def say(*words):
    os.write(1, " ".join(map(str, [*words, "\n"])).encode())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def await_file(name):
    while not Path(name).exists():
        time.sleep(0.001)


def await_others(step):
    """As a collective would."""
    job = os.environ["TORCHELASTIC_RUN_ID"], ATTEMPT, step
    Path(".met").mkdir(exist_ok=True)
    Path(f".met/{job}{RANK}").touch()
    for rank in range(WORKERS):
        await_file(f".met/{job}{rank}")


def state_at(step, size, rank=RANK):
    return {"model": random.Random(step).randbytes(size), "own": f"{rank} {step}".encode()}


def train(
    steps,
    *,
    size=1000,
    step_s=0.0,
    forced=(),
    in_step=True,
    after=None,
    mid_copy=None,
    silent=False,
):
    with holder.restore() as saved:
        first = saved.step if saved else 0
        if saved:
            rank = RANK if saved.is_own else RANK % saved.resized_from
            found = {name: segment.read() for name, segment in saved.segments.items()}
            assert found == state_at(first, size, rank), "the state is not that of its step"
            link = os.readlink(f"/proc/self/fd/{saved.segments['model'].file}")
            place = "memory" if "memfd:" in link else "disk" if ".bin" in link else "scratch"
            say("resumed", RANK, first, place, *saved.differing)

    def pieces(step, content):
        yield content[: len(content) // 2]
        if mid_copy:
            mid_copy(step)
        yield content[len(content) // 2 :]

    for step in range(first + 1, steps + 1):
        time.sleep(step_s * random.uniform(0.9, 1))
        if in_step:
            await_others(step)

        def capture(step=step):
            state = state_at(step, size).items()
            return {name: _saved_state.Source(len(it), pieces(step, it)) for name, it in state}

        try:
            if not silent:
                is_forced = step in forced or step == steps
                holder.end_step(step, capture, is_forced=is_forced, is_in_step=in_step)
        except hetrun.Stopped:
            say("stopped", RANK, step)
            raise
        if after:
            after(step)


exec(sys.argv[1])
