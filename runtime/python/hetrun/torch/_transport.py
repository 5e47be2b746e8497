"""How layers come to the device that computes. This is the base, and the CPU's way."""

import collections
import contextlib
import gc
import itertools
import threading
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

# Hides offload's operations from dispatch modes. Selective checkpointing finds a result again by
# counting the operations, and offload's differ between a layer's two calls.
unobserved = torch._C._DisableTorchDispatch


class Saved:
    """A tensor that autograd has saved. Under hooks, autograd no longer checks it for changes."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # Autograd follows a parameter whose `.data` is replaced. Another tensor may hold the graph.
        self.tensor = tensor if isinstance(tensor, torch.nn.Parameter) else tensor.detach()
        self.version = tensor._version
        self._restore: Restore | None = None

    def __call__(self) -> torch.Tensor:
        if self.tensor._version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {self.tensor.dtype} tensor in an offloaded layer"
            )
        return self._restore() if self._restore else self.tensor

    def give_up(self, restore: Restore) -> "Saved":
        """Lets go of the tensor's memory, but still notices a change to it."""
        self.tensor.data, self._restore = self.tensor.new_empty(0), restore
        return self


def is_worth_moving(activation: torch.Tensor) -> bool:
    if isinstance(activation, torch.nn.Parameter) or not _disk.should_move(activation):
        return False
    # A small view of a large tensor is probably a part of something that stays anyway.
    return bool(SAVED_BYTES_MIN <= activation.untyped_storage().nbytes() <= 8 * activation.nbytes)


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


def move_aliases(moved: Moved) -> None:
    """Lets all tensors that shared a parameter's memory still do so. The search is slow.

    Such are tied parameters, a `state_dict`, and a flat vector of which the parameters are views.
    """
    if all(storage.expired() for storage in moved):
        return
    for tensor in gc.get_objects():
        if not _disk.is_plain(tensor):
            continue
        old = new = tensor.untyped_storage()
        while (key := StorageWeakRef(new)) in moved:
            new = moved[key]
        if new is old:
            continue
        if isinstance(tensor, torch.nn.Parameter):
            move_storage(tensor, {StorageWeakRef(old): new}, lambda storage: storage)
        elif new.device == old.device:
            # NumPy or DLPack may hold this tensor, together with its old address.
            weakref.finalize(tensor, id, old)
            tensor.data = _disk.view(new, tensor, tensor.storage_offset())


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
        # The saved tensors that are still in memory, by their storage, each with its layer.
        self._waiting: dict[StorageWeakRef, list[tuple[int, weakref.ref[Saved]]]] = {}
        self._waiting_lock = threading.RLock()

    def prepare(self, layers: list[torch.nn.Module], is_resident: list[bool]) -> None:
        """Places what is never fetched, before the parameters are adopted."""

    def keep_shared(self, layers: list[torch.nn.Module]) -> None:
        """Leaves usable the parameters that modules outside the layers have too."""

    def attach(
        self, index: int, layer: torch.nn.Module, reach: Callable[[], None]
    ) -> list[torch.nn.Module]:
        """Returns the parts of a layer that cannot compute while the layer is away."""
        return []

    def adopt(self, parameters: Iterable[torch.nn.Parameter], moved: Moved) -> None:
        """Moves the parameters to their resting place, unless they are there."""
        for parameter in parameters:
            if not parameter.is_cpu:
                move_storage(parameter, moved, lambda storage: storage.cpu())
            if _disk.should_move(parameter):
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
    def turn(self, module: torch.nn.Module) -> Iterator[bool]:
        """Surrounds a module's call, and says whether that call needs `lend`."""
        yield True

    @contextlib.contextmanager
    def lend(self, index: int, layer: torch.nn.Module, reach: Callable[[], None]) -> Iterator[Save]:
        """Lets a layer that has arrived compute, and says how to save its tensors.

        `reach` brings the layer back in the backward pass.
        """
        self._saved[index] = [it for it in self._saved[index] if it() is not None]
        with self._moving(index, is_worth_moving) as save:
            yield save

    @contextlib.contextmanager
    def _moving(self, index: int, is_chosen: Callable[[torch.Tensor], bool]) -> Iterator[Save]:
        """Saves the chosen tensors so that they leave the device as soon as that is safe."""
        count = 0

        def save(tensor: torch.Tensor) -> Restore | None:
            nonlocal count
            self._move_saved(LOOKS_MAX)
            if not is_chosen(tensor):
                return None
            entry, count = Saved(tensor), count + 1
            with self._waiting_lock:
                entries = self._waiting.setdefault(StorageWeakRef(tensor.untyped_storage()), [])
                entries[:] = [it for it in entries if it[1]()] + [(index, weakref.ref(entry))]
            return entry

        yield save
        self._move_saved(count + LOOKS_MAX)

    def _move_saved(self, looks: int) -> None:
        """Looks at some waiting storages in turn, and moves those that only autograd still holds.

        Any other holder may yet write where no version shows it: RReLU fills a tensor after saving
        it, and a script may use `.data`. Nor would a copy of such a storage free any memory.
        """
        # jvp would wrap the new tensors.
        with self._waiting_lock, torch._C._DisableFuncTorch(), unobserved():
            for key in list(itertools.islice(self._waiting, looks)):
                references = self._waiting.pop(key)
                entries = [(index, entry) for index, it in references if (entry := it())]
                # The memory of a storage that cannot be resized is another's too, such as NumPy's.
                if (
                    not entries
                    or not (storage := entries[0][1].tensor.untyped_storage()).resizable()
                ):
                    continue
                if _disk.is_shared(storage, len(entries)):
                    self._waiting[key] = references
                else:
                    self._move(storage, entries)

    def _move(self, storage: torch.UntypedStorage, entries: list[tuple[int, Saved]]) -> None:
        copy = _disk.copy_storage(storage)
        self.stats.count_offload(storage.nbytes())
        for index, entry in entries:
            entry.tensor.data = _disk.view(copy, entry.tensor, entry.tensor.storage_offset())
            self._saved[index].append(weakref.ref(entry.tensor))
