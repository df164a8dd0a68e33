"""Messages to a prompt, through the checkpoint's Jinja template in transformers' sandbox."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from moesaic.config.errors import ConfigError
from moesaic.config.vocabulary import read_optional_json
from moesaic.server.errors import RequestError


def read_chat_templates(model_dir: str, chosen: str | None) -> dict[str, str]:
    """Template sources by name: "default", and "tool_use" where tools have one of their own."""
    path = Path(chosen) if chosen else Path(model_dir, "chat_template.jinja")
    if chosen or path.exists():
        try:
            return {"default": path.read_text("utf-8-sig")}
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read the chat template: {error}. --chat-template takes a Jinja file.") from None
    for name in ("tokenizer_config.json", "chat_template.json"):
        if source := read_optional_json(Path(model_dir, name)).get("chat_template"):
            return {"default": source} if isinstance(source, str) else {one["name"]: one["template"] for one in source}
    return {}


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


def _plain(message: Mapping[str, Any], arguments_as_text: bool) -> dict[str, Any]:
    """A message in the form that templates are written for."""
    plain = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    plain["role"] = "system" if message["role"] == "developer" else message["role"]
    plain["content"] = _text_of(message.get("content"))
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    if calls := message.get("tool_calls"):
        plain["tool_calls"] = [_with_arguments(call, arguments_as_text) for call in calls]
    return plain


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], named_tokens: Mapping[str, str]) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template  # a slow import

        self._render = render_jinja_template
        self._sources = sources
        self._named_tokens = named_tokens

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
        if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise RequestError("messages must be a non-empty list of objects, each with a role.", "messages")
        # Most templates take a call's arguments as an object. DeepSeek's join them to a string, and fail on an object.
        failures = []
        for arguments_as_text in (False, True):
            try:
                prompts, _ = self._render(
                    conversations=[[_plain(message, arguments_as_text) for message in messages]],
                    tools=list(tools) if tools else None,
                    chat_template=source,
                    add_generation_prompt=add_generation_prompt and not continue_final_message,
                    continue_final_message=continue_final_message,
                    **{**self._named_tokens, **(variables or {})},
                )
                return str(prompts[0])
            except RequestError:
                raise
            except Exception as error:  # a template can raise anything
                failures.append(error)
        raise RequestError(f"The chat template cannot render these messages: {failures[0]}", "messages")
