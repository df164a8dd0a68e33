"""The table of docs/performance.md: a server's prefill, decode and serving rates over HTTP, and its time to start.

    python -m benchmarks.serving v3-tp8 qwen3-30b glm-flash v3-rank v2-lite --json results.json
    python -m benchmarks.serving v3-tp8 --files /dev/shm

With --files the random weights are read from a checkpoint there, which is written if it is missing.
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.random_checkpoint import weight_bytes, write_tokenizer, write_weights
from moesaic.cli.bench import serve
from moesaic.cli.bench.engine import FIRST_TOKENS
from moesaic.cli.bench.models import BUILT_IN, standard_workloads, write_config
from tests.launch.jobs import SERVE, Jobs

DECODE_TOKENS = 256
USERS = (8, 64)
TURNS = "--input-len 1024 --output-len 192 --length-spread 0.5"


def seconds(job, prompts, tokens):
    began = time.perf_counter()
    answer = job.ask("/v1/completions", dict(prompt=prompts, max_tokens=tokens, temperature=0, ignore_eos=True))
    assert answer["usage"]["completion_tokens"] == len(prompts) * tokens
    return time.perf_counter() - began


def decode_rate(job, prompts):
    """They are in the prefix cache."""
    short, long = (seconds(job, prompts, FIRST_TOKENS + more) for more in (0, DECODE_TOKENS))
    return len(prompts) * DECODE_TOKENS / (long - short)


def rates(job, workload, vocabulary, repeats):
    random = np.random.default_rng()

    def new_prompts():
        return random.integers(vocabulary, size=(workload.prompts, workload.length)).tolist()

    prompts = new_prompts()
    seconds(job, prompts, FIRST_TOKENS if workload.decode else 1)
    for _ in range(repeats):
        if workload.decode:
            yield decode_rate(job, prompts)
        else:
            yield workload.prompts * workload.length / seconds(job, new_prompts(), 1)


def serving_rates(job, users, report, repeats):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    flags = f"--url {job.url} --num-prompts {3 * users} --max-concurrency {users} {TURNS}".split()
    for _ in range(repeats):
        with contextlib.redirect_stdout(io.StringIO()):
            failed = serve.run(
                parser.parse_args([*flags, "--extra-body", '{"temperature": 0.7}', "--json", str(report)])
            )
        assert not failed
        yield json.loads(report.read_text())["output_tokens_per_second"]


def measure(model, scratch, args):
    folder = write_config(model, (args.files or scratch) / model)
    write_tokenizer(folder)
    if args.files and not weight_bytes(folder):
        write_weights(folder)
    with Jobs(scratch) as job:
        began = time.monotonic()
        job.start(*SERVE, folder, "--port", "0", *["--load-format", "dummy"] * (not args.files), *args.flags.split())
        job.wait_until_ready()
        ready, info = time.monotonic() - began, job.ask("/server_info")
        print(f"{job.log}{model} on {info['backends']['device']}: ready in {ready:.1f} s", flush=True)
        runs = {str(each): rates(job, each, info["vocab_size"], args.repeats) for each in standard_workloads(model)}
        for users in USERS:
            runs[f"serving {users}"] = serving_rates(job, users, scratch / "report.json", args.repeats)
        results = []
        for name, lazy in runs.items():
            if args.only in name:
                mean = statistics.mean(each := list(lazy))
                print(f"  {name:22}{mean:10,.0f} tokens/s  ({min(each):,.0f} to {max(each):,.0f})", flush=True)
                results.append({"workload": name, "tokens_per_second": mean, "runs": each})
    return {"model": model, "ready_seconds": ready, "results": results}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=BUILT_IN)
    parser.add_argument("--files", type=Path, metavar="FOLDER")
    parser.add_argument("--flags", default="", help="for the server")
    parser.add_argument("--only", default="", metavar="TEXT", help="the workloads whose names hold this")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments, reports = parser.parse_args(), []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as temporary:
            reports.append(measure(name, Path(temporary), arguments))
        if arguments.json:
            arguments.json.write_text(json.dumps(reports, indent=2))
