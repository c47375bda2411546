import csv
import io
import json
import random

import pytest

from ipukeras.applications.bert.data import sources
from ipukeras.applications.bert.data.text_tables import read_texts
from ipukeras.applications.bert.data.texts import Texts

ROWS = [
    ("Where is my card, please?", "card"),
    ('They said "no"; why?', "refund"),
    ("Café costs €5\nand more", "card"),
    ("I want it back", "refund"),
    ("NA", "card"),
    ("It was sent twice", "refund"),
]
GUESSES = pytest.mark.filterwarnings("ignore:.*(taking the text|Windows-1252)")


def table(rows=ROWS, header=("text", "label"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(filter(None, [header, *rows]))
    return text.getvalue()


def read(tmp_path, content, name="data.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_texts(tmp_path / name, **options)


def pairs(texts):
    return list(zip(texts.texts, texts.labels, strict=True))


SAVED = {
    "clean": table(),
    "bom": table().encode("utf-8-sig"),
    "utf-16": table().encode("utf-16"),
    "utf-16 without a mark": table().encode("utf-16-be"),
    "windows": table().encode("cp1252"),
    "crlf": table().replace("\n", "\r\n"),
    "cr": table().replace("\n", "\r"),
    "semicolons": table(delimiter=";"),
    "excel's unicode text": table(delimiter="\t").encode("utf-16"),
    "bars": table(delimiter="|"),
    "separator line": "sep=;\n" + table(delimiter=";"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "title": "Support tickets\nExported, by me\n\n" + table(),
    "padded title": "Support tickets,\n,\n" + table(header=("Anfrage", "Art")),
    "empty rows": table([ROWS[0], ("", ""), *ROWS[1:]]) + "\n\n , \n",
    "no header": table(header=None),
    "no header, label first": table([row[::-1] for row in ROWS], header=None),
    "other case": table(header=(" TEXT ", "Label")),
    "other names": table(header=("utterance", "Intent")),
    "unknown names": table(header=("Anfrage", "Art")),
    "index column": table([(i, *row) for i, row in enumerate(ROWS)], ("", "Frage", "Art")),
    "extra columns": table([(*row, "x y", "") for row in ROWS], ("text", "label", "note", "")),
    "joined files": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "json lines": "\n\n".join(json.dumps({"Text": t, "label": c}) for t, c in ROWS),
    "json array": json.dumps([{"label": c, "text": t, "tags": []} for t, c in ROWS], indent=1),
}


@GUESSES
@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    assert pairs(read(tmp_path, SAVED[form], "DATA.CSV")) == ROWS


@GUESSES
@pytest.mark.parametrize("form", SAVED)
def test_labels_are_left_out_for_prediction(tmp_path, form):
    texts = read(tmp_path, SAVED[form], labelled=False)
    assert (texts.texts, texts.labels) == ([text for text, _ in ROWS], None)


def test_random_tables_survive_writing_and_reading(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        texts = ["".join(rng.choices("ab ,;\t|\"'\né", k=rng.randint(0, 9))) for _ in range(7)]
        rows = [(f"x{text}y", rng.choice("pq")) for text in texts]
        assert pairs(read(tmp_path, table(rows, delimiter=rng.choice(",;\t|")))) == rows


def test_guesses_are_announced(tmp_path):
    with pytest.warns(UserWarning, match="text from column 1 and the label from column 2"):
        read(tmp_path, SAVED["no header"])


@pytest.mark.parametrize("other", ["Yes", "\uff59\uff45\uff53"])
def test_two_spellings_of_a_label_are_refused(tmp_path, other):
    with pytest.raises(ValueError, match=f"line 3: the labels '{other}' and 'yes' differ only"):
        read(tmp_path, f"text,label\na,yes\nb,{other}\n")


def test_quotation_marks_in_an_unquoted_tsv_swallow_no_rows(tmp_path):
    rows = [('"it begins', "a"), ("middle", "b"), ('it ends"', "a")]
    content = "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows)
    assert pairs(read(tmp_path, content, "data.tsv")) == rows


@GUESSES
@pytest.mark.parametrize("header", [("premise", "hypothesis", "label"), None])
def test_sentence_pairs(tmp_path, header):
    rows = [(f"first one {i}", f"second one {i}", "yes" if i % 2 else "no") for i in range(6)]
    assert pairs(read(tmp_path, table(rows, header))) == [(row[:2], row[2]) for row in rows]


def test_options_settle_what_cannot_be_guessed(tmp_path):
    content = table([("да", "b c", "d", "e"), ("нет", "f g", "h", "i")], "wxyz").encode("cp1251")
    texts = read(tmp_path, content, text_columns=["X", 1], label_column="z", encoding="cp1251")
    assert pairs(texts) == [(("b c", "да"), "e"), (("f g", "нет"), "i")]
    texts = read(tmp_path, "hi,a\nho,b\n", text_columns=1, label_column=2, header=False)
    assert pairs(texts) == [("hi", "a"), ("ho", "b")]


def test_a_text_file_holds_one_text_a_line(tmp_path):
    texts = read(tmp_path, 'one,\xa0two\r\n\r\n"three, four\r\n', "new.txt", labelled=False)
    assert texts.texts == ["one, two", '"three, four']


def test_numbers_as_labels_have_one_spelling_and_sort_by_value(tmp_path):
    texts = read(tmp_path, "text,label\na,10\nb,2.0\nc,2\nd,1.00E+01\ne,\uff12\n")
    assert (texts.classes, texts.class_indices(texts.classes)) == (["2", "10"], [1, 0, 0, 1, 0])


def test_labels_find_a_checkpoints_classes_by_name_or_number():
    texts = Texts(list("abc"), ["positive", "NEGATIVE", 1])
    assert texts.class_indices(["NEGATIVE", "POSITIVE"]) == [1, 0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("text,label\n", "header but no rows"),
        ("text,label\na,x\nb,\n", "line 3: column 'label' is empty"),
        ("text,label\na,x\n,y\n", "line 3: column 'text' is empty"),
        ("text,label\na,x\nb, c,y\nd,x\n", "line 3: has 3 cells"),
        ('text,label\na,x\n"b,y\nc,x\n', "line 3: cannot split"),
        ("text,label,Label\na,x,y\n", "both named"),
        ("text\nsome words\n", "which column holds the labels"),
        ("text,p,q\n" + "a b,x,1\nc d,y,2\n" * 2, "which column holds the labels"),
        ('{"text": "a", "label": ["x", "y"]}', "line 1: has 2 labels"),
        ('{"text": "a", "label": 1}\n{"text": "b", "label": }', "line 2, column 24"),
        ('{"text": "a", "label": 1}\n[3]', "expected an object"),
        ('{"text": ' + "[" * 200_000, "nested too deeply"),
        (b"PK\x03\x04....", "spreadsheet"),
        ("text,label\néé,x\n".encode() + b"\xe9,y\n", "is not Unicode or Windows-1252"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_faults_name_the_file_and_the_place(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"data.csv.*{message}"):
        read(tmp_path, content)


def test_an_unknown_label_is_reported_by_line(tmp_path):
    with pytest.raises(ValueError, match=r"data.csv, line 3: the label 'refund' is not among"):
        read(tmp_path, table()).class_indices(["card", "other"])


def test_rows_sorted_by_class_are_held_out_from_all_over():
    labels = ["a"] * 60 + ["b"] * 30 + ["c"] * 9 + ["rare"]
    kept, held = Texts([str(i) for i in range(100)], labels).split(0.1)
    assert {"a", "b"} <= set(held.labels) and kept.classes == ["a", "b", "c", "rare"]
    assert sorted(map(int, kept.texts + held.texts)) == list(range(100))
    assert [labels[int(text)] for text in held.texts] == held.labels


def test_splits_are_found_in_a_folder(tmp_path):
    for name in ("Train.CSV", "dev-set.tsv", "._train.csv", "~$train.csv"):
        (tmp_path / name).write_text(f"text,label\n{name},x\n")
    assert sources.read(tmp_path).texts == ["Train.CSV"]
    assert sources.read(tmp_path, split="val").texts == ["dev-set.tsv"]
    with pytest.raises(FileNotFoundError, match=r"no file for the split 'test'.*Train.CSV"):
        sources.read(tmp_path, split="test")


def test_banking77(shared_data):
    folder = shared_data("banking77")
    with open(folder / "train.csv", newline="", encoding="utf-8") as file:
        expected = [(text.split(), label) for text, label in list(csv.reader(file))[1:]]
    texts = sources.read(folder)
    assert [(text.split(), label) for text, label in pairs(texts)] == expected
    assert len(texts.split(0.05)[0].classes) == len(texts.classes) == 77


def test_a_dash_is_a_class_except_in_snlis_column(tmp_path):
    with pytest.raises(ValueError, match="line 4: the label '-' stands for none"):
        read(tmp_path, "text,gold_label\na,yes\nb,no\nc,-\n")
    assert read(tmp_path, "text,label\na,yes\nb,no\nc,?\n").classes == ["?", "no", "yes"]
    assert read(tmp_path, "text,label\na,+\nb,0\nc,-\n").classes == ["+", "-", "0"]
