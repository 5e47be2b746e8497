"""k-means clustering: the app of `hetrun kmeans`, on arrays."""

import io
import itertools
import math
import numbers
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import DOUBLE, Table, is_from, precision_of, to_numpy
from ._call import Call
from ._checks import to_count, to_flag
from ._packed import find_odd_rank, mismatch
from ._results import like
from ._runtime import begin

# scikit-learn's names for the keywords.
SYNONYMS = {"n_clusters": "k", "max_iter": "iterations", "tol": "tolerance", "random_state": "seed"}


@dataclass(frozen=True, eq=False)
class Clustering:
    """The result of `hetrun.kmeans`. Its arrays are of the kind that went in."""

    __module__ = "hetrun"

    #: A row of float64 for each cluster.
    centres: Any
    #: Each row's cluster from 0, as int32, or int64 in PyTorch. A row that was dropped has -1.
    labels: Any
    #: The number of rows in each cluster.
    sizes: Any
    #: The sum of the rows' squared distances from their centres.
    inertia: float
    #: How often the centres were moved.
    iterations: int
    #: False if the limit on the iterations ended the fit.
    converged: bool


class KmeansRequest(NamedTuple):
    k: int
    seed: int
    iterations: int
    tolerance: float
    drop_missing: bool
    shape: tuple[int, int]
    column_labels: list[str] | None
    unchosen_columns: list[str] | None


def kmeans(
    rows: Any,
    k: int | None = None,
    *,
    init: Any = None,
    seed: int = 0,
    iterations: int = 300,
    tolerance: float = 1e-4,
    drop_missing: bool = False,
    columns: Iterable[Hashable] | None = None,
    **unknown: NoReturn,
) -> Clustering:
    """Clusters `rows` with Lloyd's algorithm, on the devices of the current runtime.

    Args:
        rows: An array of the shape (rows,) or (rows, columns) from NumPy, pandas, h5py, PyTorch or
            CuPy, or a tuple of such arrays, whose columns are joined.
        k: The number of clusters. The default is the number of rows of `init`.
        init: The centres to start from. The default is to choose them from all rows, by `seed`.
        seed: The seed of that choice.
        iterations: The most iterations. With 0, the rows are only assigned to the first centres.
        tolerance: The fit ends once the centres' squared moves add up to no more than this times
            the mean of the columns' variances.
        drop_missing: Leave out the rows that have a NaN, which are otherwise an error.
        columns: The columns to cluster, if `rows` is a DataFrame or a structured array. Without
            this, such a table is refused if a column only counts the rows, as an id does.

    Raises:
        ValueError: An argument is wrong.
        hetrun.Error: The job has failed.
        hetrun.Stopped: The work is saved, and the same call continues it.
    """

    def prepare() -> tuple[Table, NDArray[Any] | None, KmeansRequest]:
        refuse_keywords(unknown)
        chosen = rows if columns is None else choose_columns(rows, columns)
        table, labels = read_table("rows", chosen), labels_of(chosen)
        centres = None if init is None else read_centres(init, table, labels)
        request = KmeansRequest(
            count_clusters(k, centres),
            to_count("seed", seed, least=0, most=2**64 - 1),
            to_count("iterations", iterations, least=0, most=2**32 - 1),
            to_tolerance(tolerance),
            to_flag("drop_missing", drop_missing),
            (table.rows, table.columns),
            [repr(label) for label in labels] if labels else None,
            [str(label) for label in labels] if labels and columns is None else None,
        )
        return table, centres, request

    with begin("hetrun.kmeans") as call:
        table, centres, request = call.agree(prepare)
        match_ranks(call, request, [table] if centres is None else [table, Table("init", centres)])
        file = call.agree(lambda: copy_rows(table) if call.native.rank == 0 else None)
        first = None if centres is None else centres.ravel()
        result = call.run(_native.run_kmeans, request, file, first)
    return unpack(result, request, table)


def unpack(result: NDArray[np.float64], request: KmeansRequest, table: Table) -> Clustering:
    ends = np.cumsum([table.rows, request.k * table.columns, request.k])
    labels, values, sizes, (inertia, iterations, converged) = np.split(result, ends)
    centres = like(values.reshape(request.k, table.columns).copy(), table.arrays)
    if request.column_labels and is_from(centres, "pandas", "DataFrame"):
        centres.columns = table.arrays[0].columns
    # PyTorch's functions take no narrower indices.
    label_type = np.int64 if is_from(centres, "torch", "Tensor") else np.int32
    return Clustering(
        centres,
        like(labels.astype(label_type), table.arrays, rows_of=table.arrays),
        like(sizes.astype(np.int64), table.arrays),
        float(inertia),
        int(iterations),
        bool(converged),
    )


def refuse_keywords(unknown: Iterable[str]) -> None:
    for name in unknown:
        advice = "a run option, such as devices or checkpoint, goes to hetrun.Runtime"
        advice = f"it is called {SYNONYMS[name]}" if name in SYNONYMS else advice
        raise ValueError(f"kmeans has no keyword {name}; {advice}")


def to_tolerance(value: Any) -> float:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_real or not 0 <= value < math.inf:
        raise ValueError(f"tolerance must be a finite number of 0 or more, not {value!r:.60}")
    return float(value)


def count_clusters(k: Any, centres: NDArray[Any] | None) -> int:
    if centres is None:
        if k is None:
            raise ValueError("kmeans needs the number of clusters as k, or their centres as init")
        return to_count("k", k)
    if k is not None and to_count("k", k) != len(centres):
        raise ValueError(f"k is {k}, but init has the shape {centres.shape}")
    return len(centres)


def names_of(array: Any) -> list[Hashable] | None:
    """What a DataFrame or a structured array calls its columns. None for any other array."""
    if is_from(array, "pandas", "DataFrame"):
        return list(array.columns)
    names = getattr(getattr(array, "dtype", None), "names", None)
    return list(names) if names else None


def labels_of(array: Any) -> list[Hashable] | None:
    """The same with one entry for each column, where a field may have several."""
    names = names_of(array)
    if names is None or is_from(array, "pandas", "DataFrame"):
        return names
    return [name for name in names for _ in range(math.prod(array.dtype[name].shape))]


def select(array: Any, names: list[Hashable]) -> Any:
    if names == names_of(array):
        return array
    return array.fields(names)[:] if is_from(array, "h5py", "Dataset") else array[names]


def choose_columns(rows: Any, columns: Any) -> Any:
    names = names_of(rows)
    if names is None:
        raise ValueError(
            "columns needs rows to be a DataFrame or a structured array; "
            "index any other array, as in rows[:, [0, 2]]"
        )
    if isinstance(columns, str) or not isinstance(columns, Iterable):
        raise ValueError(f"columns must be a list of names, not {columns!r:.60}")
    chosen = list(columns)
    if not chosen:
        raise ValueError("columns must name at least one column")
    for place, name in enumerate(chosen):
        if not isinstance(name, Hashable) or name not in names:
            raise ValueError(f"columns has {name!r}, but rows has only {names!r:.400}")
        if name in chosen[:place]:
            raise ValueError(f"columns has {name!r} twice")
    return select(rows, chosen)


def read_table(name: str, given: Any) -> Table:
    table = Table(name, given)
    for part in table.parts:
        if part.is_complex:
            raise ValueError(
                f"{part.name} is complex; pass its real and imaginary parts as columns"
            )
    if table.rows == 0:
        raise ValueError(f"{name} is empty")
    return table


def read_centres(init: Any, rows: Table, labels: list[Hashable] | None) -> NDArray[Any]:
    """`init` in the order of the columns of `rows`. If both have names, these count."""
    own = names_of(init)
    if labels and own and labels != own:
        wanted = list(dict.fromkeys(labels))
        for name in wanted:
            if name not in own:
                raise ValueError(
                    f"init has no column {name!r}; pass a plain array to match the columns by order"
                )
        init = select(init, wanted)
    table = read_table("init", to_numpy("init", init) if isinstance(init, tuple | list) else init)
    if table.columns != rows.columns:
        raise ValueError(
            f"init must have the shape (k, {rows.columns}), a centre in each row, "
            f"but has {(table.rows, table.columns)}"
        )
    return np.concatenate(list(whole_rows(table, DOUBLE)))


def whole_rows(table: Table, dtype: np.dtype[Any]) -> Iterable[NDArray[Any]]:
    """The table as blocks of contiguous rows."""
    for _, pieces in itertools.groupby(table.blocks(dtype), key=lambda piece: piece[0][0]):
        blocks = [block for _, block in pieces]
        yield np.ascontiguousarray(blocks[0] if len(blocks) == 1 else np.hstack(blocks))


def copy_rows(table: Table) -> _native.RowsFile:
    """The one copy that all workers read. A narrow dtype, as of pixels, stays narrow."""
    common = np.result_type(*{part.array.dtype for part in table.parts}).newbyteorder("=")
    dtype, shape = common if common.itemsize <= 4 else DOUBLE, (table.rows, table.columns)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": dtype.str, "fortran_order": False, "shape": shape}
    )
    file = _native.RowsFile(math.prod(shape) * dtype.itemsize)
    file.append(np.frombuffer(header.getvalue(), np.uint8))
    for block in whole_rows(table, dtype):
        file.append(block.reshape(-1).view(np.uint8))
    return file


def match_ranks(call: Call, request: KmeansRequest, tables: list[Table]) -> None:
    """Only rank 0's arrays are clustered, which would mislead a rank that has passed others."""
    if call.native.size == 1:
        return
    dtype = precision_of(tables[:1])
    facts = {**request._asdict(), "init": len(tables) > 1, "the dtype": dtype.name}
    del facts["column_labels"], facts["unchosen_columns"]
    first_facts, *others = call.exchange(facts)
    for rank, facts in enumerate(others, start=1):
        if facts["shape"] != first_facts["shape"]:
            shapes = [tuple(it["shape"]) for it in (first_facts, facts)]
            cause = f"rows has the shape {shapes[0]} on rank 0, but {shapes[1]} on rank {rank}"
            raise call.refuse(mismatch(cause))
        for name in (name for name in facts if facts[name] != first_facts[name]):
            cause = f"{name} differs between rank 0 and rank {rank}"
            raise call.refuse(ValueError(f"all ranks must make the same calls: {cause}"))
    for table in tables:
        if odd := find_odd_rank(call, lambda: [whole_rows(table, dtype)]):  # noqa: B023
            raise call.refuse(mismatch(f"{table.name} differs between rank 0 and rank {odd}"))
