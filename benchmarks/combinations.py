"""Serves seeded combinations of a family, a weight format, a layout and features on CPU ranks, against transformers.

Features are tested one or two at a time, and this looks for faults between them. Each job answers rounds of prompts
that share prefixes and overflow its cache, through a killed worker and new weights. python -m benchmarks.combinations
"""

import argparse
import contextlib
import random
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import transformers

from tests.checkpoints import FAMILIES, copy_with_tensors, read_tensors, tiny_checkpoint
from tests.deepseek_v4.checkpoints import SMALL, random_model, save
from tests.kv.jobs import PAGE, Server, decode_job, prefill_job, wait_until_paired
from tests.launch.faults import RESTLESS
from tests.launch.jobs import wait_for
from tests.models.agreement import assert_agrees, random_tokens
from tests.quantizers import quantized_pair
from tests.speculation.mtp import WithMtp

LAYOUTS = [(tp, dp, ep) for tp in (1, 2, 4) for dp in (1, 2, 4) for ep in (1, 2, 4) if max(dp, ep) <= tp]
MTP_FAMILIES = "deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite"
FORMATS = None, None, None, "ct-int4", "ct-mxfp4", "ct-fp8-channels", "gptq"


def write_versions(family, format, has_mtp, folder):
    """Two versions of the weights: for each, the checkpoint and its fp32 reference."""
    source = folder / "source"
    if has_mtp:
        source = WithMtp(family, source).save()
    elif family == "deepseek_v4":
        save(random_model(**SMALL), source)
    else:
        tiny_checkpoint(family, source)
    changed = {name: each * 0.9 if each.is_floating_point() else each for name, each in read_tensors(source).items()}
    versions = source, copy_with_tensors(source, folder / "changed", changed)
    if format is None:
        return [(each, each) for each in versions]
    return [quantized_pair(each, folder / f"quantised-{each.name}", format) for each in versions]


def draw_flags(rng, has_mtp):
    tp, dp, ep = rng.choice(LAYOUTS)
    optional = [
        ["--enable-hierarchical-cache", "--hicache-ratio", 3],
        [] if has_mtp else rng.choice([["--speculative-algorithm", "NGRAM"], ["--enable-return-routed-experts"]]),
        ["--enable-two-batch-overlap", "--tbo-min-tokens", 0] * (dp > 1),
        [*RESTLESS, "--ep-num-redundant-experts", 4] * (ep > 1),
    ]
    flags = ["--tp-size", tp, "--attn-dp-size", dp, "--ep-size", ep, "--chunked-prefill-size", rng.randint(17, 70) * dp]
    return flags + [flag for each in optional if rng.random() < 0.5 for flag in each]


def answer_a_round(job, reference, histories, rng, disturb=lambda: None):
    prompts = [each[: rng.randint(0, 150)] + random_tokens(rng.randint(1, 9), rng.random()) * 4 for each in histories]
    with ThreadPoolExecutor(len(prompts)) as threads:
        replies = [threads.submit(job.complete, each, rng.randint(1, 24), rng.random() < 0.2) for each in prompts]
        disturb()
        for index, reply in enumerate(replies):
            assert_agrees(reply.result(), reference)
            histories[index] = prompts[index] + reply.result().token_ids


def run_trial(seed, folder, stack, jobs):
    rng = random.Random(seed)
    family = rng.choice([*FAMILIES, *["deepseek_v4"] * 3])
    format = None if family == "deepseek_v4" else rng.choice(FORMATS)
    format = None if (family, format) == ("granitemoe", "gptq") else format  # whose writer takes no stacked experts
    deterministic = rng.random() < 0.2 and family != "deepseek_v4"
    common = ["--enable-weight-updates-from", folder, *["--enable-deterministic-inference"] * deterministic]
    has_mtp = family in MTP_FAMILIES and rng.random() < 0.6
    common += ["--speculative-algorithm", "NEXTN"] * has_mtp
    flags, prefill_flags = draw_flags(rng, has_mtp), draw_flags(rng, has_mtp) if rng.random() < 0.35 else None
    print(seed, family, format, *common[2:], *flags, *["| prefill:", *prefill_flags] if prefill_flags else [])
    (model, reference), (new_model, new_reference) = write_versions(family, format, has_mtp, folder)
    sizes = ["--device", "cpu", "--dtype", "float32", "--page-size", PAGE, "--max-total-tokens", 320, *common]
    if prefill_flags:
        jobs.append(stack.enter_context(prefill_job(folder, model, *prefill_flags, sizes=sizes)))
        jobs.append(job := stack.enter_context(decode_job(folder, model, jobs[:], *flags, sizes=sizes)))
        wait_until_paired(job, jobs[0])
    else:
        jobs.append(job := stack.enter_context(Server(folder, model, *flags, sizes=sizes)))
        job.wait_until_ready()

    def kill():
        time.sleep(rng.uniform(0, 0.5))
        victim = rng.choice(jobs)
        victim.worker(rng.randrange(len(victim.ask("/server_info")["ranks"]))).kill()
        wait_for(lambda: victim.metric("worker_restarts") and victim.status("/ready") == 200, lambda: victim.log)

    histories = [random_tokens(150, seed=index % 4) for index in range(6)]
    answer_a_round(job, reference, histories, rng)
    answer_a_round(job, reference, histories, rng)
    for each in jobs:
        each.ask("/update_weights_from_disk", dict(model_path=str(new_model)))
    answer_a_round(job, new_reference, histories, rng)
    answer_a_round(job, new_reference, histories, rng, kill)
    answer_a_round(job, new_reference, histories, rng)
    for each in jobs:
        each.wait_until_idle()
    assert sum(each.metric("worker_restarts") for each in jobs) == 1, "a worker died that was not killed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=60)
    transformers.logging.set_verbosity_error()  # or it lists the MTP layer's tensors at each load
    transformers.logging.disable_progress_bar()
    args, outcomes = parser.parse_args(), Counter()
    for seed in range(args.first_seed, args.first_seed + args.trials):
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            jobs = []
            try:
                run_trial(seed, Path(folder), stack, jobs)
                outcomes["matched"] += 1
            except Exception:
                print("FAILED", traceback.format_exc()[-1500:], *(job.log[-1500:] for job in jobs), sep="\n")
                outcomes["failed"] += 1
    print(dict(outcomes))
    return int("failed" in outcomes)


if __name__ == "__main__":
    raise SystemExit(main())
