"""Readying a GPU, so that nothing compiles or is captured once requests arrive."""

import logging
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

import torch

from moesaic.arithmetic import ceil_div
from moesaic.attention.metadata import PAGED_RUN_TOKENS
from moesaic.kernels.operands import PREFILL_TILE, Activations, Routing, RoutingEstimate
from moesaic.moe.block import Moe
from moesaic.protocol.control import PROGRESS_LOG
from moesaic.protocol.steps import GroupPlan, StepHeader, StepPlan, pack
from moesaic.worker.limits import SCORED_ROWS
from moesaic.worker.runner import ModelRunner
from moesaic.worker.startup.abridging import distinct_layers, running_only


def _doublings(largest: int) -> list[int]:
    return [min(1 << power, largest) for power in range((largest - 1).bit_length() + 1)]


def _plan(runner: ModelRunner, runs: list[tuple[int, int]], **header: Any) -> StepPlan:
    """Every group has the same runs of (start, count), on the padding row."""
    starts, counts = zip(*runs, strict=True)
    tokens = [sum(counts)] * runner.decoder.groups.layout.attn_dp_size
    group = GroupPlan(rows=pack([runner.state.padding_row] * len(runs)), starts=pack(starts), counts=pack(counts))
    return StepPlan(StepHeader(step=0, group_tokens=pack(tokens), **header), group)


def _chunks(tokens: int, size: int) -> list[tuple[int, int]]:
    return [(0, min(size, tokens - done)) for done in range(0, tokens, size)]


def _heaviest_plan(runner: ModelRunner, context: int) -> StepPlan:
    """The step that needs the most memory."""
    count = min(runner.limits.step_tokens, context)
    return _plan(runner, [(min(runner.limits.context_chunk_tokens, context - count), count)])


def _sample_plans(runner: ModelRunner, context: int) -> Iterator[StepPlan]:
    """Kernels are chosen by sizes rounded up to a power of two, so these steps meet every one.

    None has more tokens than a real step can, in all or in short runs, since no room is kept for more.
    """
    limits, long_run = runner.limits, PAGED_RUN_TOKENS + 1
    has_long_runs = min(context, limits.step_tokens) >= long_run
    for tokens in _doublings(limits.step_tokens):
        if tokens < 2 * (paged := min(tokens, limits.rows * PAGED_RUN_TOKENS)):
            short = min(ceil_div(paged, limits.rows), context)
            yield _plan(runner, _chunks(paged, short))
            if has_long_runs:
                yield _plan(runner, [*_chunks(min(paged, limits.step_tokens - long_run), short), (0, long_run)])
        yield _plan(runner, _chunks(tokens, context))
        if runner.job.settings.splits(tokens, launched=bool(limits.graph_buckets)):
            yield _plan(runner, _chunks(tokens, context), split=True)  # its GEMMs may have fewer SMs
        if sparse := runner.batches.attention.sparse:
            for start, end in pairwise((sparse.top_k, min(sparse.reach, context), context)):
                if start < end:
                    yield _plan(runner, [(start, count) for _, count in _chunks(tokens, end - start)])
    yield _heaviest_plan(runner, context)
    if has_long_runs:  # the step that reads the most context
        runs = min(limits.context_chunk_tokens // PREFILL_TILE + 1, limits.rows, limits.step_tokens // long_run)
        yield _plan(runner, [(0, long_run)] * runs)


def _graph_plans(runner: ModelRunner) -> Iterator[StepPlan]:
    """The largest comes first. The bucket that `--tbo-min-tokens` falls in has two graphs."""
    for graph in reversed(runner.limits.mixed_graphs):
        yield _plan(runner, [(0, PAGED_RUN_TOKENS + 1)], graph_bucket=graph.tokens, mixed=True)
    for below, bucket in reversed(list(pairwise((0, *runner.limits.graph_buckets)))):
        for split in sorted({runner.job.settings.splits(tokens) for tokens in (below + 1, bucket)}):
            yield _plan(runner, _chunks(bucket, 1), graph_bucket=bucket, split=split)


def _dummy_run_experts(moe: Moe, job_tokens: int) -> None:
    """The sample steps need not reach this rank's experts."""
    kernels, (slots, _, hidden) = moe.kernels, moe.gate_up.shape
    chosen = torch.tensor(
        [[0] + [-1] * (moe.router.rule.top_k + moe.router.rule.always - 1)], dtype=torch.int32, device=kernels.device
    )
    x = kernels.quantize(
        torch.zeros(1, hidden, dtype=kernels.dtype, device=kernels.device), moe.gate_up.format.input_quant
    )
    for tokens in _doublings(job_tokens):
        routing = kernels.sort_pairs(Routing(chosen, (chosen == 0).float()), chosen.new_zeros(slots))
        kernels.reduce(kernels.experts(x, routing, moe.gate_up, moe.down, RoutingEstimate(1, tokens, moe.router.share)))
    padding = chosen.new_full((job_tokens, 1), -1)  # many tokens are sorted by another kernel
    kernels.sort_pairs(Routing(padding, padding), chosen.new_zeros(slots))


def _dummy_run_masked_experts(moe: Moe, capacity: int, groups: int) -> None:
    """The sample steps give tokens to every group, so they leave out the smallest loads."""
    kernels, (slots, _, hidden) = moe.kernels, moe.gate_up.shape
    data, scale, quant = kernels.empty_activations(slots * capacity, hidden, moe.gate_up.format.input_quant)
    x = Activations(
        data.view(slots, capacity, -1), None if scale is None else scale.view(slots, -1, capacity).mT, quant
    )
    counts = torch.zeros(slots, dtype=torch.int32, device=kernels.device)
    for tokens in _doublings(groups):
        kernels.masked_experts(x, counts, moe.gate_up, moe.down, RoutingEstimate(capacity, tokens, moe.router.share))


def _vary_tokens(runner: ModelRunner) -> None:
    """If all were one token, a few ranks would compute the whole job's experts, slab after slab."""
    row, groups = runner.state.token_table[runner.state.padding_row], runner.decoder.groups
    seeded = torch.Generator().manual_seed(groups.layout.dp_rank(groups.world.rank))
    row.copy_(torch.randint(runner.job.model.vocab_size, row.shape, generator=seeded))


def dummy_run(runner: ModelRunner, context: int, graphs: bool = True) -> None:
    if (world := runner.decoder.groups.world).size > 1:
        # Ranks load and compile at their own pace, and DeepEP gives up on a peer after 100 seconds.
        world.least(0, runner.decoder.kernels.device)
        _vary_tokens(runner)
    for plan in chain(_sample_plans(runner, context), _graph_plans(runner) if graphs else ()):
        logging.getLogger(PROGRESS_LOG).debug("Running a sample step.")
        runner.run(plan)
        if runner.speculation:
            runner.speculation.dummy_run(plan)
    decoder, layout = runner.decoder, runner.decoder.groups.layout
    moe = next(iter(decoder.moe_blocks.values()), None)
    if moe is not None and layout.world_size > 1:
        job_tokens = max(runner.limits.step_tokens, *runner.limits.graph_buckets, 1) * layout.attn_dp_size
        for sms in {0, runner.batches.dispatchers.reserved_sms * runner.job.settings.enable_two_batch_overlap}:
            with decoder.kernels.reserving_sms(sms):
                _dummy_run_experts(moe, job_tokens)
        if capacity := runner.batches.dispatchers.slot_capacity:
            _dummy_run_masked_experts(moe, capacity, layout.attn_dp_size)
    for rows in _doublings(max(SCORED_ROWS, runner.limits.rows)):
        runner.sampler.dummy_run(decoder.embedding.new_zeros(rows, decoder.spec.hidden_size))


def release_spare_memory() -> None:
    """torch keeps what it frees for the same stream's next request, and cannot give that up during a capture."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def warm_up(runner: ModelRunner, context: int) -> None:
    decoder = runner.decoder
    distinct = distinct_layers(decoder, runner.state.kv_cache)
    with running_only(decoder, distinct):
        with decoder.kernels.compiling():
            dummy_run(runner, context)
        dummy_run(runner, context, graphs=False)
    release_spare_memory()
    with torch.cuda.stream(torch.cuda.Stream()):
        for plan in _graph_plans(runner):
            logging.getLogger(PROGRESS_LOG).debug("Capturing a graph.")
            with running_only(decoder, distinct):
                runner.run(plan)  # kernels load, and cuBLAS sets up for this stream, which a capture forbids
            runner.capture(plan)
            runner.run(plan)  # the first replay uploads the graph
    runner.end_captures()
    release_spare_memory()
    # This proves that it fits beside the graphs, and leaves blocks that are large enough for later steps.
    runner.run(_heaviest_plan(runner, context))
    torch.cuda.synchronize()
