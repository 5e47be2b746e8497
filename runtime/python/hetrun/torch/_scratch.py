"""Blocks of memory whose home is a file: the scratch file, or a file of weights."""

import bisect
import collections
import contextlib
import ctypes
import errno
import fcntl
import functools
import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np

from .. import _native
from .._errors import Error

PAGE_BYTES = mmap.PAGESIZE
HUGE_PAGE_BYTES = 2 << 20
MAP_FIXED = 0x10
MAP_FAILED = ctypes.c_void_p(-1).value
MADV_POPULATE_READ, MADV_POPULATE_WRITE = 22, 23
FS_IOC_GETFLAGS, FS_IOC_SETFLAGS, FS_NOCOW_FL = 0x80086601, 0x40086602, 0x800000
# The top three bits of an entry of /proc/self/pagemap. The third, 1, marks a page of a file.
IS_SWAPPED, IS_PRESENT = 2, 4

libc = ctypes.CDLL(None, use_errno=True)
# Calls through this one keep the interpreter's lock, which suits those that are over at once.
brief_libc = ctypes.PyDLL(None)
RANGE: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [*RANGE, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
libc.madvise.argtypes = brief_libc.madvise.argtypes = [*RANGE, ctypes.c_int]
brief_libc.munmap.argtypes = RANGE
libc.pwrite.restype = ctypes.c_ssize_t
libc.pwrite.argtypes = [ctypes.c_int, *RANGE, ctypes.c_long]


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def whole_pages(size: int) -> int:
    return round_up(size, PAGE_BYTES)


def last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def write_in_place(file: int) -> None:
    """Btrfs would need new room whenever a page is written again, which on a full disk is a SIGBUS.

    The file must be empty. Other file systems refuse or ignore the flag.
    """
    with contextlib.suppress(OSError):
        fcntl.ioctl(file, FS_IOC_GETFLAGS, flags := ctypes.c_long())
        fcntl.ioctl(file, FS_IOC_SETFLAGS, ctypes.c_long(flags.value | FS_NOCOW_FL))


class Scratch:
    """A file without a name, which is given out in extents and vanishes with the process."""

    def __init__(self) -> None:
        try:
            self.file = _native.scratch_file()
        except OSError as cause:
            raise Error(f"cannot offload: {cause}; set TMPDIR to a folder on a disk") from None
        write_in_place(self.file)
        self._end = 0
        self._free: list[tuple[int, int]] = []  # offset and size, in order, never adjacent
        self._lock = threading.Lock()
        # The garbage collector returns extents at any moment, even while the lock is held.
        self.returned: collections.deque[tuple[int, int]] = collections.deque()

    def store(self, address: int, size: int) -> int:
        """Writes memory to a new extent, and returns the extent's offset."""
        offset = None
        try:
            offset, done = self._allocate(whole_pages(size)), 0
            while done < size:
                written = libc.pwrite(self.file, address + done, size - done, offset + done)
                if written < 0 and ctypes.get_errno() != errno.EINTR:
                    raise last_error()
                done += max(written, 0)
        except OSError as cause:
            if offset is not None:
                self.returned.append((offset, whole_pages(size)))
            folder = os.path.dirname(os.readlink(f"/proc/self/fd/{self.file}"))
            raise Error(
                f"cannot offload more than {self._end / 2**20:.1f}MiB to {folder}: "
                f"{cause.strerror}; set TMPDIR to a folder on a disk with room"
            ) from None
        return offset

    def _allocate(self, size: int) -> int:
        with self._lock:
            while self.returned:
                self._merge(*self.returned.popleft())
            for at, (offset, room) in enumerate(self._free):
                if room >= size:
                    self._free[at : at + 1] = [(offset + size, room - size)] * (room > size)
                    return offset
            # Writing to a mapped page for which the disk has no room would be a SIGBUS.
            os.posix_fallocate(self.file, self._end, size)
            self._end += size
            return self._end - size

    def _merge(self, offset: int, size: int) -> None:
        at = bisect.bisect(self._free, (offset, size))
        if at < len(self._free) and self._free[at][0] == offset + size:
            size += self._free.pop(at)[1]
        if at and sum(self._free[at - 1]) == offset:
            at -= 1
            offset, before = self._free.pop(at)
            size += before
        self._free.insert(at, (offset, size))


@functools.cache
def scratch() -> Scratch:
    return Scratch()


# A forked child must not give out its parent's extents.
os.register_at_fork(after_in_child=scratch.cache_clear)


def map_pages(file: int, offset: int, size: int, flags: int, address: int | None = None) -> int:
    start: int = libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, file, offset)
    if start == MAP_FAILED:
        raise Error(f"cannot map {size} bytes of an offloaded tensor: {last_error().strerror}")
    return start


class Block:
    """Mapped pages, which can be read and written whether they are in memory or not.

    A block of a file of weights is *borrowed*: it is mapped privately, so the file never changes.
    What is written to a borrowed block exists only in memory, until `own` moves the block.
    """

    def __init__(self, file: int, offset: int, size: int, home: Scratch | None) -> None:
        lead = offset % PAGE_BYTES
        self.size = whole_pages(lead + size)
        flags = mmap.MAP_SHARED if home else mmap.MAP_PRIVATE
        # Linux caches a file in folios of up to a huge page, which a reused extent may cut. To map
        # a part of one for writing takes a fault for each page, so the mapping has margins.
        self._unit = HUGE_PAGE_BYTES if home and size >= HUGE_PAGE_BYTES // 16 else PAGE_BYTES
        first = offset - offset % self._unit
        length = round_up(offset + size, self._unit) - first
        self._base = map_pages(file, first, length, flags)
        self.start = self._base + offset - lead - first
        self.is_borrowed = home is None
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (self.start + lead, False),
        }
        # Other exit handlers may still read the tensors.
        weakref.finalize(self, brief_libc.munmap, self._base, length).atexit = False
        if home:
            self._occupy(home, offset)

    @classmethod
    def copy_of(cls, address: int, size: int) -> "Block":
        home = scratch()
        return cls(home.file, home.store(address, size), size, home)

    def own(self) -> None:
        """Moves a borrowed block to the scratch file. Its address stays the same."""
        if self.is_borrowed:
            home = scratch()
            offset = home.store(self.start, self.size)
            self._occupy(home, offset)
            map_pages(home.file, offset, self.size, mmap.MAP_SHARED | MAP_FIXED, self.start)
            self.is_borrowed = False

    def borrow(self) -> None:
        """In a forked child: makes sure that what it writes does not reach the parent."""
        if not self.is_borrowed:
            map_pages(*self._extent, self.size, mmap.MAP_PRIVATE | MAP_FIXED, self.start)
            self.is_borrowed = True

    def page_in(self, start: int, size: int, writes: bool) -> None:
        advice = MADV_POPULATE_WRITE if writes else MADV_POPULATE_READ
        if libc.madvise(start, size, advice) == 0:
            return
        if ctypes.get_errno() == errno.EFAULT:
            raise Error(
                "a file of weights has been cut short while the model was using it"
                if self.is_borrowed
                else "the disk of the offloaded tensors is full or has failed"
            )
        libc.madvise(start, size, mmap.MADV_WILLNEED)  # all that Linux has before 5.14

    def page_out(self, start: int, size: int) -> None:
        if self.is_borrowed and self._is_written():
            self.own()
        lead = (start - self._base) % self._unit
        brief_libc.madvise(start - lead, round_up(lead + size, self._unit), mmap.MADV_DONTNEED)

    def _is_written(self) -> bool:
        """Whether a page of a borrowed block is no longer the file's. True if Linux won't say."""
        size, offset = (8 * value // PAGE_BYTES for value in (self.size, self.start))
        try:
            with open("/proc/self/pagemap", "rb", buffering=0) as file:
                entries = os.pread(file.fileno(), size, offset)
        except OSError:
            return True
        kinds = np.frombuffer(entries, np.uint64) >> np.uint64(61)
        return len(entries) < size or bool(((kinds == IS_PRESENT) | (kinds == IS_SWAPPED)).any())

    def _occupy(self, home: Scratch, offset: int) -> None:
        self._extent = home.file, offset
        weakref.finalize(self, home.returned.append, (offset, self.size)).atexit = False
