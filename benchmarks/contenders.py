"""Ways to make one pass over the same data, from the same weights, with Adam and accuracy.

Each function sets up, and returns a function that makes a pass and gives its mean loss.
"""

import functools
import logging
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks.workloads import logits

RATE = 1e-4
Pass = Callable[[], float]


class Job(NamedTuple):
    module: nn.Module
    x: Tensor
    y: Tensor
    batch_size: int
    precision: str = "float32"

    def batches(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.x.split(self.batch_size), self.y.split(self.batch_size), strict=True))

    def autocast(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, enabled=self.precision != "float32")


def our_model(job: Job, jit_compile: bool | str) -> Any:
    import ipukeras as ik

    model = ik.Model(job.module)
    options = {"precision": job.precision, "jit_compile": jit_compile, "device": "cpu"}
    model.compile("adam", "crossentropy", ["accuracy"], learning_rate=RATE, **options)
    return model


def ours(job: Job, jit_compile: bool | str = True) -> Pass:
    fit = functools.partial(our_model(job, jit_compile).fit, shuffle=False, verbose=0)
    return lambda: fit(job.x, job.y, job.batch_size).history["loss"][0]


def loop(job: Job, is_tuned: bool = False) -> Pass:
    if is_tuned and job.x.ndim == 4:
        job.module.to(memory_format=torch.channels_last)
        job = job._replace(x=job.x.contiguous(memory_format=torch.channels_last))
    optimizer = torch.optim.Adam(job.module.parameters(), RATE, fused=is_tuned or None)
    forward = torch.compile(job.module) if is_tuned else job.module

    def run() -> float:
        total, correct = 0.0, 0
        for x, y in job.batches():
            optimizer.zero_grad()
            with job.autocast():
                output = logits(forward(x))
                loss = cross_entropy(output, y)
            loss.backward()
            optimizer.step()
            total += loss.item() * len(y)
            correct += int((output.argmax(1) == y).sum())
        return total / len(job.y)

    return run


def lightning_fit(job: Job) -> Pass:
    import lightning

    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    optimizer = torch.optim.Adam(job.module.parameters(), RATE)

    class Wrapper(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.module = job.module

        def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
            output = logits(self.module(batch[0]))
            loss, accuracy = (
                cross_entropy(output, batch[1]),
                (output.argmax(1) == batch[1]).float().mean(),
            )
            self.log_dict({"loss": loss, "accuracy": accuracy}, on_step=False, on_epoch=True)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer

    extras = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    precision = "32-true" if job.precision == "float32" else "bf16-mixed"
    trainer = lightning.Trainer(
        accelerator="cpu", precision=precision, **dict.fromkeys(extras, False)
    )
    wrapper, loader = Wrapper(), DataLoader(job.batches(), batch_size=None)

    def run() -> float:
        trainer.fit_loop.max_epochs = trainer.current_epoch + 1
        trainer.fit(wrapper, loader)
        return float(trainer.callback_metrics["loss"])

    return run


def keras_fit(job: Job, backend: str) -> Pass:
    os.environ.update(KERAS_BACKEND=backend, KERAS_TORCH_DEVICE="cpu", JAX_PLATFORMS="cpu")
    import keras

    from benchmarks.keras_models import convert

    keras.config.set_dtype_policy(job.precision)
    model, x = convert(job.module, job.x)
    # Several steps an execution made the convolutional network many times slower under JAX.
    steps = len(job.y) // job.batch_size if backend == "jax" and job.x.ndim < 4 else 1
    model.compile(
        keras.optimizers.Adam(RATE, epsilon=1e-8),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        steps_per_execution=min(steps, 25),
    )
    fit = functools.partial(model.fit, shuffle=False, verbose=0)
    return lambda: fit(x, job.y.numpy(), job.batch_size).history["loss"][0]


def our_predictions(job: Job) -> Pass:
    predict = functools.partial(our_model(job, True).predict, job.x, job.batch_size, verbose=0)
    return lambda: cross_entropy(torch.from_numpy(logits(predict())), job.y).item()


def loop_predictions(job: Job) -> Pass:
    module = job.module.eval()

    @torch.inference_mode()
    def run() -> float:
        with job.autocast():
            outputs = torch.cat([logits(module(x)) for x, _ in job.batches()])
        return cross_entropy(outputs.float(), job.y).item()

    return run


TASKS: dict[str, dict[str, Callable[[Job], Pass]]] = {
    "fit": {
        "ipukeras": ours,
        "plain": loop,
        "tuned": functools.partial(loop, is_tuned=True),
        "lightning": lightning_fit,
        "keras-torch": functools.partial(keras_fit, backend="torch"),
        "keras-jax": functools.partial(keras_fit, backend="jax"),
    },
    "predict": {"ipukeras": our_predictions, "plain": loop_predictions},
}
