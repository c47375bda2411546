"""`shard`, modules from the meta device, and the exchange during the backward pass."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn

import ipukeras as ik
from ipukeras.compiler_core import mapped
from ipukeras.compiler_core.distributed import gradient_sync
from ipukeras.compiler_core.kernels import products
from tests.support import files
from tests.support.language_models import lora, padded, ragged, tiny
from tests.support.meshes import (
    CLASSES,
    REPLICAS,
    STAGES,
    Skips,
    Tied,
    assert_same,
    compiled,
    fit,
    ids,
    plain_loop,
    rows,
)

MODES = ["optimizer", "weights"]
ADAM = functools.partial(torch.optim.AdamW, lr=0.02, eps=0.03)


@pytest.fixture(autouse=True)
def everything_on_disk(monkeypatch):
    monkeypatch.setattr(mapped, "LEAST_BYTES", 1)


class Odd(nn.Module):
    """A scalar, a weight of one row, a view that is changed in place, and layers used in part."""

    def __init__(self):
        super().__init__()
        self.gain, self.row = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.randn(1, 6))
        self.body = nn.Sequential(nn.Linear(3, 7), nn.ReLU(inplace=True), nn.Flatten())
        self.idle, self.rare = nn.Linear(2, 2), nn.Linear(14, 14)
        self.head = nn.Linear(14, CLASSES)

    def forward(self, x):
        hidden = self.body((x * self.gain + self.row).view(-1, 2, 3))
        return self.head(self.rare(hidden) if x[0, 0] > 0 else hidden)


def frozen():
    module = Skips()
    module.middle.requires_grad_(False)
    return module


@pytest.mark.parametrize("shard", MODES)
@pytest.mark.parametrize(
    ("make", "data", "options"),
    [
        (Skips, rows, {}),
        (Skips, rows, {"recompute": ["first", "last"], "clip_norm": 0.3}),
        (Skips, rows, {"replicas": 4, "micro_batch_size": 2}),
        (frozen, rows, {}),
        (Tied, ids, {"clip_norm": 0.3}),
        (Odd, rows, {"clip_norm": 0.3}),
    ],
)
def test_it_equals_the_plain_loop(shard, make, data, options):
    module, (x, y) = make(), data(26)  # the last batch leaves a replica idle
    model = compiled(module, ADAM, shard=shard, **REPLICAS | options)
    classes = [type(layer) for layer in model.module.modules()]
    fit(model, x, y, epochs=2, validation_data=(x, y))
    size, clip = options.get("micro_batch_size", 4), options.get("clip_norm")
    expected = plain_loop(module, x, y, 12, size, 2, ADAM, clip)
    assert_same(model.module, expected, 1e-4)  # only rounding moves a bias before a batch norm
    assert [type(layer) for layer in model.module.modules()] == classes
    assert {type(weight) for weight in model.module.parameters()} == {nn.Parameter}
    assert not torch.distributed.is_initialized()
    wanted = torch.cat([expected.eval()(part) for part in x[:5].split(size)]).detach()
    torch.testing.assert_close(
        torch.tensor(model.predict(x[:5], verbose=0)), wanted, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("shard", MODES)
@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_equals_one_process(shard, precision):
    module, data = Skips(nn.LayerNorm), rows(26)
    models = [
        compiled(module, precision=precision, **o) for o in ({}, {"shard": shard, **REPLICAS})
    ]
    alone, ours = (fit(model, *data, epochs=2).history for model in models)
    assert ours.get("skipped_updates") == alone.get("skipped_updates")
    assert_same(models[1].module, models[0].module, 1e-4)


@pytest.mark.parametrize("options", [STAGES, {"jit_compile": "auto", "precision": "bfloat16"}])
def test_a_divided_optimizer_may_be_any_and_goes_with_any_option(options):
    module, data = Skips(nn.LayerNorm), rows(26)
    options = options | REPLICAS | {"stochastic_rounding": False}
    models = [compiled(module, "lamb", shard=shard, **options) for shard in (None, "optimizer")]
    for model in models:
        fit(model, *data, epochs=2)
    assert_same(models[1].module, models[0].module, 0)
    torch.testing.assert_close(*(model.optimizer.state_dict() for model in models), rtol=0, atol=0)
    kept = [mapped.is_mapped(state["exp_avg"]) for state in models[1].optimizer.state.values()]
    assert any(kept) and not all(kept)


@pytest.mark.parametrize("make", [tiny, lora, lambda: tiny("GPT2LMHeadModel")])
def test_language_models_with_ignored_labels(make):
    module, x = make(), padded(ragged())
    alone = compiled(module, loss=None, micro_batch_size=None)
    model = compiled(
        module, loss=None, shard="weights", recompute=True, micro_batch_size=2, **REPLICAS
    )
    for each in (alone, model):
        fit(each, x, batch_size=7)
    assert_same(model.module, alone.module)


@pytest.mark.parametrize("shard", MODES)
def test_a_resume_is_exact_and_files_open_on_other_meshes(shard, tmp_path):
    module, data = Skips(), rows(26)

    def run(*callbacks, **options):
        model = compiled(module, ADAM, **options)
        backup = ik.callbacks.BackupAndRestore(tmp_path / "backup", save_freq=2)
        fit(model, *data, epochs=3, shuffle=True, callbacks=[backup, *callbacks])
        return model

    def crash(*_):
        raise files.Crash

    whole, options = run(shard=shard, **REPLICAS), {"shard": shard, **REPLICAS}
    for then, tolerance in ((options, 0), ({}, 1e-5), (options | {"replicas": 4}, 1e-5)):
        with pytest.raises(files.Crash):
            run(files.at_call("on_train_batch_end", 5, crash), **options)
        with warnings.catch_warnings(action="ignore"):
            assert_same(run(**then).module, whole.module, tolerance)
    whole.save(tmp_path / "model.pt")
    loaded = ik.load_model(tmp_path / "model.pt", Skips())
    torch.testing.assert_close(
        loaded.optimizer.state_dict()["state"], whole.optimizer.state_dict()["state"]
    )


@pytest.mark.parametrize("shard", MODES)
def test_callbacks_see_and_change_the_whole_model(shard):
    def meddle(model, seen):
        def change(epoch, logs):
            seen.append(model._state.fit.gradients())
            model.module.head.weight.data.mul_(0.5)
            (model.unfreeze if epoch else model.freeze)("first")

        return ik.callbacks.LambdaCallback(on_epoch_end=change)

    module, seen = Skips(nn.LayerNorm), ([], [])
    models = [compiled(module, ADAM, **o) for o in ({}, {"shard": shard, **REPLICAS})]
    for model, theirs in zip(models, seen, strict=True):
        fit(model, *rows(26), epochs=3, callbacks=[meddle(model, theirs)])
    assert_same(models[1].module, models[0].module)
    torch.testing.assert_close(*seen)


class Fussy(nn.Module):
    def __init__(self, skips):
        super().__init__()
        self.layers, self.skips = nn.ModuleList(nn.Linear(6, 6) for _ in range(3)), skips

    def forward(self, x):
        is_large, x = (x > 50).any(), self.layers[0](x)
        if is_large and not self.skips:
            raise KeyError("too large")
        return self.layers[2](x if is_large else self.layers[1](x))


@pytest.mark.parametrize(("skips", "error"), [(False, "too large"), (True, "same blocks")])
@pytest.mark.parametrize("row", [4, 10])
def test_a_rank_that_leaves_the_others_is_an_error_that_costs_nothing(skips, error, row):
    module, (x, y) = Fussy(skips), rows(12)
    model, bad = compiled(module, shard="weights", **REPLICAS), x.clone()
    bad[row] = 99
    with pytest.raises((KeyError, ValueError), match=error):
        fit(model, bad, y)
    fit(model, x, y)
    assert_same(model.module, plain_loop(module, x, y))


@pytest.mark.parametrize(
    "options",
    [{}, STAGES, REPLICAS | {"shard": "optimizer"}, REPLICAS | {"shard": "weights"}],
    ids=str,
)
@pytest.mark.parametrize("source", ["initialisers", "before compile", "after compile"])
def test_a_module_from_the_meta_device(options, source, tmp_path):
    module, (x, y) = Skips(), rows(26)
    ik.Model(module).save_weights(tmp_path / "weights.safetensors")
    with torch.device("meta"):
        model = ik.Model(Skips())
    torch.manual_seed(0 if source == "initialisers" else 1)
    if source == "before compile":
        model.load_weights(tmp_path / "weights.safetensors")
    model.compile(
        ADAM, "crossentropy", micro_batch_size=4, seed=0, jit_compile=False, device="cpu", **options
    )
    if source == "after compile":
        model.load_weights(tmp_path / "weights.safetensors")
    fit(model, x, y)
    assert_same(model.module, plain_loop(module, x, y, optimizer=ADAM))
    assert mapped.is_mapped(model.module.head.weight) == (
        options == STAGES or options.get("shard") == "weights"
    )


def test_a_pretrained_folder_in_pieces_fills_a_meta_module(tmp_path):
    module, x = tiny(tie_word_embeddings=True).eval(), padded(ragged())
    module.save_pretrained(tmp_path, max_shard_size=4000)
    with torch.device("meta"):
        model = ik.Model(tiny(tie_word_embeddings=True))
    model.compile(shard="weights", device="cpu", **REPLICAS)
    model.load_weights(tmp_path)
    assert model.evaluate(x, verbose=0) == pytest.approx(module(**x).loss.item(), rel=1e-5)


def test_a_weight_that_nothing_fills_is_named(no_workers):
    with torch.device("meta"):
        model = ik.Model(Odd())
    model.compile("sgd", "crossentropy")
    with pytest.raises(ValueError, match=r"nothing has given values to .*gain.*row"):
        fit(model, *rows(4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "all"}, "optimizer"),
        ({"replicas": 1}, "only one"),
        ({"jit_compile": True}, "jit_compile"),
        (STAGES, "a pipeline"),
        ({"precision": "bfloat16"}, "bfloat16"),
        ({"optimizer": "lamb"}, "LAMB may need them all"),
    ],
)
def test_what_cannot_be_divided_is_refused(options, message, no_workers):
    with pytest.raises(ValueError, match=message):
        options = {"shard": "weights", **REPLICAS} | options
        fit(compiled(Skips(), keeps_workers=False, **options), *rows(12))


def test_the_plan_knows_both_modes(no_workers):
    module = nn.Sequential(*(nn.Linear(256, 256) for _ in range(64)))
    size, x = sum(weight.nbytes for weight in module.parameters()), torch.zeros(8, 256)

    def plan(**options):
        return compiled(module, "adamw", "mse", False, replicas=4, **options).plan(x, x, 8)

    whole, state, weights = (plan(shard=shard).peak_bytes / size for shard in (None, *MODES))
    assert whole - state == pytest.approx(1.5, abs=0.02) and 1 < weights < 1.2
    assert not plan(shard="weights", memory_limit=int(1.2 * size), jit_compile="auto").compiled
    with pytest.raises(ValueError, match="too little"):
        plan(shard="optimizer", memory_limit=int(1.2 * size))


class Wide(nn.Module):
    """Its large weights are used twice, under a reentrant checkpoint, or only by some rows."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(6, 512), nn.Linear(512, CLASSES)
        self.twice, self.rare, self.last = (nn.Linear(512, 512) for _ in range(3))

    def forward(self, x):
        hidden = self.first(x)
        for _ in range(2):
            hidden = torch.utils.checkpoint.checkpoint(self.twice, hidden, use_reentrant=True)
        return self.head(self.last(self.rare(hidden) if x[0, 0] > 0.5 else hidden).tanh())


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("micro_batch_size", [2, 6])
def test_large_gradients_leave_during_the_backward_pass(micro_batch_size, monkeypatch):
    module, (x, y), early, start = Wide(), rows(50), [], gradient_sync.GradientSync.start

    def spy(sync, index, gradient):
        early.append(torch._C._current_graph_task_id() != -1)
        return start(sync, index, gradient)

    monkeypatch.setattr(gradient_sync.GradientSync, "start", spy)
    model = compiled(copy.deepcopy(module), ADAM, micro_batch_size=micro_batch_size, **REPLICAS)
    fit(model, x, y, epochs=2)
    assert any(early)
    assert_same(model.module, plain_loop(module, x, y, 12, micro_batch_size, 2, ADAM), 1e-4)


@pytest.mark.parametrize("options", [{"pipeline": ["3"]}, {"shard": "weights", **REPLICAS}])
def test_stages_and_shards_use_our_products(options, monkeypatch):
    chosen, choose = [], products.choose
    monkeypatch.setattr(
        products, "choose", lambda *given: chosen.append(choose(*given)) or chosen[-1]
    )
    wide = nn.Linear(6, 512), nn.Tanh(), nn.Linear(512, 512), nn.Linear(512, CLASSES)
    module, (x, y) = nn.Sequential(*wide), rows(50)
    model = compiled(copy.deepcopy(module), micro_batch_size=6, **options)
    fit(model, x, y)
    assert any(chosen)
    assert_same(model.module, plain_loop(module, x, y, 12, 6), 1e-4)
