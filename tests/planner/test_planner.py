import itertools
import re

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import ipukeras as ik
from benchmarks.tensor_memory import allocations, measure
from ipukeras.planner.sizes import parse_memory_limit, readable
from tests.support.towers import Residual, Tower, assert_same_state, compiled, rows, tower
from tests.support.training import notices

GENERATOR_STATES = 2**15  # bytes that saved random generators take, which the planner ignores


def peak(module, x, y, optimizer="sgd", **options):
    return compiled(module, optimizer, **options).plan(x, y, len(x)).peak_bytes


class Branching(Residual):
    def forward(self, x):
        return super().forward(x) if x.isfinite().all() else x


def convolutions():
    layers = [
        m for _ in range(3) for m in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
    ]
    return nn.Sequential(
        nn.Linear(5, 2048), nn.Unflatten(1, (8, 16, 16)), *layers, nn.Flatten(), nn.Linear(2048, 3)
    )


@pytest.mark.parametrize(
    ("make", "count", "options"),
    [
        (tower, 500, {}),
        (lambda: tower(dropout=0.1), 500, {"recompute": True}),
        # Native bfloat16 products take some 25 KB of workspace a thread, so this must be larger.
        (tower, 5000, {"micro_batch_size": 1500, "precision": "mixed_bfloat16"}),
        (lambda: tower(inner=4000), 2, {"optimizer": "adam", "precision": "bfloat16"}),
        (lambda: tower(inner=4000), 4, {"optimizer": "lamb", "micro_batch_size": 2}),
        (lambda: tower(inner=4000), 2, {"optimizer": "adafactor"}),
        (convolutions, 32, {"optimizer": "rmsprop"}),
        (lambda: Tower([Branching(inner=64) for _ in range(4)]), 500, {}),
    ],
)
def test_the_prediction_matches_the_allocator(make, count, options):
    model, (x, y) = compiled(make(), **options), rows(count)
    predicted = model.plan(x, y, count).peak_bytes
    assert predicted == pytest.approx(measure(model, x, y, warm_up_rows=count)[0], rel=0.15)


def test_the_table_adds_up():
    module, (x, y) = tower(2), rows(50)
    module.blocks[1].up.weight = module.blocks[0].up.weight
    module.stem.requires_grad_(False)
    report = compiled(module, "adam", micro_batch_size=10).plan(x, y, 50)
    total = report.stages[0].total
    with FlopCounterMode(display=False) as counter:
        module(x[:10]).sum().backward()
    assert total.flops == counter.get_total_flops()
    assert total.parameter_bytes == sum(weight.nbytes for weight in module.parameters())
    gradients = [weight.grad for weight in module.parameters() if weight.requires_grad]
    assert total.gradient_bytes == sum(gradient.nbytes for gradient in gradients)
    assert total.optimizer_bytes == sum(2 * gradient.nbytes + 4 for gradient in gradients)
    for words in ("stem", "blocks.1", "Activations", "Predicted peak", "10 of 50 rows"):
        assert words in str(report)


@pytest.mark.parametrize("block", [Residual, Branching])
def test_planning_changes_nothing_and_allocates_no_activations(block):
    module = Tower([block(inner=4096, norm=nn.BatchNorm1d, dropout=0.5)]).eval()
    model, (x, y) = compiled(module, "adam", jit_compile="auto"), rows(10_000)
    generator, reports = torch.get_rng_state(), []
    events = allocations(lambda: reports.append(model.plan(x, y, len(x))))
    assert max(event["alive"] for event in events) < reports[0].peak_bytes / 100
    assert reports[0].compiled is (block is Residual)
    assert ("real rows" in str(reports[0])) is (block is Branching)
    assert_same_state(model.module, module, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not (model.optimizer.state or model.module.training)


def test_hooks_keep_nothing_from_a_plan_and_lazy_layers_are_made():
    model, seen = compiled(nn.Sequential(nn.LazyLinear(3), nn.Tanh())), []
    model.module[1].register_forward_hook(lambda *call: seen.append(call[2]))
    assert model.plan(*rows(64), 64).stages[0].total.parameter_bytes == 18 * 4
    assert seen == []


def test_a_mistake_in_the_data_gives_torchs_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        compiled(tower(1)).plan(torch.randn(8, 4), rows(8)[1])


def test_the_limit_takes_the_cheapest_recomputation_that_fits():
    module, (x, y) = Tower([Residual(inner=inner) for inner in (64, 128, 96)]), rows(400)
    choices = [c for n in range(4) for c in itertools.combinations(range(3), n)]
    reports = [
        compiled(module, recompute=[f"blocks.{n}" for n in c]).plan(x, y, 400) for c in choices
    ]
    for limit in sorted({report.peak_bytes for report in reports}):
        chosen = compiled(module, memory_limit=limit).plan(x, y, 400)
        least = min(r.stages[0].total.flops for r in reports if r.peak_bytes <= limit)
        assert chosen.peak_bytes <= limit and chosen.micro_batch_size == 400
        assert chosen.stages[0].total.flops == least


def test_the_limit_then_splits_the_batch_and_learns_the_same():
    module, (x, y) = tower(2), rows(600)
    limit = peak(module, x, y, recompute=True) // 2
    model, plain = compiled(module, memory_limit=limit), compiled(module)
    size = model.plan(x, y, 600).micro_batch_size
    larger = -(-600 // (-(-600 // size) - 1))
    assert peak(module, x, y, recompute=True, micro_batch_size=larger) > limit
    for each in (model, plain, plain):
        each.train_on_batch(x, y)
    assert measure(model, x, y)[0] <= limit + GENERATOR_STATES
    assert_same_state(model.module, plain.module)


def test_splitting_says_who_notices():
    module, (x, y) = tower(1, norm=nn.BatchNorm1d), rows(200)
    limit = peak(module, x, y) // 4
    model = compiled(
        module, loss=lambda *pair: nn.functional.cross_entropy(*pair), memory_limit=limit
    )
    with notices() as lines:
        model.fit(x, y, 200, epochs=2, verbose=0)
    (line,) = [line for line in lines if "splitting 200 rows" in line]
    assert "batch norm (blocks.0.norm" in line


@pytest.mark.parametrize("given", [{}, {"recompute": False}, {"micro_batch_size": 50}], ids=str)
def test_the_refusal_names_the_least_that_fits(given):
    module, (x, y) = tower(2, norm=nn.BatchNorm1d), rows(101)
    model = compiled(module, memory_limit="1KiB", **given)
    with pytest.raises(ValueError, match="is too little") as refusal:
        model.fit(x, y, 101, verbose=0)
    assert_same_state(model.module, module, rtol=0, atol=0)
    least = re.search(r"would fit is memory_limit='(\S+)'", str(refusal.value))[1]
    report = compiled(module, memory_limit=least, **given).plan(x, y, 101)
    assert report.micro_batch_size == given.get("micro_batch_size", 3)  # 2 would leave one row
    assert not (report.recompute and "recompute" in given)
    with pytest.raises(ValueError, match="is too little"):
        peak(module, x, y, memory_limit=report.peak_bytes - 110, **given)


def test_a_chosen_micro_batch_never_leaves_batch_norm_one_row():
    module, (x, y) = tower(1, inner=512, norm=nn.BatchNorm1d), rows(63 + 22)
    limit = peak(module, x[:63], y[:63], micro_batch_size=21)
    model, sizes = compiled(module, memory_limit=limit, recompute=False), []
    model.train_on_batch(x[:63], y[:63])
    model.module.head.register_forward_hook(lambda *call: sizes.append(len(call[2])))
    model.fit(x, y, 63, verbose=0)
    assert sizes == [21, 21, 21, 20, 2]


def test_a_tight_limit_keeps_the_step_eager():
    module, (x, y) = tower(1), rows(100)
    least = peak(module, x, y)
    models = [compiled(module, memory_limit=n * least, jit_compile="auto") for n in (1, 2)]
    assert [model.plan(x, y, 100).compiled for model in models] == [False, True]


def test_a_larger_batch_or_an_unfreeze_is_planned_again():
    module, (x, y) = tower(2), rows(800)
    limit = peak(module, x[:400], y[:400])
    model = compiled(module, memory_limit=limit)
    model.freeze("stem", "blocks")
    with notices() as lines:
        model.train_on_batch(x, y)
    assert not lines
    model.unfreeze()
    batches = iter([(x[:size], y[:size]) for size in (20, 800)])
    with notices() as lines:
        model.fit(batches, verbose=0)
    assert "to fit" in lines[0]
    assert measure(model, x, y)[0] <= limit + GENERATOR_STATES


def test_a_run_resumed_at_a_short_batch_keeps_its_plan(tmp_path):
    module, (x, y) = tower(1, norm=nn.BatchNorm1d, dropout=0.2), rows(260)
    limit = peak(module, x[:200], y[:200]) // 5

    def fit(*callbacks):
        model = compiled(module, memory_limit=limit)
        model.fit(x, y, 200, epochs=2, verbose=0, callbacks=callbacks)
        return model.module

    def crash(batch, logs):
        if batch == 1:
            raise OSError

    with pytest.raises(OSError):
        stop = ik.callbacks.LambdaCallback(on_train_batch_begin=crash)
        fit(ik.callbacks.BackupAndRestore(tmp_path, save_freq=1), stop)
    assert_same_state(fit(ik.callbacks.BackupAndRestore(tmp_path)), fit(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_grouped_convolution_costs_three_forward_passes(kind):
    module = nn.Sequential(nn.PReLU(), kind(8, 16, 3, padding=1, groups=4), nn.Flatten())
    report = compiled(module).plan(torch.randn(2, 8, 5, 5), torch.tensor([0, 1]), 2)
    assert report.stages[0].total.flops == 3 * 2 * (2 * 5 * 5 * 16) * (2 * 3 * 3)


def test_stages_are_balanced_by_cost():
    x, y = rows(256)
    report = compiled(tower(12, inner=256), pipeline=4).plan(x, y, 256)
    assert report.pipeline == ("blocks.3", "blocks.6", "blocks.9")
    assert report.idle_share == pytest.approx(3 / 19, abs=0.02)
    assert "Stage 4" in str(report) and "idle share" in str(report)
    uneven = Tower([Residual(inner=inner) for inner in (768, 256, 256, 256)])
    assert compiled(uneven, pipeline=2).plan(x, y, 256).pipeline == ("blocks.1",)


def test_gpipe_holds_more_and_named_stages_are_kept():
    options, (x, y) = {"pipeline": ["blocks.2"], "micro_batch_size": 100}, rows(800)
    both = [
        compiled(tower(), pipeline_schedule=s, **options).plan(x, y, 800) for s in ("1f1b", "gpipe")
    ]
    assert [block.name for block in both[0].stages[1].blocks][:2] == ["blocks.2", "blocks.3"]
    assert both[1].peak_bytes > 2 * both[0].peak_bytes


def test_blocks_are_opened_for_more_stages_up_to_the_layers():
    assert len(compiled(tower(1), pipeline=5).plan(*rows(8)).stages) == 5
    with pytest.raises(ValueError, match=r"6 stages.*at most 5"):
        compiled(tower(1), pipeline=6).plan(*rows(8))


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("897MiB", 897 * 2**20),
        (" 1.5\u00a0gb\n", 15 * 10**8),
        (".5KiB", 512),
        ("12", 12),
        (2e9, 2 * 10**9),
    ],
)
def test_limits_as_people_write_them(given, size):
    assert parse_memory_limit(given) == size
    assert size <= parse_memory_limit(readable(size, rounds_up=True)) < size * 1.01


@pytest.mark.parametrize(
    "given",
    ["", "8G", "1,5GB", "-1MiB", "lots", "9" * 10**4, 0, 0.8, True, float("nan"), [1]],
    ids=lambda given: repr(given)[:9],
)
def test_other_limits_are_refused_at_compile(given):
    with pytest.raises(ValueError, match="must be a positive number of bytes"):
        compiled(tower(1), memory_limit=given)
