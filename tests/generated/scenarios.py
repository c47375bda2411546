"""All that is drawn for one run. A new option of `compile` or `fit` belongs here."""

import dataclasses
import functools

import pandas
import torch
from hypothesis import strategies as st
from scipy import sparse
from torch.nn.utils import prune, rnn
from torch.utils import data

from tests.generated import networks

OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, momentum=0.8, weight_decay=0.01),
    # A large epsilon keeps them from magnifying the rounding of gradients that are really zero.
    "adam": functools.partial(torch.optim.Adam, eps=1e-2),
    "adamw": functools.partial(torch.optim.AdamW, eps=1e-2, amsgrad=True),
    "rmsprop": functools.partial(torch.optim.RMSprop, eps=1e-1, alpha=0.9),
    "adagrad": functools.partial(torch.optim.Adagrad, eps=1e-1),
}
RATE = 0.05
ARRAYS = ["tensors", "numpy", "dict", "weighted"]
TABLES = ["frame", "sparse"]
OF_ROWS = ["data set", "list", "growing data set", "iterable"]
OF_BATCHES = ["loader", "generator"]
CALLBACKS = ["best weights", "mean", "moving average", "checkpoint", "csv", "pruning"]
CALLBACKS += ["batch hook", "predicts", "tensorboard"]
UNCOMPILED = {"growing", "hooked", "pruned", "pruning", *networks.LOSSES[3:]}
INTERRUPTS = ["signal", "signal in validation", "error", "error between epochs", "nan"]


@dataclasses.dataclass(frozen=True)
class Scenario:
    seed: int
    task: str
    blocks: tuple
    outputs: str
    form: str
    rows: int
    batch_size: int
    epochs: int
    loss: str
    metrics: tuple
    optimizer: str
    groups: str
    schedule: str
    options: dict
    compiles: bool  # wherever that can be done, however short the run is
    callbacks: frozenset
    method: str
    interrupt: str | None
    moment: float  # as a share of the run
    backup_every: int | str
    scoring_size: int
    threads: int
    device: str
    is_random: bool = False  # it shuffles and has dropout, so that no plain loop equals it

    def network(self):
        torch.manual_seed(self.seed)
        network = networks.Network(self.task, self.blocks, self.outputs)
        if self.is_random:
            network.blocks.append(torch.nn.Dropout(0.3))
        if "pruning" in self.callbacks:
            thin_out(network, -1)
        return network

    def make_optimizer(self, network, objective):
        first = list(network.stem.parameters())
        others = [each for each in network.parameters() if all(each is not w for w in first)]
        others += objective.state.parameters()
        rate = {"one": None, "two": RATE / 2, "first at zero": 0.0}[self.groups]
        groups = [{"params": first, "lr": rate}, {"params": others}]
        return OPTIMIZERS[self.optimizer](first + others if rate is None else groups, lr=RATE)

    def examples(self, is_held_out=False):
        """Rows of (x, y). Texts differ in length."""
        random = torch.Generator().manual_seed(2 * self.seed + is_held_out)
        rows = []
        for _ in range(13 if is_held_out else self.rows):
            if self.task == "tokens":
                length = int(torch.randint(5, 9, (), generator=random))
                x = torch.randint(1, networks.WORDS, (length,), generator=random)
            else:
                x = torch.randn((2, 4, 5) if self.task == "images" else 3, generator=random)
            shape = x.shape if self.task == "tokens" else ()
            rows.append((x, torch.randint(networks.CLASSES, shape, generator=random)))
        return rows

    def rows_in(self, epoch):
        rows = self.examples()
        return rows[: len(rows) - 2 * (2 - epoch)] if self.form == "growing data set" else rows

    @property
    def is_padded_at_once(self):
        return self.form in ARRAYS + TABLES

    def training_data(self):
        """The arguments of `fit` that give the data."""
        rows, size = self.examples(), self.batch_size
        if self.is_padded_at_once:
            x, y = collate(rows)
            if self.form == "weighted":
                return {"x": x, "y": y, "sample_weight": row_weights(y), "batch_size": size}
            if self.form in TABLES:
                x = (pandas.DataFrame if self.form == "frame" else sparse.csr_array)(x.numpy())
            if self.form == "numpy":
                x, y = (x.double() if x.is_floating_point() else x).numpy(), y.int().numpy()
            return {"x": {"x": x} if self.form == "dict" else x, "y": y, "batch_size": size}
        if self.form == "loader":
            return {"x": data.DataLoader(rows, size, collate_fn=collate)}
        if self.form == "generator":
            return {"x": lambda: (collate(rows[n : n + size]) for n in range(0, len(rows), size))}
        kinds = {"data set": Rows, "growing data set": GrowingRows, "iterable": Stream}
        x = rows if self.form == "list" else kinds[self.form](self)
        return {"x": x, "batch_size": size, "collate_fn": collate}


def collate(rows):
    x, y = zip(*rows, strict=True)
    if x[0].is_floating_point():
        return torch.stack(x), torch.stack(y)
    return rnn.pad_sequence(x, True, 0), rnn.pad_sequence(y, True, -100)


def row_weights(y):
    """They follow from the labels, so that the plain loop finds them for any batch."""
    return 0.5 + y.reshape(len(y), -1)[:, 0].float()


class Rows(data.Dataset):
    def __init__(self, scenario):
        self.scenario, self.rows = scenario, scenario.rows_in(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return self.rows[row]


class GrowingRows(Rows):
    def set_epoch(self, epoch):
        self.rows = self.scenario.rows_in(epoch)


class Stream(data.IterableDataset):
    def __init__(self, scenario):
        self.rows = scenario.examples()

    def __iter__(self):
        return iter(self.rows)


def rate_at(updates):
    return RATE / (1 + 0.2 * updates)


def thin_out(network, epoch):
    """Gradual pruning of the head, which has had a mask from the start."""
    mask = torch.ones(networks.CLASSES, networks.WIDTH)
    mask[0, : epoch + 1] = 0
    prune.custom_from_mask(network.head, "weight", mask.to(network.head.bias.device))


def rarely(value, one_in):
    """Mostly None. Hypothesis favours a list's first members, so those are None too."""
    return st.sampled_from([None] * (one_in - 1) + [value])


@st.composite
def scenarios(draw, cost=1, device="cpu"):
    """With a higher `cost`, fewer runs are compiled or have several processes."""

    def one_of(choices):
        return draw(st.sampled_from(list(choices)))

    options = {
        "micro_batch_size": one_of([None, None, 2, 3]),
        "recompute": one_of([None, None, ["blocks"]]),
        "clip_norm": one_of([None, 0.3]),
        "loss_scaling": one_of([None, 64.0]),
        "steps_per_execution": one_of(["auto", 2]),
        "jit_compile": one_of(["auto", False]),
        "memory_limit": draw(rarely("1GiB", 10 * cost)),
        "replicas": draw(rarely(2, 15 * cost)),
    }
    if device != "cpu":
        options["replicas"] = None
    names = [n for n in networks.BLOCKS if not (options["replicas"] and n in networks.COUPLING)]
    blocks = tuple(draw(st.lists(st.sampled_from(names), min_size=1, max_size=3)))
    method = one_of(["fit", "fit", "fit", "own step", "two fits", "saved between", "batches"])
    is_one_fit = method in ("fit", "own step")
    callbacks = draw(st.sets(st.sampled_from(CALLBACKS), max_size=4)) if is_one_fit else set()
    callbacks -= {"mean"} if "moving average" in callbacks else set()
    loss = one_of(networks.LOSSES[: 2 if method == "saved between" else None])  # files hold no code
    if compiles := device != "cpu":  # which there means to replay
        options["jit_compile"] = one_of(["auto", "auto", "auto", False])
    elif compiles := bool(draw(rarely(True, 10 * cost))):
        is_refused = {*blocks, *callbacks, loss} & UNCOMPILED
        options["jit_compile"] = "auto" if is_refused else True
    schedules = ["constant", "function", "scheduler", "by epoch"]
    schedule = one_of(schedules[: 1 if method == "saved between" else 4 if is_one_fit else 3])
    rows, size = draw(st.integers(7, 19)), draw(st.integers(2, 8))
    task = one_of(["table", "tokens", "images"])
    form = one_of(ARRAYS + OF_ROWS + OF_BATCHES + TABLES * (task == "table"))
    if form == "weighted" and (loss not in networks.LOSSES[:2] or method == "batches"):
        form = "tensors"  # a loss of one's own would be called for each row
    if "batch norm" in blocks and (form in OF_BATCHES or method == "batches"):
        form = one_of(OF_BATCHES)
        rows += rows % size == 1  # which a plain loop could not train on
    metrics = ["accuracy", "f1_score"] + ["spread"] * (method != "saved between")
    metrics += ["auc"] * (task != "tokens")  # rounding would order a word's equal scores
    return Scenario(
        seed=draw(st.integers(0, 99)),
        task=task,
        blocks=blocks,
        outputs=one_of(["one", "tuple", "dict"]),
        form=form,
        rows=rows,
        batch_size=size,
        epochs=draw(st.integers(2, 3)),
        loss=loss,
        metrics=tuple(sorted(draw(st.sets(st.sampled_from(metrics), max_size=2)))),
        optimizer=one_of(list(OPTIMIZERS)[: -1 if "lazy" in blocks else None]),  # torch's own limit
        groups=one_of(["one", "two", "first at zero"]),
        schedule=schedule,
        options=options,
        compiles=compiles,
        callbacks=frozenset(callbacks),
        method=method,
        interrupt=one_of([None, None, *INTERRUPTS]) if is_one_fit else None,
        moment=draw(st.integers(0, 9)) / 10,
        backup_every=one_of(["epoch", 1, 3]),
        scoring_size=draw(st.integers(1, 14)),
        threads=one_of([1, 1, 1, 3]),
        device=device,
    )
