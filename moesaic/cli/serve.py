"""`moesaic serve`: the same command line for every rank, with a launcher or without."""

import argparse
import contextlib
import logging
import os
import socket
import sys

from moesaic.cli.flags import add_settings_flags, settings_from_args
from moesaic.config.job import Job
from moesaic.launch.launchers import Launch, detect_launch, widen_affinity
from moesaic.launch.logs import set_up_logging
from moesaic.launch.network import check_certificate, listen_for_clients
from moesaic.launch.prepare import check_files, prepare_job
from moesaic.launch.processes import Task, private_folder
from moesaic.launch.supervisor import Supervisor
from moesaic.protocol.control import End

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    job, launch = job_from_args(args)
    settings, layout = job.settings, job.layout
    if launch.leads and settings.ssl_certfile:
        check_certificate(settings.ssl_certfile, settings.ssl_keyfile)
    listener = listen_for_clients(settings.host, settings.port) if launch.leads else None
    if launch.leads:
        logger.info(
            "Starting %s on %d rank(s): attention DP %d x TP %d, experts EP %d x TP %d.",
            *(settings.model, layout.world_size),
            *(layout.attn_dp_size, layout.attn_tp_size, layout.ep_size, layout.expert_tp_size),
        )
    return run_job(job, launch, listener)


def job_from_args(args: argparse.Namespace) -> tuple[Job, Launch]:
    """The checked job and this process's part in it. The supervisor fetches the weights."""
    settings = settings_from_args(args)
    set_up_logging(settings.log_level)
    launch = detect_launch(settings)
    job = prepare_job(settings, launch.world_size, weights=False)
    check_files(job)
    return job, launch


def run_job(job: Job, launch: Launch, listener: socket.socket | None = None, task: Task | None = None) -> int:
    """Supervise this process's ranks until the job ends. Returns the exit status."""

    def report(end: End) -> None:
        if end.error and launch.local_ranks[0].local_rank == 0:
            print(f"moesaic: error: {end.error}", file=sys.stderr, flush=True)

    widen_affinity()
    launcher = None if launch.launcher == "none" else os.getppid()
    with private_folder() if launch.leads else contextlib.nullcontext("") as folder:
        end = Supervisor(job, launch, folder, listener, launcher, task).run(report)
    return 0 if end.error is None else 2 if end.is_user_error else 1
