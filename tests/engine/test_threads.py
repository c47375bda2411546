"""Calls in separate threads do not disturb each other."""

import concurrent.futures
import copy
import inspect
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

import ipukeras as ik
from ipukeras.callbacks import LambdaCallback
from ipukeras.engine import turns
from tests.support.training import assert_same, compiled, fit, mlp, normed, table

pytestmark = pytest.mark.usefixtures("in_own_folder")
LONG = 60  # seconds, after which a test fails in place of hanging


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        yield threads


def meeting(action):
    """A layer that calls `action` in each pass."""
    layer = nn.Identity()
    layer.forward = lambda x: (action(), x)[1]
    return layer


X, Y = torch.randn(8, 5), torch.arange(8) % 3
CALLS = {
    "compile": lambda model: model.compile("sgd", "crossentropy"),
    "fit": lambda model: fit(model, X, Y),
    "evaluate": lambda model: model.evaluate(X, Y, verbose=0),
    "predict": lambda model: model.predict(X, verbose=0),
    "train_on_batch": lambda model: model.train_on_batch(X, Y),
    "test_on_batch": lambda model: model.test_on_batch(X, Y),
    "predict_on_batch": lambda model: model.predict_on_batch(X),
    "generate": lambda model: model.generate([[1]]),
    "minimize": lambda model: model.minimize(lambda x: model(x).sum(), X),
    "freeze": lambda model: model.freeze(),
    "unfreeze": lambda model: model.unfreeze(),
    "summary": lambda model: model.summary(print_fn=len),
    "plan": lambda model: model.plan(X, Y),
    "save": lambda model: model.save("model.pt"),
    "save_weights": lambda model: model.save_weights("weights.safetensors"),
    "load_weights": lambda model: model.load_weights("missing.pt"),
    "save_pretrained": lambda model: model.save_pretrained("folder"),
    "export": lambda model: model.export("model.txt", X),
}


def test_every_method_is_listed():
    methods = {name for name, _ in inspect.getmembers(ik.Model, inspect.isfunction)}
    within_steps = {"train_step", "test_step", "predict_step", "compute_loss", "compute_metrics"}
    assert {name for name in methods if name[0] != "_"} - within_steps == CALLS.keys()


@pytest.mark.parametrize("name", CALLS)
def test_a_method_waits_for_a_call_on_a_model_that_shares_a_layer(name, pool):
    shared, waiting = nn.Linear(5, 3), []
    other = compiled(nn.Sequential(shared))

    def start_the_other():
        if not waiting:
            waiting.append(pool.submit(CALLS[name], other))
            while len(turns._queue.turns) < 2 and not waiting[0].done():
                threading.Event().wait(0.001)
            assert not concurrent.futures.wait(waiting, 0.02).done

    ik.Model(nn.Sequential(shared, meeting(start_the_other))).predict_on_batch(X)
    assert concurrent.futures.wait(waiting, LONG).done


def test_separate_models_predict_side_by_side(pool):
    barriers = []
    layers = [meeting(lambda: barriers and barriers[0].wait(LONG)) for _ in range(2)]
    models = [ik.Model(nn.Sequential(mlp(), layer)) for layer in layers]
    alone = [model.predict_on_batch(X) for model in models]
    barriers.append(threading.Barrier(2))
    np.testing.assert_array_equal(list(pool.map(lambda m: m.predict_on_batch(X), models)), alone)


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)


def test_separate_models_train_side_by_side(pool):
    barriers, start = [], nn.Sequential(nn.Dropout(), mlp(), nn.Dropout())

    loss = nn.CrossEntropyLoss()

    def job(seed):
        layer = meeting(lambda: barriers and barriers[0].wait(LONG))
        model = compiled(
            nn.Sequential(copy.deepcopy(start), layer, nn.Dropout()), "sgd", loss, seed=seed
        )
        model.train_on_batch(X, Y)
        return model

    together, alone = ([job(0), job(1)] for _ in range(2))
    [fit(model, X, Y, epochs=3) for model in alone]
    barriers.append(threading.Barrier(2))
    list(pool.map(lambda model: fit(model, X, Y, epochs=3), together))
    for ours, theirs in zip(together, alone, strict=True):
        assert_same(ours.module, theirs.module, 0)


@pytest.mark.parametrize("kind", ["dropout", "noise", "checkpoint", "recompute"])
def test_seeded_calls_give_what_they_give_alone(kind, pool):
    block = (Checkpointed if kind == "checkpoint" else nn.Sequential)(normed(), nn.Dropout())
    data, start = table(64), nn.Sequential(Noise() if kind == "noise" else nn.Dropout(), block)

    def job(seed):
        recompute = ["1"] if kind == "recompute" else None
        model = compiled(copy.deepcopy(start), "adam", seed=seed, recompute=recompute)
        fit(model, *data, batch_size=4, epochs=2, shuffle=True)
        return model.module.state_dict(), model.predict(data[0], 2, verbose=0)

    before = torch.get_rng_state()
    together = list(pool.map(job, range(4)))
    assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(together, list(map(job, range(4))), rtol=0, atol=0)


def test_what_a_step_of_ones_own_draws_leaves_other_threads_alone(pool):
    class Mixup(ik.Model):
        def train_step(self, data):
            for _ in range(20):
                torch.randperm(8)
            return super().train_step(data)

    start, mixup = nn.Sequential(Noise(), mlp(), Noise()), Mixup(mlp())
    mixup.compile("sgd", "crossentropy", jit_compile=False)
    beside, alone = (compiled(copy.deepcopy(start), seed=0) for _ in range(2))
    list(pool.map(lambda model: fit(model, X, Y, batch_size=2, epochs=40), (beside, mixup)))
    fit(alone, X, Y, batch_size=2, epochs=40)
    assert_same(beside.module, alone.module, 0)


@pytest.mark.parametrize("waiter", ["on_epoch_end", "on_train_batch_end", "data"])
def test_a_fit_may_wait_for_a_thread_that_predicts(waiter, pool):
    model = compiled(normed())
    twin, answers = compiled(copy.deepcopy(model.module)), []

    def ask(*_):
        answers.append(pool.submit(model.predict_on_batch, X).result(LONG))
        return X, Y

    if waiter == "data":
        fit(model, lambda: (ask() for _ in range(2)))
    else:
        fit(model, X, Y, epochs=2, callbacks=[LambdaCallback(**{waiter: ask})])
    fit(twin, X, Y, epochs=2)
    assert len(answers) >= 2
    assert_same(model.module, twin.module, 0)


@pytest.mark.parametrize("method", ["evaluate", "predict", "validation"])
def test_data_that_is_scored_may_wait_for_a_thread_that_predicts(method, pool):
    model = compiled(normed(), metrics=["accuracy"])

    def batches():
        for _ in range(3):
            labels = pool.submit(model.predict_on_batch, X).result(LONG).argmax(1)
            yield X, labels

    if method == "validation":
        assert fit(model, X, Y, validation_data=batches)["val_accuracy"] == [1]
    elif method == "evaluate":
        assert model.evaluate(batches, verbose=0)[1] == 1
    else:
        assert len(model.predict(batches, verbose=0)) == 3 * len(X)
    assert model.module.training


def test_many_threads_score_and_predict_from_loaders(pool):
    model = compiled(nn.Sequential(nn.Dropout(), normed()), metrics=["f1_score"])
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 2)

    def job(_):
        return model.evaluate(loader, verbose=0), model.predict(loader, verbose=0).tolist()

    assert list(pool.map(job, range(24), timeout=LONG)) == [job(0)] * 24
    assert model.module.training


def test_models_that_share_a_metric_object_keep_their_scores_apart(pool):
    metric, (x, y) = torchmetrics.F1Score("multiclass", num_classes=3), table(200)
    models = [compiled(mlp(), metrics=[metric]) for _ in range(4)]

    def job(model):
        return model.evaluate(x, y, batch_size=4, verbose=0)

    assert list(pool.map(job, models)) == list(map(job, models))


def test_a_model_is_served_while_it_trains(pool):
    data, model = table(64), compiled(nn.Sequential(nn.Dropout(), normed()), seed=0)
    twin, has_begun, answers = compiled(copy.deepcopy(model.module), seed=0), threading.Event(), []
    model.module[0].register_forward_hook(lambda *_: has_begun.set())
    training = pool.submit(fit, model, *data, batch_size=8, epochs=20)
    assert has_begun.wait(LONG)
    while not training.done():
        answers.append(model.predict_on_batch(X.repeat(2, 1)))
    fit(twin, *data, batch_size=8, epochs=20)
    assert_same(model.module, twin.module, 0)
    assert len({each.tobytes() for each in answers}) > 2
    for each in answers:  # so dropout was off
        np.testing.assert_allclose(each[:8], each[8:], atol=1e-6)


def test_a_trace_outlives_the_thread_that_made_the_first_one():
    script = """
import threading, torch, ipukeras as ik

def plan():
    model = ik.Model(torch.nn.Linear(5, 3))
    model.compile("sgd", "mse")
    model.plan(torch.ones(8, 5), torch.ones(8, 3))
    print("planned")

for _ in range(2):
    thread = threading.Thread(target=plan)
    thread.start()
    thread.join()
plan()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("planned")) == (0, 3), done.stderr
