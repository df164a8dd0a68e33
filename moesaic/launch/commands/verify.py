"""`moesaic verify`: `serve`'s flags and launchers, with a check in place of the server."""

import argparse
import functools
import random
import signal
import tempfile
from typing import IO

import msgspec
from torch.distributed import Store

from moesaic.config.job import Job, Seat
from moesaic.launch.commands.serve import job_from_args, run_job
from moesaic.launch.flags import add_settings_flags
from moesaic.server.tokenizer import Tokenizer
from moesaic.verify.judging import Finding
from moesaic.verify.main import TEXT, describe, verify_rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    job, launch = job_from_args(args)
    with tempfile.TemporaryFile(buffering=0) as file:
        status = run_job(job, launch, task=functools.partial(_on_rank, file))
        file.seek(0)
        content = file.read()
    if status or not launch.leads:
        return status
    if not content:
        return 128 + signal.SIGINT  # stopped before there was a verdict
    findings = msgspec.msgpack.decode(content, type=list[Finding])
    print(describe(job.model, findings))
    return int(any(finding.is_fault for finding in findings))


def _on_rank(findings_file: IO[bytes], job: Job, seat: Seat, store: Store) -> None:
    if job.settings.skip_tokenizer_init:
        text = random.Random(0).choices(range(job.model.vocab_size), k=512)
    else:
        text = Tokenizer(job.model_dir).encode(TEXT)
    findings = verify_rank(job, seat, store, text)
    # Rank 0's return ends the job, and a rank that left sooner would be taken for dead.
    store.set(f"verified/{seat.rank}", "")
    while seat.rank:
        signal.pause()
    store.wait([f"verified/{rank}" for rank in range(job.layout.tp_size)])
    findings_file.write(msgspec.msgpack.encode(findings))
