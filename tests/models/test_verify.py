"""`moesaic verify` passes sound engines, and finds planted faults where they are."""

import itertools
import subprocess
import sys
from dataclasses import replace

import msgspec
import pytest
import torch

from moesaic.config.errors import ConfigError
from moesaic.config.job import RankPlacement
from moesaic.config.model import MoeSpec
from moesaic.config.settings import Settings
from moesaic.kernels.reference import Kernels
from moesaic.launch.prepare import prepare_job
from moesaic.moe import moving
from moesaic.moe.router import Router
from moesaic.protocol.steps import MixedGraph
from moesaic.verify import main as verify
from moesaic.verify.judging import could_be_chosen
from moesaic.worker import main as worker
from moesaic.worker.main import load_runner
from tests.checkpoints import FAMILIES, quantize_checkpoint


@pytest.fixture
def report(monkeypatch):
    """Verifies one rank in this process, after `plant` has had its way with the loaded model."""

    def run(folder, plant=lambda decoder: None, **settings):
        def load(*arguments):
            runner, capacity = load_runner(*arguments)
            plant(runner.decoder)
            return runner, capacity

        monkeypatch.setattr(verify, "load_runner", load)
        job = prepare_job(Settings(model=str(folder), device="cpu", **dict(max_total_tokens=2048) | settings))
        return verify.describe(job.model, verify.verify_rank(job, RankPlacement(), None, list(verify.TEXT.encode())))

    return run


@pytest.fixture(scope="module")
def fp8(saved, tmp_path_factory):
    return quantize_checkpoint(saved("deepseek_v3"), tmp_path_factory.mktemp("fp8"), block=(32, 32))[0]


@pytest.fixture(params=["fp32", "as on a GPU"])
def formats(request, monkeypatch):
    if request.param == "fp32":
        return {}
    monkeypatch.setattr(Kernels, "quantizes", True)
    return dict(dtype="bfloat16")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes(report, saved, family):
    assert f"PASSED: all {10 if family == 'glm_moe_dsa' else 8} stages" in report(saved(family))


def test_steps_in_the_shapes_of_graphs_pass(report, saved, monkeypatch):
    usual, graphs = worker.choose_limits, dict(graph_buckets=(4, 24), mixed_graphs=(MixedGraph(512, 24, 8, 16),))
    monkeypatch.setattr(worker, "choose_limits", lambda *each: usual(*each)._replace(**graphs))
    assert "PASSED" in report(saved("deepseek_v3"))


def test_rounding_and_routing_ties_are_no_fault(report, fp8, formats):
    assert "PASSED" in report(fp8, **formats, kv_cache_dtype="fp8_e4m3", chunked_prefill_size=20, page_size=64)


@pytest.mark.parametrize(
    "module",
    ["shared_experts", r"\.experts", "wq_b", r"\.wk\.", "q_a_proj", "q_b_proj", "kv_b_proj", "o_proj", "down_proj"],
)
def test_any_module_of_an_fp8_checkpoint_may_be_left_unquantised(report, saved, tmp_path, monkeypatch, module):
    monkeypatch.setattr(Kernels, "quantizes", True)
    folder, _ = quantize_checkpoint(saved("deepseek_v32"), tmp_path, block=(32, 32), unquantised=module)
    assert "PASSED" in report(folder, dtype="bfloat16")


def change(part, **changes):
    def plant(decoder, layer):
        old = getattr(decoder.layers[layer], part)
        new = replace(old, **{name: value(getattr(old, name)) for name, value in changes.items()})
        decoder.layers[layer] = replace(decoder.layers[layer], **{part: new})

    return plant


def doubled_scale(router):
    return replace(router, rule=router.rule._replace(scale=2 * router.rule.scale))


def without_bias(router):
    return replace(router, bias=torch.zeros_like(router.bias))


@pytest.mark.parametrize(
    ("plant", "verdict"),
    [
        (change("mlp", router=doubled_scale), "experts is the first to diverge"),
        (change("attention", rotary=lambda rope: rope._replace(interleaved=False)), "attention is the first"),
        (change("mlp", router=without_bias), "experts is the first to diverge, from prefill on: "),
    ],
    ids=["doubled routed scale", "wrong rope pairing", "no router bias"],
)
@pytest.mark.parametrize("layer", [1, 2])
def test_a_planted_fault_is_found_at_its_layer_alone(report, fp8, formats, plant, verdict, layer):
    text = report(fp8, lambda decoder: plant(decoder, layer), **formats)
    assert f"FAILED: layer {layer}'s {verdict}" in text and "Also at fault" not in text


@pytest.mark.parametrize("layer", [1, 2])
def test_scales_left_behind_by_a_move_are_found_at_their_layer(report, fp8, formats, monkeypatch, layer):
    def plant(decoder):
        sound, faulty = moving.expert_tensors, decoder.layers[layer].mlp
        monkeypatch.setattr(moving, "expert_tensors", lambda moe: sound(moe)[:: 1 + (moe is faulty)])

    text = report(fp8, plant, enable_eplb=True, **formats)
    assert f"FAILED: layer {layer}'s experts is the first to diverge, from the rebalance on" in text
    assert "Also at fault" not in text


def test_a_rebalance_and_overlap_are_no_fault_but_a_stale_table_is(report, fp8, formats, monkeypatch):
    settings = dict(enable_eplb=True, ep_num_redundant_experts=3, enable_two_batch_overlap=True) | formats
    assert "PASSED" in report(fp8, **settings)
    text = report(fp8, lambda decoder: monkeypatch.setattr(Router, "follow", lambda *_: None), **settings)
    assert "FAILED: layer 1's experts is the first to diverge, from the rebalance on" in text


def test_faults_outside_the_layers_and_in_decode_alone_are_found(report, saved):
    def wrong_decode_scale(decoder):
        attend = decoder.kernels.attend_paged
        decoder.kernels.attend_paged = lambda *given: attend(*given[:4], given[4] * 1.05, *given[5:])

    def second_best_token(decoder):
        sample = decoder.kernels.sample
        decoder.kernels.sample = lambda x, *rest: sample(x.scatter(1, x.argmax(1, keepdim=True), -1e9), *rest)

    for plant, verdict in (
        (lambda decoder: decoder.embedding.mul_(1.01), "the embedding is the first"),
        (lambda decoder: decoder.lm_head.data.mul_(1.01), "the output head is the first"),
        (lambda decoder: decoder.layers[1].attention.o_proj.data[3].fill_(torch.nan), "layer 1's attention is"),
        (wrong_decode_scale, "layer 0's attention is the first to diverge, from decode on"),
        (second_best_token, "the output head is the first"),
    ):
        assert f"FAILED: {verdict}" in report(saved("deepseek_v3"), plant)


def test_too_little_room_is_refused(report, saved):
    for settings in (dict(max_total_tokens=64), dict(max_running_requests=1)):
        with pytest.raises(ConfigError, match="Raise --"):
            report(saved("deepseek_v3"), **settings)


def test_only_a_near_tie_may_change_the_route():
    moe = MoeSpec(experts=6, top_k=2, width=1, scoring="sigmoid", groups=3, top_groups=1)

    def allowed(moe, biased_scores, slack):
        pairs = list(itertools.combinations(range(6), 2))
        chosen = torch.tensor([[expert in pair for expert in range(6)] for pair in pairs])
        verdicts = could_be_chosen(moe, torch.tensor(biased_scores).expand(15, -1), chosen, torch.full((15,), slack))
        return list(itertools.compress(pairs, verdicts))

    biased_scores = [0.9, 0.1, 0.505, 0.5, 0.3, 0.3]
    assert allowed(moe, biased_scores, 0.0) == [(2, 3)]
    assert allowed(moe, biased_scores, 0.01) == [(0, 1), (2, 3)]
    ungrouped = msgspec.structs.replace(moe, groups=1)
    assert allowed(ungrouped, biased_scores, 0.0) == [(0, 2)]
    assert allowed(ungrouped, biased_scores, 0.01) == [(0, 2), (0, 3)]


def run_command(folder, *flags, before="", device="cpu"):
    program = f"import sys; from moesaic.cli.main import main; {before}sys.exit(main())"
    command = [sys.executable, "-c", program, "verify", str(folder), "--device", device, *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_the_command_passes_a_sharded_layout(fp8):
    # With buckets, decode steps are padded and use the fixed-size dispatcher, as they do in CUDA graphs.
    buckets = (
        "from moesaic.worker import main as worker; limits = worker.choose_limits; "
        "worker.choose_limits = lambda job, _: limits(job, True); "
        # So little staging that a move takes many rounds.
        "from moesaic.moe import moving; moving.STAGING_BYTES = 50_000; "
    )
    flags = ("--tp-size", "4", "--attn-dp-size", "2", "--ep-size", "2", "--max-total-tokens", "2048")
    done = run_command(fp8, *flags, "--ep-num-redundant-experts", "4", "--enable-two-batch-overlap", before=buckets)
    assert done.returncode == 0 and done.stdout.count("PASSED") == 1, done.stdout + done.stderr


def test_the_command_passes_fp8_experts_beside_an_unquantised_shared_one_on_two_ranks(saved, tmp_path):
    folder, _ = quantize_checkpoint(saved("deepseek_v3"), tmp_path, block=(32, 32), unquantised="shared_experts")
    as_on_a_gpu = "from moesaic.kernels.reference import Kernels; Kernels.quantizes = True; "
    flags = ("--tp-size", "2", "--ep-size", "2", "--dtype", "bfloat16", "--max-total-tokens", "2048")
    done = run_command(folder, *flags, before=as_on_a_gpu)
    assert done.returncode == 0 and "PASSED" in done.stdout, done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", ["1", "2"])
def test_the_command_passes_on_a_gpu(fp8, ranks):
    flags = ("--tp-size", ranks, "--attn-dp-size", ranks, "--ep-size", ranks, "--max-total-tokens", "2048")
    done = run_command(fp8, *flags, "--chunked-prefill-size", "256", "--cuda-graph-max-bs", "4", device="cuda")
    assert done.returncode == 0 and "PASSED" in done.stdout, done.stdout + done.stderr


def test_the_command_fails_when_ranks_mix_up_their_tokens(saved):
    # Workers are forked, so they inherit this fault: rank 1 receives its rows in reverse.
    fault = (
        "from moesaic.parallel.groups import Group, Pending; send = Group.all_to_all; "
        "Group.all_to_all = lambda group, rows, *sizes: (lambda got: Pending("
        "got.flip(0) if group.rank and got.is_floating_point() else got))(send(group, rows, *sizes).wait()); "
    )
    flags = ("--tp-size", "2", "--attn-dp-size", "2", "--ep-size", "2", "--skip-tokenizer-init")
    done = run_command(saved("deepseek_v3"), *flags, before=fault)
    assert done.returncode == 1 and "FAILED: layer 1's experts" in done.stdout, done.stderr
