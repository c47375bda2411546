import numpy as np
import pytest
from PIL import ExifTags, Image

from ipukeras.applications.common import images
from ipukeras.applications.common.images import check_image, image_size, list_images, read_image

RGB = np.random.default_rng(0).integers(0, 256, (6, 10, 3), dtype=np.uint8)
GREY = RGB[..., 0]
# How a camera stores an upright picture under each orientation.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a.PNG", Image.fromarray(RGB), RGB),
        ("a.bmp", Image.fromarray(RGB), RGB),
        ("a.png", Image.fromarray(RGB).convert("RGBA"), RGB),
        ("a.tif", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("a.png", Image.fromarray(GREY), GREY),
        ("a.png", Image.fromarray(GREY).convert("LA"), GREY),
        ("a.gif", Image.fromarray(GREY).convert("P"), GREY),
        ("a.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY),
        ("a.tif", Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2")), GREY),
        ("a.png", Image.fromarray(GREY.astype(np.uint16)), GREY // 129),
        ("a.tif", Image.fromarray(GREY.astype(np.float32) / 255), GREY),
    ],
)
def test_every_kind_of_file_gives_the_clean_pixels(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    assert (np.asarray(read_image(tmp_path / name)) == np.atleast_3d(expected)).all()


def test_cmyk_jpeg_keeps_its_colours(tmp_path):
    Image.new("RGB", (16, 16), (200, 40, 90)).convert("CMYK").save(tmp_path / "a.jpg", quality=95)
    assert read_image(tmp_path / "a.jpg").getpixel((8, 8)) == pytest.approx((200, 40, 90), abs=3)


def test_a_large_jpeg_is_decoded_no_larger_than_needed(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(GREY.repeat(32, 0).repeat(32, 1))).save(tmp_path / "a.jpg", exif=exif)
    reduced = np.asarray(read_image(tmp_path / "a.jpg", min_side=40), int)[..., 0]
    assert np.abs(reduced - GREY.repeat(8, 0).repeat(8, 1)).max() <= 2


def test_transparent_parts_are_white(tmp_path):
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_rotation_is_applied(tmp_path, orientation, suffix):
    upright = GREY.repeat(8, 0).repeat(8, 1)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = tmp_path / f"a{suffix}"
    Image.fromarray(STORED[orientation](upright)).save(file, exif=exif)
    assert image_size(file) == (80, 48)
    assert images.exif_orientation(file) == orientation
    assert np.abs(np.asarray(read_image(file), int)[..., 0] - upright).max() <= 2


@pytest.mark.parametrize("reader", [read_image, check_image])
@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("kept_share", [0, 0.01, 0.8])
def test_a_broken_file_is_named(tmp_path, reader, suffix, kept_share):
    file = tmp_path / f"torn{suffix}"
    Image.fromarray(np.tile(RGB, (9, 9, 1))).rotate(9).save(file)
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * kept_share)])
    with pytest.raises(ValueError, match=f"torn{suffix} cannot be read"):
        reader(file)


def test_an_oversized_image_is_refused_from_its_header(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 20000 20000 255\n")
    with pytest.raises(ValueError, match="more than 120,000,000 pixels"):
        read_image(tmp_path / "a.pgm")


def test_listing_skips_litter_and_survives_a_link_to_a_parent(tmp_path):
    names = ["b.JPG", "sub/a.png", "._b.JPG", ".hidden/c.png", "__MACOSX/d.png", "notes.txt"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    assert list_images(tmp_path) == [tmp_path / "b.JPG", tmp_path / "sub/a.png"]
