"""Live moves and a killed worker, with FP8, graphs, and NCCL or DeepEP. The ranks share the GPUs that there are."""

import importlib.util
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from moesaic.eplb.placement import KEY, Placement
from moesaic.eplb.statistics import Statistics
from tests.gpu.models import as_flags, small_settings, small_v3
from tests.launch.jobs import PYTHON, Jobs, wait_for
from tests.models.agreement import random_tokens

pytestmark = pytest.mark.gpu

# Random blocks have much the same maximum, so the experts get scales that differ. Workers inherit this.
PROGRAM = """
import sys, zlib
from moesaic.cli.main import main
from moesaic.weights.dummy import RandomWeights
read = RandomWeights.read
def uneven(source, name, *rest):
    values = read(source, name, *rest)
    return values * 2 ** (zlib.crc32(name.encode()) % 9 / 4 - 1) if ".experts." in name and "scale" in name else values
RandomWeights.read = uneven
{}
sys.exit(main())
"""
SCALES_STAY = "from moesaic.moe import moving; s = moving.expert_tensors; moving.expert_tensors = lambda m: s(m)[::2]"
# Of the mean gap to one rank's log-probabilities. Ranks round their partial sums, and FP8 activations magnify that.
TOLERANCE = 0.05
RESTLESS = dict(enable_eplb=True, eplb_rebalance_num_iterations=2, eplb_min_gain=0, ep_num_redundant_experts=4)
CROWDED = [3, 3, *range(16), 5, 5]  # each of two ranks has two copies of one expert


def start(job, folder, settings, fault=""):
    flags = as_flags(settings | dict(load_format="dummy", port=0))
    job.start(PYTHON, "-c", PROGRAM.format(fault), "serve", folder, *flags)
    job.wait_until_ready()
    assert job.ask("/server_info")["capacity"]["graph_buckets"]


def scored(job, prompt, outputs):
    """The tokens, and the log-probability of each but the first."""
    sampling = dict(max_new_tokens=outputs, temperature=1, sampling_seed=len(prompt), ignore_eos=True)
    answer = job.ask(
        "/generate", dict(input_ids=prompt, return_logprob=True, logprob_start_len=0, sampling_params=sampling)
    )
    entries = answer["meta_info"]["input_token_logprobs"][1:] + answer["meta_info"]["output_token_logprobs"]
    return prompt + answer["output_ids"], np.array([entry[0] for entry in entries])


def counters(job):
    return job.ask("/server_info")["counters"]


@pytest.mark.parametrize("case", ["torch", "deepep", "deepep with overlap", "scales left behind"])
def test_rebalancing_changes_no_log_probability(tmp_path, case):
    if "deepep" in case and not importlib.util.find_spec("deep_ep"):
        pytest.skip("needs DeepEP")
    folder, began = small_v3(tmp_path / "model"), time.monotonic()
    Placement(np.array([CROWDED] * 3), 16).write(tmp_path / "placement.json")
    settings = small_settings(2, 2, 2, **RESTLESS, init_expert_location=tmp_path / "placement.json", max_restarts=1)
    settings |= dict(moe_a2a_backend="deepep" if "deepep" in case else "torch")
    settings |= dict(enable_two_batch_overlap=True, tbo_min_tokens=0) if "overlap" in case else {}
    with Jobs(tmp_path) as job, ThreadPoolExecutor() as threads:

        def note(event):
            print(f"{case}, {time.monotonic() - began:.0f} s: {event}", flush=True)

        try:
            start(job, folder, settings, SCALES_STAY * ("scales" in case))
            note(job.ask("/server_info")["backends"])
            before = scored(job, random_tokens(300, seed=0), 1)  # one step, so nothing has moved
            job.ask("/start_expert_distribution_record")
            during = list(threads.map(lambda n: scored(job, random_tokens(n, seed=n), 24), (3, 9, 16, 40, 90, 300)))
            while counters(job)["eplb_rebalances"] < 3 and len(during) < 30:  # on a busy host, plans take many steps
                during.append(scored(job, random_tokens(40, seed=len(during)), 24))
            counts = Statistics.read(job.ask("/dump_expert_distribution_record")["path"]).loads.sum(1).tolist()
            info = job.ask("/server_info")
            note((counts, info["counters"], info["gauges"]))
            assert counts == [0, *[8 * sum(len(tokens) - 1 for tokens, _ in during)] * 2]
            assert info["counters"]["eplb_rebalances"] >= 3 and info["counters"]["worker_restarts"] == 0
            assert job.ask("/expert_placement")[KEY] != [CROWDED] * 3
            if case == "torch":
                worker, generated = job.worker(1), counters(job)["generated_tokens"]
                interrupted = threads.submit(scored, job, random_tokens(50, seed=1), 60)
                wait_for(lambda: counters(job)["generated_tokens"] > generated + 5, interval=0.005)
                worker.kill()
                during.append(interrupted.result())
                note(job.wait_for_log("Recovered.*")[0])
                assert len(during[-1][0]) == 110 and counters(job)["worker_restarts"] == 1
        finally:
            print(job.log[-3000:], flush=True)

    (tmp_path / "still").mkdir()
    with Jobs(tmp_path / "still") as job:
        start(job, folder, small_settings())
        gaps = [np.abs(scored(job, tokens, 1)[1][:-1] - scores) for tokens, scores in (before, *during)]
    note(f"mean gaps, before any move and then under them: {[round(float(gap.mean()), 4) for gap in gaps]}")
    assert gaps[0].mean() < TOLERANCE
    assert (max(gap.mean() for gap in gaps[1:]) > TOLERANCE) == ("scales" in case)


@pytest.mark.parametrize(
    ("layout", "more"),
    [((2, 2, 2), dict(moe_a2a_backend="deepep", enable_two_batch_overlap=True)), ((4, 4, 2), {})],
    ids=["DeepEP and overlap", "expert TP"],
)
def test_verify_passes_through_a_rebalance(tmp_path, layout, more):
    if more and not importlib.util.find_spec("deep_ep"):
        pytest.skip("needs DeepEP")
    settings = small_settings(*layout, **more, ep_num_redundant_experts=4, load_format="dummy", cuda_graph_max_bs=2)
    with Jobs(tmp_path) as job:
        job.start(
            PYTHON,
            "-c",
            PROGRAM.format(""),
            "verify",
            small_v3(tmp_path / "v3", num_hidden_layers=2),
            *as_flags(settings),
        )
        statuses = job.wait_for_exit()
    print(job.log)
    assert statuses == [0] and "PASSED" in job.log
