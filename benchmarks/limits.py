"""A real server with default settings, at its limits.

python -m benchmarks.limits streams    # 256 streams over HTTP, detokenised, beside the same work offline, on v2-lite
python -m benchmarks.limits memory     # a prompt of 128K tokens among other requests, on v3-rank
python -m benchmarks.limits loading    # host memory while v3-rank loads from disk
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.random_checkpoint import weight_bytes, write_tokenizer, write_weights
from moesaic import LLM
from moesaic.cli.bench.engine import FIRST_TOKENS, generation_seconds
from moesaic.cli.bench.models import write_config
from moesaic.worker.startup.capacity import GIB
from tests.checkpoints import edit_config, read_config
from tests.launch.jobs import PYTHON, SERVE, Jobs, Stream

STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS, REPEATS = 256, 1024, (FIRST_TOKENS, FIRST_TOKENS + 256), 3


def start(job, folder, *flags):
    began = time.monotonic()
    job.start(*SERVE, folder, "--port", "0", "--max-restarts", "0", *flags)
    job.wait_until_ready()
    print(f"{job.log}Ready after {time.monotonic() - began:.1f} s.", flush=True)


def http_seconds(job, report, tokens):
    load = f"--num-prompts {STREAMS} --input-len {PROMPT_TOKENS} --output-len {tokens} --cached-prompts --seed 0"
    command = PYTHON, "-m", "moesaic", "bench", "serve", "--url", job.url, "--json", report
    subprocess.run([*command, *load.split()], check=True)
    return json.loads(report.read_text())["seconds"]


def rates(seconds):
    """Tokens a second in steady decoding, as `moesaic bench engine` gives them, and from the first request on."""
    runs = [[seconds(tokens) for tokens in OUTPUT_TOKENS] for _ in range(REPEATS)]
    few, many = OUTPUT_TOKENS
    steady = statistics.median(STREAMS * (many - few) / (long - short) for short, long in runs)
    return steady, statistics.median(STREAMS * many / long for _, long in runs)


def streams(job, folder):
    write_tokenizer(folder)
    vocabulary, random = read_config(folder)["vocab_size"], torch.Generator().manual_seed(0)
    prompts = torch.randint(vocabulary, (STREAMS, PROMPT_TOKENS), generator=random).tolist()
    began = time.monotonic()
    with LLM(folder, load_format="dummy", skip_tokenizer_init=True) as llm:
        print(f"Offline, ready after {time.monotonic() - began:.1f} s.", flush=True)
        generation_seconds(llm, prompts, 1)
        offline = rates(lambda tokens: generation_seconds(llm, prompts, tokens))
    start(job, folder, "--load-format", "dummy")
    served = rates(lambda tokens: http_seconds(job, folder / "report.json", tokens))
    for name, over_http, direct in zip(("steady", "whole run"), served, offline, strict=True):
        print(f"{name}: {over_http:,.0f} tokens/s over HTTP and {direct:,.0f} offline, or {over_http / direct:.1%}")


def memory(job, folder):
    start(job, folder, "--load-format", "dummy", "--skip-tokenizer-init")
    ready, cache = time.time(), Path(os.environ.get("TRITON_CACHE_DIR", Path.home() / ".triton" / "cache"))
    random = torch.Generator().manual_seed(0)
    lengths = [128 << 10, *torch.randint(1, 3000, (63,), generator=random).tolist()]
    prompts = [torch.randint(1000, (length,), generator=random).tolist() for length in lengths]
    with ThreadPoolExecutor(len(prompts)) as pool:
        opened = list(pool.map(lambda prompt: job.stream(prompt, 32), prompts))
        answers = list(pool.map(Stream.read, opened))
    free, total = torch.cuda.mem_get_info()
    print(f"{sum(len(tokens) == 32 for tokens in answers)} of {len(prompts)} answered in {time.time() - ready:.1f} s.")
    print(f"{free / GIB:.1f} of {total / GIB:.1f} GiB of GPU memory were never used.")
    print(sum(each.stat().st_mtime > ready for each in cache.iterdir()), "kernels were compiled once it was ready.")
    if errors := [stream.error for stream in opened if len(stream.tokens) != 32]:
        raise SystemExit(f"{job.log}The first failure: {errors[0]}")


def loading(job, folder):
    write_weights(folder)
    job.start(*SERVE, folder, "--port", "0", "--skip-tokenizer-init", "--max-total-tokens", "4096")
    job.wait_for_log("Rank 0 holds")
    size = weight_bytes(folder)
    statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in job.processes()]
    peak = max(int(status.split("VmHWM:")[1].split()[0]) << 10 for status in statuses)
    print(f"The checkpoint has {size / GIB:.1f} GiB. The worker's peak, mapped files included: {peak / GIB:.1f} GiB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("limit", choices=("streams", "memory", "loading"))
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Jobs(Path(scratch)) as jobs:
        model = write_config("v2-lite" if args.limit == "streams" else "v3-rank", Path(scratch) / "model")
        if args.layers:
            edit_config(model, num_hidden_layers=args.layers)
        globals()[args.limit](jobs, model)
