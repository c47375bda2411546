"""Rows per second in fine-tuning a text classifier: ipukeras against the Transformers Trainer.

    python benchmarks/bert_trainer.py banking77/train.csv

Both train the same checkpoint on the same rows in float32, with AdamW, clipping and the same batch
size. The Trainer pads each batch to its longest row. Rounds alternate; loading and tokenizing are
not timed. The Trainer needs the accelerate package.
"""

import argparse
import random
import statistics
import tempfile
import time

import transformers

from ipukeras.applications import Bert


def time_ipukeras(args, texts, labels, classes):
    model = Bert("classification", args.weights, classes)
    model.compile(device=args.device)
    data = model.load_data(texts, labels=labels)
    start = time.perf_counter()
    model.fit(data, batch_size=args.batch_size, verbose=0)
    return time.perf_counter() - start


def time_trainer(args, texts, labels, classes, sampling="random"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.weights)
    module = transformers.AutoModelForSequenceClassification.from_pretrained(
        args.weights, num_labels=len(classes)
    )
    rows = [
        {**tokenizer(text, truncation=True, max_length=256), "label": classes.index(label)}
        for text, label in zip(texts, labels, strict=True)
    ]
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=args.batch_size,
            train_sampling_strategy=sampling,
            weight_decay=0.01,
            use_cpu=args.device == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        collator = transformers.DataCollatorWithPadding(tokenizer)
        trainer = transformers.Trainer(module, settings, collator, rows)
        trainer.remove_callback(transformers.PrinterCallback)
        start = time.perf_counter()
        trainer.train()
        return time.perf_counter() - start


def time_grouping_trainer(*arguments):
    return time_trainer(*arguments, sampling="group_by_length")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a table of texts and labels")
    parser.add_argument("--weights", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", type=int, default=640, help="drawn anew for each round")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument(
        "--grouped", action="store_true", help="add a Trainer that groups by length"
    )
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    table = Bert.read(args.data)
    contenders = {"ipukeras": time_ipukeras, "Trainer": time_trainer}
    if args.grouped:
        contenders["Trainer, group_by_length"] = time_grouping_trainer
    seconds = {name: [] for name in contenders}
    for number in range(args.rounds):
        rows = random.Random(number).sample(range(len(table)), args.rows)
        texts, labels = [table.texts[row] for row in rows], [table.labels[row] for row in rows]
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            seconds[name].append(contenders[name](args, texts, labels, table.classes))
    for name, times in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(times, seconds["ipukeras"], strict=True)]
        rate = args.rows / statistics.mean(times)
        shown = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"{name}: {rate:.1f} rows/s; time relative to ipukeras, by round: {shown}")


if __name__ == "__main__":
    main()
