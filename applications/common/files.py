"""Reads users' text and JSON files, in whatever encoding they were saved."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ipukeras.applications.common import limits
from ipukeras.applications.common.splits import split_named
from ipukeras.compiler_core import decode_text, listed

_BINARY_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or zip archive",
    b"\xd0\xcf\x11\xe0": "an old Office document",
    b"\x1f\x8b": "a gzip archive",
    b"PAR1\x15": "a Parquet table",
    b"%PDF-": "a PDF document",
}
_NOTICES = ("readme", "license", "licence", "copying", "notice")
LINE_END = re.compile(r"\r{0,3}\n|\r")


def read_text(path: Path, encoding: str | None = None) -> str:
    """Returns the file's text with its line ends untouched."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name a file in it.")
    text = decode_file(path, encoding, padding="\0")
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    return text


def decode_file(
    path: Path,
    encoding: str | None = None,
    limit: limits.Limit = limits.FILE_BYTES,
    padding: str = "",
) -> str:
    """Returns a file's text, which may be empty, without any `padding` characters at its end."""
    limit.check(path.stat().st_size, path)
    data = path.read_bytes()
    for signature, kind in _BINARY_FORMATS.items():
        if data.startswith(signature):
            raise ValueError(f"{path} is {kind}, not text; unpack it or save it as UTF-8 text.")
    text = decode_text(data, encoding)
    if text is None:
        raise ValueError(
            f"{path} is not {encoding or 'Unicode or Windows-1252'} text. Save the whole file as "
            "UTF-8, or name its encoding (--encoding)."
        )
    text = text.lstrip("\ufeff").rstrip(f"\x1a{padding}")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: holds binary data, where text was expected.")
    return text


def json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yields each top-level value with its line: one for a JSON file, many for JSON Lines."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeated_keys)
    gap = re.compile(r"[\s\ufeff]*")
    position, line, counted = 0, 1, 0
    while (position := gap.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += len(LINE_END.findall(text, counted, position))
        counted = position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})."
            ) from None
        except RecursionError:
            depth = limits.NESTING.most + 1
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        else:
            depth = _depth(value)
        limits.NESTING.check(depth, f"{path}, line {line}")
        yield line, value


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, (list, dict))]:
        depth += 1
        level = [v for each in level for v in (each.values() if isinstance(each, dict) else each)]
    return depth


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record and record[key] != value:
            raise ValueError(f"the key {key!r} appears twice, with different values.")
        record[key] = value
    return record


def fault_of(read: Callable[[Any], Any], item: Any) -> str | None:
    """Says why `read` refuses `item`, or returns None if it does not."""
    try:
        read(item)
    except (ValueError, OSError) as error:
        return str(error)
    return None


@functools.lru_cache(limits.KEYS.most)
def normalised_name(name: str) -> str:
    """Returns a column or key name without case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def by_normalised_name(record: Mapping[str, Any]) -> dict[str, Any]:
    return {normalised_name(key): value for key, value in record.items()}


def whole_characters(text: str) -> str:
    """Replaces halves of surrogate pairs, which JSON allows and tokenizers refuse, one for one."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def visible_files(folder: Path, suffixes: Sequence[str], pattern: str = "*") -> list[Path]:
    return sorted(
        path
        for path in folder.glob(pattern)
        if path.is_file()
        and path.suffix.lower() in suffixes
        and path.stem.lower() not in _NOTICES
        and not any(part.startswith((".", "~$", "__")) for part in path.relative_to(folder).parts)
    )


def words_of_splits(path: Path) -> set[str]:
    return {split_named(word) or word for word in re.split(r"[\W_]+", path.stem.lower())}


def find_split(folder: Path, split: str, suffixes: Sequence[str], is_corpus: bool) -> Path | None:
    """Finds the folder's file for a split: `train.csv`, `dev-v2.0.json`, `wiki.test.txt`.

    A corpus's split may be a subfolder.
    """
    name = split_named(split) or split.lower()
    files = visible_files(folder, suffixes)
    files += [path for path in folder.glob("[!._]*") if is_corpus and path.is_dir()]
    exact = [path for path in files if path.stem.lower() == split.lower()]
    found = [path for path in files if (split_named(path.stem) or path.stem.lower()) == name]
    found = exact if exact and split.lower() != name else found
    # Among a corpus's other articles, "Train station.txt" is no split.
    words = {name, "train", "val", "test"}
    if not found and (not is_corpus or all(words_of_splits(path) & words for path in files)):
        found = [path for path in files if name in words_of_splits(path)]
    if len(found) > 1:
        raise ValueError(
            f"{folder} has several files for the split {split!r} "
            f"({listed(path.name for path in found)}); name one of them"
            + (f", or move them into a subfolder named {split}." if is_corpus else ".")
        )
    return found[0] if found else None
