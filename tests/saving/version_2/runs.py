"""A user's scripts, as they wrote this folder's files. A backup knows its script: change none.

Whatever takes a `seed` is first run with 0, and then opened or resumed with another, so that the
weights can only have come from the file. Only the run `random_numbers` has dropout.
"""

import random
from collections import deque

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn import functional as F

import ipukeras as ik
from ipukeras import callbacks as cb
from tests.saving.old_runs import arrays, network

ROWS = 37  # five updates an epoch, of which the last is short
OPTIONS = {"jit_compile": False, "device": "cpu", "seed": 3}


def fixed(module):
    """Weights that are the same on any processor, as a base's checksums need."""
    for weight in module.parameters():
        values = (torch.arange(weight.numel()) * 7 % 31 - 15) / 128
        weight.data = values.view_as(weight)
    return module


def with_biases(seed):
    torch.manual_seed(seed)
    layers = [nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 6, bias=False)]
    return nn.Sequential(*layers, nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))


def with_base(seed, is_fixed=True):
    """The base has over 64 KiB, so that a backup writes it apart."""
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(4, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh())
    return nn.Sequential(fixed(base) if is_fixed else base, nn.Linear(128, 3))


def llama(seed):
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 13, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 16}
    config = transformers.LlamaConfig(**sizes, initializer_range=0.3, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def lora(seed):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    return peft.get_peft_model(fixed(llama(seed)), config)


def table():
    return arrays(ROWS, 1)


def texts():
    rows = [[3 + (row + at * at) % 10 for at in range(3 + row * 5 % 7)] for row in range(ROWS)]
    return ([{"input_ids": ids, "labels": ids} for ids in rows],)


def frame(is_reordered=False):
    """Reordered, it means the same only to a model that remembers its columns and categories."""
    x, y = table()
    sizes = ["small", "medium", "large"]
    columns = {name: x[:, at].numpy() for at, name in enumerate("cab")}
    order = sorted(sizes) if is_reordered else sizes
    columns["size"] = pd.Categorical([sizes[row % 3] for row in range(ROWS)], order)
    names = ["red", "green", "blue"]
    labels = pd.Categorical([names[n] for n in y], sorted(names) if is_reordered else names)
    found = pd.DataFrame(columns)
    return found[sorted(columns)] if is_reordered else found, pd.Series(labels)


class Rows:
    """A map-style data set. Its noise comes from all three global generators."""

    def __init__(self, noise=0.0):
        (self.x, self.y), self.noise = table(), noise

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        noise = torch.rand(4) + random.random() + float(np.random.rand())
        return self.x[row] + self.noise * noise, self.y[row]


class GAN(ik.Model):
    """The critic is updated twice in a step, so the optimizers' counts differ."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        critic = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
        super().__init__(nn.ModuleDict({"g": nn.Linear(4, 4), "d": critic}))

    def scores_of_fakes(self, rows):
        return self.module["d"](self.module["g"](rows.sin()))

    def critic_loss(self, rows):
        fake = self.scores_of_fakes(rows)
        ik.log("fake", fake)
        return F.softplus(-self.module["d"](rows)).mean() + F.softplus(fake).mean()

    def generator_loss(self, rows):
        return F.softplus(-self.scores_of_fakes(rows)).mean()

    def train_step(self, data):
        self.minimize(self.critic_loss, data[0], optimizer="d")
        return {
            "d": self.minimize(self.critic_loss, data[0], optimizer="d"),
            "g": self.minimize(self.generator_loss, data[0], optimizer="g"),
        }


class Distiller(ik.Model):
    """Has a teacher, a tensor, a number and a deque beside the module, which training changes."""

    def __init__(self, seed):
        super().__init__(network(seed))
        self.teacher, self.share = nn.Linear(4, 3).eval(), torch.tensor(1.0)
        self.steps, self.recent = 0, deque(maxlen=4)

    def loss(self, data):
        x, y = data
        with torch.no_grad():
            wanted = self.teacher(x)
        output = self.module(x)
        return self.compute_loss(x, y, output) + self.share * F.mse_loss(output, wanted)

    def train_step(self, data):
        loss = self.minimize(self.loss, data)
        self.teacher.weight.data *= 0.95
        self.share, self.steps = self.share * 0.9, self.steps + 1
        self.recent.append(float(loss))
        return {"loss": loss, "steps": self.steps, "recent": sum(self.recent)}


class Total(cb.Callback):
    total = 0.0

    def on_epoch_end(self, epoch, logs=None):
        logs["total"] = self.total = self.total + logs["loss"]

    def state_dict(self):
        return {"total": np.array([self.total])}

    def load_state_dict(self, state):
        self.total = float(state["total"][0])


def squared_error(output, target):
    """A mean over the rows that are not of class 0, which a trial has to find out."""
    errors = (output - F.one_hot(target, 3)).square().sum(1)
    return (errors * (target > 0)).sum() / (target > 0).sum().clamp(min=1)


def contrast(output, target):
    """Compares rows, and so needs gradient caching."""
    return F.cross_entropy(output @ output.T, torch.arange(len(output)))


def spread(output, target):
    return output.std().item()


def compiled(module, optimizer="adam", loss="crossentropy", metrics=("accuracy",), **options):
    model = module if isinstance(module, ik.Model) else ik.Model(module)
    model.compile(optimizer, loss, list(metrics), **{"learning_rate": 0.02, **OPTIONS, **options})
    return model


def fit(model, callbacks=(), data=None, **options):
    options = {"batch_size": 8, "epochs": 3, "verbose": 0, **options}
    model.fit(*(data or table()), callbacks=list(callbacks), **options)
    return model


def falling(rate=0.05):
    return ik.schedules.CosineDecay(rate, 40, warmup_steps=3)


def with_scheduler(module):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=4, gamma=0.5)
    loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 0.5]), label_smoothing=0.1)
    return compiled(module, optimizer, loss, learning_rate=scheduler)


def with_frozen_base(module):
    model = compiled(module)
    model.freeze("0")
    return model


def with_two_optimizers(gan, **options):
    rates = {"d": falling(), "g": falling(0.01)}
    return compiled(gan, {"d": "adam", "g": "adamw"}, None, (), learning_rate=rates, **options)


def of_language(module, **options):
    return compiled(module, "adamw", None, (), weight_decay=0.1, **options)


# For `save`: what makes the module from a seed, what compiles that, and the data.
BY_GLOB = {"0": 0.003, "6.*": falling(), "*": 0.01}
SAVED = {
    "plain": (network, lambda m: compiled(m, clip_norm=0.5, micro_batch_size=5), table),
    "without_optimizer": (network, lambda m: compiled(m, learning_rate=falling()), table),
    "trainable_only": (with_base, with_frozen_base, table),
    "schedule": (network, lambda m: compiled(m, "lamb", learning_rate=falling()), table),
    "spanning_schedule": (
        network,
        lambda m: compiled(m, learning_rate=ik.schedules.LinearDecay(0.05, warmup_steps=0.2)),
        table,
    ),
    "scheduler": (network, with_scheduler, table),
    "weight_decay": (with_biases, lambda m: compiled(m, "adamw", weight_decay=0.5), table),
    "rates_by_glob": (
        with_biases,
        lambda m: compiled(m, "adamw", learning_rate=BY_GLOB, weight_decay=0.5),
        table,
    ),
    "loss_scale": (network, lambda m: compiled(m, "sgd", precision="mixed_float16"), table),
    "frame": (network, compiled, frame),
    "transformers": (llama, of_language, texts),
    "lora": (lora, of_language, texts),
    "two_optimizers": (GAN, with_two_optimizers, table),
}
SAVE_OPTIONS = {
    "without_optimizer": {"include_optimizer": False},
    "trainable_only": {"trainable_only": True},
    "lora": {"trainable_only": True},
}


def trained(name):
    make, compile_, data = SAVED[name]
    held_out = {} if make is GAN else {"validation_split": 0.25}
    return fit(compile_(make(0)), data=data(), epochs=2, **held_out)


def opened(name):
    module = None if name == "transformers" else SAVED[name][0](7)
    return ik.load_model(f"saved/{name}.pt", module)


def gone_on(name, model):
    data = frame(is_reordered=True) if name == "frame" else SAVED[name][2]()
    return fit(model, data=data, initial_epoch=2)


# For backups: each takes the first weights' seed, and callbacks that may stop it.
BACKED_UP = {}


def backed_up(run):
    BACKED_UP[run.__name__] = run
    return run


def resumable(model, callbacks, data=None, **options):
    return fit(model, [*callbacks, cb.BackupAndRestore("backup", save_freq=4)], data, **options)


@backed_up
def plain(seed, *others):
    metrics = ["accuracy", "f1_score", "auc", spread]
    return resumable(compiled(network(seed), metrics=metrics, learning_rate=falling()), others)


@backed_up
def defaults(seed, *others):
    """With the steps that "auto" chooses, and a backup after each epoch."""
    model = compiled(network(seed), jit_compile="auto")
    return fit(model, [*others, cb.BackupAndRestore("backup")])


@backed_up
def jit_compiled(seed, *others):
    return resumable(compiled(network(seed), jit_compile=True), others)


@backed_up
def random_numbers(seed, *others):
    module = network(seed).insert(3, nn.Dropout(0.3))
    return resumable(compiled(module), others, [Rows(noise=0.3)])


@backed_up
def loader(seed, *others):
    module = network(seed)
    torch.manual_seed(0)
    rows = torch.utils.data.DataLoader(Rows(), 8, shuffle=True)
    return resumable(with_scheduler(module), others, [rows], batch_size=None)


@backed_up
def recipe(seed, *others):
    rates = {"6": ik.schedules.CosineDecay(0.05, warmup_steps=0.2), "*": 0.01}
    model = compiled(with_biases(seed), "adamw", learning_rate=rates, weight_decay=0.5)
    options = {"max_updates": 15, "validate_every": 6, "validation_split": 0.25}
    callbacks = [*others, cb.BackupAndRestore("backup", save_freq=4)]
    model.fit(*frame(), batch_size=8, verbose=0, callbacks=callbacks, **options)
    return model


@backed_up
def own_loss(seed, *others):
    return resumable(compiled(network(seed), loss=squared_error, micro_batch_size=5), others)


@backed_up
def coupled_loss(seed, *others):
    module = with_biases(seed)[:4]
    return resumable(compiled(module, loss=contrast, metrics=(), micro_batch_size=3), others)


@backed_up
def two_optimizers(seed, *others):
    return resumable(with_two_optimizers(GAN(seed), micro_batch_size=3), others)


@backed_up
def own_step(seed, *others):
    return resumable(compiled(Distiller(seed), metrics=(), learning_rate=falling()), others)


@backed_up
def language_model(seed, *others):
    return resumable(of_language(llama(seed), micro_batch_size=3), others, texts())


@backed_up
def replicas_on_arrays(seed, *others):
    return resumable(compiled(with_biases(seed)[:4], replicas=2), others)


@backed_up
def replicas_on_a_data_set(seed, *others):
    return resumable(compiled(with_biases(seed)[:4], replicas=2), others, [Rows()])


@backed_up
def sharded_optimizer(seed, *others):
    return resumable(compiled(with_biases(seed)[:4], replicas=2, shard="optimizer"), others)


@backed_up
def pipeline(seed, *others):
    return resumable(compiled(with_biases(seed)[:4], pipeline=["3"]), others)


@backed_up
def memory_limit(seed, *others):
    """Batch norm makes the result depend on the micro-batch that the release chose."""
    model = compiled(network(seed), memory_limit=9_000)
    return resumable(model, others, arrays(320, 1), batch_size=64)


@backed_up
def loss_scale(seed, *others):
    """Its loss is so large that the scale has fallen by the time of the backup."""
    options = {"precision": "mixed_float16", "loss_weights": [20.0], "learning_rate": 0.005}
    return resumable(compiled(network(seed), "sgd", ["crossentropy"], **options), others)


@backed_up
def frozen_base(seed, *others):
    return resumable(with_frozen_base(with_base(seed, is_fixed=seed == 0)), others)


@backed_up
def logged(seed, *others):
    """Only the first epoch counts as a gain, so it stops after the third, and goes back."""
    callbacks = [
        cb.EarlyStopping(min_delta=10, patience=2, restore_best_weights=True),
        cb.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=10),
        cb.ModelCheckpoint("highest.pt", mode="max", save_best_only=True),
        cb.ModelCheckpoint("best-{epoch}.safetensors", save_weights_only=True, keep_best=2),
        cb.CSVLogger("log.csv"),
        cb.TensorBoard("logs", write_graph=False, update_freq=1),
        Total(),
    ]
    options = {"epochs": 6, "validation_data": arrays(11, 2)}
    return resumable(compiled(network(seed)), [*others, *callbacks], **options)


@backed_up
def moving_average(seed, *others):
    return resumable(compiled(network(seed)), [*others, cb.WeightAveraging(0.8)])


@backed_up
def mean_of_epochs(seed, *others):
    return resumable(compiled(network(seed)), [*others, cb.WeightAveraging()])


@backed_up
def second_fit(seed, *others):
    """The first `fit` has five updates, and leaves `finished-1.pt` when the second is stopped."""
    model = compiled(network(seed))
    model.freeze("0")
    resumable(model, others, epochs=1)
    model.unfreeze()
    return resumable(model, others, epochs=2)
