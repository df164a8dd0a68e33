"""What an H200 could do at most for v4-rank's workloads, and the arithmetic. It needs no GPU.

    python -m benchmarks.v4_limit

The limit adds the time for the weights to the time for attention. Each GEMM, and each layer's attention and indexer,
takes the longer of its bytes' time and its arithmetic's. Activations and launches are left out, and routing is even.
"""

import collections
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.kernel_walk import limit
from benchmarks.serving import DECODE_TOKENS
from moesaic.cli.bench.engine import FIRST_TOKENS
from moesaic.cli.bench.models import Workload, standard_workloads, write_config
from moesaic.config.settings import Settings
from moesaic.kernels.reference import Kernels
from moesaic.launch.prepare import prepare_job
from moesaic.models.memory import MemoryNeeds

STEP_TOKENS = 16384


def dense_weights(layer):
    attention, index, shared = layer.attention, layer.attention.indexer, layer.mlp.shared
    yield from (attention.wq_a_wkv, attention.wq_b, attention.wo_a, attention.o_proj)
    yield from (shared.gate_up, shared.down, layer.mlp.router.weight)
    yield from filter(None, (attention.side_proj, index and index.wq_b))


def layer_microseconds(layer, contexts, decode):
    """`contexts` has each token's length of context. A prompt's entries are read from memory once, not once a token."""
    tokens, attention, spec, moe = len(contexts), layer.attention, layer.attention.spec, layer.mlp
    for weight in dense_weights(layer):
        yield "dense", limit(weight.nbytes, 2 * tokens * weight.shape.numel(), weight.scale is not None)
    for mixer in layer.mixers:
        yield "dense", limit(mixer.weight.nbytes, 2 * tokens * mixer.weight.numel())
    busy, share = 1 - (1 - moe.router.share) ** tokens, moe.router.share
    for weight in (moe.gate_up, moe.down):
        yield "experts", limit(busy * weight.nbytes, 2 * tokens * share * weight.shape.numel(), fp8=True)
    entries = contexts // spec.ratio if spec.ratio else 0 * contexts
    if (index := attention.indexer) is not None:
        scored, keys = entries[entries > index.spec.top_k].sum(), index.compressor.format
        yield "indexer", limit(decode * scored * keys.width, 2 * scored * index.spec.heads * keys.size)
        entries = np.minimum(entries, index.spec.top_k)
    seen = (entries + np.minimum(contexts, spec.window)).sum()
    yield "attention", limit(decode * seen * attention.format.width, 4 * seen * spec.heads * spec.head_dim)


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = str(write_config("v4-rank", Path(folder)))
        job = prepare_job(Settings(model=model, load_format="dummy", skip_tokenizer_init=True))
    layers = MemoryNeeds.from_config(job, Kernels(torch.bfloat16, torch.device("meta")), 0).layers
    head, parts = job.model.vocab_size * job.model.hidden_size, ("dense", "experts", "attention", "indexer", "LM head")
    print("| workload |", " | ".join(f"{part}, ms" for part in parts), "| limit, tokens/s |\n" + "|---" * 7 + "|")
    for workload in (*standard_workloads("v4-rank"), Workload(True, 1, 131072)):
        decode, prompts, length = workload
        if decode:
            contexts = np.full(prompts, length + FIRST_TOKENS + DECODE_TOKENS // 2)
        else:
            contexts = np.tile(np.arange(length) + 1, prompts := STEP_TOKENS // length)
        step = collections.Counter({"LM head": limit(2 * head, 2 * prompts * head)})
        for layer in layers:
            for part, microseconds in layer_microseconds(layer, contexts, decode):
                step[part] += microseconds
        times = " | ".join(f"{step[part] / 1000:.2f}" for part in parts)
        print(f"| {workload} | {times} | {len(contexts) * 1e6 / step.total():,.0f} |")


if __name__ == "__main__":
    main()
