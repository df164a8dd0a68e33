import functools

import pytest

from tests.speculation.mtp import WithMtp, trained_checkpoint


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    return trained_checkpoint(tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="session")
def untrained(tmp_path_factory):
    """`untrained(family)` is a reference with random weights, and its checkpoint's folder."""

    def make(family):
        model = WithMtp(family, tmp_path_factory.mktemp(family))
        return model, model.save()

    return functools.cache(make)
