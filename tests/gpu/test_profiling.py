"""Profiles and `bench comm` on NCCL and DeepEP. The ranks share the GPUs that there are."""

import gzip
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from moesaic import LLM, SamplingParams
from moesaic.profiling.analysis import analyse
from moesaic.profiling.folder import MERGED, read_profile
from moesaic.profiling.report import render_text
from tests.gpu.models import small_settings, small_v3

pytestmark = pytest.mark.gpu

DEEPEP = pytest.mark.skipif(not importlib.util.find_spec("deep_ep"), reason="needs DeepEP")
PROMPTS, TOKENS, MOE_LAYERS = [list(range(100)), list(range(100, 200))], 4, 2


@pytest.mark.parametrize(
    ("tp", "dp", "backend"),
    [
        pytest.param(2, 2, {}, id="torch"),
        pytest.param(2, 1, {}, id="attention_tp"),
        pytest.param(4, 2, {}, id="two_communicators"),
        pytest.param(2, 2, dict(moe_a2a_backend="deepep"), marks=DEEPEP, id="deepep_auto"),
        pytest.param(2, 2, dict(moe_a2a_backend="deepep", deepep_mode="normal"), marks=DEEPEP, id="deepep_normal"),
    ],
)
def test_every_collective_is_found_in_eager_steps_and_in_graphs(tmp_path, tp, dp, backend):
    settings = small_settings(
        tp, dp, tp, enable_two_batch_overlap=True, tbo_min_tokens=0, cuda_graph_max_bs=4, **backend
    )
    settings |= dict(load_format="dummy", disable_radix_cache=True, profile_dir=str(tmp_path))
    greedy, reports = SamplingParams(max_tokens=TOKENS, temperature=0, ignore_eos=True), []
    with LLM(small_v3(tmp_path / "model"), **settings) as llm:
        undisturbed = [each.token_ids for each in llm.generate(PROMPTS, greedy)]
        for eager in (False, True):
            llm.start_profile(eager=eager)
            tokens = [each.token_ids for each in llm.generate(PROMPTS, greedy)]
            reports.append(analyse(read_profile(folder := Path(llm.stop_profile()))))
            print(render_text(reports[-1]), *reports[-1]["ranks"], sep="\n")
            assert tokens == undisturbed

    events = json.loads(gzip.decompress((folder / MERGED).read_bytes()))["traceEvents"]
    on_gpu = {event["name"] for event in events if event.get("cat") == "gpu_user_annotation"}
    assert "routed experts (micro-batch 0)" in on_gpu, on_gpu
    replayed, eager = reports
    assert [(report["steps"], report["graph_steps"]) for report in reports] == [(TOKENS, TOKENS - 1), (TOKENS, 0)]
    assert eager["notes"] == [] and [note[:6] for note in replayed["notes"]] == ["Routed"] * bool(backend)
    for report in reports:
        for row in report["collectives"]:
            assert row["time_ms"] >= row["exposed_ms"] >= row["waiting_ms"] and row["bandwidth_gb_s"] > 0
        assert all(rank["hidden_ms"] <= rank["compute_ms"] for rank in report["ranks"])
    in_graphs = {row["name"].split()[0]: row["calls"] for row in replayed["collectives"] if row["in_graph"]}
    assert in_graphs["dispatch"] == in_graphs["combine"] == (TOKENS - 1) * MOE_LAYERS * 2
    if not backend:  # what was noted at capture is what the same steps send when they run op by op
        assert replayed["traffic_bytes"] == eager["traffic_bytes"]


@pytest.mark.parametrize("backend", ["torch", pytest.param("deepep", marks=DEEPEP)])
def test_bench_comm(tmp_path, backend):
    flags = "--tp-size 2 --tokens 1 32 256 --repeats 3 --chunked-prefill-size 512 --cuda-graph-max-bs 32"
    command = [sys.executable, "-m", "moesaic", "bench", "comm", "v3-rank", "--attn-dp-size=2", "--ep-size=2"]
    files = ["--json", tmp_path / "comm.json", "--load-timeout=100"]
    subprocess.run([*command, *flags.split(), f"--moe-a2a-backend={backend}", *files], check=True)
    measurements = json.loads((tmp_path / "comm.json").read_text())["measurements"]
    assert [each["in_graph"] for each in measurements] == [True, True, False] * 5
    assert all(each["bytes"] > 0 and each["by"].startswith(backend) for each in measurements[-6:])
