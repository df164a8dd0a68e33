"""What the API process carries. The launcher, scheduler and API are real; a stand-in worker makes up the tokens.

python benchmarks/api_load.py [throughput] [disconnects]
"""

import asyncio
import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import aiohttp
import numpy as np
import psutil

from moesaic.cli import main as cli
from moesaic.protocol.commands import Answer
from moesaic.protocol.steps import Capacity, StepPlan, StepResult, WorkerReady, pack, unpack

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"  # for its tokenizer


def serve(step_seconds, port):
    def run_worker(job, this_rank, store, connect, *_):
        link = connect(b"")
        capacity = Capacity(page_size=16, pages=2**17, rows=2048, step_tokens=16384, context_length=2**17)
        link.send(WorkerReady(rank=0, host="localhost", pid=os.getpid(), capacity=capacity, backends={}))
        lengths, rng, due = np.zeros(capacity.rows, np.int32), np.random.default_rng(0), 0.0
        while isinstance(plan := link.receive(), StepPlan):
            group, now = plan.group, time.monotonic()
            due = max(due, now - step_seconds) + step_seconds
            for admission in group.admitted:
                lengths[admission.row] = len(unpack(admission.token_ids))
            counts = unpack(group.starts) + unpack(group.counts) >= lengths[unpack(group.rows)]
            tokens = pack(rng.integers(300, 49000, counts.sum()))
            time.sleep(max(0, due - now))
            made = dict(token_counts=pack(counts), token_ids=tokens, answer=plan.header.command and Answer())
            link.send(StepResult(step=plan.header.step, dp_rank=0, **made))

    sys.modules["moesaic.worker.main"] = types.SimpleNamespace(run_worker=run_worker, __spec__=None)
    sys.exit(cli.main(["serve", MODEL, "--load-format", "dummy", "--port", port, "--log-level", "warning"]))


@contextlib.contextmanager
def server(step_seconds):
    """Yields the URL, the API process and all of the job's processes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with psutil.Popen([sys.executable, __file__, "serve", str(step_seconds), str(port)]) as job:
        try:
            url = f"http://127.0.0.1:{port}"
            bench(url, 1, 1)
            listening = (one for one in job.children() if any(c.laddr.port == port for c in one.net_connections()))
            yield url, next(listening), job.children()
        finally:
            job.terminate()


def bench(url, streams, tokens):
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--url {url} --num-prompts {streams} --input-len 32 --output-len {tokens} --json {folder}/out.json"
        command = [sys.executable, "-m", "moesaic", "bench", "serve", "--ready-timeout", "120", *flags.split()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(folder, "out.json").read_text())


def throughput():
    for streams, tokens, step_seconds in ((256, 1000, 0.0128), (256, 4000, 0.001), (2000, 600, 0.01)):
        with server(step_seconds) as (url, api, _):
            before = sum(api.cpu_times()[:2])
            report = bench(url, streams, tokens)
            spent = sum(api.cpu_times()[:2]) - before
        print(
            f"{streams} streams of {tokens}, {streams / step_seconds:,.0f} tokens/s offered: "
            f"{report['output_tokens_per_second']:,.0f} received, {report['tokens_per_chunk']:.1f} a chunk, "
            f"p99 gap {report['inter_token_ms']['p99']:.0f} ms, API {spent / report['seconds']:.0%} of a core, "
            f"{streams * tokens / spent:,.0f} tokens per CPU second, client {report['client_cpu_share']:.0%}"
        )


async def disconnects(url, processes):
    rng, slots = random.Random(0), asyncio.Semaphore(200)

    async def one(session):
        prompt = [rng.randrange(4) for _ in range(rng.randint(1, 200))]
        body = {
            "prompt": prompt,
            "max_tokens": rng.randint(1, 100),
            "stream": rng.random() < 0.7,
            "n": rng.randint(1, 2),
        }
        async with slots:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(rng.random()), session.post("/v1/completions", json=body) as response:
                    await response.read()
                    response.raise_for_status()
                    return 0
        return 1

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        for done in range(5000, 40_001, 5000):
            left = sum(await asyncio.gather(*(one(session) for _ in range(5000))))
            await asyncio.sleep(1)
            # Cached prefixes take memory too, up to the size of the cache.
            async with session.post("/flush_cache"), session.get("/server_info") as response:
                [load] = (await response.json())["loads"]
            memory = ", ".join(f"{one.memory_info().rss / 2**20:.1f}" for one in processes)
            print(f"{done} requests, {left} of the last 5000 cut short: {load}; API, scheduler MiB: {memory}")


def main(names):
    if "throughput" in names:
        throughput()
    if "disconnects" in names:
        with server(0.01) as (url, api, children):
            asyncio.run(disconnects(url, [api, children[children.index(api) + 1]]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(float(sys.argv[2]), sys.argv[3])
    main(sys.argv[1:] or ["throughput", "disconnects"])
