"""What the `moesaic` command offers: its commands and flags, and the settings that a command line results in."""

import argparse
import contextlib
import io
import json
import re
import runpy
import sys
from unittest import mock

import msgspec

from moesaic.config import settings

# Each flag is recorded with all of its choices, or else with the first of these that it accepts.
VALUES = ("2", "0.5", "1", "auto", "dynamic", "fcfs", "stat", "NEXTN")
# Spellings that no parser lists, and flags that mean something only together.
OTHER_LINES = (
    "-tp 2",
    "--tp_size=2",
    "--dtype bf16",
    "--dtype fp32",
    "--dtype float",
    "--kv-cache-dtype fp8",
    "--moe-a2a-backend none",
    "--speculative-algorithm NGRAM",
    "--speculative-algorithm EAGLE",
    "--speculative-algorithm mtp",
    "--speculative-algorithm nextn",
    "--speculative-algorithm ngram",
    "--tp-size 4 --dp-size 2 --enable-dp-attention",
    "--tp-size 4 --data-parallel-size 2 --enable-dp-attention",
    "--tp-size 4 -dp 2 --enable-dp-attention",
    "--tp-size 4 --moe-a2a-backend deepep",
)


def moesaic(*arguments):
    """Run the command in this process. Returns its exit status and what it printed."""
    with (
        mock.patch.object(sys, "argv", ["moesaic", *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.redirect_stderr(printed),
    ):
        try:
            runpy.run_module("moesaic", run_name="__main__")
        except SystemExit as end:
            return end.code, printed.getvalue()


class _Intercepted(BaseException):
    pass


def _parser_of(command):
    def intercept(parser, *arguments):
        raise _Intercepted(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", intercept):
        try:
            moesaic(*command.split())
        except _Intercepted as caught:
            return caught.args[0]


def settings_of(*arguments):
    """The settings that `moesaic serve` would start with, or None if it refuses the arguments."""
    check_fields = settings.check_fields

    def intercept(struct, *rest):
        check_fields(struct, *rest)
        raise _Intercepted(msgspec.to_builtins(struct))

    with mock.patch.object(settings, "check_fields", intercept):
        try:
            moesaic("serve", *arguments)
        except _Intercepted as caught:
            return caught.args[0]


def _parser_facts(command, parser):
    positionals = [action for action in parser._actions if not action.option_strings]
    for number, action in enumerate(positionals, 1):
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _parser_facts(f"{command} {name}", inner)
        else:
            yield command, f"takes positional argument {number}"
    for action in parser._actions:
        for flag in action.option_strings:
            yield command, flag if action.nargs == 0 else f"{flag} VALUE"
            if action.nargs in ("+", "*"):
                yield command, f"{flag} takes several values"
            if action.default not in (None, argparse.SUPPRESS):
                yield command, f"{flag} defaults to {action.default}"
            yield from ((command, f"{flag} takes {choice}") for choice in action.choices or ())
            yield from ((command, f"{flag} is the same as {other}") for other in action.option_strings if other < flag)


def flag_facts():
    commands = re.findall(r"^  (\w[\w-]*(?: \w[\w-]*)?)  ", moesaic("--help")[1], re.MULTILINE)
    return {fact for command in commands for fact in _parser_facts(command, _parser_of(command))}


def lines_to_record():
    lines = list(OTHER_LINES)
    for action in _parser_of("serve")._actions:
        flag = next(iter(action.option_strings), None)
        if flag in (None, "-h", "--config", "--model"):
            continue
        if action.nargs == 0:
            lines.append(flag)
        elif choices := re.fullmatch(r"{(.*)}", action.metavar or ""):
            lines += [f"{flag} {choice}" for choice in choices[1].split(",")]
        else:
            lines.append(next(f"{flag} {value}" for value in VALUES if settings_of("MODEL", flag, value)))
    return lines


def setting_facts(lines):
    """The defaults, and what each of these command lines changes."""
    defaults = settings_of("MODEL")
    facts = {("defaults", f"{name} = {json.dumps(value)}") for name, value in defaults.items()}
    for line in lines:
        if (result := settings_of("MODEL", *line.split())) is not None:
            facts.add(("accepted", line))
            changed = {name: value for name, value in result.items() if value != defaults[name]}
            facts |= {("effects", f"{line} -> {name} = {json.dumps(value)}") for name, value in changed.items()}
    return facts
