import os
import signal

# Idle threads that spin make a test ten times slower when anything else wants a core. torch reads this on import.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

from tests.forked_jobs import fork_supervisors

HAS_GPU = torch.cuda.device_count() > 0
if not HAS_GPU:
    # Triton reads this when it is first imported, and then runs kernels on the CPU.
    os.environ.setdefault("TRITON_INTERPRET", "1")

# A shell starts a background command with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    # The slowest file starts first, so that no worker is left to run it alone at the end.
    items.sort(key=lambda item: item.path.name != "test_granite.py")
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    torch.manual_seed(0)  # so that a test draws the same numbers whichever ran before it
    # Starting a job is part of what these two folders test.
    fork_supervisors(not HAS_GPU and item.path.parent.name not in ("launch", "server"))
