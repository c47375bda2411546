"""What shows how a run goes: each step's loss, hyperparameters, text, plots and class scores."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional as F

import ipukeras as ik
from tests.support.files import events, points
from tests.support.training import compiled, fit, mlp, table


@pytest.mark.parametrize("jit_compile", [False, True])
def test_tensorboard_gets_each_steps_own_loss(jit_compile, tmp_path, captures):
    x, y, model = *table(40), compiled(mlp(), learning_rate=0.0, jit_compile=jit_compile)
    fit(
        model,
        x,
        y,
        batch_size=4,
        epochs=2,
        callbacks=[ik.callbacks.TensorBoard(tmp_path, update_freq=7)],
    )
    losses = [
        F.cross_entropy(model.module(a), b).item()
        for a, b in zip(x.split(4), y.split(4), strict=True)
    ]
    steps, values = zip(*points(tmp_path / "train", "step_loss"), strict=True)
    assert steps == tuple(range(1, 21)) and list(values) == pytest.approx(losses * 2)


def test_tensorboard_gets_hyperparameters_and_text(tmp_path):
    from tensorboard.plugins.hparams import metadata

    board = ik.callbacks.TensorBoard(tmp_path, hparams={"rank": 8})
    sample = ik.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(said="# a\n<b>"))
    fit(compiled(mlp(), learning_rate=0.25), *table(), batch_size=8, callbacks=[sample, board])
    content = events(tmp_path / "train").PluginTagToContent("hparams")[
        metadata.SESSION_START_INFO_TAG
    ]
    found = metadata.parse_session_start_info_plugin_data(content).hparams
    assert [found[n].number_value for n in ("rank", "learning_rate", "batch_size")] == [8, 0.25, 8]
    assert found["optimizer"].string_value == "sgd"
    (text,) = events(tmp_path / "train").Tensors("epoch_said/text_summary")
    assert text.tensor_proto.string_val == [b"    # a\n    <b>"]


def test_history_plots_itself(tmp_path):
    model = compiled(mlp(), metrics=["accuracy"])
    history = model.fit(*table(), epochs=4, verbose=0, validation_split=0.3, validation_freq=2)
    loss, accuracy = history.plot(path=tmp_path / "curves.png").axes
    assert (loss.get_title(), accuracy.get_title()) == ("loss", "accuracy")
    curves = {line.get_label(): line.get_xydata().T.tolist() for line in loss.lines}
    assert curves == {
        "loss": [[1, 2, 3, 4], history.history["loss"]],
        "val_loss": [[2, 4], history.history["val_loss"]],
    }
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert len(history.plot("accuracy").axes) == 1
    with pytest.raises(ValueError, match="Did you mean 'loss'"):
        history.plot("los")


@pytest.mark.parametrize("classes", [2, 4])
def test_scores_by_class_are_scikit_learns(classes):
    x, y = torch.randn(53, classes).round(), torch.randint(classes, (53,))
    x = x[:, :1] if classes == 2 else x
    names = [
        "pr_auc",
        "balanced_accuracy",
        "confusion_matrix",
        "recall_by_class",
        "f1_score_by_class",
        "precision_by_class",
    ]
    found = compiled(nn.Identity(), metrics=names).evaluate(x, y, 7, 0, return_dict=True)
    guesses = x[:, 0] > 0 if classes == 2 else x.argmax(1)
    chances = x[:, 0] if classes == 2 else x.softmax(1)
    assert found["pr_auc"] == pytest.approx(metrics.average_precision_score(y, chances))
    assert found["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(y, guesses))
    assert found["confusion_matrix"] == metrics.confusion_matrix(y, guesses).tolist()
    expected = metrics.precision_recall_fscore_support(y, guesses)
    for name, values in zip(("precision", "recall", "f1_score"), expected, strict=False):
        np.testing.assert_allclose([found[f"{name}_by_class_{n}"] for n in range(classes)], values)


def hparams_tab(folder):
    """The rows that TensorBoard's own back end gives the tab, as settings and scores."""
    from tensorboard import context
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.plugins import base_plugin
    from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    provider = data_provider.MultiplexerDataProvider(runs, str(folder))
    backend = backend_context.Context(base_plugin.TBContext(data_provider=provider))
    statuses = api_pb2.Status.values()
    request = api_pb2.ListSessionGroupsRequest(slice_size=9, allowed_statuses=statuses)
    answer = list_session_groups.Handler(context.RequestContext(), backend, "", request).run()
    return [
        (row.hparams, {each.name.tag: each.value for each in row.metric_values})
        for row in answer.session_groups
    ]


def test_the_hparams_tab_has_a_row_with_scores_for_each_run(tmp_path):
    numbers = {"a": np.int8(2), "b": np.array(2.0), "c": torch.tensor([2]), "d": np.float32(2)}
    for name in ("first", "second"):
        board = ik.callbacks.TensorBoard(tmp_path / name, hparams=numbers | {"e": np.inf})
        model = compiled(mlp(), clip_norm=np.float32(2))
        options = {"epochs": np.int64(2), "batch_size": np.int64(2), "validation_split": 0.3}
        history = fit(model, *table(), callbacks=[board], **options)
    (alone,), (_, beside) = hparams_tab(tmp_path / "second"), hparams_tab(tmp_path)
    for settings, scores in (alone, beside):
        names = [*numbers, "clip_norm", "epochs", "batch_size"]
        assert {settings[name].number_value for name in names} == {2}
        assert settings["e"].string_value == "inf"
        for name in ("loss", "val_loss"):
            assert scores[f"epoch_{name}"] == pytest.approx(history[name][-1])
