"""`fit` against a plain PyTorch loop."""

import copy
import random

import pytest
import torch
from torch import nn, optim
from torch.nn import functional

import ipukeras as ik
from tests.support.training import (
    assert_same,
    compiled,
    fit,
    mlp,
    normed,
    plain_loop,
    sgd,
    table,
)


@pytest.mark.parametrize("seed", range(40))
def test_any_split_learns_what_the_plain_loop_learns(seed):
    rng = random.Random(seed)
    rows, batch_size = rng.randint(1, 40), rng.randint(1, 17)
    x, y = table(rows)
    y[torch.rand(rows) < rng.choice([0, 0.3, 0.9])] = -100
    weight = rng.choice([None, torch.rand(3).double() + 0.1])
    loss = nn.CrossEntropyLoss(weight, label_smoothing=rng.choice([0, 0.1]))
    is_named = weight is None and not loss.label_smoothing
    module, x = mlp().double(), x.double()

    def loss_of(module, rows):
        output = module(x[rows])
        return loss(output, y[rows]) if (y[rows] != -100).any() else output.sum() * 0

    expected = plain_loop(module, sgd, loss_of, rows, batch_size, epochs=2)
    micro_batch_size = rng.choice([None, rng.randint(1, 9)])
    model = compiled(
        module, sgd, "crossentropy" if is_named else loss, micro_batch_size=micro_batch_size
    )
    fit(model, x, y, batch_size=batch_size, epochs=2)
    assert_same(module, expected, 1e-12)
    whole = loss_of(expected, slice(None)).item()
    assert model.evaluate(x, y, batch_size=batch_size, verbose=0) == pytest.approx(whole, abs=1e-12)


@pytest.mark.parametrize("seed", range(10))
def test_class_and_sample_weights_leave_the_denominator_alone(seed):
    rng = random.Random(seed)
    rows, batch_size = rng.randint(3, 30), rng.randint(2, 12)
    (x, y), module = table(rows), mlp()
    weights = torch.rand(rows) if seed % 2 else torch.tensor([0.5, 1, 4])[y]
    given = {"sample_weight": weights.numpy()} if seed % 2 else {"class_weight": {0: 0.5, 2: 4}}

    def loss_of(module, rows):
        return (
            functional.cross_entropy(module(x[rows]), y[rows], reduction="none") * weights[rows]
        ).mean()

    expected = plain_loop(module, sgd, loss_of, rows, batch_size)
    fit(
        compiled(module, sgd, micro_batch_size=rng.randint(1, 5)),
        x,
        y,
        batch_size=batch_size,
        **given,
    )
    assert_same(module, expected)


@pytest.mark.parametrize("split", [{}, {"micro_batch_size": 1}, {"micro_batch_size": 2}])
@pytest.mark.parametrize("as_function", [False, True])
def test_sequences_of_3_40_and_0_labels_count_by_their_labels(split, as_function):
    x, y = torch.randn(3, 40, 5).double(), torch.randint(3, (3, 40))
    y[0, 3:] = y[2] = -100
    module = mlp().double()

    def loss(output, target):
        return functional.cross_entropy(output.flatten(0, 1), target.flatten())

    expected = plain_loop(module, sgd, lambda module, _: loss(module(x), y), 3, 3)
    model = compiled(module, sgd, loss if as_function else "crossentropy", class_axis=-1, **split)
    fit(model, x, y, epochs=1)
    assert_same(module, expected, 1e-12)


def test_a_short_last_group_is_an_update_of_its_own():
    (x, y), module = table(10), mlp()
    expected = plain_loop(
        module, sgd, lambda m, r: functional.cross_entropy(m(x[r]), y[r]), 10, 8, 2
    )
    fit(compiled(module, sgd, micro_batch_size=2), x, y, batch_size=8, epochs=2)
    assert_same(module, expected)


def test_nothing_is_padded_into_batch_norm_or_predictions():
    (x, y), module = table(37), normed()
    expected = plain_loop(module, sgd, lambda m, r: functional.cross_entropy(m(x[r]), y[r]), 37, 16)
    model = compiled(module, sgd)
    fit(model, x, y, batch_size=16)
    assert_same(module, expected)
    predictions = torch.from_numpy(model.predict(x, batch_size=16, verbose=0))
    torch.testing.assert_close(predictions, expected.eval()(x))


OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1),
    "dampened": lambda p: optim.SGD(p, 0.1, 0.9, dampening=0.3, weight_decay=0.1),
    "nesterov": lambda p: optim.SGD(p, 0.01, 0.9, nesterov=True, maximize=True),
    "adam": lambda p: optim.Adam(p, 0.01, weight_decay=0.1, amsgrad=True),
    "adamw": lambda p: optim.AdamW(p, 0.01, (0.8, 0.9), weight_decay=0.1),
    "rmsprop": lambda p: optim.RMSprop(p, momentum=0.5, centered=True, weight_decay=0.1),
    "lamb": lambda p: ik.optimizers.LAMB(p, 0.01),
    "adagrad": optim.Adagrad,
}


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_and_clipping_follow_torch(name, jit_compile, captures):
    x, y, module = torch.randn(21, 5).double(), torch.randint(3, (21,)), normed().double()
    module.unused = nn.Parameter(torch.ones(2).double())
    expected = copy.deepcopy(module)
    optimizer = OPTIMIZERS[name](expected.parameters())
    for rows in [slice(0, 6), slice(6, 12), slice(12, 18), slice(18, 21)] * 2:
        optimizer.zero_grad()
        functional.cross_entropy(expected(x[rows]), y[rows]).backward()
        assert nn.utils.clip_grad_norm_(expected.parameters(), 0.2) > 0.2
        optimizer.step()
    model = compiled(module, OPTIMIZERS[name], clip_norm=0.2, jit_compile=jit_compile)
    fit(model, x, y, batch_size=6, epochs=2)
    assert len(captures) >= jit_compile
    assert_same(module, expected, 1e-10)
    torch.testing.assert_close(
        model.optimizer.state_dict()["state"], optimizer.state_dict()["state"]
    )


def test_lamb_takes_the_step_of_its_paper():
    weight = nn.Parameter(torch.tensor([3.0, 4.0]))
    weight.grad = torch.tensor([1.0, -2.0])
    ik.optimizers.LAMB([weight], lr=0.1, eps=0, weight_decay=0.5).step()
    move = torch.tensor([1 + 1.5, -1 + 2.0])  # Adam's first direction is the gradient's sign
    torch.testing.assert_close(
        weight.detach(), torch.tensor([3.0, 4.0]) - 0.1 * 5 * move / move.norm()
    )


def test_a_torch_scheduler_steps_with_each_update():
    (x, y), module, schedulers = table(20), mlp(), {}

    def one_cycle(parameters):
        optimizer = sgd(parameters)
        schedulers[optimizer] = optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=9)
        return optimizer

    def loss_of(module, rows):
        return functional.cross_entropy(module(x[rows]), y[rows])

    expected = plain_loop(module, one_cycle, loss_of, 20, 6, 2, lambda o: schedulers[o].step())
    optimizer = one_cycle(module.parameters())
    model = compiled(module, optimizer, learning_rate=schedulers[optimizer], micro_batch_size=4)
    fit(model, x, y, batch_size=6, epochs=2)
    assert_same(module, expected)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            ik.schedules.CosineDecay(0.1, 10, alpha=0.1),
            lambda o: optim.lr_scheduler.CosineAnnealingLR(o, 10, 0.01),
        ),
        (
            ik.schedules.LinearDecay(0.1, 6, 0.02),
            lambda o: optim.lr_scheduler.LinearLR(o, 1, 0.2, 6),
        ),
        (ik.schedules.StepDecay(0.1, 3, 0.5), lambda o: optim.lr_scheduler.StepLR(o, 3, 0.5)),
        (
            ik.schedules.ExponentialDecay(0.1, 2, 0.81),
            lambda o: optim.lr_scheduler.ExponentialLR(o, 0.9),
        ),
        (
            ik.schedules.StepDecay(0.1, 99, warmup_steps=4),
            lambda o: optim.lr_scheduler.LinearLR(o, 0.25, 1, 3),
        ),
    ],
)
def test_schedules_match_torchs(ours, theirs):
    optimizer = sgd(mlp().parameters())
    scheduler = theirs(optimizer)
    for step in range(10):
        assert ours(step) == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()


def test_groups_keep_their_ratio_and_fit_continues_the_count():
    module = mlp()
    optimizer = optim.SGD(
        [{"params": module[0].parameters()}, {"params": module[2].parameters(), "lr": 0.5}], 0.1
    )
    model = compiled(module, optimizer, learning_rate=lambda updates: 0.1 / (1 + updates))
    for _ in range(2):
        fit(model, *table(10), batch_size=4)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.1 / 7, 0.5 / 7])
    model.compile("sgd", "crossentropy", learning_rate=lambda updates: 1 / (1 + updates))
    assert model.learning_rate == 1


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.kind, self.size = nn.Bilinear(5, 2, 3), nn.Linear(5, 1)

    def forward(self, a, b):
        return {"kind": self.kind(a, b), "size": self.size(a)}


def test_several_inputs_and_outputs():
    (a, kind), b, size, module = table(11), torch.randn(11, 2), torch.randn(11), TwoHeads()

    def loss_of(module, rows):
        output = module(a[rows], b[rows])
        error = functional.mse_loss(output["size"][:, 0], size[rows])
        return functional.cross_entropy(output["kind"], kind[rows]) + 0.3 * error

    expected = plain_loop(module, sgd, loss_of, 11, 4)
    losses = {"kind": "crossentropy", "size": "mse"}
    model = compiled(
        module, sgd, losses, {"kind": "accuracy"}, loss_weights={"size": 0.3}, micro_batch_size=3
    )
    history = fit(model, {"b": b, "a": a}, {"kind": kind, "size": size}, batch_size=4)
    assert_same(module, expected)
    assert list(history) == ["loss", "kind_loss", "size_loss", "kind_accuracy"]
    assert model.predict((a, b), batch_size=4, verbose=0)["size"].shape == (11, 1)


class PointsLoss:
    """Each row has any number of targets."""

    def loss_denominators(self, x, y):
        return {"points": sum(map(len, y))}

    def __call__(self, output, y):
        return {
            "points": sum(
                (points - row).square().sum() for row, points in zip(output, y, strict=True)
            )
        }


def test_ragged_targets_with_their_own_denominator():
    x, y, module = torch.randn(7, 5), [torch.randn(n, 3) for n in (2, 0, 5, 1, 1, 0, 3)], mlp()

    def loss_of(module, rows):
        return PointsLoss()(module(x[rows]), y[rows])["points"] / sum(map(len, y[rows]))

    expected = plain_loop(module, sgd, loss_of, 7, 5)
    fit(compiled(module, sgd, PointsLoss(), micro_batch_size=2), x, y, batch_size=5)
    assert_same(module, expected)


@pytest.mark.parametrize("is_causal", [False, True])
def test_hugging_face_models_as_they_come(is_causal):
    import transformers

    sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    if is_causal:
        module = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    else:
        module = transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=8, **sizes))
    for layer in module.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    ids = torch.randint(20, (7, 6))
    x = {"input_ids": ids, "labels": ids.masked_fill(torch.rand(7, 6) < 0.4, -100)}
    expected = plain_loop(module, sgd, lambda m, r: m(**{k: v[r] for k, v in x.items()}).loss, 7, 5)
    model = compiled(module.eval(), sgd, None, micro_batch_size=2)
    fit(model, transformers.BatchEncoding(x), batch_size=5)
    assert_same(module, expected)
    assert not module.training
    assert module.get_output_embeddings().weight is module.get_input_embeddings().weight
    assert model.predict({"input_ids": ids}, batch_size=3, verbose=0).logits.shape == (7, 6, 20)


def test_lamb_learns_from_sparse_gradients_as_from_dense_ones():
    ids, y, dense = torch.randint(6, (9,)), torch.randint(3, (9,)), nn.Embedding(6, 3)
    sparse = nn.Embedding.from_pretrained(dense.weight.detach().clone(), freeze=False, sparse=True)
    for module in (dense, sparse):
        fit(compiled(module, "lamb"), ids, y, batch_size=4)
    assert_same(sparse, dense)
