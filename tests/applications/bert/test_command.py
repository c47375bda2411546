import json

import pytest
import torch

import ipukeras as ik
from ipukeras.applications import Bert
from tests.applications.bert import samples


def test_classification_from_training_to_export(run, tmp_path, checkpoint):
    samples.write_table(tmp_path / "train.csv", 120)
    (tmp_path / "test.csv").write_text("Label;Text\nred;the red one\ngreen;one green house\n")
    train = "train --data train.csv --output out --epochs 8 --batch-size 8 --lr 2e-3 --weights"
    results = run(train, checkpoint)
    assert (results["accuracy"], results["rows"]) == (1, 114)
    assert list((tmp_path / "out/logs").rglob("events.*"))
    # The class "blue" is absent here, which must not shift the others.
    assert run("evaluate --checkpoint out --data .")["accuracy"] == 1
    (tmp_path / "new.txt").write_text("the blue river is old\nred house\n")
    predictions = run("predict --checkpoint out/model.pt --data new.txt")["predictions"]
    assert [row["label"] for row in predictions] == ["blue", "red"]
    run("predict --checkpoint out --data new.txt --output new.jsonl")
    assert list(map(json.loads, (tmp_path / "new.jsonl").read_text().splitlines())) == predictions
    assert "the data itself" in run(
        "predict --checkpoint out --data new.txt --output new.txt", fails=True
    )
    run("export --checkpoint out --output shared.final")
    assert run("evaluate --weights shared.final --data test.csv")["accuracy"] == 1
    assert "not pretraining" in run(
        "evaluate --checkpoint out --data new.txt --task pretraining", fails=True
    )


def test_question_answering_learns_to_answer_and_to_decline(run, tmp_path, checkpoint):
    samples.write_json(tmp_path / "train.json", samples.squad(90, unanswerable=True))
    held_out = samples.squad(12, seed=1, unanswerable=True)
    samples.write_json(tmp_path / "dev.json", held_out)
    train = "train --task question-answering --data . --output out --max-length 24 --lr 5e-3"
    results = run(train, "--epochs", 5, "--weights", checkpoint)
    assert results["exact_match"] == results["f1"] == results["unanswerable_exact_match"] == 1
    scores = run("evaluate --checkpoint out --data . --split val --null-threshold=-99")
    assert (scores["exact_match"], scores["questions"]) == (pytest.approx(1 / 3), 12)
    paragraphs = [article["paragraphs"][0] for article in held_out["data"]]
    new = [{"question": "which one?", "context": entry["context"]} for entry in paragraphs]
    samples.write_json(tmp_path / "new.json", new)
    found = run("predict --checkpoint out --data new.json")["predictions"]
    expected = [[tuple(a.values()) for a in entry["qas"][0]["answers"]] for entry in paragraphs]
    assert [[(row["answer"], row["start"])] * bool(row["answer"]) for row in found] == expected


def test_pretraining_from_random_weights_improves_held_out_text(run, tmp_path, checkpoint):
    (tmp_path / "text.txt").write_text("\n\n".join(samples.documents(80)))
    train = "train --task pretraining --data text.txt --output out --max-length 24 --lr 0.03"
    train += " --batch-size 8"
    results = run(train, "--epochs", 10, "--validation-split", 0.2, "--architecture", checkpoint)
    assert results["masked_token_accuracy"] > 0.5 and "next_sentence_loss" in results
    (tmp_path / "new.txt").write_text("fox fox [MASK] fox fox\n")
    assert run("predict --checkpoint out --data new.txt")["predictions"][0]["tokens"] == ["fox"]


def test_a_threshold_that_is_given_holds_for_any_file(run, tmp_path, checkpoint):
    Bert("question-answering", checkpoint).save_pretrained(tmp_path / "reader")
    samples.write_json(tmp_path / "all.json", samples.squad(5))
    predict = "predict --weights reader --data all.json"
    assert all(row["answer"] for row in run(predict)["predictions"])
    assert not any(row["answer"] for row in run(predict, "--null-threshold=-99")["predictions"])


def test_a_folder_as_validation_data_stands_for_its_val_file(run, tmp_path, checkpoint):
    samples.write_table(tmp_path / "train.csv", 9)
    (tmp_path / "val.csv").write_text("text,label\nthe cat,purple\n")
    error = run("train --data train.csv --validation-data . --weights", checkpoint, fails=True)
    assert "val.csv, line 2: the label 'purple'" in error


def test_an_interrupted_run_resumes_exactly(run, tmp_path, monkeypatch):
    from ipukeras.applications.bert.data.masking import MaskedRows

    samples.architecture(hidden_dropout_prob=0.1).save_pretrained(tmp_path / "shape")
    samples.tokenizer().save_pretrained(tmp_path / "shape")
    (tmp_path / "text.txt").write_text("\n\n".join(samples.documents(8)))
    train = "train --task pretraining --data text.txt --architecture shape --max-length 24"
    train += " --epochs 2 --batch-size 4 --backup-every 1 --output"
    run(train, "whole")
    collate, batches = MaskedRows.collate, []

    def interrupted(data, rows):
        batches.append(data.epoch)
        if batches.count(1) == 3:
            raise KeyboardInterrupt
        return collate(data, rows)

    with monkeypatch.context() as patch:
        patch.setattr(MaskedRows, "collate", interrupted)
        assert "same command resumes" in run(train, "parts", fails=True)
    run(train, "parts")
    whole, parts = (ik.load_model(tmp_path / name / "model.pt") for name in ("whole", "parts"))
    torch.testing.assert_close(parts.module.state_dict(), whole.module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("evaluate --data train.csv", "no trained head for classification"),
        ("train --data absent.csv", "absent.csv does not exist"),
        ("train --data train.csv --label-column kind", "no column 'kind'; its columns are 'text'"),
        ("train --data train.csv --layers-per-ipu 1,2", "covers 3 layers, but the model has 2"),
        ("train --data train.csv --layers-per-ipu 1 1 --pipeline 2", "give only one"),
        ("train --data train.csv --overlap 3", "overlap is for the task question-answering"),
        ("train --data train.csv --split test", "train.csv is a file"),
        ("train --data train.csv --validation-split 1", "between 0 and 1"),
        ("train --data train.csv --task question-answering", "train.csv, line 1, column 1"),
        ("train --data train.csv --task pretraining --no-header", "--header is for"),
    ],
)
def test_mistakes_give_one_line(run, tmp_path, checkpoint, words, message):
    samples.write_table(tmp_path / "train.csv", 9)
    error = run(words, "--weights", checkpoint, fails=True)
    assert message in error and error.count("\n") == 1


def test_every_class_may_have_one_example(run, tmp_path, checkpoint):
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"fox {n},c{n}\n" for n in range(30)))
    assert run("train --data a.csv --epochs 1 --weights", checkpoint)["rows"] == 30


def test_an_unreachable_hub_says_how_to_give_a_folder(run, tmp_path, monkeypatch):
    samples.write_table(tmp_path / "train.csv", 9)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    error = run("train --data train.csv --weights owner/not-cached", fails=True)
    assert "--weights FOLDER" in error and error.count("\n") == 1
