"""The measured tiles are ones that the rule, which the other tests go by, may never choose."""

import re

import pytest

pytest.importorskip("triton")

from moesaic.kernels.gpu.tuning import HOPPER_TUNING, read_tuning, stream_config
from tests.kernels.test_gemm import FULL, check_experts, check_gated, check_linear


def _cases():
    """One name for each tile and shape. `TestAtModelSizes` has the large kernel."""
    gemm_configs = read_tuning(HOPPER_TUNING)
    names = {(name.partition(" T=")[0], config): name for name, config in gemm_configs.items() if not config.large}
    return [pytest.param(name, gemm_configs[name], id=name) for name in names.values()]


@pytest.mark.parametrize(("name", "config"), _cases())
def test_agrees_with_the_reference(gpu_rig, name, config):
    kind, kernels, used = name.split()[0], gpu_rig.kernels, []
    bits, outputs, depth, tokens, _ = map(int, re.findall(r"\d+", name))
    block, outputs = FULL if bits == 8 else None, min(outputs, 256 + outputs % 256)  # the same ragged edge

    def choose_config(gemm, large_possible):
        used.append(gemm.kind)
        return config if gemm.kind == kind else stream_config(gemm, kernels.launch.gpu)

    kernels.choose_config = choose_config
    # These would take over, as the weights are cut down here.
    kernels.is_narrow = kernels.gate_parts = kernels.skinny = kernels.medium = lambda *_: None
    if kind == "experts_up":
        check_experts(gpu_rig, tokens, 6, depth, outputs, block)
    elif kind == "experts_down":
        check_experts(gpu_rig, tokens, 6, outputs, depth, block)
    else:
        (check_gated if kind == "gated" else check_linear)(gpu_rig, tokens, outputs, depth, block)
    assert kind in used
