"""What the named scores keep of an epoch. Each is exact, whatever the batches and the scale."""

import math
from typing import Any

import torch
from torch import Tensor

# The keys of the states are stored in backups.
State = dict[str, Any]
_MOST_CLASSES = 1000  # of a confusion matrix, which the history keeps for each epoch


def add_confusion(state: State, predicted: Tensor, labels: Tensor, classes: int) -> None:
    """Three counts for each class. A matrix of all pairs would be too large for many classes."""
    hits = labels[predicted == labels].bincount(minlength=classes).cpu()
    counts = {"tp": hits, "fp": predicted.bincount(minlength=classes).cpu() - hits}
    counts["fn"] = labels.bincount(minlength=classes).cpu() - hits
    state.update({name: state.get(name, 0) + count for name, count in counts.items()})


def add_matrix(state: State, predicted: Tensor, labels: Tensor, classes: int) -> None:
    if classes > _MOST_CLASSES:
        raise ValueError(f"confusion_matrix takes up to {_MOST_CLASSES} classes, not {classes}.")
    counts = (labels * classes + predicted).bincount(minlength=classes**2).cpu()
    state["matrix"] = state.get("matrix", 0) + counts.view(classes, classes)


def confusion_score(name: str, state: State) -> Any:
    """The mean over the classes that occur; or, but for IoU, that of class 1 of two."""
    hits, alarms, misses = (state[key].double() for key in ("tp", "fp", "fn"))
    wrong = {"precision": alarms, "recall": misses, "f1_score": (alarms + misses) / 2}
    kind = "recall" if name == "balanced_accuracy" else name.removesuffix("_by_class")
    scores = (hits / (hits + wrong.get(kind, alarms + misses))).nan_to_num(0.0)
    if name.endswith("_by_class"):
        return scores
    if name == "balanced_accuracy":
        return float(scores[hits + misses > 0].mean())
    if len(scores) <= 2 and name != "mean_iou":
        return float(scores[-1])
    return float(scores[hits + alarms + misses > 0].mean())


def add_ranking(state: State, scores: Tensor, labels: Tensor) -> None:
    state.setdefault("preds", []).append(scores.cpu())
    state.setdefault("target", []).append(labels.cpu())


def _area(scores: Tensor, is_positive: Tensor) -> float:
    positives, negatives = scores[is_positive], scores[~is_positive].sort().values
    below, not_above = (torch.searchsorted(negatives, positives, right=s) for s in (False, True))
    pairs = len(positives) * len(negatives)
    return int((below + not_above).sum()) / (2 * pairs) if pairs else math.nan


def _average_precision(scores: Tensor, is_positive: Tensor) -> float:
    """The mean, over the positive rows, of the precision of all that score at least as high."""
    positives, every = scores[is_positive].sort().values, scores.sort().values
    hits, called = (len(each) - torch.searchsorted(each, positives) for each in (positives, every))
    return float((hits.double() / called).mean())


def area_under_curve(name: str, state: State) -> float:
    """With several classes, the mean over those that have rows."""
    area = _average_precision if name == "pr_auc" else _area
    scores, labels = (
        torch.cat([each.double() for each in state["preds"]]),
        torch.cat(state["target"]),
    )
    if scores.ndim == 1:
        return area(scores, labels == 1)
    areas = [area(scores[:, label], labels == label) for label in labels.unique().tolist()]
    return sum(areas) / len(areas)


def add_regression(state: State, output: Tensor, target: Tensor) -> None:
    """Targets are summed as distances from the first, so that a large mean costs no digits."""
    output, target = output.double().cpu(), target.double().cpu()
    if not state:
        state["offset"] = target[0].clone()
    centred = target - state.get("offset", 0)
    sums = {
        "sum_error": centred,
        "sum_squared_error": centred**2,
        "residual": (target - output) ** 2,
    }
    state.update({name: state.get(name, 0) + each.sum(0) for name, each in sums.items()})
    state["total"] = state.get("total", 0) + len(target)


def r2_score(state: State) -> float:
    """The mean over outputs. One whose targets are constant scores 1 if it is right, or else 0."""
    if state["total"] < 2:
        return math.nan
    spread = state["sum_squared_error"] - state["sum_error"] ** 2 / state["total"]
    scores = torch.where(spread > 0, 1 - state["residual"] / spread, state["residual"] == 0)
    return float(scores.mean())
