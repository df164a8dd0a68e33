"""From the command line and a YAML file to `Settings`. Both arrive as text, and are read in one way."""

import argparse
import difflib
import json
import os
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml
from msgspec import inspect

from moesaic.cli.flag_tables import ALIASES, HELP, LACKING, SHORT, VALUE_ALIASES
from moesaic.cli.peer_flags import PEER_TYPES, fold_peer_flags
from moesaic.config.errors import ConfigError
from moesaic.config.settings import Settings, flag_name

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_OBJECTS = (
    "hf_overrides",
    "default_chat_template_kwargs",
    "speculative_config",
    "kv_events_config",
    "kv_transfer_config",
)
_LISTS = ("served_model_name", "served_model_aliases", "prefill_url")
_TOKEN_COUNTS = ("context_length", "chunked_prefill_size", "max_total_tokens")
_MULTIPLES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}  # as in vLLM


class _Given(NamedTuple):
    spelling: str
    texts: list[str]  # one, except for a list's items or the parts of a JSON object


class _Record(argparse.Action):
    """Stores a flag's text as usual, and under `given` with the spelling that was used."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        texts = values if isinstance(values, list) else [values]
        if self.dest in (*_OBJECTS, "prefill_url") and self.dest in namespace.given:
            texts = namespace.given[self.dest].texts + texts
        namespace.given = namespace.given | {self.dest: _Given(str(flag), texts)}
        setattr(namespace, self.dest, values)


def _types() -> dict[str, Any]:
    """Of every option: the settings, then the peers' flags that are not settings."""
    return {field.name: field.type for field in msgspec.structs.fields(Settings)} | PEER_TYPES


def plain_arguments(arguments: Sequence[str]) -> list[str]:
    """--tp_size=2 is --tp-size=2, vLLM's -tp is --tp, and its --flag.key value is --flag '{"key": value}'."""
    plain, rest = [], iter(arguments)
    for argument in rest:
        head, equals, text = argument.partition("=")
        if not (match := re.fullmatch(r"(--\w[\w-]*)((?:\.[\w-]+)*)", SHORT.get(head, head))):
            plain.append(argument)
            continue
        flag, keys = match[1].replace("_", "-"), match[2].split(".")[1:]
        if keys:
            text = text if equals else next(rest, "--")
            if text.startswith("--"):
                raise ConfigError(f"{head} needs a value.")
            try:
                value = msgspec.json.decode(text.lower() if text in ("True", "False") else text)
            except (ValueError, RecursionError):
                value = text
            for key in reversed(keys):
                value = {key.replace("-", "_"): value}
            equals, text = "=", json.dumps(value)
        plain.append(flag + equals + text)
    return plain


def add_settings_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help=HELP["model"])
    parser.add_argument("--config", metavar="FILE", help="the same settings in YAML; flags override the file")
    parser.set_defaults(given={})
    defaults = {field.name: field.default for field in msgspec.structs.fields(Settings)}
    for name, kind in _types().items():
        flags = [flag_name(spelling) for spelling in (name, *ALIASES.get(name, ()))]
        text = HELP.get(name, "") if name in defaults else argparse.SUPPRESS
        if kind is bool:
            parser.add_argument(*flags, dest=name, action="store_const", const="true", help=text)
            continue
        if defaults.get(name) not in (None, "auto", msgspec.NODEFAULT):
            text += f" (default: {defaults[name]})"
        info = inspect.type_info(kind)
        choices = "{" + ",".join(map(str, info.values)) + "}" if isinstance(info, inspect.LiteralType) else "X"
        metavar, count = "JSON" if name in _OBJECTS else choices, "+" if name in _LISTS else None
        parser.add_argument(*flags, dest=name, action=_Record, nargs=count, metavar=metavar, help=text)


def unknown_flag(flag: str, known: Iterable[str]) -> str:
    name = flag.removeprefix("--").replace("-", "_")
    for start, reason in LACKING.items():
        if name.startswith(start):
            return f"{flag} is not supported: {reason}."
    flags = list(known)  # SGLang takes any unambiguous start of a flag
    close = [one for one in flags if one.startswith(flag)] or difflib.get_close_matches(flag, flags, n=1, cutoff=0.75)
    return f"{flag} is not supported. " + (f"Did you mean {close[0]}?" if close else "Leave it out, or see --help.")


def settings_from_args(args: argparse.Namespace) -> Settings:
    types = _types()
    given = {name: _Given(flag_name(name), [text]) for name in types if (text := getattr(args, name)) is not None}
    given |= args.given
    model = args.model_argument
    if model is None and "model" not in given and len(args.served_model_name or ()) == 2:
        name, model = args.served_model_name  # `--served-model-name NAME MODEL`
        given["served_model_name"] = _Given("--served-model-name", [name])
    if model is not None and given.setdefault("model", _Given("MODEL", [model])).texts != [model]:
        raise ConfigError("The model is named twice, by --model-path and by an argument. Give one.")
    variables = {name: f"MOESAIC_{name.upper()}" for name in ("api_key", "admin_api_key")}
    keys = {name: _Given(variable, [key]) for name, variable in variables.items() if (key := os.environ.get(variable))}
    from_file = _read_config(Path(args.config)) if args.config else {}
    if given.keys() & {"dp_size", "attn_dp_size"}:
        from_file = {name: text for name, text in from_file.items() if name not in ("dp_size", "attn_dp_size")}
    given = keys | from_file | given
    values = {name: _value(name, one, types[name]) for name, one in given.items()}
    if "model" not in values:
        raise ConfigError("No model is named. Give a Hugging Face name or a folder.")
    if names := values.get("served_model_name"):
        values["served_model_name"] = names[0]
        values["served_model_aliases"] = (*names[1:], *values.get("served_model_aliases", ())) or None
    fold_peer_flags(values, {name: one.spelling for name, one in given.items()})
    return Settings(**values)


def _value(name: str, given: _Given, kind: Any) -> Any:
    if name in _LISTS:
        return tuple(given.texts)
    if name not in _OBJECTS:
        return _convert(name, given.texts[0], kind)
    whole: dict[str, Any] = {}
    for text in given.texts:
        try:
            _merge(whole, msgspec.json.decode(text, type=dict[str, Any]))
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{given.spelling} must be a JSON object: {error}. Check the shell's quotes.") from None
    return whole


def _merge(whole: dict[str, Any], part: dict[str, Any]) -> None:
    for key, value in part.items():
        if isinstance(value, dict) and isinstance(whole.get(key), dict):
            _merge(whole[key], value)
        else:
            whole[key] = value


def _convert(name: str, text: str, kind: Any) -> Any:
    """A value that does not convert stays as it is, for `Settings` to refuse."""
    if name in _TOKEN_COUNTS and (short := re.fullmatch(r"(\d{1,10}(?:\.\d{1,10})?)([kKmM])", text)):
        return int(Decimal(short[1]) * _MULTIPLES[short[2]])
    if name == "context_length" and text in ("auto", "-1"):  # vLLM's "as long as fits", which is the default here
        return None
    if kind is bool:
        return _TRUTH.get(text.lower(), text)
    text = VALUE_ALIASES.get(name, {}).get(text.lower(), text)
    for spelling in (text, text.lower(), "0" + text if text.startswith(".") else text.replace("_", "")):
        try:
            # Null is refused here, so that a key or a name spelt "null" stays text.
            if (value := msgspec.convert(spelling, kind, strict=False)) is not None:
                return value
        except msgspec.ValidationError:
            continue
    return text


def _read_config(path: Path) -> dict[str, _Given]:
    try:
        document = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"--config {path} cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        # Without the offending line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        pasted = " The file has a no-break space; use a plain one." if "\xa0".encode() in path.read_bytes() else ""
        raise ConfigError(f"{path}, line {line}, is not valid YAML: {error.problem}.{pasted}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    if document is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise ConfigError(f"{path} must hold one setting per line, such as `tp-size: 8`.")
    names = {spelling: name for name in _types() for spelling in (name, *ALIASES.get(name, ()))}
    values: dict[str, _Given] = {}
    for key, value in document.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        spelling = str(key.value).strip().lstrip("-").lower().replace("-", "_")
        if spelling not in names:
            raise ConfigError(f"{place}: {unknown_flag(flag_name(spelling), map(flag_name, names))}")
        name = names[spelling]
        if name in _OBJECTS and isinstance(value, yaml.MappingNode):
            try:
                texts = [json.dumps(yaml.safe_load(yaml.serialize(value)))]
            except (TypeError, ValueError, RecursionError, yaml.YAMLError) as error:
                raise ConfigError(f"{place}: {key.value} must hold only what JSON can: {error}.") from None
        else:
            items = value.value if name in _LISTS and isinstance(value, yaml.SequenceNode) else [value]
            if not all(isinstance(item, yaml.ScalarNode) for item in items):
                raise ConfigError(f"{place}: {key.value} takes {'a list of names' if name in _LISTS else 'one value'}.")
            texts = [item.value for item in items]
        if name in values:
            raise ConfigError(f"{place}: {key.value} is set twice.")
        if texts and not value.tag.endswith(":null"):
            values[name] = _Given(flag_name(spelling), texts)
    return values
