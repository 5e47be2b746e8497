"""The Coulomb sum in f64, and a PQR reader, sharing nothing with hetrun's."""

import re

import numpy as np

KT_PER_E = 560.459


def read_pqr(path):
    """Rows of x, y, z and charge."""
    records = [line for line in path.read_text().splitlines() if line[:4] in ("ATOM", "HETA")]
    return np.array([re.findall(r"-?\d+\.\d+", line)[-5:-1] for line in records], dtype=float)


def random_atoms(count, centre=(0, 0, 0), seed=0):
    rng = np.random.default_rng(seed)
    positions = (rng.uniform(-15, 15, (count, 3)) + centre).round(3)
    return np.column_stack([positions, rng.uniform(-1, 1, count).round(4)])


def write_pqr(path, atoms):
    line = "ATOM {} C ALA 1 {:.3f} {:.3f} {:.3f} {:.4f} 1.5000\n"
    path.write_text("".join(line.format(n + 1, *atom) for n, atom in enumerate(atoms)))
    return path


class Map:
    """The exact potential on a grid, and the error that hetrun promises there."""

    def __init__(self, atoms, origin, spacing, counts):
        spacing = np.broadcast_to(spacing, 3)
        self.options = [
            f"--{name}={','.join(str(value) for value in values)}"
            for name, values in [("origin", origin), ("spacing", spacing), ("counts", counts)]
        ]
        points = np.indices(counts).reshape(3, -1).T * spacing + origin
        rows = []
        for part in np.array_split(points, max(1, len(points) * len(atoms) // 2_000_000)):
            r = np.sqrt(sum((part[:, [a]] - atoms[:, a]) ** 2 for a in range(3)))
            terms = KT_PER_E * atoms[:, 3] / np.maximum(r, 1e-9)
            rows.append([terms.sum(1), np.abs(terms).sum(1), r.min(1)])
        self.exact, self.size, nearest = np.concatenate(rows, 1).reshape(3, *counts)
        self.is_promised = nearest >= 0.5

    @classmethod
    def around(cls, atoms, counts=(9, 26, 21)):
        low, high = atoms[:, :3].min(0) - 3, atoms[:, :3].max(0) + 3
        return cls(atoms, low.round(3), ((high - low) / counts).round(3), counts)

    def check(self, values):
        assert values.shape == self.exact.shape
        assert np.isfinite(values).all()
        excess = np.abs(values - self.exact) - 1e-5 * self.size
        assert excess[self.is_promised].max() <= 0
