"""Tokenizer files as checkpoints ship them, and text as it streams."""

import base64
import json
import random

import pytest
import tiktoken
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from moesaic.config.errors import ConfigError
from moesaic.config.vocabulary import KIMI_PATTERN, Pieces
from moesaic.frontend.detokenizer import Detokenizer
from moesaic.frontend.input_processor import InputProcessor
from moesaic.frontend.tokenizer import Tokenizer
from moesaic.protocol.sampling import SamplingParams
from tests.server.stand_in import BOS, byte_tokenizer, make_job, write_checkpoint

PROSE = "  The cat's 12345 CATS aren't here ,  are they ?\n\n\t你好，世界 naïveCafé 🙂🙂 don't\r\n the theme "  # noqa: RUF001


@pytest.mark.parametrize("processor_adds_bos", [False, True])
def test_deepseeks_files_keep_spaces_and_add_bos_once(tmp_path, processor_adds_bos):
    write_checkpoint(tmp_path)
    if processor_adds_bos:
        backend = byte_tokenizer()
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
        backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode(PROSE) == tokenizer.encode("<s>" + PROSE) == [BOS, *PROSE.encode()]
    assert tokenizer.encode(PROSE, add_special_tokens=False) == [*PROSE.encode()]
    assert tokenizer.decode([BOS, *PROSE.encode(), 270]) == PROSE


def test_kimis_tiktoken_file_loads_without_its_code(tmp_path):
    trained = byte_tokenizer(added=())
    trained.train_from_iterator([PROSE], trainers.BpeTrainer(vocab_size=320, show_progress=False))
    pieces = Pieces(trained)
    spelled = [*(bytes([byte]) for byte in range(256)), *(pieces[n] for n in range(trained.get_vocab_size()))]
    ranks = {piece: rank for rank, piece in enumerate(dict.fromkeys(spelled))}
    lines = [f"{base64.b64encode(piece).decode()} {rank}\n" for piece, rank in ranks.items()]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    named = {"[BOS]": len(ranks), "<|im_end|>": len(ranks) + 2, "<think>": len(ranks) + 9}
    config = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {n: {"content": text, "special": text != "<think>"} for text, n in named.items()},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit('The checkpoint ran.')")

    tokenizer = Tokenizer(tmp_path)
    reference = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=named)
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choice([*named, *[PROSE[rng.randrange(60) :][:20]] * 9]) for _ in range(5))
        assert tokenizer.encode(text) == reference.encode(text, allowed_special="all")
        assert tokenizer.decode(tokenizer.encode(text)) == text.replace("[BOS]", "").replace("<|im_end|>", "")


def test_a_sentencepiece_style_vocabulary_keeps_its_spaces(tmp_path):
    backend = tokenizers.Tokenizer(models.WordLevel({"▁a": 0, "b": 1, "<0xC3>": 2, "<0xA9>": 3}, unk_token="b"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path).decode([1, 0, 1, 2, 3]) == "b abé"


def test_a_missing_or_broken_tokenizer_is_named(tmp_path):
    with pytest.raises(ConfigError, match="--skip-tokenizer-init"):
        Tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(ConfigError, match=r"tokenizer\.json.*Download it again"):
        Tokenizer(tmp_path)


def test_streamed_text_is_the_whole_text_up_to_the_first_stop(tmp_path):
    words = ["ab", "ba", "aab", "éa", "bbb"]
    tokenizer = Tokenizer(write_checkpoint(tmp_path, added=words))
    rng = random.Random(0)
    for _ in range(3000):
        token_ids = rng.choices([*"abé日".encode(), *range(256, 256 + len(words))], k=rng.randint(0, 12))
        stops = ["".join(rng.choices("abé", k=rng.randint(1, 4))) for _ in range(rng.randint(0, 3))]
        whole = tokenizer.decode(token_ids, skip_special_tokens=False)
        ends = (whole[:end] for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops)))
        if (stopped := next(ends, None)) is not None:
            whole = min((stopped.removesuffix(stop) for stop in stops), key=len)

        stream, text = Detokenizer(tokenizer, (), stops), ""
        for token_id in token_ids:
            text += stream.push(token_id) if stream.matched_stop is None else ""
            assert whole.startswith(text)
        assert text + stream.finish() == whole and (stream.matched_stop is None) == (stopped is None)


def test_an_end_token_that_only_the_tokenizer_names_stops_a_request(tmp_path):
    (write_checkpoint(tmp_path) / "tokenizer_config.json").write_text('{"eos_token": "</think>"}')
    input_processor = InputProcessor(make_job(tmp_path))
    for ignore_eos, stop_ids in ((False, [7, 259]), (True, [7])):
        asked = SamplingParams(stop_token_ids=[7], ignore_eos=ignore_eos)
        assert input_processor.admit([1], asked, 100).request.sampling.stop_token_ids == stop_ids
