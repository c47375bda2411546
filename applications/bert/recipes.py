"""Holds each task's default settings. Nothing here imports torch."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple


class Recipe(NamedTuple):
    max_length: int
    batch_size: int
    epochs: int
    monitor: str  # the score that chooses the best epoch


TABLE_TASKS = ("classification", "multi-label", "regression")
TASKS_WITH_CLASSES = ("classification", "multi-label", "token-classification")
RECIPES = {
    "classification": Recipe(max_length=512, batch_size=32, epochs=2, monitor="accuracy"),
    "multi-label": Recipe(max_length=512, batch_size=32, epochs=3, monitor="f1_score"),
    "regression": Recipe(max_length=512, batch_size=32, epochs=3, monitor="loss"),
    "token-classification": Recipe(max_length=512, batch_size=16, epochs=3, monitor="f1"),
    "question-answering": Recipe(max_length=384, batch_size=16, epochs=2, monitor="f1"),
    "pretraining": Recipe(max_length=128, batch_size=32, epochs=3, monitor="loss"),
}
TASKS = tuple(RECIPES)
DEFAULT_TOKENIZER = "google-bert/bert-base-uncased"
WARMUP_FRACTION = 0.1
WEIGHT_DECAY = 0.01
# A new classifier starts from noise: at the encoder's rate it would take most of the run to learn.
NEW_HEAD_RATE_FACTOR = 30
# Small data sets get more epochs, until there are this many updates.
FEWEST_UPDATES = 300
MOST_EPOCHS = 20


def default_epochs(task: str, updates_per_epoch: int) -> int:
    return max(RECIPES[task].epochs, min(MOST_EPOCHS, -(-FEWEST_UPDATES // updates_per_epoch)))


def stage_starts(layers: Sequence[str], layers_per_ipu: int | Sequence[int]) -> list[str]:
    """Names the layers that begin stages 2, 3, ...

    The embeddings join the first stage, which may have no layer, and the head joins the last.
    """
    counts = [layers_per_ipu] if isinstance(layers_per_ipu, int) else list(layers_per_ipu)
    shown = f"layers_per_ipu={layers_per_ipu!r}"
    if not counts or not all(isinstance(count, int) and count >= 0 for count in counts):
        raise ValueError(f"{shown}: give a number of layers for each stage, such as [0, 4, 4, 4].")
    if len(counts) == 1:
        if not counts[0] or len(layers) % counts[0]:
            raise ValueError(
                f"{shown} does not divide the model's {len(layers)} layers; list a count for each "
                "stage."
            )
        counts *= len(layers) // counts[0]
    if sum(counts) != len(layers):
        raise ValueError(
            f"{shown} covers {sum(counts)} layers, but the model has {len(layers)}; list counts "
            f"that total {len(layers)}."
        )
    if 0 in counts[1:]:
        raise ValueError(f"{shown}: only the first stage, with the embeddings, may have no layer.")
    return [layers[index] for index in accumulate(counts[:-1])]
