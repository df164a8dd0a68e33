"""From a job to a decoder on the device. Everything is checked before the slow read begins."""

import sys

import psutil
import torch
from tqdm import tqdm

from moesaic.config.job import Job, RankPlacement
from moesaic.eplb.expert_layout import ExpertLayout
from moesaic.kernels.reference import Kernels
from moesaic.models.build import build_decoder
from moesaic.models.decoder import Decoder
from moesaic.parallel.groups import Groups
from moesaic.weights.checkpoint import Checkpoint
from moesaic.weights.dummy import RandomWeights
from moesaic.weights.shards import ShardReader, Source
from moesaic.worker.startup.capacity import Memory
from moesaic.worker.startup.device import ranks_on_device


def open_source(job: Job, device: torch.device) -> Source:
    return RandomWeights(job.model, device) if job.settings.load_format == "dummy" else Checkpoint(job.model_dir)


def weigh(job: Job, groups: Groups, kernels: Kernels, source: Source) -> int:
    """The bytes of a rank's shard. Checks every tensor's name and shape, and reads none."""
    reader = ShardReader(source, job.model.fp8, kernels.dtype, torch.device("meta"), kernels.quantizes)
    build_decoder(job.model, job.context_length, groups, kernels, reader, ExpertLayout.of(job))
    if isinstance(source, Checkpoint):
        source.check_all_explained(job.model)
    return reader.held_bytes


def measure_memory(this_rank: RankPlacement, device: torch.device) -> Memory:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
    else:
        host = psutil.virtual_memory()
        free, total = host.available, host.total
    ranks = ranks_on_device(this_rank, device)
    return Memory(free // ranks, total // ranks)


def load_decoder(
    job: Job,
    groups: Groups,
    kernels: Kernels,
    source: Source,
    weight_bytes: int,
    expert_layout: ExpertLayout | None = None,
) -> Decoder:
    quiet = groups.world.rank > 0 or job.settings.log_level not in ("debug", "info")
    pace = 0.1 if sys.stderr.isatty() else 15  # in a file, every update stays
    with tqdm(
        total=weight_bytes, desc="Loading weights", unit="B", unit_scale=True, delay=1, mininterval=pace, disable=quiet
    ) as bar:
        reader = ShardReader(source, job.model.fp8, kernels.dtype, kernels.device, kernels.quantizes, bar.update)
        return build_decoder(
            job.model, job.context_length, groups, kernels, reader, expert_layout or ExpertLayout.of(job)
        )
