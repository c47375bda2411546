"""Decides, by trials, how the parts of a batch add up to its loss, and runs them so."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ipukeras import integrations
from ipukeras.compiler_core import LocalRunner, Report, Runner, listed, log, say, trees
from ipukeras.data import Batch
from ipukeras.data.shares import Share, Split
from ipukeras.scoring.function_loss import FunctionLoss
from ipukeras.scoring.objectives import Scoring
from ipukeras.scoring.reductions import ROWS, SUM, Reduction
from ipukeras.splitting.gradient_cache import GradientCache
from ipukeras.splitting.seam import Call
from ipukeras.splitting.trial import Trial

_FEW_ROWS, _MOST_ROWS = 9, 33  # of a trial, which should need no more memory than a micro-batch
_MOST_ROUNDS = 6  # of trials on one batch
_SPLIT = "The batch is to be split, by micro_batch_size, memory_limit, replicas or pipeline, but"
_FAILED_TRIAL = (
    "This was a trial on a copy of the module, to see how the loss adds up over parts of a batch. "
    "A named loss, or one with loss_denominators, needs none."
)

Counts = list[dict[Reduction, Tensor]]  # for each loss, each candidate's count of every row


def _fractions(counts: Tensor) -> Tensor:
    counts = counts.double().cpu()
    return (counts / counts.sum()).nan_to_num(0, 0, 0)


def _twins_at_the_ends(batch: Batch) -> Tensor:
    """Returns an order with two rows of one label far apart, since some losses need a pair."""
    order = torch.zeros(batch.rows)
    for leaf in trees.leaves((batch.y, batch.x)):
        if isinstance(leaf, Tensor) and leaf.shape == order.shape and not leaf.is_floating_point():
            twins = (leaf == leaf.long().mode().values).nonzero()[:, 0].tolist()
            order[twins[0]], order[twins[-1]] = -1, 1
            break
    return order


def _spread_over(batch: Batch, order: Tensor, count: int) -> Batch:
    rows = order.argsort(stable=True)[torch.linspace(0, len(order) - 1, count).round().long()]
    return trees.select_rows(trees.take_rows(batch, 0, batch.rows), rows.tolist())


def _row_counts(candidates: list[list[Reduction]], objective: Scoring, batch: Batch) -> Counts:
    """Returns what each row adds to the denominator, under each candidate that can apply."""
    found = []
    for (_, loss, y), of_loss in zip(objective.opaque_heads(batch), candidates, strict=False):
        possible = loss.candidates(batch.x, y)
        found.append({each: each.of_rows(batch.x, y).cpu() for each in of_loss if each in possible})
    return found


class Splitter:
    """Splits one objective's batches. A trial that finds rows coupled stands for good.

    Any other is repeated: now and then, and on a batch that can tell the candidates apart.
    """

    def __init__(self, objective: Scoring) -> None:
        self.objective = objective
        self.cache: GradientCache | None = None
        self.is_due = True
        self._batches = 0  # that needed an answer
        self._candidates: list[list[Reduction]] = []  # all that fit each loss, the best first
        self._spread = 0.0  # the greatest difference between candidates that a trial has been given
        self._is_coupled = False

    def train(self, runner: Runner, batch: Batch) -> tuple[Report, list[Batch]]:
        """Makes an update. Returns the report, and the parts that its outputs belong to."""
        parts, runner.objective = self._split(runner, batch), self.objective
        if self.cache and self._needs_cache(parts):
            return self.cache.train(runner, batch, parts), [batch]
        return runner.train(parts), parts

    def split_shares(self, runner: Runner, share: Share, kind: str) -> Split | None:
        """Splits a batch on the replicas. Returns None if it must be whole, as for a trial."""
        if not self.objective.opaque_losses:
            return share.split(runner, self.objective, kind)
        if self._is_coupled:
            share.source.read_for_all()
        if self._is_coupled or self._is_trial_due:
            return None
        note = functools.partial(_row_counts, self._candidates)
        if (split := share.split(runner, self.objective, kind, note)) is None:
            return None
        try:
            counts = trees.map_leaves(lambda *t: torch.cat(t), *(p.notes for p in split.parts))
        except ValueError:  # the shares differ in their structure
            return None
        if self._widest_gap(counts)[0] > self._tolerance:
            return None
        self._batches += 1
        return split

    @property
    def _is_trial_due(self) -> bool:
        return self.is_due or (self._batches > 2 and math.log(self._batches, 4).is_integer())

    @property
    def _tolerance(self) -> float:
        return 4 * self._spread + 1e-6

    def infer(self, runner: Runner, batch: Batch, kind: str) -> tuple[Report, list[Batch]]:
        parts = self._split(runner, batch)
        if self.cache and self._needs_cache(parts):
            return self.cache.infer(runner, batch, parts, kind), [batch]
        return runner.infer(parts, self.objective, kind), parts

    def gradients(self, runner: LocalRunner, batch: Batch) -> dict[str, Tensor]:
        parts, runner.objective = runner.plan.split(batch), self.objective
        if self.cache and self._needs_cache(parts):
            return self.cache.gradients(runner, batch, parts)
        return runner.gradients(parts)

    def _split(self, runner: Runner, batch: Batch) -> list[Batch]:
        parts = runner.plan.split(batch)
        if not (self.objective.has_opaque_loss and self.objective.opaque_losses):
            return parts
        # A function that cannot be given the sample weights is called on each row.
        is_by_row = batch.weight is not None and not self.objective.computed
        plain = batch._replace(weight=None) if is_by_row else batch
        if batch.rows > 1 and not self._is_coupled:
            if len(parts) > 1 or is_by_row:
                self._keep_track(runner, plain, parts[0].rows)
            elif not self._candidates:
                self._weigh_for_the_logs(runner, plain)
        if self._is_coupled and is_by_row:
            raise ValueError(
                "The loss compares rows with each other, so sample or class weights have no loss "
                "of a single row to multiply. Override compute_loss, which is given the weights."
            )
        if self._needs_cache(parts) and self.cache is None:
            self._find_seam(runner, plain, parts[0].rows)
        return parts

    def _needs_cache(self, parts: list[Batch]) -> bool:
        """Caching is exact for any loss, so it also serves while the trials prove nothing."""
        is_unproven = self.is_due and bool(self.objective.opaque_losses)
        return len(parts) > 1 and (self._is_coupled or is_unproven)

    def _keep_track(self, runner: Runner, batch: Batch, size: int) -> None:
        is_due, self._batches = self._is_trial_due, self._batches + 1
        if is_due:
            self._measure(runner, batch, size)
        elif (spread := self._disagreement(batch)[0]) > self._tolerance:
            self._measure(runner, batch, size, afresh=spread == math.inf)

    def _weigh_for_the_logs(self, runner: Runner, batch: Batch) -> None:
        """Ignored labels in the target do not prove that the loss is a mean over the others."""
        heads = self.objective.opaque_heads(batch)
        guesses = [(loss.guess(y), y) for _, loss, y in heads if not loss.is_mean_over_labels]
        counts = (guess.of_rows(batch.x, y) for guess, y in guesses if guess.leaf >= 0)
        if any(len(each.unique()) > 1 for each in counts):
            with log.tolerating("the logs cannot weigh the batches by their labels"):
                self._measure(runner, batch, 1, rounds=1)
            self.is_due = True

    def _disagreement(self, batch: Batch) -> tuple[float, Tensor]:
        """Returns how far two candidates differ on this batch, and an order for its rows."""
        size, gaps = self._widest_gap(_row_counts(self._candidates, self.objective, batch))
        return size, _twins_at_the_ends(batch) if gaps is None else gaps

    def _widest_gap(self, counts: Counts) -> tuple[float, Tensor | None]:
        """Returns how far a candidate strays from the best, and by how much on each row."""
        widest, widest_gaps = 0.0, None
        for candidates, of_loss in zip(self._candidates, counts, strict=False):
            if candidates[0] not in of_loss:  # the batches have another structure now
                return math.inf, widest_gaps
            best = _fractions(of_loss[candidates[0]])
            for gaps in (_fractions(each) - best for each in of_loss.values()):
                if (size := gaps.abs().sum().item()) > widest:
                    widest, widest_gaps = size, gaps
        return widest, widest_gaps

    def _trials(self, runner: Runner, batch: Batch, size: int, order: Tensor) -> Iterator[Trial]:
        """Yields a trial for each way of dealing out random numbers, if the loss runs at all."""
        rows = min(batch.rows, 2 * size + 1, max(size, _FEW_ROWS), _MOST_ROWS)
        module = self.objective.module
        cuts = [(lambda: _spread_over(batch, order, rows), max((rows - 1) // 2, 1))]
        if size < batch.rows:  # some losses need whole micro-batches, in their order
            cuts.append((lambda: trees.take_rows(batch, 0, 2 * size), size))
        can_replay = integrations.adapter_for(module).draws_from_torch
        modes = (True, False) if module.training and can_replay else (False,)
        for take, cut in cuts:
            usable: list[Trial] = []
            for trains in modes:
                with log.tolerating("the loss fails on the rows of a trial"):
                    trial = Trial(runner, self.objective, take(), cut, trains, folds=False)
                    usable += [trial] if trial.samples else []
                    # Python's and NumPy's numbers cannot be dealt out, and often stop in eval mode.
                    if not trial.draws_on_host:
                        break
            if usable:
                best = min(usable, key=lambda each: each.draws_on_host)
                yield best
                if best.has_met_views:
                    yield best.with_folds()
                return
        # The module may need just a micro-batch's rows. If a copy fails on those too, nothing is
        # known. A single row would hide that a function holds rows beside its data.
        rows = 2 if size == 1 and isinstance(self.objective, FunctionLoss) else size
        try:
            part = trees.take_rows(batch, 0, min(rows, batch.rows))
            Trial(runner, self.objective, part, 1, module.training, False).samples  # noqa: B018
        except Exception as error:
            error.add_note(_FAILED_TRIAL)
            raise

    def _measure(
        self,
        runner: Runner,
        batch: Batch,
        size: int,
        afresh: bool = True,
        rounds: int = _MOST_ROUNDS,
    ) -> None:
        heads, before = self.objective.opaque_heads(batch), self._candidates
        if afresh or not before:
            self._candidates = []
            for _, loss, y in heads:
                known = loss.candidates(batch.x, y)
                first = [loss.guess(y)] if loss.guess(y) in known else []
                self._candidates.append(list(dict.fromkeys([*first, *known])))
            counts = self._candidates[0][0].of_rows(batch.x, heads[0][2]).cpu()
            order = counts if len(counts.unique()) > 1 else _twins_at_the_ends(batch)
        else:
            order = self._disagreement(batch)[1]
        self.is_due = False
        for done in range(rounds):
            count = sum(map(len, self._candidates))
            found = self._verdict(runner, batch, size, order)
            self._is_coupled = not all(found)
            self._candidates = [[ROWS] for _ in heads] if self._is_coupled else found
            self._spread, order = self._disagreement(batch)
            is_decided = self._spread < 1e-6 or sum(map(len, self._candidates)) == count
            if self._is_coupled or (is_decided and (done or not afresh)):
                break
            if is_decided:  # two parts may be alike by chance, so it takes another pair
                order = torch.arange(batch.rows).mul(1.618).frac()
        if [each[0] for each in before] != [each[0] for each in self._candidates]:
            self._tell_losses()
            runner.synchronise()
            runner.refresh()

    def _verdict(
        self, runner: Runner, batch: Batch, size: int, order: Tensor
    ) -> list[list[Reduction]]:
        """Returns the candidates that remain. If no trial runs, all do."""
        found = self._candidates
        for trial in self._trials(runner, batch, size, order):
            if not all(each[0] and math.isfinite(each[0].value) for each in trial.samples):
                self.is_due = True
                return self._candidates
            if all(found := self._fitting(trial)):
                self.is_due = any({ROWS, SUM} <= set(each) for each in found)  # it was zero
                break
        return found

    def _fitting(self, trial: Trial) -> list[list[Reduction]]:
        found, x = [], trial.batch.x
        heads = self.objective.opaque_heads(trial.batch)
        for (_, loss, y), candidates, samples in zip(
            heads, self._candidates, trial.samples, strict=True
        ):
            misfits = {}
            for candidate in candidates if loss.divides else [SUM]:
                rows = _fractions(candidate.of_rows(x, y))
                fractions = [rows[span.start : span.stop].sum().item() for span in trial.spans[1:]]
                misfits[candidate] = trial.misfit(
                    samples, [1, 1] if candidate == SUM else fractions
                )
            # Of those that only rounding tells apart, the likelier stays first.
            least = 3 * min(misfits.values()) + 0.03
            fitting = [candidate for candidate, misfit in misfits.items() if misfit <= 1]
            found.append(sorted(fitting, key=lambda candidate: misfits[candidate] > least))
        return found

    def _find_seam(self, runner: Runner, batch: Batch, size: int) -> None:
        reason = "no layer under it treats each row alone"
        for trial in self._trials(runner, batch, size, _twins_at_the_ends(batch)):
            if not (seam := trial.seam()):
                continue
            try:
                if trial.reads_early_draws(seam):
                    reason = "it reads random numbers that it has drawn for the layers' inputs"
                    continue
            except RuntimeError as error:
                reason = f"it fails on the layers' outputs alone ({str(error).splitlines()[0]})"
                continue
            self.cache = GradientCache(self.objective, seam)
            names = listed(list(dict.fromkeys(call.layer or "the module" for call in seam)))
            if self.objective.module.training:
                say(f"the loss needs the whole batch, so each part runs twice through {names}")
            return
        if self._is_coupled:
            raise ValueError(
                f"{_SPLIT} the loss of its parts does not add up to the whole's, and {reason}. "
                "Mix rows and draw such numbers in train_step, before minimize; define "
                "loss_denominators for the loss; or leave the batch whole."
            )

    def _tell_losses(self) -> None:
        for loss, candidates in zip(self.objective.opaque_losses, self._candidates, strict=False):
            loss.reduction = candidates[0]

    def state_dict(self) -> dict[str, Any]:
        seam = self.cache.seam if self.cache else []
        return {
            "counts": [self.is_due, self._batches, self._spread, self._is_coupled],
            "rivals": [list(map(list, candidates)) for candidates in self._candidates],
            "seam": [[call.layer, list(call.folds)] for call in seam],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_due, self._batches, self._spread, self._is_coupled = state["counts"]
        self._candidates = [
            [Reduction(*each) for each in candidates] for candidates in state["rivals"]
        ]
        seam = [Call(*call) for call in state["seam"]]
        self.cache = GradientCache(self.objective, seam) if seam else None
        self._tell_losses()
