"""The keywords of Runtime as the engine's run options."""

import datetime
import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from . import _native

# These are made absolute, since a script may change its folder after it has opened the runtime.
PATHS = {"checkpoint", "history", "report", "trace", "events", "log_dir"}


def to_words(options: Mapping[str, object]) -> list[tuple[str, str]]:
    """Each option's name and value, as the command takes them."""
    given = {name: value for name, value in sorted(options.items()) if value is not None}
    if given.pop("quiet", False):
        given.setdefault("progress", False)
    return [(name.replace("_", "-"), to_text(name, value)) for name, value in given.items()]


def to_text(name: str, value: object) -> str:
    if name in PATHS:
        if not isinstance(value, str | os.PathLike) or not os.fspath(value):
            raise ValueError(f"{name} must be a path, not {value!r}")
        return os.path.abspath(os.path.expanduser(value))
    if isinstance(value, bool | np.bool_):
        return ("none", "auto")[bool(value)] if name == "progress" else str(value).lower()
    if isinstance(value, datetime.timedelta):
        return str(value.total_seconds())
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(str(part) for part in value)
    return str(value)


def to_handle(comm: Any) -> int | None:
    """The Fortran handle of an mpi4py communicator, which any MPI can turn back into its own."""
    mpi: Any = sys.modules.get("mpi4py.MPI")
    if comm is not None and not (mpi and isinstance(comm, mpi.Comm)):
        raise ValueError(f"comm must be a communicator of mpi4py, not {type(comm).__name__}")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        if comm is not None:
            raise ValueError("comm cannot be used, since MPI is not running")
        return None
    library, is_started = _native.mpi_library()
    if not is_started and (comm is not None or mpi.COMM_WORLD.size > 1):
        own, other = (re.split("[,\n\0]", name)[0] for name in [library, mpi.Get_library_version()])
        raise ValueError(
            f"hetrun runs {own}, but mpi4py runs another MPI library ({other}); "
            "install the two for the same MPI"
        )
    return None if comm is None or comm == mpi.COMM_WORLD else int(comm.py2f())
