"""Tensors that rest on disk.

Such a tensor is an ordinary CPU tensor on a mapped file, so a use out of turn is only slower.
A `Hold` brings pages in ahead of their use, and drops them after it. A pass over the whole model
that knows nothing of this, such as saving, brings pages in too. The sweeper drops those.
"""

import concurrent.futures
import functools
import math
import os
import threading
import time
import weakref
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from ._scratch import PAGE_BYTES, Block, libc, whole_pages

# A smaller tensor would take more memory as a mapped page.
TENSOR_BYTES_MIN = 4096
STRAY_BYTES_MAX = 16 << 20
HEAP_GROWTH_BYTES_MAX = 96 << 20
SWEEP_S, IDLE_SWEEP_S, IDLE_AFTER_S = 0.004, 0.05, 10.0

blocks: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()  # by address
holds: weakref.WeakValueDictionary[int, "Hold"] = weakref.WeakValueDictionary()  # by id


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is no more than strided numbers in one storage."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and torch._C._has_storage(tensor)
        and not tensor._is_zerotensor()
    )


def block_of(tensor: torch.Tensor) -> Block | None:
    return blocks.get(tensor.untyped_storage().data_ptr()) if is_plain(tensor) else None


def should_move(tensor: torch.Tensor) -> bool:
    """Whether the tensor is in the host's memory, and could rest on disk."""
    is_large = is_plain(tensor) and tensor.is_cpu and span_bytes(tensor) >= TENSOR_BYTES_MIN
    return is_large and block_of(tensor) is None


def is_shared(storage: torch.UntypedStorage, tensor_count: int = 1) -> bool:
    """Whether more than so many tensors use the storage."""
    return bool(torch._C._storage_Use_Count(storage._cdata) > tensor_count + 1)


def span_bytes(tensor: torch.Tensor) -> int:
    """The distance from the tensor's first byte to its end."""
    if tensor.is_contiguous() or not tensor.numel():
        return int(tensor.nbytes)
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int((1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size())


def to_storage(block: Block) -> torch.UntypedStorage:
    storage = torch.from_numpy(np.asarray(block)).untyped_storage()
    blocks[storage.data_ptr()] = block
    start_sweeper()
    return storage


def view(storage: torch.UntypedStorage, like: torch.Tensor, offset: int) -> torch.Tensor:
    """A tensor on `storage` with the type, shape and strides of `like`."""
    with torch.inference_mode(like.is_inference()):
        tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
        return tensor.set_(storage, offset, like.shape, like.stride())


def copy_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return to_storage(Block.copy_of(storage.data_ptr(), storage.nbytes()))


def rest(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on disk of a CPU tensor. A tensor that is small, or on disk already, is returned."""
    if not should_move(tensor):
        return tensor
    return view(to_storage(Block.copy_of(tensor.data_ptr(), span_bytes(tensor))), tensor, 0)


def map_file(
    path: str | os.PathLike[str], offset: int, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """A tensor that rests in a range of a file. Changes to the tensor never reach the file."""
    size = math.prod(shape) * dtype.itemsize
    with open(path, "rb") as file:
        if offset + size > os.fstat(file.fileno()).st_size:
            raise ValueError(f"{os.fspath(path)} is cut short: a tensor ends at {offset + size}")
        tensor = torch.empty(0, dtype=dtype, device="cpu")
        if not size:
            return tensor.new_empty(shape)
        storage = to_storage(Block(file.fileno(), offset, size, None))
    if offset % dtype.itemsize:  # kernels need aligned numbers
        storage = copy_storage(storage)
    return tensor.set_(storage, 0, tuple(shape))


def own(tensors: Iterable[torch.Tensor]) -> None:
    """Moves those that rest in a file of weights to the scratch file, before they are written."""
    for block in filter(None, map(block_of, tensors)):
        block.own()


def release(tensor: torch.Tensor) -> None:
    """Drops the tensor's pages from memory, if it rests on disk and is not held."""
    page_out(spans_of([tensor]))


def trim_heap() -> None:
    """Returns to the system the memory that moved tensors have left free."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


@functools.cache
def memory_status() -> int:
    return os.open("/proc/self/statm", os.O_RDONLY)


def resident_bytes() -> tuple[int, int]:
    """The process's own memory, and the pages of files that it has mapped."""
    fields = os.pread(memory_status(), 256, 0).split()
    resident, mapped = (int(pages) * PAGE_BYTES for pages in fields[1:3])
    return resident - mapped, mapped


class Heap:
    """glibc seldom fits a tensor into the gap that another has left, so the gaps would add up."""

    def __init__(self) -> None:
        self._floor = 0

    def tidy(self) -> None:
        """Trims the heap if it has grown. Trimming always would cost page faults in every layer."""
        size, _ = resident_bytes()
        if size > self._floor + HEAP_GROWTH_BYTES_MAX:
            trim_heap()
            self._floor, _ = resident_bytes()
        self._floor = min(self._floor, size)


heap = Heap()


Span = tuple[Block, int, int]  # whole pages of a block: their address and size


def spans_of(tensors: Iterable[torch.Tensor]) -> set[Span]:
    spans = set()
    for tensor in tensors:
        if block := block_of(tensor):
            lead = tensor.data_ptr() % PAGE_BYTES
            spans.add((block, tensor.data_ptr() - lead, whole_pages(lead + span_bytes(tensor))))
    return spans


def live_holds() -> list["Hold"]:
    return [hold for reference in holds.valuerefs() if (hold := reference())]


def page_out(spans: set[Span]) -> None:
    for block, start, size in spans.difference(*(hold.spans for hold in live_holds())):
        block.page_out(start, size)


class Hold:
    """Brings tensors into memory on another thread, and keeps them there until it is released."""

    def __init__(self, read: Iterable[torch.Tensor], written: Iterable[torch.Tensor] = ()) -> None:
        written_spans = spans_of(written)
        self.spans = spans_of(read) | written_spans
        self.bytes = sum(size for _, _, size in self.spans)
        for block, _, _ in written_spans:
            block.own()
        self._reader = reader()
        self._arrival = self._reader.submit(page_in, self.spans, written_spans)
        holds[id(self)] = self  # last, since the sweeper may look at it at once

    def has_arrived(self) -> bool:
        return self._arrival.done()

    def wait(self) -> float:
        """Returns the time that the reading took."""
        # A forked child does not have the thread of its parent's reader.
        return self._arrival.result() if self._reader is reader() else 0.0

    def release(self) -> None:
        if self._reader is reader() and not self._arrival.cancel():
            self._arrival.exception()
        spans, self.spans = self.spans, set()
        page_out(spans)
        holds.pop(id(self), None)


def page_in(spans: set[Span], written: set[Span]) -> float:
    started = time.perf_counter()
    for span in spans:
        span[0].page_in(span[1], span[2], span in written)
    return time.perf_counter() - started


class Reader(concurrent.futures.ThreadPoolExecutor):
    """One thread. Once the interpreter has begun to exit, the caller does the work."""

    def submit(self, work, /, *arguments):  # type: ignore[no-untyped-def, override]
        try:
            return super().submit(work, *arguments)
        except RuntimeError:
            done: concurrent.futures.Future[float] = concurrent.futures.Future()
            done.set_result(work(*arguments))
            return done


@functools.cache
def reader() -> concurrent.futures.Executor:
    return Reader(1, "hetrun-prefetch")


@functools.cache
def start_sweeper() -> None:
    threading.Thread(target=sweep, name="hetrun-sweeper", daemon=True).start()


def borrow_blocks() -> None:
    for block in list(blocks.values()):
        block.borrow()


os.register_at_fork(after_in_child=borrow_blocks)
for per_process in (memory_status, reader, start_sweeper):
    os.register_at_fork(after_in_child=per_process.cache_clear)


def sweep() -> None:
    """Drops all pages that are not held, whenever the process has mapped many more."""
    # `floor` is what remains without stray pages: mostly the code of libraries.
    floor = last = resident_bytes()[1]
    changed = time.monotonic()
    while True:
        time.sleep(SWEEP_S if time.monotonic() - changed < IDLE_AFTER_S else IDLE_SWEEP_S)
        if (mapped := resident_bytes()[1]) == last:
            continue
        last, changed = mapped, time.monotonic()
        sizes = [(hold.bytes, hold.has_arrived()) for hold in live_holds()]
        arrived = sum(size for size, has_arrived in sizes if has_arrived)
        if mapped - sum(size for size, _ in sizes) > floor + STRAY_BYTES_MAX:
            drop_strays()
            floor = resident_bytes()[1] - arrived
        else:
            floor = min(floor, mapped - arrived)


def drop_strays() -> None:
    held = {block for hold in live_holds() for block, _, _ in hold.spans}
    for reference in blocks.valuerefs():
        # A borrowed block would lose what another thread writes to it meanwhile.
        if (block := reference()) and not block.is_borrowed and block not in held:
            block.page_out(block.start, block.size)
