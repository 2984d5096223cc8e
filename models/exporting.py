"""The way back to Hugging Face: the loader's names, read in the other direction."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from safetensors import SafetensorError
from safetensors.numpy import save_file

from pagejax.models.causal_lm import check_shapes
from pagejax.models.config import DecoderConfig, Fields
from pagejax.models.families import FAMILIES, heads
from pagejax.models.families.shared import Family
from pagejax.models.loading.safetensors_files import INDEX_FILE, SINGLE_FILE
from pagejax.models.loading.stored_tensor import StoredTensor
from pagejax.models.loading.tensor_names import TensorNames
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight

EXPORT_MARK = ".pagejax-export"  # so that `overwrite` can tell our folders from those of others
SHARD_BYTES = 2 * 10**9  # what the host holds at once
_HEADS = ("lm_head.weight", "score.weight")  # beside transformers' base model, not in it
_EXPERTS = re.compile(r"(.+\.experts)\.(gate_proj|up_proj|down_proj)")

Read = Callable[[str], np.ndarray]  # a weight by its dotted name


@dataclasses.dataclass(frozen=True)
class Exported:
    """A tensor of the folder."""

    shape: tuple[int, ...]
    nbytes: int
    build: Callable[[Read], np.ndarray]


def text_model(
    config: dict[str, Any], family: Family, decoder: DecoderConfig
) -> tuple[dict[str, Any], Family]:
    """The config.json of the decoder alone, since no vision tower was loaded, and its family."""
    values = dict(config)
    if nested := Fields(config).section("text_config"):
        outer = re.compile("(bos|eos|pad)_token_id|id2label|label2id|num_labels|problem_type")
        values = nested | {
            name: each for name, each in config.items() if outer.fullmatch(name) and each is not None
        }
    values.pop("auto_map", None)  # its code is not copied
    scaling, parameters = (Fields(values).section(name) for name in ("rope_scaling", "rope_parameters"))
    if scaling and "rope_theta" in parameters:  # transformers would drop it
        values["rope_scaling"] = {"rope_theta": parameters["rope_theta"], **scaling}
    if decoder.generates:
        values["tie_word_embeddings"] = decoder.tied_head
    head = heads.SCORE if decoder.num_labels else heads.BARE
    # The first of each architecture has the model_type that transformers knows.
    alone = {each.architecture: each for each in reversed(FAMILIES) if "Conditional" not in each.architecture}
    wanted = values.get("model_type")
    for each in sorted(alone.values(), key=lambda each: (each is not family, each.model_type != wanted)):
        name = each.architecture if decoder.generates else heads.stem(each) + head
        candidate = values | {"architectures": [name], "model_type": each.model_type}
        if each.tensor_names.renames == family.tensor_names.renames and _describes(each, candidate, decoder):
            return candidate, each
    raise ValueError(f"No text model of transformers equals this {family.architecture}. Save it as Orbax.")


def _describes(family: Family, config: dict[str, Any], decoder: DecoderConfig) -> bool:
    try:
        found = family.describe(Fields(config))
    except ValueError:
        return False
    head = {name: getattr(decoder, name) for name in ("generates", "num_labels", "tied_head")}
    return dataclasses.replace(found, **head) == decoder


def exported_tensors(
    weights: dict[str, Any], names: TensorNames, config: DecoderConfig
) -> dict[str, Exported]:
    """By their stored names. The loader must find the model's own weights in them."""
    groups: dict[str, list[str]] = {}
    tensors: dict[str, Exported] = {}
    for name, weight in weights.items():
        found = _EXPERTS.fullmatch(name)
        if found and not any(".experts." in end for end in names.joined):  # a matrix for each expert
            stored = names.stored_name(f"{found[1]}.#.{found[2]}.weight", config)
            tensors |= {stored.replace("#", str(i)): _one_expert(name, weight, i) for i in range(len(weight))}
        else:
            groups.setdefault(names.stored_name(name, config), []).append(name)
    for stored, parts in groups.items():
        tensors[stored] = _joined(stored, {part: weights[part] for part in parts}, names, config)
    tensors = {
        name if name in _HEADS else names.prefix + name: _transposed(tensor)
        if names.is_transposed(name)
        else tensor
        for name, tensor in tensors.items()
    }
    headers = {name: StoredTensor(tensor.shape, "F32", np.empty) for name, tensor in tensors.items()}  # type: ignore[arg-type]
    check_shapes(
        {name: tensor.shape for name, tensor in names.for_decoder(headers, config).items()},
        {name: weight.shape for name, weight in weights.items()},
        "The export",
    )
    return tensors


def _nbytes(weight: Any) -> int:
    return int(math.prod(weight.shape) * weight.dtype.itemsize)


def _one_expert(name: str, weight: Any, expert: int) -> Exported:
    return Exported(weight.shape[1:], _nbytes(weight) // len(weight), lambda read: read(name)[expert])


def _joined(stored: str, parts: dict[str, Any], names: TensorNames, config: DecoderConfig) -> Exported:
    first = next(iter(parts.values()))
    if len(parts) == 1:
        return Exported(first.shape, _nbytes(first), lambda read: read(*parts))
    axis = first.ndim - 1 if ".experts." in stored else 0
    size = sum(part.shape[axis] for part in parts.values())
    places = names.layers_in(stored, size, config)

    def build(read: Read) -> np.ndarray:
        end_to_end = np.concatenate([read(part) for part in places], axis)
        return end_to_end.take(np.argsort(np.concatenate(list(places.values()))), axis)

    return Exported(
        (*first.shape[:axis], size, *first.shape[axis + 1 :]), sum(map(_nbytes, parts.values())), build
    )


def _transposed(tensor: Exported) -> Exported:
    if len(tensor.shape) < 2:
        return tensor
    *rest, rows, columns = tensor.shape
    return Exported((*rest, columns, rows), tensor.nbytes, lambda read: tensor.build(read).swapaxes(-1, -2))


def writes(
    tensors: dict[str, Exported], weights: dict[str, Any], folder: Path
) -> Iterator[Callable[[], None]]:
    """Every process must run through these, which gathers the weights, and one must call each."""
    shards: list[list[str]] = []
    room = 0
    for name, tensor in tensors.items():
        if not shards or tensor.nbytes > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= tensor.nbytes
    read = functools.lru_cache(maxsize=1)(
        lambda name: _on_host(weights[name])
    )  # for one expert after another
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SINGLE_FILE
        files |= dict.fromkeys(shard, file)
        arrays = {name: np.ascontiguousarray(tensors[name].build(read)) for name in shard}
        yield functools.partial(_write_shard, arrays, folder / file)
        arrays.clear()

    def write_index() -> None:
        index = {
            "metadata": {"total_size": sum(each.nbytes for each in tensors.values())},
            "weight_map": files,
        }
        if len(shards) > 1:
            (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
        (folder / EXPORT_MARK).touch()

    yield write_index


def _write_shard(arrays: dict[str, np.ndarray], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode  # the library's own file may be for its owner alone
    try:
        save_file(arrays, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


def _on_host(weight: Any) -> np.ndarray:
    def gathered(array: Any) -> np.ndarray:
        is_here = not isinstance(array, jax.Array) or array.is_fully_addressable
        return np.asarray(array if is_here else multihost_utils.process_allgather(array, tiled=True))

    with jax.set_mesh(None):  # the caller's may be active
        weight = jax.tree.map(gathered, weight)
        return np.asarray(weight.dequantize() if isinstance(weight, QuantizedWeight) else weight)
