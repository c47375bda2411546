"""Rows per second in fine-tuning a text classifier: ipukeras against the Transformers Trainer.

    python -m benchmarks.bert_trainer banking77/train.csv

All train the same checkpoint on the same random sample of rows in float32, with fused AdamW,
clipping and the same batch size. The Trainer pads each batch to its longest row, and is run with
and without its option to group rows by length. Loading and tokenizing are not timed. The Trainer
needs the accelerate package.
"""

import argparse
import functools
import random
import tempfile

import transformers

from benchmarks import timing
from ipukeras.applications import Bert


def ipukeras_epoch(args, texts, labels, classes):
    model = Bert("classification", args.weights, classes)
    model.compile(device=args.device)
    data = model.load_data(texts, labels=labels)
    model.fit(data, batch_size=args.batch_size, steps_per_epoch=1, verbose=0)
    return functools.partial(model.fit, data, batch_size=args.batch_size, verbose=0)


def trainer_epoch(args, texts, labels, classes, folder, sampling):
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.weights)
    module = transformers.AutoModelForSequenceClassification.from_pretrained(
        args.weights, num_labels=len(classes)
    )
    rows = [
        {**tokenizer(text, truncation=True, max_length=256), "label": classes.index(label)}
        for text, label in zip(texts, labels, strict=True)
    ]
    settings = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        max_steps=1,
        per_device_train_batch_size=args.batch_size,
        train_sampling_strategy=sampling,
        optim="adamw_torch_fused",
        weight_decay=0.01,
        use_cpu=args.device == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorWithPadding(tokenizer)
    trainer = transformers.Trainer(module, settings, collator, rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    settings.max_steps = -1

    def epoch():
        assert trainer.train().global_step == -(-len(rows) // args.batch_size)

    return epoch


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a table of texts and labels")
    parser.add_argument("--weights", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", type=int, default=640, help="trained on in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    table = Bert.read(args.data)
    rows = random.Random(0).sample(range(len(table)), args.rows)
    texts, labels = [table.texts[row] for row in rows], [table.labels[row] for row in rows]
    work = (args, texts, labels, table.classes)
    with tempfile.TemporaryDirectory() as folder:
        # Each makes one update as it is built, which is its warm-up.
        contenders = {
            "ipukeras": ipukeras_epoch(*work),
            "Trainer": trainer_epoch(*work, folder, "random"),
            "Trainer, group_by_length": trainer_epoch(*work, folder, "group_by_length"),
        }
        seconds = timing.interleave(contenders, args.rounds, warm_up=False)
    for name, times in seconds.items():
        rate = timing.spread([args.rows / time for time in times], digits=0)
        ratio = timing.spread(timing.ratios(times, seconds["ipukeras"]))
        print(f"{name}: {rate} rows/s; ipukeras is {ratio} times as fast")


if __name__ == "__main__":
    main()
