"""Which copies of arrays last from one call to the next."""

import os
import weakref
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from ._arrays import Table, to_numpy
from ._call import Call
from ._packed import Packed, Recent

T = TypeVar("T")

# A kept array has a copy for each way in which it was used lately: alone or joined, as f32 or f64.
COPIES_OF_KEPT_MAX = 3
# Each copy holds a file open, so only the kept arrays that were used last have theirs.
KEPT_WITH_COPIES_MAX = 100
# The memory of an array that is not kept serves the next call, if it is no larger than this.
SPARE_BYTES_MAX = 16 << 20
SPARES_MAX = 4

# By the `id` of each kept array that is still alive.
_kept: dict[int, Recent] = {}
# Those that have copies. The one that was used last is at the end.
_used: dict[int, Recent] = {}


@overload
def keep(array: list[Any]) -> NDArray[Any]: ...
@overload
def keep(array: T) -> T: ...
def keep(array: Any) -> Any:
    """Has the ranks and GPUs keep their copies of `array` between calls, and returns `array`.

    Use it for an array that many calls read, such as the points of an iterative solve. The copies
    go when the array does. You may still change the array: each call compares it with its copy,
    so no result is stale. A list is returned as a NumPy array, and a tuple's arrays are all kept.
    """
    Table("the array to keep", array)
    return keep_checked(array)


def keep_checked(array: Any) -> Any:
    """As `keep`, for what has been read as a table already. To read a GPU's array is to copy it."""
    if isinstance(array, tuple):
        return tuple(keep_checked(part) for part in array)
    if not type(array).__weakrefoffset__:
        array = to_numpy("the array to keep", array)
    if id(array) not in _kept:
        _kept[id(array)] = Recent(COPIES_OF_KEPT_MAX)
        weakref.finalize(array, release, id(array)).atexit = False
    return array


def release(identity: int) -> None:
    _kept.pop(identity, None)
    _used.pop(identity, None)


def pack(call: Call, table: Table, dtype: np.dtype[Any]) -> Packed:
    """This rank's copy of `table` as `dtype`, up to date. Use it only during this call."""
    for place, array in enumerate(table.arrays):
        if copies := _kept.get(id(array)):
            _used[id(array)] = _used.pop(id(array), copies)
            if len(_used) > KEPT_WITH_COPIES_MAX:
                _used.pop(next(iter(_used))).copies.clear()
            # Items and targets share a copy, unless each joins other columns to the kept array.
            role = (table.name, place) if len(table.arrays) > 1 else None
            packed = copies.get(role, call, table, dtype)
            packed.refresh(table)
            return packed
    if table.rows * table.columns * dtype.itemsize > SPARE_BYTES_MAX:
        packed = Packed(call, table, dtype)
    else:
        spares = call.ranks.kept.setdefault("spare copies", Recent(SPARES_MAX))
        packed = spares.get(table.name, call, table, dtype)
    packed.fill(table)
    return packed


def forget_copies() -> None:
    """The child of a fork shares the copies' memory with its parent, and must not write there."""
    for copies in _kept.values():
        copies.copies.clear()


os.register_at_fork(after_in_child=forget_copies)
