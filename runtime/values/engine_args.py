"""`EngineArgs`, as scripts that were written for vLLM hold the engine's options."""

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING, Any, Self

from pagejax.runtime.values.options import EngineOptions
from pagejax.runtime.values.vllm_settings import ENGINE_ALREADY


def _settings() -> dict[str, tuple[type, Any, str]]:
    """By name: the kind, the default and the help."""
    fields = dataclasses.fields(EngineOptions)
    own = {each.name: (each.metadata["kind"], each.default, each.metadata["help"]) for each in fields}
    aliases = {
        alias: (each.metadata["kind"], None, f"Another name for {each.name}.")
        for each in fields
        for alias in each.metadata["aliases"]
    }
    accepted = {
        name: (each.kind, None, f"Changes nothing: {each.reason}.") for name, each in ENGINE_ALREADY.items()
    }
    return own | aliases | accepted


if TYPE_CHECKING:
    _Fields = argparse.Namespace
else:
    _Fields = dataclasses.make_dataclass(
        "_Fields", [(name, Any, default) for name, (_, default, _) in _settings().items()]
    )


class EngineArgs(_Fields):
    """A dataclass with a field for each keyword of `LLM`. They are checked when an engine starts.

    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(parser.parse_args()))
    """

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        group = parser.add_argument_group("Engine options")
        for name, (kind, default, text) in _settings().items():
            spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
            parse = str if name == "max_model_len" else json.loads if kind is dict else kind
            how: dict[str, Any] = (
                {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": parse}
            )
            how = {"nargs": "+"} if kind is list else how
            group.add_argument(*spellings, default=default, help=text, **how)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**{name: getattr(args, name) for name in _settings() if hasattr(args, name)})
