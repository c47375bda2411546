"""Finds the source of the data that the user names."""

import os
from pathlib import Path
from typing import Any

import torchvision

from ipukeras.applications.common import tables
from ipukeras.applications.image.data.cifar_mnist import Cifar10, FashionMnist
from ipukeras.applications.image.data.folders import ImageFolders, split_folders
from ipukeras.applications.image.data.sources import Source
from ipukeras.applications.image.data.tables import ImageTables, tables_in
from ipukeras.compiler_core import disk

GENERATED = ("generated", "synthetic")
_SYSTEM_DATA = Path("/usr/share/datasets")
_PUBLISHED: dict[str, tuple[type[Cifar10] | type[FashionMnist], str]] = {
    "cifar10": (Cifar10, "CIFAR10"),
    "fashionmnist": (FashionMnist, "FashionMNIST"),
}


def open_source(
    data: str | os.PathLike[str], data_dir: str | os.PathLike[str] | None = None, **reading: Any
) -> Source:
    """Opens a path, or a named data set in `data_dir`, in a usual place or on the network.

    `reading` is for `ImageTables`.
    """
    name = os.fspath(data).lower().replace("-", "").replace("_", "")
    path = Path(data).expanduser()
    if data_dir is not None:
        folder = Path(data_dir).expanduser()
        if name == "imagenet":
            return ImageFolders(folder, name)
        if name in _PUBLISHED:
            return _published(name, [folder])
        path = folder / path
    if os.fspath(data) and path.exists():
        if source := Cifar10.find(path) or FashionMnist.find(path):
            return source
        if path.is_dir():
            listed = tables_in(path).keys()
            if listed and (reading.get("label_column") or listed >= split_folders(path).keys()):
                table = ImageTables(path, **reading)
                return table if table.names_images() else ImageFolders(path)
            return ImageFolders(path)
        if path.suffix.lower() in tables.SUFFIXES:
            return ImageTables(path, **reading)
        raise ValueError(
            f"{path} is a file; give a folder with one folder of images per class, or a table."
        )
    if name in _PUBLISHED:
        cache = disk.cache_folder() / "data"
        return _published(name, [Path("data"), _SYSTEM_DATA, cache])
    if name == "imagenet":
        raise ValueError("ImageNet cannot be downloaded; give its folder of train/ and val/.")
    raise FileNotFoundError(
        f"There is no data at {os.fspath(path)!r}. Give a folder, or one of cifar10, "
        f"fashion-mnist, {', '.join(GENERATED)}."
    )


def _published(name: str, places: list[Path]) -> Source:
    """Looks in each of `places`, and failing that downloads into the last."""
    kind, downloader = _PUBLISHED[name]
    for place in places:
        if source := kind.find(place) or kind.find(place / kind.name):
            return source
    folder = places[-1] / kind.name
    try:
        getattr(torchvision.datasets, downloader)(folder, download=True)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"{kind.name} is not in {', '.join(map(str, places))}, and downloading it failed "
            f"({error}). Give the local folder that holds its files (--data FOLDER)."
        ) from error
    return open_source(folder)
