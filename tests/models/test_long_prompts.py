"""Steps large enough that the output projection adds to the residual, and the final layer skips whole tiles."""

import numpy as np
import pytest
from msgspec.structs import replace

from moesaic.attention.context_chunks import cut_context_chunks, tiles_for
from moesaic.kernels.operands import QueryTile
from tests.checkpoints import tiny_checkpoint
from tests.models.agreement import assert_agrees, cramped_llm, greedy, random_tokens

ROOM = dict(chunked_prefill_size=600, max_total_tokens=2048, context_length=1024, disable_radix_cache=True)
PROMPTS = [random_tokens(length, seed=length) for length in (700, 300)]


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_moe", "deepseek_v32"])
def test_the_tokens_that_are_read_agree_with_transformers(tmp_path, family):
    folder = tiny_checkpoint(family, tmp_path, max_position_embeddings=1024)
    with cramped_llm(folder, **ROOM) as llm:
        for scored in (False, True), (True, False):
            for completion in llm.generate(PROMPTS, [greedy(2, each) for each in scored]):
                assert_agrees(completion, folder)


def test_returned_experts_do_not_depend_on_which_tokens_are_scored(tmp_path):
    folder = tiny_checkpoint("qwen3_moe", tmp_path, max_position_embeddings=1024)
    with cramped_llm(folder, enable_return_routed_experts=True, **ROOM) as llm:
        asked = (replace(greedy(1, scored), return_routed_experts=True) for scored in (False, True))
        ([unscored], [scored]) = (llm.generate(PROMPTS[0], params) for params in asked)
    assert (unscored.routed_experts == scored.routed_experts).all() and scored.routed_experts.min() >= 0


def test_only_tiles_with_a_wanted_token_keep_their_keys():
    (chunk,) = cut_context_chunks(np.arange(2), np.array([0, 50]), np.array([400, 200]), 3, 4096)
    wanted = np.isin(np.arange(603), [0, 3 + 128, 402, 602])
    tiles = [QueryTile(*row) for row in tiles_for(wanted, chunk.arrays()[1]).tolist()]
    assert {tile.first_query: tile.keys for tile in tiles} == {3: 1, 131: 256, 259: 1, 387: 400, 403: 1, 531: 250}
