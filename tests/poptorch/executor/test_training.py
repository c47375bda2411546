import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ipukeras import poptorch
from tests.poptorch.support import (
    Calls,
    Regression,
    assert_same_state,
    batching,
    plain_step,
    rows,
    with_twin,
)


def signs(count):
    return torch.randn(count).sign()


LOSSES = {
    nn.L1Loss: lambda out: (out, torch.randn(4, 3)),
    nn.MSELoss: lambda out: (out, torch.randn(4, 3)),
    nn.SmoothL1Loss: lambda out: (out, torch.randn(4, 3)),
    nn.CrossEntropyLoss: lambda out: (out, torch.randint(3, (4,))),
    nn.NLLLoss: lambda out: (out.view(2, 3, 2, 1).log_softmax(1), torch.randint(3, (2, 2, 1))),
    nn.BCELoss: lambda out: (out.sigmoid(), torch.rand(4, 3)),
    nn.BCEWithLogitsLoss: lambda out: (out, torch.rand(4, 3)),
    nn.KLDivLoss: lambda out: (out, torch.rand(4, 3)),
    nn.PoissonNLLLoss: lambda out: (out, torch.rand(4, 3)),
    nn.HingeEmbeddingLoss: lambda out: (out[:, 0], signs(4)),
    nn.SoftMarginLoss: lambda out: (out[:, 0], signs(4)),
    nn.CosineEmbeddingLoss: lambda out: (out, torch.randn(4, 3), signs(4)),
    nn.MarginRankingLoss: lambda out: (out[:, 0], torch.randn(4), signs(4)),
    nn.TripletMarginLoss: lambda out: (out, torch.randn(4, 3), torch.randn(4, 3)),
    nn.CTCLoss: lambda out: (out[:, None].log_softmax(2), torch.tensor([[1, 2]]), [4], [2]),
}


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("kind", LOSSES)
def test_each_built_in_loss_is_found_without_being_returned(kind, reduction):
    def loss_of(output):
        with torch.random.fork_rng():
            torch.manual_seed(1)
            return kind(reduction=reduction)(*LOSSES[kind](output))

    def forward(self, x):
        loss_of(self.layer(x))

    model, twin = with_twin(Calls(forward, layer=nn.Linear(3, 3)))
    x, executor = torch.randn(4, 3), poptorch.trainingModel(model)
    for _ in range(2):
        assert executor(x) is None
        plain_step(twin, loss_of(twin.layer(x)).sum())
    assert_same_state(model, twin)
    direct = poptorch.inferenceModel(Calls(lambda _, output: loss_of(output)))
    torch.testing.assert_close(direct(x), loss_of(x))


def test_a_small_network_converges_and_a_new_rate_takes_over():
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    x, y = torch.randn(6), torch.randn(6)
    executor = poptorch.trainingModelWithLoss(model, nn.L1Loss(reduction="sum"))
    first = executor(x, y)[1]
    for rate in (0.01, 0.0005):
        executor.setOptimizer(torch.optim.SGD(model.parameters(), lr=rate))
        for _ in range(100):
            output, loss = executor(x, y)
    assert loss < 0.05 < first
    torch.testing.assert_close(output, y, atol=0.02, rtol=0)


def test_each_output_precedes_the_update_that_it_feeds():
    model = nn.Sequential(nn.Linear(3, 5), nn.LogSoftmax(1))
    executor = poptorch.trainingModelWithLoss(model, nn.NLLLoss())
    for _ in range(3):
        x = torch.randn(2, 3)
        expected = model(x).detach()
        torch.testing.assert_close(executor(x, torch.tensor([1, 4]))[0], expected)
        assert not torch.equal(model(x), expected)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (
            lambda: Calls(
                lambda s, x: s.fc(s.rnn(x)[0][-1]), rnn=nn.LSTM(4, 3), fc=nn.Linear(3, 2)
            ),
            (5, 2, 4),
        ),
        (
            lambda: nn.Sequential(
                nn.InstanceNorm1d(3, affine=True), nn.Flatten(), nn.Linear(12, 2)
            ),
            (2, 3, 4),
        ),
        (
            lambda: nn.Sequential(
                nn.InstanceNorm3d(2, affine=True), nn.Flatten(), nn.Linear(16, 2)
            ),
            (2, 2, 2, 2, 2),
        ),
        (lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten()), (2, 1, 3, 3)),
    ],
)
def test_layers_with_state_train_as_in_a_plain_loop(layers, shape):
    model, twin = with_twin(layers())
    x, y = torch.randn(shape), torch.tensor([0, 1])
    executor = poptorch.trainingModelWithLoss(model, F.cross_entropy)
    for _ in range(3):
        executor(x, y.int())
        plain_step(twin, F.cross_entropy(twin(x), y))
    assert_same_state(model, twin)


def combined(first, second):
    return poptorch.identity_loss(first + 3 * second, "none")


def stacked_by_assignment(first, second):
    both = torch.zeros(2)
    both[0], both[1:][0] = first, 3 * second
    return poptorch.identity_loss(both, "sum")


@pytest.mark.parametrize("join", [combined, stacked_by_assignment])
def test_a_loss_that_feeds_another_is_an_intermediate(join):
    def forward(self, x, y):
        return join(F.mse_loss(self.layer(x), y), F.l1_loss(self.layer(x), y))

    model, twin = with_twin(Calls(forward, layer=nn.Linear(3, 2)))
    x, y = rows(4)
    poptorch.trainingModel(model)(x, y)
    plain_step(twin, twin(x, y))
    assert_same_state(model, twin)


def test_arithmetic_after_the_last_mark_is_not_trained_on(capsys):
    def forward(self, x, y):
        loss = F.mse_loss(self.layer(x), y)
        loss *= 3
        return loss

    model, twin = with_twin(Calls(forward, layer=nn.Linear(3, 2)))
    x, y = rows(4)
    torch.testing.assert_close(poptorch.trainingModel(model)(x, y), twin(x, y).detach())
    plain_step(twin, F.mse_loss(twin.layer(x), y))
    assert_same_state(model, twin)
    assert "arithmetic on its loss" in capsys.readouterr().err


def test_a_term_added_after_the_last_mark_is_refused():
    def forward(self, x, y):
        return F.mse_loss(self.layer(x), y) + self.layer.weight.sum()

    with pytest.raises(poptorch.Error, match="combined with another term"):
        poptorch.trainingModel(Calls(forward, layer=nn.Linear(3, 2)))(*rows(4))


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_sum_may_be_returned_if_it_is_marked_or_detached(is_marked):
    def terms(self, x, y):
        return F.mse_loss(self.layer(x), y), self.layer.weight.sum()

    def forward(self, x, y):
        total = sum(terms(self, x, y))
        if is_marked:
            poptorch.identity_loss(total, "none")
        return total if is_marked else total.detach()

    model, twin = with_twin(Calls(forward, layer=nn.Linear(3, 2)))
    x, y = rows(4)
    error, penalty = terms(twin, x, y)
    torch.testing.assert_close(poptorch.trainingModel(model)(x, y), (error + penalty).detach())
    plain_step(twin, error + penalty if is_marked else error)
    assert_same_state(model, twin)


def test_unused_frozen_and_unlisted_parameters_stay():
    model = Regression(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2)))
    model.unused = nn.Parameter(torch.ones(2))
    model.body[0].bias.requires_grad = False
    listed = [model.unused, *model.body[0].parameters()]
    before = {name: value.clone() for name, value in model.state_dict().items()}
    poptorch.trainingModel(model, optimizer=torch.optim.AdamW(listed))(*rows(2))
    changed = [name for name, value in model.state_dict().items() if (value != before[name]).any()]
    assert changed == ["body.0.weight"]


def test_the_hooks_of_modules_and_of_weights_run():
    model, twin = with_twin(Regression())
    for each in (model, twin):
        each.body.register_forward_hook(lambda _, inputs, output: 2 * output)
        each.body.bias.register_hook(torch.zeros_like)
    x, y = rows(2)
    poptorch.trainingModel(model)(x, y)
    plain_step(twin, twin(x, y)[1])
    assert_same_state(model, twin)


def test_training_works_inside_no_grad_and_outputs_refuse_backward(tmp_path):
    model, twin = with_twin(Regression())
    executor = poptorch.trainingModel(model)
    for context in (torch.inference_mode, torch.no_grad):
        with context():
            x, y = rows(2)
            output, loss = executor(x, y)
        plain_step(twin, twin(x.clone(), y.clone())[1])
    assert_same_state(model, twin)
    with pytest.raises(poptorch.Error, match="backward"):
        loss.backward()
    torch.save(output, tmp_path / "output")
    assert type(torch.load(tmp_path / "output")) is type(output + 1) is torch.Tensor
    assert (f"{loss:.2f}", repr(loss)) == (f"{loss.item():.2f}", repr(loss.clone()))


def dropout_executor(seed=None, replicas=1):
    model = nn.Dropout(0.25)
    model.unused = nn.Parameter(torch.zeros(1))
    options = batching(replicas=replicas)
    if seed is not None:
        options.randomSeed(seed)
    return poptorch.trainingModelWithLoss(model, nn.L1Loss(), options)


def test_the_device_has_a_generator_of_its_own():
    ones = torch.ones(2, 2000)
    first, again, other = (dropout_executor(seed, replicas=2) for seed in (8, 8, 9))
    host_state = torch.get_rng_state()
    masks = [first(ones, ones)[0] for _ in range(2)]
    assert torch.equal(torch.get_rng_state(), host_state)
    assert (masks[0] == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert not torch.equal(*masks) and not torch.equal(*masks[0])
    assert torch.equal(again(ones, ones)[0], masks[0])
    assert not torch.equal(other(ones, ones)[0], masks[0])
    assert again.rng_state[0] == 8
    other.rng_state = again.rng_state
    assert torch.equal(other(ones, ones)[0], masks[1])


def test_anchors_show_weights_and_each_micro_batch_s_gradient():
    model, twin = with_twin(Regression())
    options = batching(iterations=2, accumulation=2)
    options.anchorTensor("gradient", "Gradient___body.bias", poptorch.OutputMode.All)
    options.anchorTensor("before", "body.bias").anchorTensor("after", "UpdatedVar___body.bias")
    executor = poptorch.trainingModel(model, options)
    with pytest.raises(AssertionError):
        executor.getTensorNames()
    x, y = rows(4)
    executor(x, y)
    gradients = []
    for start in (0, 2):
        losses = [twin(x[i : i + 1], y[i : i + 1])[1] for i in (start, start + 1)]
        gradients += [torch.autograd.grad(v, twin.body.bias, retain_graph=True)[0] for v in losses]
        before = twin.body.bias.detach().clone()
        plain_step(twin, sum(losses) / 2)
    torch.testing.assert_close(executor.getAnchoredTensor("gradient"), torch.cat(gradients))
    torch.testing.assert_close(executor.getAnchoredTensor("before"), before)
    torch.testing.assert_close(executor.getAnchoredTensor("after"), twin.body.bias.detach())
    assert {"body.weight", "Gradient___body.weight"} < set(executor.getTensorNames())
    with pytest.raises(AssertionError, match="No tensor with name other"):
        executor.getAnchoredTensor("other")
    with pytest.raises(poptorch.Error, match="Cannot anchor 'Add:0'"):
        poptorch.trainingModel(twin, poptorch.Options().anchorTensor("a", "Add:0"))(x, y)


def test_an_executor_that_compiles_midway_keeps_its_state(request):
    model, twin = with_twin(Regression())
    executor = poptorch.trainingModel(model, optimizer=poptorch.optim.Adam(model.parameters(), 0.1))
    reference = torch.optim.Adam(twin.parameters(), 0.1)
    for step in range(6):
        runs = request.getfixturevalue("captured_runs") if step >= 2 else None
        if step == 4:
            for each in (executor, twin):
                each.load_state_dict({name: 2 * w for name, w in twin.state_dict().items()})
        executor(*(batch := rows(4)))
        twin.zero_grad()
        twin(*batch)[1].backward()
        reference.step()
    assert_same_state(model, twin)
    assert len(runs) == 4


def test_a_gradient_hook_that_holds_its_weight_reads_the_trained_one():
    model, twin = with_twin(Regression())
    for weight in (model.body.weight, twin.body.weight):
        weight.register_hook(lambda gradient, weight=weight: gradient + 10 * weight.detach())
    executor = poptorch.trainingModel(model)
    for _ in range(3):
        executor(*(batch := rows(4)))
        plain_step(twin, twin(*batch)[1])
    assert_same_state(model, twin)


@pytest.mark.parametrize("reads_list, first_captured", [(True, 0), (False, 2)])
def test_a_module_that_lists_its_tensors_is_captured(request, reads_list, first_captured):
    def forward(self, x, y):
        weight, mean = self.held if reads_list else (self.norm.weight, self.norm.running_mean)
        output = self.norm(x * mean.clone().cos())[:, :2] * weight[:2]
        return F.mse_loss(output, y)

    norm = nn.BatchNorm1d(3)
    model, twin = with_twin(Calls(forward, norm=norm, held=[norm.weight, norm.running_mean]))
    executor = poptorch.trainingModel(model, batching(iterations=2))
    for call in range(first_captured + 1):
        runs = request.getfixturevalue("captured_runs") if call == first_captured else None
        x, y = rows(8)
        executor(x, y)
        for piece in zip(x.split(4), y.split(4), strict=True):
            plain_step(twin, twin(*piece))
    assert_same_state(model, twin)
    assert len(runs) == 2


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_captured_step_follows_a_schedule_as_the_eager_one_does(captured_runs, accumulation):
    body = nn.Sequential(nn.Linear(3, 2, bias=False), nn.BatchNorm1d(2))
    model, twin = with_twin(Regression(body))
    optimizers = [poptorch.optim.AdamW(model.parameters()), torch.optim.AdamW(twin.parameters())]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 3) for each in optimizers]
    executor = poptorch.trainingModel(model, batching(1, accumulation), optimizers[0])
    for _ in range(3):
        x, y = rows(4 * accumulation)
        executor(x, y)
        twin.zero_grad()
        for piece in zip(x.split(4), y.split(4), strict=True):
            (twin(*piece)[1] / accumulation).backward()
        optimizers[1].step()
        for schedule in schedules:
            schedule.step()
        executor.setOptimizer(optimizers[0])
    assert_same_state(model, twin)
    assert len(captured_runs) == 3 * accumulation and len(set(captured_runs)) == 1
