"""`hetrun map` in a job that runs to its end: the table, the tasks and the results."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support.harness import require
from support.tasks import MAP, results, shell, starts, write_tasks

TWO = ["--devices", "cpu:2"]


@pytest.mark.quick
def test_each_row_runs_once_and_keeps_its_place(run):
    write_tasks(run.folder, ["a", "b"], *([row, 7 * row] for row in range(600)))
    files = ["--report", "report.json", "--events", "events.jsonl", "--progress", "lines"]
    script = shell("echo first; echo $(($2 * $3))", "{#}", "{a}", "{b}")
    job = run(*MAP, "--devices", "cpu:2,cpu:1", *files, *script, ranks=3)
    rows = results(run.folder)
    assert list(rows[0]) == ["a", "b", "status", "seconds", "host", "device", "output"]
    found = [(row["a"], row["status"], row["host"], row["output"]) for row in rows]
    assert found == [(str(a), "0", os.uname().nodename, str(7 * a * a)) for a in range(600)]
    assert starts(run.folder) == dict.fromkeys(map(str, range(600)), 1)
    report, devices = run.json("report.json"), results(run.folder, "device")
    assert (report["state"], report["result"]["succeeded"]) == ("done", 600)
    shown = [(device["slots"], device["tasks"]) for device in report["devices"]]
    assert shown == [(2, devices.count("cpu:2")), (1, devices.count("cpu:1"))]
    assert run.events("progress")[-1]["done"] == 1 and "tasks/s" in job.stderr and not job.stdout


def test_a_cell_is_one_argument_and_no_shell_sees_it(run_once):
    cells = ["a b", "$(touch ran)", "`touch ran`; *", 'it\'s "so"', "two\r\nlines", "", "{x}", "-n"]
    cells += [" é 日本 ", "007", "x" * 60_000]
    write_tasks(run_once.folder, "x", *cells)
    script = "import sys, json; json.dump(sys.argv[2:], open(sys.argv[1], 'w'))"
    words = ["{#}.json", "{x}", "<{x}>", "{print $1}", "${HOME}", "{{x}}", "{}"]
    run_once(*MAP, "--", sys.executable, "-Sc", script, *words)
    for row, cell in enumerate(cells):
        literal = ["{print $1}", "${HOME}", "{x}", "{}"]
        assert run_once.json(f"{row}.json") == [cell, f"<{cell}>", *literal]
    assert results(run_once.folder, "x") == cells and not (run_once.folder / "ran").exists()


def test_a_task_that_misbehaves_harms_no_other(run_once):
    cases = {
        "echo fine": (0, "fine"),
        "echo why >&2; exit 3": (3, ""),
        "echo so far; kill -SEGV $$": (139, "so far"),
        "kill -KILL 0": (137, ""),
        "sleep 600": (143, ""),
        "trap 'exit 0' TERM; sleep 600 & wait": (143, ""),
        "trap '' TERM; sleep 600": (137, ""),
        "kill -STOP $$": (143, ""),
        "exec yes >&2": (143, ""),
        "exec tr '\\0' x </dev/zero": (143, "x" * 32_000 + "…"),
        "(trap '' TERM; setsid sleep 600 &); echo left": (0, "left"),
        "(sleep 0.2; echo late) & echo early": (0, "late"),
        "cat; echo read $?": (0, "read 0"),
        "exec >&- 2>&-; sleep 0.1": (0, ""),
        "kill $PPID; echo on": (0, "on"),
        "printf 'a\\n50%%\\r100%%\\r\\n'": (0, "100%"),
        "printf '\\377\\033'": (0, "��"),
        "echo '=1+1'": (0, "'=1+1"),
        "printf -- '-1.5\\n\\n'": (0, "-1.5"),
    }
    write_tasks(run_once.folder, "script", *cases)
    options = ["--devices", "cpu:10", "--task-timeout", "2", "--log-dir=logs", "--log-limit=1MiB"]
    job = run_once(*MAP, *options, *shell('eval "$2"', "{#}", "{script}"), code=1)
    found = {row["script"]: (int(row["status"]), row["output"]) for row in results(run_once.folder)}
    assert found == cases and set(starts(run_once.folder).values()) == {1}
    assert "9 of 19 tasks failed" in job.error() and "status 3\n  why\n" in job.stderr
    assert 2 <= float(results(run_once.folder, "seconds")[4]) < 10
    logs = run_once.folder / "logs"
    assert (logs / "11.out").read_text() == "early\nlate\n" and not (logs / "11.err").exists()
    assert (logs / "8.err").read_bytes() == b"y\n" * 2**19


def test_tasks_behind_a_long_one_go_to_another_rank(run_once):
    """Row 100 ends only when all others have, so none may stay in its rank's backlog."""
    write_tasks(run_once.folder, "x", *range(400))
    wait = '[ $1 != 100 ] || until [ "$(wc -l <starts)" = 400 ]; do sleep 0.05; done'
    run_once(*MAP, "--devices", "cpu:1,cpu:1", "--task-timeout", "20", *shell(wait), ranks=3)
    assert results(run_once.folder, "status") == ["0"] * 400


@pytest.mark.parametrize(
    "words,cause",
    [
        ("tasks.csv -o r.csv -- touch {nmae}", '{nmae} names no column; the table has "name"'),
        ("tasks.csv -o r.csv -- touch {}", "{} names no column"),
        ("tasks.csv -o r.csv -- no-such-program {name}", "not on the PATH"),
        ("tasks.csv -o r.csv -- ./tasks.csv {name}", "Permission denied"),
        ("tasks.csv -o r.csv -- {name} ran", 'line 3: cannot start "no-such-program"'),
        ("tasks.csv -o none/r.csv -- touch {name}", "the folder none does not exist"),
        ("tasks.csv -o ./tasks.csv -- touch {name}", "which the job uses already"),
        ("tasks.csv -o r.csv --report tasks.csv -- touch {name}", "which the job uses already"),
        ("tasks.csv -o r.csv --log-dir tasks.csv/logs -- touch {name}", "cannot create"),
        ("tasks.csv -o r.csv --devices cpu:2 --threads-per-task 3 -- touch {name}", "2 threads"),
        ("tasks.csv -o r.csv --log-limit 1MiB -- touch {name}", "needs --log-dir"),
        ("none.csv -o r.csv -- touch {name}", "cannot read none.csv"),
    ],
)
def test_bad_input_is_refused_before_any_task(run_once, words, cause):
    write_tasks(run_once.folder, "name", "touch", "no-such-program")
    assert cause in run_once("map", "--checkpoint", "saved", *words.split(), code=2).error()
    assert [path.name for path in run_once.folder.iterdir()] == ["tasks.csv"]


def test_a_program_that_one_rank_lacks_is_refused(run):
    write_tasks(run.folder, "name", "a", "b")
    hide = '[ "$OMPI_COMM_WORLD_RANK$PMI_RANK" != 2 ] || PATH=/none; exec "$@"'
    command = ["sh", "-c", hide, "sh", run.program(), *MAP, *TWO, "--", "touch", "{name}"]
    assert 'cannot start "touch"' in run.spawn([*run.mpi.launcher(3), *command]).finish(2).error()
    assert [path.name for path in run.folder.iterdir()] == ["tasks.csv"]


def test_a_spreadsheets_table_with_a_column_named_output(run_once):
    table, written = run_once.folder / "tasks.csv", run_once.folder / "results.csv"
    table.write_bytes('\ufeffn;output\r\n1,5;"a;\nb"\r\n;\r\n'.encode())
    assert "--column-prefix task_" in run_once(*MAP, "--", "echo", "{n}", code=2).error()
    run_once(*MAP, "--column-prefix", "task_", "--", "echo", "{n}")
    [row] = results(run_once.folder)
    assert (row["n"], row["output"], row["task_output"]) == ("1,5", "a;\nb", "1,5")
    table.write_text("n\n")
    run_once(*MAP, "--", "false", "{n}")
    assert written.read_text() == "n,status,seconds,host,device,output\n"


def test_a_script_with_a_missing_interpreter_fails_as_in_a_shell(run_once):
    write_tasks(run_once.folder, "x", "a")
    (run_once.folder / "script").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    (run_once.folder / "script").chmod(0o755)
    assert "#! line" in run_once(*MAP, "--", "./script", code=1).stderr
    assert results(run_once.folder, "status") == ["127"]


def test_threads_per_task_sets_the_slots_and_openmp(run_once):
    write_tasks(run_once.folder, "x", *"abcdef")
    script = shell("echo 1 >>load; sleep 0.3; echo -1 >>load; echo $OMP_NUM_THREADS")
    options = ["--devices", "cpu:7", "--threads-per-task", "3"]
    job = run_once(*MAP, *options, *script, env={"OMP_NUM_THREADS": "64"})
    steps = [int(step) for step in (run_once.folder / "load").read_text().split()]
    assert max(sum(steps[:end]) for end in range(len(steps))) == 2
    assert results(run_once.folder, "output") == ["3"] * 6 and "leaves 1 thread idle" in job.stderr


def test_each_task_sees_only_its_own_device_of_the_cuda_stand_in(run_once, stand_in_with):
    env = {**stand_in_with(), "STAND_IN_GPUS": "4", "CUDA_VISIBLE_DEVICES": "3,1"}
    write_tasks(run_once.folder, "x", *"abc")
    count = f"{run_once.program()} devices --json >$1.json; echo $CUDA_VISIBLE_DEVICES"
    run_once(*MAP, "--devices", "cpu:1,cuda:0,cuda:1", *shell(count), env=env)
    seen = {row["device"]: row["output"] for row in results(run_once.folder)}
    assert seen == {"cpu:1": "", "cuda:0": "3", "cuda:1": "1"}
    for row, output in enumerate(results(run_once.folder, "output")):
        listing = json.dumps(run_once.json(f"{row}.json"))
        assert [gpu for gpu in "0123" if f"GPU) #{gpu}" in listing] == list(output)


def test_a_task_may_be_an_mpi_program(run):
    compiler = run.mpi.mpirun.replace("mpirun", "mpicc")
    require(os.path.exists(compiler), compiler)
    source = """#include <mpi.h>
    #include <stdio.h>
    int main(void) { int n; MPI_Init(0, 0); MPI_Comm_size(MPI_COMM_WORLD, &n);
                     printf("%d\\n", n); return MPI_Finalize(); }"""
    subprocess.run(
        [compiler, "-xc", "-", "-o", run.folder / "size"], input=source.encode(), check=True
    )
    write_tasks(run.folder, "launcher", "", " ".join(run.mpi.launcher(3)))
    settings = ["OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1", "OMPI_MCA_pml=ob1"]
    settings.append("OMPI_MCA_plm_rsh_agent=false")
    run(*MAP, *TWO, "--", "env", *settings, "sh", "-c", "$0 ./size", "{launcher}", ranks=2)
    assert results(run.folder, "output") == ["1", "3"]


def test_the_logs_of_an_edited_table_are_set_aside(run_once):
    job, logs = [*MAP, "--checkpoint", "saved", "--log-dir", "logs"], run_once.folder / "logs"
    write_tasks(run_once.folder, "x", "a", "b")
    run_once(*job, "--", "echo", "{x}")
    write_tasks(run_once.folder, "x", "new", "a", "b")
    assert "logs/earlier-1" in run_once(*job, "--", "echo", "{x}").stderr
    found = {str(log.relative_to(logs)): log.read_text() for log in logs.rglob("*.out")}
    assert found == {"0.out": "new\n", "earlier-1/0.out": "a\n", "earlier-1/1.out": "b\n"}


def test_the_users_own_files_are_not_written_to(run_once):
    write_tasks(run_once.folder, "x", "a")
    for name in ["0.out", "run.sh"]:
        (run_once.folder / name).write_text("echo mine\n")
    command = ["--", "sh", "run.sh", "{x}"]
    assert "0.out is not a log" in run_once(*MAP, "--log-dir", ".", *command, code=2).error()
    assert "uses already" in run_once("map", "tasks.csv", "-o", "run.sh", *command, code=2).error()
    assert {(run_once.folder / name).read_text() for name in ["0.out", "run.sh"]} == {"echo mine\n"}


def test_a_task_that_reads_the_terminal_fails_at_once(run_once):
    require(shutil.which("script"), "script")
    write_tasks(run_once.folder, "x", "a")
    line = f"{run_once.program()} {' '.join(MAP)} -- sh -c 'read x </dev/tty' {{x}}"
    run_once.spawn(["script", "-qec", line, "/dev/null"]).finish(code=1, timeout=20)
    assert results(run_once.folder, "status") != ["0"]
