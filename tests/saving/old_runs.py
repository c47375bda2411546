"""The runs that wrote the files under version_1/, which are never written again.

Each takes callbacks that may stop it, and the seed of the module's first weights.
"""

import torch
from torch import nn

import ipukeras as ik
from ipukeras import callbacks as cb


def network(seed):
    torch.manual_seed(seed)
    # Before a norm a bias's gradient is rounding noise, which Adam would follow.
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def arrays(rows, seed):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


def fit(model, callbacks, rows=40, **options):
    """Three epochs of five updates."""
    model.fit(*arrays(rows, 1), batch_size=8, epochs=3, verbose=0, callbacks=callbacks, **options)
    return model


def backup():
    return cb.BackupAndRestore("backup", save_freq=7, double_checkpoint=False)


def compiled_run(*others, seed=0):
    model = ik.Model(network(seed))
    model.compile("adam", "crossentropy", ["accuracy"], jit_compile=True, device="cpu", seed=3)
    return fit(model, [*others, backup()])


def replicated_run(*others, seed=0):
    model = ik.Model(network(seed))
    model.compile("adam", "crossentropy", replicas=2, jit_compile=False, device="cpu", seed=3)
    return fit(model, [*others, backup()])


def logged_run(*others, seed=0):
    model = ik.Model(network(seed))
    options = {"precision": "mixed_float16", "jit_compile": False, "device": "cpu", "seed": 3}
    rate = ik.schedules.CosineDecay(0.05, 15)
    model.compile("sgd", "crossentropy", ["accuracy"], learning_rate=rate, **options)
    callbacks = [
        cb.WeightAveraging(0.5),
        cb.EarlyStopping(patience=9, restore_best_weights=True),
        cb.ModelCheckpoint("best.safetensors", save_best_only=True, save_weights_only=True),
        cb.CSVLogger("log.csv"),
        cb.TensorBoard("logs", write_graph=False, update_freq=2),
    ]
    return fit(model, [*others, *callbacks, backup()], 37, validation_data=arrays(11, 2))


def plateau_run(*others, seed=0):
    """On a loader, with a callback that sets the rate."""
    model = ik.Model(network(seed))
    model.compile("rmsprop", "crossentropy", jit_compile=False, device="cpu", seed=3)
    plateau = cb.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=10)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*arrays(37, 1)), 8)
    model.fit(loader, epochs=3, verbose=0, callbacks=[*others, plateau, backup()])
    return model


def scheduled_run():
    """With a torch scheduler and an `nn` loss."""
    module = network(0)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=4, gamma=0.5)
    loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 0.5]), label_smoothing=0.1)
    model = ik.Model(module)
    options = {"jit_compile": False, "device": "cpu", "seed": 3}
    model.compile(optimizer, loss, ["accuracy"], learning_rate=scheduler, **options)
    return fit(model, [], 37)
