"""The pause after a killed worker, by the size of the weights, and what lending the memory to a trainer takes.

It writes a built-in model's files to the temporary folder. They are moved away while kept weights are recovered, so a
recovery that read a byte would not end. From the checkout: python -m benchmarks.recovery
"""

import argparse
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.random_checkpoint import weight_bytes, write_weights
from moesaic.cli.bench.models import BUILT_IN, write_config
from tests.checkpoints import edit_config
from tests.launch.jobs import SERVE, Jobs, wait_for

ON_GPU = torch.cuda.device_count() > 0
PROMPT = list(range(16))


def gpu_bytes():
    """In use on all of the machine's GPUs, by any process."""
    import pynvml

    pynvml.nvmlInit()
    cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return sum(pynvml.nvmlDeviceGetMemoryInfo(card).used for card in cards)


def pause(jobs, ranks):
    """From the kill to the first token after it."""

    def counters():
        return jobs.ask("/server_info")["counters"]

    stream, before = jobs.stream(PROMPT, 2000), counters()
    stream.read(2)
    jobs.worker(ranks - 1).kill()
    start = time.monotonic()
    stopped = wait_for(
        lambda: (now := counters())["worker_restarts"] > before["worker_restarts"] and now, interval=0.01
    )
    wait_for(lambda: counters()["generated_tokens"] > stopped["generated_tokens"], lambda: jobs.log, interval=0.02)
    seconds = time.monotonic() - start
    print(f"    pause: {seconds:.1f} s", flush=True)
    jobs.ask("/abort_request", dict(abort_all=True))
    stream.read()
    return seconds


def lend(jobs, model, idle_bytes):
    def held():
        return gpu_bytes() - idle_bytes if ON_GPU else sum(one.memory_full_info().pss for one in jobs.processes())

    def timed(what, route, **body):
        start = time.monotonic()
        jobs.ask(route, body)
        print(f"    {what}: {time.monotonic() - start:.2f} s", flush=True)

    serving = held()
    timed("release", "/release_memory_occupation")
    print(f"    freed: {1 - held() / serving:.1%} of {serving / 1e9:.1f} GB of {'GPU' if ON_GPU else 'host'} memory")
    timed("resume, with the same weights", "/resume_memory_occupation")
    jobs.ask("/release_memory_occupation", {})
    timed("resume the weights' memory", "/resume_memory_occupation", tags=["weights"])
    timed("update from disk", "/update_weights_from_disk", model_path=str(model))
    timed("resume the rest", "/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])


def measure(model, mode, args, flags):
    root, idle_bytes = model.parent, gpu_bytes() if ON_GPU else 0
    flags = [*flags, "--port", 0, "--skip-tokenizer-init", "--tp-size", args.ranks, "--weights-on-restart", mode]
    flags += ["--enable-memory-saver", "--enable-weight-updates-from", root] * (mode == "keep")
    with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
        jobs.start(*SERVE, model, *flags)
        jobs.wait_until_ready()
        undisturbed = jobs.stream(PROMPT, 8).read()
        away = model.rename(root / "away") if mode == "keep" else model
        pauses = [pause(jobs, args.ranks) for _ in range(args.kills)]
        away.rename(model)
        ready = statistics.median(map(float, re.findall(r"Recovered in (\S+) s", jobs.log)))
        print(f"  {mode}: ready in {ready:.1f} s, next token in {statistics.median(pauses):.1f} s", flush=True)
        if mode == "keep":
            jobs.status("/flush_cache")
            assert jobs.stream(PROMPT, 8).read() == undisturbed, "The tokens differ after the recovery."
            lend(jobs, model, idle_bytes)
            assert jobs.stream(PROMPT, 8).read() == undisturbed, "The tokens differ after the release."


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `moesaic serve`.", allow_abbrev=False
    )
    parser.add_argument("--model", choices=BUILT_IN, default="v3-tp8")
    parser.add_argument("--layers", type=int, nargs="+", default=[24])
    parser.add_argument("--experts", type=int, nargs="+", default=[64, 256], help="which set the size, at one depth")
    parser.add_argument("--modes", nargs="+", choices=["keep", "reload"], default=["keep", "reload"])
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--kills", type=int, default=1)
    args, flags = parser.parse_known_args()
    for layers in args.layers:
        for experts in args.experts:
            with tempfile.TemporaryDirectory() as root:
                model = write_config(args.model, Path(root, "model"))
                edit_config(model, num_hidden_layers=layers, n_routed_experts=experts)
                write_weights(model, "cuda" if ON_GPU else "cpu")
                torch.cuda.empty_cache()
                print(
                    f"{args.model}, {layers} layers, {experts} experts: {weight_bytes(model) / 1e9:.1f} GB", flush=True
                )
                for mode in args.modes:
                    measure(model, mode, args, flags)


if __name__ == "__main__":
    main()
