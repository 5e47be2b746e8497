"""Scripts under mpirun, with and without mpi4py."""

import textwrap

import pytest

from support import python
from support.harness import every_launcher

PRELUDE = """
import numpy as np
import hetrun

scale = hetrun.Kernel("real term(const real *item, const real *target) { return item[0] * target[0]; }")
x = np.arange(1.0, 1001)

def check():
    assert scale(x, [1, 2]).tolist() == [500500, 1001000]

def refusal(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
"""  # noqa: E501
WITH_MPI4PY = "from mpi4py import MPI\n"


def script(text, first=""):
    return first + PRELUDE + textwrap.dedent(text)


@every_launcher
def test_bad_input_on_one_rank_reaches_all(run):
    text = """
        is_odd = hetrun.rank() == 1
        class Broken:
            def __array__(self, *_, **__):
                raise OSError("the disk is gone")
        for items, own, others in [
            (x[None, None], "ValueError: items must have", "ValueError: rank 1: items must have"),
            (Broken(), "OSError: the disk", "Error: rank 1: OSError('the disk is gone')"),
            (x[1:], *["ValueError: rank 0 has items of (1000, 1) float64"] * 2),
            (x[::-1], *["ValueError: items differs between rank 0 and rank 1"] * 2),
        ]:
            message = refusal(lambda: scale(items if is_odd else x, [1]))
            assert message.startswith(own if is_odd else others), message
            check()
        assert "must have" in refusal(lambda: scale.operator(x[None, None] if is_odd else x, x))
        message = refusal(lambda: hetrun.Runtime(checkpoint=3 if is_odd else None))
        assert "checkpoint must be a path" in message
        check()
    """
    python.execute(run, script(text), ranks=3)


def test_ranks_that_differ_by_rounding_compute_on_the_numbers_of_rank_0(run_once):
    text = """
        x = hetrun.keep(x * (1 + 1e-13 * hetrun.rank()))
        for _ in range(30):
            check()
        # As in a solver, whose vectors shrink while their errors stay.
        for size in [1, 1e-9]:
            vector = size * np.arange(1000) + 1e-13 * hetrun.rank()
            assert abs(scale((vector, x), [1]) / (499500 * size) - 1) < 1e-12
        for stamps in [1.7e9 + np.arange(1000) + hetrun.rank(), 1 + 1e-6 * hetrun.rank()]:
            x[:] = stamps
            assert "items differs" in refusal(check)
    """
    python.execute(run_once, script(text), ranks=3)


@pytest.mark.parametrize("first", ["", WITH_MPI4PY], ids=["alone", "with mpi4py"])
@pytest.mark.parametrize("rank", [0, 2])
def test_an_uncaught_exception_on_one_rank_ends_the_job(run, first, rank):
    text = f"""
        check()
        if hetrun.rank() == {rank}:
            raise KeyError("a mistake")
        check()
    """
    job = python.execute(run, script(text, first), ranks=3, code=None)
    assert "KeyError: 'a mistake'" in job.stderr


@pytest.mark.parametrize("rank", [0, 2])
def test_an_exception_that_leaves_a_with_block_reaches_the_next_call_of_all(run, rank):
    text = f"""
        def block():
            with hetrun.Runtime():
                check()
                if hetrun.rank() == {rank}:
                    raise KeyError("a mistake")
                check()
        assert refusal(block).endswith("KeyError: 'a mistake'")
        check()
    """
    python.execute(run, script(text), ranks=3)


def test_the_communicators_of_mpi4py(run):
    text = """
        world = MPI.COMM_WORLD
        half = world.Split(world.rank % 2)
        pending = half.irecv()
        with hetrun.Runtime(half, devices="cpu") as runtime:
            assert (runtime.rank, hetrun.size()) == (half.rank, half.size)
            assert {device.rank for device in runtime.devices} <= set(range(half.size))
            for _ in range(1 + world.rank % 2):
                assert scale(x, [world.rank % 2]) == 500500 * (world.rank % 2)
        half.send("mine", half.rank)
        assert pending.wait() == "mine" and world.allreduce(1) == hetrun.size() == 3
        assert "null" in refusal(lambda: hetrun.Runtime(MPI.COMM_NULL))
        check()
    """
    assert not python.execute(run, script(text, WITH_MPI4PY), ranks=3).stderr


def test_mpi4py_may_come_second_or_finalise_first(run):
    text = """
        check()
        from mpi4py import MPI
        assert MPI.COMM_WORLD.allreduce(1) == 2
        check()
        MPI.Finalize()
        assert refusal(check) == "ValueError: MPI has been finalised"
    """
    python.execute(run, script(text), ranks=2)


@every_launcher
@pytest.mark.parametrize("rank", [0, 1])
def test_a_call_on_one_rank_alone_fails_when_the_others_end(run, rank):
    text = f"""
        for _ in range(5):
            with hetrun.Runtime(devices="cpu"):
                check()
        if hetrun.rank() == {rank}:
            print(refusal(check))
    """
    job = python.execute(run, script(text), ranks=3)
    assert "it has ended without making this call" in job.stdout


@every_launcher
def test_ranks_that_end_at_different_times_leave_no_message_behind(run):
    text = """
        import time
        for late in [0, 2, None]:
            with hetrun.Runtime(devices="cpu"):
                check()
                time.sleep(1 if hetrun.rank() == late else 0)
        check()
    """
    job = python.execute(run, script(text), ranks=3)
    assert job.stdout + job.stderr == ""


@pytest.mark.parametrize("rank", [0, 1])
def test_opening_a_runtime_fails_once_another_rank_has_ended(run, rank):
    text = f"""
        with hetrun.Runtime(devices="cpu") as runtime:
            check()
        if runtime.rank == {rank}:
            print(refusal(check))
    """
    assert "it has ended without" in python.execute(run, script(text), ranks=2).stdout


def test_an_exception_before_the_first_call_ends_a_job_with_mpi4py(run):
    text = """
        assert MPI.COMM_WORLD.rank == 0, "a mistake"
        check()
    """
    job = python.execute(run, script(text, WITH_MPI4PY), ranks=2, code=None)
    assert "AssertionError: a mistake" in job.stderr


def test_a_rank_aborts_only_when_a_slow_launcher_has_read_its_traceback(run):
    """MPICH's would drop the rest. The first exit handler to be registered is the last to run."""
    first = """
import atexit, fcntl, os, signal, subprocess, termios
@atexit.register
def note_unread_output():
    with open(f"unread{rank}", "wb") as file:
        file.write(fcntl.ioctl(2, termios.FIONREAD, bytes(4)))
"""
    text = """
        if rank := MPI.COMM_WORLD.rank:
            os.kill(os.getppid(), signal.SIGSTOP)
            subprocess.Popen(f"sleep 0.3; kill -CONT {os.getppid()}", shell=True)
            raise KeyError("a mistake")
        MPI.COMM_WORLD.Barrier()
    """
    job = python.execute(run, script(text, first + WITH_MPI4PY), ranks=2, code=None)
    assert (run.folder / "unread1").read_bytes() == bytes(4)
    assert "KeyError: 'a mistake'" in job.stderr


@pytest.mark.parametrize("skips", [False, True], ids=["call is reached", "call is skipped"])
def test_an_interrupt_ends_the_wait_for_a_slower_rank_and_leaves_the_runtime_usable(run, skips):
    """The slow rank comes only when the interrupted one has left the call."""
    text = f"""
        import os, signal, time
        def interrupt_the_wait(_, frame):
            if frame.f_code.co_name == "meet":
                raise KeyboardInterrupt
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        signal.signal(signal.SIGALRM, interrupt_the_wait)
        check()
        for interrupted, slow in [(0, 2), (1, 0), (2, 1)]:
            try:
                while hetrun.rank() == slow and not os.path.exists(f"left{{slow}}"):
                    time.sleep(0.01)
                if hetrun.rank() == slow and {skips}:
                    raise KeyboardInterrupt
                if hetrun.rank() == interrupted:
                    signal.setitimer(signal.ITIMER_REAL, 0.2)
                scale(x, [3])
                assert False
            except KeyboardInterrupt:
                open(f"left{{slow}}", "w").close()
            check()
    """
    assert not python.execute(run, script(text), ranks=3).stderr


def test_one_interrupt_of_all_waiting_ranks_is_raised_once_on_each(run):
    """Rank 1 has not yet looked for its own signal when it hears of that of rank 0."""
    text = """
        import os, signal
        def tell_of_the_wait(turn):
            await_function("meet")
            open(f"waiting{turn}", "w").close()
        def interrupt_the_wait(turn):
            await_function("meet")
            while not os.path.exists(f"waiting{turn}"):
                time.sleep(0.01)
            time.sleep(0.1)
            # This keeps the GIL, so rank 0 cannot leave the call between the two signals.
            list(map(os.kill, pids[1::-1], [signal.SIGINT] * 2))
        pids = MPI.COMM_WORLD.allgather(os.getpid())
        signal.signal(signal.SIGINT, signal.default_int_handler)
        check()
        for turn in range(4):
            MPI.COMM_WORLD.Barrier()
            try:
                if hetrun.rank() < 2:
                    watch = [interrupt_the_wait, tell_of_the_wait][hetrun.rank()]
                    threading.Thread(target=watch, args=[turn]).start()
                while hetrun.rank() == 2 and not os.path.exists(f"left{turn}"):
                    time.sleep(0.01)
                scale(x, [3])
                assert False
            except KeyboardInterrupt:
                open(f"left{turn}", "w").close()
            check()
    """
    first = WITH_MPI4PY + python.AWAIT_FUNCTION
    assert not python.execute(run, script(text, first), ranks=3).stderr


def test_an_interrupt_while_the_ranks_compare_their_arrays_leaves_the_runtime_usable(run_once):
    text = """
        import signal, sys
        def interrupt(frame, event, _):
            if event == "call" and frame.f_code.co_name == "match_ranks":
                signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for call in check, lambda: hetrun.map(abs, [1]), lambda: hetrun.kmeans(x, 2):
            sys.setprofile(interrupt)
            try:
                call()
                assert False
            except KeyboardInterrupt:
                sys.setprofile(None)
            check()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    """
    assert not python.execute(run_once, script(text), ranks=2).stderr
