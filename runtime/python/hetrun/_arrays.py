"""Reads any library's array as a table of numbers, without a copy where NumPy can view it."""

import decimal
import numbers
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A table is read in blocks of so many values, which fit the cache and leave room for Ctrl-C.
BLOCK_VALUES = 1 << 18
SINGLE, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


def is_from(value: object, module: str, *names: str) -> bool:
    """Whether `value` is one of a library's types. A library that is not imported has no values."""
    library = sys.modules.get(module)
    return any(isinstance(value, getattr(library, name, ())) for name in names)


def to_numpy(name: str, value: Any) -> NDArray[Any]:
    """The numbers of any array, in the host's memory. Messages call it `name`."""
    if type(value) is not np.ndarray:
        value = from_library(name, value)
    if value.dtype.kind in "fiubc" or value.dtype.names:
        return value  # type: ignore[no-any-return]
    if value.dtype.kind == "O":
        return from_objects(name, value)
    advice = "; subtract a start and divide by a unit" if value.dtype.kind in "Mm" else ""
    raise ValueError(f"{name} has the dtype {value.dtype}, and must hold numbers{advice}")


def from_library(name: str, value: Any) -> NDArray[Any]:
    if is_from(value, "torch", "Tensor"):
        return from_torch(name, value)
    if is_from(value, "cupy", "ndarray"):
        value = value.get()
    elif is_from(value, "pandas", "Series", "Index") and not isinstance(value.dtype, np.dtype):
        # A nullable column holds NA, which only a float can stand for.
        if value.dtype.kind in "fiub" and value.hasnans:
            convert(name, np.asarray(value.dropna()), DOUBLE)
            value = value.to_numpy(dtype=np.float64, na_value=np.nan)
    elif is_from(value, "pandas", "Series") and value.dtype == object:
        value = value.where(value.notna(), np.nan)
    elif is_from(value, "numpy.ma", "MaskedArray") and np.ma.flatten_mask(value.mask).any():
        raise ValueError(f"{name} has masked values; fill them, or leave their rows out")
    elif hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        value = np.from_dlpack(value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} cannot be read as an array: {error}") from error
    # NumPy rounds the integers among floats, so any that are large enough are looked at one by one.
    is_mixed = isinstance(value, list | tuple) or is_from(value, "pandas", "DataFrame")
    if is_mixed and array.dtype == np.float64 and (abs(array) >= 2**53).any():
        objects = value.astype(object) if hasattr(value, "astype") else value
        from_objects(name, np.asarray(objects, dtype=object))
    return array


def from_torch(name: str, tensor: Any) -> NDArray[Any]:
    torch: Any = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, which hetrun does not compute; pass tensor.detach()"
        )
    if tensor.layout != torch.strided:
        raise ValueError(f"{name} is a sparse tensor; pass tensor.to_dense()")
    # NumPy lacks bfloat16 and the 8-bit floats.
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.double()
    return np.asarray(tensor.detach().cpu().resolve_conj().resolve_neg().numpy())


def from_objects(name: str, objects: NDArray[Any]) -> NDArray[Any]:
    for value in objects.flat:
        if not isinstance(value, numbers.Number | np.bool_ | decimal.Decimal):
            what = "is" if objects.ndim == 0 else "holds"
            raise ValueError(f"{name} must be an array of numbers, but {what} {value!r:.60}")
        if isinstance(value, numbers.Integral) and (
            abs(int(value)) >= 2**1023 or float(value) != int(value)
        ):
            raise rounding_error(name, value, DOUBLE)
    is_complex = any(isinstance(value, complex | np.complexfloating) for value in objects.flat)
    return objects.astype(np.complex128 if is_complex else np.float64)


def rounding_error(name: str, integer: object, dtype: np.dtype[Any]) -> ValueError:
    return ValueError(
        f"{name} has the integer {integer}, which {dtype} would round; "
        "subtract an offset, or convert it to floats yourself"
    )


def convert(name: str, values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Real `values` as `dtype`, with no copy if they have it. No integer is rounded."""
    converted = values.astype(dtype, copy=False)
    if values.dtype.kind in "iu" and values.itemsize >= dtype.itemsize:
        with np.errstate(invalid="ignore"):
            rounded = values[converted.astype(values.dtype) != values]
        if rounded.size:
            raise rounding_error(name, rounded[0], dtype)
    return converted


class Part:
    """Some adjacent columns of a table, from one array. A complex column counts as two."""

    def __init__(self, name: str, array: Any) -> None:
        if array.ndim not in (1, 2):
            advice = "; a tuple joins arrays as columns" if array.ndim == 0 and "[" in name else ""
            raise ValueError(
                f"{name} must have the shape (rows,) or (rows, columns), "
                f"but has {array.shape}{advice}"
            )
        self.name, self.array = name, array
        self.is_complex = array.dtype.kind == "c"
        self.columns: int = (array.shape[1] if array.ndim == 2 else 1) << self.is_complex
        self.is_single = array.dtype.kind in "fc" and array.dtype.itemsize == 4 << self.is_complex


def read_parts(name: str, value: Any) -> list[Part]:
    if type(value) is not np.ndarray:
        check_orientation(name, value)
        if is_from(value, "h5py", "Dataset") and value.dtype.kind in "fiubc":
            return [Part(name, value)]
        if is_from(value, "pandas", "DataFrame") and not has_one_plain_dtype(value):
            columns = [(f"the column {label!r} of {name}", it) for label, it in value.items()]
            return [part for column in columns for part in read_parts(*column)]
    array = to_numpy(name, value)
    if array.dtype.names is None:
        return [Part(name, array)]
    fields = [(f"the field {field!r} of {name}", array[field]) for field in array.dtype.names]
    return [part for field in fields for part in read_parts(*field)]


def check_orientation(name: str, value: Any) -> None:
    """A tuple holds columns and a list holds rows, but these two forms often mean the reverse."""
    if isinstance(value, list) and value and getattr(value[0], "ndim", False):
        raise ValueError(
            f"{name} is a list of arrays; to join them as columns pass a tuple, "
            "and to take them as rows pass np.array(...)"
        )
    if isinstance(value, tuple):
        raise ValueError(
            f"{name} is a tuple inside a tuple; pass np.array(...) for rows, "
            "or one flat tuple of columns"
        )


def has_one_plain_dtype(frame: Any) -> bool:
    dtypes = set(frame.dtypes)
    return len(dtypes) == 1 and all(
        isinstance(it, np.dtype) and it.kind in "fiubc" for it in dtypes
    )


class Table:
    """An argument of a call: one array, or a tuple of arrays whose columns are joined."""

    def __init__(self, name: str, given: Any) -> None:
        self.name = name
        #: The user's own objects.
        self.arrays: tuple[Any, ...] = given if isinstance(given, tuple) else (given,)
        if isinstance(given, tuple):
            named = [(f"{name}[{place}]", array) for place, array in enumerate(given)]
            by_array = [read_parts(*pair) for pair in named]
            check_labels(named)
        else:
            by_array = [read_parts(name, given)]
        self.parts = [part for parts in by_array for part in parts]
        #: The columns that each of `arrays` gives.
        self.widths = [sum(part.columns for part in parts) for parts in by_array]
        self.columns = sum(self.widths)
        if self.columns == 0:
            raise ValueError(f"{name} has no columns")
        first = self.parts[0]
        self.rows: int = first.array.shape[0]
        for part in self.parts:
            if part.array.shape[0] != self.rows:
                cause = f"{first.name} has {self.rows} rows, but {part.name} has {len(part.array)}"
                raise ValueError(f"{cause}; a tuple joins arrays as columns")
        self.is_single = all(part.is_single for part in self.parts)

    def blocks(self, dtype: np.dtype[Any]) -> Iterator[tuple[tuple[slice, slice], NDArray[Any]]]:
        """All values as `dtype`, a block at a time, each with its place in the table."""
        step = max(BLOCK_VALUES // self.columns, 1)
        for start in range(0, self.rows, step):
            rows, column = slice(start, start + step), 0
            for part in self.parts:
                block, end = part.array[rows], column + part.columns
                block = block[:, None] if block.ndim == 1 else block
                if part.is_complex:
                    yield (rows, slice(column, end, 2)), block.real.astype(dtype, copy=False)
                    yield (rows, slice(column + 1, end, 2)), block.imag.astype(dtype, copy=False)
                else:
                    yield (rows, slice(column, end)), convert(part.name, block, dtype)
                column = end


def read_tables(items: Any, targets: Any) -> list[Table]:
    """A sum's items, and its targets if it has any."""
    return [Table("items", items), *([] if targets is None else [Table("targets", targets)])]


def precision_of(tables: list[Table]) -> np.dtype[Any]:
    return SINGLE if all(table.is_single for table in tables) else DOUBLE


def check_labels(named: list[tuple[str, Any]]) -> None:
    """Rows are joined by position, but a user of pandas may expect alignment by label."""
    if "pandas" in sys.modules:
        frames = [pair for pair in named if is_from(pair[1], "pandas", "DataFrame", "Series")]
        for name, frame in frames[1:]:
            if len(frame) == len(frames[0][1]) and not frame.index.equals(frames[0][1].index):
                raise ValueError(
                    f"{frames[0][0]} and {name} have different indexes; align them, "
                    "or pass .to_numpy() to join their rows by position"
                )
