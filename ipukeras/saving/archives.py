"""What `save` stores of a model, and how that comes back."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ipukeras
from ipukeras import integrations
from ipukeras.callbacks import History
from ipukeras.compiler_core import load_optimizer_state, meta, quantised, warn
from ipukeras.engine.frozen import Digests
from ipukeras.engine.state import ModelState
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.saving import (
    attributes,
    compile_arguments,
    formats,
    histories,
    migrations,
    plain,
    state_dicts,
)
from ipukeras.scoring import metrics


def frozen_parts(model: ModelState) -> dict[str, list[str]]:
    module = model.module
    frozen = [name for name, weight in module.named_parameters() if not weight.requires_grad]
    parts = {"parameters": frozen, "norms": model.modes.frozen_norms}
    return {
        key: sorted(state_dicts.bare_name(n, module) for n in names) for key, names in parts.items()
    }


def set_frozen_parts(model: ModelState, frozen: Mapping[str, list[str]]) -> None:
    module, parameters, norms = model.module, set(frozen["parameters"]), set(frozen["norms"])
    for name, weight in module.named_parameters():
        if quantised.holds_floats(weight):
            weight.requires_grad = state_dicts.bare_name(name, module) not in parameters
    layers = [name for name, _ in module.named_modules(remove_duplicate=False)]
    model.modes.frozen_norms = {n for n in layers if state_dicts.bare_name(n, module) in norms}


def _progress(setup: TrainingSetup, is_backup: bool) -> dict[str, Any]:
    progress = setup.state_dict()
    for each in (progress, *progress.get("members", {}).values()):
        if (rate := each["learning_rate"])["scheduler"] is None:
            continue
        try:
            plain.storable(rate["scheduler"], "the scheduler's state_dict()")
        except TypeError:
            if is_backup:
                raise
            rate["scheduler"] = {}  # `load_model` could not rebuild that scheduler anyway
    return progress


def _optimizer_state(setup: TrainingSetup, with_moments: bool) -> dict[str, Any]:
    state = setup.optimizer.state_dict()
    if not with_moments:
        for saved in [state] if "" in setup.trainers else state.values():
            saved["state"] = {}
    return state


def contents(
    model: ModelState, is_backup: bool = False, with_moments: bool = True
) -> dict[str, Any]:
    """Everything but the module's state, which a lazy module does not have before training."""
    model.synchronise()
    setup, history = model.setup, model.history
    if setup is not None:
        setup.rate.follow_assignment()
    content = {
        "format_version": migrations.VERSION,
        "ipukeras_version": ipukeras.__version__,
        "optimizer_state_dict": setup and _optimizer_state(setup, with_moments),
        **integrations.adapter_for(model.module).description(),
        "epoch": model.epoch,
        "application": model.application,
        "frozen": frozen_parts(model),
        "was_trainable": model.modes.was_trainable,
        "columns": model.columns,
        "score": model.score,
        **attributes.of_other_parts(model.parts),
        "compile": setup and compile_arguments.describe(setup),
        "progress": setup and _progress(setup, is_backup),
        "history": history and histories.storable(history),
    }
    return {key: plain.storable(value, key) for key, value in content.items()}


def write(
    model: ModelState,
    path: Path,
    extra: Mapping[str, Any],
    keep_as: Path | None = None,
    base: Digests | None = None,
    with_moments: bool = True,
) -> None:
    """The weights of `base` are left out."""
    content = {**contents(model, "resume" in extra, with_moments), **extra}
    content["base"] = state_dicts.bare_digests(model.module, base or {})
    content["model_state_dict"] = state_dicts.bare_state(model.module, base or ())
    formats.write_archive(path, content, keep_as)


def match(model: ModelState, content: Mapping[str, Any]) -> state_dicts.Match:
    stored, base = content["model_state_dict"], content["base"]
    return state_dicts.match(model.module, stored, base, is_run=True)


def load_into(
    model: ModelState, compile_model: Callable[..., None], content: Mapping[str, Any], path: Path
) -> None:
    meta.fill(model.module, on_disk=False)
    weights = match(model, content)
    if weights.problems:
        raise ValueError(f"The weights in {path} do not fit the module.{weights.problems}")
    if model.processor is None and "processor" in content:
        model.adopt_processor(integrations.rebuilt_processor(content["processor"], path))
    set_frozen_parts(model, content["frozen"])  # before `compile`, which leaves those their type
    keeps_progress = content["compile"] is not None and _compile(
        model, compile_model, content, path
    )
    weights.load()  # after `compile`, which gives the weights their type
    attributes.load_other_parts(model.parts, content)
    model.modes.was_trainable = dict(content["was_trainable"])
    model.columns.update(content["columns"])
    model.epochs_done = content["epoch"]
    if content["history"] is not None:
        model.history = History()
        model.history.load_state_dict(plain.restored(content["history"]))
    if keeps_progress:
        setup = model.compiled("loading")
        load_optimizer_state(setup.optimizer, content["optimizer_state_dict"])
        setup.load_state_dict(plain.restored(content["progress"]), exact=False)
    model.refresh()


def _compile(
    model: ModelState, compile_model: Callable[..., None], content: Mapping[str, Any], path: Path
) -> bool:
    """Compiles as the file says, if it can. Returns whether the optimizer is the stored one."""
    stored, defaults = content["compile"], model.setup  # an application has defaults
    lost = dict(stored["code"])
    if defaults is not None:
        labels = defaults.options() | {"optimizer": type(defaults.optimizer).__name__}
        lost = {name: label for name, label in lost.items() if label != labels.get(name)}
    lost = {name: label for name, label in lost.items() if name not in model.owner.overridden}
    # An application's default would be another.
    learned = lost.keys() & {"loss", "loss_weights", "train_step", "compute_loss"}
    harmless = {"metrics", "test_step", "predict_step"}
    is_usable = (defaults is not None and not learned) or lost.keys() <= harmless
    if lost:
        _warn_of_lost(lost, path, is_usable, defaults is not None)
    if not is_usable:
        model.setup = None
        return False
    if "optimizer" in stored["code"]:
        optimizer = model.compiled("loading").optimizer
    else:
        optimizer = compile_arguments.build_optimizer(stored["optimizer"], model.module)
    groups = compile_arguments.stored_groups(stored["optimizer"])
    is_same = compile_arguments.groups_of(optimizer, model.module) == groups
    is_same = is_same and "optimizer" not in lost
    arguments = compile_arguments.decode(stored["arguments"], model.module, optimizer)
    if defaults is not None and "metrics" not in lost and "metrics" in stored["code"]:
        arguments.pop("metrics", None)
    if model.processor is None:
        _drop_text_metrics(arguments, path)
    if not is_same:
        arguments.pop("learning_rate", None)
    compile_model(optimizer=optimizer, seed=content["progress"]["seed"], **arguments)
    return is_same


def _drop_text_metrics(arguments: dict[str, Any], path: Path) -> None:
    given, names = arguments.get("metrics"), compile_arguments.names_among
    kept = names(given, lambda name: not metrics.is_of_text(name))
    if kept != names(given):
        arguments["metrics"] = kept
        warn(
            f"{path} holds no processor, so the model lacks its metrics of text. To keep them, "
            "call load_model(path, Model(module, processor=tokenizer))."
        )


def _warn_of_lost(lost: Mapping[str, Any], path: Path, is_usable: bool, has_defaults: bool) -> None:
    names = ", ".join(f"{name}={label}" for name, label in lost.items())
    outcome = "It can predict, but call compile before fit or evaluate."
    if is_usable:
        instead = "its defaults for those" if has_defaults else "only the metrics that are names"
        outcome = f"It has {instead} until you call compile."
    warnings.warn(
        f"The model in {path} was compiled with {names}, and files hold no code. {outcome}",
        stacklevel=5,
    )
