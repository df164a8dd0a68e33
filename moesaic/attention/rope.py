"""The table of rotary embeddings."""

import math

import torch

from moesaic.config.model import Rope


def _frequencies(rope: Rope) -> torch.Tensor:
    plain = 1.0 / rope.theta ** (torch.arange(0, rope.dim, 2, dtype=torch.float32) / rope.dim)
    yarn = rope.yarn
    if yarn is None:
        return plain
    # YaRN leaves alone the pairs that turn often within the original context, and slows those that turn rarely.
    low, high = (
        rope.dim * math.log(yarn.original_context / (turns * 2 * math.pi)) / (2 * math.log(rope.theta))
        for turns in (yarn.beta_fast, yarn.beta_slow)
    )
    if yarn.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.dim - 1)
    slowed = ((torch.arange(rope.dim // 2) - low) / (high - low or 0.001)).clamp(0, 1)
    return plain / yarn.factor * slowed + plain * (1 - slowed)


def fill_rotary_table(table: torch.Tensor, rope: Rope) -> None:
    """Row p of the table gets the cosines of position p's angles, and then their sines."""
    positions = torch.arange(len(table), dtype=torch.float32, device=table.device)
    angles = positions[:, None] * _frequencies(rope).to(table.device)
    torch.cat([angles.cos(), angles.sin()], 1, out=table).mul_(rope.yarn.amplitude if rope.yarn else 1.0)
