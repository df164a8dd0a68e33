from pathlib import Path

import pytest

from tests.checkpoints import tiny_checkpoint

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))
assert RELEASES


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder that `python -m tests.released.record` wrote for a release."""
    return request.param


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return tiny_checkpoint("deepseek_v3", tmp_path_factory.mktemp("model"))
