"""Reads CIFAR-10 and Fashion-MNIST, from the files that their authors publish."""

import gzip
import io
import math
import pickle
import re
import struct
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from torchvision.datasets import FashionMNIST

from ipukeras.applications.common import limits
from ipukeras.applications.image.data.sources import Holdout, Source, Split

CIFAR_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
_CIFAR_FILE = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?")
_CIFAR_PLACES = (
    *(".", "cifar-10-batches-py", "cifar-10-batches-bin"),
    *("cifar-10-python.tar.gz", "cifar-10-binary.tar.gz"),
)
_CIFAR_ROW_BYTES = 3 * 32 * 32
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError)


class _Archive(Source):
    """Has ten classes, with a training and a test split; the test split also serves as val."""

    splits = ("train", "test")
    classes: Sequence[str]

    def __init__(self, location: Path) -> None:
        self.location = location

    def class_names(self) -> list[str]:
        return list(self.classes)

    def read(self, split: str, holdout: Holdout) -> Split:
        parts = [part for part in self.splits if split in ("all", part)] or ["test"]
        batches = (batch for part in parts for batch in self._batches(part))
        pictures, labels = map(np.concatenate, zip(*batches, strict=True))
        return Split(pictures, [self.classes[label] for label in labels], str(self.location))

    def _batches(self, split: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        raise NotImplementedError

    def _check(self, place: object, pictures: np.ndarray, labels: np.ndarray) -> None:
        if labels.shape != (len(pictures),):
            raise ValueError(f"{place} has {labels.size} labels for {len(pictures)} images.")
        if len(wrong := np.flatnonzero((labels < 0) | (labels >= len(self.classes)))):
            row = wrong[0]
            raise ValueError(f"{place}, row {row + 1}: label {labels[row]} is not 0 to 9.")


class Cifar10(_Archive):
    """Reads the Python or the binary version, unpacked or not."""

    name = "cifar10"
    classes = CIFAR_CLASSES

    @classmethod
    def find(cls, path: Path) -> Self | None:
        for place in (path / name for name in _CIFAR_PLACES):
            is_packed = place.is_file() and place.name.lower().endswith((".tar.gz", ".tgz", ".tar"))
            if is_packed or any(_CIFAR_FILE.fullmatch(file.name) for file in place.glob("*")):
                return cls(place)
        return None

    def _batches(self, split: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        prefix = "data_batch" if split == "train" else "test_batch"
        files = self._files(prefix)
        if not files:
            raise ValueError(f"{self.location} has no {prefix} file, as CIFAR-10 would.")
        for name in sorted(files):
            if f"{name}.bin" not in files:  # A folder with both versions holds every image twice.
                yield self._batch(self.location / name, files[name])

    def _files(self, prefix: str) -> dict[str, bytes]:
        def wanted(name: str) -> bool:
            return name.startswith(prefix) and bool(_CIFAR_FILE.fullmatch(name))

        if self.location.is_dir():
            return {f.name: _read_bytes(f) for f in self.location.iterdir() if wanted(f.name)}
        files = {}
        try:
            with tarfile.open(self.location) as archive:
                for member in archive:
                    limits.ARCHIVE_BYTES.check(member.offset_data + member.size, self.location)
                    name = member.name.rpartition("/")[2]
                    if wanted(name) and member.isfile() and (stream := archive.extractfile(member)):
                        files[name] = stream.read()
                # Only at its end does gzip compare the checksum.
                archive.fileobj.read(2**20)
        except _DAMAGE as error:
            raise ValueError(f"{self.location} is damaged ({error}); download it again.") from error
        return files

    def _batch(self, file: Path, content: bytes) -> tuple[np.ndarray, np.ndarray]:
        try:
            if file.suffix == ".bin":
                rows = np.frombuffer(content, np.uint8).reshape(-1, 1 + _CIFAR_ROW_BYTES)
                pixels, labels = rows[:, 1:], rows[:, 0].astype(np.int64)
            else:
                batch = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
                batch = {k.decode() if isinstance(k, bytes) else k: v for k, v in batch.items()}
                pixels, labels = np.asarray(batch["data"]), np.asarray(batch["labels"], np.int64)
            if pixels.dtype != np.uint8 or pixels.shape[1:] != (_CIFAR_ROW_BYTES,):
                raise ValueError(f"its data are {pixels.dtype} of shape {pixels.shape}")
        except Exception as error:  # A damaged pickle fails in many ways.
            raise ValueError(f"{file} is not a CIFAR-10 batch ({error}).") from error
        self._check(file, pixels, labels)
        return pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and plain data, and calls nothing else that a file may name."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in {
            ("numpy", "ndarray"),
            ("numpy", "dtype"),
            ("numpy._core.multiarray", "_reconstruct"),
            ("numpy._core.multiarray", "scalar"),
            ("numpy._core.numeric", "_frombuffer"),
            ("_codecs", "encode"),
        }:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module, name)


class FashionMnist(_Archive):
    """Reads the four IDX files, gzipped or not."""

    name = "fashion-mnist"
    classes = FashionMNIST.classes

    def __init__(self, location: Path) -> None:
        self.location = location
        # MNIST's files have the same names and layout; only the folder can tell them apart.
        path = location.resolve()
        if (path.parent if path.name == "raw" else path).name.lower() == "mnist":
            self.name, self.classes = "mnist", tuple("0123456789")

    @classmethod
    def find(cls, path: Path) -> Self | None:
        for place in (path, path / "raw", path / "FashionMNIST/raw"):
            if any(place.glob("t*-images[-.]idx3-ubyte*")):
                return cls(place)
        return None

    def _batches(self, split: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        prefix = "train" if split == "train" else "t10k"
        pictures, labels = self._array(f"{prefix}-images", 3), self._array(f"{prefix}-labels", 1)
        self._check(self.location / f"{prefix}-labels", pictures, labels)
        yield pictures, labels

    def _array(self, stem: str, axes: int) -> np.ndarray:
        file = min(self.location.glob(f"{stem}[-.]idx{axes}-ubyte*"), default=None)
        if file is None:
            raise FileNotFoundError(f"{self.location} has no {stem}-idx{axes}-ubyte.gz.")
        content = _read_bytes(file).ljust(4 * (1 + axes), b"\xff")  # too short a file fails below
        magic, *shape = struct.unpack_from(f">{1 + axes}I", content)
        values = np.frombuffer(content, np.uint8, offset=4 * (1 + axes))
        if magic != 0x800 + axes or len(values) != math.prod(shape):
            raise ValueError(f"{file} is cut short or is no IDX file; download it again.")
        return values.reshape(shape)


def _read_bytes(file: Path) -> bytes:
    limits.ARCHIVE_BYTES.check(file.stat().st_size, file)
    content = file.read_bytes()
    if content.startswith(b"\x1f\x8b\x08"):  # Browsers unzip some files and keep their names.
        try:
            with gzip.open(io.BytesIO(content)) as stream:
                content = stream.read(limits.ARCHIVE_BYTES.most + 1)
        except _DAMAGE as error:
            raise ValueError(f"{file} is damaged ({error}); download it again.") from error
        limits.ARCHIVE_BYTES.check(len(content), file)
    return content
