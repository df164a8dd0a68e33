"""Which launcher started this process, and which ranks it must supervise."""

import os
import re
from dataclasses import dataclass
from typing import Literal

from moesaic.config.errors import ConfigError
from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings

Launcher = Literal["none", "torchrun", "mpi", "slurm"]

# Rank, world size, local rank and local size. The innermost launcher comes first: any of the others may run in Slurm.
_VARIABLES: tuple[tuple[Launcher, str, str, str, str], ...] = (
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("mpi", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("slurm", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", ""),
)


@dataclass(frozen=True)
class Launch:
    launcher: Launcher
    world_size: int
    local_ranks: tuple[RankPlacement, ...]  # one under a launcher; otherwise all of this node's
    master: tuple[str, int] | None = None  # where rank 0 is, if that is known

    @property
    def leads(self) -> bool:
        return self.local_ranks[0].rank == 0

    @property
    def one_node(self) -> bool:
        return self.local_ranks[0].local_size == self.world_size


def on_this_node(ranks: int) -> Launch:
    return Launch(
        "none", ranks, tuple(RankPlacement(rank=rank, local_rank=rank, local_size=ranks) for rank in range(ranks))
    )


def is_follower() -> bool:
    """Whether a launcher started this process as a rank other than 0."""
    found = _find_launcher()
    return found is not None and os.environ[found[1]] != "0"


def launched_ranks() -> int:
    """The launcher's world size, or 1."""
    found = _find_launcher()
    return _integer(found[2]) if found else 1


def detect_launch(settings: Settings) -> Launch:
    master = _parse_address(settings.dist_init_addr) if settings.dist_init_addr else None
    found = _find_launcher()
    # With --nnodes, a launcher only starts one command on each node, as in SGLang's Slurm recipes.
    if settings.nnodes > 1:
        if found and _integer(found[2]) > settings.nnodes:
            raise ConfigError("--nnodes is for one command on each node. Under a launcher, leave it out.")
        world = settings.tp_size or 0
        if not world or world % settings.nnodes:
            raise ConfigError(f"--nnodes {settings.nnodes} needs a --tp-size that it divides: the ranks of all nodes.")
        size = world // settings.nnodes
        local_ranks = tuple(
            RankPlacement(rank=settings.node_rank * size + i, local_rank=i, local_size=size) for i in range(size)
        )
        return Launch("none", world, local_ranks, master)
    if found is None:
        return on_this_node(settings.tp_size or 1)
    launcher, rank, world, local_rank = found[0], _integer(found[1]), _integer(found[2]), _integer(found[3])
    local_size = _slurm_local_size(world) if launcher == "slurm" else _integer(found[4], world)
    if local_size == world and local_rank != rank:
        raise ConfigError(
            f"Rank {rank} is number {local_rank} on its node, so the job spans nodes, but the launcher does not say "
            f"how many ranks each has. Set {found[4] or 'SLURM_TASKS_PER_NODE'} on every node."
        )
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ and (master is None or launcher == "torchrun"):
        master = os.environ["MASTER_ADDR"], _integer("MASTER_PORT")
    if master is None and launcher != "mpi":
        master = _slurm_master(local_size == world)
    return Launch(launcher, world, (RankPlacement(rank=rank, local_rank=local_rank, local_size=local_size),), master)


def widen_affinity() -> None:
    """Open MPI may pin a rank to one core, which all of its processes would then share."""
    if "OMPI_COMM_WORLD_RANK" in os.environ and len(os.sched_getaffinity(0)) <= 2:
        os.sched_setaffinity(0, range(os.cpu_count() or 1))


def rest_idle_threads() -> None:
    """Call before torch is imported. Threads that spin make a CPU rank ten times slower when a core is contended."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def first_host(node_list: str) -> str:
    """Of a Slurm list such as "gpu[03-06,09],big1"."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", node_list).split(",")[0]


def _find_launcher() -> tuple[Launcher, str, str, str, str] | None:
    present = [entry for entry in _VARIABLES if all(name in os.environ for name in entry[1:4])]
    if not present:
        return None
    entry = present[0]
    if entry[0] == "torchrun" and entry[4] not in os.environ:
        # enroot and wrapper scripts copy another launcher's rank and size, but not its number of ranks per node.
        copied = [os.environ[name] for name in entry[1:3]]
        entry = next((other for other in present[1:] if [os.environ[name] for name in other[1:3]] == copied), entry)
    # sbatch sets the variables for the script itself, which is one process however many tasks it may start.
    in_script = entry[0] == "slurm" and "SLURM_SUBMIT_DIR" in os.environ and not _in_slurm_step()
    return None if in_script or os.environ[entry[2]] == "1" else entry


def _in_slurm_step() -> bool:
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdigit() and int(step) < 2**31  # salloc's shell has a reserved number


def _integer(name: str, default: int = 0) -> int:
    try:
        return int(os.environ.get(name, default))
    except ValueError:
        raise ConfigError(f"The launcher's variable {name} is {os.environ[name]!r}, not an integer.") from None


def _parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise ConfigError(f"--dist-init-addr must be HOST:PORT, not {address!r}.")
    return host, int(port)


def _slurm_local_size(world: int) -> int:
    """From a list such as "8(x2),4"."""
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    sizes = [int(size) for size, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]
    return sizes[_integer("SLURM_NODEID")] if sizes else world // _integer("SLURM_NNODES", 1)


def _slurm_master(one_node: bool) -> tuple[str, int]:
    lists = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    host = os.environ.get("MASTER_ADDR") or first_host(next(filter(None, map(os.environ.get, lists)), ""))
    if not host and not one_node:
        raise ConfigError("The launcher does not say where rank 0 is. Give --dist-init-addr HOST:PORT.")
    # Below the API's default port and the ephemeral range, and different for jobs that share a node.
    return host, _integer("MASTER_PORT", 20000 + (_integer("SLURM_JOB_ID") * 16 + _integer("SLURM_STEP_ID")) % 9000)
