"""The package inside someone's interpreter: signals, threads, forks, exits and what it shows."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import textwrap

import pytest

from support import python
from support.harness import wait_for

# `slow(n)` takes about n times 10 ms of one core, and is right only if each item counts once.
PRELUDE = '''
import os, pathlib, signal, sys, threading, time
import numpy as np
import hetrun

count = hetrun.Kernel("""real term(const real *item, long j) {
    real x = 1;
    for (long i = 0; i < SPINS; i++) x = x * 0.5 + 1;
    return item[0] * x / 2;
}""")

def slow(n, spins=4e3):
    assert count(np.arange(1000.0 * n), outputs=1, SPINS=spins) == 500 * n * (1000 * n - 1)

def until(condition):
    """Makes ever longer calls, for a test that needs one to last a second."""
    for n in 4 ** np.arange(2, 8):
        slow(n)
        if condition():
            return
'''


def script(text):
    return python.AWAIT_FUNCTION + PRELUDE + textwrap.dedent(text)


def test_importing_starts_nothing(run_once):
    text = """
        import os, signal, sys, numpy
        def state():
            children = open(f"/proc/self/task/{os.getpid()}/children").read()
            caught = [line for line in open("/proc/self/status") if line.startswith("SigCgt")]
            return children, caught, os.listdir("/proc/self/task"), os.listdir("/proc/self/fd")
        before = state()
        import hetrun
        hetrun.Kernel("real term(const real *item, long j) { return 1; }")
        assert state() == before
        assert not {"scipy", "pandas", "mpi4py", "IPython"} & set(sys.modules)
    """
    python.execute(run_once, text)


@pytest.mark.parametrize("spins", [4e3, 1e13], ids=["many items", "an endless item"])
@pytest.mark.parametrize("ranks", [None, 2])
def test_ctrl_c_on_one_rank_stops_the_call_on_all(run_once, ranks, spins):
    """A Python thread sends the signal, so this also shows that the call has released the GIL."""
    text = f"""
        def interrupt():
            await_function("run")
            time.sleep(0.4)
            os.kill(os.getpid(), signal.SIGINT)
        slow(1)
        for _ in range(2):
            if hetrun.rank() == hetrun.size() - 1:
                threading.Thread(target=interrupt).start()
            try:
                slow(1000, spins={spins} * 1000)
            except KeyboardInterrupt:
                print("interrupted")
            slow(2)
    """
    job = python.execute(run_once, script(text), ranks=ranks)
    assert job.stdout.count("interrupted") == 2 * (ranks or 1) and not job.stderr


def test_ctrl_c_ends_the_compiler(run_once):
    compiler = run_once.folder / "cc"
    compiler.write_text(
        '#!/bin/sh\n[ "$1" != --version ] && mv slow compiling 2>&- && sleep 600\nexec cc "$@"\n'
    )
    compiler.chmod(0o755)
    text = """
        def interrupt():
            while not os.path.exists("compiling"):
                time.sleep(0.005)
            os.kill(os.getpid(), signal.SIGINT)
        pathlib.Path("slow").touch()
        threading.Thread(target=interrupt, daemon=True).start()
        try:
            slow(1)
        except KeyboardInterrupt:
            slow(1)
            print("interrupted")
    """
    job = python.execute(run_once, script(text), env={"CC": str(compiler)})
    assert (job.stdout, job.stderr) == ("interrupted\n", "")


def test_a_handler_of_the_script_interrupts_too_or_lets_the_call_go_on(run_once):
    text = """
        ticks = []
        def tick(*_):
            ticks.append(1)
            if len(ticks) == 5:
                raise TimeoutError
        slow(1)
        signal.signal(signal.SIGALRM, tick)
        signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
        try:
            slow(1000, spins=1e7)
        except TimeoutError:
            slow(20)
            signal.alarm(0)
            print("timed out")
    """
    assert python.execute(run_once, script(text)).stdout == "timed out\n"


def test_threads_share_the_workers(run_once):
    text = """
        import contextlib
        def workers():
            found = set()
            for path in pathlib.Path("/proc").glob("[0-9]*"):
                with contextlib.suppress(OSError):
                    if b"PPid:\\t%d\\n" % os.getpid() in (path / "status").read_bytes():
                        found.add(path.name)
            return found
        done, seen = [], []
        for _ in range(3):
            threads = [threading.Thread(target=lambda n=n: done.append(slow(n))) for n in [1, 2, 3]]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
            while len({task.name for task in pathlib.Path("/proc/self/task").iterdir()} & {
                str(thread.native_id) for thread in threads
            }):
                time.sleep(0.01)
            seen.append(workers())
        assert len(done) == 9 and seen[0] and seen[0] == seen[1] == seen[2]
    """
    assert not python.execute(run_once, script(text)).stderr


def test_a_forked_child_has_a_runtime_and_copies_of_its_own(run_once):
    text = """
        import multiprocessing
        x = hetrun.keep(np.ones(10))
        def total(value):
            x[:] = value
            return count(x, outputs=1, SPINS=100.0)[0]
        assert total(1) == 10
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pending = pool.map_async(total, range(50))
            while not pending.ready():
                assert total(1) == 10
            assert pending.get() == list(range(0, 500, 10))
        if os.fork() == 0:
            sys.exit()
        os.wait()
        assert total(2) == 20
    """
    assert "JobWarning" not in python.execute(run_once, script(text)).stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_no_worker_outlives_a_killed_interpreter(run_once, number):
    text = """
        thread = threading.Thread(target=slow, args=[1])
        thread.start(), thread.join()
        print("started")
        slow(1, spins=1e13)
    """
    job = python.start(run_once, script(text))
    wait_for(lambda: job.stdout or job.has_ended())
    (worker, *_) = python.workers(job)
    job.signal(worker, signal.SIGSTOP if number == signal.SIGKILL else signal.SIGCONT)
    job.process.send_signal(number)
    job.finish(-number)


def test_a_daemon_thread_in_a_call_does_not_hold_up_the_exit(run_once):
    text = """
        slow(1)
        thread = threading.Thread(target=slow, args=[1, 1e13], daemon=True)
        thread.start()
        await_function("run", thread)
        time.sleep(0.3)
    """
    assert not python.execute(run_once, script(text)).stderr


def test_a_terminal_gets_a_bar_and_a_log_does_not(run_once):
    text = script("""
        started = time.monotonic()
        def has_lasted():
            global started
            started, before = time.monotonic(), started
            return started - before > 2
        slow(1)
        until(lambda: os.path.exists("seen") if sys.stderr.isatty() else has_lasted())
    """)
    in_log = python.start(run_once, text)
    ours, theirs = pty.openpty()
    env = {**os.environ, **python.environment(run_once.mpi), "TERM": "xterm"}
    with subprocess.Popen(
        [sys.executable, "script.py"], cwd=run_once.folder, env=env, stderr=theirs
    ) as job:
        os.close(theirs)
        shown, bar = b"", rb"\[#+ *\] +\d+%"
        with pytest.raises(OSError):
            while True:
                shown += os.read(ours, 4096)
                if re.search(bar, shown):
                    (run_once.folder / "seen").touch()
    os.close(ours)
    assert job.returncode == 0 and not in_log.finish().stderr
    assert re.search(bar, shown) and shown.endswith(b"\r\x1b[K")


def test_a_notebook_gets_a_bar_and_can_interrupt(run_once):
    text = f"""
        import json, sys
        from jupyter_client.manager import KernelManager
        manager = KernelManager(transport="ipc")
        manager.start_kernel()
        client = manager.client()
        client.start_channels()
        client.wait_for_ready(60)
        def show(message):
            print(json.dumps([message["msg_type"], message["content"]]))
            if message["msg_type"] == "update_display_data" and bars:
                bars.pop() or manager.interrupt_kernel()
        bars = [False]
        # The kernel would drop a request that comes right after an error.
        cell = {PRELUDE!r} + "slow(1000, 1e6)"
        client.execute_interactive(cell, output_hook=show, stop_on_error=False)
        client.execute_interactive("slow(1); print('usable')", output_hook=show)
        manager.shutdown_kernel()
    """
    home = {"HOME": str(run_once.folder)}
    lines = python.execute(run_once, text, env=home).stdout.splitlines()
    messages = [json.loads(line) for line in lines]
    bars = [content["data"]["text/html"] for kind, content in messages if "display" in kind]
    assert bars[0].startswith("<progress value=") and bars[-1] == ""
    assert [it["ename"] for kind, it in messages if kind == "error"] == ["KeyboardInterrupt"]
    assert "".join(it["text"] for kind, it in messages if kind == "stream") == "usable\n"


@pytest.mark.parametrize("ranks", [None, 3])
def test_a_report_and_a_trace_tell_of_the_latest_call(run_once, ranks):
    text = """
        with hetrun.Runtime(devices="cpu", report="run.json", trace=pathlib.Path("trace.json")):
            os.chdir("/")
            slow(5), slow(3), slow(3)
    """
    python.execute(run_once, script(text), ranks=ranks)
    report = run_once.json("run.json")
    assert (report["state"], report["items"], report["app"]) == ("done", 3000, "kernel")
    assert sum(device["share"] for device in report["devices"]) == pytest.approx(1)
    assert any(event["name"] == "chunk" for event in run_once.json("trace.json")["traceEvents"])
    run_once("report", "run.json", "-o", "run.html")


def test_an_interrupted_call_continues_from_its_checkpoint(run_once):
    """The master waits for a signal handler, so the call cannot end before that has looked."""
    text = """
        import json
        def interrupt_after_some_work(*_):
            if any(json.loads(line).get("done", 0) > 0.2 for line in open("events.jsonl")):
                signal.raise_signal(signal.SIGINT)
            signal.setitimer(signal.ITIMER_REAL, 0.01)
        signal.signal(signal.SIGALRM, interrupt_after_some_work)
        with hetrun.Runtime(checkpoint="saved", events="events.jsonl", report="run.json"):
            interrupt_after_some_work()
            try:
                slow(100, spins=2e4)
            except KeyboardInterrupt:
                slow(100, spins=2e4)
    """
    python.execute(run_once, script(text))
    assert 0.1 < run_once.json("run.json")["resumed_share"] < 1
    assert not list((run_once.folder / "saved").iterdir())


def test_the_walltime_ends_the_script_with_75(run_once):
    text = """
        with hetrun.Runtime(checkpoint="saved", walltime=2):
            try:
                slow(1000, spins=1e6)
            except Exception:
                pass
    """
    job = python.execute(run_once, script(text), code=75)
    assert job.stderr == "hetrun: stopped by the walltime; the same call continues\n"
