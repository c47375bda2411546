"""Scores are exact at any batch size and scale, and read the outputs as what they are."""

import functools
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional as F

import ipukeras as ik
from ipukeras.scoring import kept_rows, metrics
from tests.support.training import assert_same, compiled, fit, mlp, plain_loop, sgd, table


def scores(x, y, loss, named=None, batch_size=3, module=None, **options):
    model = compiled(module or nn.Identity(), loss=loss, metrics=named, **options)
    return model.evaluate(x, y, batch_size, verbose=0, return_dict=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(6))
def test_named_scores_equal_scikit_learns(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    classes, size = rng.choice([2, 3, 7]), rng.randint(1, 9)
    x, y = torch.randn(40, classes).round(), torch.randint(max(classes - 1, 2), (40,))
    found = scores(x, y, "ce", ["precision", "recall", "f1_score", "mean_iou", "auc"], size)
    pair, average = (y, x.argmax(1)), "binary" if classes == 2 else "macro"
    wanted = {
        "precision": sk.precision_score(*pair, average=average),
        "recall": sk.recall_score(*pair, average=average),
        "f1_score": sk.f1_score(*pair, average=average),
        "mean_iou": sk.jaccard_score(*pair, average="macro"),
        "auc": np.mean([sk.roc_auc_score(y == k, x.softmax(1)[:, k]) for k in y.unique()]),
    }
    assert {name: found[name] for name in wanted} == pytest.approx(wanted)


@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (101325, 20), (0, 1e-6), (1e-3, 1e-7)])
@pytest.mark.parametrize("shape", [(30,), (30, 2), (6, 5, 2)])
def test_r2_score_at_any_scale(mean, spread, shape):
    y = mean + spread * torch.randn(shape)
    x = y + 0.5 * spread * torch.randn(shape)
    wanted = sk.r2_score(y.double().reshape(30, -1), x.double().reshape(30, -1))
    assert scores(x, y, "mse", ["r2_score"])["r2_score"] == pytest.approx(wanted)


def test_many_classes_need_no_matrix_of_all_pairs():
    score = metrics.build("mean_iou", metrics.Convention(1), -100)[1]
    score.update(torch.eye(2, 100_000), torch.tensor([0, 5]), 2)
    assert score.result() == pytest.approx(1 / 3)


def precision_on_average(output, target):
    return sk.average_precision_score(target, output)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("most_bytes", [2**26, 100])
def test_a_function_is_scored_on_the_whole_epoch(most_bytes, monkeypatch):
    monkeypatch.setattr(kept_rows, "MOST_IN_MEMORY", most_bytes)
    y = (torch.arange(100) % 9 == 0).float()
    x = 2 * y + torch.randn(100)
    found = scores(x, y, "bce", {"ranked": precision_on_average, "mean": F.mse_loss}, 4)
    assert found["ranked"] == pytest.approx(precision_on_average(x, y))
    assert found["mean"] == pytest.approx(F.mse_loss(x, y).item())


def test_a_batch_hook_does_not_make_a_score_quadratic():
    seen = []
    model = compiled(mlp(), metrics={"rows": lambda output, y: seen.append(len(y)) or 0})
    hook = ik.callbacks.LambdaCallback(on_train_batch_end=lambda *_: None)
    fit(model, *table(400), batch_size=1, callbacks=[hook])
    assert seen[-1] == 400 and sum(seen) < 400 * 25


def test_the_keys_of_a_collection_replace_no_other_log():
    x, y = table(9, 3)
    named = {"loss": torchmetrics.Accuracy("multiclass", num_classes=3)}
    found = scores(x, y, "ce", [torchmetrics.MetricCollection(named)])
    assert found["loss"] == pytest.approx(F.cross_entropy(x, y).item())
    assert found["metric_collection_loss"] == pytest.approx(
        (x.argmax(1) == y).float().mean().item()
    )


def test_a_running_window_goes_on_from_its_state():
    first, second = (
        metrics.Observer(torchmetrics.wrappers.Running(torchmetrics.MeanSquaredError(), 2))
        for _ in "12"
    )
    for value in (1.0, 2.0, 3.0):
        first.update(torch.tensor([value]), torch.zeros(1), 1)
    second.load_state_dict(first.state_dict())
    second.update(torch.tensor([4.0]), torch.zeros(1), 1)
    assert second.result() == (9 + 16) / 2


class Weighted(nn.CrossEntropyLoss):
    pass


class NothingIgnored:
    ignore_index = None

    def __call__(self, output, target):
        return F.cross_entropy(output, target)


LABELS = torch.tensor([0, 1, 255, 255, 255, 255, 1, 3])


@pytest.mark.parametrize(
    ("loss", "shape", "y"),
    [
        (functools.partial(F.cross_entropy, ignore_index=255), (8, 4), LABELS),
        (Weighted(torch.tensor([0.1, 1, 2, 5])), (8, 4), LABELS % 4),
        (NothingIgnored(), (8, 4), LABELS % 4),
        (nn.MultiLabelSoftMarginLoss(), (8, 5, 4), torch.rand(8, 5, 4).round()),
    ],
)
def test_losses_in_micro_batches_equal_torchs(loss, shape, y):
    x = torch.randn(shape)
    found = scores(x, y, loss, batch_size=8, micro_batch_size=3)
    assert found["loss"] == pytest.approx(loss(x, y).item())


def test_a_torchmetrics_object_as_the_loss_is_not_taken_for_a_binary_one():
    x, y = torch.randn(16, 4), torch.eye(4).repeat(4, 1)
    found = scores(x, y, torchmetrics.MeanSquaredError(), ["accuracy"])
    assert found["accuracy"] == pytest.approx((x.argmax(1) == y.argmax(1)).float().mean().item())


class Squashed(nn.Linear):
    def __init__(self, outputs, is_always=True):
        super().__init__(5, outputs)
        self.is_always = is_always

    def forward(self, x):
        x = super().forward(x)
        if self.training and not self.is_always:
            return x
        return x.softmax(1) if x.shape[1] > 1 else torch.sigmoid(x).squeeze(1)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(("outputs", "is_always"), [(1, True), (3, True), (3, False)])
def test_probabilities_train_and_score_as_their_logits_would(
    outputs, is_always, jit_compile, captures
):
    (x, y), module, twin = (
        table(8, classes=max(outputs, 2)),
        Squashed(outputs, is_always),
        nn.Linear(5, outputs),
    )
    twin.load_state_dict(module.state_dict())
    named = ["accuracy", "auc", "perplexity"]
    ours, theirs = (
        fit(
            compiled(each, sgd, "ce", named, jit_compile=jit),
            x,
            y,
            epochs=2,
            validation_data=(x, y),
        )
        for each, jit in ((module, jit_compile), (twin, False))
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    assert_same(module, twin)


def test_probabilities_under_other_losses():
    (x, y), module = table(8, classes=2), Squashed(1)
    found = scores(
        x, y.float(), lambda o, t: F.binary_cross_entropy(o, t), ["accuracy", "mae"], module=module
    )
    assert found["accuracy"] == ((module(x) > 0.5) == y).float().mean()
    assert found["mae"] == pytest.approx((module(x) - y).abs().mean().item())
    with pytest.raises(ValueError, match="gives probabilities"):
        scores(x, y, nn.CrossEntropyLoss(), module=Squashed(3))


def test_targets_that_the_loss_would_misread_are_refused():
    one_hot = F.one_hot(torch.randint(5, (8, 7)), 5).float()
    with pytest.raises(ValueError, match="class_axis=-1"):
        scores(one_hot, one_hot, "categorical_crossentropy")
    with pytest.raises(ValueError, match="binary_accuracy"):
        scores(torch.randn(4, 3), torch.ones(4, 3), lambda o, t: F.mse_loss(o, t), ["accuracy"])


class Heads(NamedTuple):
    logits: torch.Tensor
    aux_logits: torch.Tensor


class WithSideHead(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return Heads(x, x.tanh()) if self.training else x


@pytest.mark.parametrize("loss", [["ce", "ce"], {"logits": "ce", "aux_logits": "ce"}], ids=str)
def test_a_head_that_only_trains_is_left_out_of_validation(loss):
    (x, y), module = table(8), WithSideHead(5, 3)
    wanted = plain_loop(module, sgd, lambda m, _: sum(F.cross_entropy(o, y) for o in m(x)), 8, 8)
    history = fit(compiled(module, sgd, loss, ["accuracy", "f1"]), x, y, validation_data=(x, y))
    assert_same(module, wanted)
    assert history["val_loss"] == [pytest.approx(F.cross_entropy(wanted.eval()(x), y).item())]
    assert sum(key.startswith("val_") for key in history) == 4
    with pytest.raises(ValueError, match="given for output"):
        scores(x, y, loss, module=mlp())


def test_gaps_with_no_weight_are_left_out_and_other_nans_are_named():
    x, y, weight = torch.randn(4, 3), torch.randn(4, 3), torch.ones(4, 3)
    y[1, 2], weight[1, 2] = torch.nan, 0
    model = compiled(nn.Identity(), loss="mse", metrics=["mae"])
    errors = (x - y)[weight > 0]
    wanted = [errors.square().sum().item() / 12, errors.abs().mean().item()]
    assert model.evaluate(x, y, sample_weight=weight, verbose=0) == pytest.approx(wanted)
    with pytest.raises(FloatingPointError, match=r"validation data.*row 1 holds NaN in y"):
        fit(compiled(nn.Linear(3, 3), loss="mse"), x, x, validation_data=(x, y))


def test_the_history_tells_which_epochs_were_validated():
    history = compiled(mlp()).fit(
        *table(), epochs=5, verbose=0, validation_split=0.2, validation_freq=2
    )
    assert (history.val_epoch, len(history.history["val_loss"])) == ([1, 3], 2)
