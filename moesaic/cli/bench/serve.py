"""Load an OpenAI-compatible server with streams, and report its throughput and latency."""

import argparse
import asyncio
import contextlib
import dataclasses
import itertools
import json
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import numpy as np

from moesaic.config.errors import ConfigError

_WORDS = (
    *("time", "year", "people", "way", "day", "thing", "world", "life", "hand", "part", "child", "eye", "place"),
    *("work", "week", "case", "point", "number", "group", "problem", "fact", "water", "room", "money", "story"),
)
_LATENCIES = {
    "first_token_ms": "first token",
    "inter_token_ms": "between chunks",
    "per_output_token_ms": "per output token",
    "request_ms": "whole request",
}
_WORKLOAD = (
    *("endpoint", "num_prompts", "input_len", "output_len", "length_spread"),
    *("max_concurrency", "request_rate", "cached_prompts"),
)
_STATISTICS = ("mean", "p50", "p90", "p99", "max")


def _above_zero(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, _above_zero(int)
    add("--base-url", "--url", default="http://127.0.0.1:30000", help="the server, with or without /v1")
    add("--model", help="by default the first in /v1/models")
    add("--api-key", default=os.environ.get("OPENAI_API_KEY"), help="by default $OPENAI_API_KEY")
    add("--endpoint", choices=("completions", "chat"), default="completions", help="chat sends random words, not ids")
    add("--num-prompts", type=count, default=256)
    add("--input-len", "--random-input-len", type=count, default=1024, help="tokens, or words for chat")
    add("--output-len", "--random-output-len", type=count, default=256, help="tokens; EOS is ignored")
    add("--length-spread", type=float, default=0, metavar="SHARE", help="lengths run evenly this far to either side")
    add("--max-concurrency", "--concurrency", type=count, help="maximum open requests; by default no limit")
    add("--request-rate", "--rate", type=_above_zero(float), help="Poisson arrivals per second; by default all at once")
    add("--vocab-size", type=count, help="random ids are below this; by default the server's, or 30000")
    add("--cached-prompts", action="store_true", help="send every prompt once beforehand, to time decoding alone")
    add("--extra-body", type=json.loads, default={}, metavar="JSON", help="more request fields; null removes one")
    add("--ready-timeout", type=float, default=0, metavar="SECONDS", help="how long to wait for the server")
    add("--seed", type=int, help="by default new prompts each run, so that none is in the prefix cache")
    add("--json", "--output-file", type=Path, metavar="FILE", help="also write the report as JSON")


@dataclasses.dataclass
class Exchange:
    """What arrived and when. It is parsed after the run, to keep the client out of the measurement."""

    start: float
    reads: list[tuple[float, bytes]] = dataclasses.field(default_factory=list)
    error: str | None = None


@dataclasses.dataclass
class Result:
    start: float
    chunk_times: list[float]
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


def _carries_tokens(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    spoken = (delta.get(key) for key in ("content", "reasoning_content", "reasoning", "tool_calls"))
    return bool(choice.get("text") or choice.get("token_ids") or any(spoken))


def read_exchange(exchange: Exchange) -> Result:
    """Raises ValueError with the cause if the request failed."""
    if exchange.error is not None:
        raise ValueError(exchange.error)
    times, usage, rest, finished = [], None, b"", None
    for arrival, data in exchange.reads:
        *lines, rest = (rest + data).split(b"\n")
        payloads = (line[5:].strip() for line in lines if line.startswith(b"data:"))
        for event in (json.loads(payload) for payload in payloads if payload != b"[DONE]"):
            if event.get("error"):
                raise ValueError(f"the stream ended with {event['error']}")
            usage, choices = event.get("usage") or usage, event.get("choices") or ()
            times += [arrival] if any(map(_carries_tokens, choices)) else []
            finished = arrival if any(choice.get("finish_reason") for choice in choices) else finished
    if finished is None or usage is None:
        raise ValueError("the stream ended without a finish reason and usage")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Result(exchange.start, times or [finished], usage["prompt_tokens"], cached, usage["completion_tokens"])


async def _get(session: aiohttp.ClientSession, url: str) -> Any:
    async with session.get(url, raise_for_status=True) as response:
        return await response.json()


async def _stream(session: aiohttp.ClientSession, url: str, body: bytes) -> Exchange:
    exchange = Exchange(time.perf_counter())
    try:
        async with session.post(url, data=body) as response:
            if response.status != 200:
                exchange.error = f"HTTP {response.status}: {(await response.text(errors='replace'))[:300]}"
            async for data in response.content.iter_any():
                exchange.reads.append((time.perf_counter(), data))
    except (aiohttp.ClientError, TimeoutError) as error:
        exchange.error = f"{type(error).__name__}: {error}"
    return exchange


async def _load(
    session: aiohttp.ClientSession, url: str, bodies: list[bytes], delays: list[float], concurrency: int | None
) -> list[Exchange]:
    slots = asyncio.Semaphore(concurrency or len(bodies))

    async def one(body: bytes, delay: float) -> Exchange:
        await asyncio.sleep(delay)
        async with slots:
            return await _stream(session, url, body)

    return await asyncio.gather(*map(one, bodies, delays))


async def _discover(session: aiohttp.ClientSession, root: str, args: argparse.Namespace) -> tuple[str, int]:
    """The model's name and vocabulary size, once the server is ready."""
    deadline = time.monotonic() + args.ready_timeout
    while True:
        try:
            async with session.get(f"{root}/ready") as response:
                if response.status == 503:
                    response.raise_for_status()
            model = args.model or (await _get(session, f"{root}/v1/models"))["data"][0]["id"]
            break
        except (aiohttp.ClientError, TimeoutError, LookupError) as error:
            if time.monotonic() >= deadline:
                raise ConfigError(
                    f"Cannot use the server at {root} ({error}). Check --base-url, --api-key and --ready-timeout."
                ) from None
            await asyncio.sleep(0.5)
    vocab_size = 30000
    with contextlib.suppress(aiohttp.ClientError, LookupError):  # other servers do not say
        vocab_size = (await _get(session, f"{root}/server_info"))["vocab_size"]
    return model, args.vocab_size or vocab_size


def _body(args: argparse.Namespace, model: str, token_ids: list[int], output_len: int) -> bytes:
    prompt: dict[str, Any] = {"prompt": token_ids}
    if args.endpoint == "chat":
        text = " ".join(_WORDS[token % len(_WORDS)] for token in token_ids)
        prompt = {"messages": [{"role": "user", "content": text}]}
    fields = {"model": model, **prompt, "max_tokens": output_len, "temperature": 0, "ignore_eos": True}
    fields |= {"stream": True, "stream_options": {"include_usage": True}} | args.extra_body
    return msgspec.json.encode({name: value for name, value in fields.items() if value is not None})


def _lengths(mean: int, args: argparse.Namespace, random: np.random.Generator) -> list[int]:
    """Evenly spaced and then shuffled, so that every run has the same total."""
    shares = np.linspace(-1, 1, args.num_prompts) if args.num_prompts > 1 else np.zeros(1)
    return [max(round(mean * (1 + args.length_spread * share)), 1) for share in random.permutation(shares).tolist()]


async def _measure(args: argparse.Namespace) -> dict[str, Any]:
    root = args.base_url.rstrip("/").removesuffix("/v1")
    url = f"{root}/v1/{'chat/' if args.endpoint == 'chat' else ''}completions"
    headers = {"Content-Type": "application/json"} | (
        {"Authorization": f"Bearer {args.api_key}"} if args.api_key else {}
    )
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=3600)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), headers=headers, timeout=timeout
    ) as session:
        model, vocab_size = await _discover(session, root, args)
        random = np.random.default_rng(args.seed)
        input_lens = _lengths(args.input_len, args, random)
        spare, *prompts = (random.integers(vocab_size, size=size).tolist() for size in (args.input_len, *input_lens))
        warm = [_body(args, model, prompt, 1) for prompt in (prompts if args.cached_prompts else [spare])]
        try:
            for exchange in await _load(session, url, warm, [0.0] * len(warm), args.max_concurrency):
                read_exchange(exchange)
        except ValueError as error:
            raise ConfigError(f"The warm-up request failed: {error}") from None

        output_lens = _lengths(args.output_len, args, random)
        bodies = [_body(args, model, *asked) for asked in zip(prompts, output_lens, strict=True)]
        gaps = random.exponential(1 / args.request_rate if args.request_rate else 0, len(bodies) - 1)
        start, cpu = time.perf_counter(), time.process_time()
        exchanges = await _load(session, url, bodies, [0.0, *np.cumsum(gaps).tolist()], args.max_concurrency)
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    workload = {"model": model} | {name: getattr(args, name) for name in _WORKLOAD}
    return {"version": 1, "workload": workload, **summarise(exchanges, seconds), "client_cpu_share": cpu / seconds}


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    values = np.array(seconds) * 1000
    return dict(
        zip(_STATISTICS, [float(values.mean()), *np.percentile(values, (50, 90, 99, 100)).tolist()], strict=True)
    )


def summarise(exchanges: list[Exchange], seconds: float) -> dict[str, Any]:
    results, errors = [], []
    for exchange in exchanges:
        try:
            results.append(read_exchange(exchange))
        except ValueError as error:
            errors.append(str(error))
    prompt_tokens, output_tokens = sum(one.prompt_tokens for one in results), sum(one.output_tokens for one in results)
    spans = [(one.chunk_times[-1] - one.chunk_times[0], one.output_tokens - 1) for one in results]
    return {
        "completed": len(results),
        "failed": len(errors),
        "first_error": errors[0] if errors else None,
        "seconds": seconds,
        "prompt_tokens": prompt_tokens,
        "cached_tokens": sum(one.cached_tokens for one in results),
        "output_tokens": output_tokens,
        "requests_per_second": len(results) / seconds,
        "prompt_tokens_per_second": prompt_tokens / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "tokens_per_chunk": output_tokens / max(1, sum(len(one.chunk_times) for one in results)),
        "first_token_ms": _spread([one.chunk_times[0] - one.start for one in results]),
        "inter_token_ms": _spread([b - a for one in results for a, b in itertools.pairwise(one.chunk_times)]),
        "per_output_token_ms": _spread([span / later for span, later in spans if later > 0]),
        "request_ms": _spread([one.chunk_times[-1] - one.start for one in results]),
    }


def _table(report: dict[str, Any]) -> str:
    lines = [
        "{completed:,} requests in {seconds:.2f} s ({requests_per_second:,.1f}/s), {failed:,} failed",
        "prompt  {prompt_tokens:>12,} tokens {prompt_tokens_per_second:>12,.0f}/s  ({cached_tokens:,} cached)",
        "output  {output_tokens:>12,} tokens {output_tokens_per_second:>12,.0f}/s  ({tokens_per_chunk:.2f} per chunk)",
        "this client used {client_cpu_share:.0%} of a core\n",
    ]
    rows = [line.format(**report) for line in lines] + [f"{'ms':<18}" + "".join(f"{one:>10}" for one in _STATISTICS)]
    for key, label in _LATENCIES.items():
        if report[key] is not None:
            rows.append(f"{label:<18}" + "".join(f"{value:>10,.1f}" for value in report[key].values()))
    return "\n".join(rows)


def run(args: argparse.Namespace) -> int:
    if not isinstance(args.extra_body, dict):
        raise ConfigError("--extra-body must be a JSON object.")
    if not 0 <= args.length_spread < 1:
        raise ConfigError(f"--length-spread must be at least 0 and below 1, not {args.length_spread}.")
    if args.json is not None and not args.json.parent.is_dir():
        raise ConfigError(f"--json names a file in {args.json.parent}, which is not a folder.")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    report = asyncio.run(_measure(args))
    print(_table(report))
    if args.json is not None:
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    if report["failed"]:
        print(f"The first failure: {report['first_error']}", file=sys.stderr)
    return 1 if report["failed"] else 0
