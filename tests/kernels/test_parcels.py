import pytest
import torch

from moesaic.kernels.operands import Quant, Routing
from tests.kernels.rig import TWINS


@pytest.mark.parametrize("quant", [None, Quant(128)])
@pytest.mark.parametrize("tokens", [None, [4, 0, 4, 2], []])
def test_tokens_come_out_of_their_parcels_unchanged(rig, quant, tokens):
    rows = rig.kernels.quantize(rig.random(5, 328), quant)
    slots = rig.integers([[0, 3, 5], [-1, -1, -1], [7, 6, 2], [4, 8, 1], [5, 4, 3]])
    routing = Routing(slots, rig.random(5, 3, dtype=torch.float32))
    parcels = rig.kernels.pack(rows, routing, None if tokens is None else rig.integers(tokens))
    arrived, own = rig.kernels.unpack(parcels, rows, 3, range(3, 6))
    _, twins = TWINS.unpack(parcels.cpu(), rows, 3, range(3, 6))
    sent = slice(None) if tokens is None else rig.integers(tokens)
    here = (slots[sent] >= 3) & (slots[sent] < 6)
    assert own.slots.tolist() == twins.slots.tolist() == torch.where(here, slots[sent] - 3, -1).tolist()
    assert own.weights.tolist() == twins.weights.tolist() == (routing.weights[sent] * here).tolist()
    for part, original in zip(arrived[: 1 + bool(quant)], rows, strict=False):
        assert torch.equal(part.float()[here.any(1)], original.float()[sent][here.any(1)])
