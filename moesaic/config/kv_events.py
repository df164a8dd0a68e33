"""`--kv-events-config`, whose fields are vLLM's."""

import re
from typing import Any, Literal

import msgspec

from moesaic.config.checks import Count
from moesaic.config.errors import ConfigError


class KvEventsConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    enable_kv_cache_events: bool = True
    publisher: Literal["zmq", "null"] = "zmq"
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    topic: str = ""
    buffer_steps: Count = 10_000
    hwm: Count = 100_000
    max_queue_size: Count = 100_000  # not used, since events are sent as they happen


def read_kv_events_config(given: dict[str, Any] | None) -> KvEventsConfig | None:
    """None if no events are wanted."""
    if given is None:
        return None
    try:
        config = msgspec.convert(given, KvEventsConfig)
    except msgspec.ValidationError as error:
        raise ConfigError(f"--kv-events-config is not valid: {error}.") from None
    for endpoint in (config.endpoint, config.replay_endpoint):
        if endpoint is not None and not re.fullmatch(r"tcp://[^/]+:\d{1,5}", endpoint):
            raise ConfigError(f"--kv-events-config takes endpoints such as tcp://*:5557, not {endpoint!r:.60}.")
    return config if config.enable_kv_cache_events and config.publisher == "zmq" else None
