"""Sharing a rank's memory between weights, a step's working tensors and the KV cache."""

from itertools import pairwise
from typing import NamedTuple

import torch

from moesaic.arithmetic import ceil_div, round_up
from moesaic.attention.heads import shard_heads
from moesaic.attention.metadata import PAGED_RUN_TOKENS
from moesaic.attention.sparse import index_keys
from moesaic.config.errors import ConfigError
from moesaic.config.job import Job
from moesaic.config.model import MlaSpec
from moesaic.config.speculation import VERIFIED_TOKENS
from moesaic.kernels.operands import FP8, MAX_FIXED_KV_SPLITS, PREFILL_TILE
from moesaic.moe.deepep_limits import LOW_LATENCY_STEP, Shape, choose_modes, choose_shape
from moesaic.moe.moving import STAGING_BYTES
from moesaic.parallel.groups import Group
from moesaic.protocol.steps import Capacity, MixedGraph
from moesaic.worker.selections import SLAB_TOKENS, selection_bytes

GIB = 1 << 30
GPU_OVERHEAD = 2 * GIB  # CUDA graphs, loaded kernels, and the buffers of NCCL and cuBLAS
CPU_CACHE_SHARE = 0.3  # of what is left; other programs live there too
EXPERT_SKEW = 2  # a rank may get this many times its fair share of a step's tokens
SCORED_ROWS = 256  # prompt log-probabilities are computed this many at a time
GRAPH_CONTEXT_TOKENS = 1 << 18  # reading this much costs a layer less than launching its kernels from the host
# Larger steps, and those with more context, keep the GPU busy for longer than the host takes to launch their kernels.
MIXED_BUCKETS = (64, 128, 192, *range(256, 1024, 128), *range(1024, 3073, 256))
MIXED_CONTEXT = 16384 * 128  # tokens times heads
REPLAY_TOKENS = 256  # see `Capacity`


class Memory(NamedTuple):
    """One rank's share of its device, in bytes."""

    free: int
    total: int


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
    settings, groups, ranks = job.settings, job.layout.attn_dp_size, job.layout.attn_tp_size

    def shared(total: int | None, default: int) -> int:
        return default if total is None else max(total // groups, 1)

    step_tokens = shared(settings.chunked_prefill_size, (16384 if groups == 1 else 4096) if on_gpu else 2048)
    rows = shared(settings.max_running_requests, (512 if groups == 1 else 256) if on_gpu else 64)
    if settings.moe_a2a_backend == "deepep" and not choose_modes(job).normal:
        step_tokens = min(step_tokens, max(LOW_LATENCY_STEP * ranks, settings.cuda_graph_max_bs or 0))
    buckets: set[int] = set()
    if on_gpu and not settings.disable_cuda_graph:
        requests = settings.cuda_graph_max_bs or min(max(rows, PAGED_RUN_TOKENS), 512)
        largest = min(requests * (1 + settings.drafts), max(requests, VERIFIED_TOKENS), step_tokens)
        sizes = (1, 2, 4, 8, 16, 24, *range(32, 256, 16), *range(256, largest, 32), largest)
        buckets = {round_up(size, ranks) for size in sizes if size <= largest}
    stretch = (8192 if on_gpu else 256) if settings.enable_deterministic_inference else 0
    return Limits(
        rows,
        step_tokens,
        settings.page_size or (64 if on_gpu else 16),
        tuple(sorted(buckets)),
        stretch,
        settings.drafts > 0,
        choose_mixed_graphs(job, step_tokens, max(buckets)) if buckets else (),
    )


def choose_mixed_graphs(job: Job, step_tokens: int, paged: int) -> tuple[MixedGraph, ...]:
    """A graph's exchanges keep room for every token on every rank, which is too expensive for prompts on several
    groups."""
    settings, ranks = job.settings, job.layout.attn_tp_size
    wide = job.layout.attn_dp_size > 1 or settings.moe_a2a_backend == "deepep" or settings.enable_two_batch_overlap
    if wide or job.model.indexer or settings.enable_deterministic_inference:
        return ()
    if min(step_tokens, job.context_length) <= PAGED_RUN_TOKENS:
        return ()
    sizes = sorted({round_up(min(size, step_tokens), ranks) for size in MIXED_BUCKETS})
    context_tiles = ceil_div(min(MIXED_CONTEXT * ranks // job.model.attention.heads, 2 * step_tokens), PREFILL_TILE)
    # An unused tile of queries still costs every head a launch, so there is room for tiles that are half full.
    return tuple(MixedGraph(size, min(size, paged), 2 * size // PREFILL_TILE + 2, context_tiles) for size in sizes)


def deepep_shape(job: Job, limits: Limits) -> Shape | None:
    if job.settings.moe_a2a_backend != "deepep":
        return None
    buckets = limits.graph_buckets or (min(limits.rows, limits.step_tokens, 512),)
    at_once = [ceil_div(size, 2) if job.settings.splits(below + 1) else size for below, size in pairwise((0, *buckets))]
    return choose_shape(job, limits.step_tokens, max(at_once))


def exchange_bytes(job: Job, limits: Limits, dtype: torch.dtype) -> int:
    """What the dispatchers keep to themselves: DeepEP's buffers, and the room for every token that a graph needs."""
    moe, hidden, shape = job.model.moe, job.model.hidden_size, deepep_shape(job, limits)
    rows = max(limits.graph_buckets, default=0) * job.layout.attn_dp_size * moe.top_k * (job.layout.tp_size > 1)
    if shape and shape.low_latency_tokens:
        rows = shape.slot_rows * (1 + job.settings.enable_two_batch_overlap)
    row_bytes = hidden * dtype.itemsize + (hidden + moe.width) * (1 if job.model.fp8 else dtype.itemsize)
    return rows * row_bytes + (shape.nvlink_bytes + shape.rdma_bytes if shape else 0)


def cache_dtype(job: Job, dtype: torch.dtype) -> torch.dtype:
    return FP8 if job.settings.kv_cache_dtype == "fp8_e4m3" else dtype


def cache_bytes_per_token(job: Job, group: Group, dtype: torch.dtype) -> int:
    width = shard_heads(job.model.attention, group).cache_width
    slot = torch.empty(job.model.layers + job.model.mtp, 1, width, dtype=cache_dtype(job, dtype), device="meta")
    return slot.nbytes + sum(keys.nbytes for keys in index_keys(job.model, slot, dtype).values())


def _step_values(job: Job, limits: Limits, tokens: int, context_chunk_tokens: int) -> int:
    """The most activations that a step holds at once."""
    model, layout, spec = job.model, job.layout, job.model.attention
    shard = shard_heads(spec, Group(0, layout.attn_tp_size))
    heads, hidden = len(shard.queries), model.hidden_size
    paged = min(tokens, SLAB_TOKENS if model.indexer else limits.rows * PAGED_RUN_TOKENS) * heads * 2 * shard.query_size
    if isinstance(spec, MlaSpec):
        queries = tokens * heads * (spec.nope_dim + 2 * spec.rope.dim + 2 * spec.v_dim)
        context = context_chunk_tokens * (heads * (spec.nope_dim + spec.v_dim) + shard.cache_width)
    else:
        queries, context = tokens * heads * 5 * spec.head_dim, context_chunk_tokens * shard.cache_width
    moe, own_tokens = model.moe, ceil_div(tokens, layout.attn_tp_size)
    pairs = tokens * layout.attn_dp_size * (moe.top_k + moe.shared_experts)
    pairs = min(pairs, pairs * EXPERT_SKEW // layout.ep_size)
    experts = pairs * (2 * hidden + moe.width // layout.expert_tp_size)
    if job.settings.enable_deterministic_inference:
        # Every split has a result, and every pair a row going home. A graph keeps room for the most there can be.
        graphed = max(limits.graph_buckets, default=0)
        eager = min(tokens, max(limits.rows, VERIFIED_TOKENS * bool(job.settings.drafts)) + REPLAY_TOKENS)
        paged += (eager + graphed) * MAX_FIXED_KV_SPLITS * heads * shard.query_size
        if layout.tp_size > 1:
            lanes = min(moe.top_k, ceil_div(moe.experts + job.settings.ep_num_redundant_experts, layout.ep_size))
            returning = pairs + own_tokens * moe.top_k * layout.expert_tp_size
            experts += hidden * (returning + 2 * graphed * layout.attn_dp_size * lanes)
    largest = max(queries + max(paged, context), experts, own_tokens * 3 * model.dense_width) + 6 * tokens * hidden
    if layout.tp_size > 1:  # exchanges have a stream of their own, and streams share no memory
        copies = own_tokens * min(layout.tp_size, moe.top_k * layout.expert_tp_size)
        largest += 2 * hidden * (copies + min(pairs, tokens * layout.attn_dp_size))
    return largest


def working_bytes(job: Job, limits: Limits, dtype: torch.dtype, on_gpu: bool) -> int:
    """A generous estimate of what the largest step, the graphs and the per-request tables need."""
    model, tokens = job.model, limits.step_tokens
    # Half as much again covers the allocator's fragmentation.
    values = _step_values(job, limits, tokens, limits.context_chunk_tokens) * 3 // 2
    if mixed := limits.mixed_graphs:  # they share their working memory, but each keeps its result
        values += _step_values(job, limits, mixed[-1].tokens, mixed[-1].context_tiles * PREFILL_TILE) * 3 // 2
        values += sum(graph.tokens for graph in mixed) * model.hidden_size
        if job.layout.ep_size > 1:  # and room for every token's every expert
            values += mixed[-1].tokens * model.moe.top_k * (2 * model.hidden_size + model.moe.width)
    logits = 4 * max(limits.rows, SCORED_ROWS) * model.vocab_size * 4
    tables = limits.rows * job.context_length * 5
    if model.indexer:
        tables += 2 * selection_bytes(model.indexer, tokens, job.context_length)  # graphs keep their own
    staging = STAGING_BYTES if job.settings.enable_eplb else 0
    fixed = staging + exchange_bytes(job, limits, dtype) + (GPU_OVERHEAD if on_gpu else 0)
    return values * dtype.itemsize + logits + tables + fixed


def affordable_pages(
    job: Job, limits: Limits, group: Group, dtype: torch.dtype, on_gpu: bool, memory: Memory, weight_bytes: int
) -> int:
    """Cache pages that fit beside the weights. Raises ConfigError if the model does not fit."""
    settings, working = job.settings, working_bytes(job, limits, dtype, on_gpu)
    page_bytes = limits.page_size * cache_bytes_per_token(job, group, dtype)
    fraction, left = settings.mem_fraction_static, memory.free - weight_bytes - working
    if fraction is not None:
        left = min(int(memory.total * fraction), memory.free) - weight_bytes
    elif not on_gpu and settings.max_total_tokens is None:
        left = int(left * CPU_CACHE_SHARE)
    if left < 2 * page_bytes:
        room = f"{memory.free / GIB:.1f} GiB of {'GPU ' * on_gpu}memory free"
        if fraction is not None:
            room += f", and --mem-fraction-static allows {memory.total * fraction / GIB:.1f} GiB"
        raise ConfigError(
            f"The model does not fit: a rank needs {weight_bytes / GIB:.1f} GiB for weights and "
            f"{working / GIB:.1f} GiB to work in, before any cache, but has {room}. "
            "Use more GPUs (--tp-size, --ep-size), or lower --chunked-prefill-size and --max-running-requests."
        )
    wanted = settings.max_total_tokens or limits.rows * job.context_length
    return min(left // page_bytes - 1, max(wanted // limits.page_size, 1))


def make_capacity(job: Job, limits: Limits, pages: int) -> Capacity:
    tokens, deterministic = pages * limits.page_size, job.settings.enable_deterministic_inference
    if job.settings.context_length is not None and job.settings.context_length > tokens:
        raise ConfigError(
            f"--context-length {job.settings.context_length} is more than the {tokens} tokens that the cache holds. "
            "Lower it, or make room with --max-total-tokens, --mem-fraction-static or more GPUs."
        )
    return Capacity(
        page_size=limits.page_size,
        pages=pages,
        rows=limits.rows,
        step_tokens=limits.step_tokens,
        context_length=min(job.context_length, tokens),
        graph_buckets=limits.graph_buckets,
        graph_row_tokens=0 if deterministic else PAGED_RUN_TOKENS,
        graph_context_tokens=0 if deterministic else GRAPH_CONTEXT_TOKENS,
        mixed_graphs=limits.mixed_graphs,
        tile_tokens=PREFILL_TILE,
        replay_tokens=REPLAY_TOKENS if deterministic else 0,
    )
