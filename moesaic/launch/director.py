"""Decides when workers start, restart and stop. It runs inside rank 0's supervisor."""

import errno
import logging
import os
import socket
import tempfile
import time
from enum import Enum, auto

import zmq

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job
from moesaic.launch.diagnosis import diagnose
from moesaic.launch.job_secret import SHARE_IT
from moesaic.launch.roster import Member, Roster, describe
from moesaic.protocol import control
from moesaic.protocol.control import SCHEDULER, End, FromDirector, ToDirector
from moesaic.protocol.transport import Hub, Watch

logger = logging.getLogger(__name__)

RESTART_WINDOW_SECONDS = 3600
# The wait after a restart that failed. It doubles with each further one.
FIRST_BACK_OFF_SECONDS, LONGEST_BACK_OFF_SECONDS = 1, 60
CONTEST_SECONDS = 3  # for a node to show that it lives, when another claims its ranks
STORE_BYTES = 1 << 20  # more than the workers write to their store


class Phase(Enum):
    GATHERING = auto()
    LOADING = auto()
    SERVING = auto()
    HALTING = auto()
    WAITING = auto()  # between two epochs: for the back-off, or for a lost node


def back_off(failed_restarts: int) -> float:
    if not failed_restarts:
        return 0
    return min(FIRST_BACK_OFF_SECONDS << failed_restarts - 1, LONGEST_BACK_OFF_SECONDS)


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
            self._meet_over_tcp(address.removeprefix("tcp://").rpartition(":")[0])
        self.ready_note = ""
        self.outcome: End | None = None

        self._settings, self._roster = job.settings, Roster(job.layout.world_size)
        self._scheduler_heard = float("inf")
        self._worker_address, self._update_dir = "", job.update_dir
        self._phase, self._since = Phase.GATHERING, time.monotonic()
        self._down_since = self._start_at = self._lost_at = 0.0
        self._epoch = 0
        self._overdue = self._loss = ""  # why this epoch ends, if not by a worker's own failure
        self._restarts: list[float] = []
        self._failed_restarts = 0  # in a row
        self._has_served = self._draining = self._node_was_silent = False

    def listen(self) -> None:
        if self._watch.look() and self._phase in (Phase.GATHERING, Phase.WAITING):
            logger.warning("Turned away a peer without the job's secret. %s", SHARE_IT)
        for name, message in self.hub.pending():
            if name == SCHEDULER:
                self._scheduler_heard = time.monotonic()
            elif member := self._roster.members.get(name):
                member.heard = time.monotonic()
            elif self._phase is not Phase.GATHERING:
                self._hear_outsider(name, message)
                continue
            self._hear(name, message)

    def keep_time(self) -> None:
        self.listen()
        settings, roster, now = self._settings, self._roster, time.monotonic()
        heartbeat = control.Heartbeat(ready=self._phase is Phase.SERVING and not self._draining)
        for name in list(roster.members):
            if not self.hub.send(name, heartbeat):
                self._lose(name)
        for name, applicant in list(roster.applicants.items()):
            if self.hub.send(name, control.Heartbeat()):
                self._consider(name, applicant)
            else:
                del roster.applicants[name]
        if now - self._scheduler_heard > settings.watchdog_timeout + settings.dist_timeout:
            self._end("The scheduler has stopped answering.")
        waited, silent = time.monotonic() - self._since, roster.silent_for(settings.watchdog_timeout)
        if self._phase is Phase.GATHERING:
            if roster.missing and roster.leader and waited > settings.dist_timeout:
                self._end(self._describe_missing())
            elif lost := [member for member in silent if now - member.heard > settings.dist_timeout]:
                self._end(f"Nothing has been heard from {describe(lost)} for {settings.dist_timeout:g} s.")
        elif self._phase is Phase.HALTING:
            if waited > settings.dist_timeout:
                lost = [member for member in roster.members.values() if member.halted is None]
                self._end(f"Gave up on {describe(lost)} after {settings.dist_timeout:g} s (--dist-timeout).")
        elif self._phase is Phase.WAITING:
            # A node that has joined may take longer, to download the weights.
            coming = [one for one in roster.applicants.values() if now - one.heard < settings.watchdog_timeout]
            if roster.missing and not coming and now - self._lost_at > settings.dist_timeout:
                self._end(f"{self._loss} {self._describe_missing()}")
            self._start_again()
        elif silent:
            self._halt(f"Nothing has been heard from {describe(silent)} for {settings.watchdog_timeout:g} s.")
        elif self._phase is Phase.LOADING and waited > settings.load_timeout:
            self._halt(f"Loading has made no progress for {settings.load_timeout:g} s (--load-timeout).")
        elif self._phase is Phase.LOADING and self._socket_is_gone:
            self._halt(f"The job's temporary folder, {self._store_address}, was cleaned while the workers started.")

    def _hear(self, name: bytes, message: ToDirector) -> None:
        members = self._roster.members
        match message:
            case control.Join():
                members[name] = Member(message)
                if 0 in message.ranks:
                    self._enter(Phase.GATHERING)  # the others' time runs from now
            case control.Prepared() if name in members:
                members[name].checkpoint = message.checkpoint
            case control.Listening():
                self._worker_address = message.worker_address
            case control.Progress() if message.epoch == self._epoch and self._phase is Phase.LOADING:
                self._enter(Phase.LOADING)  # --load-timeout runs from now
            case control.Serving() if message.epoch == self._epoch and self._phase is Phase.LOADING:
                self._enter(Phase.SERVING)
                self._has_served, self._failed_restarts = True, 0
                seconds = self._since - self._down_since
                logger.info(f"Recovered in {seconds:.1f} s." if self._epoch else f"Ready{self.ready_note}.")
            case control.Stalled() if message.epoch == self._epoch and self._has_workers:
                overdue = f"A step took more than {self._settings.watchdog_timeout:g} s (--watchdog-timeout)."
                # A cut link stalls a step first.
                if silent := self._roster.silent_for(self._settings.watchdog_timeout / 2):
                    overdue += f" Nothing has been heard from {describe(silent)}."
                self._halt(overdue if name == SCHEDULER else "")
            case control.Halted():
                members[name].halted = message.workers
                self._finish_halt()
            case control.Drain() if self._phase is not Phase.SERVING:
                self._end(None)
            case control.Drain() if not self._draining:
                self._draining = True
                self.hub.send_to_all(members, message)
            case End():
                self.outcome = self.outcome or message
        if self._phase is Phase.GATHERING:
            self._gather()

    def _hear_outsider(self, name: bytes, message: ToDirector) -> None:
        """Nothing that it says can end the job."""
        applicants = self._roster.applicants
        if isinstance(message, control.Join):
            applicants[name] = Member(message)
        elif name not in applicants:
            self.hub.send(name, End("The job has given this node up, or has replaced it."))
        elif isinstance(message, End | control.Drain):
            del applicants[name]
            self.hub.send(name, message if isinstance(message, End) else End())
        else:
            applicants[name].heard = time.monotonic()
            if isinstance(message, control.Prepared):
                applicants[name].checkpoint = message.checkpoint

    def _consider(self, name: bytes, applicant: Member) -> None:
        """A machine that vanishes closes no connection, so its replacement may be the first news of the loss."""
        roster, contested = self._roster, applicant.joined + CONTEST_SECONDS
        holder, refusal = roster.holder(applicant.join.ranks), roster.disagreement(applicant)
        if holder is not None and (roster.members[holder].heard > contested or not self._replaces_nodes):
            refusal = f"The job already has {describe([roster.members[holder]])}. Check --node-rank."
        if refusal:
            logger.warning("Turned away a node on %s. %s", applicant.join.host, refusal)
            self.hub.send(name, End(refusal, is_user_error=True))
            del roster.applicants[name]
        elif holder is not None:
            if time.monotonic() - roster.members[holder].heard > CONTEST_SECONDS:
                self._lose(holder)
        elif applicant.checkpoint is not None:
            logger.info("The job has %s again.", describe([applicant]))
            applicant.halted = []
            roster.members[name] = roster.applicants.pop(name)

    def _lose(self, name: bytes) -> None:
        loss = f"The supervisor of {describe([self._roster.members[name]])} is gone."
        if not self._replaces_nodes:
            return self._end(loss)
        del self._roster.members[name]
        if self._has_workers:
            self._halt("")
        self._loss, self._lost_at = loss, time.monotonic()
        logger.warning(
            "Waiting up to %g s (--dist-timeout) for %s to join again.",
            *(self._settings.dist_timeout, self._roster.name_missing()),
        )
        self._finish_halt()

    @property
    def _replaces_nodes(self) -> bool:
        """A launcher ends all ranks when it loses one, and never starts one again."""
        return self._settings.nnodes > 1 and self._settings.max_restarts > 0 and self._has_served and not self._draining

    @property
    def _has_workers(self) -> bool:
        return self._phase in (Phase.LOADING, Phase.SERVING)

    def _gather(self) -> None:
        roster = self._roster
        if roster.leader is None:
            return
        for member in roster.members.values():
            if disagreement := roster.disagreement(member):
                self._end(disagreement, is_user_error=True)
        if roster.has_duplicates:
            self._end("Two nodes claim the same ranks. Give each a --node-rank of its own.", is_user_error=True)
        prepared = all(member.checkpoint is not None for member in roster.members.values())
        if prepared and not roster.missing and self._worker_address and not self.outcome:
            self._start()

    def _start(self) -> None:
        self._enter(Phase.LOADING)
        for member in self._roster.members.values():
            member.heard = self._since
        start = control.Start(self._epoch, self._worker_address, self._store_address, self._update_dir)
        self.hub.send_to_all(self._roster.members, start)

    def _halt(self, overdue: str) -> None:
        was_serving = self._phase is Phase.SERVING
        self._enter(Phase.HALTING)
        self._down_since = self._since if was_serving else self._down_since
        self._failed_restarts += not was_serving
        self._overdue, self._loss = overdue, ""
        self._node_was_silent = bool(self._roster.silent_for(self._settings.watchdog_timeout / 2))
        for member in self._roster.members.values():
            member.halted = None
        if overdue:
            logger.warning("%s Stopping the workers.", overdue)
        self.hub.send_to_all([SCHEDULER, *self._roster.members], control.Halt(self._epoch))

    def _finish_halt(self) -> None:
        """Once every supervisor has reported: restart, or end."""
        reports = [member.halted for member in self._roster.members.values()]
        if self._phase is not Phase.HALTING or None in reports:
            return
        workers = [worker for report in reports for worker in report or ()]
        end, traceback = (End(self._loss), "") if self._loss else diagnose(workers, self._roster.hosts, self._overdue)
        if traceback:
            logger.error("%s", traceback.rstrip())
        now, limit = time.monotonic(), self._settings.max_restarts
        self._restarts = [then for then in self._restarts if now - then < RESTART_WINDOW_SECONDS]
        if not self._has_served or self._draining or not limit or any(worker.final for worker in workers):
            self._end(end.error, is_user_error=end.is_user_error)
        elif len(self._restarts) >= limit:
            self._end(f"{end.error} The workers have restarted {limit} time(s) within an hour (--max-restarts).")
        else:
            self._restarts.append(now)
            if not (self._loss or self._node_was_silent or any(worker.external for worker in workers)):
                self.hub.send(SCHEDULER, control.Blame())
            seconds = back_off(self._failed_restarts)
            logger.error("%s", end.error)
            when = f" in {seconds:g} s" if seconds else ""
            logger.warning("Restarting the workers (%d of %d)%s.", len(self._restarts), limit, when)
            self._epoch += 1
            self._enter(Phase.WAITING)
            self._start_at = now + seconds
            self._start_again()

    def _start_again(self) -> None:
        if self.outcome or self._roster.missing or time.monotonic() < self._start_at:
            return
        if self.store_listener is None and (fault := self._folder_fault()):
            logger.warning(
                "The job's temporary folder, %s, %s. The workers will connect over loopback TCP instead.",
                *(self._store_address, fault),
            )
            self._meet_over_tcp("127.0.0.1")
            self._worker_address = ""
            self.hub.send(SCHEDULER, control.Listen(self.scheduler_bind))
        if self._worker_address:
            self._start()

    def _meet_over_tcp(self, host: str) -> None:
        self.store_listener = socket.create_server((host, 0), backlog=4096)
        self.scheduler_bind = f"tcp://{host}:*"
        self._store_address = f"tcp://{host}:{self.store_listener.getsockname()[1]}"

    @property
    def _socket_is_gone(self) -> bool:
        return self.store_listener is None and not os.path.exists(self.scheduler_bind.removeprefix("ipc://"))

    def _folder_fault(self) -> str | None:
        if self._socket_is_gone:
            return "has been cleaned"
        try:
            with tempfile.TemporaryFile(dir=self._store_address) as trial:
                trial.write(bytes(STORE_BYTES))
        except OSError as error:
            return f"cannot be written ({error.strerror})"
        return None

    def _enter(self, phase: Phase) -> None:
        self._phase, self._since = phase, time.monotonic()

    def _end(self, error: str | None, *, is_user_error: bool = False) -> None:
        self.outcome = self.outcome or End(error, is_user_error)

    def dismiss_scheduler(self, end: End) -> None:
        self.hub.send(SCHEDULER, end)

    def close(self, end: End) -> None:
        self.listen()
        self.hub.send_to_all([*self._roster.members, *self._roster.applicants], end)
        self._watch.close()
        self.hub.close()

    def _describe_missing(self) -> str:
        advice = f"Check that they started and can reach {self.hub.address}."
        if self._watch.refused:
            advice += f" A peer without the job's secret was turned away. {SHARE_IT}"
        waited = f"{self._settings.dist_timeout:g} s (--dist-timeout)"
        return f"No word from {self._roster.name_missing()} in {waited}. {advice}"
