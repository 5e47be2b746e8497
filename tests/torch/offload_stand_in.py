"""Stands in for CUDA, so that a GPU's transport runs on the CPU. It shows nothing about a real GPU.

A copy holds NaN until something waits for it. Its source is read only then, as a stream may.
A stream may also read at once, so a download whose source changes meanwhile keeps its NaN.
"""

import weakref

import torch
from hetrun.torch import _copies, _offload, _stats


class Event:
    def __init__(self, stream, pairs, early=None):
        self.stream, self.pairs, self.early = stream, pairs, early
        stream.append(self)

    def happen(self):
        """Carries out this copy, and those before it on its stream."""
        while self in self.stream:
            first = self.stream.pop(0)
            for target, source in first.pairs:
                if first.early is None or first.early.isclose(source, 0, 0, True).all():
                    target.copy_(source)
            first.pairs = first.early = None


def poisoned_like(tensor):
    return torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 99)


def memory_of(tensor):
    """The same memory, without keeping the tensor's autograd state or its version."""
    return tensor.data


class Link:
    device = torch.device("cpu")

    def __init__(self):
        self.up, self.down = [], []
        self.pinned, self.on_device = weakref.WeakSet(), weakref.WeakSet()
        self.most_bytes = 0

    def is_pinned(self, tensor):
        return tensor.untyped_storage() in self.pinned

    def pin(self, storage):
        copy = storage.clone()
        self.pinned.add(copy)
        return copy

    def upload(self, tensors):
        copies = [poisoned_like(tensor) for tensor in tensors]
        self.on_device.update(copy.untyped_storage() for copy in copies)
        self.most_bytes = max(self.most_bytes, sum(it.nbytes() for it in self.on_device))
        pairs = [(memory_of(a), memory_of(b)) for a, b in zip(copies, tensors, strict=True)]
        return copies, Event(self.up, pairs)

    def download(self, tensor, prepare):
        source = prepare(tensor)
        copy = poisoned_like(source)
        return copy, Event(
            self.down, [(memory_of(copy), memory_of(source))], source.detach().clone()
        )

    def finish(self, event):
        # The host cannot count on a download for which only the device has waited.
        if event.stream is self.up:
            event.happen()

    def synchronize(self, event):
        event.happen()

    def peak_bytes(self):
        return self.most_bytes

    def collect_times(self):
        pass


def offload(layers, **options):
    """`hetrun.torch.offload` with a GPU's transport."""
    original = _offload.make_transport
    _offload.make_transport = lambda _, pins: _copies.CopyTransport(Link(), _stats.Stats(), pins)
    try:
        return _offload.offload(layers, **options)
    finally:
        _offload.make_transport = original
