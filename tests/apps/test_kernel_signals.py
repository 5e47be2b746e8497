"""However a job ends during a compile, no compiler and no temporary file is left."""

import signal

import pytest

from support.harness import wait_for
from support.kernel_files import COSINES, arguments, refusal
from support.scheduler import write_program

OPTIONS = ["--outputs", "9", "--param", "STEP=0.01"]


def start_compiling(run, *options, compile_number=1, ranks=None, tool=()):
    """Starts a job, and waits until that compile hangs in a child of the real compiler. The
    master's compile is the first, and a worker's the second."""
    (run.folder / "tmp").mkdir()
    # gcc has made temporary files of its own by the time that it starts a stage.
    stage = f"""[ "${{1##*/}}" = collect2 ] && echo >>compiles || exec "$@"
        [ "$(wc -l <compiles)" -lt {compile_number} ] && exec "$@"
        trap '' HUP INT TERM; touch hanging; sleep 600"""
    write_program(run.folder / "stage", stage)
    write_program(run.folder / "cc", f'exec gcc -wrapper {run.folder / "stage"} "$@"')
    env = {"CC": str(run.folder / "cc"), "TMPDIR": str(run.folder / "tmp"), "HETRUN_CACHE": ""}
    job = run.start(*tool, *arguments(run, COSINES, *OPTIONS, *options), env=env, ranks=ranks)
    wait_for((run.folder / "hanging").exists)
    assert list((run.folder / "tmp").iterdir())
    return job


def leaves_nothing(run, job):
    job.process.wait(30)
    wait_for(lambda: not job.pids(), 10)
    return not list((run.folder / "tmp").iterdir())


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
@pytest.mark.parametrize("compile_number", [1, 2], ids=["master", "worker"])
@pytest.mark.parametrize("options", [[], ["--checkpoint", "saved"]], ids=["plain", "checkpoint"])
def test_a_signal_to_a_lone_process(run_once, name, compile_number, options):
    job = start_compiling(run_once, *options, compile_number=compile_number)
    job.process.send_signal(signal.Signals[name])
    assert leaves_nothing(run_once, job)


@pytest.mark.parametrize("compile_number", [1, 2], ids=["master", "worker"])
def test_a_signal_to_mpirun(run, compile_number):
    job = start_compiling(run, compile_number=compile_number, ranks=2)
    job.process.terminate()
    assert leaves_nothing(run, job)


@pytest.mark.parametrize("tool", ["launch", "pbs"])
def test_a_signal_to_a_tool_whose_job_compiles(run_once, tool):
    job = start_compiling(run_once, tool=[tool, "--"])
    job.process.terminate()
    assert leaves_nothing(run_once, job)


def test_a_temporary_folder_that_is_missing_is_named(run_once):
    env = {"TMPDIR": "/no/such/folder", "HETRUN_CACHE": ""}
    text = refusal(run_once, COSINES, *OPTIONS, env=env)
    assert "/no/such/folder" in text and "set TMPDIR" in text
