"""The run options of a runtime, and how messages spell them."""

import re
import sys
import textwrap

import numpy as np
import pytest

from support import python

COUNT = "real term(const real *item, long j) { return 1; }"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 2, 3]}, "^weights has 3 weights, but"),
        ({"weights": [0]}, "^weights must not all be zero"),
        ({"weights": [1], "schedule": "learned"}, '^weights needs schedule="static"$'),
        ({"max_restarts": -1}, "'-1' for 'max_restarts':"),
        ({"tee": True}, "^tee needs log_dir$"),
        ({"report": "same", "trace": "same"}, "^trace names"),
        ({"heartbeat_timeout": 5}, "'heartbeat_timeout'; .* give it to hetrun launch"),
        ({"enable_tensor_offload": True}, "see hetrun.torch.offload"),
    ],
)
def test_a_refusal_names_options_as_python_does(hetrun, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = np.arange(9.0)
    for call in lambda: hetrun.Kernel(COUNT)(rows, outputs=1), lambda: hetrun.kmeans(rows, 2):
        with pytest.raises(ValueError, match=message), hetrun.Runtime(devices="cpu", **options):
            call()


def test_memory_limit_refuses_rows_or_a_result_that_pass_it(hetrun):
    with hetrun.Runtime(devices="cpu", memory_limit="1MiB"):
        for rows, outputs in (2**18, 1), (1, 2**18):
            with pytest.raises(ValueError, match="free under memory_limit$"):
                hetrun.Kernel(COUNT)(np.ones(rows), outputs=outputs)
        assert hetrun.Kernel(COUNT)(np.ones(1000), outputs=1) == 1000


def test_a_quoted_line_of_the_source_keeps_its_dashes(hetrun):
    source = "real term(const real *item, long j) { int chunk = 2; return --chunk }"
    source += " // there is no option 'x - 1'"
    with pytest.raises(ValueError, match=re.escape(source)):
        hetrun.Kernel(source)([1], outputs=1)


def test_log_dir_gets_the_output_of_each_worker_of_all_ranks(run_once):
    text = f"""
        import os, hetrun
        def task(number):
            print("task", number)
            number < 2 or os.abort()
        with hetrun.Runtime(devices="cpu:1,cpu:1", log_dir="logs", no_history=True):
            hetrun.Kernel("{COUNT}")(range(9), outputs=1)
            hetrun.map(task, [0, 1])
        with hetrun.Runtime(devices="cpu:1", log_dir="shown", tee=True):
            hetrun.map(task, [2, 1], on_error="return")
    """
    job = python.execute(run_once, text, ranks=2)

    def read(path):
        return (run_once.folder / path).read_text()

    assert [read(f"logs/attempt_0/map{n}/stdout.log") for n in (0, 1)] == ["task 0\n", "task 1\n"]
    assert read("logs/attempt_0/0/stderr.log") == ""
    assert "Aborted" in read("shown/attempt_0/map0/stderr.log")
    assert read("shown/attempt_1/map0/stdout.log") == "task 1\n"
    assert sorted(job.stdout.splitlines()) == ["[map0]: task 1", "[map0]: task 2"]


@pytest.mark.parametrize("start", ["main()", "get_context('fork').Process(target=main).start()"])
def test_tee_loses_no_line_to_a_paused_reader_and_holds_up_no_close(run_once, start):
    """The lines are more than the reader's pipe holds, and the worker's own pipe takes the rest.
    The reader begins only after the runtime has closed, and the task's child keeps that pipe open.
    """
    (run_once.folder / "script.py").write_text(
        textwrap.dedent("""
            import subprocess, hetrun
            from multiprocessing import get_context
            def task(line):
                subprocess.Popen(["sleep", "600"], start_new_session=True)
                print(line * 900, end="")
            def main():
                with hetrun.Runtime(devices="cpu:1", log_dir="logs", tee=True):
                    hetrun.map(task, ["x" * 99 + "\\n"])
                open("closed", "w").close()
        """)
        + start
    )
    line = '"$0" script.py | { until [ -e closed ]; do sleep 0.01; done; sleep 1.5; cat; }'
    job = run_once.spawn(["sh", "-c", line, sys.executable], python.environment(run_once.mpi))
    job.process.wait(60)
    assert job.stdout.count(f"[map0]: {'x' * 99}\n") == 900, job.stderr
    assert (run_once.folder / "logs/attempt_0/map0/stdout.log").stat().st_size == 900 * 100


def test_a_sum_inside_a_worker_of_exec_keeps_to_the_workers_threads(run_once):
    text = f"""
        import hetrun
        with hetrun.Runtime() as runtime:
            assert hetrun.Kernel("{COUNT}")(range(9), outputs=1) == 9
            assert runtime.size == 1 and [it.label for it in runtime.devices] == ["cpu:1"]
    """
    (run_once.folder / "script.py").write_text(textwrap.dedent(text))
    words = ["exec", "--devices", "cpu:1,cpu:1", "--quiet", "--", sys.executable, "script.py"]
    variables = {**python.environment(run_once.mpi), "OMP_NUM_THREADS": None}
    assert not run_once.spawn([run_once.mpi.folder / "hetrun", *words], variables).finish().stderr
