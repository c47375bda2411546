"""What is trained is what the user built, at the rates that they meant."""

import copy
import gc
import weakref

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils import data

import ipukeras as ik
from tests.support.training import assert_same, compiled, fit, mlp, plain_loop, sgd, table

RATES = [1e-5, 1e-4, 1e-3]


def rates_of(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


def grouped(module, rates=RATES, **more):
    weights = zip(module.parameters(), rates, strict=False)
    return torch.optim.SGD([{"params": [weight], "lr": rate, **more} for weight, rate in weights])


def test_a_head_that_is_replaced_between_fits_is_trained_and_the_body_keeps_its_momentum():
    (x, y), model = table(8), compiled(mlp(), sgd)
    fit(model, x, y)
    model.module[2] = nn.Linear(7, 3)
    twin = copy.deepcopy(model.module)
    optimizer = sgd(twin.parameters())
    for ours, theirs in zip(model.module[0].parameters(), twin[0].parameters(), strict=True):
        optimizer.state[theirs] = copy.deepcopy(model.optimizer.state[ours])
    F.cross_entropy(twin(x), y).backward()
    optimizer.step()
    model.train_on_batch(x, y)
    assert_same(model.module, twin)


def test_a_new_head_that_the_users_optimizer_lacks_is_refused():
    module = mlp()
    model = compiled(module, sgd(module.parameters()))
    module[2] = nn.Linear(7, 3)
    with pytest.raises(ValueError, match=r"2\.weight was added"):
        fit(model, *table())


class Critic(nn.Linear):
    def forward(self, output, target):
        return F.cross_entropy(super().forward(output), target)


@pytest.mark.parametrize("is_trained", [True, False])
def test_the_weights_of_a_loss_are_trained_unless_it_is_in_eval_mode(is_trained):
    (x, y), module, loss = table(8), mlp(), Critic(3, 3).train(is_trained)
    both = nn.ModuleList([module, loss])
    wanted = plain_loop(
        both,
        lambda weights: torch.optim.SGD(list(weights)[: 6 if is_trained else 4], 0.1),
        lambda m, rows: m[1](m[0](x[rows]), y[rows]),
        *(8, 4),
    )
    fit(compiled(module, "sgd", loss, learning_rate=0.1), x, y, batch_size=4)
    assert_same(both, wanted)


def test_a_loaded_student_trains_with_dropout_and_its_teacher_without(tmp_path):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "vocab_size": 9}
    BertModel(BertConfig(num_hidden_layers=1, **sizes)).save_pretrained(tmp_path)
    modes = []

    class Distilled(nn.Module):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = (BertModel.from_pretrained(tmp_path) for _ in "12")

        def forward(self, ids):
            modes.append([m.embeddings.dropout.training for m in (self.student, self.teacher)])
            with torch.no_grad():
                wanted = self.teacher(ids).pooler_output
            return F.mse_loss(self.student(ids).pooler_output, wanted)

    model = compiled(Distilled(), loss=None)
    fit(model, torch.randint(9, (4, 3)), epochs=2)
    assert modes == [[True, False]] * 2
    assert not model.module.student.training


def test_unfreeze_undoes_freeze_and_leaves_what_was_frozen_before(tmp_path):
    module = mlp()
    module[0].weight.requires_grad_(False)
    model = compiled(module)
    model.freeze("0")
    model.save(tmp_path / "model.pt")
    for each in (model, ik.load_model(tmp_path / "model.pt", mlp())):
        each.unfreeze()
        assert [w.requires_grad for w in each.module.parameters()] == [False, True, True, True]
        each.unfreeze()
        assert each.module[0].weight.requires_grad


@pytest.mark.parametrize(
    "given",
    [1e-3, ik.schedules.CosineDecay(1e-3, 9), ik.schedules.CosineDecay(1e-5, 9), lambda n: 1e-4],
)
def test_groups_peak_at_their_own_rates(given, tmp_path):
    module = mlp()
    optimizer = grouped(module)
    for _ in range(2):
        model = compiled(module, optimizer, learning_rate=given)
        assert rates_of(optimizer) == pytest.approx(RATES)
        fit(model, *table())
    if not hasattr(given, "__code__"):
        model.save(tmp_path / "model.pt")
        loaded = ik.load_model(tmp_path / "model.pt", mlp())
        fit(loaded, *table()), fit(model, *table())
        assert rates_of(loaded.optimizer) == pytest.approx(rates_of(optimizer))


def test_a_rate_that_is_no_groups_own_is_refused():
    with pytest.raises(ValueError, match="unclear which"):
        compiled(module := mlp(), grouped(module), learning_rate=ik.schedules.CosineDecay(3e-4, 9))


@pytest.mark.parametrize("rate", [None, 0.1, lambda n: 0.1, "scheduler"])
def test_timms_layer_decay_scales_the_rates(rate):
    module = mlp()
    optimizer = grouped(module, [0.1] * 3)
    for group, scale in zip(optimizer.param_groups, (0.25, 0.5, 1.0), strict=True):
        group["lr_scale"] = scale
    rate = lr_scheduler.LambdaLR(optimizer, lambda n: 1) if rate == "scheduler" else rate
    for _ in range(2):
        fit(compiled(module, optimizer, learning_rate=rate), *table())
        assert rates_of(optimizer) == pytest.approx([0.025, 0.05, 0.1])


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: lr_scheduler.StepLR(optimizer, 2),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5),
    ],
)
def test_a_scheduler_in_epochs_is_refused_by_compile_and_stepped_by_the_callback(make):
    (x, y), module, twin = table(24), mlp(), sgd(mlp().parameters())
    before, optimizer, theirs = copy.deepcopy(module), sgd(module.parameters()), make(twin)
    scheduler = make(optimizer)
    with pytest.raises(ValueError, match="LearningRateScheduler"):
        fit(compiled(module, optimizer, learning_rate=scheduler), x, y, batch_size=2, epochs=5)
    assert_same(module, before, 0)
    callback, wanted = ik.callbacks.LearningRateScheduler(scheduler), []
    history = fit(compiled(module, optimizer), x, y, batch_size=8, epochs=5, callbacks=[callback])
    for _ in range(5):
        wanted += rates_of(twin)
        twin.step(), theirs.step()
    assert history["learning_rate"] == pytest.approx(wanted)


def test_epochs_at_rate_zero_are_refused():
    model = compiled(mlp(), learning_rate=ik.schedules.LinearDecay(0.1, 4))
    with pytest.raises(ValueError, match="schedule has ended"):
        fit(model, *table(), epochs=3)
    fit(model, *table(), epochs=2)
    with pytest.raises(ValueError, match="schedule has ended"):
        fit(model, *table())
    optimizer = sgd(model.module.parameters())
    lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    with pytest.raises(ValueError, match="Pass the scheduler"):
        fit(compiled(model.module, optimizer), *table())
    with pytest.raises(ValueError, match="pass epochs=8"):
        fit(model, *table(), epochs=2, initial_epoch=6)


def test_a_plateau_cuts_each_group_to_its_floor_and_refuses_a_hidden_lambda():
    plateau = ik.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9, min_lr=5e-5)
    model = compiled(module := mlp(), grouped(module))
    fit(model, *table(), epochs=2, callbacks=[plateau])
    assert rates_of(model.optimizer) == pytest.approx([1e-5, 5e-5, 1e-4])
    parts = [lr_scheduler.LambdaLR(model.optimizer, lambda step: 1) for _ in "12"]
    both = lr_scheduler.SequentialLR(model.optimizer, parts, [2])
    with pytest.raises(ValueError, match="so does the schedule"):
        fit(compiled(module, model.optimizer, learning_rate=both), *table(), callbacks=[plateau])


def test_a_schedule_free_optimizer_trains_and_is_scored_in_its_own_modes():
    from schedulefree import AdamWScheduleFree

    (x, y), module = table(8), mlp()
    twin = copy.deepcopy(module)
    theirs, wanted = AdamWScheduleFree(twin.parameters(), 0.1), []
    for _ in range(3):
        theirs.train(), theirs.zero_grad()
        F.cross_entropy(twin(x), y).backward()
        theirs.step(), theirs.eval()
        wanted.append(F.cross_entropy(twin(x), y).item())
    model = compiled(module, lambda weights: AdamWScheduleFree(weights, 0.1))
    assert fit(model, x, y, epochs=3, validation_data=(x, y))["val_loss"] == pytest.approx(wanted)
    assert_same(module, twin)


def test_sgd_with_a_tensor_as_weight_decay_compiles(captures):
    (x, y), module = table(8), mlp()

    def make(weights):
        return torch.optim.SGD(weights, 0.1, weight_decay=torch.tensor(0.5))

    wanted = plain_loop(module, make, lambda m, rows: F.cross_entropy(m(x[rows]), y[rows]), 8, 4)
    fit(compiled(module, make, jit_compile=True), x, y, batch_size=4)
    assert_same(module, wanted)


class Epochs(data.Dataset):
    epoch = None

    def __len__(self):
        return 2

    def __getitem__(self, row):
        return torch.zeros(1), torch.tensor([float(self.epoch)])

    def set_epoch(self, epoch):
        self.epoch = epoch


def test_the_epoch_reaches_a_wrapped_data_set_in_persistent_workers():
    loader = data.DataLoader(
        data.Subset(Epochs(), [0, 1]), 2, num_workers=1, persistent_workers=True
    )
    model = compiled(nn.Linear(1, 1, bias=False), loss="mae")
    assert fit(model, loader, epochs=3)["loss"] == [0, 1, 2]


def test_a_keras_sequence_gives_whole_batches():
    x, y = table(8)

    class Batches:
        ended = 0

        def on_epoch_end(self):
            self.ended += 1

        def __len__(self):
            return 2

        def __getitem__(self, number):
            return x.split(4)[number], y.split(4)[number]

    module, batches = mlp(), Batches()
    wanted = plain_loop(module, sgd, lambda m, rows: F.cross_entropy(m(x[rows]), y[rows]), 8, 4, 2)
    fit(compiled(module, sgd), batches, epochs=2)
    assert_same(module, wanted)
    assert batches.ended == 2


def test_rows_are_collated_as_torch_does_it():
    from collections import namedtuple

    from ipukeras.data.sources import Collator

    Pair = namedtuple("Pair", "first second")
    rows = [({"views": [torch.rand(2), torch.rand(3)], "pair": Pair(n, 0.5)}, n) for n in range(3)]
    ours, theirs = Collator()(rows), data.default_collate(rows)
    torch.testing.assert_close(ours, theirs)
    assert type(ours[0]["pair"]) is Pair and type(ours[0]["views"]) is list


def test_row_numbers_and_sorted_classes_are_refused():
    x, y = table(12)
    for numbered in (
        data.TensorDataset(x, y, torch.arange(12)),
        list(zip(x, y, range(12), strict=True)),
    ):
        with pytest.raises(ValueError, match="sample_weight"):
            fit(compiled(mlp()), numbered)
    with pytest.raises(ValueError, match="class 2 occurs only there"):
        fit(compiled(mlp()), x, torch.arange(12) // 4, validation_split=0.34)


def test_the_columns_of_a_frame_are_matched_by_name_after_loading_too(tmp_path):
    x, y = table(8)
    frame, model = pd.DataFrame(x.numpy(), columns=list("abcde")), compiled(mlp())
    fit(model, frame, y)
    model.save(tmp_path / "model.pt")
    loaded = ik.load_model(tmp_path / "model.pt", mlp())
    assert (loaded.predict(frame[list("edcba")], verbose=0) == model.predict(x, verbose=0)).all()
    with pytest.raises(ValueError, match="'e', 'f'"):
        loaded.predict(frame.rename(columns={"e": "f"}))


def test_predict_changes_no_type_and_joins_its_batches_without_a_copy():
    module = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)).bfloat16().eval()
    before, x, seen = copy.deepcopy(module), table(9)[0], []
    hook = ik.callbacks.LambdaCallback(
        on_predict_batch_end=lambda _, logs: seen.append(logs["outputs"])
    )
    found = ik.Model(module).predict(x, batch_size=4, verbose=0, callbacks=[hook])
    assert_same(module, before, 0)
    torch.testing.assert_close(
        torch.from_numpy(found), module(x.bfloat16()).float(), rtol=0.02, atol=0.02
    )
    assert all(piece.base is found for piece in seen)


@pytest.mark.parametrize("jit_compile", [False, "auto"])
def test_a_dropped_model_is_freed_without_the_cycle_collector(jit_compile, tmp_path):
    def trained():
        model = compiled(mlp(), "adam", metrics=["accuracy", "auc"], jit_compile=jit_compile)
        callbacks = [ik.callbacks.EarlyStopping(), ik.callbacks.BackupAndRestore(tmp_path)]
        history = model.fit(*table(), 4, 2, 2, callbacks, validation_split=0.2)
        return history, weakref.ref(model.module[0].weight)

    trained()  # the first imports leave frames behind
    gc.disable()
    try:
        assert trained()[1]() is None
    finally:
        gc.enable()
