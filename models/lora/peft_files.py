"""Adapters as the folders that peft reads and writes."""

import contextlib
import json
import os
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from pagejax.models.causal_lm import CausalLM
from pagejax.models.config import DecoderConfig
from pagejax.models.decoder import Decoder
from pagejax.models.families import FAMILIES
from pagejax.models.loading import staging
from pagejax.models.loading.safetensors_files import open_file
from pagejax.models.loading.stored_tensor import FLOAT_DTYPES
from pagejax.models.loading.tensor_names import TensorNames
from pagejax.models.lora.adapters import (
    ONLY_PROJECTIONS,
    Factors,
    Layers,
    Model,
    adaptable_layers,
    check_fit,
    layer_shapes,
    layers_of,
    on_host,
    placed,
    with_layers,
)
from pagejax.models.lora.peft_config import CONFIG_FILE, PeftConfig, config_of
from pagejax.models.saving import in_first_process, target_folder

WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")  # a raw state_dict has the adapter's name


def load_lora(model: Model, path: str | os.PathLike[str]) -> Model:
    """The model with the adapter of a PEFT folder or hub id, in place of any of its own."""
    return with_layers(model, placed(read_layers(model, path), model))


def save_lora(
    model: CausalLM,
    directory: str | os.PathLike[str],
    overwrite: bool = False,
    *,
    base_model: str | None = None,
) -> None:
    """Writes the model's adapter as a PEFT folder, whole or not at all. Every process must call it.

    `overwrite` replaces a folder that holds only an adapter. `base_model` is the name by which
    `AutoPeftModelForCausalLM` finds the model.
    """
    target, layers, shapes = target_folder(directory), on_host(layers_of(model)), layer_shapes(model)
    check_fit(layers, shapes)
    names, config, prefix = _naming(model)
    modules = {}
    for module in dict.fromkeys(names.stored_name(layer, config) for layer in layers):
        size_out = sum(shapes[layer][0] for layer in shapes if names.stored_name(layer, config) == module)
        parts = names.layers_in(module, size_out, config)
        given = [(rows, layers[layer]) for layer, rows in parts.items() if layer in layers]
        modules[prefix + module] = _joined(given, size_out)
    is_transposed = all(names.is_transposed(f"{module}.weight") for module in modules)
    settings = config_of(modules, base_model=base_model, is_transposed=is_transposed)
    tensors = {
        f"{_PREFIX}{module}.lora_{letter}.weight": np.ascontiguousarray(factor.T)
        for module, factors in modules.items()
        for letter, factor in (("A", factors.a), ("B", factors.b))
    }

    def write() -> None:
        staging.clear_abandoned(target.parent)
        _refuse_existing(target, overwrite)
        with staging.claimed(work := staging.work_folder(target, os.urandom(4)), target):
            save_file(tensors, work / "new" / WEIGHTS_FILE, metadata={"format": "pt"})
            (work / "new" / CONFIG_FILE).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
            staging.commit(work, target)

    try:
        in_first_process(write, target)
    except OSError as error:
        raise ValueError(f"Cannot write the adapter {target}: {error}.") from error


def read_layers(model: CausalLM, path: str | os.PathLike[str]) -> Layers:
    """The adapter of a PEFT folder or hub id as float32 NumPy arrays, checked against the model's shapes."""
    shapes, (names, config, _) = layer_shapes(model), _naming(model)
    settings = PeftConfig(_find(os.fspath(path), CONFIG_FILE))
    file = _find(os.fspath(path), WEIGHTS_FILE)
    layers: Layers = {}
    for module, (a, b) in _read_modules(file, names).items():
        factors = settings.factors(module, a, b)
        parts = names.layers_in(module, b.shape[1], config)
        if b.any() or parts.keys() <= shapes.keys():  # transformers has modules that no gradient reaches
            layers |= _split(factors, parts)
    if not layers:
        raise ValueError(f"{file} holds no lora_A and lora_B for this model's decoder.")
    check_fit(layers, shapes)
    return layers


def stamp_of(path: str) -> object:
    """Differs for another path, and once a local folder's files have changed."""
    files = [Path(path, name).expanduser() for name in (CONFIG_FILE, WEIGHTS_FILE)]
    stats = [file.stat() for file in files if os.path.isfile(file)]
    return path, [(each.st_ino, each.st_size, each.st_mtime_ns) for each in stats]


def _naming(model: CausalLM) -> tuple[TensorNames, DecoderConfig, str]:
    """The last is what transformers' class puts before the names of the decoder's modules."""
    adaptable_layers(model)
    assert isinstance(model, Decoder)
    family = next(family for family in FAMILIES if family.architecture == model.architecture)
    is_nested = family.architecture.endswith("ForConditionalGeneration")
    return family.tensor_names, model.config, family.tensor_names.prefix + "language_model." * is_nested


def _find(path: str, name: str) -> Path:
    folder = Path(path).expanduser()
    staging.restore_if_interrupted(folder)
    if path and folder.is_dir():
        if (folder / name).exists():
            return folder / name
        hint = "Give the folder that peft's save_pretrained wrote."
        if name == WEIGHTS_FILE and (folder / "adapter_model.bin").exists():
            hint = "Only safetensors are read: load adapter_model.bin with peft and save it again."
        raise ValueError(f"{folder} has no {name}. {hint}")
    if path.count("/") != 1 or path.startswith((".", "/", "~")) or folder.is_file():
        raise ValueError(f"There is no folder {path!r}. Give a PEFT folder, or a hub id such as owner/name.")

    import huggingface_hub

    with contextlib.suppress(OSError, ValueError):
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(path, name), str):
            return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(path, name))
    except Exception as error:  # the client lets its HTTP library's errors through, and those share no base
        raise ValueError(
            f"{path!r} is no local folder, and fetching its {name} from the Hugging Face hub failed: "
            f"{' '.join(str(error).split()[:60])}"
        ) from error


def _read_modules(file: Path, names: TensorNames) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """[in, rank] and [rank, out] by transformers' name. Text never meets those of a vision tower."""
    found: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in open_file(file, lambda name: names.is_used(name.removeprefix(_PREFIX))).items():
        match = _FACTOR.fullmatch(name.removeprefix(_PREFIX))
        if not match or len(tensor.shape) != 2 or 0 in tensor.shape or tensor.dtype not in FLOAT_DTYPES:
            what = "DoRA's magnitudes" if "lora_magnitude" in name else "no float matrix of plain LoRA"
            raise ValueError(f"In {file}, {name} is {what}, which pagejax cannot apply. {ONLY_PROJECTIONS}")
        values = found.setdefault(match[1], {})[match[2]] = tensor.whole().astype(np.float32).T
        if not np.isfinite(values).all():
            raise ValueError(f"In {file}, {name} holds NaN or infinity. Its training has diverged.")
    for module, pair in found.items():
        if len(pair) < 2:
            raise ValueError(f"{file} has only one of lora_A and lora_B for {module}.")
    return {module: (pair["A"], pair["B"]) for module, pair in found.items()}


def _split(factors: Factors, parts: dict[str, np.ndarray]) -> Layers:
    """Our layers within one of transformers' modules, each with the components that reach its outputs."""
    if len(parts) == 1 or not factors.b.any():
        return {layer: factors._replace(b=factors.b[:, rows]) for layer, rows in parts.items()}
    layers = {}
    for layer, rows in parts.items():
        if (used := factors.b[:, rows].any(axis=1)).any():
            own = factors._replace(a=factors.a[:, used], b=factors.b[used][:, rows])
            layers[layer] = own._replace(alpha=own.alpha * (factors.scale / own.scale))
    return layers


def _joined(parts: list[tuple[np.ndarray, Factors]], size_out: int) -> Factors:
    """One module's factors from those of our layers within it. Unless they share `a`, their ranks add up."""
    first = parts[0][1]
    blocks = [np.zeros((own.rank, size_out), np.float32) for _, own in parts]
    for block, (rows, own) in zip(blocks, parts, strict=True):
        block[:, rows] = own.b * (own.scale / first.scale)
    if all(np.array_equal(own.a, first.a) for _, own in parts):
        return first._replace(b=np.sum(blocks, axis=0))
    whole = first._replace(a=np.concatenate([own.a for _, own in parts], axis=1), b=np.concatenate(blocks))
    return whole._replace(alpha=whole.alpha * (first.scale / whole.scale))


def _refuse_existing(target: Path, overwrite: bool) -> None:
    if not target.exists() or not (held := set(os.listdir(target))):
        return
    if others := held - {CONFIG_FILE, WEIGHTS_FILE}:
        raise ValueError(f"{target} holds {min(others)}, which saving would delete. Choose another folder.")
    if not overwrite:
        raise ValueError(f"{target} already holds an adapter. Choose another folder, or set overwrite.")
