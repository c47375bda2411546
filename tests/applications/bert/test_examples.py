import runpy
from pathlib import Path

from ipukeras.applications import Bert
from tests.applications.bert import samples


def run_example(name, *words):
    script = Path(__file__).parents[3] / "examples" / name
    runpy.run_path(str(script))["main"](list(map(str, words)))


def test_the_classification_example_hands_on_a_classifier(tmp_path, checkpoint):
    data = samples.write_table(tmp_path / "texts.csv", 30)
    run_example("bert_classification.py", data, tmp_path / "out", "--weights", checkpoint)
    model = Bert(weights=tmp_path / "out")
    assert (model.class_names, model.new_weights) == (sorted(samples.COLOURS), [])


def test_the_pretraining_example_feeds_the_question_answering_one(tmp_path, checkpoint):
    encoder, reader, text = tmp_path / "encoder", tmp_path / "reader", tmp_path / "text.txt"
    text.write_text("\n\n".join(samples.documents(10)))
    run_example("bert_pretraining.py", text, encoder, "--weights", checkpoint)
    data = samples.write_json(tmp_path / "squad.json", samples.squad(10))
    run_example("bert_question_answering.py", data, reader, "--weights", encoder)
    assert not Bert("question-answering", reader).new_weights
