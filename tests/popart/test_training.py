"""What a training session learns, against the formulas written out and against plain PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ipukeras import popart
from tests.support.builds import interpret
from tests.support.onnx_graphs import (
    classifier,
    examples,
    floats,
    inference_session,
    initializers,
    run,
    saved,
    training_session,
)


def network(rows=5):
    builder, loss = classifier(rows)
    return builder.getModelProto(), loss


def gradients(weights, batch):
    tensors = [torch.tensor(weight, requires_grad=True) for weight in weights]
    x = torch.tensor(batch["x"]).double()
    for tensor in tensors:
        x = (x @ tensor).tanh()
    loss = F.cross_entropy(x, torch.tensor(batch["labels"]).long(), reduction="sum")
    return [gradient.numpy() for gradient in torch.autograd.grad(loss, tensors)]


def settings(**values):
    return {f"default{k[0].upper()}{k[1:]}": (v, False) for k, v in values.items()}


@pytest.mark.parametrize("momentum", [0, 0.8])
def test_sgd_follows_the_combined_formula(tmp_path, momentum):
    rate, decay, dampening, scaling = 0.05, 0.1, 0.25, 4.0
    values = settings(weightDecay=decay, momentum=momentum, dampening=dampening)
    values["lossScaling"] = (16, True)

    def optimizer():
        return popart.SGD(values | settings(learningRate=rate, velocityScaling=scaling))

    model, loss = network()
    session = training_session(model, loss, optimizer())
    expected = {name: w.astype(float) for name, w in initializers(model).items()}
    velocity = {name: (1 - dampening) * decay * w for name, w in expected.items()}
    for step in range(4):
        if step == 2:
            rate, scaling, values["lossScaling"] = 0.02, 32.0, (2, True)
            session.updateOptimizerFromHost(optimizer())
        batch = examples(5, seed=step)
        run(session, batch)
        for name, gradient in zip(expected, gradients(expected.values(), batch), strict=True):
            velocity[name] += (1 - dampening) * gradient
            expected[name] -= rate * velocity[name]
            velocity[name] = momentum * velocity[name] + (1 - dampening) * decay * expected[name]
    if momentum:
        expected |= {f"Accl___{name}": scaling * value for name, value in velocity.items()}
    found = saved(session, tmp_path / "model.onnx")
    assert found.keys() == expected.keys()
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-5)


def test_adam_decouples_weight_decay_and_takes_values_for_one_weight(tmp_path):
    model, loss = network()
    optimizer = popart.Adam(settings(learningRate=0.05, weightDecay=0.1, beta1=0.8))
    optimizer.insertSpecific("weight/1", {"learningRate": (0.01, True)})
    session = training_session(model, loss, optimizer, [popart.reservedStepPrefix() + "weight"])
    weights = {name: w.astype(float) for name, w in initializers(model).items()}
    means, squares = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for step in range(1, 4):
        batch = examples(5, seed=step)
        assert run(session, batch) == {"Step___weight": step - 1}
        for name, gradient in zip(weights, gradients(weights.values(), batch), strict=True):
            means[name] = 0.8 * means[name] + 0.2 * gradient
            squares[name] = 0.999 * squares[name] + 0.001 * gradient**2
            size = np.sqrt(squares[name] / (1 - 0.999**step)) + 1e-6
            move = means[name] / (1 - 0.8**step) / size + 0.1 * weights[name]
            weights[name] -= (0.01 if name == "weight/1" else 0.05) * move
    found = saved(session, tmp_path / "model.onnx")
    for prefix, expected in [("", weights), ("Accl1___", means), ("Accl2___", squares)]:
        for name in weights:
            np.testing.assert_allclose(found[prefix + name], expected[name], atol=1e-5)


def normalised_network(layers=6, dropout=0.25):
    builder = popart.Builder()
    on, x = builder.aiOnnx, builder.addInputTensor("FLOAT", [32, 6], "x")
    for layer in range(layers):
        with builder.pipelineStage(layer // 2), builder.nameScope(f"layer{layer}"):
            arrays = {"w": floats(6, 6, seed=layer), "scale": np.ones(6), "bias": np.zeros(6)}
            arrays |= {"mean": np.zeros(6), "variance": np.ones(6)}
            weight, *norm = (
                builder.addInitializedInputTensor(array.astype(np.float32), name)
                for name, array in arrays.items()
            )
            x = on.batchnormalization([on.matmul([x, weight]), *norm], 5)[0]
            x = on.dropout([on.tanh([x])], 1, dropout)[0]
    loss = builder.aiGraphcore.l1loss([x], 1.0, popart.ReductionType.Sum)
    return builder.getModelProto(), loss


@pytest.mark.parametrize("kind", list(popart.RecomputationType)[1:], ids=lambda kind: kind.name)
def test_recomputation_stores_less_and_learns_the_same(tmp_path, kind):
    model, loss = normalised_network()
    results, stored = [], []

    def count(tensor):
        stored[-1] += tensor.numel()
        return tensor

    for chosen in (kind, popart.RecomputationType.NoRecompute):
        session = training_session(
            model, loss, popart.SGD(0.01), autoRecomputation=chosen, replicas=2
        )
        session.setRandomSeed(3)
        stored.append(0)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            run(session, {"x": floats(64, 6)}, steps=2)
        results.append(saved(session, tmp_path / "model.onnx"))
    assert stored[0] < 0.7 * stored[1]
    for name, before in initializers(model).items():
        assert not np.allclose(results[0][name], before), name
        np.testing.assert_allclose(results[0][name], results[1][name], atol=1e-6)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_captured_step_learns_what_the_eager_one_does(tmp_path, monkeypatch, accumulation):
    calls = []
    interpret(monkeypatch, lambda build: build.captured.graph, calls)
    model, loss = normalised_network(layers=2, dropout=0.0)
    results = []
    for compiles in (True, False):
        session = training_session(
            model,
            loss,
            popart.SGD(settings(learningRate=0.01, momentum=0.9)),
            [loss, "Gradient___x", "Accum___layer0/w"],
            iterations=2,
            accumulation=accumulation,
            autoRecomputation=popart.RecomputationType.Standard,
            jitCompile=compiles,
        )
        anchors = run(session, {"x": floats(2 * accumulation * 32, 6)})
        results.append(anchors | saved(session, tmp_path / "model.onnx"))
    assert len(calls) == 2 * accumulation
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_dropout_acts_only_in_training_and_follows_the_seed():
    builder = popart.Builder()
    weight = builder.addInitializedInputTensor(np.ones(4000, np.float32))
    dropped, mask = builder.aiOnnx.dropout([weight], 2, 0.25)
    model = builder.getModelProto()
    session = training_session(model, dropped, popart.SGD(0), [dropped, mask], iterations=2)
    draws = []
    for seed in (1, 1, 2):
        session.setRandomSeed(seed)
        draws.append(run(session, {}))
    np.testing.assert_allclose(draws[0][dropped], draws[0][mask] / 0.75, rtol=1e-6)
    assert draws[0][mask].mean() == pytest.approx(0.75, abs=0.02)
    assert (draws[0][mask] == draws[1][mask]).all()
    assert (draws[0][mask] != draws[2][mask]).any()
    assert (draws[0][mask][0] != draws[0][mask][1]).any()
    assert (run(inference_session(model, [dropped]), {})[dropped] == 1).all()


@pytest.mark.parametrize("rounds", [False, True])
def test_half_weights_keep_their_type_and_can_round_stochastically(tmp_path, rounds):
    builder = popart.Builder()
    weight = builder.addInitializedInputTensor(np.ones(4000, np.float16), "w")
    loss = builder.aiGraphcore.identityloss([weight], popart.ReductionType.Sum)
    session = training_session(
        builder.getModelProto(), loss, popart.Adam(1e-4), enableStochasticRounding=rounds
    )
    run(session, {}, steps=10)
    found = saved(session, tmp_path / "model.onnx")
    assert (found["w"].dtype, found["Accl2___w"].dtype) == (np.float16, np.float32)
    assert found["w"].astype(float).mean() == pytest.approx(0.999 if rounds else 1, abs=5e-5)


def test_weights_without_a_gradient_are_left_alone(tmp_path):
    builder = popart.Builder()
    used, detached, _ = (builder.addInitializedInputTensor(floats(3), "w") for _ in range(3))
    scalar = builder.addInitializedInputTensor(np.float32(2), "scalar")
    on = builder.aiOnnx
    loss = on.mul([on.mul([used, builder.aiGraphcore.detach([detached])]), scalar])
    session = training_session(builder.getModelProto(), loss, popart.ConstSGD(0.5, 0.1))
    run(session, {})
    found = saved(session, tmp_path / "model.onnx")
    np.testing.assert_allclose(found["w"], floats(3) * (1 - 0.5 * 2.1), atol=1e-6)
    assert found["scalar"] == pytest.approx(2 - 0.5 * ((floats(3) ** 2).sum() + 0.2), abs=1e-6)
    np.testing.assert_array_equal([found["w/1"], found["w/2"]], [floats(3)] * 2)


def test_a_non_finite_update_raises_and_leaves_the_last_good_state(tmp_path):
    model, loss = network()
    good = training_session(model, loss, popart.Adam())
    session = training_session(model, loss, popart.Adam(), iterations=2)
    batch = examples(10)
    run(good, {name: values[:5] for name, values in batch.items()})
    batch["x"][7] = np.nan
    with pytest.raises(popart.popart_exception, match="Device iteration 1 has loss nan"):
        run(session, batch)
    np.testing.assert_equal(saved(session, tmp_path / "a"), saved(good, tmp_path / "b"))


def test_state_of_another_optimizer_is_dropped_with_a_warning(tmp_path):
    model, loss = network()
    training_session(model, loss, popart.Adam()).modelToHost(tmp_path / "adam.onnx")
    with pytest.warns(UserWarning, match=r"adam\.onnx' was saved with other optimizer state"):
        session = training_session(tmp_path / "adam.onnx", loss, popart.SGD())
    assert saved(session, tmp_path / "sgd.onnx").keys() == initializers(model).keys()


def test_optimizer_mistakes():
    model, loss = network()
    session = training_session(model, loss, popart.SGD())
    specific = popart.SGD()
    specific.insertSpecific("wieght", {"momentum": (0.5, True)})
    for mistake, message in [
        (lambda: popart.SGD({"defaultLearningrate": (1, True)}), "'defaultLearningRate'"),
        (lambda: popart.SGD({"defaultBeta1": (0.9, True)}), "SGD has no setting"),
        (lambda: popart.SGD(float("nan")), "defaultLearningRate=nan"),
        (lambda: popart.SGD({"lossScaling": (0, True)}), "above 0"),
        (lambda: popart.Adam({"defaultBeta2": (1, True)}), "below 1"),
        (lambda: training_session(model, loss, specific), "'wieght'.*Did you mean 'weight'"),
        (lambda: training_session(model, loss, "sgd"), "must be a popart.SGD"),
        (lambda: training_session(model, "x", popart.SGD()), "'x' has no gradient"),
        (lambda: training_session(model, "Nll", popart.SGD()), "Did you mean 'Nll:0'"),
        (lambda: training_session(model, loss, popart.SGD(), ["Gradient___labels"]), "There is no"),
        (lambda: training_session(model, loss, popart.SGD(), ["Accl___weight"]), "has no tensor"),
        (lambda: session.updateOptimizerFromHost(popart.Adam()), "session's kind"),
        (lambda: session.updateOptimizerFromHost(popart.SGD(settings(momentum=0.9))), "Momentum"),
    ]:
        with pytest.raises(popart.popart_exception, match=message):
            mistake()


@pytest.mark.gpu
def test_a_cuda_device_learns_what_the_cpu_does(tmp_path):
    model, loss = network()
    device = popart.DeviceManager().acquireAvailableDevice(1)
    sessions = [
        popart.TrainingSession(model, popart.DataFlow(1, [loss]), loss, popart.Adam(0.01), device),
        training_session(model, loss, popart.Adam(0.01)),
    ]
    for session in sessions:
        run(session, examples(5), steps=3)
    found, expected = (saved(session, tmp_path / "model.onnx") for session in sessions)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4)
