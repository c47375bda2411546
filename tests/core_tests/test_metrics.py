import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics as reference
from torch import nn
from torch.nn import functional

from tests.core_tests.support import compiled, fit, mlp, table


@pytest.mark.parametrize("batch_size", [1, 7, 64])
@pytest.mark.parametrize("classes", [2, 4])
def test_epoch_values_are_those_of_all_the_data(batch_size, classes):
    (x, y), module = table(50, classes=classes), mlp(outputs=1 if classes == 2 else classes)
    scores = module(x).detach().double()
    chances = scores.sigmoid()[:, 0] if classes == 2 else scores.softmax(1)
    guesses = chances > 0.5 if classes == 2 else chances.argmax(1)
    average = {"average": "binary" if classes == 2 else "macro", "zero_division": 0}
    expected = {
        "loss": reference.log_loss(y, chances.numpy()),
        "accuracy": reference.accuracy_score(y, guesses),
        "f1_score": reference.f1_score(y, guesses, **average),
        "precision": reference.precision_score(y, guesses, **average),
        "recall": reference.recall_score(y, guesses, **average),
        "auc": reference.roc_auc_score(y, chances, multi_class="ovr"),
    }
    model = compiled(module, metrics=list(expected)[1:], learning_rate=0, micro_batch_size=5)
    history = fit(model, x, y, batch_size=batch_size, shuffle=True, validation_data=(x, y))
    for name, value in expected.items():
        assert history[name] + history[f"val_{name}"] == pytest.approx([value] * 2, abs=1e-6), name


def test_binary_accuracy_cuts_logits_at_zero():
    model = compiled(nn.Identity(), loss="binary_crossentropy", metrics=["accuracy"])
    assert model.evaluate(np.array([[0.2], [-0.2]]), np.array([1, 0]), verbose=0)[1] == 1


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("mse", reference.mean_squared_error),
        ("MeanAbsoluteError", reference.mean_absolute_error),
        ("msle", reference.mean_squared_log_error),
        ("mape", lambda y, output: 100 * reference.mean_absolute_percentage_error(y, output)),
        ("rmse", lambda y, output: reference.mean_squared_error(y, output) ** 0.5),
        ("r2_score", reference.r2_score),
        ("huber", lambda y, output: functional.huber_loss(output, y)),
        ("log_cosh", lambda y, output: (output - y).cosh().log().mean()),
        ("poisson", lambda y, output: (output.exp() - y * output).mean()),
        ("cosine_similarity", lambda y, output: functional.cosine_similarity(output, y).mean()),
    ],
)
def test_named_regression_metrics(name, function):
    output, y = torch.rand(11, 3) * 3, torch.rand(11, 3) + 0.1
    found = compiled(nn.Identity(), loss="mse", metrics=[name]).evaluate(output, y, 4, verbose=0)[1]
    assert found == pytest.approx(float(function(y, output)), rel=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        *(nn.MSELoss(), nn.L1Loss(reduction="sum"), nn.SmoothL1Loss(beta=0.2), nn.BCELoss()),
        *(
            nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2, 3])),
            nn.KLDivLoss(reduction="batchmean"),
        ),
        *(
            nn.CrossEntropyLoss(),
            nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])),
            nn.MultiLabelSoftMarginLoss(),
        ),
    ],
    ids=repr,
)
def test_torch_losses_split_exactly(loss):
    output, y = torch.rand(11, 3), torch.rand(11, 3)
    found = compiled(nn.Identity(), loss=loss, micro_batch_size=3).evaluate(output, y, 4, verbose=0)
    rows = 11 if loss.reduction == "sum" else 1  # a summed loss is logged for one row
    assert found * rows == pytest.approx(loss(output, y).item(), rel=1e-5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_torchmetrics_and_functions_see_every_row(jit_compile, captures):
    (x, y), module = table(23), mlp()

    def extremes(output, target):
        return {"least": output.amin(1).mean(), "most": output.amax(1).mean()}

    metrics = [torchmetrics.classification.MulticlassCohenKappa(3), extremes, "top_2_accuracy"]
    model = compiled(module, metrics=metrics, learning_rate=0, jit_compile=jit_compile)
    history, output = fit(model, x, y, batch_size=5, epochs=2), module(x).detach()
    expected = {
        "multiclass_cohen_kappa": reference.cohen_kappa_score(y, output.argmax(1)),
        "least": output.amin(1).mean().item(),
        "top_2_accuracy": reference.top_k_accuracy_score(y, output, k=2),
    }
    for name, value in expected.items():
        assert history[name] == pytest.approx([value] * 2, abs=1e-6)
