"""v3-rank with DeepSeek-V3.2's indexer beside the same model with dense attention, in one process.

    python -m benchmarks.sparse_attention --decode 32x65536 --chunk 4096x131072

A decode NxL is a step of N requests of L tokens. A chunk NxL is the last N tokens of a prompt of L. The caches hold
random values, so selections are spread evenly over the context. Steps go straight to a worker, with no scheduler.
"""

import argparse
import gc
import tempfile
from pathlib import Path

import torch

from benchmarks.step_profile import account, admit, make_plan, step_milliseconds
from moesaic.attention.sparse import INDEX_KEY_SCALES, INDEX_KEYS
from moesaic.cli.bench.models import write_config
from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings
from moesaic.launch.prepare import prepare_job
from moesaic.protocol.steps import GroupPlan, StepHeader, StepPlan, pack
from moesaic.worker.main import load_runner
from tests.checkpoints import edit_config


def load(model_type, layers, decodes, chunks):
    longest = max(length for _, length in decodes + chunks) + 64
    sizes = dict(
        attention_backend="triton",
        context_length=longest,
        max_total_tokens=max([longest, *(count * (length + 64) for count, length in decodes)]),
        max_running_requests=max([1, *(count for count, _ in decodes)]),
        chunked_prefill_size=max(count for count, _ in decodes + chunks),
    )
    with tempfile.TemporaryDirectory() as folder:
        edit_config(write_config("v3-rank", Path(folder)), model_type=model_type, num_hidden_layers=layers)
        job = prepare_job(Settings(model=folder, load_format="dummy", skip_tokenizer_init=True, **sizes))
    runner, _ = load_runner(job, RankPlacement(), torch.distributed.HashStore())
    for kv in map(runner.state.kv_cache.layer, range(layers)):
        if INDEX_KEYS in kv:
            kv[INDEX_KEYS].copy_(torch.randn_like(kv[INDEX_KEYS], dtype=torch.bfloat16) * 100)
            kv[INDEX_KEY_SCALES].fill_(0.01)
    return runner


def chunk_plan(count, length):
    group = GroupPlan(rows=pack([0]), starts=pack([length - count]), counts=pack([count]))
    return StepPlan(StepHeader(step=0, group_tokens=pack([count])), group)


def measure(model_type, layers, decodes, chunks):
    runner, times = load(model_type, layers, decodes, chunks), {}
    steps = [(f"decode {n} x {length}", n, length, make_plan(runner, n, length, True)) for n, length in decodes]
    steps += [(f"chunk of {n} ending at {length}", 1, length, chunk_plan(n, length)) for n, length in chunks]
    with runner.decoder.kernels.compiling():
        for *_, plan in steps:
            runner.run(plan)
    for name, requests, length, plan in steps:
        admit(runner, requests, length)
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        with torch.cuda.stream(torch.cuda.Stream()):
            runner.run(plan)
            if plan.header.graph_bucket:
                runner.capture(plan)
        torch.cuda.synchronize()
        times[name] = step_milliseconds(runner, plan, 20 if plan.header.graph_bucket else 1)
        working = (torch.cuda.max_memory_allocated() - held) / 2**30
        print(f"{model_type}, {name}: {times[name]:.2f} ms, in {working:.2f} GiB of working memory", flush=True)
        if runner.job.model.indexer or plan.header.graph_bucket:
            account(runner, plan)
    return times


def size(text):
    count, length = map(int, text.split("x"))
    return count, length


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--decode", nargs="*", type=size, default=[(32, 65536)], metavar="NxL")
    parser.add_argument("--chunk", nargs="*", type=size, default=[], metavar="NxL")
    parser.add_argument("--layers", type=int, default=16)
    args, results = parser.parse_args(), []
    for each in ("deepseek_v32", "deepseek_v3"):
        with torch.inference_mode():
            results.append(measure(each, args.layers, args.decode, args.chunk))
        gc.collect()
        torch.cuda.empty_cache()
    print(f"\n{torch.cuda.get_device_name()}\n| step | sparse, ms | dense, ms | ratio |")
    for step, sparse in results[0].items():
        print(f"| {step} | {sparse:.2f} | {results[1][step]:.2f} | {results[1][step] / sparse:.2f} |")
