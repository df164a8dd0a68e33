import pytest

from tests.speculation.mtp import trained_checkpoint


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    return trained_checkpoint(tmp_path_factory.mktemp("trained"))
