"""The whole engine on a GPU in fp32, where it must match transformers as closely as on a CPU."""

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.models.agreement import assert_prefill_and_decode_agree, cramped_llm

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("deepseek_v2_lite", {}),
        ("deepseek_v3", dict(tp=4, dp=2, ep=2)),
        ("glm4_moe", {}),
        ("minimax_m2", dict(tp=2)),
        ("granitemoe", dict(tp=2, dp=2, ep=2)),
    ],
)
def test_matches_transformers(tmp_path, family, layout):
    folder = tiny_checkpoint(family, tmp_path)
    with cramped_llm(
        folder, **layout, device="cuda", max_restarts=0, cuda_graph_max_bs=4, max_running_requests=4
    ) as llm:
        assert llm.server_info()["backends"]["attention"] == "triton"
        assert_prefill_and_decode_agree(llm, folder)
