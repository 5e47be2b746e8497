"""How layers come to the device that computes. This is the base, and the CPU's way."""

import collections
import contextlib
import itertools
import time
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from . import _disk
from ._stats import Stats

# Gives back a tensor that autograd has saved.
Restore = Callable[[], torch.Tensor]
# Puts such a tensor away, or returns None if it is to stay where it is.
Save = Callable[[torch.Tensor], Restore | None]
# The storages that have been moved, so that parameters which shared one still do.
Moved = dict[StorageWeakRef, torch.UntypedStorage]

SAVED_BYTES_MIN = 16 << 10
# How many waiting tensors each save looks at. A recurrent layer may have thousands.
LOOKS_MAX = 16


class Saved:
    """A tensor that autograd has saved. Under hooks, autograd no longer checks it for changes."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.version = tensor.detach(), tensor._version

    def __call__(self) -> torch.Tensor:
        if self.tensor._version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(self.tensor.shape)} in an offloaded "
                "layer"
            )
        return self.tensor


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def move_storage(
    parameter: torch.nn.Parameter,
    moved: Moved,
    copy: Callable[[torch.UntypedStorage], torch.UntypedStorage],
) -> None:
    storage = parameter.untyped_storage()
    if (key := StorageWeakRef(storage)) not in moved:
        moved[key] = copy(storage)
    gradient = parameter.grad
    parameter.data = _disk.view(moved[key], parameter, parameter.storage_offset())
    if gradient is not None:
        parameter.grad = gradient.to(parameter.device)


class Transport:
    """Layers rest on disk, and compute where they are mapped."""

    # Whether a layer computes with copies of its parameters.
    lends_copies = False

    def __init__(self, device: torch.device, stats: Stats) -> None:
        self.device = device
        self.stats = stats
        self.is_disk = True
        self._weights: dict[int, _disk.Hold] = {}
        self._unawaited: set[int] = set()
        self._saved: dict[int, list[weakref.ref[torch.Tensor]]] = collections.defaultdict(list)
        self._restored: dict[int, _disk.Hold] = {}

    def adopt(self, parameters: Iterable[torch.nn.Parameter], moved: Moved) -> None:
        """Moves the parameters to their resting place, unless they are there."""
        for parameter in parameters:
            if not parameter.is_cpu:
                move_storage(parameter, moved, lambda storage: storage.cpu())
            if _disk.should_move(parameter) or StorageWeakRef(parameter.untyped_storage()) in moved:
                move_storage(parameter, moved, _disk.copy_storage)

    def fetch(self, index: int, parameters: list[torch.nn.Parameter]) -> None:
        """Begins to bring a layer."""
        self._weights[index] = _disk.Hold(parameters)
        self._unawaited.add(index)

    def wait(self, index: int) -> None:
        if index in self._unawaited:
            self._unawaited.remove(index)
            _disk.heap.tidy()
            started = time.perf_counter()
            self.stats.copy_s += self._weights[index].wait()
            self.stats.stall_s += time.perf_counter() - started

    def drop(self, index: int) -> None:
        self._unawaited.discard(index)
        self._weights.pop(index).release()

    def turn_back(self, index: int) -> None:
        """The backward pass has reached a layer: brings its activations, and the next layer's."""
        for other in self._restored.keys() - {index, index - 1}:
            self._restored.pop(other).release()
        for other in (index, index - 1):
            if other not in self._restored:
                tensors = [reference() for reference in self._saved[other]]
                self._restored[other] = _disk.Hold(it for it in tensors if it is not None)

    def end_pass(self) -> None:
        while self._restored:
            self._restored.popitem()[1].release()

    def device_bytes(self, weight_bytes: int) -> int:
        return weight_bytes + sum(hold.bytes for hold in self._restored.values())

    @contextlib.contextmanager
    def lend(self, index: int, layer: torch.nn.Module, reach: Callable[[], None]) -> Iterator[Save]:
        """Lets a layer that has arrived compute, and says how to save its tensors.

        `reach` brings the layer back in the backward pass.
        """
        saved = self._saved[index] = [it for it in self._saved[index] if it() is not None]
        # A tensor may be saved before it is filled, as by RReLU, and its version need not show a
        # write, as in a GRU. So it is copied once nothing else holds it, or the layer has ended.
        waiting: dict[torch.UntypedStorage, list[Saved]] = {}

        def move(storage: torch.UntypedStorage, entries: list[Saved]) -> None:
            copy = _disk.copy_storage(storage)
            self.stats.count_offload(storage.nbytes())
            for entry in entries:
                if entry.tensor._version == entry.version:
                    entry.tensor = _disk.view(copy, entry.tensor, entry.tensor.storage_offset())
                    entry.version = entry.tensor._version
                    saved.append(weakref.ref(entry.tensor))

        def save(tensor: torch.Tensor) -> Restore | None:
            for storage in list(itertools.islice(waiting, LOOKS_MAX)):
                entries = waiting.pop(storage)
                if torch._C._storage_Use_Count(storage._cdata) > len(entries) + 1:
                    waiting[storage] = entries
                else:
                    move(storage, entries)
            if not _disk.should_move(tensor):
                return None
            storage = tensor.untyped_storage()
            # A small view of a large tensor is probably a part of something that stays anyway.
            if not SAVED_BYTES_MIN <= storage.nbytes() <= 8 * tensor.nbytes:
                return None
            waiting.setdefault(storage, []).append(entry := Saved(tensor))
            return entry

        try:
            yield save
            with torch._C._DisableFuncTorch():  # torch.func.jvp would wrap the new tensors
                while waiting:
                    move(*waiting.popitem())
        finally:
            waiting.clear()  # the graph keeps `save`
