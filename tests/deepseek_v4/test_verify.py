"""`moesaic verify` passes a sound DeepSeek-V4, and finds a fault in each of its new parts."""

import pytest
import torch

from moesaic.config.errors import ConfigError
from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings
from moesaic.launch.prepare import prepare_job
from moesaic.verify import main as verify
from tests.checkpoints import VOCAB_SIZE


def verified(folder, monkeypatch, plant=lambda runner: None, **settings):
    def load(*arguments, usual=verify.load_runner):
        runner, capacity = usual(*arguments)
        torch.set_num_threads(1)
        plant(runner)
        return runner, capacity

    monkeypatch.setattr(verify, "load_runner", load)
    settings = dict(device="cpu", max_total_tokens=1024, max_running_requests=2) | settings
    job = prepare_job(Settings(model=str(folder), **settings))
    return verify.describe(job.model, verify.verify_rank(job, RankPlacement(), None, list(verify.TEXT.encode())))


def test_the_released_format_passes_with_its_fp8_cache_and_drafts(released, monkeypatch):
    assert "PASSED: all 8 stages" in verified(released[0], monkeypatch, dtype="bfloat16", speculative_algorithm="NGRAM")


def plant_small_faults(first, second, third):
    first.attention.sinks.zero_()
    second.mixers[1].scales[2] = 0
    third.attention.compressor.pooling.position_bias.zero_()


def assert_finds_a_fault_in_each_new_part(folder, monkeypatch, plant_sized_faults, **settings):
    """The faults in the sinks, the stream mixing and a compressor must be larger than the number format's rounding."""

    def plant(runner):
        first, second, third = runner.decoder.layers
        plant_sized_faults(first, second, third)
        first.mlp.router.table.copy_(first.mlp.router.table[[*range(1, VOCAB_SIZE), 0]])
        second.attention.indexer.compressor.pooling.position_bias.zero_()
        gate_up = third.mlp.gate_up
        vars(third.mlp)["gate_up"] = gate_up._replace(format=gate_up.format._replace(swiglu_limit=None))
        runner.decoder.head_mixers[0].bias.zero_()

    report = verified(folder, monkeypatch, plant, **settings)
    assert "FAILED: layer 0's attention is the first" in report, report
    others = "layer 0's experts, layer 1's attention, layer 1's experts, layer 2's attention, layer 2's experts"
    assert f"Also at fault: {others}, the output head." in report, report


def assert_finds_a_snapshot_that_is_not_restored(folder, monkeypatch, **settings):
    def plant(runner):
        for tensor in runner.state.kv_cache.rings.tensors():
            tensor.zero_()
        runner.state.kv_cache.rings.copy = lambda copies, save: None

    report = verified(folder, monkeypatch, plant, **settings)
    assert "layer 0's attention is the first to diverge, from a prefix hit on" in report


def test_a_fault_in_each_new_part_is_found(small, monkeypatch):
    assert_finds_a_fault_in_each_new_part(small, monkeypatch, plant_small_faults)


def test_a_snapshot_that_is_not_restored_is_found(small, monkeypatch):
    assert_finds_a_snapshot_that_is_not_restored(small, monkeypatch)


def test_the_drafters_are_refused(small, monkeypatch):
    with pytest.raises(ConfigError, match="no reference for DeepSeek-V4's MTP layer or DSpark"):
        verified(small, monkeypatch, speculative_algorithm="NEXTN")
