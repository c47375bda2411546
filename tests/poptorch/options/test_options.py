import copy
import json
import pickle
import re
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

from ipukeras import poptorch
from ipukeras.poptorch import OutputMode
from ipukeras.poptorch.options import session_options
from ipukeras.poptorch.options.groups import OptionGroup
from tests.poptorch.support import Regression, batching, infer, rows

PAGE = Path(__file__).parents[3] / "docs/poptorch.md"
ON_CHIP = poptorch.TensorLocationSettings().useOnChipStorage().minElementsForOffChip(4)

# For each setter that the page calls a hint: arguments that it takes, and some that it refuses.
HINTS = {
    "logDir": (["logs"], [3]),
    "maxRepeatLogs": ([None], [-1]),
    "useIpuModel": ([False], ["no"]),
    "useIpuId": ([0], [-1]),
    "autoRoundNumIPUs": ([], [2]),
    "setAvailableMemoryProportion": ([{"IPU1": 0.2}], [{"IPU0": 1.5}]),
    "syncPattern": ([poptorch.SyncPattern.SinglePipeline], ["Full"]),
    "enableStableNorm": ([True], [None]),
    "disableModuleNamescope": ([], None),
    "sourceLocationExcludes": ([["site-packages"]], ["site-packages"]),
    "appendToLocationExcludes": (["a", "b"], [1]),
    "Training.setConvolutionDithering": ([True], ["yes"]),
    "Precision.setPartialsType": ([torch.half], [torch.int32]),
    "Precision.halfFloatCasting": ([poptorch.HalfFloatCastingBehavior.HalfUpcastToFloat], [1]),
    "Precision.runningStatisticsAlwaysFloat": ([True], ["yes"]),
    **{
        f"TensorLocations.set{kind}Location": ([ON_CHIP], [{"onChip": 1}])
        for kind in ("Activation", "Weight", "Accumulator")
    },
    "TensorLocations.numIOTiles": ([32], [33]),
    "_Popart.setEngineOptions": ([{"debug.allowOutOfMemory": "true"}], ["text"]),
    "_Popart.setPatterns": ([{"PadSum": True}, 0], [{}, 7]),
}
ONE = torch.ones(2)


def method(options, path):
    group, _, name = path.rpartition(".")
    return getattr(getattr(options, group) if group else options, name)


def documented(heading):
    """The names in the first column of the section's table, with the class in the second."""
    section = PAGE.read_text().split(f"## {heading}\n")[1].split("\n#")[0]
    table = re.findall(r"^\| (`.*?) \| (\w+) \|", section, re.MULTILINE)
    return {name: kind for names, kind in table for name in re.findall(r"`([\w.]+)", names)}


def test_the_page_classes_every_setter():
    options = poptorch.Options()
    groups = {"": options} | {
        f"{name}.": group for name, group in vars(options).items() if isinstance(group, OptionGroup)
    }
    setters = {
        prefix + name
        for prefix, group in groups.items()
        for name in vars(type(group))
        if not name.startswith("_") and callable(getattr(type(group), name))
    }
    others = {"clone", "toDict", "defaultOutputMode", "defaultAnchorMode", "loadFromFile"}
    classes = documented("Setters")
    assert set(classes) == setters - others - {"from_json", "_Popart.set"}
    assert {name for name, kind in classes.items() if kind == "hint"} == set(HINTS)
    refused = {name for name, kind in classes.items() if kind == "raises"}
    assert refused == {"logCycleCount", "Jit.traceModel"}
    assert set(classes.values()) == {"effect", "hint", "raises"}


def test_the_page_classes_every_session_option():
    assert documented("Session options") == (
        dict.fromkeys(session_options.EFFECTIVE, "effect")
        | dict.fromkeys(session_options.HINTS, "hint")
        | dict.fromkeys(session_options.REFUSED, "raises")
    )


@pytest.mark.parametrize("path", HINTS)
def test_a_hint_is_validated_and_changes_no_result(path):
    good, bad = HINTS[path]
    if bad is not None:
        with pytest.raises((AssertionError, ValueError)):
            method(poptorch.Options(), path)(*bad)
    results, options = [], poptorch.Options()
    method(options, path)(*good)
    for given in (options, None):
        torch.manual_seed(1)
        executor, batch = poptorch.trainingModel(Regression(), given), rows(2, torch.half)
        results.append([executor(*batch), executor(*batch)])
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_what_needs_an_ipu_raises_saying_why():
    with pytest.raises(ValueError, match="no longer supported"):
        poptorch.Options().Jit.traceModel(True)
    with pytest.raises(poptorch.Error, match="counting cycles needs an IPU"):
        infer(torch.neg, ONE, options=poptorch.Options().logCycleCount(True))
    for key, reason in session_options.REFUSED.items():
        options = poptorch.Options()
        options._Popart.set(key, ["cube.cpp"] if key == "customCodelets" else True)
        with pytest.raises(poptorch.Error, match=reason):
            infer(torch.neg, ONE, options=options)


def test_defaults_read_back_and_setters_chain():
    options = poptorch.Options()
    assert (options.device_iterations, options.replication_factor, options.log_dir) == (1, 1, ".")
    assert options.defaultOutputMode() and options.defaultAnchorMode()
    assert not options.exists("random_seed") and options.Popart is options._Popart
    options.deviceIterations(3).maxRepeatLogs(None).setAvailableMemoryProportion({"IPU2": 0.5})
    assert (options.device_iterations, options.max_repeat_logs) == (3, 2**64 - 1)
    assert options.available_memory_proportion == {2: 0.5}
    with pytest.raises(AssertionError, match="output mode must be picked"):
        options.toDict()
    values = options.outputMode(OutputMode.All).enableSyntheticData(True).toDict()
    assert (values["gradient_accumulation"], values["syntheticDataMode"]) == (1, 2)
    poptorch.poptorch_core._validateOptions(values)
    assert options.randomSeed(7).set(random_seed=0).random_seed == 0 and torch.initial_seed() == 7


@pytest.mark.parametrize(
    ("path", "arguments", "error"),
    [
        ("deviceIterations", [0], AssertionError),
        ("deviceIterations", [2.0], AssertionError),
        ("replicationFactor", ["2"], AssertionError),
        ("outputMode", [2], AssertionError),
        ("outputMode", [OutputMode.EveryN], AssertionError),
        ("connectionType", ["Never"], AssertionError),
        ("randomSeed", [2**64], AssertionError),
        ("setExecutionStrategy", [poptorch.ShardedExecution], AssertionError),
        ("inputReplicaGrouping", [1, poptorch.CommGroupType.All], ValueError),
        ("inputReplicaGrouping", [2, poptorch.CommGroupType.Consecutive], ValueError),
        ("Training.gradientAccumulation", [0], AssertionError),
        ("Training.accumulationReductionType", [poptorch.ReductionType.NoReduction], ValueError),
        ("Distributed.configureProcessId", [2, 2], AssertionError),
    ],
)
def test_bad_values_are_refused(path, arguments, error):
    options = poptorch.Options()
    with pytest.raises(error):
        method(options, path)(*arguments)
    assert repr(options) == repr(poptorch.Options())


def test_assignment_sets_an_option_or_raises():
    options = poptorch.Options()
    options.device_iterations = 4
    assert options.device_iterations == 4
    with pytest.raises(AssertionError, match="Invalid option deviceIterations"):
        options.deviceIterations = 8


def test_io_tiles_are_even_and_bounded():
    locations = poptorch.Options().TensorLocations
    for count in (30, 101, 194):
        with pytest.raises(AssertionError, match="even number between 32 and 192"):
            locations.numIOTiles(count)
    assert [locations.numIOTiles(n).toDict()["numIOTiles"] for n in (32, 192)] == [32, 192]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("nonsense", True, "Unknown bool option nonsense"),
        ("dotChecks", ONE, "Unknown value type Tensor for option dotChecks"),
        ("enableOutlining", "yes", "takes a value of type bool"),
        ("autoRecomputation", 9, "must be from 0 to 4"),
    ],
)
def test_session_options_are_checked_at_compilation(key, value, message):
    options = poptorch.Options().outputMode(OutputMode.All)
    options._Popart.set(key, value)
    with pytest.raises(poptorch.Error, match=message):
        poptorch.poptorch_core._validateOptions(options.toDict())
    with pytest.raises(poptorch.Error, match=message):
        infer(torch.neg, ONE, options=options)


def test_the_debug_log_reports_the_options(debug_log):
    infer(torch.neg, ONE)
    assert "Ipu model" not in debug_log()
    options = poptorch.Options().useIpuModel(False).enableExecutableCaching(None)
    options.setExecutionStrategy(poptorch.ShardedExecution()).Precision.setPartialsType(torch.half)
    options._Popart.set("hardwareInstrumentations", {1}).set("customCodelets", [])
    options._Popart.set("gclOptions", {"a": "b"}).set("batchSerializationSettings.factor", 2)
    infer(torch.neg, ONE, options=options)
    log = debug_log()
    for line in (
        "set execution_mode to value 1",
        "set enableEngineCaching to value false",
        "set partialsTypeMatMuls to value half",
        "set convolutionOptions[partialsType] to half",
        "added 1 to hardwareInstrumentations",
        "set gclOptions[a] to b",
        "set batchSerializationSettings.factor to value 2",
    ):
        assert f"poptorch.Options {line}" in log
    assert "From the user configuration: Ipu model: Disabled" in log
    poptorch.setLogLevel(6)
    infer(torch.neg, torch.ones(1, requires_grad=True))
    assert not debug_log()
    with pytest.raises(ValueError, match="Unknown log level"):
        poptorch.setLogLevel("LOUD")


@pytest.mark.parametrize(
    "use",
    [
        lambda options: poptorch.trainingModel(Regression(), options),
        lambda options: poptorch.inferenceModel(Regression(), options),
        lambda options: poptorch.DataLoader(options, range(3)),
    ],
)
def test_use_freezes_the_options_but_not_their_copies(use):
    changes = [
        lambda o: o.randomSeed(1),
        lambda o: o.set(device_iterations=2),
        lambda o: o.setExecutionStrategy(poptorch.ShardedExecution()),
        lambda o: o.Training.gradientAccumulation(2),
        lambda o: o.Distributed.configureProcessId(1, 3),
        lambda o: o.Precision.setPartialsType(torch.half),
        lambda o: o.TensorLocations.setWeightLocation(ON_CHIP),
        lambda o: o._Popart.set("anything", 3),
        lambda o: o.anchorTensor("bias", "body.bias", OutputMode.EveryN, 2),
    ]
    options = poptorch.Options()
    user = use(options)
    for change in changes:
        for frozen in (options, user.options):
            with pytest.raises(AttributeError, match="Can't modify frozen Options"):
                change(frozen)
        for twin in (options.clone(), copy.deepcopy(options)):
            change(twin)
            assert repr(twin) != repr(options) == repr(poptorch.Options())
            assert repr(pickle.loads(pickle.dumps(twin))) == repr(twin.clone()) == repr(twin)


def test_executors_resolve_defaults_on_their_own_copies():
    model, options = Regression(), poptorch.Options()
    made = [poptorch.trainingModel(model, options), poptorch.inferenceModel(model, options)]
    assert [each.options.output_mode for each in made] == [OutputMode.Final, OutputMode.All]
    assert [each.options.model_name for each in made] == ["training", "inference"]
    assert options.defaultOutputMode() and not options.exists("model_name")


def test_options_print_their_values():
    options = batching(replicas=4, accumulation=3)
    options.TensorLocations.setWeightLocation(ON_CHIP)
    text = str(options)
    assert text.startswith("Options(") and "0x" not in text
    assert "replication_factor=4" in text and "gradient_accumulation=3" in text
    assert options.TensorLocations.location_weight == {"onChip": 1, "minElementsForOffChip": 4}


def test_a_launcher_sets_the_process_and_may_replace_the_group_s_class(monkeypatch):
    class Launched(poptorch.options._DistributedOptions):
        pass

    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "3")
    monkeypatch.setenv("COUNT", "2")
    group = poptorch.Options().Distributed
    group.__class__ = Launched
    assert (group.processId, group.numProcesses) == (3, 4)
    assert group.setEnvVarNames("COUNT", "UNSET_RANK").num_distributed_processes == 2
    assert group.disable().numProcesses == 1


def test_an_offline_target_compiles_but_does_not_run():
    executor = poptorch.inferenceModel(nn.ReLU(), poptorch.Options().useOfflineIpuTarget())
    executor.compile(ONE)
    assert executor.isCompiled() and not executor.isAttachedToDevice()
    with pytest.raises(AssertionError, match="Trying to run a model on an offline device"):
        executor(ONE)


def test_on_demand_attaches_at_the_first_call():
    options = poptorch.Options().connectionType(poptorch.ConnectionType.OnDemand)
    executor = poptorch.inferenceModel(nn.ReLU(), options)
    executor.compile(ONE)
    assert not executor.isAttachedToDevice()
    assert torch.equal(executor(ONE), ONE) and executor.isAttachedToDevice()


@pytest.mark.parametrize(("mode", "mean", "spread"), [(1, 0, 0), (2, 0, 1), (3, 0.5, 12**-0.5)])
def test_synthetic_data_replaces_the_inputs(mode, mean, spread):
    options = poptorch.Options()
    options._Popart.set("syntheticDataMode", mode)
    seen = infer(torch.clone, torch.full((4000,), 9.0), options=options)
    assert (seen.mean().item(), seen.std().item()) == pytest.approx((mean, spread), abs=0.06)


@pytest.mark.parametrize("name", [None, "tiny"])
def test_profiling_writes_pytorch_s_trace_under_the_model_s_name(tmp_path, name):
    options = poptorch.Options().enableProfiling(tmp_path)
    if name:
        options.modelName(name)
    thread = threading.Thread(target=poptorch.inferenceModel(nn.Linear(2, 2), options), args=[ONE])
    thread.start()
    thread.join()
    trace = json.loads((tmp_path / (name or "inference") / "profile.pop").read_text())
    assert "aten::linear" in {event.get("name") for event in trace["traceEvents"]}


def test_a_request_for_popart_s_graph_is_answered_with_a_warning(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("POPTORCH_EXPORT_PROTO_FILE", str(tmp_path / "model.proto"))
    infer(torch.neg, ONE)
    assert "there is no PopART graph" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_channel_names_spans_in_the_profiler():
    channel, layer = poptorch.profiling.Channel("data"), nn.ReLU()
    channel.instrument(layer, "forward")
    with torch.profiler.profile() as profile, channel.tracepoint("load"):
        layer(ONE)
    assert {"data.load", "data.forward"} <= {event.name for event in profile.events()}
