"""Lazy tensors from safetensors files, of which a device reads only its own shard."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from pagejax.models.config import read_json

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

Index = tuple[slice, ...]  # one slice with explicit bounds for each dimension


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor on disk, or a view of some. Nothing is read before `read`."""

    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it: "BF16"
    read: Callable[[Index], np.ndarray]

    def transposed(self) -> "StoredTensor":
        """With its last two axes swapped, if it has two."""
        if len(self.shape) < 2:
            return self

        def read(index: Index) -> np.ndarray:
            return self.read((*index[:-2], index[-1], index[-2])).swapaxes(-1, -2)

        return StoredTensor((*self.shape[:-2], self.shape[-1], self.shape[-2]), self.dtype, read)

    def part(self, number: int, parts: int, axis: int) -> "StoredTensor":
        """One of several equal parts along an axis."""
        size = self.shape[axis] // parts

        def read(index: Index) -> np.ndarray:
            shifted = slice(index[axis].start + number * size, index[axis].stop + number * size)
            return self.read((*index[:axis], shifted, *index[axis + 1 :]))

        return StoredTensor((*self.shape[:axis], size, *self.shape[axis + 1 :]), self.dtype, read)

    @staticmethod
    def stack(tensors: Sequence["StoredTensor"]) -> "StoredTensor":
        def read(index: Index) -> np.ndarray:
            return np.stack([tensor.read(index[1:]) for tensor in tensors[index[0]]])

        return StoredTensor((len(tensors), *tensors[0].shape), tensors[0].dtype, read)

    def load(self, target: jax.ShapeDtypeStruct) -> jax.Array:
        """Reads the shards of this process's devices, each once however many devices share it."""
        devices_of_shard: dict[tuple[tuple[int, int], ...], list[jax.Device]] = {}
        for device, index in target.sharding.addressable_devices_indices_map(self.shape).items():
            bounds = tuple(part.indices(size)[:2] for part, size in zip(index, self.shape, strict=True))
            devices_of_shard.setdefault(bounds, []).append(device)
        shards = []
        for bounds, devices in devices_of_shard.items():
            values = self.read(tuple(slice(*pair) for pair in bounds))
            values = np.asarray(values, dtype=target.dtype, order="C")
            shards += [jax.device_put(values, device) for device in devices]
        # Waiting keeps the host from reading far ahead of the transfers.
        jax.block_until_ready(shards)
        return jax.make_array_from_single_device_arrays(
            self.shape, target.sharding, shards, dtype=target.dtype
        )


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights. Others, such as consolidated.safetensors, are duplicates."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [folder / SINGLE_FILE]
    names = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ValueError(f"{folder / INDEX_FILE} has no weight_map from tensors to files. Download it again.")
    return [folder / name for name in sorted(set(names.values()))]


def open_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor by its stored name. Reads the headers only, which is enough to find a truncated file."""
    tensors: dict[str, StoredTensor] = {}
    for path in weight_files(folder):
        if not path.exists():
            raise ValueError(
                f"The weights file {path} is missing. Download it again, or use load_format='dummy' for "
                "random weights. Only safetensors are read; transformers can save a .bin model as such."
            )
        try:
            with safe_open(path, "numpy") as file:
                for name in file.offset_keys():
                    header = file.get_slice(name)
                    tensors[name] = StoredTensor(
                        tuple(header.get_shape()), header.get_dtype(), _reader(path, name)
                    )
        except (SafetensorError, OSError) as error:
            raise ValueError(
                f"The weights file {path} is truncated or damaged ({error}). Delete it and download it again."
            ) from None
    return tensors


def _reader(path: Path, name: str) -> Callable[[Index], np.ndarray]:
    def read(index: Index) -> np.ndarray:
        # Opened for each read: a file that stayed mapped would keep a second copy of the weights resident.
        with safe_open(path, "numpy") as file:
            return np.asarray(file.get_slice(name)[index] if index else file.get_tensor(name))

    return read
