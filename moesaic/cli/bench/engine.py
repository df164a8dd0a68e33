"""`moesaic bench engine`: prefill and decode speed through `LLM.generate`, scheduler included."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace

from moesaic.cli.bench.models import BUILT_IN, DEFAULT_MODELS, Workload, standard_workloads, write_config
from moesaic.cli.flags import add_settings_flags, settings_from_args
from moesaic.config.errors import ConfigError
from moesaic.config.settings import Settings
from moesaic.launch.prepare import prepare_job
from moesaic.llm import LLM
from moesaic.protocol.sampling import SamplingParams

FIRST_TOKENS = 8  # the time for these is taken off, and with it what precedes steady decoding


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _size(text: str) -> tuple[int, int]:
    prompts, cross, length = text.lower().partition("x")
    if not cross:
        raise argparse.ArgumentTypeError(f"{text!r} is not PROMPTSxLENGTH, such as 16x1024")
    return _positive(prompts), _positive(length)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"MODEL may also be one of {', '.join(BUILT_IN)}, which get random weights. "
        f"Without it, {' and '.join(DEFAULT_MODELS)} run."
    )
    add_settings_flags(parser)
    for name, prompts in (("--prefill", "new prompts, one token each"), ("--decode", "prompts in the prefix cache")):
        parser.add_argument(name, type=_size, nargs="+", default=[], metavar="NxL", help=f"N {prompts}, of L tokens")
    parser.add_argument("--decode-tokens", type=_positive, default=256, help="tokens timed for each decoded prompt")
    parser.add_argument("--repeats", type=_positive, default=3, help="timed runs after the warm-up")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def generation_seconds(llm: LLM, prompts: list[list[int]], tokens: int) -> float:
    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    completions = llm.generate(prompts, params)
    elapsed = time.perf_counter() - start
    if any(len(completion.token_ids) != tokens for completion in completions):
        raise ConfigError(f"{len(prompts[0])} + {tokens} tokens do not fit the context. Use a shorter workload.")
    return elapsed


def _rates(llm: LLM, workload: Workload, vocabulary: int, args: argparse.Namespace) -> list[float]:
    """Tokens per second, for each run after the warm-up."""
    random = np.random.default_rng(0)

    def new_prompts() -> list[list[int]]:
        prompts: list[list[int]] = random.integers(vocabulary, size=(workload.prompts, workload.length)).tolist()
        return prompts

    llm.flush_cache()
    prompts = new_prompts()
    generation_seconds(llm, prompts, FIRST_TOKENS if workload.decode else 1)
    if not workload.decode:
        return [
            workload.prompts * workload.length / generation_seconds(llm, new_prompts(), 1) for _ in range(args.repeats)
        ]
    rates = []
    for _ in range(args.repeats):
        short, long = (generation_seconds(llm, prompts, FIRST_TOKENS + extra) for extra in (0, args.decode_tokens))
        rates.append(workload.prompts * args.decode_tokens / (long - short))
    return rates


def _measure(name: str, settings: Settings, args: argparse.Namespace) -> dict[str, Any]:
    asked = [Workload(False, *size) for size in args.prefill] + [Workload(True, *size) for size in args.decode]
    vocabulary, start = prepare_job(settings, weights=False).model.vocab_size, time.perf_counter()
    with LLM(**asdict(settings)) as llm:
        ready, backends = time.perf_counter() - start, llm.server_info()["backends"]
        print(f"{name} on {backends['device']}: ready in {ready:.1f} s", flush=True)
        results = []
        for workload in asked or standard_workloads(name):
            rates = _rates(llm, workload, vocabulary, args)
            median = statistics.median(rates)
            print(f"  {workload!s:22}{median:10,.0f} tokens/s  ({min(rates):,.0f} to {max(rates):,.0f})", flush=True)
            results.append({"workload": str(workload), "tokens_per_second": median, "runs": rates})
    return {"model": name, "backends": backends, "ready_seconds": ready, "results": results}


def run(args: argparse.Namespace) -> int:
    if args.json and not args.json.parent.is_dir():
        raise ConfigError(f"--json {args.json}: the folder {args.json.parent} does not exist.")
    reports = []
    for model in [args.model_argument] if args.model_argument or args.model or args.config else DEFAULT_MODELS:
        args.model_argument = model
        settings = replace(settings_from_args(args), skip_tokenizer_init=True, max_restarts=0)
        name = settings.model
        with tempfile.TemporaryDirectory() as folder:
            if name in BUILT_IN:
                settings = replace(settings, model=str(write_config(name, Path(folder))), load_format="dummy")
            reports.append(_measure(name, settings, args))
        if args.json:
            args.json.write_text(json.dumps(reports, indent=2))
    return 0
