"""Writes a kernel file and its tables, and runs `hetrun kernel` on them."""

import numpy as np

from support.harness import ROOT

EXAMPLES = ROOT / "examples" / "kernels"
COSINES = "real term(const real *item, long j) { return item[1] * cos(item[0] * j * STEP); }\n"
ROWS = np.random.default_rng(4).uniform(-3, 3, (1300, 4)).astype("f4").astype("f8")
POINTS = np.random.default_rng(5).uniform(4, 9, (301, 3)).astype("f4").astype("f8")


def arguments(run, source, *options, rows=ROWS, targets=None, devices="cpu", name="own.c"):
    (run.folder / name).write_text(source)
    np.save(run.folder / "in.npy", rows)
    if targets is not None:
        np.save(run.folder / "targets.npy", targets)
        options = [*options, "--targets", "targets.npy"]
    return ["kernel", name, "--input", "in.npy", "-o", "out.npy", "--devices", devices, *options]


def compute(run, *positional, env=None, ranks=None, **options):
    run(*arguments(run, *positional, **options), env=env, ranks=ranks)
    return np.load(run.folder / "out.npy")


def refusal(run, *positional, env=None, ranks=None, code=2, **options):
    job = run(*arguments(run, *positional, **options), env=env, ranks=ranks, code=code)
    assert not (run.folder / "out.npy").exists()
    return job.stderr
