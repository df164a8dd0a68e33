"""How the supervisors find rank 0's director."""

import os
from datetime import timedelta

from moesaic.config.errors import ConfigError
from moesaic.launch.job_secret import SECRET_VARIABLE, given_secret, new_secret, standing_secret
from moesaic.launch.launchers import Launch
from moesaic.launch.network import leader_address, resolve

_MESSAGE_BYTES = 512


def _has_channel(launch: Launch) -> bool:
    """Whether the launcher can carry a message from rank 0. If not, the director listens at `launch.master`."""
    if launch.launcher == "torchrun":
        return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return launch.launcher == "mpi" and launch.master is None


def choose_meeting(launch: Launch, folder: str, timeout: float) -> tuple[str, str]:
    """On rank 0: the address for the director to bind, and the job's secret."""
    channel = _has_channel(launch)
    if launch.one_node and (channel or launch.launcher == "none"):
        return f"ipc://{folder}/director", given_secret() or new_secret()
    host = "127.0.0.1" if launch.one_node else leader_address(launch.master[0] if launch.master else None, timeout)
    if channel or launch.master is None:
        return f"tcp://{host}:*", given_secret() or new_secret()
    return f"tcp://{host}:{launch.master[1]}", standing_secret()


def announce_meeting(launch: Launch, address: str, secret: str, timeout: float) -> None:
    if _has_channel(launch):
        # A secret that the user gave is on every node already, and never travels.
        _broadcast(launch, f"{'' if given_secret() else secret} {address}", timeout)


def find_meeting(launch: Launch, timeout: float) -> tuple[str, str]:
    """On the other ranks: the director's address, and the job's secret."""
    if _has_channel(launch):
        sent_secret, _, address = _broadcast(launch, "", timeout).partition(" ")
        secret = sent_secret or given_secret()
        if not secret:
            raise ConfigError(f"Rank 0 has {SECRET_VARIABLE}, but this node does not. Set it on every node.")
        return address, secret
    assert launch.master is not None
    host = "127.0.0.1" if launch.one_node else resolve(launch.master[0], timeout)
    return f"tcp://{host}:{launch.master[1]}", standing_secret()


def _broadcast(launch: Launch, message: str, timeout: float) -> str:
    if launch.launcher == "mpi":
        return _broadcast_by_mpi(launch, message)
    from torch.distributed import DistError, TCPStore

    assert launch.master is not None
    key = f"moesaic/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    try:
        store = TCPStore(*launch.master, timeout=timedelta(seconds=timeout))
        if launch.leads:
            store.set(key, message)
        return store.get(key).decode()
    except DistError:
        raise ConfigError(f"Rank 0, on {launch.master[0]}, was not heard from in {timeout:g} s. See its log.") from None


def _broadcast_by_mpi(launch: Launch, message: str) -> str:
    way_out = "Install moesaic[mpi] for this mpirun's MPI, or give --dist-init-addr HOST:PORT."
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(
            f"Under mpirun, the ranks meet through mpi4py, which did not load: {reason}. {way_out}"
        ) from None
    if MPI.COMM_WORLD.Get_size() != launch.world_size:
        raise ConfigError(f"mpi4py loaded another MPI than the one that started this job. {way_out}")
    buffer = bytearray(message.encode().ljust(_MESSAGE_BYTES, b"\0"))
    MPI.COMM_WORLD.Bcast(buffer)  # `bcast` would pickle
    MPI.Finalize()  # MPI does not survive a fork
    return buffer.rstrip(b"\0").decode()
