"""`/v1/completions`."""

import codecs
import itertools
from collections.abc import Iterable
from typing import Any

from moesaic.frontend import grammars
from moesaic.protocol.sampling import TokenLogprobs, unpack_logprobs
from moesaic.server.answers import (
    Context,
    JsonList,
    OpenAIAnswer,
    answer_rule,
    check_batch,
    finite,
    split_prompts,
    texts_of,
)
from moesaic.server.bodies import CompletionBody


class CompletionAnswer(OpenAIAnswer):
    id_prefix = "cmpl-"
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, context: Context, body: CompletionBody) -> None:
        context.check_model(body.model)
        prompts, _ = split_prompts(body.prompt, "prompt")
        check_batch(len(prompts) * body.n)
        wanted = next((count for count in (body.max_completion_tokens, body.max_tokens) if count is not None), 16)
        rule = answer_rule(body)
        sampling = context.sampling(
            body,
            max_tokens=max(wanted, 1),
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
            regex=None,
            grammar=grammars.build_grammar(rule) if rule else None,
        )
        must_fit = body.truncate_prompt_tokens is None
        encoded = [context.input_processor.encode(prompt, body.add_special_tokens, must_fit) for prompt in prompts]
        if not must_fit:  # `echo` then shows what was kept
            prompts = encoded = [context.truncated(one, body.truncate_prompt_tokens, wanted) for one in encoded]
        check_batch(len(prompts) * body.n, sum(map(len, encoded)) * body.n)
        options = {"priority": body.priority, "cache_salt": body.cache_salt, "prompt_only": wanted == 0}
        generations = [one for token_ids in encoded for one in context.admit(token_ids, body, sampling, **options)]
        super().__init__(context, body, generations)
        self._logprobs = body.logprobs is not None
        self._echoes: dict[int, str] = {}
        if body.echo:
            tokenizer, skip = self.input_processor.tokenizer, generations[0].request.sampling.skip_special_tokens
            texts = texts_of(tokenizer, prompts, skip, body.n) if tokenizer else [""] * len(prompts)
            self._echoes = {index: texts[index // body.n] for index in range(len(generations))}
        self._offsets = [_Offsets() for _ in generations] if self._logprobs else []

    def choice(self, index: int, start: int) -> dict[str, Any] | None:
        generation = self.generations[index]
        text = generation.take_text()
        echo = self._echoes.pop(index, None)
        if not (text or generation.finish_reason or self.returns_token_ids or self._logprobs) and echo is None:
            return None
        text = (echo or "") + text
        choice = {"index": index, "text": text, "logprobs": None, "finish_reason": generation.finish_reason}
        if self._logprobs:
            token_ids = generation.token_ids[start:]
            logprobs: Iterable[TokenLogprobs | None] = generation.logprobs[start:]
            if echo is not None:
                token_ids = generation.prompt_token_ids + token_ids
                logprobs = itertools.chain([None], unpack_logprobs(generation.prompt_logprobs), logprobs)
            choice["logprobs"] = self._table(index, token_ids, logprobs)
        if self.returns_token_ids and start == 0 and not self.streamed:
            choice["prompt_token_ids"] = generation.prompt_token_ids
        return choice

    def _table(self, index: int, token_ids: list[int], logprobs: Iterable[TokenLogprobs | None]) -> dict[str, Any]:
        label, tokenizer = self.input_processor.token_label, self.input_processor.tokenizer
        skip = self.generations[index].request.sampling.skip_special_tokens
        pieces = (
            b"" if tokenizer is None or (skip and token in tokenizer.special_ids) else tokenizer.piece(token)
            for token in token_ids
        )
        own: list[float | None] = []

        def likeliest(chosen: int, entry: TokenLogprobs | None) -> dict[str, float] | None:
            own.append(None if entry is None else finite(entry.logprob))
            if entry is None:
                return None
            # OpenAI lists the chosen token among the likeliest even when it is not one of them.
            pairs = zip([*entry.top_ids, chosen], [*entry.top_logprobs, entry.logprob], strict=True)
            return {label(token): finite(logprob) for token, logprob in pairs}

        # A prompt that was aborted before its first token has no entries.
        top = JsonList(itertools.starmap(likeliest, itertools.zip_longest(token_ids, logprobs)))
        return {
            "tokens": JsonList(map(label, token_ids)).raw(),
            "token_logprobs": JsonList(own).raw(),
            "top_logprobs": top.raw(),
            "text_offset": JsonList(map(self._offsets[index].advance, pieces)).raw(),
        }


class _Offsets:
    """Counts whole characters, so every token of a split character has that character's offset."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def advance(self, piece: bytes) -> int:
        start = self._length
        self._length += len(self._decoder.decode(piece))
        return start
