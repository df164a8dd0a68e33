"""What speculative decoding adds to a step. Drafts go into the token table, where the forward pass finds them."""

from bisect import bisect_left

import numpy as np
import torch
from torch import Tensor

from moesaic.attention.runs import Runs
from moesaic.kernels.reference.speculation import NO_DRAFT
from moesaic.protocol.steps import StepPlan
from moesaic.worker.batches import BatchBuilder, StepInput, runs_of
from moesaic.worker.sampling.sampler import Sampler
from moesaic.worker.sampling.verifier import DraftVerifier
from moesaic.worker.speculation.dspark_drafter import DsparkDrafter
from moesaic.worker.speculation.mtp_drafter import MtpDrafter
from moesaic.worker.staging import upload


class Speculation:
    def __init__(self, batches: BatchBuilder, sampler: Sampler, graph_inputs: Tensor) -> None:
        decoder = batches.decoder
        self._kernels, self._group = decoder.kernels, decoder.token_group
        self._token_table, self._limits, self._sampler = batches.state.token_table, batches.limits, sampler
        state_size = 0 if decoder.mtp is None else decoder.state_size
        self.verifier = sampler.verifier = DraftVerifier(self._kernels, self._token_table, state_size)
        self.dspark = None if decoder.dspark is None else DsparkDrafter(batches, sampler, self.verifier)
        self.mtp = None
        if decoder.mtp is not None:
            self.mtp = MtpDrafter(batches, sampler, self.verifier, torch.empty_like(graph_inputs))

    def draft(self, plan: StepPlan, runs: Runs) -> None:
        """Comes before the step's batches are built."""
        header, decodes = plan.header, Runs(*(column[: plan.group.decodes] for column in runs))
        self.verifier.begin(decodes)
        if not header.drafts:
            return
        drafting = decodes.take(decodes.counts > 1)
        if self.dspark is not None:
            assert header.draft_pass is not None
            self.dspark.draft(header.draft_pass, drafting, header.drafts)
        elif self.mtp is None:
            self._draft_ngrams(drafting, header.drafts)
        else:
            assert header.draft_pass is not None
            earlier = Runs(drafting.rows, drafting.starts - 1, np.ones_like(drafting.counts))
            self.mtp.draft(header.draft_pass, earlier, header.drafts)
        self._sampler.expect_drafts(drafting)

    def locate(self, plan: StepPlan, step: StepInput) -> None:
        """Move the step's tokens to their true positions. Places that hold no draft are spared the experts."""
        for batch in step.batches:
            tokens = batch.attention.tokens
            self.verifier.shift(batch.attention)
            if not (self.mtp or self.dspark) and plan.header.drafts and len(tokens.rows):
                real = (self._token_table[tokens.rows, tokens.positions] != NO_DRAFT).chunk(self._group.size)
                batch.moe.present.mul_(real[self._group.rank])
                batch.read.copy_(batch.moe.present)  # every position draws, not only a run's last

    def draft_extend(self, plan: StepPlan, step: StepInput, hidden: Tensor) -> None:
        """Comes after sampling."""
        if self.mtp is not None:
            self.mtp.draft_extend(plan.header, step, hidden)
        if self.dspark is not None:
            self.dspark.draft_extend(step, hidden)

    def dummy_run(self, plan: StepPlan) -> None:
        """Draft for a warm-up step, if a drafter could meet its runs."""
        runs = runs_of(plan.group)
        if runs.tokens == len(runs.rows) < len(self._token_table):
            if self.dspark is not None:
                self.dspark.dummy_run(plan.header, runs)
            elif self.mtp is None:
                self._draft_ngrams(runs, 1)
            else:
                self.mtp.draft(plan.header, runs, 1)

    def capture(self, plan: StepPlan, step: StepInput, hidden: Tensor) -> None:
        """Comes after the capture of the forward pass, with its input and its result."""
        if self.mtp is None:
            return
        self.mtp.capture_store(plan.header, step, hidden)
        # A request that drafts has two tokens or more in the step's graph, so the larger buckets need no pass.
        buckets = self._limits.graph_buckets
        largest = buckets[bisect_left(buckets, min(self._limits.rows, buckets[-1] // 2))]
        if plan.header.graph_bucket <= largest and not plan.header.mixed:
            self.mtp.capture_pass(plan.header, runs_of(plan.group))

    def _draft_ngrams(self, runs: Runs, drafts: int) -> None:
        (newest,) = upload([np.stack([runs.rows, runs.starts], 1)], self._kernels.device)
        self._kernels.draft_ngrams(self._token_table, newest, self.verifier.shifts, drafts)
