"""Rank arithmetic: which part of the model each rank holds."""

import msgspec

from moesaic.arithmetic import ceil_div
from moesaic.config.errors import ConfigError
from moesaic.config.model import CompressedSpec, GqaSpec, ModelSpec


def share(total: int, parts: int, index: int, unit: int = 1) -> range:
    """Part `index` of `range(total)`, cut on multiples of `unit` as evenly as can be. Earlier parts are the larger."""
    base, extra = divmod(ceil_div(total, unit), parts)
    start = index * base + min(index, extra)
    stop = start + base + (index < extra)
    return range(min(start * unit, total), min(stop * unit, total))


class Layout(msgspec.Struct, frozen=True):
    """Neighbouring ranks form an attention group, and neighbouring ranks split the same experts."""

    # All of the job's ranks. SGLang calls their number the TP size, and so do our flags, replies and files.
    world_size: int = msgspec.field(default=1, name="tp_size")
    attn_dp_size: int = 1
    ep_size: int = 1

    @property
    def attn_tp_size(self) -> int:
        return self.world_size // self.attn_dp_size

    @property
    def expert_tp_size(self) -> int:
        return self.world_size // self.ep_size

    def dp_rank(self, rank: int) -> int:
        return rank // self.attn_tp_size

    def attn_tp_rank(self, rank: int) -> int:
        return rank % self.attn_tp_size

    def ep_rank(self, rank: int) -> int:
        return rank // self.expert_tp_size

    def expert_tp_rank(self, rank: int) -> int:
        return rank % self.expert_tp_size

    def group_ranks(self, dp_rank: int) -> range:
        return range(dp_rank * self.attn_tp_size, (dp_rank + 1) * self.attn_tp_size)

    def check(self, model: ModelSpec) -> None:
        """Raise ConfigError unless `model` can be laid out this way."""
        divisors = ", ".join(str(size) for size in range(1, self.world_size + 1) if self.world_size % size == 0)
        for flag, size in (("--attn-dp-size", self.attn_dp_size), ("--ep-size", self.ep_size)):
            if size < 1 or self.world_size % size:
                raise ConfigError(f"{flag} {size} does not divide --tp-size {self.world_size}. Use one of: {divisors}.")
        if self.ep_size > model.moe.experts:
            raise ConfigError(
                f"--ep-size {self.ep_size} is more than the model's {model.moe.experts} experts. Lower --ep-size."
            )
        ranks = self.attn_tp_size
        way_out = f"Attention TP is --tp-size / --attn-dp-size = {ranks}: raise --attn-dp-size."
        for attention in model.attention_specs:
            if ranks > attention.heads:
                raise ConfigError(f"The model's {attention.heads} attention heads are too few to split. {way_out}")
            if isinstance(attention, GqaSpec) and ranks > attention.kv_heads and ranks % attention.kv_heads:
                raise ConfigError(
                    f"The model's {attention.kv_heads} key-value heads cannot be shared evenly. {way_out}"
                )
            if isinstance(attention, CompressedSpec) and ranks > attention.groups and ranks % attention.groups:
                raise ConfigError(f"The model's {attention.groups} groups of heads cannot be shared evenly. {way_out}")
