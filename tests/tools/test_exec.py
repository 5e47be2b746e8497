"""`hetrun exec` supervises any program as torchrun would."""

import os
import signal
import subprocess
import sys

import pytest

from support.harness import ROOT, every_launcher, require, wait_for

TWO = ["--devices", "cpu:1,cpu:1", "--events", "events.jsonl", "--report", "report.json"]


def shell(script):
    return ["--", "sh", "-c", script]


def variables(run, attempt, worker):
    text = (run.folder / f"logs/attempt_{attempt}/{worker}/stdout.log").read_text()
    return dict(line.split("=", 1) for line in text.splitlines() if "=" in line)


@every_launcher
def test_workers_get_torchruns_variables_by_role(run):
    def part(role):
        options = ["--role", role, "--devices", "cpu:1,cpu:1,cpu:1", "--log-dir", "logs"]
        return [run.program(), "exec", *options, "--", "env", f"PROGRAM={role}"]

    run.spawn([*run.mpi.launcher(3), *part("trainer"), ":", "-np", "1", *part("server")]).finish()
    names = [
        "RANK",
        "LOCAL_RANK",
        "GROUP_RANK",
        "ROLE_NAME",
        "PROGRAM",
        "ROLE_RANK",
        "ROLE_WORLD_SIZE",
    ]
    seen = [variables(run, 0, worker) for worker in range(3)]
    assert [" ".join(own[name] for name in names) for own in seen] == [
        "0 0 0 trainer trainer 0 2",
        "1 1 0 trainer trainer 1 2",
        "2 2 0 server server 0 1",
    ]
    shared = ["WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"]
    assert len({tuple(own[name] for name in shared) for own in seen}) == 1
    assert seen[0]["WORLD_SIZE"] == seen[0]["TORCHELASTIC_MAX_RESTARTS"] == "3"
    assert not [name for name in seen[0] if name.startswith(("OMPI_", "PMI"))]


@pytest.mark.parametrize("own,expected", [(None, "1\n"), ("0", "0\n")])
def test_nccl_errors_end_a_worker_as_under_torchrun(run_once, own, expected):
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    job = run_once("exec", "--devices", "cpu:1", "--", "printenv", name, env={name: own})
    assert job.stdout == expected


@pytest.mark.quick
def test_one_failure_restarts_the_whole_group_once(run):
    script = (
        "env; test $TORCHELASTIC_RESTART_COUNT = 1 || { sleep 0.3; test $RANK = 0 && sleep 600; }"
    )
    job = run("exec", *TWO, "--log-dir", "logs", "--tee", *shell(script), ranks=3)
    assert "[default1]: TORCHELASTIC_RESTART_COUNT=1\n" in job.stdout
    assert variables(run, 1, 0)["TORCHELASTIC_RESTART_COUNT"] == "1"
    report = run.json("report.json")
    assert [len(worker["failures"]) for worker in report["workers"]] == [0, 1]
    assert [worker["state"] for worker in report["workers"]] == ["SUCCEEDED"] * 2
    assert report["metrics"]["restarts"] == 1


def test_a_group_out_of_restarts_fails(run):
    message = run("exec", *TWO, "--max-restarts", "2", *shell("exit 7"), ranks=3, code=1).error()
    assert "exited with status 7" in message and "out of restarts" in message
    assert len(run.events("group_restarted")) == 2


def test_a_stopped_worker_is_a_failure(run_once):
    script = "test $TORCHELASTIC_RESTART_COUNT$RANK != 01 || kill -STOP $$"
    job = run_once("exec", *TWO, "--stall-timeout", "0.3", *shell(script))
    assert "stalled" in job.stderr and len(run_once.events("group_restarted")) == 1


def test_the_exit_barrier_times_out(run):
    options = ["--exit-timeout", "0.3", *shell("test $RANK = 0 || sleep 600")]
    assert "worker 1 " in run("exec", *TWO, *options, ranks=3, code=1).error()


def test_a_worker_may_outlast_the_others_by_any_time(run_once):
    """The jobs' clocks run fast. Worker 0 goes on until a later job has counted six minutes."""
    source = ROOT / "tests/support/programs/fast_clock.c"
    run_once.spawn(["cc", "-shared", "-fPIC", source, "-o", "fast.so"]).finish()
    script = shell("test $RANK = 1 && touch ended || until test -e go; do sleep 0.1; done")
    fast = {"env": {"LD_PRELOAD": str(run_once.folder / "fast.so")}}
    job = run_once.start("exec", *TWO[:2], *script, **fast)
    wait_for((run_once.folder / "ended").exists)
    run_once("exec", *TWO[:2], "--exit-timeout", "360", *script, code=1, **fast)
    (run_once.folder / "go").touch()
    job.finish()


@pytest.mark.parametrize("own,lines", [(None, ["0 began", "1 began"]), ("", [])])
def test_what_python_printed_outlives_its_kill(run_once, own, lines):
    script = """import os, time
print(os.environ["RANK"] + " began\\n", end="")
open("up" + os.environ["RANK"], "w")
while os.environ["RANK"] == "0" or not os.path.exists("up0"):
    time.sleep(0.01)
os.kill(os.getpid(), 9)"""
    words = ["exec", *TWO, "--max-restarts", "0", "--", sys.executable, "-c", script]
    job = run_once(*words, env={"PYTHONUNBUFFERED": own}, code=1)
    assert sorted(job.stdout.splitlines()) == lines


def test_a_missing_program_is_bad_input(run):
    assert "cannot start no-such" in run("exec", *TWO, "--", "no-such", ranks=3, code=2).error()


def test_arguments_stay_text(run_once):
    words = ["$(touch x)", "a b", "--devices", "'"]
    job = run_once("exec", "--devices", "cpu:1", "--", "printf", "%s\n", *words)
    assert job.stdout.splitlines() == words


@every_launcher
@pytest.mark.parametrize("ending", ["exit", "kill mpirun"])
def test_nothing_that_a_program_started_is_left(run, ending):
    script = "setsid sh -c 'trap \"\" TERM; touch up$RANK; sleep 600' & "
    script += "until test -e up$RANK; do sleep 0.01; done" + ("; wait" if ending != "exit" else "")
    job = run.start("exec", *TWO, *shell(script), ranks=3)
    if ending != "exit":
        wait_for(lambda: len(list(run.folder.glob("up*"))) == 2)
        job.process.kill()
    job.finish(0 if ending == "exit" else None)


def test_a_pytorch_script_survives_a_killed_worker(run):
    python = os.environ.get("HETRUN_TORCH_PYTHON", "/usr/bin/python3")
    require(subprocess.run([python, "-c", "import torch"]).returncode == 0, "PyTorch")
    job = run.start("exec", *TWO, "--", python, ROOT / "examples/pytorch/train.py", ranks=3)
    wait_for((run.folder / "snapshot.pt").exists)
    assert job.signal(run.events("worker_started")[1]["pid"], signal.SIGKILL)
    assert job.finish().stdout.endswith(": y = 3.000 x + 2.000\n")
    assert "from step 0:" not in job.stdout and len(run.events("group_restarted")) == 1


def test_a_program_that_ignores_sigterm_still_ends_within_the_walltime(run_once):
    options = ["--checkpoint", "saved", "--walltime", "3", *shell("trap '' TERM; sleep 600")]
    run_once("exec", *TWO, *options, code=75)
    assert run_once.json("report.json")["wall_s"] < 5


@pytest.mark.parametrize("then", ["sleep 600", "true"])
def test_a_paused_reader_of_tee_does_not_hold_up_a_stop(run_once, then):
    """The output is more than the reader's pipe holds. The program's own pipe takes the rest."""
    os.mkfifo(run_once.folder / "pipe")
    pipe = os.open(run_once.folder / "pipe", os.O_RDWR)
    options = ["--devices=cpu:1", "--checkpoint=saved", "--log-dir=logs", "--tee"]
    program = shell(f"seq -f %99g 900; touch printed; {then}")
    job = run_once.start("exec", *options, *program, prefix=["sh", "-c", 'exec "$@" >pipe', "sh"])
    wait_for((run_once.folder / "printed").exists)
    job.signal(job.process.pid, signal.SIGTERM)
    assert "warning" not in job.finish(75, timeout=30).stderr
    os.close(pipe)
