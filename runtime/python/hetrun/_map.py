"""`hetrun.map`: any Python function, for many arguments, on all cores or GPUs."""

from __future__ import annotations

import math
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, overload

from . import _map_worker, _native
from ._call import take_turn
from ._checks import to_count, to_length
from ._errors import TaskError, TaskTimeout
from ._map_arguments import ArgumentWriter
from ._map_fingerprint import Fingerprints
from ._map_pickling import Classes, FunctionPickler
from ._map_ranks import match_ranks
from ._runtime import begin

R = TypeVar("R")

# A worker gets the caller's `sys.path`, and last the folder of this package.
START_WORKER = (
    "import sys; sys.path[:] = sys.argv[1:]; import hetrun; sys.path.pop(); "
    "hetrun._map_worker.main()"
)
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


@dataclass(frozen=True)
class Request:
    """One call, as the compiled part takes it."""

    count: int
    files: _native.MapFiles
    command: list[str]
    threads_per_task: int | None
    timeout: float | None
    raises: bool
    fingerprints: tuple[str, list[bytes]] | None


def find_first_folder() -> list[str]:
    try:
        return [os.getcwd()]
    except OSError:
        return []


# Where an empty entry of `sys.path` found modules, before any change of directory.
FIRST_FOLDER = find_first_folder()


def worker_command() -> list[str]:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    path = [entry for entry in sys.path if isinstance(entry, str)]
    path += FIRST_FOLDER if "" in path else []
    return [sys.executable, *flags, "-c", START_WORKER, *path, PACKAGE_FOLDER]


@overload
def map(
    function: Callable[..., R],
    /,
    *iterables: Iterable[Any],
    on_error: Literal["raise"] = "raise",
    timeout: float | None = None,
    threads_per_task: int | None = None,
    on_mismatch: Literal["raise", "use_rank_0"] = "raise",
) -> list[R]: ...
@overload
def map(
    function: Callable[..., R],
    /,
    *iterables: Iterable[Any],
    on_error: Literal["return"],
    timeout: float | None = None,
    threads_per_task: int | None = None,
    on_mismatch: Literal["raise", "use_rank_0"] = "raise",
) -> list[R | Exception]: ...
def map(
    function: Callable[..., Any],
    /,
    *iterables: Iterable[Any],
    on_error: str = "raise",
    timeout: float | None = None,
    threads_per_task: int | None = None,
    on_mismatch: str = "raise",
) -> list[Any]:
    """The list of `function`'s results for the items of `iterables`, computed in worker processes.

    >>> hetrun.map(lambda x, y: x**y, [2, 3, 4], [5, 2, 1])
    [32, 9, 4]

    Each call of the function is a task. Tasks start in order, each as soon as a core or a GPU is
    free. A task that crashes its worker costs no other task. Under ``mpirun`` all ranks make
    the same call, share its tasks, and get all the results.

    Args:
        function: Any callable that cloudpickle can pickle, such as a lambda or a closure.
        iterables: One for each of the function's arguments, as for the built-in ``map``.
        on_error: "raise" raises the exception of the first task that has failed. "return" puts
            each such exception in the place of the task's result.
        timeout: The seconds after which a task is killed. It then fails with a `TaskTimeout`.
        threads_per_task: The CPU threads that one task uses, and its ``OMP_NUM_THREADS``.
        on_mismatch: If the ranks' functions or arguments differ, "raise" raises ValueError, and
            "use_rank_0" gives every rank the results for those of rank 0.

    Raises:
        ValueError: An argument is wrong, or cannot be pickled. No task has run.
        hetrun.TaskError: A task has crashed its worker. Any exception that a task raises keeps its
            type, and has a `TaskError` as its ``__cause__``, with the task's index and traceback.
        hetrun.Stopped: The results so far are saved, and the same call continues from them.
    """
    if _map_worker.is_loading:
        raise ValueError(
            "the function's module calls hetrun.map when it is imported, and each worker imports "
            "it; move that call into a function, or below `if __name__ == '__main__':`"
        )
    call, classes = begin("hetrun.map"), Classes()
    with take_turn():
        is_saved = _native.has_checkpoint(call.native)
    # An iterator may make calls of hetrun itself, so it runs before this call begins.
    keywords = on_error, on_mismatch, timeout, threads_per_task
    prepared = attempt(lambda: prepare(function, iterables, classes, is_saved, *keywords))
    with call:
        workers = call.ranks.kept.setdefault("map", _native.MapWorkers())
        request = call.agree(prepared)
        match_ranks(call, function, request.files, request.count, classes, on_mismatch == "raise")
        contents, failures = call.run(_native.run_map, workers, request)
        # The results need the memory that the arguments have.
        del request
    return unpack(contents, failures, classes, on_error == "raise")


def attempt(work: Callable[[], R]) -> Callable[[], R]:
    """Does `work` now. Returns a function that gives up its result, or raises its exception."""
    try:
        return [work()].pop
    except BaseException as exception:
        # An exception that stayed in this frame would keep the call's memory in a cycle.
        raised = [exception]

    def fail() -> R:
        raise raised.pop()

    return fail


def unpack(
    contents: list[bytes | None], failures: list[tuple[int, int]], classes: Classes, raises: bool
) -> list[Any]:
    """Replaces each task's pickle by its result or its exception."""
    results: list[Any] = contents
    errors: dict[int, Exception] = {}
    with classes.in_use():
        for index, kind in failures:
            errors[index], results[index] = to_exception(index, kind, results[index]), None
        for index, pickled in enumerate(results):
            try:
                results[index] = pickled and pickle.loads(pickled)
            except Exception as error:
                what = f"task {index} returned a result that cannot be unpickled"
                errors[index] = with_cause(error, TaskError(what, index))
    for index, failure in errors.items():
        results[index] = failure
    if errors and raises:
        first = errors[min(errors)]
        if isinstance(first, TaskError) and all(kind != _map_worker.RAISED for _, kind in failures):
            first.results = results
        raise first
    return results


def prepare(
    function: Callable[..., Any],
    iterables: tuple[Any, ...],
    classes: Classes,
    is_saved: bool,
    on_error: Any,
    on_mismatch: Any,
    timeout: Any,
    threads_per_task: Any,
) -> Request:
    """Checks the arguments, and pickles the function and the items."""
    if not callable(function):
        raise ValueError(f"function must be callable, not {function!r:.60}")
    if not iterables:
        raise ValueError("iterables must be given: one for each argument of the function")
    if not isinstance(on_error, str) or on_error not in ("raise", "return"):
        raise ValueError(f"on_error must be 'raise' or 'return', not {on_error!r:.60}")
    if not isinstance(on_mismatch, str) or on_mismatch not in ("raise", "use_rank_0"):
        raise ValueError(f"on_mismatch must be 'raise' or 'use_rank_0', not {on_mismatch!r:.60}")
    seconds = math.inf if timeout is None else to_length("timeout", timeout)
    threads = None if threads_per_task is None else to_count("threads_per_task", threads_per_task)
    iterators = []
    for position, iterable in enumerate(iterables):
        try:
            iterators.append(iter(iterable))
        except TypeError as error:
            raise ValueError(f"iterables[{position}] must be iterable: {error}") from error

    files = _native.MapFiles()
    function_descriptor, arguments_descriptor = files.descriptors()
    with (
        open(function_descriptor, "wb", closefd=False) as function_file,
        open(arguments_descriptor, "wb", closefd=False) as arguments_file,
    ):
        pickler, writer = (
            FunctionPickler(function_file, classes),
            ArgumentWriter(arguments_file, classes),
        )
        try:
            pickler.dump(sys.argv)
            pickler.dump(function)
            fingerprints = Fingerprints(function, classes) if is_saved else None
        except Exception as error:
            raise unpicklable("function, or something that it uses,", error) from error
        for index, arguments in enumerate(zip(*iterators, strict=False)):
            try:
                writer.add(arguments)
                if fingerprints:
                    fingerprints.add(arguments)
            except Exception as error:
                raise unpicklable(f"item {index} of the iterables", error) from error
        try:
            pickler.dump_classes()
        except Exception as error:
            raise unpicklable("the class of an item of the iterables", error) from error
        count = writer.finish()
    # What the script has printed comes before what its tasks print.
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    return Request(
        count=count,
        files=files,
        command=worker_command(),
        threads_per_task=threads,
        timeout=seconds if seconds < math.inf else None,
        raises=on_error == "raise",
        fingerprints=(fingerprints.finish(), fingerprints.arguments) if fingerprints else None,
    )


def unpicklable(name: str, error: Exception) -> Exception:
    if isinstance(error, MemoryError | OSError):
        return type(error)(f"{name} cannot be copied to shared memory: {error}")
    return ValueError(f"{name} cannot be pickled, so no worker can get it: {error}")


def to_exception(index: int, kind: int, contents: bytes) -> Exception:
    """That of a task which has failed."""
    if kind != _map_worker.RAISED:
        error = TaskTimeout if kind == _map_worker.TIMED_OUT else TaskError
        return error(f"task {index} {contents.decode()}", index)
    text, pickled = pickle.loads(contents)
    cause = TaskError(f"task {index} {text}", index)
    try:
        return with_cause(pickle.loads(pickled), cause) if pickled else cause
    except Exception:
        return cause


def with_cause(error: Exception, cause: TaskError) -> Exception:
    # A frozen dataclass refuses a plain assignment.
    object.__setattr__(error, "__cause__", cause)
    return error
