import numpy as np
import onnxruntime
import pytest
import torch

from ipukeras.applications import Bert
from tests.applications.bert import samples

OUTPUTS = {
    "classification": ["logits"],
    "pretraining": ["token_logits", "next_sentence_logits"],
}


def onnx_file(path, names):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    assert [output.name for output in session.get_outputs()] == names
    return lambda inputs: session.run(None, inputs)


def pt2_file(path, names):
    module = torch.export.load(path).module()

    def outputs(inputs):
        found = module(**{name: torch.from_numpy(value) for name, value in inputs.items()})
        return [found[name].detach() for name in names]

    return outputs


@pytest.mark.parametrize(
    ("task", "path", "reader"),
    [
        ("classification", "model.onnx", onnx_file),
        ("pretraining", "model.pt2", pt2_file),
    ],
)
def test_the_file_gives_what_predict_does_for_any_batch_and_length(run, task, path, reader):
    shape = samples.architecture(
        num_hidden_layers=1, initializer_range=0.3, hidden_dropout_prob=0.5
    )
    classes = samples.COLOURS if task == "classification" else None
    model = Bert(task, classes=classes, architecture=shape, tokenizer=samples.tokenizer())
    model.save("model.pt")
    assert run("export --checkpoint model.pt --output", path).get("classes") == classes
    exported = reader(path, OUTPUTS[task])
    texts = samples.labelled_texts(5)[0]
    for columns in ([["red"]], [texts], [texts, texts[::-1]], [["cat " * 62, "a"]]):
        inputs = dict(model.tokenizer(*columns, padding=True, return_tensors="np"))
        expected = model.predict(inputs, verbose=0)
        for name, found in zip(OUTPUTS[task], exported(inputs), strict=True):
            np.testing.assert_allclose(found, expected[name], atol=1e-4)
