"""From `Bert`'s arguments to a Transformers model and its tokenizer."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

import ipukeras as ik
from ipukeras.applications.bert import checkpoints
from ipukeras.applications.bert.texts import label_name
from ipukeras.applications.weights import Source, local_path, read_archive

_TASKS_BY_CLASS_NAME = {
    "ForSequenceClassification": "classification",
    "ForQuestionAnswering": "question-answering",
}


class Loaded(NamedTuple):
    transformer: Any
    tokenizer: Any
    new_weights: list[str]
    settings: Mapping[str, Any]
    """The configuration that `Bert.save` stored with the weights, if for the same task."""


def load(
    task: str,
    weights: Source | None,
    classes: int | Sequence[Any] | None,
    tokenizer: Any,
    architecture: Any,
) -> Loaded:
    saved = _saved_model(weights)
    if saved:
        shape = copy.deepcopy(saved.transformer.config)
    else:
        shape = _architecture(architecture if weights is None else weights)
    earlier_classes = _named_classes(shape)
    if task == "classification":
        checkpoints.set_classes(shape, _class_names(classes, shape))
    elif task == "question-answering":
        shape.num_labels, shape.problem_type = 2, None
    new: list[str] = []
    if weights is None:
        transformer = checkpoints.new_transformer(task, shape)
    else:
        state = saved.transformer.state_dict() if saved else None
        transformer, new = checkpoints.load_transformer(task, shape, weights, state)
    if task == "classification" and weights is not None:
        _follow_class_order(transformer, earlier_classes)
    if tokenizer is None and saved:
        tokenizer = saved.tokenizer if saved.config["tokenizer"] else None
    elif tokenizer is None:
        tokenizer = weights or (architecture if _has_tokenizer(architecture) else None)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = checkpoints.load_tokenizer(tokenizer)
    return Loaded(transformer, tokenizer, new, saved.config if saved and saved.task == task else {})


def _saved_file(weights: Source | None) -> tuple[Path, Mapping[str, Any]] | None:
    """The file and its application's configuration, if `Bert.save` wrote `weights`."""
    path = None if weights is None else local_path(weights)
    if path and (path / "model.pt").is_file() and not (path / "config.json").exists():
        path /= "model.pt"
    if not path or not path.is_file() or path.suffix == ".safetensors":
        return None
    application = read_archive(path).get("application")
    if application and application["name"] != "bert":
        raise ValueError(f"{path} holds a {application['name']} model, not a BERT one.")
    return (path, application["config"]) if application else None


def _saved_model(weights: Source | None) -> Any:
    saved = _saved_file(weights)
    return ik.load_model(saved[0]) if saved else None


def saved_task(weights: Source) -> str | None:
    """The task that `weights` were fine-tuned for, if they say."""
    if saved := _saved_file(weights):
        return None if saved[1]["task"] == "pretraining" else saved[1]["task"]
    name = (checkpoints.load_config(weights).architectures or [""])[0]
    return next((task for end, task in _TASKS_BY_CLASS_NAME.items() if name.endswith(end)), None)


def pretrained_classes(weights: Source) -> list[str]:
    """The class names that `weights` come with, if any."""
    if saved := _saved_file(weights):
        return _named_classes(checkpoints.rebuilt_config(saved[1]["architecture"]))
    return _named_classes(checkpoints.load_config(weights))


def _named_classes(shape: Any) -> list[str]:
    names = [str(shape.id2label[index]) for index in sorted(shape.id2label)]
    return [] if all(name.startswith("LABEL_") for name in names) else names


def _follow_class_order(transformer: Any, earlier: list[str]) -> None:
    """Given the checkpoint's classes in another order, each keeps its own row of the head."""
    names = _named_classes(transformer.config)
    if names != earlier and sorted(names) == sorted(earlier):
        order = [earlier.index(name) for name in names]
        with torch.no_grad():
            for parameter in last_linear(transformer).parameters():
                parameter.copy_(parameter[order])


def _architecture(source: Any) -> Any:
    if source is None:
        return transformers.BertConfig()
    if isinstance(source, str | os.PathLike):
        return checkpoints.load_config(source)
    return checkpoints.checked_family(copy.deepcopy(source))


def _has_tokenizer(architecture: Any) -> bool:
    """Whether `architecture` is a hub id, or lies beside a vocabulary."""
    if not isinstance(architecture, str | os.PathLike):
        return False
    path = local_path(architecture)
    if path is None:
        return True
    folder = path if path.is_dir() else path.parent
    return any((folder / name).is_file() for name in ("tokenizer.json", "vocab.txt"))


def _class_names(classes: int | Sequence[Any] | None, shape: Any) -> list[str]:
    own = _named_classes(shape)
    if classes is None or isinstance(classes, int | np.integer):
        count = shape.num_labels if classes is None else int(classes)
        names = own if count == len(own) else list(map(str, range(count)))
    elif isinstance(classes, str):
        raise TypeError(f"classes={classes!r} is one string; give a count or a list of names.")
    else:
        names = list(map(label_name, classes))
    if len(names) < 2 or len(set(names)) < len(names):
        raise ValueError(f"The classes are {names}; there must be two or more, all different.")
    return names


def last_linear(transformer: Any) -> torch.nn.Linear:
    return [layer for layer in transformer.modules() if isinstance(layer, torch.nn.Linear)][-1]


def has_new_head(transformer: Any, new_weights: Sequence[str]) -> bool:
    weight = last_linear(transformer).weight
    return any(p is weight and name in new_weights for name, p in transformer.named_parameters())
