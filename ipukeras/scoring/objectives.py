"""What `fit`, `evaluate` and `predict` ask of the core: the module's call, losses and metrics."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ipukeras import integrations, logged
from ipukeras.compiler_core import (
    Numbers,
    Objective,
    Result,
    Rows,
    assigned,
    has_values,
    listed,
    safe_divide,
    trees,
    uploaded,
    widen,
)
from ipukeras.data import Batch
from ipukeras.data.batches import ClassWeights
from ipukeras.data.categories import LABELS
from ipukeras.inspection.broadcasting import TargetShapes, runs_on
from ipukeras.inspection.facts import Key, ModuleFacts
from ipukeras.inspection.probabilities import ProbabilityWatcher
from ipukeras.owner import modules_among
from ipukeras.scoring import losses, metrics, target_checks
from ipukeras.scoring.heads import Head, Metric, by_output, pick, prefix, scores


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


def _parameters(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    with contextlib.suppress(ValueError):  # a traced module's `forward` has no signature
        return inspect.signature(module.forward).parameters
    return {}


def _unwrapped(module: nn.Module) -> nn.Module:
    """A wrapper that takes only `*args, **kwargs` passes them to its one child."""
    parameters = _parameters(module).values()
    passes_on = {each.kind for each in parameters} == {
        inspect.Parameter.VAR_POSITIONAL,
        inspect.Parameter.VAR_KEYWORD,
    }
    children = list(module.children())
    return _unwrapped(children[0]) if passes_on and len(children) == 1 else module


def _is_text(value: Any) -> bool:
    return isinstance(value, Rows) and isinstance(value[0], str)


def _holds_text(value: Any) -> bool:
    """Whether it is a column of strings, or of conversations."""
    return isinstance(value, list) and bool(value) and isinstance(_first_leaf(value), str)


def _first_leaf(value: Any) -> Any:
    while isinstance(value, list | dict) and value:
        value = next(iter(value.values())) if isinstance(value, dict) else value[0]
    return value


class Prediction(Objective):
    """Calls the module: a mapping becomes keywords, and a tuple positional arguments."""

    takes_shortcuts, may_draw = True, False

    def __init__(self, module: nn.Module, owns_loss: bool = False) -> None:
        super().__init__(module)
        inner = _unwrapped(module)
        parameters = _parameters(inner)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        needs_labels = owns_loss and inner is not module  # so it is the wrapper that reads them
        self._names = list(parameters)
        self._takes_any = takes_any
        self._takes_many = any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
        self._required = [
            name
            for name, p in parameters.items()
            if p.default is p.empty and p.kind < p.VAR_POSITIONAL
        ]
        self._optional = {name for name, p in parameters.items() if p.default is not p.empty}
        self._untaken = set() if takes_any or needs_labels else {"labels", "label"} - {*parameters}
        self._caller = integrations.adapter_for(module).caller
        self._ignores_text = integrations.inner_adapter(module).has_stock_forward
        self.differentiates = False  # it takes gradients of its own, also outside training
        self.facts = ModuleFacts()

    def call(self, x: Any, *after: Any) -> Any:
        if self._caller is not None:
            return self._caller(self.module, x)
        if self._ignores_text:
            self.require_tokens(x)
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
        return self.module(*inputs, **keywords)

    def require_tokens(self, x: Any) -> None:
        """Raises if a library's model would be called with text, or with nothing that it takes."""
        columns = x if isinstance(x, dict) else {"x": x}
        if type(x) is tuple:
            columns = {f"x[{at}]": part for at, part in enumerate(x)}
        if not self._ignores_text or any(n in self._names for n in columns if n not in LABELS):
            return
        if texts := [name for name, value in columns.items() if _holds_text(value)]:
            raise ValueError(
                f"The batch has text in {listed(texts)}, but the module takes tokens. To have it "
                "tokenised, the model needs processor=tokenizer, and the columns need these names: "
                "text (with label, and perhaps text_pair, for a classifier), or prompt and "
                "completion, or messages."
            )
        if any(isinstance(value, dict) for value in columns.values()):
            raise ValueError(
                f"The batch has {listed(columns)}, and forward takes none of those. Override "
                "train_step to train on it, and test_step to score it."
            )

    def takes_whole(self, x: Any) -> bool:
        """Whether `forward` has a place for this dict or tuple, and none for its parts."""
        if self._caller is not None or not self._required or self._takes_many:
            return False
        if not isinstance(x, Mapping):
            return len(x) > len(self._names) and len(self._required) == 1
        is_surplus = not self._takes_any and any(
            n not in self._names for n in self._keywords({**x})
        )
        return self._required[0] not in x or (is_surplus and len(self._names) == 1)

    def _keywords(self, x: dict[str, Any]) -> dict[str, Any]:
        """Data sets often say "label" where models say "labels"."""
        keywords = dict(x)
        if "label" in x and "labels" in self._names and "label" not in self._names:
            keywords.setdefault("labels", keywords.pop("label"))
        if self._ignores_text:  # such as the text that a tokenizer's `map` leaves
            keywords = {k: v for k, v in keywords.items() if k in self._names or not _is_text(v)}
        return {name: value for name, value in keywords.items() if name not in self._untaken}

    def _by_name(self, y: Any, free: list[str]) -> dict[str, Any]:
        """Returns `y` as keywords, where the next argument is an optional one such as a mask."""
        if not (free and free[0] in self._optional):
            return {}
        if isinstance(y, dict) and y.keys() <= set(free):
            return y
        return {"labels": y} if "labels" in free else {}

    def forward(self, batch: Batch) -> Any:
        return self.call(batch.x)

    def observe(self, batch: Batch) -> tuple[Any, ModuleFacts]:
        """Calls the module, and returns its output with the facts that this shows."""
        return self.forward(batch), self.facts

    def __call__(self, batch: Batch, denominators: Numbers) -> Result:
        if self.differentiates and not torch.is_grad_enabled():
            with torch.enable_grad():
                return self(batch, denominators)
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
        trains: bool = True,
        class_axis: int = 1,
    ) -> None:
        """`compute_loss` takes the place of `heads`, which it can reach through `given_loss`."""
        super().__init__(module, owns_loss)
        # Copies, since a loss may reduce otherwise in evaluation than in training.
        self.heads = [head._replace(loss=copy.copy(head.loss)) for head in heads]
        self.owns_loss, self.trains = owns_loss, trains
        self.owner = getattr(compute_loss, "__self__", None)
        self.computed = [Head(None, losses.Computed(compute_loss), 1.0)] if compute_loss else []
        self.additive = [each for each in measured if isinstance(each.metric, metrics.Additive)]
        observed = {each.key for each in measured if isinstance(each.metric, metrics.Observer)}
        self.shown = sorted(observed, key=str)
        self._read_by_functions = {
            m.key for m in measured if isinstance(m.metric, metrics.Function)
        }
        self.defers_logits = not self.shown
        self.logits_readers = {head.key for head in heads if head.loss.applies_activation}
        self.logits_readers |= {each.key for each in measured if each.metric.reads_logits}
        # Torch's own losses say where the classes are.
        settled = {head.key for head in heads if isinstance(head.loss, losses.TorchLoss)}
        self._axis_readers = self.logits_readers - settled if class_axis == 1 else set()
        self.has_opaque_loss = bool(self.computed) or any(
            isinstance(head.loss, losses.Mean) for head in heads
        )
        is_named = all(
            h.loss.is_builtin and not isinstance(h.loss, losses.TorchLoss) for h in heads
        )
        self.may_draw = bool(self.computed) or not is_named
        self.is_watching = False
        self.absent: tuple[Key, ...] = ()  # the outputs that the module gives only in training
        self._adapter = integrations.adapter_for(module)
        self._extra_term = self._adapter.extra_term
        self._added_positions = self._adapter.added_positions
        self._takes_y_as_it_is = not (owns_loss or self._added_positions)
        self._has_term_weights = any(torch.is_tensor(h.weight) or h.weight != 1 for h in heads)
        self._shapes = {head.key: TargetShapes() for head in heads}
        self._has_named_metrics = any(
            isinstance(each.metric, (metrics.Additive, metrics.Score)) for each in measured
        )

    def layers(self) -> dict[str, nn.Module]:
        """Returns the module's layers, and those that a subclass of `Model` keeps beside it."""
        found = {layer: name for name, layer in self.module.named_modules()}
        for key, part in modules_among(getattr(self.owner, "__dict__", {})).items():
            found = {m: name for name, m in part.named_modules(prefix=f"self.{key}")} | found
        return {name: layer for layer, name in found.items()}

    def weights_beside(self) -> dict[str, Tensor]:
        """Returns the weights in train mode that are a subclass's attributes, or in one."""
        attributes = getattr(self.owner, "__dict__", {})
        found = {f"self.{n}": v for n, v in attributes.items() if isinstance(v, nn.Parameter)}
        for name, layer in self.layers().items() if attributes else ():
            if name.startswith("self.") and name.split(".")[1] in attributes and layer.training:
                found |= dict(layer.named_parameters(name, recurse=False))
        return dict(found)

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        return logged.collected_in(None)

    # What the outputs show

    @property
    def has_open_outputs(self) -> bool:
        """Whether anything depends on what `observe` finds."""
        return bool(self.logits_readers or self._users_heads())

    def _users_heads(self) -> list[Head]:
        """The heads whose loss is a function of the user's, of an output and a target."""
        return [h for h in self.heads if isinstance(h.loss, losses.Mean) and not self.owns_loss]

    def observe(self, batch: Batch) -> tuple[Any, ModuleFacts]:
        watcher = ProbabilityWatcher()
        with watcher.watching() if self.logits_readers else contextlib.nullcontext():
            output = self.forward(batch)
        keys = [head.key for head in self.heads]
        found: dict[Key, Any] = {keys[0]: output} if isinstance(output, Tensor) else {}
        if not found:
            for key in (*keys, *self.logits_readers):
                with contextlib.suppress(ValueError):  # it has no such output
                    found[key] = scores(output, key)
        whole, matched = [], []
        for head in [head for head in self._users_heads() if head.key in found]:
            call, target = head.loss.call, self._target(batch, head)  # type: ignore[attr-defined]
            given = output if isinstance(output, Tensor) else pick(output, head.key, "output")
            # An output's `logits` stand for it only if the user's function fails on the whole.
            if given is not found[head.key] and runs_on(call, given, target):
                whole.append(head.key)
            elif self._shapes[head.key].need_matching(call, found[head.key], target):
                matched.append(head.key)
        # A scaled sigmoid may be meant as bounded logits, and torch's losses take it as such.
        strict = self._takers_of_logits()
        probabilities = [key for key in found if watcher.is_probability(found[key], key in strict)]
        axes = (
            target_checks.other_one_hot_axis(head.loss.axis, found.get(head.key), batch.target)
            for head in self.heads
            if isinstance(head.loss, losses.CrossEntropy | losses.TorchClassLoss)
        )
        return output, self.facts._replace(
            probabilities=tuple(probabilities),
            whole=tuple(whole),
            matched_targets=tuple(matched),
            absent=tuple(key for key in keys if found.get(key) is None),
            one_hot_axis=next(filter(None, axes), None),
            has_open_axis=any(self._has_open_axis(found.get(k), batch) for k in self._axis_readers),
        )

    def _has_open_axis(self, output: Any, batch: Batch) -> bool:
        """Whether labels fit either axis of these scores, and the last may be a linear head's."""
        if not (isinstance(output, Tensor) and isinstance(batch.target, Tensor)):
            return False
        if output.shape != (*batch.target.shape, *batch.target.shape[1:]) or output.ndim != 3:
            return False
        widths = {
            each.out_features for each in self.module.modules() if isinstance(each, nn.Linear)
        }
        return output.shape[2] in widths - {1} and output.stride(2) == 1

    def adopt(self, facts: ModuleFacts) -> None:
        """Goes by `facts` from now on, unless they show a mistake."""
        if facts.one_hot_axis is not None:
            raise ValueError(
                f"The targets are one-hot along axis {facts.one_hot_axis}, but the loss reads "
                f"classes on another. Pass class_axis={facts.one_hot_axis} to compile."
            )
        if facts.has_open_axis:
            raise ValueError(
                "The output has as many positions as classes, so its shape does not tell which "
                "axis has the classes. Pass class_axis=-1 to compile if they come last, or else -2."
            )
        if self.trains:
            self.require_logits(facts)
        self.facts, self.is_watching = facts, False

    def _takers_of_logits(self) -> list[Key]:
        """Returns the outputs that go to a loss of torch's that takes logits."""
        of_torch = [h for h in self.heads if isinstance(h.loss, losses.TorchLoss | losses.Mean)]
        return [head.key for head in of_torch if head.loss.applies_activation]

    def misread_outputs(self, facts: ModuleFacts | None = None) -> list[Key]:
        """Returns those of them that are probabilities."""
        return [
            key for key in self._takers_of_logits() if key in (facts or self.facts).probabilities
        ]

    def require_logits(self, facts: ModuleFacts) -> None:
        if self.misread_outputs(facts):
            raise ValueError(
                "The module ends in a sigmoid or softmax, so it gives probabilities, but the loss "
                "takes logits. Remove that last step, or give the loss by its name."
            )

    def as_read_by(self, reader: Any, output: Any, target: Any, key: Key) -> Any:
        """Makes logits of probabilities again, for a loss or a metric that takes those."""
        is_loss = isinstance(reader, losses.Loss)
        takes_logits = reader.applies_activation if is_loss else reader.reads_logits
        if key not in self.facts.probabilities or not takes_logits:
            return output
        reading = getattr(reader, "convention", getattr(reader, "loss", reader))
        axis = getattr(reading, "class_axis", getattr(reading, "axis", 1))
        is_binary = reading.is_binary or target_checks.is_binary(output, axis)
        if isinstance(reading, losses.Dice) or getattr(reading, "follows_target", False):
            is_binary = not target_checks.are_class_numbers(output, target, axis)
        return _as_logits(output, is_binary)

    # The targets, and what the losses are divided by

    def _shifts(self, batch: Batch) -> bool:
        """Whether the target is a decoder's `labels`, each predicted one position earlier."""
        if not (self.facts.shifts_labels and (self.owns_loss or batch.y is None)):
            return False
        return isinstance(batch.target, Tensor) and batch.target.ndim == 2

    def aligned_target(self, batch: Batch) -> Any:
        """Returns the target for the losses and metrics that cannot shift it themselves."""
        target = batch.target if batch.y is None else batch.y
        if self._added_positions:
            target = self._after_prompt(target, target_checks.IGNORED)
        if self.facts.shifts_labels and self._shifts(batch):
            return _next_tokens(target, target_checks.IGNORED)
        return target

    def _after_prompt(self, table: Any, value: int) -> Any:
        """An adapter's virtual tokens have logits, but no labels."""
        is_per_token = isinstance(table, Tensor) and table.ndim == 2 and table.shape[1] > 1
        return (
            functional.pad(table, (self._added_positions, 0), value=value)
            if is_per_token
            else table
        )

    def heads_for(self, batch: Batch) -> list[Head]:
        return self.computed or self._given_heads(batch)

    def _given_heads(self, batch: Batch) -> list[Head]:
        """One built-in loss applies to each of several targets."""
        head = self.heads[0]
        if isinstance(head.loss, losses.Mean) and self._shifts(batch):
            return [head._replace(loss=head.loss.shifted()), *self.heads[1:]]
        target = batch.target if batch.y is None else batch.y
        if head.key is None and head.loss.is_builtin and type(target) in (dict, tuple, list):
            return [head._replace(key=key) for key in by_output(target)]
        return [h for h in self.heads if h.key not in self.absent] if self.absent else self.heads

    def _target(self, batch: Batch, head: Head) -> Any:
        if self._takes_y_as_it_is and head.key is None and batch.y is not None:
            return batch.y
        if self.owns_loss or isinstance(head.loss, losses.Computed):
            return batch.y if isinstance(head.loss, losses.Terms) else batch.target
        target = self.aligned_target(batch) if head.loss.is_builtin else batch.target
        if target is None and head.loss.is_builtin:
            self.require_tokens(batch.x)
            raise ValueError(
                "The loss needs targets. Pass y, or yield batches of (x, y). For a list of whole "
                "batches, pass a function that returns it."
            )
        return target if head.key is None else pick(target, head.key, "target")

    def _weight(self, batch: Batch, head: Head, output: Any) -> Tensor | None:
        weight = batch.weight
        if isinstance(weight, ClassWeights):
            weight = weight.choose(output, batch.target, head.loss.is_binary)
        if weight is None:
            return None
        weight = pick(weight, head.key, "sample_weight")
        if self._added_positions and head.loss.is_builtin:
            weight = self._after_prompt(weight, 1)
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
        """Returns what `for_counting` does, on the module's device."""
        if (weight := next(self.module.parameters(), None)) is None or weight.is_cpu:
            return batch
        return self.for_counting(batch, lambda tensor: uploaded(tensor, weight.device))

    def denominators(self, batch: Batch, heads: list[Head] | None = None) -> Numbers:
        heads, found = heads or self.computed or self._given_heads(batch), {}
        for head in heads:
            for term, count in head.loss.denominators(batch.x, self._target(batch, head)).items():
                found[_term_name(head, term)] = count
        if self._extra_term and heads is not self.computed:
            found[self._extra_term] = batch.rows
        return found

    def term_weights(self, batch: Batch) -> dict[str, float]:
        """Returns the factors on the terms. One that is missing is 1."""
        if not self._has_term_weights:
            return {}
        batch = self.beside_module(batch)
        return {
            _term_name(head, term): head.weight
            for head in self.heads_for(batch)
            if not isinstance(head.weight, Tensor)  # which may change, so the step applies it
            for term in head.loss.denominators(batch.x, self._target(batch, head))
        }

    # The losses of the user's own, of which nothing is known but what a trial measures

    @property
    def opaque_losses(self) -> list[losses.Mean]:
        found = (head.loss for head in self.computed or self.heads if head.key not in self.absent)
        return [loss for loss in found if isinstance(loss, losses.Mean)]

    def opaque_heads(self, batch: Batch) -> list[tuple[Head, losses.Mean, Any]]:
        """Returns each of those as it applies to this batch, with its target."""
        heads = [(head, head.loss) for head in self.heads_for(batch)]
        return [(h, m, self._target(batch, h)) for h, m in heads if isinstance(m, losses.Mean)]

    @contextlib.contextmanager
    def previewing(self, parts: Sequence[Batch]) -> Iterator[bool]:
        """A mean over no labels must be left out, and the host can tell which batch has none."""
        doubted = [loss for loss in self.opaque_losses if not loss.bears_no_labels]
        heads = ((p, m, y) for p in parts if doubted for _, m, y in self.opaque_heads(p))
        counts = (m.denominators(p.x, y)[losses.SINGLE] for p, m, y in heads)
        is_by_row = doubted and not self.computed and parts[0].weight is not None
        has_labels = not is_by_row and all(counts)
        with contextlib.ExitStack() as stack:
            for loss in doubted if has_labels else ():
                stack.enter_context(assigned(loss, bears_no_labels=True))
            yield has_labels

    def opaque_values(self, batch: Batch) -> list[Tensor]:
        """Returns what each of them makes of these rows alone."""
        output, values = trees.map_tensors(widen, self.forward(batch)), []
        for head, loss, _ in self.opaque_heads(batch):
            scored, target, weight = self._arguments(head, output, batch)
            values.append(losses.total_of(loss.values(scored, batch.x, target, weight)))
        return values

    # The pass

    def forward(self, batch: Batch) -> Any:
        if self.computed or not self.owns_loss:
            return self.call(batch.x)
        if batch.weight is not None and isinstance(self.heads[0].loss, losses.Mean):
            raise ValueError(
                "Sample and class weights cannot reach a loss that the module has already "
                "averaged. Pass loss= to compile."
            )
        return self.call(batch.x) if batch.y is None else self.call(batch.x, batch.y)

    def _watched_forward(self, batch: Batch) -> Any:
        if not all(map(has_values, trees.flatten(batch)[0])):  # a trace must go by its guards
            return self.forward(batch)
        output, facts = self.observe(batch)
        self.adopt(facts)
        return output

    def __call__(self, batch: Batch, denominators: Numbers) -> Result:
        forward = self._watched_forward if self.is_watching else self.forward
        entries: list[logged.Entry] = []
        outer, logged.active.entries = logged.active.entries, entries
        try:
            result = self.users_code(batch, denominators, forward)
        finally:
            logged.active.entries = outer
        if entries:
            result.sums.update(logged.as_sums(entries, batch.rows))
        return result

    def users_code(self, batch: Batch, denominators: Numbers | None, forward: Any = None) -> Result:
        denominators = self.denominators(batch) if denominators is None else denominators
        if self.differentiates and not torch.is_grad_enabled():
            with torch.enable_grad():
                return self.users_code(batch, denominators, forward)
        output = self.forward(batch) if forward is None else forward(batch)
        for device in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device):
                # `compute_loss` may call layers, which need autocast if they have 16 bits.
                plainly = torch.autocast(device, enabled=False)
                with contextlib.nullcontext() if self.computed else plainly:
                    return self._score(trees.map_tensors(widen, output), batch, denominators)
        return self._score(output, batch, denominators)

    def loss_of(self, output: Any, batch: Batch, heads: list[Head] | None = None) -> Tensor:
        """Returns the loss of these rows alone."""
        heads, output = heads or self.heads_for(batch), trees.map_tensors(widen, output)
        return self._loss(output, batch, self.denominators(batch, heads), heads)[0]

    def given_loss(self, output: Any, batch: Batch) -> Tensor:
        """Returns the loss that `compile` was given, for these rows."""
        return self.loss_of(output, batch, self._given_heads(batch))

    def _score(self, output: Any, batch: Batch, denominators: Numbers) -> Result:
        heads = self.computed or self._given_heads(batch)
        loss, sums = self._loss(output, batch, denominators, heads)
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
                name = _term_name(head, term)
                sums[name] = total.detach()
                if name not in denominators:
                    raise _mismatch(sums, denominators)
                count = denominators[name] if head.loss.divides else 1
                is_number = not isinstance(count, Tensor)
                part = total / (count or 1) if is_number else safe_divide(total, count)
                if isinstance(head.weight, Tensor):
                    part = part * head.weight.reshape(())
                    sums[f"{name}/weighted"] = (total * head.weight.reshape(())).detach()
                elif head.weight != 1:
                    part = part * head.weight
                loss = part if loss is None else loss + part
        assert loss is not None
        if self._extra_term and heads is not self.computed:
            total = self._adapter.extra_loss(loss.new_zeros(())) * batch.rows
            sums[self._extra_term] = total.detach()
            loss = loss + safe_divide(total, denominators[self._extra_term])
        if not denominators.keys() <= sums.keys():
            raise _mismatch(sums, denominators)
        return loss, sums

    def _scores(self, output: Any, key: Key) -> Any:
        """Without the absent outputs, a module may give its only one bare."""
        is_bare = isinstance(output, Tensor) and (key is None or len(self.absent) > 0)
        return output if is_bare else scores(output, key)

    def _shown(self, output: Any, key: Key) -> Any:
        """A function may want all fields of the user's own output. A library's may hold caches."""
        if key in self._read_by_functions and not isinstance(output, Tensor):
            whole = pick(output, key, "output")
            if type(whole) is dict or not isinstance(whole, Mapping):
                return whole
        return self._scores(output, key)

    def _arguments(self, head: Head, output: Any, batch: Batch) -> tuple[Any, Any, Tensor | None]:
        """Returns the output, the target and the sample weights, as that head's loss gets them."""
        target = self._target(batch, head)
        if head.key in self.facts.whole:
            output = pick(output, head.key, "output")
        elif not isinstance(head.loss, losses.Computed):
            output = output if self.owns_loss else self._scores(output, head.key)
            if self.facts.probabilities:
                output = self.as_read_by(head.loss, output, target, head.key)
            if head.key in self.facts.matched_targets:
                target = target_checks.matched(output, target)
        if batch.weight is None:
            return output, target, None
        weight = self._weight(batch, head, output)
        if (gaps := target_checks.gaps(target, weight)) is not None:
            target = torch.where(gaps, 0, target)
        return output, target, weight

    def _sums(
        self, head: Head, output: Any, batch: Batch, denominators: Numbers
    ) -> dict[str, Tensor]:
        scored, target, weight = self._arguments(head, output, batch)
        if self.owns_loss and isinstance(head.loss, losses.Terms):
            scored = _own_terms(output, denominators)
        if isinstance(head.loss, losses.Mean):
            whole = denominators[_term_name(head, losses.SINGLE)]
            return {losses.SINGLE: head.loss.weighted_total(scored, batch.x, target, weight, whole)}
        return head.loss.sums(scored, batch.x, target, weight)

    def metrics_of(self, output: Any, batch: Batch) -> Result:
        sums: Numbers = {}
        for name, key, metric in self.additive:
            if key in self.absent:
                continue
            target = self.aligned_target(batch)
            pair = self._scores(output, key), target if key is None else pick(target, key, "target")
            predicted, target = losses.as_tensors(*pair)
            predicted = predicted.detach()
            if self.facts.probabilities:
                predicted = self.as_read_by(metric, predicted, target, key)
            gaps = None if batch.weight is None else target_checks.gaps(target, batch.weight)
            found = (
                metric.sums(predicted, target)
                if gaps is None
                else metric.sums_around(predicted, target, gaps)
            )
            sums[f"{name}/total"], sums[f"{name}/count"] = found
        if not self.shown:
            return Result(None, sums)
        shown = [None if key in self.absent else self._shown(output, key) for key in self.shown]
        return Result(None, sums, shown)


def _term_name(head: Head, term: str) -> str:
    return (term or "loss") if head.key is None else f"{prefix(head.key)}{term or 'loss'}"


def _mismatch(sums: Numbers, denominators: Numbers) -> ValueError:
    return ValueError(
        f"The loss has the terms {list(sums)}, but loss_denominators gave {list(denominators)}. "
        "They must match."
    )
