"""Every rank computes as the script has said, and a model leaves nothing to any other."""

import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import backends, nn

from ipukeras.compiler_core.distributed import launcher, serialization, settings
from ipukeras.compiler_core.utils import torch_private
from tests.support.meshes import (
    REPLICAS,
    STAGES,
    Skips,
    assert_same,
    compiled,
    fit,
    plain_loop,
    rows,
)

SHARDS = REPLICAS | {"shard": "weights"}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.fixture
def usual():
    before = settings.current()
    yield before
    settings.apply(before)


class Reporting(nn.Linear):
    """Gives each row the number that `read` returns in the process which has that row."""

    def __init__(self, read):
        super().__init__(6, 5)
        self.read = read

    def forward(self, x):
        return torch.full((len(x), 1), float(self.read()), dtype=torch.float32)


def on_each_rank(model):
    return model.predict(rows(8)[0], verbose=0)[::4, 0].tolist()


SETTINGS = {
    "backends.cudnn.allow_tf32 = False": "not backends.cudnn.allow_tf32",
    "backends.cuda.matmul.allow_tf32 = True": "backends.cuda.matmul.allow_tf32",
    "backends.cudnn.rnn.fp32_precision = 'ieee'": "backends.cudnn.rnn.fp32_precision == 'ieee'",
    "backends.fp32_precision = 'ieee'": "backends.mkldnn.conv.fp32_precision == 'ieee'",
    "torch.set_float32_matmul_precision('medium')": "backends.mkldnn.matmul.fp32_precision=='bf16'",
    "backends.cuda.enable_flash_sdp(False)": "not backends.cuda.flash_sdp_enabled()",
    "backends.mha.set_fastpath_enabled(False)": "not backends.mha.get_fastpath_enabled()",
    "torch.set_flush_denormal(True)": "torch.tensor(1e-30) * 1e-10 == 0",
    "torch.autograd.set_detect_anomaly(True)": "torch.is_anomaly_enabled()",
    "os.environ['SCALE_OF_TEST'] = '2'": "os.environ.get('SCALE_OF_TEST') == '2'",
}


@pytest.mark.parametrize(("change", "question"), SETTINGS.items(), ids=list(SETTINGS))
def test_replicas_follow_a_setting_there_and_back(change, question, usual):
    model = compiled(Reporting(eval(f"lambda: {question}")), **REPLICAS)
    exec(change)
    assert on_each_rank(model) == [1, 1]
    settings.apply(usual)
    os.environ.pop("SCALE_OF_TEST", None)
    assert on_each_rank(model) == [0, 0]


def test_any_mixture_of_the_two_interfaces_to_tf32_is_reproduced(usual):
    for changes in itertools.permutations(list(SETTINGS)[:5], 3):
        exec("\n".join(changes))
        wanted = settings.current()
        for each in (usual, wanted, usual):
            settings.apply(each)
            assert settings.current() == each, changes


class Odd(types.ModuleType):
    pass


def test_modules_of_any_type_and_torchs_operators_can_be_sent():
    aten, own = torch.ops.aten, Odd("nowhere")
    known = [backends, backends.cudnn, backends.mkldnn, backends.quantized, backends.opt_einsum]
    known += [torch.ops, aten, aten.relu, aten.add.Tensor, torch.compiler.config, torch.classes]
    own.scale = 3
    *copies, ours = pickle.loads(serialization.dumps([*known, own], {}))
    assert list(map(id, copies)) == list(map(id, known))
    assert (type(ours), ours.__name__, ours.scale) == (Odd, "nowhere", 3)


SCALE = 1


def scale():
    return SCALE


@pytest.mark.parametrize("options", [REPLICAS, SHARDS], ids=str)
def test_a_model_does_not_compute_with_what_another_has_sent(options, monkeypatch):
    first, second = (compiled(Reporting(scale), **options) for _ in range(2))
    for model, value in [(first, 2), (second, 3)] * 2:
        monkeypatch.setitem(globals(), "SCALE", value)
        assert on_each_rank(model) == [value, value]


def test_models_in_separate_threads_learn_what_they_learn_alone():
    modules, data = [Skips() for _ in range(4)], rows(24)
    every = [REPLICAS, REPLICAS, SHARDS, SHARDS]
    models = [compiled(module, **options) for module, options in zip(modules, every, strict=True)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda model: fit(model, *data, epochs=3), models))
    for model, module in zip(models, modules, strict=True):
        assert_same(model.module, plain_loop(module, *data, epochs=3))


def test_each_threads_autocast_reaches_the_replicas_of_its_own_model():
    turn = threading.Barrier(2)

    def batches():
        for _ in range(3):
            turn.wait(60)
            yield rows(8)[0]

    def run(model, is_on):
        with torch.autocast("cpu", enabled=is_on):
            return set(model.predict(batches(), verbose=0)[:, 0].tolist())

    module = Reporting(lambda: torch.is_autocast_enabled("cpu"))
    models = [compiled(module, **REPLICAS) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run, models, (True, False))) == [{1}, {0}]


def seen_by_a_new_thread():
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(lambda: (torch.get_num_threads(), torch.distributed.is_initialized()))
    return threading.current_thread() is threading.main_thread() and found.result() == (2, False)


def test_other_threads_keep_their_cores_and_see_no_process_group(usual):
    model = compiled(Reporting(seen_by_a_new_thread), **SHARDS)
    torch.set_num_threads(2)
    assert on_each_rank(model)[0] == 1


def live_tensors():
    """Leaves out those without values, of which an older torch keeps some in a cache."""
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    return sum(map(torch_private.has_values, tensors))


def test_a_dropped_model_is_freed_on_every_rank():
    counter, counts = compiled(Reporting(live_tensors), **REPLICAS), []
    for _ in range(3):
        for options in (REPLICAS | {"shard": "optimizer"}, SHARDS, STAGES):
            fit(compiled(Skips(), **options), *rows(12))
        gc.collect()
        counts.append(on_each_rank(counter))
    assert counts[2] == counts[1]


def test_a_replicas_loader_ends_with_the_call():
    counter = compiled(Reporting(lambda: len(multiprocessing.active_children())), **REPLICAS)
    model, data = compiled(Skips(), **REPLICAS), torch.utils.data.TensorDataset(*rows(48))
    fit(model, data, num_workers=1, steps_per_epoch=1)
    assert on_each_rank(counter)[1] == 0


@on_linux
def test_replicas_train_where_memory_cannot_be_shared(monkeypatch, capsys):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(launcher, "_running", {})
    monkeypatch.setattr(os, "posix_fallocate", refuse)
    module, data = Skips(), rows(24)
    model = compiled(module, keeps_workers=False, **REPLICAS)
    fit(model, *data)
    assert_same(model.module, plain_loop(module, *data))
    assert capsys.readouterr().err.count("No space left") == 1


KILLED = """
import os, signal, torch, ipukeras as ik

def kill_all(*_):
    for process in (*model._state.setup.runner.process_ids, os.getpid()):
        os.kill(process, signal.SIGKILL)

model = ik.Model(torch.nn.Linear(256, 256))
model.compile("adam", "mse", replicas=2, shard="weights", device="cpu")
killer = ik.callbacks.LambdaCallback(on_epoch_end=kill_all)
model.fit(torch.ones(8, 256), torch.ones(8, 256), verbose=0, callbacks=[killer])
"""


@on_linux
@pytest.mark.slow
def test_ranks_that_are_all_killed_leave_no_file(tmp_path):
    variables = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[3])}
    done = subprocess.run([sys.executable, "-c", KILLED], env=variables, timeout=300)
    assert done.returncode == -signal.SIGKILL
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
