"""Adapts an encoder to a new kind of text, by predicting hidden tokens and next sentences.

    python examples/bert_pretraining.py text.txt encoder

The folder that it writes serves as the weights for any other task.
"""

import argparse

from ipukeras.applications import Bert


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", help="a text file, with an empty line between documents")
    parser.add_argument("folder", help="where the encoder is saved")
    parser.add_argument("--weights", default="google/bert_uncased_L-2_H-128_A-2")
    options = parser.parse_args(argv)

    model = Bert("pretraining", weights=options.weights)
    training, held_out = map(model.load_data, Bert.read(options.text, "pretraining").split(0.1))
    print("Before:", model.evaluate(held_out, verbose=0, return_dict=True))
    model.fit(training, epochs=2, validation_data=held_out)
    print(model.fill_masks([f"where is my new {model.tokenizer.mask_token}?"]))
    model.save_pretrained(options.folder)


if __name__ == "__main__":
    main()
