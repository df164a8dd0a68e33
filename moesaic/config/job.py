"""What every process of a job starts from."""

import msgspec

from moesaic.arithmetic import round_up
from moesaic.config.layout import Layout
from moesaic.config.model import ModelSpec
from moesaic.config.settings import Settings


class Job(msgspec.Struct, frozen=True, kw_only=True):
    settings: Settings
    model: ModelSpec
    layout: Layout
    model_dir: str  # a folder on this node; the weights are in it by the time a worker starts

    @property
    def context_length(self) -> int:
        return self.settings.context_length or self.model.max_context

    @property
    def routed_slots(self) -> int:
        """In each MoE layer, on all ranks together. Slots left over on the last rank hold replicas too."""
        ranks = self.layout.ep_size
        return round_up(self.model.moe.experts + self.settings.ep_num_redundant_experts, ranks)


class RankPlacement(msgspec.Struct, frozen=True, kw_only=True):
    """One rank's place in the job and on its node."""

    rank: int = 0
    local_rank: int = 0
    local_size: int = 1
    gpus: tuple[str, ...] = ()  # the UUID of every rank's GPU, once the workers have met
