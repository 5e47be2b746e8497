"""The ranks and devices that calls run on, and which runtime a call uses."""

from __future__ import annotations

import atexit
import importlib
import os
import sys
import threading
import traceback
from types import TracebackType
from typing import Any, NamedTuple

from . import _native, _options
from ._call import HAS_ENDED, Call, Ranks, take_turn
from ._errors import Error


class Device(NamedTuple):
    """A GPU, or the CPU threads of one rank."""

    rank: int
    host: str
    #: Such as ``cpu:8`` for eight threads, or ``cuda:0``.
    label: str
    name: str


class Runtime:
    """The devices of all ranks, and the options with which calls run on them.

    Calls inside the ``with`` block use this runtime, which is closed at the block's end::

        with hetrun.Runtime(devices="cpu:4", checkpoint="saved"):
            y = gauss(items, targets, H=0.3)

    Calls outside any block use a default runtime, which the first of them opens.

    Args:
        comm: An mpi4py communicator, all of whose ranks make this call. The default is all ranks.
        devices: Each node's devices: "auto", "cpu", "gpu", or a list such as "cpu:4,cuda:0".
        checkpoint: A folder in which long calls save their progress, and from which they continue.
        options: Other run options, with underscores for dashes, such as ``walltime="2:00:00"``,
            ``report="run.json"``, ``reproducible=True`` or ``progress=False``.
    """

    __module__ = "hetrun"

    def __init__(
        self,
        comm: Any = None,
        devices: str | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        **options: object,
    ) -> None:
        handle = _options.to_handle(comm)
        try:
            words = _options.to_words({"devices": devices, "checkpoint": checkpoint, **options})
            refusal = None
        except ValueError as error:
            # The other ranks wait for this one, so the engine raises the error, on all of them.
            words, refusal = [], str(error)
        if _state.is_fork_of_rank:
            raise Error(
                "a process that was forked from an MPI rank cannot use hetrun; "
                "use hetrun.map, or multiprocessing's start method 'spawn'"
            )
        with take_turn():
            self._ranks = Ranks(_native.Runtime(handle, words, refusal))
        _state.open.add(self)
        multiprocessing = sys.modules.get("multiprocessing")
        if options.get("tee") and multiprocessing and multiprocessing.parent_process():
            # Such a child may leave by os._exit, and then runs only these finalisers.
            multiprocessing.util.Finalize(None, _native.finish_tee, exitpriority=0)

    @property
    def rank(self) -> int:
        """This process's number among the runtime's ranks, from 0."""
        return self._ranks.native.rank

    @property
    def size(self) -> int:
        """The number of ranks, which is 1 without ``mpirun``."""
        return self._ranks.native.size

    @property
    def devices(self) -> list[Device]:
        """The devices of all ranks."""
        with take_turn():
            return [Device(*device) for device in self._ranks.native.devices()]

    def make_default(self) -> Runtime:
        """Has all calls outside a ``with`` block use this runtime, as suits a notebook.

        The runtime that was the default until now is closed.
        """
        if _state.default is not None and _state.default is not self:
            _state.default.close()
        _state.default = self
        return self

    def close(self) -> None:
        """Ends the runtime's workers. Closing it again does nothing."""
        with take_turn():
            if self in _state.open:
                self._ranks.close()
            _state.open.discard(self)
        if _state.default is self:
            _state.default = None

    def __enter__(self) -> Runtime:
        _state.entered.append((threading.current_thread(), self))
        return self

    def __exit__(
        self, kind: type | None, exception: BaseException | None, trace: TracebackType | None
    ) -> None:
        entry = (threading.current_thread(), self)
        if entry in _state.entered:
            _state.entered.remove(entry)
        is_orderly = isinstance(exception, SystemExit) and exception.code in (None, 0, 75)
        if exception is not None and not is_orderly and self in _state.open:
            self._ranks.depart(describe(exception))
        self.close()

    def __repr__(self) -> str:
        return f"<hetrun.Runtime, rank {self.rank} of {self.size}>"


def describe(exception: BaseException) -> str:
    return traceback.format_exception_only(exception)[-1].strip()


class State:
    """This process's runtimes."""

    def __init__(self, is_fork_of_rank: bool = False) -> None:
        self.is_fork_of_rank = is_fork_of_rank
        self.default: Runtime | None = None
        self.open: set[Runtime] = set()
        #: The `with` blocks under way, oldest first.
        self.entered: list[tuple[threading.Thread, Runtime]] = []


_state = State()


def current() -> Runtime:
    """That of this thread's innermost `with` block, else of the main thread's, else the default."""
    if _state.entered:
        for thread in threading.current_thread(), threading.main_thread():
            for owner, runtime in _state.entered[::-1]:
                if owner is thread:
                    return runtime
    if _state.default is not None:
        return _state.default
    with take_turn():
        return _state.default or Runtime().make_default()


def begin(name: str) -> Call:
    """A call on the current runtime, for a `with` statement. `name` is what the user has called."""
    return Call(current()._ranks, name)


def rank() -> int:
    """This process's number among the ranks of the current runtime, from 0.

    Use it to print or save a result only once: ``if hetrun.rank() == 0``. Like any first call it
    opens the default runtime, so all ranks must come to it.
    """
    return current().rank


def size() -> int:
    """The number of ranks of the current runtime, which is 1 without ``mpirun``."""
    return current().size


def uncaught_exception() -> BaseException | None:
    """That which has ended the script. Interactive shells and pytest keep others in its place."""
    trace = getattr(sys, "last_traceback", None)
    module = trace and trace.tb_frame.f_globals.get("__name__")
    return sys.last_value if module in ("__main__", "runpy") and not hasattr(sys, "ps1") else None


def has_other_ranks_in_mpi4py() -> bool:
    mpi: Any = sys.modules.get("mpi4py.MPI")
    return bool(mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1)


@atexit.register
def close_all() -> None:
    """Runs before MPI is finalised. A daemon thread's call is left to end with the process."""
    exception = uncaught_exception()
    cause = HAS_ENDED if exception is None else describe(exception)
    # mpi4py would finalise MPI, and so wait for ranks that may be waiting for this one.
    aborts = exception is not None and not _state.is_fork_of_rank and has_other_ranks_in_mpi4py()
    if aborts:
        # The other ranks abort too, as soon as they hear that this one has departed.
        _native.await_launcher_reading()
    for runtime in list(_state.open):
        runtime._ranks.depart(cause)
        runtime._ranks.close()
    if _state.is_fork_of_rank:
        return
    _native.leave_lobby(cause)
    if aborts:
        importlib.import_module("mpi4py.run").set_abort_status(1)


def forget_all() -> None:
    """The child of a fork has none of its parent's threads and workers, so it starts afresh."""
    global _state
    is_rank = _state.is_fork_of_rank or _native.mpi_library()[1]
    _state = State(is_fork_of_rank=is_rank)


os.register_at_fork(after_in_child=forget_all)
