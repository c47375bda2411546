"""What a user's own loop makes of a scenario. It uses nothing of ipukeras."""

import contextlib
import functools
import itertools
import warnings

import torch
from sklearn import metrics as sk
from torch import nn

from tests.generated import networks, scenarios
from tests.generated.scenarios import collate

SIDE_WEIGHT = 0.5


def state_of(run):
    """Every weight and buffer, also those that no state dict has."""
    both = nn.ModuleDict({"network": run.network, "loss": run.objective.state})
    state = dict(both.named_parameters()) | dict(both.named_buffers())
    if run.scenario.options["replicas"]:  # which go on with the first one's count
        state.pop("loss.rows", None)
    return state


@contextlib.contextmanager
def evaluating(*modules):
    flags = {layer: layer.training for module in modules for layer in module.modules()}
    nn.ModuleList(modules).eval()
    with torch.no_grad():
        yield
    for layer, flag in flags.items():
        layer.training = flag


def copied(state):
    return {name: each.detach().clone() for name, each in state.items()}


def as_list(output):
    if isinstance(output, torch.Tensor):
        return [output]
    return list(output.values() if isinstance(output, dict) else output)


def score(name, output, target):
    if name == "spread":
        return float(networks.spread(output, target))
    if name == "accuracy":
        return sk.accuracy_score(target, output.argmax(1))
    if name == "f1_score":
        return sk.f1_score(target, output.argmax(1), average="macro", zero_division=0)
    chances = output.softmax(1)
    with warnings.catch_warnings(action="ignore"):
        areas = [sk.roc_auc_score(target == n, chances[:, n]) for n in target.unique().tolist()]
    return sum(areas) / len(areas)


class Tally:
    def __init__(self, scenario, objective):
        self.scenario, self.objective, self.losses, self.pairs = scenario, objective, [], []

    def add(self, outputs, target, is_weighted=False):
        """Returns the batch's loss."""
        function, weights = self.objective, [1, SIDE_WEIGHT]
        if is_weighted:
            function = functools.partial(function.weighted, weights=scenarios.row_weights(target))
        loss = sum(w * function(o, target) for w, o in zip(weights, outputs, strict=False))
        self.losses.append((loss.item(), self.objective.count(target)))
        self.pairs.append((outputs[0].detach()[target != -100], target[target != -100]))
        return loss

    def logs(self):
        loss = sum(value * count for value, count in self.losses) / sum(n for _, n in self.losses)
        output, target = map(torch.cat, zip(*self.pairs, strict=True))
        return {"loss": loss} | {n: score(n, output, target) for n in self.scenario.metrics}


class PlainLoop:
    """`states` has the state before each update. `history` and `best` are as in Keras."""

    def __init__(self, scenario, network):
        self.scenario, self.network = scenario, network
        if "lazy" in scenario.blocks:
            with evaluating(network):
                network(collate(scenario.examples())[0])
        self.objective = networks.Objective(scenario.loss)
        self.optimizer = scenario.make_optimizer(network, self.objective)
        self.rates = [group["lr"] for group in self.optimizer.param_groups]
        self.states, self.history, self.validated = [], [], []
        self.cannot_train_on_one = "batch norm" in scenario.blocks and scenario.task != "tokens"
        self.first_updates = []  # of each epoch
        self.average, self.samples = {}, 0
        for epoch in range(scenario.epochs):
            self.run_epoch(epoch)
        self.last = copied(self.state)
        self.best = min(range(scenario.epochs), key=lambda epoch: self.history[epoch]["val_loss"])
        if "best weights" in scenario.callbacks:
            self.put(self.validated[self.best], saved_only=True)
        else:
            self.put(self.average)

    @property
    def state(self):
        return state_of(self)

    def put(self, values, saved_only=False):
        for name, tensor in self.state.items():
            if name in values and not (saved_only and name.endswith("calls")):
                tensor.data = values[name].clone()

    def batches(self, epoch):
        scenario = self.scenario
        rows, size = scenario.rows_in(epoch), scenario.batch_size
        starts = list(range(0, len(rows), size))
        if self.cannot_train_on_one and len(rows) % size == 1:
            starts.pop()
        for start, stop in itertools.pairwise([*starts, len(rows)]):
            if scenario.is_padded_at_once:
                yield tuple(each[start:stop] for each in collate(rows))
            else:
                yield collate(rows[start:stop])

    def micro_batches(self, x):
        size = self.scenario.options["micro_batch_size"] or len(x)
        starts = list(range(0, len(x), size))
        if self.cannot_train_on_one and len(x) > size and len(x) % size == 1:
            starts[-1:] = [len(x) - 2] if size > 2 else []
        return x.tensor_split(starts[1:])

    def set_rates(self, epoch):
        updates, schedule = len(self.states), self.scenario.schedule
        factor = {"constant": 1, "by epoch": 0.5**epoch}.get(schedule, 1 / (1 + 0.2 * updates))
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * factor

    def run_epoch(self, epoch):
        scenario, tally = self.scenario, Tally(self.scenario, self.objective)
        self.first_updates.append(len(self.states))
        if "pruning" in scenario.callbacks:
            scenarios.thin_out(self.network, epoch)
        for x, y in self.batches(epoch):
            self.set_rates(epoch)
            self.states.append(copied(self.state))
            self.optimizer.zero_grad()
            parts = [as_list(self.network(part)) for part in self.micro_batches(x)]
            outputs = [torch.cat(each) for each in zip(*parts, strict=True)]
            tally.add(outputs, y, scenario.form == "weighted").backward()
            if limit := scenario.options["clip_norm"]:
                nn.utils.clip_grad_norm_(self.state.values(), limit)
            self.optimizer.step()
            if "moving average" in scenario.callbacks:
                self.sample(0.3)
        if "mean" in scenario.callbacks:
            self.sample(1 / (self.samples + 1))
        trained = copied(self.state)
        self.put(self.average)
        self.validated.append(copied(self.state))
        held_out = {f"val_{name}": value for name, value in self.evaluate(5).items()}
        self.history.append(tally.logs() | held_out)
        self.put(trained)

    def sample(self, fraction):
        self.samples += 1
        for name, value in copied(self.state).items():
            earlier = self.average.get(name, value)
            if value.is_floating_point():
                is_averaged = earlier.shape == value.shape and not name.endswith("mask")
                self.average[name] = earlier.lerp(value, fraction) if is_averaged else value

    def evaluate(self, size):
        rows, tally = self.scenario.examples(is_held_out=True), Tally(self.scenario, self.objective)
        with evaluating(self.network, self.objective.state):
            for x, y in (collate(rows[n : n + size]) for n in range(0, len(rows), size)):
                tally.add(as_list(self.network(x)), y)
        return tally.logs()

    def predict(self, x):
        with evaluating(self.network):
            return as_list(self.network(x))
