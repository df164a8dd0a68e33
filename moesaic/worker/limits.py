"""How large a DP group's steps may be, and which of them get CUDA graphs."""

from itertools import pairwise
from typing import NamedTuple

from moesaic.arithmetic import ceil_div, round_up
from moesaic.attention.metadata import PAGED_RUN_TOKENS
from moesaic.config.job import Job
from moesaic.config.speculation import VERIFIED_TOKENS
from moesaic.kernels.operands import PREFILL_TILE
from moesaic.moe.deepep_limits import LOW_LATENCY_STEP, Shape, choose_modes, choose_shape
from moesaic.protocol.steps import MixedGraph

SCORED_ROWS = 256  # prompt log-probabilities are computed this many at a time
# Larger steps, and those with more context, keep the GPU busy for longer than the host takes to launch their kernels.
MIXED_BUCKETS = (64, 128, 192, *range(256, 2048, 128), *range(2048, 3073, 256))
LARGEST_PIECEWISE = 2048  # wide jobs are short of memory, and their exchanges keep the GPU busy too
MIXED_CONTEXT = 16384 * 128  # tokens times heads
REPLAY_TOKENS = 256  # see `Capacity`


class Limits(NamedTuple):
    """For each DP group."""

    rows: int
    step_tokens: int
    page_size: int
    graph_buckets: tuple[int, ...]
    stretch: int = 0  # see `cut_context_chunks`
    speculates: bool = False
    mixed_graphs: tuple[MixedGraph, ...] = ()

    @property
    def context_chunk_tokens(self) -> int:
        """The most context that prefill attention holds at once."""
        return max(2 * self.step_tokens, self.stretch)


def choose_limits(job: Job, on_gpu: bool) -> Limits:
    settings, groups, ranks = job.settings, job.layout.attn_dp_size, job.token_shards

    def shared(total: int | None, default: int) -> int:
        return default if total is None else max(total // groups, 1)

    step_tokens = shared(settings.chunked_prefill_size, (16384 if groups == 1 else 4096) if on_gpu else 2048)
    rows = shared(settings.max_running_requests, (512 if groups == 1 else 256) if on_gpu else 64)
    if settings.moe_a2a_backend == "deepep" and not choose_modes(job).normal:
        step_tokens = min(step_tokens, max(LOW_LATENCY_STEP * ranks, settings.cuda_graph_max_bs or 0))
    buckets: set[int] = set()
    if on_gpu and not settings.disable_cuda_graph:
        requests = settings.cuda_graph_max_bs or min(max(rows, PAGED_RUN_TOKENS), 512)
        largest = min(
            requests * max(1 + settings.drafts, job.model.draft_block), max(requests, VERIFIED_TOKENS), step_tokens
        )
        sizes = (1, 2, 4, 8, 16, 24, *range(32, 256, 16), *range(256, largest, 32), largest)
        buckets = {round_up(size, ranks) for size in sizes if size <= largest}
    stretch = (8192 if on_gpu else 256) if settings.enable_deterministic_inference else 0
    return Limits(
        rows,
        step_tokens,
        settings.page_size or max(64 if on_gpu else 16, *job.model.ratios, 1),
        tuple(sorted(buckets)),
        stretch,
        settings.drafts > 0,
        choose_mixed_graphs(job, step_tokens, max(buckets)) if buckets else (),
    )


def choose_mixed_graphs(job: Job, step_tokens: int, paged: int) -> tuple[MixedGraph, ...]:
    settings, ranks = job.settings, job.layout.attn_tp_size
    if settings.enable_deterministic_inference or min(step_tokens, job.context_length) <= PAGED_RUN_TOKENS:
        return ()
    if job.model.ratios:  # compressed attention has no prefill kernel to keep room for
        return ()
    largest = min(step_tokens, LARGEST_PIECEWISE if job.piecewise_graphs else step_tokens)
    sizes = sorted({round_up(min(size, largest), job.token_shards) for size in MIXED_BUCKETS})
    # Overlap splits the larger steps, which then run eagerly.
    sizes = [
        size for below, size in pairwise((PAGED_RUN_TOKENS, *sizes)) if not settings.splits(below + 1, launched=True)
    ]
    heads = max(spec.heads for spec in job.model.attention_specs)
    context_tiles = ceil_div(min(MIXED_CONTEXT * ranks // heads, 2 * step_tokens), PREFILL_TILE)
    paged = max(sizes, default=0) if job.model.indexer else paged  # a prompt's tokens beyond the top-k are paged too
    # An unused tile of queries still costs every head a launch, so there is room for tiles that are half full.
    return tuple(MixedGraph(size, min(size, paged), 2 * size // PREFILL_TILE + 2, context_tiles) for size in sizes)


def deepep_shape(job: Job, limits: Limits) -> Shape | None:
    if job.settings.moe_a2a_backend != "deepep":
        return None
    buckets = limits.graph_buckets or (min(limits.rows, limits.step_tokens, 512),)
    at_once = [ceil_div(size, 2) if job.settings.splits(below + 1) else size for below, size in pairwise((0, *buckets))]
    return choose_shape(job, limits.step_tokens, max(at_once))
