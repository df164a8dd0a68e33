import json

import pytest

from moesaic.cli.bench.exchanges import bench_rank
from moesaic.cli.bench.models import write_config
from moesaic.cli.main import main
from moesaic.config.settings import Settings
from moesaic.launch.prepare import prepare_job
from moesaic.parallel.groups import Group, Pending
from tests.launch.jobs import TORCHRUN, Jobs
from tests.models.ranks import on_ranks


def test_under_torchrun_with_no_model(tmp_path):
    flags = ["--device", "cpu", "--chunked-prefill-size", 16, "--repeats", 2, "--json", tmp_path / "comm.json"]
    with Jobs(tmp_path) as job:
        job.start(*TORCHRUN, "--standalone", "--nproc-per-node", 2, "-m", "moesaic", "bench", "comm", *flags)
        assert job.wait_for_exit() == [0], job.log
        assert job.log.count("PASSED") == 1
    results = json.loads((tmp_path / "comm.json").read_text())
    assert results["layout"] == dict(tp_size=2, attn_dp_size=2, ep_size=2) and results["cases"] > 0
    sent, row = {(each["operation"], each["tokens"]): each["bytes"] for each in results["measurements"]}, 7168 * 4
    assert len(sent) == 5 * 3
    for tokens in (1, 4, 8):
        assert sent["all-reduce", tokens] == tokens * row
        assert sent["all-gather", tokens] == sent["reduce-scatter", tokens] == tokens * row // 2
        # Of a token's eight experts, one is all but sure to be on the other rank.
        assert sent["combine", tokens] == tokens * row
        assert sent["dispatch", tokens] == tokens * (7168 + 56 * 4 + 8 * 8) + 32  # FP8, scales, routing; the counts


def bench_with_a_bad_link(this_rank, store, job, method, failures):
    sound = getattr(Group, method)

    def damaged(group, tensor, *rest):
        result = sound(group, tensor, *rest).wait()
        if this_rank.rank == 1 and result.numel() >= 2048 and (method != "all_to_all" or "combine" in rest):
            result.view(-1)[-1] += 1000
        return Pending(result)

    setattr(Group, method, damaged)
    results = bench_rank([3], 1, job, this_rank, store)
    assert {each.operation for each in results.measurements if each.fault} == failures
    assert "rank 1" in results.faults[0]


@pytest.mark.parametrize("method", ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"])
def test_one_wrong_value_on_one_rank_is_found(tmp_path, method):
    flags = dict(device="cpu", tp_size=2, attn_dp_size=2, ep_size=2, chunked_prefill_size=8)
    job = prepare_job(Settings(model=str(write_config("v2-lite", tmp_path)), **flags), weights=False)
    failures = {"dispatch", "combine"} if method == "all_to_all" else {method.replace("_", "-")}
    on_ranks(2, bench_with_a_bad_link, job, method, failures)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "One rank has nothing to exchange"),
        ("--tp-size 2 --tokens 4 0", "--tokens must be at least 1"),
        ("--tp-size 2 --repeats 0", "--repeats must be from 1"),
        ("--tp-size 2 --json nowhere/comm.json", "in a folder that exists"),
        ("--tp-size 2 --ep-size 3", "does not divide"),
    ],
)
def test_bad_flags_are_refused(capsys, flags, message):
    assert main(["bench", "comm", *flags.split()]) == 2
    assert message in capsys.readouterr().err
