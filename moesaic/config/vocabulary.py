"""Reads a checkpoint's tokenizer as data.

No tokenizer class is consulted. DeepSeek's files name a Llama class although they are byte-level, and Kimi's name code
in the checkpoint, which is never run.
"""

import base64
import re
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from moesaic.config.errors import ConfigError
from moesaic.config.files import read_optional_json

# Where Kimi and Moonlight cut text before merging. tiktoken.model holds the merges alone.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KIMI_RESERVED_TOKENS = 256


def byte_alphabet() -> dict[int, str]:
    """The printable character that stands for each byte in a byte-level vocabulary."""
    plain = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    shifted = [byte for byte in range(0x100) if byte not in plain]
    return {byte: chr(byte) for byte in plain} | {byte: chr(0x100 + index) for index, byte in enumerate(shifted)}


class Pieces(dict[int, bytes]):
    """What each token adds to the text: maybe part of a character, and nothing for an id that pads the vocabulary."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__({index: one.content.encode() for index, one in tokenizer.get_added_tokens_decoder().items()})
        self._tokenizer = tokenizer
        byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
        self._byte_of = {character: byte for byte, character in byte_alphabet().items()} if byte_level else {}

    def __missing__(self, token_id: int) -> bytes:
        token = self._tokenizer.id_to_token(token_id) or ""
        if all(character in self._byte_of for character in token):
            piece = bytes(self._byte_of[character] for character in token)
        elif match := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
            piece = bytes.fromhex(match[1])
        else:
            # Other decoders drop the space before a text's first token, so read the token where it is second.
            once, twice = (self._tokenizer.decode([token_id] * count) for count in (1, 2))
            piece = twice[len(once) :].encode()
        self[token_id] = piece
        return piece


def find_vocabulary(model_dir: str | Path) -> Path:
    for name in ("tokenizer.json", "tiktoken.model"):
        if (path := Path(model_dir, name)).exists():
            return path
    raise ConfigError(
        f"{model_dir} has neither tokenizer.json nor tiktoken.model. "
        "Add the model's tokenizer, or pass --skip-tokenizer-init and send token ids."
    )


def _from_tiktoken(text: str) -> Tokenizer:
    alphabet = byte_alphabet()
    lines = (line.split() for line in text.splitlines() if line.strip())
    ranks = {base64.b64decode(token).decode("latin-1").translate(alphabet): int(rank) for token, rank in lines}
    # tiktoken joins any two tokens that spell a third, lowest rank first.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(KIMI_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


class VocabularyFiles(msgspec.Struct, frozen=True):
    path: str
    content: bytes
    added_tokens: Any  # as tokenizer_config.json lists them


def read_vocabulary(model_dir: str | Path) -> VocabularyFiles:
    path = find_vocabulary(model_dir)
    config = read_optional_json(path.with_name("tokenizer_config.json"))
    try:
        return VocabularyFiles(str(path), path.read_bytes(), config.get("added_tokens_decoder") or {})
    except OSError as error:
        raise ConfigError(f"Cannot load the tokenizer in {path}: {error.strerror}.") from None


def load_vocabulary(model_dir: str | Path) -> Tokenizer:
    return parse_vocabulary(read_vocabulary(model_dir))


def parse_vocabulary(files: VocabularyFiles) -> Tokenizer:
    path = Path(files.path)
    try:
        text = files.content.decode("utf-8-sig")
        named = {int(index): token for index, token in files.added_tokens.items()}
        if path.name == "tokenizer.json":
            tokenizer = Tokenizer.from_str(text)
            end = max(named, default=-1) + 1
        else:
            tokenizer = _from_tiktoken(text)
            end = tokenizer.get_vocab_size() + _KIMI_RESERVED_TOKENS
        # Tokens that only tokenizer_config.json lists follow the vocabulary, each at the id that it states.
        listed = [
            named.get(index, {"content": f"<|reserved_token_{index}|>"})
            for index in range(tokenizer.get_vocab_size(), end)
        ]
        tokenizer.add_tokens(
            [AddedToken(token["content"], special=token.get("special", True), normalized=False) for token in listed]
        )
    except Exception as error:  # tokenizers raises nothing narrower
        raise ConfigError(f"Cannot load the tokenizer in {path}: {error}. Download it again.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
