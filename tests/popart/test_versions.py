"""The files under version_*/ are never written again: every release must read them as they are."""

import numpy as np
import pytest

from tests.popart.version_1 import make
from tests.popart.version_2 import make as make_2


@pytest.mark.parametrize("version", [make.HERE, make_2.HERE], ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", make.OPTIMIZERS)
def test_a_built_model_and_a_checkpoint_train_as_they_did(name, version):
    arrays = np.load(version / "expected.npz")
    for file, stage in (("built", "first"), (name, "next")):
        losses = make.losses(make.session(version / f"{file}.onnx", name), arrays)
        np.testing.assert_allclose(losses, arrays[f"{name}_{stage}"], rtol=1e-4)
