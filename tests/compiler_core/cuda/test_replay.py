"""Passes that are replayed as CUDA graphs, against the same passes run eagerly."""

import collections
import contextlib
import copy
import functools
import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import ipukeras as ik
from benchmarks.families import FAMILIES, ROWS
from ipukeras.callbacks import LambdaCallback
from ipukeras.compiler_core.cuda import capture_checks, replayer, states
from ipukeras.compiler_core.jit import cost
from tests.support.gpus import (
    assert_no_capture_is_under_way,
    counted_graphs,
    counted_launches,
    counted_waits,
)
from tests.support.training import assert_same, compiled, fit, mlp, normed, notices, table

pytestmark = pytest.mark.gpu
pays = pytest.mark.usefixtures("always_pays")
ROUNDING = 1e-4


@pytest.fixture(autouse=True)
def repeatable_kernels(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def adam(parameters):
    """With a smaller epsilon it would blow up gradients that are all rounding."""
    return torch.optim.AdamW(parameters, 1e-3, eps=1e-3)


def both(module, run, loss="crossentropy", optimizer=adam, kind=ik.Model, **options):
    """Requires the same of "auto" as of an eager run. Returns its counts and its notices."""
    ends = []
    for jit_compile in (False, "auto"):
        torch.manual_seed(0)
        model = kind(copy.deepcopy(module))
        model.compile(optimizer, loss, jit_compile=jit_compile, device="cuda", seed=0, **options)
        with counted_graphs() as counts, notices() as said:
            ends.append((run(model), model.module.state_dict()))
    torch.testing.assert_close(*ends, atol=ROUNDING, rtol=ROUNDING, equal_nan=True)
    return counts, [line for line in said if not line.startswith("replaying")]


def fitting(*data, **options):
    data = data or table(42)
    return lambda model: fit(model, *data, **{"batch_size": 4, "epochs": 3} | options)


def an_mlp():
    layers = nn.Linear(784, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)
    return nn.Sequential(*layers), [table(32, 784, 10) for _ in range(20)], "crossentropy"


def a_resnet():
    from torchvision.models import resnet18

    batches = [(torch.rand(4, 3, 32, 32), torch.randint(10, (4,))) for _ in range(20)]
    return resnet18(num_classes=10), batches, "crossentropy"


def a_bert(lengths=(8, 12, 16, 20) * 5):
    from transformers import BertConfig, BertForSequenceClassification

    def batch(length):
        mask = (torch.arange(length) < torch.tensor([[length], [3], [5], [length - 1]])).long()
        ids = torch.randint(10, 99, mask.shape) * mask
        return {"input_ids": ids, "attention_mask": mask, "labels": torch.randint(7, (4,))}

    sizes = {"hidden_size": 96, "intermediate_size": 32, "num_hidden_layers": 2}
    module = BertForSequenceClassification(BertConfig(vocab_size=99, num_labels=7, **sizes))
    return module, list(map(batch, lengths)), None


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", adam], ids=["adamw", "sgd", "an object"])
@pytest.mark.parametrize("case", [an_mlp, a_bert, a_resnet])
def test_a_default_run_makes_few_launches_and_waits_from_its_third_epoch(case, optimizer):
    (module, batches, loss), stack, found = case(), contextlib.ExitStack(), []
    model = ik.Model(module)
    model.compile(optimizer, loss, ["accuracy"])

    def begin(epoch, _):
        if epoch == 2:
            found[:] = stack.enter_context(counted_launches()), stack.enter_context(counted_waits())

    def end(epoch, _):
        stack.close()
        model.stop_training = epoch == 2

    counter = LambdaCallback(on_epoch_begin=begin, on_epoch_end=end)
    model.fit(DataLoader(batches, None), epochs=3000 // len(batches), callbacks=[counter])
    launches, waits = found
    assert launches.count("replay") == len(batches)
    assert len(launches) <= 20 * len(batches), collections.Counter(launches)
    assert 0 < len(waits) <= 0.5 * len(batches), sorted(set(waits))


def test_a_short_run_is_not_worth_reading_the_guards():
    counts, said = both(mlp(), fitting())
    assert not counts and not said


def test_data_without_a_length_is_replayed_once_its_first_epoch_shows_that():
    batches, model = (
        [table(4) for _ in range(10)],
        compiled(mlp(), jit_compile="auto", device="cuda"),
    )
    stop = LambdaCallback(on_epoch_end=lambda n, _: setattr(model, "stop_training", n == 1))
    with counted_graphs() as counts:
        fit(model, lambda: iter(batches), epochs=300, callbacks=[stop])
    assert counts["replays"] >= 8


@pays
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "constants"])
def test_each_family_is_replayed_and_learns_the_same(name):
    case = FAMILIES[name]()
    held_out = case.x if case.y is None else (case.x, case.y)
    run = fitting(case.x, case.y, batch_size=ROWS, epochs=6, validation_data=held_out)
    counts, said = both(case.module, run, case.loss, clip_norm=1.0)
    assert counts["replays"] == 8 and not said


@pays
@pytest.mark.parametrize(
    "options",
    [
        {"micro_batch_size": 2},
        {"recompute": ["1"]},
        {"precision": "mixed_float16"},
        {"precision": "mixed_bfloat16"},
        {"precision": "bfloat16"},
        {"loss_scaling": 64.0, "clip_norm": 0.1},
        {"learning_rate": lambda n: 0.1 / (1 + n)},
        {"optimizer": "adagrad"},
        {"loss": lambda output, target: F.cross_entropy(output, target)},
        {"metrics": ["accuracy", "auc", lambda output, target: output.std()]},
    ],
    ids=lambda options: f"{next(iter(options))}={str(next(iter(options.values())))[:14]}",
)
def test_each_option_is_replayed_and_learns_the_same(options):
    counts, said = both(nn.Sequential(nn.Dropout(0.2), normed()), fitting(), **options)
    assert counts["replays"] >= 28 and not said


@pays
def test_one_reading_of_the_guards_serves_every_length(monkeypatch):
    readings, read = [], states.Use.read
    monkeypatch.setattr(states.Use, "read", lambda *given: readings.append(1) or read(*given))
    module, batches, _ = a_bert(range(6, 18))
    counts, _ = both(module, fitting(DataLoader(batches, None), batch_size=None), None)
    assert len(readings) == 1 and counts["captures"] == 1 + len(batches)


class ByLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.short, self.long = nn.Linear(2, 3), 1.0, 2.0

    def forward(self, x):
        return self.head(x.mean(1)) * (self.long if x.shape[1] > 5 else self.short)


@pays
def test_a_length_that_takes_another_path_has_its_own_guards():
    batches = [(torch.randn(4, length, 2), torch.randint(3, (4,))) for length in (3, 4, 7, 8) * 3]

    def run(model):
        change = LambdaCallback(
            on_epoch_end=lambda n, _: n == 1 and vars(model.module).update(long=5)
        )
        return fit(model, DataLoader(batches, None), epochs=4, callbacks=[change])

    assert both(ByLength(), run)[0]["replays"] > 30


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.drop, self.factor = normed(), nn.Dropout(0.1), 1.0
        self.shift = torch.zeros(3, device="cuda")

    def forward(self, x):
        return self.body(self.drop(x)) * self.factor + self.shift


def replace_data(module):
    module.body[0].weight.data = module.body[0].weight.data / 2


CHANGES = {
    "a number": lambda m: vars(m).update(factor=2.0),
    "dropout": lambda m: setattr(m.drop, "p", 0.5),
    "a mode": lambda m: m.body[1].eval(),
    "a tensor's values": lambda m: m.shift.add_(torch.arange(3, device="cuda")),
    "a tensor": lambda m: vars(m).update(shift=torch.arange(3.0, device="cuda")),
    "a weight's memory": replace_data,
    "a frozen weight": lambda m: m.body[0].weight.requires_grad_(False),
    "a layer": lambda m: m.body.__setitem__(2, nn.ReLU()),
}


@pays
@pytest.mark.parametrize("by", ["a callback", "the data"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed_at_once_and_replayed_again(change, by):
    batches = [table(4) for _ in range(45)]

    def run(model):
        def act(number, where):
            return number == 22 and by == where and CHANGES[change](model.module)

        def data():
            for number, batch in enumerate(batches):
                act(number, "the data")
                yield batch

        hook = LambdaCallback(on_train_batch_begin=lambda n, _: act(n, "a callback"))
        return fit(model, data(), callbacks=[hook] * (by == "a callback"))

    assert both(Scaled(), run)[0]["replays"] >= 40


@pays
def test_a_hook_that_is_added_later_runs_for_every_batch():
    def run(model):
        calls, layer = [], model.module[0]
        add = LambdaCallback(
            on_epoch_end=lambda n, _: n or layer.register_forward_hook(lambda *_: calls.append(1))
        )
        fitting(callbacks=[add])(model)
        assert len(calls) == 22

    counts, said = both(mlp(), run)
    assert counts["replays"] and said == ["the training step stays eager: 0 has a hook"]


@pays
def test_a_global_hook_that_is_added_later_takes_effect():
    def run(model):
        with contextlib.ExitStack() as stack:

            def add(epoch, _):
                register = nn.modules.module.register_module_forward_hook
                return epoch or stack.enter_context(register(lambda layer, x, y: y / 2))

            return fitting(callbacks=[LambdaCallback(on_epoch_end=add)])(model)

    assert both(mlp(), run)[0]["replays"]


@pays
def test_a_new_tensor_at_each_step_causes_few_captures():
    def run(model):
        kept = []

        def renew(*_):
            kept.append(torch.full((3,), float(len(kept)), device="cuda"))
            model.module.shift = kept[-1]

        return fitting(epochs=8, callbacks=[LambdaCallback(on_train_batch_begin=renew)])(model)

    assert both(Scaled(), run)[0]["captures"] <= 7


class Odd(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.body, self.work, self.calls, self.on_host = normed(), work, 0, torch.ones(())

    def forward(self, x):
        return self.work(self, self.body(x))


def counts_its_calls(module, y):
    module.calls += 1
    return y * (1 + module.calls / 10)


def when_captured(module, y):
    return (
        y if torch.compiler.is_compiling() else y * (1 + torch.cuda.is_current_stream_capturing())
    )


def assigns_data(module, y):
    weight = module.body[0].weight
    weight.data = torch.renorm(weight.data, 2, 0, 0.5)
    return y


def writes_beside_the_buffers(module, y):
    module.body[0].weight.data.mul_(0.99)
    return y


@functools.lru_cache(maxsize=1)
def positions(count):
    return torch.arange(count, device="cuda") / count


@torch.library.custom_op("tests::one", mutates_args=())
def opaque_one(like: torch.Tensor) -> torch.Tensor:
    return torch.ones_like(like)


opaque_one.register_fake(torch.empty_like)
UNFIT = {
    "assigns to a tensor's .data": assigns_data,
    "not a buffer": writes_beside_the_buffers,
    "keeps a tensor": lambda _, y: y + positions(3) + positions(1),
    "operator tests::one": lambda _, y: y * opaque_one(y.detach()),
    "reads a tensor on the host": lambda module, y: y * module.on_host.long().view(1).tolist()[0],
    "depend on the data": lambda _, y: y / y.abs().max().item(),
    "changes calls": counts_its_calls,
    "stays eager": lambda _, y: y + (y * random.random()).detach() * 0,
    "random numbers on the host": lambda _, y: y * torch.rand(()),
    "between the host and the GPU": lambda _, y: y * torch.tensor([1.0, 2, 3], device=y.device),
    "a tensor on the host": lambda module, y: y * module.on_host,
    "differs from the eager pass": when_captured,
}


@pays
@pytest.mark.parametrize("reason", UNFIT)
def test_what_no_graph_can_do_goes_on_eagerly_and_says_why(reason):
    counts, said = both(Odd(UNFIT[reason]), fitting(*table(40)))
    assert counts["replays"] == ("differs" in reason)
    assert len(said) == 1 and reason in said[0] and "eager" in said[0]


class Restoring(nn.Module):
    """Changes things for a while, and in between does what no graph can."""

    def __init__(self):
        super().__init__()
        self.body, self.factor = normed(), 1
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        weight, norm = self.body[0].weight, self.body[1]
        data, was_training = weight.data, norm.training
        weight.data, self.factor = data.sign(), 2 * self.factor
        norm.eval()
        with torch.no_grad():
            first = self.body(x)[:, [1, 0, 2]] * self.factor
        weight.data, self.factor = data, self.factor // 2
        norm.train(was_training)
        self.total.add_(first.mean(0) / 100)
        return self.body(x) * self.factor + self.total


@pays
def test_a_capture_that_stops_halfway_leaves_nothing_changed():
    counts, said = both(Restoring(), fitting())
    assert counts["captures"] and "without a CUDA graph" in said[0]


@pays
def test_a_buffer_with_a_stride_of_zero_is_changed_once():
    def adds_up(module, y):
        module.total.add_(y.detach().mean(0) / 100)
        return y + module.total

    def run(model):
        total = torch.zeros(3, device="cuda").as_strided((1, 3), (0, 1))
        model.module.register_buffer("total", total)
        return fitting()(model)

    assert both(Odd(adds_up), run)[0]["replays"] >= 28


@pays
@pytest.mark.parametrize("kind", ["sparse", "inference"])
def test_a_module_with_a_special_buffer_goes_on_eagerly(kind):
    def run(model):
        with torch.inference_mode(kind == "inference"):
            table = (torch.eye(3).to_sparse() if kind == "sparse" else torch.eye(3)).cuda()
        model.module.register_buffer("table", table, persistent=False)
        return fitting()(model)

    counts, said = both(mlp(), run)
    assert not counts and kind in said[0]


@pays
def test_class_and_sample_weights_are_replayed():
    for weights in ({"class_weight": {0: 2.0, 2: 0.5}}, {"sample_weight": torch.rand(42)}):
        assert both(mlp(), fitting(**weights))[0]["replays"] >= 28


@pays
def test_a_replay_that_does_nothing_is_noticed(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    assert "differs from the eager pass" in both(normed(), fitting())[1][0]


@pays
def test_a_capture_that_cuda_refuses_harms_nothing(monkeypatch):
    monkeypatch.setattr(capture_checks, "_refusing_waits", lambda: contextlib.nullcontext)
    module = nn.Sequential(nn.Dropout(0.2), Odd(UNFIT["between the host and the GPU"]))
    assert "without a CUDA graph" in both(module, fitting())[1][0]
    assert_no_capture_is_under_way()


@pays
def test_a_result_that_keeps_its_history_is_named_and_later_no_obstacle():
    model = compiled(mlp(), device="cuda", jit_compile="auto")
    kept = [model.module(torch.randn(2, 5, device="cuda"))]
    for replays in (False, True):
        with counted_graphs() as counts, notices() as said:
            fitting()(model)
        assert bool(counts) == replays != ("computed from 0.weight is still alive" in said[0])
        kept.clear()


def test_a_text_model_that_keeps_the_gpu_busy_is_left_eager():
    large = {"calls": 300, "flops": 2e12, "traffic": 2e10}
    assert cost.Work(**large, has_tokens=True).saved_by_replay(False) == 0
    assert cost.Work(**large).saved_by_replay(False) > 0


@pays
def test_a_dropped_model_takes_its_graphs_with_it():
    module, batch = wide(), table(8192)
    model = compiled(module, device="cuda", jit_compile="auto")
    for _ in range(5):
        model.train_on_batch(*batch)
    pool = weakref.ref(model._state.setup.runner._replayer.pool)
    del model
    gc.collect()
    assert pool() is None


@pays
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_module_is_replayed_on_each_gpu_that_it_moves_to():
    module, models = mlp(), []
    for device in ("cuda:0", "cuda:1"):
        models.append(compiled(module, device=device, jit_compile="auto"))
        with counted_graphs() as counts:
            fitting()(models[-1])
        assert counts["replays"] >= 28


def test_arrays_on_the_gpu_cause_no_waits():
    model, data = compiled(mlp(), "adam", device="cuda"), [each.cuda() for each in table(400)]
    with counted_waits() as waits:
        fit(model, *data, batch_size=4, shuffle=True, steps_per_epoch=100)
    assert len(waits) <= 0.35 * 100, sorted(set(waits))


def test_an_optimizer_may_count_some_steps_on_the_gpu_and_others_on_the_host():
    def run(model):
        fitting(epochs=1)(model)
        state = model.optimizer.state[model.module[0].weight]
        state["step"] = state["step"].cuda()
        version = model.module[0].weight._version
        fitting(epochs=1)(model)
        assert model.module[0].weight._version > version
        assert {int(each["step"]) for each in model.optimizer.state.values()} == {22}

    both(mlp(), run)


class Keeps(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.kept = mlp(), []

    def forward(self, x):
        y = self.body(x)
        if not self.training:
            self.kept.append(y)
        return y


@pays
def test_no_replay_overwrites_a_tensor_that_an_eager_pass_has_kept():
    def run(model):
        fitting(epochs=4, validation_data=table(8))(model)
        return model.module.kept

    assert both(Keeps(), run)[0]["replays"] > 20


class Remembering(torch.optim.SGD):
    """Keeps the gradient itself for the next step."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            weight.data -= 0.1 * (weight.grad + state.get("last", 0))
            state["last"] = weight.grad


@pays
def test_no_replay_overwrites_a_gradient_that_an_optimizer_has_kept():
    assert both(mlp(), fitting(), optimizer=Remembering)[0]["replays"] > 20


@pays
def test_evaluate_predict_and_the_one_batch_forms_are_replayed():
    x, y = table(42)

    def run(model):
        found = [model.evaluate(x, y, 4, verbose=0), model.predict(x, 4, verbose=0)]
        for _ in range(10):
            found += [model.train_on_batch(x, y), model.test_on_batch(x, y)]
            found += [model.predict_on_batch(x)]
        return found

    counts, said = both(normed(), run, metrics=["accuracy"])
    assert counts["replays"] >= 5 * 7 and not said


@pays
def test_evaluation_and_prediction_seldom_wait():
    model, (x, y) = compiled(mlp(), metrics=["accuracy"], device="cuda"), table(400)
    with counted_waits() as waits:
        model.evaluate(x, y, 4, verbose=0)
        model.predict(x, 4, verbose=0)
    assert 0 < len(waits) <= 0.3 * 200, sorted(set(waits))


class Adversaries(ik.Model):
    def train_step(self, x):
        maker, judge, noise = self.module["maker"], self.module["judge"], torch.randn_like(x)
        self.minimize(
            lambda d: (judge(maker(d[1]).detach()) - judge(d[0])).mean(), (x, noise), "judge"
        )
        return {
            "made": self.minimize(lambda z: -judge(maker(z.mul_(2))).mean(), noise, "maker")
            + noise.sum()
        }


@pays
def test_a_step_of_ones_own_is_replayed():
    module = nn.ModuleDict({"maker": normed(5, 5), "judge": mlp(5, 1)})
    optimizers, run = {"maker": adam, "judge": adam}, fitting(table(40)[0])
    counts, said = both(module, run, None, optimizers, Adversaries)
    assert counts["replays"] >= 2 * 27 and not said


@pays
@pytest.mark.parametrize("wrong", ["labels", "input_ids"])
def test_a_bad_number_in_a_replayed_batch_is_named_and_costs_no_weight(wrong):
    module, batches, _ = a_bert([8] * 12)
    good = DataLoader(batches[:9], None)
    batches[9][wrong][-1] = 500
    models = [
        compiled(copy.deepcopy(module), adam, None, seed=0, device="cuda", jit_compile="auto")
        for _ in "ab"
    ]
    with counted_graphs() as counts, pytest.raises(IndexError, match="got 500, but takes 0 to"):
        fit(models[0], DataLoader(batches, None))
    fit(models[1], good)
    assert counts["replays"] > 6
    assert_same(models[0].module, models[1].module, ROUNDING)


@pays
@pytest.mark.parametrize("case", [an_mlp, a_bert, a_resnet])
def test_a_replayed_run_resumes(case, tmp_path):
    module, batches, loss = case()

    def run(folder, stops_at=None):
        def data():
            for number, batch in enumerate(batches):
                if (len(epochs), number) == stops_at:
                    raise OSError("power cut")
                yield batch

        model, epochs = (
            compiled(copy.deepcopy(module), adam, loss, seed=0, device="cuda", jit_compile="auto"),
            [],
        )
        count = LambdaCallback(on_epoch_end=lambda *_: epochs.append(1))
        history = fit(
            model, data, epochs=2, callbacks=[count, ik.callbacks.BackupAndRestore(folder, 7)]
        )
        return history, model.module.state_dict()

    with pytest.raises(OSError, match="power cut"):
        run(tmp_path / "broken", (1, 10))
    with counted_graphs() as counts:
        resumed = run(tmp_path / "broken")
    assert counts["replays"]
    torch.testing.assert_close(resumed, run(tmp_path / "whole"), atol=ROUNDING, rtol=ROUNDING)


def wide():
    """So wide that cuBLAS's workspace, 32 MiB on an H100, counts little."""
    return nn.Sequential(nn.Linear(5, 4096), nn.Tanh(), nn.Linear(4096, 3))


@pays
def test_graphs_of_many_shapes_and_eager_passes_share_their_memory_and_give_it_back():
    batches, peaks = [table(rows) for rows in (8192, 8192, 8000, 7000, 8192, 7500)], []
    for jit_compile in (False, "auto"):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before, model = (
            torch.cuda.memory_reserved(),
            compiled(wide(), device="cuda", jit_compile=jit_compile),
        )
        with counted_graphs() as counts:
            fit(
                model,
                DataLoader(batches, None),
                epochs=3,
                validation_data=table(6000),
                validation_batch_size=6000,
            )
        peaks.append(torch.cuda.max_memory_reserved() - before)
    assert counts["captures"] >= 5 and peaks[1] < 1.15 * peaks[0]
    assert torch.cuda.memory_reserved() - before < peaks[1] / 4


@pays
@pytest.mark.parametrize("is_foreseen", [True, False])
def test_graphs_leave_room_for_the_scripts_own_work(is_foreseen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**10, 2**33))
    if not is_foreseen:
        monkeypatch.setattr(replayer, "has_room_for_pool", lambda device: True)
    counts, said = both(mlp(), fitting())
    assert not counts["replays"] and bool(counts["captures"]) != is_foreseen
    assert is_foreseen or "too much of the GPU's memory" in said[0]


@pays
def test_an_eager_pass_that_runs_out_of_memory_beside_the_graphs_is_done_again_without(monkeypatch):
    def run(model):
        runner, forward = model._state.setup.runner, F.linear

        def linear(x, weight, bias):
            if x.shape == (2, 7) and not torch.compiler.is_compiling() and runner._replayer.pool:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return forward(x, weight, bias)

        with monkeypatch.context() as patch:
            patch.setattr(F, "linear", linear)
            return fitting()(model)

    counts, said = both(normed(), run)
    assert counts["replays"] == 8 and "has run out of memory" in said[0]
