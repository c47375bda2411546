"""Users' text and JSON files, in whatever encoding they were saved."""

import codecs
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 2**31

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_BINARY_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or zip archive",
    b"\xd0\xcf\x11\xe0": "an old Office document",
    b"\x1f\x8b": "a gzip archive",
    b"PAR1\x15": "a Parquet table",
    b"%PDF-": "a PDF document",
}
_SPLIT_NAMES = {
    "train": ("train",),
    "val": ("val", "validation", "valid", "dev"),
    "test": ("test",),
}
_NOTICES = ("readme", "license", "licence", "copying", "notice")
LINE_END = re.compile(r"\r*\n|\r")


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text with its line ends untouched."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name a file in it.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of 2 GiB for one file; split it.")
    data = path.read_bytes()
    for signature, kind in _BINARY_FORMATS.items():
        if data.startswith(signature):
            raise ValueError(f"{path} is {kind}, not text; unpack it or save it as UTF-8 text.")
    encoding = encoding or _guess_encoding(path, data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"encoding={encoding!r} is unknown; try 'utf-8' or 'cp1252'.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: not valid {encoding}. Save the whole file as UTF-8, or name "
            "its encoding (--encoding)."
        ) from None
    text = text.lstrip("\ufeff").rstrip("\x1a\x00")
    if "\x00" in text:
        line = text.count("\n", 0, text.index("\x00")) + 1
        raise ValueError(f"{path}, line {line}: holds binary data, where text was expected.")
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    return text


def _guess_encoding(path: Path, data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    start = data[:4096]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        # With valid multi-byte characters elsewhere it is damaged UTF-8, to be reported by line.
        lenient = data.decode("utf-8", "replace")
        invalid = lenient.count("\ufffd")
        valid = len(lenient) - len(lenient.encode("ascii", "ignore")) - invalid
        if valid < invalid and b"\x00" not in data:
            warnings.warn(
                f"{path} is not UTF-8 and is read as Windows-1252; if it is in another encoding, "
                "name it (--encoding).",
                stacklevel=2,
            )
            return "cp1252"
    return "utf-8"


def json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value with its line: one for a JSON file, many for JSON Lines."""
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
            raise ValueError(f"{path}, line {line}: the JSON is nested too deeply.") from None
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        yield line, value


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record and record[key] != value:
            raise ValueError(f"the key {key!r} appears twice, with different values.")
        record[key] = value
    return record


def plain_name(name: str) -> str:
    """A column or key name without case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def by_plain_name(record: Mapping[str, Any]) -> dict[str, Any]:
    return {plain_name(key): value for key, value in record.items()}


def whole_characters(text: str) -> str:
    """Replaces halves of surrogate pairs, which JSON allows and tokenizers refuse, one for one."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def listed(names: Iterable[Any], most: int = 8) -> str:
    shown = [repr(name if len(str(name)) <= 60 else f"{name[:57]}...") for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if shown[most:] else "")


def visible_files(folder: Path, suffixes: Sequence[str], pattern: str = "*") -> list[Path]:
    return sorted(
        path
        for path in folder.glob(pattern)
        if path.is_file()
        and path.suffix.lower() in suffixes
        and path.stem.lower() not in _NOTICES
        and not any(part.startswith((".", "~$", "__")) for part in path.relative_to(folder).parts)
    )


def _has_word(path: Path, words: Iterable[str]) -> bool:
    return not set(re.split(r"[\W_]+", path.stem.lower())).isdisjoint(words)


def find_split(folder: Path, split: str, suffixes: Sequence[str], is_corpus: bool) -> Path | None:
    """The folder's file for a split: `train.csv`, `dev-v2.0.json`, `wiki.test.txt`.

    A corpus's split may be a subfolder.
    """
    names = set(_SPLIT_NAMES.get(split.lower(), (split.lower(),)))
    files = visible_files(folder, suffixes)
    files += [path for path in folder.glob("[!._]*") if is_corpus and path.is_dir()]
    found = [path for path in files if path.stem.lower() in names]
    # Among a corpus's other articles, "Train station.txt" is no split.
    words = names.union(*_SPLIT_NAMES.values())
    if not found and (not is_corpus or all(_has_word(path, words) for path in files)):
        found = [path for path in files if _has_word(path, names)]
    if len(found) > 1:
        raise ValueError(
            f"{folder} has several files for the split {split!r} "
            f"({listed(path.name for path in found)}); name one of them"
            + (f", or move them into a subfolder named {split}." if is_corpus else ".")
        )
    return found[0] if found else None
