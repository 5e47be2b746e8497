"""The scripts in examples/python, each of which checks itself against a dense reference."""

import signal
import time

import pytest

from support import python
from support.harness import ROOT, wait_for

# Runs an example, and has it wait before its twentieth call until the test has chosen a worker.
PAUSED = """
import itertools, pathlib, runpy, sys, time
import hetrun

call, numbers = hetrun.Kernel.__call__, itertools.count(1)

def paused(*arguments, **keywords):
    if next(numbers) == 20:
        pathlib.Path("waiting").touch()
        while not pathlib.Path("chosen").exists():
            time.sleep(0.005)
    return call(*arguments, **keywords)

hetrun.Kernel.__call__ = paused
with hetrun.Runtime(devices="cpu"):
    runpy.run_path(sys.argv.pop())
"""


@pytest.mark.parametrize("ranks", [None, 3])
@pytest.mark.parametrize("name", ["ridge", "transport", "gravity"])
def test_an_example_survives_a_killed_worker(run_once, name, ranks):
    job = python.start(run_once, PAUSED, ROOT / f"examples/python/{name}.py", ranks=ranks)
    wait_for(lambda: (run_once.folder / "waiting").exists() or job.has_ended())
    workers = python.workers(job)
    assert workers, job.stderr
    # A frozen worker takes its part of the next sum, and so it dies in the middle of a call.
    assert all(job.signal(worker, signal.SIGSTOP) for worker in workers)
    (run_once.folder / "chosen").touch()
    time.sleep(0.1)
    job.signal(workers[0], signal.SIGKILL)
    for worker in workers[1:]:
        job.signal(worker, signal.SIGCONT)
    assert "match" in job.finish().stdout
    assert "JobWarning" in job.stderr and "SIGKILL" in job.stderr
