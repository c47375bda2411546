"""Small data sets, written in the layouts of the real ones."""

import gzip
import pickle
import struct

import numpy as np
from PIL import Image

COLOURS = {"blue": (30, 40, 220), "green": (30, 200, 40), "red": (220, 30, 30)}


def picture(colour, seed=0, size=(40, 32)):
    noise = np.random.default_rng(seed).integers(-25, 25, (size[1], size[0], 3))
    return Image.fromarray((np.array(colour) + noise).astype(np.uint8))


def write_classes(folder, count, names=tuple(COLOURS), first_seed=0):
    for name in names:
        (folder / name).mkdir(parents=True)
        for index in range(count):
            picture(COLOURS[name], first_seed + index).save(folder / name / f"{index}.png")
    return folder


def write_splits(folder):
    write_classes(folder / "train", 4)
    write_classes(folder / "val", 2, first_seed=100)
    return folder


def colour_rows(rows, seed=0):
    """32x32 pictures whose colour gives their class, one of the first three."""
    labels = np.arange(rows) % 3
    colours = list(COLOURS.values())
    pictures = [picture(colours[n], seed + row, (32, 32)) for row, n in enumerate(labels)]
    return np.stack(pictures), labels


def write_cifar(folder, train, test, binary=False, protocol=2):
    folder = folder / ("cifar-10-batches-bin" if binary else "cifar-10-batches-py")
    folder.mkdir(parents=True)
    batches = zip(np.array_split(train[0], 5), np.array_split(train[1], 5), strict=True)
    files = {f"data_batch_{n}": batch for n, batch in enumerate(batches, 1)} | {"test_batch": test}
    for name, (pictures, labels) in files.items():
        # A row is the red plane, then the green, then the blue.
        rows = np.concatenate([pictures[..., c].reshape(-1, 1024) for c in range(3)], axis=1)
        if binary:
            np.column_stack([labels.astype(np.uint8), rows]).tofile(folder / f"{name}.bin")
        else:
            batch = {b"data": rows, b"labels": labels.tolist()}
            (folder / name).write_bytes(pickle.dumps(batch, protocol))
    return folder


def write_idx(folder, train, test, zipped=True):
    folder.mkdir(parents=True)
    for prefix, arrays in (("train", train), ("t10k", test)):
        for kind, array in zip(("images", "labels"), arrays, strict=True):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            content = header + array.astype(np.uint8).tobytes()
            name = f"{prefix}-{kind}-idx{array.ndim}-ubyte" + (".gz" if zipped else "")
            (folder / name).write_bytes(gzip.compress(content) if zipped else content)
    return folder
