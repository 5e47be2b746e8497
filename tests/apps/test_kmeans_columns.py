"""kmeans clusters the columns that the user means, and its centres say which those were."""

import numpy as np
import pytest
from test_kmeans import FILES, on_text, outcome

RANDOM = np.random.default_rng(0)
COUNT = 60
TRUTH = RANDOM.integers(2, size=COUNT)
ROWS = RANDOM.normal(size=(COUNT, 2)) / 4 + np.outer(TRUTH, [4, -7])
NUMBERS = np.arange(COUNT)


def csv(header, *columns):
    rows = np.column_stack(columns).tolist()
    return header + "".join(",".join(f"{value:.10g}" for value in row) + "\n" for row in rows)


def assert_finds_the_truth(run):
    labels = outcome(run)[1]
    assert np.array_equal(labels == labels[0], TRUTH[0] == TRUTH)


COUNTERS = {
    "from one": ("n", NUMBERS + 1),
    "downwards in tens": ("n", 5000 - 10 * NUMBERS),
    "rounded times": ("n", np.round(NUMBERS / 3, 3)),
    "shuffled, with gaps": ("n", RANDOM.permutation(90)[:COUNT] + 10**6),
    "two tables joined": ("index", NUMBERS % 35),
    "sampled": ("index", RANDOM.permutation(9000)[:COUNT]),
    "filtered": ("CustomerID", np.sort(RANDOM.permutation(9000)[:COUNT])),
}


@pytest.mark.parametrize(("name", "counter"), COUNTERS.values(), ids=COUNTERS)
def test_a_column_that_counts_the_rows_is_refused_until_it_is_settled(run_once, name, counter):
    text = csv(f"u,{name},v\n", ROWS[:, 0], counter, ROWS[:, 1])
    message = on_text(run_once, text, "-k2", code=2).error()
    assert f'"{name}" counts the rows' in message
    assert "--columns u,v" in message and f"--columns u,{name},v" in message
    on_text(run_once, text, "-k2", "--columns=u,v")
    assert_finds_the_truth(run_once)
    on_text(run_once, text, "-k1", f"--columns=u,{name},v")
    assert outcome(run_once)[0][0, 1] == pytest.approx(counter.mean())


def test_a_counter_without_a_name_is_refused_too(run_once):
    rows = np.column_stack([NUMBERS, ROWS])
    rows[[0, 30], 2] = np.nan
    np.save(run_once.folder / "rows.npy", rows.astype("f4"))
    (run_once.folder / "rows.csv").write_text(csv("", NUMBERS, ROWS))
    for name in ("rows.npy", "rows.csv"):
        message = run_once("kmeans", name, "-k2", "--drop-missing", *FILES, code=2).error()
        assert "column 1 counts the rows" in message and "--columns 2-3" in message


MEASUREMENTS = {
    "constant": csv("a,b,c\n", ROWS, 0 * NUMBERS),
    "ages": csv("a,b,age\n", ROWS, RANDOM.integers(18, 90, COUNT)),
    "sorted": csv("a,b,people\n", ROWS, np.sort(RANDOM.permutation(9000)[:COUNT])),
    "pixels": csv("a,b,x,y\n", ROWS, NUMBERS % 20, NUMBERS // 20),
    "nothing else": csv("x\n", NUMBERS),
}


@pytest.mark.parametrize("text", MEASUREMENTS.values(), ids=MEASUREMENTS)
def test_other_whole_numbers_are_clustered(run_once, text):
    assert "warning" not in on_text(run_once, text, "-k1").stderr
    rows = np.loadtxt(run_once.folder / "rows.csv", delimiter=",", skiprows=1, ndmin=2)
    np.testing.assert_allclose(outcome(run_once)[0], [rows.mean(0)])


def test_written_centres_fit_a_table_with_its_columns_in_another_order(run_once):
    (run_once.folder / "train.csv").write_text(csv("width,net mass\n", ROWS))
    run_once("kmeans", "train.csv", "-k2", "-o", "centres.csv")
    centres = (run_once.folder / "centres.csv").read_text()
    assert centres.startswith("# width,net mass\n")
    on_text(run_once, csv("Net Mass,width\n", ROWS[:, ::-1]), start=centres)
    assert_finds_the_truth(run_once)
    written = np.loadtxt(run_once.folder / "centres.csv", delimiter=",")
    assert np.array_equal(outcome(run_once)[0], written[:, ::-1])


def test_centres_under_other_names_need_their_order_stated(run_once):
    rows, start = "a,b\n1,9\n", "b,c\n8,2\n"
    message = on_text(run_once, rows, start=start, code=2).error()
    assert '"b" where the rows to cluster have "a"' in message and "stand for a,b" in message
    on_text(run_once, rows, "--init-columns=c,b", start=start)
    assert outcome(run_once)[0].tolist() == [[2, 8]]


def test_each_table_has_its_own_options(run_once):
    rows, start = "1,050\n2,050\n3,000\n", "1,050\n3,000\n"
    assert "--decimal" in on_text(run_once, rows, start=start, code=2).error()
    assert "--init-decimal" in on_text(run_once, rows, "--decimal=,", start=start, code=2).error()
    on_text(run_once, rows, "--decimal=,", "--init-decimal=,", start=start)
    assert outcome(run_once)[1].tolist() == [0, 1, 1]


def test_fewer_distinct_rows_than_clusters_get_a_warning(run_once):
    rows = np.repeat([[0.1, 0.0], [0.1, -0.0], [0.7, 3.3], [np.nan, 1]], 40_000, axis=0)
    rows[-1] = 5.1
    np.save(run_once.folder / "rows.npy", rows)
    job = ["kmeans", "rows.npy", "--drop-missing", "--quiet", *FILES]
    assert "warning" not in run_once(*job, "-k3").stderr
    assert "only 3 distinct rows, so 2 of the 5 clusters" in run_once(*job, "-k5").stderr
    result = outcome(run_once)[2]
    assert sorted(result["sizes"]) == [0, 0, 1, 40_000, 80_000] and result["inertia"] < 1e-15
