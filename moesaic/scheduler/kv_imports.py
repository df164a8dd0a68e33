"""A decode job's end of hand-overs. It does no I/O. Whatever goes wrong, the request is left to be computed here."""

import functools
import itertools
import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from moesaic.config.settings import Settings
from moesaic.protocol.copies import CopyDone, RemoteRead
from moesaic.protocol.handover import (
    Facts,
    Offer,
    Ping,
    Pong,
    Release,
    Released,
    Summary,
    ToDecode,
    ToPrefill,
    Want,
    disagreement,
)
from moesaic.protocol.steps import pack, unpack
from moesaic.scheduler.copies import CopyQueue
from moesaic.scheduler.sequence import TOKEN_BYTES, Sequence

logger = logging.getLogger(__name__)

COUNTERS = ("remote_prefill_tokens", "remote_prefill_fallbacks", "kv_transfer_bytes", "kv_transfer_seconds")
SILENCE_SECONDS = 5.0  # after which a job is taken for dead, unless --remote-prefill-timeout is shorter
MOST_PEERS = 256
FORGET_SECONDS = 60  # after which a prefill job that only routers name is dropped, if none has
LOG_SECONDS = 10  # between lines about one prefill job's fallbacks


@dataclass(eq=False)
class Peer:
    """A prefill job, by its URL or by the HOST:PORT that a router gave."""

    name: str
    listed: bool  # by --prefill-url
    heard: float
    used: float
    fault: str | None = None  # why it cannot be reached
    pong: Pong | None = None
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)  # digests of what it has probably cached
    next_log: float = 0.0
    outbox: list[ToPrefill] = field(default_factory=list)
    imports: dict[int, "Import"] = field(default_factory=dict)
    backlog: int = 0  # the tokens of those


class Destination(NamedTuple):
    group: int
    first_page: int  # the place of `pages` in the page table
    pages: list[int]
    snapshot: int | None
    ended: Callable[[Summary | None], None]  # None if it has failed. Not called after `cancel`
    settled: Callable[[], None]  # once it has ended, and no read will write to the pages any more


@dataclass(slots=True, eq=False)
class Import:
    ticket: int
    peer: str
    sequence: Sequence
    tokens: int
    to: Destination
    deadline: float
    offered: int = 0  # pages
    reads: int = 0
    summary: Summary | None = None
    over: bool = False


class Imports:
    def __init__(self, settings: Settings, copies: CopyQueue, counters: dict[str, int | float]) -> None:
        self.facts: Facts = {}
        self.silence = min(SILENCE_SECONDS, settings.remote_prefill_timeout)
        self.clock: Callable[[], float] = time.monotonic
        now = self.clock()
        self.peers = {url: Peer(url, True, now, now) for url in settings.prefill_url or ()}
        self._settings, self._copies, self._counters, self._tickets = settings, copies, counters, itertools.count()

    @property
    def usable(self) -> int:
        return sum(peer.pong is not None and self._obstacle(peer) is None for peer in self.peers.values())

    def would_send(self, sequence: Sequence, uncached: int) -> bool:
        """No page remembers how its tokens were routed, and a request that has output was preempted here."""
        if sequence.stays_local or sequence.routing is not None or len(sequence) > sequence.prompt_length:
            return False
        if sequence.prefill_job is not None:
            return uncached > 0
        return bool(self._settings.prefill_url) and uncached >= max(self._settings.remote_prefill_min_tokens - 1, 1)

    def choose(self, sequence: Sequence, keys: list[bytes]) -> Peer | None:
        """The router's choice, or else the listed job with the least to compute before it is done with this prompt."""
        if (name := sequence.prefill_job) is None:
            peers = [peer for peer in self.peers.values() if peer.listed]
        elif name in self.peers or len(self.peers) < MOST_PEERS:
            peers = [self.peers.setdefault(name, Peer(name, False, self.clock(), 0))]
            peers[0].used = self.clock()
        else:
            self._fall_back(sequence, next(iter(self.peers.values())), f"Routers have named over {MOST_PEERS} jobs.")
            return None
        if not (usable := [peer for peer in peers if self._obstacle(peer) is None]):
            self._fall_back(sequence, peers[0], self._obstacle(peers[0]) or "")
            return None
        if len(peers) == 1:
            return peers[0]
        digests = list(itertools.accumulate(keys, lambda before, key: hash((before, key)), initial=0))[1:]

        def cost(peer: Peer) -> tuple[bool, float, float]:
            cached = sum(1 for _ in itertools.takewhile(peer.prefixes.__contains__, digests))
            queued = (peer.backlog + peer.pong.backlog) / peer.pong.groups if peer.pong else peer.backlog
            return peer.pong is None, queued + len(sequence) * (1 - cached / max(len(keys), 1)), peer.used

        best = min(usable, key=cost)
        best.used = self.clock()
        for digest in reversed(digests):  # a prefix is then forgotten from its end
            best.prefixes[digest] = None
            best.prefixes.move_to_end(digest)
        while best.pong and len(best.prefixes) > best.pong.cache_pages:
            best.prefixes.popitem(last=False)
        return best

    def start(self, peer: Peer, sequence: Sequence, length: int, tokens: int, to: Destination) -> Import:
        """Ask for the KV of the first `length` positions, of which this job lacks `tokens`."""
        one = Import(next(self._tickets), peer.name, sequence, tokens, to, self._next_deadline())
        peer.imports[one.ticket] = one
        peer.backlog += tokens
        want = Want(
            ticket=one.ticket,
            facts=self.facts,
            token_ids=bytes(sequence.tokens[: (length + 1) * TOKEN_BYTES]),
            first_page=to.first_page,
            cache_salt=sequence.cache_salt,
            priority=sequence.order[0],
            prompt_logprobs=sequence.sampling.prompt_logprobs,
            lease_seconds=self.silence,
        )
        peer.outbox.append(want)
        return one

    def cancel(self, one: Import) -> None:
        self.peers[one.peer].outbox.append(Release(one.ticket))
        self._close(one)

    def cancel_all(self) -> None:
        for one in self._open():
            self.cancel(one)

    def hear(self, name: str, message: ToDecode) -> None:
        peer = self.peers[name]
        if peer.fault is not None:
            logger.info("The prefill job %s answers.", name)
        peer.heard, peer.fault = self.clock(), None
        if isinstance(message, Pong):
            peer.pong = message
        elif (one := peer.imports.get(message.ticket)) is None:
            return
        elif isinstance(message, Offer):
            self._read(one, message)
        else:
            self._finish(one, message)

    def lose(self, peer: Peer, cause: str) -> None:
        peer.heard, peer.fault, peer.pong = self.clock(), cause, None
        peer.prefixes.clear()
        for one in list(peer.imports.values()):
            self._fail(one, cause)
        peer.outbox.clear()

    def tick(self) -> list[str]:
        """Renews the leases. Returns the jobs whose links must be closed, since they are silent or forgotten."""
        now, closing = self.clock(), []
        for peer in list(self.peers.values()):
            if not (peer.listed or peer.imports) and now > peer.used + FORGET_SECONDS:
                closing.append(self.peers.pop(peer.name).name)
            elif now > peer.heard + self.silence:
                hint = "" if peer.pong else " Check that it runs, and that both jobs have one MOESAIC_JOB_SECRET."
                self.lose(peer, peer.fault or f"It has not answered for {self.silence:g} s.{hint}")
                closing.append(peer.name)
            peer.outbox.append(Ping(list(peer.imports)))
        for one in self._open():
            if now > one.deadline:
                seconds = self._settings.remote_prefill_timeout
                self._fail(one, f"It made no progress for {seconds:g} s (--remote-prefill-timeout).")
        return closing

    def _open(self) -> list[Import]:
        return [one for peer in self.peers.values() for one in peer.imports.values()]

    def _obstacle(self, peer: Peer) -> str | None:
        if peer.pong is None:
            return peer.fault
        return disagreement(self.facts, peer.pong.facts) if peer.pong.facts else "It is loading or paused."

    def _next_deadline(self) -> float:
        return self.clock() + self._settings.remote_prefill_timeout

    def _read(self, one: Import, offer: Offer) -> None:
        theirs, summary = unpack(offer.pages).tolist(), offer.summary
        pages = list(zip(one.to.pages[one.offered :], theirs, strict=False))
        one.offered += len(theirs)
        if summary is not None and one.offered != len(one.to.pages):
            return self._fail(one, f"It offered {one.offered} pages for {len(one.to.pages)}.")
        snapshots = [one.to.snapshot or 0, summary.snapshot] if summary and summary.snapshot is not None else []
        one.summary, one.reads, one.deadline = summary, one.reads + 1, self._next_deadline()
        read = RemoteRead(offer.sources, pack(pages), pack(snapshots), self.silence)
        self._copies.send(one.to.group, read, functools.partial(self._was_read, one))

    def _was_read(self, one: Import, report: CopyDone) -> None:
        one.reads, one.deadline = one.reads - 1, self._next_deadline()
        self._counters["kv_transfer_bytes"] += report.nbytes
        self._counters["kv_transfer_seconds"] += report.seconds
        if one.over:
            if not one.reads:
                one.to.settled()
        elif report.error is not None:
            self._fail(one, report.error)
        elif one.summary is not None and not one.reads:
            self.peers[one.peer].outbox.append(Release(one.ticket))

    def _finish(self, one: Import, message: Released) -> None:
        if message.error is not None or one.summary is None or one.reads:
            return self._fail(one, message.error or "It released the pages before they were read.")
        self._counters["remote_prefill_tokens"] += one.tokens
        self._close(one)
        one.to.ended(one.summary)

    def _fail(self, one: Import, cause: str) -> None:
        self.cancel(one)
        self._fall_back(one.sequence, self.peers[one.peer], cause)
        one.to.ended(None)

    def _close(self, one: Import) -> None:
        peer, one.over = self.peers[one.peer], True
        del peer.imports[one.ticket]
        peer.backlog -= one.tokens
        if not one.reads:
            one.to.settled()

    def _fall_back(self, sequence: Sequence, peer: Peer, cause: str) -> None:
        sequence.stays_local = True
        self._counters["remote_prefill_fallbacks"] += 1
        if self.clock() >= peer.next_log:
            peer.next_log = self.clock() + LOG_SECONDS
            logger.warning("A prompt is computed here, not on the prefill job %s. %s", peer.name, cause)
