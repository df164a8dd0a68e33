import pytest
import torch

from tests.deepseek_v4.checkpoints import SMALL, as_released, random_model, save


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """More would only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return save(random_model(**SMALL), tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def real_ratios(tmp_path_factory):
    return save(random_model(), tmp_path_factory.mktemp("real-ratios"))


@pytest.fixture(scope="session")
def released(real_ratios, tmp_path_factory):
    """The checkpoint, and its fp32 copy."""
    return as_released(real_ratios, tmp_path_factory.mktemp("released"))
