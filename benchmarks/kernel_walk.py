"""Each GEMM and attention kernel of a model, as one rank of a layout runs it, beside the card's limit.

    python -m benchmarks.kernel_walk FOLDER... --layouts tp8 ep16

A folder needs only a config.json. `tpN` gives a rank an Nth of the heads and of each expert's width. `epN` is DP
attention with an Nth of the experts. There is no communication. Each operation is timed apart from the rest of its
step, on the operands that the step gave it. A row is marked if it takes over a tenth of its layer and is far from its
limit. Decode attention has a second row, which adds the merge of the KV splits and MLA's projection out of the latent
space to the time, but not to the limit.
"""

import argparse
import collections
import contextlib
import functools
import time
from unittest import mock

import torch
from msgspec.structs import replace

from benchmarks.step_profile import admit, make_plan
from moesaic.config.job import RankPlacement
from moesaic.config.model import GqaSpec, LayerSpec
from moesaic.config.settings import Settings
from moesaic.kernels.gpu.timing import Stopwatch
from moesaic.launch.prepare import prepare_job
from moesaic.worker.batches import runs_of
from moesaic.worker.main import load_runner

LAYERS = 5  # the last is left out, since it skips most of a prompt
BYTES_PER_SECOND, BF16_FLOPS, FP8_FLOPS = 4.25e12, 790e12, 1449e12  # of an H200
GOOD_SHARE = {True: 0.7, False: 0.55}  # of the limit, in decode and in prefill
OPERATIONS = ("linear", "linear_split_k", "add_linear", "linear_rotating", "experts", "attend_paged", "attend_prefill")


def one_rank(model, layout):
    """A model of a few MoE layers whose arithmetic is that of one rank."""
    attention, moe, ranks = model.layers[-1].attention, model.moe, int(layout[2:])
    if layout.startswith("tp"):
        attention = replace(attention, heads=attention.heads // ranks)
        moe = replace(moe, width=-(-moe.width // ranks // 128) * 128)
        if isinstance(attention, GqaSpec):
            attention = replace(attention, kv_heads=max(attention.kv_heads // ranks, 1))
    else:
        moe = replace(moe, experts=max(moe.experts // ranks, moe.top_k), groups=1, top_groups=1)
    if not isinstance(attention, GqaSpec):
        attention = replace(attention, indexer=None)  # `benchmarks.sparse_kernels` has those kernels
    return replace(model, layers=(LayerSpec(attention, moe),) * LAYERS, moe=moe, vocab_size=4096, eos_token_ids=())


def limit(size, operations, fp8=False):
    return 1e6 * max(size / BYTES_PER_SECOND, operations / (FP8_FLOPS if fp8 else BF16_FLOPS))


def label_and_limit(name, arguments, prompts, length):
    """The limit is in microseconds, and leaves out activations."""
    if name == "experts":
        _, routing, gate_up, down, _ = arguments
        counts, size = routing.buckets.counts, (gate_up.nbytes + down.nbytes) / gate_up.shape[0]
        operations = 2 * int(counts.sum()) * (gate_up.shape[1:].numel() + down.shape[1:].numel())
        return "experts", limit(size * int((counts > 0).sum()), operations, gate_up.format.input_quant is not None)
    if name == "attend_paged":
        queries, kv_cache, *_, kv_b_proj, _ = arguments
        sizes = queries.shape[2] + (queries.shape[2] if kv_b_proj is None else kv_b_proj.shape[1])
        return "attention", limit(
            prompts * length * kv_cache[0].nbytes, 2 * prompts * length * queries.shape[1] * sizes
        )
    if name == "attend_prefill":
        heads = arguments[0]
        rotary = 0 if heads.rotary_keys is None else heads.rotary_keys.shape[1]
        sizes = heads.keys.shape[2] + rotary + heads.values.shape[2]
        return "attention", limit(0, prompts * length**2 * heads.queries.shape[1] * sizes)
    x, weight = arguments[:2]
    operations = 2 * len(x.data) * weight.shape.numel()
    return f"N {weight.shape[0]}, K {weight.shape[1]}", limit(weight.nbytes, operations, weight.scale is not None)


def recorded_calls(runner, step):
    kernels, calls = runner.decoder.kernels, []

    def record(name, operation, *arguments):
        calls.append((name, operation, arguments))
        return operation(*arguments)

    with contextlib.ExitStack() as patches:
        for name in OPERATIONS:
            patches.enter_context(
                mock.patch.object(kernels, name, functools.partial(record, name, getattr(kernels, name)))
            )
        runner._forward(step)
    return calls[: len(calls) // LAYERS * (LAYERS - 1)]


def walk(runner, title, size, decode, stopwatch):
    prompts, length = map(int, size.split("x"))
    admit(runner, prompts, length)
    plan = make_plan(runner, prompts, length, decode)
    step = runner.batches.build(plan.header, runs_of(plan.group), [], runner._graph_inputs if decode else None)
    with runner.decoder.kernels.compiling():
        runner._forward(step)
    if decode:  # a prefill just before has lowered the clock
        torch.cuda.synchronize()
        time.sleep(0.2)
    layer = stopwatch.microseconds([lambda: runner._forward(step)]) / LAYERS
    calls, limits = collections.defaultdict(list), collections.defaultdict(float)
    for name, operation, arguments in recorded_calls(runner, step):
        label, least = label_and_limit(name, arguments, prompts, length)
        calls[label].append(functools.partial(operation, *arguments))
        limits[label] += least / (LAYERS - 1)
    print(f"{title}, {'decode' if decode else 'prefill'} {size}: {layer:.0f} us a layer")

    def report(label, own, least, one_kernel=True):
        taken = stopwatch.microseconds(own) * len(own) / (LAYERS - 1)
        mark = " <" * (one_kernel and taken > layer / 10 and least / taken < GOOD_SHARE[decode])
        print(f"  {label:20}{taken:9.1f} us{taken / layer:6.0%} of it{least / taken:6.0%} of its limit{mark}")

    for label, own in calls.items():
        if decode and label == "attention":
            with mock.patch.multiple(runner.decoder.kernels, _merge=mock.DEFAULT, _project=mock.DEFAULT):
                report(label, own, limits[label])
            report("  with the merge", own, limits[label], one_kernel=False)
        else:
            report(label, own, limits[label])


def skew(runner):
    """Longer rows of the router win more tokens."""
    torch.manual_seed(0)
    for moe in runner.decoder.moe_blocks.values():
        weight = moe.router.weight.data
        weight *= torch.empty_like(weight[:, :1]).log_normal_(0, 0.4)


def walk_model(folder, layout, args, stopwatch):
    job = prepare_job(Settings(model=folder, load_format="dummy", skip_tokenizer_init=True, max_total_tokens=1 << 20))
    job = replace(job, model=one_rank(job.model, layout))
    runner, _ = load_runner(job, RankPlacement(), torch.distributed.HashStore())
    for routing in "even", "skewed":
        for size in args.decode + args.prefill:
            walk(runner, f"{folder}, {layout}, {routing}", size, size in args.decode, stopwatch)
        skew(runner)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", metavar="FOLDER")
    parser.add_argument("--layouts", nargs="+", default=["tp8", "ep16"], metavar="tpN|epN")
    parser.add_argument("--decode", nargs="*", default=["16x4096", "128x4096"], metavar="NxL")
    parser.add_argument("--prefill", nargs="*", default=["2x4096"], metavar="NxL")
    arguments = parser.parse_args()
    with torch.inference_mode():
        timer = Stopwatch()
        for each in arguments.folders:
            for rank_layout in arguments.layouts:
                walk_model(each, rank_layout, arguments, timer)
