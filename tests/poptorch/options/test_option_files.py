import importlib.util
import random

import pytest
import torch

from ipukeras import poptorch
from ipukeras.poptorch.options import ConfigFileError
from tests.poptorch.support import infer

TEXT = """\
# The café's settings
deviceIterations(2 * 2)
  replicationFactor(2)  # two = 'both'

setExecutionStrategy(poptorch.ShardedExecution(poptorch.Stage("a#").ipu(1), ["b", "c"]))
outputMode(poptorch.OutputMode.EveryN, output_return_period=2).modelName("naïve")
Precision.setPartialsType(torch.half)
TensorLocations.setWeightLocation(poptorch.TensorLocationSettings().useOnChipStorage(False))
_Popart.set("autoRecomputation", int(popart.RecomputationType.Pipeline))
"""


def expected():
    options = poptorch.Options().deviceIterations(4).replicationFactor(2)
    options.setExecutionStrategy(poptorch.ShardedExecution(poptorch.Stage("a#").ipu(1), ["b", "c"]))
    options.outputMode(poptorch.OutputMode.EveryN, 2).modelName("naïve")
    options.Precision.setPartialsType(torch.half)
    off_chip = poptorch.TensorLocationSettings().useOnChipStorage(False)
    options.TensorLocations.setWeightLocation(off_chip)
    options._Popart.set("autoRecomputation", 3)
    return options


@pytest.fixture
def load(tmp_path):
    def load(contents, options=None):
        path = tmp_path / "my.conf"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return (options or poptorch.Options()).loadFromFile(path)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \t\n\t"])
def test_a_file_equals_its_calls_however_it_is_saved(load, encoding, newline):
    assert repr(load(TEXT.replace("\n", newline).encode(encoding))) == repr(expected())


def test_a_file_that_is_not_text_is_refused_by_name(load):
    with pytest.raises(ConfigFileError, match=r"my\.conf is not text"):
        load(bytes(range(129, 256)))


def test_files_accumulate_and_are_applied(load, debug_log):
    options = load("deviceIterations(1)", load("deviceIterations(2)\nreplicationFactor(2)"))
    assert infer(torch.sum, torch.ones(4), options=options).tolist() == [2, 2]
    assert "poptorch.Options set replication_factor to value 2" in debug_log()
    with pytest.raises(AttributeError, match="frozen"):
        load("deviceIterations(3)", options)


def test_an_error_gives_the_line_and_changes_nothing(load):
    options = poptorch.Options()
    with pytest.raises(ConfigFileError) as raised:
        load("# start\ndeviceIterations(3)\n\nreplicationFactor(2", options)
    assert str(raised.value) == (
        "SyntaxError at line 2 of my.conf: unexpected EOF while parsing\n"
        "> options.replicationFactor(2\n(line 4, counting blank lines and comments)"
    )
    assert options.device_iterations == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("deviceIteration(2)", "'deviceIteration' is not an option"),
        ("deviceIterations(0)", "at least 1, got 0"),
        ("deviceIterations = 4", "SyntaxError"),
        ("deviceIterations", "expected one call"),
        ("outputMode(poptorch.OutputMode.Some)", "'Some' is not"),
        ("modelName(open('written', 'w').name)", "'open' is not"),
        ("modelName(__import__('os').getcwd())", "'__import__' is not"),
        ("modelName(poptorch.load('file'))", "'load' is not"),
        ("deviceIterations.__globals__.clear()", "'__globals__' is not"),
        ("loadFromFile('my.conf')", "'loadFromFile' is not"),
        ("modelName(f'{1}')", "is not a literal"),
        ("modelName('a' * 9)", "is not a number"),
        ("deviceIterations(9 ** 9 ** 9)", "is not a literal"),
        pytest.param(f"deviceIterations({'-' * 99}1)", "more than 50 deep", id="deep"),
        pytest.param(f"modelName('{'a' * 10_000}')", "longer than 10000", id="long"),
        pytest.param("#" * 2**20 + "\n", "larger than 1048576 bytes", id="large"),
    ],
)
def test_anything_but_options_is_refused_and_not_run(load, monkeypatch, tmp_path, line, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigFileError, match=message):
        load(line)
    assert [path.name for path in tmp_path.iterdir()] == ["my.conf"]


@pytest.mark.filterwarnings("ignore:invalid")
def test_a_damaged_file_loads_or_names_its_line(load):
    draw = random.Random(0)
    for _ in range(150):
        damaged = bytearray(TEXT.encode())
        at = draw.randrange(len(damaged))
        damaged[at : at + draw.randrange(4)] = draw.choice([b"", b"\0", b"(", b".", b",", b"\xff"])
        try:
            load(bytes(damaged))
        except ConfigFileError as error:
            assert " at line " in str(error) or "not text" in str(error)


def test_the_environment_gives_defaults(monkeypatch, tmp_path):
    wanted = poptorch.Options().enableExecutableCaching(tmp_path).deviceIterations(2)
    wanted.connectionType(poptorch.ConnectionType.OnDemand).enableSyntheticData(True)
    wanted.Precision.enableFloatingPointExceptions(True)
    wanted._Popart.set("saveInitializersToFile", "a.onnx").set("enableOutlining", False)
    monkeypatch.setenv("POPTORCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv(
        "POPTORCH_DEFAULT_OPTIONS",
        """{"deviceIterations": 2, "connectionType": "ConnectionType.OnDemand",
        "enableSyntheticData": true, "Precision.enableFloatingPointExceptions": true,
        "_Popart.set": ["saveInitializersToFile", "a.onnx"],
        "_Popart.set": ["enableOutlining", false]}""",
    )
    assert repr(poptorch.Options()) == repr(wanted)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{deviceIterations: 2}", "not valid JSON"),
        ('[{"deviceIterations": 2}]', "expected an object"),
        ('{"Training.nothing": 2}', "cannot apply 'Training.nothing'"),
        ('{"deviceIterations": "2"}', "must be an integer"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_bad_defaults_name_the_variable(monkeypatch, text, message):
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", text)
    with pytest.raises(ConfigFileError, match=f"POPTORCH_DEFAULT_OPTIONS: .*{message}"):
        poptorch.Options()


def test_poparts_enums_need_no_onnx(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    path = tmp_path / "options.conf"
    path.write_text('_Popart.set("autoRecomputation", popart.RecomputationType.Pipeline)')
    assert poptorch.Options().loadFromFile(path)._Popart.options["autoRecomputation"] == 3
