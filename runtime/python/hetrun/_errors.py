"""The package's own exceptions. Bad input raises the built-in ValueError."""

from typing import Any


class Error(RuntimeError):
    """A job has failed through no fault of its arguments, as when an item kills every worker."""

    __module__ = "hetrun"


class Stopped(SystemExit):
    """A call has saved its work in the checkpoint and stopped, usually for the walltime.

    Unless it is caught, the script exits with status 75, on which a batch job is resubmitted.
    Like any SystemExit it passes through ``except Exception``.
    """

    __module__ = "hetrun"

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = 75


class JobWarning(RuntimeWarning):
    """Something went wrong without failing the call, such as a worker that had to be replaced."""

    __module__ = "hetrun"


class TaskError(Error):
    """A task of `hetrun.map` has failed. If the task has raised an exception, this is its cause.

    Attributes:
        index: The task's place among the results, from 0.
        results: If `map` raises this for a task that crashed or timed out, and no task has raised
            an exception: what ``on_error="return"`` would have given. Otherwise None.
    """

    __module__ = "hetrun"

    def __init__(self, message: str, index: int = -1) -> None:
        super().__init__(message)
        self.index = index
        self.results: list[Any] | None = None


class TaskTimeout(TaskError):
    """A task of `hetrun.map` has run for longer than its timeout, and was killed."""

    __module__ = "hetrun"
