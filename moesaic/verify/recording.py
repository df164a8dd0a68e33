"""Putting a loaded engine through the script, and keeping what every layer saw."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moesaic.eplb.placement import Placement
from moesaic.kernels.operands import Activations, KvSplits, Norm, PartialSum, Routing, Tokens
from moesaic.models.decoder import Decoder
from moesaic.parallel.overlap import Pausing
from moesaic.protocol.commands import MoveExperts
from moesaic.protocol.graphs import Chunk, mixed_bucket
from moesaic.protocol.sampling import SamplingParams
from moesaic.protocol.steps import Admission, Capacity, GroupPlan, StepHeader, StepPlan, pack, unpack
from moesaic.verify.script import DECODE, Run, Script
from moesaic.verify.selections import masked_slots, selected_slots, selected_tokens
from moesaic.worker.runner import ModelRunner
from moesaic.worker.runs import Runs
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


class Probe:
    """Copies this rank's residuals and slots to fixed buffers, one for each micro-batch.

    A CUDA graph captured later makes the copies too.
    """

    def __init__(self, decoder: Decoder, tokens: int) -> None:
        spec, kernels = decoder.spec, decoder.kernels
        norms = [norm for layer in decoder.layers for norm in (layer.attention_norm, layer.mlp_norm)] + [decoder.norm]
        self._stages, self._stage = {id(norm): stage for stage, norm in enumerate(norms)}, 0
        self.states = decoder.embedding.new_zeros(2, tokens, len(norms), spec.hidden_size)
        self.choices = torch.zeros(2, tokens, spec.layers, spec.moe.top_k, dtype=torch.int32, device=kernels.device)
        self._fused_add_rms_norm, self._route = kernels.fused_add_rms_norm, kernels.route
        vars(kernels).update(fused_add_rms_norm=self.fused_add_rms_norm, route=self.route)
        room = 0 if spec.indexer is None else spec.indexer.top_k + 1  # so that a mask with too many bits shows
        self.selections = self.choices.new_zeros(2, tokens, spec.layers, room)
        self._select, self._select_mask = kernels.select, kernels.select_mask
        vars(kernels).update(select=self.select, select_mask=self.select_mask)
        self._forward, self._part, self._unstarted = decoder.forward, 0, 0
        vars(decoder).update(forward=self.forward)

    def forward(self, *arguments: Any) -> Pausing[Tensor]:
        """All of a step's passes are made before any of them starts."""
        self._unstarted += 1
        return self._noting_turns(self._forward(*arguments), self._unstarted - 1)

    def _noting_turns(self, forward: Pausing[Tensor], part: int) -> Pausing[Tensor]:
        self._unstarted = 0
        while True:
            self._part = part
            try:
                yield next(forward)
            except StopIteration as end:
                return end.value

    def fused_add_rms_norm(
        self, residual: Tensor, update: PartialSum | None, scale: float, norm: Norm, quant: Any
    ) -> tuple[Tensor, Activations]:
        result = self._fused_add_rms_norm(residual, update, scale, norm, quant)
        self._stage = self._stages[id(norm)]
        self.states[self._part, : len(residual), self._stage] = residual[: self.states.shape[1]]
        return result

    def route(self, *arguments: Any) -> Routing:
        routing = self._route(*arguments)
        _, tokens, _, top_k = self.choices.shape
        self.choices[self._part, : len(routing.topk_ids), self._stage // 2] = routing.topk_ids[:tokens, :top_k]
        return routing

    def select(self, scores: Tensor, tokens: Tokens, kv_splits: KvSplits, out: Tensor) -> None:
        self._select(scores, tokens, kv_splits, out)
        self._note_selection(out, out)

    def select_mask(self, scores: Tensor, tokens: Tokens, top_k: int, out: Tensor) -> None:
        self._select_mask(scores, tokens, top_k, out)
        self._note_selection(out, masked_slots(out, tokens, top_k + 1))

    def _note_selection(self, slab: Tensor, slots: Tensor) -> None:
        first = slab.storage_offset() // slab.shape[1]
        noted = self.selections[self._part, first : first + len(slab), self._stage // 2, : slots.shape[1]]
        noted.copy_(slots[: len(noted)])

    def clear(self) -> None:
        self.states.fill_(torch.nan)  # so that a layer which the probe missed cannot pass
        self.selections.fill_(-1)

    def collect(self, runner: ModelRunner, plan: StepPlan) -> tuple[Tensor, Tensor, Tensor]:
        """The states, experts and selected slots of the step that has just run, in the order of its plan."""
        built, group = runner.batches.build(plan.header, Runs.of(plan.group), [], None), runner.decoder.groups.attention
        sizes = [(part, own) for part, batch in enumerate(built.batches) if (own := len(batch.moe.present))]
        states, slots = (
            torch.cat([group.all_gather(noted[part, :own]).wait() for part, own in sizes])[built.places.tolist()]
            for noted in (self.states, self.choices)
        )
        table = torch.tensor(runner.experts.placement.table, device=slots.device)
        experts = table[torch.arange(len(table), device=slots.device)[:, None], slots]
        return states, experts, selected_slots(self.selections, built)


def step_header(step: int, all_runs: list[list[Run]], capacity: Capacity, split: bool) -> StepHeader:
    """A prompt's first chunk runs as a large step does, and the others in a mixed graph if there is one."""
    tokens = [sum(run.tokens for run in runs) for runs in all_runs]
    long = [run for runs in all_runs for run in runs if run.phase < DECODE and run.tokens > capacity.graph_row_tokens]
    if not long:
        bucket = next((size for size in capacity.graph_buckets if size >= max(tokens)), 0)
    else:
        bucket = mixed_bucket(capacity, max(tokens), [Chunk(*run[:3]) for run in long]) if long[0].start else 0
    return StepHeader(
        step=step, group_tokens=pack(tokens), graph_bucket=bucket, mixed=bool(long and bucket), split=split
    )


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
    return GroupPlan(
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
            runner.experts.move(_shuffle(runner.experts.placement, decoder.spec.moe.layers))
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
    return Recording(
        torch.tensor([sequences[row][at] for row, at in zip(rows, positions, strict=True)], device=device),
        torch.cat(states),
        torch.cat(choices),
        torch.tensor([score.top_ids for score in scores], device=device),
        torch.tensor([score.top_logprobs for score in scores], device=device),
        selected_tokens(torch.cat(selections), script, capacity.page_size) if decoder.spec.indexer else None,
    )
