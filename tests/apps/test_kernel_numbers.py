"""Parameters and indices in a kernel mean what their writer means, or the job is refused."""

import numpy as np
import pytest

from support.kernel_files import EXAMPLES, POINTS, ROWS, compute, refusal

ONES = np.ones((3, 4))


def term(body, before=""):
    return f"{before}\nreal term(const real *x, long j) {{\n{body}\n}}"


@pytest.mark.parametrize(
    "before,body,parameter,expected",
    [
        ("", "return x[0] / W;", "W=2", 1 / 2),
        ("", "return x[0] * (8 / W);", "W=2", 4),
        ("", "return 1 / W;", "W=2.0", 1 / 2),
        ("", "return 3 / W;", "W=2L", 1),
        ("#ifndef W\n#define W 0.25\n#endif", "return 1 / W;", "W=2", 1 / 2),
        ("#ifndef W\n#define W 0.25\n#endif", "int n = 5 / W * 4; return n;", "W=2", 10),
        ("", "long n = j + 7, rest = n - n / W * W; return rest;", "W=3", 1),
        ("#ifndef W\n#define W ((int)2.5)\n#endif", "int n = 7 / W; return n;", "W=2", 3),
        ("", "return floor((j + 7) / W);", "W=2", 3),
        ("", "return x[0] / (W * W * W);", "W=3000", 1 / 27e9),
        ("#define CUBE(a) (a * a * a)", "return CUBE(W);", "W=-3000", -27e9),
        ("", "real v[W] = {0}; v[W / 2] = 7; return v[W - 2] + x[W];", "W=3", 8),
        ("", "long n = j + 7; return n / W + 10 * (n % W);", "W=3", 12),
        ("", "int half = W / 2; return half + (W >> 1);", "W=5", 4),
        ("#if W > 2\n#define V 1\n#else\n#define V 2\n#endif", "return V;", "W=3", 1),
    ],
)
def test_a_whole_parameter_with_one_reading(run_once, before, body, parameter, expected):
    found = compute(run_once, term(body, before), "--outputs=1", "--param", parameter, rows=ONES)
    assert found[0] == pytest.approx(3 * expected, rel=1e-15)


@pytest.mark.parametrize(
    "before,body,value",
    [
        ("", "return x[0] * (1 / W);", 2),
        ("", "real half = W / 2; return half;", 5),
        ("", "return exp(-j / W);", 3),
        ("", "int i = j % W; return 10 * i / W;", 4),
        ("", "int r = x[0]; return floor(r / W * 8);", 10),
        ("", "return floor((j - 2) / W);", 3),
        ("#define RATE (1 / W)", "return sqrt(RATE);", 4),
        ("", "return W * W * W * x[0];", 299792458),
    ],
)
def test_a_whole_parameter_with_two_readings_is_refused(run_once, before, body, value):
    message = refusal(run_once, term(body, before), "--outputs=5", f"--param=W={value}")
    assert "own.c:3: " in message
    assert f"--param W={value}.0" in message and f"--param W={value}L" in message


def test_products_of_whole_numbers_are_wide_on_every_device(run_once, device):
    source = term("return x[0] * (OUTPUTS * OUTPUTS) + BOX * BOX * BOX;")
    found = compute(run_once, source, "--outputs=70000", "--param=BOX=2000", rows=ONES, **device)
    assert set(found) == {3 * (70000**2 + 2000**3)}


def test_literals_that_wrap_are_refused(run_once):
    assert "overflow" in refusal(run_once, term("return 2000 * 2000 * 2000;"), "--outputs=1")
    for bits in ["--param=W=31", "--param=W=40L"]:
        assert "shift" in refusal(run_once, term("return 1 << W;"), "--outputs=1", bits)


def test_deep_nesting_does_not_crash_the_parser(run_once):
    source = term(f"return {'(' * 3000} x[0] / W {')' * 3000};")
    assert compute(run_once, source, "--outputs=1", "--param=W=2", rows=ONES) == 1.5


def test_a_column_that_is_not_there_is_refused(run_once):
    source = (EXAMPLES / "potential.c").read_text()
    message = refusal(run_once, source, rows=ROWS[:, :3], targets=POINTS)
    assert "own.c:8: this reads [3] of a row, but in.npy has 3 columns" in message
    assert "targets.npy has 2 columns" in refusal(run_once, source, targets=POINTS[:, :2])


@pytest.mark.parametrize(
    "before,body,index",
    [
        ("", "real s = 0; for (int c = 0; c <= M; c++) s += x[c]; return s;", 4),
        ("", "return x[j % 4 - 1];", -1),
        ("", "return x[j / 25];", 4),
        ("real last(const real *p) { return p[N + 1000]; }", "return last(x);", 1004),
        ("", "return x[0] > 2.99 ? x[N + 1 + (j < 0)] : 0;", 5),
    ],
)
def test_a_computed_index_outside_the_item_is_refused(run_once, before, body, index):
    rows = np.tile(ROWS.clip(max=2.9), (20, 1))
    rows[7777, 0] = 3
    message = refusal(run_once, term(body, before), "--outputs=101", "--param=N=4", rows=rows)
    assert f"reads [{index}] of item" in message and "in.npy has 4 columns" in message


@pytest.mark.parametrize("index", ["N", "CHARGE", "N - 5"])
def test_a_constant_index_is_refused_unless_a_constant_guards_it(run_once, index):
    options, before = ["--outputs=1", "--param=N=4"], "enum { CHARGE = 4 };"
    message = refusal(run_once, term(f"return x[0] > 99 ? x[{index}] : 0;", before), *options)
    assert "own.c:3: this index lies outside a row: in.npy has 4 columns" in message
    source = term(f"int is_wide = M > N; return is_wide ? x[{index}] : x[CHARGE - 1];", before)
    assert compute(run_once, source, *options, rows=ONES) == 3


def test_an_index_behind_a_cut_off_is_refused(run_once):
    source = """real term(const real *a, const real *b) {
        int c = 0;
        real square = 0;
        for (; c < 3; c++) square += (a[c] - b[c]) * (a[c] - b[c]);
        return square < 1e-4 ? a[c] : 0;
    }"""
    rows, targets = np.random.default_rng(0).random((2, 2000, 3))
    assert "reads [3] of item" in refusal(run_once, source, rows=rows, targets=targets)


def test_a_computed_index_outside_the_target_is_refused(run_once):
    source = "void scatter(const real *a, const real *b, Sums s) { add(s, 0, b[M - (a[0] < 9)]); }"
    message = refusal(run_once, source, "--outputs=2", targets=POINTS)
    assert "reads [3] of target" in message and "targets.npy has 3 columns" in message


@pytest.mark.parametrize("exact", [[], ["--reproducible", "--bound=4000"]])
def test_a_scatter_counts_what_misses_the_output(run_once, device, exact):
    source = "void scatter(const real *x, Sums s) { add(s, x[0] * 4 + 5, x[1]); }"
    found = compute(run_once, source, "--outputs=9", "--report=r.json", *exact, **device)
    edges = (np.arange(10) - 5) / 4
    np.testing.assert_allclose(found, np.histogram(ROWS[:, 0], edges, weights=ROWS[:, 1])[0])
    inside = np.histogram(ROWS[:, 0], edges)[0].sum()
    assert run_once.json("r.json")["result"]["outside"] == len(ROWS) - inside


@pytest.mark.parametrize("level", [[], ["--fast-math"]])
def test_a_nan_index_fails_the_job_and_names_the_item(run_once, device, level):
    source = "void scatter(const real *x, Sums s) { add(s, acos(x[0]), 1); }"
    rows = np.linspace(-1, 1, 2000)
    rows[1234] = 1 + 1e-12
    message = refusal(run_once, source, "--outputs=4", *level, rows=rows, code=1, **device)
    assert "NaN" in message and "item 1234 (counted from 0)" in message


def test_columns_are_chosen_and_ordered_by_name(run_once):
    (run_once.folder / "a.csv").write_text("x,kind,y\n1.5,ion,2\n2.5,ion,4\n")
    (run_once.folder / "b.csv").write_text("7,9\n0.5,3\n")
    (run_once.folder / "k.c").write_text(
        "real term(const real *a, const real *b) { return (a[0] - a[1]) * b[0]; }"
    )
    words = ["kernel", "k.c", "--input=a.csv", "--targets=b.csv", "-o", "out.csv"]
    assert "--columns x,y" in run_once(*words, code=2).error()
    run_once(*words, "--columns=y,x", "--target-header", "--target-columns=9")
    assert np.loadtxt(run_once.folder / "out.csv") == 6
