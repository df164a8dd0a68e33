"""The host tier and cache events, on real workers."""

import os
import signal

import msgspec
import psutil
import pytest
import zmq

from moesaic import LLM
from moesaic.cli.main import main
from moesaic.config.errors import ConfigError
from tests.kv.jobs import PAGE
from tests.launch.jobs import free_port, wait_for
from tests.models.agreement import assert_agrees, cramped_llm, greedy, random_tokens

PROMPTS = [random_tokens(200, seed) for seed in range(3)]  # the device holds one
CACHED = 199 // PAGE * PAGE


def tiered_llm(model, *layout, **settings):
    return cramped_llm(model, *layout, page_size=PAGE, enable_hierarchical_cache=True, hicache_ratio=4, **settings)


def run(llm, model, prompt):
    (completion,) = llm.generate([prompt], greedy(4, score_prompt=False))
    assert_agrees(completion, model)
    return completion.cached_tokens


def host_files(llm):
    ranks = [psutil.Process(rank["pid"]) for rank in llm.server_info()["ranks"]]
    return {each.path for rank in ranks for each in rank.memory_maps() if "moesaic-kv" in each.path}


@pytest.mark.parametrize(
    ("family", "ranks", "files"),
    [("deepseek_v3", 2, 1), ("qwen3_moe", 4, 2), ("deepseek_v32", 1, 1), ("deepseek_v4", 2, 1)],
)
def test_evicted_prefixes_come_back_also_after_a_workers_death(checkpoint, family, ranks, files):
    model = checkpoint(family)
    with tiered_llm(model, ranks) as llm:
        assert len(host_files(llm)) == files
        assert [run(llm, model, prompt) for prompt in PROMPTS + PROMPTS[:2]] == [0, 0, 0, CACHED, CACHED]
        os.kill(llm.server_info()["ranks"][-1]["pid"], signal.SIGKILL)
        wait_for(lambda: llm.server_info()["counters"]["worker_restarts"])
        before = llm.server_info()["counters"]["host_cache_hit_tokens"]
        assert run(llm, model, PROMPTS[1]) == CACHED == llm.server_info()["counters"]["host_cache_hit_tokens"] - before
        llm.flush_cache()
        assert run(llm, model, PROMPTS[0]) == 0


@pytest.mark.parametrize(
    ("family", "layout", "settings"),
    [("deepseek_v32", (1,), {}), ("qwen3_moe", (4, 2, 2), dict(enable_two_batch_overlap=True, tbo_min_tokens=0))],
)
def test_a_prefix_is_loaded_beside_the_rest_of_its_prompt(checkpoint, family, layout, settings):
    model, longer = checkpoint(family), PROMPTS[0][: 8 * PAGE] + random_tokens(40, seed=9)
    with tiered_llm(model, *layout, **settings) as llm:
        for prompt in (*PROMPTS, longer):
            (completion,) = llm.generate([prompt], greedy(4, score_prompt=False), dp_rank=0)
        assert completion.cached_tokens == 8 * PAGE == llm.server_info()["counters"]["host_cache_overlapped_tokens"]
    assert_agrees(completion, model)


def test_a_size_that_the_host_cannot_hold_is_refused(checkpoint, capsys):
    model = checkpoint("deepseek_v3")
    with pytest.raises(ConfigError, match=r"host cache needs 99\d\d\d\.\d GB on .* Lower --hicache-ratio"):
        LLM(model, device="cpu", enable_hierarchical_cache=True, hicache_size=100_000)
    flags = ["plan", str(model), "--enable-hierarchical-cache", "--tp-size", "4", "--attn-dp-size", "2"]
    assert main([*flags, "--hicache-size", "100000", "--device", "cpu"]) != 0
    assert "host cache needs" in capsys.readouterr().err
    assert main([*flags, "--hicache-size", "10"]) == 0
    assert "takes 20.0 GB of host memory" in capsys.readouterr().out  # MLA's cache once for each DP group


def test_events_are_published_and_replayed_in_vllms_form(checkpoint):
    model, live, replay = checkpoint("deepseek_v3"), free_port(), free_port()
    config = dict(endpoint=f"tcp://127.0.0.1:{live}", replay_endpoint=f"tcp://127.0.0.1:{replay}", topic="kv@pod@m")
    with zmq.Context() as context, context.socket(zmq.SUB) as router, context.socket(zmq.DEALER) as asking:
        router.rcvtimeo = asking.rcvtimeo = 60_000
        router.subscribe("kv@")
        router.bind(config["endpoint"])
        asking.connect(config["replay_endpoint"])
        with tiered_llm(model, kv_events_config=config) as llm:
            for prompt in PROMPTS[:2]:
                router.poll(0)  # a socket that binds sends its subscriptions only when it is used
                run(llm, model, prompt)
            wait_for(lambda: llm.server_info()["loads"][0]["used_pages"] == 0)
            llm.flush_cache()
            asking.send_multipart([b"", (0).to_bytes(8)])
            replayed = [frames[1:] for frames in iter(asking.recv_multipart, [b"", b"", b"\xff" * 8, b""])]
        heard = list(iter(router.recv_multipart, replayed[-1]))  # from whenever the subscription arrived
        assert heard == replayed[-1 - len(heard) : -1] != []

    assert [(topic, int.from_bytes(n)) for topic, n, _ in replayed] == [(b"kv@pod@m", n) for n in range(len(replayed))]
    batches = [msgspec.msgpack.decode(payload, type=tuple[float, list[dict], int]) for *_, payload in replayed]
    events = [event for _, batch, _ in batches for event in batch]
    on_gpu, on_cpu = ([e for e in events if e["type"] == "BlockStored" and e["medium"] == m] for m in ("GPU", "CPU"))
    assert [event["token_ids"] for event in on_gpu] == [prompt[:CACHED] for prompt in PROMPTS[:2]]
    assert on_cpu == [event | dict(medium="CPU") for event in on_gpu]
    assert (on_gpu[0]["block_size"], on_gpu[0]["parent_block_hash"]) == (PAGE, None)
    removed = [each for event in events if event["type"] == "BlockRemoved" for each in event["block_hashes"]]
    assert removed == on_gpu[0]["block_hashes"][::-1][: len(removed)] != []
    assert events[-1] == dict(type="AllBlocksCleared")
