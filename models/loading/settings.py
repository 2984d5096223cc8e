"""What a checkpoint's JSON files say beyond the decoder: its dtype, its end tokens and how it samples."""

from pathlib import Path
from typing import Any

from pagejax.models.config import Fields, read_json

GENERATION_FILE = "generation_config.json"
_DTYPES = {
    **dict.fromkeys(("float32", "float", "float64", "double"), "float32"),
    **dict.fromkeys(("float16", "half"), "float16"),
    "bfloat16": "bfloat16",
}
# Before there was a generation_config.json, these stood in config.json, often with these, their defaults.
_OLD_GENERATION_DEFAULTS = {
    **{"do_sample": False, "temperature": 1, "top_k": 50, "top_p": 1, "typical_p": 1, "num_beams": 1},
    **{"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_length": 0, "max_new_tokens": None},
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "forced_bos_token_id", "forced_eos_token_id")),
}


def read_generation_config(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    if (folder / GENERATION_FILE).exists():
        return read_json(folder / GENERATION_FILE)
    defaults = _OLD_GENERATION_DEFAULTS.items()
    return {name: config[name] for name, default in defaults if config.get(name) not in (None, default)}


def stated_dtype(config: dict[str, Any]) -> str | None:
    for fields in (Fields(config), Fields(Fields(config).section("text_config"))):
        for name in ("dtype", "torch_dtype"):
            if (stated := fields.get(name)) and stated != "auto":
                if (dtype := _DTYPES.get(str(stated).removeprefix("torch."))) is None:
                    raise fields.invalid(name, "one of float32, bfloat16, float16")
                return dtype
    return None


def eos_token_ids(generation_config: dict[str, Any], config: dict[str, Any]) -> tuple[int, ...]:
    """Those of the first place that has any. A negative id, which some write for "none", is left out."""
    nested = Fields(config).section("text_config")
    for file, values in (
        (GENERATION_FILE, generation_config),
        ("config.json", config),
        ("config.json", nested),
    ):
        if (value := values.get("eos_token_id")) is not None:
            ids = value if isinstance(value, list) else [value]
            if not all(type(token) in (int, float) and token % 1 == 0 for token in ids):
                raise ValueError(f"In {file}, eos_token_id is {value!r}, but must be an id or a list of ids.")
            return tuple(int(token) for token in ids if token >= 0)
    return ()
