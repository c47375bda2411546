"""Reads CIFAR-10 and Fashion-MNIST, from the files that their authors publish."""

import gzip
import io
import math
import pickle
import re
import struct
import tarfile
import zlib
from pathlib import Path
from typing import Any, Self

import numpy as np

from ipukeras.applications.image.data.sources import Holdout, Source, Split

CIFAR_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
MAX_FILE_BYTES = 2**30
_CIFAR_FILE = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?")
_CIFAR_PLACES = (
    *(".", "cifar-10-batches-py", "cifar-10-batches-bin"),
    *("cifar-10-python.tar.gz", "cifar-10-binary.tar.gz"),
)
_CIFAR_ROW_BYTES = 3 * 32 * 32
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError, struct.error)


class _Archive(Source):
    """Has ten classes, with a training and a test split; the test split also serves as val."""

    splits = ("train", "test")
    classes: tuple[str, ...]

    def class_names(self) -> list[str]:
        return list(self.classes)

    def read(self, split: str, holdout: Holdout) -> Split:
        parts = [self._read(part) for part in self.splits if split in ("all", part)]
        parts = parts or [self._read("test")]
        pictures, labels = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        return Split(pictures, [self.classes[label] for label in labels], str(self.location))

    def _read(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    def _check(self, place: object, pictures: np.ndarray, labels: np.ndarray) -> None:
        if labels.shape != (len(pictures),):
            raise ValueError(f"{place} has {labels.size} labels for {len(pictures)} images.")
        if len(wrong := np.flatnonzero((labels < 0) | (labels >= len(self.classes)))):
            raise ValueError(
                f"{place}, row {wrong[0] + 1}: label {labels[wrong[0]]} is not 0 to 9."
            )


class Cifar10(_Archive):
    """Reads the Python or the binary version, unpacked or not."""

    name = "cifar10"
    classes = CIFAR_CLASSES

    def __init__(self, location: Path) -> None:
        self.location = location

    @classmethod
    def find(cls, path: Path) -> Self | None:
        for place in (path / name for name in _CIFAR_PLACES):
            if place.is_file() and place.name.lower().endswith((".tar.gz", ".tgz", ".tar")):
                return cls(place)
            if place.is_dir() and any(_CIFAR_FILE.fullmatch(f.name) for f in place.iterdir()):
                return cls(place)
        return None

    def _read(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        prefix = "data_batch" if split == "train" else "test_batch"
        files = self._files(prefix)
        if not files:
            raise ValueError(f"{self.location} has no {prefix} file, as CIFAR-10 would.")
        # A folder with both versions holds every image twice.
        names = sorted(name for name in files if f"{name}.bin" not in files)
        batches = [self._batch(self.location / name, files[name]) for name in names]
        pictures, labels = (np.concatenate(arrays) for arrays in zip(*batches, strict=True))
        return pictures, labels

    def _files(self, prefix: str) -> dict[str, bytes]:
        def wanted(name: str) -> bool:
            return name.startswith(prefix) and bool(_CIFAR_FILE.fullmatch(name))

        if self.location.is_dir():
            return {f.name: _read_bytes(f) for f in self.location.iterdir() if wanted(f.name)}
        files = {}
        try:
            with tarfile.open(self.location) as archive:
                for member in archive:
                    name = member.name.rpartition("/")[2]
                    if wanted(name) and member.isfile() and (stream := archive.extractfile(member)):
                        _check_size(self.location / name, member.size)
                        files[name] = stream.read()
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
    classes: tuple[str, ...] = FASHION_CLASSES

    def __init__(self, location: Path) -> None:
        self.location = location
        # MNIST's files have the same names and layout; only the folder can tell them apart.
        path = location.resolve()
        if (path.parent if path.name == "raw" else path).name.lower() == "mnist":
            self.name, self.classes = "mnist", tuple("0123456789")

    @classmethod
    def find(cls, path: Path) -> Self | None:
        for place in (path, path / "raw", path / "FashionMNIST/raw"):
            if place.is_dir() and any(place.glob("t*-images[-.]idx3-ubyte*")):
                return cls(place)
        return None

    def _read(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        prefix = "train" if split == "train" else "t10k"
        pictures, labels = self._array(f"{prefix}-images", 3), self._array(f"{prefix}-labels", 1)
        self._check(self.location / f"{prefix}-labels", pictures, labels)
        return pictures, labels

    def _array(self, stem: str, axes: int) -> np.ndarray:
        file = min(self.location.glob(f"{stem}[-.]idx{axes}-ubyte*"), default=None)
        if file is None:
            raise FileNotFoundError(f"{self.location} has no {stem}-idx{axes}-ubyte.gz.")
        try:
            content = _read_bytes(file)
            magic, *shape = struct.unpack_from(f">{1 + axes}I", content)
        except _DAMAGE as error:
            raise ValueError(f"{file} is damaged ({error}); download it again.") from error
        values = np.frombuffer(content, np.uint8, offset=4 * (1 + axes))
        if magic != 0x800 + axes or len(values) != math.prod(shape):
            raise ValueError(f"{file} is cut short or is no IDX file; download it again.")
        return values.reshape(shape)


def _read_bytes(file: Path) -> bytes:
    _check_size(file, file.stat().st_size)
    content = file.read_bytes()
    if content.startswith(b"\x1f\x8b\x08"):  # Browsers unzip some files and keep their names.
        with gzip.open(io.BytesIO(content)) as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
        _check_size(file, len(content))
    return content


def _check_size(file: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(f"{file} holds more than the limit of {MAX_FILE_BYTES:,} bytes.")
