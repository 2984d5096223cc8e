"""A lazy tensor on disk, of which a device reads only its own shard."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Index = tuple[slice, ...]  # one slice with explicit bounds for each dimension
FLOAT_DTYPES = ("F32", "BF16", "F16", "F64")
NUMPY_DTYPES: dict[str, DTypeLike] = {
    **{"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I8": "i1", "U8": "u1"},
    **{"BF16": jnp.bfloat16, "F8_E4M3": jnp.float8_e4m3fn, "F8_E8M0": jnp.float8_e8m0fnu},
}
_PIECE = 2**22  # elements that are read at once
_READERS = min(os.cpu_count() or 1, 8)  # threads; NumPy releases the interpreter while it copies and unpacks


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

    def take(self, indices: Sequence[int] | np.ndarray, axis: int) -> "StoredTensor":
        """These positions along an axis. A read covers the span of those that it needs."""
        positions = np.asarray(indices)

        def read(index: Index) -> np.ndarray:
            wanted = positions[index[axis]]
            span = slice(int(wanted.min()), int(wanted.max()) + 1)
            values = self.read((*index[:axis], span, *index[axis + 1 :]))
            return values if (np.diff(wanted) == 1).all() else values.take(wanted - span.start, axis)

        return StoredTensor((*self.shape[:axis], len(positions), *self.shape[axis + 1 :]), self.dtype, read)

    def part(self, number: int, parts: int, axis: int) -> "StoredTensor":
        """One of several equal parts along an axis."""
        size = self.shape[axis] // parts
        return self.take(range(number * size, (number + 1) * size), axis)

    def reshaped(self, shape: tuple[int, ...]) -> "StoredTensor":
        """Any read reads all of it, so this is for small tensors."""
        return StoredTensor(shape, self.dtype, lambda index: self.whole().reshape(shape)[index])

    def whole(self) -> np.ndarray:
        return self.read(tuple(slice(0, size) for size in self.shape))

    @staticmethod
    def stack(tensors: Sequence["StoredTensor"]) -> "StoredTensor":
        # A quantised one among them decides, so that they stay packed.
        return next((t for t in tensors if type(t) is not StoredTensor), tensors[0])._stack(tensors)

    def _stack(self, tensors: Sequence["StoredTensor"]) -> "StoredTensor":
        def read(index: Index) -> np.ndarray:
            return np.stack([tensor.read(index[1:]) for tensor in tensors[index[0]]])

        return StoredTensor((len(tensors), *self.shape), self.dtype, read)

    def equals(self, other: "StoredTensor") -> bool:
        """Compares every element, a few rows at a time."""
        if self.shape != other.shape:
            return False
        blocks = _pieces(tuple(slice(0, size) for size in self.shape))
        # As float32, which is the most that is ever loaded.
        pairs = ([tensor.read(block).astype(np.float32) for tensor in (self, other)] for block in blocks)
        return all(np.array_equal(mine, theirs, equal_nan=True) for mine, theirs in pairs)

    def load(self, target: jax.ShapeDtypeStruct) -> jax.Array:
        """Reads the shards of this process's devices, each once however many devices share it."""
        devices_of_shard: dict[tuple[tuple[int, int], ...], list[jax.Device]] = {}
        for device, index in target.sharding.addressable_devices_indices_map(self.shape).items():
            bounds = tuple(part.indices(size)[:2] for part, size in zip(index, self.shape, strict=True))
            devices_of_shard.setdefault(bounds, []).append(device)
        shards = []
        for bounds, devices in devices_of_shard.items():
            values = self._read_as(target.dtype, tuple(slice(*pair) for pair in bounds))
            shards += [jax.device_put(values, device) for device in devices]
        # Waiting keeps the host from reading far ahead of the transfers.
        jax.block_until_ready(shards)
        return jax.make_array_from_single_device_arrays(
            self.shape, target.sharding, shards, dtype=target.dtype
        )

    def _read_as(self, dtype: DTypeLike, index: Index) -> np.ndarray:
        """Piece by piece, so that casting, unpacking and stacking make no second copy of a large shard."""
        if len(pieces := _pieces(index)) == 1:
            return np.asarray(self.read(index), dtype, order="C")
        values = np.empty([part.stop - part.start for part in index], dtype)

        def fill(piece: Index) -> None:
            values[piece[0].start - index[0].start : piece[0].stop - index[0].start] = self.read(piece)

        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(fill, pieces))
        return values


def _pieces(index: Index) -> list[Index]:
    """Cuts along the first axis."""
    if not index:
        return [index]
    rows, *rest = index
    step = max(_PIECE // max(math.prod(part.stop - part.start for part in rest), 1), 1)
    return [(slice(row, min(row + step, rows.stop)), *rest) for row in range(rows.start, rows.stop, step)]


Tensors = dict[str, StoredTensor]
