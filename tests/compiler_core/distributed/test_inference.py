"""`evaluate` and `predict` count each row once, and keep their order."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchmetrics.classification import MulticlassF1Score
from torchmetrics.functional.classification import multiclass_f1_score

from tests.support.meshes import (
    BOTH,
    CLASSES,
    REPLICAS,
    STAGES,
    Skips,
    assert_same,
    compiled,
    fit,
    plain_loop,
    rows,
)


@pytest.mark.parametrize(
    ("count", "options"),
    [(21, {}), (21, REPLICAS), (21, {"replicas": 4}), (21, BOTH), (1, REPLICAS), (1, BOTH)],
    ids=str,
)
def test_metrics_and_predictions_are_those_of_one_pass_over_the_rows(count, options):
    module, (x, y) = Skips().eval(), rows(count)
    metrics = {"accuracy": "accuracy", "f1": MulticlassF1Score(CLASSES)}
    model = compiled(module, metrics=metrics, micro_batch_size=None, **options)
    logits = module(x).detach()
    expected = {
        "loss": functional.cross_entropy(logits, y).item(),
        "accuracy": (logits.argmax(1) == y).float().mean().item(),
        "f1": multiclass_f1_score(logits, y, CLASSES).item(),
    }
    found = model.evaluate(x, y, batch_size=8, verbose=0, return_dict=True)
    assert found == pytest.approx(expected, abs=1e-6)
    torch.testing.assert_close(torch.from_numpy(model.predict(x, 8, verbose=0)), logits)


class SeveralOutputs(Skips):
    def forward(self, x):
        early = self.first(x)
        return {"early": early, "late": (self.last(early), x), "name": "constant"}


def test_outputs_come_from_the_stages_that_make_them():
    module, (x, _) = SeveralOutputs().eval(), rows(7)
    found, expected = compiled(module, **STAGES).predict(x, verbose=0), module(x)
    assert found["name"] == "constant"
    for ours, theirs in zip(
        (found["early"], *found["late"]), (expected["early"], *expected["late"]), strict=True
    ):
        torch.testing.assert_close(torch.from_numpy(ours), theirs.detach())


@pytest.mark.parametrize("options", [REPLICAS, STAGES], ids=str)
def test_logs_equal_those_of_one_process(options):
    module, (x, y) = Skips(), rows(24)
    histories = [
        fit(compiled(module, metrics=["accuracy"], **each), x, y, epochs=2, validation_data=rows(8))
        for each in (options, {})
    ]
    torch.testing.assert_close(histories[0].history, histories[1].history, atol=1e-5, rtol=0)


def test_lazy_layers_are_made_and_stages_balanced_without_a_fit():
    module, (x, _) = nn.Sequential(*(nn.LazyLinear(6) for _ in range(4))), rows(8)
    model = compiled(module, pipeline=2)
    found = model.predict(x, verbose=0)
    torch.testing.assert_close(torch.from_numpy(found), model.module(x).detach())


def test_training_may_choose_other_stages_than_an_earlier_evaluation():
    module, (x, y) = Skips(), rows(24)
    model = compiled(module, pipeline=["middle"])
    model.evaluate(x, y, verbose=0)
    setup = model._state.setup
    setup.main.planner.requested = dataclasses.replace(setup.plan, pipeline=("last",))
    fit(model, x, y)
    assert_same(model.module, plain_loop(module, x, y))
