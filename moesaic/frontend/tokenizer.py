"""Text to token ids, and token ids to the bytes that they stand for."""

from collections.abc import Iterable
from pathlib import Path

from moesaic.config.files import read_optional_json
from moesaic.config.vocabulary import Pieces, load_vocabulary
from moesaic.frontend.errors import RequestError

_SLICE_CHARACTERS = 2**15
_TOKENS_PER_CUT = 64  # more than a cut can add, even one through a special token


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
        self.piece = Pieces(self.backend).__getitem__
        self.named_tokens = _named_tokens(folder)
        added = self.backend.get_added_tokens_decoder()
        self.added_ids = {token.content: index for index, token in added.items()}
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self.eos_id = self.added_ids.get(self.named_tokens.get("eos_token", ""))

        self._bos = self.named_tokens.get("bos_token")
        wants_bos = read_optional_json(folder / "tokenizer_config.json").get("add_bos_token")
        self._bos_id = self.backend.token_to_id(self._bos) if self._bos and wants_bos else None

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

    def clearly_exceeds(self, text: str, tokens: int) -> bool:
        """Counts slice by slice, until there are too many tokens or the rest is too short to be worth the check."""
        counted = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            if counted + len(text) - start <= 2 * max(tokens, _SLICE_CHARACTERS):
                return False
            counted += len(self.encode(text[start : start + _SLICE_CHARACTERS], False)) - _TOKENS_PER_CUT
            if counted > tokens:
                return True
        return False

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        skipped = self.special_ids if skip_special_tokens else ()
        return b"".join(self.piece(token) for token in token_ids if token not in skipped).decode(errors="replace")
