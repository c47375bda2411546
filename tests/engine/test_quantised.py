"""Bases in 4 and 8 bits learn as in a plain loop, and nothing harms them."""

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import ipukeras as ik
from ipukeras.callbacks import (
    BackupAndRestore,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    WeightAveraging,
)
from ipukeras.compiler_core import CompileError
from ipukeras.compiler_core.padding.attempt import Unpadded
from tests.support.language_models import lora, padded, ragged, tiny
from tests.support.training import compiled, fit, sgd

bnb = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore")

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
KINDS = {
    "fp4": {"load_in_4bit": True},
    "double": NF4 | {"bnb_4bit_use_double_quant": True},
    "stored as floats": NF4 | {"bnb_4bit_quant_storage": torch.bfloat16},
    "int8": {"load_in_8bit": True},
}
X = padded(ragged(8))
every_kind = pytest.mark.parametrize("kind", KINDS)
both_sizes = pytest.mark.parametrize("kind", ["double", "int8"])
each_kind = pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=() if k in ("fp4", "int8") else pytest.mark.slow) for k in KINDS]
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A row of each weight has several blocks, so the order of the scales matters."""
    folder = tmp_path_factory.mktemp("bases")
    for seed in (0, 1):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32}
        tiny(**sizes, initializer_range=0.05).save_pretrained(folder / str(seed))

    def load(kind, seed=0):
        config = transformers.BitsAndBytesConfig(**KINDS[kind])
        module = transformers.LlamaForCausalLM.from_pretrained(
            folder / str(seed), quantization_config=config, device_map="cpu"
        )
        torch.manual_seed(0)
        return module

    return load


@pytest.fixture
def new(base):
    """Makes a model of a freshly loaded base."""
    return lambda kind, seed=0, **options: compiled(
        lora(base(kind, seed)), sgd, None, seed=0, **options
    )


def loop(module, updates, loss_of=lambda module: module(**X).loss):
    optimizer, losses = sgd([w for w in module.train().parameters() if w.requires_grad]), []
    for _ in range(updates):
        optimizer.zero_grad()
        (loss := loss_of(module)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def own_loss(module):
    return module.eval()(**X).loss.item()


def score(model):
    return model.evaluate(X, verbose=0)


def assert_same(ours, theirs, tolerance=1e-4):
    """Codes and scales too. Codes in a float's type may read as NaN."""
    states = ours.state_dict(), theirs.state_dict()
    torch.testing.assert_close(*states, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_learns_as_the_loop(model, plain, tolerance=1e-4, **options):
    history = fit(model, X, epochs=3, validation_data=X, **options)
    assert history["loss"] == pytest.approx(loop(plain, 3), rel=tolerance)
    assert_same(model.module, plain, tolerance)
    assert history["val_loss"][-1] == pytest.approx(own_loss(plain), rel=max(tolerance, 5e-3))


@every_kind
def test_training_between_validations_is_the_plain_loops(kind, base, new):
    model = new(kind)
    assert_learns_as_the_loop(model, lora(base(kind)))
    assert not any(m._forward_pre_hooks or m._state_dict_pre_hooks for m in model.module.modules())


@both_sizes
@pytest.mark.parametrize(
    "options",
    [
        {"recompute": True, "micro_batch_size": 5},
        pytest.param({"precision": "mixed_bfloat16"}, marks=pytest.mark.slow),
        pytest.param({"replicas": 2}, marks=pytest.mark.slow),
        pytest.param({"replicas": 2, "shard": "optimizer"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_options_do_not_change_what_is_learned(kind, options, base, new):
    tolerance = 2e-2 if "precision" in options else 1e-4
    assert_learns_as_the_loop(new(kind, **options), lora(base(kind)), tolerance)


@pytest.mark.slow
@both_sizes
def test_a_base_that_peft_has_prepared_trains_with_its_head(kind, base):
    def make():
        return lora(peft.prepare_model_for_kbit_training(base(kind)), modules_to_save=["lm_head"])

    assert_learns_as_the_loop(compiled(make(), sgd, None), make())


@both_sizes
def test_no_work_is_done_on_padding(kind, base, new, every_shortcut, monkeypatch):
    shares, run = [], Unpadded.run

    def watched(self, *args):
        result = run(self, *args)
        shares.append(self.left_out)
        return result

    monkeypatch.setattr(Unpadded, "run", watched)
    assert_learns_as_the_loop(new(kind), lora(base(kind)))
    assert min(shares[::2]) == pytest.approx(1 - X["attention_mask"].float().mean().item())


def test_a_pass_that_starts_again_finds_its_weights_as_they_were(base, new, every_shortcut):
    model = new("fp4")
    expected = score(model)
    is_first = [True]

    def needs_padding_once(layer, args, output):
        if is_first and is_first.pop():
            output.stride()

    # The first evaluation has shown that packing works, so this pass gives up on the real module.
    model.module.base_model.model.model.norm.register_forward_hook(needs_padding_once)
    assert score(model) == pytest.approx(expected, rel=1e-3)
    assert_same(model.module, lora(base("fp4")), 0)


@each_kind
def test_scores_and_predictions_are_the_modules_own(kind, base, new):
    model, plain = new(kind), lora(base(kind)).eval()
    assert score(model) == pytest.approx(own_loss(plain), rel=1e-6)
    with torch.no_grad():
        torch.testing.assert_close(
            torch.tensor(model.predict(X, verbose=0)["logits"]), plain(**X).logits
        )
    assert_same(model.module, lora(base(kind)), 0)


@each_kind
def test_the_users_own_inference_between_updates_does_no_harm(kind, base, new):
    model, losses = new(kind), []
    for _ in range(3):
        model.module.eval().generate(input_ids=X["input_ids"][:1, :2], max_new_tokens=1)
        model.module.state_dict()
        losses.append(model.train_on_batch(X))
    assert losses == pytest.approx(loop(lora(base(kind)), 3), rel=1e-5)


def test_a_step_may_score_in_eval_mode_before_its_backward_pass(base):
    class Scoring(ik.Model):
        def train_step(self, data):
            def loss_of(batch):
                loss = self.module(**batch).loss
                own_loss(self.module)
                self.module.train()
                return loss

            return self.minimize(loss_of, data)

    model = Scoring(lora(base("fp4")))
    model.compile(sgd, device="cpu")
    assert_learns_as_the_loop(model, lora(base("fp4")))


@every_kind
def test_a_base_that_has_run_before_we_see_it_keeps_its_loss_and_identity(kind, base, tmp_path):
    module = lora(base(kind))
    before, model = own_loss(module), compiled(module, sgd, None)
    assert (score(model), own_loss(module)) == pytest.approx((before, before), rel=1e-6)
    assert fit(model, X, epochs=2)["loss"] == pytest.approx(loop(lora(base(kind)), 2), rel=5e-3)
    for is_small in (False, True):
        model.save(file := tmp_path / f"{is_small}.pt", trainable_only=is_small)
        assert score(ik.load_model(file, lora(base(kind)))) == pytest.approx(score(model), rel=1e-6)


@each_kind
def test_best_and_averaged_weights_and_their_files(kind, base, new, tmp_path):
    model, whole, small = new(kind), tmp_path / "whole.pt", tmp_path / "small.pt"
    callbacks = [
        EarlyStopping(mode="max", patience=5, restore_best_weights=True),
        WeightAveraging(),
        ModelCheckpoint(whole),
        ModelCheckpoint(small, trainable_only=True),
    ]
    if kind != "fp4":  # with the user's code in the run, the base is copied too
        callbacks.append(LambdaCallback(on_epoch_end=lambda *_: own_loss(model.module)))
    scores = fit(model, X, epochs=3, validation_data=X, callbacks=callbacks)["val_loss"]
    assert score(model) == pytest.approx(max(scores)) and max(scores) > scores[-1]
    assert small.stat().st_size < whole.stat().st_size / 4
    assert score(ik.load_model(small, lora(base(kind)))) == pytest.approx(scores[-1])
    assert score(ik.load_model(whole, lora(base(kind, 1)))) == pytest.approx(scores[-1])
    with pytest.raises(ValueError, match="of another base"):
        ik.load_model(small, lora(base(kind, 1)))


@both_sizes
@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_loaded_weights_bring_their_scales(kind, replicas, new, tmp_path):
    source, model = new(kind), new(kind, 1, replicas=replicas)
    source.save_weights(file := tmp_path / "weights.safetensors")
    score(model)
    model.load_weights(file)
    assert fit(model, X, epochs=2)["loss"] == pytest.approx(fit(source, X, epochs=2)["loss"], 1e-5)


def test_codes_and_numbers_are_not_taken_for_each_other(base, tmp_path):
    coded = ik.Model(base("int8"))
    plain = ik.Model(tiny(hidden_size=128, intermediate_size=192, head_dim=32))
    for source, target in ((coded, plain), (plain, coded)):
        source.save_weights(file := tmp_path / "weights.safetensors")
        with pytest.raises(ValueError, match="quantised only in the file, or only here"):
            target.load_weights(file)
    coded.save(tmp_path / "model.pt")
    with pytest.raises(ValueError, match="Build the module"):
        ik.load_model(tmp_path / "model.pt")


@both_sizes
def test_a_resume_over_a_freshly_loaded_base_is_exact(kind, new, tmp_path):
    def run(name, stop=None):
        def begin(epoch, logs):
            if epoch == stop:
                raise KeyError(epoch)

        callbacks = [BackupAndRestore(tmp_path / name), LambdaCallback(on_epoch_begin=begin)]
        callbacks.append(EarlyStopping(patience=5, restore_best_weights=True))
        options = {"epochs": 3, "batch_size": 5, "shuffle": True, "validation_data": X}
        return (model := new(kind)).module, fit(model, X, callbacks=callbacks, **options)["loss"]

    with pytest.raises(KeyError):
        run("broken", stop=2)
    (resumed, losses), (unbroken, expected) = run("broken"), run("unbroken")
    assert losses == expected
    assert_same(resumed, unbroken, 0)


@both_sizes
def test_plan_and_summary_count_what_is_there(kind, base, new):
    model, lines = new(kind), []
    twin = compiled(lora(tiny(hidden_size=128, intermediate_size=192, head_dim=32)), sgd, None)
    report, state = model.plan(X), model.module.state_dict()
    held = sum(each.nbytes for each in (*state.values(), *2 * [*model.module.buffers()]))
    assert report.stages[0].total.parameter_bytes == pytest.approx(held, rel=0.02)
    assert report.stages[0].total.flops == pytest.approx(twin.plan(X).stages[0].total.flops, 0.05)
    for each in (model, twin):
        each.summary(print_fn=lines.append)
    assert lines[0] == lines[1]
    limited = new(kind, memory_limit=int(report.peak_bytes * 0.9))
    assert limited.plan(X).peak_bytes < report.peak_bytes
    assert_learns_as_the_loop(limited, lora(base(kind)))


def test_codes_in_a_floats_type_are_neither_converted_nor_unfrozen(base):
    model = compiled(base("stored as floats"), sgd, None, precision="float16")
    model.unfreeze()
    ours, theirs = (m.model.layers[0].mlp.up_proj for m in (model.module, base("stored as floats")))
    assert model.module.lm_head.weight.requires_grad and not ours.weight.requires_grad
    assert_same(ours, theirs, 0)


@pytest.mark.parametrize("bits", [4, 8])
def test_bare_layers_of_awkward_sizes(bits):
    options = {} if bits == 4 else {"has_fp16_weights": False}
    layer = bnb.nn.Linear4bit if bits == 4 else bnb.nn.Linear8bitLt

    def make():
        torch.manual_seed(0)
        layers = layer(128, 64, **options), nn.Tanh(), layer(64, 10, **options), nn.Linear(10, 3)
        return nn.Sequential(*layers).to("cpu")

    model, plain, x, y = compiled(make(), sgd), make(), torch.randn(8, 128), torch.arange(8) % 3
    losses = fit(model, x, y, epochs=3, validation_data=(x, y))["loss"]
    assert losses == pytest.approx(loop(plain, 3, lambda m: F.cross_entropy(m(x), y)), rel=1e-5)
    assert_same(model.module, plain, 1e-5)


def test_what_cannot_work_is_refused(new, tmp_path):
    with pytest.raises(ValueError, match="merge=True"):
        new("fp4").export(tmp_path / "model.pt2", X)
    for options in ({"pipeline": 2}, {"replicas": 2, "shard": "weights"}):
        with pytest.raises(ValueError, match="cannot divide quantised weights"):
            new("fp4", **options)
    with pytest.raises(CompileError, match="it has quantised weights"):
        fit(new("fp4", jit_compile=True), X)
