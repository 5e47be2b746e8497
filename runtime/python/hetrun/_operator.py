"""A kernel as a SciPy LinearOperator. SciPy is imported only when one is asked for."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import norm
from scipy.sparse.linalg import LinearOperator

from ._arrays import Table, precision_of, read_tables, to_numpy
from ._checks import to_count
from ._keep import keep_checked
from ._kernel import Kernel
from ._runtime import begin
from ._transpose import adjoint_source, is_scatter

# Up to so many items, evenly spaced, are tried with a vector of zeros.
TRIAL_ITEMS = 256
BY_HAND = (
    "write the transposed term as a second kernel, make an operator B of that, "
    "and use LinearOperator(A.shape, matvec=A.matvec, rmatvec=B.matvec)"
)

Product = Callable[[NDArray[Any]], NDArray[Any]]


def read_arguments(items: Any, targets: Any, outputs: Any) -> tuple[list[Table], int]:
    """The items and any targets, and the rows of the matrix."""
    if targets is None and outputs is None:
        raise ValueError("an operator needs targets, or the number of its rows as outputs=N")
    tables = read_tables(items, targets)
    return tables, tables[-1].rows if outputs is None else to_count("outputs", outputs)


def multiply(
    kernel: Kernel, items: tuple[Any, ...], targets: Any, names: dict[str, Any], vector: Any
) -> NDArray[Any]:
    product = kernel((*items, vector), targets, **names)
    return Table("the product", product).parts[0].array.reshape(-1)  # type: ignore[no-any-return]


class KernelOperator(LinearOperator):  # type: ignore[misc]
    def __init__(
        self,
        kernel: Kernel,
        items: Any,
        targets: Any,
        outputs: int | None,
        names: dict[str, Any],
    ) -> None:
        with begin("Kernel.operator") as call:
            tables, rows = call.agree(lambda: read_arguments(items, targets, outputs))
        dtype = precision_of(tables)
        super().__init__(
            np.result_type(dtype, 1j) if kernel._is_complex else dtype, (rows, tables[0].rows)
        )
        self._kernel, self._keywords = kernel, {"outputs": outputs, **names}
        self._items = keep_checked(tables[0].arrays)
        self._targets = None if targets is None else keep_checked(targets)
        self._columns = tables[0].columns, 0 if targets is None else tables[1].columns
        self._adjoint_product: Product | None = None
        self._check_linear(tables[0])

    def _product(self, items: tuple[Any, ...]) -> Product:
        return functools.partial(multiply, self._kernel, items, self._targets, self._keywords)

    def _check_linear(self, items: Table) -> None:
        """A term that forgets the vector would lead a solver astray with no error."""
        sample = tuple(part.array[:: items.rows // TRIAL_ITEMS + 1] for part in items.parts)
        product = self._product(sample)(np.zeros(len(sample[0]), self.dtype))
        if (abs(product) > 0).any():
            raise ValueError(
                "the term of an operator must multiply by the vector's entry, "
                f"item[{items.columns}], but a vector of zeros gives a product that is not zero"
            )

    def _apply(self, product: Product, vector: Any) -> NDArray[Any]:
        vector = to_numpy("the vector", vector).reshape(-1)
        if self.dtype.kind == "c":
            return product(vector.astype(np.result_type(vector, np.complex64)))
        if vector.dtype.kind == "c":
            return np.asarray(product(vector.real) + 1j * product(vector.imag))
        return product(vector)

    def _matvec(self, vector: Any) -> NDArray[Any]:
        return self._apply(self._product(self._items), vector)

    def _rmatvec(self, vector: Any) -> NDArray[Any]:
        if self._adjoint_product is None:
            product = self._make_adjoint()
            self._check_adjoint(product)
            self._adjoint_product = product
        return self._apply(self._adjoint_product, vector)

    def _make_adjoint(self) -> Product:
        definition, (columns, target_columns) = self._kernel._definition, self._columns
        if is_scatter(definition.source) or (target_columns and self._keywords["outputs"]):
            raise NotImplementedError(
                f"a scatter, or a sum with both targets and outputs, has no transpose; {BY_HAND}"
            )
        columns += 2 if self.dtype.kind == "c" else 1
        source = adjoint_source(
            definition.source, definition.values, columns, target_columns, self.shape[0]
        )
        kernel = copy.copy(self._kernel)
        kernel._definition = definition._replace(source=source)
        items = self._targets if isinstance(self._targets, tuple) else (self._targets,)
        items = items if target_columns else ()
        targets = (*self._items, np.ones(self.shape[1], self.dtype))
        names: dict[str, Any] = {**self._keywords, "outputs": None}
        return functools.partial(multiply, kernel, items, targets, names)

    def _check_adjoint(self, product: Product) -> None:
        """The dot-product test: <w, A v> must equal <A^H w, v> for random vectors."""
        random = np.random.default_rng(0)
        w = random.uniform(-0.5, 0.5, (self.shape[0], 2)) @ [1, 1j]
        # A power of two changes no rounding in the term, however much cancels there.
        v = random.choice([-0.5, -0.25, 0.25, 0.5], (self.shape[1], 2)) @ [1, 1j]
        w, v = ((it if self.dtype.kind == "c" else it.real).astype(self.dtype) for it in (w, v))
        left, right = w.conj() * self._matvec(v), product(w).conj() * v
        difference = abs(left.sum(dtype=complex) - right.sum(dtype=complex))
        size, limits = norm(np.concatenate([left, right]), check_finite=False), np.finfo(self.dtype)
        if difference > np.cbrt(limits.eps) * size + limits.tiny:
            raise ValueError(
                "the operator's transpose does not fit its product. The term must be linear in the "
                "vector's entry. In a periodic box, no pair may lie exactly at the cutoff, and if "
                f"the term depends on more than the difference of the positions, {BY_HAND}"
            )
