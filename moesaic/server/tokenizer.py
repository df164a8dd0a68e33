"""Text to token ids, and token ids to the bytes that they stand for."""

import re
from collections.abc import Iterable
from pathlib import Path

from tokenizers import decoders

from moesaic.config.vocabulary import byte_alphabet, load_vocabulary, read_optional_json
from moesaic.server.errors import RequestError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _named_tokens(folder: Path) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, which files spell as a string or as an object."""
    config = read_optional_json(folder / "special_tokens_map.json") | read_optional_json(
        folder / "tokenizer_config.json"
    )
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


class Tokenizer:
    def __init__(self, model_dir: str | Path) -> None:
        folder = Path(model_dir)
        self.backend = load_vocabulary(folder)
        self.named_tokens = _named_tokens(folder)
        added = self.backend.get_added_tokens_decoder()
        self.added_ids = {token.content: index for index, token in added.items()}
        self.special_ids = frozenset(index for index, token in added.items() if token.special)

        self._bos = self.named_tokens.get("bos_token")
        wants_bos = read_optional_json(folder / "tokenizer_config.json").get("add_bos_token")
        self._bos_id = self.backend.token_to_id(self._bos) if self._bos and wants_bos else None
        self._byte_level = isinstance(self.backend.decoder, decoders.ByteLevel)
        self._byte_of = {character: byte for byte, character in byte_alphabet().items()}
        self._pieces = {index: token.content.encode() for index, token in added.items()}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A model that wants BOS gets it once, whether its files, its post-processor or the text asks for it."""
        add = add_special_tokens and not (self._bos and text.startswith(self._bos))
        try:
            # Unlike `encode`, the batch call releases the GIL.
            token_ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add)[0].ids
        except Exception as error:  # tokenizers raises nothing narrower
            raise RequestError(f"The text cannot be tokenised; is it valid Unicode? ({error})", "prompt") from None
        if add and self._bos_id is not None and token_ids[:1] != [self._bos_id]:
            token_ids.insert(0, self._bos_id)
        return token_ids

    def piece(self, token_id: int) -> bytes:
        """What a token adds to the text: maybe part of a character, and nothing for an id that pads the vocabulary."""
        piece = self._pieces.get(token_id)
        if piece is None:
            piece = self._pieces[token_id] = self._spell(token_id)
        return piece

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        skipped = self.special_ids if skip_special_tokens else ()
        return b"".join(self.piece(token) for token in token_ids if token not in skipped).decode(errors="replace")

    def _spell(self, token_id: int) -> bytes:
        token = self.backend.id_to_token(token_id)
        if token is None:
            return b""
        if self._byte_level and all(character in self._byte_of for character in token):
            return bytes(self._byte_of[character] for character in token)
        if match := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        # Other decoders drop the space before a text's first token, so read the token where it is second.
        once, twice = (self.backend.decode([token_id] * count) for count in (1, 2))
        return str(twice[len(once) :]).encode()
