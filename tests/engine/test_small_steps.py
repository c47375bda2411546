"""What spares a small model our overhead: things kept between calls, and larger batches."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import ipukeras as ik
from ipukeras.compiler_core.introspection import chains
from ipukeras.compiler_core.kernels import gemm
from ipukeras.compiler_core.runners.local import LocalRunner
from ipukeras.compiler_core.step import Step
from ipukeras.engine import predictions
from tests.support.training import assert_same, compiled, fit, normed, plain_loop, sgd, table


def count_calls(monkeypatch, kind, name):
    calls, method = [], getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda *a, **k: calls.append(a) or method(*a, **k))
    return calls


def swap_layer(module, optimizer):
    module[2] = nn.ReLU()


def add_layer(module, optimizer):
    module.append(nn.BatchNorm1d(3, affine=False))


def replace_values(module, optimizer):
    module[3].weight.data = torch.linspace(-1, 1, 21).view(3, 7)


def replace_buffer(module, optimizer):
    module[1].running_var = torch.full((7,), 3.0)


def replace_weight(module, optimizer):
    module[3].bias = nn.Parameter(torch.ones(3))
    optimizer.add_param_group({"params": [module[3].bias]})


def freeze(module, optimizer):
    module[0].weight.requires_grad_(False)


def unfreeze(module, optimizer):
    module[1].bias.requires_grad_(True)


def put_norm_to_sleep(module, optimizer):
    module[1].eval()


def add_random_hook(module, optimizer):
    module[2].register_forward_hook(lambda _, __, output: output * 2 + 0 * torch.rand(()))


def replace_forward(module, optimizer):
    module[2].forward = torch.sin


def replace_train(module, optimizer):
    module[1].train = lambda mode=True: module[1]  # so it goes on using each batch's statistics


def set_rate(module, optimizer):
    optimizer.param_groups[0]["lr"] = 0.2


def drop_weight(module, optimizer):
    del optimizer.param_groups[0]["params"][0]


def clear_state(module, optimizer):
    optimizer.state.clear()


def replace_moment(module, optimizer):
    optimizer.state[module[3].bias]["exp_avg"] = torch.ones(3)


def load_state(module, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def watch_optimizer(module, optimizer):
    optimizer.register_step_pre_hook(lambda *_: module[3].bias.grad.zero_() is None or None)


CHANGES = [swap_layer, add_layer, replace_values, replace_buffer, replace_weight, freeze, unfreeze]
CHANGES += [put_norm_to_sleep, add_random_hook, replace_forward, replace_train, set_rate]
CHANGES += [drop_weight, clear_state, replace_moment, load_state, watch_optimizer]


@torch.no_grad()
def in_eval_mode(module, x):
    flags = {layer: layer.training for layer in module.modules()}
    output = module.eval()(x)
    for layer, flag in flags.items():
        layer.training = flag
    return output


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_kept_step_notices_a_change_between_calls(change, is_whole):
    module, (x, y) = normed(), table(9)
    module[1].bias.requires_grad_(False)
    twin = copy.deepcopy(module)
    ours, theirs = (torch.optim.AdamW(m.parameters(), 0.01, fused=True) for m in (module, twin))
    model = compiled(module, ours, metrics=["accuracy"], jit_compile="auto")
    for call in range(6):
        if call == 3:
            change(module, ours)
            change(twin, theirs)
        twin.zero_grad()
        (loss := functional.cross_entropy(twin(x), y)).backward()
        theirs.step()
        output, predicted = in_eval_mode(twin, x), in_eval_mode(twin, x)
        accuracy = (output.argmax(1) == y).float().mean().item()
        stream = torch.get_rng_state()
        assert model.train_on_batch(x, y)[0] == pytest.approx(loss.item(), abs=1e-5)
        expected = functional.cross_entropy(output, y).item(), accuracy
        scores = model.evaluate(x, y, verbose=0) if is_whole else model.test_on_batch(x, y)
        assert scores == pytest.approx(expected, abs=1e-5)
        found = model.predict(x, verbose=0) if is_whole else model.predict_on_batch(x)
        np.testing.assert_allclose(found, predicted, atol=1e-5)
        assert [m.training for m in module.modules()] == [m.training for m in twin.modules()]
        assert torch.equal(torch.get_rng_state(), stream)
    assert_same(module, twin)


def test_they_notice_a_new_type_and_a_new_softmax():
    module, (x, y) = normed(), table(9)
    model = compiled(module)
    for _ in range(2):
        loss = model.test_on_batch(x, y)
    module.append(nn.Softmax(1))
    assert model.test_on_batch(x, y) == pytest.approx(loss)  # a named loss reads probabilities
    module.double()
    assert model.predict_on_batch(x).dtype == np.float64


def test_they_make_no_new_step_while_nothing_changes(monkeypatch):
    model, (x, y) = compiled(normed(), "adam"), table(9)
    made = count_calls(monkeypatch, Step, "__init__")
    for call in range(4):
        made.clear() if call == 2 else None
        model.train_on_batch(x, y), model.test_on_batch(x, y), model.predict_on_batch(x)
    assert made == []


@pytest.mark.parametrize("change", [swap_layer, replace_buffer, replace_weight, add_random_hook])
@pytest.mark.parametrize("by", ["script", "data", "callback"])
def test_predict_keeps_its_step_until_something_changes(change, by, monkeypatch):
    module, (x, _) = normed(), table(9)
    optimizer = sgd(module.parameters())
    model, made = compiled(module, optimizer), count_calls(monkeypatch, Step, "__init__")
    for _ in range(3):
        model.predict(x, verbose=0)
    assert len(made) == 1

    def changing(who):
        return change(module, optimizer) if who == by else None

    def batches():
        changing("data")
        yield x

    changing("script")
    callback = ik.callbacks.LambdaCallback(on_predict_begin=lambda _: changing("callback"))
    found = model.predict(batches(), verbose=0, callbacks=[callback])
    np.testing.assert_allclose(found, in_eval_mode(module, x), atol=1e-5)
    assert len(made) == 2


@pytest.mark.parametrize("classes", [2, 15, 16])
def test_many_rows_of_few_classes_are_scored_as_torch_does(classes):
    module, x, y = nn.Linear(4, classes), torch.randn(301, 4), torch.randint(classes, (301,))
    y[::7] = -100
    loss = lambda m, rows: functional.cross_entropy(m(x[rows]), y[rows])  # noqa: E731
    expected, model = plain_loop(module, sgd, loss, 301, 301), compiled(module, sgd)
    fit(model, x, y, batch_size=301)
    assert_same(module, expected)
    y[5] = classes
    with pytest.raises(ValueError, match=f"{classes}"):
        model.test_on_batch(x, y)


@pytest.mark.usefixtures("unusual_kernels")
@pytest.mark.parametrize(("rows", "is_ours"), [(64, False), (1100, True)])
def test_few_weights_get_our_product_in_a_large_batch(rows, is_ours, monkeypatch):
    module = nn.Sequential(nn.Linear(130, 250), nn.Tanh(), nn.Linear(250, 3))
    x, y = torch.randn(rows, 130), torch.randint(3, (rows,))
    loss = lambda m, rows: functional.cross_entropy(m(x[rows]), y[rows])  # noqa: E731
    expected, products = (
        plain_loop(module, sgd, loss, rows, rows),
        count_calls(monkeypatch, gemm, "multiply"),
    )
    fit(compiled(module, sgd), x, y, batch_size=rows)
    assert_same(module, expected)
    assert bool(products) == (is_ours and gemm.is_available())


def test_a_change_that_a_fit_takes_back_leaves_no_step_behind():
    module, (x, y) = normed(), table(8)
    model = compiled(module, sgd)
    model.train_on_batch(x, y)
    hooks = {
        "on_train_begin": lambda _: module[0].requires_grad_(False),
        "on_train_end": lambda _: module[0].requires_grad_(True),
    }
    fit(model, x, y, callbacks=[ik.callbacks.LambdaCallback(**hooks)])
    before = module[0].weight.clone()
    model.train_on_batch(x, y)
    assert not torch.equal(module[0].weight, before)


def tabular():
    layers = nn.Linear(5, 300), nn.BatchNorm1d(300), nn.GELU(), nn.Dropout(), nn.LayerNorm(300)
    return nn.Sequential(nn.Sequential(*layers), nn.Linear(300, 3))


@pytest.mark.parametrize("rows", [64, 65, 3999])
def test_independent_rows_go_through_in_larger_batches(rows, monkeypatch, capsys):
    module, (x, y) = tabular(), table(rows)
    y[::7] = -100
    output = copy.deepcopy(module).eval()(x).detach()
    model = compiled(module, metrics=["accuracy", "f1_score"])
    by_32 = model.evaluate(x, y, 32, verbose=0)
    passes = count_calls(monkeypatch, LocalRunner, "infer")
    np.testing.assert_allclose(model.predict(x.numpy(), verbose=0), output, atol=1e-5)
    scores = model.evaluate(x, y, verbose=2)
    assert scores == pytest.approx(by_32, abs=1e-5)
    assert scores[0] == pytest.approx(functional.cross_entropy(output, y).item(), abs=1e-5)
    sizes = [parts[0].rows for _, parts, *_ in passes]
    assert sum(sizes) == 2 * rows and len(sizes) <= 8 and 32 < max(sizes) <= 2**19 / 300
    assert f"{-(-rows // 32)}/{-(-rows // 32)}" in capsys.readouterr().out


class Own(nn.Linear):
    pass


def hooked(layer):
    layer.register_forward_hook(lambda *_: None)
    return layer


def watching():
    return {"callbacks": [ik.callbacks.LambdaCallback(on_test_batch_end=lambda *_: None)]}


@pytest.mark.parametrize(
    ("layer", "options", "arguments"),
    [
        (lambda: Own(3, 3), {}, dict),
        (lambda: hooked(nn.ReLU()), {}, dict),
        (lambda: nn.BatchNorm1d(3, track_running_stats=False), {}, dict),
        (lambda: nn.LogSoftmax(0), {}, dict),
        (lambda: nn.LogSoftmax(-2), {}, dict),
        (nn.ReLU, {"loss": lambda output, target: output.square().mean()}, dict),
        (nn.ReLU, {"loss": hooked(nn.CrossEntropyLoss())}, dict),
        (nn.ReLU, {"metrics": [lambda output, target: output.mean()]}, dict),
        (nn.ReLU, {"micro_batch_size": 64}, dict),
        (nn.ReLU, {}, lambda: {"batch_size": 32}),
        (nn.ReLU, {}, watching),
    ],
)
def test_the_batches_stay_wherever_anyone_could_tell(layer, options, arguments, monkeypatch):
    model = compiled(nn.Sequential(nn.Linear(5, 3), layer()), **options)
    passes = count_calls(monkeypatch, LocalRunner, "infer")
    model.evaluate(*table(128), verbose=0, **arguments())
    assert [parts[0].rows for _, parts, *_ in passes] == [32] * 4


@pytest.mark.parametrize(
    ("layer", "row", "width"),
    [
        (nn.Linear(32, 32), (), None),
        (nn.LayerNorm((32, 5)), (5,), None),
        (nn.Flatten(0), (5,), None),
        (nn.Embedding(9, 4, max_norm=1), (5,), None),
        (nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(20, 2)), (5,), 20),
        (nn.Linear(5, 7), (3, 5), 21),
    ],
)
def test_whether_rows_meet_depends_on_their_shape(layer, row, width):
    assert chains.widest_row(layer.eval(), row) == width


def test_a_fault_among_many_rows_is_named_by_its_own_batch():
    model, (x, y) = compiled(tabular()), table(320)
    x[100, 2] = float("nan")
    with pytest.raises(FloatingPointError, match="batch 4 of the data is nan: its row 4 "):
        model.evaluate(x, y, verbose=0)
    y[70] = 3
    with pytest.raises(ValueError, match="batch 3 of the evaluation"):
        model.evaluate(x, y, verbose=0)


def test_a_tiny_step_gives_back_the_threads_also_after_an_error():
    module, (x, y), before = normed(), table(64), torch.get_num_threads()
    plain = plain_loop(module, sgd, lambda m, at: functional.cross_entropy(m(x[at]), y[at]), 64, 32)
    model = compiled(module, sgd)
    torch.set_num_threads(3)
    try:
        fit(model, x, y)
        with pytest.raises(ValueError, match="out of range"):
            model.train_on_batch(x, y + 3)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
    assert_same(module, plain)


@pytest.mark.parametrize(("updates", "is_compiled"), [(60_000, False), (600_000, True)])
def test_a_small_step_is_compiled_only_for_a_run_much_longer_than_a_build(
    updates, is_compiled, captures
):
    module = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
    model = compiled(module, "adamw", jit_compile="auto")
    fit(model, *table(3200, 20, 2))  # whose steps pass the policy by, and must not mislead it

    def stop(batch, logs):
        model.stop_training = batch == 8

    stopping = ik.callbacks.LambdaCallback(on_train_batch_end=stop)
    fit(model, *table(3200, 20, 2), max_updates=updates, callbacks=[stopping])
    assert bool(captures) == is_compiled


def test_the_one_batch_forms_leave_a_small_step_eager(captures, always_pays):
    model, (x, y) = compiled(normed(), jit_compile="auto"), table(9)
    for _ in range(9):
        model.train_on_batch(x, y), model.test_on_batch(x, y)
    assert not captures
    fit(model, x, y, epochs=9)
    assert captures


def test_predictions_over_a_loader_fill_several_slabs(monkeypatch):
    monkeypatch.setattr(predictions, "_SLAB", 200)
    module, x = nn.Linear(5, 3), torch.randn(43, 5)
    found = ik.Model(module).predict(iter(x.split(3)), verbose=0)
    torch.testing.assert_close(torch.from_numpy(found), module(x))
