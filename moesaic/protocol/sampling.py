"""How one request's tokens are chosen, and when it stops."""

import msgspec


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    max_tokens: int | None = 16  # None runs to the end of the context
    temperature: float = 1.0  # 0 is greedy
    top_k: int = -1  # -1 and 0 keep every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    repetition_penalty: float = 1.0  # over the prompt and the output
    presence_penalty: float = 0.0  # over the output
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None

    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    min_tokens: int = 0

    # How many of the likeliest tokens to report beside each chosen or given one; None reports nothing. They are the
    # model's own log-probabilities, before temperature, penalties and truncation.
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    detokenize: bool = True
    skip_special_tokens: bool = True


class TokenLogprobs(msgspec.Struct, frozen=True, array_like=True):
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]
