"""Parses a command's arguments, from the command line, from flag files and from a YAML config.

A line of a flag file is one flag. What could be read in two ways is refused by its line, and no message
repeats a line, which may hold an API key.
"""

import difflib
import logging
import os
import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from absl import flags

from pagejax.runtime.cli.files import read_lines
from pagejax.runtime.cli.flag_kinds import HIDDEN, JsonFlag, WordsFlag, own_name
from pagejax.runtime.values.vllm_settings import advice

_logger = logging.getLogger(__name__)

_FREE_TEXT = ("prompt", "stop", "extra_body", "chat_template")  # their values may hold anything, a # too
_FLAG = re.compile(r"--?([A-Za-z][\w-]*)(.*)", re.DOTALL)
_QUOTED = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|\u201c([^\u201d]*)\u201d)(?:\s+(?:\\|#.*|//.*))?""")
_TRAILER = re.compile(r"\s+(\\|(#|//)(\s.*)?)$")  # a comment, or a shell's line continuation
_VARIABLE = re.compile(r'"?(\$[A-Z_][A-Z0-9_]*|\$\{.+\}|\$\(.+\))"?(\s.*)?')


class _Argument(NamedTuple):
    text: str
    where: str = ""  # the flag file and its line

    def refuse(self, cause: str) -> flags.Error:
        return flags.Error(f"{self.where}: {cause}" if self.where else cause[0].upper() + cause[1:])


def parse(arguments: list[str], flag_values: flags.FlagValues) -> list[str] | None:
    """Sets the flags, and returns the positional arguments, or None if help is asked for."""
    flags.DEFINE_multi_string("flagfile", None, "Read more flags, one a line", flag_values=flag_values)
    parser = _Parser(flag_values)
    parser.read(map(_Argument, arguments))
    if "config" in flag_values and (path := flag_values["config"].value) is not None:
        parser.read_config(os.path.expanduser(path))
    parser.settle_words()
    if any(name in ("help", "h") for name, _ in parser.unknown):
        return None
    for name, argument in parser.unknown:
        if name not in parser.tolerated:
            if "enforce_eager" in flag_values and (text := advice(name) or advice(name.removeprefix("no"))):
                raise argument.refuse(f"pagejax lacks vLLM's flag --{name}. {text}")
            close = difflib.get_close_matches(name, list(flag_values), n=1)
            shown = re.sub("(?<=key).{2,}", "...", name, flags=re.IGNORECASE)  # a key whose = is missing
            hint = f" Did you mean --{close[0]}?" if close else ""
            raise argument.refuse(f"unknown flag --{shown}.{hint}")
    flag_values(["pagejax"])  # checks the bounds
    return parser.positional


def format_help(summary: str, flag_values: flags.FlagValues) -> str:
    lines = [summary.strip(), "", "Flags (dashes work too):"]
    for name in flag_values:
        flag = flag_values[name]
        if name == flag.name and not flag.help.startswith(HIDDEN):
            default = "" if flag.default in (None, [], "") else f" [{flag.default}]"
            lead = f"  --{'[no]' * flag.boolean}{name} ".ljust(34)
            lines.append(
                textwrap.fill(flag.help + default, 110, initial_indent=lead, subsequent_indent=" " * 34)
            )
    return "\n".join(lines)


def quoted(argument: str, flag_values: flags.FlagValues) -> str:
    """A stray argument as a message may show it: a key with a space in it leaves one behind."""
    is_secret = "api_key" in flag_values and (flag_values["api_key"].present or "key" in argument.lower())
    return "(not shown, since it may be a key)" if is_secret else repr(argument)


class _Parser:
    def __init__(self, flag_values: flags.FlagValues) -> None:
        self.positional: list[str] = []
        self.unknown: list[tuple[str, _Argument]] = []
        self.tolerated: set[str] = set()  # by absl's --undefok
        self._flags = flag_values
        self._open_files: list[str] = []
        self._keys: dict[str, str] = {}  # by flag file
        self._flags_have_ended = False
        self._open_list: str | None = None  # the flag to which a word would now be added
        self._words: list[tuple[Any, str]] = []  # each with the value that it belongs to

    def read(self, arguments: Iterable[_Argument]) -> None:
        remaining = iter(arguments)
        for argument in remaining:
            open_list, self._open_list = self._open_list, None
            text = re.sub(r"^-O=?(?=\d$)", "--optimization_level=", argument.text)
            if text == "--" and not self._flags_have_ended:
                self._flags_have_ended = True
            elif not self._flags_have_ended and (match := _FLAG.fullmatch(text)):
                self._read_flag(argument, self._spelled(match[1]), match[2], remaining)
            elif open_list and not argument.where:
                self._open_list = open_list
                self._words.append((self._flags[open_list].value, text))
            else:
                self._read_positional(argument)

    def settle_words(self) -> None:
        """In `--api_key KEY MODEL`, the last word is the model, if nothing else names one."""
        if self._words and not self.positional and not self._flags["model"].value:
            self.positional.append(self._words.pop()[1])
        for values, word in self._words:
            values.append(word)

    def read_config(self, path: str) -> None:
        """Sets the flags that the command line has not."""
        from pagejax.runtime.cli.config_file import read_config  # late, since YAML is slow to import

        given = {name for name in self._flags if self._flags[name].present}
        given |= {"model"} if self.positional else set()
        places: dict[str, str] = {}
        for name, values, where in read_config(path):
            argument, name = _Argument("", where), self._spelled(name)
            if not self._is_known(name) or name in ("config", "flagfile", "undefok"):
                self.unknown.append((name, argument))
                continue
            is_negated = name not in self._flags
            own = own_name(self._flags[name[2:] if is_negated else name])
            if own in places:
                raise argument.refuse(f"this would replace the setting of {places[own]}.")
            places[own] = where
            if own not in given and (values or own == "api_key"):
                self._set_from_config(argument, own, values, is_negated)

    def _set_from_config(self, argument: _Argument, name: str, values: list[str], is_negated: bool) -> None:
        flag = self._flags[name]
        if name == "api_key" and any(map(_VARIABLE.fullmatch, values)):
            raise argument.refuse("a config file expands no variables. Use $VLLM_API_KEY itself instead.")
        if isinstance(flag, WordsFlag) and len(values) != 1:
            flag.value = values or [""]
        elif len(values) > 1:
            raise argument.refuse(f"{name} takes one value.")
        elif flag.boolean:
            word = values[0].lower()
            self._set(argument, name, {"yes": "1", "on": "1", "no": "0", "off": "0"}.get(word, word))
            flag.value = flag.value != is_negated
        else:
            self._set(argument, name, values[0])

    def _read_positional(self, argument: _Argument) -> None:
        text = argument.text
        if argument.where:
            start = re.match(r"""(?:export )?\W*([\w-]+)["']?\s*[=:]""", text)  # as in YAML, JSON or .env
            is_setting = start and (self._is_known(start[1].lower()) or start[1].upper().endswith("API_KEY"))
            if is_setting or self._holds_flag(text):
                raise argument.refuse("write one flag on each line, as --name=value.")
            text = _unquoted(text) or _TRAILER.sub("", text)
        self.positional.append(text)

    def _read_flag(self, argument: _Argument, name: str, rest: str, remaining: Iterator[_Argument]) -> None:
        if not self._is_known(name):
            self.unknown.append((name, argument))
            return
        if rest.startswith(".") and name in self._flags and isinstance(flag := self._flags[name], JsonFlag):
            path, is_joined, text = rest[1:].partition("=")
            if not is_joined and (text := next(remaining, _Argument("--")).text).startswith("--"):
                raise argument.refuse(f"--{name}.{path} has no value.")
            flag.set_key(path.split("."), text)
            return
        if argument.where and _TRAILER.match(rest):
            rest = ""
        is_negated = name != "undefok" and name not in self._flags
        is_switch = is_negated or (name in self._flags and self._flags[name].boolean)
        if not rest and is_switch:
            self._set(argument, name[2:] if is_negated else name, str(not is_negated))
        elif is_negated:
            raise argument.refuse(f"--{name} takes no value. Write one flag on each line.")
        elif not rest:
            following = next(remaining, None)
            if following is None or (name not in _FREE_TEXT and self._holds_flag(following.text)):
                raise argument.refuse(f"--{name} has no value.")
            self._set(following, name, self._value(following, name, following.text))
            if name in self._flags and isinstance(self._flags[name], WordsFlag):
                self._open_list = name
        elif separator := re.match(r"=|\s+=\s*|\s+" if argument.where else "=", rest):
            value = rest[separator.end() :]
            has_words = len(_TRAILER.sub("", value).split()) > 1 and _unquoted(value) is None
            if separator[0].isspace() and has_words and name not in _FREE_TEXT:
                raise argument.refuse(f"--{name} takes one value. Quote it, or give each flag a line.")
            self._set(argument, name, self._value(argument, name, value))
        else:
            raise argument.refuse(f"write --{name}=value.")

    def _value(self, argument: _Argument, name: str, text: str) -> str:
        is_free = name in _FREE_TEXT
        if not argument.where:  # the shell has read it
            if not is_free and self._holds_flag(text):
                raise argument.refuse(f"the value of --{name} holds another flag. Give them apart.")
            return text
        if name == "api_key" and _VARIABLE.fullmatch(text.strip()):
            raise argument.refuse("a flag file expands no variables. If the key is so, put it in ' quotes.")
        if (value := _unquoted(text)) is not None:
            return value
        if name == "api_key" and re.search(r"\s(#|//|\\$)", text):
            raise argument.refuse("it is unclear where the key ends. Put it in quotes.")
        if not is_free:
            text = _TRAILER.sub("", text).strip()
        if self._holds_flag(text) or (not is_free and re.search(r"\s--[A-Za-z]", text)):
            raise argument.refuse(f"the value of --{name} holds another flag. Give each a line, or quote it.")
        if not is_free and text.startswith(('"', "'")):
            raise argument.refuse(f"the quotes must enclose the whole value of --{name}.")
        return text

    def _set(self, argument: _Argument, name: str, value: str) -> None:
        is_key_in_file = name == "api_key" and argument.where and self._open_files
        if is_key_in_file and self._keys.setdefault(self._open_files[-1], value) != value:
            raise argument.refuse("a second --api_key would replace the first. Keep one.")
        if name == "undefok":
            names = [self._spelled(each.strip()) for each in value.split(",")]
            self.tolerated |= {prefix + each for each in names for prefix in ("", "no")}
        elif name == "flagfile":
            self._read_file(argument, os.path.expanduser(value.strip()))
        else:
            try:
                self._flags[name].parse(value)
            except flags.Error as error:
                raise argument.refuse(str(error)) from None

    def _read_file(self, argument: _Argument, path: str) -> None:
        if not path or os.path.realpath(path) in self._open_files:
            cause = "it includes itself" if path else "it names no file"
            _logger.warning("--flagfile=%s adds no flags: %s.", path, cause)
            return
        try:
            lines = [line.strip() for line in read_lines(path)]
        except OSError as error:
            raise argument.refuse(f"cannot read the flag file {path}: {error.strerror}.") from None
        self._flags["flagfile"].parse(path)
        self._open_files.append(os.path.realpath(path))
        self.read(
            _Argument(line, f"{path}, line {number}")
            for number, line in enumerate(lines, 1)
            if line and not line.startswith(("#", "//"))
        )
        self._open_files.pop()

    def _spelled(self, name: str) -> str:
        """`block-size` and `no-some-flag` as absl spells them."""
        name = name.replace("-", "_")
        return "no" + name[3:] if name.startswith("no_") and name not in self._flags else name

    def _is_known(self, name: str) -> bool:
        name = self._spelled(name)
        is_negation = name.startswith("no") and name[2:] in self._flags and self._flags[name[2:]].boolean
        return name in self._flags or is_negation or name == "undefok"

    def _holds_flag(self, text: str) -> bool:
        """As a word, or glued on with its =, as when files without a last line end are joined."""
        found = re.findall(r"(?<!\S)--([\w-]+)|(?:--|\s[-\u2013\u2014])(?=(\w[\w-]*)=)", text)
        return any(self._is_known(word or glued) for word, glued in found)


def _unquoted(text: str) -> str | None:
    match = _QUOTED.fullmatch(text)
    return match and "".join(match.groups(""))
