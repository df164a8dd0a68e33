import numpy as np
import pytest
import torch

from moesaic.attention.context_chunks import ChunkLists, cut_context_chunks
from moesaic.attention.kv_splits import cut_kv_splits
from moesaic.kernels.operands import (
    FP8,
    ContextChunk,
    KvSplits,
    PrefillHeads,
    Quant,
    QueryRotation,
    SoftmaxState,
    Tokens,
    mask_place,
)
from tests.kernels.rig import REFERENCE, TOLERANCES, for_reference


def paged(rig, lengths, page_size, width, dtype=None):
    """Each row's last token, and a KV cache of shuffled pages that holds NaN wherever no token is."""
    pages = -(-max(lengths) // page_size)
    table = torch.randperm(len(lengths) * pages).view(-1, pages)
    kv_cache = rig.random(table.numel() * page_size, width)
    for row, length in enumerate(lengths):
        unused = torch.arange(length, pages * page_size)
        kv_cache[table[row, unused // page_size] * page_size + unused % page_size] = torch.nan
    tokens = Tokens(rig.integers(range(len(lengths))), rig.integers(lengths) - 1, rig.integers(table), page_size)
    return tokens, kv_cache.to(dtype or kv_cache.dtype)


def check_cache(rig, actual, expected):
    assert torch.equal(actual.float().isnan().cpu(), expected.float().isnan())
    rig.check(actual.float().nan_to_num(), expected.float().nan_to_num(), TOLERANCES[FP8] * (actual.dtype == FP8))


@pytest.fixture(params=["few rows", "many rows"])
def either_way(request, monkeypatch):
    if request.param == "many rows":
        monkeypatch.setattr("moesaic.kernels.gpu.attention.MANY_ROWS", 0)


@pytest.mark.parametrize(
    ("query", "quant", "interleaved", "dtype"),
    [(96, None, True, None), (160, Quant(128), False, None), (0, None, True, FP8)],
)
def test_mla_store(rig, either_way, query, quant, interleaved, dtype):
    tokens, kv_cache = paged(rig, [1, 40, 17], 16, 64, dtype)
    parts, rotary = rig.random(2, 3, (query or 192) + 64), rig.rotary(40, 16, interleaved)
    actual, expected, copies = rig.both(
        "mla_store", parts, rig.norm(query) if query else None, rig.norm(48), rotary, tokens, kv_cache, quant
    )
    check_cache(rig, kv_cache, copies[5])
    if query:
        rig.check(actual, expected)


@pytest.mark.parametrize(
    ("count", "plain", "rank", "block"),
    [(3, 48, 96, None), (70, 32, 96, (32, 32)), (5, 128, 512, (128, 128)), (40, 192, 128, (128, 128))],
)
def test_mla_absorb(rig, count, plain, rank, block):
    queries = rig.random(2, count + 1, 3 * (plain + 16) + 32)[:, :count, :-32].unflatten(2, (3, -1))
    up, positions = rig.weight(3 * (plain + 48), rank, block=block), rig.integers(torch.randint(50, (count,)))
    rig.check(*rig.both("mla_absorb", queries, up, rig.rotary(50, 16, True), positions)[:2])


@pytest.mark.parametrize(
    ("count", "heads", "parts", "dtype", "interleaved"),
    [(1, 128, 1, None, True), (300, 128, 2, None, False), (77, 128, 1, None, True), (150, 16, 4, torch.float32, True)],
)
def test_mla_absorb_at_model_sizes(gpu_rig, count, heads, parts, dtype, interleaved):
    rig = gpu_rig
    queries = rig.random(parts, count + 1, heads * 192 + 576, dtype=dtype)[:, :count, :-576].unflatten(2, (heads, -1))
    up, positions = rig.weight(heads * 256, 512, block=(128, 128)), rig.integers(torch.randint(50, (count,)))
    actual, expected, _ = rig.both("mla_absorb", queries, up, rig.rotary(50, 64, interleaved), positions)
    for columns in slice(512), slice(512, None):
        rig.check(actual[..., columns], expected[..., columns])


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotate(rig, interleaved):
    heads = rig.random(4, 5, 80)[..., 32:]
    rig.check(*rig.both("rotate", heads, rig.rotary(9, 48, interleaved), rig.integers([8, 0, 3, 3]))[:2])


@pytest.mark.parametrize(("dim", "extras"), [(48, False), (24, True)])
def test_gqa_store(rig, either_way, dim, extras):
    tokens, kv_cache = paged(rig, [1, 40, 17], 16, 2 * 2 * 48)
    bias, norms = (rig.random(10 * 48), (rig.norm(48), rig.norm(48))) if extras else (None, None)
    parts, rotary = rig.random(2, 3, 10, 48), rig.rotary(40, dim, False)
    actual, expected, copies = rig.both("gqa_store", parts, bias, norms, rotary, tokens, kv_cache)
    rig.check(actual, expected)
    check_cache(rig, kv_cache, copies[5])


def test_gqa_store_takes_keys_and_values_from_beside_finished_queries(rig, either_way):
    tokens, kv_cache = paged(rig, [1, 40, 17], 16, 2 * 2 * 48)
    parts, norms = rig.random(1, 3, 10, 48)[:, :, 6:], (rig.norm(48), rig.norm(48))
    *_, copies = rig.both("gqa_store", parts, None, norms, rig.rotary(40, 48, False), tokens, kv_cache)
    check_cache(rig, kv_cache, copies[5])


@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "dim", "normed"), [(4100, 32, 4, 128, True), (2049, 16, 1, 64, False)]
)
def test_a_large_projection_rotates_its_queries(gpu_rig, rows, heads, kv_heads, dim, normed):
    rig, weight = gpu_rig, gpu_rig.weight((heads + 2 * kv_heads) * 128, 2048, block=(128, 128))
    positions = rig.integers(torch.randint(5000, (rows,)))
    rotation = QueryRotation(heads, 128, rig.norm(128) if normed else None, rig.rotary(5000, dim, False), positions)
    assert rig.kernels.pays_to_rotate(weight, rotation)
    assert not rig.kernels.pays_to_rotate(weight, rotation._replace(heads=heads - 1))
    rig.check(*rig.both("linear_rotating", rig.rows(rows, weight), weight, rotation)[:2])


def check_paged(
    rig, lengths, page_size, heads, size, width, up, value, quant=None, dtype=None, sharpness=2, magnitude=1
):
    """The last request's cache is all NaN, and one more token is padding. Neither may disturb the others."""
    count = len(lengths)
    tokens, kv_cache = paged(rig, [*lengths, 70, 1], page_size, width, dtype)
    kv_cache.view(-1, page_size, width)[int(tokens.page_table[count, 0])] = torch.nan
    workers = rig.kernels.paged_workers(count + 2, heads, size, kv_cache, page_size)
    cuts = cut_kv_splits(np.arange(count + 1), np.array([*lengths, 70]) - 1, count + 2, workers)
    kv_splits, out = (
        KvSplits(*map(rig.integers, cuts), {}),
        rig.kernels.empty_activations(count + 2, heads * value, quant),
    )
    queries, scale = rig.random(count + 2, heads, size) * magnitude, sharpness * size**-0.5 / magnitude
    expected = REFERENCE.empty_activations(count, heads * value, quant)
    REFERENCE.attend_paged(*for_reference((queries[:count], kv_cache, tokens, kv_splits, scale, up)), expected)
    rig.kernels.attend_paged(queries, kv_cache, tokens, kv_splits, scale, up, out)
    rig.check(out._replace(data=out.data[:count], scale=quant and out.scale[:count]), expected)
    assert out.data[count].float().isnan().all()


@pytest.mark.parametrize(("page_size", "quant", "dtype"), [(1, None, None), (64, Quant(32), None), (16, None, FP8)])
def test_paged_gqa(rig, page_size, quant, dtype):
    check_paged(rig, [1, 64, 300], page_size, 6, 32, 2 * 2 * 32, None, 32, quant, dtype)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "page_size"),
    [(32, 4, 128, 64), (16, 8, 64, 128), (20, 1, 128, 64), (24, 2, 128, 256)],
)
@pytest.mark.parametrize("dtype", [None, FP8])
def test_paged_gqa_at_model_sizes(gpu_rig, heads, kv_heads, size, page_size, dtype):
    for lengths in [35_000], [1, 17, 63, 64, 65, *range(100, 700, 7)]:
        check_paged(gpu_rig, lengths, page_size, heads, size, 2 * kv_heads * size, None, size, None, dtype)


@pytest.mark.parametrize(("block", "quant"), [(None, None), ((32, 32), Quant(32))])
def test_paged_mla(rig, block, quant):
    check_paged(rig, [1, 64, 300], 16, 3, 64, 64, rig.weight(3 * (32 + 96), 48, block=block), 96, quant)


@pytest.mark.parametrize(
    ("heads", "value", "block", "page_size", "dtype"),
    [
        (16, 128, None, 64, None),
        (128, 128, (128, 128), 128, None),
        (20, 256, None, 16, None),
        (20, 256, None, 128, None),
        (5, 128, None, 64, None),
        (40, 128, None, 64, None),
        (8, 256, (128, 128), 64, None),
        (64, 256, (128, 128), 64, None),
        (16, 64, None, 64, None),
        (16, 128, None, 64, FP8),
        (128, 128, (128, 128), 64, FP8),
        (16, 128, None, 16, FP8),
        (20, 256, None, 16, FP8),
        (20, 256, None, 64, FP8),
        (96, 128, None, 4, FP8),
        (72, 128, None, 64, FP8),
        (192, 128, None, 64, FP8),
    ],
)
@pytest.mark.parametrize("lengths", [[9000], [1, 63, 64, 65, 2500, *range(100, 1500, 20)]], ids=["one", "many"])
def test_paged_mla_at_model_sizes(gpu_rig, heads, value, block, page_size, dtype, lengths):
    up = gpu_rig.weight(heads * (value + (192 if value == 256 else 128)), 512, block=block)  # as in GLM and DeepSeek
    check_paged(gpu_rig, lengths, page_size, heads, 576, 576, up, value, up.format.input_quant, dtype)


@pytest.mark.parametrize(
    ("heads", "plain", "value", "block", "quant"),
    [
        (16, 128, 128, (128, 128), Quant(128, power_of_two=True)),
        (8, 192, 256, (128, 128), Quant(128)),
        (16, 128, 128, (128, 128), None),
        (8, 128, 128, None, None),
    ],
)
@pytest.mark.parametrize("count", [4, 13, 21, 30])
def test_paged_mla_with_few_tokens_and_few_heads(gpu_rig, heads, plain, value, block, quant, count):
    """A block of the projection has from one token to four. The first has most of the splits, and some have one."""
    up, lengths = gpu_rig.weight(heads * (plain + value), 512, block=block), [12_000, *range(1, 40 * count - 40, 40)]
    check_paged(gpu_rig, lengths, 64, heads, 576, 576, up, value, quant, sharpness=6)


@pytest.mark.parametrize(("heads", "quant"), [(128, None), (16, Quant(128, power_of_two=True)), (128, Quant(64))])
def test_paged_mla_with_many_tokens_and_an_fp8_weight(gpu_rig, heads, quant):
    up = gpu_rig.weight(heads * 256, 512, block=(128, 128))
    check_paged(gpu_rig, [1 + 7 * row % 150 for row in range(330)], 64, heads, 576, 576, up, 128, quant)


@pytest.mark.parametrize(("heads", "plain", "value"), [(64, 192, 256), (16, 128, 128)])
def test_a_librarys_latents_are_projected(gpu_rig, heads, plain, value):
    kernels, latents = gpu_rig.kernels, gpu_rig.random(70, heads, 512)
    kernels.mla_library, kernels.always_mla_library = lambda *_: latents, True
    up = gpu_rig.weight(heads * (plain + value), 512, block=(128, 128))
    out = kernels.empty_activations(70, heads * value)
    kernels.attend_paged(latents, None, None, None, 1.0, up, out)
    weight = up.dequantized(torch.float32)
    expected = torch.einsum("thr,hvr->thv", latents.float(), weight.view(heads, -1, 512)[:, plain:])
    gpu_rig.check(out.data, expected.flatten(1).cpu())


def test_flash_mla_takes_a_large_step_in_slabs(gpu_rig):
    pytest.importorskip("flash_mla")
    from moesaic.kernels.gpu.flash_mla import SLAB_TOKENS, FlashMla

    kernels, lengths = gpu_rig.kernels, [1 + 7 * row % 100 for row in range(SLAB_TOKENS + 50)]
    kernels.mla_library, kernels.always_mla_library = FlashMla(kernels.launch), True
    check_paged(gpu_rig, lengths, 64, 16, 576, 576, gpu_rig.weight(16 * 256, 512), 128)


@pytest.mark.parametrize("library", [False, True])
@pytest.mark.parametrize(("count", "heads"), [(8, 128), (64, 128), (256, 128), (16, 16), (16, 64)])
def test_paged_mla_waits_for_its_queries_in_a_graph(gpu_rig, library, count, heads):
    """Layers follow each other with no gap, and their queries land on NaNs."""
    kernels, lengths = gpu_rig.kernels, [1 + 37 * row % 200 for row in range(count)]
    if library:
        pytest.importorskip("flash_mla")
        from moesaic.kernels.gpu.flash_mla import FlashMla

        kernels.mla_library, kernels.always_mla_library = FlashMla(kernels.launch), True
    tokens, kv_cache = paged(gpu_rig, lengths, 64, 576)
    up, rotary = gpu_rig.weight(heads * 256, 512, block=(128, 128)), gpu_rig.rotary(200, 64, True)
    workers, queries = kernels.paged_workers(count, heads, 576, kv_cache, 64), gpu_rig.random(4, 1, count, heads, 192)
    cuts = [gpu_rig.integers(each) for each in cut_kv_splits(np.arange(count), np.array(lengths) - 1, count, workers)]

    def layers(between):
        kv_splits, results = KvSplits(*cuts, {}), [kernels.empty_activations(count, heads * 128) for _ in queries]
        for parts, out in zip(queries, results, strict=True):
            absorbed = kernels.mla_absorb(parts, up, rotary, tokens.positions)
            between()
            kernels.attend_paged(absorbed, kv_cache, tokens, kv_splits, 0.07, up, out)
            absorbed.fill_(torch.nan)
            del absorbed
        return torch.stack([out.data for out in results])

    expected, graph = layers(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = layers(lambda: None)
    for _ in range(5):
        graph.replay()
        assert torch.equal(actual, expected)


@pytest.mark.parametrize(("heads", "dtype"), [(16, None), (64, None), (96, None), (192, None), (16, FP8), (96, FP8)])
def test_paged_mla_when_later_scores_are_far_higher(gpu_rig, heads, dtype):
    up = gpu_rig.weight(heads * 256, 512)
    check_paged(gpu_rig, [1500] * 40, 64, heads, 576, 576, up, 128, dtype=dtype, sharpness=12)


@pytest.mark.parametrize("magnitude", [2.0**-24, 2.0**24])
def test_paged_mla_over_an_fp8_cache_with_tiny_or_huge_queries(gpu_rig, magnitude):
    up = gpu_rig.weight(128 * 256, 512)
    check_paged(gpu_rig, [700, 1, 65], 64, 128, 576, 576, up, 128, dtype=FP8, magnitude=magnitude)


def check_roomy(rig, room, heads, plain, rank, dim, page_size, block=None):
    lengths, width = [70, 1, 9], rank + dim
    tokens, kv_cache = paged(rig, lengths + [1] * (room - 3), page_size, width)
    workers = rig.kernels.paged_workers(room, heads, width, kv_cache, page_size)
    cuts = cut_kv_splits(np.arange(3), np.array(lengths) - 1, room, workers)
    kv_splits, up = KvSplits(*map(rig.integers, cuts), {}, roomy=True), rig.weight(heads * 2 * plain, rank, block=block)
    queries, rotary, scale = rig.random(1, room, heads, plain + dim), rig.rotary(70, dim, True), 1.6 * width**-0.5
    absorbed, expected, _ = rig.both("mla_absorb", queries, up, rotary, tokens.positions, kv_splits.of_token)
    out, wanted = rig.kernels.empty_activations(room, heads * plain), REFERENCE.empty_activations(3, heads * plain)
    out.data.fill_(7)
    rig.kernels.attend_paged(absorbed, kv_cache, tokens, kv_splits, scale, up, out)
    REFERENCE.attend_paged(expected[:3], *for_reference((kv_cache, tokens, kv_splits, scale, up)), wanted)
    rig.check(out.data[:3], wanted.data)
    assert (out.data[room // 2 :] == 7).all()


def test_roomy_segments_pass_over_the_tokens_that_have_none(rig):
    check_roomy(rig, 140, 2, 32, 48, 16, 16)


def test_roomy_segments_at_model_sizes(gpu_rig):
    check_roomy(gpu_rig, 600, 128, 128, 512, 64, 64, (128, 128))


@pytest.mark.parametrize(("columns", "quant"), [(range(48), Quant(32)), (range(48, 64), None)])
def test_gather_context(rig, columns, quant):
    tokens, kv_cache = paged(rig, [130, 20], 16, 64)
    ((blocks, tiles),) = cut_context_chunks(np.array([0, 1]), np.array([100, 0]), np.array([30, 20]), 0, 1024)
    context = ContextChunk(rig.integers(blocks), rig.integers(tiles))
    rig.check(*rig.both("gather_context", kv_cache, tokens, context, columns, quant)[:2])


def check_prefill(rig, runs, limit, heads, kv_heads, size, value, rotary, quant, masked=False, drift=0):
    """Against whole-sequence attention, so that the cutting into passes is tested too."""
    starts, counts = np.array(runs).T
    count, scale = int(counts.sum()), 2 * (size + rotary) ** -0.5
    queries = rig.random(count, heads, size + rotary)
    contexts = [(rig.random(end, kv_heads, size + value), rig.random(end, rotary)) for end in starts + counts]
    if drift:  # scores start far below zero and end far above, or the reverse, or stay near it, by the query
        queries[..., 0] = rig.put(torch.arange(count) % 3 - 1)[:, None] * 8
        for entries, _ in contexts:
            entries[..., 0] = rig.put(torch.linspace(-drift, drift, len(entries)))[:, None] / (8 * scale)
    out = rig.kernels.empty_activations(count, heads * value, quant)
    softmax_state = SoftmaxState(rig.random(count, heads, value), rig.random(count, heads, dtype=torch.float32))
    seen = torch.ones(count, -(-int((starts + counts).max()) // 128) * 128, dtype=torch.bool)
    if masked:  # every third token sees only its first key, and every third only itself
        own = torch.cat([torch.arange(start, start + size) for start, size in runs])[:, None]
        keys, thirds = torch.arange(seen.shape[1]), torch.arange(count)[:, None] % 3
        seen = (keys == own * (thirds > 0)) | ((thirds == 2) & (keys < own) & (torch.rand(seen.shape) < 0.3))
    word, bit = mask_place(torch.arange(seen.shape[1]))
    words = torch.zeros(count, seen.shape[1] // 32, dtype=torch.long).index_add_(1, word, seen.long() << bit)
    mask = rig.integers(words) if masked else None
    for blocks, tiles in cut_context_chunks(np.arange(len(runs)), starts, counts, 0, limit):
        entries, rotary_keys = (each.new_zeros(len(blocks), 128, *each.shape[1:]) for each in contexts[0])
        for block, (row, first, present, _) in enumerate(blocks):
            entries[block, :present], rotary_keys[block, :present] = (each[first:][:present] for each in contexts[row])
        apart = (queries[..., size:].contiguous(), rotary_keys.flatten(0, 1)) if rotary else ()
        operands = PrefillHeads(
            queries[..., :size], *entries.flatten(0, 1).split([size, value], dim=2), *apart, mask=mask
        )
        context = ContextChunk(*map(rig.integers, ChunkLists(blocks, tiles).padded_arrays(len(blocks), len(tiles) + 2)))
        rig.kernels.attend_prefill(operands, context, scale, softmax_state, out)
    expected = []
    for start, own, visible, (entries, rotary_keys) in zip(
        starts, queries.float().split(counts.tolist()), rig.put(seen).split(counts.tolist()), contexts, strict=True
    ):
        entries = entries.float().repeat_interleave(heads // kv_heads, 1)
        keys = torch.cat([entries[..., :size], rotary_keys.float()[:, None].expand(-1, heads, -1)], 2)
        scores = torch.einsum("qhd,khd->hqk", own, keys) * scale
        scores += torch.full_like(scores[0], -torch.inf).triu(start + 1)
        scores.masked_fill_(~visible[:, : len(keys)], -torch.inf)
        expected.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), entries[..., size:]).flatten(1))
    rig.check(out, REFERENCE.quantize(torch.cat(expected).cpu(), quant))


@pytest.mark.parametrize(("kv_heads", "value", "rotary", "quant"), [(2, 48, 16, None), (1, 32, 0, Quant(32))])
def test_prefill(rig, kv_heads, value, rotary, quant):
    check_prefill(rig, [(0, 20), (100, 40)], 128, 2, kv_heads, 32, value, rotary, quant)


@pytest.mark.parametrize(
    ("kv_heads", "size", "value", "rotary", "quant"),
    [
        (8, 128, 128, 64, None),
        (8, 128, 128, 64, Quant(128)),
        (2, 128, 128, 0, None),
        (4, 64, 64, 0, None),
        (8, 192, 256, 64, None),
        (8, 192, 256, 64, Quant(128)),
        (2, 256, 256, 0, None),
    ],
)
def test_prefill_at_model_sizes(gpu_rig, kv_heads, size, value, rotary, quant):
    runs = [(0, 17), (0, 1500), (640, 128), (3000, 1333), (2047, 30)]
    check_prefill(gpu_rig, runs, 2048, 8, kv_heads, size, value, rotary, quant)


@pytest.mark.parametrize(
    ("heads", "rotary", "quant", "drift"),
    [(2, 0, None, 300), (2, 64, None, 30), (2, 0, Quant(128), 150), (4, 0, Quant(128), 150)],
)
@pytest.mark.parametrize("masked", [False, True])
def test_prefill_follows_scores_beyond_the_range_of_their_exponentials(gpu_rig, heads, rotary, quant, drift, masked):
    runs = [(0, 700), (1400, 300)]
    check_prefill(gpu_rig, runs, 1024, heads, 2, 128, 128, rotary, quant, masked, drift)


@pytest.mark.parametrize("sms", [1, 5])
def test_prefill_with_many_tiles_for_each_sm_and_heads_in_unequal_bands(gpu_rig, sms):
    gpu_rig.kernels.launch.free_sms = sms
    check_prefill(gpu_rig, [(0, 300), (15000, 200), (0, 40)], 16384, 7, 7, 128, 128, 64, None)
    assert gpu_rig.kernels.claims.item() == 0


@pytest.mark.parametrize(
    ("heads", "kv_heads", "sms", "quant"),
    [(14, 7, 2, None), (14, 7, 7, Quant(128)), (12, 2, 6, None), (6, 2, 4, None), (4, 1, 1, None)],
)
def test_prefill_with_many_tiles_for_heads_that_share_their_keys(gpu_rig, heads, kv_heads, sms, quant):
    gpu_rig.kernels.launch.free_sms = sms
    runs = [(0, 300), (15000, 200), *[(0, 40)] * 6]  # the last tiles have one block of keys
    check_prefill(gpu_rig, runs, 16384, heads, kv_heads, 128, 128, 0, quant)
    assert gpu_rig.kernels.claims.item() == 0
