"""What two ranks of torchrun check when each has a loader with a `DistributedSampler`."""

import copy
import functools
import os
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import ipukeras as ik
from ipukeras import poptorch
from ipukeras.callbacks import LambdaCallback
from ipukeras.data.distributed_samplers import SharedLoader
from tests.support.meshes import SGD, Skips, assert_same, rows

RANK, SIZE = int(os.environ["RANK"]), 4


class Noted(Dataset):
    def __init__(self, *columns, noise=0.0, broken=()):
        self.columns, self.noise, self.broken, self.read = columns, noise, broken, []

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, row):
        if row in self.broken:
            raise OSError(f"row {row} is gone")
        self.read.append(row)
        x, y = (column[row] for column in self.columns)
        return x + self.noise * (random.random() + torch.rand(())) if self.noise else x, y


def loader_of(data, shuffle=True, size=SIZE, **options):
    return DataLoader(data, size, sampler=DistributedSampler(data, 2, RANK, shuffle), **options)


def model_of(module, loss="crossentropy", scheduler=None, **options):
    model = ik.Model(copy.deepcopy(module))
    optimizer = SGD(model.module.parameters())
    options["learning_rate"] = scheduler and scheduler(optimizer)
    model.compile(optimizer, loss, **{"jit_compile": False, "device": "cpu", "seed": 0} | options)
    return model


def updates(count, epoch, shuffle=True):
    """The rows of each, rank by rank, without those that the sampler repeats."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(epoch))
    order = order if shuffle else torch.arange(count)
    return [torch.cat([each[0::2], each[1::2]]) for each in order.split(2 * SIZE)]


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


def equals_a_plain_loop_while_each_rank_reads_its_own_rows(shard):
    module, (x, y) = Skips(), rows(47)
    data = Noted(x, y)
    options = {"scheduler": halving, "metrics": ["accuracy", "f1"], "shard": shard}
    model = model_of(module, micro_batch_size=SIZE, **options)
    history = model.fit(loader_of(data), epochs=2, verbose=0).history
    if RANK:
        own = [each[SIZE:] for epoch in (0, 1) for each in updates(47, epoch)[:5]]
        assert data.read[:20] + data.read[24:44] == torch.cat(own).tolist()
    else:  # five full batches in each epoch, and all of the short sixth
        assert len(data.read) == 2 * (20 + 7)
    optimizer = SGD(module.parameters())
    scheduler = halving(optimizer)
    for epoch in range(2):
        outputs = []
        for batch in (order := updates(47, epoch)):
            outputs.append(torch.cat([module(x[part]) for part in batch.split(SIZE)]))
            functional.cross_entropy(outputs[-1], y[batch]).backward()
            optimizer.step(), optimizer.zero_grad(), scheduler.step()
    assert_same(model.module, module)
    logits, labels = torch.cat(outputs).detach(), y[torch.cat(order)]
    scorer = ik.Model(nn.Identity())
    scorer.compile(
        torch.optim.SGD([torch.zeros(1)]),
        "crossentropy",
        ["accuracy", "f1"],
        replicas=1,
        device="cpu",
    )
    scores = scorer.evaluate(logits, labels, verbose=0, return_dict=True)
    assert {name: values[-1] for name, values in history.items()} == pytest.approx(scores, abs=1e-5)


def padded(pairs):
    pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
    return pad([x for x, _ in pairs]), pad([y for _, y in pairs], padding_value=-100)


def own_loss(output, target):
    return functional.cross_entropy(output.flatten(0, 1), target.flatten())


def a_loss_of_ones_own_is_exact_when_only_the_other_rank_gets_padding():
    lengths = [3] * 24 + [3, 1, 3, 5] * 4 + [3, 1, 3, 2] * 6
    x, y = ([torch.randint(1, 5, (n,)) for n in lengths] for _ in range(2))
    module = nn.Sequential(nn.Embedding(5, 6), nn.Linear(6, 5))
    model = model_of(module, own_loss)
    model.fit(loader_of(Noted(x, y), False, collate_fn=padded), verbose=0)
    optimizer = SGD(module.parameters())
    for batch in updates(len(x), 0, False):
        ids, labels = padded([(x[row], y[row]) for row in batch])
        own_loss(module(ids), labels).backward()
        optimizer.step(), optimizer.zero_grad()
    assert int(os.environ["RANK"]) == RANK  # though this module's settings went with the loss
    assert_same(model.module, module)


class Break(ik.callbacks.Callback):
    def __init__(self, is_armed):
        super().__init__()
        self.is_armed = is_armed

    def on_train_batch_end(self, batch, logs=None):
        if self.is_armed and (len(self.model.history.epoch), batch) == (1, 2):
            raise KeyError("broken off")


def a_resume_draws_the_same_augmentations(louder=False):
    module, data = nn.Sequential(nn.Dropout(0.2), Skips()), Noted(*rows(44), noise=0.1)

    def run(folder, is_armed=False):
        model = model_of(module, precision="mixed_float16")
        callbacks = [ik.callbacks.BackupAndRestore(folder, save_freq=2), Break(is_armed)]
        SharedLoader.has_diverged, data.noise = False, 0.1
        if louder:
            callbacks += [
                LambdaCallback(on_epoch_begin=lambda n, _: setattr(data, "noise", n + 0.1))
            ]
        model.fit(loader_of(data), epochs=2, callbacks=callbacks, verbose=0)
        return model.module

    whole = run("whole")
    with pytest.raises(KeyError, match="broken off"):
        run("broken", True)
    assert_same(run("broken"), whole, 0)


class Shifted(Dataset):
    shift = 0.0

    def __init__(self, x, y, workers=0):
        self.x, self.y, self.workers, self.settings = x, y, workers, {"scale": [1.0]}

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        assert bool(torch.utils.data.get_worker_info()) == bool(self.workers)
        return self.x[row] * self.settings["scale"][0] + self.shift, self.y[row]


def a_callbacks_change_to_the_data_counts_for_every_row(hook, change, workers=0, **options):
    """One process is the reference, whose loader has the rows of both ranks."""
    module, (x, y), trained = Skips(), rows(28), []
    for replicas in (2, 1):
        SharedLoader.has_diverged, Shifted.shift = False, 0.0
        data = Shifted(x.clone(), y, workers)
        loader = loader_of(data, False, num_workers=workers)
        if replicas == 1:
            loader = DataLoader(data, batch_sampler=updates(28, 0, False), num_workers=workers)
        model = model_of(module, replicas=replicas, micro_batch_size=SIZE)
        hooks = {hook: lambda n, _, data=data: n and change(data)}
        model.fit(loader, epochs=2, callbacks=[LambdaCallback(**hooks)], verbose=0, **options)
        model.fit(loader, verbose=0)
        trained.append(model.module)
    SharedLoader.has_diverged = False
    assert_same(*trained)


def a_callback_that_leaves_the_data_alone_leaves_each_rank_its_reading():
    data, seen = Noted(*rows(16)), []
    note = LambdaCallback(
        on_epoch_end=lambda *_: seen.append(len(data)),
        on_train_batch_end=lambda n, _: seen.append(n),
    )
    model_of(Skips()).fit(loader_of(data), epochs=2, callbacks=[note], verbose=0)
    assert not RANK or len(data.read) == 16


def contrastive(output, target):
    return functional.cross_entropy(output @ output.T, torch.arange(len(output)))


def a_loss_that_compares_rows_is_exact():
    module, (x, y) = nn.Linear(6, 3), rows(44)
    model = model_of(module, contrastive)
    model.fit(loader_of(Shifted(x, y, 1), num_workers=1), verbose=0)
    optimizer = SGD(module.parameters())
    for batch in updates(44, 0):
        contrastive(module(x[batch]), None).backward()
        optimizer.step(), optimizer.zero_grad()
    assert_same(model.module, module)


class Marked(nn.Sequential):
    def forward(self, x):
        for ipu, layer in enumerate(self):
            with poptorch.Block(ipu_id=ipu):
                x = layer(x)
        return x


def marks_inside_forward_make_stages_of_the_ranks():
    module, (x, y) = Marked(nn.Linear(6, 6), nn.Linear(6, 9)), rows(28)
    model = model_of(module, micro_batch_size=SIZE)
    model.fit(loader_of(Noted(x, y)), verbose=0)
    optimizer = SGD(module.parameters())
    for batch in updates(28, 0):
        functional.cross_entropy(module(x[batch]), y[batch]).backward()
        optimizer.step(), optimizer.zero_grad()
    assert RANK or model._state.compiled("a test").plan.stages == 2
    assert_same(model.module, module)


def errors_of_the_other_rank_end_the_call_on_both():
    model, (x, y) = model_of(Skips()), rows(32)
    with pytest.raises(OSError, match="row 9 is gone"):
        model.fit(loader_of(Noted(x, y, broken=[9]), False), verbose=0)
    with pytest.raises(ValueError, match="rank 1 must give fit such a loader too"):
        model.fit(loader_of(Noted(x, y), size=SIZE + RANK), verbose=0)
    x[11, 0] = torch.nan
    with pytest.raises(FloatingPointError, match="batch 2"):
        model.fit(loader_of(Noted(x, y), False), verbose=0)


def a_sampler_may_change_its_length():
    class Changing(DistributedSampler):
        def set_epoch(self, epoch):
            self.num_samples = [8, 14, 4][epoch]

        def __iter__(self):
            return iter(range(self.rank, 2 * self.num_samples, 2))

    module, (x, y) = Skips(), rows(32)
    model, data = model_of(module, micro_batch_size=SIZE), Noted(x, y)
    model.fit(DataLoader(data, SIZE, sampler=Changing(data, 2, RANK)), epochs=3, verbose=0)
    optimizer = SGD(module.parameters())
    for batch in (each for count in (16, 28, 8) for each in updates(count, 0, shuffle=False)):
        outputs = torch.cat([module(x[part]) for part in batch.split(SIZE)])
        functional.cross_entropy(outputs, y[batch]).backward()
        optimizer.step(), optimizer.zero_grad()
    assert_same(model.module, module)


def check():
    for shard in (None, "optimizer", "weights"):
        torch.manual_seed(0)
        equals_a_plain_loop_while_each_rank_reads_its_own_rows(shard)
    torch.manual_seed(0)
    a_loss_of_ones_own_is_exact_when_only_the_other_rank_gets_padding()
    a_resume_draws_the_same_augmentations()
    a_resume_draws_the_same_augmentations(louder=True)
    changed = a_callbacks_change_to_the_data_counts_for_every_row
    changed("on_epoch_begin", lambda data: setattr(data, "shift", 1.0), steps_per_epoch=2)
    changed("on_epoch_begin", lambda data: setattr(Shifted, "shift", 1.0), workers=1)
    changed("on_train_batch_begin", lambda data: data.x.add_(0.1))
    changed("on_train_batch_end", lambda data: data.settings["scale"].insert(0, 2.0))
    a_callback_that_leaves_the_data_alone_leaves_each_rank_its_reading()
    a_loss_that_compares_rows_is_exact()
    a_sampler_may_change_its_length()
    marks_inside_forward_make_stages_of_the_ranks()
    errors_of_the_other_rank_end_the_call_on_both()
