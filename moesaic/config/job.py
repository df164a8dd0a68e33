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
    # With weight updates: the job's own folder for their files, directly under --enable-weight-updates-from.
    update_dir: str | None = None

    @property
    def context_length(self) -> int:
        return self.settings.context_length or self.model.max_context

    @property
    def plain_tp(self) -> bool:
        """Whether several ranks all hold every token, and add up their terms by all-reduce in place of a dispatch.

        Overlap and DeepEP need a dispatch, and deterministic inference needs the sums of any other layout.
        """
        settings = self.settings
        dispatches = settings.moe_a2a_backend == "deepep" or settings.enable_two_batch_overlap
        one_group = self.layout.attn_dp_size == 1 < self.layout.world_size
        return one_group and not dispatches and not settings.enable_deterministic_inference

    @property
    def piecewise_graphs(self) -> bool:
        """Whether mixed steps leave their CUDA graph for each layer's routed experts.

        Within a graph, a rank would have to keep room for every token of the job.
        """
        return self.layout.attn_dp_size > 1 or self.settings.moe_a2a_backend == "deepep"

    @property
    def token_shards(self) -> int:
        """The ranks among which a DP group's tokens are shared out between attentions."""
        return 1 if self.plain_tp else self.layout.attn_tp_size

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
