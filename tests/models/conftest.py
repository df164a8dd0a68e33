import functools

import pytest

from tests.checkpoints import tiny_checkpoint


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved(family)` is a folder that all tests share. Copy it before changing it."""
    return functools.cache(lambda family: tiny_checkpoint(family, tmp_path_factory.mktemp(family)))
