"""From a job to a decoder on the device. Everything is checked before the slow read begins."""

import logging
import sys

import psutil
import torch
from tqdm import tqdm

from moesaic.config.job import Job, RankPlacement
from moesaic.eplb.expert_layout import ExpertLayout
from moesaic.kernels.reference import Kernels
from moesaic.models.build import DecoderBuilder, load_weights
from moesaic.models.decoder import Decoder
from moesaic.models.memory import MemoryNeeds
from moesaic.parallel.groups import Groups
from moesaic.protocol.control import PROGRESS_LOG
from moesaic.weights.checkpoint import Checkpoint
from moesaic.weights.dummy import RandomWeights
from moesaic.weights.source import Source
from moesaic.worker.startup.capacity import Memory
from moesaic.worker.startup.device import ranks_on_device


def open_source(job: Job, device: torch.device) -> Source:
    if job.settings.load_format == "dummy":
        return RandomWeights(job.model, device)
    return Checkpoint(job.model_dir, job.model.quantization, renames=job.model.names.renames)


def memory_needs(job: Job, rank: int, kernels: Kernels, source: Source) -> MemoryNeeds:
    """Checks every tensor's name and shape, and reads none."""
    groups = Groups.unconnected(job.layout, rank)
    decoder = DecoderBuilder(job, groups, kernels, source, torch.device("meta")).decoder()
    if isinstance(source, Checkpoint):
        source.check_all_explained(job.model)
    return MemoryNeeds.of(decoder)


def measure_memory(this_rank: RankPlacement, device: torch.device) -> Memory:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
    else:
        host = psutil.virtual_memory()
        free, total = host.available, host.total
    ranks = ranks_on_device(this_rank, device)
    return Memory(free // ranks, total // ranks)


def load_decoder(
    job: Job, groups: Groups, kernels: Kernels, source: Source, expert_layout: ExpertLayout | None = None
) -> Decoder:
    decoder = DecoderBuilder(job, groups, kernels, source, kernels.device, expert_layout).decoder()
    quiet = groups.world.rank > 0 or job.settings.log_level not in ("debug", "info")
    pace = 0.1 if sys.stderr.isatty() else 15  # in a file, every update stays
    with tqdm(desc="Loading weights", unit="B", unit_scale=True, delay=1, mininterval=pace, disable=quiet) as bar:

        def progress(done: int, total: int) -> None:
            logging.getLogger(PROGRESS_LOG).debug("Read a tensor.")
            bar.total = total
            bar.update(done - bar.n)

        load_weights(decoder, source, decoder.expert_layout.placement, progress)
    return decoder
