"""Data sets of Hugging Face's, lists of rows, collators, and text as labels or categories."""

import copy

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

import ipukeras as ik
from tests.support.language_models import padded, ragged, tiny
from tests.support.training import assert_same, compiled, fit, mlp, plain_loop, sgd, table


def mapped(rows):
    return datasets.Dataset.from_list([row | {"text": "as it was"} for row in rows])


FORMS = {
    "list": lambda rows: (rows, {}),
    "columns": lambda rows: ({key: [row[key] for row in rows] for key in rows[0]}, {}),
    "mapped": lambda rows: (mapped(rows), {}),
    "as tensors": lambda rows: (mapped(rows).with_format("torch"), {}),
    "streaming": lambda rows: (mapped(rows).to_iterable_dataset(), {}),
    "workers": lambda rows: (mapped(rows), {"num_workers": 1}),
    "collated": lambda rows: (mapped(rows), {"collate_fn": padded}),
    "collated stream": lambda rows: (mapped(rows).to_iterable_dataset(), {"collate_fn": padded}),
    "collated frame": lambda rows: (pd.DataFrame(rows), {"collate_fn": padded}),
}


@pytest.mark.parametrize("form", FORMS)
def test_ragged_rows_train_and_score_as_padded_batches_do(form):
    rows, module = ragged(), tiny()
    expected = plain_loop(module, sgd, lambda m, at: m(**padded(rows[at])).loss, 10, 4, epochs=2)
    (x, options), model = FORMS[form](rows), compiled(module, sgd, None)
    history = fit(model, x, batch_size=4, epochs=2, validation_data=x, **options)
    assert_same(module, expected)
    loss = expected(**padded(rows)).loss.item()
    assert history["val_loss"][-1] == pytest.approx(loss)
    assert model.evaluate(x, batch_size=3, verbose=0, **options) == pytest.approx(loss)
    assert len(model.predict(x, batch_size=3, verbose=0, **options)["logits"]) == 10


def test_transformers_collator_gets_no_text_columns():
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"pad": 0}, "pad"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")
    rows = [{"input_ids": row["input_ids"], "label": at % 2} for at, row in enumerate(ragged())]
    module, collator = (
        tiny("BertForSequenceClassification"),
        transformers.DataCollatorWithPadding(tokenizer),
    )
    found = compiled(module, loss=None).evaluate(mapped(rows), verbose=0, collate_fn=collator)
    assert found == pytest.approx(module(**padded(rows)).loss.item())


@pytest.mark.parametrize(
    "wrap", [list, lambda rows: TensorDataset(*map(torch.stack, zip(*rows, strict=True)))]
)
def test_validation_split_takes_the_last_rows_of_a_data_set(wrap):
    x, y, module = *table(40), mlp()
    twin = compiled(copy.deepcopy(module))
    found = fit(
        compiled(module), wrap(list(zip(x, y, strict=True))), batch_size=8, validation_split=0.2
    )
    assert found == fit(twin, x, y, batch_size=8, validation_split=0.2)
    in_order = wrap(list(zip(x, torch.arange(40) // 14, strict=True)))
    with pytest.raises(ValueError, match="class 2 occurs only there"):
        fit(twin, in_order, validation_split=0.3)


def test_what_cannot_apply_to_the_data_is_refused():
    x, y, model = *table(), compiled(mlp())
    for given, options, message in [
        ([DataLoader(TensorDataset(x, y))], {"collate_fn": list}, "collate_fn cannot apply"),
        ([x, y], {"num_workers": 2}, "num_workers cannot apply"),
        ([mapped(ragged()).to_iterable_dataset()], {"validation_split": 0.1}, "with a length"),
        ([datasets.DatasetDict(train=mapped(ragged()))], {}, "Pass one of them"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(model, *given, **options)


NAMES = np.array(["ant", "bee", "cat"])
LABELS = [list, np.array, pd.Series, pd.Categorical, lambda names: pd.DataFrame({"kind": names})]


@pytest.mark.parametrize("kind", LABELS)
def test_text_labels_are_classes_that_the_model_remembers(kind, tmp_path):
    x, y, module = *table(), mlp()
    twin, model = (
        compiled(copy.deepcopy(module), metrics=["accuracy"]),
        compiled(module, metrics=["accuracy"]),
    )
    assert fit(model, x, kind(NAMES[y].tolist())) == fit(twin, x, y)
    model.save(tmp_path / "model.pt")
    loaded, cats = ik.load_model(tmp_path / "model.pt", mlp()), y == 2
    assert loaded.class_names == NAMES.tolist()
    found = loaded.evaluate(x[cats], kind(["cat"] * int(cats.sum())), verbose=0)
    assert found == pytest.approx(twin.evaluate(x[cats], y[cats], verbose=0))
    for odd in ("dog", None):
        with pytest.raises(ValueError, match=r"holds ('dog'|None|nan), which is not among"):
            loaded.evaluate(x[:2], kind(["ant", odd]), verbose=0)


def test_text_labels_follow_a_pretrained_models_configuration():
    rows = [{"input_ids": row["input_ids"], "label": at % 2} for at, row in enumerate(ragged())]
    module = tiny("BertForSequenceClassification", id2label={0: "yes", 1: "no"})
    expected = plain_loop(module, sgd, lambda m, _: m(**padded(rows)).loss, 10, 10)
    fit(
        compiled(module, sgd, None),
        mapped([r | {"label": ["yes", "no"][r["label"]]} for r in rows]),
    )
    assert_same(module, expected)


def test_a_frames_categories_keep_their_numbers():
    frame = pd.DataFrame(
        {"size": [1.0, 2.0, 3.0], "city": pd.Categorical(["Rome", "Oslo", "Rome"])}
    )
    model = compiled(mlp(2, 1), loss="mse")
    expected = model.module(torch.tensor([[1.0, 1.0], [2.0, 0.0], [3.0, 1.0]])).detach().numpy()
    np.testing.assert_allclose(model.predict(frame, verbose=0), expected)
    for city in (pd.Categorical(["Rome"]), ["Rome"]):
        later = pd.DataFrame({"city": city, "size": [3.0]})
        np.testing.assert_allclose(model.predict(later, verbose=0), expected[2:], rtol=1e-5)
    with pytest.raises(ValueError, match="'Paris', which is not among"):
        model.predict(pd.DataFrame({"size": [1.0], "city": pd.Categorical(["Paris"])}), verbose=0)
    assert frame["city"].dtype == "category"
