"""Reads the YAML file of `--config`, in which vLLM's users keep their flags. No message shows a value."""

import json
import re
from typing import Any, NamedTuple

import yaml
from absl import flags

from pagejax.runtime.cli.files import read_lines, unique_keys


class Setting(NamedTuple):
    name: str
    values: list[str]  # several for a list
    where: str


class _Loader(yaml.SafeLoader):
    """Reads a nested value as its writer would read the same in JSON."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        try:
            unique_keys([(str(key.value), value) for key, value in node.value])
        except ValueError as error:
            raise flags.Error(f"{self.name}, line {node.start_mark.line + 1}: {error}") from None
        return super().construct_mapping(node, deep)


# To PyYAML, 1e6 is text and 2025-01-31 is a date.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_config(path: str) -> list[Setting]:
    """A plain value stays the text that it was written as: a key of 0123 is not the number 83."""
    try:
        loader = _Loader("\n".join(read_lines(path)))
        loader.name = path
        root = loader.get_single_node()
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise flags.Error(f"{path}: write one setting on each line, as `name: value`.")
        settings = []
        for key, node in root.value:
            name = str(key.value).replace("-", "_").lstrip("_")
            nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
            values = [_text(loader, name, each) for each in nodes if _is_set(name, each)]
            settings.append(Setting(name, values, f"{path}, line {key.start_mark.line + 1}"))
        return settings
    except OSError as error:
        raise flags.Error(f"Cannot read the config file {path}: {error.strerror}.") from None
    except (yaml.YAMLError, TypeError, RecursionError) as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise flags.Error(
            f"{path}{line}: this is not valid YAML. Check its indents, tabs and quotes."
        ) from None


def _is_set(name: str, node: yaml.Node) -> bool:
    """An empty key is usually a secret that failed to load, and is refused later."""
    return name == "api_key" or not node.tag.endswith(":null")


def _text(loader: yaml.SafeLoader, name: str, node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    if name == "api_key":
        raise TypeError(name)
    return json.dumps(loader.construct_document(node))
