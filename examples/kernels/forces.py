"""The forces in a cluster of 1,000 stars by forces.c, checked against NumPy."""

import numpy as np
from checking import check, kernel

SOFT = 0.01

random = np.random.default_rng(1)
places, masses = random.normal(size=(1000, 3)), random.uniform(0.5, 2, 1000)
options = f"--input bodies.npy --targets bodies.npy --values 3 --set SOFT={SOFT} -o forces.npy"
forces = kernel("forces.c", options, bodies=np.column_stack([places, masses]))["forces"]

offsets = places - places[:, None]
pulls = masses / (np.square(offsets).sum(2) + SOFT**2) ** 1.5
check("forces", forces, np.einsum("ij,ijc->ic", pulls, offsets), 1e-12)
