"""Updates through `LLM`, with attention and experts split over two ranks."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moesaic import LLM, SamplingParams
from tests.checkpoints import copy_with_tensors, edit_config, quantize_checkpoint, read_tensors, reference_logprobs
from tests.launch.jobs import wait_for
from tests.rl.trainer import Broadcaster, buckets

PROMPT = list(range(40, 70))
SCORED = dict(temperature=0, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("updates")


@pytest.fixture(scope="module")
def llm(model, root):
    rl = dict(enable_weight_updates_from=str(root), enable_return_routed_experts=True)
    overlap = dict(enable_two_batch_overlap=True, tbo_min_tokens=8)
    with LLM(model, tp_size=2, device="cpu", max_total_tokens=512, page_size=4, **rl, **overlap) as llm:
        yield llm


def changed(model, folder, seed):
    noise = torch.Generator().manual_seed(seed)
    tensors = {n: t * (1 + torch.randn(t.shape, generator=noise) / 4) for n, t in read_tensors(model).items()}
    return copy_with_tensors(model, folder, tensors, shards=2)


def errors(done, folder):
    """Of each output token's log-probability."""
    wanted = reference_logprobs(folder, PROMPT + done.token_ids)[len(PROMPT) - 1 : -1]
    served = torch.tensor([entry.logprob for entry in done.logprobs])
    return (served - wanted[range(len(served)), done.token_ids]).abs()


def assert_serves(llm, folder, version):
    [done] = llm.generate(PROMPT, SamplingParams(max_tokens=4, **SCORED))
    assert errors(done, folder).max() < 1e-3 and done.weight_version == llm.get_weight_version() == version
    return done


def test_no_kv_crosses_from_one_version_to_the_next(llm, model, root):
    new = changed(model, root / "first", 1)
    assert [assert_serves(llm, model, "default").cached_tokens for _ in range(2)] == [0, 28]
    [undisturbed] = llm.generate(PROMPT, SamplingParams(max_tokens=3, return_routed_experts=True, **SCORED))
    generated = llm.server_info()["counters"]["generated_tokens"]

    def new_tokens():
        return llm._call("status", llm._rollout_link).status.counters["generated_tokens"] - generated

    with ThreadPoolExecutor() as threads:
        running = threads.submit(
            llm.generate, PROMPT, SamplingParams(max_tokens=60, return_routed_experts=True, **SCORED)
        )
        wait_for(lambda: new_tokens() >= 3, interval=0.002)
        llm.pause_generation("in_place")
        old_tokens = new_tokens()
        with pytest.raises(RuntimeError, match="Generation is paused"):
            llm.generate(PROMPT)
        llm.update_weights_from_disk(new, "1")
        llm.continue_generation()
        [done] = running.result()
    assert errors(done, model)[:old_tokens].max() < 1e-3 and errors(done, new)[old_tokens:].max() < 1e-3
    assert done.weight_version == "1" and done.routed_experts.shape == (89, 3, 3)
    assert (done.routed_experts[:32] == undisturbed.routed_experts).all()  # as they were when they made the tokens
    llm.update_weights_from_disk(shutil.copytree(model, root / "back"))
    assert assert_serves(llm, model, "update-2").cached_tokens == 0


def test_a_recovery_keeps_weights_whose_folder_has_been_deleted(llm, model, root, tmp_path):
    llm.update_weights_from_disk(new := changed(model, root / "deleted", 2), "kept")
    new = shutil.move(shutil.copytree(new, root / "copy"), tmp_path / "reference")
    shutil.rmtree(root / "deleted")
    os.kill(llm.server_info()["ranks"][0]["pid"], signal.SIGKILL)
    assert_serves(llm, new, "kept")
    assert llm.server_info()["counters"]["worker_restarts"] == 1


def test_a_bad_folder_is_refused_before_anything_changes(llm, model, root):
    llm.update_weights_from_disk(shutil.copytree(model, root / "good"), "good")
    tensors = read_tensors(changed(model, root / "other", 3))
    (root / "link").symlink_to(model)
    (root / "linked_shard").mkdir()
    (root / "linked_shard/model.safetensors").symlink_to(model / "model.safetensors")
    (root / "pickled").mkdir()
    torch.save(tensors, root / "pickled/pytorch_model.bin")
    os.truncate(copy_with_tensors(model, root / "cut", tensors) / "model.safetensors", 100_000)
    edit_config(copy_with_tensors(model, root / "config", tensors), rms_norm_eps=0.1)
    copy_with_tensors(model, root / "shape", tensors | {"model.norm.weight": torch.ones(3)})
    copy_with_tensors(model, root / "extra", tensors | {"model.norm.bias": torch.ones(3)})
    copy_with_tensors(model, root / "lacking", {name: tensors[name] for name in tensors if "experts.15." not in name})
    for folder, cause in {
        model: "does not lie under",
        "link": "does not lie under",
        "linked_shard": "does not lie under",
        "..": "does not lie under",
        "nowhere": "is not a folder",
        "pickled": "has no .safetensors files",
        "cut": "is truncated",
        "config": "describes another model",
        "shape": r"has shape \[3\]",
        "extra": "holds model.norm.bias",
        "lacking": r"lacks the tensor .*experts\.15\.",
    }.items():
        with pytest.raises(RuntimeError, match=f"{cause}.* The job keeps version 'good'"):
            llm.update_weights_from_disk(root / folder, "bad")
    assert_serves(llm, model, "good")


def test_fp8_weights_and_late_biases_by_broadcast_onto_random_weights(model, root, tmp_path, trainer_world):
    fp8, dequantized = quantize_checkpoint(model, tmp_path)
    with LLM(fp8, device="cpu", load_format="dummy", max_total_tokens=256, enable_weight_updates_from=str(root)) as llm:
        trainer = Broadcaster(lambda method, **fields: getattr(llm, method)(**fields), 1)
        for bucket in buckets(read_tensors(fp8), 2):
            assert llm.get_weight_version() == "default"
            trainer.send(bucket, "1")
        assert_serves(llm, dequantized, "1")

        biases = {name: -tensor for name, tensor in read_tensors(fp8).items() if name.endswith("correction_bias")}
        llm.pause_generation()
        trainer.send(biases, "1")
        llm.continue_generation()
        assert_serves(llm, copy_with_tensors(dequantized, tmp_path / "biased", read_tensors(dequantized) | biases), "1")
        llm.destroy_weights_update_group("trainer")
        with pytest.raises(RuntimeError, match="There is no group 'trainer'"):
            llm.update_weights_from_distributed(["lm_head.weight"], [torch.float32], [(1,)], "trainer")
        with pytest.raises(ValueError, match="--enable-return-routed-experts"):
            llm.generate(PROMPT, SamplingParams(return_routed_experts=True))
        with pytest.raises(RuntimeError, match="--enable-memory-saver"):
            llm.release_memory_occupation()
        trainer.close()
