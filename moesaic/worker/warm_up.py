"""Readying a GPU, so that nothing compiles or is captured once requests arrive."""

from collections.abc import Iterator

import torch

from moesaic.attention.work import PAGED_RUN_TOKENS
from moesaic.protocol.steps import GroupPlan, StepHeader, StepPlan, pack
from moesaic.worker.capacity import SCORED_ROWS
from moesaic.worker.runner import Runner


def _doublings(largest: int) -> list[int]:
    return [min(1 << power, largest) for power in range((largest - 1).bit_length() + 1)]


def _plan(runner: Runner, runs: list[tuple[int, int]], *, bucket: int = 0, alone: bool = False) -> StepPlan:
    """Runs of (start, count) on the padding row. With `alone`, every group but the first is idle."""
    groups = runner.decoder.groups
    tokens = [
        sum(count for _, count in runs) * (not alone or group == 0) for group in range(groups.layout.attn_dp_size)
    ]
    if not tokens[groups.layout.dp_rank(groups.world.rank)]:
        runs = []
    group = GroupPlan(
        rows=pack([runner.state.padding_row] * len(runs)),
        starts=pack([start for start, _ in runs]),
        counts=pack([count for _, count in runs]),
    )
    return StepPlan(StepHeader(step=0, group_tokens=pack(tokens), graph_bucket=bucket), group)


def _chunks(tokens: int, size: int) -> list[tuple[int, int]]:
    return [(0, min(size, tokens - done)) for done in range(0, tokens, size)]


def _sample_plans(runner: Runner, context: int) -> Iterator[StepPlan]:
    """Kernels are chosen by sizes rounded up to a power of two, so these steps meet every one."""
    limits, long_run = runner.limits, PAGED_RUN_TOKENS + 1
    for tokens in _doublings(limits.step_tokens):
        if tokens <= 2 * limits.rows * PAGED_RUN_TOKENS:
            short = _chunks(tokens, min(-(-tokens // limits.rows), PAGED_RUN_TOKENS, context))
            yield _plan(runner, short)
            if context >= long_run:
                yield _plan(runner, [*short, (0, long_run)])
        yield _plan(runner, _chunks(tokens, context))
        if runner.decoder.groups.layout.attn_dp_size > 1:
            yield _plan(runner, _chunks(tokens, context), alone=True)
    # The step that needs the most memory, and the one that reads the most context.
    count = min(limits.step_tokens, context)
    yield _plan(runner, [(min(limits.pass_tokens, context - count), count)])
    if context >= long_run:
        yield _plan(runner, [(0, long_run)] * min(limits.pass_tokens // 128 + 1, limits.rows))
    for bucket in limits.graph_buckets:
        yield _plan(runner, _chunks(bucket, 1), bucket=bucket)


def rehearse(runner: Runner, context: int) -> None:
    for plan in _sample_plans(runner, context):
        runner.run(plan)
    decoder = runner.decoder
    for rows in _doublings(max(SCORED_ROWS, runner.limits.rows)):
        decoder.logits(decoder.embedding.new_zeros(rows, decoder.spec.hidden_size))


def warm_up(runner: Runner, context: int) -> None:
    with runner.decoder.kernels.compiling():
        rehearse(runner, context)
    rehearse(runner, context)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for bucket in reversed(runner.limits.graph_buckets):
            plan = _plan(runner, _chunks(bucket, 1), bucket=bucket)
            runner.run(plan)  # cuBLAS sets up for a new stream on first use, which a capture forbids
            runner.capture(plan)
            runner.run(plan)  # the first replay uploads the graph
    torch.cuda.synchronize()
