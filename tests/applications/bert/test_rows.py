import random
from collections import Counter

import numpy as np
import pytest
import torch

from ipukeras.applications.bert.data import sources
from ipukeras.applications.bert.data.classification import TextRows
from ipukeras.applications.bert.data.corpus import Corpus, read_corpus
from ipukeras.applications.bert.data.masking import IGNORED, IS_NEXT, IS_RANDOM, MaskedRows
from ipukeras.applications.bert.data.texts import Texts
from ipukeras.applications.bert.recipes import stage_starts
from tests.applications.bert import samples


def rows_of_lengths(lengths):
    return TextRows(Texts(["cat " * length for length in lengths]), (), samples.row_format(128))


def test_every_row_is_in_exactly_one_batch():
    rng = np.random.default_rng(0)
    data = rows_of_lengths(rng.integers(1, 60, 400))
    for count, size in [(1, 1), (1, 5), (7, 7), (53, 1), (399, 2), (400, 32), (205, 4)]:
        order = rng.permutation(400)[:count]
        batches = data.group_rows(order, size, rng)
        assert sorted(row for batch in batches for row in batch) == sorted(order)
        assert list(map(len, batches)) == [len(order[i : i + size]) for i in range(0, count, size)]


def test_batches_have_little_padding_and_come_in_no_order_of_length():
    rng = np.random.default_rng(0)
    data = rows_of_lengths(rng.lognormal(2.5, 0.5, 1600).astype(int) + 1)
    batches = data.group_rows(rng.permutation(1600), 16, rng)
    masks = [data.collate([data[row] for row in rows])["attention_mask"] for rows in batches]
    assert torch.cat([mask.flatten() for mask in masks]).float().mean() > 0.94
    assert abs(np.corrcoef(range(50), [mask.shape[1] for mask in masks[:50]])[0, 1]) < 0.4


@pytest.mark.parametrize("make", [samples.tokenizer, samples.byte_tokenizer])
@pytest.mark.parametrize("paired", [False, True])
def test_batches_are_those_of_the_tokenizer(make, paired):
    rng = random.Random(0)
    columns = [[samples.sentence(rng) for _ in range(60)] for _ in range(1 + paired)]
    texts = list(zip(*columns, strict=True)) if paired else columns[0]
    with pytest.warns(UserWarning, match="of 60 texts are cut short at max_length=10"):
        data = TextRows(Texts(texts), (), samples.row_format(10, make))
    expected = make()(*columns, truncation=True, max_length=10, padding=True)
    batch = data.collate([data[row] for row in range(60)])
    assert {name: value.tolist() for name, value in batch.items()} == dict(expected)


def test_padding_to_a_multiple_stops_at_max_length():
    layout = samples.row_format(20, pad_to_multiple_of=8)
    assert [layout.width(length) for length in (3, 8, 9, 17)] == [8, 8, 16, 20]


def test_documents_and_sentences_of_a_folder(tmp_path):
    (tmp_path / "b.TXT").write_text("It rains. J. Doe is wet.\r\nGo!\r\n \r\nEnd", "utf-16")
    (tmp_path / "a.txt").write_text("First, e.g. this")
    (tmp_path / ".hidden.txt").write_text("Litter")
    expected = [["First, e.g. this"], ["It rains.", "J. Doe is wet.", "Go!"], ["End"]]
    assert read_corpus(tmp_path).documents == expected


@pytest.mark.parametrize(
    ("names", "training", "held_out"),
    [
        (["a.txt", "Train station.txt", "Test match.txt"], 3, None),
        (["a.txt", "b.txt", "val.txt", "test/c.txt", "README.md"], 2, "val.txt"),
        (["wiki.train.raw", "wiki.valid.raw", "LICENSE"], 1, "wiki.valid.raw"),
        (["train/a.txt", "train/b.txt", "dev/c.txt", "notes.txt"], 2, "dev"),
    ],
)
def test_a_corpus_is_all_of_its_folder_but_the_held_out_text(tmp_path, names, training, held_out):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    documents = sources.read(tmp_path, "pretraining").documents
    assert sorted(text for (text,) in documents) == sorted(names[:training])
    assert sources.split_path(tmp_path, "pretraining", "val") == (held_out and tmp_path / held_out)


@pytest.mark.parametrize("sizes", [[40], [1] * 40, [3, 30, 7]])
def test_held_out_sentences_are_not_trained_on(sizes):
    corpus = Corpus([[f"{i} {j}" for j in range(size)] for i, size in enumerate(sizes)])
    kept, held = ({s for d in part.documents for s in d} for part in corpus.split(0.25))
    assert len(kept) + len(held) == len(kept | held) == 40
    assert 0 < len(held) < len(kept)


def restored(row):
    ids = row["inputs"]["input_ids"].copy()
    ids[row["positions"]] = row["labels"]
    return ids


def test_rows_without_pairs_hold_the_whole_text_once():
    texts = [*samples.documents(20), "river " * 100]
    data = MaskedRows(Corpus.of(texts), samples.row_format(24), next_sentence=False, seed=0)
    found = np.concatenate([restored(data[row])[1:-1] for row in range(len(data))])
    assert samples.tokenizer().decode(found).split() == " ".join(texts).split()
    assert data.lengths.max() == 24


def test_masks_follow_the_paper():
    data = MaskedRows(Corpus.of(samples.documents(600)), samples.row_format(48), True, seed=0)
    rows = [data[row] for row in range(len(data))]
    shown = np.concatenate([row["inputs"]["input_ids"][row["positions"]] for row in rows])
    labels = np.concatenate([row["labels"] for row in rows])
    words = sum((restored(row) > 4).sum() for row in rows)
    assert labels.min() > 4 and len(labels) / words == pytest.approx(0.15, abs=0.01)
    assert (shown == 4).mean() == pytest.approx(0.8, abs=0.03)
    assert (shown == labels).mean() == pytest.approx(0.1, abs=0.03)
    batch = data.collate(rows)
    assert batch["labels"][batch["labels"] != IGNORED].tolist() == labels.tolist()


def test_the_next_sentence_label_tells_the_truth():
    texts = ["\n".join(f"{i % 10} {i // 10} {j}" for j in range(10)) for i in range(100)]
    data = MaskedRows(Corpus.of(texts), samples.row_format(16), next_sentence=True, seed=0)
    counts = Counter()
    for row in map(data.__getitem__, range(len(data))):
        ids, types = restored(row), row["inputs"]["token_type_ids"]
        last, following = ids[types == 0][-4:-1], ids[types == 1][:3]
        assert row["order"] == (IS_NEXT if (following - last == [0, 0, 1]).all() else IS_RANDOM)
        assert len(ids) <= 16
        counts[row["order"]] += 1
    assert counts[IS_NEXT] / len(data) == pytest.approx(0.5, abs=0.1)


def test_masks_change_with_the_epoch_and_with_nothing_else():
    data = MaskedRows(Corpus.of(samples.documents(9)), samples.row_format(32), True, seed=0)

    def epoch(number):
        data.set_epoch(number)
        return data.collate([data[row] for row in range(len(data))])["input_ids"].tolist()

    assert epoch(1) == epoch(1) != epoch(2)


@pytest.mark.parametrize(
    ("counts", "starts"), [([0, 2, 4], "ac"), (2, "ce"), ([3], "d"), ([6], ""), ([1, 5], "b")]
)
def test_layers_per_ipu(counts, starts):
    assert stage_starts("abcdef", counts) == list(starts)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([3, 2], "covers 5 layers"),
        (4, "does not divide"),
        ([6, 0], "first stage"),
        ([-1, 7], "give"),
    ],
)
def test_impossible_layer_counts(counts, message):
    with pytest.raises(ValueError, match=message):
        stage_starts("abcdef", counts)
