"""Writes a model with its labels and generation settings, as Transformers' pipelines read it."""

import copy
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ipukeras.compiler_core import listed, warn
from ipukeras.integrations import merging
from ipukeras.integrations.base import shell_of
from ipukeras.integrations.peft import PeftAdapter, goes_over_its_base
from ipukeras.integrations.transformers import TransformersAdapter

_OF_SAMPLING = {"temperature", "top_k", "top_p", "top_h", "min_p", "typical_p"}
_OF_SAMPLING |= {"epsilon_cutoff", "eta_cutoff"}
_PROBLEM_TYPES = {
    "none": "regression",
    "sigmoid": "multi_label_classification",
    "softmax": "single_label_classification",
}
# A pipeline fails on stop strings unless its call names a tokenizer.
_OF_THE_CALL = {"stop_strings", "skip_special_tokens"}


def _name_labels(model: Any, names: Sequence[str]) -> None:
    config, count = model.config, model.config.num_labels
    heads = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    if heads and heads[-1].out_features == len(names):  # which the user may have replaced
        count = len(names)
    if (count, len(names)) == (1, 2):  # one logit, for the second class
        names = names[1:]
    if len(names) > count:
        warn(f"class_names has {len(names)} names for {count} outputs, so they are not saved.")
        return
    config.id2label = dict(enumerate([*names, *(f"LABEL_{n}" for n in range(len(names), count))]))
    config.label2id = {name: number for number, name in config.id2label.items()}


def _is_data(value: Any) -> bool:
    try:
        return bool(json.dumps(value))
    except TypeError:
        return False


def _generation_config(own: Any, options: Mapping[str, Any]) -> Any:
    config, settings = copy.deepcopy(own), dict(options)
    if given := settings.pop("generation_config", None):
        settings = given.to_diff_dict() | settings
    settings.pop("tokenizer", None)  # which is in the folder
    if lost := [n for n, value in settings.items() if n in _OF_THE_CALL or not _is_data(value)]:
        warn(f"A folder cannot hold {listed(lost)} of generation=. Pass that to the pipeline.")
    vars(config).update({name: value for name, value in settings.items() if name not in lost})
    # A pipeline has defaults of its own for what is left open: it samples, or searches five beams.
    config.do_sample, config.num_beams = bool(config.do_sample), config.num_beams or 1
    if not config.do_sample:
        vars(config).update(dict.fromkeys(_OF_SAMPLING))
    elif config.temperature is None:
        config.temperature = 1.0
    config._from_model_config = False
    return config


def write_model(
    module: Any,
    folder: str,
    names: Sequence[str],
    generation: Mapping[str, Any],
    merge: bool,
    activation: str | None = None,
) -> None:
    """Calls `save_pretrained`, on a shell where that would change the user's configuration.

    `activation` is what the loss shows a classifier's outputs to need, if it shows that.
    """
    module = getattr(module, "_orig_mod", module)
    module = merging.merged(module) if merge else module
    model = module.get_base_model() if PeftAdapter.claims(module) else module
    if not TransformersAdapter.claims(model):
        module.save_pretrained(folder)
        return
    shell = shell_of(model)
    library = TransformersAdapter(shell)
    is_classifier = not (library.generates or library.has_vocabulary_head)
    if names and is_classifier:
        _name_labels(shell, names)
    if activation and is_classifier:
        is_single = activation == "softmax" and shell.config.num_labels == 1
        shell.config.problem_type = _PROBLEM_TYPES["sigmoid" if is_single else activation]
    (shell if model is module else module).save_pretrained(folder)
    # Transformers reads an adapter's labels from the base, unless the folder has a whole model.
    is_usual = getattr(shell.config, "problem_type", None) in (None, _PROBLEM_TYPES["softmax"])
    is_usual = is_usual and shell.config.id2label == {0: "LABEL_0", 1: "LABEL_1"}
    if is_classifier and not is_usual and goes_over_its_base(module, Path(folder)):
        merging.without_adapter(module).save_pretrained(folder)
    if Path(folder, "config.json").exists():
        # A reader gives all weights one type, which must not round those that were trained.
        types = {each.dtype for each in model.parameters() if each.is_floating_point()}
        shell.config.dtype = functools.reduce(torch.promote_types, types)
        shell.config.architectures = [type(model).__name__]
        shell.config.save_pretrained(folder)
    if library.generates:
        config = _generation_config(shell.generation_config, generation)
        # Its own `save_pretrained` would refuse a setting that `generate` merely ignores.
        config.to_json_file(Path(folder, "generation_config.json"), keys_to_pop=["compile_config"])
