import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from ipukeras import popart

ALL = popart.AnchorReturnType("All")


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def options(accumulation=1, replicas=1, **others):
    result = popart.SessionOptions()
    result.enableGradientAccumulation = accumulation > 1
    result.accumulationFactor = accumulation
    result.enableReplicatedGraphs = replicas > 1
    result.replicatedGraphCount = replicas
    for name, value in others.items():
        setattr(result, name, value)
    return result


def ready(session):
    session.prepareDevice()
    session.weightsFromHost()
    return session


def training_session(model, loss, optimizer, anchors=(), iterations=1, shapes=None, **settings):
    return ready(
        popart.TrainingSession(
            fnModel=model,
            dataFlow=popart.DataFlow(iterations, anchors),
            loss=loss,
            optimizer=optimizer,
            deviceInfo=popart.DeviceManager().createIpuModelDevice({"numIPUs": 2}),
            inputShapeInfo=shapes,
            userOptions=options(**settings),
        )
    )


def inference_session(model, anchors=(), iterations=1, shapes=None, **settings):
    flow, device = popart.DataFlow(iterations, anchors), popart.DeviceManager().createCpuDevice()
    return ready(
        popart.InferenceSession(
            model, flow, device, inputShapeInfo=shapes, userOptions=options(**settings)
        )
    )


def run(session, inputs, steps=1):
    anchors = session.initAnchorArrays()
    for _ in range(steps):
        session.run(popart.PyStepIO(inputs, anchors))
    return anchors


def saved(session, path):
    """The initializers that a session writes, in their order."""
    session.modelToHost(path)
    return initializers(onnx.load(path))


def initializers(model):
    model = onnx.load_from_string(model) if isinstance(model, bytes) else model
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def runtime(model):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 3
    return onnxruntime.InferenceSession(model, settings)


def make_model(nodes, inputs, outputs, constants=None, opset=20):
    graph = helper.make_graph(
        nodes,
        "graph",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in (constants or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def classifier(rows, depth=3, width=6, reduction=popart.ReductionType.Sum, stages=1):
    """A small tanh network on ids "x" and "labels". Returns the builder and the loss's id."""
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [rows, width], "x")
    labels = builder.addInputTensor("INT32", [rows], "labels")
    for layer in range(depth):
        weight = builder.addInitializedInputTensor(floats(width, width, seed=layer) / 2, "weight")
        with builder.virtualGraph(layer * stages // depth):
            x = builder.aiOnnx.tanh([builder.aiOnnx.matmul([x, weight])])
    with builder.virtualGraph(stages - 1):
        probabilities = builder.aiOnnx.softmax([x], axis=1)
        return builder, builder.aiGraphcore.nllloss([probabilities, labels], reduction=reduction)


def examples(rows, width=6, seed=0):
    labels = np.random.default_rng(seed).integers(width, size=rows).astype(np.int32)
    return {"x": floats(rows, width, seed=100 + seed), "labels": labels}
