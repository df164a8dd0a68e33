import functools

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.deepseek_v4.checkpoints import SMALL, random_model, save
from tests.launch.conftest import nodes  # noqa: F401


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        return save(random_model(**SMALL), folder) if family == "deepseek_v4" else tiny_checkpoint(family, folder)

    return functools.cache(make)
