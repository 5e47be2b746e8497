"""Gives a result back as the kind of array that went in."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arrays import is_from


def like(result: NDArray[Any], given: Iterable[Any], rows_of: Sequence[Any] = ()) -> Any:
    """`result` as the kind of the first array in `given` that is of PyTorch, CuPy or pandas.

    If the result has a row for each row of the arrays `rows_of`, it takes their pandas index, and
    is no pandas object if they have none.
    """
    for array in given:
        if type(array) is np.ndarray:
            continue
        if is_from(array, "torch", "Tensor"):
            return sys.modules["torch"].from_numpy(result).to(array.device)
        if is_from(array, "cupy", "ndarray"):
            with array.device:
                return sys.modules["cupy"].asarray(result)
        if is_from(array, "pandas", "DataFrame", "Series"):
            labelled = (it for it in rows_of if is_from(it, "pandas", "DataFrame", "Series"))
            index = next((frame.index for frame in labelled), None)
            # pandas would align an invented index with the user's own.
            if rows_of and index is None:
                continue
            pandas = sys.modules["pandas"]
            kind = pandas.Series if result.ndim == 1 else pandas.DataFrame
            return kind(result, index=index, copy=False)
    return result
