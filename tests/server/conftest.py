import pytest

from tests.server.stand_in import Server, until


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("stand-in"), metrics_names="vllm") as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Every test leaves it with no request open."""
    shared_server.scheduler.reset()
    yield shared_server
    until(lambda: not shared_server.scheduler.open)
