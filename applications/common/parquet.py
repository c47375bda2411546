"""Reads the columns of a Parquet file."""

import json
from pathlib import Path
from typing import Any

from ipukeras.applications.common import limits

_ROWS_MEASURED_AT_ONCE = 64
_DAMAGE = (OSError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError)


def read_columns(path: Path) -> tuple[list[str], list[list[Any]]]:
    """Returns the columns' names and values. Hugging Face's class numbers become their names."""
    import pyarrow
    from pyarrow import parquet

    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    try:
        with parquet.ParquetFile(path, page_checksum_verification=True) as file:
            _check_stated_sizes(file.metadata)
            _check_unfolded_size(file)
            table = file.read()
        notes = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
        features = notes.get("info", {}).get("features", {})
        return table.column_names, [
            _with_class_names(column.to_pylist(), features.get(name))
            for name, column in zip(table.column_names, table.columns, strict=True)
        ]
    except (pyarrow.ArrowException, *_DAMAGE) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None


def _check_stated_sizes(about: Any) -> None:
    limits.PARQUET_ROWS.check(about.num_rows, "it")
    limits.COLUMNS.check(about.num_columns, "it")
    groups = list(map(about.row_group, range(about.num_row_groups)))
    limits.FILE_BYTES.check(sum(group.total_byte_size for group in groups), "it")
    chunks = (group.column(at) for group in groups for at in range(group.num_columns))
    limits.PARQUET_VALUES.check(sum(chunk.num_values for chunk in chunks), "it")


def _check_unfolded_size(file: Any) -> None:
    """Measures the values themselves, since a text that many rows repeat is stored once."""
    import pyarrow
    from pyarrow import compute

    categorical = [field.name for field in file.schema_arrow if "dictionary<" in str(field.type)]
    others = list(set(file.schema_arrow.names).difference(categorical))

    def unfolded(array: Any) -> int:
        if isinstance(array, pyarrow.StructArray):
            return sum(map(unfolded, array.flatten()))
        if hasattr(array, "values"):  # of lists
            return unfolded(array.values)
        if not isinstance(array, pyarrow.DictionaryArray):
            return array.nbytes
        return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0

    size = sum(unfolded(chunk) for column in file.read(categorical) for chunk in column.chunks)
    limits.FILE_BYTES.check(size, "it")
    for batch in file.iter_batches(_ROWS_MEASURED_AT_ONCE, columns=others, use_threads=False):
        size += batch.nbytes
        limits.FILE_BYTES.check(size, "it")


def _with_class_names(values: list[Any], feature: Any) -> list[Any]:
    inner = feature.get("feature", feature) if isinstance(feature, dict) else {}
    # A test split has -1 throughout, by which it is known to have no labels.
    if not isinstance(inner, dict) or "names" not in inner or all(v == -1 for v in values):
        return values
    named = dict(enumerate(inner["names"])).get
    return [list(map(named, v)) if isinstance(v, list) else named(v) for v in values]
