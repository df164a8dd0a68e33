import pytest
import torch


@pytest.mark.parametrize(("parts", "ranks", "widths"), [(1, 1, (1536, 256)), (2, 3, (96, 32))])
def test_norms_that_span_all_heads(rig, parts, ranks, widths):
    projected = rig.random(parts, 5, widths[0] + 2 * widths[1], dtype=torch.float32 if parts > 1 else None)
    squares, expected, _ = rig.both("qk_squares", projected, widths)
    rig.check(squares, expected)
    gathered = torch.stack([squares * (1 + rank) for rank in range(ranks)])
    counts, norm = (widths[0] * ranks, widths[1] * ranks), rig.norm(sum(widths))
    rig.check(*rig.both("qk_normalized", projected, widths, gathered, counts, norm)[:2])
