"""What speculative decoding costs, and what NGRAM gains.

    python -m benchmarks.speculation cost     # on a GPU: plain and NEXTN steps of v3-rank, in one process
    python -m benchmarks.speculation ngram    # anywhere: Granite edits a text, with and without NGRAM

Random weights accept no drafts, so `cost` gives the acceptance rate at which a step breaks even instead.
"""

import argparse
import statistics
import time
from collections import deque

import numpy as np
import torch

from benchmarks.step_profile import account, admit, load
from moesaic import LLM, SamplingParams
from moesaic.protocol.steps import STEPS_IN_FLIGHT, GroupPlan, StepHeader, StepPlan, pack

STEPS, REPEATS = 24, 3
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
NOTICE = (
    "The library on Harbour Street will be closed from Monday to Wednesday while the roof is repared. Books that are "
    "due during those days can be returned to the box beside the main entrance, and no fines will be charged. The "
    "reading group will meet in the town hall instaed, at the usual time of seven in the evening. We are sorry for "
    "the trouble, and we look forward to seeing you again on Thursday morning, when the new childrens corner opens."
)
PROMPTS = {
    "editing": f"Correct the spelling in this notice. Reply with the corrected notice only.\n\n{NOTICE}",
    "writing": "Write a paragraph about why bridges need expansion joints.",
}


def _header(runner, tokens, **speculation):
    bucket = next(size for size in runner.limits.graph_buckets if size >= tokens)
    return StepHeader(step=0, group_tokens=pack([tokens]), graph_bucket=bucket, **speculation)


def _plan(runner, starts, drafts):
    """With None for `drafts`, a step as it is planned without speculation."""
    batch, count = len(starts), 1 + (drafts or 0)
    header = _header(runner, batch * count, drafts=drafts or 0, draft_pass=_header(runner, batch) if drafts else None)
    runs = dict(rows=pack(range(batch)), starts=pack(starts), counts=pack([count] * batch))
    return StepPlan(header, GroupPlan(**runs, decodes=0 if drafts is None else batch))


def step_milliseconds(runner, batch, length, drafts):
    """Decodes as a worker does, with a step planned ahead. Returns the host's share too, and the plan that is next."""
    admit(runner, batch, length)
    starts, in_flight, host = np.full(batch, length), deque(), 0.0
    runner.run(_plan(runner, starts - 1, None))
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(STEPS):
        if len(in_flight) == STEPS_IN_FLIGHT:
            starts += np.frombuffer(in_flight.popleft().result(0, 0).token_counts, np.int32) - 1
        queued = time.perf_counter()
        in_flight.append(runner.run(_plan(runner, starts, drafts)))
        host += time.perf_counter() - queued
        starts += 1
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1000 / STEPS, host * 1000 / STEPS, _plan(runner, starts, drafts)


def break_even(cost, drafts):
    """The acceptance rate r at which 1 + r + ... + r^drafts tokens are worth `cost` plain steps."""
    rates = np.linspace(0, 1, 1001)
    return float(np.interp(cost, sum(rates**power for power in range(drafts + 1)), rates))


def cost(args):
    limits = dict(max_running_requests=128, chunked_prefill_size=512, context_length=8192, max_total_tokens=600_000)
    drafting = load("v3-rank", speculative_algorithm="NEXTN", speculative_num_steps=3, **limits)
    usual = load("v3-rank", **limits)
    print(f"v3-rank on {torch.cuda.get_device_name()}, {args.length} tokens of context")
    print("batch  drafts   ms a step  on the host  plain steps  breaks even at")
    for batch in args.batches:
        plain = None
        for drafts in (None, 0, 1, 2, 3):
            runner = usual if drafts is None else drafting
            if batch * (1 + (drafts or 0)) > runner.limits.graph_buckets[-1]:
                break
            runs = [step_milliseconds(runner, batch, args.length, drafts) for _ in range(REPEATS)]
            step, host = (statistics.median(run[column] for run in runs) for column in range(2))
            plain = plain or step
            even = f"{break_even(step / plain, drafts):16.0%}" if drafts else ""
            print(
                f"{batch:5}{'off' if drafts is None else drafts:>8}{step:12.3f}{host:13.2f}{step / plain:13.3f}{even}"
            )
            if drafts == 1 and batch in args.kernels:
                account(runner, runs[-1][2])


def ngram(args):
    params, texts = SamplingParams(max_tokens=128, temperature=0), {}
    for settings in ({}, dict(speculative_algorithm="NGRAM", speculative_num_steps=args.drafts)):
        with LLM(args.model, max_total_tokens=2048, log_level="warning", **settings) as llm:
            for name, prompt in PROMPTS.items():
                before, began = llm.server_info()["counters"], time.perf_counter()
                (answer,) = llm.chat([{"role": "user", "content": prompt}], params)
                seconds, after = time.perf_counter() - began, llm.server_info()["counters"]
                steps, drafted, accepted = (
                    after[counter] - before[counter]
                    for counter in ("steps", "speculative_drafted_tokens", "speculative_accepted_tokens")
                )
                same = texts.setdefault(name, answer.token_ids) == answer.token_ids
                print(
                    f"{name}, {settings.get('speculative_algorithm', 'off'):5}: {len(answer.token_ids)} tokens in "
                    f"{steps} steps and {seconds:.1f} s; {accepted} of {drafted} drafts accepted; same text: {same}"
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    timing, editing = commands.add_parser("cost"), commands.add_parser("ngram")
    timing.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64, 128])
    timing.add_argument("--length", type=int, default=4096)
    timing.add_argument("--kernels", type=int, nargs="+", default=[], help="batches to account for, kernel by kernel")
    timing.set_defaults(run=torch.inference_mode()(cost))
    editing.add_argument("--model", default=GRANITE)
    editing.add_argument("--drafts", type=int, default=3)
    editing.set_defaults(run=ngram)
    arguments = parser.parse_args()
    arguments.run(arguments)
