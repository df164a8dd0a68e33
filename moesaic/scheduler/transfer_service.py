"""The part of the scheduler's loop that talks to other jobs, and to routers that follow the cache."""

import hashlib
import re
from typing import Any

import msgspec
import zmq

from moesaic import __version__
from moesaic.config.kv_events import read_kv_events_config
from moesaic.protocol.handover import Facts
from moesaic.protocol.steps import WorkerReady
from moesaic.protocol.weights import FIRST_VERSION
from moesaic.scheduler.event_publisher import EventPublisher
from moesaic.scheduler.job_links import PrefillLinks, listen_for_decode_jobs
from moesaic.scheduler.kv_exports import Exports
from moesaic.scheduler.rollouts import RolloutController
from moesaic.scheduler.scheduler import Scheduler
from moesaic.scheduler.transfers import Transfers


class TransferService:
    def __init__(
        self, scheduler: Scheduler, transfers: Transfers, rollouts: RolloutController, secret: str, poller: zmq.Poller
    ) -> None:
        settings, secret = scheduler.job.settings, f"KV transfers {secret}"
        self._scheduler, self._transfers, self._rollouts = scheduler, transfers, rollouts
        self._format: Facts = {}  # empty while there are no workers
        self.exports = Exports(scheduler)
        self._hub = listen_for_decode_jobs(settings, secret) if settings.exports_kv else None
        self.bootstrap_port = int(self._hub.address.rpartition(":")[2]) if self._hub else None
        self._links = PrefillLinks(transfers.imports, secret, poller) if transfers.imports else None
        self._publishers: list[EventPublisher] = []
        if config := read_kv_events_config(settings.kv_events_config):
            context: zmq.Context[Any] = zmq.Context()
            self._publishers = [EventPublisher(context, config, group) for group in range(len(transfers.events))]
        self._replays = {each.replay: each for each in self._publishers if each.replay}
        for socket in (*self._replays, *([self._hub.socket] if self._hub else [])):
            poller.register(socket, zmq.POLLIN)

    @property
    def gauges(self) -> dict[str, float]:
        planner, hosts, gauges = self._scheduler.planner, self._transfers.hosts.values(), {}
        page_size = planner.capacity.page_size if planner else 0
        if hosts:
            gauges["host_cache_tokens"] = sum(host.cache.used for host in hosts) * page_size
            gauges["host_cache_capacity_tokens"] = sum(host.cache.pages for host in hosts) * page_size
        if self._hub:
            gauges["kv_export_held_tokens"] = self.exports.held_pages * page_size
        if imports := self._transfers.imports:
            gauges["usable_prefill_jobs"] = imports.usable
        return dict(gauges)

    def adopt(self, groups: list[list[WorkerReady]]) -> None:
        """Before the scheduler starts with these workers."""
        job, first = self._scheduler.job, groups[0][0]
        self._transfers.host_memory = [[worker.kv.host_memory for worker in group] for group in groups]
        self.exports.sources = [[worker.kv.source for worker in group if worker.kv.source] for group in groups]
        self._format = {
            "Moesaic's version": __version__,
            "The drafter with a KV cache": "NEXTN" if job.model.mtp else "DSPARK" if job.model.runs_dspark else "none",
            "The digest of config.json": hashlib.sha256(msgspec.json.encode(job.model)).hexdigest()[:12],
            "--page-size": str(first.capacity.page_size),
            "--enable-deterministic-inference": str(job.settings.enable_deterministic_inference),
            "The KV cache's format": first.kv.format,
        }

    def workers_lost(self) -> None:
        self._format = {}
        self.exports.workers_lost()

    def receive(self, readable: dict[Any, int]) -> None:
        """Comes after the workers' messages, which may have changed the weights, and before any plan."""
        facts = self._format and self._format | self._weights()
        self.exports.facts = {} if self._rollouts.paused else facts
        if self._transfers.imports and self._links:
            self._transfers.imports.facts = facts
            self._links.receive(readable)
        if self._hub and self._hub.socket in readable:
            for peer, message in self._hub.pending():
                self.exports.hear(peer, message)
        for socket in self._replays.keys() & readable.keys():
            self._replays[socket].answer_replay()

    def send(self) -> None:
        if self._links:
            self._links.send()
        if self._hub:
            for peer, message in self.exports.outbox:
                self._hub.send(peer, message)
            self.exports.outbox.clear()
        for publisher, log in zip(self._publishers, self._transfers.events, strict=True):
            if events := log.take():
                publisher.publish(events)

    def tick(self) -> None:
        self.exports.tick()
        if self._links:
            self._links.tick()

    def _weights(self) -> Facts:
        """A version that a trainer named is taken at its word, since each job writes a broadcast to its own files."""
        version, stamp = self._scheduler.weight_version, self._rollouts.stamps.get(0)
        named = version != FIRST_VERSION and not re.fullmatch(r"update-\d+", version)
        digest = "" if named or stamp is None else stamp.samples[:12]
        return {"The weights' version": version, "The digest of the weights": digest}
