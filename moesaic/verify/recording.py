"""Putting a loaded engine through the script, and keeping what every layer saw."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moesaic.eplb.placement import Placement
from moesaic.protocol.commands import MoveExperts
from moesaic.protocol.graphs import Chunk, mixed_bucket
from moesaic.protocol.sampling import SamplingParams
from moesaic.protocol.steps import Admission, Capacity, GroupPlan, StepHeader, StepPlan, pack, unpack
from moesaic.verify.probe import Probe
from moesaic.verify.script import DECODE, Run, Script
from moesaic.verify.selections import selected_entries, selected_tokens
from moesaic.worker.runner import ModelRunner
from moesaic.worker.startup.warm_up import warm_up

TOP_LOGPROBS = 8  # log-probabilities are compared for this many of the likeliest tokens


class Recording(NamedTuple):
    """One DP group's tokens, in the order of `Script.tokens`."""

    token_ids: Tensor  # [tokens]
    states: Tensor  # [tokens, 2 * layers + 1, hidden size]: the residual before and after each half of each layer
    choices: Tensor  # [tokens, layers, top-k] experts
    top_ids: Tensor  # [tokens, RIVALS]; where a token was drawn, it stands first
    top_logprobs: Tensor
    selected: Tensor | None = None  # [tokens, layers, tokens] what sparse attention chose, in layers with an indexer


def step_header(step: int, all_runs: list[list[Run]], capacity: Capacity, split: bool) -> StepHeader:
    """A prompt's first chunk runs as a large step does, and the others in a mixed graph if there is one."""
    tokens = [sum(run.tokens for run in runs) for runs in all_runs]
    long = [
        Chunk(group * capacity.rows + run.row, run.start, run.tokens)
        for group, runs in enumerate(all_runs)
        for run in runs
        if run.phase < DECODE and run.tokens > capacity.graph_row_tokens
    ]
    if not long:
        bucket = next((size for size in capacity.graph_buckets if size >= max(tokens)), 0)
    else:
        bucket = mixed_bucket(capacity, tokens, long) if long[0].start else 0
    mixed = bool(long and bucket)
    return StepHeader(step=step, group_tokens=pack(tokens), graph_bucket=bucket, mixed=mixed, split=split and not mixed)


def _shuffle(placement: Placement, layers: Sequence[int]) -> MoveExperts:
    """Moves nearly every expert, and replicates others than before. It is the same on every rank."""
    rng, experts = np.random.default_rng(0), placement.experts
    spares = rng.integers(experts, size=(len(layers), placement.slots - experts))
    return MoveExperts(list(layers), [rng.permutation([*range(experts), *spare]).tolist() for spare in spares])


def _group_plan(runs: list[Run], script: Script, prompts: Sequence[list[int]]) -> GroupPlan:
    sampling = SamplingParams(
        max_tokens=None, temperature=0, seed=0, logprobs=TOP_LOGPROBS, prompt_logprobs=TOP_LOGPROBS
    )
    new_rows = [run.row for run in runs if run.start == run.row * script.shared]
    # The first request's snapshot is saved as it leaves the shared pages, and the second starts from it.
    leaving = [run.row for run in runs if run.start == script.shared and script.snapshots]
    return GroupPlan(
        saves=pack([0, 0, script.shared] * (0 in leaving)),
        restores=pack([1, 0, script.shared] * (1 in leaving)),
        admitted=[
            Admission(
                row=row,
                token_ids=pack(prompts[row]),
                prompt_length=script.prompt_length,
                sampling=sampling,
                stop_token_ids=[],
            )
            for row in new_rows
        ],
        page_grants=pack([n for row in new_rows for grant in enumerate(script.pages[row]) for n in (row, *grant)]),
        rows=pack([run.row for run in runs]),
        starts=pack([run.start for run in runs]),
        counts=pack([run.tokens for run in runs]),
    )


def record(runner: ModelRunner, capacity: Capacity, script: Script, probe: Probe, text: Sequence[int]) -> Recording:
    """Every rank calls this. Each DP group reads `text` from another place, and odd groups start a step late."""
    decoder, device = runner.decoder, runner.decoder.kernels.device
    layout = decoder.groups.layout
    dp_rank, length = layout.dp_rank(decoder.groups.world.rank), script.prompt_length
    passage = [text[0]] + [
        text[1 + (37 * dp_rank + n) % (len(text) - 1)] for n in range(2 * length - script.shared - 1)
    ]
    sequences = passage[:length], passage[: script.shared] + passage[length:]
    if device.type == "cuda":
        warm_up(runner, capacity.context_length)
    runner.experts.prepare(moves=script.rebalance_step is not None)

    schedule, states, choices, scores, selections = [*script.steps, []], [], [], [], []
    lag, split = int(layout.attn_dp_size > 1), runner.job.settings.enable_two_batch_overlap
    for step in range(len(script.steps) + lag):
        if step - lag == script.rebalance_step:
            runner.experts.move(_shuffle(runner.experts.placement, decoder.spec.moe_layers))
        all_runs = [schedule[step - each % 2] for each in range(layout.attn_dp_size)]
        runs = all_runs[dp_rank]
        plan = StepPlan(step_header(step, all_runs, capacity, split), _group_plan(runs, script, sequences))
        probe.clear()
        result = runner.run(plan).result(step, dp_rank)
        if not runs:
            continue
        step_states, step_choices, step_selections = probe.collect(runner, plan)
        states.append(step_states)
        choices.append(step_choices)
        selections.append(step_selections)
        drawn = iter(unpack(result.token_ids).tolist())
        for run in runs:
            scores += result.prompt_logprobs.get(run.row, [])
            for score in result.logprobs.get(run.row, []):
                score.top_ids[0] = max(next(drawn), 0)  # NaN logits draw -1, and the engine goes on with 0
                sequences[run.row].append(score.top_ids[0])
                scores.append(score)

    rows, positions, _ = script.tokens(device).tolist()
    noted, selected = torch.cat(selections), None
    if decoder.spec.ratios:
        selected = selected_entries(noted, script.tokens(device)[1], script.visible(device), decoder.spec)
    elif decoder.spec.indexer:
        selected = selected_tokens(noted, script, capacity.page_size)
    return Recording(
        torch.tensor([sequences[row][at] for row, at in zip(rows, positions, strict=True)], device=device),
        torch.cat(states),
        torch.cat(choices),
        torch.tensor([score.top_ids for score in scores], device=device),
        torch.tensor([score.top_logprobs for score in scores], device=device),
        selected,
    )
