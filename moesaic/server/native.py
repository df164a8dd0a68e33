"""SGLang's own routes: `/generate`, `/tokenize` and `/detokenize`."""

import base64
import itertools
import uuid
from collections.abc import Iterable
from typing import Any

from moesaic.frontend import grammars
from moesaic.frontend.errors import RequestError
from moesaic.frontend.generation import Generation
from moesaic.protocol.sampling import TokenLogprobs, unpack_logprobs
from moesaic.server.answers import Answer, Context, JsonList, check_batch, finite, schema_rule, split_prompts, texts_of
from moesaic.server.bodies import (
    DetokenizeBody,
    GenerateBody,
    GenerateSampling,
    TokenizeBody,
    read_fields,
)
from moesaic.server.chat.completions import read_tools

_DEFAULT_NEW_TOKENS = 128
_REPEATS_PER_TOKEN = 256  # an event waits for more tokens rather than repeat more, or a stream would grow as a square


class GenerateAnswer(Answer):
    """As in SGLang, each event of a stream holds the whole result so far."""

    def __init__(self, context: Context, body: GenerateBody) -> None:
        context.check_model(body.model)
        if (body.text is None) == (body.input_ids is None):
            raise RequestError("Give either text or input_ids.", "text")
        prompts, batched = split_prompts(body.input_ids or [] if body.text is None else body.text, "input_ids")
        check_batch(len(prompts))
        given = (
            body.sampling_params if isinstance(body.sampling_params, list) else [body.sampling_params] * len(prompts)
        )
        if len(given) != len(prompts):
            raise RequestError("sampling_params must be one object, or one for each prompt.", "sampling_params")
        settings = [read_fields(fields, GenerateSampling, "sampling_params") for fields in given]
        pairs = list(zip(map(context.input_processor.encode, prompts), settings, strict=True))
        check_batch(sum(one.n for one in settings), sum(len(token_ids) * one.n for token_ids, one in pairs))
        super().__init__([one for pair in pairs for one in self._admit(context, body, *pair)], body.stream)
        self._body = body
        self._input_processor = context.input_processor
        self._listed = batched or len(self.generations) > 1
        self._texts = [""] * len(self.generations)
        self._sent_tokens = [0] * len(self.generations)
        self._logprobs: list[dict[str, JsonList]] = [{} for _ in self.generations]
        self.ids = [uuid.uuid4().hex for _ in self.generations]

    @staticmethod
    def _admit(context: Context, body: GenerateBody, token_ids: list[int], one: GenerateSampling) -> list[Generation]:
        room = max(1, context.context_length - len(token_ids))
        wanted = min(_DEFAULT_NEW_TOKENS, room) if one.max_new_tokens is None else one.max_new_tokens
        top = body.top_logprobs_num if body.return_logprob else None
        renamed = {"min_tokens": one.min_new_tokens, "seed": one.sampling_seed}
        sampling = context.sampling(
            one,
            max_tokens=max(wanted, 1),
            logprobs=top,
            return_routed_experts=body.return_routed_experts,
            prompt_logprobs=top if body.logprob_start_len >= 0 else None,
            grammar=None if one.json_schema is None else grammars.build_grammar(schema_rule(one.json_schema)),
            **{name: value for name, value in renamed.items() if value is not None},
        )
        options = {"priority": body.priority, "cache_salt": body.cache_salt, "prompt_only": wanted == 0}
        return context.admit(token_ids, one, sampling, **options)

    def whole(self) -> Any:
        results = [self._result(index) for index in range(len(self.generations))]
        return results if self._listed else results[0]

    def event(self, index: int) -> Any:
        generation, sent = self.generations[index], self._sent_tokens[index]
        new = len(generation.token_ids) - sent
        if generation.finish_reason is None and self._repeated_values(index) > new * _REPEATS_PER_TOKEN:
            return None
        return self._result(index) | ({"index": index} if self._listed else {})

    def _repeated_values(self, index: int) -> int:
        """The size of what an event would say again, in log-probabilities. A token's text and id make a quarter."""
        if not (sent := self._sent_tokens[index]):
            return 0
        body, scored = self._body, 0
        if body.return_logprob:
            prompt = len(self.generations[index].prompt_token_ids) - body.logprob_start_len
            scored = sent + max(prompt, 0) * (body.logprob_start_len >= 0)
        return sent // 4 + scored * (1 + body.top_logprobs_num)

    def _result(self, index: int) -> dict[str, Any]:
        generation = self.generations[index]
        self._texts[index] += generation.take_text()
        finish: dict[str, Any] | None = None
        if generation.finish_reason == "length":
            finish = {"type": "length", "length": len(generation.token_ids)}
        elif generation.finish_reason is not None:
            finish = {"type": generation.finish_reason, "matched": generation.matched_stop}
        info: dict[str, Any] = {
            "id": self.ids[index],
            "finish_reason": finish,
            "prompt_tokens": len(generation.prompt_token_ids),
            "completion_tokens": len(generation.token_ids),
            "cached_tokens": generation.cached_tokens,
        }
        if versions := generation.weight_versions:
            info["weight_version"] = generation.weight_version
            if len(versions) > 1:
                info["weight_versions"] = [{"version": version, "start": start} for version, start in versions]
        if self._body.return_routed_experts and finish is not None and generation.routed_experts:
            routing = generation.routing(self._input_processor.job.model)
            info["routed_experts"] = base64.b64encode(routing.tobytes()).decode()
        sent, lists = self._sent_tokens[index], self._logprobs[index]
        if self._body.return_logprob:
            if not lists:
                start = self._body.logprob_start_len
                scores = itertools.chain([None], unpack_logprobs(generation.prompt_logprobs))
                prompt = itertools.zip_longest(generation.prompt_token_ids, scores)
                self._add_logprobs(
                    lists, "input", itertools.islice(prompt, min(start, 2**31), None) if start >= 0 else ()
                )
            self._add_logprobs(
                lists, "output", zip(generation.token_ids[sent:], generation.logprobs[sent:], strict=True)
            )
        self._sent_tokens[index] = len(generation.token_ids)
        info |= {name: entries.raw() for name, entries in lists.items()}
        return {"text": self._texts[index], "output_ids": generation.token_ids, "meta_info": info}

    def _add_logprobs(
        self, lists: dict[str, JsonList], side: str, tokens: Iterable[tuple[int, TokenLogprobs | None]]
    ) -> None:
        def triple(logprob: float | None, token_id: int) -> list[Any]:
            text = self._input_processor.token_label(token_id) if self._body.return_text_in_logprobs else None
            return [logprob and finite(logprob), token_id, text]

        chosen = lists.setdefault(f"{side}_token_logprobs", JsonList())
        top = lists.setdefault(f"{side}_top_logprobs", JsonList()) if self._body.top_logprobs_num else None
        rest = iter(tokens)
        while piece := list(itertools.islice(rest, 256)):
            chosen.extend(triple(entry.logprob if entry else None, token_id) for token_id, entry in piece)
            if top is not None:
                top.extend(entry and list(map(triple, entry.top_logprobs, entry.top_ids)) for _, entry in piece)


def tokenize(context: Context, body: TokenizeBody) -> dict[str, Any]:
    context.check_model(body.model)
    context.input_processor.need_tokenizer("/tokenize")
    if body.prompt is not None and body.messages is None:
        given = body.prompt
    elif body.messages is not None and body.prompt is None:
        tools = [tool.definition for tool in read_tools(body.tools)]
        template = context.input_processor.chat_template
        given = template.render(body.messages, tools, body.chat_template_kwargs, body.add_generation_prompt)
    else:
        raise RequestError("Give either prompt or messages.", "prompt")
    add = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    if isinstance(given, str):
        tokens = context.input_processor.encode(given, add, must_fit=False)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": context.context_length}
    check_batch(len(given))
    lists = [context.input_processor.encode(text, add, must_fit=False) for text in given]
    return {"tokens": lists, "count": list(map(len, lists)), "max_model_len": context.context_length}


def detokenize(context: Context, body: DetokenizeBody) -> dict[str, Any]:
    context.check_model(body.model)
    tokenizer = context.input_processor.need_tokenizer("/detokenize")
    lists, batched = split_prompts(body.tokens, "tokens")
    check_batch(len(lists))
    for token_ids in lists:
        context.input_processor.pack(token_ids, "tokens")
    texts = texts_of(tokenizer, lists, body.skip_special_tokens, 1)
    text = texts if batched else texts[0]
    return {"text": text, "prompt": text}  # SGLang's key and vLLM's
