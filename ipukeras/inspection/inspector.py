"""Decides which questions about a module are open, and answers those that cannot wait."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ipukeras import integrations
from ipukeras.compiler_core import Runner, log, trees
from ipukeras.data import Batch
from ipukeras.inspection import language_models
from ipukeras.inspection.facts import ModuleFacts
from ipukeras.inspection.trial import graph_behind, on_copy


class Inspected(Protocol):
    """What a trial needs of an objective."""

    module: nn.Module
    facts: ModuleFacts

    def observe(self, batch: Batch) -> tuple[Any, ModuleFacts]:
        """Calls the module, and returns its output with the facts that this shows."""

    def loss_of(self, output: Any, batch: Batch) -> Tensor: ...

    def weights_beside(self) -> Mapping[str, Tensor]: ...


class Questions(NamedTuple):
    """What must be known before the next pass, so that only a trial can tell."""

    outputs: bool = False  # all that `observe` shows
    label_shift: bool = False
    cache: bool = False
    sleepers: tuple[str, ...] = ()  # do these parts get a gradient?
    untrained: tuple[str, ...] = ()  # or these weights beside the module?

    @property
    def need_gradients(self) -> bool:
        return bool(self.sleepers or self.untrained)


def _dropped(tensor: Any) -> Any:
    return None


def _answer(questions: Questions, copy: Inspected, batch: Batch) -> ModuleFacts:
    with contextlib.ExitStack() as stack:
        if questions.need_gradients:  # the graph will do, so its tensors are not kept
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_dropped, _dropped))
        with language_models.recorded_calls(copy.module) as calls:
            output, facts = copy.observe(batch)
        facts = facts._replace(reads_cache=language_models.passes_a_cache(calls))
        if questions.need_gradients:
            copy.facts = facts
            facts = _with_gradients(questions, copy, copy.loss_of(output, batch), calls)
    if questions.label_shift and (classes := language_models.next_token_classes(calls)):
        # A head of the wrapper's own, on a decoder's states, has labels of its own too.
        scored = output if isinstance(output, Tensor) else language_models.field(output, "logits")
        has_rows = isinstance(scored, Tensor) and scored.ndim > 1
        facts = facts._replace(shifts_labels=not has_rows or classes in scored.shape[1:])
    return facts


def _with_gradients(
    questions: Questions, copy: Inspected, loss: Tensor, calls: list[language_models.ModelCall]
) -> ModuleFacts:
    reached, beside = graph_behind([loss]), copy.weights_beside()
    learners, teachers = [], []
    for name in questions.sleepers:
        part = copy.module.get_submodule(name)
        outputs = trees.flatten([call.output for call in calls if call.adapter.module is part])[0]
        # Reentrant checkpoints hide the weights, but not the outputs.
        if not reached.isdisjoint([*part.parameters(), *(each.grad_fn for each in outputs)]):
            learners.append(name)
        elif outputs:  # of a part that these rows do not call, nothing is known
            teachers.append(name)
    return copy.facts._replace(
        learners=tuple(learners),
        teachers=tuple(teachers),
        untrained=tuple(name for name in questions.untrained if beside[name] in reached),
    )


def ask(runner: Runner, objective: Any, batch: Batch, questions: Questions) -> ModuleFacts | None:
    """Runs a copy on two rows. Returns None if it fails, and the real pass will then say how."""
    adapter = integrations.inner_adapter(objective.module)
    if adapter.has_stock_forward and isinstance(batch.x, dict) and batch.y is None:
        batch = Batch(adapter.shortened(batch.x))
    for rows in (min(batch.rows, 2), None):  # some modules need their batches whole
        with log.tolerating(f"a copy of the module fails on {rows or 'all'} rows"):
            part = trees.take_rows(batch, 0, rows) if rows else runner.plan.split(batch)[0]
            return on_copy(runner, objective, part, lambda *given: _answer(questions, *given))
    return None
