"""Picks the command, and reports bad input without a traceback.

It imports little at its top, since a signal waits until the command is known.
"""

import importlib
import io
import os
import sys
from typing import NamedTuple, NoReturn

from pagejax import __version__
from pagejax.runtime.cli import signals


class _Command(NamedTuple):
    module: str
    purpose: str
    status_after_signal: int | None = None  # None: 128 plus the signal's number


_COMMANDS = {
    "generate": _Command("generate", "answer prompts from the command line or a file"),
    "serve": _Command("serve", "start a server for OpenAI's and Anthropic's clients", status_after_signal=0),
    "bench": _Command("bench.command", "load an OpenAI-compatible server and report its latencies"),
    "simulate": _Command("simulate.command", "replay a workload through the scheduler, without a model"),
    "convert": _Command("convert", "write a model as an Orbax folder"),
    "doctor": _Command("doctor", "show devices and versions, and check each attention backend"),
}


def run_command_line() -> None:
    _prepare_streams()
    try:
        _dispatch(*sys.argv[1:])
        print(end="", flush=True)  # at exit, a failure would be reported as an ignored exception
    except BrokenPipeError:
        _discard_output()
        sys.exit(141)
    except (ValueError, OSError, RuntimeError) as error:  # the last is JAX's: no device, or a full one
        _fail(str(error), status=1)


def _dispatch(command: str = "--help", *arguments: str) -> None:
    signals.install(_COMMANDS[command].status_after_signal if command in _COMMANDS else None)
    if command == "--version":
        print(f"pagejax {__version__}")
    elif command in ("--help", "-h", "help"):
        listing = "\n".join(f"  {name:<10}{each.purpose}" for name, each in _COMMANDS.items())
        print(f"Usage: pagejax COMMAND [flags]\n\n{listing}\n\n`pagejax COMMAND --help` lists its flags.")
    elif command in _COMMANDS:
        _run(command, list(arguments))
    else:  # a flag or a whole command line may hold a key
        cause = f"Unknown command {command!r}" if command.isalpha() else "The command comes first"
        _fail(f"{cause}. The commands are {', '.join(_COMMANDS)}.", status=2)


def _run(command: str, arguments: list[str]) -> None:
    from absl import flags

    from pagejax.runtime.cli.arguments import format_help, parse
    from pagejax.runtime.cli.logs import log_to_stderr

    module = importlib.import_module(f"pagejax.runtime.cli.{_COMMANDS[command].module}")
    flag_values = flags.FlagValues()  # its own, so that importing pagejax never touches absl's global ones
    module.define_flags(flag_values)
    log_to_stderr()
    try:
        if (positional := parse(arguments, flag_values)) is None:
            print(format_help(module.__doc__ or "", flag_values))
        else:
            module.run(flag_values, positional)
    except flags.Error as error:
        _fail(f"{error}\n`pagejax {command} --help` lists the flags.", status=2)


def _prepare_streams() -> None:
    # A closed stream's number would go to the next file or pipe, which would then be read or written as it.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model writes characters that the locale may lack
        sys.stdout.reconfigure(errors="backslashreplace")


def _discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _fail(message: str, status: int) -> NoReturn:
    try:
        print(end="", flush=True)
    except OSError:
        _discard_output()
    print(f"pagejax: {message}", file=sys.stderr)
    signals.report_failure(message)
    sys.exit(status)
