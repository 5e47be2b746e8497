"""hetrun.map with a checkpoint: finished tasks are skipped, and no other call's result is used."""

import shutil
import signal
import sys

from support import python
from support.harness import ROOT, wait_for

# Each task logs its number. The script has sets and classes, whose pickles differ between runs.
SCRIPT = """
    import dataclasses, enum, os, sys, time
    import hetrun

    SCALE = {scale}
    NAMES = {{"alpha", "beta", "gamma", "delta"}}

    class Mode(enum.Enum):
        FAST = 1

    @dataclasses.dataclass
    class Case:
        x: int
        mode: Mode = Mode.FAST

    def task(case):
        import model
        with open("log", "a") as log:
            log.write(f"{{case.x}}\\n")
        while os.path.exists(f"hang-{{case.x}}"):
            time.sleep(0.01)
        assert not os.path.exists(f"fail-{{case.x}}")
        return Case(model.rate() * SCALE * case.x + len(NAMES))

    hetrun.Runtime(devices="cpu:1", checkpoint="saved", **{options}).make_default()
    for _ in range({calls}):
        results = hetrun.map(task, [Case(int(word)) for word in sys.argv[1:]])
        assert all(type(result) is Case for result in results)
    if hetrun.rank() == 0:
        print([result.x for result in results])
"""


def start(run, cases, scale=1, rate=1, calls=1, ranks=None, **options):
    (run.folder / "model.py").write_text("from constants import rate\n")
    (run.folder / "constants.py").write_text(f"def rate(): return {rate}\n")
    (run.folder / "log").write_text("")
    text = SCRIPT.format(scale=scale, calls=calls, options=options)
    return python.start(run, text, *cases, ranks=ranks, env={"PYTHONDONTWRITEBYTECODE": "1"})


def logged(run):
    return sorted(int(word) for word in (run.folder / "log").read_text().split())


def complete(run, cases, scale=1, rate=1, **options):
    """Checks the results, and returns the tasks that have run."""
    job = start(run, cases, scale, rate, **options).finish()
    assert job.stdout == f"{[rate * scale * x + 4 for x in cases]}\n"
    return logged(run)


def test_a_result_is_used_again_only_for_the_same_code_and_arguments(run_once):
    (run_once.folder / "fail-2").touch()
    assert "AssertionError" in start(run_once, [1, 2, 3], ranks=2).finish(None).stderr
    (run_once.folder / "fail-2").unlink()
    assert complete(run_once, [3, 2, 1, 5, 1], ranks=2) == [1, 2, 5]
    assert complete(run_once, [1, 2], scale=2) == [1, 2]
    assert complete(run_once, [1, 2], rate=3) == [1, 2]
    assert complete(run_once, [1, 2, 5], calls=2) == [1, 2, 5]


def test_a_damaged_result_is_computed_again(run_once):
    complete(run_once, [1, 2, 3])
    [file] = (run_once.folder / "saved").glob("map-*/results.*")
    contents = bytearray(file.read_bytes())
    contents[40] ^= 1
    file.write_bytes(contents[:-1])
    assert complete(run_once, [1, 2, 3]) == [1, 3]


def test_the_walltime_and_a_kill_lose_no_finished_task(run_once):
    (run_once.folder / "hang-3").touch()
    job = start(run_once, range(1, 6))
    files = lambda: (run_once.folder / "saved").glob("map-*/results.*")  # noqa: E731
    wait_for(lambda: sum(file.read_bytes().count(b"_find_class") for file in files()) == 2)
    job.process.kill()
    job.finish(-signal.SIGKILL)
    assert "stopped by the walltime" in start(run_once, range(1, 6), walltime=2).finish(75).stderr
    (run_once.folder / "hang-3").unlink()
    assert complete(run_once, range(1, 6)) == [3, 4, 5]


def test_the_command_line_and_the_variables_count_where_a_task_reads_them(run_once):
    text = """
        import os, sys, hetrun
        def task(x):
            print("ran", os.environ["PBS_QUEUE"])
            return x * int(sys.argv[1]) * int(os.getenv("FACTOR"))
        with hetrun.Runtime(devices="cpu:1", checkpoint="saved"):
            print(hetrun.map(task, [7]))
    """
    for word, factor, queue, printed in [
        (2, "1", "a", "ran a\n[14]\n"),
        (2, "1", "b", "[14]\n"),
        (3, "1", "b", "ran b\n[21]\n"),
        (3, "5", "b", "ran b\n[105]\n"),
    ]:
        env = {"FACTOR": factor, "PBS_QUEUE": queue}
        assert python.execute(run_once, text, word, env=env).stdout == printed


def test_a_module_that_only_the_task_can_find_is_never_taken_as_unchanged(run_once):
    text = """
        import sys, hetrun
        def task(_):
            sys.path.insert(0, "lib")
            import helper
            return helper.VALUE
        with hetrun.Runtime(devices="cpu:1", checkpoint="saved"):
            print(hetrun.map(task, [0]))
    """
    (run_once.folder / "lib").mkdir()
    for value in [1, 22]:
        (run_once.folder / "lib/helper.py").write_text(f"VALUE = {value}")
        job = python.execute(run_once, text)
        assert job.stdout == f"[{value}]\n"
        assert "script.py:8: JobWarning: the function changes sys.path" in job.stderr


def test_under_launch_a_lost_rank_costs_no_finished_call(run_once):
    text = """
import os, hetrun
def task(x):
    with open("log", "a") as log:
        log.write(f"{x}\\n")
    if x == 15 and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getppid(), 9)
    return -x
assert hetrun.map(task, range(10)) + hetrun.map(task, range(10, 20)) == [-x for x in range(20)]
"""
    (run_once.folder / "script.py").write_text(text)
    words = ["-n2", "--checkpoint=saved", "--program", "--", sys.executable, "script.py"]
    run_once.launch(*words, env=python.environment(run_once.mpi)).finish()
    assert logged(run_once)[:11] == list(range(11))
    assert logged(run_once).count(15) == 2
    assert not list((run_once.folder / "saved").glob("map-*"))


def test_under_launch_a_returned_failure_is_kept_until_the_script_fails(run_once):
    text = """
import os, sys, hetrun
def task(x):
    with open("log", "a") as log:
        log.write(f"{x}\\n")
    return 1 / x if x < 2 else os._exit(1)
results = hetrun.map(task, range(3), on_error="return")
assert [type(it) for it in results] == [ZeroDivisionError, float, hetrun.TaskError]
sys.exit(int(open("status").read()))
"""
    (run_once.folder / "script.py").write_text(text)
    for walltime, status, runs in [(600, 75, 3), (700, 3, 3), (800, 0, 5)]:
        (run_once.folder / "status").write_text(str(status))
        words = [f"--walltime={walltime}", "--program", "--", sys.executable, "script.py"]
        run_once.launch(*words, env=python.environment(run_once.mpi)).finish(status)
        assert len(logged(run_once)) == runs
    assert not list(run_once.folder.glob("hetrun-checkpoint-*"))
    assert "leave mpirun out" in run_once.launch("--program", "--", "mpirun", "x").finish(2).error()


def test_the_stored_results_of_version_1_are_used(run_once):
    """A map's folder is named after Python's version, so a first run makes it for the fixture."""
    fixture, saved = ROOT / "tests/fixtures/checkpoint-program-v1", run_once.folder / "saved"
    (run_once.folder / "mark").write_text("two bytes or more")

    def launch(status, *options):
        words = [*options, "--checkpoint=saved", "--program", "--", sys.executable]
        job = run_once.launch(
            *words, fixture / "script.py", status, env=python.environment(run_once.mpi)
        )
        return job.finish(status).stdout

    launch(75)
    shutil.copy(fixture / "hetrun-results-1", saved)
    for name in ["results.v1.1.0", "failures.v1.1.0"]:
        shutil.copy(fixture / name, next(saved.glob("map-*")))
    printed = launch(0, "--events=events.jsonl")
    assert printed == "[3.0, 6.0, 14.0]\n[ZeroDivisionError('division by zero'), 0.5]\n"
    assert not run_once.events("sum_finished") and not run_once.events("task_failed")
