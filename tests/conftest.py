import functools
import gc
import os
from pathlib import Path

import pytest
import torch

pytest_plugins = ["tests.support.builds", "tests.support.gpus"]

SHARED_DATA = Path(os.environ.get("IPUKERAS_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

# Set in the environment, so that the processes which tests start follow suit.
os.environ.setdefault(
    "IPUKERAS_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache/programs")
)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    torch.set_num_threads(1)

# The imported libraries hold so many objects that a full collection takes over a second.
gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.freeze()


def unavailable(reason):
    """Skips, except in the project's own CI, where everything must run."""
    if os.environ.get("IPUKERAS_REQUIRE_DATA"):
        pytest.fail(reason)
    pytest.skip(reason)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shared_data():
    def find(name):
        if not (SHARED_DATA / name).exists():
            unavailable(f"needs the {name} data: set IPUKERAS_TEST_DATA to the folder holding it")
        return SHARED_DATA / name

    return find


@functools.cache
def hub_error(name):
    from huggingface_hub import HfApi

    try:
        HfApi().model_info(name, timeout=20)
    except Exception as error:
        return type(error).__name__
    return None


@pytest.fixture(scope="session")
def hub_model():
    def find(name):
        if error := hub_error(name):
            unavailable(f"needs {name} from the model hub ({error})")
        return name

    return find


@pytest.fixture(scope="session")
def fashion_mnist():
    if not FASHION_MNIST.is_dir():
        unavailable("needs Debian's dataset-fashion-mnist package")
    return FASHION_MNIST
