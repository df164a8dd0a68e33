"""What constrained requests cost a plain stream beside them, on a real server with random weights.

python -m benchmarks.grammar_cost TOKENIZER_JSON [--model v3-rank] [--batches 16 128] [serve's flags]
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from moesaic.cli.bench.models import BUILT_IN, write_config

WARM_TOKENS, TIMED_TOKENS = 16, 96
PERSON = {"name": {"type": "string", "maxLength": 30}, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
ITEM = {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False}
# None of these ends while it is being timed.
SCHEMA = {"structured_outputs": {"json": {"type": "array", "items": ITEM, "minItems": 1000}}}
FREE_TEXT = {"regex": "(?s:.*)</think>7 7 7"}  # as the reasoning before an answer is


def huge(salt):
    fields = {f"{salt}{n}": {"type": "string"} for n in range(5000)}
    return {"structured_outputs": {"json": {"type": "object", "properties": fields, "required": list(fields)}}}


def body(fields, tokens=4000, **options):
    return {"prompt": list(range(1000, 1008)), "max_tokens": tokens, **(fields or {"ignore_eos": True}), **options}


async def complete(session, request):
    async with session.post("/v1/completions", json=request) as response:
        assert response.status == 200, await response.text()


async def running(session):
    async with session.get("/v1/loads") as response:
        return sum(load["num_running_reqs"] for load in (await response.json())["loads"])


@contextlib.asynccontextmanager
async def beside(session, groups):
    """Keeps requests running: a count for each set of fields."""
    others = [asyncio.ensure_future(complete(session, body(fields, n=count))) for fields, count in groups if count]
    total = sum(count for _, count in groups)
    while await running(session) != total:
        assert not any(other.done() for other in others), others
        await asyncio.sleep(0.01)
    yield
    assert await running(session) >= total, "a request ended early"
    for other in others:
        other.cancel()
    while await running(session):
        await asyncio.sleep(0.01)


async def dispatched(session):
    """Yields the time of each of a plain stream's tokens."""
    async with session.post("/v1/completions", json=body({}, stream=True, return_token_ids=True)) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                for _ in json.loads(line[6:])["choices"][0]["token_ids"]:
                    yield time.perf_counter()


async def step_ms(session, groups):
    async with beside(session, groups), contextlib.aclosing(dispatched(session)) as stream:
        times = [await anext(stream) for _ in range(WARM_TOKENS + TIMED_TOKENS + 1)]
    return (times[-1] - times[WARM_TOKENS]) / TIMED_TOKENS * 1000


async def longest_gap_ms(session, fields):
    async with contextlib.aclosing(dispatched(session)) as stream:
        times = [await anext(stream) for _ in range(WARM_TOKENS)][-1:]
        other = asyncio.ensure_future(complete(session, body(fields, tokens=8)))
        while not other.done():
            times.append(await anext(stream))
        other.result()
    return max(after - before for before, after in itertools.pairwise(times)) * 1000


async def measure(url, server, batches):
    async with aiohttp.ClientSession(url) as session:
        while True:
            assert server.poll() is None
            with contextlib.suppress(aiohttp.ClientError):
                async with session.get("/ready", raise_for_status=True):
                    break
            await asyncio.sleep(0.2)
        await complete(session, body(SCHEMA, tokens=8))
        for name, fields in (("plain", {}), ("5,000-field", huge("a")), ("5,000-field", huge("b"))):
            print(f"longest gap as a {name} request joins: {await longest_gap_ms(session, fields):.1f} ms", flush=True)
        for batch in batches:
            rest = batch - 1
            for name, fields, count in (
                ("plain", {}, 0),
                ("schema", SCHEMA, 1),
                ("schema", SCHEMA, rest),
                ("free text", FREE_TEXT, rest),
                ("plain", {}, 0),
            ):
                ms = await step_ms(session, [(fields, count), ({}, rest - count)])
                print(f"batch {batch}, {count} constrained ({name}): {ms:.2f} ms a token", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("tokenizer")
    parser.add_argument("--model", default="v3-rank", help=f"{' or '.join(BUILT_IN)}, or a config.json")
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 128])
    args, flags = parser.parse_known_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        write_config(args.model, Path(folder)) if args.model in BUILT_IN else shutil.copy(args.model, folder)
        shutil.copy(args.tokenizer, Path(folder, "tokenizer.json"))
        Path(folder, "generation_config.json").write_text('{"eos_token_id": 1}')
        command = [sys.executable, "-m", "moesaic", "serve", folder, "--load-format", "dummy", "--port", str(port)]
        with subprocess.Popen([*command, "--log-level", "warning", *flags]) as server:
            try:
                asyncio.run(measure(f"http://127.0.0.1:{port}", server, args.batches))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
