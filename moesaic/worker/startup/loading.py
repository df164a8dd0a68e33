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
from moesaic.weights.formats import Allocate
from moesaic.weights.source import Source
from moesaic.worker.startup.capacity import Memory
from moesaic.worker.startup.device import ranks_on_device
from moesaic.worker.weight_origin import WeightOrigin

logger = logging.getLogger("moesaic")


def open_source(job: Job, device: torch.device) -> Source:
    return WeightOrigin(job).open(device)


def _needs(job: Job, rank: int, kernels: Kernels, source: Source) -> MemoryNeeds:
    groups = Groups.unconnected(job.layout, rank)
    return MemoryNeeds.of(DecoderBuilder(job, groups, kernels, source, torch.device("meta")).decoder())


def memory_needs(job: Job, rank: int, kernels: Kernels, source: Source) -> MemoryNeeds:
    """Checks every tensor's name and shape, and reads none."""
    needs = _needs(job, rank, kernels, source)
    if isinstance(source, Checkpoint):
        source.check_all_explained(job.model)
    return needs


def open_origin(job: Job, rank: int, kernels: Kernels, origin: WeightOrigin) -> tuple[Source, MemoryNeeds]:
    """Opens no file if the last worker has done that."""
    if (source := origin.recall(kernels.device)) is not None:
        return source, _needs(job, rank, kernels, source)
    needs = memory_needs(job, rank, kernels, source := origin.open(kernels.device))
    origin.confirm(source)
    return source, needs


def measure_memory(this_rank: RankPlacement, device: torch.device, kept_bytes: int = 0) -> Memory:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
    else:
        host = psutil.virtual_memory()
        free, total = host.available, host.total
    ranks = ranks_on_device(this_rank, device)
    return Memory(free // ranks + kept_bytes, total // ranks)


def load_decoder(
    job: Job,
    groups: Groups,
    kernels: Kernels,
    source: Source,
    expert_layout: ExpertLayout | None = None,
    origin: WeightOrigin | None = None,
    pool: Allocate | None = None,
) -> Decoder:
    decoder = DecoderBuilder(job, groups, kernels, source, kernels.device, expert_layout, pool).decoder()
    quiet = groups.world.rank > 0 or job.settings.log_level not in ("debug", "info")
    pace = 0.1 if sys.stderr.isatty() else 15  # in a file, every update stays
    with tqdm(desc="Loading weights", unit="B", unit_scale=True, delay=1, mininterval=pace, disable=quiet) as bar:

        def progress(done: int, total: int) -> None:
            logging.getLogger(PROGRESS_LOG).debug("Read a tensor.")
            bar.total = total
            bar.update(done - bar.n)

        placement = decoder.expert_layout.placement
        if origin is None or pool is None:
            load_weights(decoder, source, placement, progress)
            return decoder
        read = origin.restore(decoder, source, placement, progress)
    if origin.restarted:
        rank, total = groups.world.rank, decoder.weights.loaded_bytes
        level = logging.INFO if read or rank == 0 else logging.DEBUG
        logger.log(level, "Rank %d read %d of its %d bytes of weights again.", rank, read, total)
    return decoder
