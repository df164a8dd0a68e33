import pytest
import torch

from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings
from moesaic.launch.prepare import prepare_job
from moesaic.worker.main import load_runner
from moesaic.worker.startup.abridging import distinct_layers, running_only
from moesaic.worker.startup.warm_up import dummy_run
from tests.checkpoints import edit_config, tiny_checkpoint
from tests.deepseek_v4.checkpoints import random_model, save


@torch.inference_mode()
def kept_layers(folder, **settings):
    settings |= dict(load_format="dummy", device="cpu", max_total_tokens=128, chunked_prefill_size=32)
    job = prepare_job(Settings(model=str(folder), **settings))
    runner, capacity = load_runner(job, RankPlacement(), torch.distributed.HashStore())
    whole, distinct = runner.decoder.layers, distinct_layers(runner.decoder, runner.state.kv_cache)
    with running_only(runner.decoder, distinct):
        dummy_run(runner, capacity.context_length)
    assert runner.decoder.layers is whole
    return [layer.index for layer in distinct]


@pytest.mark.parametrize(
    ("family", "changes", "kept"),
    [
        ("deepseek_v3", dict(first_k_dense_replace=3), [0, 1, 2, 3, 4, 10, 11]),
        ("qwen3_moe", dict(mlp_only_layers=[6], decoder_sparse_step=1), [0, 1, 5, 6, 7, 10, 11]),
    ],
)
def test_every_kind_of_neighbours_stays(tmp_path, family, changes, kept):
    edit_config(tiny_checkpoint(family, tmp_path), num_hidden_layers=12, **changes)
    assert kept_layers(tmp_path) == kept


def test_residual_streams_run_through_fewer_layers(tmp_path):
    save(random_model(num_hidden_layers=12, compress_ratios=[0, 0, *[4, 128] * 5], num_hash_layers=1), tmp_path)
    assert kept_layers(tmp_path) == [0, 1, 2, 3, 4, 10, 11]
