"""Finds out what only a batch can tell of the module, before that batch is run."""

import contextlib
import dataclasses

from torch import Tensor

from ipukeras.compiler_core import (
    HALF_TYPES,
    TRAINING,
    Runner,
    lazy_layers,
    meta,
    on_device,
    precision,
    trees,
    with_replicas,
)
from ipukeras.data import Batch
from ipukeras.engine.survey import Survey
from ipukeras.engine.trainer import Trainer
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.inspection import inspector, language_models, poptorch_marks, probabilities
from ipukeras.inspection.facts import ModuleFacts
from ipukeras.inspection.inspector import Questions
from ipukeras.scoring.objectives import Prediction, Scoring

EVALUATION, PREDICTION = "evaluation", "prediction"  # the kinds of step besides training


def _materialise(setup: TrainingSetup, objective: Prediction, batch: Batch) -> None:
    module, plan = setup.module, setup.plan
    rows = on_device(trees.take_rows(batch, 0, min(batch.rows, 2)), plan.device)
    if plan.weight_dtype in HALF_TYPES:  # the pass has no autocast
        precision.place(module, dataclasses.replace(plan, precision="float32"))

    def forward(copy: Prediction) -> None:
        frozen = list(filter(precision.is_frozen_half, copy.module.parameters()))
        with precision.WidenedWeights(frozen if plan.precision else []):
            copy.forward(trees.map_tensors(Tensor.clone, rows))

    lazy_layers.materialise(objective, forward)
    precision.place(module, plan)


def _can_watch(setup: TrainingSetup, runner: Runner, objective: Scoring) -> bool:
    """Whether an eager pass in this process will call `objective` on real outputs."""
    plan = runner.plan
    is_split = plan.micro_batch_size or setup.is_limited
    has_custom_step = setup.owner.own("train_step" if objective.trains else "test_step")
    if has_custom_step or (is_split and objective.has_opaque_loss):
        return False
    return plan.replicas * plan.stages == 1 and probabilities.can_be_watched(setup.module)


def _questions(setup: TrainingSetup, objective: Prediction, batch: Batch) -> Questions:
    """Returns those that must be answered before any pass, however that runs."""
    module, modes = setup.module, setup.modes
    cache = bool(modes.caches.turned_off) and language_models.may_read_cache(module)
    if not isinstance(objective, Scoring):
        return Questions(cache=cache)
    target = batch.target if objective.owns_loss or batch.y is None else None
    has_tokens = isinstance(target, Tensor) and target.ndim == 2 and not target.is_floating_point()
    label_shift = has_tokens and language_models.may_shift_labels(module)
    if not objective.trains:
        return Questions(len(objective.heads) > 1, label_shift, cache)
    held = {weight for group in setup.optimizer.param_groups for weight in group["params"]}
    held.update(module.parameters())
    beside = objective.weights_beside().items()
    untrained = [name for name, weight in beside if weight.requires_grad and weight not in held]
    return Questions(False, label_shift, cache, tuple(modes.sleepers), tuple(untrained))


def inspect(
    setup: TrainingSetup, runner: Runner, objective: Prediction, batch: Batch, is_run: bool = True
) -> None:
    """Gives `objective` its facts. The module must be in the mode in which that will run it.

    Without `is_run`, no real pass follows that could be watched.
    """
    meta.require_filled(setup.module)
    was_loaded = objective not in setup.inspected and lazy_layers.awaits_first_call(setup.module)
    if was_loaded or lazy_layers.is_lazy(setup.module):
        _materialise(setup, objective, batch)
    subject = list(setup.module.modules()), setup.modes.sleepers
    awaits_a_pass = not is_run and isinstance(objective, Scoring) and objective.is_watching
    if setup.inspected.get(objective) == subject and not awaits_a_pass:
        return
    questions, is_watched = _questions(setup, objective, batch), False
    if isinstance(objective, Scoring) and objective.has_open_outputs:
        # A watched pass runs no compiled function, so a resumed run must not add one.
        is_first = not (objective.trains and runner.progress.batches_trained)
        is_watched = is_run and is_first and _can_watch(setup, runner, objective)
        is_eager = runner.starts_eagerly(TRAINING if objective.trains else EVALUATION)
        questions = questions._replace(outputs=questions.outputs or not (is_watched and is_eager))
    facts: ModuleFacts | None = ModuleFacts()
    if any(questions):
        with setup.modes.caches.on() if questions.cache else contextlib.nullcontext():
            facts = inspector.ask(runner, objective, batch, questions)
    if facts is not None:
        _adopt(setup, runner, objective, batch, facts)
    if facts is not None or objective.name:  # a function's rows may be other than the batch's
        setup.inspected[objective] = subject
    if isinstance(objective, Scoring):
        objective.is_watching = is_watched


def _adopt(
    setup: TrainingSetup, runner: Runner, objective: Prediction, batch: Batch, facts: ModuleFacts
) -> None:
    if facts.untrained:
        raise ValueError(
            f"The loss depends on {facts.untrained[0]}, which is outside the module, so no "
            "optimizer trains it. To train it, put it in the module, as in nn.ModuleDict. "
            "Otherwise call it under torch.no_grad(), or call its eval() or requires_grad_(False)."
        )
    if facts.reads_cache:
        setup.modes.caches.keep_on()
    setup.modes.sort_sleepers(facts.learners, facts.teachers)
    if isinstance(objective, Scoring):
        objective.adopt(facts)
    if objective is setup.evaluation:  # an output that training lacks too is a mistake
        trained = facts.absent and _training_outputs(setup, batch)
        setup.evaluation.absent = facts.absent if trained and not trained.absent else ()


def _training_outputs(setup: TrainingSetup, batch: Batch) -> ModuleFacts | None:
    with setup.modes.training():
        return inspector.ask(setup.runner, setup.training, batch, Questions(outputs=True))


def require_logits_in_training(setup: TrainingSetup, batch: Batch) -> None:
    """A loss that takes logits may be given probabilities only if eval mode alone makes them."""
    is_known = setup.has_checked_logits or setup.training in setup.inspected
    if not is_known and setup.evaluation.misread_outputs():
        setup.training.require_logits(_training_outputs(setup, batch) or ModuleFacts())
        setup.has_checked_logits = True


def watch_again(setup: TrainingSetup, objective: Scoring) -> None:
    """Has the next eager pass look at the outputs, which the user may have changed since."""
    if objective in setup.inspected and objective.has_open_outputs:
        objective.is_watching = _can_watch(setup, setup.runner, objective)


def _outputs_are_known(objective: Scoring, survey: Survey, batch: Batch) -> bool:
    """Notes the kind of batch. What a chain makes of one can change only with its structure."""
    x, y, earlier = batch.x, batch.y, survey.watched
    is_plain = isinstance(x, Tensor) and isinstance(y, Tensor) and y.ndim < 3
    if objective.has_opaque_loss or not (is_plain and survey.is_chain):
        return False
    survey.watched = x.shape[1:], y.shape[1:]
    return earlier == survey.watched and not objective.is_watching


def prepare_inference(
    setup: TrainingSetup, objective: Prediction, batch: Batch, survey: Survey | None
) -> None:
    """Makes ready for the first batch of a call. `survey` is None if it may be out of date."""
    is_scoring = isinstance(objective, Scoring)
    if isinstance(objective, Scoring) and not (
        survey and _outputs_are_known(objective, survey, batch)
    ):
        watch_again(setup, objective)
    if not (survey and objective in survey.prepared and objective in setup.inspected):
        step = "test_step" if is_scoring else "predict_step"
        if not (setup.owner.own(step) and lazy_layers.is_lazy(setup.module)):
            inspect(setup, setup.runner, objective, batch)
    if survey is None:
        setup.runner.refresh()
    else:
        survey.prepared.add(objective)
        setup.runner.review(survey, EVALUATION if is_scoring else PREDICTION)


def doubt_teachers(setup: TrainingSetup) -> bool:
    """Has the next batch show again which parts get no gradient. Returns whether any got none."""
    doubted = [objective for objective in setup.inspected if objective.facts.teachers]
    for objective in doubted:
        del setup.inspected[objective]
    return bool(doubted)


def read_marks(setup: TrainingSetup, trainer: Trainer, objective: Scoring, batch: Batch) -> None:
    """Lets PopTorch's marks inside `forward` stand for `pipeline` and `recompute`, if not given."""
    is_open = [name for name in ("pipeline", "recompute") if setup.arguments[name] is None]
    if is_open and not trainer.has_read_marks and poptorch_marks.may_have_marks(setup.module):
        found = poptorch_marks.observe(trainer.runner, objective, batch)
        plan = dataclasses.replace(trainer.planner.requested, **{n: found[n] for n in is_open})
        trainer.planner.requested = with_replicas(plan, setup.arguments["replicas"])
    trainer.has_read_marks = True


def _require_trainable(trainer: Trainer) -> None:
    if not any(w.requires_grad for g in trainer.optimizer.param_groups for w in g["params"]):
        raise ValueError("No parameter is trainable. Call model.unfreeze() on some of them.")


def prepare_update(
    setup: TrainingSetup,
    trainer: Trainer,
    objective: Scoring,
    batch: Batch,
    survey: Survey | None = None,
) -> None:
    """Makes ready for an update on `batch`. Call it whenever the user's code may have run."""
    is_ready = survey and objective in survey.prepared and objective in setup.inspected
    if is_ready and trainer.has_settled_plan:
        setup.rate.follow_assignment()
        trainer.runner.review(survey, TRAINING)
        _require_trainable(trainer)
        return
    setup.follow_changes()
    # Marks inside `forward` may yet move the step to other processes, where it cannot be watched.
    has_marks = not trainer.has_read_marks and poptorch_marks.may_have_marks(setup.module)
    inspect(setup, trainer.runner, objective, batch, is_run=not has_marks)
    read_marks(setup, trainer, objective, batch)
    _require_trainable(trainer)
    if objective is setup.training:
        setup.loss_terms = list(objective.count([batch], trainer.runner.plan.device))
    trainer.replan(batch, objective)
    if survey:
        survey.prepared.add(objective)
        trainer.runner.review(survey)
