"""A tiny vocabulary, and data sets that a tiny encoder can learn in seconds."""

import json
import random
import string

import torch
import transformers

from ipukeras.applications.bert.data.batching import RowFormat
from ipukeras.applications.bert.data.tokens import Tokens

COLOURS = ["red", "green", "blue"]
ANIMALS = ["cat", "dog", "fox"]
FILLERS = ["the", "old", "town", "has", "one", "small", "house", "near", "river", "which", "is"]
VOCABULARY = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    *COLOURS,
    *ANIMALS,
    *FILLERS,
    *string.ascii_lowercase,
    *string.digits,
    *".,?!'",
    *(f"##{letter}" for letter in string.ascii_lowercase + string.digits),
]


def tokenizer():
    return transformers.BertTokenizer(vocab={word: i for i, word in enumerate(VOCABULARY)})


def byte_tokenizer():
    """RoBERTa's kind: other special tokens, two separators, padding id 1, spaces inside tokens."""
    from tokenizers.pre_tokenizers import ByteLevel

    words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet()), "\u0120t"]
    vocabulary = {word: i for i, word in enumerate(words)}
    return transformers.RobertaTokenizer(vocab=vocabulary, merges=[("\u0120", "t")])


def row_format(max_length, make=tokenizer, pad_to_multiple_of=None):
    return RowFormat(Tokens(make(), has_types=True), max_length, pad_to_multiple_of)


def architecture(family="bert", **changes):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(VOCABULARY), "max_position_embeddings": 64}
    if family == "distilbert":
        sizes |= {"hidden_dim": 48, "dropout": 0.0, "attention_dropout": 0.0}
    else:
        sizes |= {"intermediate_size": 48}
        sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.AutoConfig.for_model(family, **sizes | changes)


def write_checkpoint(folder):
    """A bare encoder with no head, as most published checkpoints are."""
    torch.manual_seed(0)
    # The usual 0.02 suits wide models; this one would be slow to start learning.
    transformers.BertModel(architecture(initializer_range=0.1)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def sentence(rng, *words):
    words = [*words, *rng.choices(FILLERS, k=rng.randint(2, 9))]
    rng.shuffle(words)
    return " ".join(words)


def labelled_texts(count, seed=0):
    """Sorted by class, as many real files are. The label is the colour named."""
    rng = random.Random(seed)
    labels = sorted(COLOURS[i % 3] for i in range(count))
    return [sentence(rng, label) for label in labels], labels


def write_table(path, count, seed=0):
    rows = zip(*labelled_texts(count, seed), strict=True)
    path.write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))
    return path


def squad(count, seed=0, unanswerable=False):
    """The answer is the animal in the context, if there is one."""
    rng = random.Random(seed)
    articles = []
    for number in range(count):
        animals = [] if unanswerable and number % 3 == 0 else [rng.choice(ANIMALS)]
        parts = [sentence(rng), sentence(rng, *animals), sentence(rng)]
        rng.shuffle(parts)
        context = ". ".join(parts)
        answers = [{"text": name, "answer_start": context.index(name)} for name in animals]
        question = {"id": f"q{number}", "question": "which one?", "answers": answers}
        if unanswerable:
            question["is_impossible"] = not animals
        paragraph = {"context": context, "qas": [question]}
        articles.append({"title": f"t{number}", "paragraphs": [paragraph]})
    return {"version": "v2.0" if unanswerable else "1.1", "data": articles}


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def documents(count, seed=0):
    """Each repeats one word, so a hidden token can be told from its neighbours."""
    rng = random.Random(seed)
    return [
        "\n".join(" ".join([word] * rng.randint(2, 6)) for _ in range(rng.randint(3, 12)))
        for word in rng.choices(COLOURS + ANIMALS, k=count)
    ]
