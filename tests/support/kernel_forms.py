"""Each form of `hetrun kernel`, with its result by NumPy or SciPy."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import logsumexp, softmax

from support.kernel_files import arguments

RANDOM = np.random.default_rng(17)
# Multiples of 1/64, so that distances are exact in f32 too, and many tie. A weight follows.
ITEMS = RANDOM.integers(0, 512, (700, 4)) / 64
TARGETS = np.vstack([ITEMS[:70, :3], RANDOM.integers(-64, 576, (63, 3)) / 64, [[40, 40, 40]]])
WEIGHTS = RANDOM.integers(1, 99, (len(TARGETS), 2)) / 8
PERIODS = np.array([8, 7, 6.5])

SQUARE = """real square(const real *item, const real *target) {
    real sum = 0;
    for (int c = 0; c < 3; c++) sum += (item[c] - target[c]) * (item[c] - target[c]);
    return sum;
}
"""
TERM = "real term(const real *item, const real *target)"
OUT = "void term(const real *item, const real *target, real *out)"


def source(signature, body):
    return f"{SQUARE}{signature} {{\n{body}\n}}\n"


@dataclass
class Form:
    source: str
    options: list[str]
    values: np.ndarray
    indices: np.ndarray | None = None
    targets: np.ndarray | None = field(default_factory=lambda: TARGETS)
    # What --reproducible needs.
    bound: list[str] = field(default_factory=list)

    def arguments(self, run, *options, partition=None, **others):
        is_whole = "scatter" in self.source or self.options[0] == "--cutoff"
        options += ("--partition", partition) if partition and not is_whole else ()
        np.save(run.folder / "weights.npy", WEIGHTS)
        indices = [] if self.indices is None else ["--indices", "rows.npy"]
        words = [*self.options, *indices, *options]
        return arguments(run, self.source, *words, rows=ITEMS, targets=self.targets, **others)

    def check(self, run, tolerance=1e-12):
        """Returns the bytes of the result."""
        found = np.load(run.folder / "out.npy")
        assert found.shape == self.values.shape
        size = np.abs(self.values[np.isfinite(self.values)]).max()
        np.testing.assert_allclose(found, self.values, rtol=0, atol=tolerance * size)
        if self.indices is not None:
            rows = np.load(run.folder / "rows.npy")
            assert rows.dtype == "i8" and rows.tolist() == self.indices.tolist()
        return found.tobytes()


def offsets(periods=None):
    """From each target to each item, or to its nearest image."""
    found = ITEMS[None, :, :3] - TARGETS[:, None, :]
    return found if periods is None else found - periods * np.round(found / periods)


def least(terms, count):
    rows = np.argsort(terms, axis=-1, kind="stable")[..., :count]
    values = np.take_along_axis(terms, rows, -1)
    return values, np.where(np.isinf(values), -1, rows)


def make_forms():
    d, image = offsets(), offsets(PERIODS)
    square, image_square = (d**2).sum(2), (image**2).sum(2)
    is_self = np.eye(len(TARGETS), len(ITEMS), dtype=bool)
    periodic = ["--periodic", ",".join(map(str, PERIODS))]
    bound = ["--bound", "1e6"]
    phases = np.outer(np.arange(70) * 0.125, ITEMS[:, 0])
    greatest, greatest_rows = least(-np.stack([d[..., 0], d[..., 1] * ITEMS[:, 3]], 1), 1)
    largest, largest_rows = least(-np.outer(np.arange(3) - 1, ITEMS[:, 3]), 40)
    exponents = -1e5 + (np.arange(len(TARGETS)) % 3)[:, None] * 1e5 - 16 * square
    close = np.where(square < 1.5**2, -square, -np.inf)
    with np.errstate(invalid="ignore", divide="ignore"):
        close_means, close_sums = softmax(close, 1) @ ITEMS[:, 2:], logsumexp(close, 1)
    near = image_square < 2.5**2
    of_pairs = image_square * np.arange(1, 4)[:, None, None] + ITEMS[:, 3]
    of_items = np.where(near, of_pairs, -np.inf).max(1)
    return {
        "forces": Form(
            source(
                OUT,
                """if (ITEM_INDEX == TARGET_INDEX) return;
                real near = rsqrt(square(item, target) + SOFT * SOFT);
                for (int c = 0; c < 3; c++)
                    out[c] = item[3] * (item[c] - target[c]) * near * near * near;""",
            ),
            ["--values", "3", "--set", "SOFT=0.25"],
            np.einsum("tic,ti->tc", d, ~is_self * ITEMS[:, 3] / (square + 0.0625) ** 1.5),
            bound=bound,
        ),
        "fourier": Form(
            """void term(const real *item, long j, real *out) {
                out[0] = item[3] * cos(STEP * j * item[0]);
                out[1] = -item[3] * sin(STEP * j * item[0]);
            }""",
            ["--outputs", "70", "--complex", "--set", "STEP=0.125"],
            np.exp(-1j * phases) @ ITEMS[:, 3],
            targets=None,
            bound=bound,
        ),
        "minimum": Form(
            source(TERM, "return square(item, target) - W(TARGET_INDEX, ITEM_INDEX % 2);"),
            ["--reduce", "min", "--array", "W=weights.npy"],
            (square - np.tile(WEIGHTS, len(ITEMS) // 2)).min(1),
        ),
        "maximum": Form(
            source(OUT, "out[0] = item[0] - target[0], out[1] = (item[1] - target[1]) * item[3];"),
            ["--reduce", "max", "--values", "2"],
            -greatest[..., 0],
            greatest_rows[..., 0],
        ),
        "smallest": Form(
            source(
                TERM, "return ITEM_INDEX == TARGET_INDEX ? INFINITY : floor(square(item, target));"
            ),
            ["--reduce", "smallest:10"],
            *least(np.where(is_self, np.inf, np.floor(square)), 10),
        ),
        "largest": Form(
            "real term(const real *item, long j) { return item[3] * (j - 1); }",
            ["--outputs", "3", "--reduce", "largest:40"],
            -largest,
            largest_rows,
            targets=None,
        ),
        "logsumexp": Form(
            source(TERM, "return 1e5 * (TARGET_INDEX % 3 - 1) - 16 * square(item, target);"),
            ["--reduce", "logsumexp"],
            logsumexp(exponents, 1),
        ),
        "softmax": Form(
            source(
                OUT,
                """out[1] = item[2], out[2] = item[3];
                if (square(item, target) < 2.25) out[0] = -square(item, target);""",
            ),
            ["--reduce", "softmax", "--values", "3"],
            close_means,
        ),
        "pairs": Form(
            SQUARE
            + """void term(const real *item, const real *target, long j, real *out) {
                out[0] = -square(item, target) * j, out[1] = item[3] + j;
            }""",
            ["--outputs", "2", "--reduce", "logsumexp", "--values", "2"],
            np.array(
                [
                    [logsumexp(-square * j), logsumexp(ITEMS[:, 3] + j) + np.log(len(TARGETS))]
                    for j in range(2)
                ]
            ),
        ),
        "periodic": Form(
            source(TERM, "return item[3] * square(item, target);"),
            periodic,
            image_square @ ITEMS[:, 3],
            bound=bound,
        ),
        "near sum": Form(
            source(OUT, "for (int c = 0; c < 3; c++) out[c] = (item[c] - target[c]) * ITEM_INDEX;"),
            ["--cutoff", "2.5", *periodic, "--values", "3"],
            np.einsum("tic,ti->tc", image, near * np.arange(len(ITEMS))),
        ),
        "near smallest": Form(
            source(TERM, "return square(item, target) + W(TARGET_INDEX, 1);"),
            ["--cutoff", "1", "--reduce", "smallest:5", "--array", "W=weights.npy"],
            *least(np.where(square < 1, square + WEIGHTS[:, 1:], np.inf), 5),
        ),
        "near logsumexp": Form(
            source(TERM, "return -square(item, target);"),
            ["--cutoff", "1.5", "--reduce", "logsumexp"],
            close_sums,
        ),
        "near count": Form(
            SQUARE
            + """void scatter(const real *item, const real *target, Sums sums) {
                if (ITEM_INDEX != TARGET_INDEX) add(sums, square(item, target) * 4, 1);
            }""",
            ["--outputs", "25", "--cutoff", "2.5", *periodic],
            np.bincount((image_square[near & ~is_self] * 4).astype(int)).astype(float),
            bound=bound,
        ),
        "near pairs": Form(
            SQUARE
            + """real term(const real *item, const real *target, long j) {
                return square(item, target) * (j + 1) + item[3];
            }""",
            ["--outputs", "3", "--cutoff", "2.5", *periodic, "--reduce", "max"],
            of_items.max(1),
            of_items.argmax(1),
        ),
    }


FORMS = make_forms()
