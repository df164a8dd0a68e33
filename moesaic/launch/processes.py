"""What each of a supervisor's children runs. Each imports its own part, so that the others start without it."""

import hashlib
import importlib.metadata
import socket
import tempfile
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING

import msgspec

from moesaic import __version__
from moesaic.config.job import Job, RankPlacement
from moesaic.config.settings import flag_name
from moesaic.launch.job_secret import standing_secret
from moesaic.launch.probes import Probes
from moesaic.launch.sentry import watch_supervisor
from moesaic.protocol.control import Start, worker_name
from moesaic.protocol.experts import balancer_address
from moesaic.protocol.locker import Locker
from moesaic.protocol.steps import FromWorker, ToWorker
from moesaic.protocol.transport import Link

if TYPE_CHECKING:
    from torch.distributed import Store

Task = Callable[[Job, RankPlacement, "Store"], None]

# These matter on rank 0 alone or differ by node, so they need not agree. They include the keys, which never travel.
LOCAL_SETTINGS = (
    *("model", "tp_size", "node_rank", "dist_init_addr", "log_level", "kernel_tuning", "profile_dir"),
    *("host", "port", "served_model_name", "api_key", "admin_api_key"),
    *("allowed_origins", "ssl_certfile", "ssl_keyfile"),
    *("health_port", "drain_timeout", "served_model_aliases", "default_chat_template_kwargs"),
    *("disaggregation_bootstrap_port", "disaggregation_ib_device", "kv_events_config"),
    *("prefill_url", "remote_prefill_min_tokens", "remote_prefill_timeout"),
    "hf_overrides",  # the digest covers it
    *("chat_template", "tool_call_parser", "reasoning_parser", "metrics_names"),
)


def shared_facts(job: Job) -> dict[str, str]:
    """What all ranks must agree on, by the name that an error gives it."""
    settings = msgspec.structs.asdict(job.settings)
    return {
        "Moesaic's version": __version__,
        "torch's version": importlib.metadata.version("torch"),
        "--tp-size": str(job.layout.world_size),
        **{flag_name(name): str(value) for name, value in settings.items() if name not in LOCAL_SETTINGS},
        "The digest of config.json": hashlib.sha256(msgspec.json.encode(job.model)).hexdigest()[:12],
    }


def private_folder() -> tempfile.TemporaryDirectory[str]:
    """For a job's sockets, whose paths may be no longer than about 100 bytes."""
    root = tempfile.gettempdir()
    return tempfile.TemporaryDirectory(
        prefix="moesaic-", dir=root if len(root.encode()) < 70 else "/tmp", ignore_cleanup_errors=True
    )


def front_address(folder: str) -> str:
    return f"ipc://{folder}/fronts"


def store_endpoint(start: Start) -> tuple[str, int]:
    host, _, port = start.store_address.removeprefix("tcp://").rpartition(":")
    return host, int(port)


def scheduler(job: Job, fronts: str, workers: str, director: str, secret: str, probes: Probes) -> None:
    from moesaic.scheduler.service import Service

    watch_supervisor(probes, job.settings.watchdog_timeout + job.settings.dist_timeout)
    peer_secret = standing_secret() if job.settings.disaggregation_mode else ""
    Service(job, fronts, workers, director, secret, peer_secret).run()


def balancer(job: Job, fronts: str) -> None:
    from moesaic.balancer import run_balancer

    run_balancer(job, balancer_address(fronts))


def api(job: Job, fronts: str, listener: socket.socket) -> None:
    from moesaic.server.main import run_api

    run_api(job, fronts, listener)


def worker(
    job: Job,
    this_rank: RankPlacement,
    start: Start,
    secret: str,
    supervisor: str,
    host_file: str | None,
    locker: Locker,
    store_listener: socket.socket | None,
    task: Task | None,
) -> None:
    from moesaic.worker.main import run_worker
    from moesaic.worker.startup.device import identify_gpus

    job = msgspec.structs.replace(job, update_dir=start.update_dir)
    store = open_store(start, job.settings.load_timeout, store_listener if this_rank.rank == 0 else None)
    if job.settings.device != "cpu":
        this_rank = identify_gpus(this_rank, job.layout.world_size, store)

    def connect(suffix: bytes) -> Link[FromWorker, ToWorker]:
        return Link(start.worker_address, worker_name(start.epoch, this_rank.rank) + suffix, ToWorker, secret)

    if task:
        task(job, this_rank, store)
    else:
        run_worker(job, this_rank, store, connect, supervisor, host_file, locker)


def open_store(start: Start, seconds: float, listener: socket.socket | None) -> "Store":
    """Each epoch has a store of its own, or its process groups would read dead addresses."""
    from torch.distributed import FileStore, PrefixStore, TCPStore

    timeout = timedelta(seconds=seconds)
    if not start.store_address.startswith("tcp://"):
        store = FileStore(f"{start.store_address}/store-{start.epoch}", -1)
        store.set_timeout(timeout)
        return store
    shared = TCPStore(
        *store_endpoint(start),
        is_master=listener is not None,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.fileno() if listener else None,
    )
    return PrefixStore(str(start.epoch), shared)
