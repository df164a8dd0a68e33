"""Messages between the schedulers of a decode job and a prefill job.

The decode job sends a prompt, reads the pages that it is offered, and then releases them. It uses them only once the
prefill job has answered that they were held all along, so no timeout on either side can make it use a reused page.
"""

from typing import TypeAlias

import msgspec

from moesaic.protocol.copies import KvSource
from moesaic.protocol.steps import Int32s

Facts: TypeAlias = dict[str, str]  # what the two jobs must agree on, by the name that an error gives it


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def disagreement(decode: Facts, prefill: Facts) -> str | None:
    for name, value in decode.items():
        if prefill.get(name) != value:
            return f"{name} is {value} on the decode job, but {prefill.get(name)} on the prefill job."
    return None


class Want(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """Asks for the KV of all these tokens but the last."""

    ticket: int
    facts: Facts
    token_ids: Int32s
    first_page: int  # the decode job has those before it
    cache_salt: str
    priority: int
    prompt_logprobs: int | None
    lease_seconds: float  # the pages are held until the decode job has been silent for this long


class Release(msgspec.Struct, frozen=True, tag=True):
    ticket: int


class Ping(msgspec.Struct, frozen=True, tag=True):
    """Renews these leases, and ends the sender's others."""

    tickets: list[int]


class Summary(msgspec.Struct, frozen=True):
    snapshot: int | None
    cached_tokens: int
    prompt_logprobs: list[bytes]  # packed; one for each token that follows a position that is handed over


class Offer(msgspec.Struct, frozen=True, tag=True):
    """The next pages, which every rank has written."""

    ticket: int
    sources: list[KvSource]
    pages: Int32s
    summary: Summary | None  # with the last


class Released(msgspec.Struct, frozen=True, tag=True):
    """The prefill job holds nothing more for the ticket. Without an error, every offered page was held until now."""

    ticket: int
    error: str | None = None


class Pong(msgspec.Struct, frozen=True, tag=True):
    facts: Facts  # empty while the job takes no prompts
    backlog: int  # the tokens that other decode jobs wait for
    groups: int
    cache_pages: int


ToPrefill: TypeAlias = Want | Release | Ping
ToDecode: TypeAlias = Offer | Released | Pong
