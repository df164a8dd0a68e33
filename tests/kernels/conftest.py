"""Each test runs a GPU kernel beside its reference: on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch

from tests.kernels.rig import Rig


@pytest.fixture(
    params=[
        "interpreter",
        pytest.param("bfloat16", marks=pytest.mark.gpu),
        pytest.param("float32", marks=pytest.mark.gpu),
    ]
)
def rig(request, monkeypatch):
    pytest.importorskip("triton")
    if request.param != "interpreter":
        return Rig.on_gpu(getattr(torch, request.param))
    if torch.cuda.is_available():
        pytest.skip("the real kernels run here")
    return Rig.interpreted(monkeypatch)


@pytest.fixture(params=[pytest.param("bfloat16", marks=pytest.mark.gpu)])
def gpu_rig():
    """For sizes that the interpreter is too slow for, and the Hopper kernels, which it cannot run."""
    return Rig.on_gpu(torch.bfloat16)
