"""The package's own exceptions. Bad input raises the built-in ValueError."""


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
