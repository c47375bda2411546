"""Errors, deaths and launchers."""

import contextlib
import datetime
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import ipukeras as ik
from ipukeras.compiler_core import WorkerLost
from ipukeras.compiler_core.distributed import launcher, process_groups
from tests.support import meshes
from tests.support.meshes import (
    BOTH,
    LOOPBACK,
    REPLICAS,
    STAGES,
    Skips,
    assert_same,
    compiled,
    fit,
    is_running,
    listening,
    plain_loop,
    rows,
    runner_of,
)

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3]), "OMP_NUM_THREADS": "1"}


class Picky(Skips):
    def forward(self, x):
        if (x > 50).any():
            raise KeyError("too large")
        return super().forward(x)


def test_a_workers_exception_arrives_with_its_traceback_and_costs_nothing():
    module, (x, y) = Picky(), rows(24)
    model, spoiled = compiled(module, **REPLICAS), x.clone()
    spoiled[23] = 100
    with pytest.raises(KeyError, match="too large") as raised:
        fit(model, spoiled, y)
    notes = "\n".join(raised.value.__notes__)
    assert "replica 2 of 2" in notes and 'raise KeyError("too large")' in notes
    assert_same(model.module, plain_loop(module, x[:12], y[:12]))
    workers = runner_of(model).process_ids
    fit(model, x[12:], y[12:])
    assert_same(model.module, plain_loop(module, x, y))
    assert runner_of(model).process_ids == workers


def test_a_bad_label_in_a_pipeline_is_named_and_the_last_update_kept():
    module, (x, y) = Skips(), rows(24)
    model = compiled(module, **BOTH)
    y[23] = 77
    with pytest.raises((IndexError, ValueError), match="77"):
        fit(model, x, y)
    assert_same(model.module, plain_loop(module, x[:12], y[:12]))


class Factorising(Skips):
    def forward(self, x):
        logits = super().forward(x)
        return logits + torch.linalg.cholesky(50 - x[:, 5:, None])[:, 0]


def test_an_operator_that_fails_in_a_later_stage_leaves_the_mesh_in_step():
    module, (x, y) = Factorising(), rows(24)
    model, spoiled = compiled(module, **STAGES), x.clone()
    spoiled[13, 5] = 100
    with pytest.raises(torch.linalg.LinAlgError) as raised:
        fit(model, spoiled, y)
    assert "stage 2 of 2" in raised.value.__notes__[0]
    fit(model, x[12:], y[12:])
    assert_same(model.module, plain_loop(module, x, y))


def test_a_rank_waits_longer_for_a_message_than_for_a_connection(monkeypatch):
    monkeypatch.setattr(process_groups, "_CONNECTING_LOCALLY", datetime.timedelta(seconds=2))
    monkeypatch.setattr(process_groups, "environment", lambda _: contextlib.nullcontext())
    for name, value in process_groups.loopback_settings().items():
        monkeypatch.setenv(name, value)
    store = torch.distributed.HashStore()

    def talk(rank):
        groups = process_groups.ProcessGroups(store, rank, 3, torch.device("cpu"), is_local=True)
        group, number = groups.everyone, torch.ones(1)
        time.sleep(2.5 if rank == 0 else 0)
        if rank < 2:
            process_groups.wait((group.receive if rank else group.send)(number, 1 - rank))
        process_groups.wait(group.all_reduce(number))
        return group, number.item()

    with ThreadPoolExecutor(3) as threads:
        assert [total for _, total in threads.map(talk, range(3))] == [3, 3, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_listen_on_loopback_only_and_leave_the_caller_as_it_was():
    before = torch.get_num_threads(), dict(os.environ)
    model = compiled(Skips(), **BOTH)
    fit(model, *rows(12))
    for worker in runner_of(model).process_ids:
        assert set() < listening(worker) <= LOOPBACK
    assert not torch.distributed.is_initialized()
    assert (torch.get_num_threads(), dict(os.environ)) == before


class Killer(ik.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        runner = runner_of(self.model)
        if runner.progress.batches_trained == 3:
            os.kill(runner.process_ids[0], signal.SIGKILL)


def test_a_killed_worker_ends_fit_with_the_backup_whole_and_new_ones_end_with_the_model(tmp_path):
    module, (x, y) = Skips(), rows(24)
    model = compiled(module, **STAGES)
    backup = ik.callbacks.BackupAndRestore(tmp_path)
    with pytest.raises(WorkerLost, match="Worker 1 was ended by signal 9"):
        fit(model, x, y, epochs=3, callbacks=[backup, Killer()])
    fit(model, x, y, epochs=3, callbacks=[backup])
    assert_same(model.module, plain_loop(module, x, y, epochs=3))

    (worker,) = runner_of(model).process_ids
    model.evaluate(x, y, verbose=0)
    assert runner_of(model).process_ids == [worker] and is_running(worker)
    del model, backup, meshes.KEPT[2]
    gc.collect()
    assert not is_running(worker)


UNGUARDED = """
import os, signal, sys, time, torch, ipukeras as ik
print("started", flush=True)
pause = 0

class Net(torch.nn.Linear):
    def forward(self, x):
        if pause and os.getpid() != rank_0:
            os.kill(rank_0, signal.SIGKILL)
            time.sleep(pause)
        return super().forward(x)

rank_0, model = os.getpid(), ik.Model(Net(2, 1))
model.compile("sgd", "mse", replicas=2, jit_compile=False, device="cpu")
model.fit(torch.ones(8, 2), torch.ones(8), verbose=0)
print(*model._state.setup.runner.process_ids, flush=True)
pause = 600
model.fit(torch.ones(8, 2), torch.ones(8), verbose=0)
"""


@pytest.mark.slow
def test_a_script_without_a_guard_runs_once_and_its_death_ends_a_busy_worker(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    (tmp_path / "temporary").mkdir()
    environment = ENVIRONMENT | {"TMPDIR": str(tmp_path / "temporary")}
    # The worker shares the pipe, so this returns only when that has ended too.
    done = subprocess.run(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
        timeout=300,
    )
    started, worker = done.stdout.split()
    assert (done.returncode, started) == (-signal.SIGKILL, b"started")
    while is_running(int(worker)):
        time.sleep(0.01)
    assert not list((tmp_path / "temporary").glob("ipukeras-*"))


UNDER_TORCHRUN = """
import json, os, torch, ipukeras as ik
from tests.support import own_loaders, trained_everywhere
from tests.support.meshes import LOOPBACK, SGD, STAGES, Skips, fit, listening, rows

rank, found = int(os.environ["RANK"]), {"epochs": []}
meshes = {"replicas": {}, "stages": STAGES, "shards": {"shard": "weights"}}
for name, options in (meshes | {"divided": {"shard": "optimizer"}}).items():
    torch.manual_seed(rank)  # rank 0's weights are the ones that count
    model = ik.Model(Skips())
    options |= {"micro_batch_size": 4, "jit_compile": False, "device": "cpu"}
    model.compile(SGD, "crossentropy", **options)
    note = ik.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: found["epochs"].append(epoch))
    history = fit(model, *rows(28), callbacks=[note]).history
    torch.save(model.module.state_dict(), f"module-{name}-{rank}.pt")
    found[name] = history, model.predict(rows(3)[0], verbose=0).tolist()
    model.save_weights(f"{name}-{rank}.safetensors")
data = torch.utils.data.TensorDataset(*rows(15))
sampler = torch.utils.data.DistributedSampler(data, 2, rank, shuffle=False)
loader = torch.utils.data.DataLoader(data, 4, sampler=sampler)
for each in (loader, data):
    found.setdefault("sampled", []).append(model.predict(each, verbose=0).round(4).tolist())
torch.testing.assert_close(*map(torch.tensor, found["sampled"]), atol=2e-4, rtol=0)
own_loaders.check()
trained_everywhere.check()
try:
    model.fit(rows(28)[0], verbose=0)
except ValueError as error:
    found["error"] = str(error)
if os.path.isdir("/proc"):
    assert listening(os.getpid()) | listening(os.getppid()) <= LOOPBACK
json.dump(found, open(f"{rank}.json", "w"))
"""


# By itself, torchrun's store would listen on every interface. It takes this one in its place.
FIRST_NODE = """
from torch.distributed import TCPStore, run
store = TCPStore("127.0.0.1", {port}, None, True, multi_tenant=True, master_listen_fd={handle})
run.main()
"""


def test_two_torchrun_nodes(tmp_path):
    (tmp_path / "script.py").write_text(UNDER_TORCHRUN)
    environment = ENVIRONMENT | process_groups.loopback_settings()
    with socket.create_server(("127.0.0.1", 0)) as server:
        port, handle = server.getsockname()[1], server.fileno()
        starts = [
            ["-c", FIRST_NODE.format(port=port, handle=handle)],
            ["-m", "torch.distributed.run"],
        ]
        options = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        nodes = [
            subprocess.Popen(
                [sys.executable, *start, *options, f"--node-rank={number}", "script.py"],
                cwd=tmp_path,
                env=environment,
                pass_fds=[handle],
            )
            for number, start in enumerate(starts)
        ]
    try:
        assert [node.wait(timeout=300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()

    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert (first.pop("epochs"), second.pop("epochs")) == ([0, 0, 0, 0], [])
    assert first == second and "needs targets" in first["error"]
    torch.manual_seed(0)
    expected = plain_loop(Skips(), *rows(28))
    for name in ("replicas", "stages", "shards", "divided"):
        ours, theirs = (torch.load(tmp_path / f"module-{name}-{rank}.pt") for rank in range(2))
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
        torch.testing.assert_close(theirs, expected.state_dict(), atol=1e-5, rtol=1e-5)
        assert [path.name for path in tmp_path.glob(f"{name}*")] == [f"{name}-0.safetensors"]
        model = ik.Model(Skips())
        model.load_weights(tmp_path / f"{name}-0.safetensors")
        assert_same(model.module, expected)


@pytest.mark.parametrize("shard", [None, "weights"])
def test_a_stuck_worker_ends_the_run_and_the_backup_is_intact(shard, tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "_running", {})
    monkeypatch.setenv("IPUKERAS_TIMEOUT", "8")
    module, (x, y) = Skips(), rows(24)

    def run(*callbacks, **options):
        model.append(compiled(module, keeps_workers=False, **options))
        backup = ik.callbacks.BackupAndRestore(tmp_path)
        fit(model[-1], x, y, epochs=2, callbacks=[backup, *callbacks])

    def stop(epoch, _):
        if epoch:
            os.kill(runner_of(model[0]).process_ids[0], signal.SIGSTOP)

    model = []
    with pytest.raises(WorkerLost, match="stuck for 8 s"):
        run(ik.callbacks.LambdaCallback(on_epoch_begin=stop), shard=shard, **REPLICAS)
    with pytest.warns(UserWarning, match="replicas was 2"):
        run()
    assert_same(model[-1].module, plain_loop(module, x, y, epochs=2))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [REPLICAS, STAGES], ids=str)
def test_gpus_or_one_gpu_in_their_place(options):
    module, (x, y) = Skips(nn.LayerNorm), rows(28)
    model = compiled(module, device="cuda", keeps_workers=False, **options)
    fit(model, x, y)
    assert len(getattr(runner_of(model), "process_ids", ())) == (torch.cuda.device_count() > 1)
    assert_same(model.module.cpu(), plain_loop(module, x, y), 1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_the_first_gpu_holds_only_its_stage_of_a_module_made_on_meta(tmp_path):
    def wide():
        return nn.Sequential(
            nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 2**18), nn.Linear(2**18, 5)
        )

    module, (x, y), loss = wide(), rows(28), nn.CrossEntropyLoss(torch.arange(1.0, 6))
    ik.Model(module).save_weights(tmp_path / "start.safetensors")
    with torch.device("meta"):
        hollow = wide()
    options = {"loss": loss, "learning_rate": 1e-6}
    model = compiled(hollow, device="cuda", keeps_workers=False, pipeline=["2"], **options)
    model.load_weights(tmp_path / "start.safetensors")
    alone = compiled(module, **options)
    ours, theirs = (fit(each, x, y, epochs=2).history for each in (model, alone))
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-3)
    assert_same(model.module, alone.module, 1e-4)
    assert len(model.optimizer.state) == 8
    held = runner_of(model)._session.own.module.parameters()
    assert [(w.numel(), w.is_cuda) for w in held] == [(n, True) for n in (48, 8, 8, 8)]
