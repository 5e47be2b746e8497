"""A sum over pairs whose term is a few lines of C."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import DOUBLE, SINGLE, Table, convert, is_from, precision_of, read_tables, to_numpy
from ._call import Call
from ._checks import to_constant, to_count, to_flag, to_length
from ._errors import JobWarning
from ._keep import pack
from ._packed import Packed, match_ranks
from ._results import like
from ._runtime import begin

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


class Definition(NamedTuple):
    """A kernel as the engine takes it."""

    source: str
    reduction: str
    values: int | None
    math: str
    cutoff: float | None
    periods: list[float]
    dimensions: int | None
    bound: float | None
    parameters: list[tuple[str, str]]


class Arguments(NamedTuple):
    """One call as the engine takes it."""

    items: tuple[_native.Buffer, int]
    targets: tuple[_native.Buffer, int] | None
    is_single: bool
    outputs: int | None
    indices: bool
    settings: list[tuple[str, float]]
    arrays: list[tuple[str, NDArray[Any]]]


class Kernel:
    """A sum over all items for each target, on every device. You write one term of it in C::

        gauss = hetrun.Kernel('''real term(const real *item, const real *target) {
            real d = item[0] - target[0];
            return item[1] * exp(-d * d / (2 * H * H));
        }''')
        y = gauss((x, weights), grid, H=0.3)

    The source is compiled at the first call, and the compiled code is cached on disk.

    Args:
        source: C text that defines ``term`` or ``scatter``, or the ``pathlib.Path`` of a file.
        values: How many values a ``void term`` puts into its last parameter, ``real *out``.
        reduce: What becomes of an output's terms: "sum", "min", "max", "smallest:K", "largest:K",
            "logsumexp" or "softmax".
        complex: Whether each two values are one complex number. `values` is then 2 by default.
        cutoff: Only pairs whose positions are nearer than this count, and only those take time.
        periodic: The length of a periodic box, or one for each axis. The source gets each item's
            position as its image nearest to the target.
        dimensions: How many of a row's first columns are its position. The default is 3.
        math: "strict" uses the C library's scalar functions, and "fast" lets the compiler reorder
            and approximate operations.
        bound: An upper limit on the sum of the absolute values of one output's terms. A sum needs
            the bound under ``Runtime(reproducible=True)``.
        parameters: Constants that are compiled in, such as the size of a local array.
    """

    __module__ = "hetrun"

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        values: int | None = None,
        reduce: str = "sum",
        complex: bool = False,
        cutoff: float | None = None,
        periodic: float | Sequence[float] | NDArray[Any] | None = None,
        dimensions: int | None = None,
        math: Literal["default", "strict", "fast"] = "default",
        bound: float | None = None,
        parameters: Mapping[str, float | str] | None = None,
    ) -> None:
        self._kept = count_kept(reduce)
        values = None if values is None else to_count("values", values)
        self._is_complex = to_flag("complex", complex)
        if self._is_complex:
            values = count_complex_values(reduce, values)
        if math not in ("default", "strict", "fast"):
            raise ValueError(f'math must be "default", "strict" or "fast", not {math!r}')
        if not isinstance(parameters, Mapping | None):
            raise ValueError(f"parameters must be a dict, not {parameters!r:.60}")
        periods = [] if periodic is None else np.ravel(to_numpy("periodic", periodic)).tolist()
        self._definition = Definition(
            source=read_source(source),
            reduction=reduce,
            values=values,
            math=math,
            cutoff=None if cutoff is None else to_length("cutoff", cutoff),
            periods=[to_length("periodic", period) for period in periods],
            dimensions=None if dimensions is None else to_count("dimensions", dimensions),
            bound=None if bound is None else to_length("bound", bound),
            parameters=[
                (str(name), to_constant(f"parameters[{name!r}]", value))
                for name, value in (parameters or {}).items()
            ],
        )

    def __call__(
        self,
        items: Any,
        targets: Any = None,
        *,
        outputs: int | None = None,
        indices: bool = False,
        outside: bool = False,
        **names: Any,
    ) -> Any:
        """Computes the sum, in float32 if `items` and `targets` all are, and else in float64.

        Args:
            items: The rows that are summed over: an array of the shape (rows,) or (rows, columns)
                from NumPy, pandas, h5py, PyTorch or CuPy, or a tuple of such arrays, whose
                columns are joined.
            targets: A row for each output, given in the same way.
            outputs: The number of outputs, for a ``scatter`` or a ``term`` that takes ``long j``.
            indices: Also return the row number of the item behind each minimum or maximum.
            outside: Also return how many calls of a scatter's ``add`` missed the outputs. Without
                this, any such call gives a warning.
            names: What the source reads by these names: a number, or an array that the source
                reads as ``NAME(i)`` or ``NAME(i, j)``. A new value compiles nothing.

        Returns:
            An array of the kind that went in, with a row for each output. With `indices` or
            `outside`, a tuple that begins with that array.

        Raises:
            ValueError: An argument or the source is wrong.
            hetrun.Error: The job has failed.
            hetrun.Stopped: The work is saved, and the same call continues it.
        """
        with begin("a Kernel") as call:
            tables, copies, arguments = call.agree(
                lambda: prepare(
                    call, self._definition, items, targets, outputs, (indices, outside), names
                )
            )
            match_ranks(call, copies)
            values, rows, misses = call.run(_native.run_sum, self._definition, arguments)
        if misses and not outside and call.native.rank == 0:
            text = f"{misses} calls of add missed the {outputs} outputs, and added nothing"
            warnings.warn(f"{text}; pass outside=True to get that count", JobWarning, stacklevel=2)
        if self._is_complex:
            values = values.view(np.complex64 if arguments.is_single else np.complex128)
        shape = (arguments.outputs or tables[-1].rows, *self._row_shape())
        given = [array for table in tables[::-1] for array in table.arrays]
        rows_of = tables[1].arrays if targets is not None and tables[1].rows == shape[0] else ()
        results = [
            like(it.reshape(shape), given, rows_of) for it in [values, rows][: 1 + int(indices)]
        ]
        return (*results, *[misses][: int(outside)]) if indices or outside else results[0]

    def operator(
        self, items: Any, targets: Any = None, *, outputs: int | None = None, **names: Any
    ) -> LinearOperator:
        """The sum as a matrix that is never stored, for SciPy's ``cg``, ``lsqr`` or ``eigsh``.

        In ``A @ vector``, each item gets its entry of the vector as one more column, by which the
        term must multiply. A complex kernel gets two: the real part, and the imaginary part.
        The arguments are those of a call. `items` and `targets` are kept, as by `hetrun.keep`.
        ``A.T`` and ``A.H`` come from the same term, but a ``scatter`` has neither.
        """
        from ._operator import KernelOperator

        reduction, row_shape = self._definition.reduction, self._row_shape()
        if reduction != "sum":
            raise ValueError(f'an operator is a sum, but this kernel has reduce="{reduction}"')
        if row_shape not in [(), (1,)]:
            raise ValueError("an operator has one number for each output, so leave values out")
        return KernelOperator(self, items, targets, outputs, names)

    def _row_shape(self) -> tuple[int, ...]:
        """The shape of one output."""
        reduction, kept, values = self._definition.reduction, self._kept, self._definition.values
        if kept or values is None:
            return (kept,) if kept else ()
        columns = values - (reduction == "softmax")
        if self._is_complex:
            return (columns // 2,) if columns > 2 else ()
        return (columns,)


def read_source(source: Any) -> str:
    if isinstance(source, os.PathLike):
        return Path(source).read_text(encoding="utf-8-sig", errors="replace")
    if not isinstance(source, str):
        raise ValueError(f"source must be C text or a pathlib.Path, not {type(source).__name__}")
    if "(" not in source and source.endswith(".c"):
        raise ValueError(f"source must be C text; for a file, pass pathlib.Path({source!r})")
    return source


def count_kept(reduce: Any) -> int:
    """The K of "smallest:K" or "largest:K", and 0 for any other reduction."""
    if not isinstance(reduce, str):
        raise ValueError(f'reduce must be a name such as "sum" or "min", not {reduce!r:.60}')
    count = _native.kept_terms(reduce)
    return 0 if count is None else to_count("the K of reduce", count)


def count_complex_values(reduction: str, values: int | None) -> int:
    if reduction not in ("sum", "softmax"):
        raise ValueError('complex=True goes only with reduce="sum" or "softmax"')
    weights = int(reduction == "softmax")
    if values is not None and values % 2 != weights:
        parity = "odd, since out[0] is the weight" if weights else "even"
        raise ValueError(f"with complex=True, values must be {parity}")
    return values or 2 + weights


def prepare(
    call: Call,
    definition: Definition,
    items: Any,
    targets: Any,
    outputs: Any,
    flags: tuple[Any, Any],
    names: dict[str, Any],
) -> tuple[list[Table], list[tuple[str, Packed]], Arguments]:
    """Checks the arguments of a call, and copies its tables to where the workers read them."""
    if targets is None and outputs is None:
        raise ValueError("a call needs targets, or the number of its outputs as outputs=N")
    outputs = None if outputs is None else to_count("outputs", outputs)
    indices, _ = to_flag("indices", flags[0]), to_flag("outside", flags[1])
    tables = read_tables(items, targets)
    if targets is not None:
        check_order(*tables)
    has_positions = definition.cutoff is not None or definition.periods
    if has_positions and definition.dimensions is None and len(definition.periods) <= 1:
        for table in tables:
            check_position(table)
    dtype = precision_of(tables)
    settings, arrays = read_names(names, dtype)
    copies = [("items", pack(call, tables[0], dtype))]
    if targets is not None:
        copies.append(
            ("targets", copies[0][1] if targets is items else pack(call, tables[1], dtype))
        )
    rows = [(packed.buffer, packed.values.shape[1]) for _, packed in copies]
    of_targets = None if targets is None else rows[1]
    return (
        tables,
        copies,
        Arguments(rows[0], of_targets, dtype is SINGLE, outputs, indices, settings, arrays),
    )


def names_of_columns(table: Table) -> list[str]:
    """Those of the table's first array, in lower case, if that is a DataFrame which has names."""
    labels = table.arrays[0].columns if is_from(table.arrays[0], "pandas", "DataFrame") else []
    return [label.lower() for label in labels if isinstance(label, str)]


def check_position(table: Table) -> None:
    """Refuses `(xy, weights)`, whose weights would pass for the third coordinate by default."""
    names = names_of_columns(table)
    if len(table.arrays) > 1 and table.widths[0] == 2:
        cause = f"{table.name}[0] has 2"
    elif names[:2] == ["x", "y"] and names[2:3] not in ([], ["z"]):
        cause = f"the third of {table.name} is called {names[2]!r}"
    else:
        return
    raise ValueError(
        f"a position is the first 3 columns of a row, but {cause}; "
        "give dimensions=2, or dimensions=3 if the third column is a coordinate too"
    )


def check_order(items: Table, targets: Table) -> None:
    """Refuses `lat, lon` beside `lon, lat`, since a term knows columns only by their places."""
    first, second = names_of_columns(items), names_of_columns(targets)
    in_first, in_second = [it for it in first if it in second], [it for it in second if it in first]
    if list(dict.fromkeys(in_first)) != list(dict.fromkeys(in_second)):
        raise ValueError(
            f"items has the columns {in_first}, but targets has them in the order {in_second}; "
            "reorder them, or pass .to_numpy() if the term expects that"
        )


def read_names(
    names: dict[str, Any], dtype: np.dtype[Any]
) -> tuple[list[tuple[str, float]], list[tuple[str, NDArray[Any]]]]:
    """The keywords that are numbers, and those that are tables."""
    settings, arrays = [], []
    for name, value in sorted(names.items()):
        if type(value) is float:
            settings.append((name, value))
            continue
        keyword = f"the keyword {name}"
        array = to_numpy(keyword, value)
        if array.dtype.kind not in "fiub" or array.ndim > 2:
            raise ValueError(
                f"{keyword} must be a real number, or an array of them with one or two dimensions, "
                f"but has the dtype {array.dtype} and the shape {array.shape}"
            )
        if array.ndim == 0:
            settings.append((name, convert(keyword, array.reshape(1), DOUBLE).item()))
        else:
            table = convert(keyword, array if array.ndim == 2 else array[:, None], dtype)
            arrays.append((name, np.require(table, requirements=["C", "A"])))
    return settings, arrays
