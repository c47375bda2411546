import json
import random

import numpy as np
import pytest
import torch
from torchmetrics.functional.text import squad as reference_scores

from ipukeras.applications.bert import answering
from ipukeras.applications.bert.data.squad import Answer, Question, Questions, read_squad
from ipukeras.applications.bert.data.windows import QuestionRows, window_bounds
from tests.applications.bert import samples


def one_question(tmp_path, context, text, start, **fields):
    question = {"id": "q7", "question": "?", "answers": [{"text": text, "answer_start": start}]}
    data = {"data": [{"paragraphs": [{"context": context, "qas": [question | fields]}]}]}
    return read_squad(samples.write_json(tmp_path / "squad.json", data)).questions[0]


@pytest.mark.parametrize(
    ("context", "text", "start", "expected"),
    [
        ("a red cat", "cat", 0, ("cat", 6)),
        ("a red cat", "cat", -3, ("cat", 6)),
        ("cat\r\n\r\n\r\n\r\n cat", "cat", 8, ("cat", 12)),
        ("cat\n\n\n\n cat", "cat", 12, ("cat", 8)),
        ("cat 😀😀😀😀 cat", "cat", 13, ("cat", 9)),
        ("cat or cat", "cat", 8, ("cat", 7)),
        ("a red\r\ncat", "red\ncat", 2, ("red\r\ncat", 2)),
    ],
)
def test_a_wrong_offset_is_corrected_and_reported_by_id(tmp_path, context, text, start, expected):
    with pytest.warns(UserWarning, match=r"squad.json: answer_start is wrong.*'q7'"):
        assert one_question(tmp_path, context, text, start).answers == (expected,)


@pytest.mark.parametrize(
    ("text", "start", "fields", "message"),
    [
        ("dog", 0, {}, "'dog' is not in the context"),
        ("cat", 7, {}, "stands at 0, 14"),
        ("cat", 1.5, {}, "must be a whole number"),
        (" ", 3, {}, "has no text"),
        ("cat", 0, {"question": " "}, "question is empty"),
        ("cat", 0, {"answers": "cat"}, "must be a list"),
        ("cat", 0, {"answers": [], "is_impossible": False}, "has no answers"),
    ],
)
def test_faults_are_reported_by_id(tmp_path, text, start, fields, message):
    with pytest.raises(ValueError, match=f"squad.json, question 'q7'.*{message}"):
        one_question(tmp_path, "cat and other cat", text, start, **fields)


def test_json_lines_in_utf16_read_like_the_nested_file(tmp_path):
    data = samples.squad(6, unanswerable=True)
    lines = []
    for article in data["data"]:
        paragraph = article["paragraphs"][0]
        question = paragraph["qas"][0]
        answers = {key: [a[key] for a in question["answers"]] for key in ("text", "answer_start")}
        flat = {"title": article["title"], "context": paragraph["context"], "answers": answers}
        lines.append(json.dumps({"id": question["id"], "Question": question["question"]} | flat))
    (tmp_path / "flat.jsonl").write_text("\r\n".join(lines), encoding="utf-16")
    nested = read_squad(samples.write_json(tmp_path / "nested.json", data))
    assert read_squad(tmp_path / "flat.jsonl").questions == nested.questions
    assert nested.no_answer and [len(q.answers) for q in nested.questions] == [0, 1, 1] * 2


def test_every_context_token_falls_in_a_window_whatever_the_overlap():
    rng = random.Random(0)
    for _ in range(500):
        length, room, overlap = rng.randint(0, 90), rng.randint(1, 30), rng.randint(0, 60)
        bounds = list(window_bounds(length, room, overlap))
        assert {token for a, b in bounds for token in range(a, b)} == set(range(length))
        assert all(stop - first <= room for first, stop in bounds)


def labelled_answers(data):
    """What each window's labels decode to, by question."""
    for row, window in enumerate(data.windows):
        if window.start_label:
            start, stop = data.characters(row, window.start_label, window.end_label)
            yield window.question, data.questions[window.question].context[start:stop]


@pytest.mark.parametrize("make", [samples.tokenizer, samples.byte_tokenizer])
def test_every_labelled_span_decodes_to_its_answer(make):
    rng = random.Random(0)
    questions = []
    for _ in range(60):
        words = rng.choices([*samples.FILLERS, "café", "😀", "x1"], k=rng.randint(1, 50))
        parts = [word + rng.choice([" ", "  ", "\r\n", ", "]) for word in words]
        at = rng.randrange(len(words))
        answer = Answer(words[at], len("".join(parts[:at])))
        questions.append(Question("is " * rng.randint(1, 40), "".join(parts), (answer,)))
    data = QuestionRows(Questions(questions), samples.row_format(40, make), overlap=128)
    found = list(labelled_answers(data))
    assert all(text == questions[index].answers[0].text for index, text in found)
    assert {index for index, _ in found} == set(range(60))
    assert [len(data[row][0]["input_ids"]) for row in range(len(data))] == data.lengths.tolist()
    assert data.lengths.max() == 40


@pytest.mark.parametrize("make", [samples.tokenizer, samples.byte_tokenizer])
def test_windows_are_those_of_transformers(make):
    question, context = "which one?", samples.sentence(random.Random(0), *samples.FILLERS * 6)
    data = QuestionRows(Questions([Question(question, context)]), samples.row_format(40, make), 7)
    expected = make()(
        question,
        context,
        truncation="only_second",
        max_length=40,
        stride=7,
        return_overflowing_tokens=True,
    )
    assert len(data) > 2
    for name in data[0][0]:
        assert [data[row][0][name].tolist() for row in range(len(data))] == expected[name]


def test_an_answer_that_fits_no_window_is_not_taught_as_no_answer():
    context = "cat " * 30
    question = Question("?", context, (Answer(context.strip(), 0),), id="long")
    first = QuestionRows(Questions([question]), samples.row_format(16), 4).windows[0]
    assert (first.start_label, first.end_label) == (first.position, first.position + first.stop - 1)


def test_the_best_span_is_that_of_an_exhaustive_search():
    data = QuestionRows(Questions([Question("is", "cat " * 17)]), samples.row_format(32), 4)
    rng = np.random.default_rng(0)
    for longest in [1, 2, 5, 40] * 10:
        starts, ends = rng.normal(size=(2, 32))
        spans = [(a, b) for a in range(3, 20) for b in range(a, min(a + longest, 20))]
        best = max(spans, key=lambda span: starts[span[0]] + ends[span[1]])
        assert answering.best_span(data, 0, starts, ends, longest)[1:3] == best


def test_scores_are_those_of_torchmetrics():
    rng = random.Random(0)
    words = ["The", "a", "cat", "Cat,", "dog's", "1,000", "an-other"]
    for _ in range(100):
        guess, *answers = ["x " + " ".join(rng.choices(words, k=rng.randint(0, 3))) for _ in "123"]
        expected = reference_scores(
            {"prediction_text": guess, "id": "1"}, {"answers": {"text": answers}, "id": "1"}
        )
        found = [100 * score for score in answering.answer_scores(guess, answers)]
        assert found == pytest.approx([score.item() for score in expected.values()], abs=1e-3)
    assert answering.answer_scores("", []) == (1, 1)
    assert answering.answer_scores("cat", []) == answering.answer_scores("", ["cat"]) == (0, 0)


def oracle_scores(data, threshold):
    """Scores of logits that point at the labels, with the windows in a shuffled order."""
    config = {"max_answer_length": 30, "null_threshold": threshold, "no_answer": False}
    metric = answering.SquadScores(config)
    for rows in data.group_rows(np.arange(len(data)), 7, np.random.default_rng(0)):
        inputs, target = data.collate([data[row] for row in rows])
        width = inputs["input_ids"].shape[1]
        logits = {
            f"{side}_logits": torch.nn.functional.one_hot(target[side], width).float()
            for side in ("start", "end")
        }
        metric.update(logits, target)
    return {name: value.item() for name, value in metric.compute().items()}


def test_windows_without_the_answer_do_not_outvote_the_one_with_it(tmp_path):
    path = samples.write_json(tmp_path / "s.json", samples.squad(30, unanswerable=True))
    data = QuestionRows(read_squad(path), samples.row_format(16), 3)
    assert len(data) > 60
    assert set(oracle_scores(data, 0.0).values()) == {1.0}
    forced = oracle_scores(data, 5.0)
    assert forced["answerable_f1"] == 1 and forced["unanswerable_exact_match"] < 0.5
    assert oracle_scores(data, -5.0)["exact_match"] == pytest.approx(1 / 3)


def test_squad2_is_read_and_held_out_by_paragraph(shared_data):
    questions = read_squad(shared_data("squad2") / "dev-v2.0-sample.json")
    assert (len(questions), sum(not q.answers for q in questions.questions)) == (4690, 2452)
    kept, held = questions.split(0.2)
    assert len(kept) + len(held) == 4690 and 600 < len(held) < 1300
    assert not {q.context for q in kept.questions} & {q.context for q in held.questions}
