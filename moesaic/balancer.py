"""The balancer's process. It plans, writes dumps and draws reports, so that no step waits for any of that.

It keeps nothing between tasks: the scheduler holds the loads and the placement.
"""

import logging
import os
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job
from moesaic.eplb.expert_layout import cluster_of
from moesaic.eplb.placement import Placement
from moesaic.eplb.planner import plan, replan
from moesaic.eplb.report import render_report
from moesaic.eplb.statistics import Statistics
from moesaic.protocol.commands import Answer
from moesaic.protocol.control import PROGRESS_LOG
from moesaic.protocol.experts import Task
from moesaic.protocol.steps import pack, unpack
from moesaic.protocol.transport import Hub

logger = logging.getLogger(__name__)


def run_balancer(job: Job, address: str) -> None:
    if job.settings.enable_eplb and job.layout.ep_size == 1:
        logger.warning("--enable-eplb has nothing to balance, since every rank holds every expert. Set --ep-size.")
    if job.settings.expert_distribution_dir:
        _dump_folder(job)  # so that a bad one is refused at start-up
    hub: Hub[Answer, Task] = Hub(address, Task)
    while True:
        logging.getLogger(PROGRESS_LOG).debug("Alive.")
        if not hub.poll(0.25):
            continue
        scheduler, task = hub.receive()
        try:
            answer = Answer(result=perform(job, task))
        except ConfigError as error:
            answer = Answer(error=str(error))
        except Exception:  # serving can go on without this task
            logger.exception("The balancer failed.")
            answer = Answer(error="The balancer failed. The server's log has the cause.")
        hub.send(scheduler, answer)


def perform(job: Job, task: Task) -> dict[str, Any]:
    layers, settings, cluster = len(job.model.layers), job.settings, cluster_of(job, task.nodes)
    loads = np.frombuffer(task.loads).reshape(layers, -1)
    first, now = (
        Placement(unpack(table).reshape(layers, -1), job.model.moe.experts) for table in (task.first_table, task.table)
    )
    if task.kind == "review":
        new = now
        if settings.enable_eplb:
            new = replan(loads, cluster, now, settings.eplb_min_gain, sampled=settings.eplb_min_gain > 0)
        balance, planned = (each.balance(loads, cluster.ranks) for each in (now, new))
        return {"balance": balance, "planned": planned, "table": pack(new.table)}
    if task.kind == "report":
        if settings.enable_eplb:
            before, after, note = first, now, "Before: the placement at start-up. After: the placement in use."
        else:
            before, after, note = (
                now,
                plan(loads, cluster, now.slots),
                "Before: the placement in use. After: a new plan.",
            )
        return {"html": render_report(loads, cluster, before, after, f"Loads: this server's recent steps. {note}")}
    path = _dump_folder(job) / f"expert_distribution_{datetime.now(UTC):%Y%m%d_%H%M%S_%f}.{task.kind}"
    Statistics(loads.astype(np.int64), cluster.ranks, now).write(path)
    logger.info("Wrote the experts' loads to %s.", path)
    return {"path": str(path)}


def _dump_folder(job: Job) -> Path:
    folder = Path(os.path.expanduser(job.settings.expert_distribution_dir or tempfile.gettempdir())).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(f"--expert-distribution-dir: cannot write in {folder}: {error.strerror}.") from None
    return folder
