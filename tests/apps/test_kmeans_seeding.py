"""kmeans finds its first centres among all rows, on every device and through faults."""

import shutil
import signal

import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from test_kmeans import EVENTS, FILES, TWO, blobs, everything, outcome

from support.harness import ROOT, public_file, wait_for


def arguments(run, rows, k, *options):
    np.save(run.folder / "rows.npy", rows)
    return ["kmeans", "rows.npy", "-k", k, *FILES, *options]


def with_far_clusters(count, distances, size):
    """Noise with clusters of `size` rows at those distances, and each row's true cluster."""
    random = np.random.default_rng(count)
    rows, truth = random.normal(size=(count, 3)), np.zeros(count, int)
    places = random.choice(count, (len(distances), size), replace=False)
    for label, (distance, place) in enumerate(zip(distances, places, strict=True), 1):
        direction = random.normal(size=3)
        rows[place] += distance * direction / np.linalg.norm(direction)
        truth[place] = label
    return rows, truth


def assert_same_clusters(labels, truth):
    assert len(set(zip(labels, truth, strict=True))) == len(set(truth)) == len(set(labels))


@pytest.mark.parametrize(
    ("count", "distances", "size"),
    [
        (300_000, [5e3, 7e3], 2),
        (100_000, [1e4, 1e7, 1e10, 1e13], 1),
        (300, np.geomspace(1e3, 1e6, 9), 3),
        # These are more rows than one round can draw.
        (400_000, [1e4] * 30, 6),
    ],
)
def test_rare_far_clusters_are_found(run_once, count, distances, size):
    rows, truth = with_far_clusters(count, distances, size)
    job = arguments(run_once, rows, len(distances) + 1, "--iterations=0")
    for seed in range(4):
        run_once(*job, "--seed", seed)
        assert_same_clusters(outcome(run_once)[1], truth)


def wine():
    return np.loadtxt(public_file("csv/wine-quality.csv"), delimiter=",", skiprows=1)


TABLES = {
    "overlapping": (lambda: blobs(3000, 4), 6),
    "many": (lambda: make_blobs(4000, 12, centers=280, random_state=0)[0], 280),
    "heavy-tailed": (lambda: np.random.default_rng(0).standard_cauchy((4000, 2)), 20),
    "wine": (wine, 8),
}


@pytest.mark.parametrize(("make_rows", "k"), TABLES.values(), ids=TABLES)
def test_the_inertia_is_as_low_as_scikit_learns(run_once, make_rows, k):
    rows = make_rows()
    fits = [KMeans(k, n_init=1, random_state=seed).fit(rows) for seed in range(10)]
    job = arguments(run_once, rows, k)
    for seed in range(3):
        run_once(*job, "--seed", seed)
        assert outcome(run_once)[2]["inertia"] < 1.05 * np.median([fit.inertia_ for fit in fits])


def test_sorted_rows_with_gaps_are_seeded_in_few_rounds(run_once):
    random = np.random.default_rng(0)
    truth = np.sort(random.integers(20, size=50_000))
    rows = np.eye(20)[truth] * 100 + random.normal(size=(50_000, 20))
    rows[::7], truth[::7] = np.nan, -1
    job = arguments(run_once, rows, 20, "--drop-missing", "--iterations=0")
    run_once(*job)
    centres, labels, _ = outcome(run_once)
    assert_same_clusters(labels, truth)
    assert 2 <= run_once.json("report.json")["rounds"] - 1 <= 3
    run_once(*job, "--seed=1")
    assert not np.array_equal(centres, outcome(run_once)[0])


def test_every_device_draws_the_same_rows(run_once, opencl, stand_in):
    rows, _ = with_far_clusters(1100, [500, 900], 1)
    rows[77] = np.nan
    job = arguments(run_once, rows, 9, "--drop-missing", "--iterations=0")
    run_once(*job, "--reproducible", "--devices", "cpu:1")
    expected, centres = everything(run_once), outcome(run_once)[0]
    for options, launch in [
        (["--devices", "cpu:2", "--chunk", "256"], {"env": {"HETRUN_SIMD": "portable"}}),
        (["--devices", "cuda:0"], {"env": stand_in}),
        (["--devices", f"cpu:1,{opencl}", "--schedule", "static"], {"ranks": 3}),
    ]:
        run_once(*job, "--reproducible", *options, **launch)
        assert everything(run_once) == expected
    run_once(*job, "--devices", opencl)
    np.testing.assert_allclose(outcome(run_once)[0], centres, rtol=0, atol=1e-10)


def test_seeding_survives_a_killed_worker_and_a_stop(run_once):
    run, rows = run_once, np.random.default_rng(0).random((200_000, 24), np.float32)
    job = arguments(run, rows, 2000, "--reproducible", "--iterations=0")
    run(*job)
    expected, rounds = everything(run), run.json("report.json")["rounds"]
    job += [*EVENTS, "--checkpoint", "saved"]
    first = run.start(*job, *TWO, ranks=3)
    worker = wait_for(lambda: run.events("worker_started"))[0]
    assert first.signal(worker["pid"], signal.SIGKILL)
    wait_for(lambda: run.events("round_finished"))
    (run.folder / "saved/stop").touch()
    first.finish(75)
    assert len(run.events("worker_failed")) == 1
    assert "--seed was 0" in run(*job, "--seed=1", code=2).error()
    np.save(run.folder / "start.npy", rows[:2000])
    assert "--seed was 0" in run(*job, "--init=start.npy", code=2).error()
    assert "warning" not in run(*job).stderr
    assert 1 < run.events("generation_started")[-1]["round"] < rounds
    assert everything(run) == expected


# The commands that wrote the stored checkpoints, and the centres that each gave undisturbed.
STORED = {
    "seeded": ["rows.npy", "-k", "12", "--seed", "3"],
    "given": ["rows.csv", "--init", "start.csv"],
}
SETTINGS = ["--tolerance=0", "--reproducible", "-o", "centres.npy", *EVENTS]


@pytest.fixture
def stored(run_once):
    fixture = ROOT / "tests" / "fixtures" / "checkpoint-kmeans-v1"
    shutil.copytree(fixture, run_once.folder, dirs_exist_ok=True)
    return run_once


@pytest.mark.parametrize("name", STORED)
def test_the_stored_checkpoint_continues(stored, name):
    job = ["kmeans", *STORED[name], *SETTINGS, "--checkpoint", name]
    assert "--iterations was 300" in stored(*job, "--iterations=9", code=2).error()
    # The first run stops at once, so the second inherits from a generation of this release.
    (stored.folder / name / "stop").touch()
    for code in (75, 0):
        log = stored(*job, code=code).stderr
        assert "warning" not in log and "continuing from a checkpoint" in log
    assert stored.events("generation_started")[0]["resumed_share"] == pytest.approx(4 / 301)
    expected = np.load(stored.folder / f"{name}-centres.npy")
    assert np.array_equal(np.load(stored.folder / "centres.npy"), expected)


def test_a_stored_checkpoint_without_centres_is_seeded_anew(stored):
    """It was stopped in its first round, so its sums belong to centres that it does not hold."""
    job = ["kmeans", *STORED["seeded"], *SETTINGS]
    stored(*job)
    expected = np.load(stored.folder / "centres.npy")
    assert "computed again" in stored(*job, "--checkpoint", "first-round").stderr
    assert np.array_equal(np.load(stored.folder / "centres.npy"), expected)
