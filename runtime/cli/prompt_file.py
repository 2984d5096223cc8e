"""Reads the prompts of `pagejax generate`: lines of plain text, or JSON."""

import dataclasses
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pagejax.runtime.cli.files import name_of, read_lines, unique_keys
from pagejax.runtime.values.sampling_params import SamplingParams

PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages")
PLACEMENT_KEYS = ("priority", "deadline", "dp_rank", "dp_relax", "cache_salt", "tenant")
SAMPLING_KEYS = tuple(
    field.name for field in dataclasses.fields(SamplingParams) if field.name != "output_kind"
)

_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_OTHER_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".yaml", ".yml", ".toml", ".xml")
# An object or an array, but neither "[INST] Hello" nor "[1] Hello".
_JSON_START = re.compile(r'\s*(\{|\[\s*(["{]|\[\s*[\d{]|[\d\s,]*\][ \t]*(\n|\Z)))')
# A record, a line of a pretty-printed one, an array of texts, or the bracket that opens an array.
_JSON_LINE = re.compile(rf'\s*((\[?\s*\{{.*)?"({"|".join(PROMPT_KEYS)})"\s*:|\[\s*(".*"\s*\]\s*)?$)')
_COLUMN_NAMES = {"prompt", "question", "instruction", "query", "input", "text", "content", "message"}
_IDENTIFIERS = re.compile(r'[,;\t]?"?[A-Za-z_]\w*"?([,;\t]"?[A-Za-z_]\w*"?)+', re.ASCII)
_MAX_TITLE_LINES = 4
_SPACE = re.compile(r"\s*")
_WAYS_OUT = 'Give JSON Lines such as {"prompt": "Hello"}, or a .txt file, of which each line is a prompt.'


@dataclasses.dataclass(frozen=True)
class PromptRecord:
    where: str  # for error messages
    fields: dict[str, Any]  # one of PROMPT_KEYS, and any of `id`, `lora_path` and the other keys above


def read_prompt_file(path: str) -> list[PromptRecord]:
    """`-` is standard input. The file's name tells its format, and failing that its content does."""
    suffix = Path(path).suffix.lower()
    if suffix in _OTHER_SUFFIXES:
        raise ValueError(f"{path}: prompts are not read from {suffix[1:].upper()}. {_WAYS_OUT}")
    lines, path = read_lines(path), name_of(path)
    text = "\n".join(lines)
    if suffix in _JSON_SUFFIXES or (suffix != ".txt" and _JSON_START.match(text)):
        records = [PromptRecord(where, _fields(where, value)) for where, value in _json_values(path, text)]
    else:
        numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
        records = [PromptRecord(f"{path}, line {number}", {"prompt": line}) for number, line in numbered]
        if records and suffix != ".txt":
            _check_plain(records)
    if not records:
        raise ValueError(f"{path} holds no prompts.")
    return records


def _check_plain(records: list[PromptRecord]) -> None:
    for record in records[:-1][:_MAX_TITLE_LINES]:
        if _is_header(record.fields["prompt"], is_first=record is records[0]):
            raise ValueError(f"{record.where}: this looks like the header of a CSV table. {_WAYS_OUT}")
    for record in records:
        if _JSON_LINE.match(record.fields["prompt"]):
            raise ValueError(f"{record.where}: this is JSON, but the first line is text. {_WAYS_OUT}")


def _is_header(line: str, is_first: bool) -> bool:
    """Identifiers, or short names with a usual one among them. Below line 1, a single word is a prompt."""
    names = [cell.strip(' "').lower().removesuffix("s") for cell in re.split("[,;\t|]", line)]
    are_names = all(len(name.split()) <= 2 and not name.endswith((".", "?", "!")) for name in names)
    is_table = (are_names and bool(_COLUMN_NAMES.intersection(names))) or "prompt" in names
    return (is_table or bool(_IDENTIFIERS.fullmatch(line))) if is_first else is_table and len(names) > 1


def _json_values(path: str, text: str) -> Iterator[tuple[str, Any]]:
    """The values of JSON Lines, which may be pretty-printed, or the items of one array."""
    decoder = json.JSONDecoder(object_pairs_hook=unique_keys)
    start = first = _skip_space(text, 0)
    number = text.count("\n", 0, start) + 1
    while start < len(text):
        where = f"{path}, line {number}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, " * (error.lineno != number) + f"column {error.colno}"
            raise ValueError(f"{where}: not JSON ({error.msg}: {place}). {_WAYS_OUT}") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where}: {error}") from None
        end = _skip_space(text, end)
        if isinstance(value, list) and (start, end) == (first, len(text)):
            yield from ((f"{path}, item {index}", item) for index, item in enumerate(value, 1))
        else:
            yield where, value
        start, number = end, number + text.count("\n", start, end)


def _skip_space(text: str, start: int) -> int:
    match = _SPACE.match(text, start)
    return match.end() if match else start


def _fields(where: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, str | dict):
        raise ValueError(f'{where}: expected one object for each prompt, such as {{"prompt": "Hello"}}.')
    given = {"prompt": value} if isinstance(value, str) else value
    # A null stands for the default, but for max_tokens it means no limit.
    fields = {key: each for key, each in given.items() if each is not None or key == "max_tokens"}
    if sum(key in fields for key in PROMPT_KEYS) != 1:
        raise ValueError(f"{where}: give exactly one of {', '.join(PROMPT_KEYS)}; found {', '.join(fields)}.")
    if unknown := sorted(fields.keys() - {"id", "lora_path", *PROMPT_KEYS, *PLACEMENT_KEYS, *SAMPLING_KEYS}):
        raise ValueError(
            f"{where}: unknown field {', '.join(unknown)}. Beside the prompt, a line may hold id, lora_path, "
            f"{', '.join(PLACEMENT_KEYS)} and the fields of SamplingParams."
        )
    return {key: each if key == "id" else _whole(each) for key, each in fields.items()}


def _whole(value: Any) -> Any:
    """pandas writes 12 as 12.0 where a column has gaps."""
    if isinstance(value, list):
        return [each if isinstance(each, list) else _whole(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
