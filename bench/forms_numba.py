"""The forms of forms.py as parallel Numba loops. Each function gives a call that computes one.

The items are an array for each column, so that the loop over them is vectorised. Constants have
the type `real`, since a Python float would turn an f32 loop into f64.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numba import config, njit, prange

HAS_SVML = bool(config.USING_SVML)
# The search for neighbours passes over a block of so many items if none is near enough.
BLOCK = 64

Call = Callable[[], object]
# Python's check for a division by zero would keep a loop scalar.
parallel = njit(parallel=True, fastmath=True, error_model="numpy")


def gaussian(items: np.ndarray, targets: np.ndarray, gamma: float) -> Call:
    real = items.dtype.type

    @parallel
    def loop(t: np.ndarray, x: np.ndarray, y: np.ndarray, z: np.ndarray, w: np.ndarray) -> object:
        out = np.empty(len(t), real)
        for j in prange(len(t)):
            tx, ty, tz, total = t[j, 0], t[j, 1], t[j, 2], real(0)
            for i in range(len(x)):
                dx, dy, dz = x[i] - tx, y[i] - ty, z[i] - tz
                total += w[i] * np.exp(real(-gamma) * (dx * dx + dy * dy + dz * dz))
            out[j] = total
        return out

    return partial(loop, targets, *items.T.copy())


def fourier(items: np.ndarray, targets: np.ndarray, _: float) -> Call:
    real, pair = items.dtype.type, np.result_type(items, np.complex64).type

    @parallel
    def loop(k: np.ndarray, x: np.ndarray, y: np.ndarray, z: np.ndarray, f: np.ndarray) -> object:
        out = np.empty(len(k), pair)
        for j in prange(len(k)):
            kx, ky, kz, cosines, sines = k[j, 0], k[j, 1], k[j, 2], real(0), real(0)
            for i in range(len(x)):
                phase = kx * x[i] + ky * y[i] + kz * z[i]
                cosines += f[i] * np.cos(phase)
                sines += f[i] * np.sin(phase)
            out[j] = complex(cosines, -sines)
        return out

    return partial(loop, targets, *items.T.copy())


def forces(items: np.ndarray, targets: np.ndarray, soft: float) -> Call:
    """A body's softened force on itself is zero, so this loop does not test for it."""
    real = items.dtype.type

    @parallel
    def loop(t: np.ndarray, x: np.ndarray, y: np.ndarray, z: np.ndarray, m: np.ndarray) -> object:
        out = np.empty((len(t), 3), real)
        for j in prange(len(t)):
            tx, ty, tz = t[j, 0], t[j, 1], t[j, 2]
            fx, fy, fz = real(0), real(0), real(0)
            for i in range(len(x)):
                dx, dy, dz = x[i] - tx, y[i] - ty, z[i] - tz
                near = real(1) / np.sqrt(dx * dx + dy * dy + dz * dz + real(soft * soft))
                pull = m[i] * near * near * near
                fx += pull * dx
                fy += pull * dy
                fz += pull * dz
            out[j, 0], out[j, 1], out[j, 2] = fx, fy, fz
        return out

    return partial(loop, targets, *items.T.copy())


def sinkhorn(items: np.ndarray, targets: np.ndarray, epsilon: float) -> Call:
    real = items.dtype.type

    @parallel
    def loop(t: np.ndarray, x: np.ndarray, y: np.ndarray, z: np.ndarray, g: np.ndarray) -> object:
        out = np.empty(len(t), real)
        for j in prange(len(t)):
            tx, ty, tz, terms = t[j, 0], t[j, 1], t[j, 2], np.empty(len(x), real)
            greatest, total = real(-1e30), real(0)
            for i in range(len(x)):
                dx, dy, dz = x[i] - tx, y[i] - ty, z[i] - tz
                terms[i] = (g[i] - (dx * dx + dy * dy + dz * dz)) / real(epsilon)
                greatest = max(greatest, terms[i])
            for i in range(len(x)):
                total += np.exp(terms[i] - greatest)
            out[j] = greatest + np.log(total)
        return out

    return partial(loop, targets, *items.T.copy())


def neighbours(items: np.ndarray, targets: np.ndarray, count: int) -> Call:
    real = items.dtype.type
    assert len(items) % BLOCK == 0

    @parallel
    def loop(t: np.ndarray, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> object:
        squares, rows = np.empty((len(t), count), real), np.empty((len(t), count), np.int64)
        for j in prange(len(t)):
            tx, ty, tz, block = t[j, 0], t[j, 1], t[j, 2], np.empty(BLOCK, real)
            for place in range(count):
                squares[j, place] = 1e30
            for b in range(len(x)):
                worst, is_near = squares[j, count - 1], False
                for i in range(BLOCK):
                    dx, dy, dz = x[b, i] - tx, y[b, i] - ty, z[b, i] - tz
                    block[i] = dx * dx + dy * dy + dz * dz
                    is_near |= block[i] < worst
                if not is_near:
                    continue
                for i in range(BLOCK):
                    if block[i] < worst:
                        place = count - 1
                        while place > 0 and block[i] < squares[j, place - 1]:
                            squares[j, place] = squares[j, place - 1]
                            rows[j, place] = rows[j, place - 1]
                            place -= 1
                        squares[j, place], rows[j, place] = block[i], b * BLOCK + i
                        worst = squares[j, count - 1]
        return squares, rows

    return partial(loop, targets, *items.T[:3].copy().reshape(3, -1, BLOCK))
