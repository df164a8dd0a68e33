import pytest
import torch

from moesaic.kernels.operands import Quant, Routing
from tests.kernels.rig import REFERENCE


@pytest.mark.parametrize("quant", [None, Quant(128)])
@pytest.mark.parametrize("tokens", [None, [4, 0, 4, 2], []])
def test_tokens_come_out_of_packing_unchanged(rig, quant, tokens):
    rows = rig.kernels.quantize(rig.random(5, 328), quant)
    slots = rig.integers([[0, 3, 5], [-1, -1, -1], [7, 6, 2], [4, 8, 1], [5, 4, 3]])
    routing = Routing(slots, rig.random(5, 3, dtype=torch.float32))
    packed = rig.kernels.pack(rows, routing, None if tokens is None else rig.integers(tokens))
    arrived, own = rig.kernels.unpack(packed, rows, 3, range(3, 6))
    _, reference = REFERENCE.unpack(packed.cpu(), rows, 3, range(3, 6))
    sent = slice(None) if tokens is None else rig.integers(tokens)
    here = (slots[sent] >= 3) & (slots[sent] < 6)
    assert own.topk_ids.tolist() == reference.topk_ids.tolist() == torch.where(here, slots[sent] - 3, -1).tolist()
    assert own.topk_weights.tolist() == reference.topk_weights.tolist() == (routing.topk_weights[sent] * here).tolist()
    for part, original in zip(arrived[: 1 + bool(quant)], rows, strict=False):
        assert torch.equal(part.float()[here.any(1)], original.float()[sent][here.any(1)])
