"""Settings, arrays and row numbers reach every function of a kernel file, and compile nothing."""

import numpy as np
import pytest

from support.kernel_files import POINTS, ROWS, arguments, compute, refusal

HELPERS = """#define APPLY(f, x) f(x)
#ifndef half
#define half 9
#endif
typedef struct { real x, y; } Pair;
static real scaled(real x);
real one(void) { return half + half; }
long row() { return ITEM_INDEX; }
static inline real dot(Pair p) { return p.x * p.y; }
real term(const real *item, long j) {
    return APPLY(scaled, item[0]) + one() * row() + dot((Pair){LIST(ORDER(j)), GRID(j, row() % 3)});
}
static real scaled(real x) { return W * x; }
"""
ARRAYS = {"LIST": np.arange(5.0) ** 2, "ORDER": np.array([[4, 0, 2]]), "GRID": ROWS[:3, :3]}


def array_options(run, arrays):
    for name, values in arrays.items():
        np.save(run.folder / f"{name}.npy", values)
    return [f"--array={name}={name}.npy" for name in arrays]


def test_helpers_and_macros_see_them(run_once):
    options = ["--outputs=3", "--set=W=-3", "--set=half=0.5", *array_options(run_once, ARRAYS)]
    found = compute(run_once, HELPERS, *options, rows=ROWS[:90])
    common = -3 * ROWS[:90, 0].sum() + sum(range(90))
    np.testing.assert_allclose(found, common + 30 * np.array([16, 0, 4]) * ROWS[:3, :3].sum(1))


@pytest.mark.parametrize(
    "own",
    [
        "#define ITEM_INDEX 2\nreal term(const real *a, long j) {",
        "enum { X, Y, ITEM_INDEX };\nreal term(const real *a, long j) {",
        "const int ITEM_INDEX = 2;\nreal term(const real *a, long j) {",
        "real term(const real *a, long j) { int k, ITEM_INDEX = 2;",
    ],
)
def test_a_files_own_definition_of_a_row_number_wins(run_once, own):
    found = compute(run_once, own + " return a[ITEM_INDEX]; }", "--outputs=1")
    np.testing.assert_allclose(found, [ROWS[:, 2].sum()])


@pytest.mark.parametrize("cutoff", [[], ["--cutoff=30"]])
def test_new_values_and_new_rows_compile_nothing(run_once, cutoff):
    source = "real term(const real *a, const real *b, long j) { return S * W(j) * TARGET_INDEX; }"
    cache, entries = run_once.folder / "cache", []
    for scale, items, targets in [(1, 900, 200), (2.5, 7, 3), (-1, 70, 33)]:
        options = ["--outputs=2", f"--set=S={scale}", f"--periodic={90 + items}", *cutoff]
        options += array_options(run_once, {"W": np.arange(1.0, targets)})
        tables = {"rows": ROWS[:items], "targets": POINTS[:targets]}
        found = compute(run_once, source, *options, env={"HETRUN_CACHE": str(cache)}, **tables)
        assert found.tolist() == [scale * w * items * sum(range(targets)) for w in [1, 2]]
        entries.append(set(cache.iterdir()))
    assert entries[0] == entries[1] == entries[2]


def test_names_of_math_functions_and_of_the_loops_parts_are_free(run_once, device):
    source = """#define h_c 2
    real h_pair(real x) { return h_c * x; }
    real term(const real *item, long j) { return h_pair(erf(j)) + h_v; }"""
    options = ["--outputs=2", "--set=h_v=1", *array_options(run_once, {"erf": [10, 20]})]
    assert compute(run_once, source, *options, rows=[0], **device).tolist() == [21, 41]


@pytest.mark.parametrize(
    "value,options,words",
    [
        ("ITEM_INDEX", [], "line 3 has nothing but separators"),
        ("item[0]", ["--reduce=max", "--indices=rows.npy"], "line 3 has nothing but separators"),
        ("1", ["--columns=y", "--targets=in.csv"], "give --target-columns too"),
    ],
)
def test_rows_and_columns_that_would_not_line_up_are_refused(run_once, value, options, words):
    (run_once.folder / "in.csv").write_text("x,y\n1.5,2\n,\n3,4\n")
    target = "const real *target, " if "--targets=in.csv" in options else ""
    source = f"real term(const real *item, {target}long j) {{ return {value}; }}"
    command = arguments(run_once, source, "--outputs=1", *options)
    assert (
        words in run_once(*[word.replace("in.npy", "in.csv") for word in command], code=2).error()
    )


def test_an_array_beyond_the_memory_limit_is_refused(run_once):
    source = "real term(const real *item, long j) { return W(j); }"
    options = [
        "--outputs=1",
        "--memory-limit=100MiB",
        *array_options(run_once, {"W": np.ones(3_000_000)}),
    ]
    assert "--array W needs 120 MB of memory" in refusal(run_once, source, *options)


def test_an_array_in_csv_has_options_of_its_own(run_once):
    (run_once.folder / "w.csv").write_text("0,1\n5,7\n")
    source = "real term(const real *item, long j) { return W(0, j); }"
    options = ["--outputs=2", "--array=W=w.csv"]
    assert "--array-no-header" in refusal(run_once, source, *options)
    assert compute(run_once, source, *options, "--array-no-header", rows=[0]).tolist() == [0, 1]
    assert compute(run_once, source, *options, "--array-header", rows=[0]).tolist() == [5, 7]


@pytest.mark.parametrize("index", ["j + 3", "j - 1", "j - 0.5", "j + (1L << 32)", "sqrt(-1.0 - j)"])
def test_an_index_outside_an_array_fails_the_job(run_once, index):
    source = f"real term(const real *item, long j) {{ return GRID(0, 0) + LIST({index}); }}"
    options = array_options(run_once, {name: ARRAYS[name] for name in ["GRID", "LIST"]})
    message = refusal(run_once, source, "--outputs=3", *options, code=1)
    assert "an index lies outside --array LIST" in message.split("hetrun: error:")[1]


@pytest.mark.parametrize(
    "before,value,options,words",
    [
        ("", "GRID(j)", [], "has 3 rows of 3 columns, so write GRID(i, j)"),
        ("", "W", ["--set=W=1", "--param=W=1"], "--param W and --set W have the same name"),
        ("#define AT(i) GRID(i)", "AT(j)", [], "so write GRID(i, j)"),
        ("", "W", ["--set=W=1e-400"], "beyond the range"),
        ("", "W", ["--set=W=nan"], "--set W is NaN"),
        ("", "W", ["--set=W=1e-60", "--precision=f32"], "within the range of f32"),
        ("", "W", ["--set=W=1;"], "must be a number"),
        ("", "1", ["--array=A B=GRID.npy"], "the name must be"),
        ("", "TARGET_INDEX", [], "TARGET_INDEX, which needs --targets"),
        ("const real V = 2 * W;", "V", ["--set=W=1"], "own.c:1: settings, arrays and row numbers"),
        ("real f(real W) { return W; }", "f(W)", ["--set=W=1"], "declares W itself"),
        ("struct S { real V, W; };", "W", ["--set=W=1"], "used for something else"),
        ("const real W = 2;", "W", ["--set=W=1"], "declares W itself"),
        ("#ifndef W\n#define W 2\n#endif", "W", ["--set=w=1"], "does not use --set w"),
    ],
)
def test_bad_names_and_values_are_refused(run_once, before, value, options, words):
    source = f"{before}\nreal term(const real *item, long j) {{ return GRID(0, 0) + {value}; }}"
    grid = array_options(run_once, {"GRID": ARRAYS["GRID"]})
    assert words in refusal(run_once, source, "--outputs=3", *grid, *options)


def test_a_checkpoint_is_tied_to_the_values(run_once):
    source = """real term(const real *item, const real *target) {
        for (volatile int spent = 0; spent < 20000;) spent++;
        return S * W(0);
    }"""

    def words(scale=1, cutoff=20, weight=1.0):
        options = [f"--set=S={scale}", f"--cutoff={cutoff}", "--checkpoint=saved"]
        options += [*array_options(run_once, {"W": [weight]}), "--events=events.jsonl"]
        return arguments(run_once, source, *options, targets=POINTS)

    job = run_once.start(*words())
    run_once.await_progress(0.02, job)
    (run_once.folder / "saved" / "stop").touch()
    job.finish(75)
    assert "--set S was 1, and is 2 now" in run_once(*words(scale=2), code=2).error()
    assert "--cutoff was 20" in run_once(*words(cutoff=21), code=2).error()
    assert "--array W was" in run_once(*words(weight=2.0), code=2).error()
