"""Pickles a state with its tensors apart, so that no second copy of them is ever held.

A state called NAME becomes up to three segments. ``NAME/weights`` has the tensors that
data-parallel workers have in common, ``NAME/tensors`` the others, and ``NAME/pickle`` all the rest.
"""

import contextlib
import ctypes
import io
import math
import mmap
import pickle
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ._saved_state import ALIGNMENT, SavedState, Segment, Source

WEIGHTS, TENSORS, PICKLE = "weights", "tensors", "pickle"
PIECE_BYTES = 16 << 20
# Smaller weights are read, since a mapping would save nothing.
MAPPED_BYTES_MIN = 1 << 16
# Without it, a private mapping cannot be larger than the memory. Python names it from 3.13.
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class Record(NamedTuple):
    """Stands for a tensor in the pickle, as a plain tuple."""

    number: int
    segment: str
    offset: int
    dtype: str
    shape: tuple[int, ...]
    order: tuple[int, ...]  # the dimensions, from the slowest to the fastest in the segment
    device: str
    requires_grad: bool


def identity(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """The same for tied tensors. None for a kind of tensor that pickles itself."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if not is_plain or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        return None
    # Empty tensors have no address that could tell them apart.
    place = tensor.data_ptr() if tensor.numel() else id(tensor)
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return (tensor.device, place, *view)


def to_sources(name: str, state: Any, is_weight: Callable[[Any], bool]) -> dict[str, Source]:
    """The segments of `state`. Its tensors are read only when the segments' pieces are."""
    pickler = _Pickler(text := io.BytesIO(), is_weight)
    pickler.dump(state)
    sources = {f"{name}/{PICKLE}": Source(text.tell(), [text.getbuffer()])}
    for segment, size in pickler.sizes.items():
        if size:
            sources[f"{name}/{segment}"] = Source(size, _pieces(pickler.tensors[segment]))
    return sources


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, is_weight: Callable[[Any], bool]) -> None:
        super().__init__(file, protocol=5)
        self._is_weight = is_weight
        self._records: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        self.sizes = {WEIGHTS: 0, TENSORS: 0}
        self.tensors: dict[str, list[torch.Tensor]] = {WEIGHTS: [], TENSORS: []}

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        key = identity(value) if isinstance(value, torch.Tensor) else None
        if key is None:
            return None
        if key not in self._records:
            segment = WEIGHTS if self._is_weight(value) else TENSORS
            order = tuple(sorted(range(value.dim()), key=lambda it: -value.stride(it)))
            # Each worker has a GPU of its own, and the workers' pickles should be the same.
            is_current = value.is_cuda and value.device.index == torch.cuda.current_device()
            record = Record(
                number=len(self._records),
                segment=segment,
                offset=self.sizes[segment],
                dtype=str(value.dtype).removeprefix("torch."),
                shape=tuple(value.shape),
                order=order,
                device="cuda" if is_current else str(value.device),
                requires_grad=value.requires_grad,
            )
            self._records[key] = tuple(record)
            self.tensors[segment].append(value.detach().permute(order))
            self.sizes[segment] += value.nbytes + -value.nbytes % ALIGNMENT
        return self._records[key]


def _pieces(tensors: list[torch.Tensor]) -> Iterator[Any]:
    """The tensors' bytes. Those that do not lie ready in host memory pass through one buffer."""
    staging = None
    for tensor in tensors:
        for piece in _split(tensor):
            if not (piece.is_cpu and piece.is_contiguous()) or piece.is_conj() or piece.is_neg():
                if staging is None:
                    staging = torch.empty(
                        PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=piece.is_cuda
                    )
                piece = staging[: piece.nbytes].view(piece.dtype).view(piece.shape).copy_(piece)
            yield _bytes_of(piece)
        yield bytes(-tensor.nbytes % ALIGNMENT)


def _split(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.nbytes <= PIECE_BYTES:
        yield from [tensor] if tensor.nbytes else []
    elif rows := PIECE_BYTES // tensor[0].nbytes:
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _split(row)


def _bytes_of(tensor: torch.Tensor) -> Any:
    """For a contiguous tensor in host memory, which must outlive the result.

    ``Tensor.numpy`` would mark the tensor's storage as one that can never be resized.
    """
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def read(saved: SavedState, name: str) -> Any:
    """The state called `name`, with its tensors in host memory."""
    return _Unpickler(saved, name, None, is_on_host=True).load()


def load(saved: SavedState, name: str, take: Callable[[Any], None]) -> None:
    """Calls `take` with the state called `name`. Its weights are in host memory, and are paged in
    one at a time, as they are used. Its other tensors are on the devices that they came from."""
    segment = saved.segments.get(f"{name}/{WEIGHTS}")
    with contextlib.nullcontext() if segment is None else _Mapping(segment) as mapping:
        take(_Unpickler(saved, name, mapping, is_on_host=False).load())


class _Mapping(torch.overrides.TorchFunctionMode):
    """Lends tensors that are mapped from a segment, and watches which of them is in use."""

    def __init__(self, segment: Segment) -> None:
        super().__init__()
        self._start = segment.offset % mmap.ALLOCATIONGRANULARITY
        self._map = mmap.mmap(
            segment.file,
            self._start + segment.bytes,
            flags=mmap.MAP_PRIVATE | MAP_NORESERVE,
            offset=segment.offset - self._start,
        )
        self._lent: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._in_use: int | None = None

    def lend(self, record: Record) -> torch.Tensor:
        dtype, start = getattr(torch, record.dtype), self._start + record.offset
        flat = torch.frombuffer(self._map, dtype=dtype, count=math.prod(record.shape), offset=start)
        # Not a view, so that the mapping is let go when the tensor gets memory of its own.
        tensor = _shaped(flat, record).detach()
        self._lent[id(tensor)] = (weakref.ref(tensor), start)
        return tensor

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        for used in filter(self._lent.__contains__, map(id, arguments)):
            if used != self._in_use:
                self._page_out(self._in_use)
                self._in_use = used
        return function(*arguments, **(options or {}))

    def _page_out(self, key: int | None) -> None:
        if key is not None:
            reference, start = self._lent[key]
            # The changes to a tensor are in its pages alone.
            if (tensor := reference()) is not None and tensor._version == 0:
                first, end = start + -start % mmap.PAGESIZE, start + tensor.nbytes
                self._map.madvise(mmap.MADV_DONTNEED, first, end - end % mmap.PAGESIZE - first)

    def __exit__(self, *exception: Any) -> None:
        """What the script has kept must not change when a later copy overwrites the segment."""
        super().__exit__(*exception)
        for key, (reference, _) in self._lent.items():
            if exception[0] is None and (tensor := reference()) is not None:
                own = tensor.detach().clone()
                self._page_out(key)
                tensor.data = own
        remaining = weakref.ref(self._map)
        del self._map
        if exception[0] is None and (still_used := remaining()) is not None:
            # A write makes a page private.
            np.frombuffer(still_used, np.uint8)[:: mmap.PAGESIZE] += 0


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, saved: SavedState, name: str, mapping: _Mapping | None, *, is_on_host: bool
    ) -> None:
        super().__init__(io.BytesIO(saved.segments[f"{name}/{PICKLE}"].read()))
        self._saved, self._name, self._mapping, self._is_on_host = saved, name, mapping, is_on_host
        self._tensors: dict[int, torch.Tensor] = {}

    def persistent_load(self, fields: Any) -> torch.Tensor:
        record = Record(*fields)
        if record.number not in self._tensors:
            self._tensors[record.number] = self._make(record).requires_grad_(record.requires_grad)
        return self._tensors[record.number]

    def _make(self, record: Record) -> torch.Tensor:
        dtype, count = getattr(torch, record.dtype), math.prod(record.shape)
        is_weight = record.segment == WEIGHTS
        if self._mapping and is_weight and count * dtype.itemsize >= MAPPED_BYTES_MIN:
            return self._mapping.lend(record)
        flat = torch.empty(count, dtype=dtype, device="cpu")
        if count:
            segment = self._saved.segments[f"{self._name}/{record.segment}"]
            segment.read_into(_bytes_of(flat), record.offset)
        tensor = _shaped(flat, record).detach()
        return tensor if self._is_on_host or is_weight else tensor.to(_device(record.device))


def _shaped(flat: torch.Tensor, record: Record) -> torch.Tensor:
    stored = flat.view([record.shape[dimension] for dimension in record.order])
    return stored.permute([record.order.index(it) for it in range(len(record.order))])


def _device(name: str) -> torch.device:
    """The device of that name, or the nearest thing on a node with fewer GPUs."""
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return device
