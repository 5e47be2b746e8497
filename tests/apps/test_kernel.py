"""A user's own kernel file gives NumPy's answer on every device, and clear errors."""

import math
import signal

import numpy as np
import pytest

from support.harness import wait_for
from support.kernel_files import COSINES, EXAMPLES, POINTS, ROWS, arguments, compute, refusal


def cosines(outputs, rows=ROWS):
    return np.cos(np.outer(np.arange(outputs) * 0.01, rows[:, 0])) @ rows[:, 1]


def distances(a, b):
    return np.linalg.norm(a[:, None, :3] - b[None, :, :3], axis=2)


@pytest.mark.parametrize("precision,tolerance", [("f64", 1e-11), ("f32", 2e-3)])
def test_a_term_of_the_index(run_once, device, precision, tolerance):
    options = ["--outputs", "77", "--param", "STEP=0.01", "--precision", precision]
    found = compute(run_once, COSINES, *options, **device)
    assert found.dtype == {"f32": "f4", "f64": "f8"}[precision] and found.shape == (77,)
    np.testing.assert_allclose(found, cosines(77), rtol=0, atol=tolerance)


def test_the_potential_at_targets(run_once, device):
    source = (EXAMPLES / "potential.c").read_text()
    found = compute(run_once, source, "--precision", "f32", targets=POINTS, **device)
    np.testing.assert_allclose(found, (1 / distances(POINTS, ROWS)) @ ROWS[:, 3], atol=1e-4)


@pytest.mark.quick
def test_debye_scattering(run_once, device):
    atoms, options = ROWS[:90], ["--outputs", "21", "--param", "Q_STEP=0.1"]
    source = (EXAMPLES / "debye.c").read_text()
    found = compute(run_once, source, *options, rows=atoms, targets=atoms, **device)
    shapes = [np.sinc(0.1 * j * distances(atoms, atoms) / np.pi) for j in range(21)]
    np.testing.assert_allclose(found, [atoms[:, 3] @ s @ atoms[:, 3] for s in shapes], rtol=1e-10)


def test_the_pair_distance_histogram(run_once, device):
    points, options = ROWS[:400], ["--outputs", "30", "--param", "BIN_WIDTH=0.25"]
    source = (EXAMPLES / "pair_distances.c").read_text()
    found = compute(run_once, source, *options, rows=points, targets=points, **device)
    pairs = distances(points, points)[np.triu_indices(400, 1)]
    assert pairs.max() > 7.5
    assert found.tolist() == np.histogram(pairs, np.arange(31) * 0.25)[0].tolist()


EVERYDAY_C = """\ufeff#include <math.h>
#include <stdint.h>
#ifndef POWER
#define POWER 3
#endif
#define SQUARE(x) ((x) * (x))
static const real WEIGHTS[] = {0.5, 1.5, 2.5e0};
const real OFFSET = 1.0 / 4;
typedef struct { real u, y; } Pair;
// These are words of OpenCL and CUDA: kernel { half
static inline real dot(const real *a, const real *b, int count) {
    real local = 0;
    for (int i = 0; i < count; i++) local += a[i] * b[i];
    return local;
}
real term(const real item[], long j) {
    static const int SIGNS[2] = {1, -1};
    const real half = 0.5, new[2] = {sqrt(2), cosf(j)};
    Pair pair = {abs(item[0]), max(item[1], 0)};
    long long n = j * (int64_t)N;
    return dot(item, item, M) * half + dot(new, item, 2) + WEIGHTS[j % 3] * SIGNS[n % 2] + OFFSET
        + pow(pair.u, POWER) + SQUARE(pair.y) + M_PI * x + OUTPUTS + rsqrt(4) + erf(item[2]);
}
""".replace("\n", "\r\n")


def test_everyday_c_means_the_same_on_every_device(run_once, device):
    rows, options = ROWS[:40], ["--param", "N=3", "--param", "x=-1e-1", "--param", "POWER=2"]
    found = compute(run_once, EVERYDAY_C, "--outputs", "7", *options, rows=rows, **device)
    a, b, c = rows[:, 0], rows[:, 1], rows[:, 2]
    common = (rows**2).sum(1) / 2 + 2**0.5 * a + a**2 + np.maximum(b, 0) ** 2 - np.pi / 10 + 7.75
    common += [math.erf(value) for value in c]
    expected = [(common + np.cos(j) * b + (j % 3 + 0.5) * (-1) ** j).sum() for j in range(7)]
    np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize("partition", ["both", "input", "output"])
def test_all_kinds_of_device_share_one_job(run, opencl, stand_in, partition):
    options = [
        "--outputs",
        "99",
        "--param",
        "STEP=0.01",
        "--weights",
        "1,1,1",
        "--report",
        "r.json",
    ]
    devices = f"cpu:2,{opencl},cuda:0"
    found = compute(
        run, COSINES, *options, "--partition", partition, devices=devices, env=stand_in, ranks=3
    )
    np.testing.assert_allclose(found, cosines(99), atol=1e-11)
    assert all(device["share"] > 0.3 for device in run.json("r.json")["devices"])


def test_tables_as_users_save_them(run_once):
    options = ["--outputs", "5", "--param", "STEP=0.01", "--reproducible", "--bound", "4000"]
    clean = compute(run_once, COSINES, *options)
    lines = [";".join(map(repr, row)).replace(".", ",") for row in ROWS.tolist()]
    (run_once.folder / "in.csv").write_text("\ufeffa;b;c;d\r\n" + "\r\n".join(lines) + "\r\n\r\n")
    np.save(run_once.folder / "other.npy", np.asfortranarray(ROWS.astype(">f4")))
    for name in ["in.csv", "other.npy"]:
        run_once("kernel", "own.c", "--input", name, "-o", "out.csv", *options)
        assert np.loadtxt(run_once.folder / "out.csv").tolist() == clean.tolist()


def test_reproducible_bits_and_one_kind_of_device(run, opencl):
    options = ["--outputs", "999", "--param", "STEP=0.01", "--precision", "f32"]
    assert "--bound" in refusal(run, COSINES, *options, "--reproducible")
    options += ["--reproducible", "--bound", "4000"]
    first = compute(run, COSINES, *options)
    np.testing.assert_allclose(first, cosines(999), atol=2e-3)
    for others in [["--partition", "input", "--chunk", "1"], ["--partition", "output"]]:
        found = compute(run, COSINES, *options, *others, ranks=3, devices=f"cpu:1,cpu:2,{opencl}")
        assert found.tobytes() == first.tobytes()
        assert "--reproducible keeps to cpu" in run.jobs[-1].stderr


MORE_C = """typedef struct { real x, y; } float3;
struct Step { int size; };
const real PI = 3.25;
const real norm = 2 * PI;
real draw(uint64_t *s) {
    *s = *s * 6364136223846793005ULL + UINT64_C(1);
    return (*s >> 33) / 2147483648.0;
}
real term(const real *item, long j) {
    const static int STEPS[] = {1, 2};
    uint64_t seed = j + 1;
    float3 a = (float3){item[0], norm}, b = {.x = 1, .y = 2};
    double tiny = 1e-34 * 1e-34;
    return max(0.1, min(draw(&seed), 9)) + a.y * b.y * (struct Step){STEPS[j % 2]}.size
        + tiny * 1e68 + a.x;
}"""


def test_types_constants_and_doubles_mean_the_same_on_every_device(run_once, device):
    options = ["--outputs", "6", "--precision", "f32"]
    found = compute(run_once, MORE_C, *options, rows=np.ones(40), **device)
    draws = [((j + 1) * 6364136223846793005 + 1) % 2**64 // 2**33 / 2**31 for j in range(6)]
    expected = [40 * (max(0.1, draw) + 13 * (j % 2 + 1) + 2) for j, draw in enumerate(draws)]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


SLOW = """real term(const real *item, long j) {
    volatile int spent = 0;
    while (spent < 100000) spent++;
    return item[0] * (j + 1);
}"""


@pytest.mark.quick
def test_a_killed_worker_and_a_stop_change_nothing(run):
    options = ["--outputs", "4", "--checkpoint", "saved", "--events", "events.jsonl"]
    words = arguments(run, SLOW, *options, rows=np.arange(6000.0), devices="cpu:1")
    job = run.start(*words, ranks=2)
    wait_for(lambda: run.events("worker_computing"))
    job.signal(run.events("worker_started")[0]["pid"], signal.SIGKILL)
    wait_for(lambda: len(run.events("worker_computing")) == 2)
    (run.folder / "saved" / "stop").touch()
    job.finish(75)
    (run.folder / "own.c").write_text(SLOW.replace("j + 1", "j + 2"))
    assert "the kernel's source" in run(*words, code=2).error()
    (run.folder / "own.c").write_text(f"// A remark changes nothing.\n{SLOW}")
    run(*words, "--report", "report.json")
    assert np.load(run.folder / "out.npy").tolist() == [5999 * 3000 * j for j in range(1, 5)]
    assert run.json("report.json")["resumed_share"] > 0


@pytest.mark.parametrize(
    "source,line,cause",
    [
        ("\nreal term(const real *x, long j) {\n  return x[0] * STEP;\n}", 3, "--param"),
        ("real term(const real *x, long j) {\n  return cosine(x[0]);\n}", 2, "cosine"),
        ("real term(const real *x, long j) {\n  real M = 1;\n  return M; }", 2, "expected"),
        ("real term(const real *x, long j) {\n  return 1;\n", 1, "brace"),
        ("real term(const real *x, const real *y) { return 1; }", 1, "long j"),
        ("real term(real *x, long j) { return x[0]++; }", 1, "const real *item"),
        ("\n#include <stdio.h>\nreal term(const real *x, long j) { return 1; }", 2, "one file"),
    ],
)
def test_an_error_shows_the_users_own_line_once(run_once, source, line, cause):
    message = refusal(run_once, source, "--outputs", "3", ranks=3)
    assert message.count("own.c") == 1 and f"own.c:{line}: " in message and cause in message


def test_an_error_of_the_gpus_compiler_shows_once(run_once, stand_in):
    source = "real term(const real *x, long j) {\n#ifdef __CUDACC__\nnonsense;\n#endif\nreturn 1;}"
    options = {"env": {**stand_in, "STAND_IN_GPUS": "2"}, "ranks": 3}
    message = refusal(run_once, source, "--outputs", "3", devices="gpu", **options)
    assert message.count("own.c(3)") == 1 and "warning" not in message
    slow = SLOW.replace("volatile", "#ifdef __CUDACC__\n nonsense;\n#endif\n volatile")
    found = compute(run_once, slow, "--outputs", "20", rows=np.ones(999), devices="auto", **options)
    assert found.tolist() == [999 * j for j in range(1, 21)]
    assert run_once.jobs[-1].stderr.count("own.c(3)") == 1


def test_without_a_c_compiler_only_gpus_compute(run_once, stand_in):
    options, env = ["--outputs", "9", "--param", "STEP=0.01"], {**stand_in, "CC": "absent-cc"}
    assert "install gcc" in refusal(run_once, COSINES, *options, env=env)
    found = compute(run_once, COSINES, *options, devices="auto", env=env)
    np.testing.assert_allclose(found, cosines(9), atol=1e-11)


@pytest.mark.parametrize("partition", ["both", "output"])
def test_a_crash_names_the_item(run_once, device, partition):
    source = "real term(const real *x, long j) { return *(volatile real *)(x + (long)x[0]); }"
    if device["devices"] == "cuda:0":
        source = source.replace("(x + (long)x[0])", "(x[0] ? (real *)8 : x)")
    rows, options = np.zeros(50), ["--outputs", "3", "--partition", partition]
    rows[37] = 2.0**44
    message = refusal(run_once, source, *options, rows=rows, code=1, **device)
    assert "item 37 (counted from 0) kills" in message.split("hetrun: error:")[1]


def test_paths_and_parameters_stay_text(run_once):
    name = 'a "$(touch x)" \\\n#error ;.c'
    found = compute(run_once, COSINES, "--outputs", "4", "--param", "STEP=1e-2", name=name)
    np.testing.assert_allclose(found, cosines(4), atol=1e-11)
    (run_once.folder / "out.npy").unlink()
    for parameter in ["STEP=1);abort(", "STEP=$(touch x)", "A B=1", "M=2", "STEP=nan", "STEP"]:
        assert "--param" in refusal(run_once, COSINES, "--outputs", "4", "--param", parameter)
    defined = f"#define STEP 2\n{COSINES}"
    assert "#ifndef" in refusal(run_once, defined, "--outputs", "4", "--param", "STEP=1")
    assert not (run_once.folder / "x").exists()


def test_a_mistyped_parameter_does_not_leave_a_default_in_force(run_once):
    source, options = f"#ifndef STEP\n#define STEP 0.5\n#endif\n{COSINES}", ["--outputs=4"]
    message = refusal(run_once, source, *options, "--param=Step=0.01")
    assert "does not use --param Step" in message and "STEP" in message
    source = f"#ifndef OWN_C\n#define OWN_C\n{source}#endif\n"
    found = compute(run_once, source, *options, "--param=STEP=0.01", "--param=SPARE=1")
    np.testing.assert_allclose(found, cosines(4), atol=1e-11)
    assert "does not use --param SPARE" in run_once.jobs[-1].stderr


def test_compiled_kernels_are_cached_by_their_source(run_once, device):
    cache = run_once.folder / "cache"
    device["env"] = {**device.get("env", {}), "HETRUN_CACHE": str(cache)}

    def entries(step):
        found = compute(run_once, COSINES, "--outputs", "3", "--param", f"STEP={step}", **device)
        assert found[2] == pytest.approx(cosines(200 * step + 1)[-1])
        return {path: path.stat().st_ino for path in cache.iterdir()}

    first = entries(1)
    # The preprocessed source, the CPU's code and any GPU's; for CUDA also NVRTC's version.
    of_source, shared = 2 + (device["devices"] != "cpu"), int(device["devices"] == "cuda:0")
    assert len(first) == of_source + shared and entries(1) == first
    for path in first:
        path.write_bytes(path.read_bytes()[:-99])
    assert not set(entries(1).items()) & set(first.items())
    assert len(entries(2)) == 2 * of_source + shared
