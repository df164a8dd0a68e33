"""Drafting with the checkpoint's MTP layer: one pass for each draft, with one token of each request in it."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moesaic.attention.runs import Runs
from moesaic.kernels.operands import SamplingMetadata
from moesaic.models.mtp import Predictor
from moesaic.protocol.steps import StepHeader
from moesaic.worker.batches import BatchBuilder, StepInput
from moesaic.worker.graphs import Graphs
from moesaic.worker.sampling.sampler import Sampler
from moesaic.worker.sampling.verifier import DraftVerifier
from moesaic.worker.staging import upload


def _by_batch(step: StepInput, states: Tensor) -> tuple[Tensor, ...]:
    return states.split([len(batch.attention.tokens.rows) for batch in step.batches])


class MtpDrafter:
    def __init__(self, batches: BatchBuilder, sampler: Sampler, verifier: DraftVerifier, graph_inputs: Tensor) -> None:
        self._batches, self._sampler, self._verifier = replace(batches, drafts=True), sampler, verifier
        self._decoder, self._state = batches.decoder, batches.state
        self._tracer = self._decoder.groups.world.tracer
        self.predictor = Predictor(self._decoder, self._state.token_table, self._state.kv_cache)
        self.graphs = Graphs(self._tracer)
        self._graph_inputs, self._graph_draws = graph_inputs, torch.empty_like(graph_inputs[0])

    def draft(self, header: StepHeader, runs: Runs, drafts: int) -> None:
        """Each run is the position before its request's newest token. Idle groups take part, for their experts."""
        for done in range(drafts):
            step, draws = self._prepare(header, runs._replace(starts=runs.starts + done))
            self.graphs.run("draft pass", header, partial(self._pass, step, draws))

    def draft_extend(self, header: StepHeader, step: StepInput, hidden: Tensor) -> None:
        """Cache every position of a step, now that the token after each is known, whether or not the step drafted."""
        self.graphs.run("draft extend", header, partial(self._store, step, hidden))

    def capture_store(self, header: StepHeader, step: StepInput, hidden: Tensor) -> None:
        """`step` and `hidden` are those of the model's own graph for this header."""
        self.graphs.capture("draft extend", header, partial(self._store, step, hidden))

    def capture_pass(self, header: StepHeader, runs: Runs) -> None:
        self.draft(header, runs, 1)  # whatever is set up on first use must not be met in a capture
        self.graphs.capture("draft pass", header, partial(self._pass, *self._prepare(header, runs)))
        self.draft(header, runs, 1)  # the first replay uploads the graph

    def _store(self, step: StepInput, hidden: Tensor) -> None:
        for batch, states in zip(step.batches, _by_batch(step, hidden), strict=True):
            if len(states):
                self.predictor.store(batch.attention, states)

    def _prepare(self, header: StepHeader, runs: Runs) -> tuple[StepInput, SamplingMetadata]:
        graphed = header.graph_bucket > 0
        step = self._batches.build(header, runs, [], self._graph_inputs if graphed else None)
        rows = np.full(sum(len(batch.attention.tokens.rows) for batch in step.batches), self._state.padding_row)
        rows[step.places] = runs.rows
        placed = upload(self._sampler.rules(rows), self._decoder.kernels.device, self._graph_draws if graphed else None)
        for batch in step.batches:
            self._verifier.shift(batch.attention)
        return step, SamplingMetadata(*placed)

    def _pass(self, step: StepInput, draws: SamplingMetadata) -> None:
        states, rows = self._verifier.states, draws.rows
        inputs = zip(step.batches, _by_batch(step, states.index_select(0, rows)), strict=True)
        passes = [self.predictor.forward(*each) for each in inputs]
        results = step.dispatcher.drive(self._tracer.staged(passes, (len(self._decoder.spec.layers),)))
        if not len(rows):
            return
        hidden = results[0] if len(results) == 1 else torch.cat(results)
        states[rows] = hidden
        for batch, positions in zip(step.batches, _by_batch(step, draws.positions), strict=True):
            torch.add(batch.attention.tokens.positions, 2, out=positions)
        # The model's own draw at that position will have the same noise, which makes the two likelier to agree.
        self._decoder.kernels.sample(self._decoder.logits(hidden), draws, self._state.token_table)
