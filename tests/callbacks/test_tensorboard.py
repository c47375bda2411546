import json
import random
import re
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import ipukeras as ik
from ipukeras import callbacks as cb
from tests.support.files import (
    Crash,
    arrays,
    assert_same,
    at_call,
    compiled,
    events,
    fit,
    points,
    state,
    steps,
    table,
)


def test_the_bar_history_csv_and_events_agree(capsys):
    model = compiled(nn.Linear(4, 3), micro_batch_size=2)
    loggers = cb.TensorBoard(update_freq=5), cb.CSVLogger("log.csv")
    history = fit(model, *loggers, verbose=1, validation_data=arrays(9, seed=2)).history
    printed = capsys.readouterr().out
    for part, prefix in (("train", ""), ("validation", "val_")):
        for name in ("loss", "accuracy"):
            values = history[prefix + name]
            assert points(f"logs/{part}", f"epoch_{name}") == list(
                enumerate(torch.tensor(values).tolist())
            )
            assert [float(row[prefix + name]) for row in table("log.csv")] == values
            assert re.findall(rf" {prefix}{name}: (\S+)", printed) == [f"{v:.4f}" for v in values]
    assert [value for _, value in points("logs/train", "batch_loss")] == pytest.approx(
        history["loss"]
    )
    assert steps("logs/validation", "evaluation_loss_vs_iterations") == [5, 10, 15]


@pytest.mark.parametrize(
    "options", [{}, {"steps_per_execution": 3}, {"micro_batch_size": 5, "steps_per_execution": 50}]
)
def test_steps_are_updates_however_those_run(options):
    fit(compiled(**options), cb.TensorBoard(update_freq=4))
    assert steps("logs/train", "batch_loss") == [4, 8, 12]


def test_steps_go_on_across_fits_and_compiles():
    model, board = compiled(), cb.TensorBoard(update_freq="batch")
    fit(model, board, epochs=2)
    fit(model, board, epochs=3, initial_epoch=2)
    fit(model, cb.TensorBoard(update_freq=1), epochs=1)
    newest = max(Path("logs/train").iterdir(), key=lambda file: file.stat().st_mtime_ns)
    (newest.parent / "events.out.tfevents.0.killed").write_bytes(newest.read_bytes()[:20])
    fit(compiled(), board, epochs=1)
    assert steps("logs/train", "epoch_loss") == [0, 1, 2, 3, 4]
    assert steps("logs/train", "batch_loss") == list(range(1, 26))


def test_gauges_and_histograms_match_plain_torch():
    x, y = arrays()
    module = nn.Linear(4, 3)

    def gradients():
        return torch.autograd.grad(nn.functional.cross_entropy(module(x), y), module.parameters())

    norm = torch.cat([gradient.flatten() for gradient in gradients()]).norm().item()
    model = compiled(module, learning_rate=0.25, loss_scaling=128, clip_norm=0.01)
    board = cb.TensorBoard(histogram_freq=1, write_images=True, write_steps_per_second=True)
    fit(model, cb.ReduceLROnPlateau("loss"), board, epochs=1, batch_size=37)
    found = events("logs/train")
    value = {tag[6:]: found.Scalars(tag)[0].value for tag in found.Tags()["scalars"]}
    assert value["gradient_norm"] == pytest.approx(norm, rel=1e-5)
    assert (value["learning_rate"], value["loss_scale"]) == (0.25, 128)
    assert value["rows_per_second"] == pytest.approx(37 * value["steps_per_second"], rel=1e-5)
    for tag, tensor in (("weights/weight", module.weight), ("gradients/weight", gradients()[0])):
        histogram = found.Histograms(tag)[0].histogram_value
        expected = (tensor.min().item(), tensor.max().item(), tensor.square().sum().item())
        assert (histogram.min, histogram.max, histogram.sum_squares) == pytest.approx(
            expected, rel=1e-4
        )
        assert sum(histogram.bucket) == histogram.num == 12
    (picture,) = found.Images("images/weight")
    assert (picture.height, picture.width) == (3, 4)
    text = found.Tensors("options/text_summary")[0].tensor_proto.string_val[0].decode()
    assert "    clip_norm = 0.01\n" in text and "    batch_size = 37\n" in text


def test_skipped_updates_double_no_step():
    x, y = arrays()
    model = compiled(nn.Linear(4, 3), precision="mixed_float16")
    history = fit(model, cb.TensorBoard(update_freq=1), data=(x * 100, y))
    assert history.history["skipped_updates"][-1] > 0
    assert steps("logs/train", "batch_loss_scale") == list(range(1, 16))


class Residual(nn.Module):
    """It counts, draws and writes a buffer in eval mode too."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
        self.head = nn.Linear(4, 3)
        self.register_buffer("seen", torch.zeros(()))
        self.calls = 0

    def forward(self, features):
        self.calls += 1
        self.seen += 1
        return {
            "logits": self.head(features + self.body(features)) * (self.calls + random.random())
        }


def fit_residual(*callbacks):
    torch.manual_seed(0)
    random.seed(0)
    model, (x, y) = ik.Model(Residual()), arrays()
    model.compile("adam", {"logits": "crossentropy"}, jit_compile=False)
    fit(model, *callbacks, data=({"features": x}, {"logits": y}))
    return model


def test_the_graph_shows_layers_and_their_connections():
    fit_residual(cb.TensorBoard())
    nodes = {node.name: list(node.input) for node in events("logs/train").Graph().node}
    assert nodes == {
        "features": [],
        "body/0_Linear": ["features"],
        "body/1_ReLU": ["body/0_Linear"],
        "add": ["features", "body/1_ReLU"],
        "head": ["add"],
        "mul": ["head"],
        "output": ["mul"],
    }


def test_logging_changes_nothing():
    watched = fit_residual(cb.TensorBoard(histogram_freq=1, update_freq=2))
    assert_same(state(watched), state(fit_residual()))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in watched.module.modules())


def test_the_profile_holds_the_updates_asked_for():
    fit(compiled(nn.Linear(4, 3)), cb.TensorBoard(profile_batch=(4, 6), write_graph=False))
    (trace,) = Path("logs/profile").iterdir()
    names = [event.get("name", "") for event in json.loads(trace.read_text())["traceEvents"]]
    assert sum(name.startswith("Optimizer.step") for name in names) == 3


def test_embeddings_carry_their_labels():
    def run():
        module = nn.Sequential(nn.Embedding(3, 3))
        board = cb.TensorBoard(embeddings_freq=1, embeddings_metadata="words.tsv")
        fit(compiled(module), board, data=(torch.arange(3), torch.arange(3)), epochs=1)
        return module

    Path("words.tsv").write_bytes("\ufeffone\r\ntwo words\r\ndrei\r\n\r\n".encode())
    weight = run()[0].weight
    assert Path("logs/train/00000/0/metadata.tsv").read_text() == "one\ntwo words\ndrei\n"
    written = Path("logs/train/00000/0/tensors.tsv").read_text().split()
    assert list(map(float, written)) == pytest.approx(weight.flatten().tolist())
    Path("words.tsv").write_text("one\ntwo\n")
    with pytest.raises(ValueError, match="has 2 labels, and '0' has 3 rows"):
        run()


def test_the_writer_takes_images_and_is_closed_after_an_error():
    board, threads = cb.TensorBoard(), set(threading.enumerate())
    draw = cb.LambdaCallback(
        on_epoch_end=lambda epoch, _: board.writer.add_image("mine", torch.rand(3, 2, 2), epoch)
    )
    with pytest.raises(Crash):
        fit(compiled(), board, draw, at_call("on_epoch_end", 2, Crash))
    assert [image.step for image in events("logs/train").Images("mine")] == [0, 1]
    assert set(threading.enumerate()) <= threads


def test_evaluate_logs_each_call():
    model, board = compiled(), cb.TensorBoard()
    losses = [
        model.evaluate(*arrays(seed=seed), verbose=0, callbacks=[board])[0] for seed in (1, 2)
    ]
    assert points("logs/validation", "evaluation_loss") == list(
        enumerate(torch.tensor(losses).tolist())
    )


def test_quick_fits_leave_files_that_sort_in_order():
    """Within a second, names go by a counter that is not padded."""
    model = compiled(nn.Linear(4, 3))
    for _ in range(12):
        fit(model, cb.TensorBoard(write_graph=False), epochs=1, batch_size=37)
    assert steps("logs/train", "epoch_loss") == list(range(12))


def test_a_loop_of_fits_reads_each_event_file_once(tmp_path, monkeypatch):
    from ipukeras.callbacks._tensorboard import event_files
    from tests.support import training

    read, records = [], event_files._records
    monkeypatch.setattr(event_files, "_records", lambda file: read.append(file) or records(file))
    model = training.compiled(training.mlp())
    for epoch in range(4):
        given = {"initial_epoch": epoch, "callbacks": [ik.callbacks.TensorBoard(tmp_path)]}
        training.fit(model, *training.table(), epochs=epoch + 1, **given)
    assert 3 <= len(read) == len(set(read))
