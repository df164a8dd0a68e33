"""Addresses and interfaces."""

import errno
import ipaddress
import logging
import os
import socket
import ssl
import time
from pathlib import Path

import psutil

from moesaic.config.errors import ConfigError

logger = logging.getLogger(__name__)

_LOOK_UP_SECONDS = 1


def listen_for_clients(host: str, port: int, flag: str = "--port") -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=4096)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ConfigError(
                f"Port {port} on {host} is in use. Stop what holds it, or choose another {flag}."
            ) from None
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error}. Check --host and {flag}.") from None


def check_certificate(certificate: str, key: str | None) -> None:
    try:
        # An empty password, or OpenSSL would ask at the terminal for that of an encrypted key.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise ConfigError(
            f"Cannot load the TLS certificate {certificate} with the key in {key or certificate}: {error.strerror}. "
            "--ssl-certfile and --ssl-keyfile take PEM files that belong together, and the key must have no password."
        ) from None


def resolve(host: str, seconds: float) -> str:
    """Tries for this long, since Kubernetes publishes a pod's name only some time after the pod has started."""
    deadline, told = time.monotonic() + seconds, False
    while True:
        try:
            return socket.gethostbyname(host)
        except UnicodeError:
            raise ConfigError(f"Rank 0's host {host!r} is not a valid name.") from None
        except OSError as error:
            if time.monotonic() >= deadline:
                raise ConfigError(
                    f"Rank 0's host {host!r} has no IPv4 address after {seconds:g} s (--dist-timeout): {error}. "
                    "Check the name in --dist-init-addr or MASTER_ADDR."
                ) from None
        if not told:
            logger.info("Waiting up to %g s for rank 0's host name, %s, to resolve.", seconds, host)
            told = True
        time.sleep(min(_LOOK_UP_SECONDS, seconds))


def leader_address(host: str | None, seconds: float) -> str:
    """On rank 0's node: the address at which other nodes will find it, when they know it as `host`."""
    if host:
        address = resolve(host, seconds)
        # Many systems resolve their own name to loopback, which is of no use to the others.
        if host in (address, "localhost") or not ipaddress.ip_address(address).is_loopback:
            return address
    addresses = {name: address for address, name in _interfaces().items()}
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    preferred = [chosen, *(route[0] for route in routes if route[1] == "00000000"), *(route[0] for route in routes)]
    return next((addresses[name] for name in preferred if name in addresses), "127.0.0.1")


def choose_interface(leader: str) -> None:
    """Have gloo, NCCL and NVSHMEM connect over the interface that reaches rank 0, unless the user has named one."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((leader, 1))  # only looks up the route: nothing is sent
        name = _interfaces()[probe.getsockname()[0]]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "=" + name)
    os.environ.setdefault("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", name)


def _interfaces() -> dict[str, str]:
    """Names by IPv4 address."""
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }
