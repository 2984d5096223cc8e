"""Flags whose value is JSON or several words, and those of vLLM that change nothing here."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from absl import flags

from pagejax.runtime.cli.files import unique_keys
from pagejax.runtime.values.vllm_settings import Already

HIDDEN = "Alias for"  # how absl starts the help of a flag that --help leaves out


class _Parser(flags.ArgumentParser):  # type: ignore[type-arg]
    def __init__(self, parse: Callable[[str], Any]) -> None:
        self._parse = parse

    def parse(self, argument: Any) -> Any:
        return self._parse(argument) if isinstance(argument, str) else argument


class JsonFlag(flags.Flag):  # type: ignore[type-arg]
    """An object. `--name.key=value` sets one of its keys."""

    def __init__(self, name: str, help_text: str) -> None:
        super().__init__(_Parser(_as_object), flags.ArgumentSerializer(), name, None, help_text)

    def set_key(self, path: list[str], text: str) -> None:
        target = self.value = self.value or {}
        for key in path[:-1]:
            if not isinstance(target.get(key), dict):
                target[key] = {}
            target = target[key]
        try:
            target[path[-1]] = json.loads(text)
        except ValueError:
            target[path[-1]] = text
        self.present += 1


class WordsFlag(flags.Flag):  # type: ignore[type-arg]
    """A list. Words that follow its value are further values, as in vLLM."""

    def __init__(self, name: str, help_text: str, split: Callable[[str], list[str]]) -> None:
        super().__init__(_Parser(split), flags.ArgumentSerializer(), name, None, help_text)


def own_name(flag: flags.Flag) -> str:  # type: ignore[type-arg]
    """Only its help says which flag an alias stands for."""
    alias = re.fullmatch(rf"{HIDDEN} --(\w+)\.", flag.help)
    return alias[1] if alias else flag.name


def as_words(text: str) -> list[str]:
    """Separated by commas, or a JSON array."""
    if not text.lstrip().startswith("["):
        return list(flags.ListParser().parse(text))
    if not all(isinstance(word, str) for word in json.loads(text)):
        raise ValueError("give a JSON array of strings")
    return list(json.loads(text))


def _as_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=unique_keys)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"this is no JSON, which a shell needs in ' quotes: {error}") from None
    if not isinstance(value, dict):
        raise ValueError('give a JSON object, such as {"key": 1}')
    return value


def define(flag_values: flags.FlagValues, name: str, kind: type, default: Any, help_text: str) -> None:
    if kind is dict:
        flag_values[name] = JsonFlag(name, help_text)
        return
    if kind is list:
        flag_values[name] = WordsFlag(name, help_text, as_words)
        return
    definers: dict[type, Any] = {
        str: flags.DEFINE_string,
        int: flags.DEFINE_integer,
        float: flags.DEFINE_float,
    }
    definers.get(kind, flags.DEFINE_bool)(name, default, help_text, flag_values=flag_values)


def define_accepted(flag_values: flags.FlagValues, settings: Mapping[str, Already]) -> None:
    for name, setting in settings.items():
        define(flag_values, name, setting.kind, None, f"{HIDDEN} what pagejax does anyway.")
