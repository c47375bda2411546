"""What an IPU's graph allows and autograd does not, checked against out-of-place forms."""

import pytest
import torch
from torch import nn

from ipukeras import poptorch
from tests.poptorch.support import Calls, assert_same_state, batching, infer, plain_step, with_twin
from tests.support.training import notices


def square(value):
    return poptorch.identity_loss(value**2, "sum")


def input_after_use(self, x):
    output = self.layer(x)
    x += 1
    return square(output)


def activation_after_use(self, x):
    output = self.layer(x).sigmoid()
    output[:, 1:] += 1
    return square(output)


def buffer_after_use(self, x):
    output = self.layer(x) * self.memory
    self.memory += 1
    return square(output)


def activation_into_buffer(self, x):
    output = self.layer(x) * self.memory
    self.memory.copy_(output[0])
    return square(output)


def plain_input(self, x):
    return square(self.layer(x.clone())), x + 1, self.memory


def plain_activation(self, x):
    return square(self.layer(x).sigmoid() + torch.tensor([0, 1])), x, self.memory


def plain_buffer(self, x):
    return square(self.layer(x) * self.memory), x, self.memory + 1


def plain_copy(self, x):
    output = self.layer(x) * self.memory
    return square(output), x, output[0].detach()


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize(
    ("forward", "plain"),
    [
        (input_after_use, plain_input),
        (activation_after_use, plain_activation),
        (buffer_after_use, plain_buffer),
        (activation_into_buffer, plain_copy),
    ],
)
def test_forward_may_overwrite_what_the_backward_pass_needs(request, forward, plain, is_captured):
    runs = request.getfixturevalue("captured_runs") if is_captured else [0] * 3
    model, twin = with_twin(Calls(forward, layer=nn.Linear(3, 2), memory=nn.Buffer(torch.ones(2))))
    x, expected = torch.randn(6, 3), []
    for piece in x.split(2):
        loss, changed, memory = plain(twin, piece)
        plain_step(twin, loss)
        twin.memory = memory
        expected.append(changed.clone())
    with notices() as said:
        poptorch.trainingModel(model, batching(iterations=3))(x)
    assert_same_state(model, twin)
    torch.testing.assert_close(x, torch.cat(expected))
    assert not (x.requires_grad or model.memory.requires_grad)
    assert len(runs) == 3 or forward is activation_into_buffer, said  # which stays eager


@pytest.mark.parametrize("is_captured", [False, True])
def test_changes_in_place_reach_the_caller_once(request, is_captured):
    runs = request.getfixturevalue("captured_runs") if is_captured else [0, 0]
    x = torch.zeros(4)
    output = infer(lambda x: x.add_(1), x, options=batching(iterations=2))
    assert x.tolist() == output.tolist() == [1] * 4 and len(runs) == 2
    x += 1
    assert output.tolist() == [1] * 4


def test_the_device_sees_separate_contiguous_inputs():
    transposed = torch.arange(6.0).view(2, 3).T
    assert infer(lambda x: x.view(-1).add_(1), transposed).tolist() == [1, 4, 2, 5, 3, 6]
    assert transposed.tolist() == [[1, 4], [2, 5], [3, 6]]
    expanded = torch.zeros(1).expand(3)
    assert infer(lambda x: x.add_(torch.arange(3)), expanded).tolist() == [0, 1, 2]
    shared = torch.ones(1)
    assert infer(lambda a, b: (a.add_(1), b), shared, shared) == (2, 1) and shared == 2


def test_a_change_of_shape_stays_on_the_device():
    x = torch.ones(2, 3)
    assert infer(lambda x: x.unsqueeze_(0).mul_(2), x).shape == (1, 2, 3)
    assert torch.equal(x, torch.full((2, 3), 2.0))


def test_tensors_left_in_attributes_do_not_reach_the_next_pass():
    def forward(self, x):
        self.state = x if self.state is None else self.state + x
        if not hasattr(self, "first"):
            self.first = x
        return self.state + self.first

    model = Calls(forward, state=None)
    assert poptorch.inferenceModel(model, batching(3))(torch.arange(3)).tolist() == [0, 2, 4]
    assert model.state is None and not hasattr(model, "first")
