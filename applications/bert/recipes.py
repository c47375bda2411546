"""Each task's default settings. Nothing here imports torch."""

from typing import NamedTuple


class Recipe(NamedTuple):
    max_length: int
    batch_size: int
    epochs: int


RECIPES = {
    "classification": Recipe(max_length=256, batch_size=32, epochs=2),
    "question-answering": Recipe(max_length=384, batch_size=16, epochs=2),
    "pretraining": Recipe(max_length=128, batch_size=32, epochs=3),
}
TASKS = tuple(RECIPES)
DEFAULT_TOKENIZER = "google-bert/bert-base-uncased"
WARMUP_SHARE = 0.1
WEIGHT_DECAY = 0.01
# A new classifier starts from noise: at the encoder's rate it would take most of the run to learn.
NEW_HEAD_RATE_FACTOR = 30
# Small data sets get more epochs, until there are this many updates.
FEWEST_UPDATES = 300
MOST_EPOCHS = 20


def peak_learning_rate(task: str, hidden_size: int) -> float:
    """Narrow encoders bear, and need, higher rates than the 3e-5 to 5e-5 usual for BERT-base."""
    if task == "pretraining":
        return 1e-3  # LAMB moves each tensor by this share of its norm, whatever the width.
    return min(5e-4, 3.75e-5 * (768 / hidden_size) ** 2)


def default_epochs(task: str, updates_per_epoch: int) -> int:
    return max(RECIPES[task].epochs, min(MOST_EPOCHS, -(-FEWEST_UPDATES // updates_per_epoch)))
