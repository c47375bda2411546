"""The files under version_1/ are never written again: every release must read them as they are."""

import numpy as np
import pytest

from tests.popart.version_1 import make


@pytest.mark.parametrize("name", make.OPTIMIZERS)
def test_a_built_model_and_a_checkpoint_train_as_they_did(name):
    arrays = np.load(make.HERE / "expected.npz")
    for file, stage in (("built", "first"), (name, "next")):
        losses = make.losses(make.session(make.HERE / f"{file}.onnx", name), arrays)
        np.testing.assert_allclose(losses, arrays[f"{name}_{stage}"], rtol=1e-4)
