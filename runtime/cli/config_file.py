"""Reads the YAML file of `--config`, in which vLLM's users keep their flags. No message shows a value."""

import json
from typing import NamedTuple

import yaml
from absl import flags

from pagejax.runtime.cli.files import read_lines


class Setting(NamedTuple):
    name: str
    values: list[str]  # several for a list
    where: str


def read_config(path: str) -> list[Setting]:
    """A plain value stays the text that it was written as: a key of 0123 is not the number 83."""
    try:
        loader = yaml.SafeLoader("\n".join(read_lines(path)))
        root = loader.get_single_node()
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise flags.Error(f"{path}: write one setting on each line, as `name: value`.")
        settings: dict[str, Setting] = {}
        for key, node in root.value:
            name, where = (
                str(key.value).replace("-", "_").lstrip("_"),
                f"{path}, line {key.start_mark.line + 1}",
            )
            if name in settings:
                raise flags.Error(f"{where}: this would replace the setting of {settings[name].where}.")
            nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
            settings[name] = Setting(
                name, [_text(loader, name, each) for each in nodes if _is_set(name, each)], where
            )
        return list(settings.values())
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
