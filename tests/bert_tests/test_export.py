import numpy as np
import onnxruntime
import pytest

from ipukeras.applications import Bert
from tests.bert_tests import samples

OUTPUTS = {
    "classification": ["logits"],
    "question-answering": ["start_logits", "end_logits"],
    "pretraining": ["token_logits", "next_sentence_logits"],
}


@pytest.mark.parametrize("task", OUTPUTS)
def test_onnxruntime_gives_what_predict_does_for_any_batch_and_length(run, task):
    shape = samples.architecture(
        num_hidden_layers=1, initializer_range=0.3, hidden_dropout_prob=0.5
    )
    classes = samples.COLOURS if task == "classification" else None
    model = Bert(task, classes=classes, architecture=shape, tokenizer=samples.tokenizer())
    model.save("model.pt")
    assert run("export --checkpoint model.pt --output model.onnx").get("classes") == classes
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession("model.onnx", options)
    assert [output.name for output in session.get_outputs()] == OUTPUTS[task]
    texts = samples.labelled_texts(5)[0]
    for columns in ([["red"]], [texts], [texts, texts[::-1]], [["cat " * 62, "a"]]):
        inputs = dict(model.tokenizer(*columns, padding=True, return_tensors="np"))
        expected = model.predict(inputs, verbose=0)
        for name, found in zip(OUTPUTS[task], session.run(None, inputs), strict=True):
            np.testing.assert_allclose(found, expected[name], atol=1e-4)
