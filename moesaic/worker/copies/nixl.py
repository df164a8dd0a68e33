"""A NIXL agent: memory that other jobs may read, and reads from theirs. The jobs' schedulers carry its metadata."""

import contextlib
import importlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from moesaic.config.errors import ConfigError
from moesaic.protocol.copies import KvSource
from moesaic.worker.copies.stream import Numbers

_IDLE_MICROSECONDS = 100_000  # for which NIXL's progress thread sleeps, unless a message wakes it


class TransferError(Exception):
    pass


def import_nixl() -> ModuleType:
    """Its bindings, since its Python wrapper leaves the progress thread spinning on a core."""
    package = f"nixl_cu{(torch.version.cuda or '13').partition('.')[0]}"
    try:
        return importlib.import_module(f"{package}._bindings")
    except ImportError as error:
        wanted = "moesaic[nixl]" if package == "nixl_cu13" else package.replace("_", "-")
        raise ConfigError(
            f"--disaggregation-mode needs NIXL, which does not load: {error}. Install {wanted}."
        ) from None


def configure_ucx(rdma_devices: str | None) -> None:
    """Left to itself it listens on every interface, blocks while it connects, and sends 8 KiB at a time over TCP."""
    for name, value in (("CONN_NB", "y"), ("TX_SEG_SIZE", "1m"), ("RX_SEG_SIZE", "1m")):
        os.environ.setdefault(f"UCX_TCP_{name}", value)
    ports = {f"{port.parents[1].name}:{port.name}" for port in Path("/sys/class/infiniband").glob("*/ports/*")}
    if rdma_devices is not None:
        named = {name if ":" in name else f"{name}:1" for name in map(str.strip, rdma_devices.split(","))}
        if missing := named - ports:
            found = ", ".join(sorted(ports)) or "none"
            raise ConfigError(f"--disaggregation-ib-device names {min(missing)}, but this node has {found}.")
        ports = named
    os.environ.setdefault("UCX_NET_DEVICES", ",".join([*sorted(ports), os.environ.get("GLOO_SOCKET_IFNAME", "lo")]))


@contextlib.contextmanager
def _failing_as_transfer() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors have no base class of their own
        raise TransferError(f"NIXL reports {error}.") from None


class Agent:
    """For one thread at a time."""

    def __init__(self, tensors: list[Tensor]) -> None:
        nixl = self._nixl = import_nixl()
        self.name, self.gpu = f"moesaic-{secrets.token_hex(8)}", tensors[0].device.index
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
        self._known: set[str] = set()
        regions = [(tensor.data_ptr(), tensor.nbytes, self.gpu or 0, "") for tensor in tensors]
        try:
            with _failing_as_transfer():
                self._agent = nixl.nixlAgent(self.name, config)
                self._agent.createBackend("UCX", {})
                self._agent.registerMem(nixl.nixlRegDList(self._memory(self.gpu), regions), [])
                self.metadata: bytes = self._agent.getLocalMD()
        except TransferError as error:
            devices = os.environ.get("UCX_NET_DEVICES")
            raise ConfigError(f"KV transfers cannot be set up on the devices {devices}. {error}") from None

    def read(self, source: KvSource, addresses: Numbers, lengths: Numbers, into: Tensor) -> int:
        """Start reading these stretches of the source, end to end. Returns a handle."""

        def described(starts: Numbers, gpu: int | None) -> object:
            rows = np.stack([starts, lengths, np.full_like(lengths, gpu or 0)], 1).astype(np.uint64)
            return self._nixl.nixlXferDList(self._memory(gpu), rows)

        local = described(into.data_ptr() + np.cumsum(lengths) - lengths, self.gpu)
        with self._reaching(source):
            if source.agent not in self._known:
                self._agent.loadRemoteMD(source.metadata)
                self._known.add(source.agent)
            remote = described(addresses, source.gpu)
            handle: int = self._agent.createXferReq(self._nixl.NIXL_READ, local, remote, source.agent, b"", [])
        with self._reaching(source, handle):
            self._agent.postXferReq(handle, b"")
        return handle

    def is_done(self, source: KvSource, handle: int) -> bool:
        """Once it has returned True or raised, the read writes no more, and its handle is gone."""
        with self._reaching(source, handle):
            if self._agent.getXferStatus(handle) != self._nixl.NIXL_SUCCESS:
                return False
        self._agent.releaseXferReq(handle)
        return True

    @contextlib.contextmanager
    def _reaching(self, source: KvSource, handle: int | None = None) -> Iterator[None]:
        """After a failure, the next read from that source connects anew."""
        try:
            with _failing_as_transfer():
                yield
        except TransferError:
            with contextlib.suppress(Exception):  # NIXL may have dropped either already
                if handle is not None:
                    self._agent.releaseXferReq(handle)
            with contextlib.suppress(Exception):
                self._known.remove(source.agent)
                self._agent.invalidateRemoteMD(source.agent)
            raise

    def _memory(self, gpu: int | None) -> object:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG
