"""Makes sure that all ranks give `hetrun.map` the same function and arguments.

Rank 0's are the ones that run, which would mislead a rank that has passed others. Equal objects
may have different pickles, and unlike CPUs round differently. So where the pickles differ, the
objects are compared: their floats as a sum's arrays are, and all else exactly.
"""

import inspect
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import BLOCK_VALUES, DOUBLE, SINGLE, is_from
from ._call import Call
from ._map_arguments import LARGE_BYTES, ArgumentReader
from ._map_fingerprint import FunctionHasher, Uses, sort_key
from ._map_pickling import Classes
from ._packed import find_odd_rank, first_odd, hash_array


class Outline(FunctionHasher):
    """A hash of all but the floats of some objects, and those floats."""

    def __init__(self, objects: Iterable[object]) -> None:
        super().__init__(Classes(), Uses())
        self.scalars: list[float] = []
        self.arrays: list[NDArray[Any]] = []
        #: Many tasks may get one large array. It is kept, so that no other gets its address.
        self.large: dict[str, tuple[int, NDArray[Any]]] = {}
        #: Each dict that was met, and its items in order. One list for each lets a cycle end.
        self.dicts: dict[int, tuple[object, list[Any]]] = {}
        for obj in objects:
            self.dump(obj)

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, float):
            self.scalars.append(float(obj))
            return b"float"
        if isinstance(obj, complex | np.inexact):
            return self.describe(np.asarray(obj))
        if type(obj) in (np.ndarray, np.memmap, np.recarray) and not obj.dtype.hasobject:
            return self.describe(np.asarray(obj))
        # Equal objects of the following kinds differ in caches, scratch space, order or addresses.
        library = str(type(obj).__module__).partition(".")[0]
        if library == "pandas" and (parts := parts_of_pandas(obj)):
            return parts
        if library == "scipy" and is_from(obj, "scipy.spatial", "cKDTree"):
            return obj.data, obj.boxsize
        if library == "scipy" and is_from(obj, "scipy.interpolate", "UnivariateSpline"):
            return obj.get_knots(), obj.get_coeffs(), obj.ext
        if type(obj) in (dict, defaultdict):
            return self.sorted_items(obj)
        if type(obj) in (set, frozenset) and " at 0x" in repr(obj):
            return len(obj)
        return super().persistent_id(obj)

    def sorted_items(self, mapping: dict[Any, Any]) -> list[Any]:
        """A dict that was filled from a set of strings has another order in each process."""
        if id(mapping) not in self.dicts:
            keys = mapping if " at 0x" in repr(list(mapping)) else sorted(mapping, key=sort_key)
            factory = getattr(mapping, "default_factory", None)
            self.dicts[id(mapping)] = mapping, [factory, *((key, mapping[key]) for key in keys)]
        return self.dicts[id(mapping)][1]

    def describe(self, array: NDArray[Any]) -> Any:
        if array.nbytes >= LARGE_BYTES:
            place = repr(array.__array_interface__)
            if place in self.large:
                return self.large[place][0]
            self.large[place] = len(self.large), array
        # The padding between fields may hold anything.
        if array.dtype.names:
            return [(name, array[name]) for name in array.dtype.names]
        if array.dtype.kind == "c":
            return [array.real, array.imag]
        if array.dtype.kind == "f" and array.size:
            self.arrays.append(array)
            return f"{array.dtype} {array.shape}".encode()
        return f"{array.dtype} {array.shape} {hash_array(array) if array.nbytes else 0}".encode()

    def tables(self) -> Iterator[Iterable[NDArray[Any]]]:
        """The scalars are one row, so that none widens what another may differ by."""
        for start in range(0, len(self.scalars), BLOCK_VALUES):
            yield [np.array([self.scalars[start : start + BLOCK_VALUES]])]
        yield from map(blocks_of, self.arrays)


def parts_of_pandas(obj: Any) -> list[Any] | None:
    if is_from(obj, "pandas", "DataFrame"):
        return [obj.columns, obj.index, obj.attrs, *(values_of(it) for _, it in obj.items())]
    if is_from(obj, "pandas", "Series"):
        return [obj.name, obj.index, obj.attrs, values_of(obj)]
    if is_from(obj, "pandas", "MultiIndex"):
        return [obj.get_level_values(level) for level in range(obj.nlevels)]
    return [obj.name, values_of(obj)] if is_from(obj, "pandas", "Index") else None


def values_of(column: Any) -> tuple[str, NDArray[Any]]:
    # With a missing value, NumPy would round the integers to floats.
    is_nullable = str(column.dtype).startswith(("Int", "UInt"))
    return str(column.dtype), np.asarray(column.values, object if is_nullable else None)


def blocks_of(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    rows = array if array.ndim == 2 else array.reshape(-1, 1)
    step = max(BLOCK_VALUES // rows.shape[1], 1)
    for start in range(0, len(rows), step):
        yield rows[start : start + step].astype(SINGLE if rows.itemsize <= 4 else DOUBLE)


def compare(call: Call, objects: Callable[[], Iterable[object]]) -> int | None:
    """The first rank whose `objects` are not those of rank 0."""
    outline = call.agree(lambda: Outline(objects()))
    return first_odd(call.exchange(outline.hash.hexdigest())) or find_odd_rank(call, outline.tables)


def map_file(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))


def name_cause(call: Call, function: Any) -> str:
    """What differs in a function: one of its variables, if that can be told."""
    variables: dict[str, Any] = {}
    with suppress(TypeError, ValueError):
        found = inspect.getclosurevars(function)
        variables = {**found.globals, **found.nonlocals}
    for name in call.exchange(sorted(variables))[0]:
        if compare(call, lambda: [variables.get(name)]):  # noqa: B023
            return f"{name}, which function uses,"
    return "function, or something that it uses,"


def match_ranks(
    call: Call, function: Any, files: _native.MapFiles, count: int, classes: Classes, raises: bool
) -> None:
    """Raises on all ranks if their calls differ, provided that `raises` is true on all."""
    if call.native.size == 1:
        return
    contents = [map_file(descriptor) for descriptor in files.descriptors()]
    hashes = [hash_array(np.frombuffer(it, np.uint8)) for it in contents]
    answers = call.exchange([raises, count, *hashes])
    choices, counts, functions, arguments = zip(*answers, strict=True)
    # The engine refuses different counts.
    if not all(choices) or first_odd(counts):
        return

    def tasks() -> Iterator[object]:
        reader = ArgumentReader(contents[1])
        with classes.in_use():
            yield from (reader.load(task, memoryview) for task in range(count))

    if first_odd(arguments) and (rank := compare(call, tasks)):
        cause = "an item of the iterables"
    elif first_odd(functions) and (rank := compare(call, lambda: [function])):
        cause = name_cause(call, function)
    else:
        return
    raise call.refuse(
        ValueError(
            f"{cause} differs between rank 0 and rank {rank}; every rank must make the same call, "
            'so give random generators a seed and sort sets, or pass on_mismatch="use_rank_0"'
        )
    )
