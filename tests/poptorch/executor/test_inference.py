import collections
import dataclasses
import datetime
import operator

import pytest
import torch
from torch import nn

from ipukeras import poptorch
from ipukeras.compiler_core import log
from tests.poptorch.support import Calls, batching, infer
from tests.support.training import notices


@pytest.mark.parametrize(
    ("layer", "inputs"),
    [
        (lambda: nn.Linear(5, 4), lambda: [torch.randn(7, 5)]),
        (lambda: nn.Embedding(9, 3), lambda: [torch.randint(9, (2, 4))]),
        (lambda: nn.LayerNorm(3), lambda: [torch.randn(2, 5, 3)]),
        (lambda: nn.LayerNorm((5, 3)), lambda: [torch.randn(2, 5, 3)]),
        (lambda: nn.Upsample(scale_factor=1.5), lambda: [torch.randn(1, 2, 4, 6)]),
        (lambda: nn.AdaptiveAvgPool2d(3), lambda: [torch.randn(1, 2, 7, 5)]),
        (
            lambda: nn.KLDivLoss(reduction="batchmean", log_target=True),
            lambda: [torch.randn(3, 4)] * 2,
        ),
        (nn.BCELoss, lambda: [torch.rand(5), torch.rand(5).round()]),
        (lambda: nn.PoissonNLLLoss(False, True), lambda: [torch.rand(5), 4 * torch.rand(5)]),
        (
            lambda: nn.LSTM(3, 4, batch_first=True),
            lambda: [torch.randn(1, 5, 3), (torch.randn(1, 1, 4), torch.randn(1, 1, 4))],
        ),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8).eval(), lambda: [torch.randn(3, 2, 4)]),
    ],
)
def test_layers_give_what_they_give_on_the_host(layer, inputs):
    model, inputs = layer(), inputs()
    outputs = poptorch.inferenceModel(model)(*inputs)
    torch.testing.assert_close(outputs, model(*inputs))
    assert poptorch.testing.allclose(outputs, model(*inputs))
    assert not poptorch.testing.allclose(outputs, (outputs, outputs, outputs))


@pytest.mark.parametrize("compare", [operator.lt, operator.gt])
@pytest.mark.parametrize("dtype", [torch.half, torch.float, torch.int32])
def test_comparisons_promote_their_operands(compare, dtype):
    x, y = torch.tensor([3, -2, 1, 400], dtype=dtype), torch.tensor([2.5, 0, 1, 401.5])
    found = infer(lambda x, y: (compare(x, y), compare(1, x), compare(x, 1)), x, y)
    torch.testing.assert_close(found, (compare(x, y), compare(1, x), compare(x, 1)))


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    value: torch.Tensor
    label: str


class Box:
    def __init__(self, content):
        self.content = content


class BoxParser(poptorch.ICustomArgParser):
    def yieldTensors(self, struct):
        yield struct.content

    def reconstruct(self, structure, tensor_iterator):
        return Box(next(tensor_iterator))


def test_arguments_and_results_keep_their_nesting_and_are_split():
    poptorch.registerCustomArgParser(Box, BoxParser())

    def forward(_, nested, box, unused, scale=1):
        pair, record = nested[0]["pair"], nested[1]
        assert len(box.content) == len(record.value) == 2
        return {"sum": [Pair(pair.first + pair.second[0], None)], "box": Box(box.content * scale)}

    t = torch.arange(4.0)
    executor = poptorch.inferenceModel(Calls(forward), batching(iterations=2))
    result = executor([{"pair": Pair(t, (t,))}, Record(t, "a")], Box(t), (t, t), scale=3)
    assert torch.equal(result["sum"][0].first, 2 * t) and result["sum"][0].second is None
    assert torch.equal(result["box"].content, 3 * t)


class Adder(nn.Module):
    def forward(self, x, y=None, z=1):
        return x + z


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ONE.int(), (ONE,), 1), "Data type mismatch for x: expected torch.float32 but got"),
        ((ONE, (torch.ones(2),), 1), r"Shape mismatch for y\[0\]: expected torch.Size\(\[1\]\)"),
        ((ONE, (ONE, ONE), 1), "Length mismatch for y: expected 1 elements but got 2"),
        ((ONE, [ONE], 1), "Type mismatch for y: expected <class 'tuple'> but got <class 'list'>"),
        ((ONE, (ONE,), 2), "Value mismatch for z: expected 1 but got 2"),
        ((ONE,), "Number of positional arguments mismatch: expected 3"),
    ],
)
def test_later_calls_must_match_the_first(arguments, message):
    executor = poptorch.inferenceModel(Adder())
    executor(ONE, (ONE,), 1)
    with pytest.raises(poptorch.Error, match=message):
        executor(*arguments)
    assert executor(z=1, y=(ONE,), x=2 * ONE) == 3


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"do not fit forward.*'w'"):
        poptorch.inferenceModel(Adder())(ONE, w=ONE)
    endless = []
    endless.append(endless)
    with pytest.raises(poptorch.Error, match="at most 100 deep"):
        poptorch.inferenceModel(Adder())(ONE, endless)


def test_the_ipu_may_be_named_as_a_device():
    def forward(x):
        return x + torch.ones(1, device="ipu") + torch.ones(1).to("ipu:0") + torch.ones(1).ipu()

    assert infer(forward, ONE) == 4


def test_inputs_that_require_gradients_are_detached(capsys):
    output = infer(lambda x: x * 2, torch.ones(2, requires_grad=True))
    assert not output.requires_grad and "will be detached" in capsys.readouterr().err


def test_attributes_and_modes_are_those_of_compilation():
    def forward(self, x):
        self.counter += 1
        self.total += 1
        return self.counter * self.factor, self.total, self.training, self.child.training

    model = Calls(forward, counter=torch.zeros(()), factor=2, child=nn.Identity())
    model.register_buffer("total", torch.zeros(()))
    executor = poptorch.inferenceModel(model)
    model.eval()
    assert executor(ONE) == (2, 1, True, False)
    model.train()
    model.factor = 5
    assert executor(ONE) == (2, 2, True, False)
    assert (model.counter, model.total, model.child.training) == (1, 0, True)
    executor.copyWeightsToHost()
    assert model.total == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda s: setattr(s, "y", s.y + 1), "reassigned"), (lambda s: delattr(s, "y"), "removed")],
)
def test_buffers_may_only_change_in_place(change, message):
    model = Calls(lambda self, x: change(self))
    model.register_buffer("y", torch.zeros(1))
    with pytest.raises(poptorch.Error, match=f"Buffer y is {message}"):
        poptorch.inferenceModel(model)(ONE)
    assert model.y == 0


def test_the_model_can_tell_where_it_runs():
    model = Calls(lambda _, x: x + poptorch.isRunningOnIpu())
    assert (poptorch.inferenceModel(model)(ONE), model(ONE)) == (2, 1)


def test_hardware_is_absent_unless_pretended(monkeypatch):
    monkeypatch.delenv("IPUKERAS_PRETEND_IPU", raising=False)
    assert (poptorch.ipuHardwareIsAvailable(), poptorch.ipuHardwareVersion()) == (False, 0)
    monkeypatch.setenv("IPUKERAS_PRETEND_IPU", "1")
    assert (poptorch.ipuHardwareIsAvailable(4), poptorch.ipuHardwareVersion()) == (True, 2)


def test_compile_hooks_run_once_and_can_be_removed(capsys):
    events = []
    executor = poptorch.inferenceModel(Adder())
    with (
        poptorch.registerPreCompileHook(lambda: events.append(executor.isCompiled())),
        poptorch.registerPostCompileHook(lambda: events.append(executor.isCompiled())),
    ):
        executor.compile(ONE)
        executor.compile(ONE)
    infer(torch.neg, ONE)
    assert events == [False, True] and "already compiled" in capsys.readouterr().err
    assert executor.compilationTime() > datetime.timedelta()


def test_counters_have_an_entry_for_each_transfer():
    options = batching(iterations=6).outputMode(poptorch.OutputMode.EveryN, 3)
    executor = poptorch.inferenceModel(Adder(), options)
    executor(torch.ones(6), torch.ones(6))
    sizes = {name: list(map(len, times)) for name, times in executor.getPerfCounters().items()}
    assert sizes == {
        "input": [6, 6],
        "input_complete": [6, 6],
        "output": [2],
        "output_complete": [2],
    }
    least, most, mean = executor.getLatency()
    parts = (
        executor.getHostIpuLatency(),
        executor.getComputeLatency(),
        executor.getIpuHostLatency(),
    )
    assert 0 < least <= mean <= most and sum(part[2] for part in parts) == pytest.approx(mean)
    with pytest.raises(poptorch.Error, match="needs an IPU"):
        executor.cycleCount()
    with pytest.raises(poptorch.Error, match="no PopART graph"):
        executor._debugGetPopartIR()


def test_a_pipelined_transformer_answers_a_question(hub_model):
    import transformers

    name = hub_model("distilbert/distilbert-base-cased-distilled-squad")
    model = transformers.DistilBertForQuestionAnswering.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    encoded = tokenizer(
        ["Which river flows through Bristol?"] * 2,
        ["Bristol is a city in England that lies on the Avon."] * 2,
        return_tensors="pt",
        return_token_type_ids=False,
    )
    with torch.no_grad():
        expected = model(**encoded)
    poptorch.BeginBlock(model.distilbert.transformer.layer[3], ipu_id=1)
    found = poptorch.inferenceModel(model, batching(iterations=2))(**encoded)
    torch.testing.assert_close(found.to_tuple(), expected.to_tuple(), atol=1e-4, rtol=1e-4)
    span = encoded.input_ids[1, found.start_logits[1].argmax() : found.end_logits[1].argmax() + 1]
    assert tokenizer.decode(span).endswith("Avon")


def test_hiding_the_progress_bar_keeps_the_debug_log():
    def forward(x):
        log.say("compiling")
        log.logger.debug("a failure")
        return x

    log.logger.setLevel("DEBUG")
    try:
        with notices() as said:
            infer(forward, torch.ones(1), options=batching().showCompilationProgressBar(False))
    finally:
        log.logger.setLevel("INFO")
    assert set(said) == {"a failure"}
