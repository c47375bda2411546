"""Keras's own models and habits work as in Keras, or raise."""

import copy
import os

import numpy as np
import pytest

import ipukeras as ik
from tests.support.training import assert_same, compiled, fit, mlp, table


@pytest.fixture(scope="module")
def keras():
    os.environ["KERAS_BACKEND"] = "torch"
    return pytest.importorskip("keras")


def network(keras):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    limits = {"kernel_regularizer": "l2", "kernel_constraint": keras.constraints.MaxNorm(0.8)}
    return keras.Sequential(
        [
            keras.Input((5,)),
            layers.Dense(8, "tanh", activity_regularizer=keras.regularizers.L2(0.05), **limits),
            layers.BatchNormalization(momentum=0.5),
            layers.Dropout(0.3, seed=1),
            layers.Dense(3, "softmax"),
        ]
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_keras_model_trains_as_keras_trains_it(keras):
    x, y = (each.numpy() for each in table(36))
    theirs, ours = network(keras), network(keras)
    theirs.compile(
        keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    expected = theirs.fit(x, y, 12, epochs=3, shuffle=False, verbose=0).history
    model = ik.Model(ours)
    model.compile("sgd", "sparse_categorical_crossentropy", ["accuracy"], learning_rate=0.1)
    found = fit(model, x, y, batch_size=12, epochs=3)
    for pair in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)
    for name, values in expected.items():
        assert found[name] == pytest.approx(values, rel=1e-5)
    np.testing.assert_allclose(model.predict(x, verbose=0), theirs.predict(x, verbose=0), atol=1e-5)


def test_what_cannot_work_with_keras_objects_raises(keras):
    with pytest.raises(TypeError, match="Keras's own"):
        compiled(mlp(), metrics=[keras.metrics.SparseCategoricalAccuracy()])
    with pytest.raises(TypeError, match="Keras's own"):
        compiled(mlp(), loss=keras.losses.MeanSquaredError())
    with pytest.raises(TypeError, match="torch optimizer"):
        compiled(mlp(), keras.optimizers.SGD())
    with pytest.raises(ValueError, match="no weights yet"):
        compiled(keras.Sequential([keras.layers.Dense(3)]))
    with pytest.raises(ValueError, match="replicas"):
        compiled(network(keras), replicas=2)


def test_trainable_freezes_and_unfreezes():
    model = compiled(mlp())
    model.module[0].requires_grad_(False)
    model.trainable = True
    model.trainable = False
    with pytest.raises(ValueError, match="No parameter is trainable"):
        fit(model, *table())
    model.trainable = True
    assert [w.requires_grad for w in model.module.parameters()] == [False, False, True, True]


def test_the_optimizers_learning_rate_can_be_assigned():
    model, kept = compiled(mlp(), learning_rate=0.1), []

    def stop_learning(epoch, logs):
        kept.append(copy.deepcopy(model.module))
        model.optimizer.learning_rate = 0

    fit(
        model,
        *table(),
        epochs=2,
        callbacks=[ik.callbacks.LambdaCallback(on_epoch_end=stop_learning)],
    )
    assert_same(model.module, kept[0], tolerance=0)
    model.optimizer.learning_rate = 0.5
    assert model.learning_rate == 0.5
