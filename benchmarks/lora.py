"""LoRA on distilgpt2 with default options, against the Transformers Trainer. It needs the hub.

Each run has a process of its own, and the contenders take turns.
"""

import argparse
import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.processes import Worker, empty_caches
from benchmarks.timing import interleave, ratios, spread

BATCH_SIZE, LENGTH, RATE = 8, 256, 1e-3


def _fit(module: Any, rows: list[Any], folder: str) -> str:
    import ipukeras as ik

    model, file = ik.Model(module), Path(folder, "adapter.pt")
    model.compile("adamw", learning_rate=RATE)
    saving = ik.callbacks.ModelCheckpoint(file, trainable_only=True)
    loss = model.fit(rows, batch_size=BATCH_SIZE, verbose=0, callbacks=[saving]).history["loss"][0]
    adapter = sum(weight.nbytes for weight in module.parameters() if weight.requires_grad)
    return f"loss {loss:.3f}, checkpoint {file.stat().st_size / adapter:.2f} times the adapter"


def _trainer(module: Any, rows: list[Any], folder: str) -> str:
    import transformers

    options = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH_SIZE,
        num_train_epochs=1,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        disable_tqdm=True,
        use_cpu=True,
    )
    with contextlib.redirect_stdout(None):
        loss = transformers.Trainer(module, options, train_dataset=rows).train().training_loss
    return f"loss {loss:.3f}"


def _setup(contender: str, updates: int) -> Callable[[], tuple[float, str]]:
    import peft
    import transformers

    import ipukeras as ik

    transformers.logging.disable_progress_bar()
    ik.set_random_seed(0)
    ik.Model, transformers.Trainer  # noqa: B018  (imports are left out)
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True)
    module = peft.get_peft_model(base, config)
    for weight in module.parameters():  # which are mapped, and would count when first read
        weight.sum()
    ids = torch.randint(5000, (updates * BATCH_SIZE, LENGTH)).tolist()
    rows = [{"input_ids": each, "labels": each} for each in ids]
    before = psutil.Process().memory_info().rss / 2**20

    def run() -> tuple[float, str]:
        with tempfile.TemporaryDirectory() as folder:
            return before, (_fit if contender == "ipukeras" else _trainer)(module, rows, folder)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    seconds: dict[str, list[float]] = {"ipukeras": [], "trainer": []}
    growth: dict[str, list[float]] = {name: [] for name in seconds}
    for number in range(options.rounds):
        for name in list(seconds)[:: -1 if number % 2 else 1]:
            with (
                empty_caches(),
                contextlib.closing(Worker(_setup, name, options.updates)) as worker,
            ):
                seconds[name] += interleave({name: worker.run}, 1, warm_up=False)[name]
            growth[name].append(worker.peak - worker.result[0])
            print(
                f"{name}: {seconds[name][-1]:.1f} s, {growth[name][-1]:.0f} MiB, {worker.result[1]}"
            )
    for title, found in (("time", seconds), ("growth of peak memory", growth)):
        print(f"Our {title} / the Trainer's: {spread(ratios(*found.values()))}")


if __name__ == "__main__":
    main()
