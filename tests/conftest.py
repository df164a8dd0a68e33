import os

import pytest
import torch

HAS_GPU = torch.cuda.device_count() > 0
if not HAS_GPU:
    # Triton reads this when it is first imported, and then runs kernels on the CPU.
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
