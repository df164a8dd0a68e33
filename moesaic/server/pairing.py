"""The fields by which a router pairs a prefill job with a decode job.

SGLang's gateway and llm-d's sidecar both send each request to both. Here the prefill job only answers with its address.
The decode job checks the request, and has just the part of the prompt that it lacks computed there.
"""

from typing import Annotated, Any, TypeAlias

import msgspec
from msgspec import Meta, Struct

from moesaic.config.settings import BOOTSTRAP_PORT, Settings
from moesaic.frontend.errors import RequestError
from moesaic.frontend.generation import Generation
from moesaic.protocol.handover import join_address
from moesaic.server.bodies import convert

Host: TypeAlias = Annotated[
    str, Meta(pattern=r"\A(?:[A-Za-z0-9][A-Za-z0-9_.-]*|\[?[0-9a-fA-F:]+\]?)\Z", max_length=253)
]
Port: TypeAlias = Annotated[int, Meta(ge=1, le=65535)]

_FIELDS = ("bootstrap_host", "bootstrap_port", "bootstrap_room", "disagg_prefill_dp_rank", "kv_transfer_params")


class _TransferParams(Struct):
    """vLLM's."""

    do_remote_decode: bool | None = False
    do_remote_prefill: bool | None = False
    remote_host: Host | None = None
    remote_port: Port | None = None


class Pairing(Struct):
    """A gateway's lists have an entry for each prompt."""

    bootstrap_host: Host | Annotated[list[Host], Meta(min_length=1)] | None = None
    bootstrap_port: Port | Annotated[list[Port | None], Meta(min_length=1)] | None = None
    kv_transfer_params: _TransferParams = msgspec.field(default_factory=_TransferParams)

    @classmethod
    def take(cls, fields: dict[str, Any], settings: Settings) -> "Pairing | None":
        """Removes its fields."""
        given = {name: value for name in _FIELDS if (value := fields.pop(name, None)) is not None}
        if not given:
            return None
        if settings.disaggregation_mode is None:
            name = next(iter(given))
            message = f"{name} needs the job to be started with --disaggregation-mode."
            raise RequestError(message, name, code="unsupported_parameter")
        pairing: Pairing = convert(given, cls)
        params = pairing.kv_transfer_params
        for asked, able, mode in (
            (params.do_remote_decode, settings.exports_kv, "prefill"),
            (params.do_remote_prefill, settings.imports_kv, "decode"),
        ):
            if asked and not able:
                message = f"The router took this job for a {mode} job, but it has --disaggregation-mode"
                raise RequestError(f"{message} {settings.disaggregation_mode}.", "kv_transfer_params")
        if params.do_remote_prefill and not (params.remote_host and params.remote_port):
            raise RequestError("do_remote_prefill needs remote_host and remote_port.", "kv_transfer_params")
        if pairing.bootstrap_host and settings.disaggregation_mode == "both":
            raise RequestError("Behind SGLang's gateway, --disaggregation-mode must be prefill or decode.", _FIELDS[0])
        return pairing

    def is_for_prefill(self, settings: Settings) -> bool:
        return bool(self.kv_transfer_params.do_remote_decode or (self.bootstrap_host and settings.exports_kv))

    def assign(self, generations: list[Generation]) -> None:
        """On a decode job. A prompt's generations follow each other."""
        params, host, port = self.kv_transfer_params, self.bootstrap_host, self.bootstrap_port
        if params.do_remote_prefill:
            host, port = params.remote_host, params.remote_port
        if host is None:
            return
        hosts, ports = host if isinstance(host, list) else [host], port if isinstance(port, list) else [port]
        for index, generation in enumerate(generations):
            own_host, own_port = (
                hosts[index * len(hosts) // len(generations)],
                ports[index * len(ports) // len(generations)],
            )
            address = join_address(own_host.strip("[]"), own_port or BOOTSTRAP_PORT)
            generation.request = msgspec.structs.replace(generation.request, prefill_job=address)


def prefill_reply(host: str, port: int | None) -> dict[str, Any]:
    """A sidecar copies `kv_transfer_params` into its request to the decode job."""
    return {
        "choices": [],
        "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
        "kv_transfer_params": {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_host": host,
            "remote_port": port,
        },
    }
