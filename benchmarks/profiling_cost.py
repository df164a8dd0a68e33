"""The time of a step before a profile, during it and after it, and how long it stalls the job to start and stop one.

python -m benchmarks.profiling_cost v3-rank --cuda-graph-max-bs 8
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from msgspec.structs import asdict

from moesaic import LLM, SamplingParams
from moesaic.cli.bench.models import BUILT_IN, write_config
from moesaic.cli.flags import add_settings_flags, settings_from_args

DECODE_STEPS, PROMPT_TOKENS, PREFILLS = 64, 512, 8


def seconds(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def measure(llm, label):
    def run(prompt, tokens):
        return 1000 * seconds(llm.generate, prompt, SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True))

    prefill = statistics.median(run([token % 256 for token in range(PROMPT_TOKENS)], 1) for _ in range(PREFILLS))
    decode = run([1], DECODE_STEPS) / DECODE_STEPS
    print(f"{label:8}decode of one request {decode:.3f} ms, prefill of {PROMPT_TOKENS} tokens {prefill:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_settings_flags(parser)
    settings = asdict(settings_from_args(parser.parse_args()))
    with tempfile.TemporaryDirectory() as folder:
        if settings["model"] in BUILT_IN:
            settings |= dict(model=write_config(settings["model"], Path(folder)), load_format="dummy")
        with LLM(**settings | dict(skip_tokenizer_init=True, disable_radix_cache=True, profile_dir=folder)) as llm:
            for label in ("warm-up", "before", "before"):
                measure(llm, label)
            starting = seconds(llm.start_profile)
            measure(llm, "during")
            stopping = seconds(llm.stop_profile)
            for label in ("after", "after"):
                measure(llm, label)
        size = next(Path(folder).glob("*/merged.*")).stat().st_size / 1e6
        print(
            f"{starting:.2f} s to start and {stopping:.2f} s to stop; {DECODE_STEPS + PREFILLS} steps in {size:.1f} MB"
        )
