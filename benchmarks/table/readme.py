"""The README's model with its data and its accuracy metric. A turn is an epoch or a call."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import ipukeras as ik
from benchmarks.table.loops import Contender, Result
from benchmarks.table.turns import Turns

ROWS, BATCH_SIZE = 1000, 32
ROW_FLOPS = 2 * (20 * 64 + 64 * 2)
TRAINING_ROW_FLOPS = 2 * (2 * 20 * 64 + 3 * 64 * 2)  # the inputs need no gradient


class Example(NamedTuple):
    module: nn.Module
    x: Tensor
    y: Tensor

    def batches(self, turns: Turns) -> Iterator[tuple[Tensor, Tensor]]:
        """Serves one whole batch for each turn."""
        pairs = list(zip(self.x.split(BATCH_SIZE), self.y.split(BATCH_SIZE), strict=True))
        return (pair for _, pair in zip(turns, itertools.cycle(pairs[:-1]), strict=False))

    def shuffled(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((self.x[rows], self.y[rows]) for rows in torch.randperm(ROWS).split(BATCH_SIZE))

    def loader(self) -> DataLoader[Any]:
        return DataLoader(TensorDataset(self.x, self.y), BATCH_SIZE, shuffle=True)

    def compiled(self) -> ik.Model:
        model = ik.Model(self.module)
        model.compile(optimizer="adamw", loss="crossentropy", metrics=["accuracy"])
        return model


def example() -> Example:
    x = torch.randn(ROWS, 20)
    module = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
    return Example(module, x, (x[:, 0] > x[:, 1]).long())


def _scores(module: nn.Module, batches: Iterable[Any], optimizer: Any = None) -> list[float]:
    """Returns the loss and the accuracy of one pass, which trains if there is an optimizer."""
    total, hits, rows = 0.0, 0, 0
    for x, y in batches:
        logits = module(x)
        loss = cross_entropy(logits, y)
        if optimizer:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        total += loss.item() * len(y)
        hits += (logits.argmax(1) == y).sum().item()
        rows += len(y)
    return [total / rows, hits / rows]


def _plain_fit(epoch: Callable[[Example], Iterable[Any]]) -> Contender:
    def run(case: Example, turns: Turns) -> Result:
        optimizer = torch.optim.AdamW(case.module.parameters())
        losses = [_scores(case.module, epoch(case), optimizer)[0] for _ in turns]
        return {"training loss": statistics.fmean(losses)}

    return run


def _fit(data: Callable[[Example], tuple[Any, ...]]) -> Contender:
    def run(case: Example, turns: Turns) -> Result:
        history = case.compiled().fit(*data(case), epochs=turns.count, verbose=0).history
        return {"training loss": statistics.fmean(history["loss"])}

    return run


def _plain_train_on_batch(case: Example, turns: Turns) -> Result:
    optimizer = torch.optim.AdamW(case.module.parameters())
    return {"training loss": _scores(case.module, case.batches(turns), optimizer)[0]}


def _train_on_batch(case: Example, turns: Turns) -> Result:
    model = case.compiled()
    total = sum(model.train_on_batch(x, y)[0] for x, y in case.batches(turns))
    return {"training loss": total / turns.count}


@torch.no_grad()
def _plain_evaluate(case: Example, turns: Turns) -> Result:
    module, x, y = case.module.eval(), case.x, case.y
    for _ in turns:
        scores = _scores(module, zip(x.split(BATCH_SIZE), y.split(BATCH_SIZE), strict=True))
    return {"scores": scores}


def _evaluate(case: Example, turns: Turns) -> Result:
    model = case.compiled()
    for _ in turns:
        scores = model.evaluate(case.x, case.y, verbose=0)
    return {"scores": scores}


@torch.no_grad()
def _plain_test_on_batch(case: Example, turns: Turns) -> Result:
    return {"loss": _scores(case.module.eval(), case.batches(turns))[0]}


def _test_on_batch(case: Example, turns: Turns) -> Result:
    model = case.compiled()
    return {"loss": sum(model.test_on_batch(x, y)[0] for x, y in case.batches(turns)) / turns.count}


@torch.no_grad()
def _plain_predict(case: Example, turns: Turns) -> Result:
    module = case.module.eval()
    for _ in turns:
        output = torch.cat([module(x) for x in case.x.split(BATCH_SIZE)]).numpy()
    return {"output": output}


def _predict(case: Example, turns: Turns) -> Result:
    model = case.compiled()
    for _ in turns:
        output = model.predict(case.x, verbose=0)
    return {"output": output}


def _on_rows(rows: int) -> tuple[Contender, Contender]:
    @torch.no_grad()
    def plain(case: Example, turns: Turns) -> Result:
        module, x = case.module.eval(), case.x[:rows]
        for _ in turns:
            output = module(x)
        return {"output": output.numpy()}

    def ours(case: Example, turns: Turns) -> Result:
        model, x = case.compiled(), case.x[:rows]
        for _ in turns:
            output = model.predict_on_batch(x)
        return {"output": output}

    return plain, ours


# The two contenders, the FLOPs of a turn, and the ratio that is asked.
METHODS: dict[str, tuple[Contender, Contender, int, float]] = {
    "fit": (
        _plain_fit(Example.shuffled),
        _fit(lambda case: (case.x, case.y)),
        ROWS * TRAINING_ROW_FLOPS,
        1.2,
    ),
    "fit_loader": (
        _plain_fit(Example.loader),
        _fit(lambda case: (case.loader(),)),
        ROWS * TRAINING_ROW_FLOPS,
        1.1,
    ),
    "evaluate": (_plain_evaluate, _evaluate, ROWS * ROW_FLOPS, 1.0),
    "predict": (_plain_predict, _predict, ROWS * ROW_FLOPS, 1.0),
    "train_on_batch": (
        _plain_train_on_batch,
        _train_on_batch,
        BATCH_SIZE * TRAINING_ROW_FLOPS,
        1.0,
    ),
    "test_on_batch": (_plain_test_on_batch, _test_on_batch, BATCH_SIZE * ROW_FLOPS, 1.0),
    "predict_on_batch": (*_on_rows(BATCH_SIZE), BATCH_SIZE * ROW_FLOPS, 1.0),
    "one_row": (*_on_rows(1), ROW_FLOPS, 0.25),
}
