"""A table's one copy: row after row, in memory that the workers share."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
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
        self._scale = np.zeros(table.columns)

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
        difference = np.zeros_like(self._scale)
        # A solver's vectors shrink as it converges, but the rounding errors in them do not.
        scale = self._scale if was_sealed else difference
        step = max(BLOCK_VALUES // self.values.shape[1], 1)
        for start in range(0, len(self.values), step):
            own = self.values[start : start + step]
            sent = call.native.broadcast(own.reshape(-1).view(np.uint8))
            first = sent.view(own.dtype).reshape(own.shape)
            difference = np.maximum(difference, distance(own, first).max(axis=0))
            scale = np.maximum(scale, np.where(np.isfinite(first), abs(first), 0).max(axis=0))
            own[:] = first
        self._scale = scale
        if was_sealed:
            self.buffer.seal()
            self.is_sealed = True
        return bool((difference <= np.sqrt(np.finfo(self.values.dtype).eps) * scale).all())


def distance(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Zero between equal infinities and between NaNs, and NaN between a NaN and a number."""
    with np.errstate(all="ignore"):
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, abs(a - b))


def match_ranks(call: Call, tables: Sequence[tuple[str, Packed]]) -> None:
    """Makes sure that all ranks compute on the same numbers, since any of them may get any row.

    Unlike CPUs round differently in NumPy and BLAS. Where that explains a difference, rank 0's
    numbers count.
    """
    if call.native.size == 1:
        return
    shapes = ", ".join(f"{name} of {it.values.shape} {it.values.dtype}" for name, it in tables)
    answers = call.exchange([shapes, *(packed.digest() for _, packed in tables)])
    for rank, (other, *_) in enumerate(answers):
        if other != answers[0][0]:
            raise call.refuse(mismatch(f"rank 0 has {answers[0][0]}, but rank {rank} has {other}"))
    for place, (name, packed) in enumerate(tables, start=1):
        if any(answer[place] != answers[0][place] for answer in answers):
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
