"""The scheduler's process: one loop over its sockets, which sleeps only when no message waits."""

import gc
import logging
import time

import zmq

from moesaic.config.job import Job
from moesaic.protocol.commands import Answer
from moesaic.protocol.control import (
    SCHEDULER,
    Blame,
    End,
    FromDirector,
    Halt,
    Heartbeat,
    Listen,
    Listening,
    Serving,
    Stalled,
    ToDirector,
    worker_epoch,
)
from moesaic.protocol.copies import CopyDone
from moesaic.protocol.experts import ExpertCall, Task, balancer_address
from moesaic.protocol.requests import (
    Abort,
    Call,
    Fatal,
    FromScheduler,
    RankInfo,
    Reply,
    Status,
    Submit,
    ToScheduler,
)
from moesaic.protocol.steps import FromWorker, Resume, StepResult, ToWorker, WorkerLoading, WorkerReady
from moesaic.protocol.transport import Hub, Link
from moesaic.protocol.weights import RolloutCall
from moesaic.scheduler import kv_exports
from moesaic.scheduler.experts import EplbController
from moesaic.scheduler.rollouts import RolloutController
from moesaic.scheduler.scheduler import Scheduler
from moesaic.scheduler.transfer_service import TransferService

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.5
MESSAGES_PER_TURN = 256  # from front ends, so that a flood of them cannot hold up the steps


class Service:
    def __init__(
        self,
        job: Job,
        front_address: str,
        worker_address: str,
        director_address: str,
        secret: str,
        peer_secret: str = "",
    ) -> None:
        """`secret` admits this job's processes, and `peer_secret` other jobs."""
        self._job = job
        self._scheduler = Scheduler(job)
        self._fronts: Hub[FromScheduler, ToScheduler] = Hub(front_address, ToScheduler)
        self._workers: Hub[ToWorker, FromWorker] = Hub(worker_address, FromWorker, secret)
        self._director: Link[ToDirector, FromDirector] = Link(director_address, SCHEDULER, FromDirector, secret)
        self._balancer: Link[Task, Answer] = Link(balancer_address(front_address), SCHEDULER, Answer)
        self._experts = EplbController(job, self._scheduler.commands, self._balancer.send)
        self._rollouts = RolloutController(self._scheduler)
        self._poller = zmq.Poller()
        self._transfers, self._kv = self._scheduler.transfers, None
        if self._transfers is not None:
            self._kv = TransferService(self._scheduler, self._transfers, self._rollouts, peer_secret, self._poller)
        self._clients: dict[bytes, int] = {}
        self._client_names: list[bytes] = []
        self._epoch = 0
        self._ready: dict[bytes, WorkerReady] = {}  # this epoch's workers, by name
        self._group_names: list[list[bytes]] = []
        self._status = Status(ready=False)
        self._deadline: float | None = None  # for the oldest step in flight
        self._next_tick = 0.0
        self._checked_steps: int | float = 0

    def run(self) -> None:
        poller = self._poller
        for end in (self._director, self._workers, self._fronts, self._balancer):
            poller.register(end.socket, zmq.POLLIN)
        self._director.send(Listening(self._workers.address))
        # A full collection would walk every cached page while all ranks wait. Only a restart leaves cycles behind.
        gc.disable()
        while True:
            readable = dict(poller.poll(int(TICK_SECONDS * 1000)))
            # A Halt is sent before the next epoch's workers start, and must be read before their messages.
            if self._director.socket in readable and not self._obey(self._director.receive()):
                return
            if self._workers.socket in readable:
                self._hear_workers()
            if self._fronts.socket in readable:
                self._hear_fronts()
            if self._balancer.socket in readable:
                self._experts.hear_balancer(self._balancer.receive())
            if self._kv is not None:
                self._kv.receive(readable)
            if time.monotonic() > self._next_tick:
                self._tick()
            self._send_plans()
            self._send_outputs()
            if self._kv is not None:
                self._send_copies()
                self._kv.send()
            if not readable:
                self._check_idle()

    def _tick(self) -> None:
        now = time.monotonic()
        self._next_tick = now + TICK_SECONDS / 2
        self._director.send(Heartbeat())
        grace = self._job.settings.load_timeout if self._rollouts.has_slow_command else 0
        # A result that waits unread means that this process was slow, not the workers.
        if self._deadline is not None and now > self._deadline + grace and not self._workers.poll(0):
            self._director.send(Stalled(self._epoch))
            self._deadline = None
        if self._kv is not None and self._transfers is not None:
            self._kv.tick()
            oldest, limit = self._transfers.copies.oldest, self._job.settings.watchdog_timeout + grace
            if oldest is not None and now > oldest + limit and not self._workers.poll(0):
                self._director.send(Stalled(self._epoch))

    def _obey(self, order: FromDirector) -> bool:
        if isinstance(order, Halt):
            self._rollouts.workers_lost()
            if self._kv is not None:
                self._kv.workers_lost()
            self._scheduler.suspend()
            gc.collect()
            self._epoch, self._ready, self._deadline = order.epoch + 1, {}, None
            self._status.ready = False
            self._broadcast(self._current_status())
        elif isinstance(order, Blame):
            self._scheduler.blame()
        elif isinstance(order, Listen):
            self._workers.bind(order.address)
            self._director.send(Listening(self._workers.address))
        elif isinstance(order, End):
            self._hear_fronts()
            self._broadcast(Fatal(order.error or "The server is shutting down."))
            self._fronts.close()
            return False
        return True

    def _hear_workers(self) -> None:
        """Read until a step is complete, so that the next one is planned at once."""
        scheduler = self._scheduler
        steps = scheduler.counters["steps"]
        for name, message in self._workers.pending():
            if isinstance(message, StepResult):
                if name in self._ready:
                    scheduler.report(message)
                    if scheduler.counters["steps"] != steps:
                        self._deadline = None
                        self._arm_watchdog()
                        return
            elif isinstance(message, CopyDone):
                if self._transfers is not None and worker_epoch(name) == self._epoch:
                    self._transfers.copies.report(message)
            elif isinstance(message, WorkerLoading):
                stamp = self._rollouts.stamps.get(message.rank)
                host_tier = self._transfers.host_tier_size if self._transfers else None
                self._workers.send(name, Resume(self._experts.table, self._rollouts.files, stamp, host_tier))
            elif worker_epoch(name) == self._epoch:
                self._ready[name] = message
                if len(self._ready) == self._job.layout.world_size:
                    self._start()

    def _start(self) -> None:
        layout = self._job.layout
        names = sorted(self._ready, key=lambda name: self._ready[name].rank)
        workers = [self._ready[name] for name in names]
        capacity = workers[0].capacity
        for worker in workers:
            if worker.capacity != capacity:
                raise RuntimeError(f"Rank {worker.rank} has {worker.capacity}, but rank 0 has {capacity}.")
        self._group_names = [[names[rank] for rank in layout.group_ranks(g)] for g in range(layout.attn_dp_size)]
        if self._kv is not None:
            self._kv.adopt([[self._ready[name] for name in group] for group in self._group_names])
        self._scheduler.start(capacity)
        self._experts.adopt(workers[0].placement, workers[0].nodes)
        self._rollouts.stamps = {worker.rank: worker.stamp for worker in workers}
        ranks = [RankInfo(worker.rank, worker.host, worker.pid) for worker in workers]
        self._status = Status(ready=True, capacity=capacity, backends=workers[0].backends, ranks=ranks)
        logger.info(
            "Each DP group caches %d tokens in pages of %d, runs up to %d requests and %d tokens a step, "
            "and takes a context of %d.",
            capacity.pages * capacity.page_size,
            capacity.page_size,
            min(capacity.rows, capacity.step_tokens),
            capacity.step_tokens,
            capacity.context_length,
        )
        if capacity.host_pages:
            logger.info("Each has a host cache of %d tokens.", capacity.host_pages * capacity.page_size)
        self._director.send(Serving(self._epoch))
        self._broadcast(self._current_status())

    def _hear_fronts(self) -> None:
        for _, (name, message) in zip(range(MESSAGES_PER_TURN), self._fronts.pending(), strict=False):
            if name not in self._clients:
                self._clients[name] = len(self._client_names)
                self._client_names.append(name)
            match message:
                case Submit():
                    self._scheduler.submit(self._clients[name], message.requests)
                case Abort():
                    self._scheduler.abort(self._clients[name], message.ids)
                case Call():
                    self._take_call(name, message)

    def _take_call(self, front: bytes, call: Call) -> None:
        def reply(answer: Answer) -> None:
            self._fronts.send(front, Reply(call.id, self._current_status(), answer.error, answer.result))

        if isinstance(call.action, ExpertCall):
            self._experts.call(call.action, reply)
            return
        if isinstance(call.action, RolloutCall):
            self._rollouts.call(call.action, reply)
            return
        if not isinstance(call.action, str):
            self._scheduler.commands.send(call.action, reply)
            return
        if call.action == "flush_cache":
            self._scheduler.flush_cache()
        reply(Answer())

    def _send_plans(self) -> None:
        while plans := self._scheduler.plan():
            for names, plan in zip(self._group_names, plans, strict=True):
                self._workers.send_to_all(names, plan)
            if any(plans[0].header.group_tokens):
                self._experts.stepped()
            self._arm_watchdog()
            if self._kv is not None:
                self._kv.exports.advance()
                self._send_copies()

    def _send_copies(self) -> None:
        for group, order in self._transfers.copies.take() if self._transfers else ():
            self._workers.send_to_all(self._group_names[group], order)

    def _send_outputs(self) -> None:
        scheduler = self._scheduler
        for client, outputs in scheduler.take_outputs().items():
            if client == kv_exports.CLIENT and self._kv is not None:
                for output in outputs.detailed:
                    self._kv.exports.hear_output(output)
            elif not self._fronts.send(self._client_names[client], outputs):
                scheduler.abort(client, [request for owner, request in scheduler.open if owner == client])

    def _arm_watchdog(self) -> None:
        if self._deadline is None and self._scheduler.planner and self._scheduler.planner.in_flight:
            self._deadline = time.monotonic() + self._job.settings.watchdog_timeout

    def _check_idle(self) -> None:
        planner, steps = self._scheduler.planner, self._scheduler.counters["steps"]
        lent = self._kv and self._transfers and (len(self._kv.exports) or len(self._transfers.copies))
        if planner and not (planner.in_flight or self._scheduler.open or lent) and steps != self._checked_steps:
            self._checked_steps = steps
            for group in planner.groups:
                group.cache.check_idle()
            for host in self._transfers.hosts.values() if self._transfers else ():
                host.cache.check_idle()

    def _current_status(self) -> Status:
        self._status.loads, self._status.counters = (
            self._scheduler.loads(),
            self._experts.counters | self._scheduler.counters,
        )
        self._status.gauges = self._experts.gauges | (self._kv.gauges if self._kv else {})
        self._status.bootstrap_port = self._kv.bootstrap_port if self._kv else None
        self._status.paused, self._status.weight_version = self._rollouts.paused, self._scheduler.weight_version
        return self._status

    def _broadcast(self, message: Status | Fatal) -> None:
        self._fronts.send_to_all(self._client_names, message)
