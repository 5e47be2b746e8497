"""What `Checkpoint` does outside `hetrun exec`, and what it refuses."""

import os

import hetrun
import pytest
import torch
from hetrun.torch import Checkpoint, _saved_state, _tensor_pickle
from torch import nn


def test_without_exec_the_loop_runs_and_warns_that_nothing_is_saved():
    with pytest.warns(hetrun.JobWarning, match="nothing is saved"):
        assert list(Checkpoint(log=[]).steps(3)) == [0, 1, 2]
        found = list(Checkpoint(log=[]).batches("ab", epochs=2))
    assert found == [(0, "a"), (1, "b"), (2, "a"), (3, "b")]


@pytest.mark.parametrize(
    "objects, message",
    [
        ({}, "as in model=model"),
        ({"best": 0.5}, "best is of the type float.*put it in a dict"),
        ({"state": nn.Linear(1, 1).state_dict}, "cannot be restored in place"),
        ({"models": {"a": [nn.Linear(1, 1)]}}, "models holds a Linear.*name of its own"),
        ({"model": nn.Linear(1, 1).state_dict()}, "give the model itself"),
        ({"a/b": []}, "identifier"),
    ],
)
def test_what_cannot_be_restored_is_refused(objects, message):
    with pytest.raises(ValueError, match=message):
        Checkpoint(**objects)


@pytest.mark.filterwarnings("ignore:nothing is saved")
def test_calls_out_of_order_are_refused(tmp_path):
    checkpoint = Checkpoint(log=[])
    with pytest.raises(hetrun.Error, match=r"restore\(\) before save"):
        checkpoint.save(1)
    checkpoint.restore()
    checkpoint.save(2)
    for step, message in [(2, "above 2"), (-1, "from 0"), (3.0, "whole number")]:
        with pytest.raises(ValueError, match=message):
            checkpoint.save(step)
    with pytest.raises(hetrun.Error, match="restored once"):
        checkpoint.steps(5)
    with pytest.raises(ValueError, match="must have a length"):
        Checkpoint(log=[]).batches(iter("ab"))
    with pytest.raises(ValueError, match="holds no saved state"):
        hetrun.torch.load_checkpoint(tmp_path)


def stored(state):
    """A file with `state` in it, all of whose tensors are weights, and how to read it."""
    file, segments = os.memfd_create("state"), {}
    for name, source in _tensor_pickle.to_sources("it", state, lambda _: True).items():
        start = os.lseek(file, 64 - os.fstat(file).st_size % 64, os.SEEK_END)
        assert sum(os.write(file, piece) for piece in source.pieces) == source.bytes
        segments[name] = _saved_state.Segment(file, start, source.bytes)
    return file, _saved_state.SavedState(1, segments)


def test_large_views_are_copied_in_pieces():
    rows = torch.arange(10_000_000, dtype=torch.float64).view(2, -1)
    state = [rows[:, ::2], rows.T, rows]
    for found, expected in zip(_tensor_pickle.read(stored(state)[1], "it"), state, strict=True):
        assert torch.equal(found, expected)


@pytest.mark.parametrize("keep", [lambda it: it, lambda it: it.detach()[:], lambda it: it.add_(0)])
def test_what_a_loader_keeps_does_not_change_with_a_later_copy(keep):
    state, kept = [torch.rand(50_000) for _ in range(3)], []
    file, saved = stored(state)
    _tensor_pickle.load(saved, "it", lambda tensors: kept.extend(map(keep, tensors)))
    os.pwrite(file, bytes(os.fstat(file).st_size), 0)
    assert all(map(torch.equal, kept, state))


def test_a_loaders_changes_in_place_stay():
    state, kept = [torch.rand(50_000) for _ in range(3)], []
    _tensor_pickle.load(stored(state)[1], "it", lambda new: kept.extend(it.neg_() for it in new))
    assert all(torch.equal(found, -saved) for found, saved in zip(kept, state, strict=True))


def test_restoring_pages_in_one_tensor_at_a_time():
    def mapped_bytes():
        with open("/proc/self/statm") as numbers:
            return int(numbers.read().split()[2]) * os.sysconf("SC_PAGESIZE")

    model, peaks = nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(16))), []
    _, saved = stored(model.state_dict())
    model.register_load_state_dict_post_hook(lambda *_: peaks.append(mapped_bytes()))
    before = mapped_bytes()
    _tensor_pickle.load(saved, "it", model.load_state_dict)
    assert peaks[0] - before < 16e6


def test_weights_that_differ_between_workers_cannot_go_to_another_number_of_them():
    class Holder:
        def refuse(self, why):
            raise ValueError(why)

    saved = _saved_state.SavedState(1, {}, resized_from=4, differing=["stage/weights"])
    with pytest.raises(ValueError, match=r"different stage.*only with 4 workers"):
        Checkpoint(stage=nn.Linear(1, 1))._check_resize(Holder(), saved)
