"""What `fit`, `evaluate` and `predict` ask of the core: the module's call, losses and metrics."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ipukeras import logged, losses, metrics, target_checks
from ipukeras.compiler_core import (
    Number,
    Numbers,
    Objective,
    Result,
    Rows,
    share,
    trees,
    uploaded,
    widen,
)
from ipukeras.data import Batch
from ipukeras.data.batches import ClassWeights
from ipukeras.engine import keras_modules
from ipukeras.engine.language_models import as_published, field
from ipukeras.engine.token_loss import TokenLoss

Key = str | int | None  # which of several outputs; None for the whole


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


def _own_terms(output: Any, denominators: Numbers) -> Any:
    """A module's terms are under "loss", or else among its outputs."""
    if not isinstance(output, Mapping):
        return getattr(output, "loss", output)
    if isinstance(output.get("loss"), Mapping):
        return output["loss"]
    return {name: total for name, total in output.items() if name in denominators} or output


def _next_tokens(labels: Tensor, last: int) -> Tensor:
    return functional.pad(labels[:, 1:], (0, 1), value=last)


def _as_logits(chances: Tensor, is_binary: bool) -> Tensor:
    tiny = torch.finfo(chances.dtype).tiny
    logs = chances.clamp_min(tiny).log()
    return logs - (1 - chances).clamp_min(tiny).log() if is_binary else logs


def _by_output(given: Any) -> dict[Key, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    return dict(enumerate(given)) if isinstance(given, (list, tuple)) else {None: given}


def _as_weight(given: Any) -> Number:
    return given if isinstance(given, Tensor) and given.numel() == 1 else float(given)


def build_heads(module: nn.Module, loss: Any, loss_weights: Any, class_axis: int) -> list[Head]:
    given = _by_output(loss)
    weights = {} if loss_weights is None else _by_output(loss_weights)
    is_short = isinstance(loss_weights, (list, tuple)) and len(weights) != len(given)
    if is_short or not weights.keys() <= given.keys():
        raise ValueError(
            f"loss_weights={loss_weights!r} does not match loss. Give a list for a list of losses, "
            "and a dict for a dict."
        )
    if loss is None:
        has_terms = hasattr(module, "loss_denominators")
        own = losses.Terms(module, lambda terms, _: terms) if has_terms else losses.Mean(_own_loss)
        own.bears_no_labels = as_published(module) is not None
        problem = getattr(getattr(module, "config", None), "problem_type", None)
        own.is_binary = problem == "multi_label_classification"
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


def build_metrics(given: Any, heads: list[Head], class_axis: int) -> list[Metric]:
    """A dict's keys are outputs where the loss has such outputs, and else names for the logs."""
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


def _unwrapped(module: nn.Module) -> nn.Module:
    """A wrapper that takes only `*args, **kwargs`, as PEFT's do, passes them to its one child."""
    parameters = inspect.signature(module.forward).parameters.values()
    passes_on = {each.kind for each in parameters} == {
        inspect.Parameter.VAR_POSITIONAL,
        inspect.Parameter.VAR_KEYWORD,
    }
    children = list(module.children())
    return _unwrapped(children[0]) if passes_on and len(children) == 1 else module


def _is_text(value: Any) -> bool:
    return isinstance(value, Rows) and isinstance(value[0], str)


class Prediction(Objective):
    """Calls the module: a mapping becomes keywords, and a tuple positional arguments."""

    takes_shortcuts = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        parameters = inspect.signature(_unwrapped(module).forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._names = list(parameters)
        self._optional = {name for name, p in parameters.items() if p.default is not p.empty}
        self._untaken = set() if takes_any else {"labels", "label"} - parameters.keys()
        self._is_keras = keras_modules.is_keras(module)
        self._is_published = as_published(module) is not None
        self.differentiates = False  # it takes gradients of its own, also outside training

    def call(self, x: Any, *after: Any) -> Any:
        inputs: tuple[Any, ...]
        if isinstance(x, dict):
            inputs, keywords = (), self._keywords(x)
        else:
            inputs, keywords = x if type(x) in (tuple, list) else (x,), {}
        if after:
            free = [name for name in self._names[len(inputs) :] if name not in keywords]
            if named := self._by_name(after[0], free):
                keywords |= named
            elif isinstance(x, dict):
                name = "labels" if "labels" in self._names else next(iter(free), "y")
                keywords[name] = after[0]
            else:
                inputs = (*inputs, *after)
        if self._is_keras:
            return keras_modules.call(self.module, x)
        return self.module(*inputs, **keywords)

    def _keywords(self, x: dict[str, Any]) -> dict[str, Any]:
        """Hugging Face's data sets say "label" where its models say "labels"."""
        keywords = dict(x)
        if "label" in x and "labels" in self._names and "label" not in self._names:
            keywords.setdefault("labels", keywords.pop("label"))
        if self._is_published:  # such as the text that a tokenizer's `map` leaves
            keywords = {k: v for k, v in keywords.items() if k in self._names or not _is_text(v)}
        return {name: value for name, value in keywords.items() if name not in self._untaken}

    def _by_name(self, y: Any, free: list[str]) -> dict[str, Any]:
        """`y` as keywords, where the next argument is an optional one such as a mask."""
        if not (free and free[0] in self._optional):
            return {}
        if isinstance(y, dict) and y.keys() <= set(free):
            return y
        return {"labels": y} if "labels" in free else {}

    def forward(self, batch: Batch) -> Any:
        return self.call(batch.x)

    def __call__(self, batch: Batch, denominators: Numbers) -> Result:
        with torch.enable_grad() if self.differentiates else contextlib.nullcontext():
            return Result(None, {}, trees.map_tensors(widen, self.forward(batch)))


class Scoring(Prediction):
    """Adds the loss terms, and the sums of the additive metrics. Both are float32 at least."""

    def __init__(
        self,
        module: nn.Module,
        heads: list[Head],
        measured: list[Metric],
        owns_loss: bool,
        compute_loss: Callable[..., Any] | None = None,
    ) -> None:
        """`compute_loss` takes the place of `heads`, which it can reach through `given_loss`."""
        super().__init__(module)
        # Copies, since a loss may reduce otherwise in evaluation than in training.
        self.heads = [head._replace(loss=copy.copy(head.loss)) for head in heads]
        self.owns_loss, self.owner = owns_loss, getattr(compute_loss, "__self__", None)
        self.computed = [Head(None, losses.Computed(compute_loss), 1.0)] if compute_loss else []
        self.additive = [each for each in measured if isinstance(each.metric, metrics.Additive)]
        self.shown = list({m.key for m in measured if isinstance(m.metric, metrics.Observer)})
        self.shown.sort(key=str)
        self._measured = measured
        # What a survey has found.
        self.is_causal = False
        self.token_loss: TokenLoss | None = None
        self.squashed: tuple[Key, ...] = ()  # outputs that a sigmoid or a softmax has made
        self.absent: tuple[Key, ...] = ()  # those that the module gives only in training
        self._has_named_metrics = any(
            isinstance(each.metric, (metrics.Additive, metrics.Score)) for each in measured
        )

    def watched(self) -> list[Any]:
        heads = (*self.heads, *self.computed)
        found = [each for head in heads for each in (*vars(head.loss).values(), head.weight)]
        return found if self.owner is None else [*found, vars(self.owner)]

    def layers(self) -> dict[str, nn.Module]:
        """The module's, and those that a subclass of `Model` keeps beside it."""
        found = {layer: name for name, layer in self.module.named_modules()}
        for key, value in vars(self.owner).items() if self.owner is not None else ():
            if isinstance(value, nn.Module):
                found = {m: name for name, m in value.named_modules(prefix=f"self.{key}")} | found
        return {name: layer for layer, name in found.items()}

    @property
    def opaque_losses(self) -> list[losses.Mean]:
        """Those of the user's own, of which nothing is known but what is measured."""
        found = (head.loss for head in self.computed or self.heads if head.key not in self.absent)
        return [loss for loss in found if isinstance(loss, losses.Mean) and not self.token_loss]

    def opaque_heads(self, batch: Batch) -> list[tuple[Head, losses.Mean, Any]]:
        """Each of those as it applies to this batch, with its target."""
        heads = [(head, head.loss) for head in self.heads_for(batch)]
        return [(h, m, self._target(batch, h)) for h, m in heads if isinstance(m, losses.Mean)]

    def opaque_values(self, batch: Batch) -> list[Tensor]:
        """What each of them makes of these rows alone."""
        output, values = trees.map_tensors(widen, self.forward(batch)), []
        for head, loss, target in self.opaque_heads(batch):
            scored = self._scored(head, output, target)
            terms = loss.values(scored, batch.x, target, self._weight(batch, head, scored))
            values.append(losses.total_of(terms))
        return values

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        return logged.collected_in(None)

    @property
    def readers_of_logits(self) -> set[Key]:
        keys = {head.key for head in self.heads if head.loss.squashes}
        return keys | {each.key for each in self._measured if each.metric.reads_logits}

    def as_read_by(self, reader: Any, output: Any, target: Any, key: Key) -> Any:
        """Probabilities become logits again for a loss or metric that takes those."""
        takes_logits = reader.squashes if isinstance(reader, losses.Loss) else reader.reads_logits
        if key not in self.squashed or not takes_logits:
            return output
        if isinstance(reader, losses.TorchLoss | losses.Mean):
            raise ValueError(
                "The module ends in a sigmoid or softmax, so it gives probabilities, but the loss "
                "takes logits. Remove that last step, or give the loss by its name."
            )
        reading = getattr(reader, "convention", getattr(reader, "loss", reader))
        axis = getattr(reading, "class_axis", getattr(reading, "axis", 1))
        is_binary = reading.is_binary or target_checks.is_binary(output, axis)
        if isinstance(reading, losses.Dice) or getattr(reading, "follows_target", False):
            is_binary = not target_checks.are_class_numbers(output, target, axis)
        return _as_logits(output, is_binary)

    def _scores(self, output: Any, key: Key) -> Any:
        """Without the absent ones, a module may give its only output bare."""
        is_bare = len(self.absent) > 0 and isinstance(output, Tensor)
        return output if is_bare else scores(output, key)

    def _shifts(self, batch: Batch) -> bool:
        """Whether the target is a decoder's `labels`, each predicted one position earlier."""
        target = batch.target
        is_labels = self.is_causal and (self.owns_loss or batch.y is None)
        return is_labels and isinstance(target, Tensor) and target.ndim == 2

    def aligned_target(self, batch: Batch) -> Any:
        """For the losses and metrics that cannot shift it themselves."""
        return (
            _next_tokens(batch.target, target_checks.IGNORED)
            if self._shifts(batch)
            else batch.target
        )

    def heads_for(self, batch: Batch) -> list[Head]:
        return self.computed or self._given_heads(batch)

    def _given_heads(self, batch: Batch) -> list[Head]:
        """One built-in loss applies to each of several targets."""
        head, target = self.heads[0], batch.target
        if isinstance(head.loss, losses.Mean) and self._shifts(batch):
            return [head._replace(loss=head.loss.shifted()), *self.heads[1:]]
        if head.key is None and head.loss.is_builtin and type(target) in (dict, tuple, list):
            return [head._replace(key=key) for key in _by_output(target)]
        return [head for head in self.heads if head.key not in self.absent]

    def _target(self, batch: Batch, head: Head) -> Any:
        if self.owns_loss or isinstance(head.loss, losses.Computed):
            return batch.y if isinstance(head.loss, losses.Terms) else batch.target
        if batch.target is None and head.loss.is_builtin:
            raise ValueError(
                "The loss needs targets. Pass y, or yield batches of (x, y). For a list of whole "
                "batches, pass a function that returns it."
            )
        target = self.aligned_target(batch) if head.loss.is_builtin else batch.target
        return pick(target, head.key, "target")

    def _weight(self, batch: Batch, head: Head, output: Any) -> Tensor | None:
        weight = batch.weight
        if isinstance(weight, ClassWeights):
            weight = weight.choose(output, batch.target, head.loss.is_binary)
        if weight is None:
            return None
        weight = pick(weight, head.key, "sample_weight")
        is_shifted = head.loss.is_builtin and self._shifts(batch)
        return _next_tokens(weight, 0) if is_shifted and weight.shape[1:] > (1,) else weight

    def for_counting(self, batch: Batch, move: Callable[[Tensor], Tensor]) -> Batch:
        """Only the user's own function could need the bulky inputs."""
        if any(isinstance(head.loss, losses.Terms) for head in self.heads):
            return trees.map_tensors(move, batch)
        x = trees.map_tensors(
            lambda t: t if t.is_floating_point() or t.ndim > 2 else move(t), batch.x
        )
        return Batch(x, *trees.map_tensors(move, (batch.y, batch.weight)))

    def beside_module(self, batch: Batch) -> Batch:
        """`for_counting`, on the module's device."""
        if (weight := next(self.module.parameters(), None)) is None or weight.is_cpu:
            return batch
        return self.for_counting(batch, lambda tensor: uploaded(tensor, weight.device))

    def denominators(self, batch: Batch) -> Numbers:
        return self._denominators(batch, self.heads_for(batch))

    def _denominators(self, batch: Batch, heads: list[Head]) -> Numbers:
        found = {
            _term_name(head, term): denominator
            for head in heads
            for term, denominator in head.loss.denominators(
                batch.x, self._target(batch, head)
            ).items()
        }
        has_penalty = self._is_keras and heads is not self.computed
        return found | {keras_modules.PENALTY: batch.rows} if has_penalty else found

    def term_weights(self, batch: Batch) -> dict[str, float]:
        batch = self.beside_module(batch)
        return {
            _term_name(head, term): head.weight
            for head in self.heads_for(batch)
            if not isinstance(head.weight, Tensor)  # which may change, so the step applies it
            for term in head.loss.denominators(batch.x, self._target(batch, head))
        }

    def forward(self, batch: Batch) -> Any:
        if self.computed or not self.owns_loss:
            return self.call(batch.x)
        if batch.weight is not None and isinstance(self.heads[0].loss, losses.Mean):
            raise ValueError(
                "Sample and class weights cannot reach a loss that the module has already "
                "averaged. Pass loss= to compile."
            )
        return self.call(batch.x) if batch.y is None else self.call(batch.x, batch.y)

    def __call__(self, batch: Batch, denominators: Numbers) -> Result:
        entries: list[logged.Entry] = []
        with logged.collected_in(entries):
            in_pieces = (
                self.token_loss and self.token_loss.pays(batch.target) and batch.weight is None
            )
            result = (self._in_pieces if in_pieces else self.users_code)(batch, denominators)
        if entries:
            result.sums.update(logged.as_sums(entries, batch.rows))
        return result

    def users_code(self, batch: Batch, denominators: Numbers | None) -> Result:
        denominators = self.denominators(batch) if denominators is None else denominators
        with torch.enable_grad() if self.differentiates else contextlib.nullcontext():
            output = self.forward(batch)
            for device in ("cpu", "cuda", "mps"):
                if torch.is_autocast_enabled(device):
                    # `compute_loss` may call layers, which need autocast if they have 16 bits.
                    with (
                        contextlib.nullcontext()
                        if self.computed
                        else torch.autocast(device, enabled=False)
                    ):
                        return self._score(trees.map_tensors(widen, output), batch, denominators)
            return self._score(output, batch, denominators)

    @property
    def may_work_in_pieces(self) -> bool:
        """Whether nothing needs all of a language model's logits at once."""
        head, axes = self.heads[0], {_class_axis(each.metric) for each in self.additive}
        is_own = self.owns_loss and isinstance(head.loss, losses.Mean) and not self.computed
        return is_own and isinstance(head.weight, float) and not self.shown and axes <= {-1}

    def _in_pieces(self, batch: Batch, denominators: Numbers) -> Result:
        assert self.token_loss is not None
        sums: Numbers = {}

        def watch(logits: Tensor, labels: Tensor) -> None:
            for name, _, metric in self.additive:
                for key, number in zip(
                    ("total", "count"), metric.sums(logits, labels), strict=True
                ):
                    sums[f"{name}/{key}"] = sums.get(f"{name}/{key}", 0) + number

        total = self.token_loss.total(lambda: self.forward(batch), batch.target, watch)
        loss = share(total, denominators["loss"]) * self.heads[0].weight
        losses.require_gradient(loss)
        return Result(loss, {"loss": total.detach(), **sums})

    def given_loss(self, output: Any, batch: Batch) -> Tensor:
        """The loss that `compile` was given, for these rows."""
        heads, output = self._given_heads(batch), trees.map_tensors(widen, output)
        return self._loss(output, batch, self._denominators(batch, heads), heads)[0]

    def _score(self, output: Any, batch: Batch, denominators: Numbers) -> Result:
        loss, sums = self._loss(output, batch, denominators, self.heads_for(batch))
        is_bare = self.owns_loss and not self.computed and isinstance(output, Tensor)
        if is_bare and self._has_named_metrics:
            raise ValueError(
                "The module returns only its loss, so the metrics have nothing to score. Return "
                "{'loss': ..., 'logits': ...}."
            )
        losses.require_gradient(loss)
        scored = self.metrics_of(output, batch)
        return Result(loss, sums | scored.sums, scored.outputs)

    def _loss(
        self, output: Any, batch: Batch, denominators: Numbers, heads: list[Head]
    ) -> tuple[Tensor, Numbers]:
        sums: Numbers = {}
        loss = None
        for head in heads:
            for term, total in self._sums(head, output, batch, denominators).items():
                sums[term] = total.detach()
                if term not in denominators:
                    raise _mismatch(sums, denominators)
                part = share(total, denominators[term]) if head.loss.divides else total
                if isinstance(head.weight, Tensor):
                    part = part * head.weight.reshape(())
                    sums[f"{term}/weighted"] = (total * head.weight.reshape(())).detach()
                elif head.weight != 1:
                    part = part * head.weight
                loss = part if loss is None else loss + part
        assert loss is not None
        if self._is_keras and heads is not self.computed:
            total = sum(self.module.losses, loss.new_zeros(())) * batch.rows  # type: ignore[arg-type]
            sums[keras_modules.PENALTY] = total.detach()
            loss = loss + share(total, denominators[keras_modules.PENALTY])
        if any(term not in sums for term in denominators):
            raise _mismatch(sums, denominators)
        return loss, sums

    def metrics_of(self, output: Any, batch: Batch) -> Result:
        sums: Numbers = {}
        for name, key, metric in self.additive:
            if key in self.absent:
                continue
            predicted = target_checks.require_tensor(self._scores(output, key), "output").detach()
            target = pick(self.aligned_target(batch), key, "target")
            target = target_checks.require_tensor(target, "target")
            predicted = self.as_read_by(metric, predicted, target, key)
            gaps = target_checks.gaps(target, batch.weight)
            sums[f"{name}/total"], sums[f"{name}/count"] = metric.sums_around(
                predicted, target, gaps
            )
        shown = [None if key in self.absent else self._scores(output, key) for key in self.shown]
        return Result(None, sums, shown or None)

    def _scored(self, head: Head, output: Any, target: Any) -> Any:
        if isinstance(head.loss, losses.Computed):
            return output
        scored = output if self.owns_loss else self._scores(output, head.key)
        return self.as_read_by(head.loss, scored, target, head.key)

    def _sums(
        self, head: Head, output: Any, batch: Batch, denominators: Numbers
    ) -> dict[str, Tensor]:
        target = self._target(batch, head)
        scored = self._scored(head, output, target)
        if self.owns_loss and isinstance(head.loss, losses.Terms):
            scored = _own_terms(output, denominators)
        weight = self._weight(batch, head, scored)
        if (gaps := target_checks.gaps(target, weight)) is not None:
            target = torch.where(gaps, 0, target)
        if isinstance(head.loss, losses.Mean):
            name = _term_name(head, losses.SINGLE)
            whole = denominators[name]
            return {name: head.loss.weighted_total(scored, batch.x, target, weight, whole)}
        terms = head.loss.sums(scored, batch.x, target, weight)
        return {_term_name(head, term): total for term, total in terms.items()}


def _class_axis(metric: Any) -> int | None:
    if isinstance(metric, metrics.Accuracy):
        return metric.convention.class_axis
    return metric.loss.axis if isinstance(metric.loss, losses.CrossEntropy) else None


def _term_name(head: Head, term: str) -> str:
    return f"{prefix(head.key)}{term or 'loss'}"


def _mismatch(sums: Numbers, denominators: Numbers) -> ValueError:
    return ValueError(
        f"The loss has the terms {list(sums)}, but loss_denominators gave {list(denominators)}. "
        "They must match."
    )
