"""The measured tiles are ones that the rule, which the other tests go by, may never choose."""

import re

import pytest

pytest.importorskip("triton")

from moesaic.kernels.gpu.tuning import HOPPER_TUNING, read_tuning, stream_tile
from tests.kernels.test_gemm import FULL, check_experts, check_gated, check_linear


def _cases():
    """One name for each tile and shape. `TestAtModelSizes` has the large kernel."""
    tiles = read_tuning(HOPPER_TUNING)
    names = {(name.partition(" T=")[0], tile): name for name, tile in tiles.items() if not tile.large}
    return [pytest.param(name, tiles[name], id=name) for name in names.values()]


@pytest.mark.parametrize(("name", "tile"), _cases())
def test_agrees_with_the_twin(gpu_rig, name, tile):
    kind, kernels, used = name.split()[0], gpu_rig.kernels, []
    bits, outputs, depth, tokens, _ = map(int, re.findall(r"\d+", name))
    block, outputs = FULL if bits == 8 else None, min(outputs, 256 + outputs % 256)  # the same ragged edge

    def choose_tile(product, large_possible):
        used.append(product.kind)
        return tile if product.kind == kind else stream_tile(product, kernels.launch.card)

    kernels.choose_tile = choose_tile
    if kind == "experts_up":
        check_experts(gpu_rig, tokens, 6, depth, outputs, block)
    elif kind == "experts_down":
        check_experts(gpu_rig, tokens, 6, outputs, depth, block)
    else:
        (check_gated if kind == "gated" else check_linear)(gpu_rig, tokens, outputs, depth, block)
    assert kind in used
