"""From the command line and a YAML file to `Settings`. Both arrive as text, and are read in one way."""

import argparse
import difflib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import inspect

from moesaic.cli.flag_tables import ALIASES, ALWAYS_ON, HELP, LACKING, ONLY_VALUE, VALUE_ALIASES
from moesaic.config.checks import Positive
from moesaic.config.errors import ConfigError
from moesaic.config.settings import Settings, flag_name

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def _types() -> dict[str, Any]:
    """Of every option: the settings, then the peers' flags that are not settings."""
    settings = {field.name: field.type for field in msgspec.structs.fields(Settings)}
    peers = dict.fromkeys((*ALWAYS_ON, "enable_dp_attention"), bool) | dict.fromkeys(ONLY_VALUE, str)
    return settings | peers | {"dp_size": Positive, "speculative_num_draft_tokens": Positive}


def add_settings_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help=HELP["model"])
    parser.add_argument("--config", metavar="FILE", help="the same settings in YAML; flags override the file")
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
        parser.add_argument(*flags, dest=name, metavar=choices, help=text)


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
    given = {name: text for name in types if (text := getattr(args, name)) is not None}
    if args.model_argument is not None and given.setdefault("model", args.model_argument) != args.model_argument:
        raise ConfigError("The model is named twice, by --model-path and by an argument. Give one.")
    keys = {name: key for name in ("api_key", "admin_api_key") if (key := os.environ.get(f"MOESAIC_{name.upper()}"))}
    from_file = _read_config(Path(args.config)) if args.config else {}
    if given.keys() & {"dp_size", "attn_dp_size"}:
        from_file = {name: text for name, text in from_file.items() if name not in ("dp_size", "attn_dp_size")}
    values = {name: _convert(name, text, types[name]) for name, text in (keys | from_file | given).items()}
    if "model" not in values:
        raise ConfigError("No model is named. Give a Hugging Face name or a folder.")
    _fold_peer_flags(values)
    return Settings(**values)


def _convert(name: str, text: Any, kind: Any) -> Any:
    """A value that does not convert stays as it is, for `Settings` to refuse."""
    if not isinstance(text, str):
        return text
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


def _fold_peer_flags(values: dict[str, Any]) -> None:
    for name in ALWAYS_ON:
        if values.pop(name, True) is not True and name != "trust_remote_code":
            raise ConfigError(f"{flag_name(name)} cannot be turned off. Leave it out.")
    for name, only in ONLY_VALUE.items():
        if (value := values.pop(name, only)) != only:
            raise ConfigError(f"{flag_name(name)} {value} is not supported. Use {only}, or leave the flag out.")
    if (verified := values.pop("speculative_num_draft_tokens", None)) is not None:
        drafts = verified - 1 if isinstance(verified, int) else 0
        if not drafts or values.setdefault("speculative_num_steps", drafts) != drafts:
            raise ConfigError("--speculative-num-draft-tokens must be --speculative-num-steps plus 1. Leave it out.")
    if values.get("moe_a2a_backend") == "deepep" and "tp_size" in values:
        values.setdefault("ep_size", values["tp_size"])  # as in SGLang, whose recipes count on it
    dp_attention, size = values.pop("enable_dp_attention", False), values.pop("dp_size", 1)
    if size == 1:
        return
    if dp_attention is not True:
        raise ConfigError(
            f"--dp-size {size} alone asks for whole replicas, which is not supported. Add --enable-dp-attention, "
            "or start one server for each replica."
        )
    if values.setdefault("attn_dp_size", size) != size:
        raise ConfigError(f"--dp-size {size} and --attn-dp-size {values['attn_dp_size']} disagree. Give one.")


def _read_config(path: Path) -> dict[str, str]:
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
    values: dict[str, str] = {}
    for key, value in document.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        spelling = str(key.value).strip().lstrip("-").lower().replace("-", "_")
        if spelling not in names:
            raise ConfigError(f"{place}: {unknown_flag(flag_name(spelling), map(flag_name, names))}")
        if not isinstance(value, yaml.ScalarNode):
            raise ConfigError(f"{place}: {key.value} takes one value.")
        if names[spelling] in values:
            raise ConfigError(f"{place}: {key.value} is set twice.")
        if not value.tag.endswith(":null"):
            values[names[spelling]] = value.value
    return values
