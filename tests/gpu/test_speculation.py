"""Drafting and verifying in CUDA graphs. In fp32 the output must be exactly the CPU's without speculation."""

import importlib.util
import subprocess
import sys

import pytest

from tests.gpu.models import as_flags, small_settings, small_v3
from tests.speculation.mtp import trained_checkpoint
from tests.speculation.test_outputs import OVERLAP, assert_same, generate

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = trained_checkpoint(tmp_path_factory.mktemp("trained"))
    return folder, generate(folder)[0]


@pytest.mark.parametrize(
    ("algorithm", "drafts", "layout", "settings"),
    [
        pytest.param("NEXTN", 3, (), {}, id="nextn"),
        pytest.param("NGRAM", 3, (), {}, id="ngram"),
        pytest.param("NEXTN", 2, (2, 2, 2), OVERLAP, id="two_groups"),
    ],
)
def test_on_equals_off(trained, algorithm, drafts, layout, settings):
    folder, plain = trained
    settings = settings | dict(speculative_algorithm=algorithm, speculative_num_steps=drafts, cuda_graph_max_bs=8)
    completions, counters = generate(folder, *layout, device="cuda", max_restarts=0, **settings)
    print(counters)
    assert_same(completions, plain)
    assert 20 < counters["speculative_accepted_tokens"] < counters["speculative_drafted_tokens"] - 10


INDEXER = dict(model_type="deepseek_v32", index_n_heads=64, index_head_dim=128, index_topk=2048)
VERIFIED = {
    "alone": ({}, small_settings()),
    "sparse": (INDEXER, small_settings()),
    "deepep": ({}, small_settings(2, 2, 2, moe_a2a_backend="deepep", enable_two_batch_overlap=True)),
    "attention_tp": ({}, small_settings(2, 1, 2)),
    "symmetric": ({}, small_settings(2, 1, 2, collective_backend="symmetric", chunked_prefill_size=64)),
}


@pytest.mark.parametrize("case", VERIFIED)
def test_verify_passes_in_fp8_with_deepseeks_dimensions(tmp_path, case):
    if case == "deepep" and not importlib.util.find_spec("deep_ep"):
        pytest.skip("needs DeepEP")
    config, settings = VERIFIED[case]
    settings = settings | dict(speculative_algorithm="NEXTN", speculative_num_steps=3, cuda_graph_max_bs=2)
    folder, flags = small_v3(tmp_path, num_hidden_layers=2, **config), as_flags(settings | dict(load_format="dummy"))
    done = subprocess.run([sys.executable, "-m", "moesaic", "verify", folder, *flags], capture_output=True, text=True)
    print(done.stdout, done.stderr[-6000:])
    assert "PASSED: all 10 stages" in done.stdout
