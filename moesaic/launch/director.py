"""Decides when workers start, restart and stop. It runs inside rank 0's supervisor."""

import errno
import logging
import socket
import time
from enum import Enum, auto

import zmq

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job
from moesaic.launch.diagnosis import diagnose, name_ranks
from moesaic.launch.job_secret import SHARE_IT
from moesaic.protocol import control
from moesaic.protocol.control import SCHEDULER, End, FromDirector, ToDirector
from moesaic.protocol.transport import Hub, Watch

logger = logging.getLogger(__name__)

RESTART_WINDOW_SECONDS = 3600


class Phase(Enum):
    GATHERING = auto()
    LOADING = auto()
    SERVING = auto()
    HALTING = auto()


class Director:
    def __init__(self, job: Job, address: str, secret: str, folder: str, one_node: bool) -> None:
        try:
            self.hub: Hub[FromDirector, ToDirector] = Hub(address, ToDirector, secret)
        except zmq.ZMQError as error:
            way_out = "Choose another port" if error.errno == errno.EADDRINUSE else "Name rank 0's own host"
            raise ConfigError(f"Rank 0 cannot listen: {error}. {way_out} in --dist-init-addr or MASTER_ADDR.") from None
        self._watch = Watch(self.hub.socket)
        self.store_listener: socket.socket | None = None  # rank 0's worker serves the store on it
        self.scheduler_bind, self._store_address = f"ipc://{folder}/workers", folder
        if not one_node:
            host = address.removeprefix("tcp://").rpartition(":")[0]
            self.store_listener = socket.create_server((host, 0), backlog=4096)
            self.scheduler_bind = f"tcp://{host}:*"
            self._store_address = f"tcp://{host}:{self.store_listener.getsockname()[1]}"
        self.ready_note = ""
        self.outcome: End | None = None

        self._settings, self._world_size = job.settings, job.layout.world_size
        self._members: dict[bytes, control.Join] = {}
        self._heard: dict[bytes, float] = {}
        self._checkpoints: dict[bytes, str] = {}
        self._halted: dict[bytes, control.Halted] = {}
        self._worker_address = ""
        self._phase, self._since = Phase.GATHERING, time.monotonic()
        self._down_since = 0.0
        self._epoch = 0
        self._overdue = ""
        self._restarts: list[float] = []
        self._has_served = self._draining = False

    def listen(self) -> None:
        if self._watch.look() and self._phase is Phase.GATHERING:
            logger.warning("Turned away a peer without the job's secret. %s", SHARE_IT)
        for name, message in self.hub.pending():
            self._heard[name] = time.monotonic()
            self._hear(name, message)

    def keep_time(self) -> None:
        self.listen()
        settings, now = self._settings, time.monotonic()
        heartbeat = control.Heartbeat(ready=self._phase is Phase.SERVING and not self._draining)
        for name in self._members:
            if not self.hub.send(name, heartbeat):
                self._end(f"The supervisor of {self._describe([name])} is gone.")
        waited = now - self._since
        silent = self._silent_for(settings.watchdog_timeout)
        if now - self._heard.get(SCHEDULER, now) > settings.watchdog_timeout + settings.dist_timeout:
            self._end("The scheduler has stopped answering.")
        if self._phase is Phase.GATHERING:
            missing = set(range(self._world_size)).difference(self._hosts())
            if missing and 0 not in missing and waited > settings.dist_timeout:
                self._end(self._describe_missing(missing))
            elif lost := [name for name in silent if now - self._heard[name] > settings.dist_timeout]:
                self._end(f"Nothing has been heard from {self._describe(lost)} for {settings.dist_timeout:g} s.")
        elif self._phase is Phase.HALTING:
            if waited > settings.dist_timeout:
                lost = [name for name in self._members if name not in self._halted]
                self._end(f"Gave up on {self._describe(lost)} after {settings.dist_timeout:g} s (--dist-timeout).")
        elif silent:
            self._halt(f"Nothing has been heard from {self._describe(silent)} for {settings.watchdog_timeout:g} s.")
        elif self._phase is Phase.LOADING and waited > settings.load_timeout:
            self._halt(f"Loading has made no progress for {settings.load_timeout:g} s (--load-timeout).")

    def _silent_for(self, seconds: float) -> list[bytes]:
        since = time.monotonic() - seconds
        return [name for name, member in self._members.items() if 0 not in member.ranks and self._heard[name] < since]

    def _hear(self, name: bytes, message: ToDirector) -> None:
        match message:
            case control.Join():
                self._members[name] = message
                if 0 in message.ranks:
                    self._enter(Phase.GATHERING)  # the others' time runs from now
            case control.Prepared():
                self._checkpoints[name] = message.checkpoint
            case control.Listening():
                self._worker_address = message.worker_address
            case control.Progress() if message.epoch == self._epoch and self._phase is Phase.LOADING:
                self._enter(Phase.LOADING)  # --load-timeout runs from now
            case control.Serving() if message.epoch == self._epoch and self._phase is Phase.LOADING:
                self._enter(Phase.SERVING)
                self._has_served = True
                seconds = self._since - self._down_since
                logger.info(f"Recovered in {seconds:.1f} s." if self._epoch else f"Ready{self.ready_note}.")
            case control.Stalled() if message.epoch == self._epoch and self._phase is not Phase.HALTING:
                overdue = f"A step took more than {self._settings.watchdog_timeout:g} s (--watchdog-timeout)."
                if silent := self._silent_for(self._settings.watchdog_timeout / 2):  # a cut link stalls a step first
                    overdue += f" Nothing has been heard from {self._describe(silent)}."
                self._halt(overdue if name == SCHEDULER else "")
            case control.Halted():
                self._halted[name] = message
                if len(self._halted) == len(self._members):
                    self._restart_or_end()
            case control.Drain() if self._phase is not Phase.SERVING:
                self._end(None)
            case control.Drain() if not self._draining:
                self._draining = True
                self.hub.send_to_all(self._members, message)
            case End():
                self.outcome = self.outcome or message
        if self._phase is Phase.GATHERING:
            self._gather()

    def _gather(self) -> None:
        leader = next((name for name, member in self._members.items() if 0 in member.ranks), None)
        if leader is None:
            return
        facts, checkpoint = self._members[leader].facts, self._checkpoints.get(leader)
        for name, member in self._members.items():
            if key := next((key for key in facts if member.facts.get(key) != facts[key]), None):
                theirs = f"{member.facts.get(key)} for {self._describe([name])}"
                self._end(f"{key} is {facts[key]} for rank 0, but {theirs}. Make all nodes agree.", is_user_error=True)
            elif checkpoint and self._checkpoints.get(name, checkpoint) != checkpoint:
                self._end(
                    f"The checkpoint of {self._describe([name])} is not rank 0's. Copy it again.", is_user_error=True
                )
        if len(self._hosts()) < sum(len(member.ranks) for member in self._members.values()):
            self._end("Two nodes claim the same ranks. Give each a --node-rank of its own.", is_user_error=True)
        everyone = len(self._hosts()) == self._world_size and len(self._checkpoints) == len(self._members)
        if everyone and self._worker_address and not self.outcome:
            self._start()

    def _start(self) -> None:
        self._enter(Phase.LOADING)
        self._heard = dict.fromkeys(self._heard, self._since)
        self.hub.send_to_all(self._members, control.Start(self._epoch, self._worker_address, self._store_address))

    def _halt(self, overdue: str) -> None:
        was_serving = self._phase is Phase.SERVING
        self._enter(Phase.HALTING)
        self._down_since = self._since if was_serving else self._down_since
        self._overdue, self._halted = overdue, {}
        if overdue:
            logger.warning("%s Stopping the workers.", overdue)
        self.hub.send_to_all([SCHEDULER, *self._members], control.Halt(self._epoch))

    def _restart_or_end(self) -> None:
        workers = [worker for halted in self._halted.values() for worker in halted.workers]
        end, traceback = diagnose(workers, self._hosts(), self._overdue)
        if traceback:
            logger.error("%s", traceback.rstrip())
        now, limit = time.monotonic(), self._settings.max_restarts
        self._restarts = [then for then in self._restarts if now - then < RESTART_WINDOW_SECONDS]
        if not self._has_served or self._draining or not limit:
            self._end(end.error, is_user_error=end.is_user_error)
        elif len(self._restarts) >= limit:
            self._end(f"{end.error} The workers have restarted {limit} time(s) within an hour (--max-restarts).")
        else:
            self._restarts.append(now)
            logger.error("%s", end.error)
            logger.warning("Restarting the workers (%d of %d).", len(self._restarts), limit)
            self._epoch += 1
            self._start()

    def _enter(self, phase: Phase) -> None:
        self._phase, self._since = phase, time.monotonic()

    def _end(self, error: str | None, *, is_user_error: bool = False) -> None:
        self.outcome = self.outcome or End(error, is_user_error)

    def dismiss_scheduler(self, end: End) -> None:
        self.hub.send(SCHEDULER, end)

    def close(self, end: End) -> None:
        self.listen()
        self.hub.send_to_all(self._members, end)
        self._watch.close()
        self.hub.close()

    def _hosts(self) -> dict[int, str]:
        return {rank: member.host for member in self._members.values() for rank in member.ranks}

    def _describe(self, names: list[bytes]) -> str:
        members = [self._members[name] for name in names]
        hosts = ", ".join(sorted({member.host for member in members}))
        return f"{name_ranks(rank for member in members for rank in member.ranks)} on {hosts}"

    def _describe_missing(self, missing: set[int]) -> str:
        size = max((member.local_size for member in self._members.values()), default=1)
        nodes = name_ranks({rank // size for rank in missing}).replace("rank", "node")
        advice = f"Check that they started and can reach {self.hub.address}."
        if self._watch.refused:
            advice += f" A peer without the job's secret was turned away. {SHARE_IT}"
        waited = f"{self._settings.dist_timeout:g} s (--dist-timeout)"
        return f"No word from {name_ranks(missing)} ({nodes}) in {waited}. {advice}"
