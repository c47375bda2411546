"""Fine-tunes a text classifier on a table of texts and labels, and hands it on to Transformers.

python examples/bert_classification.py banking77/train.csv out
"""

import argparse
import math
from pathlib import Path

import ipukeras as ik
from ipukeras.applications import Bert

BATCH_SIZE = 32


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a CSV, TSV or JSON Lines file")
    parser.add_argument("output", type=Path, help="a folder for the logs and the model")
    parser.add_argument("--weights", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args(argv)

    training, held_out = Bert.read(args.data).split(0.1)
    model = Bert("classification", weights=args.weights, classes=training.classes)
    updates = args.epochs * math.ceil(len(training) / BATCH_SIZE)
    model.compile(learning_rate=model.schedule(updates))
    model.fit(
        model.load_data(training),
        batch_size=BATCH_SIZE,
        epochs=args.epochs,
        validation_data=model.load_data(held_out),
        callbacks=[ik.callbacks.TensorBoard(args.output / "logs")],
    )

    texts = held_out.texts[:3]
    for text, result in zip(texts, model.classify(texts), strict=True):
        print(f"{text!r}: {result['label']} ({result['probability']:.0%})")
    model.save_pretrained(args.output)


if __name__ == "__main__":
    main()
