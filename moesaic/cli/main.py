"""The `moesaic` command."""

import argparse
import importlib
import os
import re
import signal
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from moesaic import __version__
from moesaic.cli.flags import plain_arguments, unknown_flag
from moesaic.config.errors import ConfigError
from moesaic.launch.launchers import is_follower, rest_idle_threads
from moesaic.launch.logs import set_up_logging

# "bench serve" is the module bench/serve.py.
COMMANDS = {
    "serve": "serve a model over OpenAI's API",
    "plan": "show a layout's groups, memory use and KV cache size, with no GPU and no weights",
    "verify": "check that a layout computes what the reference does",
    "tune": "find the fastest GEMM configurations for a model and write them to a file",
    "bench engine": "measure prefill and decode speed",
    "bench serve": "measure a running server under load",
    "bench comm": "time and check the collectives, dispatch and combine",
    "eplb": "plan and report expert placements",
    "profile": "report on the collectives in a recorded profile",
}

# Rank 0 nearly always meets the same error, and the launcher then ends the other ranks before they repeat it.
FOLLOWER_GRACE_SECONDS = 10


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


def _usage() -> str:
    lines = [f"  {name:14}{summary}" for name, summary in COMMANDS.items()]
    return "\n".join(["usage: moesaic COMMAND [--help] ...", "", *lines])


def _run(argv: list[str]) -> int:
    if argv[:1] == ["--version"]:
        print("moesaic", __version__)
        return 0
    name = next((name for name in COMMANDS if argv[: len(name.split())] == name.split()), None)
    if name is None:
        if not argv or argv[-1] in ("-h", "--help"):
            print(_usage())
            return 0 if argv else 2
        raise ConfigError(f"{argv[0]!r} is not a complete command.\n{_usage()}")
    command = importlib.import_module("moesaic.cli." + name.replace(" ", "."))
    parser = Parser(prog=f"moesaic {name}", description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    args, unknown = parser.parse_known_args(plain_arguments(argv[len(name.split()) :]))
    if flags := [argument.partition("=")[0] for argument in unknown if argument.startswith("--")]:
        known = re.findall(r"--[\w-]+", parser.format_help())
        raise ConfigError("\n".join(unknown_flag(flag, known) for flag in dict.fromkeys(flags)))
    if unknown:
        parser.error(f"unexpected argument {unknown[0]!r}")
    status: int = command.run(args)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    set_up_logging()
    rest_idle_threads()
    try:
        try:
            status = _run(list(sys.argv[1:] if argv is None else argv))
            sys.stdout.flush()
            return status
        except ConfigError as error:
            if is_follower():
                time.sleep(FOLLOWER_GRACE_SECONDS)
            print(f"moesaic: error: {error}", file=sys.stderr)
            return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader has seen enough, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        return 128 + signal.SIGPIPE
