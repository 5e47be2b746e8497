"""Direct Fourier transforms by fourier.c, checked against NumPy and, on a grid, its FFT."""

import numpy as np
from checking import check, kernel

OPTIONS = "--input samples.npy --targets waves.npy --complex -o spectrum.npy"
SIDE = 12

random = np.random.default_rng(2)
samples, waves = random.uniform(-1, 1, (2000, 4)), random.normal(0, 20, (500, 3))
spectrum = kernel("fourier.c", OPTIONS, samples=samples, waves=waves)["spectrum"]
expected = np.exp(-1j * (waves @ samples[:, :3].T)) @ samples[:, 3]
check("scattered samples", spectrum, expected, 1e-12)

grid, field = np.indices([SIDE] * 3).reshape(3, -1).T, random.normal(size=[SIDE] * 3)
samples = np.column_stack([grid, field.ravel()])
spectrum = kernel("fourier.c", OPTIONS, samples=samples, waves=2 * np.pi / SIDE * grid)["spectrum"]
check("samples on a grid", spectrum, np.fft.fftn(field).ravel(), 1e-12)
