"""A DP group whose KV travels. It copies prefixes to the host tier, and fetches them from there or from a prefill job.

A request that fetches has its row and its pages, but no step names it. It then starts as after a prefix hit.
One with much left to compute need not wait for the host: its first step loads the pages, layer by layer.
"""

import functools
import time
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from moesaic.arithmetic import ceil_div
from moesaic.protocol.copies import CopyDone, CopyOrder
from moesaic.protocol.graphs import Chunk, choose_graph
from moesaic.protocol.handover import Summary
from moesaic.protocol.requests import GroupLoad
from moesaic.protocol.steps import Capacity, GroupPlan
from moesaic.scheduler.cache_events import CacheEvents
from moesaic.scheduler.copies import CopyQueue
from moesaic.scheduler.group import Group
from moesaic.scheduler.host_tier import HostTier
from moesaic.scheduler.kv_imports import Destination, Import, Imports
from moesaic.scheduler.prefix_cache import Lease, Node
from moesaic.scheduler.rows import RowTable
from moesaic.scheduler.sequence import Sequence, State

LOADED_PER_COMPUTED = 16  # the tokens that come from the host in the time that a step takes for one, with a margin


class Sources(NamedTuple):
    copies: CopyQueue
    host: HostTier | None
    imports: Imports | None
    events: CacheEvents | None
    counters: dict[str, int | float]


@dataclass(slots=True, eq=False)
class Fetch:
    sequence: Sequence
    row: int
    lease: Lease
    keys: list[bytes]
    tokens: int  # that the request will not have to run
    shared_tokens: int  # see `Admission`
    cached_tokens: int  # those that no job computed for it
    host_tokens: int
    parts: int = 0  # under way: the host's, the prefill job's, or both
    remote: Import | None = None
    prompt_logprobs: list[bytes] = field(default_factory=list)
    followers: list[Sequence] = field(default_factory=list)  # have the same prompt, and wait to share these pages


class FetchingGroup(Group):
    def __init__(self, index: int, capacity: Capacity, table: RowTable, share_prefixes: bool, sources: Sources) -> None:
        super().__init__(index, capacity, table, share_prefixes)
        self._queue, self._host, self._imports, self._events, self._counters = sources
        self._capacity = capacity
        self._overlappable: dict[Sequence, int] = {}  # each with the order that loads its pages
        self._loads: list[CopyOrder] = []  # for the next plan
        self._fetches: dict[Sequence, Fetch] = {}  # a follower has its leader's
        self._stays: Sequence | None = None  # the head of the queue, if it had nothing to fetch

    @property
    def can_admit(self) -> bool:
        return bool(self.arrived) or super().can_admit

    def load(self) -> GroupLoad:
        load = super().load()
        load.waiting += self.fetching
        return load

    def expected_hit(self, keys: list[bytes]) -> int:
        stored = self._host.cache.resumable(self._host.match(keys)) if self._host else 0
        return max(super().expected_hit(keys), stored * self._page_size)

    def advance_fetches(self, budget: int) -> list[Chunk]:
        chunks = []
        for sequence in [one for one in self.arrived if self._fetches[one].tokens == len(one) - 1][:budget]:
            self._start_fetched(sequence)
            self._share(sequence, len(sequence))
            self._start_decoding(sequence, len(sequence))
            chunks.append(Chunk(sequence.job_row, len(sequence) - 1, 1))
        while super().can_admit and self.waiting[0] is not self._stays and self._fetch(self.waiting[0]):
            pass
        return chunks

    def plan(self, rows: bytes, starts: bytes, counts: bytes, decodes: int) -> GroupPlan:
        plan, loads, self._loads = super().plan(rows, starts, counts, decodes), self._loads, []
        return replace(plan, loads=loads) if loads else plan

    def vouch(self, sequence: Sequence) -> None:
        if not sequence.vouched and self._share_prefixes:
            sequence.vouched, nodes = True, sequence.lease.nodes
            self.cache.share(sequence.lease, [node.key for node in nodes], verified=True)
            self._publish(sequence)

    def finish(self, sequence: Sequence, *, verified: bool) -> None:
        if sequence.state is State.FETCHING:
            self._give_up(sequence)
            sequence.state = State.FINISHED
        else:
            super().finish(sequence, verified=verified)

    def retract(self, reported: int) -> None:
        for fetch in dict.fromkeys(self._fetches.values()):
            self._give_up(fetch.sequence)
            self.enqueue(fetch.sequence)
        super().retract(reported)

    def _admit(self) -> Sequence | None:
        if self.arrived:
            return self._start_fetched(next(iter(self.arrived)))
        while (sequence := self._start_overlapped()) is None and self.can_admit and self._fetch(self.waiting[0]):
            pass
        return sequence or super()._admit()

    def _start_overlapped(self) -> Sequence | None:
        """A load that is already on its way goes on beside other requests' steps."""
        for sequence, number in list(self._overlappable.items()):
            del self._overlappable[sequence]
            if (order := self._queue.claim(number)) is not None:
                self._loads.append(order)
                self._counters["host_cache_overlapped_tokens"] += self._fetches[sequence].host_tokens
                return self._start_fetched(sequence)
        return None

    def _hides_load(self, fetch: Fetch) -> bool:
        """Whether the request's first step lasts as long as its load, and can wait for it between layers.

        A graph cannot, and a snapshot is needed before the first layer.
        """
        tokens = min(len(fetch.sequence) - fetch.tokens, self._capacity.step_tokens)
        bucket, _ = choose_graph(self._capacity, [tokens], [Chunk(0, fetch.tokens, tokens)])
        return tokens * LOADED_PER_COMPUTED >= fetch.host_tokens and not (bucket or self.cache.snapshots)

    def _keep_prefix(self, sequence: Sequence) -> None:
        super()._keep_prefix(sequence)
        if len(sequence) > sequence.admitted_length:
            self._publish(sequence)

    def _publish(self, sequence: Sequence) -> None:
        """Tell routers of a request's verified pages, and write them through to the host tier."""
        lease, events = sequence.lease, None if sequence.cache_salt else self._events
        # Another request's NaN may have had some of them withdrawn.
        if not (nodes := list(takewhile(attrgetter("linked"), lease.nodes))):
            return
        if events:
            events.stored("GPU", nodes)
        if self._host is None:
            return
        found = {depth: self.settled_snapshot(lease, depth) for depth in self.cache.snapshot_depths(nodes)}
        depths = [depth for depth, number in found.items() if number is not None]
        # Other prompts branch off at the first, and a conversation goes on from the last.
        snapshots = {depth: found[depth] or 0 for depth in depths[:1] + depths[-1:]}
        pages = len(lease.pages)

        def stored(prefix: list[Node]) -> None:
            unpin()
            self.lent_pages -= pages
            self.release(lease)
            if events:
                events.stored("CPU", prefix)

        if (copied := self._host.store(nodes, snapshots, stored)) is not None:
            unpin = self.cache.pin_snapshots(list(snapshots.values()))
            lease.holders += 1
            self.lent_pages += pages
            self._counters["host_cache_stored_tokens"] += copied * self._page_size

    def _fetch(self, sequence: Sequence) -> bool:
        """Take the head of the queue, if somewhere else has more of its KV than the device does."""
        size, keys, self._stays = self._page_size, sequence.reusable_keys(self._page_size), sequence
        prefix, stored = self.cache.match(keys), self._host.match(keys) if self._host else []
        on_device = self.cache.resumable(prefix)
        cached = max(on_device, self._host.cache.resumable(stored) if self._host else 0)
        # A prefill job leaves the last token, for its logits. A snapshot exists only at a page's end.
        handed = len(sequence) - 1 - (len(sequence) - 1) % (size if self.cache.snapshots else 1)
        remote = self._imports is not None and self._imports.would_send(sequence, handed - cached * size)
        if not remote and cached == on_device:
            return False
        if len(keys) > on_device and self._follow(sequence, keys):
            return True
        spare = len(self.running) + self.fetching
        if (lease := self.cache.lease(prefix.copy(), ceil_div(len(sequence), size), spare)) is None:
            self.out_of_pages, self._stays = True, None
            return False
        peer = self._imports.choose(sequence, keys) if remote and self._imports else None
        tokens, stored = (handed, stored) if peer else (cached * size, stored[:cached])
        snapshot = self._copies.reserve(lease, tokens // size) if tokens > on_device * size else None
        if tokens == on_device * size or (self.cache.snapshots and snapshot is None):
            self.cache.release(lease)
            return False

        filled = max(len(prefix), len(stored))
        host_tokens = max(len(stored) - len(prefix), 0) * size if peer else tokens - on_device * size
        shared = max(tokens, filled * size)
        fetch = Fetch(sequence, self.free_rows.pop(), lease, keys, tokens, shared, cached * size, host_tokens)
        self._wait_for(fetch, sequence)
        if self._host and host_tokens:
            fetch.parts, lease.holders = fetch.parts + 1, lease.holders + 1
            loaded = functools.partial(self._loaded, fetch)
            order = self._host.load(stored, len(prefix), lease.pages, None if peer else snapshot, loaded)
            if not peer and self._hides_load(fetch):
                self._overlappable[sequence] = order
        if self._imports and peer:
            fetch.parts, lease.holders = fetch.parts + 1, lease.holders + 1
            pages = lease.pages[filled : ceil_div(tokens, size)]
            ended, settled = functools.partial(self._imported, fetch), functools.partial(self.release, lease)
            where = Destination(self.index, filled, pages, snapshot, ended, settled)
            fetch.remote = self._imports.start(peer, sequence, tokens, tokens - min(filled * size, tokens), where)
        return True

    def _follow(self, sequence: Sequence, keys: list[bytes]) -> bool:
        last = slice(len(keys) - 1, len(keys))
        for fetch in self._fetches.values() if self._share_prefixes else ():
            if fetch.keys[last] == keys[last] and fetch.keys[: len(keys)] == keys:
                fetch.followers.append(sequence)
                self._wait_for(fetch, sequence)
                return True
        return False

    def _wait_for(self, fetch: Fetch, sequence: Sequence) -> None:
        self.dequeue(sequence)
        sequence.state, self._stays = State.FETCHING, None
        sequence.admitted_at = sequence.admitted_at or time.monotonic()
        self._fetches[sequence] = fetch
        self.fetching = len(self._fetches)

    def _loaded(self, fetch: Fetch, report: CopyDone) -> None:
        self.release(fetch.lease)
        if report.error is None:  # or the workers are gone, and this group with them
            self._part_done(fetch)

    def _imported(self, fetch: Fetch, summary: Summary | None) -> None:
        fetch.remote = None
        if summary is None:
            self._give_up(fetch.sequence)
            self.enqueue(fetch.sequence)
            return
        fetch.cached_tokens = max(fetch.cached_tokens, summary.cached_tokens)
        fetch.prompt_logprobs = summary.prompt_logprobs
        self._part_done(fetch)

    def _part_done(self, fetch: Fetch) -> None:
        fetch.parts -= 1
        if not fetch.parts and self._fetches.get(fetch.sequence) is fetch:
            self.arrived[fetch.sequence] = None

    def _start_fetched(self, sequence: Sequence) -> Sequence:
        fetch = self._end(sequence)
        snapshot = fetch.lease.snapshot[1] if fetch.lease.snapshot else None
        if sequence.cached_tokens is None:
            sequence.cached_tokens = fetch.cached_tokens
        self._start(sequence, fetch.row, fetch.lease, fetch.tokens, fetch.shared_tokens, snapshot)
        self._share(sequence, fetch.tokens)
        sequence.prompt_logprobs = fetch.prompt_logprobs
        if fetch.host_tokens:
            self._counters["host_cache_hit_tokens"] += fetch.host_tokens
        return sequence

    def _give_up(self, sequence: Sequence) -> None:
        """The pages stay held for as long as a copy may write to them."""
        fetch = self._end(sequence)
        if fetch.sequence is not sequence:
            fetch.followers.remove(sequence)
            return
        if self._imports and fetch.remote:
            self._imports.cancel(fetch.remote)
            fetch.remote = None
        self.free_rows.append(fetch.row)
        self.release(fetch.lease)

    def _end(self, sequence: Sequence) -> Fetch:
        fetch = self._fetches.pop(sequence)
        self.arrived.pop(sequence, None)
        self._overlappable.pop(sequence, None)
        for follower in fetch.followers if fetch.sequence is sequence else ():
            del self._fetches[follower]
            self.enqueue(follower)
        self.fetching, self._stays = len(self._fetches), None
        return fetch
