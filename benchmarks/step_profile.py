"""Where one step's GPU time goes, kernel by kernel.

    python benchmarks/step_profile.py v3-rank --decode 1x4096 128x4096 --prefill 4x4096

A kernel starts while its predecessor drains, so each is charged the time from the end of the one before to its own end.
"""

import argparse
import collections
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from moesaic.attention.compressed import CompressedAttention
from moesaic.attention.kv_cache import KV
from moesaic.cli.bench.models import BUILT_IN, write_config
from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings
from moesaic.launch.prepare import prepare_job
from moesaic.protocol.graphs import Chunk, choose_graph
from moesaic.protocol.sampling import SamplingParams
from moesaic.protocol.steps import Admission, GroupPlan, StepHeader, StepPlan, pack
from moesaic.worker.main import load_runner
from moesaic.worker.startup.capacity import make_capacity
from moesaic.worker.startup.warm_up import warm_up


def fill(attention, kv, tokens):
    if not isinstance(attention, CompressedAttention):
        kv[KV][:tokens].copy_(torch.randn_like(kv[KV][:tokens], dtype=torch.bfloat16))
        return
    for ring in attention.ring_specs():
        kv[ring.name].zero_()
    for compressor in attention._compressors:
        used, format = kv[compressor.name][: tokens // compressor.ratio], compressor.format
        used.copy_(format.encode(torch.randn(len(used), format.size, device=used.device)))


def admit(runner, prompts, length):
    """Give rows random tokens, and pages that hold random entries."""
    pages = length // runner.state.page_size + 1
    for layer in runner.decoder.all_layers:
        fill(layer.attention, runner.state.kv_cache.layer(layer.index), (prompts * pages + 1) * runner.state.page_size)
    tokens = np.random.default_rng(0).integers(runner.decoder.spec.vocab_size, size=(prompts, length))
    greedy = SamplingParams(temperature=0, seed=0)
    admitted = [
        Admission(row=row, token_ids=pack(ids), prompt_length=length, sampling=greedy, stop_token_ids=[])
        for row, ids in enumerate(tokens)
    ]
    grants = [(row, index, 1 + row * pages + index) for row in range(prompts) for index in range(pages)]
    runner.run(
        StepPlan(StepHeader(step=0, group_tokens=pack([0])), GroupPlan(admitted=admitted, page_grants=pack(grants)))
    )


def make_plan(runner, prompts, length, decode):
    count = 1 if decode else length
    bucket = next((size for size in runner.limits.graph_buckets if size >= prompts), 0) if decode else 0
    group = GroupPlan(
        rows=pack(range(prompts)), starts=pack([length - count] * prompts), counts=pack([count] * prompts)
    )
    return StepPlan(StepHeader(step=0, group_tokens=pack([prompts * count]), graph_bucket=bucket), group)


def mixed_plan(runner, prompts, length, cached, new):
    """Decodes, and the new tokens of one prompt."""
    capacity = make_capacity(runner.job, runner.limits, runner.state.kv_cache.pages - 1)
    bucket, mixed = choose_graph(capacity, [prompts + new], [Chunk(prompts, cached, new)])
    starts, counts = [length - 1] * prompts + [cached], [1] * prompts + [new]
    group = GroupPlan(rows=pack(range(prompts + 1)), starts=pack(starts), counts=pack(counts))
    return StepPlan(StepHeader(step=0, group_tokens=pack([prompts + new]), graph_bucket=bucket, mixed=mixed), group)


def step_milliseconds(runner, plan, steps):
    runner.run(plan)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        runner.run(plan)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / steps


def account(runner, plan):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        runner.run(plan)
        torch.cuda.synchronize()
    with tempfile.NamedTemporaryFile(suffix=".json") as trace:
        profile.export_chrome_trace(trace.name)
        events = json.loads(Path(trace.name).read_text())["traceEvents"]
    kernels = sorted((event for event in events if event.get("cat") == "kernel"), key=lambda e: e["ts"] + e["dur"])
    charges, previous, clock = collections.defaultdict(list), "", kernels[0]["ts"]
    for kernel in kernels:
        name, end = kernel["name"][:28], kernel["ts"] + kernel["dur"]
        charges[f"{name} {kernel['args']['grid']} after {previous}"].append(end - clock)
        previous, clock = name, end
    for label, times in charges.items():
        print(f"  {len(times):3} x {np.mean(times):8.1f} us = {sum(times) / 1000:7.3f} ms  {label}")


def load(model, **settings):
    with tempfile.TemporaryDirectory() as folder:
        path = str(write_config(model, Path(folder))) if model in BUILT_IN else model
        job = prepare_job(Settings(model=path, load_format="dummy", skip_tokenizer_init=True, **settings))
    runner, capacity = load_runner(job, RankPlacement(), torch.distributed.HashStore())
    warm_up(runner, capacity.context_length)
    return runner


def report(runner, size, decode):
    prompts, length = map(int, size.split("x"))
    admit(runner, prompts, length)
    plan = make_plan(runner, prompts, length, decode)
    milliseconds = step_milliseconds(runner, plan, 30 if decode else 4)
    rate = prompts * (1 if decode else length) * 1000 / milliseconds
    print(f"{'decode' if decode else 'prefill'} {size}: {milliseconds:.3f} ms a step, {rate:,.0f} tokens/s")
    account(runner, plan)


def report_mixed(runner, size, chunks):
    prompts, length = map(int, size.split("x"))
    admit(runner, prompts + 1, max(length, *map(sum, chunks)))
    admit(runner, prompts, length)  # so that these draw tokens
    for cached, new in chunks:
        plan = mixed_plan(runner, prompts, length, cached, new)
        launched = replace(plan, header=replace(plan.header, graph_bucket=0, mixed=False))
        served, eager = (step_milliseconds(runner, each, 6) for each in (plan, launched))
        graph = f"{'mixed ' * plan.header.mixed}graph of {plan.header.graph_bucket}" if plan != launched else "no graph"
        print(f"decode {size}, {new} new tokens after {cached}: {served:.1f} ms ({graph}); launched, {eager:.1f} ms")


def chunk(text):
    cached, _, new = text.rpartition("+")
    return int(cached or 0), int(new)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"{', '.join(BUILT_IN)}, or a folder with a config.json")
    parser.add_argument("--decode", nargs="+", default=[], metavar="NxL")
    parser.add_argument("--prefill", nargs="+", default=[], metavar="NxL")
    parser.add_argument(
        "--mixed", nargs="+", type=chunk, default=[], metavar="[CACHED+]NEW", help="prompts to add to each decode"
    )
    parser.add_argument("--kv-cache-dtype", default="auto")
    args = parser.parse_args()
    with torch.inference_mode():
        loaded = load(args.model, kv_cache_dtype=args.kv_cache_dtype)
        for asked in args.decode + args.prefill:
            report(loaded, asked, asked in args.decode)
        for asked in args.decode if args.mixed else ():
            report_mixed(loaded, asked, args.mixed)
