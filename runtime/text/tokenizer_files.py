"""Reads a tokenizer's files with transformers, after supplying what it misses in them."""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any

_VOCABULARIES = ("tokenizer.json", "tekken.json", "*.model*", "vocab*")
_SETTINGS = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_JSON_FILES = (
    "config.json",
    "tokenizer.json",
    "vocab.json",
    _SETTINGS,
    "special_tokens_map.json",
    "added_tokens.json",
)

# The first tekken.json files, such as Mistral Nemo's, do not list their special tokens.
_TEKKEN_SPECIAL_TOKENS = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]
    [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT]
    [/SYSTEM_PROMPT] [TOOL_CONTENT]
"""
# LlamaTokenizer, which converted models name, would ignore the file. Its regex needs no fix and no warning.
_TEKKEN_SETTINGS = {"tokenizer_class": "PreTrainedTokenizerFast", "fix_mistral_regex": False}


def load_pretrained(name_or_folder: str | Path) -> Any:
    """A transformers tokenizer that has a `backend_tokenizer`. Raises whatever the libraries raise."""
    folder = Path(name_or_folder)
    if not folder.is_dir():
        return _load(name_or_folder)
    _check_has_vocabulary(folder)
    try:
        return _load_folder(folder)
    except Exception:
        for name in _JSON_FILES:  # the libraries do not say which file is damaged
            if (folder / name).is_file():
                _read_json(folder / name)
        raise


def _load_folder(folder: Path) -> Any:
    if not (rewritten := _rewritten_files(folder)):
        return _load(folder)
    with tempfile.TemporaryDirectory() as name:  # the user's folder is never changed
        view = Path(name)
        for path in folder.iterdir():
            if path.name not in rewritten:
                (view / path.name).symlink_to(path.absolute())
        for file_name, text in rewritten.items():
            (view / file_name).write_text(text, encoding="utf-8")
        return _load(view)


def _check_has_vocabulary(folder: Path) -> None:
    """Without these files, transformers would make up a tokenizer of a few tokens, or one without merges."""
    names = {path.name for pattern in _VOCABULARIES for path in folder.glob(pattern) if path.is_file()}
    if not names:
        raise ValueError(
            "it holds no tokenizer: no tokenizer.json, tokenizer.model, tekken.json or vocab.json."
        )
    if names == {"vocab.json"} and not (folder / "merges.txt").is_file():
        raise ValueError("its vocab.json needs merges.txt.")


def _rewritten_files(folder: Path) -> dict[str, str]:
    """By name, the files that transformers should read in place of the folder's own."""
    present = [folder / name for name in _JSON_FILES if (folder / name).is_file()]
    changed = {path.name: _read_json(path) for path in present if not _starts_plainly(path)}
    settings = _read_json(folder / _SETTINGS) if folder / _SETTINGS in present else {}
    missing: dict[str, Any] = {}
    if not (folder / "tokenizer.json").is_file():
        if (folder / "tekken.json").is_file():
            tokens = [{"rank": i, "token_str": text} for i, text in enumerate(_TEKKEN_SPECIAL_TOKENS.split())]
            tekken = _read_json(folder / "tekken.json")
            changed["tekken.json"] = tekken | {"special_tokens": tekken.get("special_tokens") or tokens}
            missing |= {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
            changed[_SETTINGS] = settings = settings | _TEKKEN_SETTINGS
        elif (folder / "tokenizer.model").is_file():
            missing["add_bos_token"] = True  # as Llama, Mistral and Gemma were trained
    if not settings.get("chat_template") and (folder / "chat_template.json").is_file():
        settings = {name: value for name, value in settings.items() if name != "chat_template"}
        missing["chat_template"] = _read_json(folder / "chat_template.json").get("chat_template")
    if missing.keys() - settings.keys():
        changed[_SETTINGS] = missing | settings
    texts = {name: json.dumps(value) for name, value in changed.items()}
    if (folder / _TEMPLATE).is_file() and (template := _read_text(folder / _TEMPLATE)).startswith("\ufeff"):
        texts[_TEMPLATE] = template[1:]  # or the mark would start every prompt
    return texts


def _starts_plainly(path: Path) -> bool:
    """transformers reads only UTF-8 without a byte-order mark, and editors on Windows save otherwise."""
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) == "utf-8"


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
        return path.read_text(encoding="utf-8")
    except UnicodeError as error:
        raise ValueError(f"{path.name} is not UTF-8: {error}") from None


def _load(name_or_folder: str | Path) -> Any:
    # Where mistral-common is installed, transformers would choose it, and it has no backend tokenizer.
    return _auto_tokenizer().from_pretrained(
        str(name_or_folder), trust_remote_code=False, mistral_format=False
    )


def _auto_tokenizer() -> Any:
    """Imports transformers, which is slow, without its advice that models need torch: ours do not."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        from transformers import AutoTokenizer
    finally:
        logger.removeFilter(is_relevant)
    return AutoTokenizer
