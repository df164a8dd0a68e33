import pytest
import torch

from moesaic.kernels.operands import PartialSum, Quant, Tokens
from tests.kernels.rig import REFERENCE, for_reference, mapped

QUANTS = [None, Quant(128), Quant(32, power_of_two=True)]


def make_sum(rig, kind, tokens, width):
    if kind == "parts":
        return PartialSum(rig.random(3, tokens, width, dtype=torch.float32), plus=rig.random(width).expand(tokens, -1))
    weights, rows = rig.random(tokens, 4, dtype=torch.float32), rig.random(tokens * 4, width)
    index = rig.integers(torch.randperm(tokens * 4).view(tokens, 4)) if kind == "indexed" else None
    weights[1, 2] = 0
    rows[6 if index is None else int(index[1, 2])] = torch.nan
    return PartialSum(rows, weights, index, rig.random(tokens, width) if kind == "indexed" else None)


@pytest.mark.parametrize("kind", ["parts", "weighted", "indexed"])
def test_total(rig, kind):
    rig.check(*rig.both("reduce", make_sum(rig, kind, 5, 1200))[:2])
    torch.testing.assert_close(*rig.both("reduce", make_sum(rig, kind, 5, 1200), torch.float32)[:2], check_device=False)


@pytest.mark.parametrize(
    ("kind", "quant"), [(None, QUANTS[1]), *zip(["parts", "weighted", "indexed"], QUANTS, strict=True)]
)
def test_add_norm(rig, kind, quant):
    residual, update = rig.random(5, 1200), kind and make_sum(rig, kind, 5, 1200)
    actual, expected, copies = rig.both("fused_add_rms_norm", residual, update, 0.3, rig.norm(1200), quant)
    rig.check(residual, copies[0])
    rig.check(actual[0], expected[0])
    rig.check(actual[1], expected[1])


@pytest.mark.parametrize("quant", QUANTS)
def test_a_norm_whose_plain_form_is_not_wanted(rig, quant):
    actual, expected, _ = rig.both("fused_add_rms_norm", rig.random(5, 1200), None, 1, rig.norm(1200), quant, False)
    rig.check(actual[1], expected[1])


@pytest.mark.parametrize("quant", QUANTS)
def test_many_rows_get_wider_programs_and_the_same_bits(rig, monkeypatch, quant):
    def results():
        return [*rig.kernels.side_by_side(parts, quant)[:2], *rig.kernels.reduce_and_quantize(terms, quant)[:2]]

    parts, terms = rig.random(5, 3, 1024), PartialSum(rig.random(1, 3, 4500))
    narrow = results()
    monkeypatch.setattr("moesaic.kernels.gpu.rows.MANY_ROWS", 0)
    for wide, expected in zip(results(), narrow, strict=True):
        assert wide is expected is None or torch.equal(wide.float(), expected.float())


@pytest.mark.parametrize("quant", QUANTS[1:])
def test_quantize_gives_the_references_scales_and_handles_zeros(rig, quant):
    values = rig.random(4, 1200)
    values[2] = 0
    actual, expected, _ = rig.both("quantize", values, quant)
    torch.testing.assert_close(actual.scale.cpu(), expected.scale, rtol=1e-6, atol=0)
    assert (actual.data.cpu().float() != expected.data.float()).float().mean() < 0.01
    assert not actual.data[2].float().any()


@pytest.mark.parametrize("quant", QUANTS[:2])
def test_activate(rig, quant):
    from moesaic.kernels.gpu.activation import activate

    gate_up = rig.random(6, 2400)
    gate, up = for_reference(gate_up).chunk(2, dim=1)
    expected, used = REFERENCE.quantize(torch.nn.functional.silu(gate) * up, quant), [0, 1, 3]
    rig.check(activate(rig.kernels, gate_up, quant), expected)
    masked = activate(rig.kernels, gate_up, quant, rig.integers([2, 1]))
    rig.check(*(mapped(lambda tensor: tensor[used], rows) for rows in (masked, expected)))


def test_embed_gives_zeros_outside_the_shard(rig):
    table = rig.integers([[3, 10, 19, 20], [12, 0, 0, 0]])
    tokens = Tokens(rig.integers([0, 0, 0, 0, 1]), rig.integers([0, 1, 2, 3, 0]), table, 16)
    actual, expected, _ = rig.both("embed", table, tokens, rig.random(10, 1200), 10, 12.0)
    rig.check(actual, expected)
    assert actual.abs().sum(1).bool().tolist() == [False, True, True, False, True]


def test_every_reference_operation_has_a_kernel(rig):
    operations = [name for name in dir(REFERENCE) if not name.startswith("_") and callable(getattr(REFERENCE, name))]
    inherited = [name for name in operations if getattr(type(rig.kernels), name) is getattr(type(REFERENCE), name)]
    # The last two are one call of torch each, which only deterministic inference replaces.
    assert inherited == ["empty_activations", "expert_copy_bytes", "fitted", "likeliest", "log_softmax"]
