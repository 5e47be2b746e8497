"""A kernel as a SciPy LinearOperator. SciPy is imported only when one is asked for."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator

from ._arrays import Table, precision_of, read_tables, to_numpy
from ._checks import to_count
from ._keep import keep_checked
from ._runtime import begin

# Up to so many items, evenly spaced, are tried with a vector of zeros.
TRIAL_ITEMS = 256


def read_arguments(items: Any, targets: Any, outputs: Any) -> tuple[list[Table], int]:
    """The items and any targets, and the rows of the matrix."""
    if targets is None and outputs is None:
        raise ValueError("an operator needs targets, or the number of its rows as outputs=N")
    tables = read_tables(items, targets)
    return tables, tables[-1].rows if outputs is None else to_count("outputs", outputs)


class KernelOperator(LinearOperator):  # type: ignore[misc]
    def __init__(
        self,
        kernel: Callable[..., Any],
        is_complex: bool,
        items: Any,
        targets: Any,
        outputs: int | None,
        names: dict[str, Any],
    ) -> None:
        with begin("Kernel.operator") as call:
            tables, rows = call.agree(lambda: read_arguments(items, targets, outputs))
        dtype = precision_of(tables)
        super().__init__(np.result_type(dtype, 1j) if is_complex else dtype, (rows, tables[0].rows))
        self._kernel, self._keywords = kernel, {"outputs": outputs, **names}
        self._items = keep_checked(tables[0].arrays)
        self._targets = None if targets is None else keep_checked(targets)
        self._check_linear(tables[0])

    def _sum(self, items: tuple[Any, ...], vector: NDArray[Any]) -> NDArray[Any]:
        result = self._kernel((*items, vector), self._targets, **self._keywords)
        return Table("the product", result).parts[0].array.reshape(-1)  # type: ignore[no-any-return]

    def _check_linear(self, items: Table) -> None:
        """A term that forgets the vector would lead a solver astray with no error."""
        sample = tuple(part.array[:: items.rows // TRIAL_ITEMS + 1] for part in items.parts)
        product = self._sum(sample, np.zeros(len(sample[0]), self.dtype))
        if (abs(product) > 0).any():
            raise ValueError(
                "the term of an operator must multiply by the vector's entry, "
                f"item[{items.columns}], but a vector of zeros gives a product that is not zero"
            )

    def _matvec(self, vector: Any) -> NDArray[Any]:
        vector = to_numpy("the vector", vector).reshape(-1)
        if self.dtype.kind == "c":
            return self._sum(self._items, vector.astype(np.result_type(vector, np.complex64)))
        if vector.dtype.kind == "c":
            return np.asarray(self._matvec(vector.real) + 1j * self._matvec(vector.imag))
        return self._sum(self._items, vector)

    def _rmatvec(self, vector: Any) -> NDArray[Any]:
        raise NotImplementedError(
            "a kernel's operator has no transpose; write the transposed term as a second kernel, "
            "make an operator B of that, "
            "and use LinearOperator(A.shape, matvec=A.matvec, rmatvec=B.matvec)"
        )
