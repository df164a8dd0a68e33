"""What the host tier gains and costs, with random weights: the same workloads with it and without it.

    python -m benchmarks.host_tier v3-rank
    python -m benchmarks.host_tier FOLDER --device cpu --prompt 1024 --context 256

The KV cache holds two long prompts. The conversations take four times that, and a turn adds a sixteenth to each.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from moesaic import LLM, SamplingParams
from moesaic.cli.bench.models import BUILT_IN, write_config


def measure(llm, prompt_tokens, context, turns, repeats, only):
    random, vocabulary = np.random.default_rng(0), llm.server_info()["vocab_size"]

    def tokens(count):
        return random.integers(vocabulary, size=count).tolist()

    def timed(prompts, outputs):
        began = time.perf_counter()
        completions = llm.generate(prompts, SamplingParams(max_tokens=outputs, temperature=0, ignore_eos=True))
        return time.perf_counter() - began, completions

    def evicted_prompt():
        prompt = tokens(prompt_tokens)
        for each in (prompt, tokens(prompt_tokens), tokens(prompt_tokens)):
            timed([each], 1)
        return timed([prompt], 1)[0]

    def conversations():
        histories, seconds, outputs = [tokens(context) for _ in range(users)], 0, context // 64
        timed(histories, 1)
        for _ in range(turns):
            histories = [history + tokens(context // 16 - outputs) for history in histories]
            took, completions = timed(histories, outputs)
            histories, seconds = [one.prompt_token_ids + one.token_ids for one in completions], seconds + took
        return seconds

    def no_reuse():
        return timed([tokens(context) for _ in range(users)], context // 64)[0]

    users = 8 * prompt_tokens // context
    workloads = {
        "first token of an evicted prompt": evicted_prompt,
        "conversations": conversations,
        "no reuse": no_reuse,
    }
    return {name: statistics.median(run() for _ in range(repeats)) for name, run in workloads.items() if only in name}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a built-in benchmark model, or a folder with a config.json")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--prompt", type=int, default=32768, help="the long prompt's tokens")
    parser.add_argument("--context", type=int, default=8192, help="a conversation's tokens before its first turn")
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", metavar="TEXT", help="the workloads whose names hold this")
    args, results = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        model = write_config(args.model, Path(folder)) if args.model in BUILT_IN else args.model
        common = dict(load_format="dummy", skip_tokenizer_init=True, device=args.device, log_level="warning")
        common |= dict(max_total_tokens=2 * args.prompt, context_length=args.prompt + 1)
        for tier in ({}, dict(enable_hierarchical_cache=True, hicache_ratio=6)):
            with LLM(model, **common, **tier) as llm:
                results.append(measure(llm, args.prompt, args.context, args.turns, args.repeats, args.only))
    print(f"{'median seconds':34}{'without':>9}{'with':>9}{'speed-up':>10}")
    for name, without in results[0].items():
        print(f"{name:34}{without:9.3f}{results[1][name]:9.3f}{without / results[1][name]:10.2f}")


if __name__ == "__main__":
    main()
