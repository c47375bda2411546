"""Which loss and which metrics apply to which of a module's outputs."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ipukeras import integrations
from ipukeras.compiler_core import Number, Rows
from ipukeras.inspection.facts import Key
from ipukeras.inspection.language_models import field
from ipukeras.scoring import losses, metrics, target_checks

_CLASS_LOSSES = (losses.CrossEntropy, losses.TorchClassLoss)


class Head(NamedTuple):
    key: Key
    loss: losses.Loss
    weight: Number  # a tensor is read at each update


class Metric(NamedTuple):
    name: str
    key: Key
    metric: Any  # metrics.Additive or metrics.Observer


def prefix(key: Key) -> str:
    return "" if key is None else f"output_{key}_" if isinstance(key, int) else f"{key}_"


def pick(tree: Any, key: Key, role: str) -> Any:
    """The part of an output or a target that `key` names."""
    if key is None:
        return tree
    if isinstance(key, str) and isinstance(tree, Mapping) and key in tree:
        return tree[key]
    fields = vars(tree) if dataclasses.is_dataclass(tree) and hasattr(tree, "__dict__") else ()
    if isinstance(key, str) and key in getattr(tree, "_fields", fields):
        return getattr(tree, key)
    is_sequence = isinstance(tree, (tuple, list)) and not isinstance(tree, Rows)
    if isinstance(key, int) and is_sequence and key < len(tree):
        return tree[key]
    if isinstance(tree, Tensor) and (role != "output" or key == 0):  # one target serves them all
        return tree
    raise ValueError(
        f"A loss or metric is given for output {key!r}, but the {role} is "
        f"{target_checks.describe(tree)}."
    )


def scores(output: Any, key: Key) -> Any:
    output = pick(output, key, "output")
    if isinstance(output, Tensor):
        return output
    logits = field(output, "logits")
    return output if logits is None else logits


def _own_loss(output: Any, target: Any) -> Any:
    loss = output.get("loss", output) if isinstance(output, Mapping) else output
    loss = getattr(loss, "loss", loss)
    terms = list(loss.values()) if isinstance(loss, Mapping) and loss else [loss]
    is_lone = terms[0] is loss
    if not all(
        isinstance(t, Tensor) and (t.numel() == 1 if is_lone else not t.ndim) for t in terms
    ):
        raise ValueError(
            "With loss=None the module must return its loss, as a scalar, a dict of scalars or "
            f"under 'loss', but it returned {target_checks.describe(output)}. Pass loss= to "
            "compile, or give it its labels."
        )
    return loss


def by_output(given: Any) -> dict[Key, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    return dict(enumerate(given)) if isinstance(given, (list, tuple)) else {None: given}


def _as_weight(given: Any) -> Number:
    return given if isinstance(given, Tensor) and given.numel() == 1 else float(given)


def build_heads(module: nn.Module, loss: Any, loss_weights: Any, class_axis: int) -> list[Head]:
    given = by_output(loss)
    weights = {} if loss_weights is None else by_output(loss_weights)
    is_short = isinstance(loss_weights, (list, tuple)) and len(weights) != len(given)
    if is_short or not weights.keys() <= given.keys():
        raise ValueError(
            f"loss_weights={loss_weights!r} does not match loss. Give a list for a list of losses, "
            "and a dict for a dict."
        )
    if loss is None:
        has_terms = hasattr(module, "loss_denominators")
        own: Any = (
            losses.Terms(module, lambda terms, _: terms) if has_terms else losses.Mean(_own_loss)
        )
        adapter = integrations.inner_adapter(module)
        own.is_mean_over_labels = adapter.has_stock_forward and adapter.has_vocabulary_head
        own.bears_no_labels, own.is_binary = adapter.has_stock_forward, adapter.has_binary_labels
        own.takes_classes = adapter.is_pretrained
        return [Head(None, own, _as_weight(weights.get(None, 1)))]
    heads = [
        Head(key, losses.build(entry, class_axis), _as_weight(weights.get(key, 1)))
        for key, entry in given.items()
        if entry is not None
    ]
    if not heads:
        raise ValueError(f"loss={loss!r} holds no loss.")
    return heads


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, (list, tuple)) else [] if given is None else [given]


def build_metrics(given: Any, heads: list[Head], class_axis: int, runs_loss: bool) -> list[Metric]:
    """A dict's keys are outputs where the loss has such outputs, and else names for the logs.

    With `runs_loss`, the loss is sure to see each batch before the metrics do.
    """
    by_key = {head.key: head.loss for head in heads}
    wanted: list[tuple[Key, str | None, Any]] = []
    for name, entry in given.items() if isinstance(given, Mapping) else enumerate(_listed(given)):
        if isinstance(entry, (list, tuple)) or (isinstance(name, str) and name in by_key):
            wanted += [(name, None, metric) for metric in _listed(entry)]
        elif entry is not None:
            wanted += [(key, name if isinstance(name, str) else None, entry) for key in by_key]
    built: dict[str, Metric] = {}
    for key, name, entry in wanted:
        loss = by_key.get(key, losses.Loss())
        convention = metrics.Convention(
            class_axis,
            loss.is_binary,
            loss.takes_logits,
            follows_target=isinstance(loss, losses.Dice),
            are_labels_checked=runs_loss and isinstance(loss, _CLASS_LOSSES),
        )
        users = getattr(loss, "module", getattr(loss, "function", None))
        ignored = losses.ignored_label(users)
        default_name, metric = metrics.build(entry, convention, ignored)
        if isinstance(metric, metrics.Observer) and any(
            getattr(other.metric, "metric", None) is entry for other in built.values()
        ):
            metric = metric.for_training()  # one object cannot serve two outputs
        name = stem = prefix(key) + (name or default_name)
        for number in range(1, len(built) + 2):
            name = name if name not in built and name != "loss" else f"{stem}_{number}"
        built[name] = Metric(name, key, metric)
    return list(built.values())
