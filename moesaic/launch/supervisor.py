"""Keeps this process's workers, as the director orders. Rank 0's also keeps the director, the scheduler and the API.

A launcher ends every rank when one dies. The launcher sees only supervisors, so a job can outlive a worker.
"""

import contextlib
import functools
import gc
import importlib
import logging
import os
import secrets
import shutil
import signal
import socket
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from urllib.parse import urlsplit

import msgspec
import zmq

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job
from moesaic.launch import processes
from moesaic.launch.children import Child
from moesaic.launch.director import Director
from moesaic.launch.job_secret import SHARE_IT
from moesaic.launch.launchers import Launch
from moesaic.launch.network import choose_interface, leader_address
from moesaic.launch.prepare import checkpoint_digest, download_weights, needs_download
from moesaic.launch.probes import Probes
from moesaic.launch.rendezvous import announce_meeting, choose_meeting, find_meeting
from moesaic.protocol import control
from moesaic.protocol.control import End, FromDirector, ToDirector
from moesaic.protocol.locker import Locker
from moesaic.protocol.transport import Link, Watch

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.25
STACK_SECONDS = 1  # for a worker to dump its stack
FAREWELL_SECONDS = 3  # for the API to tell its clients, and for the director to answer an End
LOOPBACK = ("127.0.0.1", "::1", "localhost")
TURNED_AWAY = f"Rank 0 turns this node away, as it does one with another secret. {SHARE_IT}"


def _on_signals(handler: signal.Handlers | Callable[[int, FrameType | None], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _import_worker(on_gpu: bool) -> None:
    """Once for all of the workers, and for every restart. It starts no thread and does not touch the GPU."""
    gc.disable()  # collections would take a quarter of the time, and find nothing
    try:
        importlib.import_module("moesaic.worker.main")
        if on_gpu:
            with contextlib.suppress(ImportError):  # the worker will name what is missing
                importlib.import_module("moesaic.worker.startup.gpu_kernels")
                importlib.import_module("moesaic.kernels.gpu.launcher").hash_the_compiler()
        gc.freeze()  # or a child's first collection copies every page of it
    finally:
        gc.enable()


class Supervisor:
    """`folder` is private, and holds rank 0's sockets. With a `listener`, the API serves on it.

    With a `task`, the workers run that rather than serve, and the job ends when rank 0's returns.
    """

    def __init__(
        self,
        job: Job,
        launch: Launch,
        folder: str,
        listener: socket.socket | None,
        parent: int | None,
        task: processes.Task | None = None,
    ) -> None:
        self._task = task
        self._job, self._launch, self._folder, self._listener = job, launch, folder, listener
        self._parent = parent  # a process that this one must not outlive
        self._director: Director | None = None
        self._link: Link[ToDirector, FromDirector]
        self._name, self._secret = secrets.token_hex(8), ""
        self._helpers: dict[str, Child] = {}  # the scheduler, the API, the balancer, the download and the probes
        self._workers: dict[int, Child] = {}  # by rank
        self._host_files: dict[int, int] = {}  # by rank: the descriptor of the host tier's memory
        self._lockers: defaultdict[int, Locker] = defaultdict(Locker)  # by rank
        self._probes, self._ready = Probes(), False
        self._progress = 0  # of this epoch's workers, as last reported
        self._epoch = 0
        self._stalled = False
        self._awake = 0.0  # when no worker was last found frozen
        self._signals: list[int] = []
        self._draining = False
        self._give_up = float("inf")  # when to stop waiting for the director
        self._own_end: End | None = None

    def run(self, report: Callable[[End], None]) -> End:
        """`report` hears the outcome before any client or other rank does."""
        end = End("The supervisor failed.")
        try:
            self._open()
            end = self._loop()
        except KeyboardInterrupt:
            end = End()
        except ConfigError as error:
            end = End(str(error), is_user_error=True)
        except Exception as error:
            logger.exception("The supervisor failed.")
            end = End(f"The supervisor of rank {self._launch.local_ranks[0].rank} raised {error!r}.")
        finally:
            _on_signals(signal.SIG_IGN)
            try:
                report(end)
            finally:
                self._close(end)
        return end

    def _open(self) -> None:
        job, launch, timeout = self._job, self._launch, self._job.settings.dist_timeout
        if job.settings.health_port and launch.local_ranks[0].local_rank == 0 and self._task is None:
            serve = functools.partial(self._probes.serve, job.settings.host, job.settings.health_port)
            self._spawn_helper("probe server", serve)
        if launch.leads:
            _on_signals(signal.default_int_handler)  # its own name may take a while to resolve
            address, self._secret = choose_meeting(launch, self._folder, timeout)
        else:
            _on_signals(signal.SIG_DFL)  # a handler would not run while native code waits for rank 0
            address, self._secret = find_meeting(launch, timeout)
        _on_signals(lambda number, _: self._signals.append(number))
        if needs_download(job):
            self._spawn_helper(
                "download", functools.partial(download_weights, job, launch.local_ranks[0].local_rank == 0)
            )
        if launch.leads:
            address = self._lead(address)
            announce_meeting(launch, address, self._secret, timeout)
        _import_worker(on_gpu=job.settings.device != "cpu" and os.path.exists("/dev/nvidiactl"))
        if launch.leads:  # only now, so that it has torch for its dumps
            fronts = processes.front_address(self._folder)
            self._spawn_helper("balancer", functools.partial(processes.balancer, job, fronts))
        self._link = Link(address, self._name.encode(), FromDirector, self._secret)
        ranks, local_size = [this_rank.rank for this_rank in launch.local_ranks], launch.local_ranks[0].local_size
        self._link.send(control.Join(ranks, local_size, socket.gethostname(), processes.shared_facts(job)))
        if "download" not in self._helpers:
            self._report_prepared()
        self._give_up = time.monotonic() + timeout

    def _lead(self, address: str) -> str:
        job, fronts = self._job, processes.front_address(self._folder)
        director = self._director = Director(job, address, self._secret, self._folder, self._launch.one_node)
        arguments = (job, fronts, director.scheduler_bind, director.hub.address, self._secret, self._probes)
        if self._listener:
            host, port = self._listener.getsockname()[:2]
            scheme = "https" if job.settings.ssl_certfile else "http"
            director.ready_note = f" at {scheme}://{f'[{host}]' if ':' in host else host}:{port}"
            self._spawn_helper("API", functools.partial(processes.api, job, fronts, self._listener), signal.SIGINT)
            self._listener.close()
        self._spawn_helper("scheduler", functools.partial(processes.scheduler, *arguments))
        return director.hub.address

    def _loop(self) -> End:
        director, link = self._director, self._link
        watch = Watch(link.socket)
        next_tick, answered = 0.0, False
        while True:
            poller = zmq.Poller()
            children = [*self._helpers.values(), *(() if self._stalled else self._workers.values())]
            for source in (link.socket, *([director.hub.socket] if director else []), *(c.sentinel for c in children)):
                poller.register(source, zmq.POLLIN)
            poller.poll(int(TICK_SECONDS * 1000))
            # It goes on trying, since a proxy in front of a rank 0 that has yet to start hangs up in the same way.
            if watch.look() and not answered:
                logger.warning(TURNED_AWAY)
            while link.poll(0):
                answered = True
                if isinstance(order := link.receive(), End):
                    return order
                self._obey(order)
            self._check_children()
            self._check_signals()
            if director:
                director.listen()
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + TICK_SECONDS / 2
                self._tick()
            if director and director.outcome:
                return director.outcome
            if answered and watch.hung_up:
                return self._own_end or End("Rank 0's supervisor is gone.")
            if not director and time.monotonic() > self._give_up:
                if watch.refused and not answered:
                    return self._own_end or End(TURNED_AWAY, is_user_error=True)
                return self._own_end or End("Rank 0 does not answer (--dist-timeout). Check its log and its address.")

    def _obey(self, order: FromDirector) -> None:
        settings = self._job.settings
        if self._own_end is None:
            self._give_up = time.monotonic() + settings.watchdog_timeout + settings.dist_timeout
        match order:
            case control.Heartbeat():
                self._ready = order.ready
            case control.Start():
                self._start_workers(order)
            case control.Halt():
                self._link.send(control.Halted(self._halt_workers()))
            case control.Drain() if api := self._helpers.get("API"):
                logger.info("Finishing the open requests. Ctrl-C ends them now.")
                api.send_signal(signal.SIGTERM)
            case control.Drain() if self._director:
                self._request_end(End())

    def _start_workers(self, start: control.Start) -> None:
        self._epoch, self._stalled, self._awake = start.epoch, False, time.monotonic()
        choose_interface(self._one_node_address() if self._launch.one_node else processes.store_endpoint(start)[0])
        with contextlib.suppress(OSError):  # compilers need it, and a cleaner may have taken it
            os.makedirs(tempfile.gettempdir(), 0o700, exist_ok=True)
        listener = self._director.store_listener if self._director else None
        for this_rank in self._launch.local_ranks:
            arguments = self._job, this_rank, start, self._secret, self._name, self._host_file(this_rank.rank)
            body = functools.partial(processes.worker, *arguments, self._lockers[this_rank.rank], listener, self._task)
            self._workers[this_rank.rank] = Child(f"rank {this_rank.rank}", body, self._job.settings.log_level)

    def _host_file(self, rank: int) -> str | None:
        """A path by which any worker on this machine can open it."""
        if not self._job.settings.enable_hierarchical_cache:
            return None
        if rank not in self._host_files:
            self._host_files[rank] = os.memfd_create(f"moesaic-kv-{self._name}-{rank}")
        return f"/proc/{os.getpid()}/fd/{self._host_files[rank]}"

    def _one_node_address(self) -> str:
        """Loopback, unless a trainer or another job may have to reach the workers from another machine."""
        settings, host = self._job.settings, self._job.settings.host
        if host in LOOPBACK and any(urlsplit(url).hostname not in LOOPBACK for url in settings.prefill_url or ()):
            return leader_address(None, 0)
        if host in LOOPBACK or not (self._job.update_dir or settings.disaggregation_mode):
            return "127.0.0.1"
        return leader_address(None if host == "0.0.0.0" or ":" in host else host, 0)

    def _halt_workers(self) -> list[control.ExitReport]:
        workers, self._workers = self._workers, {}
        found = {rank: worker.exit_report() for rank, worker in workers.items()}
        alive = [worker for rank, worker in workers.items() if found[rank].state in ("running", "stopped")]
        for worker in alive:
            worker.ask_for_stack()
        deadline = time.monotonic() + STACK_SECONDS
        for worker in alive:
            worker.wait_for_stack(deadline)
        for worker in workers.values():
            worker.kill()
        exit_reports = [msgspec.structs.replace(found[rank], rank=rank, place=w.place()) for rank, w in workers.items()]
        for worker in workers.values():
            worker.close()
        return exit_reports

    def _check_children(self) -> None:
        codes = {rank: worker.exit_code for rank, worker in self._workers.items()}  # once, since they can change
        if self._task and codes.get(0) == 0:
            self._stalled = True
            self._request_end(End())
        elif any(code is not None for code in codes.values()):
            self._report_stall()
        for name, helper in list(self._helpers.items()):
            if helper.exit_code is None:
                continue
            del self._helpers[name]
            if helper.exit_code == 0 and name == "download":
                self._report_prepared()
            elif helper.exit_code == 0:
                self._request_end(End())
            elif (exit_report := helper.exit_report()).state == "refused":
                self._request_end(End(exit_report.cause, is_user_error=True))
            else:
                self._request_end(
                    End(f"The {name} on {socket.gethostname()} {exit_report.cause}\n{exit_report.traceback}".strip())
                )
            helper.close()

    def _check_signals(self) -> None:
        while self._signals:
            if self._signals.pop() == signal.SIGTERM and not self._draining:
                self._draining = True
                self._link.send(control.Drain())
            else:
                self._request_end(End())

    def _tick(self) -> None:
        self._link.send(control.Heartbeat())
        settings = self._job.settings
        silences = {name: self._helpers[name].silence() for name in ("API", "balancer") if name in self._helpers}
        self._probes.report(settings.watchdog_timeout - max(silences.values(), default=0), self._ready)
        for name, seconds in silences.items():
            if seconds > settings.watchdog_timeout + settings.dist_timeout:
                self._request_end(End(f"The {name} has stopped answering."))
        if (progress := sum(worker.progress for worker in self._workers.values())) != self._progress:
            self._progress = progress
            self._link.send(control.Progress(self._epoch))
        if self._parent is not None and os.getppid() != self._parent:
            self._request_end(End(f"The process that started rank {self._launch.local_ranks[0].rank} is gone."))
        # With no step in flight, no deadline would show a frozen worker.
        if not any(worker.stopped for worker in self._workers.values()):
            self._awake = time.monotonic()
        elif time.monotonic() - self._awake > settings.watchdog_timeout:
            self._report_stall()
        if self._director:
            self._director.keep_time()

    def _report_prepared(self) -> None:
        self._link.send(control.Prepared("" if self._launch.one_node else checkpoint_digest(self._job)))

    def _report_stall(self) -> None:
        if not self._stalled:
            self._stalled = True
            self._link.send(control.Stalled(self._epoch))

    def _request_end(self, end: End) -> None:
        if self._own_end is None:
            self._own_end, self._give_up = end, time.monotonic() + 2 * FAREWELL_SECONDS
            self._link.send(end)

    def _spawn_helper(self, name: str, body: Callable[[], None], orphan_signal: int = signal.SIGKILL) -> None:
        self._helpers[name] = Child(name, body, self._job.settings.log_level, orphan_signal)

    def _close(self, end: End) -> None:
        """Clients hear first and the other ranks last, since a launcher kills this rank once one of those exits."""
        if self._director:
            self._director.dismiss_scheduler(end)
        for worker in self._workers.values():
            worker.kill()
        if scheduler := self._helpers.get("scheduler"):
            scheduler.wait(1)
        if api := self._helpers.get("API"):
            api.wait(0.2)
            api.send_signal(signal.SIGINT)
            api.wait(FAREWELL_SECONDS)
        for child in (*self._helpers.values(), *self._workers.values()):
            child.close()
        if self._director:
            if self._job.update_dir:
                shutil.rmtree(self._job.update_dir, ignore_errors=True)
            self._director.close(end)
