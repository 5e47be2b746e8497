"""`hetrun map` through stops, crashes and resubmissions.

The scheduler is Slurm with its PBS front end, not PBS.
"""

import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest

from support.harness import BUILDS, ROOT, read_events, under, wait_for
from support.tasks import MAP, results, shell, starts, write_tasks

SAVING = ["--checkpoint", "saved", "--events", "events.jsonl"]
# Row 0 fails, and the rows from 3 on go on for as long as the file `hold` is there.
HELD = "[ $1 != 0 ] || exit 7; while [ $1 -gt 2 ] && [ -e hold ]; do sleep 0.05; done; echo r$1"
# Ignores SIGTERM, and keeps noting its process ID until a second copy has run for a while.
TICKING = """trap '' TERM; n=0
while [ "$(wc -l <starts)" = 1 ] || [ $((n += 1)) -lt 10 ]; do echo $$ >>ticks; sleep 0.05; done"""


def hold_six(run):
    write_tasks(run.folder, "x", *"abcdef")
    (run.folder / "hold").touch()


def await_saved(run, rows, begun):
    journal = run.folder / "saved" / "tasks.journal"
    wait_for(lambda: journal.exists() and journal.read_text().count('"result"') >= rows)
    wait_for(lambda: starts(run.folder).total() >= begun)


def rank_pid(run, rank):
    return {event["rank"]: event["pid"] for event in run.events("rank_started")}[rank]


def check_six(run):
    found = [(row["x"], row["status"], row["output"]) for row in results(run.folder)]
    assert found == [("a", "7", ""), *((x, "0", f"r{n}") for n, x in enumerate("bcdef", 1))]


def turns(run):
    """How often the ticking has passed to another process."""
    return len(list(itertools.groupby((run.folder / "ticks").read_text().split())))


@pytest.mark.quick
def test_the_same_command_runs_what_has_failed_changed_or_is_new(run_once):
    words = [*MAP, *SAVING, *shell('test -e "$1"', "{file}")]
    write_tasks(run_once.folder, "file", "/", "later", "typo", "/", "/dev")
    assert "2 of 5 tasks failed" in run_once(*words, code=1).error()
    first = results(run_once.folder)
    assert "the command was" in run_once(*words, "more", code=2).error()
    write_tasks(run_once.folder, "file", "other")
    assert "none of its results is for a row" in run_once(*words, code=2).error()

    (run_once.folder / "later").touch()
    write_tasks(run_once.folder, "file", "/dev", "/", "later", "/proc", "/", "/")
    assert "dropping 1 result" in run_once(*words).stderr
    expected = {"/": 3, "later": 2, "typo": 1, "/dev": 1, "/proc": 1}
    assert starts(run_once.folder) == expected and results(run_once.folder)[0] == first[4]
    second = results(run_once.folder)
    (run_once.folder / "results.csv").unlink()
    assert "6 of 6 tasks done" in run_once(*words).stderr
    assert starts(run_once.folder) == expected and results(run_once.folder) == second


def test_a_command_whose_tasks_have_all_failed_may_be_corrected(run_once):
    write_tasks(run_once.folder, "x", "a", "b")
    assert "2 of 2 tasks failed" in run_once(*MAP, *SAVING, "--", "cat", "{x}", code=1).error()
    for _ in range(2):
        run_once(*MAP, *SAVING, *shell('echo "$1"', "{x}"))
        assert results(run_once.folder, "output") == ["a", "b"]
    assert starts(run_once.folder) == {"a": 1, "b": 1}


def test_a_journal_without_successes_does_not_open_an_apps_checkpoint_to_map(run_once):
    write_tasks(run_once.folder, "x")
    words = [*MAP, *SAVING, "--", "echo", "{x}"]
    run_once(*words)
    job = run_once.start("ep", "--class", "D", "--checkpoint", "saved", "--events", "ep.jsonl")
    log = run_once.folder / "ep.jsonl"
    wait_for(lambda: any(event["done"] > 0 for event in read_events(log, "progress")))
    (run_once.folder / "saved" / "stop").touch()
    job.finish(75)
    assert "the app was ep" in run_once(*words, code=2).error()


def test_a_released_checkpoint_continues(run_once):
    """Of its four rows, the first and its repeat have succeeded, and the second has failed."""
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-map-v1", run_once.folder, dirs_exist_ok=True)
    run_once(*MAP, "--checkpoint", "saved", "--", "sh", "task.sh", "{name}")
    assert results(run_once.folder, "output") == ["then é", "now b", "then é", "now d"]


@pytest.mark.parametrize("way", ["file", "rank", "all"])
def test_a_stop_cuts_tasks_off_whatever_they_exit_with(run_once, way):
    """`qdel` signals all processes. Here the tasks get it first, and their rank last."""
    hold_six(run_once)
    script = shell(f"[ $1 != 3 ] || trap 'exit 0' TERM; {HELD}")
    words = [*MAP, *SAVING, "--devices", "cpu:2", "--report", "report.json", *script]
    job = run_once.start(*words)
    await_saved(run_once, 3, 5)
    if way == "file":
        (run_once.folder / "saved" / "stop").touch()
    elif way == "all":
        runners = [event["pid"] for event in run_once.events("runner_started")]
        tasks = [int(Path(f"/proc/{pid}/task/{pid}/children").read_text()) for pid in runners]
        for pid in runners:
            os.kill(pid, signal.SIGTERM)
        for pid in tasks:
            os.killpg(pid, signal.SIGTERM)
        wait_for(lambda: not any(Path(f"/proc/{pid}").exists() for pid in tasks))
    if way != "file":
        job.process.terminate()
    assert "with 50.0% saved" in job.finish(75).stderr
    assert not (run_once.folder / "results.csv").exists()
    assert run_once.json("report.json")["devices"][0]["discarded_s"] > 0
    (run_once.folder / "hold").unlink()
    assert "waiting" not in run_once(*words, code=1).stderr
    check_six(run_once)
    assert starts(run_once.folder) == {"0": 2, "1": 1, "2": 1, "3": 2, "4": 2, "5": 1}


def test_a_stop_that_the_last_task_beats_leaves_the_results(run_once):
    write_tasks(run_once.folder, "x", "a")
    run_once(*MAP, *SAVING, *shell("touch saved/stop; sleep 0.3; echo $1"))
    assert results(run_once.folder, "output") == ["0"]


def test_a_launch_that_loses_a_rank_repeats_only_what_was_cut_off(run):
    hold_six(run)
    job = run.launch("-n", "3", "--", *MAP, *SAVING, "--devices", "cpu:1,cpu:1", *shell(HELD))
    await_saved(run, 3, 5)
    job.signal(rank_pid(run, 2), signal.SIGKILL)
    wait_for(lambda: run.events("job_lost"))
    (run.folder / "hold").unlink()
    assert "1 of 6 tasks failed" in job.finish(1).stderr
    check_six(run)
    assert starts(run.folder) == {"0": 1, "1": 1, "2": 1, "3": 2, "4": 2, "5": 1}


def test_a_change_of_hosts_repeats_only_what_was_cut_off(run_once):
    hold_six(run_once)
    (run_once.folder / "hosts").write_text("localhost:1\n")
    words = [*MAP, *SAVING, "--devices", "cpu:2", *shell(HELD)]
    job = run_once.launch("--hostfile", "hosts", "--max-restarts", "0", "--", *words)
    await_saved(run_once, 3, 5)
    (run_once.folder / "hosts").write_text("localhost:2\n")
    wait_for(lambda: len(run_once.events("generation_started")) == 2)
    (run_once.folder / "hold").unlink()
    job.finish(1)
    check_six(run_once)
    assert starts(run_once.folder) == {"0": 1, "1": 1, "2": 1, "3": 2, "4": 2, "5": 1}


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=lambda fate: fate.name)
def test_a_task_does_not_run_beside_that_of_a_dead_or_frozen_job(run_once, fate):
    write_tasks(run_once.folder, "x", "a")
    words = [*MAP, *SAVING, *shell(TICKING)]
    first = run_once.start(*words)
    wait_for((run_once.folder / "ticks").exists)
    first.process.send_signal(fate)
    run_once(*words)
    assert turns(run_once) == 2
    first.process.kill()
    first.finish(None)


@under(BUILDS[0])
def test_a_launch_moves_the_task_of_a_host_that_was_cut_off(run, network):
    """The hosts are network namespaces on one machine."""
    write_tasks(run.folder, "x", "a", "b")
    network.list_hosts(1, 2)
    ticking = TICKING.replace("= 1 ]", "-le 2 ]")
    job = network.launch("--", *MAP, *SAVING, *shell(f"[ $1 = 1 ] || exit 0; {ticking}"))
    await_saved(run, 1, 2)
    network.cut_off(2)
    network.finish_after_cut(job)
    assert turns(run) == 2 and results(run.folder, "host") == ["h1", "h1"]
    assert starts(run.folder) == {"0": 1, "1": 2}


def test_a_task_whose_runner_is_killed_is_ended_and_runs_again(run_once):
    write_tasks(run_once.folder, "x", "a")
    job = run_once.start(
        *MAP, "--events", "events.jsonl", *shell('setsid sh -c "$2"', "0", TICKING)
    )
    wait_for((run_once.folder / "ticks").exists)
    job.signal(wait_for(lambda: run_once.events("runner_started"))[0]["pid"], signal.SIGKILL)
    assert "it runs again" in job.finish().stderr
    assert turns(run_once) == 2 and results(run_once.folder, "status") == ["0"]
    run_once(*MAP, "--max-restarts", "0", *shell("kill -KILL $PPID; sleep 600"), code=1)
    assert results(run_once.folder, "status") == ["137"]


def test_no_process_outlives_a_killed_rank(run):
    write_tasks(run.folder, "x", "a", "b")
    script = shell("trap '' TERM; setsid sleep 600 & touch $1; sleep 600")
    job = run.start(*MAP, "--devices", "cpu:1,cpu:1", "--events=events.jsonl", *script, ranks=3)
    wait_for(lambda: (run.folder / "0").exists() and (run.folder / "1").exists())
    job.signal(rank_pid(run, 1), signal.SIGKILL)
    job.finish(None)
    assert not (run.folder / "results.csv").exists()


def test_a_task_dies_with_its_rank_and_its_runner(run_once):
    write_tasks(run_once.folder, "x", "a")
    script = shell("sleep 600 & touch forked; wait")
    job = run_once.start(*MAP, "--events=events.jsonl", *script)
    wait_for(lambda: (run_once.folder / "forked").exists() and run_once.events("runner_started"))
    job.process.send_signal(signal.SIGSTOP)
    job.signal(run_once.events("runner_started")[0]["pid"], signal.SIGKILL)
    job.process.kill()
    job.finish(None)


def test_a_removed_checkpoint_is_written_again_in_full(run_once):
    hold_six(run_once)
    job = run_once.start(*MAP, *SAVING, "--devices", "cpu:2", *shell(HELD))
    await_saved(run_once, 3, 5)
    (run_once.folder / "saved").rename(run_once.folder / "gone")
    await_saved(run_once, 3, 5)
    (run_once.folder / "hold").unlink()
    job.finish(1)
    check_six(run_once)


def test_a_table_of_three_walltimes_finishes_on_its_own(login):
    """Each job stops within 9 s, so two jobs on two nodes cannot do 36.9 s of tasks."""
    write_tasks(login.folder, "x", *range(42))
    login.env["OMPI_MCA_odls_base_sigkill_timeout"] = "0"
    resources = ["--nodes", "2", "--ncpus", "1", "--mem", "2gb", "--walltime", "12"]
    login.submit(*resources, "--", *MAP, *shell("[ $1 != 0 ] || exit 7; sleep 0.9; echo r$1"))
    logs = login.drain()

    assert len(logs) >= 3 and "1 of 42 tasks failed" in logs[max(logs)], logs
    found = [(row["x"], row["status"], row["output"]) for row in results(login.folder)]
    assert found == [("0", "7", ""), *((str(x), "0", f"r{x}") for x in range(1, 42))]
    assert set(results(login.folder, "host")) == {"node1", "node2"}
    begun = starts(login.folder)
    assert begun["0"] == 1 and begun.total() <= 42 + 2 * (len(logs) - 1)
