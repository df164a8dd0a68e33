"""Flags, `moesaic plan` and `moesaic verify`."""

import argparse

import pytest
import torch

from moesaic.cli import plan
from moesaic.cli.flags import settings_from_args
from moesaic.config.errors import ConfigError
from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings
from moesaic.kernels.reference import Kernels
from moesaic.launch.prepare import prepare_job
from moesaic.models.memory import MemoryNeeds
from moesaic.verify import main as verify
from moesaic.worker.main import load_runner
from tests.checkpoints import copy_with_tensors, edit_config, quantize_checkpoint, read_tensors
from tests.quantizers import quantized_pair
from tests.speculation.in_process import Engine


def verified(folder, monkeypatch, plant=lambda runner: None, **settings):
    def load(*arguments):
        runner, capacity = load_runner(*arguments)
        plant(runner)
        return runner, capacity

    monkeypatch.setattr(verify, "load_runner", load)
    settings = dict(device="cpu", max_total_tokens=2048, speculative_algorithm="NEXTN") | settings
    job = prepare_job(Settings(model=str(folder), **settings))
    return verify.describe(job.model, verify.verify_rank(job, RankPlacement(), None, list(verify.TEXT.encode())))


def test_verify_passes_a_sound_engine(untrained, monkeypatch, tmp_path):
    _, folder = untrained("deepseek_v3")
    assert "PASSED: all 6 stages" in verified(folder, monkeypatch, speculative_algorithm="NGRAM")
    assert "PASSED: all 10 stages" in verified(untrained("glm_moe_dsa")[1], monkeypatch, speculative_num_steps=3)
    monkeypatch.setattr(Kernels, "quantizes", True)
    fp8, _ = quantize_checkpoint(folder, tmp_path, block=(32, 32))
    settings = dict(dtype="bfloat16", speculative_num_steps=15, enable_two_batch_overlap=True)
    assert "PASSED: all 10 stages" in verified(fp8, monkeypatch, **settings)
    four_bit, _ = quantized_pair(folder, tmp_path, "modelopt-nvfp4")
    assert "PASSED: all 10 stages" in verified(four_bit, monkeypatch, speculative_num_steps=2)


def swap_the_halves(runner):
    weight = runner.decoder.mtp.projections[0].data
    weight.copy_(torch.cat(weight.chunk(2, 1)[::-1], 1))


def cache_nothing(runner):
    for pages in runner.state.kv_cache.page_views():
        pages.zero_()
    runner.speculation.draft_extend = lambda *_: None


def lose_track(runner):
    runner.speculation.locate = lambda *_: None


@pytest.mark.parametrize(
    ("plant", "verdict"),
    [
        (swap_the_halves, "the MTP layer's input is the first"),
        (cache_nothing, "the MTP layer's attention is the first"),
        (lose_track, "layer 0's attention is the first to diverge, from speculation on"),
    ],
)
def test_verify_finds_planted_faults(untrained, monkeypatch, plant, verdict):
    assert f"FAILED: {verdict}" in verified(untrained("deepseek_v3")[1], monkeypatch, plant)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(speculative_num_steps=2), "needs --speculative-algorithm"),
        (dict(speculative_algorithm="NGRAM", chunked_prefill_size=7), "Use at least 8"),
    ],
)
def test_what_cannot_work_is_refused(untrained, settings, message):
    with pytest.raises(ConfigError, match=message):
        prepare_job(Settings(model=str(untrained("deepseek_v3")[1]), **settings))


def test_nextn_needs_the_layer(untrained, tmp_path):
    _, folder = untrained("deepseek_v3")
    kept = {name: tensor for name, tensor in read_tensors(folder).items() if not name.startswith("model.layers.2.")}
    with pytest.raises(ConfigError, match=r"NEXTN needs an MTP layer, but .* lacks model\.layers\.2\.eh_proj"):
        Engine(copy_with_tensors(folder, tmp_path, kept), speculative_algorithm="NEXTN")
    edit_config(tmp_path, num_nextn_predict_layers=0)
    with pytest.raises(ConfigError, match="checkpoint has none"):
        Engine(tmp_path, speculative_algorithm="NEXTN")


def parsed(folder, flags):
    parser = argparse.ArgumentParser()
    plan.add_arguments(parser)
    return parser.parse_args([str(folder), *flags.split()])


def test_sglangs_recipe_is_understood():
    recipe = "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1"
    settings = settings_from_args(parsed("m", f"{recipe} --speculative-num-draft-tokens 4"))
    assert (settings.speculative_algorithm, settings.drafts) == ("NEXTN", 3)
    for flag, value in (("--speculative-num-draft-tokens", 8), ("--speculative-eagle-topk", 4)):
        with pytest.raises(ConfigError, match=flag):
            settings_from_args(parsed("m", f"{recipe} {flag} {value}"))


def test_plan_counts_the_mtp_layer(untrained, capsys):
    reference, folder = untrained("deepseek_v3")
    jobs = [prepare_job(Settings(model=str(folder), speculative_algorithm=each)) for each in ("NGRAM", "NEXTN")]
    without, with_mtp = (MemoryNeeds.from_config(job, Kernels(torch.float32, torch.device("meta")), 0) for job in jobs)
    own = [*reference.own.parameters(), *reference.mtp.layers.state_dict().values()]
    assert with_mtp.weight_bytes - without.weight_bytes == pytest.approx(sum(weight.nbytes for weight in own), rel=1e-3)
    assert [without.kv_bytes_per_token, with_mtp.kv_bytes_per_token] == [2 * 80 * 4, 3 * 80 * 4]
    assert plan.run(parsed(folder, "--speculative-algorithm NEXTN")) == 0
    assert "up to 1 draft token(s) per request and step" in capsys.readouterr().out
