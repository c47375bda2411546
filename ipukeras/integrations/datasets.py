"""Reads the data sets of Hugging Face's `datasets` without going through their rows."""

from collections.abc import Mapping
from typing import Any

from ipukeras.integrations.base import is_instance


def is_dict_of_splits(x: Any) -> bool:
    values = x.values() if isinstance(x, Mapping) else ()
    return any(is_instance(each, "datasets", "Dataset", "IterableDataset") for each in values)


def text_labels(x: Any, keys: tuple[str, ...]) -> list[str] | None:
    """Returns the distinct values of the first column among `keys`, if they are text."""
    if not is_instance(x, "datasets", "Dataset"):
        return None
    key = next((key for key in keys if key in x.column_names), None)
    is_text = key is not None and "string" in str(getattr(x.features[key], "dtype", ""))
    return x.unique(key) if is_text else None
