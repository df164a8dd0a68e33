import os
import shutil
import subprocess

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.launch.jobs import Jobs, Nodes


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_checkpoint("deepseek_v3", tmp_path_factory.mktemp("deepseek_v3"))


@pytest.fixture
def jobs(tmp_path):
    with Jobs(tmp_path) as jobs:
        yield jobs


@pytest.fixture
def nodes():
    """Two network namespaces, joined by one link."""
    probe = f"moesaic-{os.getpid()}"
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", probe], capture_output=True).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    subprocess.run(["ip", "netns", "del", probe], check=True)
    with Nodes(probe) as nodes:
        yield nodes
