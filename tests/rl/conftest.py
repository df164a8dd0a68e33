import pytest
from torch import distributed

from tests.checkpoints import tiny_checkpoint


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_checkpoint("deepseek_v3", tmp_path_factory.mktemp("deepseek_v3"))


@pytest.fixture(scope="module")
def trainer_world():
    """A trainer has a default group of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        yield
        distributed.destroy_process_group()
