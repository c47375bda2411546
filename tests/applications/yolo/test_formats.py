import json
import shutil

import numpy as np
import pytest
from PIL import Image

from ipukeras.applications.common import limits
from ipukeras.applications.common.images import read_image
from ipukeras.applications.yolo.data import folders, sources
from ipukeras.applications.yolo.data.labels import LabelWarning
from tests.applications.yolo.datasets import (
    CATEGORY_IDS,
    CLEAN,
    COLOURS,
    NAMES,
    STORED_AS,
    WRITERS,
    Photo,
    coco_content,
    save_photo,
    voc_xml,
    write,
    write_coco,
    write_voc,
    write_yolo,
    yolo_lines,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
each_format = pytest.mark.parametrize("format", WRITERS)
LABEL_FILE = {
    "voc": "Annotations/a.xml",
    "yolo": "labels/train/a.txt",
    "coco": "annotations/instances_train.json",
}


def read(path, split=None, format=None, **options):
    source = sources.recognise(path, format)
    split = sources.choose_split(source, split, sources.FOR_TRAINING)
    return sources.read_split(source, split, **options)


def assert_holds(found, photos):
    assert [sample.file.stem for sample in found.samples] == [photo.stem for photo in photos]
    for sample, photo in zip(found.samples, photos, strict=True):
        assert sample.size == photo.size
        rows = np.column_stack([sample.labels, sample.boxes])
        np.testing.assert_allclose(rows, np.reshape(photo.boxes, (-1, 5)), atol=1e-9)


def edit(file, old, new):
    assert old in file.read_text()
    write(file, file.read_text().replace(old, new, 1))


@each_format
def test_one_set_with_every_quirk_loads_to_the_same_boxes(tmp_path, format):
    unchanged = [
        Photo("decimal", (80, 60), [(0, 10.25, 12.5, 30.75, 40.5)]),
        Photo("empty", (40, 40), []),
        Photo("rotated", (48, 96), [(1, 4, 60, 30, 90)], orientation=6),
    ]
    written = Photo("with-strays", (80, 60), [(2, -6, 40, 20, 66), (0, 33, 33, 33, 33)])
    WRITERS[format](tmp_path, train=[*unchanged, written])
    with pytest.warns(LabelWarning, match=r"no area.*\(1\).*(object 2|line 2|annotations\[3\])"):
        found = read(tmp_path)
    assert found.class_names == NAMES
    assert_holds(found, [*unchanged, written._replace(boxes=[(2, 0, 40, 20, 60)])])


@each_format
def test_a_class_missing_from_a_split_shifts_no_number(tmp_path, format):
    WRITERS[format](tmp_path, train=CLEAN[:2], valid=CLEAN[2:])
    assert_holds(read(tmp_path, "val"), CLEAN[2:])
    assert_holds(read(tmp_path, "Validation"), CLEAN[2:])
    with pytest.raises(ValueError, match="no split 'test'; choose one of train, val"):
        read(tmp_path, "test")


@each_format
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_windows_files(tmp_path, format, encoding):
    WRITERS[format](tmp_path, train=CLEAN)
    for file in list(tmp_path.rglob("*.*")):
        if file.suffix != ".jpg":
            text = file.read_text().replace("red", "réd").replace("\n", "\r\n\r\n")
            file.write_bytes(text.encode(encoding))
        file.rename(file.with_suffix(file.suffix.upper()))
        write(file.with_name(f"._{file.name}"), "left by another system")
    found = read(tmp_path)
    assert found.class_names == ["blue", "green", "réd"]
    assert_holds(found, CLEAN)


@each_format
def test_names_that_look_the_same_are_the_same(tmp_path, format):
    WRITERS[format](tmp_path, train=CLEAN)
    for file in tmp_path.rglob("*.*"):
        if file.suffix != ".jpg":
            write(file, file.read_text().replace("red", "rose\u0301\xa0 wine"))
    assert read(tmp_path).class_names == ["blue", "green", "ros\xe9 wine"]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("format", ["voc", "coco"])
def test_labels_made_on_the_unrotated_pixels_are_turned(tmp_path, format, orientation):
    upright = Photo("a", (48, 96), [(2, 4, 60, 30, 90)], orientation)
    mask = Image.new("1", upright.size)
    mask.paste(1, upright.boxes[0][1:])
    stored = mask.transpose(STORED_AS[orientation])
    WRITERS[format](tmp_path, train=[Photo("a", stored.size, [(2, *stored.getbbox())])])
    save_photo(upright, next(tmp_path.rglob("a.jpg")).parent)
    (sample,) = read(tmp_path).samples
    assert sample.boxes.tolist() == [[4, 60, 30, 90]]
    inside = np.array(read_image(sample.file).crop(sample.boxes[0].tolist()))
    np.testing.assert_allclose(inside.mean((0, 1)), COLOURS[2], atol=5)


@pytest.mark.parametrize(
    ("format", "old", "new", "message"),
    [
        ("voc", "<xmin>45<", "<xmin>4x<", r"a\.xml, object 2: <xmin> is '4x'"),
        ("voc", "<xmin>45<", "<xmin>75<", r"a\.xml, object 2: its corners .* are swapped"),
        ("voc", "<ymax>25</ymax>", "", r"a\.xml, object 2: <ymax> is missing"),
        ("voc", "<name>red</name>", "", r"a\.xml, object 2: <name> is missing"),
        ("yolo", "\n2 ", "\n3 ", r"a\.txt, line 2: the class is 3, but classes run from 0 to 2"),
        ("yolo", "\n2 ", "\nred ", r"a\.txt, line 2: the class is 'red'"),
        ("yolo", "\n2 ", "\n2 0.9 ", r"a\.txt, line 2: .* has 6 values"),
        ("yolo", "0.7125", "57", r"a\.txt, line 2: 57 is no fraction"),
        ("yolo", "0.7125", "nan", r"a\.txt, line 2: a coordinate is 'nan'"),
        ("yolo", "0.325", "-0.325", r"a\.txt, line 2: the size .* is negative"),
        ("coco", '"category_id": 90', '"category_id": 9', r"annotations\[1\] \(id 2\): the cat"),
        ("coco", "[44, 5, 26, 20]", "[44, 5]", r'train\.json, annotations\[1\] .*"bbox" is'),
        ("coco", "[44, 5, 26, 20]", "[44, 5, NaN, 20]", r"annotations\[1\] .*not a number"),
        ("coco", '2, "image_id": 5', '2, "image_id": 6', r"annotations\[1\] .*image_id 6"),
    ],
)
def test_an_unusable_label_is_named_and_can_be_skipped(tmp_path, format, old, new, message):
    WRITERS[format](tmp_path, train=CLEAN)
    edit(tmp_path / LABEL_FILE[format], old, new)
    with pytest.raises(ValueError, match=message):
        read(tmp_path)
    with pytest.warns(LabelWarning, match=message):
        found = read(tmp_path, skip_unusable=True)
    assert_holds(found, [CLEAN[0]._replace(boxes=CLEAN[0].boxes[:1]), *CLEAN[1:]])


@pytest.mark.parametrize(
    ("format", "old", "new", "message"),
    [
        ("voc", "</annotation>", "", r"a\.xml is not valid XML \(.*line"),
        ("voc", "<annotation>", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>', "entities"),
        ("voc", "<width>80", "<width>160", r"a\.xml labels an image of 160 x 60, but .* 80 x 60"),
        ("coco", '"width": 80', '"width": 160', r"image 5: it labels an image of 160 x 60"),
        ("coco", '"a.jpg"', '"gone.jpg"', r"image 5: there is no image 'gone.jpg'"),
        ("coco", '"id": 12', '"id": 5', r"images\[1\]: the id 5 is used twice"),
        ("coco", '"images": [', '"images": [,', r"train\.json is not valid JSON: .*line 1"),
        ("coco", '"info": {}', '"info": ' + "[" * 100_000, "nested too deeply"),
        ("coco", '"categories"', '"classes"', 'needs a list of "categories"'),
    ],
    ids=lambda value: value[:20],
)
def test_an_unusable_file_is_named(tmp_path, format, old, new, message):
    WRITERS[format](tmp_path, train=CLEAN)
    edit(tmp_path / LABEL_FILE[format], old, new)
    with pytest.raises(ValueError, match=message):
        read(tmp_path)


@each_format
def test_a_broken_image_is_named_and_can_be_skipped(tmp_path, format):
    file = next(WRITERS[format](tmp_path, train=CLEAN).rglob("b.jpg"))
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(ValueError, match=r"b\.jpg cannot be read"):
        read(tmp_path)
    with pytest.warns(LabelWarning, match=r"b\.jpg"):
        assert_holds(read(tmp_path, skip_unusable=True), CLEAN[::2])


@pytest.mark.parametrize("format", ["voc", "yolo"])
def test_a_misnamed_label_file_is_reported_from_both_sides(tmp_path, format):
    file = WRITERS[format](tmp_path, train=CLEAN, val=[CLEAN[0]._replace(stem="d")])
    file = file / LABEL_FILE[format]
    file.rename(file.with_stem("aa"))
    with pytest.raises(ValueError, match=r"a.jpg has no label file, and .*aa.* has no image"):
        read(tmp_path)
    with pytest.warns(LabelWarning, match="Left out"):
        assert_holds(read(tmp_path, skip_unusable=True), CLEAN[1:])


def test_voc_zero_size_parts_namespaces_and_difficult_objects(tmp_path):
    file = write_voc(tmp_path, train=CLEAN) / LABEL_FILE["voc"]
    edit(file, "<width>80</width><height>60<", "<width>0</width><height>0<")
    edit(file, "<annotation>", '\n<?xml version="1.0"?><annotation xmlns="urn:tool">')
    edit(file, "<name>blue", "<part><name>ear</name><bndbox/></part><name> blue ")
    edit(file, "<difficult>0", "<difficult>1")
    save_photo(CLEAN[0], tmp_path / "SegmentationClass")
    found = read(tmp_path)
    assert_holds(found, CLEAN)
    assert found.samples[0].crowd.tolist() == [True, False]


@pytest.mark.parametrize(
    "line",
    [
        "1 0.5 0.25 0.5 0.25",
        "  1.0\t.5\t2.5e-1\t0.5\t0.25  # checked",
        "1,0.5,0.25,0.5,0.25",
        "1, 0.5, 0.25, 0.5, 0.25",
        "1 0,5 0,25 0,5 0,25",
        "1;0,5;0,25;0,5;0,25",
        "1 0.25 0.125 0.75 0.2 0.5 0.375",
    ],
)
def test_spellings_of_a_yolo_line(tmp_path, line):
    photo = Photo("a", (80, 80), [(1, 20, 10, 60, 30)])
    write(write_yolo(tmp_path, train=[photo]) / LABEL_FILE["yolo"], line)
    assert_holds(read(tmp_path), [photo])


@pytest.mark.parametrize(("suffix", "text"), [(".xml", voc_xml), (".txt", yolo_lines)])
@pytest.mark.parametrize(
    ("images", "labels"),
    [("", ""), ("train", "train"), ("images", "annotations"), ("x/train/Images", "x/train/Labels")],
)
def test_layouts(tmp_path, suffix, text, images, labels):
    for photo in CLEAN:
        save_photo(photo, tmp_path / images)
        write(tmp_path / labels / f"{photo.stem}{suffix}", text(photo))
    found = read(tmp_path)
    assert_holds(found, CLEAN)
    assert found.class_count == 3


def test_yolo_names_from_a_text_file(tmp_path):
    (write_yolo(tmp_path, train=CLEAN) / "data.yaml").unlink()
    assert read(tmp_path).class_names is None
    write(tmp_path / "labels/train/classes.txt", "one\ntraffic light\nthree\nunused\n\n")
    assert read(tmp_path).class_names == ["one", "traffic light", "three", "unused"]


def test_yolo_configurations(tmp_path):
    file = write_yolo(tmp_path, train=CLEAN) / "data.yaml"
    write(tmp_path / "some.txt", "./images/train/c.jpg\nimages\\train\\a.jpg\n")
    names = "names:\n  1: no\n  0: 007\n  2: on\n"
    write(file, f"path: /elsewhere\ntrain: ../images/train\nval: [some.txt]\ntest:\n{names}")
    assert_holds(read(file), CLEAN)
    assert_holds(read(tmp_path, "val"), CLEAN[::-2])
    assert read(file).class_names == ["007", "no", "on"]
    for text, error, message in [
        (f"train: gone\n{names}", FileNotFoundError, "`train` is 'gone'"),
        ("names: [a, b, a]", ValueError, "'a' appears twice"),
        ("names: {1: a, 2: b}", ValueError, "numbered from 0"),
        ("names: [a, '', c]", ValueError, "class 1 has no name"),
        ("nc: 4\nnames: [a, b, c]", ValueError, "`nc` is 4, but `names` lists 3"),
        ("names: [a", ValueError, "not valid YAML"),
    ]:
        with pytest.raises(error, match=message):
            read(write(file, text))


def test_coco_files_beside_their_images_with_equal_names_in_two_splits(tmp_path):
    other = [photo._replace(stem=stem) for photo, stem in zip(CLEAN, "bca", strict=True)]
    for split, photos in [("train", CLEAN), ("valid", other)]:
        content = coco_content(photos)
        content["images"].reverse()
        content["annotations"][0]["image_id"] = "5"
        write(tmp_path / split / "_annotations.coco.json", json.dumps(content))
        for photo in photos:
            save_photo(photo, tmp_path / split)
    assert_holds(read(tmp_path, "val"), other)
    assert_holds(read(tmp_path / "train/_annotations.coco.json"), CLEAN)
    assert read(tmp_path).category_ids == CATEGORY_IDS


def test_several_formats_in_one_folder_need_a_choice(tmp_path):
    write_coco(write_yolo(tmp_path, train=CLEAN), val=CLEAN[:1])
    with pytest.raises(ValueError, match=r"several formats \(yolo, coco\)"):
        read(tmp_path)
    assert_holds(read(tmp_path, format="coco"), CLEAN[:1])


def test_no_labels_and_oversized_files(tmp_path):
    file = write_voc(tmp_path, train=CLEAN) / LABEL_FILE["voc"]
    with pytest.raises(ValueError, match=r"a\.xml is over the limit"):
        folders.read_label_text(file, limit=limits.LABEL_FILE_BYTES._replace(most=10))
    shutil.rmtree(file.parent)
    with pytest.raises(ValueError, match="holds no detection labels"):
        read(tmp_path)
    with pytest.raises(FileNotFoundError, match="no data at"):
        read(tmp_path / "gone")


def count_boxes(*splits):
    return sum(len(sample.labels) for found in splits for sample in found.samples)


def test_bccd(shared_data):
    with pytest.warns(LabelWarning, match=r"BloodImage_003(38|43)\.xml, object"):
        splits = [read(shared_data("bccd"), split) for split in ("train", "val", "test")]
    assert [len(found.samples) for found in splits] == [205, 87, 72]
    assert splits[0].class_names == ["Platelets", "RBC", "WBC"]
    assert count_boxes(*splits) == 4888 - 2


def test_real_yolo_files(shared_data):
    with pytest.warns(LabelWarning, match=r"no label file.*000000000508\.jpg"):
        splits = [read(shared_data("coco_yolo"), split) for split in ("train", "val2017")]
    assert [(len(found.samples), count_boxes(found)) for found in splits] == [(15, 59), (6, 44)]
    assert splits[0].class_names[9] == "traffic light"


def test_real_coco_file(shared_data):
    found = read(shared_data("coco_json"))
    assert (len(found.samples), count_boxes(found), found.class_count) == (20, 110, 80)
    assert [s.image_id for s in found.samples if not len(s.labels)] == [58636, 226111]
    assert [s.image_id for s in found.samples if s.crowd.any()] == [329323]
    assert found.category_ids[-1] == 90
