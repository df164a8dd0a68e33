"""From a step's hidden states to its tokens. Every rank of a group draws the same ones."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moesaic.attention.metadata import Integers
from moesaic.attention.runs import Runs
from moesaic.kernels.operands import DRAW_POSITION, DRAW_ROW, SamplingMetadata
from moesaic.models.decoder import Decoder
from moesaic.protocol.steps import Admission, GrammarReport, StepHeader, StepResult, pack, unpack
from moesaic.worker.graphs import Graphs
from moesaic.worker.limits import SCORED_ROWS
from moesaic.worker.sampling.grammar import Grammars
from moesaic.worker.sampling.logprobs import Scores, by_row
from moesaic.worker.sampling.penalties import adjust_logits, adjusts_logits
from moesaic.worker.sampling.thinking_budget import ThinkingBudgets
from moesaic.worker.sampling.verifier import AcceptResult, DraftVerifier
from moesaic.worker.staging import download, upload

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
MOST_REPLAYED_DRAWS = 16  # a larger step is so long that the host's launches hide behind it


@dataclass(frozen=True)
class Sampled:
    """A step's results, on their way to the host."""

    token_counts: Integers
    tokens: Tensor
    logprobs: list[Scores]
    prompt_logprobs: list[Scores]
    arrived: torch.cuda.Event | None
    speculates: bool = False
    accepted: AcceptResult | None = None  # which of the tokens stand, if it speculates and has any
    grammars: GrammarReport | None = None

    def ready(self) -> bool:
        return self.arrived is None or self.arrived.query()

    def result(self, step: int, dp_rank: int) -> StepResult:
        if self.arrived is not None:
            self.arrived.synchronize()
        counts, tokens, logprobs = self.token_counts, self.tokens.numpy(), by_row(self.logprobs)
        drafts = np.zeros(len(counts) * self.speculates, np.int32)
        if (accepted := self.accepted) is not None:
            drew, kept = counts > 0, accepted.lasts.numpy() - accepted.firsts + 1
            counts = counts.copy()
            counts[drew], drafts[drew] = kept, accepted.drafted()
            tokens = tokens[accepted.standing()]
            for row, scores in logprobs.items():
                del scores[kept[accepted.rows == row][0] :]
        return StepResult(
            step=step,
            dp_rank=dp_rank,
            token_counts=pack(counts),
            token_ids=pack(tokens),
            draft_counts=pack(drafts),
            logprobs=logprobs,
            prompt_logprobs=by_row(self.prompt_logprobs),
            grammars=self.grammars,
        )


def _event_after(tensor: Tensor) -> torch.cuda.Event | None:
    return torch.cuda.current_stream().record_event() if tensor.is_cuda else None


class Sampler:
    def __init__(self, decoder: Decoder, token_table: Tensor, model_dir: str, graphs: Graphs) -> None:
        self._decoder, self._kernels = decoder, decoder.kernels
        self.grammars = Grammars(model_dir, decoder.spec, decoder.groups.attention)
        self._token_table, self._graphs = token_table, graphs
        self._budgets = ThinkingBudgets(token_table)
        self._graph_draws = token_table.new_empty(8 * MOST_REPLAYED_DRAWS)
        rows = len(token_table)
        self._admitted_lengths = np.zeros(rows, np.int32)
        self._integers = np.zeros((rows, 5), np.int32)  # as in `SamplingMetadata`
        self._integers[:, DRAW_ROW] = np.arange(rows)
        self._floats = np.zeros((rows, 3), np.float32)
        self._truncates = np.zeros(rows, bool)  # by top-k, top-p or min-p
        # The two ways round differently, so deterministic inference keeps to one.
        self.shards_draws = decoder.groups.attention.size > 1 and not self._kernels.invariant
        self._special: dict[int, Admission] = {}  # by row: the requests that need more than a plain draw
        self.verifier: DraftVerifier | None = None  # with speculation

    def admit(self, request: Admission) -> None:
        row, asked = request.row, request.sampling
        seed = np.array([(asked.seed or 0) % 2**64], np.uint64).view(np.int32)
        top_k = asked.top_k if 0 < asked.top_k < self._decoder.spec.vocab_size else 0
        self._admitted_lengths[row] = len(unpack(request.token_ids))
        self._integers[row] = row, 0, top_k, *seed
        self._floats[row] = asked.temperature * (asked.temperature >= GREEDY_BELOW), asked.top_p, asked.min_p
        self._truncates[row] = self._floats[row, 0] > 0 and (top_k > 0 or asked.top_p < 1 or asked.min_p > 0)
        self._special.pop(row, None)
        self._budgets.admit(request)
        if adjusts_logits(request) or asked.grammar or asked.logprobs is not None or asked.prompt_logprobs is not None:
            self._special[row] = request

    def scored_runs(self, runs: Runs) -> list[int]:
        """Those whose requests ask for the log-probabilities of their prompts."""
        asking = [row for row, request in self._special.items() if request.sampling.prompt_logprobs is not None]
        return np.flatnonzero(np.isin(runs.rows, asking)).tolist() if asking else []

    def rules(self, rows: Integers) -> list[np.ndarray]:
        """The arrays of `SamplingMetadata`, but for the positions."""
        return [self._integers[rows], self._floats[rows]]

    def expect_drafts(self, runs: Runs) -> None:
        """Start fetching the drafts that grammars must walk. They arrive while the device verifies them."""
        assert self.verifier is not None
        if constrained := [row for row, request in self._special.items() if request.sampling.grammar]:
            runs = runs.take(np.isin(runs.rows, constrained))
            if len(runs.rows):
                drafts = download(self.verifier.drafts_of(runs))
                self.grammars.expect(drafts, runs.rows.tolist(), _event_after(self._token_table))

    def dummy_run(self, hidden: Tensor) -> None:
        """Meet the kernels of the draws that need whole rows of logits, which the padding row's may not."""
        logits = self._decoder.logits(hidden)
        if self.shards_draws:
            draws = SamplingMetadata(*upload(self.rules(np.full(len(hidden), len(self._floats) - 1)), hidden.device))
            self._kernels.sample(logits, draws, self._token_table)

    def capture(self, header: StepHeader, hidden: Tensor) -> None:
        """`hidden` is the result of the model's own graph for this header."""
        if self._may_replay(header, hidden):
            for by_shard in sorted({False, self.shards_draws}):
                part, draw = self._plain_draw(hidden, np.zeros(0, np.int32), np.zeros(0, np.int32), by_shard)
                draw()  # kernels load, which a capture forbids
                self._graphs.capture(part, header, draw)

    def sample(self, header: StepHeader, hidden: Tensor, runs: Runs, places: Integers, decodes: int) -> Sampled:
        """`places` says which row of `hidden` each of the runs' tokens has. See `GroupPlan` for `decodes`."""
        ends = runs.starts + runs.counts
        draws = ends >= self._admitted_lengths[runs.rows]
        tokens, logprobs, accepted = torch.empty(0, dtype=torch.int32), list[Scores](), None
        # A graph can draw once from each of its leading rows, for requests that ask nothing more.
        plain = self._may_replay(header, hidden) and not any(row in self._special for row in runs.rows.tolist())
        plain = plain and not self._budgets.due(runs.rows, ends)
        if plain and draws.any() and draws.all() and places.tolist() == list(range(len(draws))):
            part, draw = self._plain_draw(hidden, runs.rows, ends, self._by_shard(runs.rows, ends))
            tokens = download(self._graphs.run(part, header, draw)[: len(ends)])
        elif draws.any():
            numbers, lengths, counts = (runs.firsts + runs.counts - 1)[draws], ends[draws], None
            if self.verifier is not None:  # a decode draws after its drafts too
                counts = np.where(np.arange(len(draws)) < decodes, runs.counts, 1)[draws]
                back = np.repeat(np.cumsum(counts), counts) - np.arange(1, counts.sum() + 1)
                numbers, lengths = np.repeat(numbers, counts) - back, np.repeat(lengths, counts) - back
            tokens, logprobs, accepted = self._draw(hidden, places[numbers], runs.rows[draws], counts, lengths)
        prompt_logprobs = self._score_prompts(hidden, runs, places)
        arrived, speculates = _event_after(hidden), self.verifier is not None
        report = self.grammars.take_report()
        return Sampled(draws.astype(np.int32), tokens, logprobs, prompt_logprobs, arrived, speculates, accepted, report)

    def _may_replay(self, header: StepHeader, hidden: Tensor) -> bool:
        return header.graph_bucket > 0 and len(hidden) <= MOST_REPLAYED_DRAWS and self.verifier is None

    def _by_shard(self, rows: Integers, lengths: Integers) -> bool:
        """Whether these draws can do without the logits of the whole vocabulary."""
        if not self.shards_draws or self._truncates[rows].any():
            return False
        return not any(row in self._special for row in rows.tolist()) and not self._budgets.due(rows, lengths)

    def _plain_draw(
        self, hidden: Tensor, rows: Integers, lengths: Integers, by_shard: bool
    ) -> tuple[str, Callable[[], Tensor]]:
        """Uploads the rules for a draw from every row of `hidden`, of which the last may be padding, and names it."""
        padded = np.full(len(hidden), len(self._integers) - 1)
        padded[: len(rows)] = rows
        integers, floats = self.rules(padded)
        integers[: len(rows), DRAW_POSITION] = lengths
        draws = SamplingMetadata(*upload([integers, floats], hidden.device, self._graph_draws))
        if by_shard:
            return "draw by shard", lambda: self._decoder.sample_by_shard(hidden, draws, self._token_table)
        return "draw", lambda: self._kernels.sample(self._decoder.logits(hidden), draws, self._token_table)

    def _draw(
        self, hidden: Tensor, places: Integers, run_rows: Integers, counts: Integers | None, lengths: Integers
    ) -> tuple[Tensor, list[Scores], AcceptResult | None]:
        """`places` and `lengths` are by draw. Without `counts`, each run has one."""
        verifier, rows = self.verifier, run_rows if counts is None else np.repeat(run_rows, counts)
        integers, floats = self.rules(rows)
        integers[:, DRAW_POSITION] = lengths
        index, *placed = upload([places, integers, floats], hidden.device)
        draws, states = SamplingMetadata(*placed), hidden.index_select(0, index)
        drafts = None if verifier is None else verifier.locate(draws)

        def judged(tokens: Tensor) -> AcceptResult | None:
            if verifier is None or counts is None or drafts is None:
                return None
            return verifier.judge(run_rows, counts, draws, states, drafts, tokens)

        if self._by_shard(rows, lengths):
            tokens = self._decoder.sample_by_shard(states, draws, self._token_table)
            return download(tokens), [], judged(tokens)
        logits = self._decoder.logits(states)
        special = [
            (at, self._special[row], int(lengths[at])) for at, row in enumerate(rows.tolist()) if row in self._special
        ]
        scored = [
            (at, each.row, each.sampling.logprobs) for at, each, _ in special if each.sampling.logprobs is not None
        ]
        if scored:
            (scored_index,) = upload([np.array([at for at, _, _ in scored])], hidden.device)
            logprobs = self._kernels.log_softmax(logits.index_select(0, scored_index))
        if special:
            adjust_logits(logits, special, self._token_table, draws.positions)
        if constrained := [(at, each.row) for at, each, _ in special if each.sampling.grammar]:
            self.grammars.mask(logits, constrained)
        self._budgets.force(logits, rows, lengths, draws.positions)
        tokens = self._kernels.sample(logits, draws, self._token_table)
        host_tokens, accepted = download(tokens), judged(tokens)
        if constrained:
            self.grammars.record(host_tokens, constrained, _event_after(hidden))
        if not scored:
            return host_tokens, [], accepted
        scored_rows, num_top_logprobs = [row for _, row, _ in scored], [count for _, _, count in scored]
        scores = Scores.start(
            self._kernels, logprobs, tokens.index_select(0, scored_index), scored_rows, num_top_logprobs
        )
        return host_tokens, [scores], accepted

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
