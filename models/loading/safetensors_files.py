"""Hugging Face's weights: one safetensors file, or shards and their index."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from pagejax.models.causal_lm import check_shapes
from pagejax.models.config import read_json
from pagejax.models.loading.loader import Loader
from pagejax.models.loading.quantized.stored_weight import StoredWeight
from pagejax.models.loading.stored_tensor import NUMPY_DTYPES, Index, StoredTensor, Tensors

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ENTRY_FILES = (SINGLE_FILE, INDEX_FILE)
GPTQ_FILE = "quantize_config.json"
_LOADED_AS = {"F64": "float32", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def safetensors_loader(folder: Path, tensors: Tensors, shapes: dict[str, tuple[int, ...]]) -> Loader:
    """Checks tensors, under the model's names, against its shapes now, and reads the values when called."""
    check_shapes(
        {name: tensor.shape for name, tensor in tensors.items()}, shapes, f"The checkpoint in {folder}"
    )
    packed = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, StoredWeight)}
    largest = max(tensors.keys() - packed.keys(), key=lambda name: (np.prod(shapes[name]), name))
    return Loader(
        lambda targets, seed: {name: tensors[name].load(target) for name, target in targets.items()},
        _LOADED_AS[tensors[largest].dtype],
        {name: form for name, tensor in packed.items() if (form := tensor.form) is not None},
    )


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights. Others, such as consolidated.safetensors, are duplicates."""
    return [folder / name for name in sorted(set(_read_index(folder).values())) or [_single_file(folder)]]


def has_weights(folder: Path) -> bool:
    return all(path.exists() for path in weight_files(folder))


def _single_file(folder: Path) -> str:
    """AutoGPTQ names it after the scheme, as in gptq_model-4bit-128g.safetensors."""
    if (folder / GPTQ_FILE).exists() and not (folder / SINGLE_FILE).exists():
        settings = read_json(folder / GPTQ_FILE)
        if "bits" in settings:  # ONNX exports have a file of that name too
            usual = f"gptq_model-{settings['bits']}bit-{settings.get('group_size', -1)}g"
            return Path(f"{settings.get('model_file_base_name') or usual}.safetensors").name
    return SINGLE_FILE


def _read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor. Empty where there is a single file, beside which an index may be left over."""
    has_single = (folder / SINGLE_FILE).exists()
    if not (folder / INDEX_FILE).exists():
        return {}
    try:
        files = read_json(folder / INDEX_FILE).get("weight_map")
        if not files or not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
            raise ValueError(
                f"{folder / INDEX_FILE} has no weight_map from tensors to files. Download it again."
            )
        for name in set(files.values()):
            if not Path(name).parts or Path(name).is_absolute() or ".." in Path(name).parts:
                raise ValueError(f"{folder / INDEX_FILE} names {name!r}, which is no file inside its folder.")
    except ValueError:
        if has_single:
            return {}
        raise
    return {} if has_single and not all((folder / name).exists() for name in set(files.values())) else files


def open_tensors(folder: Path, is_used: Callable[[str], bool] = lambda name: True) -> Tensors:
    """Each tensor by its stored name. Reads headers, and values only where two copies must agree."""
    index, paths = _read_index(folder), weight_files(folder)
    files = {path: open_file(path, is_used) for path in paths}
    tensors: Tensors = {}
    for path, held in files.items():
        for name, tensor in held.items():
            if name in index and folder / index[name] != path:
                if name not in files[folder / index[name]]:
                    raise ValueError(
                        f"{folder / INDEX_FILE} puts {name} in {index[name]}, but it is in {path.name}. "
                        "The files are from different saves: download or save the model again."
                    )
            elif tensors.setdefault(name, tensor) is not tensor and not tensor.equals(tensors[name]):
                raise ValueError(
                    f"Two shards in {folder} hold different values for {name}, and the index names neither."
                )
    if (single := folder / SINGLE_FILE) not in paths and single.exists():
        # transformers would take the single file and vLLM the shards.
        copies = open_file(single, is_used)
        if not all(name in tensors and copy.equals(tensors[name]) for name, copy in copies.items()):
            raise ValueError(
                f"{folder} holds two different sets of weights: {SINGLE_FILE}, and the shards of "
                f"{INDEX_FILE}. Remove whichever of those two files is stale."
            )
    return tensors


def open_file(path: Path, is_used: Callable[[str], bool]) -> Tensors:
    if not path.exists():
        if path.name == SINGLE_FILE and any(path.parent.glob("model-*.safetensors")):
            raise ValueError(f"{path.parent} has shards, but {INDEX_FILE} is missing. Download it again.")
        raise ValueError(
            f"The weights file {path} is missing. Download it again, or use load_format='dummy' for "
            "random weights. Only safetensors are read; transformers can save a .bin model as such."
        )
    try:
        # The library checks the header, but its NumPy reader knows no 8-bit floats.
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            version, names = _version(path), checked.offset_keys()
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (SafetensorError, OSError) as error:
        raise ValueError(
            f"The weights file {path} is truncated or damaged ({error}). Delete it and download it again, "
            "or in a git clone run `git lfs pull`."
        ) from None
    tensors = {}
    for name in filter(is_used, names):
        shape, dtype = tuple(header[name]["shape"]), header[name]["dtype"]
        read = partial(_read, path, version, name, shape, dtype, start + header[name]["data_offsets"][0])
        tensors[name] = StoredTensor(shape, dtype, read)
    return tensors


def _read(
    path: Path,
    version: tuple[int, int],
    name: str,
    shape: tuple[int, ...],
    dtype: str,
    offset: int,
    index: Index,
) -> np.ndarray:
    if dtype not in NUMPY_DTYPES:
        raise ValueError(f"In {path}, {name} is {dtype}, which is in no format that pagejax reads.")
    # Mapped for each read: a file that stayed mapped would keep a second copy of the weights resident.
    try:
        mapped = np.memmap(path, np.dtype(NUMPY_DTYPES[dtype]), "r", offset, shape)
        if _version(path) == version:  # or the weights would be a mix of two saves
            return np.array(mapped[index])
    except (ValueError, OSError) as error:
        raise ValueError(f"Cannot read {name} from {path} any more: {error}") from None
    raise ValueError(f"{path} has changed since the model was opened. Open it again.")


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
