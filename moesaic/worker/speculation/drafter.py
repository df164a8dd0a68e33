"""What the drafters that run layers of the checkpoint share: their batches, their CUDA graphs and their KV cache."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moesaic.attention.metadata import Integers
from moesaic.attention.runs import Runs
from moesaic.kernels.operands import SamplingMetadata
from moesaic.models.dspark import BlockPredictor
from moesaic.models.mtp import Predictor
from moesaic.protocol.steps import StepHeader
from moesaic.worker.batches import BatchBuilder, StepInput
from moesaic.worker.graphs import Graphs
from moesaic.worker.sampling.sampler import Sampler
from moesaic.worker.sampling.verifier import DraftVerifier
from moesaic.worker.staging import upload


def by_batch(step: StepInput, states: Tensor) -> tuple[Tensor, ...]:
    return states.split([len(batch.attention.tokens.rows) for batch in step.batches])


class Drafter(ABC):
    predictor: Predictor | BlockPredictor

    def __init__(self, batches: BatchBuilder, sampler: Sampler, verifier: DraftVerifier, graph_inputs: Tensor) -> None:
        self._batches, self._sampler, self._verifier = replace(batches, drafts=True), sampler, verifier
        self._decoder, self._state = batches.decoder, batches.state
        self._tracer = self._decoder.groups.world.tracer
        self.graphs = Graphs(self._tracer)
        self._graph_inputs, self._graph_draws = torch.empty_like(graph_inputs), torch.empty_like(graph_inputs[0])

    @abstractmethod
    def draft(self, header: StepHeader, runs: Runs, drafts: int) -> None:
        """Each run starts at its request's newest token. Idle groups take part, for their experts."""

    @abstractmethod
    def dummy_run(self, header: StepHeader, runs: Runs) -> None:
        """Draft for a warm-up step that has one token in each run."""

    @abstractmethod
    def capture_pass(self, header: StepHeader, runs: Runs) -> None:
        """Capture what drafting needs for the bucket of such a step, if a real pass can have that bucket."""

    def draft_extend(self, header: StepHeader, step: StepInput, hidden: Tensor) -> None:
        """Cache every position of a step, now that the token after each is known, whether or not the step drafted."""
        self.graphs.run("draft extend", header, partial(self._store, step, hidden))

    def capture_store(self, header: StepHeader, step: StepInput, hidden: Tensor) -> None:
        """`step` and `hidden` are those of the model's own graph for this header."""
        self.graphs.capture("draft extend", header, partial(self._store, step, hidden))

    def _store(self, step: StepInput, hidden: Tensor) -> None:
        for batch, states in zip(step.batches, by_batch(step, hidden), strict=True):
            if len(states):
                self.predictor.store(batch.attention, states)

    def _build(self, header: StepHeader, runs: Runs) -> StepInput:
        step = self._batches.build(header, runs, [], self._graph_inputs if header.graph_bucket else None)
        for batch in step.batches:
            self._verifier.shift(batch.attention)
        return step

    def _draws(self, header: StepHeader, count: int, places: Integers, rows: Integers) -> SamplingMetadata:
        """The rules of `count` draws: those of `rows` at `places`, and of padding elsewhere."""
        padded = np.full(count, self._state.padding_row)
        padded[places] = rows
        into = self._graph_draws if header.graph_bucket else None
        return SamplingMetadata(*upload(self._sampler.rules(padded), self._decoder.kernels.device, into))
