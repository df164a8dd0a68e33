"""Choosing between NCCL and the symmetric-memory kernels. What is asked for is either used or refused."""

import logging
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import torch

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job, RankPlacement
from moesaic.models.residual import FusedAllReduces
from moesaic.moe.dispatch import Dispatchers
from moesaic.worker.limits import Limits
from moesaic.worker.startup.dispatchers import NCCL, nvlink_obstacle

if TYPE_CHECKING:
    from moesaic.worker.startup.qualification import Timing

logger = logging.getLogger("moesaic")


class Collectives(NamedTuple):
    dispatchers: Dispatchers
    all_reduces: FusedAllReduces
    description: str
    timings: "list[Timing]"
    fault: str = ""  # why the symmetric-memory kernels failed their trial


def symmetric_obstacle(job: Job, this_rank: RankPlacement, device: torch.device) -> str:
    """Why this rank cannot try the symmetric-memory kernels, if so."""
    if job.settings.enable_deterministic_inference or job.settings.moe_a2a_backend == "deepep":
        return "DeepEP and deterministic inference have their own exchanges"
    if job.model.ratios:
        return "DeepSeek-V4's residual streams have no fused all-reduce"
    if this_rank.local_size < job.layout.world_size:
        return "the job spans several nodes"
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (9, 0):
        return "they need Hopper GPUs or later ones"
    return nvlink_obstacle(this_rank)


def choose_collectives(
    job: Job, this_rank: RankPlacement, dispatchers: Dispatchers, limits: Limits, *, always_tries: bool = False
) -> Collectives:
    """All ranks call this together, and get the same choice. `dispatchers` are those for NCCL.

    `auto` takes the fastest way that passes its trial. The times of ranks that share a GPU mean nothing, so those keep
    to NCCL unless `always_tries`.
    """
    asked, world, device = job.settings.collective_backend, dispatchers.groups.world, dispatchers.kernels.device
    usual = Collectives(dispatchers, {}, "none" if world.size == 1 else NCCL if device.type == "cuda" else "gloo", [])
    own_gpus = job.settings.device != "cpu" and len(set(this_rank.gpus)) == world.size
    if world.size == 1 or asked == NCCL or (asked == "auto" and not own_gpus and not always_tries):
        return usual
    obstacle = symmetric_obstacle(job, this_rank, device)
    if not world.least(not obstacle, device):
        return _without(job, usual, obstacle or "another rank cannot reach all of its peers")

    from moesaic.worker.startup.qualification import Qualification, TrialFailed  # a CPU job needs no Triton

    if world.rank == 0:
        logger.info("Trying the symmetric-memory kernels against NCCL. --collective-backend nccl does without them.")
    try:
        trial = Qualification(job, dispatchers, limits)
        timings = trial.run()
    except TrialFailed as failure:
        return _without(job, usual._replace(fault=str(failure)), str(failure))
    allowed = [each for each in timings if asked == "auto" or each.by != NCCL]
    by_size = groupby(allowed, key=lambda each: each.tokens)
    fastest = {tokens: min(alike, key=lambda each: each.microseconds).by for tokens, alike in by_size}
    description = f"{timings[0].operation} by {_ranges(fastest)}"
    if world.rank == 0:
        logger.info("The symmetric-memory kernels agree with NCCL. Fastest: %s.", description)
    chosen = {tokens: by for tokens, by in fastest.items() if by != NCCL}
    return Collectives(*trial.put_to_use(chosen), description, timings)


def _without(job: Job, usual: Collectives, reason: str) -> Collectives:
    if job.settings.collective_backend == "symmetric":
        raise ConfigError(f"--collective-backend symmetric cannot use its kernels: {reason}. Leave the flag out.")
    if usual.dispatchers.groups.world.rank == 0:
        level = logging.WARNING if usual.fault else logging.INFO
        logger.log(level, "The symmetric-memory kernels are not used: %s.", reason)
    return usual


def _ranges(fastest: dict[int, str]) -> str:
    """As in "one-shot up to 16 token(s), two-shot up to 512 token(s), nccl beyond"."""
    ends = [(by, max(sizes)) for by, sizes in groupby(fastest, key=fastest.__getitem__)]
    parts = [f"{by} up to {tokens} token(s)" for by, tokens in (ends[:-1] if ends[-1][0] == NCCL else ends)]
    return ", ".join([*parts, f"{NCCL} beyond" if parts else NCCL])
