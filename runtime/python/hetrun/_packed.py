"""A table's one copy: row after row, in memory that the workers share."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import BLOCK_VALUES, Table
from ._call import Call


class Packed:
    def __init__(self, call: Call, table: Table, dtype: np.dtype[Any]) -> None:
        size = table.rows * table.columns * dtype.itemsize
        self.buffer = _native.Buffer(call.native, table.name, size)
        self.values = self.buffer.array().view(dtype).reshape(table.rows, table.columns)
        #: Whether the buffer has a version, which GPUs take as proof that it has not changed.
        self.is_sealed = False
        self._digest: int | None = None
        #: The greatest spread that each column has had, if the table may be a solver's.
        self.spreads = np.zeros(table.columns)
        self.is_joined = len(table.arrays) > 1

    def fill(self, table: Table) -> None:
        self._digest = None
        for place, block in table.blocks(self.values.dtype):
            self.values[place] = block

    def refresh(self, table: Table) -> None:
        """Writes only what differs from `table`, and keeps the version if nothing does."""
        if not self.is_sealed:
            self.fill(table)
        else:
            # Bits are compared, since NaN differs from itself and -0.0 does not differ from 0.0.
            bits = f"u{self.values.itemsize}"
            for place, block in table.blocks(self.values.dtype):
                if (self.values[place].view(bits) != block.view(bits)).any():
                    self.is_sealed, self._digest = False, None
                    self.values[place] = block
        if not self.is_sealed:
            self.buffer.seal()
            self.is_sealed = True

    def digest(self) -> int:
        if self._digest is None:
            self._digest = self.buffer.digest()
        return self._digest

    def take_from_first_rank(self, call: Call) -> bool:
        """Replaces the values with rank 0's. Returns whether they were equal but for rounding."""
        was_sealed, self.is_sealed, self._digest = self.is_sealed, False, None
        # A solver's vectors shrink as it converges, but the rounding errors in them do not.
        comparison = Comparison(self.spreads if was_sealed and self.is_joined else 0.0)
        step = max(BLOCK_VALUES // self.values.shape[1], 1)
        for start in range(0, len(self.values), step):
            own = self.values[start : start + step]
            first = from_first_rank(call, own)
            comparison.add(own, first)
            own[:] = first
        if was_sealed:
            self.buffer.seal()
            self.is_sealed = True
        if is_close := comparison.is_within_rounding(self.values.dtype):
            self.spreads = comparison.spreads()
        return is_close


class Comparison:
    """How far the columns of this rank's table lie from those of rank 0's."""

    def __init__(self, earlier_spreads: Any = 0.0) -> None:
        self.earlier_spreads = earlier_spreads
        self.difference: Any = 0.0
        self.low: Any = np.inf
        self.high: Any = -np.inf

    def add(self, own: NDArray[Any], first: NDArray[Any]) -> None:
        """Takes some rows of each. NaN equals only NaN."""
        with np.errstate(all="ignore"):
            is_equal = (own == first) | (np.isnan(own) & np.isnan(first))
            distance = np.where(is_equal, 0, abs(own - first))
        self.difference = np.maximum(self.difference, distance.max(axis=0))
        is_finite = np.isfinite(first)
        self.low = np.minimum(self.low, first.min(axis=0, where=is_finite, initial=np.inf))
        self.high = np.maximum(self.high, first.max(axis=0, where=is_finite, initial=-np.inf))

    def spreads(self) -> NDArray[Any]:
        return np.asarray(np.maximum(self.high - self.low, self.earlier_spreads))

    def is_within_rounding(self, dtype: np.dtype[Any]) -> bool:
        """Values far from zero, such as timestamps, may differ in their last few bits only."""
        epsilon, size = np.finfo(dtype).eps, np.maximum(np.maximum(self.high, -self.low), 0)
        allowed = np.sqrt(epsilon) * self.spreads() + 8 * epsilon * size
        return bool(np.all(self.difference <= allowed))


def from_first_rank(call: Call, own: NDArray[Any]) -> NDArray[Any]:
    """Rank 0's array in place of `own`, which has the same shape and dtype."""
    sent = call.native.broadcast(np.ascontiguousarray(own).reshape(-1).view(np.uint8))
    return sent.view(own.dtype).reshape(own.shape)


def hash_array(array: NDArray[Any]) -> int:
    return _native.hash_bytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def first_odd(answers: Sequence[Any]) -> int | None:
    """The first rank whose answer is not that of rank 0."""
    return next((rank for rank, answer in enumerate(answers) if answer != answers[0]), None)


def find_odd_rank(call: Call, tables: Callable[[], Iterable[Iterable[NDArray[Any]]]]) -> int | None:
    """The first rank whose numbers differ from rank 0's by more than rounding.

    `tables` gives each table as blocks of rows of floats, whose shapes are the same on all ranks.
    """

    def digest() -> int:
        return hash(tuple(hash_array(block) for table in tables() for block in table))

    if first_odd(call.exchange(call.agree(digest))) is None:
        return None
    is_close = True
    for table in tables():
        comparison = Comparison()
        for block in table:
            comparison.add(block, from_first_rank(call, block))
        is_close &= comparison.is_within_rounding(block.dtype)
    return first_odd(call.exchange(is_close))


def match_ranks(call: Call, tables: Sequence[tuple[str, Packed]]) -> None:
    """Makes sure that all ranks compute on the same numbers, since any of them may get any row.

    Unlike CPUs round differently in NumPy and BLAS. Where that explains a difference, rank 0's
    numbers count.
    """
    if call.native.size == 1:
        return
    shapes = ", ".join(f"{name} of {it.values.shape} {it.values.dtype}" for name, it in tables)
    answers = call.exchange([shapes, *(packed.digest() for _, packed in tables)])
    by_rank = [answer[0] for answer in answers]
    if rank := first_odd(by_rank):
        raise call.refuse(mismatch(f"rank 0 has {by_rank[0]}, but rank {rank} has {by_rank[rank]}"))
    for place, (name, packed) in enumerate(tables, start=1):
        if first_odd([answer[place] for answer in answers]):
            are_close = call.exchange(packed.take_from_first_rank(call))
            if not all(are_close):
                rank = are_close.index(False)
                raise call.refuse(mismatch(f"{name} differs between rank 0 and rank {rank}"))


def mismatch(cause: str) -> ValueError:
    return ValueError(
        f"{cause}; every rank must pass the same whole arrays, so give random generators a seed"
    )


class Recent:
    """The few copies that were used last, for the next calls to write over."""

    def __init__(self, count_max: int) -> None:
        self.count_max = count_max
        self.copies: dict[Hashable, Packed] = {}

    def get(self, role: Hashable, call: Call, table: Table, dtype: np.dtype[Any]) -> Packed:
        key = (role, table.rows, table.columns, dtype)
        packed = self.copies.pop(key, None)
        if len(self.copies) >= self.count_max:
            del self.copies[next(iter(self.copies))]
        self.copies[key] = packed = packed or Packed(call, table, dtype)
        return packed
