"""The file that holds the arguments of all tasks of a call, and that each worker maps.

It has a pickle for each task, and one copy of each large array, however many tasks get that array.
At its end are the start of each pickle, the arrays of each task, and where those two lists begin.
"""

import pickle
import struct
from array import array
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from . import _native
from ._map_pickling import Classes, Pickler

# A smaller array stays inside its task's pickle.
LARGE_BYTES = 1 << 16
TRAILER = struct.Struct("=QQ")


class ArgumentWriter:
    def __init__(self, file: IO[bytes], classes: Classes) -> None:
        self.file = file
        self.starts = array("Q")
        self.places_by_hash: dict[int, slice] = {}
        self.places_by_task: dict[int, list[slice]] = {}
        large: list[pickle.PickleBuffer] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < LARGE_BYTES:
                return True
            large.append(buffer)
            return False

        self.large = large
        self.pickler = Pickler(file, classes, buffer_callback=is_small)

    def add(self, arguments: tuple[Any, ...]) -> None:
        self.starts.append(self.file.tell())
        self.pickler.dump(arguments)
        self.pickler.memo = {}
        if self.large:
            self.places_by_task[len(self.starts) - 1] = [self.place(it.raw()) for it in self.large]
            self.large.clear()

    def place(self, contents: memoryview) -> slice:
        key = _native.hash_bytes(np.frombuffer(contents, np.uint8))
        if key not in self.places_by_hash:
            start = self.file.tell()
            self.places_by_hash[key] = slice(start, start + self.file.write(contents))
        return self.places_by_hash[key]

    def finish(self) -> int:
        """Returns the number of tasks."""
        start = self.file.tell()
        end = start + self.file.write(self.starts.tobytes())
        self.file.write(pickle.dumps(self.places_by_task) + TRAILER.pack(start, end))
        self.file.flush()
        return len(self.starts)


class ArgumentReader:
    def __init__(self, contents: memoryview) -> None:
        start, end = TRAILER.unpack(contents[-TRAILER.size :])
        self.contents = contents
        self.starts = contents[start:end].cast("Q")
        self.places_by_task: dict[int, list[slice]] = pickle.loads(contents[end:])

    def load(self, task: int, wrap: Callable[[memoryview], Any] = bytearray) -> Any:
        """By default the task gets arrays of its own, which it may change."""
        places = self.places_by_task.get(task)
        buffers = [wrap(self.contents[place]) for place in places] if places else None
        return pickle.loads(self.contents[self.starts[task] :], buffers=buffers)
