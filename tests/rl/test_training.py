"""This process trains transformers' model on a server's rollouts, and sends it the weights as slime does."""

import base64
import copy
import json
import urllib.error

import numpy as np
import pytest
import torch

from moesaic.eplb.placement import KEY
from tests.checkpoints import reference_model
from tests.launch.faults import RESTLESS
from tests.launch.jobs import SERVE, SMALL, Jobs, wait_for
from tests.rl.trainer import Broadcaster, buckets

PROMPTS = [list(range(40, 80)), [7, 8, 9]]
SAMPLING = dict(temperature=1, top_p=1, top_k=-1, max_new_tokens=10, stop=None, stop_token_ids=None, ignore_eos=True)
SAMPLING |= dict(skip_special_tokens=False, no_stop_trim=True, spaces_between_special_tokens=False)


@pytest.fixture(scope="module")
def job(tmp_path_factory, model, trainer_world):
    """Its tests run in order."""
    folder = tmp_path_factory.mktemp("training")
    with Jobs(folder) as job:
        layout = ["--tp-size", 2, "--attn-dp-size", 2, "--ep-size", 2, "--page-size", 4, "--chunked-prefill-size", 64]
        rl = ["--enable-weight-updates-from", folder, "--enable-return-routed-experts", "--skip-tokenizer-init"]
        job.start(*SERVE, model, *layout, *SMALL, *RESTLESS, *rl, "--enable-memory-saver")
        job.folder, job.policy = folder, copy.deepcopy(reference_model(model))
        job.call = lambda route, **body: call(job, route, body)
        job.wait_until_ready()
        yield job


def call(job, route, body):
    try:
        return job.ask(f"/{route}", body)
    except urllib.error.HTTPError as error:
        return json.load(error) | {"status": error.code}


def rollouts(job, version, routed=False):
    """The policy's log-probabilities of the server's samples, which must be the server's own."""
    body = dict(input_ids=PROMPTS, sampling_params=SAMPLING, return_logprob=True, return_routed_experts=routed)
    scores = []
    for prompt, reply in zip(PROMPTS, job.ask("/generate", body), strict=True):
        info, chosen = reply["meta_info"], []
        served, tokens, _ = zip(*info["output_token_logprobs"], strict=True)
        gates = [layer.mlp.experts for layer in job.policy.model.layers if hasattr(layer.mlp, "experts")]
        hooks = [one.register_forward_pre_hook(lambda _, inputs, to=chosen: to.append(inputs[1])) for one in gates]
        logits = job.policy(torch.tensor([[*prompt, *tokens[:-1]]]), use_cache=False).logits[0, len(prompt) - 1 :]
        for hook in hooks:
            hook.remove()
        scores.append(logits.log_softmax(-1)[range(len(tokens)), tokens])
        torch.testing.assert_close(torch.tensor(served), scores[-1].detach(), atol=1e-3, rtol=0)
        assert info["weight_version"] == version
        if routed:
            config = job.policy.config
            experts = np.frombuffer(base64.b64decode(info["routed_experts"]), np.int32)
            experts = experts.reshape(len(prompt) + len(tokens) - 1, config.num_hidden_layers, -1)
            dense = config.num_hidden_layers - len(gates)
            assert not experts[:, :dense].any()
            assert (np.sort(experts[:, dense:]) == torch.stack(chosen, 1).sort().values.numpy()).all()
    return torch.cat(scores)


def learn(job, scores):
    optimizer = torch.optim.Adam(job.policy.parameters(), 3e-3)
    optimizer.zero_grad()
    (scores * torch.linspace(-1, 1, len(scores))).sum().backward()
    optimizer.step()


def kill_a_worker(job):
    recoveries = job.log.count("Recovered")
    job.worker(1).kill()
    wait_for(lambda: job.log.count("Recovered") > recoveries and job.status("/ready") == 200, lambda: job.log)


def test_rounds_of_rollout_step_and_broadcast(job):
    info = job.ask("/server_info")
    assert info["enable_memory_saver"] is True and info["enable_return_routed_experts"] is True  # as slime checks
    trainer, version = Broadcaster(job.call, info["num_gpus"]), "default"
    for number in range(1, 5):
        learn(job, rollouts(job, version, routed=number % 2 == 0))
        with pytest.raises(AssertionError, match="not close"):
            rollouts(job, version)
        version, lends = str(number), number > 2
        if lends:  # as slime does when it trains on the same GPUs
            assert job.call("release_memory_occupation")["success"] and job.status("/health_generate") == 200
            assert job.call("resume_memory_occupation", tags=["weights"])["success"]
        assert job.call("pause_generation")["success"] and job.status("/flush_cache") == 200
        for bucket in buckets(dict(job.policy.named_parameters()), 3):
            assert trainer.send(bucket, version)["success"]
        assert job.call("continue_generation")["success"]
        if lends:
            assert job.ask("/server_info")["paused"]
            assert job.call("resume_memory_occupation", tags=["kv_cache", "cuda_graph"])["success"]
        assert job.ask("/get_weight_version") == {"weight_version": version}
        if number == 2:
            kill_a_worker(job)
            trainer.close()
            trainer = Broadcaster(job.call, 2)
    rollouts(job, version, routed=True)
    assert job.ask("/v1/completions", dict(prompt=[1], max_tokens=1))["metadata"] == {"weight_version": version}
    assert job.ask("/expert_placement")[KEY] != [[*range(16), 0, 1]] * 3
    assert job.call("destroy_weights_update_group", group_name="trainer")["success"]
    trainer.close()
    assert job.call("release_memory_occupation", tags=["optimizer"])["status"] == 400
    assert len(list(job.folder.glob(".moesaic-*/*"))) == 6  # the last update's: three buckets on two ranks


def test_an_update_that_is_bad_or_cut_short_changes_nothing(job):
    first, second = buckets({name: 2 * tensor for name, tensor in job.policy.named_parameters()}, 2)
    trainer = Broadcaster(job.call, 2)

    def refuses_to_continue(cause):
        refusal = job.call("continue_generation")
        assert refusal["status"] == 400 and cause in refusal["message"] and job.ask("/server_info")["paused"]
        assert job.call("continue_generation")["success"]
        rollouts(job, "4")

    for bad, cause in (
        ({"model.norm.weight": torch.ones(3)}, "has shape [3]"),
        ({"model.norm.gain": torch.ones(3)}, "has no tensor model.norm.gain"),
        ({"model.norm.weight": job.policy.model.norm.weight.to(torch.int8)}, "is torch.int8"),
    ):
        refusal = trainer.send(first | second | bad, "bad")
        assert not refusal["success"] and cause in refusal["message"]

    job.call("pause_generation")
    assert "has not taken effect yet" in trainer.send(first, "half")["message"]
    refuses_to_continue("It lacks")

    job.call("pause_generation")
    trainer.send(first, "dying")
    assert "The broadcast failed" in trainer.send(second, "dying", dies_after=2)["message"]
    refuses_to_continue("The broadcast failed")

    trainer = Broadcaster(job.call, 2)
    job.call("pause_generation")
    trainer.send(first, "killed")
    kill_a_worker(job)
    refuses_to_continue("The workers restarted")
    trainer.close()


def test_a_pause_ends_or_holds_open_requests(job):
    stream = job.stream([1, 2], 2000)
    stream.read(1)
    job.call("pause_generation")
    assert len(stream.read()) < 2000 and job.status("/health_generate") == 200
    job.call("continue_generation")

    undisturbed = job.stream([1, 2], 40).read()
    for mode in ("retract", "in_place"):
        stream = job.stream([1, 2], 40)
        stream.read(1)
        job.call("pause_generation", mode=mode)
        before = job.ask("/server_info")
        assert sum(load["running"] for load in before["loads"]) == (mode == "in_place")
        job.ask("/start_expert_distribution_record")  # a step, which may carry no token
        assert job.ask("/server_info")["counters"]["generated_tokens"] == before["counters"]["generated_tokens"]
        job.call("continue_generation")
        assert stream.read() == undisturbed


def test_the_jobs_files_go_with_it(job):
    job.commands[0].terminate()
    assert job.wait_for_exit() == [0] and not list(job.folder.glob(".moesaic-*"))
