"""Pretrains an encoder further on a SQuAD file's paragraphs, then teaches it to answer questions.

    python examples/bert_question_answering.py xquad.en.json out --layers-per-ipu 1

Some articles are held out of both steps, and scored before and after each.
"""

import argparse
import math
from pathlib import Path

import torch

from ipukeras.applications import Bert

BATCH_SIZE = 16


def train(model, training, held_out, epochs, layers_per_ipu):
    # A pipeline is captured once for each shape of batch, so it pays to have few.
    padding = 64 if layers_per_ipu else 1
    data, validation = (
        model.load_data(part, pad_to_multiple_of=padding) for part in (training, held_out)
    )
    report("before", model, validation)
    model.compile(
        learning_rate=model.schedule(epochs * math.ceil(len(data) / BATCH_SIZE)),
        layers_per_ipu=layers_per_ipu,
        seed=0,
    )
    model.fit(data, batch_size=BATCH_SIZE, epochs=epochs)
    report("after", model, validation)


def report(when, model, data):
    scores = model.evaluate(data, verbose=0, return_dict=True)
    print(
        f"{model.task}, {when}:", ", ".join(f"{key} {value:.3f}" for key, value in scores.items())
    )


def paragraphs(questions):
    return list(dict.fromkeys(question.context for question in questions.questions))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a SQuAD 1.1 or 2.0 file")
    parser.add_argument("output", type=Path, help="a folder for the two models")
    parser.add_argument("--weights", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--layers-per-ipu", type=int, help="encoder layers in each pipeline stage")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    training, held_out = Bert.read(args.data, "question-answering").split(0.2)

    encoder = Bert("pretraining", weights=args.weights)
    train(encoder, paragraphs(training), paragraphs(held_out), args.epochs, args.layers_per_ipu)
    encoder.save_pretrained(args.output / "encoder")

    reader = Bert("question-answering", weights=args.output / "encoder")
    train(reader, training, held_out, args.epochs, args.layers_per_ipu)
    reader.save_pretrained(args.output / "reader")
    question = held_out.questions[0]
    print(question.question, reader.answer([question])[0])


if __name__ == "__main__":
    main()
