"""`fit` is the user's own loop: no hidden pass, their own arguments, and no guess."""

import collections
import logging
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.optim import lr_scheduler

import ipukeras as ik
from ipukeras.compiler_core import torch_private
from tests.support.language_models import lora, padded, ragged, tiny
from tests.support.training import assert_same, compiled, fit, mlp, normed, plain_loop, sgd, table


@pytest.fixture
def calls_of(tmp_path):
    """Counts a module's calls in a file, which nothing can copy or take back."""
    file = os.open(tmp_path / "calls", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def watch(module):
        module.register_forward_pre_hook(
            lambda layer, _: os.write(file, b"%d " % id(layer)) and None
        )

        def count(of_copies=False):
            ids = (tmp_path / "calls").read_text().split()
            return sum((each == str(id(module))) != of_copies for each in ids)

        return count

    yield watch
    os.close(file)


@pytest.mark.parametrize("loss", ["crossentropy", nn.CrossEntropyLoss(), F.cross_entropy])
def test_by_default_nothing_runs_but_one_pass_for_each_batch(loss, calls_of):
    model, (x, y) = ik.Model(normed()), table(40)
    calls = calls_of(model.module)
    model.compile("adam", loss, ["accuracy", "auc"])
    fit(model, x, y, batch_size=8, epochs=2, validation_split=0.2)
    model.evaluate(x, y, batch_size=8, verbose=0)
    model.predict(x, batch_size=8, verbose=0)
    model.train_on_batch(x, y)
    assert (calls(), calls(of_copies=True)) == (2 * (4 + 1) + 5 + 5 + 1, 0)


def lazy_layers():
    return nn.Sequential(nn.LazyLinear(7), nn.LazyBatchNorm1d(), nn.Linear(7, 3))


@pytest.mark.parametrize("options", [{}, {"memory_limit": "1GiB"}, {"recompute": ["0"]}], ids=str)
@pytest.mark.parametrize("make", [normed, lazy_layers])
def test_the_module_runs_once_for_each_micro_batch(make, options, calls_of, tmp_path):
    module, (x, y) = make(), table(24)
    calls = calls_of(module)
    model = compiled(module, sgd, lambda o, t: F.cross_entropy(o, t), micro_batch_size=4, **options)
    model.plan(x, y)
    board = ik.callbacks.TensorBoard(tmp_path / "logs", histogram_freq=1, write_graph=True)
    fit(model, x, y, batch_size=12, epochs=2, callbacks=[board])
    assert calls() == 2 * 6 and calls(of_copies=True) > 0


@pytest.mark.parametrize("make", [tiny, lora, lambda: tiny("BertForMaskedLM")])
def test_a_language_model_runs_once_for_each_batch(make, calls_of, every_shortcut):
    module = make()
    calls = calls_of(module)
    fit(compiled(module, sgd, None, ["accuracy"], class_axis=-1), ragged(), batch_size=5)
    assert calls() == 2


@pytest.mark.parametrize("jit_compile", ["auto", False])
def test_an_eager_update_takes_a_short_way(jit_compile):
    source = str(Path(ik.__file__).parent)

    def calls(updates):
        found = collections.Counter()

        def note(frame, event, _):
            found[frame.f_code.co_filename] += event == "call"

        options = {"jit_compile": jit_compile, "steps_per_execution": updates}
        model, data = compiled(mlp(), "adam", "ce", ["accuracy"], **options), table(4 * updates)
        sys.setprofile(note)
        try:
            fit(model, *data, batch_size=4)
        finally:
            sys.setprofile(None)
        return collections.Counter({f: n for f, n in found.items() if f.startswith(source)})

    calls(10)  # which fills the caches
    more = calls(30) - calls(10)
    assert 20 < more.total() <= 20 * 100 and len(more) <= 15


def ranking(output, target):
    """It compares every row with every other, on purpose."""
    signs = (target.view(-1, 1) - target).sign()
    return F.softplus(-signs * (output - output.T)).mean() + (output[:, 0] - target).square().mean()


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 3}, {"jit_compile": True}], ids=str)
@pytest.mark.parametrize(
    ("loss", "is_matched"),
    [
        (lambda o, t: (o.squeeze(1) - t).square().mean(), False),
        (lambda o, t: F.mse_loss(o, t.unsqueeze(1)), False),
        (ranking, False),
        (lambda o, t: (o - t).square().mean(), True),
        (lambda o, t: F.l1_loss(o, t) + (o.flatten() - t.flatten()).square().mean(), True),
        (lambda o, t: F.binary_cross_entropy_with_logits(o, t), True),
    ],
)
def test_a_loss_gets_its_target_as_given_unless_that_would_broadcast(
    loss, is_matched, options, captures
):
    module, x, y = mlp(outputs=1), torch.randn(12, 5), torch.rand(12)
    target = y[:, None] if is_matched else y
    expected = plain_loop(module, sgd, lambda m, at: loss(m(x[at]), target[at]), 12, 6, 2)
    fit(compiled(module, sgd, loss, **options), x, y, batch_size=6, epochs=2)
    assert_same(module, expected)


@pytest.mark.parametrize("least", [0, 2])
def test_a_loss_that_masks_its_rows_gets_a_matched_target(least):
    def loss(output, target):
        return (output[target > least] - target[target > least]).square().sum()

    module, x, y = mlp(outputs=1), torch.randn(12, 5), torch.linspace(-1, 3, 12)
    expected = plain_loop(module, sgd, lambda m, _: loss(m(x), y[:, None]), 12, 12)
    fit(compiled(module, sgd, loss), x, y)
    assert_same(module, expected)


def test_a_metric_gets_its_target_in_the_same_way():
    module, x, y = mlp(outputs=1), torch.randn(12, 5), torch.rand(12)
    metrics = {
        "squeezed": lambda o, t: (o.squeeze(1) - t).abs().mean(),
        "numpy": lambda o, t: np.abs(o.numpy() - t.numpy()).mean(),
    }
    _, *found = compiled(module, sgd, "mse", metrics).evaluate(x, y, batch_size=5, verbose=0)
    assert found == pytest.approx([(module(x)[:, 0] - y).abs().mean().item()] * 2)


def test_a_numpy_metric_that_thresholds_logits_gets_a_matched_target():
    module, x, y = mlp(outputs=1), torch.randn(12, 5), (torch.rand(12) > 0.5).float()
    hits = {"hits": lambda o, t: ((o.numpy() > 0) == t.numpy()).mean()}
    _, found = compiled(module, sgd, "bce", hits).evaluate(x, y, verbose=0)
    assert found == pytest.approx(((module(x)[:, 0] > 0) == y).float().mean().item())


Fields = collections.namedtuple("Fields", "logits features")


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 2}], ids=str)
@pytest.mark.parametrize(
    ("kind", "loss", "takes_whole"),
    [
        (dict, lambda o, t: F.mse_loss(o["logits"], t) + o["features"].mean(), True),
        (Fields, lambda o, t: (o[0] - t).square().mean() + o[1].mean(), True),
        (dict, F.mse_loss, False),
    ],
)
def test_a_loss_gets_the_whole_output_unless_it_fails_on_that(kind, loss, takes_whole, options):
    module = Ending(lambda logits: kind(logits=logits, features=logits.sin()))
    x, y = torch.randn(12, 5), torch.randn(12, 2)

    def loss_of(module, at):
        return loss(module(x[at]) if takes_whole else module(x[at])["logits"], y[at])

    expected = plain_loop(module, sgd, loss_of, 12, 6)
    fit(compiled(module, sgd, loss, **options), x, y, batch_size=6)
    assert_same(module, expected)


@pytest.mark.parametrize(
    ("ending", "loss"),
    [
        (lambda x: x.sigmoid() * 1.0, nn.CrossEntropyLoss()),  # a scale that may yet rise
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), nn.MSELoss()),
    ],
)
def test_an_unusual_ending_trains_as_in_a_plain_loop(ending, loss):
    module, x, y = Ending(ending), torch.randn(6, 5), torch.rand(6, 2).softmax(1)
    expected = plain_loop(module, sgd, lambda m, at: loss(m(x), y), 6, 6)
    fit(compiled(module, sgd, loss), x, y)
    assert_same(module, expected)


class Branching(nn.Linear):
    def __init__(self, flow):
        super().__init__(5, 2)
        self.flow = flow

    def forward(self, x):
        return self.flow(F.linear(x, self.weight), self.bias)


def attended(h, bias):
    rows = h.detach().repeat(1, 8)[None, None]
    return h + bias * flex_attention(rows, rows, rows)[0, 0, :, :2]


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), "crossentropy"], ids=["torch", "named"])
@pytest.mark.parametrize(
    "flow",
    [
        lambda h, bias: torch.cond(h.sum() > 0, torch.sin, torch.cos, (h + bias,)),
        lambda h, bias: torch.cond(h.sum() > 0, lambda a: a * bias, lambda a: a - bias, (h,)),
        lambda h, bias: torch._higher_order_ops.map(lambda row: row.sin() * bias, h),
        attended,
    ],
    ids=["cond", "closure", "map", "flex_attention"],
)
def test_watching_a_pass_leaves_torchs_control_flow_alone(flow, loss):
    module, x, y = Branching(flow), torch.randn(6, 5), torch.randint(2, (6,))
    expected = plain_loop(module, sgd, lambda m, at: F.cross_entropy(m(x), y), 6, 6)
    model = compiled(module, sgd, loss)
    fit(model, x, y)
    assert_same(module, expected)
    scores = compiled(module, sgd, loss).evaluate(x, y, verbose=0, return_dict=True)
    assert scores["loss"] == pytest.approx(F.cross_entropy(expected(x), y).item(), abs=1e-5)


@pytest.mark.parametrize(
    ("flow", "is_probability"),
    [
        (lambda h: torch.cond(h.sum() < 99, torch.sigmoid, torch.sin, (h,)), True),
        (lambda h: torch.cond(h.sum() > 99, torch.sigmoid, torch.sin, (h,)), False),
        (lambda h: torch.cond(h.sum() > 99, torch.clone, lambda p: 1 - p, (h.sigmoid(),)), True),
        (lambda h: torch._higher_order_ops.map(lambda row: row.sigmoid(), h), True),
    ],
)
def test_a_probability_is_followed_through_torchs_control_flow(flow, is_probability):
    module, x, y = Ending(flow), torch.randn(6, 5), torch.rand(6, 2).round()
    loss = F.binary_cross_entropy if is_probability else F.binary_cross_entropy_with_logits
    expected = plain_loop(module, sgd, lambda m, at: loss(m(x), y), 6, 6)
    fit(compiled(module, sgd, "binary_crossentropy"), x, y)
    assert_same(module, expected)


def test_watched_passes_that_end_out_of_order_leave_compiling_on():
    graphs = []
    doubled = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(1) or graph)
    first, second = torch_private.without_compiling(), torch_private.without_compiling()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        doubled(torch.ones(2))
        assert not graphs
    doubled(torch.ones(2))
    assert graphs


def test_a_loss_is_not_taken_for_a_mean_if_every_trial_fails():
    module = mlp()
    real = str(id(module))
    module.register_forward_pre_hook(lambda layer, _: {real: None}[str(id(layer))])
    model = compiled(module, sgd, lambda o, t: o.sum(), micro_batch_size=2)
    with pytest.raises(KeyError, match="trial on a copy"):
        fit(model, torch.randn(6, 5), torch.zeros(6))


class Ending(nn.Linear):
    def __init__(self, ending):
        super().__init__(5, 2)
        self.ending = ending

    def forward(self, x):
        return self.ending(super().forward(x))


@pytest.mark.parametrize(
    ("ending", "is_probability"),
    [
        (lambda x: x.sigmoid().mean(1), True),
        (lambda x: x.softmax(1)[:, 1].clamp(1e-6, 1 - 1e-6), True),
        (lambda x: (x[:, 0].sigmoid() + torch.sigmoid(x[:, 1])) / 2, True),
        (lambda x: 1 - x[:, 0].sigmoid() * 0.99, True),
        (lambda x: x.sigmoid().swapaxes(0, 1).max(0).values.ravel(), True),
        (lambda x: torch.squeeze(input=x.sigmoid().sum(1, keepdim=True) / 2), True),
        (lambda x: x.sigmoid().sum(1), False),
        (lambda x: torch.max(x[:, 0].sigmoid(), x[:, 1]), False),
        (lambda x: x[:, 0].sigmoid() * 8 - 4, False),
        (lambda x: x.sigmoid().clone().mul_(8)[:, 0], False),
        (lambda x: x[:, 0].sigmoid() * x[:, 1], False),
    ],
)
def test_a_probability_is_known_by_its_origin(ending, is_probability):
    module, x, y = Ending(torch.sigmoid), torch.randn(9, 5), (torch.rand(9) > 0.5).float()
    model = compiled(module, sgd, "binary_crossentropy")
    model.evaluate(x, torch.ones(9, 2), verbose=0)
    module.ending = ending
    loss = F.binary_cross_entropy if is_probability else F.binary_cross_entropy_with_logits
    assert model.evaluate(x, y, verbose=0) == pytest.approx(loss(module(x), y).item(), rel=1e-5)
    assert ("holds probabilities" in str(model.plan(x, y))) == is_probability


class Swapping(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("newest", zeros := torch.zeros(3))
        self.register_buffer("older", zeros)

    def forward(self, x):
        output = super().forward(x) + self.older - self.newest / 2
        self.older, self.newest = self.newest, output.detach().mean(0)
        return output


@pytest.mark.parametrize("options", [{}, {"jit_compile": "auto"}], ids=str)
def test_rebound_buffers_behave_as_in_torch(options, captures, always_pays):
    module, (x, y) = Swapping(), table(32)
    first = module.newest
    expected = plain_loop(module, sgd, lambda m, at: F.cross_entropy(m(x[at]), y[at]), 32, 4)
    fit(compiled(module, sgd, **options), x, y, batch_size=4)
    assert_same(module, expected)
    assert not first.any() and len(captures) == len(options)


def test_the_modules_own_train_is_called_and_what_it_leaves_stays():
    class FixedStatistics(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    module, (x, y) = FixedStatistics(*normed()), table(16)
    fit(compiled(module), x, y, epochs=2, validation_split=0.25)
    assert module[1].num_batches_tracked == 0
    assert all(layer.training for layer in module.modules())


@pytest.mark.parametrize("is_detached", [False, True])
def test_a_loaded_part_trains_only_if_it_gets_a_gradient(is_detached, tmp_path):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.part, self.head = (
                transformers.BertModel.from_pretrained(tmp_path),
                nn.Linear(16, 1),
            )

        def forward(self, ids):
            self.mode, states = self.part.training, self.part(ids)[0]
            return self.head(states.detach() if is_detached else states).square().mean()

    tiny("BertModel").save_pretrained(tmp_path)
    model, ids = compiled(Outer(), sgd, None), padded(ragged())["input_ids"]
    assert model.plan(ids).facts.teachers == ("part",) * is_detached
    fit(model, ids)
    assert (model.module.mode, model.module.part.training) == (not is_detached, False)


@pytest.mark.parametrize("case", ["warm-up", "unused at first", "checkpoints"])
def test_a_loaded_part_that_learns_is_not_left_asleep(case, tmp_path):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.part = transformers.BertModel.from_pretrained(tmp_path)
            self.head, self.modes = nn.Linear(16, 1), []

        def forward(self, ids):
            is_first = not self.modes
            self.modes.append(self.part.training)
            if is_first and case == "unused at first":
                return self.head.bias.sum()
            states = self.part(ids)[0]
            return self.head(states.detach() if is_first and case == "warm-up" else states).mean()

    tiny("BertModel").save_pretrained(tmp_path)
    module = Outer()
    if case == "checkpoints":
        module.part.gradient_checkpointing_enable({"use_reentrant": True})
        module.part.embeddings.requires_grad_(False)
    fit(compiled(module, sgd, None), padded(ragged())["input_ids"], epochs=2)
    assert module.modes == [case != "warm-up", True]


def test_a_tagger_that_starts_at_zero_is_not_taken_for_a_decoder():
    class Tagger(transformers.BertForTokenClassification):
        def forward(self, input_ids, labels=None):
            return super().forward(input_ids, labels=labels)

    module, ids = Tagger(tiny("BertModel").config), torch.randint(3, 20, (4, 6))
    nn.init.zeros_(module.classifier.weight)
    x = {"input_ids": ids, "labels": ids % 2}
    expected = plain_loop(module, sgd, lambda m, _: m(**x).loss, 4, 4)
    fit(compiled(module, sgd, class_axis=-1), x)
    assert_same(module, expected)


def test_weight_decay_goes_by_shape_and_class_and_not_by_name():
    module = nn.ModuleDict({"a": type("NormedLinear", (nn.Linear,), {})(4, 1)})
    module["b"], module["c"] = nn.LayerNorm((2, 3)), nn.Conv2d(1, 4, 1, bias=False)
    module.pair_bias, module.gain = (
        nn.Parameter(torch.ones(3, 3)),
        nn.Parameter(torch.ones(4, 1, 1)),
    )
    decayed = compiled(module, "adamw", weight_decay=0.1).optimizer.param_groups[0]["params"]
    names = {name for name, weight in module.named_parameters() if weight in set(decayed)}
    assert names == {"pair_bias", "a.weight", "c.weight"}


@pytest.mark.parametrize(
    ("make", "batch_size"),
    [
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) ** -0.5), 2),
        (lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 4), 2),
        (lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.3), 8),
    ],
)
def test_a_sound_scheduler_is_followed(make, batch_size):
    module, (x, y), schedulers = mlp(), table(8), {}

    def step(optimizer):
        schedulers[optimizer].step()

    def scheduled(parameters):
        schedulers[optimizer] = make(optimizer := sgd(parameters))
        return optimizer

    loss = lambda m, at: F.cross_entropy(m(x[at]), y[at])  # noqa: E731
    expected = plain_loop(module, scheduled, loss, 8, batch_size, 25, step)
    optimizer = scheduled(module.parameters())
    model = compiled(module, optimizer, learning_rate=schedulers[optimizer])
    fit(model, x, y, batch_size=batch_size, epochs=25)
    assert_same(module, expected)


def test_a_second_rate_that_names_another_group_is_refused():
    module = nn.Linear(5, 3)
    groups = [{"params": [module.weight], "lr": 1e-3}, {"params": [module.bias], "lr": 1e-4}]
    optimizer = torch.optim.SGD(groups)
    compiled(module, optimizer, learning_rate=1e-3)
    with pytest.raises(ValueError, match=r"Give 0\.001, as before"):
        compiled(module, optimizer, learning_rate=1e-4)


def test_sorted_counts_under_a_loss_of_ones_own_can_be_split():
    x, years = torch.randn(40, 5), torch.arange(40) // 8
    model = compiled(mlp(outputs=1), sgd, lambda o, t: (o[:, 0] - t).square().mean())
    assert "val_loss" in fit(model, x, years, validation_split=0.2)


@pytest.mark.parametrize("rows", [8, 9])
def test_the_axis_of_the_rows_is_observed(rows):
    class Both(nn.GRU):
        def forward(self, x):
            return super().forward(x)

    module, x = Both(2, 4, 4, batch_first=True), torch.randn(rows, 4, 2)
    found = ik.Model(module).predict(x, batch_size=4, verbose=0)
    torch.testing.assert_close(list(map(torch.from_numpy, found)), list(module(x)))


def test_a_failed_trial_is_in_the_debug_log(caplog, monkeypatch):
    class Whole(nn.Linear):
        def forward(self, x):
            return super().forward(x.view(6, 5))

    monkeypatch.setattr(logging.getLogger("ipukeras"), "propagate", True)
    with caplog.at_level(logging.DEBUG, "ipukeras"):
        compiled(Whole(5, 3)).plan(*table(6))
    assert "fails on 2 rows" in caplog.text and "is invalid for input of size 10" in caplog.text


@pytest.mark.filterwarnings("ignore")
def test_a_diffusion_model_trains_as_in_a_plain_loop_and_keeps_its_configuration():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    sizes = {"block_out_channels": (8, 8), "norm_num_groups": 2, "layers_per_block": 1}
    module = diffusers.UNet2DModel(8, **blocks, **sizes)
    x, steps, noise = torch.randn(6, 3, 8, 8), torch.randint(100, (6,)), torch.randn(6, 3, 8, 8)
    config = dict(module.config)

    def loss(output, target):
        return F.mse_loss(output.sample, target)

    expected = plain_loop(module, sgd, lambda m, r: loss(m(x[r], steps[r]), noise[r]), 6, 4, 2)
    model = compiled(module, sgd, loss, micro_batch_size=2, jit_compile="auto")
    model.plan((x, steps), noise)
    fit(model, (x, steps), noise, batch_size=4, epochs=2)
    assert_same(module, expected)
    assert dict(module.config) == config


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 5}], ids=str)
def test_an_8_bit_base_trains_as_in_a_plain_loop_and_is_unharmed(options, tmp_path, every_shortcut):
    pytest.importorskip("bitsandbytes")
    tiny(hidden_size=64, intermediate_size=64, initializer_range=0.2).save_pretrained(tmp_path)
    quantised = transformers.BitsAndBytesConfig(load_in_8bit=True)

    def load():
        torch.manual_seed(0)
        kind = transformers.LlamaForCausalLM
        return lora(kind.from_pretrained(tmp_path, quantization_config=quantised, device_map="cpu"))

    module, plain, x = load(), load().train(), padded(ragged())
    optimizer = sgd([weight for weight in plain.parameters() if weight.requires_grad])
    for _ in range(2):
        optimizer.zero_grad()
        plain(**x).loss.backward()
        optimizer.step()
    fit(compiled(module, sgd, None, ["accuracy"], class_axis=-1, **options), x, epochs=2)
    tolerance = 2e-2 if options else 1e-5  # its inputs are rounded by what a pass holds
    assert_same(module, plain, tolerance)
    torch.testing.assert_close(module.train()(**x).loss, plain(**x).loss, rtol=tolerance, atol=0)
    assert not torch.equal(*(each(**x).loss for each in (module, load())))
