"""Loops as people write them. Each is resumed from every copy, and must give the same losses.

A stand-in for the agent keeps the copies, so that no process has to be started.
"""

import contextlib
import os
import random

import hetrun
import numpy as np
import pytest
import torch
from hetrun.torch import Checkpoint, _checkpoint, _saved_state
from torch import nn
from torch.utils.data import DataLoader, Dataset

X = torch.arange(48.0).view(12, 4).sin()


class Run:
    def __init__(self):
        for seed in [torch.manual_seed, np.random.seed, random.seed]:
            seed(0)
        self.model, self.losses = nn.Linear(4, 1), []
        self.optimiser = torch.optim.AdamW(self.model.parameters(), 0.1)

    def checkpoint(self, **more):
        return Checkpoint(model=self.model, optimiser=self.optimiser, losses=self.losses, **more)

    def train(self, batch=None, steps=True):
        loss = self.model(torch.randn(3, 4) if batch is None else batch).square().mean()
        loss.backward()
        self.losses.append(loss.item())
        if steps:
            self.optimiser.step()
            self.optimiser.zero_grad()


def persistent_workers(run):
    loader = DataLoader(X, 3, shuffle=True, num_workers=1, persistent_workers=True)
    for _, batch in run.checkpoint().batches(loader, 3):
        run.train(batch)


def loaders_that_share_a_generator(run):
    shared = torch.Generator().manual_seed(0)
    training, validation = (DataLoader(X, 3, shuffle=it, generator=shared) for it in [True, False])
    for step, batch in run.checkpoint().batches(training, 3):
        run.train(batch)
        if step % 2:
            list(validation)


def a_dataset_with_a_generator(run):
    generator = np.random.default_rng(0)

    class Noisy(Dataset):
        def __len__(self):
            return len(X)

        def __getitem__(self, index):
            return X[index] + generator.normal()

    for _, batch in run.checkpoint(generator=generator).batches(DataLoader(Noisy(), 3), 3):
        run.train(batch)


def a_loader_that_knows_its_place(run):
    class Loader:
        place = start = 0

        def __len__(self):
            return 4

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.start = state["place"]

        def __iter__(self):
            first, self.start = self.start, 0
            for self.place in range(first + 1, 5):  # noqa: B020
                yield X.split(3)[self.place - 1]

    loader = Loader()
    for _, batch in run.checkpoint(loader=loader).batches(loader, 3):
        run.train(batch)


def a_second_optimiser_that_accumulates_offloaded(run):
    encoder = nn.Sequential(nn.Linear(4, 200), nn.Linear(200, 200), nn.Linear(200, 4))
    hetrun.torch.offload(encoder)
    second = torch.optim.AdamW(encoder.parameters(), 0.01)
    for step in run.checkpoint(encoder=encoder, second=second).steps(12):
        run.train(encoder(torch.randn(3, 4)))
        if step % 4 == 3:
            second.step()
            second.zero_grad()


def a_forced_save_in_mid_accumulation(run):
    checkpoint = run.checkpoint()
    for step in checkpoint.steps(12):
        run.train(steps=step % 4 == 3)
        if step == 5:
            checkpoint.save(step + 1, force=True)


def a_second_phase(run):
    checkpoint = run.checkpoint()
    for step in checkpoint.steps(4):
        run.train(steps=step % 4 == 3)
    for step in range(len(run.losses), 16):
        run.train(steps=step % 4 == 3)
        checkpoint.save(step + 1)


def early_stopping(run):
    progress = {"is_done": False}
    checkpoint = run.checkpoint(progress=progress)
    for step, batch in checkpoint.batches(DataLoader(X, 3, shuffle=True), 3):
        if progress["is_done"]:
            break
        run.train(batch)
        progress["is_done"] = step == 5
        checkpoint.save(step + 1, force=progress["is_done"])


def unfreezing(run):
    run.model.weight.requires_grad_(False)
    for step in run.checkpoint().steps(8):
        if step == 3:
            run.model.weight.requires_grad_(True)
        run.train()


def a_lazy_module(run):
    norm = nn.LazyBatchNorm1d()
    for _ in run.checkpoint(norm=norm).steps(4):
        run.train(norm(torch.randn(3, 4)))


class Holder:
    """Gives the state `start`. Without one, it adds the state of each step to `copies`."""

    def __init__(self, start, copies):
        self.start, self.copies = start, copies

    def restore(self):
        return contextlib.nullcontext(self.start)

    def prepare(self, _):
        pass

    def end_step(self, step, capture, **_):
        if self.start is None:
            file, segments = os.memfd_create("state"), {}
            for name, source in capture().items():
                offset = os.lseek(file, 64 - os.fstat(file).st_size % 64, os.SEEK_END)
                for piece in source.pieces:
                    os.write(file, piece)
                segments[name] = _saved_state.Segment(file, offset, source.bytes)
            self.copies.append(_saved_state.SavedState(step, segments))


@pytest.mark.parametrize(
    "loop",
    [
        persistent_workers,
        loaders_that_share_a_generator,
        a_dataset_with_a_generator,
        a_loader_that_knows_its_place,
        a_second_optimiser_that_accumulates_offloaded,
        a_forced_save_in_mid_accumulation,
        a_second_phase,
        early_stopping,
        unfreezing,
        a_lazy_module,
    ],
)
def test_every_copy_resumes_to_the_same_losses(loop, monkeypatch):
    copies = []

    def losses(start):
        monkeypatch.setattr(_checkpoint, "Holder", lambda *_, **__: Holder(start, copies))
        loop(run := Run())
        return run.losses

    monkeypatch.setattr(_checkpoint, "find_agent", object)
    expected = losses(None)
    assert len(copies) >= 3
    assert [copy.step for copy in copies if losses(copy) != expected] == []
