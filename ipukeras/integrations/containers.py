"""Opens other libraries' arrays, columns and tables, through what each offers for reading rows."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ipukeras.integrations.base import is_instance


class LazyRows:
    """Rows that stay where they are until `take` is given their numbers."""

    def __init__(self, read: Callable[[np.ndarray], Any], rows: int, is_ragged: bool = False):
        self.take, self._rows, self.is_ragged = read, rows, is_ragged

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, span: slice) -> "LazyRows":
        rows = range(self._rows)[span]
        return LazyRows(
            lambda at: self.take(rows.start + rows.step * at), len(rows), self.is_ragged
        )

    def whole(self) -> Any:
        return self.take(np.arange(self._rows)) if self._rows else np.empty(0)

    def then(self, function: Callable[[Any], Any]) -> "LazyRows":
        return LazyRows(lambda index: function(self.take(index)), self._rows, self.is_ragged)


class Column(NamedTuple):
    name: Any
    values: Any  # an array, or `LazyRows`
    categories: list[str] | None = None


class Table:
    """`matrix` has all the columns, where the library can give them at less cost."""

    def __init__(self, columns: Iterable[Column], is_resident: bool, matrix: Any = None) -> None:
        self.columns, self.is_resident, self.matrix = list(columns), is_resident, matrix


def categories_of(column: Any) -> list[str] | None:
    """Returns the names that a categorical column has, in its own order, if they are text."""
    if hasattr(getattr(column, "type", None), "index_type"):  # Arrow's dictionary
        chunks = getattr(column, "chunks", [column])
        found = list(dict.fromkeys(n for chunk in chunks for n in chunk.dictionary.to_pylist()))
    elif is_instance(getattr(column, "dtype", None), "polars", "Categorical"):
        found = sorted(column.drop_nulls().unique())  # since all such columns share their names
    else:
        found = list(getattr(getattr(column, "dtype", None), "categories", ()))
    return found if found and all(isinstance(each, str) for each in found) else None


def _with_nan(array: Any) -> np.ndarray:
    return array.astype(np.result_type(array.dtype, np.float64)).filled(np.nan)


def _in_memory(rows: Any) -> np.ndarray:
    array = np.asanyarray(rows.todense() if hasattr(rows, "todense") else rows)
    if array.dtype.kind == "V" and not array.dtype.names:  # such as JAX's bfloat16
        return array.astype(np.float32)
    return _with_nan(array) if np.ma.is_masked(array) else np.asarray(array)


def _numpy(array: np.ndarray) -> Any:
    """A masked value is a missing one, as NaN is in a frame."""
    if array.dtype.names:
        return Table((Column(name, _numpy(array[name])) for name in array.dtype.names), False)
    if array.ndim and array.dtype.kind in "biuf" and np.ma.is_masked(array):
        return LazyRows(lambda index: _with_nan(array[index]), len(array))
    return np.asarray(array) if isinstance(array, (np.matrix, np.ma.MaskedArray)) else array


def _fields(rows: LazyRows, keys: Iterable[tuple[Any, Any]]) -> Table:
    """Makes a column of each name and key, and reads a batch only once for them all."""
    read = functools.lru_cache(1)(lambda index: rows.take(np.frombuffer(index, np.int64)))

    def field(key: Any) -> LazyRows:
        return LazyRows(lambda index: read(index.astype(np.int64).tobytes())[key], len(rows))

    return Table((Column(name, field(key)) for name, key in keys), False)


def _indexed(array: Any) -> Any:
    """Reads what can be indexed as NumPy's arrays are: h5py, zarr, xarray, dask and JAX."""

    def read(index: np.ndarray) -> np.ndarray:
        rows, order = np.unique(index, return_inverse=True)  # h5py takes no other order
        first, stop = int(rows[0]), int(rows[-1]) + 1
        return _in_memory(array[slice(first, stop) if stop - first == len(rows) else rows])[order]

    if not len(array.shape):
        return _in_memory(array)
    if math.isnan(array.shape[0]):
        raise ValueError("An array has an unknown count of rows. Call its compute_chunk_sizes().")
    rows, names = LazyRows(read, array.shape[0]), getattr(getattr(array, "dtype", 0), "names", None)
    return _fields(rows, zip(names, names, strict=True)) if names else rows


def _scipy(array: Any) -> LazyRows:
    count, *shape = array.shape
    by_row = functools.cache(lambda: array.reshape(count, math.prod(shape)).tocsr())
    return LazyRows(lambda index: by_row()[index].toarray().reshape(len(index), *shape), count)


def _sparse_tensor(tensor: Tensor) -> LazyRows:
    """Its batches are sparse too, as in a plain loop. `index_select` would scan all of it."""
    by_row = functools.cache(lambda: tensor.detach().to_sparse_coo().coalesce())

    def read(index: np.ndarray) -> Tensor:
        places, wanted = by_row().indices(), torch.tensor(index, device=tensor.device)
        starts, stops = (torch.searchsorted(places[0], rows) for rows in (wanted, wanted + 1))
        rows = torch.repeat_interleave(stops - starts)
        at = (
            torch.arange(len(rows), device=rows.device) + (stops - (stops - starts).cumsum(0))[rows]
        )
        parts = torch.cat([rows[None], places[1:, at]]), by_row().values()[at]
        shape = len(index), *tensor.shape[1:]
        found = torch.sparse_coo_tensor(*parts, shape, check_invariants=False, is_coalesced=True)
        is_compressed = tensor.layout in (torch.sparse_csr, torch.sparse_csc) and tensor.ndim == 2
        return found.to_sparse(layout=tensor.layout) if is_compressed else found

    return LazyRows(read, len(tensor))


def _series(column: Any) -> Any:
    if hasattr(sparse := column.array, "sp_index"):  # whose own `take` is slow
        places = np.append(sparse.sp_index.to_int_index().indices, len(sparse))
        kind = np.result_type(sparse.sp_values, sparse.fill_value)
        values = np.append(sparse.sp_values, sparse.fill_value).astype(kind)

        def read(index: np.ndarray) -> np.ndarray:
            at = places.searchsorted(index)
            return values[np.where(places[at] == index, at, -1)]

        return LazyRows(read, len(sparse))
    array = column.to_numpy()
    if array.dtype.kind == "O" and column.dtype.kind in "biuf" and column.hasnans:  # nullable
        return column.to_numpy("float64", na_value=np.nan)
    return array


def _pandas(frame: Any) -> Any:
    if frame.ndim == 1:
        return _series(frame)
    columns = [Column(name, _series(each), categories_of(each)) for name, each in frame.items()]
    kinds, matrix = set(frame.dtypes), None
    if len(kinds) == 1 and (kind := kinds.pop()).kind in "biuf":
        if isinstance(kind, np.dtype):
            matrix = frame.to_numpy()
        elif getattr(kind, "fill_value", None) == 0 and "scipy.sparse" in sys.modules:
            matrix = _scipy(frame.sparse.to_coo())
    return Table(columns, not any(isinstance(c.values, LazyRows) for c in columns), matrix)


def _polars(frame: Any) -> Any:
    if hasattr(frame, "get_columns"):
        columns = frame.get_columns()
        return Table((Column(c.name, _polars(c), categories_of(c)) for c in columns), True)
    array = frame.to_numpy()
    is_nullable = array.dtype.kind == "O" and is_instance(frame.dtype, "polars", "Boolean")
    return array.astype(np.float64) if is_nullable else array


def _is_list(column: Any) -> bool:
    return hasattr(column.type, "value_field")


def _is_ragged(column: Any) -> bool:
    from pyarrow import compute

    if not _is_list(column):
        return False
    lengths = compute.unique(compute.list_value_length(column))
    return len(lengths) > 1 or _is_ragged(compute.list_flatten(column))


def _from_arrow(array: Any) -> np.ndarray:
    if hasattr(array, "to_numpy_ndarray"):  # tensors
        return array.to_numpy_ndarray()
    if not _is_list(array):
        return array.to_numpy(zero_copy_only=False)
    values = _from_arrow(array.flatten())
    return values.reshape(len(array), len(values) // max(len(array), 1), *values.shape[1:])


def _arrow(column: Any) -> Any:
    import pyarrow

    if hasattr(column, "column_names"):
        columns = zip(column.column_names, column.columns, strict=True)
        return Table((Column(name, _arrow(c), categories_of(c)) for name, c in columns), False)
    kind, chunks = column.type, getattr(column, "chunks", [column])
    is_number = pyarrow.types.is_integer(kind) or pyarrow.types.is_floating(kind)
    if is_number and len(chunks) == 1 and not column.null_count:
        return chunks[0].to_numpy()  # a view
    has_gaps = column.null_count and (is_number or pyarrow.types.is_boolean(kind))
    starts, is_ragged = np.cumsum([0, *map(len, chunks)]), _is_ragged(column)

    def read(index: np.ndarray) -> Any:
        # The column's own `take` would first join all its chunks.
        owners = starts.searchsorted(index, "right") - 1
        pieces = [chunks[n].take(index[owners == n] - starts[n]) for n in np.unique(owners)]
        rows = pyarrow.concat_arrays(pieces).take(owners.argsort(kind="stable").argsort())
        if is_ragged or hasattr(kind, "index_type"):
            return rows.to_pylist()
        return _from_arrow(rows).astype(np.float64) if has_gaps else _from_arrow(rows)

    return LazyRows(read, len(column), is_ragged)


def _dataset_column(column: Any) -> LazyRows:
    """Reads it in its data set's format."""
    source = column.source
    is_stored = hasattr(source, "format") and source.format["type"] != "custom"
    stored = source.data.column(column.column_name) if is_stored else None
    is_number = str(getattr(column.features, "dtype", "")).startswith(("int", "uint", "float"))

    def read(index: np.ndarray) -> Any:
        rows = column[index.tolist()]
        return np.array(rows, np.float64) if has_gaps else rows

    has_gaps = stored is not None and is_number and stored.null_count and not _is_list(stored)
    return LazyRows(read, len(column), stored is not None and _is_ragged(stored))


def _dask_frame(frame: Any) -> Any:
    rows = _indexed(frame.to_dask_array(lengths=True))
    if frame.ndim == 1:
        return rows
    return _fields(rows, ((name, (..., at)) for at, name in enumerate(frame.columns)))


def _is_indexed(value: Any) -> bool:
    """A data set of one's own, or a wrapper round tensors, may have a shape too."""
    dtype = getattr(value, "dtype", None)
    if not (hasattr(value, "shape") and hasattr(value, "__getitem__")):
        return False
    if hasattr(value, "__array__"):
        return not isinstance(dtype, torch.dtype)
    return isinstance(dtype, np.dtype) and not isinstance(value[0], (tuple, Mapping))


def _opener(value: Any) -> Callable[[Any], Any] | None:
    if isinstance(value, Tensor):
        return _sparse_tensor if "sparse" in str(value.layout) and value.ndim else None
    if isinstance(value, np.ndarray):
        return _numpy
    if value is None or isinstance(value, (str, int, float, list, tuple, np.generic, Dataset)):
        return None
    if hasattr(type(value), "tocsr") and hasattr(value, "toarray"):
        return _scipy
    if isinstance(value, Mapping):
        return None
    if hasattr(value, "to_dask_array"):
        return _dask_frame
    if hasattr(value, "iloc") and hasattr(value, "to_numpy"):
        return _pandas
    if is_instance(value, "pandas", "Index") or is_instance(
        value, "pandas.api.extensions", "ExtensionArray"
    ):
        return lambda values: _series(sys.modules["pandas"].Series(values))
    if is_instance(value, "polars", "DataFrame", "Series"):
        return _polars
    if is_instance(value, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray"):
        return _arrow
    if hasattr(sys.modules.get("datasets"), "Column") and is_instance(value, "datasets", "Column"):
        return _dataset_column
    if _is_indexed(value):
        return _indexed
    return np.asarray if hasattr(value, "to_numpy") else None


def is_container(value: Any) -> bool:
    """Whether it is an array, a column or a table, of any library."""
    return isinstance(value, (Tensor, LazyRows)) or _opener(value) is not None


def opened(value: Any) -> Any:
    """Returns a container as an array, `LazyRows` or a `Table`, and anything else as it is."""
    return opener(value) if (opener := _opener(value)) else value
