"""Teaches an encoder to answer questions, scoring held-out articles before and after.

python examples/bert_question_answering.py xquad.en.json out --layers-per-ipu 1
"""

import argparse
import math

import torch

from ipukeras.applications import Bert

BATCH_SIZE = 16


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a SQuAD 1.1 or 2.0 file")
    parser.add_argument("output", help="a folder for the model")
    parser.add_argument("--weights", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--layers-per-ipu", type=int, help="encoder layers in each pipeline stage")
    args = parser.parse_args(argv)
    torch.manual_seed(0)

    training, held_out = Bert.read(args.data, "question-answering").split(0.2)
    model = Bert("question-answering", weights=args.weights)
    data, validation = model.load_data(training), model.load_data(held_out)

    print("Before:", model.evaluate(validation, verbose=0, return_dict=True))
    updates = args.epochs * math.ceil(len(data) / BATCH_SIZE)
    model.compile(
        learning_rate=model.schedule(updates),
        layers_per_ipu=args.layers_per_ipu,
        jit_compile=False,  # The run is too short to repay it.
    )
    model.fit(data, batch_size=BATCH_SIZE, epochs=args.epochs)
    print("After:", model.evaluate(validation, verbose=0, return_dict=True))

    question = held_out.questions[0]
    print(question.question, model.answer([question])[0]["answer"])
    model.save_pretrained(args.output)


if __name__ == "__main__":
    main()
