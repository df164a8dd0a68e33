"""What a worker reads when its memory holds the last one's weights. Each `start` maps that memory anew."""

import contextlib
import errno
import os
import shutil

import numpy as np
import pytest
import torch

from moesaic.config.errors import ConfigError, UnrecoverableError
from moesaic.config.settings import Settings
from moesaic.eplb.expert_layout import ExpertLayout
from moesaic.eplb.placement import Placement
from moesaic.kernels.reference import Kernels
from moesaic.launch.prepare import prepare_job
from moesaic.models.build import load_weights
from moesaic.parallel.groups import Groups
from moesaic.protocol.locker import Locker
from moesaic.weights.checkpoint import Checkpoint
from moesaic.worker.memory.host import MemfdMemory
from moesaic.worker.memory.pools import Pools
from moesaic.worker.startup.loading import load_decoder, open_origin
from moesaic.worker.weight_origin import WeightOrigin
from tests.checkpoints import copy_with_tensors, quantize_checkpoint, read_tensors
from tests.models.test_loading import held_tensors, opened
from tests.quantizers import quantized_pair

CPU = torch.device("cpu")
ROW = [*range(16), 0, 1]


class Rank:
    """The last of four, which holds half of each expert in the last nine slots."""

    def __init__(self, folder, monkeypatch):
        self.job = prepare_job(Settings(model=str(folder), tp_size=4, ep_size=2, ep_num_redundant_experts=2))
        self.parts = self.job, Groups.unconnected(self.job.layout, 3), Kernels(torch.float32, CPU)
        self.locker, self.stamp, self.read, sound = Locker(), None, set(), Checkpoint.read_into

        def read_into(source, name, *rest):
            self.read.add(name)
            sound(source, name, *rest)

        monkeypatch.setattr(Checkpoint, "read_into", read_into)
        self.right = self.fresh()
        self.decoder = self.start()
        self.everything = set(self.read)

    def layout(self, row):
        return ExpertLayout.of(self.job, 1, Placement(np.array([ROW, ROW, row]), 16))

    def fresh(self, row=ROW):
        return contents(load_decoder(*self.parts, opened(self.job.model_dir), self.layout(row)))

    def start(self, row=ROW):
        self.read.clear()
        origin = WeightOrigin(self.job, "supervisor", None, self.stamp, self.locker)
        source, needs = open_origin(self.job, 3, self.parts[2], origin)
        pool = Pools(locker=self.locker).for_weights(CPU, needs.pool_bytes)
        decoder = load_decoder(*self.parts, source, self.layout(row), origin, pool)
        self.stamp = origin.stamp
        return decoder


def contents(decoder):
    return [tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in held_tensors(decoder.layers)]


@pytest.fixture
def rank(saved, tmp_path, monkeypatch):
    return Rank(shutil.copytree(saved("deepseek_v3"), tmp_path / "model"), monkeypatch)


@pytest.mark.parametrize(("family", "format"), [("deepseek_v32", "fp8"), ("deepseek_v3", "gptq"), ("granitemoe", None)])
def test_a_clean_restart_needs_no_file(saved, tmp_path, monkeypatch, family, format):
    folder = shutil.copytree(saved(family), tmp_path / "model")
    if format == "fp8":
        folder = quantize_checkpoint(folder, tmp_path, (32, 32))[0]
    elif format:
        folder = quantized_pair(folder, tmp_path, format)[0]
    rank = Rank(folder, monkeypatch)
    shutil.rmtree(folder)
    assert contents(rank.start()) == rank.right and not rank.read


def test_one_wrong_bit_costs_one_read(rank):
    rank.decoder.layers[1].mlp.down.data[2].view(torch.uint8)[-1, -1] ^= 1
    rank.decoder.layers[0].input_layernorm.weight.view(torch.uint8)[0] ^= 128
    assert contents(rank.start()) == rank.right
    assert rank.read == {"model.layers.1.mlp.experts.11.down_proj.weight", "model.layers.0.input_layernorm.weight"}


def test_only_slots_whose_expert_differs_are_read(rank):
    right = rank.fresh(row := [*ROW[:-1], 5])
    assert contents(rank.start(row)) == right
    assert rank.read == {f"model.layers.2.mlp.experts.5.{name}_proj.weight" for name in ("gate", "up", "down")}


@pytest.mark.parametrize("finished", [False, True])
def test_an_update_that_never_took_effect_is_undone(rank, tmp_path, finished):
    """Its rows are the old ones in another order, so no sum tells them apart."""
    tensors = {name: one.roll(2, 0) for name, one in read_tensors(rank.job.model_dir).items()}
    source = opened(copy_with_tensors(rank.job.model_dir, tmp_path / "rolled", tensors))
    sound = source.read_into

    def read_into(name, *rest):
        if name == "model.layers.1.self_attn.o_proj.weight" and not finished:
            raise InterruptedError
        sound(name, *rest)

    source.read_into = read_into
    with contextlib.suppress(InterruptedError):
        load_weights(rank.decoder, source, rank.decoder.expert_layout.placement, None, "next")
    assert contents(rank.decoder) != rank.right
    assert contents(rank.start()) == rank.right
    assert rank.read == rank.everything or not finished


def test_damaged_weights_are_not_mended_from_a_changed_checkpoint(rank):
    rank.decoder.embedding.zero_()
    os.utime(os.path.join(rank.job.model_dir, "model.safetensors"), (0, 0))
    with pytest.raises(UnrecoverableError, match="has changed since it was loaded"):
        rank.start()


def test_half_a_note_costs_the_headers_only(rank):
    rank.locker.note = rank.locker.note[:100]
    assert contents(rank.start()) == rank.right and not rank.read


def test_a_device_that_cannot_share_memory_still_serves_by_default(saved, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EIO, "it is not supported")

    def pool(**settings):
        job = prepare_job(Settings(model=str(saved("deepseek_v3")), **settings))
        return Pools.of(job, Locker()).for_weights(CPU, 4096)

    assert pool() is not None
    monkeypatch.setattr(MemfdMemory, "create", refuse)
    assert pool() is None and "A restart will read the weights again" in caplog.text
    for insisting in (dict(weights_on_restart="keep"), dict(enable_memory_saver=True)):
        with pytest.raises(ConfigError, match="it is not supported"):
            pool(**insisting)
