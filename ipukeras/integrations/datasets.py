"""Reads the data sets of Hugging Face's `datasets` without going through their rows."""

from collections.abc import Mapping
from typing import Any

from ipukeras.integrations.base import is_instance

_TABLE_FORMATS = ("arrow", "pandas", "polars")
_NUMBERS = ("bool", "int", "uint", "float")


def is_dict_of_splits(x: Any) -> bool:
    values = x.values() if isinstance(x, Mapping) else ()
    return any(is_instance(each, "datasets", "Dataset", "IterableDataset") for each in values)


def in_rows(x: Any) -> Any:
    """Returns a data set whose rows are dicts, if its format would make each a table."""
    if is_instance(x, "datasets", "Dataset") and x.format["type"] in _TABLE_FORMATS:
        return x.with_format(None, x.format["columns"], x.format["output_all_columns"])
    if is_instance(x, "datasets", "IterableDataset"):
        # A stream does not show its format in public.
        is_table = getattr(getattr(x, "_formatting", None), "format_type", None) in _TABLE_FORMATS
        return x.with_format(None) if is_table else x
    return x


def stored_columns(x: Any) -> list[str] | None:
    """Returns the columns of a data set whose rows no transform of the user's makes."""
    if not is_instance(x, "datasets", "Dataset") or x.format["type"] == "custom":
        return None
    return x.column_names if x.format["output_all_columns"] else x.format["columns"]


def class_label_names(x: Any, keys: tuple[str, ...]) -> list[str]:
    """Returns what the numbers in the first column among `keys` stand for, if the data says so."""
    features = x.features if is_instance(x, "datasets", "Dataset", "IterableDataset") else None
    kind = next((features[key] for key in keys if key in features), None) if features else None
    return list(getattr(kind, "names", ()))


def text_labels(x: Any, keys: tuple[str, ...]) -> list[str] | None:
    """Returns the distinct values of the first column among `keys`, if they are text."""
    if not is_instance(x, "datasets", "Dataset"):
        return None
    key = next((key for key in keys if key in x.column_names), None)
    is_text = key is not None and "string" in str(getattr(x.features[key], "dtype", ""))
    return x.unique(key) if is_text else None


def number_columns(x: Any, rows: int) -> list[Any]:
    """Returns the first rows of each column of single numbers, such as labels, as arrays."""
    if not is_instance(x, "datasets", "Dataset"):
        return []
    kinds = {name: getattr(kind, "dtype", "") for name, kind in x.features.items()}
    names = [name for name, kind in kinds.items() if str(kind).startswith(_NUMBERS)]
    table = x.with_format("arrow", names)[:rows] if names else None
    return [table[name].to_numpy() for name in names] if table else []
