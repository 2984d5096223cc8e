"""Reads the prompts of `pagejax generate`: one per line, as plain text or as JSON."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from pagejax.runtime.values.sampling_params import SamplingParams

PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages")
PLACEMENT_KEYS = ("priority", "deadline", "dp_rank", "dp_relax", "cache_salt")
SAMPLING_KEYS = tuple(field.name for field in dataclasses.fields(SamplingParams))


@dataclasses.dataclass(frozen=True)
class PromptRecord:
    where: str  # for error messages
    fields: dict[str, Any]  # one of PROMPT_KEYS, and any of `id`, PLACEMENT_KEYS and SAMPLING_KEYS


def read_prompt_file(path: str) -> list[PromptRecord]:
    """`-` is standard input. The file is JSONL if its name says so or its first line starts as an object."""
    data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {number}: this is not UTF-8. Save the file as UTF-8.") from None
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    numbered = [(f"{path}, line {number}", line) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        raise ValueError(f"{path} holds no prompts.")
    suffix = Path(path).suffix.lower()
    if suffix in (".jsonl", ".json", ".ndjson") or (suffix != ".txt" and numbered[0][1].lstrip()[0] == "{"):
        return [PromptRecord(where, _parse(where, line)) for where, line in numbered]
    return [PromptRecord(where, {"prompt": line}) for where, line in numbered]


def _parse(where: str, line: str) -> dict[str, Any]:
    try:
        value = json.loads(line.lstrip("\ufeff"))  # joined files bring their byte-order marks along
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(f"{where}: not JSON ({cause}). Write one JSON object per line.") from None
    if not isinstance(value, str | dict):
        raise ValueError(f'{where}: expected one object per line, such as {{"prompt": "Hello"}}.')
    given = {"prompt": value} if isinstance(value, str) else value
    # A null stands for the default, but for max_tokens it means no limit.
    fields = {key: each for key, each in given.items() if each is not None or key == "max_tokens"}
    if sum(key in fields for key in PROMPT_KEYS) != 1:
        raise ValueError(f"{where}: give exactly one of {', '.join(PROMPT_KEYS)}; found {', '.join(fields)}.")
    if unknown := sorted(fields.keys() - {"id", *PROMPT_KEYS, *PLACEMENT_KEYS, *SAMPLING_KEYS}):
        raise ValueError(
            f"{where}: unknown field {', '.join(unknown)}. Beside the prompt, a line may hold id, "
            f"{', '.join(PLACEMENT_KEYS)} and the fields of SamplingParams."
        )
    return fields
