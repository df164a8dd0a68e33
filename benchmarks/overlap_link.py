"""Two-batch overlap over a real, slow link: two CPU ranks in network namespaces of their own, with `tc` limiting the
rate between them. It needs root.

    python -m benchmarks.overlap_link

Two servers, one with overlap and one without, take turns at the same prefills, so both meet the same noise.
"""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from moesaic.cli.bench.models import write_config
from tests.checkpoints import edit_config
from tests.launch.jobs import SERVE, Jobs, Nodes

# v2-lite, cut down until a core runs a prompt in about a second.
SIZES = dict(
    hidden_size=1024, num_hidden_layers=8, first_k_dense_replace=0, vocab_size=512, num_attention_heads=4,
    kv_lora_rank=128, n_routed_experts=16, num_experts_per_tok=4, moe_intermediate_size=256, n_shared_experts=1,
)  # fmt: skip
PROMPT_TOKENS = 512
FLAGS = "--load-format dummy --skip-tokenizer-init --device cpu --port 0 --max-total-tokens 4096 --context-length 2048"


def start(stack, nodes, folder, overlap):
    (folder / str(overlap)).mkdir()
    job = stack.enter_context(Jobs(folder / str(overlap)))
    flags = f"{FLAGS} --tp-size 2 --attn-dp-size 2 --ep-size 2 --nnodes 2 --disable-radix-cache"
    flags += f" --dist-init-addr {nodes.ADDRESSES[0]}:{29500 + 100 * overlap}"
    flags += " --enable-two-batch-overlap --tbo-min-tokens 0" * overlap
    secret = os.urandom(16).hex()
    for node in range(2):
        job.start(
            *nodes.on(node), *SERVE, folder / "model", *flags.split(), "--node-rank", node, MOESAIC_JOB_SECRET=secret
        )
    job.wait_until_ready()
    return job


def limit(nodes, megabits):
    for name in nodes.names:
        shape = f"tbf rate {megabits}mbit burst 64kb latency 500ms" if megabits else "pfifo"
        # The ranks' own cores move the packets, so small ones would cost them more than the waiting does.
        subprocess.run(["ip", "-n", name, "link", "set", "wire", "mtu", "60000"], check=True)
        subprocess.run(["tc", "-n", name, "qdisc", "replace", "dev", "wire", "root", *shape.split()], check=True)


def seconds(job, prompts):
    start = time.perf_counter()
    job.ask("/generate", dict(input_ids=prompts, sampling_params=dict(max_new_tokens=1, temperature=0)))
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabits", nargs="+", type=int, default=[0, 400, 200, 100], help="a second; 0 is no limit")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    prompts = [random.Random(group).choices(range(SIZES["vocab_size"]), k=PROMPT_TOKENS) for group in range(2)]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        edit_config(write_config("v2-lite", folder / "model"), **SIZES)
        nodes = stack.enter_context(Nodes(f"moesaic-overlap-{os.getpid()}"))
        limit(nodes, 0)  # a connection takes its packet size as it opens
        jobs = [start(stack, nodes, folder, overlap) for overlap in (False, True)]
        print(f"Seconds to prefill {PROMPT_TOKENS} tokens on each rank: median (least to most) of {args.repeats}.")
        print(f"{'Mbit/s':>10}{'overlap off':>24}{'overlap on':>24}{'gain':>8}")
        for megabits in args.megabits:
            limit(nodes, megabits)
            _, *rounds = [[seconds(job, prompts) for job in jobs] for _ in range(1 + args.repeats)]
            off, on = times = list(zip(*rounds, strict=True))
            cells = [f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in times]
            gain = statistics.median(off) / statistics.median(on) - 1
            print(f"{megabits or 'no limit':>10}{cells[0]:>24}{cells[1]:>24}{gain:+8.0%}", flush=True)
