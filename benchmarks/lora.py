"""LoRA on SmolLM2-135M-Instruct with chat rows, against TRL's SFTTrainer. It needs the hub.

Each run has a process of its own, and the contenders take turns. The time includes tokenising,
and building our kernels.
"""

import argparse
import contextlib
import pydoc_data.topics
import random
import tempfile
from collections.abc import Callable
from typing import Any

import psutil

from benchmarks.processes import Worker, empty_caches
from benchmarks.timing import interleave, ratios, spread

NAME, BATCH_SIZE, RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 2e-4
ADAPTERS: dict[str, dict[str, Any]] = {
    "default": {},
    "all-linear": {"target_modules": "all-linear", "lora_dropout": 0.05},
}


def chat_rows(count: int, words: int, variety: float) -> list[dict[str, Any]]:
    """Cuts Python's manual into chats of log-normal lengths. Every fourth has two exchanges."""
    draws, text = random.Random(0), " ".join(pydoc_data.topics.topics.values()).split()
    text = [word for word in text if word.rstrip(".,").isalpha()]

    def turn(role: str, length: float) -> dict[str, str]:
        start = draws.randrange(len(text) - round(length))
        return {"role": role, "content": " ".join(text[start : start + 1 + round(length)])}

    def chat(exchanges: int) -> list[dict[str, str]]:
        length = words * min(draws.lognormvariate(0, variety), 2.5) / exchanges
        shares = [("user", asked := draws.uniform(0.15, 0.5)), ("assistant", 1 - asked)]
        return [turn(role, share * length) for role, share in shares * exchanges]

    return [{"messages": chat(2 if number % 4 == 3 else 1)} for number in range(count)]


def _ours(module: Any, tokenizer: Any) -> Callable[[list[Any]], float]:
    from ipukeras import Model

    def train(rows: list[Any]) -> float:
        model = Model(module, processor=tokenizer)
        model.compile("adamw", learning_rate=RATE)
        return model.fit(rows, batch_size=BATCH_SIZE, verbose=0).history["loss"][0]

    return train


def _trl(module: Any, tokenizer: Any) -> Callable[[list[Any]], float]:
    import datasets
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()

    def train(rows: list[Any]) -> float:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
            options = SFTConfig(
                folder,
                per_device_train_batch_size=BATCH_SIZE,
                num_train_epochs=1,
                learning_rate=RATE,
                lr_scheduler_type="constant",
                assistant_only_loss=True,
                bf16=False,
                use_cpu=True,
                disable_tqdm=True,
            )
            data = datasets.Dataset.from_list(rows)
            trainer = SFTTrainer(module, options, train_dataset=data, processing_class=tokenizer)
            return trainer.train().training_loss

    return train


CONTENDERS = {"ipukeras": _ours, "TRL": _trl}


def _setup(contender: str, options: argparse.Namespace) -> Callable[[], tuple[float, float]]:
    import peft
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    config = peft.LoraConfig(task_type="CAUSAL_LM", **ADAPTERS[options.adapter])
    module = peft.get_peft_model(base, config)
    train = CONTENDERS[contender](module, transformers.AutoTokenizer.from_pretrained(NAME))
    rows = chat_rows(options.updates * BATCH_SIZE, options.words, options.variety)
    before = psutil.Process().memory_info().rss / 2**20
    return lambda: (before, train(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapter", choices=ADAPTERS, default="default")
    parser.add_argument("--words", type=int, default=100, help="of the median chat")
    parser.add_argument("--variety", type=float, default=0.5, help="of the lengths; 0 is none")
    parser.add_argument("--updates", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    growth: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for number in range(options.rounds):
        for name in list(CONTENDERS)[:: -1 if number % 2 else 1]:
            with (
                empty_caches(),
                contextlib.closing(Worker(_setup, name, options)) as worker,
            ):
                seconds[name] += interleave({name: worker.run}, 1, warm_up=False)[name]
            before, loss = worker.result
            growth[name].append(worker.peak - before)
            print(f"{name}: {seconds[name][-1]:.1f} s, {growth[name][-1]:.0f} MiB, loss {loss:.3f}")
    for title, found in (("time", seconds), ("growth of peak memory", growth)):
        print(f"Our {title} / TRL's: {spread(ratios(*found.values()))}")


if __name__ == "__main__":
    main()
