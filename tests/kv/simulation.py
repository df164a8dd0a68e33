"""Simulated jobs whose KV travels. Copies and messages are late at random, and a run checks every entry it reads."""

import itertools
from collections import deque

import msgspec

from moesaic.protocol.copies import CopyDone, CopyOrder, Fence, HostCopy, KvSource, RemoteRead
from moesaic.protocol.steps import unpack
from moesaic.scheduler.kv_exports import CLIENT, Exports
from tests.scheduler.simulation import Cluster

URL = "http://prefill"


def pairs(packed):
    return unpack(packed).reshape(-1, 2).tolist()


class Store:
    """Host memory, in the form of a worker's cache."""

    def __init__(self):
        self.cache, self.snapshots = {}, {}


class CopyingCluster(Cluster):
    """`agents` has every worker that any job has had, by name."""

    def __init__(self, rng, agents, **options):
        self.rng, self.agents, self.now, self.weights = rng, agents, 0.0, 0
        self.hosts, self._files, self.exports = {}, itertools.count(), None
        self.blocks = set()  # what a router that follows the events takes to be cached
        super().__init__(**options)

    @property
    def transfers(self):
        return self.scheduler.transfers

    def start(self):
        groups = range(self.scheduler.job.layout.attn_dp_size)
        for group in groups:
            if group not in self.hosts or self.rng.random() < 0.2:  # its node was replaced
                self.hosts[group], self.transfers.host_memory[group] = Store(), [str(next(self._files))]
        super().start()
        if self.exports is None:
            self.exports = Exports(self.scheduler)
            self.exports.clock = lambda: self.now
            if self.transfers.imports:
                self.transfers.imports.clock = self.exports.clock
                self.transfers.imports.peers[URL].heard = 0
        self.local, self.remote = [deque() for _ in groups], [[] for _ in groups]
        self.exports.sources = [[KvSource(str(len(self.agents) + group), b"", None, [])] for group in groups]
        self.agents.update({str(len(self.agents) + group): self.workers[group] for group in groups})
        self._tell_weights()

    def crash(self):
        for group, orders in enumerate(self.local):  # these were under way
            for order in orders:
                if isinstance(order.copy, HostCopy) and order.copy.to_host:
                    self._move(Store(), self.hosts[group], order.copy, flipped=True)
        for worker in self.workers:
            worker.cache, worker.snapshots = {}, {}
        self.exports.workers_lost()
        super().crash()

    def update_weights(self, weights):
        while self.scheduler.planner.in_flight:
            for worker in self.workers:
                self.report(worker)
        self.weights = weights
        self._tell_weights()
        self.scheduler.flush_cache()
        self.scheduler.retract()

    def run(self, worker, plan):
        """The step waits for its loads, and so for the copies before them. Their reports come later."""
        orders = self.local[worker.dp_rank]
        orders += plan.group.loads
        for place, order in enumerate(list(orders)) if plan.group.loads else ():
            self._copy_locally(worker, order.copy)
            orders[place] = CopyOrder(order.id, Fence())
        worker.run(plan)

    def planned(self):
        self.exports.advance()
        self._send_copies()

    def plan(self):
        for sequence in self.scheduler.open.values():
            self._salts[sequence.sampling.seed] = sequence.cache_salt
        super().plan()
        self._send_copies()
        self._follow_events()

    def deliver(self, client, output):
        self.exports.hear_output(output) if client == CLIENT else super().deliver(client, output)

    def copy(self, failures=0.0):
        """Each group may finish its oldest host copy or fence, and any read."""
        for group, worker in enumerate(self.workers):
            if self.local[group] and self.rng.random() < 0.7:
                order = self.local[group].popleft()
                self._copy_locally(worker, order.copy)
                self.transfers.copies.report(CopyDone(order.id))
            if (reads := self.remote[group]) and self.rng.random() < 0.7:
                order, fails = reads.pop(self.rng.randrange(len(reads))), self.rng.random() < failures
                self._move(Store() if fails else self.agents[order.copy.sources[0].agent], worker, order.copy)
                self.transfers.copies.report(CopyDone(order.id, "The link is cut." if fails else None))

    @property
    def idle(self):
        return not (self.scheduler.open or self.scheduler.planner.in_flight or self.transfers.copies or self.exports)

    def check_idle(self):
        self.plan()
        for group in self.scheduler.planner.groups:
            assert not (group.fetching or group.arrived or group.lent_pages)
            assert (
                len(set(group.free_rows)) == len(group.free_rows) == min(self.capacity.rows, self.capacity.step_tokens)
            )
        caches = [(group.index, "GPU", group.cache) for group in self.scheduler.planner.groups]
        caches += [(group, "CPU", host.cache) for group, host in self.transfers.hosts.items()]
        announced = {(*place, node.block_hash) for *place, cache in caches for node in cache.nodes() if node.block_hash}
        assert self.blocks == announced
        for *_, cache in caches:
            cache.check_idle()

    def _tell_weights(self):
        for worker in self.workers:
            worker.weights = self.weights
        self.exports.facts = {"The weights": str(self.weights)}
        if self.transfers.imports:
            self.transfers.imports.facts = self.exports.facts

    def _send_copies(self):
        for group, order in self.transfers.copies.take():
            (self.remote if isinstance(order.copy, RemoteRead) else self.local)[group].append(order)

    def _copy_locally(self, worker, copy):
        if isinstance(copy, HostCopy):
            host = self.hosts[worker.dp_rank]
            self._move(*((worker, host) if copy.to_host else (host, worker)), copy, flipped=copy.to_host)

    def _move(self, source, target, copy, flipped=False):
        for to, origin in (pair[::-1] if flipped else pair for pair in pairs(copy.pages)):
            for slot in range(self.capacity.page_size):
                target.cache[to, slot] = source.cache.get((origin, slot))
        for to, origin in (pair[::-1] if flipped else pair for pair in pairs(copy.snapshots)):
            target.snapshots[to] = source.snapshots.get(origin)

    def _follow_events(self):
        for group, log in enumerate(self.transfers.events):
            for event in log.take():
                named = {(group, event.get("medium"), each) for each in event.get("block_hashes", ())}
                if event["type"] == "BlockStored":
                    parent = event["parent_block_hash"]
                    assert not named & self.blocks and (not parent or (group, event["medium"], parent) in self.blocks)
                    self.blocks |= named
                elif event["type"] == "BlockRemoved":
                    assert named <= self.blocks
                    self.blocks -= named
                else:
                    self.blocks = {block for block in self.blocks if block[0] != group}


class Wire:
    """Between a decode job and a prefill job. It keeps each direction's order, and loses what a closed link held."""

    def __init__(self, decode, prefill):
        self.decode, self.prefill, self.imports = decode, prefill, decode.transfers.imports
        self._links = itertools.count()
        self._name, self._out, self._back = b"first", deque(), deque()

    def carry(self, count):
        peer, exports = self.imports.peers[URL], self.prefill.exports
        self._out += [(self._name, message) for message in peer.outbox]
        self._back += exports.outbox
        peer.outbox.clear()
        exports.outbox.clear()
        for _ in range(min(count, len(self._out))):
            exports.hear(*self._out.popleft())
        for _ in range(min(count, len(self._back))):
            name, message = self._back.popleft()
            if name == self._name:
                self.imports.hear(URL, msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=type(message)))

    def tick(self, decode_seconds, prefill_seconds):
        """The two clocks need not agree."""
        self.decode.now += decode_seconds
        self.prefill.now += prefill_seconds
        self.prefill.exports.tick()
        if self.imports.tick():
            self._name = str(next(self._links)).encode()
