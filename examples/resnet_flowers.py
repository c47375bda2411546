"""Fine-tunes a pretrained ResNet on folders of images, and names a few of the held-out ones.

python examples/resnet_flowers.py flowers out
"""

import argparse
import math
from pathlib import Path

import ipukeras as ik
from ipukeras.applications import ResNet

BATCH_SIZE = 16


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a folder per class, directly or under train/ and val/")
    parser.add_argument("output", type=Path, help="a folder for the logs and the best model")
    parser.add_argument("--weights", default="timm/resnet18.a1_in1k")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args(argv)

    model = ResNet(weights=args.weights, classes=ResNet.classes_in(args.data))
    training, held_out = model.load_data(args.data, "train"), model.load_data(args.data, "val")
    updates = args.epochs * math.ceil(len(training) / BATCH_SIZE)
    warmup = updates // 10
    # The default rate suits these weights, and each layer keeps its ratio to it.
    schedule = ik.schedules.CosineDecay(model.learning_rate, updates - warmup, warmup_steps=warmup)
    model.compile(learning_rate=schedule)
    best = args.output / "best.pt"
    model.fit(
        training,
        batch_size=BATCH_SIZE,
        epochs=args.epochs,
        validation_data=held_out,
        callbacks=[
            ik.callbacks.TensorBoard(args.output / "logs"),
            ik.callbacks.ModelCheckpoint(best, monitor="val_accuracy", save_best_only=True),
        ],
    )

    files = held_out.pictures[:: math.ceil(len(held_out) / 5)]
    for file, [(name, probability)] in zip(files, ik.load_model(best).classify(files), strict=True):
        print(f"{file}: {name} ({probability:.0%})")


if __name__ == "__main__":
    main()
