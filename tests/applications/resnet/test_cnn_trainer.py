"""The flags, checkpoints and printed lines of Graphcore's CNN trainer."""

import re
import shutil
from pathlib import Path

import pytest
import torch

import ipukeras as ik
from ipukeras.applications import ResNet
from ipukeras.applications.image.data.datasets import GeneratedImages
from tests.applications.resnet import samples

pytestmark = pytest.mark.usefixtures("narrow")
COMMON = "--model resnet18 --optimizer sgd_combined --seed 0 --image-size 16 --no-jit-compile"
CIFAR = f"train --data cifar10 {COMMON} --lr 0.02"
GROUP_NORM = "--norm-type group --norm-num-groups 2"
BATCH = "--micro-batch-size 3 --gradient-accumulation 2"


@pytest.fixture(autouse=True)
def cifar(tmp_path):
    samples.write_cifar(
        tmp_path / "data/cifar10", samples.colour_rows(18), samples.colour_rows(9, 50)
    )


def percentage(printed, prefix):
    """The number between the last `prefix` and the next percent sign, as scripts read it."""
    return float(re.match(r".([\d. ]+)%", printed.out.rpartition(prefix)[2])[1])


def archive(file):
    return torch.load(file, weights_only=True)


@pytest.fixture
def fits(monkeypatch):
    """The model and options of each call of `fit`, and the shapes that the network saw."""
    calls, fit = [], ResNet.fit

    def recorded(self, data, **options):
        shapes = []
        calls.append({"model": self, "shapes": shapes, **options})
        with self.module.register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape)):
            return fit(self, data, **options)

    monkeypatch.setattr(ResNet, "fit", recorded)
    return calls


def test_recomputing_convolutions_and_norms_leaves_the_predictions():
    x, y = torch.randn(2, 3, 32, 32), torch.ones(2).long()

    def predictions(recompute):
        torch.manual_seed(0)
        model = ResNet(classes=10, norm="group", groups=2)
        options = {"precision": "float16", "stochastic_rounding": False, "jit_compile": False}
        model.compile("sgd", learning_rate=0.01, recompute=recompute, **options)
        return [(model.train_on_batch(x, y), model.predict_on_batch(x))[1] for _ in range(3)]

    plain = predictions(None)
    assert abs(plain[2] - plain[0]).max() > 0.01
    torch.testing.assert_close(predictions(["*conv*", "*bn*"]), plain, rtol=0, atol=1e-4)


@pytest.mark.parametrize("smoothing", [0.0, 1.0, 0.1, 0.5])
def test_the_smoothed_loss(smoothing):
    logits = torch.rand(4, 10) * 10 - 5
    model = ik.Model(torch.nn.Sequential(torch.nn.PReLU(init=1.0)))  # The identity.
    model.compile(loss=ResNet(classes=10, label_smoothing=smoothing).compile_defaults()["loss"])
    logs = logits.log_softmax(1)
    expected = -(1 - smoothing) * logs[:, 1].mean().item() - smoothing * logs.mean().item()
    assert model.test_on_batch(logits, torch.ones(4).long()) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "line",
    [
        f"--precision 16.16 {GROUP_NORM} {BATCH} --dataloader-worker 1",
        "--precision 16.16 --enable-stochastic-rounding --norm-type batch --micro-batch-size 6"
        " --epoch 6",
        f"--precision 16.32 {GROUP_NORM} {BATCH} --validation-mode during",
        f"--precision 32.32 {GROUP_NORM} --replicas 1 --gradient-accumulation 6",
    ],
)
def test_it_learns_and_prints_both_accuracies(command, line):
    printed = command(f"{CIFAR} --epoch 3 {line} --json")
    trained, tested = percentage(printed, "accuracy:"), percentage(printed, "Accuracy on test set:")
    assert trained == pytest.approx(100 * printed.results["train_accuracy"], abs=0.005)
    assert tested == pytest.approx(100 * printed.results["accuracy"], abs=0.005)
    assert trained > 50


@pytest.mark.slow
def test_replicas_and_a_pipeline_learn_what_one_device_does(command, monkeypatch):
    alive, fit = [], ResNet.fit  # Models that live at the same time share their two processes.
    monkeypatch.setattr(
        ResNet,
        "fit",
        lambda self, data, **options: alive.append(self) or fit(self, data, **options),
    )
    line = f"{CIFAR} --epoch 2 {GROUP_NORM} --micro-batch-size 3 --weight-avg-strategy mean --json"
    line += " --augmentation none"  # Each replica draws its own.
    ways = {
        "one": "--gradient-accumulation 2",
        "replicas": "--replicas 2",
        "pipeline": "--gradient-accumulation 2 --pipeline-splits layer4/0",
    }
    losses, states = [], []
    for name, way in ways.items():
        losses.append(command(f"{line} {way} --checkpoint-output-dir {name}").results["loss"])
        states.append(archive(f"{name}/resnet18_cifar10_2.pt")["model_state_dict"])
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-3)
    torch.testing.assert_close(states[1:], [states[0]] * 2, rtol=1e-2, atol=1e-3)
    half = command(
        f"{CIFAR} --epoch 5 --replicas 2 --precision 16.16 --enable-stochastic-rounding "
        f"{GROUP_NORM} --micro-batch-size 3 --validation-mode none"
    )
    assert percentage(half, "accuracy:") > 50


def test_naming_an_optimizer_selects_the_trainers_defaults(command, fits):
    printed = command(f"train --data cifar10 {COMMON} --epoch 1 {BATCH} --validation-mode none")
    (fit,) = fits
    assert fit["batch_size"] == 6 and max(shape[0] for shape in fit["shapes"]) == 3
    for group in fit["model"].optimizer.param_groups:
        assert (group["lr"], group["momentum"]) == (0.01, 0)
        assert {1e-4 if p.ndim > 1 else 0 for p in group["params"]} == {group["weight_decay"]}
    assert "Accuracy on test set" not in printed.out


@pytest.mark.parametrize("name", ["adamw", "rmsprop --momentum 0.5", "rmsprop_tf"])
def test_the_other_optimizers_train(command, fits, name):
    command(f"{CIFAR} --epoch 2 {GROUP_NORM} --batch-size 18 --optimizer {name} --lr 0.0001")
    first, second = fits[0]["model"].history.history["loss"]
    assert second < first


@pytest.mark.parametrize("precision", ["16.16", "32.32"])
def test_synthetic_data(command, fits, precision):
    command(
        f"train --data synthetic {COMMON} --epoch 1 --iterations 2 --gradient-accumulation 3 "
        f"--precision {precision}"
    )
    assert fits[0]["shapes"] == [(1, 3, 16, 16)] * 6 and len(fits[0]["model"].class_names) == 1000


def test_generated_repeats_one_image_and_synthetic_draws_new_ones():
    def batch(device):
        data = GeneratedImages(1002, 32, 1000, device)
        return data.collate([data[row] for row in (1, 999, 1001)])

    images, labels = batch(None)
    assert labels.tolist() == [1, 999, 1] and (images == images[0]).all()
    assert images.unique().tolist() == list(range(255))
    assert batch(torch.device("cpu"))[0].std(0).mean() > 0.5


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("cifar10", f"{CIFAR} --precision 16.16 --momentum 0.5 --lr-schedule cosine {BATCH}"),
        (
            "generated",
            f"train --data generated {COMMON} --iterations 2 --micro-batch-size 4 "
            "--mixup-alpha 0.1 --cutmix-lambda-low 0.2 --cutmix-lambda-high 0.8",
        ),
    ],
)
def test_restore_is_exact_and_validate_repeats_the_score(command, name, line):
    whole = command(f"{line} --epoch 2 --checkpoint-output-dir saved")
    files = [Path(f"saved/resnet18_{name}_{epoch}.pt") for epoch in (1, 2)]
    assert sorted(Path("saved").iterdir()) == files
    last = archive(files[1])
    assert last["epoch"] == last["args"]["epochs"] == 2 and last["loss"] > 0
    assert last["optimizer_state_dict"]["param_groups"]
    assert last["train_accuracy"] == pytest.approx(percentage(whole, "accuracy:"), abs=0.005)
    files[1].unlink()
    shutil.move("saved", "moved")
    files = [Path("moved", file.name) for file in files]
    for file in files:  # From the last epoch there is nothing left to train.
        restored = command(f"restore --checkpoint-input-path {file}")
        assert percentage(restored, "accuracy:") == percentage(whole, "accuracy:")
    torch.testing.assert_close(
        archive(files[1])["model_state_dict"], last["model_state_dict"], rtol=0, atol=0
    )
    validated = command(f"validate --checkpoint-input-path {files[1]}")
    assert percentage(validated, "test set:") == percentage(whole, "test set:")


@pytest.mark.parametrize(
    ("averaging", "shares"),
    [
        ("--weight-avg-strategy mean --weight-avg-N 2", [0, 0.5, 0.5]),
        ("--weight-avg-strategy exponential --weight-avg-exp-decay 0.9", [0.81, 0.09, 0.1]),
    ],
)
def test_weight_averaging(command, averaging, shares):
    line = f"{CIFAR} --epoch 3 --batch-size 18 {averaging} --json"
    trained = command(
        f"{line} --checkpoint-output-dir saved --checkpoint-input-dir saved --output out"
    )
    assert trained.out.count("Accuracy on test set") == 4
    states = [archive(f"saved/resnet18_cifar10_{n}.pt")["model_state_dict"] for n in (1, 2, 3)]
    expected = states[-1] | {
        key: sum(share * state[key] for share, state in zip(shares, states, strict=True))
        for key in states[0]
        if key.endswith(("weight", "bias"))
    }
    command(f"weight-avg --checkpoint-input-path saved --checkpoint-output-path new {averaging}")
    command(f"{line} --output without_files")
    name = "resnet18_cifar10_3_averaged.pt"
    for file in (f"saved/{name}", f"new/{name}", "out/model.pt", "without_files/model.pt"):
        torch.testing.assert_close(archive(file)["model_state_dict"], expected)
    validated = command(f"validate --checkpoint-input-path new/{name} --json")
    assert validated.results["loss"] == pytest.approx(trained.results["loss"])


def test_epochs_are_ordered_by_number_and_runs_are_not_mixed(command):
    command(
        f"{CIFAR} --epoch 2 --batch-size 18 --validation-mode none --checkpoint-output-dir saved"
    )
    Path("saved/resnet18_cifar10_1.pt").rename("saved/resnet18_cifar10_10.pt")
    line = "weight-avg --checkpoint-input-path saved --checkpoint-output-path saved"
    assert "resnet18_cifar10_10_averaged.pt" in command(line).out
    Path("saved/resnet18_cifar10_2.pt").rename("saved/resnet18_generated_2.pt")
    assert "resnet18_cifar10, resnet18_generated" in command(line, status=1)


def test_mixed_batches_are_averaged_and_validated(command):
    printed = command(
        f"train --data generated {COMMON} --iterations 1 --epoch 2 --micro-batch-size 4 "
        "--mixup-alpha 0.1 --cutmix-lambda-low 0.5 --cutmix-lambda-high 0.5 "
        "--validation-mode after --checkpoint-output-dir saved --checkpoint-input-dir saved "
        "--weight-avg-strategy exponential --weight-avg-exp-decay 0.97 --json"
    )
    each = command("validate --checkpoint-input-path saved --json").results["checkpoints"]
    assert list(each)[-1] == printed.results["averaged_checkpoint"]
    expected = [*printed.results["checkpoints"].values(), printed.results]
    assert [scores["loss"] for scores in each.values()] == [scores["loss"] for scores in expected]


def test_a_longer_run_averages_its_own_last_epochs(command):
    line = f"{CIFAR} --batch-size 18 --validation-mode none"
    line += " --weight-avg-strategy mean --weight-avg-N 2"
    command(f"{line} --epoch 2 --output parts")
    assert "--weight-avg-N" in command(f"{line} --epoch 3 --output parts", status=1)
    for folder in ("parts", "whole"):
        command(f"{line} --epoch 4 --output {folder}")
    parts, whole = (archive(f"{name}/model.pt")["model_state_dict"] for name in ("parts", "whole"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)


def test_another_runs_checkpoints_are_replaced_only_on_request(command):
    line = f"{CIFAR} --batch-size 18 --validation-mode none --checkpoint-output-dir saved"
    command(f"{line} --epoch 2")
    assert "seed was 0 and is now 1" in command(f"{line} --epoch 1 --seed 1", status=1)
    command(f"{line} --epoch 1 --seed 1 --overwrite")
    assert [archive(file)["args"]["seed"] for file in Path("saved").iterdir()] == [1]


def test_half_resolution_then_fine_tuning_of_the_last_layers(command, fits):
    command(
        f"{CIFAR} --epoch 1 --batch-size 18 --half-res-training --fine-tune-epoch 1 "
        "--fine-tune-first-trainable-layer layer3 --checkpoint-output-dir saved --precision 16.32 "
        "--loss-scaling 8 --validation-mode after --weight-avg-strategy exponential"
    )
    assert [shape[-1] for shape in fits[0]["shapes"]] == [8, 16]
    first, second = (archive(f"saved/resnet18_cifar10_{n}.pt")["model_state_dict"] for n in (1, 2))
    changed = {key.split(".")[0] for key in first if not torch.equal(first[key], second[key])}
    assert changed == {"layer3", "layer4", "fc"}
