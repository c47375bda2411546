"""Loads Transformers models and tokenizers, or rebuilds them from plain data."""

import copy
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from ipukeras import integrations
from ipukeras.applications.bert.recipes import TABLE_TASKS, TASKS_WITH_CLASSES
from ipukeras.applications.common.labels import label_name, named_classes, order_in, parse_classes
from ipukeras.applications.common.transformers_models import folder_or_id, from_pretrained, quiet
from ipukeras.applications.common.weights import (
    Checkpoint,
    PathOrHubId,
    hub_errors,
    local_path,
    read_checkpoint,
)
from ipukeras.compiler_core import listed

_CLASS_ENDINGS = {
    **dict.fromkeys(TABLE_TASKS, "ForSequenceClassification"),
    "token-classification": "ForTokenClassification",
    "question-answering": "ForQuestionAnswering",
    "pretraining": "ForMaskedLM",
}
# The families whose pretraining model has a next-sentence head beside the masked-token one.
NEXT_SENTENCE_FAMILIES = ("bert", "albert", "mobilebert", "megatron-bert", "ernie")
_PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multi-label": "multi_label_classification",
    "regression": "regression",
}
MAX_LAYERS, MAX_WEIGHTS = 1000, 20_000_000_000
_SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("vocab_size", "max_position_embeddings"),
)
_USUAL_POSITIONS = 512


def _auto_class(task: str, config: Any) -> Any:
    if task == "pretraining" and config.model_type in NEXT_SENTENCE_FAMILIES:
        return transformers.AutoModelForPreTraining
    return getattr(transformers, f"AutoModel{_CLASS_ENDINGS[task]}")


def load_config(source: PathOrHubId) -> Any:
    path = local_path(source)
    if path and path.is_file() and path.suffix.lower() == ".json":
        location = str(path)
    else:
        location = folder_or_id(source)
        if path and not Path(location, "config.json").is_file():
            raise FileNotFoundError(
                f"{location} has no config.json; give a folder written by save_pretrained, a "
                "model.pt written by ipukeras, or a hub id."
            )
    with hub_errors(source):
        config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
    return checked_family(config)


def checked_family(config: Any) -> Any:
    if type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING or config.is_encoder_decoder:
        raise ValueError(
            f"The model is a {config.model_type!r}, which is no BERT-family encoder; give one such "
            "as google-bert/bert-base-uncased."
        )
    sizes = [getattr(config, name, None) or 0 for name in _SIZES]
    layers, width, inner, vocabulary, positions = sizes
    weights = width * (vocabulary + positions + layers * (4 * width + 2 * inner))
    if layers > MAX_LAYERS or weights > MAX_WEIGHTS:
        raise ValueError(
            f"The configuration asks for {layers:,} layers and {weights:,} weights; the limits are "
            f"{MAX_LAYERS:,} and {MAX_WEIGHTS:,}."
        )
    if "/" in str(config._attn_implementation):  # a kernel on the hub, which is code
        config._attn_implementation = None
    return config


def load_tokenizer(source: PathOrHubId) -> Any:
    with hub_errors(source), quiet():
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder_or_id(source), trust_remote_code=False
        )
    # Where the files are missing, Transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise FileNotFoundError(
            f"{source} has no vocabulary (tokenizer.json or vocab.txt); add it, or name the "
            "tokenizer's folder or hub id (--tokenizer)."
        )
    return tokenizer


def set_classes(config: Any, classes: Sequence[str], task: str) -> None:
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: index for index, name in enumerate(classes)}
    config.problem_type = _PROBLEM_TYPES.get(task)


def new_transformer(task: str, config: Any) -> Any:
    return _auto_class(task, config).from_config(
        config, dtype=torch.float32, trust_remote_code=False
    )


def load_transformer(
    task: str, config: Any, source: PathOrHubId, checkpoint: Checkpoint | None
) -> tuple[Any, list[str]]:
    """Returns the model, and the names of the weights that `source` did not supply."""
    kind = _auto_class(task, config)
    options = {"config": config, "ignore_mismatched_sizes": True}
    if checkpoint:
        with torch.device("meta"):
            kind = type(new_transformer(task, config))
        state = checkpoint.state
        if checkpoint.config.get("task") == "pretraining":  # `Pretrainer` wraps the model
            state = {name.removeprefix("transformer."): state[name] for name in state}
        options["state_dict"] = state
    model, new = from_pretrained(kind, source, **options)
    encoder = f"{model.base_model_prefix}."
    if absent := [name for name in new if name.startswith(encoder) and ".pooler." not in name]:
        raise ValueError(
            f"{source} does not fit its config.json: it has no weights of the right shape for "
            f"{listed(absent, 3)}."
        )
    return model, new


def rebuilt_config(stored: Mapping[str, Any]) -> Any:
    return checked_family(transformers.AutoConfig.for_model(**integrations.safe_settings(stored)))


def rebuilt_tokenizer(stored: Mapping[str, str]) -> Any:
    with integrations.unpacked(stored) as folder:
        return load_tokenizer(folder)


def longest_row(transformer: Any) -> int:
    """Returns the most tokens that the model has positions for."""
    most = integrations.adapter_for(transformer).most_tokens
    return int(most) if math.isfinite(most) else _USUAL_POSITIONS


def load(
    task: str,
    weights: PathOrHubId | None,
    classes: int | Sequence[Any] | None,
    tokenizer: Any,
    architecture: Any,
) -> tuple[Any, Any, list[str], Mapping[str, Any]]:
    """Returns the model, its tokenizer, its new weights, and any settings saved for this task."""
    checkpoint = _checkpoint(weights)
    saved = checkpoint.config if checkpoint else {}
    shape = _architecture(architecture if weights is None else weights, saved)
    earlier_classes = named_classes(shape.id2label)
    if task in TASKS_WITH_CLASSES:
        count, names = parse_classes(shape.num_labels if classes is None else classes, label_name)
        if not names and count == len(earlier_classes):
            names = earlier_classes
        set_classes(shape, names or list(map(str, range(count))), task)
    elif task == "regression":
        set_classes(shape, ["LABEL_0"], task)
    elif task == "question-answering":
        shape.num_labels, shape.problem_type = 2, None
    new: list[str] = []
    if weights is None:
        transformer = new_transformer(task, shape)
    else:
        transformer, new = load_transformer(task, shape, weights, checkpoint)
    if task in TASKS_WITH_CLASSES and weights is not None:
        _follow_class_order(transformer, earlier_classes)
    if tokenizer is None and saved:
        tokenizer = rebuilt_tokenizer(saved["tokenizer"]) if saved["tokenizer"] else None
    elif tokenizer is None:
        tokenizer = weights or (architecture if _has_tokenizer(architecture) else None)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(tokenizer)
    return transformer, tokenizer, new, saved if saved.get("task") == task else {}


def _checkpoint(weights: PathOrHubId | None) -> Checkpoint | None:
    """Reads `weights` if it is a file or a run's folder. Transformers reads everything else."""
    path = None if weights is None else local_path(weights)
    if path and (path / "model.pt").is_file() and not (path / "config.json").exists():
        path /= "model.pt"
    return read_checkpoint(path, "bert") if path and path.is_file() else None


def task_and_classes(weights: PathOrHubId) -> tuple[str | None, list[str]]:
    """Returns the task that `weights` were fine-tuned for, if they say, and their class names."""
    checkpoint = _checkpoint(weights)
    saved = checkpoint.config if checkpoint else {}
    config = _architecture(weights, saved)
    task = saved.get("task") or _published_task(config)
    return None if task == "pretraining" else task, named_classes(config.id2label)


def _published_task(config: Any) -> str | None:
    name = (config.architectures or [""])[0]
    task = next((task for task, ending in _CLASS_ENDINGS.items() if name.endswith(ending)), None)
    if task != "classification":
        return task
    by_type = {kind: task for task, kind in _PROBLEM_TYPES.items()}
    return "regression" if config.num_labels == 1 else by_type.get(config.problem_type, task)


def _follow_class_order(transformer: Any, earlier: list[str]) -> None:
    """Reorders the head's rows, if the classes are the checkpoint's in another order."""
    if order := order_in(earlier, named_classes(transformer.config.id2label)):
        with torch.no_grad():
            for parameter in last_linear(transformer).parameters():
                parameter.copy_(parameter[order])


def _architecture(source: Any, saved: Mapping[str, Any]) -> Any:
    if saved:
        return rebuilt_config(saved["architecture"])
    if source is None:
        return transformers.BertConfig()
    if isinstance(source, str | os.PathLike):
        return load_config(source)
    return checked_family(copy.deepcopy(source))


def _has_tokenizer(architecture: Any) -> bool:
    """Tells whether `architecture` is a hub id, or lies beside a vocabulary."""
    if not isinstance(architecture, str | os.PathLike):
        return False
    if local_path(architecture) is None:
        return True
    folder = Path(folder_or_id(architecture))
    return any((folder / name).is_file() for name in ("tokenizer.json", "vocab.txt"))


def last_linear(transformer: Any) -> torch.nn.Linear:
    return [layer for layer in transformer.modules() if isinstance(layer, torch.nn.Linear)][-1]


def has_new_head(transformer: Any, new_weights: Sequence[str]) -> bool:
    weight = last_linear(transformer).weight
    return any(p is weight and name in new_weights for name, p in transformer.named_parameters())


def encoder_layers(module: torch.nn.Module, depth: int) -> list[str]:
    for name, child in module.named_modules():
        if isinstance(child, torch.nn.ModuleList) and len(child) == depth:
            return [f"{name}.{index}" for index in range(depth)]
    raise ValueError(
        f"This model has no list of {depth} separate layers to split; name the modules that begin "
        "its stages with pipeline= (--pipeline)."
    )
