"""The real scheduler over simulated workers, whose answers depend on all that they read from their paged caches."""

import itertools
import random
import zlib
from collections import defaultdict, deque
from types import SimpleNamespace

from moesaic.config.job import Job
from moesaic.config.layout import Layout
from moesaic.config.settings import Settings
from moesaic.config.speculation import MOST_DRAFTS
from moesaic.protocol.requests import Request
from moesaic.protocol.sampling import SamplingParams, TokenLogprobs
from moesaic.protocol.steps import NAN_TOKEN, Capacity, GrammarReport, StepResult, pack, unpack
from moesaic.scheduler.scheduler import Scheduler

VOCABULARY, EOS = 50, 0
NAN_MAKER = VOCABULARY - 1  # never sampled; in a prompt, it makes its own and all later cache entries NaN
WINDOW = 3  # the latest entries, with its own, that a token also reads from its row
MISSED = -9  # stands where a late row drew nothing


def next_token(tokens, seed):
    return (zlib.crc32(bytes(tokens)) + seed) % (VOCABULARY - 1)


def expected_output(prompt, sampling, context_length):
    """What a request must produce, with no cache and no batch."""
    tokens, stops = list(prompt), {*(sampling.stop_token_ids or ()), *(() if sampling.ignore_eos else (EOS,))}
    for _ in range(sampling.max_tokens or context_length - len(prompt)):
        tokens.append(next_token(tokens, sampling.seed))
        if tokens[-1] in stops:
            return tokens[len(prompt) :], "stop"
    return tokens[len(prompt) :], "length"


class Worker:
    """One DP group. A cache entry is the digest of its whole prefix, and the salt that it was computed under.

    With `mtp` it holds the token after it too. Drafts are right or wrong at random. So are a grammar's masks late.
    With snapshots, a row's ring holds the latest entries too.
    """

    def __init__(self, dp_rank, capacity, salts, mtp):
        self.dp_rank, self.capacity, self.salts, self.mtp = dp_rank, capacity, salts, mtp
        self.rng = random.Random(dp_rank)
        self.rows, self.tokens, self.tables, self.cache = {}, {}, {}, {}
        self.barred, self.weights = set(), 0  # a number for the weights, on which every entry depends
        self.rings, self.snapshots = defaultdict(dict), {}  # where the capacity has snapshots
        self.unreported = deque()  # for each step: its result, the rows that it ran and the pages that it named

    def run(self, plan):
        group, size = plan.group, self.capacity.page_size
        for row in group.released:
            assert self.rows.pop(row).sampling.grammar
            self.barred.discard(row)
        for row in group.retried:
            self.barred.remove(row)
            self.tokens[row] = [token for token in self.tokens[row] if token != MISSED]
        for admission in group.admitted:
            assert admission.row not in self.rows or not self.rows[admission.row].sampling.grammar
            assert not any(admission.row in rows for _, rows, _ in self.unreported), "a row in flight was reused"
            assert 0 <= admission.row < self.capacity.rows
            self.rows[admission.row], self.tables[admission.row] = admission, {}
            self.tokens[admission.row] = unpack(admission.token_ids).tolist()
        for row, index, page in unpack(group.page_grants).reshape(-1, 3).tolist():
            assert 1 <= page <= self.capacity.pages and index not in self.tables[row]
            self.tables[row][index] = page
        for row, snapshot, end in unpack(group.saves).reshape(-1, 3).tolist():
            assert 0 <= snapshot < self.capacity.snapshots and end % size == 0
            self.snapshots[snapshot] = [self.rings[row].get(place) for place in self._places_before(end)]
        for row, snapshot, end in unpack(group.restores).reshape(-1, 3).tolist():
            self.rings[row] = dict(zip(self._places_before(end), self.snapshots[snapshot], strict=True))
        runs = list(zip(*(unpack(part).tolist() for part in (group.rows, group.starts, group.counts)), strict=True))
        total = sum(count for *_, count in runs)
        assert total == unpack(plan.header.group_tokens)[self.dp_rank] <= self.capacity.step_tokens
        assert len({row for row, *_ in runs}) == len(runs)
        if self.capacity.replay_tokens:
            outputs = [start + count - max(start, self.rows[row].prompt_length) for row, start, count in runs]
            assert sum(max(count - 1, 0) for count in outputs) <= self.capacity.replay_tokens

        drafts = [count - 1 if run < group.decodes else 0 for run, (*_, count) in enumerate(runs)]
        assert set(drafts) <= {0, plan.header.drafts}
        if self.mtp and plan.header.drafts:
            assert unpack(plan.header.draft_pass.group_tokens)[self.dp_rank] == sum(map(bool, drafts))

        counts, sampled, logprobs, prompt_logprobs, named = [], [], {}, {}, {}
        late = []
        for run, (row, start, count) in enumerate(runs):
            admission, tokens, table = self.rows[row], self.tokens[row], self.tables[row]
            salt, sampling = self.salts.get(admission.sampling.seed, ""), admission.sampling
            if run < group.decodes:
                assert 0 <= len(tokens) - 1 - start <= MOST_DRAFTS
                start = len(tokens) - 1
            end, known = start + count, len(tokens)
            # With speculation, a request that has reached its length may run one step more.
            assert count > 0 and end - drafts[run] <= known and end < self.capacity.context_length + bool(group.decodes)
            if sampling.grammar and end >= known and row not in self.barred and self.rng.random() < 0.3:
                self.barred.add(row)
                late.append(row)
            if row in self.barred:
                tokens.append(MISSED)
            for _ in range(self.rng.randint(1, 1 + drafts[run]) if end >= known and row not in self.barred else 0):
                tokens.append(NAN_TOKEN if NAN_MAKER in tokens else next_token(tokens, sampling.seed))
            text = tokens + [None] * (1 + drafts[run])  # for the entries of rejected drafts
            prefix = self.weights
            for position in range(end):
                # With deterministic inference, a token has other bits as output than in a prompt.
                way = self.capacity.replay_tokens and position >= admission.prompt_length
                prefix = hash((prefix, text[position] if position + 1 < len(tokens) else None, way))
                page, entry = table[position // size], (prefix, salt, self.mtp and text[position + 1])
                if self.capacity.snapshots and position > start - WINDOW:
                    (place,) = self._places_before(position + 1)[-1:]
                    assert position >= start or self.rings[row][place] == entry, "a run read a wrong window"
                    self.rings[row][place] = entry
                if position < (max(start, admission.shared_tokens) if self.capacity.snapshots else start):
                    assert self.cache[page, position % size] == entry, "a run read a wrong cache entry"
                elif row not in group.retried or self.cache[page, position % size] != entry:
                    others = [named, *(pages for *_, pages in self.unreported)]
                    assert all(pages.get(page, admission) is admission for pages in others), "a page has two owners"
                    self.cache[page, position % size] = entry
            for index in range(-(-end // size)):
                named.setdefault(table[index], admission)
            if sampling.prompt_logprobs is not None and start < admission.prompt_length - 1:
                positions = range(start, min(end, admission.prompt_length - 1))
                prompt_logprobs[row] = [TokenLogprobs(-float(position), [], []) for position in positions]
            counts.append(len(tokens) - known)
            sampled += [max(token, NAN_TOKEN) for token in tokens[known:]]
            if counts[-1] and sampling.logprobs is not None:
                logprobs[row] = [TokenLogprobs(-float(position), [], []) for position in range(known, len(tokens))]
        result = StepResult(
            step=plan.header.step,
            dp_rank=self.dp_rank,
            token_counts=pack(counts),
            token_ids=pack(sampled),
            draft_counts=pack(drafts),
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            grammars=GrammarReport(late),
        )
        self.unreported.append((result, {row for row, *_ in runs}, named))

    def _places_before(self, end):
        return [position % (WINDOW + self.capacity.ring_slack) for position in range(end - WINDOW + 1, end)]


class Cluster:
    def __init__(self, groups=1, settings=None, **capacity):
        defaults = dict(page_size=4, pages=64, rows=8, step_tokens=32, context_length=100)
        self.capacity = Capacity(**defaults | capacity)
        model = SimpleNamespace(vocab_size=VOCABULARY, eos_token_ids=(EOS,), draft_block=0)
        job = Job(
            settings=Settings(model="m", **settings or {}), model=model, layout=Layout(groups, groups), model_dir=""
        )
        self.scheduler = Scheduler(job)
        self.outputs = defaultdict(list)  # by request id
        self.steps = []
        self._ids, self._salts = itertools.count(), {}
        self.start()

    def start(self):
        job = self.scheduler.job
        mtp = job.settings.speculative_algorithm == "NEXTN"
        self.workers = [Worker(g, self.capacity, self._salts, mtp) for g in range(job.layout.attn_dp_size)]
        self.scheduler.start(self.capacity)

    def crash(self):
        self.scheduler.suspend()
        self.scheduler.blame()
        self.start()

    def request(self, prompt, *, priority=0, cache_salt="", dp_rank=None, **sampling):
        number = next(self._ids)
        self._salts[number] = cache_salt
        sampling = SamplingParams(**dict(seed=number, ignore_eos=True) | sampling)
        return Request(
            id=number,
            token_ids=pack(prompt),
            sampling=sampling,
            priority=priority,
            cache_salt=cache_salt,
            dp_rank=dp_rank,
        )

    def submit(self, prompt, **options):
        request = self.request(prompt, **options)
        self.scheduler.submit(request.id % 2, [request])
        return request

    def abort(self, request):
        self.scheduler.abort(request.id % 2, [request.id])

    def plan(self):
        while plans := self.scheduler.plan():
            self.steps.append(plans)
            for worker, plan in zip(self.workers, plans, strict=True):
                self.run(worker, plan)
            self.planned()
        self._collect()

    def run(self, worker, plan):
        worker.run(plan)

    def planned(self):
        """After each step's plans."""

    def report(self, worker):
        if worker.unreported:
            self.scheduler.report(worker.unreported.popleft()[0])
            self._collect()

    def step(self):
        self.plan()
        for worker in self.workers:
            self.report(worker)

    def finish(self):
        for _ in range(20_000):
            self.step()
            if not self.scheduler.open and not self.scheduler.planner.in_flight:
                for group in self.scheduler.planner.groups:
                    group.cache.check_idle()
                    assert not group.backlog and not group.running and not group.leaving
                return
        raise AssertionError("the scheduler makes no progress")

    def tokens(self, request):
        return [token for output in self.outputs[request.id] for token in output.token_ids]

    def cached(self, request):
        return self.outputs[request.id][0].cached_tokens

    def last(self, request):
        return self.outputs[request.id][-1]

    def _collect(self):
        for client, message in self.scheduler.take_outputs().items():
            for output in message.outputs:
                self.deliver(client, output)

    def deliver(self, client, output):
        assert client == output.id % 2
        assert not any(earlier.finish_reason for earlier in self.outputs[output.id])
        self.outputs[output.id].append(output)
