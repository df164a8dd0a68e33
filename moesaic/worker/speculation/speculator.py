"""What speculative decoding adds to a step. Drafts go into the token table, where the forward pass finds them."""

import numpy as np
from torch import Tensor

from moesaic.attention.runs import Runs
from moesaic.kernels.reference.speculation import NO_DRAFT
from moesaic.protocol.steps import StepPlan
from moesaic.worker.batches import BatchBuilder, StepInput, runs_of
from moesaic.worker.sampling.sampler import Sampler
from moesaic.worker.sampling.verifier import DraftVerifier
from moesaic.worker.speculation.drafter import Drafter
from moesaic.worker.speculation.dspark_drafter import DsparkDrafter
from moesaic.worker.speculation.mtp_drafter import MtpDrafter
from moesaic.worker.staging import upload


class Speculation:
    def __init__(self, batches: BatchBuilder, sampler: Sampler, graph_inputs: Tensor, most_drafts: int) -> None:
        decoder = batches.decoder
        self._kernels, self._group = decoder.kernels, decoder.token_group
        self._token_table, self._sampler = batches.state.token_table, sampler
        state_size = 0 if decoder.mtp is None else decoder.state_size
        self.verifier = sampler.verifier = DraftVerifier(self._kernels, self._token_table, state_size)
        self.drafter: Drafter | None = None  # NGRAM has none
        if decoder.dspark is not None:
            self.drafter = DsparkDrafter(batches, sampler, self.verifier, graph_inputs, most_drafts)
        elif decoder.mtp is not None:
            self.drafter = MtpDrafter(batches, sampler, self.verifier, graph_inputs)

    def draft(self, plan: StepPlan, runs: Runs) -> None:
        """Comes before the step's batches are built."""
        header, decodes = plan.header, Runs(*(column[: plan.group.decodes] for column in runs))
        self.verifier.begin(decodes)
        if not header.drafts:
            return
        drafting = decodes.take(decodes.counts > 1)
        if self.drafter is None:
            self._draft_ngrams(drafting, header.drafts)
        else:
            assert header.draft_pass is not None
            self.drafter.draft(header.draft_pass, drafting, header.drafts)
        self._sampler.expect_drafts(drafting)

    def locate(self, plan: StepPlan, step: StepInput) -> None:
        """Move the step's tokens to their true positions. Places that hold no draft are spared the experts."""
        for batch in step.batches:
            tokens = batch.attention.tokens
            self.verifier.shift(batch.attention)
            if self.drafter is None and plan.header.drafts and len(tokens.rows):
                real = (self._token_table[tokens.rows, tokens.positions] != NO_DRAFT).chunk(self._group.size)
                batch.moe.present.mul_(real[self._group.rank])
                batch.read.copy_(batch.moe.present)  # every position draws, not only a run's last

    def draft_extend(self, plan: StepPlan, step: StepInput, hidden: Tensor) -> None:
        """Comes after sampling."""
        if self.drafter is not None:
            self.drafter.draft_extend(plan.header, step, hidden)

    def dummy_run(self, plan: StepPlan) -> None:
        """Draft for a warm-up step, if a drafter could meet its runs."""
        runs = runs_of(plan.group)
        if runs.tokens == len(runs.rows) < len(self._token_table):
            if self.drafter is None:
                self._draft_ngrams(runs, 1)
            else:
                self.drafter.dummy_run(plan.header, runs)

    def capture(self, plan: StepPlan, step: StepInput, hidden: Tensor) -> None:
        """Comes after the capture of the forward pass, with its input and its result."""
        if self.drafter is not None:
            self.drafter.capture_store(plan.header, step, hidden)
            if not plan.header.mixed:
                self.drafter.capture_pass(plan.header, runs_of(plan.group))

    def _draft_ngrams(self, runs: Runs, drafts: int) -> None:
        (newest,) = upload([np.stack([runs.rows, runs.starts], 1)], self._kernels.device)
        self._kernels.draft_ngrams(self._token_table, newest, self.verifier.shifts, drafts)
