"""Input past a limit is refused by name, and below it the readers' work follows the input."""

import io
import json
import sys
import tarfile
import tracemalloc
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from ipukeras.applications import Bert, YOLOv4P5
from ipukeras.applications.common import limits
from ipukeras.applications.common.columns import Unlabelled
from ipukeras.applications.common.image_finder import ImageFinder
from ipukeras.applications.common.images import list_images
from ipukeras.applications.image.data.locate import open_source
from tests.applications.yolo.datasets import CLEAN, NAMES, WRITERS, write

pytestmark = pytest.mark.usefixtures("in_own_folder")


def keys(count):
    return {f"key{number}": 1 for number in range(count)}


ROW = {"text": "a b", "label": "c"}
TABLES = {
    "wide.csv": (",".join(ROW | keys(20_000)) + "\na b,c" * 900, "16,384 columns"),
    "short.csv": (",".join(ROW | keys(9000)) + "\na b,c" * 3000, "cells that its rows lack"),
    "sparse.jsonl": (json.dumps(keys(990)) + json.dumps(ROW) * 9000, "cells that its rows lack"),
    "lists.json": (json.dumps([["a"] * 20_000, *[["a b", "c"]] * 900]), "16,384 columns"),
    "deep.jsonl": ('{"text": "a", "label": "b", "c": ' + "[" * 200 + "]" * 200 + "}", "100 levels"),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_past_a_limit_is_refused_before_it_takes_memory(name):
    file, read = write(Path(name), TABLES[name][0]), Bert.read
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{name}.* over the limit.*{TABLES[name][1]}"):
            read(file)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("categorical", [False, True])
def test_parquet_is_measured_with_its_repeats_unfolded(monkeypatch, categorical):
    def read(texts):
        column = pyarrow.array(texts)
        table = {"text": column.dictionary_encode() if categorical else column, "label": texts}
        parquet.write_table(pyarrow.table(table), "a.parquet")
        return Bert.read("a.parquet").texts

    monkeypatch.setattr(limits, "FILE_BYTES", limits.FILE_BYTES._replace(most=2**20))
    assert read(texts := [f"text {n}" for n in range(5000)]) == texts
    with pytest.raises(ValueError, match=r"a\.parquet.* more than 1 MiB"):
        read(["a" * 700] * 1000)


@pytest.mark.parametrize(
    ("format", "name", "text", "message"),
    [
        ("yolo", "data.yaml", "names: [a]\nb:\n" + "- 1\n" * 300_000, "1 MiB"),
        ("yolo", "data.yaml", "names: " + "[" * 101 + "]" * 101, "100 levels"),
        ("yolo", "data.yaml", "a: &a b\nnames: [" + "*a, " * 101 + "]", "100 aliases"),
        ("yolo", "data.yaml", "names: {0: a, 1: b, 2: c, 2: d}", "'2' appears twice"),
        ("yolo", "mine.yaml", "train: images/train\nnames: [a", "several data sets"),
        ("voc", "Annotations/a.xml", "<annotation>" + "<a>" * 100, "100 levels"),
        ("voc", "Annotations/a.xml", "<!DOCTYPE a [<!ATTLIST a b CDATA 'c'>]><a/>", "attributes"),
    ],
    ids=lambda value: value[:20],
)
def test_label_files_past_a_limit_or_in_doubt_are_refused(format, name, text, message):
    write(WRITERS[format](Path("data"), train=CLEAN) / name, text)
    with pytest.raises(ValueError, match=message) as caught:
        YOLOv4P5.classes_in("data")
    assert name in str(caught.value)


@pytest.mark.parametrize("format", WRITERS)
def test_other_programs_files_beside_a_data_set_are_passed_over(format):
    root = WRITERS[format](Path("data"), train=CLEAN)
    write(root / "two.yaml", "a: 1\n---\nspec:\n  names: [b]\n")
    write(root / "empty.yml", "")
    write(root / "template.yaml", "{{ if .a }}\n\tb: [")
    write(root / "large.yaml", "- 1\n" * 300_000)
    write(root / "team.yaml", "names: [Ann, Bo]\n")
    write(root / "folder.yaml/a", "")
    write(root / "pod.json", '{"metadata": {"annotations": {}}}')
    (root / "binary.yaml").write_bytes(b"\x1f\x8b\0\xff")
    assert YOLOv4P5.classes_in(root) == NAMES


def test_an_archive_is_refused_by_all_that_it_unpacks_to(monkeypatch):
    monkeypatch.setattr(limits, "ARCHIVE_BYTES", limits.ARCHIVE_BYTES._replace(most=2**20))
    with tarfile.open("a.tgz", "w:gz") as archive:
        for name in ("other", "test_batch.bin"):
            member = tarfile.TarInfo(name)
            member.size = 200 * 3073
            archive.addfile(member, io.BytesIO(bytes(member.size)))
    with pytest.raises(ValueError, match=r"a\.tgz is over the limit"):
        open_source("a.tgz").read("test", None)


def test_folders_that_link_to_each_other_are_refused():
    for level in range(30):
        Path(f"{level}").mkdir()
        for name in "ab":
            Path(f"{level}/{name}").symlink_to(f"../{level + 1}")
    with pytest.raises(ValueError, match="Remove the links"):
        list_images(Path("0"))


@pytest.mark.parametrize("form", ["p{}/scan.png", "C:\\x\\P{}\\scan", "p{}/other/Scan.png"])
def test_finding_images_of_one_name_takes_calls_in_step_with_their_number(form):
    def calls(count):
        below = "other/" if "other" in form else ""
        images, events = [Path(f"data/p{n}/{below}scan.png") for n in range(count)], []
        earlier = sys.getprofile()
        sys.setprofile(lambda *_: events.append(None))
        try:
            find = ImageFinder(images, Path("data/a.csv"), "train")
            assert [find(form.format(n)) for n in range(count)] == images
        finally:
            sys.setprofile(earlier)
        return len(events)

    assert calls(200) < 5 * calls(50)


def test_voc_lists_tell_images_of_one_name_apart():
    for folder, photo in zip("xy", CLEAN, strict=False):
        WRITERS["voc"](Path(folder), train=[photo._replace(stem="a")])
        for kind, suffix in (("JPEGImages", "jpg"), ("Annotations", "xml")):
            Path(f"data/{kind}/{folder}").mkdir(parents=True)
            Path(f"{folder}/{kind}/a.{suffix}").rename(f"data/{kind}/{folder}/a.{suffix}")
    write(Path("data/ImageSets/Main/train.txt"), "x/a\n")
    data = YOLOv4P5(classes=NAMES, variant="nano").load_data("data")
    assert [sample.size for sample in data.samples] == [CLEAN[0].size]


def test_bytes_that_are_no_text_are_refused_only_where_they_are_needed():
    table = pyarrow.table({"text": ["caf\xe9".encode("cp1252")], "note": ["a"], "label": [b"b"]})
    parquet.write_table(table, "a.parquet")
    with pytest.raises(ValueError, match=r"a\.parquet, record 1: column 'text' .* bytes"):
        Bert.read("a.parquet")
    assert Bert.read("a.parquet", encoding="cp1252").texts == ["caf\xe9"]
    assert Bert.read("a.parquet", text_columns="note").labels == ["b"]


def test_a_parquet_test_split_with_class_names_has_no_labels():
    notes = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["a", "b"]}}}})}
    parquet.write_table(pyarrow.table({"text": ["a"], "label": [-1]}, metadata=notes), "a.parquet")
    with pytest.raises(Unlabelled):
        Bert.read("a.parquet")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", ",text,label,id\na b,1,7\nc d,2,8\n", "over the wrong columns"),
        ("a.csv", 'text,label\na,980\nb,"1,250"\n', "line 3: .* thousands separator"),
        ("a.csv", "text;label\na;980\nb;1.250\n", "line 3: .* thousands separator"),
        ("a.jsonl", '{"text": "a", "label": 1, "Label": 2}', "both named"),
        ("a.json", "[[]]", "has no rows"),
    ],
)
def test_a_table_without_one_clear_reading_is_refused(name, text, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        Bert.read(write(Path(name), text), "regression")


@pytest.mark.parametrize("labels", [["5.000", "3.800"], ["0,125", "1,250"], ["2", "1.125"]])
def test_fractions_of_three_digits_are_read(labels):
    file = write(Path("a.csv"), "text;label\n" + "".join(f"a;{label}\n" for label in labels))
    assert Bert.read(file, "regression").labels == [float(n.replace(",", ".")) for n in labels]


def test_a_record_may_have_a_list_called_data_or_test():
    records = [ROW | {"data": [{"text": "no", "label": "no"}]}, ROW | {"test": [1]}]
    file = write(Path("a.jsonl"), "\n".join(map(json.dumps, records)))
    assert Bert.read(file).texts == ["a b", "a b"]
