"""`train_step` and its kin, `minimize`, several optimizers and `ik.log`."""

import collections
import copy
import functools
import runpy
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ipukeras as ik
from ipukeras.compiler_core.distributed import launcher
from tests.support import meshes, own_steps
from tests.support.files import points
from tests.support.own_steps import BATCH, GAN, KINDS, data, epoch_means
from tests.support.training import assert_same, compiled, fit, mlp, normed, plain_loop, sgd, table

EAGER = {"jit_compile": False, "device": "cpu", "seed": 0}
WAYS = {
    "eager": {},
    "compiled": {"jit_compile": True},
    "parts": {"micro_batch_size": 5},
    "compiled parts": {"micro_batch_size": 4, "jit_compile": True},
    "recomputed": {"micro_batch_size": 5, "recompute": [nn.Linear], "loss_scaling": 64},
    "replicas": {"replicas": 2},
    "parts of replicas": {"replicas": 2, "micro_batch_size": 4},
}


def with_workers(options):
    if options.get("replicas") or options.get("pipeline"):
        meshes.KEPT[2] = launcher.started(2, torch.device("cpu"))
    return EAGER | options


def last(history):
    return {name: values[-1] for name, values in history.items() if name != "loss_scale"}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_equals_its_plain_loop(kind, way, captures):
    model, threads = kind().compiled(**with_workers(WAYS[way])), torch.get_num_threads()
    expected, losses = model.plain_loop(*data())
    logs = last(fit(model, *data(), batch_size=BATCH, epochs=2))
    assert_same(model.module, expected)
    assert {n: logs[n] for n in losses[0]} == pytest.approx(epoch_means(losses), rel=1e-5)
    assert bool(captures) == ("compiled" in way) and len(captures) <= 6
    assert torch.get_num_threads() == threads


@pytest.mark.slow
def test_a_teacher_beside_the_module_is_an_input_of_the_real_build():
    model, (x, y) = own_steps.Distiller().compiled(jit_compile=True), data()
    expected, _ = model.plain_loop(x[:24], y[:24])
    fit(model, x[:24], y[:24], batch_size=BATCH, epochs=2)
    assert_same(model.module, expected)


class Kill(ik.callbacks.Callback):
    def __init__(self, updates):
        self.left = updates

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            raise RuntimeError("killed")


@pytest.mark.parametrize("way", ["eager", "compiled parts", "replicas"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_resumes_exactly(kind, way, tmp_path, captures):
    def run(folder, updates):
        torch.manual_seed(0)
        rate = ik.schedules.ExponentialDecay(0.1, 3, 0.5)
        model = kind().compiled(**with_workers(WAYS[way]), learning_rate=rate)
        backup = ik.callbacks.BackupAndRestore(tmp_path / folder, save_freq=2)
        history = model.fit(*data(), BATCH, 3, verbose=0, callbacks=[backup, Kill(updates)])
        return model.module, history.history

    unbroken, history = run("unbroken", -1)
    with pytest.raises(RuntimeError, match="killed"):
        run("broken", 5)
    resumed, found = run("broken", 6)  # which a run from the start would not survive
    assert_same(resumed, unbroken, tolerance=0)
    assert found == history


class Replayer(ik.Model):
    def __init__(self):
        super().__init__(mlp(5, 3))
        self.memory, self.calls = collections.deque(maxlen=3), 0
        self.lock, self.held_out = threading.Lock(), torch.full((7,), 1234.5)

    def train_step(self, data):
        self.memory.append(data)
        self.calls += 1
        x, y = self.memory[np.random.randint(len(self.memory))]
        return {"loss": self.minimize(lambda d: F.mse_loss(self(d[0]), d[1]) / self.calls, (x, y))}


def test_a_backup_holds_the_attributes_that_training_changes(tmp_path):
    def run(folder, updates, **options):
        torch.manual_seed(0)
        np.random.seed(0)
        model = Replayer()
        model.compile(sgd, **with_workers(options))
        backup = ik.callbacks.BackupAndRestore(tmp_path / folder, save_freq=2)
        fit(model, *data(), batch_size=BATCH, epochs=3, callbacks=[backup, Kill(updates)])
        return model

    unbroken = run("unbroken", -1)
    with pytest.raises(RuntimeError, match="killed"):
        run("broken", 5)
    newest = max((tmp_path / "broken").glob("*.pt"), key=lambda path: path.stat().st_mtime_ns)
    assert torch.load(newest)["resume"]["attributes"].keys() == {"memory", "calls"}
    resumed = run("broken", 6)
    assert_same(resumed.module, unbroken.module, tolerance=0)
    assert (resumed.calls, resumed.memory.maxlen) == (9, 3)
    assert_same(run("replicas", -1, replicas=2).module, unbroken.module)


def test_a_saved_subclass_goes_on_with_each_optimizer(tmp_path):
    def start():
        torch.manual_seed(0)
        model = GAN()
        d, g = (torch.optim.Adam(model.module[name].parameters(), 0.01) for name in "dg")
        rates = {"d": lambda step: 0.01, "g": torch.optim.lr_scheduler.StepLR(g, 2, 0.5)}
        rates["d"] = ik.schedules.ExponentialDecay(0.01, 2, 0.5)
        model.compile({"d": d, "g": g}, learning_rate=rates, **EAGER)
        fit(model, *data(), batch_size=BATCH)
        return model

    unbroken = start()
    unbroken.save(tmp_path / "gan.pt")
    loaded = ik.load_model(tmp_path / "gan.pt", GAN())
    for model in (unbroken, loaded):
        fit(model, *data(), batch_size=BATCH)
    assert_same(loaded.module, unbroken.module, tolerance=0)
    rates = {name: each.param_groups[0]["lr"] for name, each in loaded.optimizer.items()}
    assert rates == pytest.approx({"d": 0.01 * 0.5 ** (12 / 2), "g": 0.01 * 0.5 ** (6 // 2)})
    with pytest.warns(UserWarning, match="train_step=GAN"):
        bare = ik.load_model(tmp_path / "gan.pt", GAN().module)
    with pytest.raises(RuntimeError, match="compile"):
        bare.fit(*data())


def test_callbacks_cover_each_optimizer(tmp_path):
    model = GAN().compiled(**EAGER)
    callbacks = [
        ik.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        ik.callbacks.ReduceLROnPlateau("g", factor=0.1, patience=1, mode="min", min_delta=9),
        ik.callbacks.TensorBoard(tmp_path, histogram_freq=1),
        ik.callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    history = fit(model, *data(), batch_size=BATCH, epochs=2, callbacks=callbacks, verbose=1)
    rates = [model.optimizer[name].param_groups[0]["lr"] for name in "dg"]
    assert rates == pytest.approx([0.01 / 40, 0.1 / 40])
    assert [v for _, v in points(tmp_path / "train", "epoch_d")] == pytest.approx(history["d"])
    twin = GAN().compiled(**EAGER)
    with pytest.raises(ValueError, match=r"monitors 'loss'.*'d'"):
        fit(twin, *data(), callbacks=[ik.callbacks.EarlyStopping("loss")])


def test_optimizers_by_name_get_the_submodules_of_their_keys():
    model = GAN()
    model.compile({"d": "adam", "g": "rmsprop"}, learning_rate=2e-4, **EAGER)
    for name, optimizer in model.optimizer.items():
        (group,) = optimizer.param_groups
        assert (set(group["params"]), group["lr"]) == (set(model.module[name].parameters()), 2e-4)
    with pytest.raises(ValueError, match="'critic' names no submodule"):
        model.compile({"critic": "adam", "g": "adam"})
    with pytest.raises(ValueError, match="Override train_step"):
        ik.Model(model.module).compile({"d": "adam", "g": "adam"})


def stepping(step, module=None, loss=None, metrics=None, name="train_step", **options):
    model = type("Own", (ik.Model,), {name: step})(module or mlp())
    model.compile(sgd, loss, metrics, **with_workers(options))
    return model


def entropy(model, data):
    return F.cross_entropy(model(data[0]), data[1])


def only_minimizes(self, data):
    return {"loss": self.minimize(functools.partial(entropy, self), data)}


@pytest.mark.parametrize(
    "options",
    [
        {"clip_norm": 0.1, "micro_batch_size": 4},
        {"precision": "mixed_bfloat16"},
        {"precision": "bfloat16", "stochastic_rounding": False},
        {"precision": "mixed_float16", "loss_scaling": 128},
        {"pipeline": ["3"]},
        {"memory_limit": 2000},
    ],
    ids=str,
)
def test_minimize_is_the_built_in_update_under_each_option(options):
    x, y, module = *table(36), normed()
    theirs = compiled(copy.deepcopy(module), sgd, **with_workers(options))
    ours = stepping(only_minimizes, module, **options)
    histories = [fit(model, x, y, batch_size=12) for model in (ours, theirs)]
    assert_same(module, theirs.module, 2e-2 if "precision" in options else 1e-5)
    assert histories[0]["loss"] == pytest.approx(histories[1]["loss"], rel=1e-2)
    plans = [model._state.setup.plan for model in (ours, theirs)]
    assert plans[0] == plans[1] and ("memory_limit" not in options or plans[0].micro_batch_size)


def test_each_optimizer_has_its_own_loss_scale():
    class Steep(GAN):
        def critic_loss(self, data):
            return super().critic_loss(data) * 20

    logs = last(fit(Steep().compiled(**EAGER, precision="mixed_float16"), *data(), batch_size=4))
    assert logs["d_loss_scale"] < logs["g_loss_scale"] and logs["skipped_updates"] > 0


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 4}], ids=str)
def test_a_step_can_extend_the_built_in_one(options):
    def step(self, data):
        logs = ik.Model.train_step(self, data)
        return {**logs, "twice": 2 * logs["loss"]}

    x, y, module, metrics = *table(), mlp(), ["accuracy", "auc"]
    theirs = compiled(copy.deepcopy(module), sgd, metrics=metrics)
    ours = stepping(step, module, "crossentropy", metrics, **options)
    found, expected = (last(fit(model, x, y, batch_size=12)) for model in (ours, theirs))
    assert found == pytest.approx({**expected, "twice": 2 * expected["loss"]})
    assert_same(module, theirs.module)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_own_steps_of_testing_and_predicting(precision):
    class Own(ik.Model):
        def test_step(self, data):
            x, y, weight = data
            assert not (torch.is_grad_enabled() or self.module.training)
            ik.log("weight", weight)
            return {"top": self(x).amax(1), **self.compute_metrics(x, y, self(x))}

        def predict_step(self, data):
            return {"class": super().predict_step(data).argmax(1)}

    x, y, weight, model = *table(), torch.rand(37), Own(normed())
    model.compile("sgd", "crossentropy", ["accuracy", "auc"], precision=precision, **EAGER)
    plain = compiled(model.module, metrics=["accuracy", "auc"], precision=precision)
    logits, expected = (
        plain.predict(x, verbose=0),
        plain.evaluate(x, y, verbose=0, return_dict=True),
    )
    expected |= {"top": logits.max(1).mean(), "weight": weight.mean().item()}
    del expected["loss"]
    found = model.evaluate(x, y, 10, 0, weight, return_dict=True)
    assert found == pytest.approx(expected, rel=1e-5)
    assert (model.predict(x, 10, verbose=0)["class"] == logits.argmax(1)).all()
    history = model.fit(x, y, 37, verbose=0, validation_data=(x, y, weight))
    assert history.val_epoch == [0] and "val_top" in history.history


@pytest.mark.parametrize("way", ["eager", "compiled", "parts", "replicas"])
def test_compute_loss_replaces_the_loss_of_the_built_in_steps(way, captures):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return ik.Model.compute_loss(self, x, y, y_pred, sample_weight) + y_pred.square().mean()

    def loss_of(module, rows):
        logits = module(x[rows])
        losses = F.cross_entropy(logits, y[rows], reduction="none")
        return (losses * weight[rows]).mean() + logits.square().mean()

    x, y, weight, module = *table(), torch.rand(37), mlp()
    expected = plain_loop(module, sgd, loss_of, 37, 12)
    model = stepping(compute_loss, module, "ce", ["accuracy"], "compute_loss", **WAYS[way])
    fit(model, x, y, batch_size=12, sample_weight=weight)
    assert_same(module, expected)
    accuracy = (expected(x).argmax(1) == y).float().mean().item()
    found = model.evaluate(x, y, 12, 0, weight)
    assert found == pytest.approx([loss_of(expected, slice(None)).item(), accuracy])


class Logging(nn.Linear):
    def forward(self, x):
        ik.log("first", x[:, 0])
        ik.log("gain", self.gain)
        return super().forward(x).tanh()


@pytest.mark.parametrize("way", [*WAYS, "stages"])
def test_log_gives_the_mean_over_rows(way, captures):
    options = WAYS.get(way, {"pipeline": ["1"]})
    x, y, module = *table(), nn.Sequential(Logging(5, 4), nn.Linear(4, 3))
    module[0].gain = 1.0
    model = compiled(module, **with_workers(options))
    change = ik.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(module[0], "gain", 0.5))
    history = fit(
        model, x, y, batch_size=12, epochs=2, validation_data=(x[:9], y[:9]), callbacks=[change]
    )
    assert history["first"] == pytest.approx([x[:, 0].mean().item()] * 2)
    assert history["val_first"] == pytest.approx([x[:9, 0].mean().item()] * 2)
    assert history["gain"] == history["val_gain"] == [1.0, 0.5]
    assert model.predict(x, verbose=0).shape == (37, 3)


def test_noise_differs_between_optimizers_and_updates():
    drawn = []

    class Noisy(GAN):
        def train_step(self, data):
            for name in "ddg":
                weight = self.module[name][0].weight
                drawn.append(
                    self.minimize(lambda _, w=weight: w.sum() * 0 + torch.rand(()), data, name)
                )

    fit(Noisy().compiled(**EAGER), *data(), batch_size=BATCH)
    assert len({each.item() for each in drawn}) == 9


def test_a_pretrained_teacher_stays_in_eval_mode_and_a_student_does_not(tmp_path):
    import transformers

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "vocab_size": 9}
    config = transformers.BertConfig(num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)
    parts = {
        name: transformers.BertModel.from_pretrained(tmp_path) for name in ("student", "teacher")
    }
    flags = []

    def step(self, ids):
        with torch.no_grad():
            wanted = parts["teacher"](ids).pooler_output + 1
        self.minimize(
            lambda d: F.mse_loss(parts["student"](d[0]).pooler_output, d[1]), (ids, wanted)
        )
        flags.append([part.training for part in parts.values()])

    fit(stepping(step, nn.ModuleDict(parts)), torch.randint(9, (8, 3)), batch_size=4)
    assert flags == [[True, False]] * 2 and not parts["student"].training


def computed_outside(self, data):
    return self.minimize(lambda hidden: self.module[2](hidden).mean(), self.module[0](data[0]))


def by_hand(self, data):
    entropy(self, data).backward()
    self.optimizer.step()


def with_a_head(self, data):
    self.head = nn.Linear(3, 3)
    return self.minimize(lambda d: F.cross_entropy(self.head(self(d[0])), d[1]), data)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda self, d: self.minimize(entropy(self, d), d), "takes a function"),
        (lambda self, d: self.minimize(lambda d: 0.5, d), "must return its loss as a tensor"),
        (lambda self, d: self.minimize(lambda d: self(d[0]).detach().sum(), d), "no gradient"),
        (lambda self, d: self.minimize(lambda d: self(d[0]).sum(), d, "g"), "'g' is none of"),
        (lambda self, d: self.minimize(lambda d: self.compute_metrics(*d, d[0]), d), "step itself"),
        (lambda self, d: [only_minimizes(self, d)], "must return a dict"),
        (lambda self, d: {"note": "text"}, "take numbers"),
        (computed_outside, "Compute it inside the function"),
        (by_hand, "micro_batch_size would be ignored"),
        (with_a_head, r"self\.head\.weight, which is outside the module"),
    ],
)
def test_a_mistake_in_a_step_is_named(step, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        fit(stepping(step, micro_batch_size=8), *table())


def test_a_non_finite_update_is_refused_with_its_row():
    x, y = table()
    x[14, 2] = torch.nan
    model = stepping(only_minimizes)
    expected = plain_loop(model.module, sgd, lambda m, rows: entropy(m, (x[rows], y[rows])), 12, 12)
    twin = stepping(only_minimizes, copy.deepcopy(model.module))
    with pytest.raises(FloatingPointError, match=r"batch 2.*Row 14 of the data"):
        fit(model, x, y, batch_size=12)
    fit(twin, x, y, batch_size=12, callbacks=[ik.callbacks.TerminateOnNaN()])
    for each in (model, twin):
        assert_same(each.module, expected)


def test_a_step_can_be_called_alone_or_on_one_batch():
    x, y = own_steps.data()
    models = []
    for call in (
        lambda m: m.train_step((x, y)),
        lambda m: m.train_on_batch(x, y, return_dict=True),
    ):
        torch.manual_seed(0)
        models.append(model := GAN().compiled(**EAGER))
        assert call(model).keys() == {"d", "g"}
    assert_same(models[0].module, models[1].module, tolerance=0)


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("size", [1, 4])
def test_rows_that_bypass_the_data_cannot_be_split(size):
    def step(self, data):
        return self.minimize(lambda x: F.mse_loss(self(x), data[1]), data[0])

    with pytest.raises(RuntimeError, match="put all rows in data"):
        fit(stepping(step, micro_batch_size=size), *data())


def test_validation_that_cannot_work_costs_no_epoch():
    with pytest.raises(ValueError, match="Override test_step"):
        fit(GAN().compiled(), *data(), validation_split=0.2)


@pytest.mark.parametrize(
    ("name", "least"), [("gan", None), ("distillation", 0.5), ("contrastive", 0.5)]
)
def test_the_examples_run(name, least, fashion_mnist, tmp_path, monkeypatch, capsys):
    folder = Path(__file__).parents[2] / "examples"
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(folder)
    rows = "300" if name == "contrastive" else "2000"
    monkeypatch.setattr(sys, "argv", [name, "--epochs", "1", "--rows", rows])
    runpy.run_path(str(folder / f"{name}.py"), run_name="__main__")
    if least is None:
        assert (tmp_path / "gan.png").stat().st_size > 1000
    else:
        assert float(capsys.readouterr().out.split()[-1]) > least
