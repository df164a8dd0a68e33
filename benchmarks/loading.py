"""How fast one rank loads FP8 layers with DeepSeek-V3's dimensions from the page cache, in three layouts.

The rate counts the bytes that the rank keeps. From the checkout: python -m benchmarks.loading
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from moesaic.cli.bench.models import write_config
from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings
from moesaic.kernels.reference import Kernels
from moesaic.launch.prepare import prepare_job
from moesaic.models.build import DecoderBuilder, load_weights
from moesaic.parallel.groups import Groups
from moesaic.weights.dummy import RandomWeights
from moesaic.weights.manifest import Manifest
from moesaic.worker.startup.device import claim_device
from moesaic.worker.startup.loading import open_source
from tests.checkpoints import edit_config

LAYOUTS = {
    "one rank": dict(tp_size=1),
    "DP 8, EP 8": dict(tp_size=8, attn_dp_size=8, ep_size=8),
    "plain TP 8": dict(tp_size=8),
}


def build(job, source, device):
    kernels = Kernels(torch.bfloat16, device)
    return DecoderBuilder(job, Groups.unconnected(job.layout, 0), kernels, source, device).decoder()


def write_checkpoint(folder, layers, experts):
    """A loader cannot tell what the values are, so all are ones."""
    sizes = dict(num_hidden_layers=layers, first_k_dense_replace=0, n_routed_experts=experts, vocab_size=16384)
    edit_config(write_config("v3-rank", folder), **sizes)
    job, meta = (
        prepare_job(Settings(model=str(folder), load_format="dummy", skip_tokenizer_init=True, tp_size=1)),
        torch.device("meta"),
    )
    tensors = list(Manifest(build(job, RandomWeights(job.model, meta), meta).weights, job.model).tensors.values())
    for first in range(0, len(tensors), 100):
        shard = {name: torch.ones(shape, dtype=dtype) for name, shape, dtype in tensors[first : first + 100]}
        save_file(shard, folder / f"model-{first:06}.safetensors")


def timed_load(job, decoder):
    start = time.perf_counter()
    load_weights(decoder, open_source(job, decoder.kernels.device), decoder.expert_layout.placement)
    if decoder.kernels.device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--experts", type=int, default=64)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), args.layers, args.experts)
        for name, layout in LAYOUTS.items():
            job = prepare_job(Settings(model=folder, context_length=1024, skip_tokenizer_init=True, **layout))
            device = claim_device(job, RankPlacement())
            decoder = build(job, open_source(job, device), device)
            size, seconds = decoder.weights.nbytes / 1e9, statistics.median(timed_load(job, decoder) for _ in range(5))
            print(
                f"{name:12}{size:6.2f} GB at {size / seconds:5.1f} GB/s ({device}, {torch.get_num_threads()} threads)"
            )
            del decoder


if __name__ == "__main__":
    main()
