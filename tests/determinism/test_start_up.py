"""What deterministic inference refuses, and the probe that a GPU's worker runs before it serves."""

import pytest
import torch

from moesaic.cli.bench.models import write_config
from moesaic.config.errors import ConfigError
from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings, flag_name
from moesaic.kernels.reference.invariant import InvariantKernels
from moesaic.launch.prepare import prepare_job
from moesaic.worker.main import load_runner
from moesaic.worker.startup.invariance import check_invariance
from tests.checkpoints import quantize_checkpoint, tiny_checkpoint


def _job(folder, **settings):
    return prepare_job(
        Settings(model=str(folder), skip_tokenizer_init=True, enable_deterministic_inference=True, **settings)
    )


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("moe_a2a_backend", "deepep"),
        ("moe_runner_backend", "deep_gemm"),
        ("attention_backend", "flashmla"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused_by_name(tmp_path, field, value):
    with pytest.raises(ConfigError) as refusal:
        _job(write_config("v3-rank", tmp_path), load_format="dummy", tp_size=2, ep_size=2, **{field: value})
    assert "--enable-deterministic-inference" in str(refusal.value) and flag_name(field) in str(refusal.value)


@pytest.fixture
def probe():
    def run(folder, **settings):
        sizes = dict(device="cpu", chunked_prefill_size=20, max_total_tokens=64, max_running_requests=4)
        with torch.inference_mode():
            runner, capacity = load_runner(
                _job(folder, **sizes, **settings), RankPlacement(), torch.distributed.HashStore()
            )
            return check_invariance(runner, capacity.context_length)

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


def test_the_probe_passes_with_gqa_in_fp8_and_bfloat16(tmp_path, probe):
    folder, _ = quantize_checkpoint(tiny_checkpoint("glm4_moe", tmp_path / "plain"), tmp_path, (32, 32))
    assert probe(folder, dtype="bfloat16", kv_cache_dtype="fp8_e4m3") == 13


def test_the_probe_names_the_steps_that_round_differently(tmp_path, probe, monkeypatch):
    folder, linear = tiny_checkpoint("granitemoe", tmp_path), InvariantKernels.linear
    assert probe(folder) == 13

    def last_bit_off(self, x, weight, dtype=None):
        result = linear(self, x, weight, dtype)
        return result.nextafter(result + 1) if len(result) == 16 and weight.data.shape == (64, 64) else result

    monkeypatch.setattr(InvariantKernels, "linear", last_bit_off)
    with pytest.raises(ConfigError, match=r"differ from those in a prefill of 16 tokens\. "):
        probe(folder)
