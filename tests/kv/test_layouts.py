"""Two jobs with unequal layouts, on two nodes, hand prompts over through NIXL."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kv.jobs import PAGE, decode_job, prefill_job, wait_until_paired
from tests.models.agreement import assert_agrees, random_tokens
from tests.speculation.mtp import WithMtp

pytest.importorskip("nixl_cu13")

TP2, DP2 = ["--tp-size", 2], ["--tp-size", 2, "--attn-dp-size", 2, "--ep-size", 2]


@pytest.mark.parametrize(
    ("family", "prefill_flags", "decode_flags"),
    [
        ("deepseek_v3", TP2, [*DP2, "--enable-hierarchical-cache"]),
        ("qwen3_moe", TP2, []),  # a rank gathers its heads from two
        ("qwen3_moe", ["--disable-radix-cache"], ["--tp-size", 4]),  # and here takes one of them, as another rank does
        ("deepseek_v32", DP2, []),
        ("deepseek_v4", [], TP2),
    ],
    ids=["mla", "gqa-gathered", "gqa-sliced", "sparse", "v4"],
)
def test_results_are_those_of_transformers(checkpoint, nodes, tmp_path, family, prefill_flags, decode_flags):
    model, (near, far) = checkpoint(family), nodes.ADDRESSES
    with (
        prefill_job(tmp_path, model, *prefill_flags, host=far, on=nodes.on(1)) as prefill,
        decode_job(tmp_path, model, [prefill], *decode_flags, host=near, on=nodes.on(0)) as decode,
        ThreadPoolExecutor() as threads,
    ):
        wait_until_paired(decode, prefill)
        prompts = [random_tokens(length, seed=length) for length in (1, 2, PAGE + 1, 3 * PAGE, 203)]
        for completion in threads.map(lambda prompt: decode.complete(prompt, 12, len(prompt) == 3 * PAGE), prompts):
            assert_agrees(completion, model)
        unit = PAGE if family == "deepseek_v4" else 1
        handed = sum((len(prompt) - 1) // unit * unit for prompt in prompts)
        assert decode.metric("remote_prefill_tokens") == handed

        # The next turn: the decode job has the first 208 tokens, and only the rest travel.
        moved, turn = decode.metric("kv_transfer_bytes"), prompts[-1] + completion.token_ids + random_tokens(26, seed=1)
        assert_agrees(decode.complete(turn), model)
        assert decode.metric("remote_prefill_tokens") == handed + 32
        assert 0 < decode.metric("kv_transfer_bytes") - moved < moved / 3
        assert decode.metric("remote_prefill_fallbacks") == 0
        prefill.wait_until_idle()


def test_the_mtp_layers_cache_is_handed_over(tmp_path):
    """A draft has the noise of the draw that verifies it, so which drafts stand depends on the MTP layer's logits."""
    model, flags = WithMtp("deepseek_v3", tmp_path / "model").save(), ["--speculative-algorithm", "NEXTN"]
    sampling = dict(max_new_tokens=120, temperature=1.5, sampling_seed=1, ignore_eos=True)
    body = dict(input_ids=random_tokens(300, seed=0), sampling_params=sampling)
    with prefill_job(tmp_path, model, *flags) as prefill, decode_job(tmp_path, model, [prefill], *flags) as decode:
        wait_until_paired(decode, prefill)
        assert decode.ask("/generate", body)["output_ids"] == prefill.ask("/generate", body)["output_ids"]
        assert decode.metric("remote_prefill_tokens") == 299
        assert decode.metric("speculative_accepted_tokens") == prefill.metric("speculative_accepted_tokens") > 20
