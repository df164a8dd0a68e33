"""`moesaic verify`: `serve`'s flags and launchers, with a check in place of the server."""

import argparse
import random

from torch.distributed import Store

from moesaic.cli.flags import add_settings_flags
from moesaic.cli.serve import job_from_args
from moesaic.cli.tasks import run_task
from moesaic.config.job import Job, RankPlacement
from moesaic.frontend.tokenizer import Tokenizer
from moesaic.verify.judging import Finding
from moesaic.verify.main import TEXT, describe, verify_rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    job, launch = job_from_args(args)
    status, findings = run_task(job, launch, _on_rank, list[Finding])
    if findings is None:
        return status
    print(describe(job.model, findings))
    return int(any(finding.is_fault for finding in findings))


def _on_rank(job: Job, this_rank: RankPlacement, store: Store) -> list[Finding]:
    if job.settings.skip_tokenizer_init:
        text = random.Random(0).choices(range(job.model.vocab_size), k=512)
    else:
        text = Tokenizer(job.model_dir).encode(TEXT)
    return verify_rank(job, this_rank, store, text)
