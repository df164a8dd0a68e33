"""Messages to a prompt, through the checkpoint's Jinja template in transformers' sandbox."""

import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from moesaic.config.errors import ConfigError
from moesaic.config.files import read_optional_json
from moesaic.config.job import Job
from moesaic.frontend.errors import RequestError
from moesaic.frontend.formats import (
    THINK_CLOSE,
    THINK_OPEN,
    TOOL_FORMATS,
    ToolFormat,
    choose_reasoning,
    choose_tool_format,
    describe_tools,
)
from moesaic.frontend.tool_preamble import read_tool_preamble

_ROLES = ("system", "developer", "user", "assistant", "tool")
_BUILT_IN = Path(__file__).with_name("templates")  # by model type, for checkpoints that ship none


class _Named(msgspec.Struct):
    name: str
    template: str


def _read_templates(job: Job) -> dict[str, str]:
    """Template sources by name: "default", and "tool_use" where tools have one of their own."""
    model_dir, chosen = job.model_dir, job.settings.chat_template
    path = Path(chosen) if chosen else Path(model_dir, "chat_template.jinja")
    if chosen or path.exists():
        try:
            if text := path.read_text("utf-8-sig"):
                return {"default": text}
            raise ValueError(f"{path} is empty")
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read the chat template: {error}. --chat-template takes a Jinja file.") from None
    for name in ("tokenizer_config.json", "chat_template.json"):
        if source := read_optional_json(Path(model_dir, name)).get("chat_template"):
            try:
                named = msgspec.convert(source, str | list[_Named])
            except msgspec.ValidationError as error:
                raise ConfigError(f"The chat_template in {Path(model_dir, name)} is not valid: {error}.") from None
            return {"default": named} if isinstance(named, str) else {one.name: one.template for one in named}
    ours = _BUILT_IN / f"{job.model.model_type}.jinja"
    return {"default": ours.read_text("utf-8")} if ours.exists() else {}


def _check_roles(messages: Sequence[Mapping[str, Any]], source: str) -> None:
    """A template drops or garbles a message whose role it does not know, and says nothing."""
    if not messages or not all(isinstance(message, Mapping) for message in messages):
        raise RequestError("messages must be a non-empty list of objects.", "messages")
    for role in (message.get("role") for message in messages):
        if role not in _ROLES and not (role and (f"'{role}'" in source or f'"{role}"' in source)):
            raise RequestError(f"A message's role must be one of {', '.join(_ROLES)}, not {role!r:.40}.", "messages")


def _text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get(part["type"]) if part.get("type") in ("text", "refusal") else None for part in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
    raise RequestError("A message's content must be a string or a list of text parts.", "messages")


def _with_arguments(call: dict[str, Any], as_text: bool) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or "{}"
    if as_text and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    elif not as_text and isinstance(arguments, str):
        arguments = json.loads(arguments)
    return {"type": "function", **call, "function": {**call["function"], "arguments": arguments}}


def _results_in_order(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Clients send results as they come. Most templates drop the ids, and the model then goes by the calls' order."""
    ordered: list[Mapping[str, Any]] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        group = list(run)
        if are_results and ordered:
            places = {str(call.get("id")): at for at, call in enumerate(ordered[-1].get("tool_calls") or ())}
            if all(str(result.get("tool_call_id")) in places for result in group):
                group.sort(key=lambda result: places[str(result.get("tool_call_id"))])
        ordered += group
    return ordered


def _plain(message: Mapping[str, Any], source: str, form: ToolFormat | None, arguments_as_text: bool) -> dict[str, Any]:
    """A message in the form that the template `source` is written for."""
    plain = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    plain["role"] = "system" if message["role"] == "developer" else message["role"]
    plain["content"] = _text_of(message.get("content"))
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    if calls := [_with_arguments(call, arguments_as_text) for call in message.get("tool_calls") or ()]:
        plain["tool_calls"] = calls
        if "tool_calls" not in source and form is not None and not form.call:
            # Granite's template would drop a past call, so it goes in the content, as the model wrote it.
            made = [{key: call["function"][key] for key in ("name", "arguments")} for call in calls]
            plain["content"] += form.openers[0] + json.dumps(made, ensure_ascii=False) + form.closer
        elif "'assistant' and message['content'] is none" in source:
            plain["content"] = None  # DeepSeek-V3's first template shows calls only in a message without content
    return plain


class ChatTemplate:
    def __init__(self, job: Job, named_tokens: Mapping[str, str]) -> None:
        self._sources = _read_templates(job)
        self._origin = job.settings.chat_template or job.model_dir
        self._named_tokens, self._model_dir = named_tokens, job.model_dir
        text = "".join(self._sources.values())
        self.tool_parser = choose_tool_format(job.settings.tool_call_parser, text)
        self.tool_format = TOOL_FORMATS.get(self.tool_parser or "")
        self.reasons = choose_reasoning(job.settings.reasoning_parser, text)

    def compile(self) -> None:
        """Pay for the import and the compile now, and raise ConfigError for a template that is not Jinja."""
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template  # a slow import

        for source in filter(None, map(self._sources.get, ("default", "tool_use"))):
            try:
                render_jinja_template(conversations=[], chat_template=source)
            except TemplateSyntaxError as error:
                raise ConfigError(
                    f"The chat template in {self._origin} is not valid Jinja, at its line {error.lineno}: "
                    f"{str(error.message).rstrip('.')}. Mend it, or name another with --chat-template."
                ) from None

    def reasoning_state(self, prompt: str, continued: bool = False) -> tuple[bool, bool]:
        """Whether the prompt leaves a <think> open, and if not, whether the model may yet open one."""
        if not self.reasons:
            return False, False
        tail = prompt.rstrip()
        # Earlier text is the user's, who may write the tags too. Only a continued answer can be deep in one.
        if tail.endswith(THINK_OPEN) or (continued and tail.rfind(THINK_OPEN) > tail.rfind(THINK_CLOSE)):
            return True, False
        return False, not (continued or tail.endswith(THINK_CLOSE))

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        source = (self._sources.get("tool_use") if tools else None) or self._sources.get("default")
        if source is None:
            raise RequestError("This checkpoint has no chat template. Name one with --chat-template.", "messages")
        _check_roles(messages, source)
        if tools and not re.search(r"\btools\b", source):
            messages = self._with_tools(messages, tools)
        variables = dict(variables or {})
        if tools and "tool_preamble[" in source:
            variables["tool_preamble"] = self._tool_preamble
        # DeepSeek's templates call the switch `thinking`, and Qwen's and GLM's `enable_thinking`.
        if (switch := variables.get("thinking", variables.get("enable_thinking"))) is not None:
            variables = {"thinking": switch, "enable_thinking": switch} | variables

        from transformers.utils.chat_template_utils import render_jinja_template  # a slow import

        # Most templates take a call's arguments as an object. DeepSeek's join them to a string, and fail on an object.
        failures = []
        for arguments_as_text in (False, True):
            try:
                plain = [_plain(one, source, self.tool_format, arguments_as_text) for one in messages]
                prompts, _ = render_jinja_template(
                    conversations=[_results_in_order(plain)],
                    tools=list(tools) if tools else None,
                    chat_template=source,
                    add_generation_prompt=add_generation_prompt and not continue_final_message,
                    continue_final_message=continue_final_message,
                    **{**self._named_tokens, **variables},
                )
                return str(prompts[0])
            except RequestError:
                raise
            except Exception as error:  # a template can raise anything
                failures.append(error)
        raise RequestError(f"The chat template cannot render these messages: {str(failures[0])[:400]}", "messages")

    @functools.cached_property
    def _tool_preamble(self) -> tuple[str, str]:
        try:
            return read_tool_preamble(self._model_dir)
        except ValueError as error:
            advice = "Copy it from DeepSeek's checkpoint, or name a template with --chat-template"
            raise RequestError(f"Tools need the checkpoint's own wording, but {error}. {advice}.", "tools") from None

    def _with_tools(
        self, messages: Sequence[Mapping[str, Any]], tools: list[dict[str, Any]]
    ) -> list[Mapping[str, Any]]:
        """Put the tools in the system message, for a template that would drop them."""
        if self.tool_format is None or not self.tool_format.example:
            raise RequestError(
                "The chat template has no place for tools. Name one that has with --chat-template.", "tools"
            )
        described = describe_tools(tools, self.tool_format.example)
        if messages[0]["role"] in ("system", "developer"):
            described, messages = f"{_text_of(messages[0].get('content'))}\n\n{described}", messages[1:]
        return [{"role": "system", "content": described}, *messages]
