"""Jobs and tools under Slurm's own srun, on the two nodes of the test scheduler."""

import os
import signal
import subprocess

import pytest

from support.scheduler import write_program

EP = ["ep", "--class", "S", "--report", "report.json", "--events", "events.jsonl"]


def hosts(run):
    return [event["host"] for event in sorted(run.events("rank_started"), key=lambda e: e["rank"])]


def test_four_tasks_make_one_job(run, srun, molecule):
    job = ["coulomb", molecule, "--spacing", "2", "--reproducible", "-o"]
    run(*job, "alone.npy")
    srun("-N2", "-n4", "--ntasks-per-node=2", "hetrun", *job, "srun.npy", *EP[-2:])
    assert hosts(run) == ["node1", "node1", "node2", "node2"]
    assert (run.folder / "srun.npy").read_bytes() == (run.folder / "alone.npy").read_bytes()


@pytest.mark.parametrize(
    "grant,ranks,threads",
    [
        # The master has no core of its own.
        (["-N2", "-n2"], ["node1", "node1", "node2"], 1),
        (["-N2", "--ntasks-per-node=1", "-c2"], ["node1", "node1", "node2"], 2),
    ],
)
def test_launch_drives_srun(run, login_each, grant, ranks, threads):
    login_each("salloc", *grant, "hetrun", "launch", "--mpirun", "srun", "--", *EP)
    assert hosts(run) == ranks
    found = [(device["host"], device["threads"]) for device in run.json("report.json")["devices"]]
    threads = min(threads, len(os.sched_getaffinity(0)))
    assert found == [("node1", threads), ("node2", threads)]


def test_launch_outlives_a_killed_task(run, login_each, protein):
    arguments, expected = protein(40_000)
    kill = f"""until grep -qs '"rank":2' events.jsonl; do sleep 0.02; done
        kill -{signal.SIGKILL:d} $(grep -m1 '"rank":2' events.jsonl | grep -oP '"pid":\\K[0-9]+')"""
    script = ["sh", "-c", f'({kill}) & exec hetrun launch --mpirun srun -- "$@"', "sh"]
    done = login_each("salloc", "-N2", "-n2", *script, *arguments, "--heartbeat-timeout=4")
    assert run.events("job_lost"), done.stderr
    assert (run.folder / "map.npy").read_bytes() == expected


def test_tasks_that_srun_does_not_join_are_refused(run, login_each):
    done = login_each("srun", "--mpi=none", "-n3", "hetrun", *EP, code=2)
    assert done.stderr.count("hetrun: error") == 1 and "give srun --mpi=pmix" in done.stderr
    assert not list(run.folder.iterdir())


def test_help_and_mistakes_are_printed_once_without_mpi(login):
    assert login("srun", "--mpi=none", "-n3", "hetrun", "--help").stdout.count("Usage:") == 1
    done = login("srun", "--mpi=none", "-n3", "hetrun", "ep", "--clas", code=2)
    assert done.stderr.count("'--clas'") == 1 and "MPI" not in done.stderr


@pytest.mark.parametrize("pmi", ["none", "pmix"])
def test_commands_at_the_prompt_of_srun_pty_run_alone(run_once, login, pmi):
    """The shell is task 0 of 4. The other three have ended at once."""
    write_program(
        login.bin / "typed",
        f"""set -e; echo $SLURM_STEP_NUM_TASKS >tasks
        hetrun --help >help; hetrun history --history .; hetrun ep --class S --report alone.json
        hetrun launch --mpirun srun -n 3 -- {" ".join(EP)}""",
    )
    session = f"srun --mpi={pmi} -N1 -n4 --pty bash --norc"
    terminal = ["script", "--return", "--quiet", "--command", session, "/dev/null"]
    command = [*login.enter, "env", "-C", login.folder, *terminal]
    with subprocess.Popen(command, env=login.env, stdin=-1, stdout=-1, text=True) as shell:
        # The end of the input would end the session.
        shell.stdin.write("typed; exit\n")
        shell.stdin.flush()
        assert shell.wait(120) == 0, shell.stdout.read()
    assert (login.folder / "tasks").read_text() == "4\n"
    assert "Usage:" in (login.folder / "help").read_text()
    assert [device["rank"] for device in run_once.json("alone.json")["devices"]] == [0]
    assert len(hosts(run_once)) == 3
