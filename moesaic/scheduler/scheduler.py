"""Requests in, step plans and outputs out. It does no I/O, and it outlives any one set of workers."""

import heapq
import logging
import time
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from moesaic.config.job import Job
from moesaic.protocol.requests import Failure, FinishReason, GroupLoad, Output, Outputs, Request
from moesaic.protocol.sampling import pack_logprobs
from moesaic.protocol.steps import NAN_TOKEN, Capacity, GrammarReport, StepPlan, StepResult
from moesaic.protocol.weights import FIRST_VERSION
from moesaic.scheduler.commands import CommandQueue
from moesaic.scheduler.group import Group, by_order
from moesaic.scheduler.planner import Planner
from moesaic.scheduler.policy import route
from moesaic.scheduler.rows import Indices, RowTable, Tokens
from moesaic.scheduler.sequence import Sequence, State, find_fault, find_length_fault
from moesaic.scheduler.transfers import Transfers

logger = logging.getLogger(__name__)

# A request that was in flight at this many crashes in a row is tried alone. One more, and it is the cause.
SUSPECT_CRASHES = 2

COUNTERS = (
    "steps",
    "eager_steps",
    "overlapped_steps",
    "prompt_tokens",
    "cached_tokens",
    "generated_tokens",
    "speculative_drafted_tokens",
    "speculative_accepted_tokens",
    "preemptions",
    "late_grammar_masks",
    "worker_restarts",
    "weight_updates",
)


class Scheduler:
    """A client is a front end, by number."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.planner: Planner | None = None  # None while there are no workers
        self.open: dict[tuple[int, int], Sequence] = {}  # by client and request id
        self.counters: dict[str, int | float] = dict.fromkeys(COUNTERS, 0)
        travels = job.settings.copies_kv or job.settings.kv_events_config is not None
        self.transfers = Transfers(job, self.counters) if travels else None
        self.commands = CommandQueue()
        self.paused = False  # steps carry only commands
        self.weight_version = FIRST_VERSION
        self._held: dict[Sequence, None] = {}  # not yet given to a group, in order of arrival
        self._suspects: list[Sequence] = []
        self._struck: list[Sequence] = []  # in flight when the workers were lost
        self._arrivals = 0
        self._outbox: defaultdict[int, Outputs] = defaultdict(Outputs)

    def start(self, capacity: Capacity) -> None:
        self.planner = Planner(self.job, capacity, self.transfers.make_group if self.transfers else Group)

    def suspend(self) -> None:
        """The workers are gone. Open requests will resume from their committed tokens, as after a preemption."""
        planner, self.planner = self.planner, None
        self.counters["worker_restarts"] += 1
        self.commands.abandon()
        if self.transfers is not None:
            self.transfers.workers_lost()
        self._struck = []
        if planner is None:
            return
        table = planner.table
        for sequence in table.sequences.values():
            table.sync(sequence)
        self._struck = [one for one in table.sequences.values() if table.last_step[one.job_row] > planner.reported]
        for sequence in self.open.values():
            sequence.state = State.HELD
        self._held = dict.fromkeys(self.open.values())

    def blame(self) -> None:
        """After `suspend`: the failure was of a kind that a request can cause."""
        for sequence in self._struck:
            sequence.crashes += 1
        self._suspects = [sequence for sequence in self._held if sequence.crashes >= SUSPECT_CRASHES]
        for sequence in self._suspects:
            if sequence.crashes > SUSPECT_CRASHES:
                logger.error("Dropped a request that crashed the workers %d times in a row.", sequence.crashes)
                self._fail(sequence, "internal", "The workers crashed each time that they ran this request.")

    def submit(self, client: int, requests: list[Request]) -> None:
        submission = range(self._arrivals, self._arrivals + len(requests))
        for request in requests:
            fault = find_fault(request, self.job)
            if fault is None and (client, request.id) in self.open:
                fault = f"The request id {request.id} is in use."
            if fault:
                self._outbox[client].detailed.append(Output(request.id, [], "error", failure="invalid", message=fault))
                continue
            self._arrivals += 1
            sequence = Sequence(request, client, self._arrivals, self.job, submission)
            self.open[client, request.id] = sequence
            self._held[sequence] = None
        self._limit_queue(before_planning=True)

    def abort(self, client: int, ids: Iterable[int]) -> None:
        for request_id in ids:
            if (sequence := self.open.get((client, request_id))) is not None:
                self._finish(sequence, Output(request_id, []), "abort")
        if self.planner:
            self.planner.reclaim()

    def abort_all(self) -> None:
        for client, request_id in list(self.open):
            self.abort(client, [request_id])

    def retract(self) -> None:
        """Running requests give up their KV, and will compute it again."""
        if planner := self.planner:
            for group in planner.groups:
                group.retract(planner.reported)

    def plan(self) -> list[StepPlan] | None:
        """The next step, by DP group; None if there is nothing to run or enough is in flight."""
        planner = self.planner
        if planner is None or not planner.has_room:
            return None
        if self._held:
            self._assign_groups(planner)
        plans = planner.plan(self.commands.take(), self.paused)
        if plans and not plans[0].header.graph_bucket and any(plans[0].header.group_tokens):
            self.counters["eager_steps"] += 1
        self._limit_queue(before_planning=False)
        for group in planner.groups:
            if group.preemptions:
                self.counters["preemptions"] += group.preemptions
                group.preemptions = 0
        return plans

    def report(self, result: StepResult) -> None:
        planner = self.planner
        assert planner is not None
        table, rows = planner.table, planner.capacity.rows
        step = planner.report(result)
        if step is None:
            return
        for group, part in step.results.items():
            for row, scores in part.prompt_logprobs.items():
                table.sequences[group * rows + row].prompt_logprobs += pack_logprobs(scores)
            if part.routed_experts is not None:
                for row, run in part.routed_experts.items():
                    if routing := table.sequences[group * rows + row].routing:
                        routing.note(run)
            if part.grammars is not None:
                self._hear_grammars(planner, group, part.grammars)
        self.counters["steps"] += 1
        self.counters["overlapped_steps"] += step.split
        if step.drafts:
            self.counters["speculative_drafted_tokens"] += planner.settle(step)
        examined = step.job_rows[:0]
        for index, (job_rows, tokens) in enumerate(planner.sampled(step)):
            self.counters["generated_tokens"] += len(tokens)
            special = table.append(job_rows, tokens)
            if index:
                self.counters["speculative_accepted_tokens"] += len(tokens)
                special |= np.isin(job_rows, examined)  # a packed token would overtake a detailed one
            examined = job_rows[special]
            if len(examined):
                for job_row, token in zip(examined.tolist(), tokens[special].tolist(), strict=True):
                    group, row = divmod(job_row, rows)
                    asked = step.results[group].logprobs.get(row)
                    output = Output(table.sequences[job_row].id, [token], logprobs=asked and [asked[index]])
                    self._examine(table, table.sequences[job_row], output)
                job_rows, tokens = job_rows[~special], tokens[~special]
            self._post_tokens(table, job_rows, tokens)
        planner.reclaim()
        if (answer := step.results[0].answer) is not None:
            self.commands.answered(answer)

    def take_outputs(self) -> dict[int, Outputs]:
        """What each client has not been told. Take it after every report, to keep a request's tokens in order."""
        outbox, self._outbox = self._outbox, defaultdict(Outputs)
        return outbox

    def loads(self) -> list[GroupLoad]:
        count = self.job.layout.attn_dp_size
        if self.planner:
            loads = [group.load() for group in self.planner.groups]
        else:
            loads = [GroupLoad(dp_rank=g, running=0, waiting=0, used_pages=0, cached_pages=0) for g in range(count)]
        for index, sequence in enumerate(self._held):
            loads[index % count if sequence.pinned_group is None else sequence.pinned_group].waiting += 1
        return loads

    def flush_cache(self) -> None:
        for group in self.planner.groups if self.planner else ():
            group.cache.flush()
        if self.transfers is not None:
            self.transfers.flush()

    def _assign_groups(self, planner: Planner) -> None:
        context_length = planner.capacity.context_length
        while self._held:
            self._suspects = [s for s in self._suspects if s.crashes and s.state is not State.FINISHED]
            if self._suspects and self._suspects[0].state is not State.HELD:
                return  # nothing else is admitted until this suspect has produced a token
            for sequence in self._suspects[:1] or list(self._held):
                if fault := find_length_fault(sequence, context_length):
                    self._fail(sequence, "invalid", fault)
                    continue
                wanted = sequence.sampling.max_tokens
                sequence.max_length = sequence.prompt_length + wanted if wanted else context_length
                del self._held[sequence]
                route(sequence, planner.groups, planner.capacity.page_size).enqueue(sequence)

    def _limit_queue(self, *, before_planning: bool) -> None:
        """Refuse the last in line of the requests that have never run. Those that may start at once do not count."""
        limit = self.job.settings.max_queued_requests
        if limit is None:
            return
        groups = self.planner.groups if self.planner else []
        allowed = limit + sum(len(group.free_rows) for group in groups if before_planning or group.can_admit)
        if len(self._held) + sum(len(group.waiting) for group in groups) <= allowed:
            return
        queues: list[Iterable[Sequence]] = [self._held, *(group.waiting for group in groups)]
        new = [sequence for queue in queues for sequence in queue if not sequence.admitted_at]
        places = limit + sum(len(g.free_rows) + len(g.running) + len(g.leaving) + g.fetching for g in groups)
        alone = len({sequence.submission for sequence in self.open.values()}) == 1
        for sequence in heapq.nlargest(len(new) - allowed, new, key=by_order):
            together = len(sequence.submission)
            # Trying again cannot help requests that came together, if an idle engine has no room for them either.
            if groups and together > 1 and (alone or together > places):
                self._fail(
                    sequence,
                    "too_large",
                    f"Prompts times n is {together}, which is more than this server can run and queue at once "
                    f"(--max-running-requests, the cache and --max-queued-requests {limit}). Send fewer.",
                )
            else:
                self._fail(
                    sequence, "overloaded", f"The queue is full (--max-queued-requests {limit}). Try again later."
                )

    def _hear_grammars(self, planner: Planner, group: int, report: GrammarReport) -> None:
        table, first = planner.table, group * planner.capacity.rows
        for row, message in report.errors.items():
            if table.live[first + row]:
                self._fail(table.sequences[first + row], "grammar", message)
        for row in report.late:
            if table.live[first + row]:
                self.counters["late_grammar_masks"] += 1
                planner.groups[group].set_back(table.sequences[first + row])

    def _examine(self, table: RowTable, sequence: Sequence, output: Output) -> None:
        """The slow path of a new token: the first since admission, one with log-probabilities, or a possible end."""
        token, job_row, sampling = output.token_ids[0], sequence.job_row, sequence.sampling
        if token == NAN_TOKEN:
            cause = "The model's logits held a NaN."
            logger.error("A request failed on DP group %d. %s", sequence.group, cause)
            self._fail(sequence, "internal", cause)
            return
        sequence.crashes = 0
        table.detailed[job_row] = sampling.logprobs is not None or sequence.routing is not None
        if sequence.routing is not None:
            output.routed_experts = sequence.routing.take(sequence.max_length - int(table.remaining[job_row]) - 1)
        if sequence.weight_version != self.weight_version:  # an update admits every request again
            output.weight_version = sequence.weight_version = self.weight_version
        if not sequence.answered:
            output.cached_tokens = sequence.cached_tokens or 0
            output.prompt_logprobs = sequence.prompt_logprobs if sequence.scores_prompt else None
            output.timing = sequence.admitted_at - sequence.queued_at, time.monotonic() - sequence.admitted_at
            sequence.answered = True
            self.counters["prompt_tokens"] += sequence.prompt_length
            self.counters["cached_tokens"] += output.cached_tokens
        if token in sequence.stop_token_ids:
            self._finish(sequence, output, "stop")
        elif not table.remaining[job_row]:
            self._finish(sequence, output, "length")
        else:
            self._outbox[sequence.client].detailed.append(output)
            if self.transfers is not None and self.planner is not None:
                self.planner.groups[sequence.group].vouch(sequence)

    def _post_tokens(self, table: RowTable, job_rows: Indices, tokens: Tokens) -> None:
        if not len(job_rows):
            return
        clients, ids = table.client[job_rows], table.request_id[job_rows]
        several = (clients != clients[0]).any()
        for client in np.bincount(clients).nonzero()[0].tolist() if several else [int(clients[0])]:
            own = clients == client if several else slice(None)
            self._outbox[client].plain_ids += ids[own].tobytes()
            self._outbox[client].plain_tokens += tokens[own].tobytes()

    def _fail(self, sequence: Sequence, failure: Failure, message: str) -> None:
        self._finish(sequence, Output(sequence.id, [], failure=failure, message=message), "error")

    def _finish(self, sequence: Sequence, output: Output, reason: FinishReason) -> None:
        output.finish_reason = reason
        self._outbox[sequence.client].detailed.append(output)
        del self.open[sequence.client, sequence.id]
        if sequence.state is State.HELD:
            del self._held[sequence]
            sequence.state = State.FINISHED
        else:
            assert self.planner is not None
            self.planner.groups[sequence.group].finish(sequence, verified=reason != "error")
