"""Recording, placement files and live moves, in real jobs, against transformers."""

import json
import re
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from moesaic.cli.main import main
from moesaic.config.errors import ConfigError
from moesaic.eplb.placement import KEY, Placement
from moesaic.eplb.statistics import Statistics
from tests.checkpoints import quantize_checkpoint, reference_model, tiny_checkpoint
from tests.launch.jobs import SERVE, SMALL, Jobs, wait_for
from tests.models.agreement import assert_agrees, cramped_llm, greedy, random_tokens

START, STOP, DUMP = (f"/{verb}_expert_distribution_record" for verb in ("start", "stop", "dump"))
RESTLESS = dict(enable_eplb=True, eplb_rebalance_num_iterations=2, eplb_min_gain=0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint("deepseek_v3", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def fp8(model, tmp_path_factory):
    """The checkpoint, and its fp32 copy."""
    return quantize_checkpoint(model, tmp_path_factory.mktemp("fp8"), block=(32, 32))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    """No flag asks for statistics. Attention TP pads odd steps, and one group or the other is idle."""
    folder = tmp_path_factory.mktemp("server")
    with Jobs(folder) as job:
        job.dumps = folder / "not" / "yet"
        layout = ["--tp-size", 4, "--attn-dp-size", 2, "--ep-size", 4, "--disable-radix-cache"]
        job.start(*SERVE, model, *layout, *SMALL, "--expert-distribution-dir", job.dumps)
        job.wait_until_ready()
        yield job


def complete(job, prompt, tokens=3):
    """The tokens that went through the model."""
    return prompt + job.stream(prompt, tokens).read()[:-1]


def reference_counts(folder, sequences, outputs=3):
    """What transformers routes. The last layer's experts see only the tokens from which one is drawn."""
    model, counts = reference_model(folder), np.zeros((3, 16))
    for layer, first in ((1, 0), (2, -outputs)):

        def count(module, inputs, layer=layer, first=first):
            counts[layer] += np.bincount(inputs[1][first:].flatten(), minlength=16)

        with model.model.layers[layer].mlp.experts.register_forward_pre_hook(count), torch.no_grad():
            for tokens in sequences:
                model(torch.tensor([tokens]), use_cache=False)
    return counts


def refusal(job, path, body=None):
    with pytest.raises(urllib.error.HTTPError) as caught:
        job.ask(path, body)
    return caught.value.code, json.load(caught.value)["error"]["message"]


def test_a_record_holds_exactly_the_tokens_between_start_and_stop(server, model):
    complete(server, random_tokens(9, seed=0))
    server.ask(START, {})
    sequences = [complete(server, random_tokens(5, seed=1))]
    assert "goes on" in server.ask(START)["message"]
    with ThreadPoolExecutor() as threads:
        sequences += threads.map(lambda length: complete(server, random_tokens(length, seed=length)), (1, 33, 70))
    server.ask(STOP, {})
    complete(server, random_tokens(9, seed=2))

    path = Path(server.ask(DUMP, {})["path"])
    assert list(server.dumps.iterdir()) == [path] and path.suffix == ".pt"
    dump = torch.load(path, weights_only=True)
    assert dump["format_version"] == 1 and dump["logical_count"].dtype == torch.int64
    assert dump["logical_count"].tolist() == [reference_counts(model, sequences).tolist()]


def test_calls_out_of_order_lose_nothing(server, model):
    assert "Nothing was being recorded" in server.ask(STOP)["message"]
    status, message = refusal(server, DUMP)
    assert status == 409 and START in message
    server.ask(START)
    assert "Send requests" in refusal(server, DUMP)[1]
    first = complete(server, [5, 6, 7])
    assert refusal(server, DUMP, dict(format="csv"))[0] == refusal(server, DUMP, dict(path="/x"))[0] == 400

    server.dumps.rename(server.dumps.with_name("aside"))
    server.dumps.touch()
    assert "cannot write" in refusal(server, DUMP)[1]
    server.dumps.unlink()
    early = server.ask(DUMP + "?format=json")["path"]
    second = complete(server, [8, 9])
    late = server.ask(DUMP, dict(format="json"))["path"]
    server.ask(STOP)
    for path, tokens in ((early, first), (late, second)):
        assert json.loads(Path(path).read_text())["logical_count"] == [reference_counts(model, [tokens]).tolist()]


def test_the_report_and_the_placement_are_served(server):
    complete(server, random_tokens(40, seed=3))
    assert server.ask("/expert_placement") == {KEY: [list(range(16))] * 3}
    with server.open("/expert_report") as response:
        assert response.headers.get_content_type() == "text/html"
        page = response.read().decode()
    assert '"ranks":4,"layers":[1,2]' in page


def crowded(folder, slots):
    """A placement in which the first rank has two copies of one expert, and the last a third."""
    rng = np.random.default_rng(0)
    rows = []
    for hot in (3, 7, 11):
        others = rng.permutation(np.resize(np.delete(np.arange(16), hot), slots - 3))
        rows.append([hot, hot, *others, hot])
    Placement(np.array(rows), 16).write(folder / "placement.json")
    return str(folder / "placement.json")


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ((4, 4, 4), dict(ep_num_redundant_experts=8, eplb_rebalance_layers_per_chunk=1)),
        ((4, 2, 2), dict(ep_num_redundant_experts=4, enable_two_batch_overlap=True, tbo_min_tokens=0)),
    ],
    ids=["EP", "expert TP and overlap"],
)
def test_rebalancing_every_few_steps_changes_no_log_probability(fp8, tmp_path, layout, settings):
    start = crowded(tmp_path, 16 + settings["ep_num_redundant_experts"])
    with cramped_llm(
        fp8[0],
        *layout,
        **RESTLESS,
        **settings,
        init_expert_location=start,
        expert_distribution_dir=str(tmp_path),
        max_total_tokens=512,
    ) as llm:
        llm.start_expert_distribution_record()
        completions, seeds = [], iter(range(1000))

        def rebalanced_enough():
            prompts = [random_tokens(length, next(seeds)) for length in (1, 20, 21, 60)]
            completions.extend(llm.generate(prompts, greedy(12)))
            return llm.server_info()["counters"]["eplb_rebalances"] >= 3

        wait_for(rebalanced_enough, interval=0)
        info, moved = llm.server_info(), llm.expert_placement()
        dumped = Statistics.read(llm.dump_expert_distribution_record("json"))
        llm.stop_expert_distribution_record()
    pairs = 3 * sum(len(each.prompt_token_ids) + len(each.token_ids) - 1 for each in completions)
    assert moved != json.loads(Path(start).read_text()) and dumped.loads.sum(1).tolist() == [0, pairs, pairs]
    assert info["counters"]["eplb_experts_moved"] >= 3 and info["counters"]["worker_restarts"] == 0
    assert 0 < info["gauges"]["eplb_longest_pause_seconds"] < info["counters"]["eplb_pause_seconds"]
    for completion in completions:
        assert_agrees(completion, fp8[1])


def test_loads_give_a_placement_which_can_be_fetched_and_which_the_metrics_judge(model, tmp_path):
    prompt, dump = random_tokens(60, seed=4), tmp_path / "loads.json"
    loads = reference_counts(model, [prompt], outputs=1)
    Statistics(loads).write(dump)
    flags = ["--tp-size", 2, "--ep-size", 2, "--ep-num-redundant-experts", 2, "--eplb-rebalance-num-iterations", 1]
    with Jobs(tmp_path) as job:
        job.start(*SERVE, model, *SMALL, *flags, "--init-expert-location", dump)
        job.wait_until_ready()
        complete(job, prompt, 1)
        wait_for(lambda: "eplb_balance" in job.ask("/server_info")["gauges"])
        with job.open("/metrics") as response:
            metrics = dict(re.findall(r"^moesaic_(eplb\w+) (.+)", response.read().decode(), re.MULTILINE))
        (tmp_path / "live.json").write_text(json.dumps(job.ask("/expert_placement")))
    assert main(["eplb", "plan", str(dump), "--ranks=2", "--redundant=2", "-o", str(tmp_path / "planned.json")]) == 0
    live, planned = (Placement.read(tmp_path / name, 3, 16) for name in ("live.json", "planned.json"))
    assert (live.table == planned.table).all()
    assert float(metrics["eplb_balance"]) == pytest.approx(live.balance(loads, 2))
    assert float(metrics["eplb_rebalances_total"]) == 0


def test_a_bad_file_stops_the_start(model, tmp_path):
    with pytest.raises(ConfigError, match=r"--init-expert-location: .* Use --ep-num-redundant-experts 4"):
        cramped_llm(model, 2, 2, 2, init_expert_location=crowded(tmp_path, 20))
