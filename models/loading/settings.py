"""What a checkpoint's JSON files say beyond the decoder: its dtype, its end tokens and how it samples."""

from collections.abc import Mapping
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
    **{"do_sample": False, "top_k": 50, "max_length": 20},
    **dict.fromkeys(("temperature", "top_p", "typical_p", "num_beams", "num_return_sequences"), 1),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("max_new_tokens", "min_new_tokens", "max_time", "stop_strings", "token_healing")),
    **dict.fromkeys(("min_p", "top_h", "epsilon_cutoff", "eta_cutoff", "guidance_scale", "penalty_alpha")),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "exponential_decay_length_penalty")),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints")),
    **dict.fromkeys(("dola_layers", "watermarking_config")),
}


def read_generation_config(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    if (folder / GENERATION_FILE).exists():
        return read_json(folder / GENERATION_FILE)
    return {
        name: values[name]
        for values in (Fields(config).section("text_config"), config)
        for name, default in _OLD_GENERATION_DEFAULTS.items()
        if values.get(name) not in (None, default)
    }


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


def overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A field is replaced whole. The text model's own are found under `text_config` too."""
    if not isinstance(text := config.get("text_config"), dict):
        return config | dict(overrides)
    outer = {key: value for key, value in overrides.items() if key != "text_config"}
    inner = {key: value for key, value in outer.items() if key in text or key not in config}
    if not isinstance(own := overrides.get("text_config", {}), Mapping):
        raise ValueError("text_config in hf_overrides must be an object.")
    return config | outer | {"text_config": text | inner | dict(own)}
