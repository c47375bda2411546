"""Transformers models and tokenizers: loaded from a checkpoint, or rebuilt from plain data."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from ipukeras.applications.bert.files import listed
from ipukeras.applications.weights import (
    Source,
    hub_errors,
    local_path,
    read_archive,
    state_dict_of,
)

_AUTO_CLASSES = {
    "classification": "AutoModelForSequenceClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "pretraining": "AutoModelForMaskedLM",
}
# The families whose pretraining model has a next-sentence head beside the masked-token one.
NEXT_SENTENCE_FAMILIES = ("bert", "albert", "mobilebert", "megatron-bert", "ernie")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
# Through these a stored configuration could name code or other files to load.
_UNSAFE_KEY_ENDS = ("auto_map", "_implementation", "_file", "_files", "_path", "_internal")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Without Transformers' progress bars and its table of the head's new weights."""
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _auto_class(task: str, config: Any) -> Any:
    if task == "pretraining" and config.model_type in NEXT_SENTENCE_FAMILIES:
        return transformers.AutoModelForPreTraining
    return getattr(transformers, _AUTO_CLASSES[task])


def _folder_or_id(source: Source) -> str:
    path = local_path(source)
    return os.fspath(source if path is None else path if path.is_dir() else path.parent)


def load_config(source: Source) -> Any:
    path = local_path(source)
    if path and path.is_file() and path.suffix.lower() == ".json":
        location = str(path)
    else:
        location = _folder_or_id(source)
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
    return config


def load_tokenizer(source: Source) -> Any:
    with hub_errors(source), quiet():
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            _folder_or_id(source), trust_remote_code=False
        )
    # Where the files are missing, Transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise FileNotFoundError(
            f"{source} has no vocabulary (tokenizer.json or vocab.txt); add it, or name the "
            "tokenizer's folder or hub id (--tokenizer)."
        )
    return tokenizer


def set_classes(config: Any, classes: Sequence[str]) -> None:
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: index for index, name in enumerate(classes)}
    config.problem_type = "single_label_classification"


def new_transformer(task: str, config: Any) -> Any:
    return _auto_class(task, config).from_config(
        config, dtype=torch.float32, trust_remote_code=False
    )


def load_transformer(
    task: str, config: Any, source: Source, state: Mapping[str, torch.Tensor] | None
) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that the checkpoint did not supply.

    `state` stands in for the tensors of `source`.
    """
    path = local_path(source)
    options = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True}
    with hub_errors(source), quiet():
        if state is None and path and path.is_file():
            state = state_dict_of(read_archive(path), path)
        if state is not None:
            with torch.device("meta"):
                kind: Any = type(new_transformer(task, config))
            model, report = kind.from_pretrained(None, config=config, state_dict=state, **options)
        else:
            with _damage_named(source):
                model, report = _auto_class(task, config).from_pretrained(
                    _folder_or_id(source), config=config, trust_remote_code=False, **options
                )
    new = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    encoder = f"{model.base_model_prefix}."
    if absent := [name for name in new if name.startswith(encoder) and ".pooler." not in name]:
        raise ValueError(
            f"{source} does not fit its config.json: it has no weights of the right shape for "
            f"{listed(absent, 3)}."
        )
    return model, new


@contextlib.contextmanager
def _damage_named(source: Source) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except SafetensorError as error:
        raise ValueError(
            f"The weights in {source} are damaged ({error}); copy them again."
        ) from None


def _safe(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.endswith(_UNSAFE_KEY_ENDS)}


def stored_config(config: Any) -> dict[str, Any]:
    return _safe(json.loads(config.to_json_string(use_diff=False)))


def rebuilt_config(stored: Mapping[str, Any]) -> Any:
    return checked_family(transformers.AutoConfig.for_model(**_safe(stored)))


def stored_tokenizer(tokenizer: Any) -> dict[str, str]:
    """The tokenizer's two files as JSON text, free of this machine's paths."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = {name: json.loads(Path(folder, name).read_bytes()) for name in _TOKENIZER_FILES}
    return {name: json.dumps(_safe(content)) for name, content in files.items()}


def rebuilt_tokenizer(stored: Mapping[str, str]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name in _TOKENIZER_FILES:
            Path(folder, name).write_text(json.dumps(_safe(json.loads(stored[name]))), "ascii")
        return load_tokenizer(folder)


def longest_row(transformer: Any) -> int:
    """The most tokens that the model has positions for."""
    positions = getattr(getattr(transformer.base_model, "embeddings", 0), "position_embeddings", 0)
    # RoBERTa and MPNet number their positions from after the padding token's id.
    reserved = getattr(positions, "padding_idx", None)
    return transformer.config.max_position_embeddings - (0 if reserved is None else reserved + 1)
