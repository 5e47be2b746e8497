"""One call that all ranks make together, so that an exception on one of them reaches all."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
import traceback
import warnings
import zlib
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, Concatenate, ParamSpec, TypeVar

from . import _native
from ._errors import Error, JobWarning, Stopped
from ._progress import Progress

T = TypeVar("T")
P = ParamSpec("P")

HAS_ENDED = "it has ended without making this call, which all ranks must make together"

_turn = threading.RLock()


def take_turn() -> threading.RLock:
    """The lock that a thread holds during a call. A call uses all the cores, and MPI besides."""
    return _turn


def free_turn() -> None:
    """In the child of a fork, where the thread that held the lock may be gone."""
    global _turn
    _turn = threading.RLock()


os.register_at_fork(after_in_child=free_turn)


class Ranks:
    """The engine's runtime, and how far this rank has come in its calls."""

    def __init__(self, native: _native.Runtime) -> None:
        self.native = native
        self.completed_calls = 0
        self.is_in_call = False
        #: What calls keep for the next, such as buffers, each under a name of its own.
        self.kept: dict[str, Any] = {}

    def depart(self, cause: str) -> None:
        """Has the other ranks raise `cause` in their next call, which this rank will not join."""
        self.native.depart(self.completed_calls, cause)

    def close(self) -> None:
        self.depart(HAS_ENDED)
        self.kept.clear()
        self.native.close()


class Call:
    """Use `agree` for whatever can fail on one rank alone, and then `run` for the engine's work."""

    def __init__(self, ranks: Ranks, name: str) -> None:
        self.ranks, self.native, self.name = ranks, ranks.native, name
        self.progress = Progress()
        #: Whether the other ranks leave the call too, if this one does now.
        self.is_settled = False
        #: A call that is interrupted before all ranks have come does not count: some may skip it.
        self.is_counted = True
        self.has_met = False
        #: The script's handler of Ctrl-C, while `handle_interrupt` stands in for it.
        self.handler: Any = None
        self.is_preparing = False

    def __enter__(self) -> Call:
        self.turn = take_turn()
        self.turn.acquire()
        try:
            if self.ranks.is_in_call:
                raise Error(f"{self.name} was called during another call of hetrun")
            self.native.begin_call(self.ranks.completed_calls + 1)
            if self.native.size > 1 and self.progress.is_on_main_thread:
                self.handler = signal.getsignal(signal.SIGINT)
                if callable(self.handler):
                    signal.signal(signal.SIGINT, self.handle_interrupt)
            self.ranks.is_in_call = True
        except BaseException:
            self.turn.release()
            raise
        return self

    def __exit__(
        self, kind: type | None, exception: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if exception is not None and not self.is_settled and self.native.size > 1:
                self.ranks.depart(f"{exception!r} in {self.name}")
            self.ranks.completed_calls += self.is_counted
            texts = self.native.take_warnings()
        finally:
            self.ranks.is_in_call = False
            self.turn.release()
            if self.handler and signal.getsignal(signal.SIGINT) == self.handle_interrupt:
                signal.signal(signal.SIGINT, self.handler)
        self.progress.erase()
        if self.native.rank == 0:
            for text in texts:
                warnings.warn(text, JobWarning, stacklevel=3)
            # Python says nothing of an exit that has a status.
            if isinstance(exception, Stopped):
                print(f"hetrun: {exception}", file=sys.stderr)
        if self.progress.interrupt and self.progress.interrupt is not exception:
            raise self.progress.interrupt

    def handle_interrupt(self, number: int, frame: FrameType | None) -> None:
        """Holds back what the script's handler raises, until all ranks can leave the call."""
        try:
            self.handler(number, frame)
        except BaseException as interrupt:
            self.progress.interrupt = self.progress.interrupt or interrupt
            if self.is_preparing:
                self.is_preparing = False
                raise

    def meet(self) -> None:
        """Waits for the other ranks. If one is interrupted before all have come, all raise."""
        # Once the ranks have met, they are in one call, from whichever lines they have made it.
        place = 0 if self.has_met else place_of_call()
        self.has_met, interrupt = self.native.meet(self.progress, place)
        self.progress.interrupt = self.progress.interrupt or interrupt
        if not self.has_met:
            self.is_counted = False
            raise self.refuse(self.progress.interrupt or KeyboardInterrupt())

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, which JSON must be able to hold."""
        texts, interrupt = self.native.exchange(json.dumps(value))
        # To raise it now would leave the other ranks in the middle of the call.
        self.progress.interrupt = self.progress.interrupt or interrupt
        return [json.loads(text) for text in texts]

    def refuse(self, exception: BaseException) -> BaseException:
        """Returns an `exception` that every rank is about to raise."""
        self.is_settled = True
        return exception

    def agree(self, prepare: Callable[[], T]) -> T:
        """The result of `prepare`, unless that has raised on any rank. Then all ranks raise."""
        if self.native.size == 1:
            return prepare()
        failure = None
        try:
            self.is_preparing = True
            result = prepare()
            self.is_preparing = False
        except KeyboardInterrupt as interrupt:
            self.is_preparing, self.progress.interrupt = False, interrupt
        except BaseException as exception:
            self.is_preparing, failure = False, exception
        try:
            self.meet()
            is_input = isinstance(failure, ValueError)
            text = None if failure is None else str(failure) if is_input else repr(failure)
            answers = self.exchange([self.name, is_input, text])
            if failure is not None:
                raise self.refuse(failure)
        finally:
            # An exception that stayed in this frame would keep the call's memory in a cycle.
            failure = None
        for rank, (_, is_input, text) in enumerate(answers):
            if text is not None:
                raise self.refuse((ValueError if is_input else Error)(f"rank {rank}: {text}"))
        for rank, (name, _, _) in enumerate(answers):
            if name != answers[0][0]:
                cause = f"rank 0 calls {answers[0][0]}, but rank {rank} calls {name}"
                raise self.refuse(ValueError(f"all ranks must make the same calls: {cause}"))
        return result

    def run(
        self,
        function: Callable[Concatenate[_native.Runtime, Progress, P], T],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> T:
        """Calls a `function` of the engine, which ends in the same way on all ranks."""
        self.is_settled = True
        return function(self.native, self.progress, *arguments, **keywords)


def place_of_call() -> int:
    """A hash of the lines that have led to this call, which is the same on every rank."""
    lines = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(sys._getframe())]
    return zlib.crc32(repr(lines).encode())
