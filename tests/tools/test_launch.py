"""`hetrun launch` outlives its mpirun. The hosts here are network namespaces on one machine."""

import os
import random
import signal
import time

import numpy as np
import pytest

from support.harness import every_launcher, wait_for

OFTEN = ["--checkpoint-interval", "0.1"]
TRIALS = range(int(os.environ.get("HETRUN_TEST_TRIALS", 3)))


@pytest.fixture
def lingering(run):
    """A reproducible job that sleeps, a call that ends its sleeping, and a check of its bytes."""
    hold = run.folder / "hold"
    (run.folder / "nap.c").write_text(f"""int usleep(unsigned), access(const char *, int);
real term(const real *item, long j) {{
    if (j == 0 && access("{hold}", 0) == 0) usleep(500);
    return cos(item[0] * (j + 1));
}}""")
    np.save(run.folder / "rows.npy", np.random.default_rng(0).random((500_000, 1)))
    job = ["kernel", "nap.c", "--input=rows.npy", "--outputs=2", "--reproducible", "--bound=5e5"]
    run(*job, "-o", "expected.npy", "--devices=cpu")
    hold.touch()

    def is_right():
        return (run.folder / "sum.npy").read_bytes() == (run.folder / "expected.npy").read_bytes()

    return [*job, "-o", "sum.npy", "--events", "events.jsonl"], hold.unlink, is_right


def latest_ranks(run, starts):
    """The ranks' IDs, once the job has been started so many times."""
    wait_for(lambda: len(run.events("generation_started")) >= starts)
    return {event["rank"]: event["pid"] for event in run.events("rank_started")}


@every_launcher
@pytest.mark.parametrize("seed", TRIALS)
def test_killed_ranks_and_masters_change_no_byte(run, protein, seed):
    rng = random.Random(f"{run.mpi.name} {seed}")
    arguments, expected = protein(40_000)
    division = ["--partition", rng.choice(["both", "input", "output"])]
    job = run.launch("-n", "3", *OFTEN, "--", *arguments, *division)
    for starts, victim in enumerate([seed % 3, rng.randrange(3)][: rng.randint(1, 2)], 1):
        pid = latest_ranks(run, starts)[victim]
        time.sleep(rng.uniform(0, 0.4))
        job.signal(pid, rng.choice([signal.SIGKILL, signal.SIGSEGV]))
    job.finish()
    assert run.events("job_lost")
    assert (run.folder / "map.npy").read_bytes() == expected
    assert sorted(path.name for path in run.folder.iterdir()) == ["events.jsonl", "map.npy"]


@every_launcher
def test_a_frozen_master_is_replaced(run, protein):
    arguments, expected = protein(120_000)
    job = run.launch("-n", "2", *OFTEN, "--heartbeat-timeout", "1.5", "--", *arguments)
    wait_for(lambda: run.events("checkpoint_saved"))
    job.signal(latest_ranks(run, 1)[0], signal.SIGSTOP)
    job.finish()
    assert run.events("generation_started")[1]["resumed_share"] > 0
    assert (run.folder / "map.npy").read_bytes() == expected


@every_launcher
def test_a_launch_out_of_restarts_fails_and_says_so(run, protein):
    options = ["--max-restarts", "1", "--checkpoint", "saved"]
    job = run.launch(*options, "--", *protein(120_000)[0])
    for starts in [1, 2]:
        job.signal(latest_ranks(run, starts)[1], signal.SIGKILL)
    assert "out of restarts" in job.finish(1).error()
    assert run.json("saved/status.json")["state"] == "failed"


@every_launcher
def test_a_signalled_launch_stops_and_the_same_command_continues(run, protein):
    arguments, expected = protein(120_000)
    job = run.launch("--", *arguments)
    run.await_progress(0.1, job)
    job.process.send_signal(signal.SIGTERM)
    job.finish(75)
    assert "continuing from a checkpoint" in run.launch("--", *arguments).finish().stderr
    assert (run.folder / "map.npy").read_bytes() == expected


def test_a_job_that_a_signal_stops_under_the_launch_is_started_again(run_once, protein):
    arguments, expected = protein(120_000)
    job = run_once.launch("--", *arguments)
    job.signal(latest_ranks(run_once, 1)[1], signal.SIGTERM)
    job.finish()
    assert [lost["cause"] for lost in run_once.events("job_lost")] == [
        "the job was stopped by SIGTERM"
    ]
    assert (run_once.folder / "map.npy").read_bytes() == expected


@every_launcher
def test_no_process_outlives_a_killed_launch(run):
    job = run.launch("--events", "events.jsonl", "--", "exec", "--", "sleep", "600")
    wait_for(lambda: run.events("worker_started"))
    job.process.kill()
    job.finish(None)


@pytest.mark.parametrize(
    "arguments,cause",
    [
        ("-- coulomb missing.pqr", "cannot read missing.pqr"),
        ("-- coulomb a.pqr --spaceing 1", "--spaceing"),
        ("--hostfile missing -- coulomb a.pqr", "cannot read missing"),
        ("-- devices", "launch takes an app"),
        ("-- coulomb /dev/stdin", "no standard input"),
    ],
)
@every_launcher
def test_bad_input_is_not_tried_again(run, arguments, cause):
    assert cause in run.launch(*arguments.split()).finish(2).error()
    assert not list(run.folder.iterdir())


@every_launcher
def test_a_host_is_killed_one_is_added_and_one_is_cut_off(run, network, lingering):
    arguments, let_go, is_right = lingering
    network.list_hosts(1, 2, 3)
    job = network.launch("--max-restarts", "2", *OFTEN, "--", *arguments)
    wait_for(lambda: run.events("checkpoint_saved"))
    network.kill(3, job)
    network.await_job_on(1, 2)
    network.list_hosts(1, 2, 3, 4)
    network.await_job_on(1, 2, 4)
    network.cut_off(2)
    network.await_job_on(1, 4)
    let_go()
    network.finish_after_cut(job)
    assert [start["planned"] for start in run.events("job_launched")] == [False, False, True, False]
    assert [event["name"] for event in run.events("host_excluded")] == ["10.77.0.3", "10.77.0.2"]
    assert is_right()


@every_launcher
def test_exec_follows_the_hosts_without_using_a_restart(run, network):
    script = 'echo $RANK/$WORLD_SIZE $GROUP_RANK $TORCHELASTIC_RESTART_COUNT $MASTER_ADDR >>"$0"'
    script += "; test $WORLD_SIZE = 2 || exec sleep 600"
    network.list_hosts(1, 2, 3)
    options = ["--max-restarts", "0", "--events", "events.jsonl"]
    log = run.folder / "seen"
    job = network.launch(*options, "--", "exec", "--", "sh", "-c", script, log)
    wait_for(lambda: log.exists() and log.read_text().count("\n") == 3)
    network.list_hosts(1, 3)
    job.finish()
    seen = ["0/2 0", "0/3 0", "1/2 1", "1/3 1", "2/3 2"]
    lines = sorted(log.read_text().splitlines())
    assert lines == [f"{line} 0 10.77.0.1" for line in seen]


@every_launcher
def test_a_signal_just_after_a_hand_over_stops_the_new_job(run):
    """The launch sleeps through the hand-over, and so meets it and the signal together."""
    (run.folder / "hosts").write_text("localhost:1\n")
    script = "test $TORCHELASTIC_RESTART_COUNT = 1 && exec sleep 600"
    options = ["--hostfile", "hosts", "--devices", "cpu:1", "--events", "events.jsonl"]
    job = run.launch(*options, "--checkpoint", "saved", "--", "exec", "--", "sh", "-c", script)
    wait_for(lambda: run.events("group_restarted"))
    (run.folder / "hosts").write_text("localhost:2\n")
    wait_for(lambda: len(run.events("job_launched")) == 2)
    job.process.send_signal(signal.SIGSTOP)
    starts = wait_for(lambda: run.events("worker_started")[2:])
    job.process.send_signal(signal.SIGTERM)
    job.process.send_signal(signal.SIGCONT)
    assert "stopped by SIGTERM" in job.finish(75).stderr
    status = run.json("saved/status.json")
    assert (starts[0]["restarts"], status["state"], status["stopped_by"]) == (
        1,
        "stopped",
        "signal",
    )


@every_launcher
def test_a_launch_waits_while_there_are_too_few_hosts(run, lingering):
    arguments, let_go, is_right = lingering
    (run.folder / "hosts").write_text("localhost\n")
    options = ["--hostfile", "hosts", "--max-restarts", "0", "--devices=cpu", *OFTEN]
    job = run.launch(*options, "--", *arguments)
    wait_for(lambda: run.events("checkpoint_saved"))
    (run.folder / "hosts").write_text("")
    wait_for(lambda: "0 healthy hosts, and needs 1" in job.stderr)
    let_go()
    (run.folder / "hosts").write_text("localhost slots=2\n")
    assert "continuing from a checkpoint" in job.finish().stderr and is_right()
