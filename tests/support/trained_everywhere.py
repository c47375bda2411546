"""What two ranks of torchrun check: each ends every call with the weights of rank 0."""

import copy
import os

import pytest
import torch
from torch import nn
from torch.nn import functional

import ipukeras as ik
from tests.support.meshes import SGD, Skips, assert_same, fit, plain_loop, rows

RANK = int(os.environ["RANK"])
OPTIONS = {"micro_batch_size": 4, "jit_compile": False, "device": "cpu"}


def made(make, seed):
    torch.manual_seed(seed)
    return make()


def model_of(make=Skips, kind=ik.Model, loss="crossentropy", **options):
    """Its first weights are other on each rank."""
    model = kind(made(make, RANK))
    model.compile(SGD, loss, **OPTIONS | options)
    return model


class OwnStep(ik.Model):
    def train_step(self, data):
        return {"loss": self.minimize(self.loss_of, data)}

    def loss_of(self, data):
        return functional.cross_entropy(self(data[0]), data[1])


def after_each_way_of_training():
    x, y = rows(12)
    expected = plain_loop(made(Skips, 0), x, y)
    for kind, train in [
        (ik.Model, lambda model: model.train_on_batch(x, y)),
        (OwnStep, lambda model: fit(model, x, y)),
        (OwnStep, lambda model: model.minimize(model.loss_of, (x, y))),
    ]:
        train(model := model_of(kind=kind))
        assert_same(model.module, expected)


def after_early_stopping_has_restored_the_best():
    model, (x, y) = model_of(), rows(24)
    stopping = ik.callbacks.EarlyStopping("loss", min_delta=100, restore_best_weights=True)
    assert len(fit(model, x, y, epochs=5, callbacks=[stopping]).epoch) == 2
    assert_same(model.module, plain_loop(made(Skips, 0), x, y))


def after_an_error():
    model, (x, y) = model_of(), rows(24)
    x[13] = torch.nan
    with pytest.raises(FloatingPointError):
        fit(model, x, y)
    assert_same(model.module, plain_loop(made(Skips, 0), x[:12], y[:12]))


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(()))

    def forward(self, output, target):
        return functional.cross_entropy(output * self.scale, target)


def with_a_lazy_layer_and_a_loss_that_has_a_weight():
    loss, (x, y) = made(Tempered, RANK), rows(12)
    model = model_of(lambda: nn.LazyLinear(5), loss=loss, seed=0)
    model.predict(x, verbose=0)  # which gives the layer its first weights
    module, twin = copy.deepcopy(model.module), made(Tempered, 0)
    fit(model, x, y)
    twin(module(x), y).backward()
    SGD([*module.parameters(), twin.scale]).step()
    assert_same(model.module, module)
    assert_same(loss, twin)


def after_loading_weights():
    saved, model, (x, _) = made(Skips, 7), model_of(), rows(3)
    if not RANK:
        ik.Model(saved).save_weights("of-rank-0.safetensors")
    model.load_weights(f"of-rank-{RANK}.safetensors")
    assert_same(model.module, saved)
    other = model_of()
    if not RANK:  # alone, so the other rank meets this within its call for `model`
        other.load_weights("of-rank-0.safetensors")
    model.predict(x, verbose=0)
    assert_same(other.module, made(Skips, RANK or 7))
    other.predict(x, verbose=0)
    assert_same(other.module, saved)


def but_a_module_on_the_meta_device_stays_there():
    with torch.device("meta"):
        module = Skips()
    fit(model_of(lambda: module, shard="weights"), *rows(12))
    assert module.head.weight.is_meta == bool(RANK)


def check():
    after_each_way_of_training()
    after_early_stopping_has_restored_the_best()
    after_an_error()
    with_a_lazy_layer_and_a_loss_that_has_a_weight()
    after_loading_weights()
    but_a_module_on_the_meta_device_stays_there()
