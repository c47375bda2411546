import numpy as np
import pytest
import torch
import torchmetrics
import torchvision
from sklearn import metrics as reference
from torch import nn
from torch.nn import functional

from tests.support.training import compiled, fit, mlp, table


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
        "mean_iou": reference.jaccard_score(y, guesses, average="macro"),
        "perplexity": np.exp(reference.log_loss(y, chances.numpy())),
        "auc": reference.roc_auc_score(y, chances, multi_class="ovr"),
    }
    model = compiled(module, metrics=list(expected)[1:], learning_rate=0, micro_batch_size=5)
    history = fit(model, x, y, batch_size=batch_size, shuffle=True, validation_data=(x, y))
    for name, value in expected.items():
        assert history[name] + history[f"val_{name}"] == pytest.approx([value] * 2, abs=1e-6), name


def test_focal_hinge_and_dice_losses():
    output, y = torch.randn(11, 3), torch.randint(3, (11,))
    one_hot = functional.one_hot(y, 3).float()
    right, chances = output.softmax(1)[range(11), y], output.sigmoid()
    focal = -0.25 * (1 - right) ** 2 * right.log()
    rival = output.masked_fill(one_hot == 1, 0).amax(1)
    for name, target, expected in [
        (
            "BinaryFocalCrossentropy",
            one_hot,
            torchvision.ops.sigmoid_focal_loss(output, one_hot, -1),
        ),
        ("categorical_focal_crossentropy", y, focal),
        ("categorical_focal_crossentropy", one_hot, focal),
        ("categorical_hinge", one_hot, (1 + rival - output[range(11), y]).relu()),
        ("dice", one_hot, 1 - 2 * chances[range(11), y] / (chances.sum(1) + 1)),
    ]:
        model = compiled(nn.Identity(), loss=name, micro_batch_size=3)
        found = model.evaluate(output, target, 4, verbose=0)
        assert found == pytest.approx(expected.mean().item(), rel=1e-5), name


def test_metrics_read_the_output_as_the_loss_does():
    masks = torch.randint(3, (5, 4, 4), dtype=torch.uint8)
    masks[:, 0] = 255
    for loss, output, y in [
        (nn.BCELoss(), torch.rand(5, 1), torch.randint(2, (5,)).bool()),
        (nn.CrossEntropyLoss(ignore_index=255), torch.randn(5, 3, 4, 4), masks),
    ]:
        model = compiled(nn.Identity(), loss=loss, metrics=["crossentropy", "mean_iou"])
        found = model.evaluate(output, y, 2, verbose=0)
        assert found[1] == pytest.approx(found[0])


@pytest.mark.parametrize("form", ["bool one-hot", "float one-hot", "float masks", "int masks"])
def test_class_weights_tell_one_hot_rows_from_masks(form):
    size = (3, 3) if "masks" in form else ()
    output, y = torch.randn(7, 3, *size), torch.randint(3, (7, *size))
    losses = functional.cross_entropy(output, y, reduction="none")
    expected = (losses * torch.tensor([0.5, 1, 4])[y]).mean().item()
    target = (y if size else functional.one_hot(y, 3)).numpy().astype(form.split()[0])
    model = compiled(nn.PReLU(init=1), learning_rate=0, micro_batch_size=2)
    history = fit(model, output, target, batch_size=4, class_weight={0: 0.5, 2: 4})
    assert history["loss"] == pytest.approx([expected])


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
