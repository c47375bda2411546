"""Defines data sets for `fit`, `evaluate` and `predict`."""

import functools
import multiprocessing
import os
import re
import shutil
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from ipukeras.applications.common.files import fault_of
from ipukeras.applications.common.images import check_image
from ipukeras.applications.common.labels import class_finder
from ipukeras.applications.image.data.mixing import Mixing
from ipukeras.applications.image.data.preprocessing import Transform
from ipukeras.applications.image.data.sources import Split
from ipukeras.compiler_core import listed

# Checking more files than this would delay every start by minutes.
MAX_CHECKED_FILES = 20_000
GENERATED_CLASSES = 1000
_ROWS_PER_WORKER = 64
_MOST_WORKERS = 32
_SHARED_BYTES_PER_WORKER = 2**27


class Images(torch.utils.data.Dataset):
    """Serves pictures (files, PIL images or uint8 arrays) as the network's inputs."""

    def __init__(self, pictures: Any, transform: Transform, num_workers: int | None = None) -> None:
        self.pictures = pictures
        self.transform = transform
        self._num_workers = num_workers

    @property
    def num_workers(self) -> int:
        """Counts the processes that decode the next batches while the model takes its step."""
        return _default_workers(len(self)) if self._num_workers is None else self._num_workers

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, row: int) -> Any:
        return self.transform(self.pictures[row])


class LabelledImages(Images):
    """Serves rows of (image, class index). A mixed batch has class probabilities instead."""

    collate_by_replica = True  # Rows may be mixed with any others, so each replica decodes its own.

    def __init__(
        self,
        pictures: Any,
        labels: Sequence[int],
        classes: int,
        transform: Transform,
        mixing: Mixing,
        num_workers: int | None = None,
    ) -> None:
        super().__init__(pictures, transform, num_workers)
        self.labels = labels
        self.classes = classes
        self.mixing = mixing
        self.transforms = {0: transform}  # by the epoch from which each applies

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        return super().__getitem__(row), self.labels[row]

    def collate(self, rows: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = zip(*rows, strict=True)
        return self.mixing(torch.stack(images), torch.tensor(labels), self.classes)

    def set_epoch(self, epoch: int) -> None:
        self.transform = self.transforms[max(n for n in self.transforms if n <= epoch)]


class GeneratedImages(torch.utils.data.Dataset):
    """Serves meaningless rows, to measure speed without a disk or a decoder.

    Without `device`, one random image is repeated on the host. With it, every batch is drawn from
    a normal distribution on that device, so that no image is transferred.
    """

    def __init__(
        self,
        rows: int,
        image_size: int,
        classes: int,
        device: torch.device | None = None,
        num_workers: int | None = None,
    ) -> None:
        self.labels = [row % min(classes, GENERATED_CLASSES) for row in range(rows)]
        self.classes = classes
        self.mixing = Mixing()
        self.device = device
        self.num_workers = 0 if device else num_workers or 0
        generator = torch.Generator().manual_seed(0)
        self.image = torch.randint(255, (3, image_size, image_size), generator=generator).float()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        return self.image, self.labels[row]

    def collate(self, rows: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
        shape = (len(rows), *self.image.shape)
        if self.device:
            images = torch.randn(shape, device=self.device)
        else:
            images = self.image.expand(shape).contiguous()
        return self.mixing(images, torch.tensor([label for _, label in rows]), self.classes)


def _default_workers(rows: int) -> int:
    """Counts the loader processes to start. It is 0 where they would not pay, or could fail."""
    methods = multiprocessing.get_all_start_methods()
    method = multiprocessing.get_start_method(allow_none=True) or methods[0]
    # A process that is not forked runs the user's script again, unless that has a __main__ guard.
    if method != "fork" or multiprocessing.current_process().daemon:
        return 0
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    # On a few cores that torch fills, a worker holds up the step for longer than it saves.
    has_spare_core = cores > torch.get_num_threads()
    wanted = cores - 1 if torch.cuda.is_available() else has_spare_core + cores // 8
    if os.path.isdir("/dev/shm"):  # Batches travel through it, and containers keep it small.
        wanted = min(wanted, shutil.disk_usage("/dev/shm").free // _SHARED_BYTES_PER_WORKER)
    return min(wanted, rows // _ROWS_PER_WORKER, _MOST_WORKERS)


def without_broken(split: Split, skip: bool) -> Split:
    """Finds unreadable files before training does, and raises or, with `skip`, leaves them out."""
    if isinstance(split.pictures, np.ndarray) or (
        len(split.pictures) > MAX_CHECKED_FILES and not skip
    ):
        return split
    with ThreadPoolExecutor() as pool:
        faults = list(pool.map(functools.partial(fault_of, check_image), split.pictures))
    found = [fault for fault in faults if fault]
    if found and not skip:
        others = f" {len(found) - 1} more cannot be read." if len(found) > 1 else ""
        raise ValueError(
            f"{found[0]}{others} --skip-unusable (skip_broken=True) leaves such files out."
        )
    for fault in found:
        warnings.warn(f"Left out: {fault}", stacklevel=2)
    kept = [row for row, fault in enumerate(faults) if not fault]
    return Split([split.pictures[n] for n in kept], [split.labels[n] for n in kept], split.place)


def are_wordnet_ids_of(names: Sequence[str], class_names: Sequence[str]) -> bool:
    """Tells whether `names` are ImageNet's folders, for a model that has words for its classes.

    Sorted, such ids are in the order of the model's outputs.
    """
    is_id = re.compile(r"n\d{8}").fullmatch
    has_words = not all(map(is_id, class_names))
    return has_words and len(names) == len(class_names) and all(map(is_id, names))


def label_indices(split: Split, class_names: Sequence[str]) -> list[int]:
    """Numbers each row by its class's name, never by its folder's place in this split."""
    present = sorted(set(split.labels))
    if are_wordnet_ids_of(present, class_names):
        class_names = present
    find, numbers = class_finder(class_names), {}
    for name in present:
        if (number := find(name)) is None:
            raise ValueError(
                f"{split.place} has the class {name!r}, which is not one of the model's "
                f"{len(class_names)} classes ({listed(class_names)}). Rename or remove it, or "
                "train a model on data that have it (in Python, with classes_in(data) as classes)."
            )
        numbers[name] = number
    return [numbers[name] for name in split.labels]
