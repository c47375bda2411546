"""Other libraries' schedulers follow their own loops, and a group's rate may be None or 0."""

import copy
import csv
import functools
import os

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator
from diffusers import optimization as of_diffusers
from timm import scheduler as of_timm
from torch.nn import functional
from torch.optim import lr_scheduler as of_torch
from torch.optim.swa_utils import SWALR
from transformers.optimization import Adafactor, AdafactorSchedule, GreedyLR

import ipukeras as ik
from ipukeras import callbacks as cb
from tests.support.files import events
from tests.support.training import assert_same, compiled, fit, mlp, table

pytestmark = [pytest.mark.usefixtures("in_own_folder"), pytest.mark.filterwarnings("ignore")]
EPOCHS, BATCH, UPDATES = 5, 8, 15


def sgd(module, rates=(0.1, 0.03), scales=None):
    groups = [{"params": module[at].parameters()} for at in (0, 2)]
    for number, group in enumerate(groups):
        group |= {"lr_scale": scales[number]} if scales else {"lr": rates[number]}
    return torch.optim.SGD(groups, 0.1, momentum=0.9)


class Noam:
    """As tutorials write one, with no base class."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = 0.1 / self.count**0.5


def both(optimizer):
    return [of_torch.LinearLR(optimizer, 0.1, 1, 3), of_torch.LambdaLR(optimizer, lambda n: 0.9**n)]


def accelerated(optimizer):
    return Accelerator(cpu=True).prepare(optimizer, of_torch.StepLR(optimizer, 2, 0.7))


FREE = {  # of which only the user knows what they count
    "step": lambda o: of_torch.StepLR(o, 2, 0.7),
    "multi-step": lambda o: of_torch.MultiStepLR(o, [1, 3], 0.5),
    "multiplicative": lambda o: of_torch.MultiplicativeLR(o, lambda _: 0.9),
    "constant": lambda o: of_torch.ConstantLR(o, total_iters=3),
    "exponential": lambda o: of_torch.ExponentialLR(o, 0.9),
    "polynomial": lambda o: of_torch.PolynomialLR(o, 20, 2),
    "cosine": lambda o: of_torch.CosineAnnealingLR(o, UPDATES),
    "restarts": lambda o: of_torch.CosineAnnealingWarmRestarts(o, 2, 2),
    "cyclic": lambda o: of_torch.CyclicLR(o, 0.01, 0.2, 2, scale_fn=lambda n: 1 / n),
    "one cycle": lambda o: of_torch.OneCycleLR(o, [0.2, 0.1], UPDATES),
    "sequential": lambda o: of_torch.SequentialLR(o, both(o), [3]),
    "chained": lambda o: of_torch.ChainedScheduler(both(o)),
    "averaging": lambda o: SWALR(o, 0.01, 4),
    "transformers": lambda o: transformers.get_scheduler("cosine", o, 2, UPDATES),
    "diffusers": lambda o: of_diffusers.get_scheduler("polynomial", o, None, 2, UPDATES),
    "accelerate": accelerated,
    "own": Noam,
}
WARM = {"warmup_t": 2, "warmup_lr_init": 0.01}
TIMM = {
    "epochs": lambda o: of_timm.CosineLRScheduler(o, EPOCHS, noise_range_t=2, **WARM),
    "updates": lambda o: of_timm.PolyLRScheduler(o, UPDATES, t_in_epochs=False, **WARM),
    "plateau": lambda o: of_timm.PlateauLRScheduler(o, 0.5, 1, 0.9, mode="min"),
}
SCORED = {
    "torch": lambda o: of_torch.ReduceLROnPlateau(o, factor=0.5, patience=1, threshold=0.9),
    "transformers": lambda o: GreedyLR(o, patience=0, smooth=True, window_size=2),
}


def built(start, make, **settings):
    optimizer = sgd(module := copy.deepcopy(start), **settings)
    made = make(optimizer)
    return module, *(made if isinstance(made, tuple) else (optimizer, made))


def assert_follows(make, place, after_update=None, after_epoch=None, **settings):
    """The plain loop, `fit`, and a `fit` that is broken off twice all end alike."""
    start, (x, y), held_out = mlp(), table(22), table(9)
    module, optimizer, scheduler = built(start, make, **settings)
    for epoch in range(EPOCHS):
        for number, rows in enumerate(torch.arange(22).split(BATCH), 3 * epoch + 1):
            optimizer.zero_grad()
            functional.cross_entropy(module(x[rows]), y[rows]).backward()
            optimizer.step()
            after_update and after_update(scheduler, number)
        score = functional.cross_entropy(module(held_out[0]), held_out[1]).item()
        after_epoch and after_epoch(scheduler, epoch, score)

    def run(*callbacks):
        own, optimizer, scheduler = built(start, make, **settings)
        rate = scheduler if place == "compile" else None
        model = compiled(own, optimizer, learning_rate=rate, seed=0)
        callbacks += () if rate else (cb.LearningRateScheduler(scheduler),)
        options = {"epochs": EPOCHS, "validation_data": held_out, "callbacks": callbacks}
        fit(model, x, y, batch_size=BATCH, **options)
        return own

    assert_same(whole := run(), module)
    for last in (1, 3):
        crash = cb.LambdaCallback(on_epoch_end=lambda epoch, _, last=last: 1 / (last - epoch))
        with pytest.raises(ZeroDivisionError):
            run(crash, cb.BackupAndRestore("backup", save_freq=2))
    assert_same(run(cb.BackupAndRestore("backup", save_freq=2)), whole, tolerance=0)


@pytest.mark.parametrize("name", FREE)
def test_a_scheduler_counts_updates_in_compile_and_epochs_in_the_callback(name):
    assert_follows(FREE[name], "compile", after_update=lambda each, _: each.step())
    assert_follows(FREE[name], "callback", after_epoch=lambda each, *_: each.step())


@pytest.mark.parametrize("scales", [None, (0.25, 1.0)])
@pytest.mark.parametrize(
    ("name", "place"), [*((n, "compile") for n in TIMM), ("epochs", "fit"), ("plateau", "fit")]
)
def test_timms_schedulers_are_called_as_its_own_script_calls_them(name, place, scales):
    def after_epoch(scheduler, epoch, score):
        scheduler.step(epoch + 1, score)

    assert_follows(TIMM[name], place, lambda s, n: s.step_update(n), after_epoch, scales=scales)


@pytest.mark.parametrize("name", SCORED)
@pytest.mark.parametrize("place", ["compile", "callback"])
def test_a_scheduler_that_follows_a_score_gets_that_of_validation(name, place):
    assert_follows(SCORED[name], place, after_epoch=lambda each, _, score: each.step(score))


def test_a_scheduler_in_the_wrong_place_or_with_the_wrong_score_is_refused():
    def run(make, is_compiled=False, **options):
        module, optimizer, scheduler = built(mlp(), make)
        rate = scheduler if is_compiled else None
        model = compiled(module, optimizer, metrics=["accuracy"], learning_rate=rate)
        callback = cb.LearningRateScheduler(scheduler, **options)
        fit(model, *table(), epochs=2, validation_split=0.3, callbacks=[callback])
        return scheduler

    rising = functools.partial(of_torch.ReduceLROnPlateau, mode="max")
    with pytest.raises(ValueError, match="counts updates"):
        run(TIMM["updates"])
    with pytest.raises(ValueError, match="monitor="):
        run(rising)
    with pytest.raises(ValueError, match="another optimizer"):
        run(lambda _: TIMM["epochs"](sgd(mlp())))
    assert run(rising, is_compiled=True, monitor="val_accuracy").last_epoch == 2


def test_a_schedule_of_keras_stands_for_the_group_of_its_peak():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    schedule = keras.optimizers.schedules.CosineDecay(0.0, 9, warmup_target=0.03, warmup_steps=2)
    model, seen = compiled(module := mlp(), sgd(module), learning_rate=schedule), []
    look = cb.LambdaCallback(on_train_batch_begin=lambda *_: seen.append(rates_of(model)))
    fit(model, *table(), batch_size=BATCH, callbacks=[look])
    expected = [[float(schedule(n)) * ratio for ratio in (0.1 / 0.03, 1)] for n in range(5)]
    torch.testing.assert_close(seen, expected, rtol=1e-6, atol=0)


def rates_of(model):
    rates = [group["lr"] for group in model.optimizer.param_groups]
    return [None if rate is None else float(rate) for rate in rates]


def adafactor(module, *rates):
    groups = [
        {"params": module[at].parameters(), "lr": rate, "relative_step": rate is None}
        for at, rate in zip((0, 2), rates, strict=True)
    ]
    return Adafactor(groups)


OPTIMIZERS = {
    "first at 0": (lambda m: sgd(m, (0.0, 0.5)), [0, 0.25]),
    "last at 0": (lambda m: sgd(m, (0.5, 0)), [0.25, 0]),
    "first None": (lambda m: adafactor(m, None, 0.5), [None, 0.25]),
    "tensors": (lambda m: sgd(m, torch.tensor([0.5, 0.125]).unbind()), [0.25, 0.0625]),
    "one tensor": (lambda m: sgd(m, [torch.tensor(0.5)] * 2), [0.25, 0.25]),
}
HALVING = {
    "assigned": lambda: [cb.LambdaCallback()],
    "function": lambda: [cb.LearningRateScheduler(lambda n, rate: rate / 2 if n == 2 else rate)],
    "plateau": lambda: [cb.ReduceLROnPlateau("loss", 0.5, 1, 1, min_delta=99, cooldown=9)],
    "schedule": list,
}


@pytest.mark.parametrize("way", HALVING)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_writer_and_reader_bears_a_rate_of_0_none_or_a_tensor(name, way):
    (make, expected), start, data = OPTIMIZERS[name], mlp(), table()

    def run(*callbacks):
        schedule = ik.schedules.StepDecay(0.5, 4, 0.5) if way == "schedule" else None
        module = copy.deepcopy(start)
        model = compiled(module, make(module), learning_rate=schedule, seed=0)
        if way == "assigned":
            model.learning_rate /= 2
        callbacks += (*HALVING[way](), cb.TensorBoard(update_freq=1), cb.BackupAndRestore("backup"))
        fit(model, *data, epochs=3, verbose=1, callbacks=callbacks)
        return model

    with pytest.raises(ZeroDivisionError):
        run(cb.LambdaCallback(on_epoch_end=lambda epoch, _: 1 / (2 - epoch)))
    resumed, whole = run(), run()
    assert rates_of(resumed) == rates_of(whole) == expected and whole.learning_rate == 0.25
    assert events("logs/train").Scalars("epoch_learning_rate")[-1].value == 0.25
    assert_same(resumed.module, whole.module, tolerance=0)
    if "None" not in name:  # only torch's optimizers are rebuilt
        whole.save("model.pt")
        assert rates_of(ik.load_model("model.pt", mlp())) == expected


@pytest.mark.parametrize("scheduled", [False, True])
def test_an_optimizer_that_chooses_its_rate_is_left_to_do_so(scheduled):
    optimizer = Adafactor((module := mlp()).parameters(), lr=None)
    model = compiled(
        module, optimizer, learning_rate=AdafactorSchedule(optimizer) if scheduled else None
    )
    callbacks = [cb.TensorBoard(), cb.CSVLogger("log.csv"), cb.BackupAndRestore("backup")]
    if not scheduled:
        callbacks += [cb.LearningRateScheduler(lambda _, rate: rate), *HALVING["plateau"]()]
    fit(model, *table(), epochs=3, verbose=1, callbacks=callbacks)
    with open("log.csv") as file:
        assert model.learning_rate is None and next(csv.reader(file)) == ["epoch", "loss"]
    with pytest.raises(ValueError, match="chooses its own"):
        model.learning_rate = 0.1
    with pytest.raises(ValueError, match="chooses its own"):
        compiled(module, optimizer, learning_rate=0.1)


def test_a_group_at_0_stays_there_until_the_user_raises_it():
    optimizer = sgd(module := mlp(), (0.0, 0.5))
    assert rates_of(compiled(module, optimizer, learning_rate=np.float32(0))) == [0, 0]
    assert rates_of(compiled(module, optimizer, learning_rate=torch.tensor(0.25))) == [0, 0.25]
    model = compiled(module, optimizer, learning_rate=lambda _: 0.5)
    optimizer.param_groups[0]["lr"] = 0.125
    fit(model, *table())
    assert rates_of(model) == [0.125, 0.5]
