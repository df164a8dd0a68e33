"""DeepSeek-V4 through the whole engine on a GPU."""

import json

import pytest

from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings
from moesaic.launch.prepare import prepare_job
from moesaic.verify import main as verify
from tests.deepseek_v4.checkpoints import FLASH, PAGE, SMALL, random_model, save
from tests.gpu.models import small_settings
from tests.models.agreement import assert_prefill_and_decode_agree, cramped_llm

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("settings", [{}, dict(tp=2, dp=2, ep=2, speculative_algorithm="NGRAM")])
def test_fp32_matches_transformers(tmp_path, settings):
    folder, limits = save(random_model(**SMALL), tmp_path), dict(cuda_graph_max_bs=4, max_running_requests=4)
    with cramped_llm(folder, device="cuda", page_size=PAGE, max_restarts=0, **limits, **settings) as llm:
        assert_prefill_and_decode_agree(llm, folder)


def test_flashs_layers_in_the_released_formats_pass_verify(tmp_path):
    changes = dict(num_hidden_layers=3, compress_ratios=[0, 4, 128], num_hash_layers=1, n_routed_experts=16)
    (tmp_path / "config.json").write_text(json.dumps(FLASH | changes | dict(vocab_size=1024)))
    job = prepare_job(Settings(model=str(tmp_path), load_format="dummy", skip_tokenizer_init=True, **small_settings()))
    findings = verify.verify_rank(job, RankPlacement(), None, list(verify.TEXT.encode()))
    assert "PASSED" in verify.describe(job.model, findings)
