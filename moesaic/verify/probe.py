"""Watching a decoder's forward passes."""

import torch
from torch import Tensor

from moesaic.kernels.operands import Routing
from moesaic.models.decoder import Decoder
from moesaic.models.layer import ForwardBatch
from moesaic.protocol.steps import StepPlan
from moesaic.verify.selections import any_indexer, masked_slots
from moesaic.worker.batches import runs_of
from moesaic.worker.runner import ModelRunner


class Probe:
    """Copies the leading tokens' residual stream, expert slots and top-k indices to buffers, one for each micro-batch.

    A CUDA graph captured later makes the copies too.
    """

    def __init__(self, decoder: Decoder, tokens: int) -> None:
        spec, layers = decoder.spec, len(decoder.layers)
        width = spec.hidden_size * (spec.streams.count if spec.streams else 1)
        self.states = decoder.embedding.new_zeros(2, tokens, 2 * layers + 1, width)
        self.choices = torch.zeros(2, tokens, layers, spec.moe.top_k, dtype=torch.int32, device=decoder.kernels.device)
        indexer = next(filter(None, map(any_indexer, spec.layers)), None)
        room = 0 if indexer is None else indexer.top_k + 1  # so that a mask with too many bits shows
        self.selections = self.choices.new_zeros(2, tokens, layers, room)
        self.clear()
        decoder.observer = lambda batch: _PassObserver(self, batch)

    def clear(self) -> None:
        self.states.fill_(torch.nan)  # so that a layer which the probe missed cannot pass
        self.selections.fill_(-1)

    def collect(self, runner: ModelRunner, plan: StepPlan) -> tuple[Tensor, Tensor, Tensor]:
        """The states, experts and selected KV slots of the step that has just run, in the order of its plan."""
        step, group = runner.batches.build(plan.header, runs_of(plan.group), [], None), runner.decoder.token_group
        batches, places = [batch for batch in step.batches if batch.has_tokens], step.places.tolist()
        states, slots = (
            torch.cat(
                [group.all_gather(noted[batch.micro_batch, : len(batch.moe.present)]).wait() for batch in batches]
            )
            for noted in (self.states, self.choices)
        )
        table = torch.tensor(runner.experts.placement.table, device=slots.device)
        experts = table[torch.arange(len(table), device=slots.device)[:, None], slots]
        selections = torch.cat(
            [self.selections[batch.micro_batch, : len(batch.attention.tokens.rows)] for batch in batches]
        )
        return states[places], experts[places], selections[places]


class _PassObserver:
    def __init__(self, probe: Probe, batch: ForwardBatch) -> None:
        self._states, self._choices = probe.states[batch.micro_batch], probe.choices[batch.micro_batch]
        self._selections, self._metadata = probe.selections[batch.micro_batch], batch.attention
        self._stage = -1
        self._has_tokens = batch.has_tokens

    def residual(self, stream: Tensor) -> None:
        if not self._has_tokens:
            return
        self._stage += 1
        self._states[: len(stream), self._stage] = stream[: len(self._states)].flatten(1)
        if self._stage % 2:
            self._note_topk_indices(self._selections[:, self._stage // 2])

    def routing(self, routing: Routing) -> None:
        if self._has_tokens:
            tokens, _, top_k = self._choices.shape
            self._choices[: len(routing.topk_ids), self._stage // 2] = routing.topk_ids[:tokens, :top_k]

    def _note_topk_indices(self, noted: Tensor) -> None:
        """A token that made no selection keeps its -1."""
        topk, tokens = self._metadata.topk_indices, self._metadata.tokens
        if (runs := self._metadata.runs) and runs.chosen is not None:
            noted[: len(runs.chosen), : runs.chosen.shape[1]] = runs.chosen[: len(noted), : noted.shape[1]]
        if topk is None or topk.slots is None:
            return
        noted[: len(topk.slots), : topk.slots.shape[1]] = topk.slots[: len(noted)]
        for slab in topk.masked:
            if topk.mask is not None and (count := len(noted[slab])):
                kept = slice(slab.start, slab.start + count)
                own = tokens._replace(rows=tokens.rows[kept], positions=tokens.positions[kept])
                noted[kept] = masked_slots(topk.mask[kept], own, noted.shape[1])
