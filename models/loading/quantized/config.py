"""Finds a checkpoint's quantization_config, and the format that it names."""

from pathlib import Path
from typing import Any

from pagejax.models.config import Fields, read_json
from pagejax.models.loading.quantized import awq, compressed_tensors, fp8, gptq, mxfp4
from pagejax.models.loading.quantized.format import Format, Settings
from pagejax.models.loading.safetensors_files import GPTQ_FILE

_READERS = {
    "compressed-tensors": compressed_tensors.read_format,
    "fp8": fp8.read_format,
    "awq": awq.read_format,
    "gptq": gptq.read_format,
    "mxfp4": mxfp4.read_format,
}
METHODS = tuple(_READERS)
# Where tools keep their settings outside config.json, with the method that each file implies.
_SIDE_FILES = {GPTQ_FILE: "gptq", "quant_config.json": "awq"}
MODELOPT_FILE = "hf_quant_config.json"


def find_format(config: dict[str, Any], folder: Path | None = None) -> Format | None:
    """None for floats. Refuses any scheme that is not read. Side files in `folder` complete the config."""
    settings = _in_config(config)
    for name, implied in side_files(config).items():
        if folder and (folder / name).exists():
            side = Settings(read_json(folder / name), name)
            place = f"{settings.place} or {name}" if settings else name
            settings = Settings({"quant_method": implied, **side.values, **(settings or side).values}, place)
            break
    if settings is None:
        return None
    if (method := _method(settings)) is None:
        raise settings.invalid("quant_method", f"one of {', '.join(_READERS)}")
    if method not in _READERS:
        raise _not_read(settings.place, method)
    return _READERS[method](settings)


def side_files(config: dict[str, Any]) -> dict[str, str]:
    """The files that may say more than config.json, and the method that each implies."""
    if (settings := _in_config(config)) is None or (method := _method(settings)) is None:
        return _SIDE_FILES
    # transformers' copy lacks what its class did not know, at times the version of GPTQ's zero points.
    return {GPTQ_FILE: method} if method == "gptq" and not settings.get("checkpoint_format") else {}


def refuse_modelopt(folder: Path) -> None:
    """Its config.json need not say that the weights are quantised."""
    if (folder / MODELOPT_FILE).exists():
        settings = Settings(read_json(folder / MODELOPT_FILE), MODELOPT_FILE).inner("quantization")
        if algorithm := settings.get("quant_algo"):
            raise _not_read(MODELOPT_FILE, f"modelopt ({algorithm})")


def _not_read(place: str, method: str) -> ValueError:
    return ValueError(
        f"According to {place}, the weights are quantised by {method}, which pagejax does not read. "
        f"It reads {', '.join(_READERS)}. Use a release in one of those, or in floats."
    )


def _in_config(config: dict[str, Any]) -> Settings | None:
    for prefix, values in (("", config), ("text_config.", Fields(config).section("text_config"))):
        for name, implied in (("quantization_config", None), ("compression_config", "compressed-tensors")):
            if section := Fields(values).section(name):
                implied = "MLX" if values.get("quantization") == section else implied
                return Settings({"quant_method": implied, **section}, f"config.json's {prefix}{name}")
        if own := values.get("quantization"):
            method = "MLX" if isinstance(own, dict) and "bits" in own else "an unknown tool"
            return Settings({"quant_method": method}, f"config.json's {prefix}quantization")
    return None


def _method(settings: Settings) -> str | None:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # older than the field quant_method
        return "bitsandbytes"
    if (method := settings.get("quant_method")) is None:
        return None
    known = str(method).lower().replace("_", "-")
    return known if known in _READERS else str(method)
