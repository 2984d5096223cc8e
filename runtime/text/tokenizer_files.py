"""Reads a tokenizer's files with transformers, after supplying what it misses in them."""

import functools
import json
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pagejax.runtime.text.byte_level import TIKTOKEN_FILE, tiktoken_as_tokenizer_json

_JSON_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.json")  # the first that exists counts
_VOCABULARIES = (*_JSON_VOCABULARIES, "*.model*", "vocab*")
_SETTINGS = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_JSON_FILES = ("config.json", _SETTINGS, "special_tokens_map.json", "added_tokens.json")
# What transformers picks a tokenizer's class by. It would validate the rest as a model of its own.
_CONFIG_FIELDS = ("model_type", "model_name", "tokenizer_class", "transformers_version")

# The first tekken.json files, such as Mistral Nemo's, do not list their special tokens.
_TEKKEN_SPECIAL_TOKENS = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]
    [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT]
    [/SYSTEM_PROMPT] [TOOL_CONTENT]
"""
_TEKKEN_DEFAULTS = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
# The class that a model names, such as LlamaTokenizer, would ignore the file. Its regex needs no fix.
_AS_IT_IS = {"tokenizer_class": "PreTrainedTokenizerFast", "fix_mistral_regex": False}


def load_pretrained(name_or_folder: str | Path) -> Any:
    """A transformers tokenizer that has a `backend_tokenizer`. Raises whatever the libraries raise."""
    folder = Path(name_or_folder)
    if not folder.is_dir():
        return _loader()(str(name_or_folder))
    _check_has_vocabulary(folder)
    rewritten, load = _rewritten_files(folder), _loader()
    with tempfile.TemporaryDirectory(prefix="pagejax-tokenizer-") as view:  # the user's folder never changes
        for path in folder.iterdir():
            if path.name not in rewritten:
                Path(view, path.name).symlink_to(path.absolute())
        for name, text in rewritten.items():
            Path(view, name).write_text(text, encoding="utf-8")
        return load(view)


def has_vocabulary(folder: Path) -> bool:
    return bool(_vocabulary_files(folder))


def _vocabulary_files(folder: Path) -> set[str]:
    return {path.name for pattern in _VOCABULARIES for path in folder.glob(pattern) if path.is_file()}


def _check_has_vocabulary(folder: Path) -> None:
    """Without these files, transformers would make up a tokenizer of a few tokens, or one without merges."""
    if not (names := _vocabulary_files(folder)):
        raise ValueError(
            "it holds no tokenizer: no tokenizer.json, tokenizer.model, tekken.json or vocab.json."
        )
    if names == {"vocab.json"} and not (folder / "merges.txt").is_file():
        raise ValueError("its vocab.json needs merges.txt.")


def _rewritten_files(folder: Path) -> dict[str, str]:
    """By name, what transformers should read. It takes no byte-order mark, and names no damaged file."""
    names = {path.name for path in folder.iterdir() if path.is_file()}
    vocabulary = next((name for name in _JSON_VOCABULARIES if name in names), None)
    files = {name: _read_json(folder / name) for name in names & {*_JSON_FILES, vocabulary}}
    if config := files.get("config.json"):
        files["config.json"] = {key: config[key] for key in _CONFIG_FIELDS if type(config.get(key)) is str}
    settings, texts = files.get(_SETTINGS, {}), {}
    if vocabulary == "tekken.json":
        tokens = [{"rank": i, "token_str": text} for i, text in enumerate(_TEKKEN_SPECIAL_TOKENS.split())]
        files[vocabulary]["special_tokens"] = files[vocabulary].get("special_tokens") or tokens
        settings = _TEKKEN_DEFAULTS | settings | _AS_IT_IS
    elif vocabulary is None and TIKTOKEN_FILE in names:
        texts["tokenizer.json"] = tiktoken_as_tokenizer_json(folder / TIKTOKEN_FILE, settings)
        settings |= _AS_IT_IS
        del settings["auto_map"]
        files["config.json"] = {}  # transformers would warn of its model_type
    elif vocabulary != "tokenizer.json" and "tokenizer.model" in names:
        settings = {"add_bos_token": True} | settings  # as Llama, Mistral and Gemma were trained
    if not settings.get("chat_template") and "chat_template.json" in names:
        settings["chat_template"] = _read_json(folder / "chat_template.json").get("chat_template")
    texts |= {name: json.dumps(value) for name, value in (files | {_SETTINGS: settings}).items()}
    return texts | {_TEMPLATE: _read_text(folder / _TEMPLATE)} if _TEMPLATE in names else texts


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path.name} must hold a JSON object.")
    return value


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path.name} is not UTF-8: {error}") from None


def _loader() -> Callable[[str], Any]:
    """Imports transformers, which is slow, without its advice that models need torch: ours do not."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        from transformers import AutoTokenizer
    finally:
        logger.removeFilter(is_relevant)
    # Where mistral-common is installed, transformers would choose it, and it has no backend tokenizer.
    return functools.partial(AutoTokenizer.from_pretrained, trust_remote_code=False, mistral_format=False)
