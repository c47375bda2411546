"""Each method on a workload: as a plain loop, through ipukeras, and by other trainers.

Every contender returns a few numbers, by which their results are compared.
"""

import contextlib
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import ipukeras as ik
from benchmarks.table.data import Workload
from benchmarks.table.turns import Turns
from ipukeras.applications.yolo.loss import loss_denominators

Result = dict[str, Any]
Contender = Callable[[Any, Turns], Result]

ENDLESS = 10**9
_LOSSES = {"crossentropy": nn.functional.cross_entropy, "mse": nn.functional.mse_loss}


def batches(work: Workload, turns: Turns, with_targets: bool = True) -> Iterator[Any]:
    loader = work.loader(0, ENDLESS, with_targets)
    return (batch for _, batch in zip(turns, loader, strict=False))


def detection_loss(detector: Any, output: Any, images: Tensor, targets: Any) -> Tensor:
    counts = loss_denominators(images, targets, detector.anchors)
    return sum(total / counts[name].clamp(min=1) for name, total in output["loss"].items())


def loss_of(work: Workload, batch: Any, forward: Any = None) -> Tensor:
    forward = work.module if forward is None else forward
    if isinstance(batch, dict):
        return forward(**batch).loss
    if work.loss:
        return _LOSSES[work.loss](forward(batch[0]), batch[1])
    return detection_loss(work.module, forward(*batch), *batch)


def _logits(output: Any) -> Any:
    """Of a detector's three levels, this is the largest."""
    if isinstance(output, tuple):
        return output[0]
    return output["logits"] if isinstance(output, Mapping) else output


def corner(work: Workload, output: Any) -> Result:
    """A part of the last batch's output that the padding of other batches does not move."""
    rows = _logits(output)[-work.batch_size :]
    return {"output": np.stack([row[(slice(8),) * row.ndim] for row in rows])}


def _watching(module: nn.Module) -> Callable[[float], Result]:
    """With random labels a loss says little, so the result also has how far some weights moved."""

    def sample() -> Tensor:
        # A bias before a norm has only rounding for a gradient, which Adam follows all the same.
        weights = (each for each in module.parameters() if each.ndim > 1)
        # One unit's weights would move together, so the sample is spread over all of them.
        return torch.cat([each.detach().flatten()[:: each.numel() // 499 | 1] for each in weights])

    before = sample()
    return lambda loss: {"training loss": loss, "movement": float((sample() - before).norm())}


def plain_training(work: Workload, turns: Turns, forward: Any = None) -> Result:
    result, total = _watching(work.module), 0.0
    optimizer = torch.optim.AdamW(work.module.train().parameters())
    for batch in batches(work, turns):
        optimizer.zero_grad()
        loss = loss_of(work, batch, forward)
        loss.backward()
        optimizer.step()
        total += loss.item()
    return result(total / turns.count)


@torch.no_grad()
def plain_scoring(work: Workload, turns: Turns) -> Result:
    work.module.eval()
    losses = [loss_of(work, batch).item() for batch in batches(work, turns)]
    return {"loss": losses[-1], "mean loss": statistics.fmean(losses)}


def _output(module: nn.Module, x: Any) -> Tensor:
    return _logits(module(**x) if isinstance(x, dict) else module(x))


@torch.no_grad()
def plain_predict(work: Workload, turns: Turns) -> Result:
    def joined(outputs: list[Tensor]) -> Any:
        is_ragged = len({each.shape for each in outputs}) > 1
        return outputs[-1] if is_ragged else torch.cat(outputs)

    work.module.eval()
    outputs: list[Tensor] = []
    for x in batches(work, turns, with_targets=False):
        if len(outputs) == work.most_predicted:
            joined(outputs)
            outputs.clear()
        outputs.append(_output(work.module, x))
    return corner(work, joined(outputs))


@torch.no_grad()
def plain_predict_on_batch(work: Workload, turns: Turns) -> Result:
    work.module.eval()
    for x in batches(work, turns, with_targets=False):
        output = _output(work.module, x).numpy()
    return corner(work, output)


def _compiled(work: Workload) -> ik.Model:
    model = ik.Model(work.module)
    model.compile("adamw", work.loss)
    return model


def _loss_by(method: Callable[..., Any], batch: Any) -> float:
    return method(*([batch] if isinstance(batch, dict) else batch), return_dict=True)["loss"]


def fit(work: Workload, turns: Turns) -> Result:
    result = _watching(work.module)
    return result(_compiled(work).fit(work.loader(0, turns.count), verbose=0).history["loss"][0])


def evaluate(work: Workload, turns: Turns) -> Result:
    scores = _compiled(work).evaluate(work.loader(0, turns.count), verbose=0, return_dict=True)
    return {"mean loss": scores["loss"]}


def predict(work: Workload, turns: Turns) -> Result:
    model = ik.Model(work.module)
    for first in range(0, turns.count, work.most_predicted):
        loader = work.loader(first, min(first + work.most_predicted, turns.count), False)
        result = corner(work, model.predict(loader, verbose=0))
    return result


def train_on_batch(work: Workload, turns: Turns) -> Result:
    result, model = _watching(work.module), _compiled(work)
    losses = [_loss_by(model.train_on_batch, batch) for batch in batches(work, turns)]
    return result(statistics.fmean(losses))


def test_on_batch(work: Workload, turns: Turns) -> Result:
    model = _compiled(work)
    losses = [_loss_by(model.test_on_batch, batch) for batch in batches(work, turns)]
    return {"loss": losses[-1], "mean loss": statistics.fmean(losses)}


def predict_on_batch(work: Workload, turns: Turns) -> Result:
    model = ik.Model(work.module)
    for x in batches(work, turns, with_targets=False):
        output = model.predict_on_batch(x)
    return corner(work, output)


def _trainer(work: Workload, turns: Turns) -> Result:
    import transformers

    class WithLoss(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module = work.module

        def forward(self, batch: Any) -> dict[str, Tensor]:
            return {"loss": loss_of(work, batch)}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self) -> Any:
            loader = work.loader(0, turns.count)
            loader.collate_fn = lambda rows: {"batch": work.collate(rows)}
            return loader

    turns.start_clock()
    result = _watching(work.module)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        options = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            learning_rate=1e-3,
            lr_scheduler_type="constant",
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        return result(Trainer(WithLoss(), options).train().training_loss)


METHODS: dict[str, tuple[Contender, Contender]] = {
    "fit": (plain_training, fit),
    "evaluate": (plain_scoring, evaluate),
    "predict": (plain_predict, predict),
    "train_on_batch": (plain_training, train_on_batch),
    "test_on_batch": (plain_scoring, test_on_batch),
    "predict_on_batch": (plain_predict_on_batch, predict_on_batch),
}
OTHER_TRAINERS: dict[str, Contender] = {
    "torch.compile": lambda work, turns: plain_training(work, turns, torch.compile(work.module)),
    "trainer": _trainer,
}
