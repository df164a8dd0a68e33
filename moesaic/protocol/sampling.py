"""How one request's tokens are chosen, and when it stops."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from moesaic.config.checks import INT32_MAX, Count, Positive, Text, check_fields
from moesaic.config.errors import ConfigError


class ThinkingBudget(msgspec.Struct, frozen=True):
    """After `tokens` tokens of reasoning the sampler writes its closing tag. Tags are given as token ids."""

    tokens: Count
    closer: Annotated[tuple[Count, ...], Meta(min_length=1)]
    opener: tuple[Count, ...] = ()  # empty if the prompt has opened the reasoning
    call_openers: tuple[Annotated[tuple[Count, ...], Meta(min_length=1)], ...] = ()  # a tool call is never cut into


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    max_tokens: Positive | None = 16  # None runs to the end of the context
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0  # 0 is greedy
    top_k: Annotated[int, Meta(ge=-1, le=INT32_MAX)] = -1  # -1 and 0 keep every token
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None

    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0  # over the prompt and the output
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0  # over the output
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    logit_bias: dict[Count, Annotated[float, Meta(ge=-100, le=100)]] | None = None

    # At most one of these constrains the output. Front ends turn the first two into the third, which is llguidance's.
    json_schema: dict[str, Any] | None = None
    regex: Text | None = None
    grammar: Text | None = None

    stop: Text | list[Text] | None = None
    stop_token_ids: list[Count] | None = None
    ignore_eos: bool = False
    min_tokens: Count = 0
    thinking_budget: ThinkingBudget | None = None  # made by the chat routes, which know the tags

    # How many of the likeliest tokens to report beside each chosen or given one; None reports nothing. They are the
    # model's own log-probabilities, before temperature, penalties and truncation.
    logprobs: Count | None = None
    prompt_logprobs: Count | None = None
    return_routed_experts: bool = False

    detokenize: bool = True
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        check_fields(self)
        if (self.json_schema is not None) + (self.regex is not None) + (self.grammar is not None) > 1:
            raise ConfigError("Only one of json_schema, regex and grammar may be given.")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ConfigError(f"min_tokens ({self.min_tokens}) must not be more than max_tokens ({self.max_tokens}).")


class TokenLogprobs(msgspec.Struct, frozen=True, array_like=True):
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


_PACKED_POSITIONS = 256
_PIECE = msgspec.msgpack.Decoder(list[TokenLogprobs])


def pack_logprobs(entries: list[TokenLogprobs]) -> list[bytes]:
    """A prompt's entries as objects take six times the memory, and decoding them all at once pauses every stream."""
    starts = range(0, len(entries), _PACKED_POSITIONS)
    return [msgspec.msgpack.encode(entries[start : start + _PACKED_POSITIONS]) for start in starts]


def unpack_logprobs(pieces: Iterable[bytes]) -> Iterator[TokenLogprobs]:
    for piece in pieces:
        yield from _PIECE.decode(piece)
