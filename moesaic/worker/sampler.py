"""From a step's hidden states to its tokens. Every rank of a group draws the same ones."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moesaic.attention.work import Integers
from moesaic.kernels.operands import Draws
from moesaic.models.decoder import Decoder
from moesaic.protocol.steps import Admission, StepResult, pack, unpack
from moesaic.worker.capacity import SCORED_ROWS
from moesaic.worker.grammar import Grammars
from moesaic.worker.logprobs import Scores, by_row
from moesaic.worker.penalties import adjust_logits, adjusts_logits
from moesaic.worker.runs import Runs
from moesaic.worker.staging import download, upload

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow


@dataclass(frozen=True)
class Sampled:
    """A step's results, on their way to the host."""

    token_counts: Integers
    tokens: Tensor
    logprobs: list[Scores]
    prompt_logprobs: list[Scores]
    arrived: torch.cuda.Event | None

    def ready(self) -> bool:
        return self.arrived is None or self.arrived.query()

    def result(self, step: int, dp_rank: int) -> StepResult:
        if self.arrived is not None:
            self.arrived.synchronize()
        return StepResult(
            step=step,
            dp_rank=dp_rank,
            token_counts=pack(self.token_counts),
            token_ids=pack(self.tokens.numpy()),
            logprobs=by_row(self.logprobs),
            prompt_logprobs=by_row(self.prompt_logprobs),
        )


def _event_after(tensor: Tensor) -> torch.cuda.Event | None:
    return torch.cuda.current_stream().record_event() if tensor.is_cuda else None


class Sampler:
    def __init__(self, decoder: Decoder, token_table: Tensor, model_dir: str) -> None:
        self._decoder, self._kernels = decoder, decoder.kernels
        self._grammars = Grammars(model_dir, decoder.spec)
        if token_table.is_cuda:  # a GPU's warm-up hides the work
            self._grammars.prepare()
        self._token_table = token_table
        rows = len(token_table)
        self._admitted_lengths = np.zeros(rows, np.int32)
        self._integers = np.zeros((rows, 5), np.int32)  # as in `Draws`
        self._floats = np.zeros((rows, 3), np.float32)
        self._special: dict[int, Admission] = {}  # by row: the requests that need more than a plain draw

    def admit(self, request: Admission) -> None:
        row, asked = request.row, request.sampling
        seed = np.array([(asked.seed or 0) % 2**64], np.uint64).view(np.int32)
        top_k = asked.top_k if 0 < asked.top_k < self._decoder.spec.vocab_size else 0
        self._admitted_lengths[row] = len(unpack(request.token_ids))
        self._integers[row] = row, 0, top_k, *seed
        self._floats[row] = asked.temperature * (asked.temperature >= GREEDY_BELOW), asked.top_p, asked.min_p
        self._special.pop(row, None)
        self._grammars.admit(request)
        if adjusts_logits(request) or asked.grammar or asked.logprobs is not None or asked.prompt_logprobs is not None:
            self._special[row] = request

    def scored_runs(self, runs: Runs) -> list[int]:
        """Those whose requests ask for the log-probabilities of their prompts."""
        asking = [row for row, request in self._special.items() if request.sampling.prompt_logprobs is not None]
        return np.flatnonzero(np.isin(runs.rows, asking)).tolist() if asking else []

    def sample(self, hidden: Tensor, runs: Runs, places: Integers) -> Sampled:
        """`places` says which row of `hidden` each of the runs' tokens has."""
        ends = runs.starts + runs.counts
        draws = ends >= self._admitted_lengths[runs.rows]
        tokens, logprobs = torch.empty(0, dtype=torch.int32), list[Scores]()
        if draws.any():
            last_tokens = places[(runs.firsts + runs.counts - 1)[draws]]
            tokens, logprobs = self._draw(hidden, last_tokens, runs.rows[draws], ends[draws])
        prompt_logprobs = self._score_prompts(hidden, runs, places)
        return Sampled(draws.astype(np.int32), tokens, logprobs, prompt_logprobs, _event_after(hidden))

    def _draw(
        self, hidden: Tensor, last_tokens: Integers, rows: Integers, lengths: Integers
    ) -> tuple[Tensor, list[Scores]]:
        integers = self._integers[rows]
        integers[:, 1] = lengths
        index, *draws = upload([last_tokens, integers, self._floats[rows]], hidden.device)
        logits = self._decoder.logits(hidden.index_select(0, index))
        special = [
            (at, self._special[row], int(lengths[at])) for at, row in enumerate(rows.tolist()) if row in self._special
        ]
        scored = [
            (at, each.row, each.sampling.logprobs) for at, each, _ in special if each.sampling.logprobs is not None
        ]
        if scored:
            (scored_index,) = upload([np.array([at for at, _, _ in scored])], hidden.device)
            logprobs = self._kernels.log_softmax(logits.index_select(0, scored_index))
        adjust_logits(logits, special, self._token_table)
        if constrained := [(at, each.row) for at, each, _ in special if each.sampling.grammar]:
            self._grammars.mask(logits, constrained)
        tokens = self._decoder.kernels.sample(logits, Draws(*draws), self._token_table)
        host_tokens = download(tokens)
        if constrained:
            self._grammars.record(host_tokens, constrained, _event_after(hidden))
        if not scored:
            return host_tokens, []
        scored_rows, rivals = [row for _, row, _ in scored], [count for _, _, count in scored]
        return host_tokens, [
            Scores.start(self._kernels, logprobs, tokens.index_select(0, scored_index), scored_rows, rivals)
        ]

    def _score_prompts(self, hidden: Tensor, runs: Runs, places: Integers) -> list[Scores]:
        batches = []
        for run in self.scored_runs(runs):
            row, start, count, first = (int(each[run]) for each in (runs.rows, runs.starts, runs.counts, runs.firsts))
            request = self._special[row]
            count = min(count, request.prompt_length - 1 - start)
            for done in range(0, count, SCORED_ROWS):
                size = min(SCORED_ROWS, count - done)
                (index,) = upload([places[first + done :][:size]], hidden.device)
                logprobs = self._kernels.log_softmax(self._decoder.logits(hidden.index_select(0, index)))
                following = self._token_table[row, start + done + 1 :][:size]
                batches.append(
                    Scores.start(
                        self._kernels, logprobs, following, [row] * size, [request.sampling.prompt_logprobs or 0] * size
                    )
                )
        return batches
