"""Bad input names its cause, and damages no weights."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import ipukeras as ik
from tests.support.training import assert_same, compiled, fit, mlp, normed, plain_loop, sgd, table


def nested(depth):
    return torch.zeros(8, 5) if depth == 0 else (nested(depth - 1),)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x, y: {"x": x, "y": y[:7]}, "x has 8 rows but y has 7 rows"),
        (lambda x, y: {"x": x, "y": y, "sample_weight": np.ones(3)}, "sample_weight has 3 rows"),
        (lambda x, y: {"x": x[:0], "y": y[:0]}, "empty"),
        (lambda x, y: {"x": iter([])}, "empty"),
        (lambda x, y: {"x": iter([(x, y)]), "epochs": 2}, "runs out after one pass"),
        (
            lambda x, y: {"x": x, "y": y + 3},
            "label [345] is out of range: the output has 3 classes",
        ),
        (lambda x, y: {"x": x, "y": y + 0.5}, r"label .\.5 is out of range"),
        (lambda x, y: {"x": x, "y": list("abcdefgh")}, "the output has 3 classes"),
        (lambda x, y: {"x": x}, "needs targets"),
        (lambda x, y: {"x": x, "y": y, "validation_data": (x,)}, "needs targets"),
        (
            lambda x, y: {"x": pd.DataFrame({"a": [1], "town": ["Bath"]}), "y": y[:1]},
            "not numbers: town",
        ),
        (lambda x, y: {"x": nested(50), "y": y}, "nested more than 16"),
        (lambda x, y: {"x": x, "y": y, "batch_size": 0}, "batch_size=0"),
        (lambda x, y: {"x": x, "y": y, "validation_split": 1.5}, "validation_split=1.5"),
        (
            lambda x, y: {"x": x, "y": y, "class_weight": {0: 1}, "sample_weight": y},
            "exclude each other",
        ),
        (
            lambda x, y: {"x": DataLoader(TensorDataset(x, y), 4), "batch_size": 2},
            "makes its own batches",
        ),
        (lambda x, y: {"x": "train.csv"}, "x is str"),
        (lambda x, y: {"x": list(x[:7].numpy()), "y": y[:7]}, "np.stack"),
        (lambda x, y: {"x": [[1.0, 2.0], [3.0]], "y": y[:2]}, "Pad or resize"),
        (lambda x, y: {"x": ["a cat", "a dog"], "y": y[:2]}, "Tokenise"),
        (lambda x, y: {"x": [(Image.new("L", (2, 2)), 0)] * 3}, "ToTensor"),
        (lambda x, y: {"x": {"pixels": x}, "y": y}, r"passed as keywords, here \['pixels'\]"),
        (lambda x, y: {"x": x.byte(), "y": y}, "x is torch.uint8"),
        (lambda x, y: {"x": x[:, 0], "y": y}, r"x\[:, None\]"),
        (lambda x, y: {"x": x[:1], "y": y[:1]}, "Batch norm cannot train on a single row"),
        (lambda x, y: {"x": x, "y": [*y[:7].tolist(), None]}, "holds None"),
        (lambda x, y: {"x": x, "y": y, "sample_weight": 2.0}, "sample_weight is a float"),
        (lambda x, y: {"x": x, "y": y, "validation_freq": 2}, "need validation data"),
        (lambda x, y: {"x": iter([(x, y[:3])])}, "one entry for each row of x"),
        (lambda x, y: {"x": x, "validation_data": (x, y), "validation_freq": [0]}, "from 1"),
    ],
)
def test_bad_data(arguments, message):
    module = normed()
    before = copy.deepcopy(module)
    with pytest.raises((ValueError, TypeError), match=message):
        fit(compiled(module), **arguments(*table(8)))
    assert_same(module, before, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adamm"}, "Did you mean 'adamw?'"),
        ({"loss": "crosentropy"}, "Did you mean 'crossentropy'"),
        ({"metrics": ["acuracy"]}, "Did you mean 'accuracy'"),
        ({"precision": "bfloat"}, "Did you mean 'bfloat16'"),
        ({"loss": nn.MSELoss}, "must be a name, a loss object"),
        ({"loss": lambda y_true, y_pred: 0}, r"takes \(y_true, y_pred\)"),
        ({"metrics": [lambda y_true, y_pred: 0]}, r"called with \(output, target\)"),
        ({"loss": nn.TripletMarginLoss()}, r"takes \(anchor, positive, negative\)"),
        ({"optimizer": torch.optim.LBFGS}, "several times an update"),
        ({"optimizer": sgd(mlp().parameters())}, "none of this module's parameters"),
        ({"learning_rate": -1}, "not negative"),
        ({"loss_weights": [1, 2]}, "does not match loss"),
        ({"micro_batch_size": 0}, "micro_batch_size=0"),
        ({"steps_per_execution": 1.5}, "steps_per_execution=1.5"),
        ({"device": "ipu"}, "does not drive IPU hardware"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compiled(mlp(), **options)


def test_fit_before_compile():
    with pytest.raises(RuntimeError, match=r"Call model\.compile"):
        ik.Model(mlp()).fit(*table())


def test_channels_last_images():
    module = nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten())
    with pytest.raises(ValueError, match=r"channels-last.*transpose\(0, 3, 1, 2\)"):
        fit(compiled(module), np.zeros((4, 8, 8, 3)), np.zeros(4))


def test_channels_last_sequences():
    with pytest.raises(ValueError, match=r"transpose\(0, 2, 1\)"):
        fit(compiled(nn.Conv1d(3, 2, 1)), np.zeros((4, 8, 3)), np.zeros(4))


@pytest.mark.parametrize(
    ("ids", "message"),
    [(np.arange(9), r"embeddings have \[5\] rows"), (np.ones(9, "uint16"), "int64 or int32 ids")],
)
def test_bad_ids(ids, message):
    with pytest.raises((IndexError, ValueError), match=message):
        fit(compiled(nn.Embedding(5, 3)), ids, np.zeros(9))


def test_a_missing_number_in_a_nullable_column_is_located():
    frame = pd.DataFrame({"a": pd.array([1, None, 3], "Int64"), "b": pd.array([True, False, True])})
    with pytest.raises(FloatingPointError, match="Row 1 of the data holds NaN in x"):
        fit(compiled(mlp(2)), frame, [0, 1, 2])


def test_an_unused_validation_split_is_warned_of():
    x, y = table(8)
    with pytest.warns(UserWarning, match="validation_split is not used"):
        fit(compiled(mlp()), x, y, validation_split=0.5, validation_data=(x, y))


def test_a_generator_that_runs_out_keeps_what_it_taught():
    (x, y), module = table(8), mlp()
    expected = plain_loop(module, sgd, lambda m, r: functional.cross_entropy(m(x[r]), y[r]), 8, 4)
    with pytest.raises(ValueError, match="ran out after 2 batches"):
        fit(compiled(module, sgd), zip(x.split(4), y.split(4), strict=True), steps_per_epoch=3)
    assert_same(module, expected)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("fault", ["NaN", "label"])
def test_a_bad_row_leaves_the_last_good_state(fault, jit_compile, captures):
    (x, y), module = table(40), normed()
    expected = plain_loop(module, sgd, lambda m, r: functional.cross_entropy(m(x[r]), y[r]), 20, 4)
    if fault == "NaN":
        x[22, 1], error, message = (
            torch.nan,
            FloatingPointError,
            "epoch 1, batch 6.*Row 22 of the data",
        )
    else:
        y[22], error, message = 7, ValueError, "(?s)label 7 is out of range.*epoch 1, batch 6"
    model = compiled(module, sgd, jit_compile=jit_compile)
    with pytest.raises(error, match=message):
        fit(model, x, y, batch_size=4)
    assert_same(module, expected)
