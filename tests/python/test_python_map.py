"""hetrun.map: what reaches a task, what comes back, and what a failure costs."""

import contextlib
import ctypes
import gc
import itertools
import os
import signal
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

from support import python
from support.harness import wait_for

# With this, the workers need not import pytest.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def two(hetrun):
    """The package on two slots. pytest changes a variable for each test, which restarts workers."""
    with hetrun.Runtime(devices="cpu:1,cpu:1"):
        yield hetrun


def note(path, text):
    with open(path, "a") as file:
        file.write(f"{text}\n")


def notes(path):
    return Path(path).read_text().split() if Path(path).exists() else []


@pytest.mark.quick
def test_it_gives_what_the_built_in_map_gives(two):
    offset, reused = 7, []

    def growing():
        for number in range(5):
            reused.append(number)
            yield reused

    assert two.map(lambda x: x * x + offset, range(30_000)) == [x * x + 7 for x in range(30_000)]
    assert two.map(pow, [2, 3, 4], itertools.count(1)) == [2, 9, 64]
    assert two.map(sum, growing()) == [0, 1, 3, 6, 10]
    assert two.map(lambda x: x, [None, b"", 0, (), {}]) == [None, b"", 0, (), {}]
    assert two.map(str, []) == []
    assert two.map(lambda f: f(2), (lambda x, k=k: k * x for k in range(3))) == [0, 2, 4]
    assert two.map(sum, (two.map(abs, [-n, n]) for n in range(3))) == [0, 2, 4]


def test_large_arrays_arrive_once_and_each_task_may_change_its_own(two):
    table = np.asfortranarray(np.arange(2e6).reshape(1000, -1))

    def add(array, number):
        array += number
        links = Path("/proc/self/fd").iterdir()
        files = [link for link in links if "hetrun-arguments" in str(link.resolve())]
        return array if number == 9 else array[5, 7], files[0].stat().st_size

    values, sizes = zip(*two.map(add, itertools.repeat(table), range(10)), strict=True)
    assert list(values[:9]) == [table[5, 7] + number for number in range(9)]
    assert np.array_equal(values[9], table + 9) and values[9].flags.writeable
    assert sizes[0] < 1.1 * table.nbytes


def test_bad_input_is_refused_before_any_task(two, tmp_path):
    lock, log = threading.Lock(), tmp_path / "log"

    def task(item):
        note(log, item)

    for arguments, options, message in [
        ((3, [1]), {}, "function must be callable"),
        ((task,), {}, "iterables must be given"),
        ((task, [1], 5), {}, r"iterables\[1\] must be iterable"),
        ((task, [1]), {"on_error": "ignore"}, "on_error must be"),
        ((task, [1]), {"on_mismatch": "warn"}, "on_mismatch must be"),
        ((task, [1]), {"timeout": float("nan")}, "timeout must be"),
        ((task, [1]), {"threads_per_task": 0}, "threads_per_task must be"),
        ((task, [1]), {"threads_per_task": 2}, "threads_per_task is 2, but the largest device"),
        ((lambda _: lock, [1]), {}, "function, or something that it uses, cannot be pickled"),
        ((task, [1, lock]), {}, "item 1 of the iterables cannot be pickled"),
    ]:
        with pytest.raises(ValueError, match=message):
            two.map(*arguments, **options)
    with pytest.raises(ZeroDivisionError):
        two.map(task, (1 / x for x in [1, 0]))
    assert not log.exists()


def test_a_refused_call_frees_its_shared_memory_without_the_garbage_collector(two):
    gc.collect()
    gc.disable()
    try:
        with contextlib.suppress(ValueError):
            two.map(abs, [threading.Lock()])
        files = [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
    finally:
        gc.enable()
    assert not [file for file in files if "hetrun-arguments" in file]


def test_the_first_exception_is_raised_with_its_traceback_and_later_tasks_are_dropped(two):
    def task(index):
        time.sleep({1: 0.2, 3: 600}.get(index, 0))
        return {0: 0}[index]

    with pytest.raises(KeyError) as caught:
        two.map(task, range(4))
    cause = caught.value.__cause__
    assert caught.value.args == (1,) and isinstance(cause, two.TaskError) and cause.index == 1
    assert "task 1 raised" in str(cause) and "return {0: 0}[index]" in str(cause)


def test_awkward_exceptions_and_results_fail_only_their_own_task(two):
    class Diverged(Exception):
        def __init__(self, step, *, lock=None):
            super().__init__(f"at step {step}")
            self.step, self.lock = step, lock

    class Unloadable:
        def __reduce__(self):
            return int, ("seven",)

    def throw(error):
        raise error

    tasks = [
        lambda: throw(Diverged(3)),
        lambda: throw(Diverged(4, lock=threading.Lock())),
        lambda: threading.Lock(),
        lambda: Unloadable(),
        lambda: sys.exit(3),
        lambda: next(iter([])),
        lambda: ValueError("only a value"),
    ]
    results = two.map(lambda task: task(), tasks, on_error="return")
    kinds = [Diverged, Diverged, TypeError, ValueError, two.TaskError, StopIteration, ValueError]
    assert [type(result) for result in results] == kinds
    assert [(str(it), it.step) for it in results[:2]] == [("at step 3", 3), ("at step 4", 4)]
    assert "cannot be pickled" in str(results[2].__cause__)
    assert "task 3 returned a result that cannot be unpickled" in str(results[3].__cause__)
    assert "SystemExit: 3" in str(results[4])
    assert str(two.map(lambda task: task(), tasks[-1:])[0]) == "only a value"


@pytest.mark.quick
def test_a_crash_in_the_middle_of_a_batch_costs_one_task_and_no_other_runs_twice(two, tmp_path):
    def task(index):
        note(tmp_path / "log", index)
        if index == 1500:
            ctypes.string_at(0)
        if index == 2500:
            # The fork lives on, and must not hide its parent's end.
            os._exit(0) if os.fork() else time.sleep(600)
        return index

    with pytest.raises(two.TaskError, match="task 1500 .*SIGSEGV") as caught:
        two.map(task, range(4000))
    results = caught.value.results
    assert [index for index, result in enumerate(results) if result != index] == [1500, 2500]
    assert "exited with status 0" in str(results[2500])
    assert sorted(map(int, notes(tmp_path / "log"))) == list(range(4000))


def test_a_task_that_is_killed_runs_again_until_it_is_out_of_restarts(hetrun, tmp_path):
    def task(name):
        note(tmp_path / name, os.getpid())
        if name == "always" or len(notes(tmp_path / name)) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return name

    with hetrun.Runtime(devices="cpu:1", max_restarts=1), pytest.warns(hetrun.JobWarning) as seen:
        once, always = hetrun.map(task, ["once", "always"], on_error="return")
    assert seen[0].filename == __file__
    assert once == "once" and "SIGKILL" in str(always) and "out of restarts" in str(always)
    assert len(notes(tmp_path / "always")) == 2


def test_a_timeout_ends_only_the_task_that_hangs(two):
    results = two.map(time.sleep, [0] * 999 + [600] + [0] * 999, timeout=3, on_error="return")
    assert isinstance(results.pop(999), two.TaskTimeout) and results == [None] * 1998


def test_tasks_behind_a_long_one_move_to_a_free_worker(two, tmp_path):
    def task(index):
        # Task 5000 is in a long batch, and ends only when every other task has.
        while index == 5000 and (tmp_path / "done").stat().st_size < 2 * 19_999:
            time.sleep(0.01)
        note(tmp_path / "done", 1)

    assert two.map(task, range(20_000), timeout=60) == [None] * 20_000


def test_workers_last_until_one_is_killed_or_their_setting_changes(hetrun, tmp_path, monkeypatch):
    def look(_):
        return os.getpid(), os.getcwd(), os.environ.get("COLOUR")

    with hetrun.Runtime(devices="cpu:1") as runtime:
        [first] = hetrun.map(look, [0])
        hetrun.map(os.chdir, [tmp_path])
        assert hetrun.map(look, [0]) == [first]
        os.kill(first[0], signal.SIGKILL)
        assert hetrun.map(look, [0])[0][0] != first[0]
        monkeypatch.chdir(tmp_path)
        assert hetrun.map(look, [0])[0][1] == str(tmp_path)
        monkeypatch.setenv("COLOUR", "red")
        results = []
        thread = threading.Thread(target=lambda: results.extend(hetrun.map(look, [0])))
        thread.start()
        thread.join()
        assert results[0][2] == "red" and hetrun.map(look, [0]) == results
        runtime.close()
        assert not Path(f"/proc/{results[0][0]}").exists()


def test_a_function_that_kills_every_worker_as_it_loads_fails_the_call(hetrun):
    class Fatal:
        def __call__(self, _):
            pass

        def __reduce__(self):
            return os._exit, (5,)

    with hetrun.Runtime(devices="cpu:1"), pytest.raises(hetrun.Error, match="status 5"):
        hetrun.map(Fatal(), range(100), on_error="return")


def test_a_script_needs_no_guard_and_its_tasks_see_what_it_sees(run_once):
    (run_once.folder / "model.py").write_text("def rate(x): return 2 * x\n")
    (run_once.folder / "eager.py").write_text("import hetrun\ndef f(x): pass\nhetrun.map(f, [1])\n")
    job = python.execute(
        run_once,
        """
        import functools, importlib, os, sys, time
        from random import random
        from numpy.random import rand
        import hetrun, model

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        print("begun")
        hetrun.Runtime(devices="cpu:2", report="report.json").make_default()
        assert hetrun.map(fibonacci, [80]) == [23416728348467685]
        assert hetrun.map(lambda _: sys.argv[1], [0]) == ["word"]
        draws = [hetrun.map(lambda _: (random(), rand()), [0])[0] for _ in range(2)]
        assert draws[0][0] != draws[1][0] and draws[0][1] != draws[1][1]
        hetrun.map(lambda x: print("task", x), range(200))
        assert hetrun.map(model.rate, [5]) == [10]
        open("model.py", "w").write("def rate(x): return 300 * x")
        importlib.reload(model)
        assert hetrun.map(model.rate, [5]) == [1500]
        for value in ["1", "22"]:
            open("late.py", "w").write(f"VALUE = {value!r}")
            assert hetrun.map(lambda _: __import__("late").VALUE, range(2)) == [value] * 2
        class Shape:
            def __str__(self): return "own"
        assert hetrun.map(str, [Shape()]) == ["own"]
        del Shape.__str__
        assert "Shape object" in hetrun.map(str, [Shape()])[0]
        try:
            import eager
        except ValueError as error:
            print(error)
        threads = lambda _: os.environ["OMP_NUM_THREADS"]
        assert hetrun.map(threads, [0]) == ["1"]
        assert hetrun.map(threads, [0, 1, 2], threads_per_task=2) == ["2"] * 3
        """,
        "word",
        env={"OMP_NUM_THREADS": None},
    )
    first, *lines, last = job.stdout.splitlines()
    assert first == "begun" and sorted(lines) == sorted(f"task {x}" for x in range(200))
    assert "calls hetrun.map when it is imported" in last
    report = run_once.json("report.json")
    assert (report["result"]["succeeded"], report["devices"][0]["slots"]) == (3, 1)


def test_each_task_sees_only_its_own_device_of_the_cuda_stand_in(run_once, stand_in):
    text = """
        import os, hetrun
        look = lambda _: (os.environ["HETRUN_DEVICE"], os.environ["CUDA_VISIBLE_DEVICES"])
        with hetrun.Runtime(devices="cpu:1,cuda:0,cuda:1"):
            assert dict(hetrun.map(look, range(3))) == {"cpu:1": "", "cuda:0": "3", "cuda:1": "1"}
    """
    env = {**stand_in, "STAND_IN_GPUS": "4", "CUDA_VISIBLE_DEVICES": "3,1"}
    python.execute(run_once, text, env=env)


HANGS = """
    import os, subprocess, time
    import hetrun

    def hang(_):
        subprocess.Popen(["sleep", "600"])
        open("running", "w").close()
        time.sleep(600)

    hetrun.Runtime(devices="cpu:1").make_default()
    try:
        hetrun.map(hang, range(100))
    except KeyboardInterrupt:
        print(hetrun.map(abs, [-4]))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_ctrl_c_or_the_interpreter(run_once, number):
    job = python.start(run_once, HANGS)
    wait_for((run_once.folder / "running").exists)
    job.process.send_signal(number)
    job.finish(0 if number == signal.SIGINT else -number)
    assert job.stdout == ("[4]\n" if number == signal.SIGINT else "")


def test_all_ranks_compute_and_get_the_results_and_the_errors(run):
    python.execute(
        run,
        """
        import ctypes, dataclasses, os, signal, threading, time
        import numpy as np
        from mpi4py import MPI
        import hetrun

        @dataclasses.dataclass
        class Point:
            x: int

        class Refused(Exception):
            pass

        def task(point):
            if point.x == 700:
                ctypes.string_at(0)
            if point.x == 800:
                raise Refused(point)
            return Point(-point.x)

        def raises(kind, text, *arguments, **options):
            try:
                hetrun.map(*arguments, **options)
            except kind as error:
                assert text in str(error), error
            else:
                raise AssertionError(text)

        world = MPI.COMM_WORLD
        rank = world.rank
        hetrun.Runtime(devices="cpu:1,cpu:1,cpu:1").make_default()
        assert hetrun.map(lambda _: os.getppid(), range(3)) == world.allgather(os.getpid())
        assert hetrun.map(lambda _: [v for v in os.environ if "RANK" in v], [0]) == [[]]
        results = hetrun.map(task, map(Point, range(5000)), on_error="return")
        assert [x for x in range(5000) if results[x] != Point(-x)] == [700, 800]
        assert type(results[800]) is Refused and results[800].args == (Point(800),)
        raises(Refused, "800", task, map(Point, range(790, 5000)))
        table = np.arange(1e6)
        sums = hetrun.map(table.__add__, range(4))
        assert all((sums[x] == table + x).all() for x in range(4))

        lock = threading.Lock() if rank == 1 else None
        raises(ValueError, "cannot be pickled", lambda _: lock, [1])
        raises(Exception, "division by zero", abs, (1 / (rank - x) for x in [2]))
        raises(ValueError, "rank 0 has 2 tasks, but rank 1 has 3", abs, range(2 + rank))

        last = world.bcast(os.getpid(), root=2)
        interrupt = lambda x: (x or os.kill(last, signal.SIGINT), time.sleep(600))
        raises(KeyboardInterrupt, "", interrupt, range(9))
        with hetrun.Runtime(comm=world.Split(rank % 2), devices="cpu:1"):
            assert hetrun.map(abs, [-(rank % 2)] * 3) == [rank % 2] * 3
        assert hetrun.map(abs, range(-9, 0)) == list(range(9, 0, -1))
        """,
        ranks=3,
    )


def test_ranks_whose_calls_differ_are_refused_unless_only_their_pickles_do(run_once):
    text = """
        import collections, dataclasses, numpy as np, pandas as pd, pytest, hetrun
        from scipy.interpolate import UnivariateSpline
        from scipy.spatial import KDTree
        rank = hetrun.rank()
        table, limit = np.arange(20_000.0), 0.5 + rank
        part = table + rank * (table == 777)
        for message, function, items in [
            ("an item of the iterables", abs, [1, 2 + rank]),
            ("an item of the iterables", sum, [table, part]),
            ("an item of the iterables", len, [{"a": 1, "b": rank}]),
            ("an item of the iterables", len, [pd.Series([2**60 + rank, None], dtype="Int64")]),
            ("part, which function uses,", lambda i: table[i] + part[i], [777]),
            ("limit, which function uses,", lambda x: min(x, limit), [1]),
            ("function, or something", [abs, float][rank], [1]),
        ]:
            with pytest.raises(ValueError, match=f"{message}.* differs between rank 0 and rank 1"):
                hetrun.map(function, items)
        assert hetrun.map(lambda x: x + rank, [1 + rank], on_mismatch="use_rank_0") == [1]

        # Sets and classes pickle differently on each rank, and unlike CPUs round differently.
        Case = collections.namedtuple("Case", "words frame scale")
        words, error = set("the quick brown fox jumps over a dog".split()), 1 + 2e-16 * rank
        pairs = {frozenset([word, "and", "or"]) for word in words}
        cases = [Case(pairs, pd.DataFrame({"x": table * error}), n * error) for n in range(3)]
        total = lambda case: len(pairs & case.words) + case.frame.x[2] * case.scale * error
        assert hetrun.map(total, cases) == [8, 10, 12]

        # These hold addresses, or what only rank 0 has looked up.
        tree, days = KDTree(table[:99, None]), pd.Series(7, pd.date_range("2020", periods=9))
        markers = {type("Marker", (), {})() for _ in range(9)}
        rank or repr(days) + repr(days.index.is_unique)
        assert hetrun.map(lambda x: tree.query([x])[1] + days.sum() + len(markers), [5.2]) == [77]

        # These hold a set's order, an address in a docstring, and memory that was never written.
        lengths = {word: len(word) for word in sorted(words, reverse=rank)}
        lengths["all"] = lengths
        @dataclasses.dataclass
        class Model:
            rate: object = total
        spline = UnivariateSpline(table[:50], 2 * table[:50])
        task = lambda model: lengths["all"]["fox"] + spline(2)
        assert hetrun.map(task, [Model()]) == pytest.approx([7])
    """
    assert not python.execute(run_once, text, ranks=2).stderr


def test_a_sum_inside_a_task_keeps_to_the_tasks_threads_without_a_warning(run_once):
    text = """
        import hetrun
        kernel = hetrun.Kernel("real term(const real *item, long j) { return item[0]; }")
        def task(count):
            with hetrun.Runtime() as runtime:
                return kernel(range(count), outputs=1)[0], runtime.devices[0].label
        for devices in "cpu:2", "cpu:1,cpu:1":
            with hetrun.Runtime(devices=devices):
                assert hetrun.map(task, [4, 5]) == [(6, "cpu:1"), (10, "cpu:1")]
    """
    assert not python.execute(run_once, text, env={"OMP_NUM_THREADS": None}).stderr
