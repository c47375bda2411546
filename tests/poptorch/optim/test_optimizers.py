import copy
import pickle

import pytest
import torch
from torch import nn

from ipukeras import poptorch
from ipukeras.poptorch import optim
from tests.poptorch.support import (
    Calls,
    Regression,
    assert_same_state,
    batching,
    plain_step,
    rows,
    with_twin,
)

OURS = [optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.LAMB]


def groups(model):
    return [{"params": [model.body.weight]}, {"params": [model.body.bias], "lr": 0.05}]


@pytest.mark.parametrize("package", [torch.optim, optim])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("Adam", {"weight_decay": 0.1, "betas": (0.5, 0.7), "eps": 0.01}),
        ("AdamW", {"weight_decay": 0.1}),
        ("RMSprop", {"weight_decay": 0.1}),
        ("RMSprop", {"momentum": 0.5, "centered": True, "alpha": 0.8}),
    ],
)
def test_updates_equal_torch_s(package, name, settings):
    model, twin = with_twin(Regression())
    extras = {"loss_scaling": 64.0} if package is optim else {}
    optimizer = getattr(package, name)(groups(model), lr=0.01, **settings, **extras)
    reference = getattr(torch.optim, name)(groups(twin), lr=0.01, **settings)
    executor = poptorch.trainingModel(model, optimizer=optimizer)
    for _ in range(4):
        x, y = rows(3)
        executor(x, y)
        twin.zero_grad()
        twin(x, y)[1].backward()
        reference.step()
    assert_same_state(model, twin)


def follow(make, steps=2, start=(3.0, 4.0), gradient=(0.6, 0.8)):
    """The weight and optimizer after some steps along a constant gradient."""
    forward = lambda self, g: poptorch.identity_loss(self.w * g, "sum")  # noqa: E731
    model = Calls(forward, w=nn.Parameter(torch.tensor(start)))
    optimizer = make(model.parameters())
    executor = poptorch.trainingModel(model, optimizer=optimizer)
    for _ in range(steps):
        executor(torch.tensor(gradient))
    return (torch.tensor(start) - model.w.detach()), optimizer


G = torch.tensor([0.6, 0.8])
TF_SQUARES = (0.5 + 0.5 * G**2, 0.25 + 0.75 * G**2)
TF_MOVES = [0.1 * G / (square + 0.1).sqrt() for square in TF_SQUARES]


@pytest.mark.parametrize(
    ("kind", "settings", "steps", "moved"),
    [
        (optim.SGD, {"dampening": 0.25}, 2, 0.15 * G),
        (optim.SGD, {"dampening": 0.5, "momentum": 0.5}, 2, 0.125 * G),
        (
            optim.SGD,
            {"momentum": 0.5, "use_combined_accum": True, "velocity_scaling": 8},
            2,
            0.25 * G,
        ),
        (optim.SGD, {"max_grad_norm": 0.5, "loss_scaling": 16}, 1, 0.05 * G),
        (optim.SGD, {"max_grad_norm": 2.0}, 1, 0.1 * G),
        (
            optim.AdamW,
            {"biasCorrection": False, "betas": (0.5, 0.75), "eps": 0.2, "weight_decay": 0},
            1,
            0.05 * G / (0.5 * G + 0.2),
        ),
        (optim.LAMB, {"weight_decay": 0}, 1, torch.full((2,), 0.5 / 2**0.5)),
        (
            optim.LAMB,
            {"weight_decay": 0, "max_weight_norm": 2.0},
            1,
            torch.full((2,), 0.2 / 2**0.5),
        ),
        (optim.LAMB, {"weight_decay": 0, "max_weight_norm": 0.0}, 1, torch.full((2,), 0.1)),
        (
            optim.RMSprop,
            {"use_tf_variant": True, "alpha": 0.5, "eps": 0.1, "momentum": 0.5},
            2,
            1.5 * TF_MOVES[0] + TF_MOVES[1],
        ),
    ],
)
def test_poptorch_s_own_formulas(kind, settings, steps, moved):
    found, _ = follow(lambda weights: kind(weights, lr=0.1, **settings), steps)
    torch.testing.assert_close(found, moved)


def test_lamb_also_steps_on_the_host():
    weight = nn.Parameter(torch.tensor([3.0, 4.0]))
    optimizer = optim.LAMB([weight], lr=0.1)
    for _ in range(3):
        weight.grad = G.clone()
        optimizer.step()
    moved, _ = follow(lambda weights: optim.LAMB(weights, lr=0.1), 3)
    torch.testing.assert_close(weight.detach(), torch.tensor([3.0, 4.0]) - moved)


@pytest.mark.parametrize("kind", [optim.LAMB, optim.AdamW])
def test_steps_on_the_host_store_the_moments_under_poparts_names(kind):
    weight = nn.Parameter(torch.tensor([3.0, 4.0]))
    optimizer = kind([weight], betas=(0.5, 0.75), bias_correction=False)
    weight.grad = G.clone()
    optimizer.step()
    expected = {"Accl1": 0.5 * G, "Accl2": 0.25 * G**2, "step": torch.tensor(1.0)}
    torch.testing.assert_close(optimizer.state_dict()["state"][0], expected)


def test_the_state_has_the_chosen_types_and_scale():
    _, adam = follow(lambda w: optim.Adam(w, firstOrderMomentumAccumType=torch.half))
    types = {name: value.dtype for name, value in adam.state_dict()["ipu_state"].items()}
    assert types == {"Accl1___w": torch.half, "Accl2___w": torch.float, "Step___w": torch.float}
    _, sgd = follow(lambda w: optim.SGD(w, 0.1, momentum=0.5, loss_scaling=4.0))
    torch.testing.assert_close(sgd.state_dict()["ipu_state"], {"Accl1___w": 4 * 1.5 * G})
    assert sgd.state_dict()["ipu_param"]["lossScaling_FLOAT"] == 4


@pytest.mark.parametrize("kind", [*OURS, torch.optim.SGD, torch.optim.AdamW])
def test_edits_take_effect_only_at_set_optimizer(kind):
    model, (x, y) = Regression(), rows(2)
    optimizer = kind(model.parameters(), lr=0.0)
    executor = poptorch.trainingModel(model, optimizer=optimizer)
    first = executor(x, y)[1]
    optimizer.param_groups[0]["lr"] = 0.01
    assert executor(x, y)[1] == executor(x, y)[1] == first
    executor.setOptimizer(optimizer)
    assert executor(x, y)[1] == first > executor(x, y)[1]


def test_a_new_optimizer_and_a_new_scale_keep_the_velocity():
    model, twin = with_twin(Regression())
    executors = [
        poptorch.trainingModel(each, optimizer=optim.SGD(each.parameters(), 0.1, momentum=0.9))
        for each in (model, twin)
    ]
    for scale in (8.0, 1.0, 2.0):
        x, y = rows(2)
        for executor in executors:
            executor(x, y)
        executors[0].setOptimizer(optim.SGD(model.parameters(), 0.1, 0.9, loss_scaling=scale))
    assert_same_state(model, twin)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))]
)
def test_extras_survive_copying(duplicate, capsys):
    _, optimizer = follow(lambda w: optim.SGD(w, 0.1, velocity_scaling=128, loss_scaling=2.0))
    assert "velocity_scaling value ignored" in capsys.readouterr().err
    twin = duplicate(optimizer)
    assert (twin.loss_scaling, twin.param_groups[0]["velocity_scaling"]) == (2.0, 128)
    assert not twin.variable_attrs.isConstant("loss_scaling")
    assert twin.variable_attrs.isConstant("momentum")


@pytest.mark.parametrize("is_loaded_late", [False, True])
@pytest.mark.parametrize("kind", OURS)
def test_training_resumes_from_a_state_dict(kind, is_loaded_late, tmp_path):
    def make(model, lr):
        optimizer = kind(model.parameters(), lr, **({"momentum": 0.9} if kind is optim.SGD else {}))
        assert optimizer.state_dict()["ipu_state"] is None
        return poptorch.trainingModel(model, optimizer=optimizer), optimizer

    model, (x, y) = Regression(), rows(2)
    executor, optimizer = make(model, 0.1)
    executor(x, y)
    torch.save(optimizer.state_dict(), tmp_path / "state")
    twin = copy.deepcopy(model)
    resumed, fresh = make(twin, 0.5)
    if is_loaded_late:
        resumed.compile(x, y)
    fresh.load_state_dict(torch.load(tmp_path / "state"))
    executor(*(batch := rows(2)))
    resumed(*batch)
    assert_same_state(model, twin, atol=0, rtol=0)
    resumed.destroy()
    torch.testing.assert_close(fresh.state_dict()["ipu_state"], optimizer.state_dict()["ipu_state"])


def test_foreign_state_is_refused():
    model = Regression()
    optimizer = optim.Adam(model.parameters())
    with pytest.raises(RuntimeError, match="Only IPU optimizer states"):
        optimizer.load_state_dict(torch.optim.Adam(model.parameters()).state_dict())
    state = follow(optim.Adam)[1].state_dict()
    optimizer.load_state_dict({key: state[key] for key in ("ipu_state", "ipu_param")})
    with pytest.raises(poptorch.Error, match="does not fit"):
        poptorch.trainingModel(model, optimizer=optimizer)(*rows(2))


def test_entries_that_a_state_lacks_are_passed_over_with_a_warning(capsys):
    state = follow(optim.Adam)[1].state_dict()
    del state["ipu_state"]["Accl2___w"]

    def loaded(weights):
        optimizer = optim.Adam(weights)
        optimizer.load_state_dict(state)
        return optimizer

    assert follow(loaded, steps=1)[1].state_dict()["ipu_state"]["Step___w"] == 3
    assert "lacks or has in excess: Accl2___w" in capsys.readouterr().err


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_the_optimizer_sets_the_hyperparameters(duplicate):
    model, twin = with_twin(Regression())
    optimizer = optim.SGD(model.parameters(), 0.0, velocity_scaling=128, use_combined_accum=True)
    executor, (x, y) = poptorch.trainingModel(model, optimizer=optimizer), rows(2)
    executor(x, y)
    other = duplicate(optimizer)
    other.param_groups[0]["lr"] = 0.01
    executor.setOptimizer(other)
    executor(x, y)
    plain_step(twin, twin(x, y)[1])
    assert_same_state(model, twin)


def test_what_cannot_be_honoured_raises():
    weights = list(Regression().parameters())
    with pytest.raises(ValueError, match="amsgrad"):
        optim.AdamW(weights, amsgrad=True)
    with pytest.raises(ValueError, match="amsgrad"):
        poptorch.trainingModel(Regression(), optimizer=torch.optim.Adam(weights, amsgrad=True))
    with pytest.raises(poptorch.Error, match="Unsupported optimizer type Adagrad"):
        poptorch.trainingModel(Regression(), optimizer=torch.optim.Adagrad(weights))
    with pytest.raises(AssertionError, match="accum_type"):
        optim.LAMB(weights, accum_type=torch.int32)
    with pytest.raises(TypeError, match="velocity_scaling"):
        optim.Adam(weights, velocity_scaling=2.0)


@pytest.mark.parametrize("is_relaxed", [False, True])
def test_what_is_ignored_warns_once(capsys, is_relaxed):
    class Custom(torch.optim.SGD):
        def step(self):
            raise NotImplementedError

    model = Regression()
    optimizer = Custom(model.parameters(), lr=0.1)
    options = poptorch.Options().relaxOptimizerAttributesChecks(is_relaxed)
    executor = poptorch.trainingModel(model, options, optimizer)
    optimizer.loss_scaling, optimizer.param_groups[0]["moment"] = 2.0, 0.9
    executor(*rows(2))
    executor.setOptimizer(optimizer)
    log = capsys.readouterr().err
    assert log.count("own step method is ignored") == 1
    assert log.count("Ignoring unexpected") == (0 if is_relaxed else 2)


@pytest.mark.parametrize(
    ("accum_type", "is_combined", "expected"),
    [(None, False, "Post"), (torch.half, False, "Running"), (torch.half, True, "Post")],
)
def test_half_accumulators_keep_a_running_mean(accum_type, is_combined, expected):
    forward = lambda self, g: poptorch.identity_loss(self.w * g, "sum")  # noqa: E731
    model, options = Calls(forward, w=nn.Parameter(torch.zeros(1))), batching(accumulation=3)
    optimizer = optim.SGD([model.w], 1.0, accumType=accum_type, use_combined_accum=is_combined)
    executor = poptorch.trainingModel(model, options, optimizer)
    executor(torch.full((3,), 40001.0))  # their sum overflows float16, whose nearest is 40000
    assert model.w.item() == pytest.approx(-40000 if expected == "Running" else -40001, abs=0.1)
    name = "meanAccumulationAndReplicationReductionStrategy"
    assert getattr(executor.options.Training, name).name == expected
    assert getattr(options.Training, name).name == "Post"
    if expected == "Post":
        with pytest.raises(ValueError, match="is already compiled"):
            executor.setOptimizer(optim.Adam([model.w], accum_type=torch.half))
