"""Drafting and verifying in CUDA graphs. In fp32 the output must be exactly the CPU's without speculation."""

import pytest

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
    assert 30 < counters["speculative_accepted_tokens"] < counters["speculative_drafted_tokens"] - 10
