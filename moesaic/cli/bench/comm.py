"""`moesaic bench comm`: `serve`'s flags and launchers, with timed and checked exchanges in place of the server."""

import argparse
import functools
import json
import tempfile
from pathlib import Path

import msgspec

from moesaic.cli.bench.exchanges import Results, bench_rank
from moesaic.cli.bench.models import BUILT_IN, write_config
from moesaic.cli.flags import add_settings_flags, settings_from_args
from moesaic.cli.tasks import run_task
from moesaic.config.errors import ConfigError
from moesaic.eplb.files import write_atomically
from moesaic.launch.launchers import detect_launch
from moesaic.launch.logs import set_up_logging
from moesaic.launch.prepare import prepare_job

V3_EXPERTS = 256
MOST_REPEATS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Only MODEL's config.json is read. Without MODEL, the hidden size and experts are DeepSeek-V3's, and "
        "--attn-dp-size and --ep-size default to the number of ranks."
    )
    add_settings_flags(parser)
    parser.add_argument("--tokens", type=int, nargs="+", default=[], metavar="N", help="sizes (default: 1, 4, 16, ...)")
    parser.add_argument("--repeats", type=int, default=20, help="timed runs of each size (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.set_defaults(load_timeout="600")  # the whole run counts as loading, and a bad link may hang it


def run(args: argparse.Namespace) -> int:
    if min(args.tokens, default=1) < 1:
        raise ConfigError(f"--tokens must be at least 1, not {min(args.tokens)}.")
    if not 1 <= args.repeats <= MOST_REPEATS:
        raise ConfigError(f"--repeats must be from 1 to {MOST_REPEATS}, not {args.repeats}.")
    unnamed = not (args.model_argument or args.model or args.config)
    args.model_argument = "v3-rank" if unnamed else args.model_argument
    settings = msgspec.structs.replace(settings_from_args(args), load_format="dummy", skip_tokenizer_init=True)
    set_up_logging(settings.log_level)
    launch = detect_launch(settings)
    ranks = launch.world_size
    if ranks < 2:
        raise ConfigError("One rank has nothing to exchange. Give --tp-size, or start several under a launcher.")
    if launch.leads and args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        raise ConfigError(f"--json {args.json} must name a file in a folder that exists.")
    with tempfile.TemporaryDirectory() as folder:
        if settings.model in BUILT_IN:
            settings = msgspec.structs.replace(settings, model=str(write_config(settings.model, Path(folder))))
        if unnamed:
            config = Path(folder, "config.json")
            config.write_text(json.dumps(json.loads(config.read_text()) | {"n_routed_experts": V3_EXPERTS}))
            settings = msgspec.structs.replace(
                settings,
                attn_dp_size=settings.attn_dp_size if args.attn_dp_size or args.dp_size else ranks,
                ep_size=settings.ep_size if args.ep_size else ranks,
            )
        job = prepare_job(settings, ranks, weights=False)
        status, results = run_task(job, launch, functools.partial(bench_rank, args.tokens, args.repeats), Results)
    if results is None:
        return status
    if args.json:
        write_atomically(
            args.json,
            msgspec.json.format(msgspec.json.encode({"layout": job.layout, **msgspec.structs.asdict(results)})),
        )
    for fault in results.faults:
        print(f"FAILED: {fault}.")
    if not results.faults:
        suite = f", including the {results.cases} cases of the dispatcher suite" if results.cases else ""
        print(f"PASSED: all results are correct{suite}.")
    return int(bool(results.faults))
