import random

import pytest

from ipukeras.applications.bert.data.corpus import Corpus
from ipukeras.applications.bert.data.texts import Texts
from ipukeras.applications.common import splits


@pytest.mark.parametrize("seed", range(5))
def test_copies_stay_together_and_a_new_row_moves_no_other(seed):
    rng = random.Random(seed)
    texts = [f"row {rng.randrange(300)}" for _ in range(600)]
    labels = [rng.choice("abc") for _ in texts]
    kept, held = Texts(texts[:400], labels[:400]).split(0.2)
    assert set(kept.texts).isdisjoint(held.texts) and 40 < len(held) < 130
    shouted = [text.upper() for text in reversed(texts)]
    later = {text.lower() for text in Texts(shouted, labels).split(0.2)[1].texts}
    assert later.issuperset(held.texts) and later.isdisjoint(kept.texts)


def test_each_class_keeps_a_row_and_some_row_is_held_out():
    assert splits.held_out([1, 2, 3], 0.999, "abb").count(True) == 1
    assert splits.held_out([1, 2, 3], 0.001).count(True) == 1


def test_an_edit_of_a_corpus_moves_only_its_own_passage():
    sentences = [f"Sentence {n}." for n in range(2000)]
    before, after = (
        {sentence for document in Corpus([each]).split(0.2)[1].documents for sentence in document}
        for each in (sentences, ["A new start.", *sentences])
    )
    assert len(before) > 200 and len(before ^ after) < 100


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("Training", "train"),
        ("dev", "val"),
        ("val2017", "val"),
        ("test_set", "test"),
        ("tram", None),
    ],
)
def test_names_of_splits(name, split):
    assert splits.split_named(name) == split
