"""Reads images, however they were saved, as upright 8-bit RGB."""

import contextlib
import io
import logging
import os
from collections import Counter
from collections.abc import Iterator, Set
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from ipukeras.applications.common import limits

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm"}
    # Listed so that a phone's photographs are reported, not passed over.
    | {".heic", ".heif"}
)
# What makes a picture of each EXIF orientation upright.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OVERSHOOT = 1.5  # resampling leaves values a little above white
_SYSTEM_FILES = {"__macosx", "@eadir", "__pycache__", "$recycle.bin", "thumbs.db", "desktop.ini"}


def visible_entries(folder: Path) -> list[Path]:
    """Lists a folder in order, without what a system or an editor left behind."""
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith("."))
    return sorted(entry for entry in entries if entry.name.lower() not in _SYSTEM_FILES)


def list_images(folder: Path) -> list[Path]:
    """Lists the visible images under `folder` in order, whatever the case of their extensions."""
    found, visits = [], Counter[Path]()

    def add(folder: Path, ancestors: Set[Path]) -> None:
        if (real := folder.resolve()) in ancestors:  # A link back to a parent.
            return
        visits[real] += 1
        limits.WAYS_TO_A_FOLDER.check(visits[real], real)
        limits.NESTING.check(len(ancestors), folder)
        for entry in visible_entries(folder):
            if entry.is_dir():
                add(entry, ancestors | {real})
            elif entry.suffix.lower() in IMAGE_SUFFIXES:
                found.append(entry)

    add(folder, frozenset())
    return found


def image_size(file: str | os.PathLike[str]) -> tuple[int, int]:
    """Returns the (width, height) that `read_image` gives."""
    with _opened(file) as image:
        if image.format != "JPEG":  # Other formats may keep or apply their rotation in loading.
            image.load()
        return image.size[::-1] if _orientation(image) in (5, 6, 7, 8) else image.size


def exif_orientation(file: str | os.PathLike[str]) -> int:
    """Returns the EXIF orientation, 1 to 8; 1 means that the pixels are stored upright."""
    with _opened(file) as image:
        return _orientation(image)


def check_image(file: str | os.PathLike[str]) -> None:
    """Raises what `read_image` would, at a fraction of its cost for JPEG."""
    with _opened(file) as image:
        image.draft(None, (1, 1))
        image.load()
        if image.mode in ("I", "F"):
            _to_8_bits(image)


def read_image(file: str | os.PathLike[str], min_side: int | None = None) -> Image.Image:
    """Reads the picture as a viewer shows it. A broken or oversized file raises a `ValueError`.

    Given `min_side`, a JPEG is decoded at 1/2, 1/4 or 1/8 of its size, which is much faster, as
    long as both sides keep that many pixels.
    """
    with _opened(file) as image:
        if min_side:
            image.draft(None, (min_side, min_side))
        image.load()
        return to_rgb(image)


def to_rgb(image: Image.Image) -> Image.Image:
    """Returns a copy of `image`: upright, 8-bit, RGB, with transparent parts on white."""
    image.load()
    # `ImageOps.exif_transpose` also writes the tags anew, which fails on many cameras' odd ones.
    turn = _TURNS.get(_orientation(image))
    image = image.copy() if turn is None else image.transpose(turn)
    image.info = {
        key: image.info[key] for key in image.info.keys() & {"icc_profile", "transparency"}
    }
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        from PIL import ImageCms

        try:
            profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
        except ImageCms.PyCMSError:  # A bad profile leaves the plain formula.
            logging.getLogger("ipukeras").debug("Ignoring a colour profile", exc_info=True)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scales by the type's whole range, which all pictures share. Pillow would clip at 255."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    top = 1 if image.mode == "F" else 65535
    if values.max() > top * _OVERSHOOT:
        raise ValueError(f"its values reach {values.max():g}, where white is {top}")
    return Image.fromarray(np.rint(values * (255 / top)).clip(0, 255).astype(np.uint8))


def _orientation(image: Image.Image) -> int:
    value = image.getexif().get(ExifTags.Base.Orientation, 1)
    return value if value in range(1, 9) else 1


@contextlib.contextmanager
def _opened(file: str | os.PathLike[str]) -> Iterator[Image.Image]:
    try:
        if os.path.exists(file) and not os.path.isfile(file):  # a named pipe would never end
            raise ValueError("it is not an ordinary file")
        # Given a name, Pillow maps some TIFF files into memory and scrambles the rotated ones.
        with open(file, "rb") as stream, Image.open(stream) as image:
            if (
                image.width * image.height > limits.PIXELS.most
                or max(image.size) > limits.SIDE.most
            ):
                raise Image.DecompressionBombError
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(
            f"The image {file} has more than {limits.PIXELS.most:,} pixels, or a side of over "
            f"{limits.SIDE.most:,}; scale it down."
        ) from None
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # Pillow's decoders fail in many ways.
        unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = "it is in no known format" if unknown else error
        raise ValueError(
            f"The image {file} cannot be read ({reason}); remove it, or save it as JPEG or PNG."
        ) from error
