"""work.h, for the contenders in Python. A call releases the interpreter's lock."""

import ctypes
import os

LIBRARY = ctypes.CDLL(os.environ["WORK_LIBRARY"])
LIBRARY.work_items.restype = ctypes.c_int64
LIBRARY.work_run.argtypes = [ctypes.c_int64, ctypes.c_int64]
LIBRARY.work_run.restype = ctypes.c_double
LIBRARY.work_answer.argtypes = [ctypes.c_double]


def firsts(batch: int) -> range:
    """The first item of each batch."""
    return range(0, LIBRARY.work_items(), batch)


def run(first: int, batch: int) -> float:
    return float(LIBRARY.work_run(first, first + batch))


def answer(total: float) -> None:
    LIBRARY.work_answer(total)
