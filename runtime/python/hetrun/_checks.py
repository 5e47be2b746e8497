"""Checks of single arguments, whose messages name the argument."""

import math
import numbers
from typing import Any

import numpy as np

COUNT_MAX = 1 << 48


def to_count(name: str, value: Any, least: int = 1, most: int = COUNT_MAX) -> int:
    """A whole number within these bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be a whole number, not {value!r:.60}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return int(value)


def to_length(name: str, value: Any) -> float:
    """A number above 0, which may be infinite."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(f"{name} must be a number above 0, not {value!r:.60}")
    return float(value)


def to_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r:.60}")
    return bool(value)


def to_constant(name: str, value: Any) -> str:
    """A compile-time parameter, as the command's --param takes it."""
    if isinstance(value, numbers.Integral | np.bool_):
        return str(int(value))
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return repr(float(value))
    if isinstance(value, str):
        return value
    raise ValueError(f"{name} must be a finite number, not {value!r:.60}")
