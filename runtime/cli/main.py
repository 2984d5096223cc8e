"""The `pagejax` binary: picks the command, parses its flags, and reports bad input without a traceback."""

import importlib
import logging
import sys
import textwrap
from types import ModuleType
from typing import NamedTuple, NoReturn

from absl import flags

from pagejax import __version__


class _Command(NamedTuple):
    module: str
    purpose: str


_COMMANDS = {
    "generate": _Command("generate", "answer prompts from the command line or a file"),
    "serve": _Command("serve", "start an OpenAI-compatible server"),
    "bench": _Command("bench.command", "load an OpenAI-compatible server and report its latencies"),
    "simulate": _Command("simulate.command", "replay a workload through the scheduler, without a model"),
    "convert": _Command("convert", "write a model as an Orbax folder"),
    "doctor": _Command("doctor", "show devices and versions, and check each attention backend"),
}


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command == "--version":
        print(f"pagejax {__version__}")
        return
    if command in ("--help", "-h", "help"):
        listing = "\n".join(f"  {name:<10}{each.purpose}" for name, each in _COMMANDS.items())
        print(f"Usage: pagejax COMMAND [flags]\n\n{listing}\n\n`pagejax COMMAND --help` lists its flags.")
        return
    if command not in _COMMANDS:
        _fail(f"Unknown command {command!r}. The commands are {', '.join(_COMMANDS)}.", status=2)
    module = importlib.import_module(f"pagejax.runtime.cli.{_COMMANDS[command].module}")
    flag_values = flags.FlagValues()  # its own, so that importing pagejax never touches absl's global ones
    module.define_flags(flag_values)
    _log_to_stderr()
    try:
        arguments = _normalised(arguments, flag_values)
        if {"--help", "-h"} & set(arguments):
            print(_help(module, flag_values))
        else:
            module.run(flag_values, flag_values(["pagejax", *arguments])[1:])
    except flags.Error as error:
        _fail(f"{error}\n`pagejax {command} --help` lists the flags.", status=2)
    except BrokenPipeError:
        sys.exit(141)
    except (ValueError, OSError, RuntimeError) as error:  # the last is JAX's: no device, or a full one
        _fail(str(error), status=1)
    except KeyboardInterrupt:
        _fail("Interrupted.", status=130)


def _normalised(arguments: list[str], flag_values: flags.FlagValues) -> list[str]:
    """Expands flag files and rewrites `--block-size` and `--no-some-flag` as absl spells them."""
    result: list[str] = []
    remaining = iter(flag_values.read_flags_from_files(arguments, force_gnu=True))
    for argument in remaining:
        if argument == "--":
            return [*result, argument, *remaining]
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            name = name.replace("-", "_")
            if name.startswith("no_") and name not in flag_values:
                name = "no" + name[3:]
            takes_next = not equals and name in flag_values and not flag_values[name].boolean
            if takes_next and (following := next(remaining, None)) is not None:  # it may look like a flag
                equals, value = "=", following
            argument = f"--{name}{equals}{value}"
        result.append(argument)
    return result


def _help(module: ModuleType, flag_values: flags.FlagValues) -> str:
    lines = [(module.__doc__ or "").strip(), "", "Flags (dashes work too; --flagfile=FILE reads more):"]
    for name in flag_values:
        flag = flag_values[name]
        if name == flag.name and not flag.help.startswith("Alias for"):
            default = "" if flag.default in (None, [], "") else f" [{flag.default}]"
            lead = f"  --{'[no]' * flag.boolean}{name} ".ljust(34)
            lines.append(
                textwrap.fill(flag.help + default, 110, initial_indent=lead, subsequent_indent=" " * 34)
            )
    return "\n".join(lines)


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("pagejax")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _fail(message: str, status: int) -> NoReturn:
    print(f"pagejax: {message}", file=sys.stderr)
    sys.exit(status)
