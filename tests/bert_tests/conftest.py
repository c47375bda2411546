import pytest

from tests.bert_tests import samples


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return samples.write_checkpoint(tmp_path_factory.mktemp("encoder"))
