"""Messages to a prompt, through the checkpoint's Jinja template in transformers' sandbox."""

import contextlib
import functools
import itertools
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from moesaic.config.errors import ConfigError
from moesaic.config.files import read_optional_json
from moesaic.config.job import Job
from moesaic.frontend import history
from moesaic.frontend.errors import RequestError
from moesaic.frontend.formats import (
    THINK_CLOSE,
    THINK_OPEN,
    TOOL_FORMATS,
    choose_reasoning,
    choose_tool_format,
    describe_tools,
)
from moesaic.frontend.tool_preamble import read_effort_preambles, read_tool_preamble

_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}
_PROMPTED_EFFORTS = {"high": "high", "xhigh": "max", "max": "max"}  # by the request's; the others add no words
_TAGGED = re.compile(rf"\s*{THINK_OPEN}")
_EMPTY_REASONING = re.compile(rf"(?:{THINK_OPEN}\s*)?(?:{THINK_CLOSE}\s*)?\Z")
_OWN_WORDING = (
    "the checkpoint's own wording, but {}. Copy it from DeepSeek's checkpoint, or name a template with --chat-template."
)


class _Named(msgspec.Struct):
    name: str
    template: str


def built_in_template(model_type: str) -> Path:
    """Where ours is, if the family's checkpoints ship none."""
    return Path(__file__).with_name("templates") / f"{model_type}.jinja"


def _with_both_switches(variables: Mapping[str, Any] | None) -> dict[str, Any]:
    """DeepSeek's templates call the switch `thinking`, and Qwen's and GLM's `enable_thinking`."""
    variables = dict(variables or {})
    switch = variables.get("thinking", variables.get("enable_thinking"))
    return variables if switch is None else {"thinking": switch, "enable_thinking": switch} | variables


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
    ours = built_in_template(job.model.model_type)
    return {"default": ours.read_text("utf-8")} if ours.exists() else {}


class Prompt(msgspec.Struct, frozen=True):
    text: str
    thinking: bool = False  # it leaves a <think> open
    may_think: bool = False  # the model may yet open one
    continued: str = ""  # the end of `text` that the output goes on with, for the parser


def _in_reasoning(opened: str, rest: str) -> Prompt:
    """`opened` ends with <think>, and `rest` may close it."""
    _, closed, answer = rest.partition(THINK_CLOSE)
    return Prompt(opened + rest, not closed, continued=closed + answer if closed else rest)


class ChatTemplate:
    def __init__(self, job: Job, named_tokens: Mapping[str, str]) -> None:
        self._sources = _read_templates(job)
        self._origin = job.settings.chat_template or job.model_dir
        self._named_tokens, self._model_dir = named_tokens, job.model_dir
        self._defaults = _with_both_switches(job.settings.default_chat_template_kwargs)
        text = "".join(self._sources.values())
        self.tool_parser = choose_tool_format(job.settings.tool_call_parser, text)
        self.tool_format = TOOL_FORMATS.get(self.tool_parser or "")
        self.reasons = choose_reasoning(job.settings.reasoning_parser, text)
        with contextlib.suppress(RequestError):  # read now, since the folder may be away when a request needs it
            _ = self._tool_preamble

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

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        return self.prompt(messages, tools, variables, add_generation_prompt, continue_final_message).text

    def prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        verbosity: str | None = None,
    ) -> Prompt:
        source = (self._sources.get("tool_use") if tools else None) or self._sources.get("default")
        if source is None:
            raise RequestError("This checkpoint has no chat template. Name one with --chat-template.", "messages")
        plain = history.tidy(messages, source, self.tool_format)
        variables = self._defaults | _with_both_switches(variables)
        if tools and not re.search(r"\btools\b", source):
            plain = self._with_tools(plain, tools)
        if tools and "tool_preamble[" in source:
            variables["tool_preamble"] = self._tool_preamble
        effort = _PROMPTED_EFFORTS.get(str(variables.get("reasoning_effort")))
        if effort and variables.get("thinking") and "effort_preamble" in source:
            variables["effort_preamble"] = self._effort_preambles.get(effort, "")
        if verbosity and "verbosity" in source:
            variables.setdefault("verbosity", verbosity)
        elif verbosity in _VERBOSITY:
            plain = history.with_instruction(plain, _VERBOSITY[verbosity])

        render = functools.partial(self._render, source, tools, variables)
        if continue_final_message:
            return self._continued(render, plain)
        text = render(plain, add_generation_prompt)
        # Earlier text is the user's, who may write the tags too.
        tail = text[-64:].rstrip() if self.reasons else THINK_CLOSE
        return Prompt(text, tail.endswith(THINK_OPEN), not tail.endswith((THINK_OPEN, THINK_CLOSE)))

    def _render(
        self,
        source: str,
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any],
        messages: list[history.Message],
        add_generation_prompt: bool = False,
    ) -> str:
        """Templates differ in what they take, and tell only by failing."""
        from transformers.utils.chat_template_utils import render_jinja_template  # a slow import

        has_calls = any("tool_calls" in message for message in messages)
        has_later_system = any(message["role"] == "system" for message in messages[1:])
        failures = []
        for one_system, as_text in itertools.product(range(1 + has_later_system), range(1 + has_calls)):
            chosen = history.with_one_system_message(messages) if one_system else messages
            try:
                prompts, _ = render_jinja_template(
                    conversations=[
                        [history.with_calls_spelt(one, source, self.tool_format, bool(as_text)) for one in chosen]
                    ],
                    tools=list(tools) if tools else None,
                    chat_template=source,
                    add_generation_prompt=add_generation_prompt,
                    **{**self._named_tokens, **variables},
                )
                return str(prompts[0])
            except Exception as error:  # a template can raise anything
                failures.append(error)
        raise RequestError(f"The chat template cannot render these messages: {str(failures[0])[:400]}", "messages")

    def _continued(self, render: Callable[..., str], messages: list[history.Message]) -> Prompt:
        """The prompt ends with the final message as it was sent. A template would trim it, or cut its reasoning out."""
        *earlier, final = messages
        mark = secrets.token_hex(16)
        if "tool_calls" in final:
            # What ends the turn is what follows the content of a message without calls.
            _, _, ending = render([*earlier, {"role": final["role"], "content": mark}]).rpartition(mark)
            whole, closer = render(messages), self.tool_format.closer if self.tool_format else ""
            if not whole.endswith(ending) and closer and closer in whole:
                ending = whole.rpartition(closer)[2]
            return Prompt(whole.removesuffix(ending))

        head, found, _ = render([*earlier, final | {"content": mark}]).rpartition(mark)
        if not found:
            raise RequestError("The chat template does not show the final message, so it cannot go on.", "messages")
        content = final["content"]
        if not self.reasons or final["role"] != "assistant":
            return Prompt(head + content, continued=content)
        reasoning, tagged = str(final.get("reasoning_content") or ""), _TAGGED.match(content)
        drops_reasoning = content and reasoning.strip() not in head
        holds_its_end = not reasoning and THINK_CLOSE in content
        if earlier and not tagged and (drops_reasoning or holds_its_end):
            opened = render(earlier, True)
            if opened.rstrip().endswith(THINK_OPEN):
                return _in_reasoning(opened, f"{reasoning}{THINK_CLOSE}{content}" if reasoning else content)
        if tagged or (reasoning and not content):
            bare = render([*earlier, {"role": "assistant", "content": mark}]).rpartition(mark)[0]
            start = bare[:-64] + _EMPTY_REASONING.sub("", bare[-64:], 1)
            if tagged:
                return _in_reasoning(start + tagged[0], content[tagged.end() :])
            return _in_reasoning(start + THINK_OPEN + "\n" * (THINK_OPEN + "\n" in bare[-64:]), reasoning)
        if head.rstrip().endswith(THINK_OPEN):
            return _in_reasoning(head, content)
        may_think = not (content.strip() or head.rstrip().endswith(THINK_CLOSE))
        return Prompt(head + content, may_think=may_think, continued=content)

    @functools.cached_property
    def _tool_preamble(self) -> tuple[str, str]:
        is_v4 = any("effort_preamble" in source for source in self._sources.values())
        try:
            return read_tool_preamble(self._model_dir, "deepseek_v4" if is_v4 else "deepseek_v32")
        except ValueError as error:
            raise RequestError(f"Tools need {_OWN_WORDING.format(error)}", "tools") from None

    @functools.cached_property
    def _effort_preambles(self) -> dict[str, str]:
        try:
            return read_effort_preambles(self._model_dir)
        except ValueError as error:
            raise RequestError(
                f"This reasoning effort needs {_OWN_WORDING.format(error)}", "reasoning_effort"
            ) from None

    def _with_tools(self, messages: list[history.Message], tools: Sequence[Mapping[str, Any]]) -> list[history.Message]:
        """Put the tools in the system message, for a template that would drop them."""
        if self.tool_format is None or not self.tool_format.example:
            raise RequestError(
                "The chat template has no place for tools. Name one that has with --chat-template.", "tools"
            )
        described = describe_tools(tools, self.tool_format.example)
        if messages[0]["role"] == "system":
            return history.with_instruction(messages, described)
        return [{"role": "system", "content": described}, *messages]
