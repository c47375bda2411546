"""A loss of the user's own gives the whole batch's update when it is split, or is refused."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ipukeras as ik
from ipukeras.compiler_core import rng
from tests.support import meshes
from tests.support.own_steps import Towers
from tests.support.training import assert_same, compiled, fit, mlp, notices, plain_loop, sgd, table


def triplets(output, y):
    apart, same = torch.cdist(output, output + 1e-3), y[:, None] == y
    same &= ~torch.eye(len(y), dtype=torch.bool)
    return (apart * same).sum() / same.sum().clamp_min(1)


ADDITIVE = {
    "mean": lambda o, y: F.cross_entropy(o, y),
    "sum": lambda o, y: F.cross_entropy(o, y, reduction="sum") / 10,
    "dict": lambda o, y: {"a": F.cross_entropy(o, y), "b": o.square().mean()},
    "label 0 ignored": lambda o, y: F.cross_entropy(o, y, ignore_index=0),
}
COUPLED = {
    "class weights": lambda o, y: F.cross_entropy(o, y, torch.tensor([1.0, 2.0, 5.0])),
    "root": lambda o, y: F.cross_entropy(o, y).sqrt(),
    "sum and mean": lambda o, y: F.cross_entropy(o, y) + o.square().sum() / 50,
    "variance": lambda o, y: F.cross_entropy(o, y) + 0.05 * o.var(0).sum(),
    "triplets": lambda o, y: F.cross_entropy(o, y) + triplets(o, y),
    "hardest rows": lambda o, y: F.cross_entropy(o, y, reduction="none").topk(4)[0].mean(),
    "global dice": lambda o, y: 1 - (o.softmax(1) * F.one_hot(y, 3)).sum() / o.sigmoid().sum(),
}


def total(loss):
    return sum(loss.values()) if isinstance(loss, dict) else loss


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ADDITIVE | COUPLED)
def test_any_loss_gives_the_whole_batchs_update_and_value(name, seed):
    torch.manual_seed(seed)
    loss, size = (ADDITIVE | COUPLED)[name], random.Random(seed).randint(2, 7)
    x, y, module = *table(35), mlp()
    expected = plain_loop(module, sgd, lambda m, at: total(loss(m(x[at]), y[at])), 35, 13)
    model = compiled(module, sgd, loss, ["accuracy"], micro_batch_size=size)
    with notices() as said:
        fit(model, x, y, batch_size=13)
    assert_same(module, expected)
    assert any("runs twice" in line for line in said) == (name in COUPLED)
    found = model.evaluate(x, y, 35, 0, return_dict=True)
    assert found == pytest.approx(
        compiled(expected, sgd, loss, ["accuracy"]).evaluate(x, y, 35, 0, return_dict=True),
        rel=1e-5,
    )
    assert found["loss"] == pytest.approx(total(loss(expected(x), y)).item(), rel=1e-5)


@pytest.mark.parametrize("ignored", [-100, 255, 0])
def test_padding_that_first_comes_in_a_later_batch_is_noticed(ignored):
    x, y, module = torch.randn(36, 4, 5), torch.randint(1, 3, (36, 4)), mlp()
    y[24:29, 1:] = ignored

    def loss(output, target):
        return F.cross_entropy(output.mT, target, ignore_index=ignored)

    expected = plain_loop(module, sgd, lambda m, at: loss(m(x[at]), y[at]), 36, 12)
    with notices() as said:
        fit(compiled(module, sgd, loss, micro_batch_size=4), x, y, batch_size=12)
    assert_same(module, expected)
    assert not said


def test_a_coupling_that_begins_in_a_later_epoch_or_at_zero_weights_is_noticed():
    share = [0.0]

    def loss(output, target):
        return F.cross_entropy(output, target) + share[0] * output.var(0).sum()

    def ranking(output, target):
        return F.softplus((output[:, 0, None] - output[:, 0]) * (target[:, None] - target)).mean()

    x, y, module = *table(24), mlp()
    nn.init.zeros_(module[2].weight)
    for function in (ranking, loss):
        trained = []
        for size in (None, 4):
            ramp = ik.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: share.insert(0, n / 2))
            trained.append(copy.deepcopy(module))
            model = compiled(trained[-1], sgd, function, micro_batch_size=size)
            fit(model, x, y, batch_size=12, epochs=2, callbacks=[ramp])
        assert_same(*trained)


def speech(reduction):
    import transformers

    config = transformers.Wav2Vec2Config(
        **{"vocab_size": 6, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
        **{"intermediate_size": 8, "conv_dim": (4,), "conv_stride": (4,), "conv_kernel": (4,)},
        **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        ctc_loss_reduction=reduction,
    )
    labels = torch.randint(1, 6, (8, 6))
    labels[:4, 2:] = -100
    return transformers.Wav2Vec2ForCTC(config), {
        "input_values": torch.randn(8, 160),
        "labels": labels,
    }


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_ctc_is_a_mean_or_sum_over_sequences(reduction):
    module, x = speech(reduction)
    expected = module.eval()(**x).loss.item()
    model = compiled(module, loss=None, micro_batch_size=4)
    assert model.evaluate(x, verbose=0) == pytest.approx(expected, rel=1e-5)
    if reduction == "mean":
        whole = compiled(module, loss=None)
        assert whole.evaluate(x, batch_size=5, verbose=0) == pytest.approx(expected, rel=1e-5)
    with notices() as said:
        fit(model, x)
    assert not said and model._state.setup.training.opaque_losses[0].reduction.leaf < 0


def test_clip_is_cached_at_its_towers():
    import transformers

    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    text = sizes | {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    module = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=4)
    )
    ids, images = torch.randint(9, (10, 5)), torch.randn(10, 3, 8, 8)
    x = {"input_ids": ids, "pixel_values": images, "return_loss": True}
    expected = plain_loop(module, sgd, lambda m, _: m(**x).loss, 10, 10)
    with notices() as said:
        compiled(module, sgd, None, micro_batch_size=3).fit([x].__iter__, verbose=0)
    assert_same(module, expected, 1e-4)
    assert "'vision_model'" in said[0] and "'text_model'" in said[0]


@pytest.mark.parametrize(
    "options",
    [
        {"micro_batch_size": 4, "jit_compile": True},
        {"replicas": 2},
        {"pipeline": ["right"]},
        {"micro_batch_size": 4, "recompute": ["left", "right"], "clip_norm": 100.0},
        {"micro_batch_size": 4, "precision": "mixed_float16", "loss_scaling": 256},
        {"memory_limit": "1MiB", "micro_batch_size": 4},
    ],
    ids=str,
)
def test_a_module_that_compares_rows_keeps_every_option(options, captures):
    x, y, module = torch.randn(22, 5), torch.randn(22, 3), Towers()
    expected = plain_loop(module, sgd, lambda m, at: m(x[at], y[at]), 22, 12, epochs=2)
    model = meshes.compiled(module, sgd, None, **{"micro_batch_size": None, **options})
    fit(model, x, y, batch_size=12, epochs=2)
    tolerance = 2e-2 if "precision" in options else 1e-5
    assert_same(model.module, expected, tolerance)
    assert model.evaluate(x, y, 22, 0) == pytest.approx(expected(x, y).item(), rel=tolerance)


class Views(nn.Module):
    """Two noisy views end to end, through dropout and batch norm, and a centre as DINO has."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
        self.register_buffer("centre", torch.zeros(4))

    def encode(self, x):
        views = torch.cat([x, x])
        return self.body(views + 0.1 * torch.randn_like(views))

    def score(self, first, second):
        self.centre = 0.5 * self.centre + 0.5 * first.detach().mean(0)
        return F.cross_entropy((first - self.centre) @ second.T, torch.arange(len(first)))

    def forward(self, x):
        return self.score(*self.encode(x).chunk(2))


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}, {"replicas": 2}], ids=str)
def test_both_passes_draw_the_same_numbers_and_buffers_change_once(options, captures):
    x, module = torch.randn(12, 5), Views()

    def loss_of(module, rows):
        outputs = []
        for number, part in enumerate(x.split(4)):
            with rng.Borrower().keyed(rng.mix(0, 0, number), torch.device("cpu")):
                outputs.append(module.encode(part).chunk(2))
        return module.score(*map(torch.cat, zip(*outputs, strict=True)))

    expected = plain_loop(module, sgd, loss_of, 12, 12)
    model = meshes.compiled(module, sgd, None, **options)
    fit(model, x, batch_size=12)
    assert_same(model.module, expected)


class Mixup(nn.Linear):
    def forward(self, x):
        return super().forward(x + x.flip(0)).square().mean()


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(5, 5)

    def forward(self, x):
        noise = torch.randn_like(x)
        error = F.mse_loss(self.body(x + noise), noise)
        return error.sqrt() if self.has_root else error


def test_a_random_loss_is_split_only_where_that_is_exact():
    denoiser, x = Denoiser(), torch.randn(12, 5)
    denoiser.has_root = False
    with notices() as said:
        fit(compiled(denoiser, loss=None, micro_batch_size=4), x)
    assert not said
    denoiser.has_root = True
    for module, message in ((denoiser, "random numbers"), (Mixup(5, 2), "each row alone")):
        before = copy.deepcopy(module)
        with pytest.raises(ValueError, match=f"does not add up.*{message}"):
            fit(compiled(module, loss=None, micro_batch_size=4), x)
        assert_same(module, before, tolerance=0)


def test_weights_are_refused_for_a_loss_without_rows():
    with pytest.raises(ValueError, match="compares rows"):
        fit(compiled(mlp(), loss=COUPLED["triplets"]), *table(), class_weight={0: 2.0})


def test_a_torchvision_detector_trains_on_its_dict_of_losses():
    from torchvision.models.detection import FCOS
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone = nn.Conv2d(3, 32, 8, 8)
    backbone.out_channels = 32
    anchors = AnchorGenerator(((8,),), ((1.0,),))
    module = FCOS(backbone, 3, min_size=32, max_size=32, anchor_generator=anchors)
    images = torch.rand(6, 3, 32, 32)
    boxes = [torch.tensor([[2.0, 2.0, 12.0 + 3 * n, 15.0 + 2 * n]]) for n in range(6)]
    targets = [{"boxes": each, "labels": torch.tensor([1])} for each in boxes]
    terms = {name: term.item() for name, term in module(images, targets).items()}
    expected = plain_loop(module, sgd, lambda m, _: total(m(images, targets)), 6, 6)
    for size in (None, 2):
        model = compiled(copy.deepcopy(module), sgd, None, micro_batch_size=size)
        logs = model.train_on_batch(images, targets, return_dict=True)
        assert logs == pytest.approx({"loss": sum(terms.values()), **terms}, rel=1e-5)
        assert_same(model.module, expected)


class Penalised(nn.Sequential):
    def forward(self, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)
        return {"loss": (slope.norm(dim=1) - 1).square().mean(), "slope": slope}


@pytest.mark.parametrize("size", [None, 4])
def test_a_gradient_penalty_trains_evaluates_and_predicts(size):
    x, module = torch.randn(10, 5), Penalised(*mlp())
    expected = plain_loop(module, sgd, lambda m, _: m(x)["loss"], 10, 10)
    model = compiled(module, sgd, None, micro_batch_size=size)
    history = fit(model, x, validation_data=(x,))
    assert_same(module, expected)
    assert history["val_loss"] == pytest.approx([expected(x)["loss"].item()])
    slopes = torch.from_numpy(model.predict(x, verbose=0)["slope"])
    torch.testing.assert_close(slopes, expected(x)["slope"])


@pytest.mark.parametrize("squashes", [False, True])
def test_dice_takes_masks_of_class_numbers(squashes):
    x, y, layer = torch.randn(6, 2, 4, 5), torch.randint(3, (6, 4, 5)), nn.Conv2d(2, 3, 1)
    y[0, 0] = -100
    chances = layer(x).softmax(1) * (y >= 0)[:, None]
    labels = torch.stack([y == number for number in range(3)], 1)
    overlap = 2 * (chances * labels).sum((1, 2, 3)) / (chances + labels).sum((1, 2, 3))
    accuracy = (layer(x).argmax(1) == y)[y >= 0].float().mean()
    module = nn.Sequential(layer, nn.Softmax(1) if squashes else nn.Identity())
    found = compiled(module, loss="dice", metrics=["accuracy"]).evaluate(x, y, 4, verbose=0)
    assert found == pytest.approx([1 - overlap.mean().item(), accuracy.item()], rel=1e-5)


@pytest.mark.parametrize("length", [3, 4])
def test_torchs_cross_entropy_follows_class_axis(length):
    x, y, module = torch.randn(6, length, 5), torch.randint(3, (6, length)), mlp()
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]), label_smoothing=0.1)
    model = compiled(module, loss=loss, class_axis=-1, micro_batch_size=4)
    for target, flat in ((y, y.flatten()), (F.one_hot(y).float(), F.one_hot(y.flatten()).float())):
        expected = loss(module(x).flatten(0, 1), flat).item()
        assert model.evaluate(x, target, verbose=0) == pytest.approx(expected)


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16", "bfloat16"])
@pytest.mark.parametrize("family", ["BertForMaskedLM", "GPT2LMHeadModel"])
def test_a_language_model_with_dropout_is_found_to_be_a_mean_over_its_labels(family, precision):
    import transformers

    kind = getattr(transformers, family)
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 20}
    ids = torch.randint(1, 20, (12, 9))
    labels = ids.where(torch.arange(9) < torch.randint(2, 10, (12, 1)), -100)
    module = kind(kind.config_class(**sizes))
    module.register_forward_hook(lambda *_: None)  # or its loss would be known, not measured
    model = compiled(module, loss=None, micro_batch_size=4, precision=precision)
    with notices() as said:
        fit(model, {"input_ids": ids, "labels": labels})
    (loss,) = model._state.setup.training.opaque_losses
    assert not said and loss.reduction == ("labels", 0, -100, family.startswith("GPT"))


def test_the_balance_of_a_mixture_of_experts_is_that_of_the_whole_batch():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 30}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, **heads, output_router_logits=True)
    module, ids = transformers.MixtralForCausalLM(config), torch.randint(30, (8, 6))
    x = {"input_ids": ids, "labels": ids}
    expected = plain_loop(module, sgd, lambda m, _: m(**x).loss, 8, 8)
    fit(compiled(module, sgd, None, micro_batch_size=2), x)
    assert_same(module, expected, 2e-7)


class Sampler(Towers):
    """Samples features of each row, as a two-stage detector samples boxes. So far it takes all."""

    def forward(self, x, y):
        features = self.left(x)
        sampled = torch.stack([row[torch.randperm(3).sort().values] for row in y])
        return F.cross_entropy(features @ self.right(sampled).T, torch.arange(len(x)))


def test_layers_after_draws_for_each_row_get_the_whole_batch():
    with notices() as said:
        fit(
            compiled(Sampler(), loss=None, micro_batch_size=4), torch.randn(8, 5), torch.randn(8, 3)
        )
    assert said[0].endswith("through 'left'")


def test_a_module_that_takes_one_row_at_a_time_trains_in_parts_of_one():
    class Single(nn.Linear):
        def forward(self, x, y):
            return F.cross_entropy(super().forward(x.view(5)), y[0])

    x, y, module = *table(6), Single(5, 3)
    expected = plain_loop(
        module, sgd, lambda m, _: F.cross_entropy(x @ m.weight.T + m.bias, y), 6, 6
    )
    fit(compiled(module, sgd, None, micro_batch_size=1), x, y)
    assert_same(module, expected)
