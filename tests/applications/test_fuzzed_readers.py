"""What is written is read back, and a damaged file is read rightly or refused by its name."""

import csv
import io
import json
import tarfile
import tempfile
import warnings
from pathlib import Path
from xml.sax.saxutils import escape

import pyarrow
import pytest
import yaml
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet

from ipukeras import poptorch
from ipukeras.applications.bert.data import sources as text_sources
from ipukeras.applications.common.columns import _TOTALS, normalised_name
from ipukeras.applications.common.images import read_image
from ipukeras.applications.common.labels import class_key, label_name
from ipukeras.applications.image.data.locate import open_source
from ipukeras.applications.yolo.data import sources as box_sources
from tests.applications.yolo import datasets

ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
LETTERS = st.characters(categories=["L", "N", "P", "S"])
TEXTS = st.text(LETTERS | st.sampled_from(" ,;|\t\n\"'\\#"), min_size=1, max_size=12)
TEXTS = TEXTS.map(str.strip).filter(bool)
NAMES = st.lists(
    st.text(LETTERS, min_size=1, max_size=5).map(label_name).filter(lambda name: name != "-1"),
    min_size=2,
    max_size=4,
    unique_by=class_key,
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)
SCRAPS = st.binary(max_size=3) | st.sampled_from(
    [
        *(bytes([each]) for each in b"\"',;|\t\n\r []{}<>&*:#-.0\0\\"),
        *(b"null", b"1e999", b"9" * 5000, b"\\ud800", b"\xef\xbb\xbf", b"[" * 2000, b'sep="\n'),
    ]
)


@pytest.fixture(params=[25, pytest.param(1000, marks=pytest.mark.slow)])
def fuzz(request):
    """Returns a function that runs `check(draw, folder)` on seeded draws."""

    def run(check):
        @settings(
            max_examples=request.param,
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(st.data())
        def each(data):
            with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
                check(data.draw, Path(folder))

        each()

    return run


def write_table(file, records, encoding="utf-8", **options):
    if file.suffix == ".parquet":
        table = pyarrow.Table.from_pylist(records)
        parquet.write_table(table, file, write_page_checksum=True, **options)
        return file
    text = io.StringIO()
    if file.suffix == ".json":
        json.dump({"data": records}, text, indent=1, **options)
    elif file.suffix == ".jsonl":
        text.writelines(json.dumps(record, **options) + "\n" for record in records)
    else:
        csv.writer(text, **options).writerows([list(records[0]), *(r.values() for r in records)])
    file.write_bytes(text.getvalue().encode(encoding))
    return file


def table_options(draw, suffix):
    if suffix == "parquet":
        return {"row_group_size": draw(st.integers(1, 9))}
    if suffix != "csv":
        return {"encoding": draw(ENCODINGS), "ensure_ascii": draw(st.booleans())}
    return {
        "encoding": draw(ENCODINGS),
        "delimiter": draw(st.sampled_from(",;|\t")),
        "lineterminator": draw(st.sampled_from(["\n", "\r\n"])),
        "quoting": draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    }


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet"])
def test_a_table_is_read_back(fuzz, suffix):
    def check(draw, folder):
        columns = draw(st.permutations(["text", "label", "note"]))
        values = {"text": TEXTS, "label": st.sampled_from(draw(NAMES)), "note": TEXTS}
        rows = draw(st.lists(st.fixed_dictionaries(values), min_size=1, max_size=6))
        # A last row that may be a spreadsheet's total is refused on purpose.
        assume(not any(normalised_name(cell) in _TOTALS for cell in rows[-1].values()))
        as_bytes = suffix == "parquet" and draw(st.booleans())
        records = [{c: row[c].encode() if as_bytes else row[c] for c in columns} for row in rows]
        file = write_table(folder / f"a.{suffix}", records, **table_options(draw, suffix))
        found = text_sources.read(file)
        assert found.texts == [row["text"] for row in rows]
        assert found.labels == [row["label"] for row in rows]

    fuzz(check)


@pytest.mark.parametrize("suffix", ["conll", "jsonl", "parquet"])
def test_tagged_words_are_read_back(fuzz, suffix):
    def check(draw, folder):
        words = st.text(LETTERS | st.sampled_from('#="{['), min_size=1, max_size=4)
        pairs = st.tuples(words, st.sampled_from(["O", "B-x", "I-x"]))
        rows = draw(st.lists(st.lists(pairs, min_size=1, max_size=4), min_size=1, max_size=3))
        records = [{"tokens": [w for w, _ in row], "tags": [t for _, t in row]} for row in rows]
        file = folder / f"a.{suffix}"
        if suffix == "conll":
            gap = draw(st.sampled_from(" \t"))
            text = "\n".join("".join(f"{word}{gap}{tag}\n" for word, tag in row) for row in rows)
            file.write_text(text, draw(ENCODINGS))
        else:
            write_table(file, records, **table_options(draw, suffix))
        found = text_sources.read(file, "token-classification")
        assert found.words == [record["tokens"] for record in records]
        assert found.tags == [record["tags"] for record in records]

    fuzz(check)


@pytest.mark.parametrize("format", datasets.WRITERS)
def test_boxes_are_read_back(fuzz, format, monkeypatch):
    def check(draw, folder):
        names = draw(NAMES)[:3]
        starts, ends = st.integers(0, 7), st.integers(9, 16)
        box = st.tuples(st.integers(0, len(names) - 1), starts, starts, ends, ends)
        boxes = draw(st.lists(box, min_size=1, max_size=4))
        padded = [*names, "unused"][:3]
        monkeypatch.setattr(
            datasets, "NAMES", [*map(escape, padded)] if format == "voc" else padded
        )
        datasets.WRITERS[format](folder, train=[datasets.Photo("a", (16, 16), boxes)])
        if format == "yolo":
            text = yaml.dump({"names": names}, allow_unicode=draw(st.booleans()))
            (folder / "data.yaml").write_text(text, draw(ENCODINGS))
        assert read_boxes(folder) == [[(names[label], *corners) for label, *corners in boxes]]

    fuzz(check)


def read_boxes(folder):
    source = box_sources.recognise(folder)
    found = box_sources.read_split(source, box_sources.choose_split(source, None, ["train"]))
    names = found.class_names or range(found.class_count)
    return [
        [(names[n], *box) for n, box in zip(s.labels, s.boxes.round(6).tolist(), strict=True)]
        for s in found.samples
    ]


ROWS = [{"text": f"row, {n}", "label": "ab"[n % 2], "file": f"{n}.png"} for n in range(6)]
TAGGED = [{"tokens": ["a", f"b{n}"], "tags": ["O", "B-x"]} for n in range(3)]
ANSWERS = [{"text": "cat", "answer_start": 2}]
QUESTIONS = [{"id": n, "question": "Who?", "context": "A cat.", "answers": ANSWERS} for n in "pq"]


def damaged_case(name, folder):
    """Writes a sound file. Returns it, and a function that reads its rows as a list."""
    kind, _, file_name = name.partition(" ")
    file = folder / file_name
    if kind in datasets.WRITERS:
        datasets.WRITERS[kind](folder, train=datasets.CLEAN[:2])
        return file, lambda: [box for boxes in read_boxes(folder) for box in boxes]
    if kind == "images":
        for row in ROWS:
            Image.new("L", (1, 1)).save(folder / row["file"])
        return write_table(file, ROWS), lambda: open_source(file).read("all", None).pictures
    if kind == "picture":
        Image.linear_gradient("L").resize((9, 9)).convert("RGB").save(file)
        return file, lambda: [read_image(file).mode]
    if kind == "archive":
        with tarfile.open(file, "w:gz") as archive:
            member = tarfile.TarInfo("test_batch.bin")
            member.size = 3073
            archive.addfile(member, io.BytesIO((bytes(range(256)) * 13)[:3073]))
        return file, lambda: open_source(file).read("test", None).pictures.tolist()
    if kind == "options":
        file.write_text(
            "deviceIterations(2 * 2)\nPrecision.setPartialsType(torch.half)\n"
            'setAvailableMemoryProportion({"IPU0": 0.5})\n'
            'setExecutionStrategy(poptorch.ShardedExecution(poptorch.Stage("a"), "b"))\n'
        )
        return file, lambda: [poptorch.Options().loadFromFile(str(file))]
    if file.suffix == ".conll":
        file.write_text("".join(f"a{n} O\nb{n} B-x\n\n" for n in range(3)))
    else:
        write_table(file, {"texts": ROWS, "tags": TAGGED, "questions": QUESTIONS}[kind])

    def read():
        if kind == "questions":
            return text_sources.read(file, "question-answering").questions
        if kind == "texts" and (found := text_sources.read_for_any_task(file, None)):
            return list(zip(found.texts, found.labels, strict=True))
        found = text_sources.read(file, "token-classification")
        return list(zip(found.words, found.tags, strict=True))

    return file, read


def outcome(read, file, folder):
    """Returns the rows, or None for a refusal. Detection data may blame another of its files."""
    try:
        return read()
    except (ValueError, OSError) as error:
        has_images = any(folder.glob("*/**/*.jpg"))
        assert file.name in str(error) or (has_images and str(folder) in str(error))
        return None


JSON_CASES = [
    *("texts a.json", "tags a.json", "questions a.json", "images a.json"),
    "coco annotations/instances_train.json",
]
WITH_CHECKSUMS = ["texts a.parquet", "tags a.parquet", "archive a.tar.gz"]
CASES = [
    *("texts a.csv", "texts a.jsonl", "tags a.conll", "images a.csv", "options a.conf"),
    *("voc Annotations/a.xml", "voc ImageSets/Main/train.txt"),
    *("yolo labels/train/a.txt", "yolo data.yaml"),
    *("picture a.png", "picture a.jpg", "picture a.tif"),
]


@pytest.mark.parametrize("case", CASES + JSON_CASES + WITH_CHECKSUMS)
def test_damaged_bytes_spoil_no_other_rows_or_are_refused_by_name(fuzz, case, tmp_path):
    file, read = damaged_case(case, tmp_path)
    whole, clean = file.read_bytes(), read()

    def check(draw, _):
        start = draw(st.integers(0, len(whole)))
        file.write_bytes(whole[:start] + draw(SCRAPS) + whole[start + draw(st.integers(0, 3)) :])
        if (found := outcome(read, file, tmp_path)) is None:
            return
        if file.suffix == ".csv" and start < whole.index(b"\n"):
            return  # With other names over its columns, it is another sound table.
        if case in WITH_CHECKSUMS:
            assert found == clean
        elif case.startswith(("texts", "tags", "questions", "images", "voc Ann", "yolo lab")):
            # Three bytes can touch two rows.
            assert sum(row not in found for row in clean) <= 2

    fuzz(check)


@pytest.mark.parametrize("case", JSON_CASES)
def test_any_value_in_any_place_is_read_or_refused_by_name(fuzz, case, tmp_path):
    file, read = damaged_case(case, tmp_path)
    whole = file.read_bytes()

    def changed(draw, value):
        if not isinstance(value, list | dict) or not value or not draw(st.integers(0, 5)):
            return draw(JSON)
        key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value[key] = changed(draw, value[key])
        return value

    def check(draw, _):
        file.write_text(json.dumps(changed(draw, json.loads(whole))))
        assert outcome(read, file, tmp_path) != [] or case.startswith("coco")  # may have no boxes

    fuzz(check)
