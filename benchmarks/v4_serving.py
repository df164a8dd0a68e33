"""v4-rank over HTTP: 128 requests of 8K in and 1K out, then prefill and decode. `benchmarks.v4_limit` has the limits.

    python -m benchmarks.v4_serving

The decodes take their prompts from the serving run, which saves computing a million tokens again. Other flags go to
`moesaic serve`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.random_checkpoint import write_tokenizer
from benchmarks.serving import decode_rate, rates, seconds
from moesaic.cli.bench.models import Workload, write_config
from tests.launch.jobs import SERVE, Jobs

REQUESTS, INPUTS, OUTPUTS = 128, 8192, 1024


def measure(job):
    vocabulary = job.ask("/server_info")["vocab_size"]
    prompts = np.random.default_rng().integers(vocabulary, size=(REQUESTS, INPUTS)).tolist()
    yield "serving, in and out", REQUESTS * (INPUTS + OUTPUTS) / seconds(job, prompts, OUTPUTS)
    for batch in (REQUESTS, 16, 1):
        yield Workload(True, batch, INPUTS), decode_rate(job, prompts[:batch])
    for workload in (Workload(False, 16, 4096), Workload(True, 1, 131072)):
        yield workload, next(rates(job, workload, vocabulary, 1))


def main():
    with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as job:
        write_tokenizer(model := write_config("v4-rank", Path(folder, "model")))
        job.start(*SERVE, model, "--port", "0", "--load-format", "dummy", *sys.argv[1:])
        job.wait_until_ready()
        print(job.log, job.ask("/server_info")["backends"]["device"], flush=True)
        for name, rate in measure(job):
            print(f"  {name!s:22}{rate:10,.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
