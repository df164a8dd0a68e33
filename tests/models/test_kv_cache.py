"""A page's views are all of a request's KV, whatever tensors its layers keep."""

import pytest
import torch

from moesaic.attention.kv_cache import KV
from tests.checkpoints import reference_logprobs
from tests.models.agreement import greedy, random_tokens
from tests.speculation.in_process import Engine


@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm4_moe"])
def test_pages_that_are_copied_out_and_back_serve_a_prefix_hit(saved, family):
    engine, prompt = Engine(saved(family), page_size=8), random_tokens(60, seed=0)
    engine.generate([(prompt, greedy(1, score_prompt=False))])
    kv_cache = engine.runner.state.kv_cache
    with torch.inference_mode():
        copies = [view[1:8].clone() for view in kv_cache.page_views()]  # the prompt's seven full pages
        for layer in engine.runner.decoder.layers:
            for tensor in kv_cache.layer(layer.index).values():
                tensor.fill_(torch.nan)
        for view, pages in zip(kv_cache.page_views(), copies, strict=True):
            view[1:8] = pages
    (tokens,) = engine.generate([(prompt, greedy(4, score_prompt=False))])
    assert tokens == reference_logprobs(saved(family), prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist()
    assert engine.counters["cached_tokens"] == 56


def test_only_layers_with_an_indexer_keep_index_keys(saved):
    kv_cache = Engine(saved("glm_moe_dsa"), kv_cache_dtype="fp8_e4m3").runner.state.kv_cache
    with_keys = [KV, "index keys", "index key scales"]
    assert [list(kv_cache.layer(index)) for index in range(4)] == [with_keys, [KV], with_keys, [KV]]
