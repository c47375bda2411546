"""Regression, several labels and tags; and tables that could be read in the wrong way."""

import csv
import json
import random
from pathlib import Path

import pandas as pd
import pytest
import transformers

from ipukeras.applications import Bert
from ipukeras.applications.bert import answering, tagging
from ipukeras.applications.bert.data import sources
from ipukeras.applications.bert.data.text_tables import read_texts
from tests.applications.bert import samples

QUICK = "--output out --batch-size 8 --lr 3e-3 --weights"
pytestmark = pytest.mark.filterwarnings("ignore:.*(taking the text|Left out)")


def table(file):
    return list(csv.DictReader(Path(file).read_text("utf-8-sig").splitlines()))


def test_regression_learns_targets_of_any_scale(ipukeras, checkpoint):
    prices = {"red": 250_000.5, "green": 100_000.25, "blue": 400_000.0}
    texts, labels = samples.labelled_texts(120)
    pd.DataFrame({"text": texts, "label": map(prices.get, labels)}).to_parquet("train.parquet")
    assert (
        ipukeras(f"bert train --data train.parquet --epochs 6 {QUICK} {checkpoint}").r2_score > 0.95
    )
    ipukeras("bert export --checkpoint out --output folder")
    Path("new.txt").write_text("the red house\n")
    (ours,) = ipukeras("bert predict --weights folder --data new.txt").predictions
    (theirs,) = transformers.pipeline("text-classification", "folder", device="cpu")(
        "the red house", function_to_apply="none"
    )
    assert (
        ours["value"] == pytest.approx(theirs["score"], rel=1e-4) == pytest.approx(250_000, rel=0.1)
    )


def test_several_labels_to_a_text(ipukeras, checkpoint):
    rng = random.Random(0)
    labels = [rng.sample(samples.COLOURS, rng.randint(0, 2)) for _ in range(160)]
    rows = [{"text": samples.sentence(rng, *each), "label": each} for each in labels]
    Path("train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert ipukeras(f"bert train --data train.jsonl --epochs 8 {QUICK} {checkpoint}").f1_score == 1
    Path("new.jsonl").write_text('{"id": 7, "text": "the red old blue house"}')
    (found,) = ipukeras("bert predict --checkpoint out --data new.jsonl").predictions
    assert (found["id"], sorted(found["labels"])) == (7, ["blue", "red"])


def test_tags_from_conll_to_entities(ipukeras, checkpoint):
    rng, lines = random.Random(0), ["-DOCSTART- -X- O", ""]
    for _ in range(120):
        words = [
            f"{word} X O" for word in rng.choices([*samples.FILLERS, "zq"], k=rng.randint(2, 9))
        ]
        words.insert(rng.randrange(3), f"{rng.choice(samples.COLOURS)} X B-pet\nfox X I-pet")
        lines += [*words, ""]
    Path("train.txt").write_text("\n".join(lines))
    assert ipukeras(f"bert train --data train.txt --epochs 4 {QUICK} {checkpoint}").f1 == 1
    # Longer than the model's 64 positions, and with words of several tokens.
    Path("new.txt").write_text("the zq red fox " * 20)
    (found,) = ipukeras("bert predict --checkpoint out --data new.txt --max-length 12").predictions
    assert [(each["text"], each["start"]) for each in found["entities"]] == [
        ("red fox", 2 + 4 * n) for n in range(20)
    ]
    assert [row["class"] for row in table("out/report/classes.csv")] == ["pet"]


def test_a_pretrained_tagger_finds_what_transformers_finds(hub_model):
    name, text = hub_model("dslim/bert-base-NER"), "Ada Lovelace left London, for Siemens."
    (found,) = Bert("token-classification", name).tag([text])
    theirs = transformers.pipeline("ner", name, aggregation_strategy="first", device="cpu")(text)
    assert (
        [(e["text"], e["type"]) for e in found["entities"]]
        == [(e["word"], e["entity_group"]) for e in theirs]
        != []
    )


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-a I-a O I-a B-a I-b", [("a", 0, 2), ("a", 3, 4), ("a", 4, 5), ("b", 5, 6)]),
        ("S-a B-a E-a I-a", [("a", 0, 1), ("a", 1, 3), ("a", 3, 4)]),
        ("NOUN NOUN", [("NOUN", 0, 1), ("NOUN", 1, 2)]),
    ],
)
def test_entities_follow_conlls_rule(tags, expected):
    assert tagging.entities(tags.split()) == expected


def test_a_model_remembers_its_columns_and_predicts_a_line_for_each_row(ipukeras, checkpoint):
    rows = zip(*samples.labelled_texts(90), strict=True)
    lines = ["title,words,label", *(f"item,{text},{label}" for text, label in rows)]
    Path("train.csv").write_text("\n".join(lines))
    trained = ipukeras(
        f"bert train --data train.csv --text-columns words --epochs 8 {QUICK} {checkpoint}"
    )
    assert "column 'words'" in trained.notes and "'red' (30)" in trained.notes
    scored = ipukeras("bert evaluate --checkpoint out --data train.csv")
    assert scored.accuracy == 1 and scored.printed.count("accuracy") == 1
    Path("new.csv").write_text("title,words,label\n=1+1,the red house,?\nb,,?\n")
    ipukeras("bert predict --checkpoint out --data new.csv --output p.csv")
    found = [(row["title"], row["input_label"], row["label"]) for row in table("p.csv")]
    assert found == [("'=1+1", "?", "red"), ("b", "?", "")]
    Path("titles.csv").write_text("title,label\nitem,red\n")
    assert "lacks 'words'" in ipukeras(
        "bert evaluate --checkpoint out --data titles.csv", fails=True
    )
    Path("numbers.csv").write_text("words,label\nthe red house,0\n")
    assert "not among" in ipukeras("bert evaluate --checkpoint out --data numbers.csv", fails=True)
    Path("glue").mkdir()
    Path("glue/dev.tsv").write_text("sentence\tlabel\nthe red house\tred\n")
    Path("glue/test.tsv").write_text("index\tsentence\n0\tthe town\n1\tthe river\n")
    assert ipukeras("bert evaluate --checkpoint out --data glue").rows == 1


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_text(content, "utf-8")
    return read_texts(tmp_path / name, task=None, **options)


@pytest.mark.parametrize(
    ("header", "cells", "task", "labels"),
    [
        ("label", ["5.0", "3.8", "3.8"], "regression", [5, 3.8, 3.8]),
        ("label", ["1,0", "0,0", "1,0"], "classification", ["1", "0", "1"]),
        (
            "labels",
            ["0", "0,17", "1,0", "17"],
            "multi-label",
            [("0",), ("0", "17"), ("0", "1"), ("17",)],
        ),
        ("tags", ["['a', 'b']", "['a']", "['b']"], "multi-label", [("a", "b"), ("a",), ("b",)]),
        ("labels", ["bills, fees", "card"], "classification", ["bills, fees", "card"]),
    ],
)
def test_the_labels_set_the_task(tmp_path, header, cells, task, labels):
    found = read(
        tmp_path, "a.tsv", f"text\t{header}\n" + "".join(f"some text\t{c}\n" for c in cells)
    )
    assert (found.task, found.labels) == (task, labels)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "review,category,sentiment\na,x,p\nb,y,p\n",
            "'category' and column 'sentiment'.*--label-column",
        ),
        ("text,label\na,card\nb,card.\n", "'card.' and 'card'"),
        (
            "Where is it\t\nIt is not here\t0\nI paid twice\t1\nA new one\t0\n",
            "line 1: column 2 is empty",
        ),
        ("text,label\na,x\nb,y\nTotal,2\n", "line 4: looks like a spreadsheet's total"),
        ("text,label\na,1.5\nb,2.5\nc,n/a\n", "line 4: the label 'n/a' is no number"),
        ("text;label\na;3,8\nb;4,25\n", "regression.*multi-label"),
        ('text,label\na,x\nb,y\nc,"x,y"\n', "classification.*multi-label"),
    ],
)
def test_what_could_be_read_in_two_ways_is_an_error(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, "a.csv", content)


def test_unusable_rows_can_be_left_out(tmp_path):
    found = read(tmp_path, "a.csv", "text,label\na,x\n,y\nb,y\nc,\nTotal,4\n", skip_unusable=True)
    assert (found.texts, found.labels) == (["a", "b"], ["x", "y"])


def test_doccanos_lists_of_one_label_and_splits_as_keys(tmp_path):
    assert read(tmp_path, "a.jsonl", '{"text": "a", "label": ["spam"]}').labels == ["spam"]
    rows = [["a fine film", "p"], ["a dull film", "n"]]
    file = samples.write_json(tmp_path / "a.json", {"train": rows * 2, "validation": rows[::-1]})
    assert (len(sources.read(file)), sources.read(file, split="val").labels) == (4, ["n", "p"])


def test_hugging_faces_parquet_names_its_classes(tmp_path):
    import datasets

    data = datasets.Dataset.from_dict({"text": ["a", "b"], "label": ["z", "y"]})
    data.class_encode_column("label").to_parquet(tmp_path / "a.parquet")
    assert read_texts(tmp_path / "a.parquet").labels == ["z", "y"]


def test_f1_gives_partial_credit_in_chinese():
    assert answering.answer_scores("北京大学。", ["北京"]) == (0, pytest.approx(2 / 3))
