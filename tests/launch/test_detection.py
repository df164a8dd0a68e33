import os
import socket

import pytest

from moesaic.config.errors import ConfigError
from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings
from moesaic.launch import network
from moesaic.launch.launchers import detect_launch
from moesaic.launch.rendezvous import choose_meeting, find_meeting

SLURM = dict(SLURM_NTASKS="20", SLURM_PROCID="17", SLURM_LOCALID="1", SLURM_SUBMIT_DIR="/", SLURM_JOB_ID="7")
STEP = dict(
    SLURM_STEP_ID="0", SLURM_NODEID="2", SLURM_STEP_TASKS_PER_NODE="8(x2),4", SLURM_STEP_NODELIST="r[1-2]n[03,07-09],x"
)


@pytest.fixture
def detect(monkeypatch):
    def detect(environment, **settings):
        monkeypatch.setattr(os, "environ", environment)
        return detect_launch(Settings(model="m", **settings))

    return detect


def test_a_slurm_step_with_uneven_nodes(detect):
    launch = detect(SLURM | STEP)
    assert (launch.world_size, launch.master[0]) == (20, "r1n03")
    assert launch.local_ranks == (RankPlacement(rank=17, local_rank=1, local_size=4),)


def test_a_batch_script_starts_its_own_ranks(detect):
    assert [this_rank.rank for this_rank in detect(SLURM, tp_size=2).local_ranks] == [0, 1]


def test_torchrun_inside_slurm_wins(detect):
    torchrun = dict(RANK="3", WORLD_SIZE="4", LOCAL_RANK="1", LOCAL_WORLD_SIZE="2", MASTER_ADDR="h", MASTER_PORT="9")
    launch = detect(SLURM | STEP | torchrun)
    assert (launch.launcher, launch.local_ranks[0].rank, launch.master) == ("torchrun", 3, ("h", 9))


def test_nnodes_under_srun_means_one_command_a_node(detect):
    environment = SLURM | STEP | dict(SLURM_NTASKS="2", SLURM_PROCID="1")
    launch = detect(environment, nnodes=2, node_rank=1, tp_size=4, dist_init_addr="h:1")
    assert [(this_rank.rank, this_rank.local_rank) for this_rank in launch.local_ranks] == [(2, 0), (3, 1)]


COPIED = dict(RANK="17", WORLD_SIZE="20", LOCAL_RANK="1", MASTER_ADDR="h", MASTER_PORT="9")
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in dict(RANK="17", SIZE="20", LOCAL_RANK="1", LOCAL_SIZE="4").items()
}


@pytest.mark.parametrize("launcher", [SLURM | STEP, OPEN_MPI], ids=["slurm", "mpi"])
def test_copied_variables_take_the_nodes_size_from_their_launcher(detect, launcher):
    launch = detect(launcher | COPIED)
    assert launch.local_ranks == (RankPlacement(rank=17, local_rank=1, local_size=4),)
    assert launch.master == ("h", 9) and not launch.one_node


def test_with_no_size_for_the_node_only_one_node_works(detect):
    assert detect(COPIED | dict(RANK="1")).one_node
    for environment in (COPIED, SLURM | STEP | COPIED | dict(SLURM_NTASKS="5", SLURM_PROCID="4")):
        with pytest.raises(ConfigError, match="Set LOCAL_WORLD_SIZE"):
            detect(environment)


@pytest.mark.parametrize("node", [0, 1])
def test_the_leaders_name_is_awaited(detect, monkeypatch, node):
    launch = detect({"MOESAIC_JOB_SECRET": "s"}, nnodes=2, node_rank=node, tp_size=2, dist_init_addr="leader:5")
    failures = [socket.gaierror(socket.EAI_NONAME, "Name or service not known")] * 4

    def look_up(host):
        if failures:
            raise failures.pop()
        return "192.0.2.1"

    def meet(seconds):
        return find_meeting(launch, seconds) if node else choose_meeting(launch, "", seconds)

    monkeypatch.setattr(socket, "gethostbyname", look_up)
    monkeypatch.setattr(network, "_LOOK_UP_SECONDS", 0)
    with pytest.raises(ConfigError, match=r"'leader' has no IPv4 address after 0 s \(--dist-timeout\)"):
        meet(0)
    assert meet(60) == ("tcp://192.0.2.1:5", "s")
